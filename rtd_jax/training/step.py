"""The one training step: a pure function of the state and a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rtd_jax.config.settings import OptimizerConfig
from rtd_jax.data.batch import Array, Batch, Params
from rtd_jax.training.objective import Objective, Sums, WholeBatchObjective
from rtd_jax.training.optimizer import Schedule, direction


class TrainState(NamedTuple):
    """All that a run needs to go on. A checkpoint holds exactly this."""

    step: Array
    key: Array  # raw key data, from the seed
    params: Params
    optimizer: Any
    skipped: Array  # updates that were not finite
    skipped_in_a_row: Array


class StepInput(NamedTuple):
    """A step's input. Every array has the rows as its first axis."""

    batch: Batch
    rows: Array  # [B] each row's number in the global batch
    requests: Array  # [B] what each row's host asks of the loop; see `StepReport.request`
    schedule: Schedule  # [B] each, the same in every row

    @classmethod
    def of(cls, batch: Batch, rows: Array, request: int, schedule: Schedule) -> "StepInput":
        columns = jax.tree.map(lambda value: np.full(len(rows), value), (request, schedule))
        return cls(batch, rows, *columns)


class StepReport(NamedTuple):
    sums: Sums
    learning_rate: Array
    gradient_norm: Array
    skipped: Array
    skipped_in_a_row: Array
    # The highest request of any host. By riding on the step, it reaches all at the same step.
    request: Array


# One device's share of the gradient, and figures of the whole batch. It is told the devices' axis.
Share = Callable[[TrainState, StepInput, str], tuple[Params, Any]]
# Runs a `Share` on each device, and adds up the gradients. Each parallel mode has its own way.
# The gradients have the shapes of the given parameters.
Spread = Callable[[Share, Params, TrainState, StepInput], tuple[Params, Any]]


def row_keys(key: Array, rows: Array) -> Array:
    """One key for each row, so that any number of devices draws the same masks and samples."""
    return jax.vmap(lambda row: jax.random.fold_in(key, row))(rows)


