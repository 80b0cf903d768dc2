"""A fine-tuned model's mistakes, on the report's page and in the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.table import Table
from rich.text import Text

from rtd_jax.report.markup import Html, run_label, tag
from rtd_jax.report.run_view import RunView
from rtd_jax.report.terminal import plain

_MOST_LABELS = 24
_NOTHING = "(none)"


def mistakes(runs: Sequence[RunView]) -> str:
    cards = [
        tag(
            "div.card.settings",
            run_label(run.name, index) if len(runs) > 1 else "",
            _confusion(run.analysis["confusion"]),
            _worst(run.analysis["worst_errors"]),
        )
        for index, run in enumerate(runs)
        if run.analysis
    ]
    return tag("section", tag("h2", "Mistakes on the validation file"), *cards) if cards else ""


def _confusion(cells: Sequence[Mapping[str, Any]]) -> str:
    counts = {(cell["expected"], cell["predicted"]): int(cell["count"]) for cell in cells}
    if not counts:
        return ""
    mistaken: Counter[str | None] = Counter()
    for pair, count in counts.items():
        mistaken.update(dict.fromkeys(pair, count * (pair[0] != pair[1])))
    labels = sorted(
        (x for x, _ in mistaken.most_common(_MOST_LABELS)), key=lambda x: (x is None, x)
    )

    def row(expected: str | None) -> Html:
        found = [counts.get((expected, predicted), 0) for predicted in labels]
        shares = [
            n * (x != expected) / max(sum(found), 1) for n, x in zip(found, labels, strict=True)
        ]
        return tag(
            "tr",
            tag("th", expected or _NOTHING),
            *(
                tag("td.token", f"{count:,}" if count else "·", style=f"--p:{share**0.5:.2f}")
                for count, share in zip(found, shares, strict=True)
            ),
        )

    note = "Confusion matrix: rows are what was expected, and columns what was predicted."
    if len(mistaken) > _MOST_LABELS:
        note += f" These are the {_MOST_LABELS} labels with the most mistakes."
    head = tag("tr", tag("th"), *(tag("th", label or _NOTHING) for label in labels))
    table = tag("table.confusion", tag("thead", head), tag("tbody", *map(row, labels)))
    return tag("div", tag("p.note", note), table)


def _worst(errors: Sequence[Mapping[str, Any]]) -> Html:
    if not errors:
        return tag("p.note", "No errors.")
    names = ("text", "expected", "predicted")
    head = tag("tr", *(tag("th", name) for name in ("Worst errors", "Expected", "Predicted")))
    rows = [
        tag("tr", *(tag("td", x[name] or _NOTHING, dir="auto") for name in names)) for x in errors
    ]
    return tag("table.errors", tag("thead", head), tag("tbody", *rows))


def label_table(per_label: Mapping[str, Mapping[str, float]]) -> Table:
    table = Table("label", "precision", "recall", "f1", "support", box=SIMPLE_HEAD)
    for label, scores in per_label.items():
        shares = (f"{scores[name]:.3f}" for name in ("precision", "recall", "f1"))
        table.add_row(Text(plain(label)), *shares, f"{scores['support']:,}")
    return table
