"""Turns a file's bytes into text with `\\n` line endings. No code page is guessed."""

import codecs
import io
import unicodedata
from collections.abc import Iterator
from itertools import chain

import chardet
import numpy as np

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.reading import limits
from rtd_jax.data.reading.files import File
from rtd_jax.data.reading.log import Origin, ReadLog, option
from rtd_jax.errors import UserError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # the last three by their byte-order mark


def nfc(text: str) -> str:
    """The text with its accents composed."""
    return unicodedata.normalize("NFC", text)


def places_in(given: str) -> np.ndarray:
    """For each place in `nfc(given)`, and for its end, the same place in `given`."""
    if unicodedata.is_normalized("NFC", given):
        return np.arange(len(given) + 1)
    places, start = [], 0
    for stop, following in enumerate([*given[1:], " "], 1):
        composed = nfc(given[start:stop])
        joins = nfc(composed + following) != composed + nfc(following)
        if not joins and not unicodedata.combining(following):
            places += [min(start + index, stop) for index in range(len(composed))]
            start = stop
    return np.array([*places, len(given)])


def encoding_of(head: bytes, config: ReadConfig) -> str:
    """That of a byte-order mark, or else the user's, or else UTF-8."""
    name = chardet.detect(
        head, max_bytes=4, include_encodings=_UNICODE, no_match_encoding="utf-8", compat_names=False
    )["encoding"]
    if name and name != "utf-8":
        return name
    name = config.encoding or "utf-8"
    try:
        b"\0\0\0\0".decode(name, errors="replace")
    except (LookupError, ValueError):
        raise UserError(
            f"There is no text encoding {name!r}. Give one that Python knows, "
            f"as in {option('encoding', 'cp1252')}."
        ) from None
    name = codecs.lookup(name).name
    return f"{name}-le" if name in ("utf-16", "utf-32") else name  # those insist on a mark


def text_blocks(file: File, config: ReadConfig, log: ReadLog) -> Iterator[str]:
    """The text, in blocks that are never empty and may end anywhere."""
    blocks, newlines = file.blocks(), io.IncrementalNewlineDecoder(None, translate=True)
    encoding = encoding_of(first := next(blocks, b""), config)
    decoder, line, last = codecs.getincrementaldecoder(encoding)(), 1, "\n"
    log.use(file.name, encoding=encoding)
    for block in chain([first], blocks, [b""]):
        try:
            text = newlines.decode(decoder.decode(block, not block), not block)
        except UnicodeDecodeError as error:
            sound = error.object[: error.start].decode(error.encoding, "replace")
            before = newlines.decode(sound, True)
            cause = f"the byte 0x{error.object[error.start]:02X}, which is not valid {encoding}"
            raise _refusal(file, line, before, cause) from None
        if "\0" in text:
            raise _refusal(file, line, text.partition("\0")[0], "a zero byte, which no text has")
        # Files that were joined each bring their byte-order mark.
        if text := (last + text).replace("\n\ufeff", "\n")[1:]:
            line, last = line + text.count("\n"), text[-1]
            yield text


def first_text(file: File, config: ReadConfig, length: int) -> str:
    """The first `length` characters, for choosing how to read the rest."""
    text, blocks = "", text_blocks(file, config, ReadLog())
    while len(text) < length and (block := next(blocks, "")):
        text += block
    return text[:length]


def lines(file: File, config: ReadConfig, log: ReadLog) -> Iterator[str]:
    """Every line, without its ending."""
    unfinished: list[str] = []
    length = count = 0
    for block in text_blocks(file, config, log):
        *whole, rest = block.split("\n")
        if whole:
            whole[0] = "".join([*unfinished, whole[0]])
            unfinished, length, count = [], 0, count + len(whole)
            yield from whole
        unfinished.append(rest)
        length += len(rest)
        if length > limits.MAX_RECORD:
            raise limits.too_long(Origin(file.name, count + 1))
    if length:
        yield "".join(unfinished)


def _refusal(file: File, line: int, before: str, cause: str) -> UserError:
    origin = Origin(file.name, line + before.count("\n"))
    return UserError(
        f"{origin} has {cause}. If the file is in another encoding, name it: Excel's CSV usually "
        f"needs {option('encoding', 'cp1252')}. If it is damaged or mixes encodings, mend it."
    )
