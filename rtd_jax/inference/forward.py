"""Runs a network over any number of pieces, without dropout, on this host's devices."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rtd_jax.checkpoints.metadata import Pooling
from rtd_jax.config.settings import Dtype, HardwareConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.pieces import Piece, lay_out, pack
from rtd_jax.errors import UserError
from rtd_jax.models.network import Network
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.nn.attention.choice import compute_for
from rtd_jax.nn.layers import ComputeOptions
from rtd_jax.nn.pooling import pool
from rtd_jax.storage import heartbeat
from rtd_jax.training.divergence import DIVERGENCE_REMEDY
from rtd_jax.training.parallel import compiler_options, precision_of

_SHORTEST_ROW, _SHORT_ROW = 64, 128
_WORTH_COMPILING = 2**14  # tokens
_FEWEST_SLOTS = 8  # spare ones cost less than compiling for each number
# Tokens that one device takes at once. A CPU is fastest while they fit its cache.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192

# Is given the outputs for each batch, [B, T, ...], and that batch.
BatchWatcher = Callable[[jax.Array, Batch], None]


class Forward:
    """Gives each piece's per-token outputs, [T, ...], in the order of the pieces.

    With a `pooling`, it gives each piece's vector, [D], and with `per_piece` the outputs at its
    first token, [1, ...].

    Pieces are packed into rows. A call has one shape, made of powers of two, so compilations are
    few, and the devices' memory does not grow with the number of pieces.
    """

    def __init__(
        self,
        spec: NetworkSpec,
        params: Params,
        dtype: Dtype = "float32",
        pooling: Pooling | None = None,
        per_piece: bool = False,
    ) -> None:
        self._spec, self._dtype, self._pooling = spec, dtype, pooling
        self._per_piece = per_piece
        self._mesh = Mesh(np.array(jax.local_devices()), ("rows",))
        self._params = jax.device_put(params, NamedSharding(self._mesh, PartitionSpec()))

    def __call__(
        self, pieces: Sequence[Piece], watch: BatchWatcher | None = None
    ) -> list[np.ndarray]:
        outputs: dict[int, np.ndarray] = {}
        for group in _by_length(pieces):
            found = self._run([pieces[index] for index in group], watch)
            outputs |= {group[place]: output for place, output in found}
        return [outputs[index] for index in range(len(pieces))]

    def _run(
        self, pieces: Sequence[Piece], watch: BatchWatcher | None
    ) -> Iterator[tuple[int, np.ndarray]]:
        lengths = [len(piece.tokens) for piece in pieces]
        length = min(_power_of_two(max(*lengths, _SHORTEST_ROW)), self._spec.max_positions)
        rows = pack(lengths, length)
        height = self._height(len(rows), length)
        compute = _compute(self._spec, self._dtype, length)
        slots = _power_of_two(max(*map(len, rows), _FEWEST_SLOTS))
        kept = slots if self._per_piece else None
        for first in range(0, len(rows), height):
            some = rows[first : first + height]
            batch = lay_out(
                [[pieces[index] for index in row] for row in some], (height, length), kept
            )
            placed = jax.device_put(batch, NamedSharding(self._mesh, PartitionSpec("rows")))
            outputs = _compiled()(
                self._spec, compute, self._mesh, kept, self._params, placed._replace(targets=None)
            )
            if self._pooling:
                outputs = _pool(outputs, placed, slots, self._pooling, self._params)
            heartbeat.beat()
            if watch:
                watch(outputs, placed)
            if not np.isfinite(outputs := np.asarray(outputs, np.float32)).all():
                raise UserError(f"The model's outputs are not finite. {DIVERGENCE_REMEDY}")
            for row, output in zip(some, outputs, strict=False):
                start = 0
                for slot, index in enumerate(row):
                    own = [slot] if kept else slice(start, start + lengths[index])
                    yield index, output[slot if self._pooling else own]
                    start += lengths[index]

    def _height(self, rows: int, length: int) -> int:
        """How many rows go through the network at once."""
        devices = self._mesh.size
        tokens = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
        return devices * min(max(1, tokens // length), _power_of_two(-(-rows // devices)))


_pool = jax.jit(pool, static_argnums=(2, 3))


def _by_length(pieces: Sequence[Piece]) -> list[list[int]]:
    """Attention costs more in long rows, so many short pieces are not packed with a long one."""
    lengths = np.array([len(piece.tokens) for piece in pieces])
    short = lengths <= _SHORT_ROW
    short &= lengths[short].sum() >= _WORTH_COMPILING
    return [np.flatnonzero(group).tolist() for group in (short, ~short) if group.any()]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@cache
def _compute(spec: NetworkSpec, dtype: Dtype, length: int) -> ComputeOptions:
    if dtype == "float32":  # which no fused kernel has
        return ComputeOptions()
    hardware = HardwareConfig(jax.default_backend(), dtype, attention="fused")  # type: ignore[arg-type]
    return compute_for(hardware, [spec.attention_needs._replace(dropout=0)], length)


@cache
def _compiled() -> Callable[..., Any]:
    return jax.jit(_apply, static_argnums=(0, 1, 2, 3), compiler_options=compiler_options())


def _apply(
    spec: NetworkSpec,
    compute: ComputeOptions,
    mesh: Mesh,
    slots: int | None,
    params: Params,
    batch: Batch,
) -> jax.Array:
    def run(params: Params, batch: Batch) -> jax.Array:
        network = Network(spec, compute).bind({"params": params})
        if slots:
            return network.of_pieces(batch, slots)
        return network(batch.tokens, batch.segments, batch.types)

    rows = PartitionSpec("rows")
    split = jax.shard_map(
        run, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False
    )
    with precision_of(jnp.dtype(compute.product_dtype).name):
        return split(params, batch)
