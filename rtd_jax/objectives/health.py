"""Signs, in a run's training figures, that one of the two networks is not learning."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rtd_jax.objectives.losses import entropy, mean

COLLAPSED = (
    "the discriminator has collapsed: it calls every token original, and its loss is no better "
    "than the constant guess. Try a new run with a lower optimizer.learning_rate, or a smaller "
    "generator."
)
STALLED = (
    "the generator has stalled: it is rarely right and its loss has stopped falling, so its "
    "guesses teach little. Try a new run with another optimizer.learning_rate or, in RTD, a lower "
    "objective.discriminator_weight."
)
WORSE_THAN_CHANCE = (
    "the run is diverging: its guesses at tokens are far worse than blind ones. Try a new run with "
    "a lower optimizer.learning_rate."
)


def diagnose(
    lines: Sequence[Mapping[str, Any]],
    warmup_steps: int,
    generator_learns: bool = True,
    blind_loss: float = math.inf,
) -> list[str]:
    """Judges the last quarter of the run so far, once the warm-up is long past."""
    now = lines[-1]["step"]
    if generator_learns and (lines[-1].get("generator_loss") or 0) > 2 * blind_loss:
        return [WORSE_THAN_CHANCE]
    if now < max(3 * warmup_steps, 1000):
        return []
    lines = [line for line in lines if not line.keys().isdisjoint(("recall", "generator_loss"))]
    recent = [line for line in lines if line["step"] > 0.75 * now]
    before = [line for line in lines if 0.5 * now < line["step"] <= 0.75 * now]
    if not recent:
        return []

    def average(name: str, among: Sequence[Mapping[str, Any]] = recent) -> float:
        return fmean(line[name] for line in among)

    def collapsed() -> bool:
        # Special tokens are never replaced, and knowing that beats the constant guess a little.
        replaced, text = average("share_replaced"), 1 - average("share_special")
        free = mean(text * entropy(mean(replaced, text)), entropy(replaced))
        guessing = average("discriminator_loss") > 0.99 * free * average("constant_guess_loss")
        return guessing and average("recall") < 0.001

    def stalled() -> bool:
        level = average("generator_loss") > 0.997 * average("generator_loss", before)
        return level and average("generator_accuracy") < 0.1

    signs = {
        COLLAPSED: "recall" in recent[0] and collapsed(),
        STALLED: generator_learns and bool(before) and stalled(),
    }
    return [warning for warning, seen in signs.items() if seen]
