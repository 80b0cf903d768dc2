"""Matrix products in bfloat16 between float32 arrays, which is how a CPU gains from bfloat16.

A CPU has bfloat16 instructions for products alone. Any other operation on that type converts to
float32 and back, and so is slower than on float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def product(equation: str, left: Array, right: Array, dtype: Any) -> Array:
    """An einsum of operands rounded to `dtype`, summed in float32."""
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(equation, *operands, preferred_element_type=jnp.float32)


@jax.custom_vjp
def bfloat16_matmul(x: Array, kernel: Array) -> Array:
    """[N, D] and [D, F] -> [N, F]. Left to itself, JAX would take the gradients in float32."""
    return _forward(x, kernel)[0]


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return product("nd,df->nf", x, kernel, x.dtype), (x, kernel)


def _backward(saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return product("nf,df->nd", slope, kernel, x.dtype), product("nd,nf->df", x, slope, x.dtype)


bfloat16_matmul.defvjp(_forward, _backward)
