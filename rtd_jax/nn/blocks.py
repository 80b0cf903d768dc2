"""The transformer block of each architecture. Both map [B, T, D] to [B, T, D]."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rtd_jax.nn.attention import Attention
from rtd_jax.nn.layers import Compute, dense, gelu, norm
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.sight import Sight
from rtd_jax.specs import NetworkSpec


class ClassicBlock(nn.Module):
    """BERT's and ELECTRA's: a norm after each residual sum."""

    spec: NetworkSpec
    compute: Compute
    first: bool

    @nn.compact
    def __call__(self, x: Array, sight: Sight, dropout: Dropout) -> Array:
        spec, dtype = self.spec, self.compute.dtype
        linear = partial(dense, spec, product_dtype=self.compute.product_dtype)
        y = Attention(spec, self.compute, name="attention")(x, sight, dropout.at(0))
        x = norm(spec, dtype, "attention_norm")(x + dropout.at(1)(y, spec.dropout))

        y = gelu(linear(spec.feed_forward_width, "up")(x))
        y = linear(spec.width, "down")(y)
        return norm(spec, dtype, "feed_forward_norm")(x + dropout.at(2)(y, spec.dropout))


class ModernBlock(nn.Module):
    """ModernBERT's: a norm before each branch, a gated feed-forward layer and no biases."""

    spec: NetworkSpec
    compute: Compute
    first: bool  # its input comes straight from the embeddings' norm

    @nn.compact
    def __call__(self, x: Array, sight: Sight, dropout: Dropout) -> Array:
        spec, dtype = self.spec, self.compute.dtype
        linear = partial(dense, spec, product_dtype=self.compute.product_dtype)
        y = x.astype(dtype) if self.first else norm(spec, dtype, "attention_norm")(x)
        y = Attention(spec, self.compute, name="attention")(y, sight, dropout.at(0))
        x += dropout.at(1)(y, spec.attention_dropout)

        y = norm(spec, dtype, "feed_forward_norm")(x)
        y, gate = jnp.split(linear(2 * spec.feed_forward_width, "up")(y), 2, axis=-1)
        return x + linear(spec.width, "down")(dropout.at(2)(gelu(y) * gate, spec.dropout))
