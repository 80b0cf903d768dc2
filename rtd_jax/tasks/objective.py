"""Joins a task's loss to a network, as the training step wants it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.data.batch import Batch, Params
from rtd_jax.models.network import Network
from rtd_jax.models.stored import TrainedNetwork
from rtd_jax.objectives.losses import masked_sum, mean
from rtd_jax.training.objective import LossOutput, Sums

if TYPE_CHECKING:  # a task makes its objective
    from rtd_jax.tasks.task import Task


@dataclass(frozen=True)
class TaskObjective:
    task: "type[Task]"
    model: Network

    @property
    def whole_batch(self) -> bool:
        return self.task.whole_batch

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> LossOutput:
        return self.loss(self.outputs(params, batch, keys, step), batch, counts)

    def outputs(self, params: Params, batch: Batch, keys: Array, step: Array | None) -> Array:
        model = self.model.bind({"params": params})
        return model(batch.tokens, batch.segments, batch.types, None if step is None else keys)

    def loss(self, outputs: Array, batch: Batch, counts: Sums) -> LossOutput:
        sums = loss_sums(self.task, outputs, batch)
        return LossOutput(mean(sums["loss"], counts["targets"]), sums)

    def count(self, batch: Batch, keys: Array) -> Sums:
        return {"targets": self.task.counted(batch).sum(dtype=jnp.float32)}

    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {"loss": float(mean(sums["loss"], sums["targets"]))}

    def init(self, key: Array) -> Params:
        """A fresh head on a body of zeros. The body is always loaded, and drawing it is slow."""
        params = self.model.init(key, jnp.zeros((1, 1), int))["params"]
        return {
            name: part if name == "head" else jax.tree.map(jnp.zeros_like, part)
            for name, part in params.items()
        }

    def starting_weights(self, source: TrainedNetwork, bias: np.ndarray | None = None) -> Params:
        """The body, and as much of the head as transformers would keep. The rest starts afresh."""
        old, new, params = source.spec, self.model.spec, source.params
        body = {name: params[name] for name in ("embeddings", "encoder")}
        if new.head == "none":
            return body
        alike = (old.head, old.problem_type) == (new.head, new.problem_type)
        if not (
            alike and self.task.keeps_output_layer and sorted(old.labels) == sorted(new.labels)
        ):
            output = {} if bias is None else {"output": {"bias": bias}}
            return body | {"head": old.reusable_head(params, new.head) | output}
        columns = [old.labels.index(label) for label in new.labels] or slice(None)
        output = {name: part[..., columns] for name, part in params["head"]["output"].items()}
        return body | {"head": params["head"] | {"output": output}}


@partial(jax.jit, static_argnums=0)
def loss_sums(task: "type[Task]", outputs: Array, batch: Batch) -> Sums:
    """The summed loss of some rows, and the number of targets in them."""
    counted = task.counted(batch)
    total = masked_sum(task.losses(outputs, batch), counted)
    return {"loss": total, "targets": counted.sum(dtype=jnp.float32)}
