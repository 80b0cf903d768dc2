"""One vector for each piece of a packed row, and how alike two vectors are."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.checkpoints.metadata import Pooling, PoolingMode, Similarity, VectorLayer
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.pieces import IGNORED
from rtd_jax.nn.attention.mask import piece_positions

# Under the names of their classes in PyTorch.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": partial(jax.nn.gelu, approximate=False),
    "SiLU": jax.nn.silu,
    "Sigmoid": jax.nn.sigmoid,
}

_matmul = partial(jnp.matmul, precision="highest")


def pool(hidden: Array, batch: Batch, slots: int, pooling: Pooling, params: Params) -> Array:
    """[B, T, D] -> [B, slots, dimensions]. `params` are the whole network's.

    A token whose target is `IGNORED` is left out. Slots beyond a row's pieces mean nothing.
    """
    segments = jnp.where(batch.targets == IGNORED, 0, batch.segments)
    hidden, places = hidden.astype(jnp.float32), piece_positions(batch.segments)
    x = jnp.concatenate([_pooled(hidden, segments, places, slots, x) for x in pooling.modes], -1)
    for index, layer in enumerate(pooling.layers):
        x = _through(layer, params.get("pooling", {}).get(f"layer_{index}"), x)
    return (unit_length(x) if pooling.normalize else x)[..., : pooling.dimensions]


def _pooled(hidden: Array, segments: Array, places: Array, slots: int, mode: PoolingMode) -> Array:
    members = segments[:, None] == 1 + jnp.arange(slots)[:, None]  # [B, slots, T]
    match mode:
        case "max":
            highest = jax.vmap(partial(jax.ops.segment_max, num_segments=slots))
            return jnp.where(members.any(-1, keepdims=True), highest(hidden, segments - 1), 0)
        case "cls":
            weights = members & (members.cumsum(-1) == 1)
        case "lasttoken":
            weights = members & (members.cumsum(-1) == members.sum(-1, keepdims=True))
        case "weightedmean":
            weights = members * (1 + places[:, None])
        case "mean" | "mean_sqrt_len_tokens":
            weights = members
    total = jnp.maximum(weights.sum(-1, keepdims=True), 1)
    return _matmul(weights / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total), hidden)


def _through(layer: VectorLayer, params: Params, x: Array) -> Array:
    match layer.kind:
        case "Dense":
            linear = _matmul(x, params["linear"]["kernel"]) + params["linear"].get("bias", 0)
            skipped = _matmul(x, params["residual"]["kernel"]) if "residual" in params else x
            return ACTIVATIONS[layer.activation](linear) + (skipped if layer.residual else 0)
        case "LayerNorm":
            standard = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5)
            return standard * params["norm"]["scale"] + params["norm"]["bias"]
        case "Normalize":
            return unit_length(x)
        case "Dropout":
            return x


def unit_length(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.maximum((vectors * vectors).sum(-1, keepdims=True), 1e-24))


def similarities(queries: Array, answers: Array, kind: Similarity) -> Array:
    """[Q, D] and [A, D] -> [Q, A]. Distances are negated, so that higher is always nearer."""
    match kind:
        case "cosine":
            return _matmul(unit_length(queries), unit_length(answers).T)
        case "dot":
            return _matmul(queries, answers.T)
        case "euclidean":
            squares = (queries**2).sum(-1)[:, None] + (answers**2).sum(-1)
            return -jnp.sqrt(jnp.maximum(squares - 2 * _matmul(queries, answers.T), 1e-12))
        case "manhattan":  # a query at a time, since all differences at once are [Q, A, D]
            return -jax.lax.map(jax.checkpoint(lambda x: abs(x - answers).sum(-1)), queries)
