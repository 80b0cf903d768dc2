"""Small layers with BERT's conventions, where Flax's defaults differ from them."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.config.settings import HardwareConfig
from rtd_jax.nn.products import bfloat16_matmul

Kernel = Literal["plain", "cudnn", "splash"]

initializer = nn.initializers.truncated_normal(0.02)


@dataclass(frozen=True)
class ComputeOptions:
    """How a network is computed. Weights are float32 whatever this says."""

    dtype: Any = jnp.float32  # of activations
    product_dtype: Any = jnp.float32  # of the operands of the blocks' and the logits' products
    remat: bool = False
    scan: bool = False
    kernel: Kernel = "plain"  # of attention
    interpret: bool = False  # runs the kernel as ordinary operations, to check it on a CPU
    logits_at_once: int = 2**22

    @classmethod
    def of(cls, hardware: HardwareConfig, kernel: Kernel = "plain") -> "ComputeOptions":
        dtype = jnp.dtype(hardware.dtype or "float32")
        return cls(
            jnp.dtype("float32") if hardware.platform == "cpu" else dtype,
            dtype,
            bool(hardware.remat),
            bool(hardware.scan),
            kernel,
            logits_at_once=cls.logits_at_once if hardware.platform in ("cpu", None) else 2**28,
        )


@jax.custom_jvp
@jax.named_scope("gelu")
def gelu(x: Array) -> Array:
    """The exact GELU, not the tanh form that `jax.nn.gelu` defaults to."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 2**-0.5))).astype(x.dtype)


@gelu.defjvp
@jax.named_scope("gelu")
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The slope in one piece, from which the compiler makes one pass over the array."""
    (x,), (tangent,) = primals, tangents
    wide = x.astype(jnp.float32)
    below = 0.5 * (1 + jax.lax.erf(wide * 2**-0.5))
    slope = below + wide * jnp.exp(-0.5 * wide * wide) * (2 * math.pi) ** -0.5
    return (wide * below).astype(x.dtype), tangent * slope.astype(x.dtype)


class Dense(nn.Module):
    """A linear layer whose output has its input's type."""

    features: int
    use_bias: bool = True
    init_scale: float = 0.02
    product_dtype: Any = None  # the input's

    @nn.compact
    def __call__(self, x: Array) -> Array:
        draw = nn.initializers.truncated_normal(self.init_scale)
        kernel = self.param("kernel", draw, (x.shape[-1], self.features))
        narrows = x.dtype == jnp.float32 and self.product_dtype == jnp.bfloat16
        matmul = bfloat16_matmul if narrows else jnp.matmul
        y = matmul(x.reshape(-1, x.shape[-1]), kernel.astype(x.dtype))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y.reshape(*x.shape[:-1], self.features)


def gather(x: Array, positions: Array) -> Array:
    """Picks from each row: [B, T, ...] and [B, K] -> [B, K, ...]."""
    return jnp.asarray(x)[jnp.arange(len(x))[:, None], positions]
