"""Held-out figures of a generator and discriminator."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rtd_jax.data.batch import Batch, Params
from rtd_jax.objectives.objective import PretrainObjective
from rtd_jax.storage import heartbeat
from rtd_jax.training.parallel import DeviceLayout
from rtd_jax.training.step import row_keys

_SEED = 0  # fixed, so that figures compare across steps and runs
_SWAP_RATE = 0.1
_POOL_ROWS = 4096
_WATCHED_ROWS = 6
# Every run reports these. Those that its networks do not have are not numbers.
FIGURES = (
    "loss",
    "generator_loss",
    "discriminator_loss",
    "constant_guess_loss",
    "discriminator_auc",
    "random_swap_auc",
)

# Is given a few rows' tokens and segments, then what the discriminator read, and its logits.
Watcher = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]


def auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that a positive outscores a negative, ties counting half. NaN without both."""
    positives, negatives = scores[labels], np.sort(scores[~labels])
    if not len(positives) or not len(negatives) or np.isnan(scores).any():
        return float("nan")
    below = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(below / (2 * len(positives) * len(negatives)))


class Evaluation:
    """Runs the objective without dropout over `count` rows, which `take` gives by number.

    `discriminator_auc` is against the generator's samples, so it falls as the generator improves.
    `random_swap_auc` is against tokens swapped for others from the same text, so it depends on the
    discriminator alone. Special tokens, which are never replaced, count in neither.
    """

    def __init__(
        self,
        objective: PretrainObjective,
        layout: DeviceLayout,
        take: Callable[[np.ndarray], Batch],
        count: int,
        rows_per_device: int,
    ) -> None:
        self.objective, self.layout, self.take, self.count = objective, layout, take, count
        self.rows = rows_per_device * layout.devices
        self._forward = layout.compile_forward(self._both_passes)
        some = take(np.linspace(0, count - 1, min(count, _POOL_ROWS)).astype(int))
        self._pool = some.tokens[self._is_text(some)]
        self._noise = np.log(0.5 + np.bincount(self._pool, minlength=objective.vocabulary.size))

    def __call__(self, params: Params, watch: Watcher | None = None) -> dict[str, Any]:
        sums: Counter[str] = Counter()
        columns, examples = [], []
        watched = np.linspace(0, self.count, _WATCHED_ROWS, endpoint=False).astype(int)
        own = self.layout.own_rows(self.rows)
        for first in range(0, self.count, self.rows):
            numbers = np.arange(first, first + self.rows, dtype=np.int32)
            batch = self.take(numbers)
            swapped, text = self._swap(batch, numbers), self._is_text(batch)
            inputs = jax.tree.map(lambda x: x[own], (batch, swapped, numbers))
            part, detected = jax.device_get(self._forward(params, inputs))
            heartbeat.beat()
            sums.update({name: float(value) for name, value in part.items()})
            if not detected:
                continue
            shown, *arrays = detected
            columns.append([x[text] for x in (*arrays, swapped != batch.tokens)])
            chosen = np.isin(numbers, watched)
            examples.append([x[chosen] for x in (batch.tokens, batch.segments, shown, arrays[0])])
        figures = dict.fromkeys(FIGURES, float("nan")) | self.objective.summarize(sums)
        if not columns:
            return figures
        if watch:
            watch(*map(np.concatenate, zip(*examples, strict=True)))
        logits, replaced, swap_logits, swaps = map(np.concatenate, zip(*columns, strict=True))
        return figures | {
            "discriminator_auc": auc(logits, replaced),
            "random_swap_auc": auc(swap_logits, swaps),
        }

    def seconds(self, params: Params) -> float:
        """How long an evaluation takes once it is compiled, judged by its first rows."""
        numbers = np.arange(self.rows, dtype=np.int32)[self.layout.own_rows(self.rows)]
        batch = self.take(numbers)
        for _ in range(2):
            began = time.monotonic()
            jax.block_until_ready(self._forward(params, (batch, batch.tokens, numbers)))
        return (time.monotonic() - began) * -(-self.count // self.rows)

    def _both_passes(self, params: Params, inputs: Any) -> tuple[Any, ...]:
        batch, swapped, numbers = inputs
        keys = row_keys(jax.random.key(_SEED), numbers)
        counts = self.objective.count(batch, keys)
        _, sums, seen = self.objective(params, batch, keys, counts, None)
        if seen.detection is None:
            return sums, None
        noise = jax.numpy.asarray(self._noise)
        swap_logits = self.objective.detect(params, swapped, batch.segments, noise)
        return sums, (seen.shown, seen.detection.logits, seen.detection.replaced, swap_logits)

    def _is_text(self, batch: Batch) -> np.ndarray:
        return (batch.segments > 0) & ~np.isin(batch.tokens, self.objective.vocabulary.special_ids)

    def _swap(self, batch: Batch, numbers: np.ndarray) -> np.ndarray:
        if not len(self._pool):
            return batch.tokens
        shape = (2, batch.tokens.shape[1])
        draws = np.stack([np.random.default_rng([_SEED, row]).random(shape) for row in numbers], 1)
        others = self._pool[(draws[1] * len(self._pool)).astype(int)]
        return np.where(self._is_text(batch) & (draws[0] < _SWAP_RATE), others, batch.tokens)
