"""Self-attention that keeps the pieces of a packed row apart."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.nn.attention.fused import fused_attention
from rtd_jax.nn.attention.mask import AttentionMask
from rtd_jax.nn.layers import ComputeOptions, Dense
from rtd_jax.nn.randomness import Dropout


class Attention(nn.Module):
    heads: int
    dropout_rate: float
    dense: Callable[[int, str], Dense]  # makes a linear layer of the given width and name
    compute: ComputeOptions

    @nn.compact
    def __call__(
        self,
        x: Array,
        mask: AttentionMask,
        dropout: Dropout,
        rotate: Callable[[Array], Array] = lambda x: x,
    ) -> Array:
        """[B, T, D] -> [B, T, D]. `rotate` gives queries and keys their positions."""
        rows, length, width = x.shape
        qkv = self.dense(3 * width, "qkv")(x).reshape(rows, length, 3, self.heads, -1)
        query, key, value = jnp.unstack(qkv, axis=2)
        query, key = rotate(query), rotate(key)
        if self.compute.kernel == "plain" or self.is_initializing():
            plain = partial(plain_attention, rate=self.dropout_rate)
            # In bfloat16 the [T, T] tables would outweigh all else that the backward pass keeps.
            attend = jax.checkpoint(plain) if x.dtype == jnp.bfloat16 else plain
            mixed = attend(query, key, value, mask, dropout)
        elif self.dropout_rate and dropout.seeds is not None:
            raise ValueError(f"the {self.compute.kernel} kernel has no dropout")
        else:
            mixed = fused_attention(query, key, value, mask, self.compute)
        return self.dense(width, "output")(mixed.reshape(x.shape))


def plain_attention(
    query: Array, key: Array, value: Array, mask: AttentionMask, dropout: Dropout, rate: float
) -> Array:
    """Each is [B, T, H, D / H], and so is the result. Every fused kernel must agree with this."""
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    scores = jnp.einsum("bhtd,bhsd->bhts", query, key, preferred_element_type=jnp.float32)
    scores = jnp.where(mask.visible[:, None], scores * query.shape[-1] ** -0.5, -jnp.inf)
    weights = dropout(jax.nn.softmax(scores).astype(value.dtype), rate)
    return jnp.einsum("bhts,bhsd->bhtd", weights, value).swapaxes(1, 2)
