"""Reads texts or pairs, with a label or a number for each, from the columns of a table."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.reading import Origin, ReadLog, Table, format_of, read_lines, read_table
from rtd_jax.data.reading.documents import is_prose
from rtd_jax.data.reading.table import ID_NAMES, TEXT_NAMES, fold
from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Example, is_missing
from rtd_jax.tasks.glue import COLA_COLUMNS, GLUE

_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("text", "pair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
LABEL_NAMES = ("labels", "class", "category", "sentiment", "target", "score", "rating", "value")
_TEXT_HEADER = re.compile(r'(^|\t)[ "]*(sentence|text)[ "]*(\t|$)', re.IGNORECASE)


def read_rows(
    source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
) -> tuple[list[Example], TaskSpec]:
    """A target is its cell as it stands, with "" for an empty one, or None if all are empty."""
    table = _open(source, spec, config, log)
    label = _label_column(table, spec, config, labelled=labelled)

    def target(origin: Origin, fields: dict[str, Any]) -> Any:
        return None if label is None else "" if fields[label] is None else fields[label]

    examples, texts = text_examples(table, spec, config, log, [label] if label else [], target)
    if not labelled and all(is_missing(example.target) for example in examples):
        examples = [example._replace(target=None) for example in examples]
    return examples, replace(spec, text_fields=texts, label_field=label)


def text_examples(
    table: Table,
    spec: TaskSpec,
    config: TaskConfig,
    log: ReadLog,
    labels: Sequence[str],
    target: Callable[[Origin, dict[str, Any]], Any],
) -> tuple[list[Example], tuple[str, ...]]:
    """An example for each record, and the columns besides `labels` that its texts came from."""
    texts = _text_columns(table, spec, config, labels)
    if both := [label for label in labels if label in texts]:
        raise UserError(
            f"{table.origin}: the column {both[0]!r} cannot be both the text and the label. "
            "Name them with --set data.text_field=NAME and --set data.label_field=NAME."
        )
    if not (labels or config.text_field or spec.text_fields or spec.name in GLUE):
        table.require_header(log)
    id_column = table.find_any(ID_NAMES)
    return [
        Example(
            origin,
            tuple(_text(fields[column], column, origin, log) for column in texts),
            target(origin, fields),
            None if id_column is None or is_missing(fields[id_column]) else str(fields[id_column]),
        )
        for origin, fields in table
    ], texts


def only_column(table: Table, names: Sequence[str], setting: str, besides: Sequence[Any]) -> str:
    """The one column that has a usual name, or else the only one left."""
    others = [
        column
        for column in table.columns
        if column not in besides and column not in map(table.find, ID_NAMES)
    ]
    if setting == "text":  # a name is not enough: `article` may hold an article's number
        worded = [column for column in others if not _holds_ids(table, column)]
        if any(is_prose(cell) for column in worded for cell in table.sample(column)):
            others = worded
    found = [column for column in map(table.find, names) if column in others] or others
    if len(found) != 1:
        raise UserError(
            f"{table.origin} has the columns {table.listing()}, and it is not clear which holds "
            f"the {setting}. Name it with --set data.{setting}_field=NAME. "
            "A CSV or TSV file needs a header row."
        )
    return str(found[0])


def _holds_ids(table: Table, column: str) -> bool:
    cells = [str(cell).strip() for cell in table.sample(column) if not is_missing(cell)]
    return fold(column) != "text" and all(
        re.fullmatch(r"[!-~]*[\d._/-][!-~]*\w|\d+( \w+)?", cell) for cell in cells
    )


def _open(source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog) -> Table:
    if spec.name not in GLUE or format_of(source, config) != "tsv":
        return read_table(source, config, log)
    top = [line for _, line in islice(read_lines(source, config, ReadLog()), 20)]
    headless = spec.name == "cola" and not any(map(_TEXT_HEADER.search, top))
    # GLUE's own files have unbalanced quotes, but never open with one. A quoted copy does.
    quoted = bool(top) and top[0].startswith('"')
    return read_table(source, config, log, header=COLA_COLUMNS if headless else None, quoted=quoted)


def _label_column(
    table: Table, spec: TaskSpec, config: TaskConfig, *, labelled: bool
) -> str | None:
    glue = GLUE.get(spec.name)
    if glue and not config.label_field:
        column = table.find(glue.label) or table.find("label")
        return (column or table.require(glue.label, "data.label_field")) if labelled else None
    if name := config.label_field or spec.label_field:
        return table.require(name, "data.label_field") if labelled else table.find(name)
    if not labelled:
        return None
    # A column is not taken for the label merely because it is left over: it may be anything.
    if not any(map(table.find, LABEL_NAMES)) or table.find("label"):
        return table.require("label", "data.label_field")
    return only_column(table, LABEL_NAMES, "label", [])


def _text_columns(
    table: Table, spec: TaskSpec, config: TaskConfig, labels: Sequence[str | None]
) -> tuple[str, ...]:
    pairs = [names for names in _PAIR_NAMES if all(map(table.find, names))]
    glue = GLUE.get(spec.name)
    names: tuple[str, ...]
    if config.text_field or config.pair_field:
        pair = [config.pair_field] if config.pair_field else spec.text_fields[1:]
        besides = [*labels, *map(table.find, pair)]
        names = (config.text_field or only_column(table, TEXT_NAMES, "text", besides), *pair)
    elif known := glue.texts if glue else spec.text_fields:
        # Copies of GLUE, and inputs for prediction, may have other usual names.
        usual = pairs if len(known) == 2 else [("text",)] * bool(table.find("text"))
        names = usual[0] if usual and not any(map(table.find, known)) else known
    elif pairs:
        names = pairs[0]
    else:
        column = only_column(table, TEXT_NAMES, "text", labels)
        # `sentence2` alone is half of a pair, whose other half must then be asked for.
        halves = [pair for pair in _PAIR_NAMES if pair[0][-1] == "1" and fold(column) in pair]
        names = halves[0] if halves else (column,)
    return tuple(map(table.require, names, ("data.text_field", "data.pair_field")))


def _text(cell: Any, column: str, origin: Origin, log: ReadLog) -> str:
    missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
    if missing or isinstance(cell, list | dict):
        found = "is missing" if missing else f"is {repr(cell)[:40]}"
        raise UserError(f"{origin}: {column!r} {found}, and text is needed. Mend or remove it.")
    if cell == "":
        log.warn("empty text", f"{origin} has no text in {column!r}. Such examples are kept.")
    return str(cell)
