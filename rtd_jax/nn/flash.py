"""Flash attention for GPUs, in Pallas, with the very dropout masks of plain attention.

A program takes one tile of tokens of one head, and loops over the tiles that it can see or be seen
from. So tiles of other pieces, or beyond a local window, cost nothing. Scores are in base 2.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from rtd_jax.nn.randomness import keeps
from rtd_jax.nn.sight import Sight, within_reach

Ref = Any
QUERY, KEY, VALUE = range(3)
_HIDDEN = -1e30  # finite, since a token may see nothing in the first tiles


class Tiling(NamedTuple):
    own: int  # tokens of a program
    other: int  # tokens that it meets in one turn of its loop
    warps: int
    stages: int


FORWARD, BACKWARD = Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)


class _Task(NamedTuple):
    reach: tuple[int, int]
    rate: float
    interpret: bool


def flash_attention(
    qkv: Array, sight: Sight, seeds: Array | None, rate: float, interpret: bool
) -> Array:
    """[B, T, 3, H, D / H] -> [B, T, H, D / H], where T is a multiple of 64."""
    seeds = jnp.zeros((len(qkv), 2), jnp.uint32) if seeds is None else seeds
    task = _Task(sight.reach, rate, interpret)
    return _attend(task, qkv, sight.segments, seeds, sight.visible)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(task: _Task, qkv: Array, segments: Array, seeds: Array, visible: Array) -> Array:
    return _forward(task, qkv, segments, seeds, visible)[0]


def _forward(task: _Task, qkv: Array, segments: Array, seeds: Array, visible: Array) -> Any:
    rows, length, _, heads, width = qkv.shape
    outputs = [
        jax.ShapeDtypeStruct((rows, length, heads, width), qkv.dtype),
        jax.ShapeDtypeStruct((rows, heads, length), jnp.float32),
    ]
    inputs = (qkv, segments, seeds, _bounds(visible, FORWARD))
    mixed, log_totals = _launch(_forward_kernel, task, FORWARD, inputs, outputs)
    return mixed, (qkv, segments, seeds, visible, mixed, log_totals)


def _backward(task: _Task, saved: Any, slope: Array) -> Any:
    qkv, segments, seeds, visible, mixed, log_totals = saved
    means = (slope.astype(jnp.float32) * mixed).sum(-1).swapaxes(1, 2)
    bounds = _bounds(visible, BACKWARD), _bounds(visible.swapaxes(1, 2), BACKWARD)
    inputs = (qkv, segments, seeds, *bounds, slope, log_totals, means)
    outputs = [jax.ShapeDtypeStruct(qkv.shape, qkv.dtype)]
    return _launch(_backward_kernel, task, BACKWARD, inputs, outputs)[0], None, None, None


_attend.defvjp(_forward, _backward)


def _bounds(visible: Array, tiling: Tiling) -> Array:
    """[B, 2 × tiles]: for each tile of the second axis, where its loop starts and stops."""
    rows, length, _ = visible.shape
    tiles = visible.reshape(rows, length // tiling.own, tiling.own, -1, tiling.other).any((2, 4))
    start, stop = tiles.argmax(-1), tiles.shape[-1] - tiles[..., ::-1].argmax(-1)
    return jnp.stack([start, stop], -1).reshape(rows, -1).astype(jnp.int32)


def _launch(kernel: Any, task: _Task, tiling: Tiling, inputs: Any, outputs: Any) -> Any:
    """Each program is given all that its row and head have of every array."""
    rows, length, _, heads, _ = inputs[0].shape

    def share(array: Any) -> pl.BlockSpec:
        head_axis = {2: None, 3: 1, 4: 2, 5: 3}[array.ndim]
        shape = [None if axis in (0, head_axis) else size for axis, size in enumerate(array.shape)]
        return pl.BlockSpec(
            shape,
            lambda _, head, row: (row, *(head if size is None else 0 for size in shape[1:])),
        )

    return pl.pallas_call(
        partial(kernel, task, tiling),
        out_shape=outputs,
        grid=(length // tiling.own, heads, rows),
        in_specs=[share(array) for array in inputs],
        out_specs=[share(array) for array in outputs],
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=task.interpret,
        name=f"flash{kernel.__name__}",
    )(*inputs)


class _Pairs:
    """The scores and dropout masks between this program's tile and another."""

    def __init__(self, task: _Task, tiling: Tiling, qkv: Ref, segments: Ref, seeds: Ref) -> None:
        self.task, self.tiling, self.segments = task, tiling, segments
        self.length, self.scale = qkv.shape[0], qkv.shape[-1] ** -0.5
        self.tile, self.head = pl.program_id(0), pl.program_id(1)
        self.own = pl.ds(self.tile * tiling.own, tiling.own)
        self.own_segments, self.seeds = segments[self.own], (seeds[0], seeds[1])

    def loop(self, bounds: Ref, turn: Any, start: Any) -> Any:
        def run(index: Array, carry: Any) -> Any:
            return turn(pl.ds(index * self.tiling.other, self.tiling.other), carry)

        return jax.lax.fori_loop(bounds[2 * self.tile], bounds[2 * self.tile + 1], run, start)

    def scores(self, ours: Array, theirs: Array, other: Any, role: int) -> Array:
        """[own, other], where our tokens have the role of QUERY or of KEY."""
        visible = self.own_segments[:, None] == self.segments[other][None, :]
        if min(self.task.reach) < self.length:
            queries, keys = self._places(other, role)
            visible &= within_reach(keys - queries, self.task.reach)
        return jnp.where(visible, _dot(ours, theirs.T) * (self.scale / math.log(2)), _HIDDEN)

    def dropout(self, other: Any, role: int) -> Any:
        """A function that zeroes what is dropped. The caller scales the result, once."""
        if not self.task.rate:
            return lambda x: x
        queries, keys = self._places(other, role)
        index = ((self.head * self.length + queries) * self.length + keys).astype(jnp.uint32)
        kept = keeps(index, *self.seeds, self.task.rate)
        return lambda x: jnp.where(kept, x, 0.0)

    def _places(self, other: Any, role: int) -> tuple[Array, Array]:
        ours = (self.own.start + jnp.arange(self.tiling.own))[:, None]
        theirs = (other.start + jnp.arange(self.tiling.other))[None, :]
        return (ours, theirs) if role == QUERY else (theirs, ours)


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _forward_kernel(task: _Task, tiling: Tiling, *refs: Ref) -> None:
    qkv, segments, seeds, bounds, mixed, log_totals = refs
    pairs = _Pairs(task, tiling, qkv, segments, seeds)
    query = qkv[pairs.own, QUERY, :]

    def turn(other: Any, carry: Any) -> Any:
        result, top, total = carry
        scores = pairs.scores(query, qkv[other, KEY, :], other, QUERY)
        new_top = jnp.maximum(top, scores.max(1))
        weights, shrink = jnp.exp2(scores - new_top[:, None]), jnp.exp2(top - new_top)
        added = _dot(pairs.dropout(other, QUERY)(weights), qkv[other, VALUE, :])
        return shrink[:, None] * result + added, new_top, shrink * total + weights.sum(1)

    zeros = jnp.zeros(tiling.own, jnp.float32)
    start = (jnp.zeros(query.shape, jnp.float32), zeros + _HIDDEN, zeros)
    result, top, total = pairs.loop(bounds, turn, start)
    mixed[pairs.own, :] = (result * (1 / (total * (1 - task.rate)))[:, None]).astype(mixed.dtype)
    log_totals[pairs.own] = top + jnp.log2(total)


