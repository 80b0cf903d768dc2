"""A comparison of models: its record, and the one table that terminal, report and card show."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

from rtd_jax.report.logged import label


class Row(TypedDict):
    """A score is the median over the seeds. It is absent unless it is on the reference's file."""

    name: str
    parameters: int | None
    minutes: float  # of all seeds together
    seeds: int
    validation: NotRequired[float]
    test: NotRequired[float]
    difference: NotRequired[float]  # from the reference
    interval: NotRequired[list[float]]  # the middle 95% of that difference


class Comparison(TypedDict):
    chosen: str
    candidates: list[Row]  # the first is the reference
    baseline: Row | None
    teacher: Row | None
    score: str  # its name among the task's scores
    split: str  # that of the differences: "test" or "validation"
    examples: int  # in that split
    verdict: str
    notes: list[str]  # on runs that could not be compared


class Gain(NamedTuple):
    over: str
    difference: float
    low: float
    high: float


def verdict(
    chosen: str, rival: Gain | None, baseline: Gain | None, split: str, *, is_reference: bool
) -> str:
    """One sentence on the chosen model. Its rival is the reference, or else the next best."""
    gains = [gain for gain in (rival, baseline) if gain]
    if not gains:
        return "There is no verdict, since there is nothing to compare with."
    if baseline and baseline.high < 0:
        finding = "The baseline wins"
    elif baseline and baseline.difference <= 0:
        finding = "The baseline does at least as well"
    elif rival and rival.high < 0:
        finding = "The test file disagrees with validation"
    elif rival and is_reference:
        finding = "Nothing improved on the reference"
    elif rival and rival.low <= 0:
        finding = "The gain may be noise"
    elif baseline and baseline.low <= 0:
        finding = "The lead on the baseline may be noise"
    else:
        finding = "The gain is more than noise"
    bias = "; that file also chose the model, so give --test for a fair verdict"
    clauses = " and ".join(map(_clause, gains))
    return f"{finding}: on the {split} file, {chosen} {clauses}{bias * (split == 'validation')}."


def _clause(gain: Gain) -> str:
    if not gain.difference:
        return f"ties with {gain.over}"
    side = "ahead of" if gain.difference > 0 else "behind"
    doubt = " (within noise)" * (gain.low <= 0 <= gain.high)
    return f"is {abs(gain.difference):.3f} {side} {gain.over}{doubt}"


def cells(comparison: Comparison) -> list[list[str]]:
    """The headings, and then the baseline, the candidates and the teacher."""
    candidates = comparison["candidates"]
    rows = [(comparison["baseline"], "baseline")]
    for row in candidates:
        rows.append((row, "chosen" * (len(candidates) > 1 and row["name"] == comparison["chosen"])))
    rows.append((comparison["teacher"], "teacher"))
    splits = [split for split in ("validation", "test") if split in candidates[0]]
    table = [["Model", "Size", "Minutes", *map(str.title, splits), "Gain (95% interval)"]]
    for each, role in rows:
        if each:
            gain = "reference" if each is candidates[0] else _gain(each)
            table.append([*_description(each, role), *(_score(each, x) for x in splits), gain])
    return table


def caption(comparison: Comparison) -> str:
    name, count = label(comparison["score"]), comparison["examples"]
    seeds = ", as medians over seeds" * any(row["seeds"] > 1 for row in comparison["candidates"])
    return f"Scores are {name}{seeds}, and gains are on {count:,} {comparison['split']} examples."


def _description(row: Row, role: str) -> list[str]:
    remarks = [role] * (role not in ("", row["name"]))
    remarks += [f"{row['seeds']} seeds"] * (row["seeds"] > 1)
    name = f"{row['name']} ({', '.join(remarks)})" if remarks else row["name"]
    count = row["parameters"] or 0
    size = f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}" if count else "–"
    return [name, size, f"{row['minutes']:.1f}"]


def _score(row: Mapping[str, Any], split: str) -> str:
    return f"{row[split]:.3f}" if split in row else "–"


def _gain(row: Row) -> str:
    if "interval" not in row:
        return "–"
    return "{:+.3f} ({:+.3f}, {:+.3f})".format(row["difference"], *row["interval"])
