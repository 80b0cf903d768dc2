"""Classification: one label for a whole text or pair."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.reading import ReadLog
from rtd_jax.data.reading.roles import LABEL
from rtd_jax.errors import UserError
from rtd_jax.tasks.cells import label_key, list_items, spell_label
from rtd_jax.tasks.examples import (
    Example,
    Labels,
    Prediction,
    distinct_labels,
    refuse_joined_labels,
    refuse_missing_marks,
    unknown_label,
)
from rtd_jax.tasks.glue import GLUE
from rtd_jax.tasks.head import EncodedExample, Outputs
from rtd_jax.tasks.metrics import classification_scores
from rtd_jax.tasks.reader import Reader
from rtd_jax.tasks.scorer import Review, Scorer
from rtd_jax.tasks.tables import read_rows
from rtd_jax.tasks.task import TaskKind
from rtd_jax.tasks.whole_texts import WholeTextHead

logger = logging.getLogger(__name__)

_FEW_EXAMPLES = 20  # among so few, a label that occurs once is no sign of a slip


class ClassReader(Reader):
    def read(
        self, source: str, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        training = not self.spec.text_fields
        examples, spec = read_rows(source, self.spec, config, log, LABEL, labelled=labelled)
        if all(example.target is None for example in examples):
            return examples, spec
        glue = GLUE.get(spec.name)
        aliases = dict(zip(glue.other_labels, glue.labels, strict=True)) if glue else {}
        labels = (spell_label(list_items(x.target) or x.target, x.origin) for x in examples)
        examples = [
            example._replace(target=aliases.get(label_key(label), label))
            for example, label in zip(examples, labels, strict=True)
        ]
        if training:
            origins = {example.target: example.origin for example in reversed(examples)}
            refuse_missing_marks(origins)
            refuse_joined_labels(origins)
        return examples, spec

    def fit(self, examples: Sequence[Example]) -> tuple[TaskSpec, Labels]:
        if glue := GLUE.get(self.spec.name):
            return self.spec, Labels(glue.labels)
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
        return self.spec, labels


class ClassHead(WholeTextHead):
    problem_type = "single_label_classification"
    no_prediction: ClassVar = {"label": None, "probabilities": {}}

    def target(self, example: Example) -> np.int32:
        if (index := self.labels.class_of(example.target)) is None:
            raise unknown_label(example.target, example.origin, self.labels)
        return np.int32(index)

    def decode(self, case: EncodedExample, outputs: Outputs) -> Prediction:
        logits = outputs[0][0].astype(float)
        probabilities = np.exp(logits - np.logaddexp.reduce(logits))
        return {
            "label": self.labels[logits.argmax()],
            "probabilities": dict(zip(self.labels, probabilities.tolist(), strict=True)),
        }


class ClassScorer(Scorer):
    def score(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        truth = [self.labels.index(self.labels.spelled(each.target)) for each in examples]
        predicted = [self.labels.index(each["label"]) for each in predictions]
        positive = self.labels.class_of(self.positive_label or "")
        return classification_scores(truth, predicted, len(self.labels), positive or 0)

    def review(self, example: Example, prediction: Prediction) -> Review:
        true, said = self.labels.spelled(example.target), prediction["label"]
        doubt = 1 - prediction["probabilities"][true]
        return Review(true, said, doubt * (true != said), [(true, said)])

    @property
    def best_by(self) -> str:
        return {"cola": "matthews", "mrpc": "f1", "qqp": "f1"}.get(self.spec.name, "accuracy")

    @property
    def positive_label(self) -> str | None:
        return (self.spec.positive_label or self.labels[1]) if len(self.labels) == 2 else None


CLASSIFICATION = TaskKind("text classifier", ClassReader, ClassHead, ClassScorer)
