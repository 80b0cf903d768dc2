"""Fine-tuning: a model and a task's files in, a workdir and its scores out."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from rtd_jax.batch import Batch, Params
from rtd_jax.config import FinetuneConfig
from rtd_jax.data.reading import describe_sources
from rtd_jax.errors import UserError
from rtd_jax.nn.networks import TaskModel
from rtd_jax.recipes import flatten, update
from rtd_jax.specs import NetworkSpec
from rtd_jax.storage import Folder, Location
from rtd_jax.tasks.batches import TaskBatches
from rtd_jax.tasks.catalog import default_config, task_class
from rtd_jax.tasks.glue import GLUE, submission
from rtd_jax.tasks.objective import TaskObjective, loss_of_outputs
from rtd_jax.tasks.task import Case, Outputs, Task
from rtd_jax.tasks.transfer import starting_weights
from rtd_jax.training import hosts
from rtd_jax.training.loop import Job
from rtd_jax.training.parallel import Layout
from rtd_jax.training.trainer import Trainer
from rtd_jax.training.workdir import Record, write_record
from rtd_jax.workflows.forward import Forward
from rtd_jax.workflows.hardware import compute_for, find_platform, with_hardware
from rtd_jax.workflows.loading import Stored, load_model
from rtd_jax.workflows.predicting import decode_cases, run_cases
from rtd_jax.workflows.running import open_run
from rtd_jax.workflows.task_data import TaskData, predictions_name, read_task_data

log = logging.getLogger(__name__)

Result = dict[str, Any]


def finetune(
    model: Location,
    *,
    task: str,
    train: Location,
    validation: Location | Sequence[Location],
    workdir: Location,
    test: Location | Sequence[Location] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    r"""Trains `model` on a task, and gives its scores on the (first) validation file.

    `workdir` becomes a model, and the same call resumes an interrupted run. Predictions for `test`
    are written under it. `settings` changes the task's defaults. With several `train.seeds`, the
    scores are medians, and `workdir` is the model of the first seed.

    >>> import rtd_jax
    >>> reviews = tmp_path / "reviews.csv"
    >>> _ = reviews.write_text("text,label\nA fine film.,good\nA dull film.,bad\n")
    >>> result = rtd_jax.finetune(
    ...     workdir, task="classification", train=reviews, validation=reviews,
    ...     workdir=tmp_path / "tuned", settings={"train.epochs": 2},
    ... )
    >>> result["step"], 0 <= result["accuracy"] <= 1
    (2, True)
    """
    changes = dict(flatten(settings or {}))
    task_class(task)  # a misspelt task or key is refused before a model is fetched
    find_platform(update(FinetuneConfig(), changes).hardware.platform)
    source = load_model(model)
    config = update(default_config(task, source.network.spec), changes)
    if config.train.sequence_length > source.network.spec.max_positions:
        raise UserError(
            f"train.sequence_length is {config.train.sequence_length}, but {source.name} has only "
            f"{source.network.spec.max_positions} positions. Use that many, or fewer."
        )
    train, held_out = os.fspath(train), _sources(validation)
    if not held_out:
        raise UserError("Fine-tuning needs a validation file.")
    data = read_task_data(task, source.tokenizer, config, train, held_out, _sources(test))
    tuner = _Tuner.of(source, data, config, _fingerprints(source, task, train, held_out[0], config))

    first, folder = config.seed, Folder(workdir)
    results = [
        tuner.run(seed, folder if seed == first else folder / f"seeds/{seed}")
        for seed in range(first, first + config.train.seeds)
    ]
    return results[0] | {"task": task, "data": data.counts} | _over_seeds(results)


@dataclass(frozen=True)
class _Tuner:
    """What the runs of all seeds share, the compiled step above all."""

    source: Stored
    data: TaskData
    config: FinetuneConfig
    inputs: dict[str, str]
    spec: NetworkSpec
    batches: TaskBatches
    trainer: Trainer

    @classmethod
    def of(
        cls, source: Stored, data: TaskData, config: FinetuneConfig, inputs: dict[str, str]
    ) -> "_Tuner":
        task, train = data.task, config.train
        spec = replace(source.network.spec, head=task.head, labels=task.labels)
        rate = train.dropout if train.attention_dropout is None else train.attention_dropout
        spec = replace(spec, dropout=train.dropout, attention_dropout=rate)
        batches = TaskBatches(data.training, train.batch_size, spec.max_positions)
        at_once = (
            config.hardware.steps_per_call or 1
        )  # not the profile's: it takes a second compile
        config = with_hardware(config, spec, batches.row_length)
        layout = Layout(config.parallel.mode)
        # Empty rows make up equal microbatches on every device.
        each = -(-batches.rows // layout.devices)
        microbatches = -(-each // (config.hardware.microbatch_size or each))
        size = -(-each // microbatches)
        compute = compute_for(
            config.hardware, [spec], batches.row_length, "train.attention_dropout"
        )
        trainer = Trainer(
            TaskObjective(TaskModel(spec, compute)),
            config.optimizer,
            layout,
            steps=train.epochs * batches.steps_per_epoch,
            rows=size * microbatches * layout.devices,
            microbatch_size=size,
            steps_per_call=at_once,
        )
        return cls(source, data, config, inputs, spec, batches, trainer)

    def run(self, seed: int, folder: Folder) -> Result:
        # Each folder holds the run of one seed, so more seeds can be added later.
        config = update(self.config, {"seed": seed, "train.seeds": 1})
        task, trainer, pieces = self.data.task, self.trainer, self.data.training[0]
        (_, validation), *others = self.data.validation.items()

        def batch(step: int, rows: slice) -> Batch:
            return Batch(*(part[rows] for part in self.batches.batch(seed, step, trainer.rows)))

        def evaluate(params: Params) -> dict[str, float]:
            nonlocal task
            outputs = run_cases(self._forward(params), validation)
            task = task.calibrate(validation, outputs)
            return _scores(task, validation, outputs)

        job = Job(
            trainer,
            config,
            batch,
            evaluate,
            evaluate_every=self.batches.steps_per_epoch,
            max_skipped_steps=config.train.max_skipped_steps,
            tokens_per_step=sum(len(p.tokens) for p in pieces) / self.batches.steps_per_epoch,
        )
        with open_run(folder.location, "finetune", config) as run:
            notes = run.earlier.notes if run.earlier else self._notes(task)
            record = Record("finetune", asdict(config), {"model": self.spec}, self.inputs, notes)
            weights = starting_weights(self.source.network, self.spec)
            state, scores = run.train(job, record, self.source.tokenizer, lambda: weights)
            record = replace(record, notes=self._notes(task))  # as the last evaluation left it
            hosts.on_primary(lambda: write_record(folder, record))
            result = {"workdir": str(folder), "seed": seed} | scores
            if task.spec.no_answer_threshold is not None:
                result["no_answer_threshold"] = task.spec.no_answer_threshold
            if others or self.data.test:
                forward = self._forward(state.params)
                result |= _further_results(task, forward, dict(others), self.data.test, folder)
        return result

    def _forward(self, params: Params) -> Forward:
        """Each host evaluates every example, in float32 as `predict` does."""
        return Forward(self.spec, self.trainer.layout.to_host(params))

    def _notes(self, task: Task) -> dict[str, Any]:
        return {"task": asdict(task.spec), "base_model": self.source.name}


def _scores(task: Task, cases: Sequence[Case], outputs: Sequence[Outputs]) -> dict[str, float]:
    pieces = [piece for case in cases for piece in case.pieces]
    loss = loss_of_outputs(task.head, pieces, [each for output in outputs for each in output])
    return {"loss": loss} | task.score(cases, decode_cases(task, cases, outputs))


def _further_results(
    task: Task,
    forward: Forward,
    validation: dict[str, list[Case]],
    test: dict[str, list[Case]],
    folder: Folder,
) -> Result:
    """Scores every other file that has targets, and writes the predictions for test files."""
    files: dict[str, Result] = {}
    for source, cases in (validation | test).items():
        outputs = run_cases(forward, cases)
        labelled = all(case.example.target is not None for case in cases)
        files[source] = _scores(task, cases, outputs) if labelled else {}
        if source in test:
            predictions = decode_cases(task, cases, outputs)
            text = (
                submission([case.example for case in cases], predictions)
                if task.spec.name in GLUE
                else "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in predictions)
            )
            name = f"predictions/{predictions_name(task.spec.name, source)}"
            hosts.on_primary(partial(folder.write, name, text))
            files[source]["predictions"] = f"{folder}/{name}"
    return {"files": files}


def _over_seeds(results: list[Result]) -> Result:
    """Each score's median, with its sample standard deviation under `spread`."""
    if len(results) == 1:
        return {}
    scores = {
        name: [result[name] for result in results]
        for name in results[0]
        if name != "no_answer_threshold" and all(isinstance(r[name], float) for r in results)
    }
    return {name: float(np.median(values)) for name, values in scores.items()} | {
        "spread": {name: float(np.std(values, ddof=1)) for name, values in scores.items()},
        "seeds": results,
    }


def _fingerprints(
    source: Stored, task: str, train: str, validation: str, config: FinetuneConfig
) -> dict[str, str]:
    weights = hashlib.sha256()
    for leaf in jax.tree.leaves(source.network.params):
        weights.update(np.ascontiguousarray(leaf).data)
    inputs = {
        "task": task,
        "model": weights.hexdigest()[:32],
        "tokenizer": source.tokenizer.fingerprint,
        "train": describe_sources([train], config.data),
        "validation": describe_sources([validation], config.data),
    }
    if inputs["train"] == inputs["validation"]:
        split = f" Name a split, as in {train}:validation." if train.startswith("tfds:") else ""
        log.warning(f"{validation} is the training data, so its scores will flatter.{split}")
    return inputs


def _sources(given: Location | Sequence[Location] | None) -> list[str]:
    several = [given] if isinstance(given, str | os.PathLike) else given or []
    return [os.fspath(source) for source in several]
