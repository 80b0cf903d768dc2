"""Reads sentences with a tag for each word: CoNLL files, or records that hold two lists."""

import re
from collections.abc import Iterator
from itertools import groupby

from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.reading import Origin, ReadLog, format_of, read_lines, read_table
from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Example, spell_label
from rtd_jax.tasks.tables import only_column

_COMMENT = re.compile(r"# [\w .-]+ = \S")  # a `#` alone is a word


def read_tagged_sentences(
    source: str, config: TaskConfig, log: ReadLog, *, labelled: bool
) -> Iterator[Example]:
    """A target is a tuple of (origin, tag), one for each word."""
    in_lines = format_of(source, config) in ("text", "tsv", "csv")
    return (_from_lines if in_lines else _from_records)(source, config, log, labelled)


def _from_lines(source: str, config: TaskConfig, log: ReadLog, labelled: bool) -> Iterator[Example]:
    first: tuple[Origin, int] | None = None
    for rows in _blocks(source, config, log):
        first = first or (rows[0][0], len(rows[0][1]))
        width = first[1]
        if labelled and width < 2:
            raise UserError(
                f"{first[0]} has one column. Write a word and its tag on each line, with a space "
                "or a tab between them, and leave a blank line after each sentence."
            )
        for origin, cells in rows:
            if len(cells) != width:
                raise UserError(
                    f"{origin} has {len(cells)} column(s), but {first[0]} has {width}. Give each "
                    "word the same columns, with tabs between them if a word holds a space."
                )
        word = _column(config.text_field, "text_field", width, default=1)
        words = tuple(cells[word] for _, cells in rows)
        if width == 1:
            yield Example(rows[0][0], words)
            continue
        tag = _column(config.label_field, "label_field", width, default=width)
        tags = tuple((origin, spell_label(cells[tag], origin)) for origin, cells in rows)
        yield Example(rows[0][0], words, tags)


def _blocks(
    source: str, config: TaskConfig, log: ReadLog
) -> Iterator[list[tuple[Origin, list[str]]]]:
    """The rows of each sentence. A blank line, a new document or a new file ends one."""
    lines = read_lines(source, config, log)

    def sentence_file(entry: tuple[Origin, str]) -> str | None:
        origin, line = entry
        return origin.file if line.strip() and not line.lstrip().startswith("-DOCSTART-") else None

    for file, block in groupby(lines, sentence_file):
        rows: list[tuple[Origin, list[str]]] = []
        for origin, line in block if file else ():
            if not rows and _COMMENT.match(line):
                log.skip("comment", origin)
                continue
            # Not `str.split`: a no-break space may be part of a word.
            text = line.strip(" \t")
            rows.append((origin, re.split(r" *\t[ \t]*" if "\t" in text else " +", text)))
        if rows:
            yield rows


def _column(chosen: str | None, setting: str, width: int, default: int) -> int:
    if chosen and not (chosen.isdecimal() and 1 <= int(chosen) <= width):
        raise UserError(
            f"data.{setting} is {chosen!r}, but the columns of a CoNLL file have no names. "
            f"Give a number from 1 to {width}."
        )
    return int(chosen or default) - 1


def _from_records(
    source: str, config: TaskConfig, log: ReadLog, labelled: bool
) -> Iterator[Example]:
    table = read_table(source, config, log)
    names = config.text_field or only_column(table, ("tokens", "words"), "text", [])
    word_column = table.require(names, "data.text_field")
    tag_names = [config.label_field] if config.label_field else ["tags", "ner_tags", "labels"]
    tag_column = next(filter(None, map(table.find, tag_names)), None)
    if labelled:
        tag_column = table.require(tag_column or tag_names[0], "data.label_field")
    for origin, fields in table:
        words = fields[word_column]
        if not isinstance(words, list):
            raise UserError(f"{origin}: {word_column!r} must be a list of words.")
        tags = None
        if tag_column:
            if not isinstance(cells := fields[tag_column], list) or len(cells) != len(words):
                raise UserError(
                    f"{origin}: {tag_column!r} must be a list of {len(words)} tags, one a word."
                )
            tags = tuple((origin, spell_label(cell, origin)) for cell in cells)
        yield Example(origin, tuple(map(str, words)), tags)
