"""The training loop: steps, and between them logs, evaluations and checkpoints."""

import logging
import math
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import jax

from rtd_jax.checkpoints.metrics import MetricsLine, MetricsLog
from rtd_jax.checkpoints.saving import Checkpoints, read_fitted
from rtd_jax.config.settings import RunConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.errors import Interrupted, UserError
from rtd_jax.storage import heartbeat
from rtd_jax.training.divergence import DIVERGENCE_REMEDY, has_diverged
from rtd_jax.training.hosts import is_primary, on_all, on_primary
from rtd_jax.training.profiling import ProfileWindow
from rtd_jax.training.step import StepReport, TrainState
from rtd_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    """What a run asks of the loop. Every host calls `batches` and `evaluate`."""

    trainer: Trainer
    config: RunConfig
    batches: Callable[[int, slice], Batch]  # the given rows of a step's global batch
    evaluate: Callable[[Params], MetricsLine]  # held-out figures, `loss` among them
    evaluate_every: int
    max_skipped_steps: int
    tokens_per_step: float
    worst_loss: float  # on held-out data, beyond which the run has diverged
    # Warnings about the course of the run, given its training lines so far.
    diagnose: Callable[[Sequence[MetricsLine]], list[str]] = lambda lines: []
    keep_best_by: Callable[[MetricsLine], float] | None = None  # the merit of held-out figures
    patience: int | None = None  # steps in which neither that nor the loss improves, to end it
    evaluates_first: bool = False  # before any training
    fitted: Sequence[str] = ()  # held-out figures that the weights need, and are saved with

    def figures(self, state: TrainState) -> MetricsLine:
        return self.evaluate(state.params | self.trainer.frozen)


class Monitor(Protocol):
    def advance(self, step: int) -> None: ...
    def show(self, line: MetricsLine) -> None: ...


class Request(IntEnum):
    NOTHING = 0
    SAVE = 1
    STOP = 2


