"""What pre-training and fine-tuning share: holding a workdir, resuming, and running the loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass

from rtd_jax.batch import Params
from rtd_jax.config import RunConfig
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.recipes import freeze
from rtd_jax.storage import Folder, Location
from rtd_jax.training import hosts, workdir
from rtd_jax.training.checkpoints import Checkpoints
from rtd_jax.training.lock import locked
from rtd_jax.training.loop import Job, Loop
from rtd_jax.training.metrics import Line, MetricsLog, without_nan
from rtd_jax.training.optimizer import learning_rate, warmup_steps
from rtd_jax.training.profiling import ProfileWindow
from rtd_jax.training.step import State
from rtd_jax.training.workdir import Record
from rtd_jax.views.progress import TrainingProgress
from rtd_jax.workflows.hardware import find_platform
from rtd_jax.workflows.reporting import leaving_report

log = logging.getLogger(__name__)


@contextmanager
def open_run(location: Location, kind: str, config: RunConfig) -> Iterator["Run"]:
    """Takes a workdir for this run alone. It refuses one that holds another recipe's run."""
    find_platform(config.hardware.platform)
    folder = Folder(location)
    with ExitStack() as stack:
        checks: list[Callable[[], None]] = []

        def take() -> bool:
            workdir.earlier_record(folder)  # before a lock file is left among others' files
            try:
                checks.append(stack.enter_context(locked(folder)))
            except OSError as error:
                raise UserError(f"Cannot write in the workdir {folder}: {error}.") from None
            # With no checkpoint there is nothing to resume, so other settings start afresh.
            return workdir.is_workdir(folder) and bool(Checkpoints(folder / "checkpoints").steps())

        earlier = None
        if hosts.on_primary(take):
            _require_shared(folder, "config.json")
            earlier = workdir.read_record(folder)
            if earlier.kind != kind:
                raise UserError(f"{folder} holds a {earlier.kind} run. Choose another --workdir.")
            stored = asdict(freeze(earlier.config, type(config)))
            workdir.require_same_recipe(folder, stored, asdict(config))
        yield Run(folder, earlier, checks[0] if checks else lambda: None)


@dataclass(frozen=True)
class Run:
    folder: Folder
    earlier: Record | None  # of the run that is being resumed
    check_lock: Callable[[], None]

    def train(
        self,
        job: Job,
        record: Record,
        tokenizer: Tokenizer,
        start: Callable[[], Params | None] = lambda: None,
    ) -> tuple[State, Line]:
        """Trains from the last sound checkpoint, or else from `start()` over fresh weights.

        Gives the final state and its held-out figures.
        """
        if self.earlier:
            workdir.require_same_inputs(self.folder, self.earlier.inputs, record.inputs)
        checkpoints = Checkpoints(self.folder / "checkpoints", job.config.checkpoint.keep)
        step = hosts.on_primary(lambda: checkpoints.latest_sound(tidy=True))
        hosts.on_primary(lambda: self._describe(record, tokenizer))
        self.require_shared("config.json")

        trainer, primary = job.trainer, hosts.is_primary()
        if (warmup := warmup_steps(job.config.optimizer, trainer.steps)) > trainer.steps / 2:
            log.warning(
                f"The warm-up has {warmup:,} steps and the whole run {trainer.steps:,}, so the "
                "learning rate stays far below its setting. Lower optimizer.warmup_steps."
            )
        reporting = leaving_report(self.folder) if primary else nullcontext()
        with reporting, trainer.explaining_memory(), ExitStack() as stack:
            if step is None:
                state = trainer.init(job.config.seed, start())
            else:
                state = trainer.layout.place(checkpoints.restore(step, trainer.shapes))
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

    def _describe(self, record: Record, tokenizer: Tokenizer) -> None:
        """Writes the record, and the tokenizer unless a checkpoint already relies on it."""
        workdir.write_record(self.folder, record)
        stored = self.folder / "tokenizer"
        if not self.earlier or not stored.files():
            stored.path.mkdir(parents=True, exist_ok=True)
            tokenizer.save(stored.path)
            stored.push_all()

    def _announce_resume(self, job: Job, step: int) -> None:
        steps = job.trainer.steps
        log.info(f"Resuming from step {step}." if step < steps else "This run is complete.")
        planned = self.earlier.config["train"].get("steps", steps) if self.earlier else steps
        if planned != steps:
            old, new = (learning_rate(job.config.optimizer, n, step) for n in (planned, steps))
            log.warning(
                f"train.steps grew from {planned} to {steps}, which stretches the schedule: the "
                f"learning rate goes from {old:.3g} to {new:.3g} now, and ends at step {steps}."
            )


def _require_shared(folder: Folder, name: str) -> None:
    if not hosts.on_all(folder.has(name)):
        raise UserError(
            f"Not every host can see {folder}. With several hosts, the workdir must be on a "
            "shared file system or in an object store such as gs://."
        )
