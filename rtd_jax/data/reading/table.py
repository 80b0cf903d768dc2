"""Records with named fields: what every format but plain text is read as."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rtd_jax.data.reading.decoding import nfc
from rtd_jax.data.reading.log import Origin, option
from rtd_jax.errors import UserError, suggest

# What people call the column that holds their text.
TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "review")


class Record(NamedTuple):
    origin: Origin
    fields: dict[str, Any]


@dataclass(frozen=True)
class Table:
    """Each iteration reads the source anew. Every record has every column, if only as None."""

    origin: Origin  # of the header, or of the first record
    columns: tuple[str, ...]
    raw_records: Callable[[], Iterator[Record]]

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

    def listing(self) -> str:
        """The columns, for a message."""
        names = ", ".join(repr(column[:60]) for column in self.columns[:30])
        return f"{names} and more" if len(self.columns) > 30 else names or "none"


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
