"""Reads CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.reading.log import Origin, ReadLog
from rtd_jax.data.reading.readers import read_lines
from rtd_jax.data.reading.table import fold
from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Example, spell_label
from rtd_jax.tasks.metrics import split_tag
from rtd_jax.tasks.tag_tables import TAG_NAME, WORD_NAMES

Row = tuple[Origin, list[str]]

_NUMBERING = re.compile(r"\d+([-.]\d+)?")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # `2-3` spans two words, and `4.1` is unspoken
_COMMENT_MARKS = ("#", ";", "%%")
_UNIVERSAL_COLUMNS, _UPOS = 10, 3  # in CoNLL-U


def read_conll(
    source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
) -> tuple[list[Example], TaskSpec]:
    """A target is a tuple of (origin, tag), one for each word. The spec remembers the columns."""
    sentences = _sentences(source, config, log)
    if not sentences:
        return [], spec
    first, cells = sentences[0][0]
    if _is_header(cells):
        log.skip("header", sentences[0].pop(0)[0])
        if not (sentences := list(filter(None, sentences))):
            return [], spec
    width = len(cells)
    if labelled and width < 2:
        raise UserError(
            f"{first} has one column. Write a word and its tag on each line, with a space or a "
            "tab between them, and leave a blank line after each sentence."
        )
    if width == 1:
        return [Example(rows[0][0], tuple(row[0] for _, row in rows)) for rows in sentences], spec

    numbered = (
        _share(_NUMBERING.fullmatch, (row[0] for rows in sentences for _, row in rows)) > 0.95
    )
    if numbered and width >= _UNIVERSAL_COLUMNS:
        sentences = [
            [row for row in rows if not _NO_WORD.fullmatch(row[1][0])] for rows in sentences
        ]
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
    plain = [_cells(line) for _, line in lines if _is_filled(line) and line[0] not in "#;%"]
    width = Counter(map(len, plain)).most_common(1)[0][0] if plain else 2
    ends = {cell for cells in plain for cell in cells[-1:]}

    def is_comment(line: str) -> bool:
        """These marks are also words, so only a line's failure to fit the table tells a comment."""
        if not line.startswith(_COMMENT_MARKS):
            return False
        word, last = (cells := _cells(line))[0], cells[-1]
        is_tag = width == 1 or last in ends or last == last.upper() or bool(split_tag(last)[0])
        return len(cells) != width or " " in word or (word in _COMMENT_MARKS and not is_tag)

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


def _is_header(cells: list[str]) -> bool:
    names = list(map(fold, cells))
    return any(x in WORD_NAMES for x in names) and any(TAG_NAME.match(x) for x in names)


def _find_columns(
    sentences: list[list[Row]], config: TaskConfig, numbered: bool
) -> tuple[int, int]:
    """The words' column and the tags'. They are the same if there seem to be no tags."""
    columns = list(zip(*(row for rows in sentences for _, row in rows), strict=True))
    word = _chosen(config.text_field, "text_field", len(columns))
    tag = _chosen(config.label_field, "label_field", len(columns))
    if tag is None and numbered and len(columns) >= _UNIVERSAL_COLUMNS:
        tag = _UPOS + _spells(columns[1], columns[_UPOS])  # CoNLL-2009 has a second lemma there
    elif tag is None:
        tag = _tag_column(columns, word)
    if word is not None:
        return word, tag

    # Columns full of digits count things, and those of few values name sentences or files.
    variety = {
        n: len(set(column))
        for n, column in enumerate(columns)
        if n != tag and _share(re.compile(r"\d").search, column) <= 0.95
    }
    word = next((n for n in variety if 2 * variety[n] > max(variety.values())), None)
    if word is None:
        return (tag, tag) if numbered else (int(tag == 0), tag)
    if (
        not config.label_field
        and len(set(columns[tag])) > 2 * variety[word]
        and not _marks(columns[tag])
    ):
        raise _unclear(sentences[0][0][0])  # the tags seem to come first
    return word, tag


def _tag_column(columns: list[tuple[str, ...]], word: int | None) -> int:
    """The last column that marks entities, or else the last that is no placeholder or lemma."""
    others = [n for n, column in enumerate(columns) if n != word and set(column) - {"_", "-"}]
    marking = [n for n in others if n > 0 and _marks(columns[n])]
    # The first column may have words such as "I", so it takes more to believe that it has the tags.
    if 0 in others and _marks(columns[0]) > max([0.9, *(_marks(columns[n]) for n in marking)]):
        return 0
    if not marking:
        skips = len(others) > 2 and _spells(columns[0], columns[-1])
        return others[-1 - skips] if others else len(columns) - 1
    # Where entities nest, the inner ones follow in a column of the same types, which may be empty.
    while len(marking) > 1:
        outer, inner = (_types(columns[n]) for n in marking[-2:])
        if not inner <= outer or (not inner and "NP" in outer):  # chunks hold no entities
            break
        marking.pop()
    return marking[-1]


def _spells(words: tuple[str, ...], lemmas: tuple[str, ...]) -> bool:
    pairs = [(fold(a), fold(b)) for a, b in zip(words, lemmas, strict=True) if a.isalpha()]
    return 3 * sum(a == b for a, b in pairs) > len(pairs)


def _marks(column: tuple[str, ...]) -> float:
    """The share of cells that mark entities or their absence, or 0 if it is too small to tell."""
    share = _share(lambda tag: split_tag(tag)[0], (x for x in column if x not in ("_", "-")))
    return share if share > 0.25 else 0


def _types(tags: tuple[str, ...]) -> set[str]:
    return {kind for place, kind in map(split_tag, set(tags) - {"_", "-"}) if place != "O"}


def _share(test: Callable[[str], object], cells: Iterable[str]) -> float:
    results = [bool(test(cell)) for cell in cells]
    return sum(results) / max(len(results), 1)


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
