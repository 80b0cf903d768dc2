"""The parallel modes: three thin wrappers around the one step.

In every mode, a device runs the networks on its own rows alone. The compiler is never left to place
an activation, so only weights and gradients cross devices, once a step, and a fused kernel, which
it could not split, needs no care.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from rtd_jax.config.settings import Dtype
from rtd_jax.data.batch import Params
from rtd_jax.training.step import Share, StepInput, TrainState

AXIS = "devices"


def compiler_options() -> dict[str, Any] | None:
    """XLA's own choice leaves half of a CPU's AVX-512 idle."""
    return {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None


def precision_of(dtype: Dtype | None) -> Any:
    """A context. Left to itself, a GPU or TPU multiplies float32 with fewer digits."""
    return jax.default_matmul_precision(None if dtype == "bfloat16" else "highest")


def device_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """All devices in a line, host by host, so that each host has one run of a batch's rows."""
    in_order = sorted(devices or jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(in_order), (AXIS,), axis_types=(AxisType.Auto,))


class DeviceLayout:
    """Where the rows and the state lie.

    Under "pmap" each device runs the whole step. Under "jit" the update is of global arrays.
    "fsdp" is "jit" with the state split: a device gathers the weights for the length of a step,
    and is sent only its own part of the gradient.
    """

    def __init__(
        self, mode: str, mesh: Mesh | AbstractMesh | None = None, dtype: Dtype | None = "float32"
    ) -> None:
        self.mode, self.dtype = mode, dtype
        self.mesh: Any = mesh or device_mesh()
        self.devices: int = self.mesh.size
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def shardings(self, state: Any) -> Any:
        return jax.tree.map(self._sharding, state)

    def _sharding(self, leaf: Any) -> NamedSharding:
        divisible = [axis for axis, size in enumerate(leaf.shape) if size % self.devices == 0]
        if self.mode != "fsdp" or leaf.ndim < 2 or not divisible:
            return self.whole
        longest = max(divisible, key=lambda axis: leaf.shape[axis])
        return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, AXIS))

    def own_rows(self, batch_size: int) -> slice:
        """The rows of a global batch that this host must read."""
        hosts = [device.process_index for device in self.mesh.devices.flat]
        each, first = batch_size // self.devices, hosts.index(jax.process_index())
        return slice(first * each, (first + hosts.count(jax.process_index())) * each)

    def place_rows(self, tree: Any) -> Any:
        """Makes global arrays of this host's rows."""
        return jax.tree.map(partial(jax.make_array_from_process_local_data, self.by_rows), tree)

    def place(self, tree: Any) -> Any:
        """Puts state that every host holds in full where the mode wants it."""

        def place(leaf: np.ndarray) -> jax.Array:
            # The copy keeps a CPU device from adopting, and then overwriting, the caller's memory.
            return jax.make_array_from_callback(
                leaf.shape, self._sharding(leaf), lambda index: np.array(leaf[index])
            )

        return jax.tree.map(place, tree)

    def to_host(self, tree: Any) -> Any:
        """Whole NumPy copies, gathered a leaf at a time. Every host must call this."""
        gather = jax.jit(_identity, out_shardings=self.whole)

        def fetch(leaf: jax.Array) -> np.ndarray:
            at_hand = leaf.is_fully_addressable or leaf.is_fully_replicated
            return np.array(leaf if at_hand else gather(leaf))

        return jax.tree.map(fetch, tree)

    def jit_step(self, step: Callable[..., Any], state: TrainState) -> Any:
        """The step over global arrays. It takes the old state's memory for the new."""
        if self.mode == "pmap":  # what `jax.pmap` does inside
            step = self._on_each_device(partial(step, spread=self._sum_shares), self.whole.spec)
        else:
            step = partial(step, spread=self._spread_rows)
        layout = self.shardings(state)
        return jax.jit(
            self._exactly(_with_references(step)),
            in_shardings=(layout, self.by_rows, None),
            out_shardings=(layout, self.whole),
            donate_argnums=0,
            compiler_options=compiler_options(),
        )

    def compile_step(
        self, step: Callable[..., Any], state: TrainState
    ) -> Callable[[TrainState, StepInput, Params], Any]:
        """The step, as a function of the placed state, this host's rows and placed references."""
        # `jax.pmap` takes no compiler options, and across hosts it copies the state on every call.
        if self.mode != "pmap" or self.devices == 1 or jax.process_count() > 1:
            jitted = self.jit_step(step, state)
            return lambda state, inputs, frozen: jitted(state, self.place_rows(inputs), frozen)
        pmapped = jax.pmap(
            self._exactly(_with_references(partial(step, spread=self._sum_shares))),
            AXIS,
            in_axes=(None, 0, None),
            out_axes=None,
            devices=list(self.mesh.devices.flat),
            donate_argnums=0,
        )

        def by_device(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(self.devices, -1, *rows.shape[1:])

        return lambda state, inputs, frozen: pmapped(state, jax.tree.map(by_device, inputs), frozen)

    def compile_forward(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """`function(params, rows)` gives sums, and arrays with an entry for each row.

        The result is given this host's rows, and gives every host the sums and arrays of all.
        """

        def forward(params: Params, rows: Any) -> Any:
            sums, by_row = function(params, rows)
            return jax.lax.psum(sums, AXIS), jax.lax.all_gather(by_row, AXIS, tiled=True)

        everywhere = self._exactly(self._on_each_device(forward, self.whole.spec))
        jitted = jax.jit(everywhere, compiler_options=compiler_options())
        return lambda params, rows: jitted(params, self.place_rows(rows))

    def _spread_rows(self, share: Share, like: Params, state: TrainState, inputs: StepInput) -> Any:
        parts = jax.tree.map(lambda sharding: sharding.spec, self.shardings(like))
        summed = partial(self._sum_shares, share, like)
        return self._on_each_device(summed, (parts, self.whole.spec))(state, inputs)

    def _sum_shares(self, share: Share, like: Params, state: TrainState, inputs: StepInput) -> Any:
        def total(gradient: jax.Array, sharding: NamedSharding) -> jax.Array:
            if spec := sharding.spec:
                axis = len(spec) - 1
                return jax.lax.psum_scatter(gradient, AXIS, scatter_dimension=axis, tiled=True)
            return jax.lax.psum(gradient, AXIS)

        gradients, figures = share(state, inputs, AXIS)
        return jax.tree.map(total, gradients, self.shardings(like)), figures

    def _on_each_device(self, function: Callable[[Any, Any], Any], out_specs: Any) -> Any:
        """It gets its first argument whole, and of the second the device's own rows."""
        specs = (self.whole.spec, self.by_rows.spec)
        # With its check on, JAX would sum gradients for us, in every microbatch.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=False
        )

    def _exactly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def step(*arguments: Any) -> Any:
            with precision_of(self.dtype):
                return function(*arguments)

        return step


def _with_references(step: Callable[..., Any]) -> Callable[..., Any]:
    """Frozen weights stand among the parameters for the length of a call, and are never donated."""

    def call(state: TrainState, inputs: StepInput, frozen: Params) -> Any:
        new, report = step(state._replace(params=state.params | frozen), inputs)
        return new._replace(params={name: new.params[name] for name in state.params}), report

    return call


def _identity(x: jax.Array) -> jax.Array:
    return x
