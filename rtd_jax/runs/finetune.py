"""Fine-tuning: a model and a task's files in, a workdir and its scores out."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.checkpoints.workdir import RunRecord, write_record
from rtd_jax.config.combinations import open_settings
from rtd_jax.config.parsing import flatten, update
from rtd_jax.config.settings import FinetuneConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.reading import describe_sources
from rtd_jax.errors import UserError
from rtd_jax.inference.forward import Forward
from rtd_jax.inference.loading import load_model
from rtd_jax.inference.predict import decode_cases, run_cases
from rtd_jax.models.catalog import spec_to_json
from rtd_jax.models.network import Network
from rtd_jax.models.stored import StoredModel, fingerprint
from rtd_jax.nn.attention.choice import compute_for
from rtd_jax.objectives.losses import mean
from rtd_jax.runs.run import open_run, protect_inputs
from rtd_jax.runs.task_data import TaskData, predictions_name, read_task_data
from rtd_jax.storage.folder import Folder, Location
from rtd_jax.tasks.batches import TaskBatches
from rtd_jax.tasks.catalog import default_config, task_class
from rtd_jax.tasks.glue import GLUE, submission
from rtd_jax.tasks.objective import TaskObjective, loss_sums
from rtd_jax.tasks.task import EncodedExample, Outputs, Task
from rtd_jax.training import hosts
from rtd_jax.training.devices import find_platform, with_hardware
from rtd_jax.training.loop import TrainingJob
from rtd_jax.training.objective import Sums
from rtd_jax.training.parallel import DeviceLayout
from rtd_jax.training.trainer import Trainer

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
    for key in open_settings(update(FinetuneConfig(), changes)):
        del changes[key]  # the task chooses it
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
    protect_inputs(workdir, [train, *held_out, *_sources(test)])
    data = read_task_data(task, source.tokenizer, config, train, held_out, _sources(test))
    source.warn_of_length(data.longest)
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

    source: StoredModel
    data: TaskData
    config: FinetuneConfig
    inputs: dict[str, str]
    objective: TaskObjective
    batches: TaskBatches
    trainer: Trainer

    @classmethod
    def of(
        cls, source: StoredModel, data: TaskData, config: FinetuneConfig, inputs: dict[str, str]
    ) -> "_Tuner":
        task, train = data.task, config.train
        spec = source.network.spec.with_head(task.head, task.labels, task.problem_type)
        spec = spec.with_dropout(train.dropout, train.attention_dropout)
        batches = TaskBatches(data.training, train.batch_size, spec.max_positions)
        at_once = config.hardware.steps_per_call or 1  # not the profile's, which compiles twice
        length = batches.row_length
        config = with_hardware(config, length=length, width=spec.width, layers=spec.layers)
        layout = DeviceLayout(config.parallel.mode)
        # Empty rows make up equal microbatches on every device.
        each = -(-batches.rows // layout.devices)
        microbatches = -(-each // (config.hardware.microbatch_size or each))
        size = -(-each // microbatches)
        needs = [spec.attention_needs]
        compute = compute_for(config.hardware, needs, length, "train.attention_dropout")
        objective = TaskObjective(type(task), Network(spec, compute))
        trainer = Trainer(
            objective,
            config.optimizer,
            layout,
            steps=train.epochs * batches.steps_per_epoch,
            rows=size * microbatches * layout.devices,
            microbatch_size=size,
            steps_per_call=at_once,
        )
        return cls(source, data, config, inputs, objective, batches, trainer)

    def run(self, seed: int, folder: Folder) -> Result:
        # Each folder holds the run of one seed, so more seeds can be added later.
        config = update(self.config, {"seed": seed, "train.seeds": 1})
        task, trainer, pieces = self.data.task, self.trainer, self.data.training[0]
        (name, validation), *others = self.data.validation.items()

        def batch(step: int, rows: slice) -> Batch:
            return Batch(*(part[rows] for part in self.batches.batch(seed, step, trainer.rows)))

        def evaluate(params: Params) -> dict[str, float]:
            nonlocal task
            outputs, loss = _run_labelled(task, self._forward(params), validation)
            task = task.calibrate(validation, outputs)
            scores = task.score(validation, decode_cases(task, validation, outputs))
            return {"loss": loss} | scores | self.data.remark(name)

        job = TrainingJob(
            trainer,
            config,
            batch,
            evaluate,
            evaluate_every=self.batches.steps_per_epoch,
            worst_loss=1000 * task.blind_loss(validation),
            max_skipped_steps=config.train.max_skipped_steps,
            tokens_per_step=sum(len(p.tokens) for p in pieces) / self.batches.steps_per_epoch,
        )
        with open_run(folder.location, config) as run:
            notes = run.earlier.notes if run.earlier else self._notes(task)
            specs = {"model": spec_to_json(self.objective.model.spec)}
            record = RunRecord(config, specs, self.inputs, notes)
            weights = self.objective.starting_weights(self.source.network)
            state, scores = run.train(job, record, self.source.tokenizer, weights)
            record = replace(record, notes=self._notes(task))  # as the last evaluation left it
            hosts.on_primary(lambda: write_record(folder, record))
            result = {"workdir": str(folder), "seed": seed} | scores
            if task.spec.no_answer_threshold is not None:
                result["no_answer_threshold"] = task.spec.no_answer_threshold
            if others or self.data.test:
                forward = self._forward(state.params)
                result |= _further_results(task, forward, dict(others), self.data, folder)
        return result

    def _forward(self, params: Params) -> Forward:
        """Each host evaluates every example, in float32 as `predict` does."""
        return Forward(self.objective.model.spec, self.trainer.layout.to_host(params))

    def _notes(self, task: Task) -> Metadata:
        known = self.source.metadata
        return Metadata(
            sequence_length=task.spec.sequence_length,
            task=task.spec,
            trained_positions=known.positions_after(self.data.longest),
            hub_name=known.hub_name,
            steps=self.trainer.steps,
            base_model=self.source.name,
        )


def _run_labelled(
    task: Task, forward: Forward, cases: Sequence[EncodedExample]
) -> tuple[list[Outputs], float]:
    """The outputs for examples that have targets, and their loss."""
    parts: list[Sums] = []
    outputs = run_cases(forward, cases, lambda *each: parts.append(loss_sums(type(task), *each)))
    total, count = (sum(float(part[name]) for part in parts) for name in ("loss", "targets"))
    return outputs, mean(total, count)


def _further_results(
    task: Task,
    forward: Forward,
    validation: dict[str, list[EncodedExample]],
    data: TaskData,
    folder: Folder,
) -> Result:
    """Scores every other file that has targets, and writes the predictions for test files."""
    files: dict[str, Result] = {}
    for source, cases in (validation | data.test).items():
        if all(case.example.target is not None for case in cases):
            outputs, loss = _run_labelled(task, forward, cases)
            predictions = decode_cases(task, cases, outputs)
            files[source] = {"loss": loss} | task.score(cases, predictions) | data.remark(source)
        else:
            predictions, files[source] = decode_cases(task, cases, run_cases(forward, cases)), {}
        if source in data.test:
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
    if len(results) == 1:
        return {}
    files = {
        source: first | _medians([result["files"][source] for result in results])
        for source, first in results[0].get("files", {}).items()
    }
    return _medians(results) | ({"files": files} if files else {}) | {"seeds": results}


def _medians(results: list[Result]) -> Result:
    """Each score's median, with its sample standard deviation under `spread`."""
    scores = {
        name: [result[name] for result in results]
        for name in results[0]
        if name != "no_answer_threshold" and all(isinstance(r[name], float) for r in results)
    }
    spread = {name: float(np.std(values, ddof=1)) for name, values in scores.items()}
    medians = {name: float(np.median(values)) for name, values in scores.items()}
    return medians | ({"spread": spread} if spread else {})


def _fingerprints(
    source: StoredModel, task: str, train: str, validation: str, config: FinetuneConfig
) -> dict[str, str]:
    return {
        "task": task,
        "model": fingerprint(source.network.params),
        "tokenizer": source.tokenizer.fingerprint,
        "train": describe_sources([train], config.data),
        "validation": describe_sources([validation], config.data),
    }


def _sources(given: Location | Sequence[Location] | None) -> list[str]:
    several = [given] if isinstance(given, str | os.PathLike) else given or []
    return [os.fspath(source) for source in several]
