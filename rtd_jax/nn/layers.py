"""Small layers with BERT's conventions, where Flax's defaults differ from them."""

from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.config import HardwareConfig
from rtd_jax.specs import NetworkSpec

Kernel = Literal["plain", "cudnn", "triton", "splash"]

initializer = nn.initializers.truncated_normal(0.02)


@dataclass(frozen=True)
class Compute:
    """How a network is computed. Weights are float32 whatever this says."""

    dtype: Any = jnp.float32
    remat: bool = False
    scan: bool = False
    kernel: Kernel = "plain"  # of attention
    interpret: bool = False  # runs a Pallas kernel as ordinary operations, to check it on a CPU
    logits_at_once: int = 2**22

    @classmethod
    def of(cls, hardware: HardwareConfig, kernel: Kernel = "plain") -> "Compute":
        dtype, on_cpu = jnp.dtype(hardware.dtype or "float32"), hardware.platform in ("cpu", None)
        logits = cls.logits_at_once if on_cpu else 2**28
        return cls(dtype, bool(hardware.remat), bool(hardware.scan), kernel, logits_at_once=logits)


def gelu(x: Array) -> Array:
    """The exact GELU, not the tanh form that `jax.nn.gelu` defaults to."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 2**-0.5))).astype(x.dtype)


class Dense(nn.Module):
    """A linear layer that computes in its input's type."""

    features: int
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = initializer

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        y = x.reshape(-1, x.shape[-1]) @ kernel.astype(x.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


def dense(spec: NetworkSpec, features: int, name: str) -> Dense:
    draw = nn.initializers.truncated_normal(spec.init_scale)
    return Dense(features, not spec.modern, draw, name=name)


def norm(spec: NetworkSpec, dtype: Any, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(
        spec.norm_epsilon, dtype, use_bias=not spec.modern, use_fast_variance=False, name=name
    )