class Loop:
    """`metrics` is None on all hosts but the primary. `check` raises if the workdir is lost."""

    def __init__(
        self,
        job: TrainingJob,
        checkpoints: Checkpoints,
        metrics: MetricsLog | None,
        monitor: Monitor,
        profile: ProfileWindow,
        check: Callable[[], None],
    ) -> None:
        self.job, self.checkpoints, self.metrics = job, checkpoints, metrics
        self.monitor, self.profile, self.check = monitor, profile, check
        self._signal: int | None = None
        self._unread: deque[tuple[int, StepReport]] = deque()
        self._interval = _Interval(compiles=True)
        self._saved_at = time.monotonic()
        self._warned: set[str] = set()
        self._best: MetricsLine | None = None  # the held-out figures of the best step so far
        self._unsaved_best: TrainState | None = None  # it waits on the host for the next save
        self._latest: MetricsLine = {}  # held-out figures, or those of them that were saved

    def run(self, state: TrainState) -> tuple[TrainState, MetricsLine]:
        """Trains to the last step, or until it stalls. Gives that state and its figures."""
        job, config, trainer = self.job, self.job.config, self.job.trainer
        step, heldout = int(state.step), None
        rows = trainer.layout.own_rows(trainer.rows)
        with self._catching_signals(), heartbeat.beating(), self._finishing_saves():
            if job.keep_best_by and step:
                self._best = on_primary(lambda: self._stored_best(step))
            if job.fitted and step and self.metrics:
                self._latest = read_fitted(self.metrics.folder, step)
            if job.evaluates_first and not step:
                self._evaluate(step, state)
            done = self._is_done(step)
            while not done:
                self.profile.reach(step, state)
                batches = [job.batches(each, rows) for each in self._next_call(step)]
                state, report = trainer.step(state, *batches, request=self._request())
                self._unread.append((step, report))
                step += len(batches)

                logs = self._is_due(step, config.log.every_steps)
                evaluates = self._is_due(step, job.evaluate_every)
                lasting = self._is_due(step, config.checkpoint.keep_every_steps)
                saves = lasting or self._is_due(step, config.checkpoint.every_steps)
                # Reading the call before, not this one, keeps the devices busy meanwhile.
                request = self._read_reports(leave=0 if self._interval.compiles else 1)
                if not (logs or evaluates or saves or request):
                    continue
                request = max(request, self._read_reports(leave=0))
                # Weights whose updates have stopped being finite must not oust sound ones.
                healthy = not self._interval.report.skipped_in_a_row
                if logs:
                    self._log_training(step)
                if evaluates:
                    heldout = self._evaluate(step, state)
                    done = self._is_done(step)
                ends = done or request == Request.STOP
                if ends or (healthy and (saves or request)):
                    self._save(step, state, lasting)
                if ends:
                    self._await_saves()  # no host may leave while another writes
                    break
        if not done:
            raise Interrupted(step, self._signal or signal.SIGTERM)
        return state, heldout or self._sound({"step": step} | job.figures(state))

    def _is_done(self, step: int) -> bool:
        """It is read off the logged figures, so a resumed run ends where an unbroken one does."""
        if step >= self.job.trainer.steps:
            return True
        return bool(self.job.patience) and on_all(not is_primary() or self._has_stalled())

    def _has_stalled(self) -> bool:
        lines = [x for x in self.metrics.lines if x["split"] == "heldout"] if self.metrics else []
        if not (lines and self._best and self.job.patience):
            return False
        lowest = min(lines, key=lambda line: line["loss"])
        return lines[-1]["step"] - max(self._best["step"], lowest["step"]) >= self.job.patience

    def _next_call(self, step: int) -> range:
        """Several steps at once where nothing falls due among them, and otherwise one."""
        job, config, count = self.job, self.job.config, self.job.trainer.steps_per_call
        saves = config.checkpoint.every_steps, config.checkpoint.keep_every_steps
        periods = (config.log.every_steps, job.evaluate_every, *saves)
        busy = any(
            self.profile.turns_at(each) or any(self._is_due(each, period) for period in periods)
            for each in range(step + 1, step + count)
        )
        return range(step, step + (1 if busy or step % count else count))

    def _is_due(self, step: int, every: int | None) -> bool:
        """Everything is due at the last step."""
        return step == self.job.trainer.steps or (every is not None and step % every == 0)

    def _request(self) -> Request:
        self.checkpoints.check()
        self.check()
        if self._signal:
            return Request.STOP
        due = time.monotonic() - self._saved_at > 60 * self.job.config.checkpoint.every_minutes
        return Request.SAVE if due and is_primary() else Request.NOTHING

    def _read_reports(self, leave: int) -> int:
        """Waits for all but `leave` of the dispatched calls. Gives the highest request in them."""
        request = 0
        while len(self._unread) > leave:
            before, call = self._unread.popleft()
            reports = self.job.trainer.read(call)
            self._interval.add(reports)
            heartbeat.beat()
            self.monitor.advance(before + len(reports))
            request = max(request, int(reports[0].request))
            for step, report in enumerate(reports, before + 1):
                self._watch_skips(step, int(report.skipped_in_a_row))
        return request

    def _watch_skips(self, step: int, in_a_row: int) -> None:
        if in_a_row == 1:
            log.warning(f"Step {step} was skipped: its loss or gradient is not finite.")
        if in_a_row >= self.job.max_skipped_steps:
            raise UserError(
                f"Stopped at step {step}: the loss or gradient was not finite for "
                f"{in_a_row} steps in a row. None of them was applied or saved. "
                f"{DIVERGENCE_REMEDY} To keep what was learned, give this workdir as the model "
                "for a run in a new one."
            )

    def _log_training(self, step: int) -> None:
        interval, self._interval = self._interval, _Interval()
        if not self.metrics:
            return
        line: MetricsLine = {"step": step, "split": "train", "loss": math.nan}
        line |= self.job.trainer.objective.summarize(interval.sums) if interval.sums else {}
        line |= {
            "learning_rate": float(interval.report.learning_rate),
            "gradient_norm": float(interval.report.gradient_norm),
            "skipped_steps": int(interval.report.skipped),
            "tokens_per_second": interval.steps_per_second() * self.job.tokens_per_step,
        }
        earlier = [each for each in self.metrics.lines if each["split"] == "train"]
        if warnings := [w for w in self.job.diagnose([*earlier, line]) if w not in self._warned]:
            line["warnings"] = warnings
            self._warned.update(warnings)
        for warning in warnings:
            log.warning(f"At step {step}: {warning}")
        self.metrics.write(line)
        self.monitor.show(line)

    def _evaluate(self, step: int, state: TrainState) -> MetricsLine:
        began = time.monotonic()
        figures = self.job.figures(state)
        self._interval.began += time.monotonic() - began  # or it would count as slow training
        if self.metrics:
            line = {"step": step, "split": "heldout"} | figures
            self.metrics.write(line)
            self.monitor.show(line)
        heldout = self._latest = self._sound({"step": step} | figures)
        if self.job.keep_best_by and on_all(not is_primary() or self._beats_best(heldout)):
            self._best, self._unsaved_best = heldout, self.job.trainer.layout.to_host(state)
        return heldout

    def _beats_best(self, heldout: MetricsLine) -> bool:
        """Of equal merits, the lower loss wins."""
        merit, best = self.job.keep_best_by, self._best
        assert merit
        return not best or (merit(heldout), -heldout["loss"]) > (merit(best), -best["loss"])

    def _stored_best(self, step: int) -> MetricsLine | None:
        lines, best = self.metrics.lines if self.metrics else [], self.checkpoints.best(step)
        return next((x for x in lines if (x["step"], x["split"]) == (best, "heldout")), None)

    def _sound(self, heldout: MetricsLine) -> MetricsLine:
        if not heldout["loss"] < self.job.worst_loss:
            raise _diverged(heldout["step"], f"its held-out loss is {heldout['loss']:.3g}")
        return heldout

    def _save(self, step: int, state: TrainState, lasting: bool) -> None:
        self._await_saves()  # or the host would hold two copies
        best, waiting = self._best["step"] if self._best else None, self._unsaved_best
        shards = [x for leaf in jax.tree.leaves(state.params) for x in leaf.addressable_shards]
        if not on_all(not has_diverged([each.data for each in shards if not each.replica_id])):
            raise _diverged(step, "its weights have blown up")
        if self.metrics:
            self.metrics.publish()  # first, so that no checkpoint is ahead of the record
        if waiting and self._best and best is not None and best != step:
            if on_all(best not in self.checkpoints.steps()):
                self.checkpoints.save(best, waiting, best=best, fitted=self._fitted(self._best))
            self._await_saves()
        self.checkpoints.save(
            step, state, lasting=lasting, best=best, fitted=self._fitted(self._latest)
        )
        self._saved_at, self._unsaved_best = time.monotonic(), None

    def _fitted(self, heldout: MetricsLine) -> MetricsLine:
        return {name: heldout[name] for name in self.job.fitted if name in heldout}

    def _await_saves(self) -> None:
        """Of all hosts. They keep meeting, since one long collective would time out."""
        while not on_all(self.checkpoints.check()):
            time.sleep(0.02)

    @contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.profile.close()
            self.checkpoints.wait()

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """SIGTERM or Ctrl-C stops the run after a save. A second Ctrl-C does not wait for it."""

        def note(number: int, _: object) -> None:
            if number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        main = threading.current_thread() is threading.main_thread()  # no other may set handlers
        numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
        earlier = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)


def _diverged(step: int, sign: str) -> UserError:
    return UserError(f"The run has diverged: at step {step}, {sign}. {DIVERGENCE_REMEDY}")


class _Interval:
    """The steps since the last training line."""

    report: StepReport  # the latest

    def __init__(self, *, compiles: bool = False) -> None:
        self.sums: Counter[str] = Counter()
        self.compiles = compiles  # the call that compiles is not timed
        self.steps, self.began = 0, time.monotonic()

    def add(self, reports: Sequence[StepReport]) -> None:
        self.report = reports[-1]
        if self.compiles:
            self.compiles, self.began = False, time.monotonic()
        else:
            self.steps += len(reports)
        for report in reports:
            if not report.skipped_in_a_row:
                self.sums.update({name: float(value) for name, value in report.sums.items()})

    def steps_per_second(self) -> float:
        return self.steps / (time.monotonic() - self.began) if self.steps else math.nan
