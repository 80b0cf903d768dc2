"""Self-attention that keeps the pieces of a packed row apart."""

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
        qkv = dense(spec, 3 * spec.width, "qkv")(x).reshape(*x.shape[:2], 3, spec.heads, -1)
        if self.compute.kernel == "plain" or self.is_initializing():
            mixed = plain_attention(qkv, sight, dropout, rate)
        else:
            mixed = fused_attention(qkv, sight, dropout, rate, self.compute)
        return dense(spec, spec.width, "output")(mixed.reshape(x.shape))


def plain_attention(qkv: Array, sight: Sight, dropout: Dropout, rate: float) -> Array:
    """[B, T, 3, H, D / H] -> [B, T, H, D / H]. Every fused kernel must agree with this."""
    query, key, value = jnp.unstack(qkv.transpose(2, 0, 3, 1, 4))
    query, key = sight.rotate(query, time_axis=2), sight.rotate(key, time_axis=2)
    scores = jnp.einsum("bhtd,bhsd->bhts", query, key, preferred_element_type=jnp.float32)
    scores = jnp.where(sight.visible[:, None], scores * query.shape[-1] ** -0.5, -jnp.inf)
    weights = dropout(jax.nn.softmax(scores).astype(qkv.dtype), rate)
    return jnp.einsum("bhts,bhsd->bhtd", weights, value).transpose(0, 2, 1, 3)
