"""Tells weights that have blown up. They are finite, so no update was skipped to get there."""

from typing import Any

import jax
import numpy as np

_LARGEST_WEIGHT = 1e5  # trained networks stay below a thousand

DIVERGENCE_REMEDY = (
    "Train again with a lower optimizer.learning_rate, a longer optimizer.warmup_steps, or "
    "hardware.dtype=float32."
)


def has_diverged(params: Any) -> bool:
    leaves = jax.tree.leaves(params)
    return not all(np.abs(leaf).max(initial=0) < _LARGEST_WEIGHT for leaf in leaves)
