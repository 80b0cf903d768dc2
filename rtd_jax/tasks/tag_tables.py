"""Reads tagged words from named columns, with a sentence or a single word in each record."""

import ast
import re
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.reading.log import Origin, ReadLog
from rtd_jax.data.reading.readers import format_of, read_lines, read_table
from rtd_jax.data.reading.table import TEXT_NAMES, Record, Table, fold
from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Example, is_missing, spell_label
from rtd_jax.tasks.tables import only_column

WORD_NAMES = ("tokens", "words", "token", "word", "form")
_TAG_NAMES = ("tags", "ner_tags", "labels", "tag", "ner_tag", "label", "ner", "upos", "pos")
_NUMPY_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+)[\s,]*""")
TAG_NAME = re.compile(r"(ner|ne|u?pos|tags?|labels?)([\W_]|$)")
_SENTENCE_ID = re.compile(r"(sent|sentence|doc|document)[ _-]*(id|idx|index|no|num|number|#)?")
_LONGEST_SENTENCE = 200  # words


def is_table(source: str, config: TaskConfig) -> bool:
    """Whether a source has records, or a header near its top. Otherwise it is a CoNLL file."""
    if format_of(source, config) not in ("text", "tsv", "csv"):
        return True
    words = {*WORD_NAMES, "text", "sentence", fold(config.text_field or "text")}
    tags = {*_TAG_NAMES, fold(config.label_field or "tag")}
    top = [line for _, line in islice(read_lines(source, config, ReadLog()), 50)]
    if any(line.startswith("# ") for line in top) and any("\t" in line for line in top):
        return False  # tables have no comments
    for number, line in enumerate([x for x in top if x.strip(" \t,;|")][:4]):
        names = {fold(cell.strip('" ')) for cell in re.split(r"[,;|\t]", line)}
        has_ids = any(map(_SENTENCE_ID.fullmatch, names))
        # Further down, `word` and `label` with a tab between may be a row of a CoNLL file.
        if names & words and (has_ids or (names & tags and (number == 0 or "\t" not in line))):
            return len(names) > 1
    return False


def read_tag_table(
    source: str, config: TaskConfig, log: ReadLog, *, labelled: bool
) -> list[Example]:
    table = read_table(source, config, log)
    tag_names = [config.label_field] if config.label_field else _TAG_NAMES
    tags = table.find_any(tag_names)
    if labelled:
        tags = table.require(tags or tag_names[0], "data.label_field")
    usual = table.find_any(WORD_NAMES)
    name = config.text_field or usual or only_column(table, TEXT_NAMES, "text", [tags])
    words = table.require(name, "data.text_field")
    ids = [x for x in table.columns if x != words and _SENTENCE_ID.fullmatch(fold(x))]
    if not ids and (plain := table.find("id")):  # it may also number the words
        ids = [plain] * any(a == b for a, b in pairwise(table.sample(plain)))

    if any(
        len(list_items(cell)) > 1 or isinstance(cell, list) for cell in table.sample(tags or words)
    ):
        rows = [
            (origin, list_items(fields[words]), list_items(fields[tags]) if tags else None)
            for origin, fields in table
        ]
        for origin, texts, cells in rows:
            if cells is not None and len(cells) != len(texts):
                raise UserError(
                    f"{origin}: {tags!r} must be a list of {len(texts)} tags, one a word."
                )
        return [
            _example([(origin, x) for x in texts], cells, origin, labelled)
            for origin, texts, cells in rows
        ]
    return [
        _example(
            [(origin, fields[words]) for origin, fields in records],
            [fields[tags] for _, fields in records] if tags else None,
            records[0].origin,
            labelled,
        )
        for records in _sentences(table, ids)
    ]


def _sentences(table: Table, ids: list[str]) -> list[list[Record]]:
    """A new id opens a sentence or, in a table without ids, an empty row does."""
    sentences: list[list[Record]] = []
    current: dict[str, Any] = {}
    line = -1
    for record in table:
        given = {name: record.fields[name] for name in ids if not is_missing(record.fields[name])}
        opens = current | given != current if ids else record.origin.line != line + 1
        if opens or not sentences:
            sentences.append([])
        sentences[-1].append(record)
        current, line = current | given, record.origin.line
    if len(sentences) == 1 and len(sentences[0]) > _LONGEST_SENTENCE:
        raise UserError(
            f"{table.origin}: nothing says where its sentences end. Add a column 'sentence_id', "
            "or an empty row after each sentence."
        )
    return sentences


def list_items(cell: Any) -> list[Any]:
    """A list, or what a sheet makes of one: its items in brackets, or with spaces between."""
    if isinstance(cell, list):
        return cell
    if isinstance(cell, str) and re.fullmatch(r"\[.*\]", cell, re.DOTALL):
        with suppress(ValueError, SyntaxError):  # NumPy prints no commas, which would join strings
            return list(ast.literal_eval(re.sub(_NUMPY_GAP, r"\1, ", cell)))
    return [] if cell is None else str(cell).split()


def _example(
    words: list[tuple[Origin, Any]], tags: list[Any] | None, origin: Origin, labelled: bool
) -> Example:
    if empty := [at for at, word in words if word is None]:
        raise UserError(f"{empty[0]} has a word that is missing. Mend or remove it.")
    texts = tuple(str(word) for _, word in words)
    if tags is None or (not labelled and all(map(is_missing, tags))):
        return Example(origin, texts)
    spelt = ((at, spell_label(tag, at)) for (at, _), tag in zip(words, tags, strict=True))
    return Example(origin, texts, tuple(spelt))
