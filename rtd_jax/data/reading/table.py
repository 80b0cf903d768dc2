"""Records with named fields: what every format but plain text is read as."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from rtd_jax.data.reading.decoding import nfc
from rtd_jax.data.reading.log import Origin, ReadLog, option
from rtd_jax.errors import UserError, suggest

# What people call the column that holds their text.
TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "review")
COLUMN_NAMES = {*TEXT_NAMES, "label", "score", "question", "sentence1", "sentence2", "sentiment"}
ID_NAMES = ("index", "idx", "id")


class Record(NamedTuple):
    origin: Origin
    fields: dict[str, Any]


@dataclass(frozen=True)
class Table:
    """Each iteration reads the source anew. Every record has every column, if only as None."""

    origin: Origin  # of the header, or of the first record
    columns: tuple[str, ...]
    raw_records: Callable[[], Iterator[Record]]
    header_is_guessed: bool = False  # a sheet's first row may really be data

    def __iter__(self) -> Iterator[Record]:
        """The records, with their strings composed (NFC) and stripped."""
        for origin, fields in self.raw_records():
            yield Record(origin, _tidy(fields))

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its case and stray spaces."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if fold(column) == fold(name)), None)

    def require(self, name: str, setting: str) -> str:
        """Like `find`, but a miss is refused with the advice to change `setting`."""
        if (column := self.find(name)) is not None:
            return column
        hint = suggest(name, self.columns)
        raise UserError(
            f"{self.origin} has no column {name!r}; it has {self.listing()}. "
            + (f"{hint} " if hint.startswith("Did") else "")
            + f"Name the column with {option(setting.removeprefix('data.'), 'NAME')}."
        )

    def find_any(self, names: Iterable[str]) -> str | None:
        """The column of the first of these names that the table has."""
        return next(filter(None, map(self.find, names)), None)

    def sample(self, column: str) -> list[Any]:
        return [record.fields[column] for record in self._first_records]

    @cached_property
    def _first_records(self) -> list[Record]:
        return list(islice(self.raw_records(), 100))

    def require_header(self, log: ReadLog) -> None:
        """Refuses to lose a sheet's first row by taking it for names that we do not know."""
        names = [fold(column) for column in self.columns]
        if not self.header_is_guessed or {*COLUMN_NAMES, *ID_NAMES}.intersection(names):
            return
        like_names = all(_is_like_name(column, self.sample(column)) for column in self.columns)
        if not like_names or any(name in self.sample(name) for name in self.columns):
            raise UserError(
                f"{self.origin} looks like data, not like a header. Add a header row that names "
                f"the column 'text', or read whole lines with {option('format', 'text')}. "
                f"If it is a header, name the column with {option('text_field', 'NAME')}."
            )
        log.warn("header", f"{self.origin} was taken for a header: {self.listing()}.")

    def listing(self) -> str:
        """The columns, for a message."""
        names = ", ".join(repr(column[:60]) for column in self.columns[:30])
        return f"{names} and more" if len(self.columns) > 30 else names or "none"


def _is_like_name(name: str, cells: list[str]) -> bool:
    """A name is short, and unlike the cells below it: one word, in title case, or far shorter."""
    words, lengths = name.split(), sorted(map(len, cells)) or [0]
    if len(words) > 4 or name.isdigit() or name.endswith((".", "!", "。")):
        return False
    unlike = len(words) == 1 or name.istitle() or 2 * len(name) < lengths[len(lengths) // 2]
    return unlike or bool(re.search(r"\b(text|column \d+)\b|\([A-Z]+\)", name, re.IGNORECASE))


def fold(name: str) -> str:
    """What is left of a name without its case and stray spaces."""
    return " ".join(nfc(name).casefold().split())


def _tidy(value: Any) -> Any:
    if isinstance(value, str):
        return nfc(value).strip()
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    if isinstance(value, dict):
        return {name: _tidy(item) for name, item in value.items()}
    return value
