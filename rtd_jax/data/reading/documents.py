"""Reads sources as documents: splits plain text, and finds the text field of records."""

import functools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from rtd_jax.config.settings import DataConfig, ReadConfig, Separator
from rtd_jax.data.reading import limits
from rtd_jax.data.reading.decoding import first_text, text_blocks
from rtd_jax.data.reading.files import File, find_files
from rtd_jax.data.reading.formats import with_formats
from rtd_jax.data.reading.log import Origin, ReadLog, option
from rtd_jax.data.reading.passages import Fragment, Passage, cut_passages
from rtd_jax.data.reading.readers import file_table, format_of, read_lines, read_table
from rtd_jax.data.reading.roles import ANY_TEXT, Columns, names_of
from rtd_jax.data.reading.table import Table, is_absent
from rtd_jax.data.reading.tfds import is_tfds, open_split
from rtd_jax.errors import UserError

_BLANK_LINES = re.compile(r"\n\s*\n")
_SPLIT: dict[Separator, Callable[[str], list[str]]] = {
    "blank-lines": _BLANK_LINES.split,
    "lines": lambda text: text.split("\n"),
    "files": lambda text: [text],
}
_HEAD = 2**21  # characters searched for a blank line: more than the longest of articles
_SHORT = 2**17  # a file with fewer characters may well be one document


def read_documents(sources: Sequence[str], config: DataConfig, log: ReadLog) -> Iterator[Passage]:
    """The passages of every document, in order. Memory does not grow with a text file's size."""
    return cut_passages(_fragments(sources, config, log))


def read_texts(source: str, config: ReadConfig, log: ReadLog) -> Iterator[str]:
    """A text for each line or record, empty ones too, so that results line up with the source.

    They are as they stand in the file, so that offsets into them are true.
    """
    if format_of(source, config) == "text":
        yield from (line for _, line in read_lines(source, config, log, composed=False))
        return
    table = read_table(source, config, log, names_of(config))
    field = _text_field(table, config)
    log.use(table.origin.file, text_field=field)
    yield from (_as_text(fields[field], origin, field) for origin, fields in table.raw_records())


def _fragments(sources: Sequence[str], config: DataConfig, log: ReadLog) -> Iterator[Fragment]:
    # A mistake in the last source should not come to light hours into the first.
    found = {source: find_files(source, log) for source in sources if not is_tfds(source)}
    for source in filter(is_tfds, sources):
        open_split(source, config)
    files = [file for listed in found.values() for file in listed]
    for_short_files = functools.cache(lambda: _separator_for_short_files(files, config))

    for source in sources:
        if is_tfds(source):
            yield from _record_texts(read_table(source, config, log), config, log)
            continue
        for file, kind in with_formats(found[source], config, log):
            if kind == "text":
                separator = _separator(file, config, for_short_files, log)
                yield from _split_text(file, separator, config, log)
            else:
                table = file_table(file, kind, config, log, names_of(config))
                yield from _record_texts(table, config, log)


def _separator(
    file: File, config: DataConfig, for_short_files: Callable[[], Separator], log: ReadLog
) -> Separator:
    if config.documents != "auto":
        return config.documents
    head = first_text(file, config, _HEAD).strip()
    if _is_parted_by_blank_lines(head):
        if head.count("\n") > 60 * len(_BLANK_LINES.split(head)):
            log.warn(
                "documents",
                f"{file.name} was parted into long documents at its few blank lines. If each line "
                f"is a document, use {option('documents', 'lines')}.",
            )
        return "blank-lines"
    if _BLANK_LINES.search(head):
        log.warn(
            "documents",
            f"{file.name} has so few blank lines that each line was taken for a document. "
            f"If they do part its documents, use {option('documents', 'blank-lines')}.",
        )
        return "lines"
    return for_short_files() if len(head) < _SHORT else "lines"


def _is_parted_by_blank_lines(head: str) -> bool:
    """One or two blank lines among hundreds of others are strays, as are a few in thousands."""
    parts, lines = len(_BLANK_LINES.split(head)), head.count("\n")
    return parts > 1 and lines < parts * (100 if parts < 4 else 500)


def _separator_for_short_files(files: list[File], config: DataConfig) -> Separator:
    """A short file with no blank line is one document or one a line. The other files tell which."""
    texts = (file for file, kind in with_formats(files, config, ReadLog()) if kind == "text")
    heads = [first_text(file, config, _SHORT).strip() for file in islice(texts, 32)]
    if any(map(_is_parted_by_blank_lines, heads)):
        return "blank-lines"
    usual_lines = statistics.median(head.count("\n") + 1 for head in heads)
    return "files" if usual_lines <= len(files) > 1 else "lines"


def _split_text(
    file: File, separator: Separator, config: DataConfig, log: ReadLog
) -> Iterator[Fragment]:
    log.use(file.name, documents=separator)
    gap = ""  # the whitespace that a block ends with may be the first half of a separator
    empty = True
    for block in text_blocks(file, config, log):
        if text := block.rstrip():
            *ended, going_on = _SPLIT[separator](gap + text)
            yield from ((document, True) for document in ended)
            yield going_on, False
            gap, empty = "", False
        gap += block[len(text) :]
        if len(gap) > limits.MAX_WHITESPACE:
            raise UserError(
                f"{file.name} has more than the limit of {limits.MAX_WHITESPACE:,} spaces and line "
                "breaks in a row. Remove them."
            )
    if empty:
        log.skip("empty file", Origin(file.name, 0))
    yield "", True


def _record_texts(table: Table, config: DataConfig, log: ReadLog) -> Iterator[Fragment]:
    if not table.columns:
        log.skip("empty file", table.origin)
        return
    field = _text_field(table, config)
    log.use(table.origin.file, documents="records", text_field=field)
    for origin, fields in table.raw_records():
        text = _as_text(fields[field], origin, field)
        if text and not text.isspace():
            yield text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text, True
        else:
            log.skip("record without text", origin)


def _text_field(table: Table, config: ReadConfig) -> str:
    columns = Columns(table, config)
    field = columns.require(ANY_TEXT)
    if not config.text_field and field != table.find("text"):  # beside `text`, prose is metadata
        columns.refuse_other_texts()
    return field


def _as_text(value: Any, origin: Origin, field: str) -> str:
    if isinstance(value, str):
        return value
    if is_absent(value):
        return ""
    if isinstance(value, bytes):  # Parquet's writers do not all mark strings as such
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    raise UserError(
        f"{origin}: {field!r} holds {repr(value)[:40]}, which is not text. Mend the record, "
        f"or name another field with {option('text_field', 'NAME')}."
    )
