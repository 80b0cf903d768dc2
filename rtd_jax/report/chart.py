"""A line chart in SVG. Only its lines stretch with the page, so its labels stay readable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rtd_jax.report.markup import Html, run_colour, tag
from rtd_jax.report.run_view import Point

_STRETCHES = 200  # a long curve is cut into this many, each about two pixels wide
_MOST_DOTS = 30
_LOG_RATIO = 100  # a wider range would press most of a linear chart flat


class Series(NamedTuple):
    label: str
    run: int  # which gives the colour
    style: str  # CSS classes, with dots between them
    points: Sequence[Point]


@dataclass(frozen=True)
class Axis:
    ticks: Sequence[float]
    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, low: float, high: float) -> "Axis":
        """From a round number to a round number."""
        if low > 0 and high > _LOG_RATIO * low:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            stride = math.ceil((last - first) / 5)
            ticks = [10.0**power for power in range(first, last + stride, stride)]
            return cls(ticks, ticks[0], ticks[-1], log=True)
        if math.isclose(low, high, rel_tol=1e-3):  # or rounding errors would look like a trend
            low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
        gap = _round_gap((high - low) / 6)
        first, last = math.floor(round(low / gap, 6)), math.ceil(round(high / gap, 6))
        return cls([gap * count for count in range(first, last + 1)], gap * first, gap * last)

    @classmethod
    def of_steps(cls, last: int) -> "Axis":
        gap = max(_round_gap(last / 5), 1)
        return cls([gap * count for count in range(int(last // gap) + 1)], 0, last)

    def percent(self, value: float) -> float:
        scale = math.log if self.log else float
        return 100 * (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def labels(self) -> list[str]:
        """All in one unit, so that they compare at a glance."""
        largest = max(abs(self.low), abs(self.high))
        if self.log or not 0.01 <= largest < 1e12:
            return [_scientific(tick) for tick in self.ticks]
        unit, suffix = next(each for each in _UNITS if largest >= 5 * each[0] or each[0] == 1)
        values = [tick / unit for tick in self.ticks]
        decimals = max(len(f"{value:.8f}".rstrip("0").partition(".")[2]) for value in values)
        return [f"{value:,.{decimals}f}{suffix}" if value else "0" for value in values]


_UNITS = ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))


def chart(title: str, series: Sequence[Series], steps: Axis, figures: Axis) -> Html:
    def across(step: float) -> str:
        return f"{steps.percent(step):.2f}"

    def down(value: float) -> str:
        return f"{100 - figures.percent(value):.2f}"

    parts = []
    for tick, label in zip(figures.ticks, figures.labels(), strict=True):
        y = f"{down(tick)}%"
        parts += [tag("line", x2="100%", y1=y, y2=y), tag("text.figure", label, x=-8, y=y)]
    for tick, label in zip(steps.ticks, steps.labels(), strict=True):
        parts.append(tag("text.step", label, x=f"{across(tick)}%", y="100%", dy=18))

    for each in series:
        moves, dots, joined = [], [], False
        for step, value in thinned(each.points):
            if value is not None:
                x, y = across(step), down(value)
                moves.append(f"L{x} {y}" if joined else f"M{x} {y}h0")  # h0 shows a lone point
                about = tag("title", f"{each.label}\nstep {step:,}: {value:.4g}")
                dots.append(tag("circle", about, cx=f"{x}%", cy=f"{y}%", r=3))
            joined = value is not None
        line = tag("path", tag("title", each.label), d="".join(moves))
        stretched = tag("svg", line, viewBox="0 0 100 100", preserveAspectRatio="none")
        dotted = len(dots) == 1 or (each.style == "heldout" and len(dots) <= _MOST_DOTS)
        drawn = [stretched, *dots] if dotted else [stretched]
        parts.append(tag(f"g.{each.style}", *drawn, style=run_colour(each.run)))
    return tag("svg.chart", *parts, role="img", aria_label=f"{title}, by step")


def thinned(points: Sequence[Point]) -> list[Point]:
    """Keeps the ends, and each stretch's lowest, highest and first gap: no spike is lost."""
    size = math.ceil(len(points) / _STRETCHES) or 1
    kept = {0, len(points) - 1} if points else set()
    for start in range(0, len(points), size):
        stretch = list(enumerate(points[start : start + size], start))
        known = sorted((value, index) for index, (_, value) in stretch if value is not None)
        kept.update(index for _, index in known[:1] + known[-1:])
        kept.update([index for index, (_, value) in stretch if value is None][:1])
    return [points[index] for index in sorted(kept)]


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= 0.999 * least)


def _scientific(value: float) -> str:
    if value == 0 or 0.01 <= abs(value) < 1e5:
        return f"{value:,.6g}"
    digits, _, power = f"{value:.4e}".partition("e")
    return f"{float(digits):g}e{int(power)}"
