"""Fused attention, which never holds the [T, T] weights: which kernel suits, and calling it."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array
from jax.sharding import PartitionSpec

from rtd_jax.config import HardwareConfig
from rtd_jax.nn.layers import Compute, Kernel
from rtd_jax.nn.sight import Sight
from rtd_jax.specs import NetworkSpec


def choose_kernel(
    hardware: HardwareConfig,
    networks: Sequence[NetworkSpec],
    length: int,
    dropout_setting: str = "model.attention_dropout",
) -> tuple[Kernel, str]:
    """The kernel for these networks on rows of this length, and the reason for it."""
    on_tpu = hardware.platform == "tpu"
    multiple, head_widths = (128, (32, 64, 128)) if on_tpu else (2, range(8, 129, 8))
    unfit = {spec.width // spec.heads for spec in networks}.difference(head_widths)
    obstacles = {
        "a CPU has no fused kernel": hardware.platform == "cpu",
        "hardware.attention is plain": hardware.attention != "fused",
        "the fused kernel is for bfloat16": hardware.dtype != "bfloat16",
        f"the row length, {length}, is not a multiple of {multiple}": length % multiple != 0,
        f"the fused kernel has no heads of width {max(unfit, default=0)}": unfit,
        "the fused kernel needs an NVIDIA GPU of compute capability 8 or more": (
            hardware.platform == "gpu" and _is_other_gpu()
        ),
        # Last, so that its advice is given only where nothing else is in the way.
        "the fused kernel cannot apply our attention dropout. To train without that, and faster, "
        f"set {dropout_setting}=0": any(spec.attention_dropout for spec in networks),
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        return "plain", reason
    return "splash" if on_tpu else "cudnn", "it is fused"


def fused_attention(
    query: Array, key: Array, value: Array, sight: Sight, compute: Compute
) -> Array:
    """As `plain_attention` without dropout, by the kernel that `compute` names."""
    attend = partial(_cudnn if compute.kernel == "cudnn" else _splash, interpret=compute.interpret)
    # The compiler cannot split a kernel among devices, so each is given its own rows.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes:
        rows = PartitionSpec(mesh.auto_axes)
        attend = jax.shard_map(attend, in_specs=rows, out_specs=rows, check_vma=False)
    return attend(query, key, value, sight)


def _cudnn(query: Array, key: Array, value: Array, sight: Sight, interpret: bool) -> Array:
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=sight.visible[:, None],
        implementation="xla" if interpret else "cudnn",
    )


def _splash(query: Array, key: Array, value: Array, sight: Sight, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, width = query.shape
    square = (length, length)
    near = min(sight.reach) < length
    mask = splash.LocalMask(square, sight.reach, offset=0) if near else splash.FullMask(square)
    block = max(size for size in (128, 256, 512) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(*(block,) * 8),
        interpret=interpret,
    )
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    segments = splash.SegmentIds(sight.segments, sight.segments)
    return jax.vmap(kernel)(query * width**-0.5, key, value, segments).swapaxes(1, 2)


def _is_other_gpu() -> bool:
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return False
    nvidia = "cuda" in device.client.platform_version.lower()
    return not nvidia or float(device.compute_capability) < 8
