"""Fused attention, which never holds the [T, T] weights: which kernel suits, and calling it."""

import importlib.util
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from rtd_jax.config import HardwareConfig
from rtd_jax.nn.layers import Compute, Kernel
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.sight import Sight
from rtd_jax.specs import NetworkSpec

_HEAD_WIDTHS = (32, 64, 128)


def choose_kernel(
    hardware: HardwareConfig, networks: Sequence[NetworkSpec], length: int
) -> tuple[Kernel, str]:
    """The kernel for training these networks on rows of this length, and the reason for it."""
    drops = any(spec.attention_dropout for spec in networks)
    multiple = 128 if hardware.platform == "tpu" else 64
    obstacles = {
        "a CPU has no fused kernel": hardware.platform == "cpu",
        "hardware.attention is plain": hardware.attention != "fused",
        "the fused kernels are for bfloat16": hardware.dtype != "bfloat16",
        f"the row length, {length}, is not a multiple of {multiple}": length % multiple != 0,
        f"the fused kernels need heads of a width among {_HEAD_WIDTHS}": any(
            spec.width // spec.heads not in _HEAD_WIDTHS for spec in networks
        ),
        "the fused kernel has no dropout, and model.attention_dropout is not 0": drops
        and (hardware.platform == "tpu" or not _has_triton()),
        "the fused kernels need an NVIDIA GPU of compute capability 8 or more": (
            hardware.platform == "gpu" and _is_other_gpu()
        ),
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        return "plain", reason
    if hardware.platform == "tpu":
        return "splash", "it is the fused kernel for TPUs"
    if _has_triton():
        return "triton", "it is fused, has dropout, and skips what documents and windows hide"
    return "cudnn", "it is fused, and this JAX has no Triton backend"


def fused_attention(
    qkv: Array, sight: Sight, dropout: Dropout, rate: float, compute: Compute
) -> Array:
    """As `plain_attention`, by the kernel that `compute` names."""
    rate = 0 if dropout.seeds is None else rate
    if rate and compute.kernel != "triton":
        raise ValueError(f"the {compute.kernel} kernel has no dropout")
    if sight.cos is not None:
        qkv = jnp.concatenate([sight.rotate(qkv[:, :, :2], time_axis=1), qkv[:, :, 2:]], axis=2)

    def attend(qkv: Array, sight: Sight, dropout: Dropout) -> Array:
        if compute.kernel == "cudnn":
            (query, key, value), mask = jnp.unstack(qkv, axis=2), sight.visible[:, None]
            return jax.nn.dot_product_attention(
                query, key, value, mask=mask, implementation="cudnn"
            )
        if compute.kernel == "splash":
            return _splash(qkv, sight, compute.interpret)
        from rtd_jax.nn.flash import flash_attention

        return flash_attention(qkv, sight, dropout.seeds, rate, compute.interpret)

    # The compiler cannot split a kernel among devices, so each is given its own rows.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes:
        rows = PartitionSpec(mesh.auto_axes)
        attend = jax.shard_map(attend, in_specs=rows, out_specs=rows, check_vma=False)
    return attend(qkv, sight, dropout)


def _splash(qkv: Array, sight: Sight, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, _, heads, width = qkv.shape
    square = (length, length)
    near = min(sight.reach) < length
    mask = splash.LocalMask(square, sight.reach, offset=0) if near else splash.FullMask(square)
    block = max(size for size in (128, 256, 512) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(*(block,) * 8),
        interpret=interpret,
    )
    query, key, value = jnp.unstack(qkv.transpose(2, 0, 3, 1, 4))
    segments = splash.SegmentIds(sight.segments, sight.segments)
    return jax.vmap(kernel)(query * width**-0.5, key, value, segments).transpose(0, 2, 1, 3)


def _has_triton() -> bool:
    """JAX has announced the end of its Triton backend. cuDNN then takes its place."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def _is_other_gpu() -> bool:
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return False
    nvidia = "cuda" in device.client.platform_version.lower()
    return not nvidia or float(device.compute_capability) < 8
