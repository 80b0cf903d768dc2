"""Streams the values of JSON and JSON-lines files, holding one value in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.reading import limits
from rtd_jax.data.reading.decoding import text_blocks
from rtd_jax.data.reading.files import File
from rtd_jax.data.reading.log import Origin, ReadLog, option
from rtd_jax.errors import UserError

_NOT_SPACE = re.compile(r"\S")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_TOKEN = 16  # `-Infinity`, or an escaped pair such as `\ud83d\ude00`


def json_values(file: File, config: ReadConfig, log: ReadLog) -> Iterator[tuple[Origin, Any]]:
    """The top-level values. A top-level array gives its items, one by one."""
    scanner = _Scanner(file.name, text_blocks(file, config, log), log)
    items = 0
    while scanner.peek():
        if not scanner.take("["):
            origin = scanner.origin()
            yield origin, scanner.value(origin)
            continue
        while not scanner.take("]"):
            # A whole array is often one line, so a line number would not find an item.
            items += 1
            origin = Origin(file.name, items, "record")
            yield origin, scanner.value(origin)
            if not scanner.take(",") and scanner.peek() != "]":
                raise _invalid(scanner.origin(), "Expecting ',' or ']'")


class _Scanner:
    """A position in text that arrives in blocks."""

    def __init__(self, name: str, blocks: Iterator[str], log: ReadLog) -> None:
        self._name, self._blocks, self._log = name, blocks, log
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._text = ""
        self._at = 0
        self._line = 1

    def origin(self) -> Origin:
        return Origin(self._name, self._line)

    def peek(self) -> str:
        """Moves to the next character that is not a space, and returns it; "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self, origin: Origin) -> Any:
        self.peek()
        value, end = self._parse(origin)
        _check_nesting(value, origin)
        if _ESCAPED_SURROGATE.search(self._text, self._at, end):
            value = self._without_lone_surrogates(value, origin)
        self._move(end)
        return value

    def _parse(self, origin: Origin) -> tuple[Any, int]:
        while True:
            near_end = len(self._text) - _LONGEST_TOKEN
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.pos > near_end or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    self._move(len(self._text[: error.pos].rstrip()))
                    raise _invalid(self.origin(), error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise limits.too_deep(origin) from None
            except ValueError as error:
                raise _invalid(self.origin(), str(error).partition(":")[0]) from None
            else:
                may_go_on = end > near_end and isinstance(value, int | float)
                if not (may_go_on and self._read_more()):
                    return value, end

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles the unread text, so that parsing a long value anew each time stays linear."""
        unread = len(self._text) - self._at
        if unread > limits.MAX_RECORD:
            raise limits.too_long(self.origin())
        blocks, length = [], unread
        for block in self._blocks:
            blocks.append(block)
            length += len(block)
            if length > min(2 * unread, limits.MAX_RECORD):
                break
        if blocks:
            self._text, self._at = "".join([self._text[self._at :], *blocks]), 0
        return bool(blocks)

    def _without_lone_surrogates(self, value: Any, origin: Origin) -> Any:
        """Half an emoji cannot be tokenized or saved. Its stand-in keeps character offsets true."""
        mended, count = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
        for _ in range(count):
            self._log.skip("half of a surrogate pair, now U+FFFD", origin)
        return json.loads(mended) if count else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise ValueError(f"the key {key!r} has two values")
    return fields


def _check_nesting(value: Any, origin: Origin) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise limits.too_deep(origin)


def _invalid(origin: Origin, cause: str) -> UserError:
    return UserError(
        f"{origin} is not valid JSON ({cause}). Mend it, or if the file is not JSON, "
        f"say what it is, as in {option('format', 'text')}."
    )
