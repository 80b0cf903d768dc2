"""Corrupting masked text: sample replacements, and label the result."""

import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.models.spec import VOCABULARY_ALIGNMENT
from rtd_jax.nn.randomness import uniform


def sample_replacements(
    key: Array, logits: Array, *, temperature: float = 1.0, forbidden: Array | None = None
) -> Array:
    """Draws a token from softmax(logits / temperature): [B, K, V] -> [B, K].

    `key` is one PRNG key, or one for each row. `forbidden`, [B, K], names a token that each draw
    must avoid. No gradient passes through.

    This inverts the cumulative distribution in two levels, a block of the vocabulary and then an
    entry of that block. It takes two random numbers, where Gumbel-max takes V.

    >>> logits = jnp.array([[[0.0, 99.0, 50.0]]])
    >>> sample_replacements(jax.random.key(0), logits, forbidden=jnp.array([[1]])).tolist()
    [[2]]
    """
    logits = jax.lax.stop_gradient(logits).astype(jnp.float32)
    *leading, size = logits.shape
    if temperature != 1:
        logits /= temperature
    if forbidden is not None:
        logits = jnp.where(jnp.arange(size) == forbidden[..., None], -jnp.inf, logits)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    if spare := -size % VOCABULARY_ALIGNMENT:
        weights = jnp.pad(weights, [(0, 0)] * len(leading) + [(0, spare)])
    blocks = weights.reshape(*leading, -1, VOCABULARY_ALIGNMENT)

    draws = uniform(key, (*leading, 2))
    block = _invert(blocks.sum(-1), draws[..., 0])
    entries = jnp.take_along_axis(blocks, block[..., None, None], axis=-2)[..., 0, :]
    return block * VOCABULARY_ALIGNMENT + _invert(entries, draws[..., 1])


def _invert(weights: Array, draw: Array) -> Array:
    """The last entry that starts at or below the draw. Rounding cannot pick one of weight zero."""
    ends = jnp.cumsum(weights, -1)
    reached = (weights > 0) & (ends - weights <= draw[..., None] * ends[..., -1:])
    return jnp.where(reached, jnp.arange(weights.shape[-1]), 0).max(-1)


def label_replacements(original: Array, corrupted: Array) -> Array:
    """True where a token was replaced. A sample that equals the original counts as original.

    >>> label_replacements(jnp.array([5, 6, 7]), jnp.array([5, 9, 7])).tolist()
    [False, True, False]
    """
    return corrupted != original