@dataclass(frozen=True)
class TrainStep:
    objective: Objective
    optimizer: OptimizerConfig
    microbatches: int = 1
    # Top-level parts of the parameters with their own settings. None freezes a part.
    groups: Mapping[str, OptimizerConfig | None] = field(default_factory=dict)

    def init(self, seed: Array | int) -> TrainState:
        weights_key, key = jax.random.split(jax.random.key(seed, impl="threefry2x32"))
        params = self.objective.init(weights_key)
        moments, zero = self._direction.init(self.trained(params)), jnp.zeros((), jnp.int32)
        return TrainState(zero, jax.random.key_data(key), params, moments, zero, zero)

    def __call__(
        self, state: TrainState, inputs: StepInput, spread: Spread
    ) -> tuple[TrainState, StepReport]:
        """One update."""
        gradients, (sums, rate, request) = self.gradients(state, inputs, spread)

        with jax.named_scope("optimizer"):
            old = (self.trained(state.params), state.optimizer)
            updates, moments = self._direction.update(gradients, old[1], old[0])
            new = (optax.tree.add_scale(old[0], -rate, updates), moments)
            norm = optax.tree.norm(gradients)
            finite = jnp.isfinite(norm) & jnp.isfinite(jnp.stack(list(sums.values()))).all()
            params, moments = optax.tree.where(finite, new, old)

        skipped = state.skipped + ~finite
        in_a_row = jnp.where(finite, 0, state.skipped_in_a_row + 1)
        return (
            TrainState(
                state.step + 1, state.key, state.params | params, moments, skipped, in_a_row
            ),
            StepReport(sums, rate, norm, skipped, in_a_row, request),
        )

    def several(
        self, state: TrainState, inputs: StepInput, spread: Spread
    ) -> tuple[TrainState, StepReport]:
        """An update for each entry of the batch's second axis. The reports come stacked."""

        def update(state: TrainState, batch: Batch) -> tuple[TrainState, StepReport]:
            return self(state, inputs._replace(batch=batch), spread)

        return jax.lax.scan(update, state, jax.tree.map(lambda x: x.swapaxes(0, 1), inputs.batch))

    def gradients(self, state: TrainState, inputs: StepInput, spread: Spread) -> tuple[Params, Any]:
        """The gradient of the whole batch's loss, however the batch is split.

        With it come the batch's sums, the learning rate and the hosts' highest request.
        """
        trained = self.trained(state.params)
        return spread(self._share, trained, state._replace(optimizer=None), inputs)

    def _share(self, state: TrainState, inputs: StepInput, axis: str) -> tuple[Params, Any]:
        key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
        keys = row_keys(jax.random.fold_in(key, state.step), inputs.rows)
        counts = jax.lax.psum(self.objective.count(inputs.batch, keys), axis)

        @jax.jit  # traced once, though `_sum_over` needs its shapes before it loops
        def differentiate(batch: Batch, keys: Array) -> tuple[Params, Sums]:
            def loss(trained: Params) -> tuple[Array, Sums]:
                return self.objective(state.params | trained, batch, keys, counts, state.step)[:2]

            return jax.grad(loss, has_aux=True)(self.trained(state.params))

        if self.objective.whole_batch:
            gradients, sums = self._whole_batch_gradients(state, inputs, keys, counts, axis)
        else:
            gradients, sums = _sum_over(self.microbatches, differentiate, inputs.batch, keys)
            sums = jax.lax.psum(sums, axis)
        rate = Schedule(*(each[0] for each in inputs.schedule)).rate(state.step)
        return gradients, (sums, rate, jax.lax.pmax(inputs.requests.max(), axis))

    def _whole_batch_gradients(
        self, state: TrainState, inputs: StepInput, keys: Array, counts: Sums, axis: str
    ) -> tuple[Params, Sums]:
        """Gradient caching (arXiv 2101.06983): exact, with one microbatch's activations at a time.

        A first pass gives every row's outputs, and so the loss's slope by them. A second pass
        carries each microbatch's part of that slope back to the weights.
        """
        objective = cast(WholeBatchObjective, self.objective)
        trained = self.trained(state.params)

        def forward(trained: Params, batch: Batch, keys: Array) -> Array:
            return objective.outputs(state.params | trained, batch, keys, state.step)

        def slopes_of(outputs: Array) -> tuple[Array, Sums]:
            outputs, batch = jax.lax.all_gather((outputs, inputs.batch), axis, tiled=True)
            slope = jax.grad(lambda x: objective.loss(x, batch, counts)[:2], has_aux=True)
            slopes, sums = slope(outputs)
            return slopes[inputs.rows], sums

        if self.microbatches == 1:  # whose activations can be kept, so that one pass does
            outputs, pull = jax.vjp(lambda trained: forward(trained, inputs.batch, keys), trained)
            slopes, sums = slopes_of(outputs)
            return pull(slopes)[0], sums
        parts = _microbatches(self.microbatches, (inputs.batch, keys))
        outputs = jax.lax.map(lambda part: forward(trained, *part), parts)
        slopes, sums = slopes_of(outputs.swapaxes(0, 1).reshape(-1, *outputs.shape[2:]))

        @jax.jit
        def backward(batch: Batch, keys: Array, slope: Array) -> Params:
            return jax.vjp(lambda trained: forward(trained, batch, keys), trained)[1](slope)[0]

        return _sum_over(self.microbatches, backward, inputs.batch, keys, slopes), sums

    @property
    def _direction(self) -> optax.GradientTransformation:
        return direction(self.optimizer, {name: own for name, own in self.groups.items() if own})

    def trained(self, params: Params) -> Params:
        groups = {"references": None, **self.groups}
        return {name: part for name, part in params.items() if groups.get(name, True)}


def _microbatches(count: int, arrays: Any) -> Any:
    """[B, ...] -> [count, B / count, ...], with the rows dealt out in turn."""
    return jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), arrays)


def _sum_over(count: int, function: Any, *arrays: Any) -> Any:
    """Adds up `function` over `count` equal parts of the rows, one part at a time."""
    if count == 1:
        return function(*arrays)
    parts = _microbatches(count, arrays)
    shapes = function.eval_shape(*jax.tree.map(lambda x: x[0], parts))
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    return jax.lax.scan(
        lambda total, part: (optax.tree.add(total, function(*part)), None), zeros, parts
    )[0]
