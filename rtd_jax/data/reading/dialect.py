"""Finds the delimiter and the header of a CSV or TSV file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from rtd_jax.data.reading.log import option
from rtd_jax.data.reading.table import COLUMN_NAMES, fold
from rtd_jax.errors import UserError

NO_DELIMITER = "\0"  # decoded text never has it, so each row is one cell

_DELIMITERS = "\t,;|"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";"}
_MOST_TITLE_ROWS = 20


class Dialect(NamedTuple):
    delimiter: str
    first_line: int  # of the header, or of the data where there is no header


class _Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end
    width: int  # with them


class _Fit(NamedTuple):
    """How well one delimiter explains the lines. A greater fit is a better one."""

    has_known_name: bool
    even_share: float  # of the rows, those that are as wide as the header
    dialect: Dialect


def find_dialect(
    name: str, lines: list[str], *, usual: str, chosen: str | None, width: int | None
) -> Dialect:
    """`usual` is the format's delimiter, `chosen` the user's, `width` that of a headerless file."""
    start = 1
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*', lines[0] if lines else "", re.IGNORECASE):
        chosen, start = chosen or declared[1], 2
    delimiters = _DELIMITERS if chosen is None else _one_character(chosen)
    fits = {d: max(_fits(lines, start, d, width), default=None) for d in delimiters}
    ranked = sorted(filter(None, fits.values()), reverse=True)
    if not ranked:
        delimiter = delimiters if chosen else usual if width else NO_DELIMITER
        rows = [] if width else _rows(lines, start, delimiter, quoted=True)
        return Dialect(delimiter, _header(rows).line if rows else start)
    tied = [fit.dialect for fit in ranked if fit[:2] == ranked[0][:2]]
    if len(tied) > 1 and tied[-1].delimiter != "\t":  # tabs are never there by chance
        raise UserError(
            f"{name} splits evenly at both {tied[0].delimiter!r} and {tied[1].delimiter!r}. "
            f"Say which separates its columns with {option('delimiter', 'CHARACTER')}."
        )
    return tied[-1]


def _one_character(delimiter: str) -> str:
    character = _DELIMITER_NAMES.get(delimiter.lower(), delimiter)
    if len(character) != 1 or character in '"\r\n ':
        raise UserError(
            f"{delimiter!r} cannot separate columns. Give one character other than a quote or a "
            f"space, or a name, as in {option('delimiter', 'tab')}."
        )
    return character


def _fits(lines: list[str], start: int, delimiter: str, width: int | None) -> Iterator[_Fit]:
    for quoted in (True, False) if delimiter == "\t" else (True,):
        rows = _rows(lines, start, delimiter, quoted)
        if not rows:
            continue
        header = rows[0] if width else _header(rows)
        columns = width or len(header.cells)
        below = [row for row in rows if row.line >= header.line]
        even = sum(len(row.cells) <= columns <= row.width for row in below)
        if even and header.width > 1:
            known = not width and _has_known_name(header)
            yield _Fit(known, even / len(rows), Dialect(delimiter, header.line))


def _rows(lines: list[str], start: int, delimiter: str, quoted: bool) -> list[_Row]:
    reader = csv.reader(
        lines[start - 1 :],
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
    )
    rows, line = [], start
    with suppress(csv.Error):  # reading the file in earnest will report it, with its line
        for cells in reader:
            if filled := without_empty_end(cells):
                rows.append(_Row(line, filled, len(cells)))
            line = start + reader.line_num
    return rows


def _header(rows: list[_Row]) -> _Row:
    """The first row that is as wide as the data and looks like names. Rows above are titles."""
    widths = Counter(len(row.cells) for row in rows)
    usual_width = max(widths, key=lambda width: (widths[width], width))
    top = rows[:_MOST_TITLE_ROWS]
    wide = [row for row in top if len(row.cells) >= usual_width] or top
    first = wide[0]
    if _has_known_name(first) and not any(_known(row) > _known(first) for row in wide[1:3]):
        return first
    # A title can be as wide as the data, and data with unquoted commas wider than its header.
    like_title = len(first.cells) == 1 or "" in first.cells[1:] or _has_number(first)
    for above, row in zip([None, *top], top, strict=False):
        set_apart = above is not None and row.line > above.line + 1
        if _has_number(row):  # data, as in `2,nice,review`
            continue
        surely = _known(row) > 1
        if _has_known_name(row) and (row.line < first.line or set_apart or like_title or surely):
            return row
    mostly_even = 2 * sum(row.width >= len(first.cells) for row in rows) > len(rows)
    return first if mostly_even and all(map(could_be_name, first.cells)) else rows[0]


def _has_number(row: _Row) -> bool:
    return any(re.fullmatch(r"\d[\d./:-]*", cell.strip()) for cell in row.cells)


def _known(row: _Row) -> int:
    return sum(fold(cell) in COLUMN_NAMES for cell in row.cells)


def _has_known_name(row: _Row) -> bool:
    return all(map(could_be_name, row.cells)) and _known(row) > 0


def could_be_name(cell: str) -> bool:
    """Whether a cell is more like a column's name than like a sentence."""
    return (
        len(cell) <= 60 and len(cell.split()) <= 4 and not cell.rstrip().endswith((".", "!", "。"))
    )


def without_empty_end(cells: list[str]) -> list[str]:
    """Spreadsheets pad every row to the width of the widest."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
