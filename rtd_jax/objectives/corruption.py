"""Corrupting text: select and mask positions, sample replacements, and label the result.

A `key` here is one PRNG key, or one for each row.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.nn.randomness import split, uniform
from rtd_jax.specs import VOCABULARY_ALIGNMENT


class Masked(NamedTuple):
    """Masked rows. Each has K slots: its selected positions come first, and the rest are unused."""

    tokens: Array  # [B, T] the generator's input
    selected: Array  # [B, T] bool
    positions: Array  # [B, K] distinct within a row
    used: Array  # [B, K] bool

    def fill(self, tokens: Array, samples: Array) -> Array:
        """Puts `samples`, [B, K], at the selected positions of `tokens`, [B, T]."""
        rows = jnp.arange(len(tokens))[:, None]
        filled = jnp.asarray(tokens).at[rows, self.positions].set(samples, unique_indices=True)
        return jnp.where(self.selected, filled, tokens)


def mask_tokens(
    key: Array,
    tokens: Array,
    *,
    mask_id: int,
    special_ids: tuple[int, ...],
    real: Array | None = None,
    rate: float = 0.15,
    mask_share: float = 0.85,
    selection: Literal["exact", "coin"] = "exact",
) -> Masked:
    """Selects positions in `tokens`, [B, T], and turns a share of them into the mask token.

    `real`, [B, T], is false on padding. Neither padding nor `special_ids` are ever selected.
    "exact" selects round(rate × real tokens) distinct positions in each row, and at least one.
    "coin" tosses a coin for each token, so a row has T slots.

    >>> tokens = jnp.array([[2, 11, 12, 13, 14, 3]])
    >>> masked = mask_tokens(jax.random.key(0), tokens, mask_id=4, special_ids=(2, 3), rate=0.5)
    >>> int(masked.selected.sum()), masked.positions.shape
    (3, (1, 3))
    """
    rows, length = tokens.shape
    real = jnp.ones(tokens.shape, bool) if real is None else real.astype(bool)
    eligible = real & ~jnp.isin(tokens, jnp.array(special_ids, int))
    order_key, mask_key = split(key, 2)
    draws = jnp.where(eligible, uniform(order_key, tokens.shape), jnp.inf)

    if selection == "coin":
        slots, wanted = length, (draws < rate).sum(1)
    else:
        quota = [max(1, round(rate * count)) for count in range(length + 1)]
        slots, wanted = quota[-1], jnp.minimum(jnp.array(quota)[real.sum(1)], eligible.sum(1))
    positions = jax.lax.top_k(-draws, slots)[1]
    used = jnp.arange(slots) < wanted[:, None]
    selected = jnp.zeros_like(real).at[jnp.arange(rows)[:, None], positions].set(used)

    hidden = selected & (uniform(mask_key, tokens.shape) < mask_share)
    return Masked(jnp.where(hidden, mask_id, tokens), selected, positions, used)


def sample_replacements(
    key: Array, logits: Array, *, temperature: float = 1.0, forbidden: Array | None = None
) -> Array:
    """Draws a token from softmax(logits / temperature): [B, K, V] -> [B, K].

    `forbidden`, [B, K], names a token that each draw must avoid. No gradient passes through.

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


def map_used_slots(function: Callable[..., Any], used: Array, width: int, *arrays: Array) -> Any:
    """Applies `function` to arrays of shape [B, K, ...], `width` slots at a time.

    Slots that no row uses are skipped and give zeros. So a coin can select any number of tokens,
    and still logits are not computed for every position.
    """
    rows, slots = used.shape
    if slots <= width:
        return function(*arrays)
    width = max(size for size in range(1, width + 1) if slots % size == 0)

    def to_chunks(x: Array) -> Array:
        return x.reshape(rows, -1, width, *x.shape[2:]).swapaxes(0, 1)

    def skip(*chunk: Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *chunk))

    @jax.checkpoint  # or the backward pass would keep room for every chunk's logits
    def apply(chunk: tuple[Array, ...]) -> Any:
        return jax.lax.cond(chunk[0].any(), function, skip, *chunk[1:])

    results = jax.lax.map(apply, tuple(to_chunks(x) for x in (used, *arrays)))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, slots, *x.shape[3:]), results)
