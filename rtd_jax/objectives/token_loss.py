"""One pass over a generator's logits, which gives its loss, the loss's gradient and samples.

The logits are the largest array of a step. They are made a few slots at a time and never kept for
the backward pass, so memory does not grow with batch × vocabulary.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.models.heads import LMHeadInputs
from rtd_jax.nn.products import product
from rtd_jax.nn.randomness import split
from rtd_jax.objectives.losses import masked_sum
from rtd_jax.objectives.sampling import sample_replacements


class Sampling(NamedTuple):
    keys: Array  # [B]
    temperature: Array | None = None
    forbidden: Array | None = None  # [B, K]


class TokenOutputs(NamedTuple):
    """Each is [B, K], and passes no gradient."""

    losses: Array
    right: Array  # whether the likeliest token is the original
    samples: Array  # the originals, if no sampling was asked for
    sample_losses: Array  # minus the log probability of each sample, at temperature 1


class _Slots(NamedTuple):
    states: Array
    originals: Array
    used: Array
    keys: Array | None
    forbidden: Array | None


@jax.named_scope("token_loss")
def chunked_cross_entropy(
    guesses: LMHeadInputs,
    originals: Array,
    used: Array,
    sampling: Sampling | None = None,
    *,
    logits_at_once: int,
    usual_slots: int | None = None,
) -> tuple[Array, TokenOutputs]:
    """The sum of the cross-entropies in the slots that are `used`, and each slot's outputs.

    Where rows seldom use more than `usual_slots`, chunks that no row uses are skipped. So a coin
    can select any number of tokens, and still logits are not computed for every position.
    """
    rows, count = used.shape
    widest = min(usual_slots or count, max(1, logits_at_once // (rows * len(guesses.table))))
    chunks = -(-count // widest)
    keys, temperature, forbidden = sampling or (None, None, None)
    keys = None if keys is None else split(keys, count).T
    slots = _Slots(guesses.states, originals, used, keys, forbidden)
    skips = usual_slots is not None and usual_slots < count
    return _cross_entropy(chunks, skips, slots, guesses.table, guesses.bias, temperature)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _cross_entropy(
    chunks: int, skips: bool, slots: _Slots, *shared: Any
) -> tuple[Array, TokenOutputs]:
    outputs, _ = _in_chunks(chunks, skips, lambda part: (_chunk(part, *shared)[0][0], ()), slots)
    return masked_sum(outputs.losses, slots.used), outputs


def _forward(chunks: int, skips: bool, slots: _Slots, *shared: Any) -> Any:
    (outputs, by_state), totals = _in_chunks(chunks, skips, lambda x: _chunk(x, *shared), slots)
    return (masked_sum(outputs.losses, slots.used), outputs), (by_state, *totals)


def _backward(chunks: int, skips: bool, gradients: Any, slopes: Any) -> Any:
    by_state, by_table, by_bias = (slopes[0] * gradient for gradient in gradients)
    dtype = gradients[0].dtype
    by_slots = _Slots(by_state.astype(dtype), *[None] * 4)  # type: ignore[arg-type]
    return by_slots, by_table.astype(dtype), by_bias, None


_cross_entropy.defvjp(_forward, _backward)


def _chunk(slots: _Slots, table: Array, bias: Array, temperature: Array | None) -> Any:
    """The outputs and the gradient by the states; then the gradients by the table and bias."""
    logits = LMHeadInputs(slots.states, table, bias).logits()
    top = logits.max(-1)
    weights = jnp.exp(logits - top[..., None])
    total = weights.sum(-1)

    def below_top(tokens: Array) -> Array:
        return top - jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]

    samples = slots.originals
    if slots.keys is not None:
        tempered = logits if temperature is None else logits / temperature
        with jax.named_scope("sampling"):
            samples = sample_replacements(slots.keys, tempered, forbidden=slots.forbidden)
    gap, log_total = below_top(slots.originals), jnp.log(total)
    right = (gap <= 0) & (total < 0.999 * jnp.isfinite(bias).sum())  # not if all logits are equal
    outputs = TokenOutputs(log_total + gap, right, samples, log_total + below_top(samples))

    is_original = jnp.arange(len(table)) == slots.originals[..., None]
    slope = (weights * (1 / total[..., None]) - is_original) * slots.used[..., None]
    slope = slope.reshape(-1, len(table)).astype(table.dtype)
    states = slots.states.reshape(len(slope), -1)
    by_table = product("kv,ke->ve", slope, states, table.dtype)
    by_state = product("kv,ve->ke", slope, table, table.dtype).astype(table.dtype)
    return (outputs, by_state.reshape(slots.states.shape)), (
        by_table,
        slope.sum(0, dtype=jnp.float32),
    )


def _in_chunks(chunks: int, skips: bool, function: Callable[[_Slots], Any], slots: _Slots) -> Any:
    """`function` gives arrays of shape [B, K, ...], which are joined, and others to add up."""
    if chunks == 1:
        return function(slots)
    rows, count = slots.used.shape
    index = np.arange(chunks * -(-count // chunks)).reshape(chunks, -1)
    parts = jax.tree.map(lambda x: x[:, np.minimum(index, count - 1)].swapaxes(0, 1), slots)
    parts = parts._replace(used=parts.used & (index < count)[:, None])
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts))
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    def turn(totals: Any, part: _Slots) -> Any:
        def run() -> Any:
            each, added = function(part)
            return jax.tree.map(jnp.add, totals, added), each

        return jax.lax.cond(part.used.any(), run, lambda: (totals, zeros[0])) if skips else run()

    def join(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :count]

    totals, each = jax.lax.scan(turn, zeros[1], parts)
    return jax.tree.map(join, each), totals
