"""Chooses the attention kernel, and holds it against plain attention on the device itself."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.config.settings import HardwareConfig
from rtd_jax.nn.attention.fused import fused_attention
from rtd_jax.nn.attention.layer import plain_attention
from rtd_jax.nn.attention.mask import attention_mask
from rtd_jax.nn.layers import ComputeOptions, Kernel
from rtd_jax.nn.randomness import Dropout
from rtd_jax.training import hosts

log = logging.getLogger(__name__)

TOLERANCE = 0.03  # bfloat16 keeps 8 bits, so a single rounding is up to 0.004
_ROWS = _HEADS = 2


class AttentionNeeds(NamedTuple):
    """What a network asks of a kernel."""

    head_width: int
    dropout: float
    window: int | None = None  # of its local layers, if it has any
    biased: bool = False  # its scores have terms besides the product of query and key


def compute_for(
    hardware: HardwareConfig,
    needs: Sequence[AttentionNeeds],
    length: int,
    dropout_setting: str = "model.attention_dropout",
) -> ComputeOptions:
    """How to compute some networks, of which the last is the main one. It logs what it chose."""
    log.info(f"Computing in {hardware.dtype}.")
    kernel, reason = choose_kernel(hardware, needs, length, dropout_setting)
    if kernel != "plain":
        fault = kernel_fault(needs[-1], ComputeOptions.of(hardware, kernel), length)
        if not hosts.on_all(fault is None):
            cause = fault or "it fails on another host"
            log.warning(f"Attention is plain, and slower. The {kernel} kernel suits, but {cause}.")
            return ComputeOptions.of(hardware)
    log.info(f"Attention is {kernel}: {reason}.")
    return ComputeOptions.of(hardware, kernel)


def choose_kernel(
    hardware: HardwareConfig,
    needs: Sequence[AttentionNeeds],
    length: int,
    dropout_setting: str = "model.attention_dropout",
) -> tuple[Kernel, str]:
    """The kernel for rows of this length, and the reason for it."""
    on_tpu = hardware.platform == "tpu"
    multiple, head_widths = (128, (32, 64, 128)) if on_tpu else (2, range(8, 129, 8))
    unfit = {each.head_width for each in needs}.difference(head_widths)
    obstacles = {
        "a CPU has no fused kernel": hardware.platform == "cpu",
        "no fused kernel has this family's relative positions": any(x.biased for x in needs),
        "hardware.attention is plain": hardware.attention != "fused",
        "the fused kernel is for bfloat16": hardware.dtype != "bfloat16",
        f"the row length, {length}, is not a multiple of {multiple}": length % multiple != 0,
        f"the fused kernel has no heads of width {max(unfit, default=0)}": unfit,
        "the fused kernel needs an NVIDIA GPU of compute capability 8 or more": (
            hardware.platform == "gpu" and _is_other_gpu()
        ),
        # Last, so that its advice is given only where nothing else is in the way.
        "the fused kernel cannot apply our attention dropout. To train without that, and faster, "
        f"set {dropout_setting}=0": any(each.dropout for each in needs),
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        return "plain", reason
    return "splash" if on_tpu else "cudnn", "it is fused"


def kernel_fault(needs: AttentionNeeds, compute: ComputeOptions, length: int) -> str | None:
    """Why the kernel cannot be trusted here, if it cannot."""
    try:
        errors = kernel_errors(needs, compute, length)
    except Exception as error:  # each compiler and driver has its own kinds
        cause = str(error).partition("\n")[0][:200]
        return f"it does not run here ({cause})"
    if all(error < TOLERANCE for error in errors):
        return None
    return f"it differs from plain attention here, by {max(errors):.2g}"


def kernel_errors(needs: AttentionNeeds, compute: ComputeOptions, length: int) -> list[float]:
    """The relative errors of the output and of the gradient, against float32, on packed rows."""
    random = np.random.default_rng(0)
    segments = 1 + np.cumsum(random.random((_ROWS, length)) < 3 / length, axis=1, dtype=np.int32)
    draws = random.normal(size=(4, _ROWS, length, _HEADS, needs.head_width)).astype(jnp.bfloat16)

    @partial(jax.jit, static_argnums=0)
    def run(attend: Callable[..., Array], qkv: Array, slope: Array, segments: Array) -> list[Array]:
        mask = attention_mask(segments, window=needs.window)
        output, pull = jax.vjp(lambda qkv: attend(*qkv, mask), qkv)
        return [jnp.float32(output), jnp.float32(*pull(slope))]

    qkv, slope = draws[:3], draws[3]
    unfused = partial(plain_attention, dropout=Dropout(None), rate=0)
    fused = run(partial(fused_attention, compute=compute), qkv, slope, segments)
    with jax.default_matmul_precision("highest"):
        plain = run(unfused, qkv.astype(np.float32), slope.astype(np.float32), segments)
    pairs = zip(*jax.device_get((fused, plain)), strict=True)
    return [float(np.linalg.norm(ours - exact) / np.linalg.norm(exact)) for ours, exact in pairs]


def _is_other_gpu() -> bool:
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return False
    nvidia = "cuda" in device.client.platform_version.lower()
    return not nvidia or float(device.compute_capability) < 8
