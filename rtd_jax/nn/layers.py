"""Small layers with BERT's conventions, where Flax's defaults differ from them."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.config import HardwareConfig
from rtd_jax.specs import NetworkSpec

initializer = nn.initializers.truncated_normal(0.02)


@dataclass(frozen=True)
class Compute:
    """How a network is computed. Weights are float32 whatever this says."""

    dtype: Any = jnp.float32
    remat: bool = False
    scan: bool = False

    @classmethod
    def of(cls, hardware: HardwareConfig) -> "Compute":
        return cls(
            jnp.dtype(hardware.dtype or "float32"), bool(hardware.remat), bool(hardware.scan)
        )


def gelu(x: Array) -> Array:
    """The exact GELU, not the tanh form that `jax.nn.gelu` defaults to."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 2**-0.5))).astype(x.dtype)


class Dense(nn.Module):
    """A linear layer that computes in its input's type."""

    features: int
    use_bias: bool = True
    init_scale: float = 0.02

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param(
            "kernel",
            nn.initializers.truncated_normal(self.init_scale),
            (x.shape[-1], self.features),
        )
        y = x.reshape(-1, x.shape[-1]) @ kernel.astype(x.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


def dense(spec: NetworkSpec, features: int, name: str) -> Dense:
    return Dense(features, not spec.modern, spec.init_scale, name=name)


def norm(spec: NetworkSpec, dtype: Any, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(
        spec.norm_epsilon, dtype, use_bias=not spec.modern, use_fast_variance=False, name=name
    )
