"""Scores a fine-tuned model on labelled data: during a run, and for `rtd evaluate`."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from rtd_jax.config.parsing import update
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.reading import ReadLog
from rtd_jax.errors import UserError
from rtd_jax.inference.forward import Forward
from rtd_jax.inference.predict import decode_cases, run_cases, task_of
from rtd_jax.models.stored import StoredModel
from rtd_jax.objectives.losses import mean
from rtd_jax.tasks.objective import loss_sums
from rtd_jax.tasks.review import analysis
from rtd_jax.tasks.task import EncodedExample, Prediction, Task, report_truncation
from rtd_jax.training.objective import Sums

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    task: Task
    cases: Sequence[EncodedExample]
    predictions: list[Prediction]
    scores: dict[str, float]

    @classmethod
    def of(
        cls, task: Task, forward: Forward, cases: Sequence[EncodedExample], calibrate: bool = False
    ) -> "Scored":
        """A task that pools its outputs gives its loss among its scores."""
        parts: list[Sums] = []

        def add_loss(*outputs_and_batch: Any) -> None:
            parts.append(loss_sums(type(task), *outputs_and_batch))

        outputs = run_cases(forward, cases, None if task.spec.pooling else add_loss)
        total, count = (sum(float(part[name]) for part in parts) for name in ("loss", "targets"))
        task = task.calibrate(cases, outputs) if calibrate else task
        predictions = decode_cases(task, cases, outputs)
        scores = {"loss": mean(total, count)} | task.score(cases, predictions)
        return cls(task, cases, predictions, scores)

    def analysis(self) -> dict[str, Any]:
        reviews = list(filter(None, map(self.task.review, self.cases, self.predictions)))
        return analysis((case.example for case in self.cases), reviews) if reviews else {}


def evaluate_task(stored: StoredModel, sources: Sequence[str], **reading: Any) -> dict[str, Any]:
    task, config, examples = task_of(stored), update(TaskConfig(), reading), []
    for source in sources:
        tally = ReadLog()
        examples += task.read(source, task.spec, config, tally, labelled=True)[0]
        tally.report()
    if not examples:
        raise UserError(f"{', '.join(sources)} has no examples. Give a file with at least one.")
    cases = task.encode(examples)
    cut = report_truncation(cases, task.spec.sequence_length)
    forward = Forward(stored.network.spec, stored.network.params, stored.dtype, task.spec.pooling)
    scored = Scored.of(task, forward, cases)
    about = {"task": task.spec.name, "step": stored.run.step if stored.run else None}
    return about | {"examples": len(cases), "truncated": cut} | scored.scores | scored.analysis()
