"""Fused attention, which never holds the [T, T] weights: cuDNN's, and splash on a TPU."""

from functools import partial

import jax
from jax import Array
from jax.sharding import PartitionSpec

from rtd_jax.nn.attention.mask import AttentionMask
from rtd_jax.nn.layers import ComputeOptions


def fused_attention(
    query: Array, key: Array, value: Array, mask: AttentionMask, compute: ComputeOptions
) -> Array:
    """As `plain_attention` without dropout, by the kernel that `compute` names."""
    attend = partial(_cudnn if compute.kernel == "cudnn" else _splash, interpret=compute.interpret)
    # The compiler cannot split a kernel among devices, so each is given its own rows.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes:
        rows = PartitionSpec(mesh.auto_axes)
        attend = jax.shard_map(attend, in_specs=rows, out_specs=rows, check_vma=False)
    return attend(query, key, value, mask)


def _cudnn(query: Array, key: Array, value: Array, mask: AttentionMask, interpret: bool) -> Array:
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=mask.visible[:, None],
        implementation="xla" if interpret else "cudnn",
    )


def _splash(query: Array, key: Array, value: Array, mask: AttentionMask, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, width = query.shape
    square = (length, length)
    near = min(mask.reach) < length
    band = splash.LocalMask(square, mask.reach, offset=0) if near else splash.FullMask(square)
    block = max(size for size in (128, 256, 512) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([band] * heads),
        block_sizes=splash.BlockSizes(*(block,) * 8),
        interpret=interpret,
    )
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    segments = splash.SegmentIds(mask.segments, mask.segments)
    return jax.vmap(kernel)(query * width**-0.5, key, value, segments).swapaxes(1, 2)
