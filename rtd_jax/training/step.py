"""The one training step: a pure function of the state and a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rtd_jax.batch import Array, Batch, Params
from rtd_jax.config import OptimizerConfig
from rtd_jax.training.objective import Objective, Sums
from rtd_jax.training.optimizer import direction, learning_rate


class State(NamedTuple):
    """All that a run needs to go on. A checkpoint holds exactly this."""

    step: Array
    key: Array  # raw key data, from the seed
    params: Params
    optimizer: Any
    skipped: Array  # updates that were not finite
    skipped_in_a_row: Array


class Feed(NamedTuple):
    """A step's input. Every array has the rows as its first axis."""

    batch: Batch
    rows: Array  # [B] each row's number in the global batch
    requests: Array  # [B] what each row's host asks of the loop; see `Report.request`


class Report(NamedTuple):
    sums: Sums
    learning_rate: Array
    gradient_norm: Array
    skipped: Array
    skipped_in_a_row: Array
    # The highest request of any host. By riding on the step, it reaches all at the same step.
    request: Array


def row_keys(key: Array, rows: Array) -> Array:
    """One key for each row, so that any number of devices draws the same masks and samples."""
    return jax.vmap(lambda row: jax.random.fold_in(key, row))(rows)


@dataclass(frozen=True)
class Step:
    objective: Objective
    optimizer: OptimizerConfig
    total_steps: int
    microbatches: int = 1
    # Top-level parts of the parameters with their own settings. None freezes a part.
    apart: Mapping[str, OptimizerConfig | None] = field(default_factory=dict)

    def init(self, seed: Array | int) -> State:
        weights_key, key = jax.random.split(jax.random.key(seed, impl="threefry2x32"))
        params = self.objective.init(weights_key)
        moments, zero = self._direction.init(self.trained(params)), jnp.zeros((), jnp.int32)
        return State(zero, jax.random.key_data(key), params, moments, zero, zero)

    def __call__(self, state: State, feed: Feed, axis: str | None = None) -> tuple[State, Report]:
        """One update. `axis` names the devices where each runs this on its own rows."""
        gradients, sums = self.gradients(state, feed, axis)

        with jax.named_scope("optimizer"):
            rate = learning_rate(self.optimizer, self.total_steps, state.step)
            old = (self.trained(state.params), state.optimizer)
            updates, moments = self._direction.update(gradients, old[1], old[0])
            new = (optax.tree.add_scale(old[0], -rate, updates), moments)
            norm = optax.tree.norm(gradients)
            finite = jnp.isfinite(norm) & jnp.isfinite(jnp.stack(list(sums.values()))).all()
            params, moments = optax.tree.where(finite, new, old)

        skipped = state.skipped + ~finite
        in_a_row = jnp.where(finite, 0, state.skipped_in_a_row + 1)
        request = jax.lax.pmax(feed.requests.max(), axis) if axis else feed.requests.max()
        return (
            State(state.step + 1, state.key, state.params | params, moments, skipped, in_a_row),
            Report(sums, rate, norm, skipped, in_a_row, request),
        )

    def several(self, state: State, feed: Feed, axis: str | None = None) -> tuple[State, Report]:
        """An update for each entry of the batch's second axis. The reports come stacked."""

        def update(state: State, batch: Batch) -> tuple[State, Report]:
            return self(state, feed._replace(batch=batch), axis)

        return jax.lax.scan(update, state, jax.tree.map(lambda x: x.swapaxes(0, 1), feed.batch))

    def gradients(self, state: State, feed: Feed, axis: str | None = None) -> tuple[Params, Sums]:
        """The gradient of the whole batch's loss, however the batch is split."""

        def across_devices(tree: Any) -> Any:
            return jax.lax.psum(tree, axis) if axis else tree

        key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
        keys = row_keys(jax.random.fold_in(key, state.step), feed.rows)
        counts = across_devices(self.objective.count(feed.batch, keys))

        @jax.jit  # traced once, though `_sum_over` needs its shapes before it loops
        def differentiate(batch: Batch, keys: Array) -> tuple[Params, Sums]:
            def loss(trained: Params) -> tuple[Array, Sums]:
                return self.objective(state.params | trained, batch, keys, counts, state.step)[:2]

            return jax.grad(loss, has_aux=True)(self.trained(state.params))

        return across_devices(_sum_over(self.microbatches, differentiate, feed.batch, keys))

    @property
    def _direction(self) -> optax.GradientTransformation:
        return direction(self.optimizer, {name: own for name, own in self.apart.items() if own})

    def trained(self, params: Params) -> Params:
        return {name: part for name, part in params.items() if self.apart.get(name, True)}


def _sum_over(count: int, function: Any, *arrays: Any) -> Any:
    """Adds up `function` over `count` equal parts of the rows, one part at a time."""
    if count == 1:
        return function(*arrays)
    # Rows are dealt out in turn, so that each part of a sharded batch lies on all the devices.
    parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), arrays)
    shapes = function.eval_shape(*jax.tree.map(lambda x: x[0], parts))
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    return jax.lax.scan(
        lambda total, part: (optax.tree.add(total, function(*part)), None), zeros, parts
    )[0]
