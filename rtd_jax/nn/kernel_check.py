"""Holds a fused kernel against plain attention, on the device that is to run it."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.nn.attention import plain_attention
from rtd_jax.nn.kernels import fused_attention
from rtd_jax.nn.layers import Compute
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.sight import sight
from rtd_jax.specs import NetworkSpec

TOLERANCE = 0.03  # bfloat16 keeps 8 bits, so a single rounding is up to 0.004
_ROWS = _HEADS = 2


def kernel_errors(spec: NetworkSpec, compute: Compute, length: int, *, local: bool) -> list[float]:
    """The relative errors of the output and of the gradient, against float32, on packed rows."""
    random, head = np.random.default_rng(0), (_HEADS, spec.width // spec.heads)
    segments = 1 + np.cumsum(random.random((_ROWS, length)) < 3 / length, axis=1, dtype=np.int32)
    draws = random.normal(size=(4, _ROWS, length, *head)).astype(jnp.bfloat16)

    @partial(jax.jit, static_argnums=0)
    def run(attend: Callable[..., Array], qkv: Array, slope: Array, segments: Array) -> list[Array]:
        seen = sight(spec, segments, "both ways", local=local)
        output, pull = jax.vjp(lambda qkv: attend(*qkv, seen), qkv)
        return [jnp.float32(output), jnp.float32(*pull(slope))]

    qkv, slope = draws[:3], draws[3]
    unfused = partial(plain_attention, dropout=Dropout(None), rate=0)
    fused = run(partial(fused_attention, compute=compute), qkv, slope, segments)
    with jax.default_matmul_precision("highest"):
        plain = run(unfused, qkv.astype(np.float32), slope.astype(np.float32), segments)
    pairs = zip(*jax.device_get((fused, plain)), strict=True)
    return [float(np.linalg.norm(ours - exact) / np.linalg.norm(exact)) for ours, exact in pairs]


def kernel_fault(spec: NetworkSpec, compute: Compute, length: int) -> str | None:
    """Why the kernel cannot be trusted here, if it cannot."""
    try:
        errors = kernel_errors(spec, compute, length, local=bool(spec.local_layers))
    except Exception as error:  # each compiler and driver has its own kinds
        cause = str(error).partition("\n")[0][:200]
        return f"it does not run here ({cause})"
    if all(error < TOLERANCE for error in errors):
        return None
    return f"it differs from plain attention here, by {max(errors):.2g}"
