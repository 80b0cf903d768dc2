"""Multi-label classification: any number of labels for a whole text or pair, or none."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.batch import Batch
from rtd_jax.data.reading import Origin, ReadLog, Table, read_table
from rtd_jax.data.reading.table import ID_NAMES, fold
from rtd_jax.errors import UserError
from rtd_jax.objectives.losses import binary_cross_entropy
from rtd_jax.tasks.examples import Example, distinct_labels, is_missing, label_key, spell_label
from rtd_jax.tasks.review import Review, label_scores
from rtd_jax.tasks.tables import LABEL_NAMES, read_rows, text_examples
from rtd_jax.tasks.tag_tables import list_items
from rtd_jax.tasks.task import EncodedExample, Outputs, Prediction, Task
from rtd_jax.tasks.whole_texts import opens_piece, whole_pieces

log = logging.getLogger(__name__)

_LIST_NAMES = ("labels", "label", "tags", "categories", "classes", "intents", "topics")
_YES, _NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n")
_FLAGS = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_TUPLE_OR_SET = re.compile(r"""[({](['"].*['"],?)[)}]|\(\)|set\(\)""")  # as pandas saves them
_THRESHOLDS = np.arange(5, 96) / 100


@dataclass(frozen=True)
class Multilabel(Task):
    """An example's target is the tuple of its labels. Its loss is the sum over all labels."""

    head = "sequence_classification"
    problem_type = "multi_label_classification"
    summary = "multi-label text classifier"
    main_score = "f1"
    ample_epochs: ClassVar[int] = 50  # each label has few examples
    rate_factor: ClassVar[float] = 3.0

    shares: tuple[float, ...] = ()  # of the training examples that have each label

    @classmethod
    def read(
        cls, source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        table = read_table(source, config, ReadLog())
        column = config.label_field or spec.label_field or table.find_any(_LIST_NAMES)
        if not column or not (config.label_field or table.find(column)):
            flags = [name for name in table.columns if _holds_flags(table, name)]
            column = column or table.find_any(LABEL_NAMES)  # a mere `rating` or `category`
            if len(flags) > bool(column and table.find(column)) and (labelled or spec.text_fields):
                return _from_flags(read_table(source, config, log), flags, spec, config, log)
        examples, spec = read_rows(
            source, replace(spec, label_field=column), config, log, labelled=labelled
        )
        if all(example.target is None for example in examples):
            return examples, spec
        separator = spec.label_separator or config.label_separator or _separator(examples)
        examples = [x._replace(target=_labels_in(x.target, separator, x.origin)) for x in examples]
        return examples, replace(spec, label_separator=separator)

    def fit(self, examples: Sequence[Example]) -> Self:
        labels = distinct_labels(label for example in examples for label in example.target)
        file = examples[0].origin.file
        if len(labels) < 2:
            raise UserError(
                f"{file} has fewer than two different labels. Name their column with "
                "--set data.label_field=NAME, or use --task classification."
            )
        if set(map(label_key, labels)) == {"0", "1"} and len(examples[0].target) > 2:
            raise UserError(
                f"{examples[0].origin} has a list of 0s and 1s, which does not name its labels. "
                "List the labels' names, or give each label a column of its own."
            )
        if all(len(example.target) <= 1 for example in examples):
            log.warning(
                f"No example in {file} has several labels. If its cells do hold several, say what "
                "parts them with --set data.label_separator=CHARACTER."
            )
        uses = Counter(key for x in examples for key in set(map(label_key, x.target)))
        shares = tuple(uses[label_key(label)] / (len(examples) + 1) for label in labels)
        return replace(self, labels=labels, shares=shares)

    def output_bias(self) -> np.ndarray:
        """Each label starts at its frequency, or the first epochs would go to learning that."""
        shares = np.array(self.shares)
        return np.log(shares / (1 - shares))

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        unseen = {
            label: example.origin
            for example in reversed(examples)
            for label in example.target or ()
            if self.class_of(label) is None
        }
        for label, origin in list(unseen.items())[:5]:
            log.warning(
                f"{origin} has the label {label!r}, which the training data does not have. "
                "It cannot be predicted, and counts as a miss."
            )
        return list(whole_pieces(self, examples, list(map(self._flags, examples))))

    @staticmethod
    def counted(batch: Batch) -> Array:
        return opens_piece(batch)

    @staticmethod
    def losses(logits: Array, batch: Batch) -> Array:
        return binary_cross_entropy(logits, batch.targets == 1).sum(-1)

    def blind_loss(self, cases: Sequence[EncodedExample]) -> float:
        return len(self.labels)

    def decode(self, case: EncodedExample, outputs: Outputs) -> Prediction:
        probabilities = _probabilities(outputs)
        chosen = [n for n in np.argsort(-probabilities) if probabilities[n] > self.spec.threshold]
        return {
            "labels": [self.labels[n] for n in chosen],
            "probabilities": dict(zip(self.labels, probabilities.tolist(), strict=True)),
        }

    def score(
        self, cases: Sequence[EncodedExample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        reviews = list(map(self.review, cases, predictions))
        pairs = [pair for review in reviews for pair in review.pairs]
        each = [scores["f1"] for scores in label_scores(pairs).values()]
        hits = 2 * sum(expected == predicted for expected, predicted in pairs)
        return {
            "f1": hits / max(len(pairs) + hits / 2, 1),
            "macro_f1": float(np.mean(each or 0.0)),
            "exact_match": float(np.mean([not review.badness for review in reviews])),
        }

    def review(self, case: EncodedExample, prediction: Prediction) -> Review:
        true, said = set(map(self.spelled, case.example.target)), set(prediction["labels"])
        pairs = [(x if x in true else None, x if x in said else None) for x in sorted(true | said)]
        badness = sum(abs((x in true) - prediction["probabilities"].get(x, 0)) for x in true ^ said)
        return Review(", ".join(sorted(true)), ", ".join(sorted(said)), badness, pairs)

    def calibrate(self, cases: Sequence[EncodedExample], outputs: Sequence[Outputs]) -> Self:
        """One threshold for all labels: the nearest to a half of those with the best micro F1."""
        truth = np.array([case.pieces[0].targets[0] for case in cases], bool)
        probabilities = np.array(list(map(_probabilities, outputs)))

        def merit(threshold: float) -> tuple[float, float]:
            said = probabilities > threshold
            return (said & truth).sum() / max(said.sum() + truth.sum(), 1), -abs(threshold - 0.5)

        return replace(self, spec=replace(self.spec, threshold=float(max(_THRESHOLDS, key=merit))))

    @property
    def calibration(self) -> dict[str, float]:
        return {"threshold": self.spec.threshold}

    def _flags(self, example: Example) -> np.ndarray | None:
        if example.target is None:
            return None
        classes = list(map(self.class_of, example.target))
        return np.isin(range(len(self.labels)), [n for n in classes if n is not None]).astype(
            np.int8
        )


def _probabilities(outputs: Outputs) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -outputs[0][0].astype(float)))


def _separator(examples: Sequence[Example]) -> str | None:
    """A bar or a semicolon outranks a comma, since names of labels hold commas more often."""
    cells = [x.target for x in examples if isinstance(x.target, str) and x.target[:1] != "["]
    counts = {mark: sum(mark in cell for cell in cells) for mark in "|;,\n"}
    chosen = next((mark for mark, count in counts.items() if count), None)
    if chosen and counts[","] > counts[chosen]:
        log.warning(
            f"{examples[0].origin.file}: labels are taken to be parted by {chosen!r}, but more "
            "cells have a comma. If that parts them, use --set data.label_separator=,"
        )
    return chosen


def _labels_in(cell: Any, separator: str | None, origin: Origin) -> tuple[str, ...]:
    if is_missing(cell):
        return ()
    if isinstance(cell, str) and (written := _TUPLE_OR_SET.fullmatch(cell)):
        cell = f"[{written[1] or ''}]"
    items = [cell]
    if isinstance(cell, list) or (isinstance(cell, str) and re.fullmatch(r"\[.*\]", cell, re.S)):
        items = list_items(cell)
        if isinstance(cell, str) and items == cell.split():  # in brackets, with no quotes
            items = cell[1:-1].split(",")
    elif isinstance(cell, str) and separator:
        items = cell.split(separator)
    items = [item.strip() if isinstance(item, str) else item for item in items]
    return tuple(spell_label(item, origin) for item in items if item != "")


def _flag(cell: Any) -> bool | None:
    return False if is_missing(cell) else _FLAGS.get(label_key(str(cell)))


def _holds_flags(table: Table, column: str) -> bool:
    """By its first filled cells, so that a slip in one is refused and does not hide the column."""
    flags = [_flag(cell) for cell in table.sample(column) if not is_missing(cell)]
    named = (
        column.strip() and fold(column) not in ID_NAMES and not fold(column).startswith("unnamed")
    )
    return bool(named) and 2 * flags.count(None) <= len(flags)


def _from_flags(
    table: Table, flags: list[str], spec: TaskSpec, config: TaskConfig, log: ReadLog
) -> tuple[list[Example], TaskSpec]:
    """A column for each label, which holds 1 or 0."""

    def labels(origin: Origin, fields: dict[str, Any]) -> tuple[str, ...]:
        for name in flags:
            if _flag(fields[name]) is None:
                raise UserError(f"{origin}: {name!r} is {fields[name]!r:.40}. Write 1 or 0.")
        return tuple(name for name in flags if _flag(fields[name]))

    log.use(table.origin.file, labels=f"{len(flags)} columns of 0 and 1")
    examples, texts = text_examples(table, spec, config, log, flags, labels)
    return examples, replace(spec, text_fields=texts)
