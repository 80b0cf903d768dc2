"""What each token of a packed row may attend to, and where in its piece it stands."""

from typing import Literal

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

Direction = Literal["both", "left", "right"]


@flax.struct.dataclass
class AttentionMask:
    """A token sees those of its own piece that lie within `reach` to its left and right."""

    segments: Array  # [B, T]
    reach: tuple[int, int] = flax.struct.field(pytree_node=False)
    visible: Array  # [B, T, T] bool: the two above, spelt out


def attention_mask(
    segments: Array, direction: Direction = "both", window: int | None = None
) -> AttentionMask:
    """With a `window`, a token sees only so many positions to either side."""
    length = segments.shape[1]
    far = length if window is None else min(window, length)
    left, right = (0 if direction == "right" else far, 0 if direction == "left" else far)
    visible = same_piece(segments)
    if min(left, right) < length:
        offsets = jnp.arange(length) - jnp.arange(length)[:, None]
        visible &= (offsets >= -left) & (offsets <= right)
    return AttentionMask(segments, (left, right), visible)


def same_piece(segments: Array) -> Array:
    """[B, T] -> [B, T, T]. Padding counts as a piece, so that every token sees something."""
    return segments[:, :, None] == segments[:, None, :]


def piece_starts(segments: Array, slots: int) -> Array:
    """Where each piece of a row opens, and 0 in the slots beyond them: [B, T] -> [B, slots]."""
    return (segments[:, None] == 1 + jnp.arange(slots)[:, None]).argmax(-1)


def piece_positions(segments: Array) -> Array:
    """Counts from 0 within each piece, and is 0 on padding: [B, T] -> [B, T]."""
    index = jnp.arange(segments.shape[1])
    opens = segments != jnp.roll(segments, 1, axis=1)
    start = jax.lax.cummax(jnp.where(opens, index, 0), axis=1)
    return jnp.where(segments > 0, index - start, 0)
