"""What pre-training and fine-tuning share: holding a workdir, resuming, and running the loop."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass

import jax

from rtd_jax.checkpoints import workdir
from rtd_jax.checkpoints.arrays import is_within_reach
from rtd_jax.checkpoints.metrics import MetricsLine, MetricsLog, without_nan
from rtd_jax.checkpoints.resuming import require_same_inputs
from rtd_jax.checkpoints.saving import Checkpoints, store
from rtd_jax.checkpoints.versions import keep_versions
from rtd_jax.checkpoints.workdir import RunRecord
from rtd_jax.config.settings import PretrainConfig
from rtd_jax.data.batch import Params
from rtd_jax.data.corpus import is_corpus
from rtd_jax.data.reading.files import find_files
from rtd_jax.data.reading.log import ReadLog
from rtd_jax.data.reading.tfds import is_tfds
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError, may_pass
from rtd_jax.report.progress import TrainingProgress
from rtd_jax.runs.report import leaving_report
from rtd_jax.storage.folder import Folder, Location
from rtd_jax.storage.lock import locked
from rtd_jax.training import hosts
from rtd_jax.training.loop import Loop, TrainingJob
from rtd_jax.training.optimizer import Schedule
from rtd_jax.training.profiling import ProfileWindow
from rtd_jax.training.step import TrainState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A run with everything decided. A new run makes it, and a resumed one reads it."""

    record: RunRecord
    tokenizer: Tokenizer
    job: TrainingJob
    weights: Params | None  # in place of fresh ones, until there is a checkpoint


@contextmanager
def open_run(location: Location) -> Iterator["Run"]:
    """Takes a workdir for this run alone. The hosts must have joined each other."""
    folder = Folder(location)
    if jax.process_count() > 1 and not is_within_reach(folder):
        raise UserError(
            f"Several hosts cannot write checkpoints in {folder}. Use a shared file system, or a "
            "gs:// address with none of the marks [ ] * ? # ; in it."
        )
    with ExitStack() as stack:
        checks: list[Callable[[], None]] = []

        def take() -> bool:
            workdir.earlier_record(folder)  # before a lock file is left among others' files
            try:
                checks.append(stack.enter_context(locked(folder)))
            except OSError as error:
                if may_pass(error):
                    raise
                raise UserError(f"Cannot write in the workdir {folder}: {error}.") from None
            return has_begun(folder)

        record = None
        if hosts.on_primary(take):
            _require_shared(folder, "config.json")
            record = workdir.read_record(folder)
        yield Run(folder, record, checks[0] if checks else lambda: None)


def has_begun(folder: Folder) -> bool:
    """With no checkpoint there is nothing to resume, so other settings start afresh."""
    return workdir.is_workdir(folder) and bool(Checkpoints(folder / "checkpoints").steps())


def protect_inputs(location: Location, sources: Iterable[str]) -> None:
    """Refuses sources that a run in this workdir would write over."""
    for source in sources:
        if not is_tfds(source) and not is_corpus(source):
            workdir.require_outside(Folder(location), find_files(source, ReadLog()))


@dataclass(frozen=True)
class Run:
    folder: Folder
    record: RunRecord | None  # of the run that it holds already
    check_lock: Callable[[], None]

    def train(self, plan: Plan) -> tuple[TrainState, MetricsLine]:
        """Trains from the last sound checkpoint. Gives the last state, and its held-out figures."""
        job, trainer, primary = plan.job, plan.job.trainer, hosts.is_primary()
        checkpoints = Checkpoints(self.folder / "checkpoints", job.config.checkpoint.keep)
        step = self.describe(plan.record, plan.tokenizer)
        if trainer.frozen and step is None:
            store(self.folder / "references", trainer.frozen["references"])

        reporting = leaving_report(self.folder) if primary else nullcontext()
        with reporting, trainer.explaining_memory(), ExitStack() as stack:
            if step is None:
                state = trainer.init(job.config.seed, plan.weights)
            else:
                shardings = trainer.layout.shardings(trainer.shapes)
                state = checkpoints.restore(step, trainer.shapes, shardings)
                self._announce_resume(job, step)
            step = step or 0
            metrics = (
                stack.enter_context(closing(MetricsLog(self.folder, step))) if primary else None
            )
            progress = stack.enter_context(TrainingProgress(step, trainer.steps, visible=primary))
            profile = ProfileWindow(job.config.profile, self.folder / "profile")
            loop = Loop(job, checkpoints, metrics, progress, profile, self.check_lock)
            state, heldout = loop.run(state)
        return state, without_nan(heldout)

    def require_shared(self, name: str) -> None:
        """Checks that every host sees a file that the primary one has written."""
        _require_shared(self.folder, name)

    def describe(self, record: RunRecord, tokenizer: Tokenizer) -> int | None:
        """Writes down what the run is. Gives the step of its last sound checkpoint, if any."""
        if self.record:
            require_same_inputs(self.folder, self.record, record)

        def write() -> int | None:
            step = Checkpoints(self.folder / "checkpoints").latest_sound(tidy=True)
            workdir.write_record(self.folder, record)
            keep_versions(self.folder, resumes=step is not None)
            if step is None:
                (self.folder / "references").clear()
            if step is None or not (self.folder / "tokenizer").files():
                stored = self.folder / "tokenizer"
                stored.path.mkdir(parents=True, exist_ok=True)
                tokenizer.save(stored.path)
                stored.push_all()
            return step

        step = hosts.on_primary(write)
        self.require_shared("config.json")
        return step

    def _announce_resume(self, job: TrainingJob, step: int) -> None:
        steps = job.trainer.steps
        end = (job.patience and self.record and self.record.notes.steps) or steps
        log.info(f"Resuming from step {step}." if step < end else "This run is complete.")
        earlier = self.record and self.record.config
        planned = earlier.train.steps if isinstance(earlier, PretrainConfig) else steps
        if planned != steps:
            old, new = (Schedule.of(job.config.optimizer, n).rate(step) for n in (planned, steps))
            log.warning(
                f"train.steps grew from {planned} to {steps}, which stretches the schedule: the "
                f"learning rate goes from {old:.3g} to {new:.3g} now, and ends at step {steps}."
            )


def _require_shared(folder: Folder, name: str) -> None:
    if not hosts.on_all(folder.has(name)):
        raise UserError(
            f"Not every host can see {folder}. With several hosts, the workdir must be on a "
            "shared file system or in a gs:// bucket."
        )
