"""Self-attention that keeps the pieces of a packed row apart."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.nn.layers import dense
from rtd_jax.nn.randomness import Dropout
from rtd_jax.specs import NetworkSpec


class Sight(NamedTuple):
    """What each token of a layer may attend to, and how its position turns it."""

    visible: Array  # [B, T, T] bool
    cos: Array | None = None  # [B, T, D / H / 2], for rotary positions
    sin: Array | None = None


def piece_positions(segments: Array) -> Array:
    """Counts from 0 within each piece, and is 0 on padding: [B, T] -> [B, T]."""
    index = jnp.arange(segments.shape[1])
    opens = segments != jnp.roll(segments, 1, axis=1)
    start = jax.lax.cummax(jnp.where(opens, index, 0), axis=1)
    return jnp.where(segments > 0, index - start, 0)


def same_piece(segments: Array) -> Array:
    """[B, T] -> [B, T, T]. Padding counts as a piece, so that every token sees something."""
    return segments[:, :, None] == segments[:, None, :]


def sight(spec: NetworkSpec, segments: Array, *, local: bool) -> Sight:
    visible = same_piece(segments)
    if not spec.modern:
        return Sight(visible)
    if local:
        index = jnp.arange(segments.shape[1])
        visible &= jnp.abs(index[:, None] - index) <= spec.local_window
    pairs = spec.width // spec.heads // 2
    base = spec.local_rope_base if local else spec.global_rope_base
    angles = piece_positions(segments)[..., None] * (1 / base ** (jnp.arange(pairs) / pairs))
    return Sight(visible, jnp.cos(angles), jnp.sin(angles))


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Turns channel j together with channel j + half. x is [B, H, T, D / H]."""
    low, high = jnp.split(x, 2, axis=-1)
    cos, sin = cos[:, None], sin[:, None]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


class Attention(nn.Module):
    spec: NetworkSpec

    @nn.compact
    def __call__(self, x: Array, sight: Sight, dropout: Dropout) -> Array:
        """[B, T, D] -> [B, T, D]."""
        spec = self.spec
        rows, length, width = x.shape
        qkv = dense(spec, 3 * width, "qkv")(x).reshape(rows, length, 3, spec.heads, -1)
        query, key, value = jnp.unstack(qkv.transpose(2, 0, 3, 1, 4))
        if sight.cos is not None and sight.sin is not None:
            query, key = _rotate(query, sight.cos, sight.sin), _rotate(key, sight.cos, sight.sin)

        scores = jnp.einsum("bhtd,bhsd->bhts", query, key, preferred_element_type=jnp.float32)
        scores = jnp.where(sight.visible[:, None], scores * query.shape[-1] ** -0.5, -jnp.inf)
        weights = dropout(jax.nn.softmax(scores).astype(x.dtype), spec.attention_dropout)
        mixed = jnp.einsum("bhts,bhsd->bhtd", weights, value)
        return dense(spec, width, "output")(mixed.transpose(0, 2, 1, 3).reshape(x.shape))
