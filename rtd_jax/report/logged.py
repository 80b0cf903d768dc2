"""What a line of metrics.jsonl holds, told by the form of its keys: a new figure needs no entry."""

import re
from collections.abc import Mapping, Sequence
from statistics import median, stdev
from typing import Any

BASELINE = "constant_guess_loss"  # which the discriminator's loss is held against; it is no term
_NOT_SHOWN = ("step", "time", "skipped_steps", "share_special")
# These explain a result and are none themselves, so they get a chart and nothing more.
DIAGNOSTICS = (
    "share_replaced",
    "precision",
    "recall",
    "threshold",
    "no_answer_threshold",
    "output_temperature",
    "lift",
    "log_likelihood",
    "learning_rate",
    "gradient_norm",
    "tokens_per_second",
)


def figures_of(line: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: value
        for name, value in line.items()
        if isinstance(value, int | float) and not isinstance(value, bool) and name not in _NOT_SHOWN
    }


def over_seeds(seeds: Sequence[Mapping[str, float]], name: str) -> tuple[float, float] | None:
    """A score's median and standard deviation, where several seeds have it."""
    values = [seed[name] for seed in seeds if name in seed]
    return (median(values), stdev(values)) if len(values) > 1 else None


def importance(name: str) -> tuple[bool, ...]:
    """Sorts scores before the loss's terms, their accuracies, their total and the diagnostics."""
    return (
        name in DIAGNOSTICS,
        name == "loss",
        name == "mean_confidence",
        name.endswith("_accuracy"),
        name.endswith("_loss"),
        name != "random_swap_auc",  # leads, since it alone compares between runs
    )


def label(name: str) -> str:
    """`mrr_at_10` gives "MRR@10"."""
    words = name.replace("_at_", "@").replace("_", " ")
    return re.sub(r"\b(auc|f1|mrr|ndcg|rmse)\b", lambda match: match[0].upper(), words)
