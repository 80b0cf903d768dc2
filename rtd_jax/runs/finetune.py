"""Fine-tuning: a model and a task's files in, a workdir and its scores out."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rtd_jax.checkpoints.analysis import write_analysis
from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.checkpoints.metrics import MetricsLine, read_metrics, without_nan
from rtd_jax.checkpoints.resuming import resumed_config
from rtd_jax.checkpoints.saving import Checkpoints
from rtd_jax.checkpoints.workdir import RunRecord, read_record, write_record
from rtd_jax.config.parsing import flatten, update
from rtd_jax.config.request import Request, open_settings
from rtd_jax.config.settings import FinetuneConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.reading import describe_sources
from rtd_jax.data.reading.held import as_sources
from rtd_jax.errors import UserError
from rtd_jax.inference.forward import Forward
from rtd_jax.inference.loading import load_model
from rtd_jax.inference.predict import decode_cases, run_cases
from rtd_jax.models.catalog import spec_to_json
from rtd_jax.models.network import Network
from rtd_jax.models.stored import ModelLike, StoredModel, fingerprint
from rtd_jax.nn.attention.choice import compute_for
from rtd_jax.runs.prepare import Sources
from rtd_jax.runs.report import leaving_report
from rtd_jax.runs.run import Plan, has_begun, open_run, protect_inputs
from rtd_jax.runs.task_data import TaskData, predictions_name, read_task_data
from rtd_jax.runs.task_scores import Scored
from rtd_jax.storage.folder import Folder, Location
from rtd_jax.tasks.batches import TaskBatches
from rtd_jax.tasks.catalog import default_config, sized, task_class
from rtd_jax.tasks.glue import GLUE, submission
from rtd_jax.tasks.objective import TaskObjective
from rtd_jax.tasks.task import EncodedExample, Task
from rtd_jax.training import hosts
from rtd_jax.training.devices import find_platform, with_hardware
from rtd_jax.training.loop import TrainingJob
from rtd_jax.training.parallel import DeviceLayout
from rtd_jax.training.trainer import Trainer

log = logging.getLogger(__name__)

Result = dict[str, Any]

_CPU_MEMORY = 2**31  # for the activations of a batch


def finetune(
    model: ModelLike,
    *,
    task: str,
    train: Sources,
    validation: Sources,
    workdir: Location,
    test: Sources | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    r"""Trains `model` on a task, and gives its scores on the (first) validation file.

    Data may be paths, or records, a DataFrame or a Dataset. `workdir` becomes a model, which is
    that of the best epoch, and the same call resumes an interrupted run. Predictions for `test`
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
    kind, folder = task_class(task), Folder(workdir)  # mistakes show before a model is fetched
    find_platform(update(FinetuneConfig(), changes).hardware.platform)
    source = load_model(model)
    config = update(default_config(task, source.network.spec), kind.defaults_for(source) | changes)
    if earlier := hosts.on_primary(lambda: has_begun(folder)) and read_record(folder):
        config = resumed_config(folder, earlier, Request(config, tuple(changes)))
    if config.train.sequence_length > source.network.spec.max_positions:
        raise UserError(
            f"train.sequence_length is {config.train.sequence_length}, but {source.name} has only "
            f"{source.network.spec.max_positions} positions. Use that many, or fewer."
        )

    with (
        as_sources(train, "train", kind.tuple_fields) as training,
        as_sources(validation, "validation", kind.tuple_fields) as held_out,
        as_sources([] if test is None else test, "test", kind.tuple_fields) as tests,
    ):
        if len(training) != 1 or not held_out:
            raise UserError("Fine-tuning needs one training file, and a validation file.")
        protect_inputs(workdir, [*training, *held_out, *tests])
        spec = earlier.notes.task if earlier else None
        data = read_task_data(
            task, source.tokenizer, config, training[0], held_out, tests, source, spec
        )
        inputs = _fingerprints(source, task, training[0], held_out[0], config)

    tuner, first = _Tuner.of(source, data, config, inputs), config.seed
    given = tuple(dict.fromkeys([*(earlier.given if earlier else ()), *changes]))
    results = [
        tuner.run(seed, folder if seed == first else folder / f"seeds/{seed}", given)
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
        batches = task.batches(data.training, train.batch_size, spec.max_positions)
        source.warn_of_length(batches.longest)
        config = sized(config, task, spec, batches.steps_per_epoch)
        log.info(
            f"Training for {config.train.epochs} epoch(s) of {batches.steps_per_epoch:,} step(s), "
            f"at a learning rate of {config.optimizer.learning_rate:g}."
        )
        at_once = config.hardware.steps_per_call or 1  # not the profile's, which compiles twice
        length, most = batches.row_length, config.hardware.microbatch_size
        config = with_hardware(
            config, spec.rough_size, length=length, width=spec.width, layers=spec.layers
        )
        if task.whole_batch and not most and config.hardware.platform == "cpu":
            # Splitting such a batch costs a second pass, so only memory is a reason to.
            most = max(1, _CPU_MEMORY // (100 * length * spec.width * spec.layers))
        layout = DeviceLayout(config.parallel.mode, dtype=config.hardware.dtype)
        # Empty rows make up equal microbatches on every device.
        each = -(-batches.rows // layout.devices)
        microbatches = -(-each // (most or config.hardware.microbatch_size or each))
        size = -(-each // microbatches)
        needs = [spec.attention_needs]
        compute = compute_for(config.hardware, needs, length, "train.attention_dropout")
        objective = task.objective(Network(spec, compute), batches)
        trainer = Trainer(
            objective,
            config.optimizer,
            layout,
            steps=config.train.epochs * batches.steps_per_epoch,
            rows=size * microbatches * layout.devices,
            microbatch_size=size,
            steps_per_call=at_once,
        )
        return cls(source, data, config, inputs, objective, batches, trainer)

    def run(self, seed: int, folder: Folder, given: tuple[str, ...]) -> Result:
        # Each folder holds the run of one seed, so more seeds can be added later.
        config = update(self.config, {"seed": seed, "train.seeds": 1})
        task, trainer, batches = self.data.task, self.trainer, self.batches
        (name, validation), *others = self.data.validation.items()
        latest: list[Scored] = []

        def batch(step: int, rows: slice) -> Batch:
            return Batch(*(part[rows] for part in batches.batch(seed, step, trainer.rows)))

        def evaluate(params: Params) -> dict[str, float]:
            latest[:] = [
                scored := Scored.of(task, self._forward(params), validation, calibrate=True)
            ]
            return scored.scores | scored.task.calibration | self.data.remark(name)

        job = TrainingJob(
            trainer,
            config,
            batch,
            evaluate,
            evaluate_every=batches.steps_per_epoch,
            worst_loss=1000 * task.blind_loss(validation),
            max_skipped_steps=config.train.max_skipped_steps,
            tokens_per_step=batches.tokens_per_step,
            keep_best_by=task.best_by if config.train.keep_best else None,
            evaluates_first=task.scores_before_training,
        )
        with open_run(folder.location) as run:
            notes = run.record.notes if run.record else self._notes(task)
            specs = {"model": spec_to_json(self.objective.model.spec)}
            record = RunRecord(config, specs, self.inputs, notes, given)
            weights = self.objective.starting_weights(self.source.network, task.output_bias())
            state, scores = run.train(Plan(record, self.source.tokenizer, job, weights))

            # From here on, the model is that of the best epoch.
            checkpoints, params = Checkpoints(folder / "checkpoints"), state.params
            best = hosts.on_primary(lambda: checkpoints.best(trainer.steps))
            if best not in (None, trainer.steps):
                hosts.on_primary(lambda: checkpoints.require_sound(best))
                params = trainer.layout.place(checkpoints.read(best, "params"))
                scores = {"step": trainer.steps} | without_nan(evaluate(params))
            [scored] = latest
            result = {"workdir": str(folder), "seed": seed} | scores
            result |= hosts.on_primary(lambda: self._conclude(folder, record, scored, best))
            if others or self.data.test:
                forward = self._forward(params)
                result |= _further_results(scored.task, forward, dict(others), self.data, folder)
        return result

    def _conclude(
        self, folder: Folder, record: RunRecord, scored: Scored, best: int | None
    ) -> Result:
        """Stores what the best epoch's evaluation found, and says how the epochs went."""
        write_record(
            folder, replace(record, notes=replace(self._notes(scored.task), best_step=best))
        )
        with leaving_report(folder):
            if analysis := scored.analysis():
                write_analysis(folder, analysis)
        lines = [line for line in read_metrics(folder) if line["split"] == "heldout"]
        name, epochs = scored.task.best_by, self.config.train.epochs
        kept = epochs if best is None else best // self.batches.steps_per_epoch
        if best is not None:
            which = f"epoch {kept} of {epochs}" if kept else "the one before training"
            log.info(f"The model is {which}, which had the best validation {name}.")
        name = scored.task.main_score if name == "loss" else name
        if scored.scores.get(name) == 0:
            log.warning(f"The validation {name} is 0. Train anew with more epochs or examples.")
        elif _is_still_improving([line for line in lines if line["step"]], name):
            log.warning(
                f"The run ended while still improving fast. Train a new one with more than "
                f"{epochs} train.epochs, or a higher optimizer.learning_rate."
            )
        result: Result = {"epochs": epochs, "best_epoch": kept}
        if lines and not lines[0]["step"]:
            result["before_training"] = {key: lines[0][key] for key in scored.scores}
        return result

    def _forward(self, params: Params) -> Forward:
        """Each host evaluates every example, in float32 as `predict` does."""
        spec, pooling = self.objective.model.spec, self.data.task.spec.pooling
        return Forward(spec, self.trainer.layout.to_host(params), pooling=pooling)

    def _notes(self, task: Task) -> Metadata:
        known = self.source.metadata
        return Metadata(
            sequence_length=task.spec.sequence_length,
            task=task.spec,
            trained_positions=known.positions_after(self.batches.longest),
            hub_name=known.hub_name,
            hub_commit=known.hub_commit,
            pooling=task.spec.pooling,
            steps=self.trainer.steps,
            base_model=self.source.name,
        )


def _is_still_improving(epochs: list[MetricsLine], score: str) -> bool:
    """Over the last third of the run. The last epoch alone gains little, as the rate nears zero."""
    cut = 2 * len(epochs) // 3
    if not cut:
        return False
    gain = epochs[-1][score] - max(line[score] for line in epochs[:cut])
    stuck = epochs[-1][score] < 0.5  # an F1 can stay near 0 while the loss falls fast
    return bool(gain > 0.02 or (stuck and epochs[-1]["loss"] < 0.9 * epochs[cut - 1]["loss"]))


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
            *_, predictions, scores = Scored.of(task, forward, cases)
            files[source] = scores | data.remark(source)
        else:
            predictions, files[source] = decode_cases(task, cases, run_cases(forward, cases)), {}
        if source in data.test and not task.spec.pooling:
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
        if not name.endswith("threshold") and all(isinstance(r[name], float) for r in results)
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
