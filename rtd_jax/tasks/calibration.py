"""Fits a head's logits to validation data: a temperature, and a lift for rare labels.

Both are linear in the logits, so an export can have them in its output layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.data.batch import Params
from rtd_jax.data.pieces import IGNORED
from rtd_jax.tasks.head import EncodedExample, Head, Outputs

_COLDEST, _HOTTEST = np.log([0.25, 10.0])
_LIFTS = np.arange(151) / 50
_RARE = 1 / 3  # of the commonest label's examples


class CalibratedHead(Head):
    """A head whose predictions have probabilities. Unless it says otherwise, by a softmax."""

    def calibrated(self, logits: np.ndarray) -> np.ndarray:
        return (logits.astype(float) + self._shift) / self.spec.output_temperature

    def calibrate(
        self, cases: Sequence[EncodedExample], outputs: Sequence[Outputs]
    ) -> dict[str, float]:
        (logits, truth), fitted = self.labelled(cases, outputs), {}
        if self.spec.rarity:
            rarity = np.array(self.spec.rarity)
            likeliest = fit_logits(logits, truth, rarity)
            lift = fit_lift(logits, np.exp(log_softmax(likeliest)), rarity)
            # A lift raises the loss, which would therefore favour an epoch that finds nothing.
            fitted = {"log_likelihood": -float(class_losses(likeliest, truth).mean()), "lift": lift}
            logits = logits + lift * rarity
        if self.spec.calibrates:
            fitted["output_temperature"] = fit_temperature(lambda x: self.losses(logits / x, truth))
        return fitted

    def mean_loss(self, cases: Sequence[EncodedExample], outputs: Sequence[Outputs]) -> float:
        """Of the probabilities that it predicts. A few cases at a time, as labels may be many."""
        parts = (slice(first, first + 16) for first in range(0, len(cases), 16))
        found = (self.labelled(cases[part], outputs[part]) for part in parts)
        return float(np.concatenate([self.losses(self.calibrated(x), y) for x, y in found]).mean())

    def in_target_units(self, params: Params) -> tuple[TaskSpec, Params]:
        output = params["head"]["output"]
        kernel = output["kernel"] / self.spec.output_temperature
        bias = self.calibrated(np.asarray(output["bias"])).astype(np.float32)
        plain = replace(self.spec, output_temperature=1.0, lift=0.0, rarity=())
        head = params["head"] | {"output": {"kernel": kernel, "bias": bias}}
        return plain, params | {"head": head}

    def labelled(
        self, cases: Sequence[EncodedExample], outputs: Sequence[Outputs]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The network's logits, [N, C], at all places that have a target, and those targets."""
        truth = np.concatenate([piece.targets for case in cases for piece in case.pieces])
        logits = np.concatenate([logits for output in outputs for logits in output])
        return logits[truth != IGNORED].astype(float), truth[truth != IGNORED]

    def losses(self, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return class_losses(logits, truth)

    @property
    def _shift(self) -> np.ndarray:
        return self.spec.lift * np.array(self.spec.rarity or 0.0)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def class_losses(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """[N, C] and [N] -> [N]."""
    return -log_softmax(logits)[np.arange(len(truth)), truth]


def fit_temperature(losses_at: Callable[[float], np.ndarray]) -> float:
    """One standard error above the likeliest, as the file that chooses the epoch flatters it.

    A prior holds it near 1. Otherwise a file that the model gets all right would call for zero,
    and a few rows with one confident mistake for infinity.
    """
    from scipy.optimize import brentq, minimize_scalar

    def cost(logarithm: float) -> float:
        return losses_at(np.exp(logarithm)).sum() + 2 * logarithm**2

    best = minimize_scalar(cost, bounds=(_COLDEST, _HOTTEST), options={"xatol": 1e-3})
    limit = best.fun + 0.5
    if cost(_HOTTEST) <= limit:
        return float(np.exp(_HOTTEST))
    return float(np.exp(brentq(lambda at: cost(at) - limit, best.x, _HOTTEST, xtol=1e-3)))


def rarities(counts: np.ndarray) -> tuple[float, ...]:
    """The log of how much rarer each label is than the commonest. Empty if none is rare."""
    shares = np.maximum(counts, 1) / counts.max()
    return tuple(np.log(1 / shares).tolist()) if shares.min() < _RARE else ()


def fit_logits(logits: np.ndarray, truth: np.ndarray, rarity: np.ndarray) -> np.ndarray:
    """The logits, scaled and moved along `rarity` so as to make the truth likeliest."""
    from scipy.optimize import minimize

    def adjusted(fitted: np.ndarray) -> np.ndarray:
        return logits * np.exp(fitted[0]) + fitted[1] * rarity

    def cost(fitted: np.ndarray) -> float:
        return class_losses(adjusted(fitted), truth).sum() + 2 * fitted[0] ** 2 + fitted[1] ** 2

    return adjusted(minimize(cost, np.zeros(2)).x)


def fit_lift(logits: np.ndarray, chances: np.ndarray, rarity: np.ndarray) -> float:
    """How many times its rarity to add to each label's logit, for the best macro F1.

    The F1 that is measured on a few examples of a rare label jumps about, so this goes by the one
    to expect from each label's `chances`.
    """

    def expected_f1(lift: float) -> float:
        said = (logits + lift * rarity).argmax(-1)
        hits = np.bincount(said, chances[np.arange(len(said)), said], len(rarity))
        given = np.bincount(said, minlength=len(rarity))
        return np.mean(2 * hits / (given + chances.sum(0) + 1e-9))

    return float(max(_LIFTS, key=expected_f1))
