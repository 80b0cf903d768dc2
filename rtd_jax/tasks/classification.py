"""Tasks with one result for a whole text or pair: classification and regression."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from rtd_jax.config import TaskConfig
from rtd_jax.data.pieces import IGNORED, Piece
from rtd_jax.data.reading import ReadLog, parse_numbers
from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Example, distinct_labels, label_key, spell_label, unknown_label
from rtd_jax.tasks.glue import GLUE
from rtd_jax.tasks.metrics import classification_scores, regression_scores
from rtd_jax.tasks.spec import TaskSpec
from rtd_jax.tasks.tables import read_rows
from rtd_jax.tasks.task import Case, Outputs, Prediction, Task

logger = logging.getLogger(__name__)

_FEW_EXAMPLES = 20  # among so few, a label that occurs once is no sign of a slip
_TEXTS_AT_ONCE = 8192  # the tokenizer's own records are far larger than the ids


class Classification(Task):
    head = "classification"

    @classmethod
    def read(
        cls, source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        examples, spec = read_rows(source, spec, config, log, labelled=labelled)
        if not labelled and all(example.target in (None, "") for example in examples):
            return [example._replace(target=None) for example in examples], spec
        glue = GLUE.get(spec.name)
        aliases = dict(zip(glue.other_labels, glue.labels, strict=True)) if glue else {}
        labels = (spell_label(example.target, example.origin) for example in examples)
        return [
            example._replace(target=aliases.get(label_key(label), label))
            for example, label in zip(examples, labels, strict=True)
        ], spec

    def fit(self, examples: Sequence[Example]) -> Self:
        if glue := GLUE.get(self.spec.name):
            return replace(self, labels=glue.labels)
        labels, file = distinct_labels(e.target for e in examples), examples[0].origin.file
        if len(labels) < 2:
            raise UserError(
                f"Every example in {file} has the label {labels[0]!r}. Add examples of another, "
                "or name the right column with --set data.label_field=NAME."
            )
        uses = Counter(label_key(example.target) for example in examples)
        lone = [example for example in examples if uses[label_key(example.target)] == 1]
        if lone and len(examples) > _FEW_EXAMPLES:
            logger.warning(
                "%d label(s) occur only once, first %r at %s. Check the spelling.",
                *(len(lone), lone[0].target, lone[0].origin),
            )
        return replace(self, labels=labels)

    def encode(self, examples: Sequence[Example]) -> list[Case]:
        return list(_whole_pieces(self, examples, [self._target(each) for each in examples]))

    def decode(self, case: Case, outputs: Outputs) -> Prediction:
        logits = outputs[0][0].astype(float)
        probabilities = np.exp(logits - np.logaddexp.reduce(logits))
        return {
            "label": self.labels[logits.argmax()],
            "probabilities": dict(zip(self.labels, probabilities.tolist(), strict=True)),
        }

    def score(self, cases: Sequence[Case], predictions: Sequence[Prediction]) -> dict[str, float]:
        truth = [case.pieces[0].targets[0] for case in cases]
        predicted = [self.labels.index(each["label"]) for each in predictions]
        return classification_scores(truth, predicted, len(self.labels))

    def _target(self, example: Example) -> np.int32 | None:
        if example.target is None:
            return None
        if (index := self.class_of(example.target)) is None:
            raise unknown_label(example.target, example.origin, self.labels)
        return np.int32(index)


class Regression(Task):
    """The network learns standard scores, so that the targets' unit does not matter."""

    head = "regression"

    @classmethod
    def read(
        cls, source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        examples, spec = read_rows(source, spec, config, log, labelled=labelled)
        if not labelled and all(example.target in (None, "") for example in examples):
            return [example._replace(target=None) for example in examples], spec
        values = parse_numbers([(each.origin, each.target) for each in examples], config.decimal)
        return [e._replace(target=value) for e, value in zip(examples, values, strict=True)], spec

    def fit(self, examples: Sequence[Example]) -> Self:
        values = np.array([example.target for example in examples])
        if np.ptp(values) == 0:
            raise UserError(
                f"Every example in {examples[0].origin.file} has the value {values[0]:g}. Add "
                "examples of another, or name the right column with --set data.label_field=NAME."
            )
        mean, scale = float(values.mean()), float(values.std())
        return replace(self, spec=replace(self.spec, target_mean=mean, target_scale=scale))

    def encode(self, examples: Sequence[Example]) -> list[Case]:
        mean, scale = self.spec.target_mean, self.spec.target_scale
        targets = [
            None if each.target is None else np.float32((each.target - mean) / scale)
            for each in examples
        ]
        return list(_whole_pieces(self, examples, targets))

    def decode(self, case: Case, outputs: Outputs) -> Prediction:
        return {"value": float(outputs[0][0, 0]) * self.spec.target_scale + self.spec.target_mean}

    def score(self, cases: Sequence[Case], predictions: Sequence[Prediction]) -> dict[str, float]:
        truth = [case.example.target for case in cases]
        return regression_scores(truth, [each["value"] for each in predictions])


def _whole_pieces(
    task: Task, examples: Sequence[Example], targets: Sequence[np.number | None]
) -> Iterator[Case]:
    rooms = {count: task.room(count) for count in (1, 2)}
    for first in range(0, len(examples), _TEXTS_AT_ONCE):
        some = slice(first, first + _TEXTS_AT_ONCE)
        encoded = iter(task.tokenizer.encode([t for each in examples[some] for t in each.texts]))
        for example, target in zip(examples[some], targets[some], strict=True):
            texts = [next(encoded) for _ in example.texts]
            room = rooms[len(texts)]
            truncated = sum(map(len, texts)) > room
            tokens, types = task.tokenizer.frame(*(_cut(texts, room) if truncated else texts))
            expected = None
            if target is not None:
                expected = np.full(len(tokens), IGNORED, target.dtype)
                expected[0] = target
            yield Case(example, [Piece(tokens, types, expected)], truncated=truncated)


def _cut(texts: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Takes from the end of the longer text first, as transformers does."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    kept = shorter if len(first) <= len(second) else room - shorter
    return [first[:kept], second[: room - kept]]
