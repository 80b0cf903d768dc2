"""Fused attention, which never holds the [T, T] weights: cuDNN's, and splash on a TPU."""

import jax
from jax import Array

from rtd_jax.nn.attention.mask import AttentionMask
from rtd_jax.nn.layers import ComputeOptions


def fused_attention(
    query: Array, key: Array, value: Array, mask: AttentionMask, compute: ComputeOptions
) -> Array:
    """As `plain_attention` without dropout, by the kernel that `compute` names."""
    attend = _cudnn if compute.kernel == "cudnn" else _splash
    return attend(query, key, value, mask, compute.interpret)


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
    if max(mask.reach) < length:
        # Only whole blocks are skipped, so a local layer takes the smallest. The fused backward
        # kernel would visit those outside the window too.
        sizes = splash.BlockSizes(*(128,) * 8)
    else:
        block = max(size for size in (128, 256, 512) if length % size == 0)
        sizes = splash.BlockSizes(*(block,) * 6, use_fused_bwd_kernel=True)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([band] * heads),
        block_sizes=sizes,
        interpret=interpret,
    )
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    segments = splash.SegmentIds(mask.segments, mask.segments)
    return jax.vmap(kernel)(query * width**-0.5, key, value, segments).swapaxes(1, 2)
