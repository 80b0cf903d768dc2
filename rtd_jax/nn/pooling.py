"""One vector for each piece of a packed row."""

import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.checkpoints.metadata import Pooling
from rtd_jax.nn.attention.mask import piece_positions


def pool(hidden: Array, segments: Array, slots: int, pooling: Pooling) -> Array:
    """[B, T, D] -> [B, slots, D], with zeros where a row has fewer pieces."""
    hidden = hidden.astype(jnp.float32)
    members = segments[:, None] == 1 + jnp.arange(slots)[:, None]
    if pooling.mode == "max":
        highest = jax.vmap(lambda x, at: jax.ops.segment_max(x, at - 1, slots))(hidden, segments)
        vectors = jnp.where(members.any(-1, keepdims=True), highest, 0)
    else:
        members &= (piece_positions(segments) == 0)[:, None] | (pooling.mode == "mean")
        weights = members / jnp.maximum(members.sum(-1, keepdims=True), 1)
        vectors = jnp.matmul(weights, hidden, precision="highest")
    return unit_length(vectors) if pooling.normalize else vectors


def unit_length(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.maximum((vectors * vectors).sum(-1, keepdims=True), 1e-24))
