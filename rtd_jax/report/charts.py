"""A chart in SVG of each figure that some runs have logged.

Matplotlib draws numbers alone. All words are the page's, so none is taken for maths or needs a
font, and page.css gives the colours, so that they follow the reader's theme.
"""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from rtd_jax.report.logged import BASELINE, DIAGNOSTICS, figures_of, importance
from rtd_jax.report.run_view import RunView

_MOST_DOTS = 30
_LOG_RATIO = 100  # a wider range would press most of a linear chart flat
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rtd_jax",  # or the same run would give another page each time
    "path.simplify_threshold": 1,  # a long run's page stays small, and keeps its spikes
    "font.size": 12,
    "lines.marker": "o",
    "lines.markersize": 6,
    "lines.markeredgecolor": "none",
    "axes.autolimit_mode": "round_numbers",
    "axes.ymargin": 0,
    "axes.formatter.limits": (-4, 4),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "xtick.bottom": False,
    "xtick.major.pad": 7,
    "ytick.left": False,
}
_LINES: dict[str, dict[str, Any]] = {
    "train": {"linewidth": 1.5},
    "guess": {"linewidth": 1.5, "linestyle": "dashed"},
    "heldout": {"linewidth": 2},
}


class Curve(NamedTuple):
    run: int
    kind: str  # among _LINES
    steps: np.ndarray
    values: np.ndarray  # NaN leaves a gap


class Chart(NamedTuple):
    name: str
    kinds: list[str]
    log: bool
    svg: str


def charts(runs: Sequence[RunView]) -> list[Chart]:
    names = {name: None for run in runs for line in run.lines for name in figures_of(line)}
    curves = {name: list(_curves(runs, name)) for name in sorted(names, key=importance)}
    curves = {name: some for name, some in curves.items() if some and name != BASELINE}
    ends = [max((line["step"] for line in run.lines), default=0) for run in runs]
    # The caller's own style is set aside meanwhile, and comes back.
    with matplotlib.style.context(_STYLE, after_reset=True):
        return [_chart(name, some, ends) for name, some in curves.items()]


def _curves(runs: Sequence[RunView], name: str) -> Iterator[Curve]:
    """In the order of drawing, which puts held-out figures on top."""
    wanted = [("train", "train", name), ("heldout", "heldout", name)]
    if name == "discriminator_loss":
        wanted.insert(1, ("guess", "train", BASELINE))
    for kind, split, figure in wanted:
        for index, run in enumerate(runs):
            steps, values = np.array(run.curve(split, figure), float).reshape(-1, 2).T
            if not np.isnan(values).all():
                yield Curve(index, kind, steps, values)


def _chart(name: str, curves: Sequence[Curve], ends: Sequence[int]) -> Chart:
    """`ends` has each run's last step. Runs that lack the figure do not widen its chart."""
    figure = Figure(figsize=(350 / 72, 185 / 72))  # a point for each pixel of a card on the page
    axes = figure.add_axes((0.14, 0.15, 0.81, 0.76), frameon=False)
    for run, kind, steps, values in curves:
        alone = np.convolve(~np.isnan(values), [1, 1, 1])[1:-1] == 1  # no line shows these
        dots = alone | (kind == "heldout" and len(steps) <= _MOST_DOTS)
        axes.plot(steps, values, markevery=dots, gid=f"{kind}-{run}", clip_on=False, **_LINES[kind])
    axes.set_xlim(0, max(1, *(ends[curve.run] for curve in curves)))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _scale(axes, name)

    out = io.StringIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(out, format="svg", transparent=True, metadata=metadata)
    svg = out.getvalue()[out.getvalue().index("<svg") :]
    return Chart(name, [curve.kind for curve in curves], axes.get_yscale() == "log", svg)


def _scale(axes: Axes, name: str) -> None:
    """Only a loss or a norm fills its chart. On any other, noise would then look like a trend."""
    low, high = axes.dataLim.intervaly
    if name.endswith("_auc"):
        low, high = min(low, 0.5), 1
    elif not name.endswith(("loss", "_norm")):
        low, high = min(low, 0), max(high, 0 if name in DIAGNOSTICS else 1)
    elif low > 0 and high > _LOG_RATIO * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.minorticks_off()
        return
    if math.isclose(low, high, rel_tol=1e-3):  # or rounding errors would look like a trend
        low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
    ticks = MaxNLocator(6, steps=[1, 2, 5]).tick_values(low, high)
    axes.set(yticks=ticks, ylim=(ticks[0], ticks[-1]))
    if high >= 5000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
