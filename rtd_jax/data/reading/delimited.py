"""Reads a CSV or TSV file as a table."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.reading import limits
from rtd_jax.data.reading.decoding import lines, nfc
from rtd_jax.data.reading.dialect import NO_DELIMITER, Dialect, find_dialect, without_empty_end
from rtd_jax.data.reading.files import File
from rtd_jax.data.reading.log import Origin, ReadLog, option
from rtd_jax.data.reading.table import Record, Table
from rtd_jax.errors import UserError


class _QuoteError(UserError):
    pass


def delimited_table(
    file: File,
    config: ReadConfig,
    log: ReadLog,
    *,
    usual: str,
    header: Sequence[str] | None,
    quoted: bool,
) -> Table:
    csv.field_size_limit(limits.MAX_RECORD)
    sample = list(islice(lines(file, config, ReadLog()), 200))
    width = len(header) if header else None
    dialect = find_dialect(file.name, sample, usual=usual, chosen=config.delimiter, width=width)
    for number, line in enumerate(sample[: dialect.first_line - 1], start=1):
        if line.strip(f" {dialect.delimiter}") and not line.lower().startswith(("sep=", '"sep=')):
            log.skip("title above the header", Origin(file.name, number))

    sheet = _Sheet(file, config, dialect, quoted)
    tabbed = dialect.delimiter == "\t" or (dialect.delimiter == NO_DELIMITER and usual == "\t")
    if quoted and tabbed:
        sheet = replace(sheet, quoted=sheet.quotes_enclose_cells(log))
    if dialect.delimiter != NO_DELIMITER:
        log.use(file.name, delimiter=repr(dialect.delimiter))
    log.use(file.name, quotes="enclose cells" if sheet.quoted else "are text")

    if header:
        origin, columns = Origin(file.name, dialect.first_line), tuple(header)
        return Table(origin, columns, lambda: sheet.records(columns, None, log))
    filled = (row for row in sheet.rows(ReadLog()) if without_empty_end(row[1]))
    origin, names = next(filled, (Origin(file.name, 0), []))
    columns = _columns(origin, without_empty_end(names))
    return Table(
        origin, columns, lambda: sheet.records(columns, names, log), header_is_guessed=True
    )


@dataclass(frozen=True)
class _Sheet:
    file: File
    config: ReadConfig
    dialect: Dialect
    quoted: bool

    def rows(self, log: ReadLog) -> Iterator[tuple[Origin, list[str]]]:
        delimiter, first_line = self.dialect
        body = islice(lines(self.file, self.config, log), first_line - 1, None)
        if not self.quoted:
            for number, line in enumerate(body, start=first_line):
                yield Origin(self.file.name, number), line.split(delimiter)
            return
        ended = (f"{line}\n" for line in body)
        reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
        origin = Origin(self.file.name, first_line)
        try:
            for cells in reader:
                yield origin, cells
                origin = Origin(self.file.name, first_line + reader.line_num)
        except csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(origin) from None
            raise _QuoteError(
                f"{origin}: a cell opens with a quote and does not end with one. Enclose the whole "
                'cell in quotes and double those inside it, as in "a ""quoted"" word".'
            ) from None

    def quotes_enclose_cells(self, log: ReadLog) -> bool:
        """Spreadsheets quote the cells of a TSV and scripts do not; only the whole file tells."""
        try:
            for origin, cells in self.rows(ReadLog()):
                joined = "\t".join(cells)
                if "\n" not in joined:
                    continue
                tabs = {line.count("\t") for line in joined.split("\n") if line}
                if tabs == {0}:
                    log.warn("quotes", f"{origin}: lines between quotes were read as one cell.")
                elif len(tabs) == 1:  # each line is a whole row, so two stray quotes have met
                    log.warn("quotes", f"{origin}: quotes span whole rows, and were read as text.")
                    return False
        except _QuoteError:
            return False
        return True

    def records(
        self, columns: tuple[str, ...], header: list[str] | None, log: ReadLog
    ) -> Iterator[Record]:
        width = len(columns)
        below_header = header is None
        gaps: list[Origin] = []  # in one column, empty rows are empty cells, unless they end it
        for origin, cells in self.rows(log):
            filled = len(without_empty_end(cells))
            if not filled and width == 1 and below_header:
                gaps.append(origin)
                if cells:  # written out, as `""`
                    yield from _empty_records(gaps, columns)
            elif not filled:
                log.skip("empty row", origin)
            elif cells == header and not below_header:
                below_header = True
            elif cells == header and width > 1:
                log.skip("repeated header", origin)
            elif filled <= width <= len(cells):
                yield from _empty_records(gaps, columns)
                self._watch_quotes(origin, cells, log)
                yield Record(origin, dict(zip(columns, cells, strict=False)))
            else:
                raise UserError(
                    f"{origin}: the table has {width} columns, but this row has {len(cells)}. "
                    f"Fill in a missing cell, quote one that holds {self.dialect.delimiter!r} or a "
                    f"line break, or set the delimiter with {option('delimiter', 'CHARACTER')}."
                )

    def _watch_quotes(self, origin: Origin, cells: list[str], log: ReadLog) -> None:
        """Two stray quotes make one valid record of the rows between them."""
        if len(cells) == 1 or not any("\n" in cell for cell in cells):
            return
        delimiter = self.dialect.delimiter
        rows = [row for row in delimiter.join(cells).split("\n") if row]
        # A comma within a sentence has a space after it, and a label comes again and again.
        counts = {row.count(delimiter) - row.count(f"{delimiter} ") for row in rows}
        ends = [row.rpartition(delimiter)[2].strip() for row in rows if delimiter in row]
        if counts == {len(cells) - 1} or (len(set(ends)) < len(ends) == len(rows) and all(ends)):
            last = origin.line + sum(cell.count("\n") for cell in cells)
            log.warn(
                "stray quotes",
                f"{origin.file}, lines {origin.line} to {last}, were read as one record, since "
                "quotes enclose them, but each looks like a row. If so, remove the stray quotes.",
            )


def _empty_records(origins: list[Origin], columns: tuple[str, ...]) -> Iterator[Record]:
    yield from (Record(origin, dict.fromkeys(columns, "")) for origin in origins)
    origins.clear()


def _columns(origin: Origin, names: list[str]) -> tuple[str, ...]:
    columns: dict[str, None] = {}
    for number, name in enumerate(names, start=1):
        column = nfc(name).strip() or f"column {number}"
        if column in columns:
            raise UserError(
                f"{origin} has two columns named {column!r}. "
                "Rename one, or add a header row if the file has none."
            )
        columns[column] = None
    return tuple(columns)
