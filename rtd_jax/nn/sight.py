"""What each token of a packed row may attend to, and how its position turns it."""

from typing import Literal

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.specs import NetworkSpec

Looks = Literal["both ways", "left", "right"]


@flax.struct.dataclass
class Sight:
    """A token sees those of its own piece that lie within `reach` to its left and right."""

    segments: Array  # [B, T]
    reach: tuple[int, int] = flax.struct.field(pytree_node=False)
    visible: Array  # [B, T, T] bool: the two above, spelt out
    cos: Array | None = None  # [B, T, D / H / 2], for rotary positions
    sin: Array | None = None

    def rotate(self, x: Array) -> Array:
        """Turns channels j and j + half of [B, T, H, D / H], if positions are rotary."""
        if self.cos is None or self.sin is None:
            return x
        cos, sin = self.cos[:, :, None], self.sin[:, :, None]
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def piece_positions(segments: Array) -> Array:
    """Counts from 0 within each piece, and is 0 on padding: [B, T] -> [B, T]."""
    index = jnp.arange(segments.shape[1])
    opens = segments != jnp.roll(segments, 1, axis=1)
    start = jax.lax.cummax(jnp.where(opens, index, 0), axis=1)
    return jnp.where(segments > 0, index - start, 0)


def same_piece(segments: Array) -> Array:
    """[B, T] -> [B, T, T]. Padding counts as a piece, so that every token sees something."""
    return segments[:, :, None] == segments[:, None, :]


def within_reach(offsets: Array, reach: tuple[int, int]) -> Array:
    """`offsets` are the keys' places minus the queries'."""
    return (offsets >= -reach[0]) & (offsets <= reach[1])


def sight(spec: NetworkSpec, segments: Array, looks: Looks, *, local: bool) -> Sight:
    length = segments.shape[1]
    far = min(spec.local_window, length) if local else length
    reach = (0 if looks == "right" else far, 0 if looks == "left" else far)
    visible = same_piece(segments)
    if min(reach) < length:
        visible &= within_reach(jnp.arange(length) - jnp.arange(length)[:, None], reach)
    if not spec.modern:
        return Sight(segments, reach, visible)
    pairs = spec.width // spec.heads // 2
    base = spec.local_rope_base if local else spec.global_rope_base
    angles = piece_positions(segments)[..., None] * (1 / base ** (jnp.arange(pairs) / pairs))
    return Sight(segments, reach, visible, jnp.cos(angles), jnp.sin(angles))
