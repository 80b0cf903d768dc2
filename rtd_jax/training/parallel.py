"""The parallel modes: three thin wrappers around the one step."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from rtd_jax.training.step import StepInput, TrainState

AXIS = "devices"
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # XLA's own choice leaves half of AVX-512 idle


def device_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """All devices in a line, host by host, so that each host has one run of a batch's rows."""
    in_order = sorted(devices or jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(in_order), (AXIS,), axis_types=(AxisType.Auto,))


class DeviceLayout:
    """Where the rows and the state lie.

    Rows are always split among the devices. Under "pmap" each device runs the step on its rows,
    and under "jit" the compiler splits it. "fsdp" is "jit" with the state split as well.
    """

    def __init__(self, mode: str, mesh: Mesh | AbstractMesh | None = None) -> None:
        self.mode = mode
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
        if self.mode == "pmap":
            # What `jax.pmap` does inside. It does not sum gradients for us, as the default would.
            specs = (self.whole.spec, self.by_rows.spec)
            step = jax.shard_map(
                partial(step, axis=AXIS),
                mesh=self.mesh,
                in_specs=specs,
                out_specs=self.whole.spec,
                check_vma=False,
            )
        else:
            step = self._on_mesh(step)
        layout = self.shardings(state)
        return jax.jit(
            step,
            in_shardings=(layout, self.by_rows),
            out_shardings=(layout, self.whole),
            donate_argnums=0,
            compiler_options=_CPU_OPTIONS if jax.default_backend() == "cpu" else None,
        )

    def compile_step(
        self, step: Callable[..., Any], state: TrainState
    ) -> Callable[[TrainState, StepInput], Any]:
        """The step, as a function of the placed state and this host's rows."""
        # `jax.pmap` takes no compiler options, and across hosts it copies the state on every call.
        if self.mode != "pmap" or self.devices == 1 or jax.process_count() > 1:
            jitted = self.jit_step(step, state)
            return lambda state, inputs: jitted(state, self.place_rows(inputs))
        pmapped = jax.pmap(
            partial(step, axis=AXIS),
            AXIS,
            in_axes=(None, 0),
            out_axes=None,
            devices=list(self.mesh.devices.flat),
            donate_argnums=0,
        )
        return lambda state, inputs: pmapped(
            state, jax.tree.map(lambda x: x.reshape(self.devices, -1, *x.shape[1:]), inputs)
        )

    def compile_forward(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """`function(params, rows)`, given this host's rows. Every host gets the whole result."""
        jitted = jax.jit(self._on_mesh(function), out_shardings=self.whole)
        return lambda params, rows: jitted(params, self.place_rows(rows))

    def _on_mesh(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Lets code that the compiler cannot split, such as a fused kernel, find the devices."""

        @wraps(function)
        def traced(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(getattr(self.mesh, "abstract_mesh", self.mesh)):
                return function(*arguments)

        return traced


def _identity(x: jax.Array) -> jax.Array:
    return x
