"""A head's loss, and how it is joined to a network, as the training step wants it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.pieces import IGNORED
from rtd_jax.models.network import Network
from rtd_jax.nn.attention.mask import piece_positions
from rtd_jax.objectives.losses import cross_entropy, masked_sum, mean
from rtd_jax.training.objective import LossOutput, Sums


def has_target(batch: Batch) -> Array:
    return batch.targets != IGNORED


def opens_piece(batch: Batch) -> Array:
    return (piece_positions(batch.segments) == 0) & (batch.segments > 0)


def holds_piece(batch: Batch) -> Array:
    """Which slots are in use, where each piece has one target."""
    return jnp.arange(batch.targets.shape[1]) < batch.segments.max(1, keepdims=True)


class Loss(NamedTuple):
    """The mean of `each` over the places that are `counted`."""

    each: Callable[[Array, Batch], Array]  # from the network's outputs, [B, T or K, C]
    counted: Callable[[Batch], Array] = has_target
    whole_batch: bool = False  # whether `each` compares the rows of the global batch


CLASS_LOSS = Loss(lambda logits, batch: cross_entropy(logits, jnp.maximum(batch.targets, 0)))


@partial(jax.jit, static_argnums=0)
def loss_sums(loss: Loss, outputs: Array, batch: Batch) -> Sums:
    """The summed loss of some rows, and the number of targets in them."""
    counted = loss.counted(batch)
    total = masked_sum(loss.each(outputs, batch), counted)
    return {"loss": total, "targets": counted.sum(dtype=jnp.float32)}


@dataclass(frozen=True)
class TaskObjective:
    criterion: Loss
    model: Network
    per_piece: bool = field(default=False, kw_only=True)  # as in `Head`

    @property
    def whole_batch(self) -> bool:
        return self.criterion.whole_batch

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> LossOutput:
        return self.loss(self.outputs(params, batch, keys, step), batch, counts)

    def outputs(self, params: Params, batch: Batch, keys: Array, step: Array | None) -> Array:
        model = self.model.bind({"params": params})
        key = None if step is None else keys
        if self.per_piece:
            return model.of_pieces(batch, batch.targets.shape[1], key)
        return model(batch.tokens, batch.segments, batch.types, key)

    def loss(self, outputs: Array, batch: Batch, counts: Sums) -> LossOutput:
        sums = loss_sums(self.criterion, outputs, batch)
        return LossOutput(mean(sums["loss"], counts["targets"]), sums)

    def count(self, batch: Batch, keys: Array) -> Sums:
        return {"targets": self.criterion.counted(batch).sum(dtype=jnp.float32)}

    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {"loss": float(mean(sums["loss"], sums["targets"]))}

    def init(self, key: Array) -> Params:
        """A fresh head on a body of zeros. The body is always loaded, and drawing it is slow."""
        params = self.model.init(key, jnp.zeros((1, 1), int))["params"]
        return {
            name: part if name == "head" else jax.tree.map(jnp.zeros_like, part)
            for name, part in params.items()
        }
