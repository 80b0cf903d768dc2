"""Regression: one number for a whole text or pair."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.reading.log import ReadLog
from rtd_jax.data.reading.roles import VALUE
from rtd_jax.errors import UserError
from rtd_jax.tasks.cells import parse_numbers
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.metrics import regression_scores
from rtd_jax.tasks.review import Review
from rtd_jax.tasks.tables import read_rows
from rtd_jax.tasks.task import EncodedExample, Outputs, Prediction, Task
from rtd_jax.tasks.whole_texts import opens_piece, whole_pieces


class Regression(Task):
    """The network learns standard scores, so that the targets' unit does not matter."""

    head = "sequence_classification"
    problem_type = "regression"
    summary = "regression model, whose one logit is the predicted value"
    main_score = "spearman"
    no_prediction: ClassVar = {"value": None}
    keeps_output_layer = False  # which is in the units of its old targets

    @classmethod
    def read(
        cls, source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        examples, spec = read_rows(source, spec, config, log, VALUE, labelled=labelled)
        if all(example.target is None for example in examples):
            return examples, spec
        decimal = "point" if spec.name == "stsb" and config.decimal == "auto" else config.decimal
        values = parse_numbers([(each.origin, each.target) for each in examples], decimal)
        return [e._replace(target=value) for e, value in zip(examples, values, strict=True)], spec

    def fit(self, examples: Sequence[Example]) -> Self:
        values = np.array([example.target for example in examples])
        if np.ptp(values) == 0:
            raise UserError(
                f"Every example in {examples[0].origin.file} has the value {values[0]:g}. Add "
                "examples of another, or name the right column with --set data.label_field=NAME."
            )
        mean, scale = float(values.mean()), float(values.std())
        spec = replace(self.spec, target_mean=mean, target_scale=scale)
        return replace(self, spec=spec, labels=("value",))

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        mean, scale = self.spec.target_mean, self.spec.target_scale
        targets = [
            None if each.target is None else np.float32((each.target - mean) / scale)
            for each in examples
        ]
        return list(whole_pieces(self, examples, targets))

    @staticmethod
    def counted(batch: Batch) -> Array:
        """Each piece's first token. `IGNORED` could be a true target here."""
        return opens_piece(batch)

    @staticmethod
    def losses(logits: Array, batch: Batch) -> Array:
        return (logits[..., 0] - batch.targets) ** 2

    def blind_loss(self, cases: Sequence[EncodedExample]) -> float:
        """One outlier among the validation values can make it huge."""
        return max(1.0, float(np.mean([float(case.pieces[0].targets[0]) ** 2 for case in cases])))

    def decode(self, case: EncodedExample, outputs: Outputs) -> Prediction:
        return {"value": float(outputs[0][0, 0]) * self.spec.target_scale + self.spec.target_mean}

    def score(
        self, cases: Sequence[EncodedExample], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        truth = [case.example.target for case in cases]
        return regression_scores(truth, [each["value"] for each in predictions])

    def review(self, case: EncodedExample, prediction: Prediction) -> Review:
        true, said = case.example.target, prediction["value"]
        return Review(f"{true:g}", f"{said:.4g}", abs(true - said))

    @property
    def best_by(self) -> str:
        """An epoch can rank the examples well and still be far from their values."""
        return self.main_score if self.spec.name == "stsb" else "loss"

    def is_placeholder(self, target: Any) -> bool:
        return target == -1

    def in_target_units(self, params: Params) -> tuple[TaskSpec, Params]:
        output = {name: self.spec.target_scale * x for name, x in params["head"]["output"].items()}
        output["bias"] += self.spec.target_mean
        plain = replace(self.spec, target_mean=0.0, target_scale=1.0)
        return plain, params | {"head": params["head"] | {"output": output}}
