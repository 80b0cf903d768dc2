"""Selecting positions and masking them. A `key` here is one PRNG key, or one for each row."""

from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.config.settings import Selection
from rtd_jax.nn.randomness import split, uniform

_LONGEST_WORD = 8  # tokens; in a script without spaces, a whole sentence would be one word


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
    selection: Selection = "exact",
    continuing_ids: tuple[int, ...] = (),
    span_words: int = 3,
) -> Masked:
    """Selects positions in `tokens`, [B, T], and turns a share of them into the mask token.

    `real`, [B, T], is false on padding. Neither padding nor `special_ids` are ever selected.

    - "exact" selects round(rate × real tokens) distinct positions in each row, and at least one.
    - "coin" tosses a coin for each token, so a row has T slots.
    - "words" selects whole words until the next would exceed that number. `continuing_ids` are
      the tokens that do not begin a word, such as WordPiece's "##ing".
    - "spans" does the same with runs of words, `span_words` long on average.

    >>> tokens = jnp.array([[2, 11, 12, 13, 14, 3]])
    >>> masked = mask_tokens(jax.random.key(0), tokens, mask_id=4, special_ids=(2, 3), rate=0.5)
    >>> int(masked.selected.sum()), masked.positions.shape
    (3, (1, 3))
    """
    if selection not in get_args(Selection):
        raise ValueError(f"selection must be one of {get_args(Selection)}, not {selection!r}")
    rows, length = tokens.shape
    real = jnp.ones(tokens.shape, bool) if real is None else real.astype(bool)
    eligible = real & ~jnp.isin(tokens, jnp.array(special_ids, int))
    order_key, mask_key = split(key, 2)
    draws, coins = uniform(order_key, tokens.shape), uniform(mask_key, tokens.shape)

    by_words = selection in ("words", "spans")
    if by_words:  # all tokens of a unit take the random numbers of its first
        words = units = _word_starts(tokens, eligible, continuing_ids)
        if selection == "spans":
            breaks = uniform(split(order_key, 2)[1], tokens.shape) < 1 / span_words
            units = _starts((words == jnp.arange(length)) & (breaks | ~jnp.roll(eligible, 1, 1)))
        draws, coins = (jnp.take_along_axis(x, units, axis=1) for x in (draws, coins))
    draws = jnp.where(eligible, draws, jnp.inf)

    if selection == "coin":
        slots, wanted = length, (draws < rate).sum(1)
    else:
        quota = [max(1, round(rate * count)) for count in range(length + 1)]
        slots, wanted = quota[-1], jnp.minimum(jnp.array(quota)[real.sum(1)], eligible.sum(1))
    positions = jax.lax.top_k(-draws, slots)[1]  # of equal draws, the earlier comes first
    used = jnp.arange(slots) < wanted[:, None]
    if by_words:
        used = _without_cut_word(used, positions, words, eligible)
    selected = jnp.zeros_like(real).at[jnp.arange(rows)[:, None], positions].set(used)

    hidden = selected & (coins < mask_share)
    return Masked(jnp.where(hidden, mask_id, tokens), selected, positions, used)


def _starts(opens: Array) -> Array:
    """For each position, the latest one that opens a run."""
    return jax.lax.cummax(jnp.where(opens, jnp.arange(opens.shape[1]), 0), axis=1)


def _word_starts(tokens: Array, eligible: Array, continuing_ids: tuple[int, ...]) -> Array:
    table = np.bincount(np.array(continuing_ids, int), minlength=1) > 0
    continues = jnp.take(table, tokens, mode="fill", fill_value=False)
    starts = _starts(~(continues & eligible & jnp.roll(eligible, 1, axis=1)))
    return _starts((jnp.arange(tokens.shape[1]) - starts) % _LONGEST_WORD == 0)


def _without_cut_word(used: Array, positions: Array, words: Array, eligible: Array) -> Array:
    """Gives up the last word if only a part of it found room, unless it is the only one."""
    chosen = jnp.take_along_axis(words, positions, axis=1)
    last = jnp.take_along_axis(chosen, jnp.maximum(used.sum(1, keepdims=True) - 1, 0), axis=1)
    part = used & (chosen == last)
    is_cut = part.sum(1) < (eligible & (words == last)).sum(1)
    return used & ~(part & (is_cut & ~part[:, 0])[:, None])
