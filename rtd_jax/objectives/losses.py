"""Cross-entropies, and the combined RTD loss. None is computed below float32."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Scalar = Any  # an array in the step, and a float on the host


class Losses(NamedTuple):
    total: Array
    generator: Array
    discriminator: Array


def _widened(logits: Array) -> Array:
    return jnp.asarray(logits, jnp.promote_types(logits.dtype, jnp.float32))


def cross_entropy(logits: Array, targets: Array) -> Array:
    """-log softmax(logits)[target]: [..., V] and [...] -> [...]."""
    logits = _widened(logits)
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    chosen = jnp.take_along_axis(shifted, targets[..., None], axis=-1)[..., 0]
    return jnp.log(jnp.exp(shifted).sum(-1)) - chosen


def binary_cross_entropy(logits: Array, labels: Array) -> Array:
    """-log sigmoid(logit) where the label is true, and -log(1 - sigmoid(logit)) elsewhere."""
    logits = _widened(logits)
    return jax.nn.softplus(jnp.where(labels, -logits, logits))


def entropy(share: float) -> float:
    """The loss of the best constant guess, where `share` of the labels are true."""
    return -sum(p * math.log(p) for p in (share, 1 - share) if p > 0)


def masked_sum(values: Array, mask: Array) -> Array:
    return jnp.where(mask, values, 0).sum()


def mean(total: Scalar, count: Scalar) -> Scalar:
    """total / count, and 0 where there is nothing to count."""
    return total / (count + (count == 0))


def loss_count(places: Array, real: Array, reduction: str) -> Array:
    """What a loss that was summed over `places` is divided by: their number, or that of rows."""
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    return (places if reduction == "mean" else real.any(-1)).sum(dtype=jnp.float32)


def rtd_loss(
    generator_logits: Array,
    targets: Array,
    used: Array,
    discriminator_logits: Array,
    replaced: Array,
    real: Array,
    *,
    discriminator_weight: float = 50.0,
    reduction: str = "mean",
) -> Losses:
    """The generator's loss, the discriminator's, and their weighted total.

    `generator_logits` are [B, K, V], for the original tokens `targets`, in the slots that are
    `used` (both [B, K]). `discriminator_logits`, `replaced` and `real` are [B, T].
    "mean" averages over selected positions and over real tokens. "sum" adds within each row, and
    averages over the rows.

    >>> yes = jnp.array([[True]])
    >>> losses = rtd_loss(jnp.zeros((1, 1, 4)), jnp.array([[2]]), yes, jnp.zeros((1, 1)), yes, yes)
    >>> round(float(losses.total), 3)  # log 4 + 50 log 2
    36.044
    """
    guessing = masked_sum(cross_entropy(generator_logits, targets), used)
    detecting = masked_sum(binary_cross_entropy(discriminator_logits, replaced), real)
    generator = mean(guessing, loss_count(used, real, reduction))
    discriminator = mean(detecting, loss_count(real, real, reduction))
    return Losses(generator + discriminator_weight * discriminator, generator, discriminator)
