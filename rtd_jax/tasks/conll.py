"""Reads CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from dataclasses import replace
from itertools import groupby

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.reading.log import Origin, ReadLog
from rtd_jax.data.reading.readers import read_lines
from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Example, spell_label
from rtd_jax.tasks.metrics import split_tag

Row = tuple[Origin, list[str]]

_NUMBERING = re.compile(r"\d+([-.]\d+)?")
_UNIVERSAL_COLUMNS, _UPOS = 10, 3  # in CoNLL-U


def read_conll(
    source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
) -> tuple[list[Example], TaskSpec]:
    """A target is a tuple of (origin, tag), one for each word. The spec remembers the columns."""
    sentences = _sentences(source, config, log)
    if not sentences:
        return [], spec
    first, cells = sentences[0][0]
    width = len(cells)
    if labelled and width < 2:
        raise UserError(
            f"{first} has one column. Write a word and its tag on each line, with a space or a "
            "tab between them, and leave a blank line after each sentence."
        )
    if width == 1:
        return [Example(rows[0][0], tuple(row[0] for _, row in rows)) for rows in sentences], spec

    numbered = all(_NUMBERING.fullmatch(row[0]) for rows in sentences for _, row in rows)
    if numbered and width == _UNIVERSAL_COLUMNS:  # `2-3` spans two words, and `4.1` is unspoken
        sentences = [[row for row in rows if row[1][0].isdecimal()] for rows in sentences]
        sentences = list(filter(None, sentences))
    if spec.columns[:1] != (width,):
        spec = replace(spec, columns=(width, *_find_columns(sentences, config, numbered)))
    _, word, tag = spec.columns
    if word == tag:
        if labelled:
            raise _unclear(first)
        return [Example(rows[0][0], tuple(r[word] for _, r in rows)) for rows in sentences], spec
    return [
        Example(
            rows[0][0],
            tuple(row[word] for _, row in rows),
            tuple((origin, spell_label(row[tag], origin)) for origin, row in rows),
        )
        for rows in sentences
    ], spec


def _sentences(source: str, config: TaskConfig, log: ReadLog) -> list[list[Row]]:
    """Rows of equal width. A blank line, a new document or a new file ends a sentence."""
    lines = list(read_lines(source, config, log))
    plain = [_cells(line) for _, line in lines if _is_filled(line) and not line.startswith("#")]
    width = Counter(map(len, plain)).most_common(1)[0][0] if plain else 2
    ends = {cell for cells in plain for cell in cells[-1:]}

    def is_comment(line: str) -> bool:
        """A `#` also begins words, so only its failure to fit the table tells a comment."""
        if not line.startswith("#"):
            return False
        cells = _cells(line)
        fits = width == 1 or cells[-1] in ends or bool(split_tag(cells[-1])[0])
        return len(cells) != width or not fits

    sentences = []
    for file, block in groupby(lines, lambda each: each[0].file if _is_filled(each[1]) else None):
        rows: list[Row] = []
        for origin, line in block if file else ():
            if is_comment(line):
                log.skip("comment", origin)
            elif len(cells := _cells(line)) == width:
                rows.append((origin, cells))
            elif len(cells) == width - 1 and line[0] in " \t" and cells[-1] in ends:
                log.skip("tag of a word that is only a space", origin)
            elif len(cells) > width > 1 and "\t" not in line and split_tag(cells[-1])[0]:
                spaces = len(cells) - width + 1
                log.warn("spaces", f"{origin} was taken to have a word with a space in it.")
                rows.append((origin, [" ".join(cells[:spaces]), *cells[spaces:]]))
            else:
                raise UserError(
                    f"{origin} has {len(cells)} column(s), but most lines have {width}. Give each "
                    "word the same columns, with tabs between them if a word holds a space."
                )
        sentences += [rows] if rows else []
    return sentences


def _is_filled(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("-DOCSTART-")


def _cells(line: str) -> list[str]:
    """Not `str.split`: a no-break space may be part of a word."""
    text = line.strip(" \t")
    return re.split(r" *\t[ \t]*" if "\t" in text else " +", text)


def _find_columns(
    sentences: list[list[Row]], config: TaskConfig, numbered: bool
) -> tuple[int, int]:
    """The words' column and the tags'. They are the same if there seem to be no tags."""
    origin, cells = sentences[0][0]
    values = [{row[n] for rows in sentences for _, row in rows} for n in range(len(cells))]
    word = _chosen(config.text_field, "text_field", len(cells))
    tag = _chosen(config.label_field, "label_field", len(cells))
    if tag is None:
        universal = numbered and len(cells) == _UNIVERSAL_COLUMNS
        tag = _UPOS if universal else _tag_column(values, besides=word)
    if word is not None:
        return word, tag

    # Columns of numbers count words or characters. Those of few values name sentences or files.
    texts = [n for n, each in enumerate(values) if not all(map(_NUMBERING.fullmatch, each))]
    most = max((len(values[n]) for n in texts if n != tag), default=0)
    word = next((n for n in texts if n != tag and 2 * len(values[n]) > most), None)
    if word is None:
        return (tag, tag) if numbered else (0, tag)
    if (
        not config.label_field
        and len(values[tag]) > 2 * len(values[word])
        and not _kinds(values[tag])
    ):
        raise _unclear(origin)  # the tags seem to come first
    return word, tag


def _tag_column(values: list[set[str]], besides: int | None) -> int:
    """The last column that marks entities, or else the last that is more than a placeholder."""
    columns = [n for n in range(len(values)) if n != besides]
    marking = [n for n in columns if all(split_tag(tag)[0] for tag in values[n])]
    if not marking or (marking[-1] != columns[-1] and not _kinds(values[marking[-1]])):
        return next((n for n in reversed(columns) if values[n] - {"_", "-"}), columns[-1])
    # Where entities nest, the inner ones follow in a column of the same types.
    while len(marking) > 1 and _kinds(values[marking[-1]]) <= _kinds(values[marking[-2]]):
        marking.pop()
    return marking[-1]


def _kinds(tags: set[str]) -> set[str]:
    return {kind for place, kind in map(split_tag, tags) if place not in ("", "O")}


def _chosen(column: str | None, setting: str, width: int) -> int | None:
    if column and not (column.isdecimal() and 1 <= int(column) <= width):
        raise UserError(
            f"data.{setting} is {column!r}, but the columns of a CoNLL file have no names. "
            f"Give a number from 1 to {width}."
        )
    return int(column) - 1 if column else None


def _unclear(origin: Origin) -> UserError:
    return UserError(
        f"{origin}: it is not clear which column holds the words, and which the tags. Number "
        "them from 1, with --set data.text_field=NUMBER and --set data.label_field=NUMBER."
    )
