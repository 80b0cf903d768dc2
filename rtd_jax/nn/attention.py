"""Self-attention that keeps the pieces of a packed row apart."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.nn.kernels import fused_attention
from rtd_jax.nn.layers import Compute, dense
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.sight import Sight
from rtd_jax.specs import NetworkSpec


class Attention(nn.Module):
    spec: NetworkSpec
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, sight: Sight, dropout: Dropout) -> Array:
        """[B, T, D] -> [B, T, D]."""
        spec, rate = self.spec, self.spec.attention_dropout
        linear = partial(dense, spec, product_dtype=self.compute.product_dtype)
        qkv = linear(3 * spec.width, "qkv")(x).reshape(*x.shape[:2], 3, spec.heads, -1)
        query, key, value = jnp.unstack(qkv, axis=2)
        query, key = sight.rotate(query), sight.rotate(key)
        if self.compute.kernel == "plain" or self.is_initializing():
            plain = partial(plain_attention, rate=rate)
            # In bfloat16 the [T, T] tables would outweigh all else that the backward pass keeps.
            attend = jax.checkpoint(plain) if x.dtype == jnp.bfloat16 else plain
            mixed = attend(query, key, value, sight, dropout)
        elif rate and dropout.seeds is not None:
            raise ValueError(f"the {self.compute.kernel} kernel has no dropout")
        else:
            mixed = fused_attention(query, key, value, sight, self.compute)
        return linear(spec.width, "output")(mixed.reshape(x.shape))


def plain_attention(
    query: Array, key: Array, value: Array, sight: Sight, dropout: Dropout, rate: float
) -> Array:
    """Each is [B, T, H, D / H], and so is the result. Every fused kernel must agree with this."""
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    scores = jnp.einsum("bhtd,bhsd->bhts", query, key, preferred_element_type=jnp.float32)
    scores = jnp.where(sight.visible[:, None], scores * query.shape[-1] ** -0.5, -jnp.inf)
    weights = dropout(jax.nn.softmax(scores).astype(value.dtype), rate)
    return jnp.einsum("bhts,bhsd->bhtd", weights, value).swapaxes(1, 2)
