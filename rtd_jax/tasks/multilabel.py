"""Multi-label classification: any number of labels for a whole text or pair, or none."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from jax import Array

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.batch import Batch
from rtd_jax.data.reading import ReadLog
from rtd_jax.errors import UserError
from rtd_jax.objectives.losses import binary_cross_entropy
from rtd_jax.tasks.cells import flag, label_key
from rtd_jax.tasks.examples import Example, distinct_labels
from rtd_jax.tasks.review import Review, label_scores
from rtd_jax.tasks.tables import read_label_sets
from rtd_jax.tasks.task import EncodedExample, Outputs, Prediction, Task
from rtd_jax.tasks.whole_texts import opens_piece, whole_pieces

log = logging.getLogger(__name__)

_THRESHOLDS = np.arange(5, 96) / 100


@dataclass(frozen=True)
class Multilabel(Task):
    """An example's target is the tuple of its labels. Its loss is the sum over all labels."""

    head = "sequence_classification"
    problem_type = "multi_label_classification"
    summary = "multi-label text classifier"
    main_score = "f1"
    no_prediction: ClassVar = {"labels": [], "probabilities": {}}
    ample_epochs: ClassVar[int] = 50  # each label has few examples
    rate_factor: ClassVar[float] = 3.0

    shares: tuple[float, ...] = ()  # of the training examples that have each label

    @classmethod
    def read(
        cls, source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        return read_label_sets(source, spec, config, log, labelled=labelled)

    def fit(self, examples: Sequence[Example]) -> Self:
        labels = distinct_labels(label for example in examples for label in example.target)
        file = examples[0].origin.file
        if len(labels) < 2:
            raise UserError(
                f"{file} has fewer than two different labels. Name their column with "
                "--set data.label_field=NAME, or use --task classification."
            )
        if all(flag(label) is not None for label in labels) and len(set(map(flag, labels))) > 1:
            raise UserError(
                f"{examples[0].origin} has a list of {' and '.join(labels)}, which does not name "
                "its labels. List the labels' names, or give each label a column of its own."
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
        for label, origin in unseen.items():
            if any(self.class_of(part) is not None for part in re.split("[|;,\n]", label)):
                raise UserError(
                    f"{origin} has {label!r}, which joins several labels. Part them as the "
                    "training file does, or write them as a list."
                )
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
