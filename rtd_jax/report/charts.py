"""Which figures the report draws, and on what axes."""

from collections.abc import Sequence
from typing import NamedTuple

from rtd_jax.report.chart import Axis, Series, chart
from rtd_jax.report.markup import Html, run_label, tag
from rtd_jax.report.run_view import RunView


class Figure(NamedTuple):
    title: str
    note: str = ""
    includes: tuple[float, ...] = ()  # values that its axis shows, however far off the curves are


FIGURES = {
    "random_swap_auc": Figure("Random-swap AUC", "0.5 is chance", (0.5, 1)),
    "discriminator_loss": Figure("Discriminator loss", "and the constant guess"),
    "generator_loss": Figure("Generator loss"),
    "correction_loss": Figure("Correction loss"),
    "discriminator_auc": Figure("Discriminator AUC", "on the generator's samples", (0.5, 1)),
    "share_replaced": Figure("Share replaced", "of all tokens", (0,)),
    "ndcg_at_10": Figure("nDCG@10", includes=(0, 1)),
    "recall_at_10": Figure("Recall@10", includes=(0, 1)),
    "mrr_at_10": Figure("MRR@10", includes=(0, 1)),
    "accuracy": Figure("Accuracy", includes=(0, 1)),
    "f1": Figure("F1", includes=(0, 1)),
    "macro_f1": Figure("Macro F1", includes=(0, 1)),
    "exact_match": Figure("Exact match", includes=(0, 1)),
    "matthews": Figure("Matthews correlation", includes=(0, 1)),
    "pearson": Figure("Pearson correlation", includes=(0, 1)),
    "spearman": Figure("Spearman correlation", includes=(0, 1)),
    "loss": Figure("Total loss"),
    "learning_rate": Figure("Learning rate", includes=(0,)),
    "gradient_norm": Figure("Gradient norm", "before clipping"),
    "tokens_per_second": Figure("Throughput", "tokens a second", (0,)),
}
_STYLES = {"heldout": "held out", "train": "training", "guess": "constant guess"}


def charts(runs: Sequence[RunView]) -> Html:
    ends = [max((line["step"] for line in run.lines), default=0) for run in runs]
    series = {name: _series(runs, name) for name in FIGURES}
    cards = [_card(FIGURES[name], some, ends) for name, some in series.items() if some]
    if not cards:
        return tag("section", tag("h2", "Curves"), tag("p.note", "No figure has been logged yet."))
    used = {each.style for some in series.values() for each in some}
    keys = [tag(f"span.key.{style}", label) for style, label in _STYLES.items() if style in used]
    names = [run_label(run.name, index) for index, run in enumerate(runs) if len(runs) > 1]
    heading = tag("header", tag("h2", "Curves by step"), tag("p.note", *names, *keys))
    return tag("section", heading, tag("div.charts", *cards))


def _series(runs: Sequence[RunView], name: str) -> list[Series]:
    """In the order of drawing, which puts held-out figures on top."""
    wanted = [("train", "train", name), ("heldout", "heldout", name)]
    if name == "discriminator_loss":
        wanted.insert(1, ("guess", "train", "constant_guess_loss"))
    series = [
        Series(f"{run.name}, {_STYLES[style]}", index, style, run.curve(split, figure))
        for style, split, figure in wanted
        for index, run in enumerate(runs)
    ]
    return [each for each in series if any(value is not None for _, value in each.points)]


def _card(figure: Figure, series: Sequence[Series], ends: Sequence[int]) -> Html:
    """`ends` has each run's last step. Runs that lack the figure do not widen its chart."""
    steps = Axis.of_steps(max(1, *(ends[each.run] for each in series)))
    values = [value for each in series for _, value in each.points if value is not None]
    values += figure.includes
    axis = Axis.around(min(values), max(values))
    note = ", ".join(filter(None, [figure.note, "log scale" if axis.log else ""]))
    caption = tag("figcaption", tag("b", figure.title), " ", tag("span.note", note))
    return tag("figure.card", caption, chart(figure.title, series, steps, axis))