def _backward_kernel(task: _Task, tiling: Tiling, *refs: Ref) -> None:
    """`means` has each query's mean slope of its weights, which the softmax subtracts."""
    qkv, segments, seeds, seen, seen_from, slopes, log_totals, means, out = refs
    pairs = _Pairs(task, tiling, qkv, segments, seeds)
    own, boost = pairs.own, 1 / (1 - task.rate)
    zeros = jnp.zeros((tiling.own, qkv.shape[-1]), jnp.float32)

    key, value = qkv[own, KEY, :], qkv[own, VALUE, :]

    def as_keys(other: Any, carry: Any) -> Any:
        query, slope, drop = qkv[other, QUERY, :], slopes[other, :], pairs.dropout(other, KEY)
        weights = jnp.exp2(pairs.scores(key, query, other, KEY) - log_totals[other][None, :])
        by_score = weights * (boost * drop(_dot(value, slope.T)) - means[other][None, :])
        return carry[0] + _dot(by_score, query), carry[1] + _dot(drop(weights), slope)

    by_key, by_value = pairs.loop(seen_from, as_keys, (zeros, zeros))
    out[own, KEY, :] = (pairs.scale * by_key).astype(out.dtype)
    out[own, VALUE, :] = (boost * by_value).astype(out.dtype)

    query, slope, log_total, mean = qkv[own, QUERY, :], slopes[own, :], log_totals[own], means[own]

    def as_queries(other: Any, by_query: Array) -> Array:
        key, value, drop = qkv[other, KEY, :], qkv[other, VALUE, :], pairs.dropout(other, QUERY)
        weights = jnp.exp2(pairs.scores(query, key, other, QUERY) - log_total[:, None])
        return by_query + _dot(weights * (boost * drop(_dot(slope, value.T)) - mean[:, None]), key)

    out[own, QUERY, :] = (pairs.scale * pairs.loop(seen, as_queries, zeros)).astype(out.dtype)
