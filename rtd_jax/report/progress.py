"""Progress on standard error: a bar in a terminal, and plain lines in a log file."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeRemainingColumn,
)

from rtd_jax.report.logged import DIAGNOSTICS, figures_of, label
from rtd_jax.report.terminal import decimals, messages, plain


class TrainingProgress:
    """Shows the steps from `first` to `last`, with the time left."""

    def __init__(self, first: int, last: int, *, visible: bool = True) -> None:
        self._last = last
        self._live = visible and messages.is_terminal
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=messages,
            disable=not self._live,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=last, completed=first, status="compiling")
        self._start: tuple[int, float] | None = None  # after the first step, which compiles
        self._left = self._latest = ""

    def __enter__(self) -> "TrainingProgress":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def advance(self, step: int) -> None:
        self._start = self._start or (step, time.monotonic())
        if done := step - self._start[0]:
            seconds = (time.monotonic() - self._start[1]) / done * (self._last - step)
            self._left = f"{timedelta(seconds=round(seconds))} left"
        self._bar.update(self._task, completed=step, status=f"{self._left}  {self._latest}")

    def show(self, line: Mapping[str, Any]) -> None:
        figures = "  ".join(
            f"{plain(label(name.removesuffix('_loss')))} {decimals(value, 4)}"
            for name, value in figures_of(line).items()
            if name not in DIAGNOSTICS and (name == "loss" or not math.isnan(value))
        )
        if line["split"] == "heldout":
            where = "on training data" if line.get("on_training_data") else "held out"
            messages.print(f"step {line['step']} {where}:  {figures}", soft_wrap=True)
            return
        rate = line["tokens_per_second"]  # NaN if the only step so far was the one that compiles
        speed = f"{rate:,.0f} tokens/s" if rate > 0 else ""
        self._latest = f"loss {line['loss']:.3f}  {speed}"
        if not self._live:
            text = f"step {line['step']}/{self._last}:  {figures}  {speed}  {self._left}"
            messages.print(text.rstrip(), soft_wrap=True)


@contextmanager
def counting(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows a running count, with a bar if the end is known."""
    if not messages.is_terminal:
        yield lambda count: None
        return
    count = TextColumn("{task.completed:,} {task.description}")
    columns = (count, BarColumn(), TimeRemainingColumn()) if total else (SpinnerColumn(), count)
    with Progress(*columns, console=messages, transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.update(task, completed=count)
