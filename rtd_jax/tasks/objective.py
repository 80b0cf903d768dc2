"""The loss of fine-tuning, for each kind of head, over rows of packed pieces.

What `Batch.targets` holds, besides `IGNORED`:

- classification: the class, at a piece's first token; tagging: the class, at a word's first token.
- regression: the value, at a piece's first token.
- qa: for the start and for the end, 1 at the right token and 0 at the other candidates.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.batch import Batch, Params
from rtd_jax.data.pieces import IGNORED, Piece
from rtd_jax.nn.networks import TaskModel
from rtd_jax.nn.sight import piece_positions, same_piece
from rtd_jax.objectives.losses import cross_entropy, masked_sum, mean
from rtd_jax.specs import HeadKind
from rtd_jax.training.objective import Outcome, Sums


@dataclass(frozen=True)
class TaskObjective:
    model: TaskModel

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> Outcome:
        model = self.model.bind({"params": params})
        logits = model(batch.tokens, batch.segments, batch.types, None if step is None else keys)
        total = masked_sum(self._losses(logits, batch), self._counted(batch))
        return Outcome(mean(total, counts["targets"]), {"loss": total} | self.count(batch, keys))

    def init(self, key: Array) -> Params:
        """A fresh head on a body of zeros. The body is always loaded, and drawing it is slow."""
        params = self.model.init(key, jnp.zeros((1, 1), int))["params"]
        return jax.tree.map(jnp.zeros_like, dict(params)) | {"head": params["head"]}

    def count(self, batch: Batch, keys: Array) -> Sums:
        return {"targets": self._counted(batch).sum(dtype=jnp.float32)}

    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {"loss": float(mean(sums["loss"], sums["targets"]))}

    def _counted(self, batch: Batch) -> Array:
        match self.model.spec.head:
            case "regression":  # any number may be a target
                return (piece_positions(batch.segments) == 0) & (batch.segments > 0)
            case "qa":
                return batch.targets == 1
            case _:
                return batch.targets != IGNORED

    def _losses(self, logits: Array, batch: Batch) -> Array:
        match self.model.spec.head:
            case "regression":
                return (logits[..., 0] - batch.targets) ** 2
            case "qa":  # a softmax over the candidates of each piece
                rivals = same_piece(batch.segments)[..., None] & (batch.targets != IGNORED)[:, None]
                return jax.nn.logsumexp(jnp.where(rivals, logits[:, None], -1e9), axis=2) - logits
            case _:
                return cross_entropy(logits, jnp.maximum(batch.targets, 0))


def loss_of_outputs(
    head: HeadKind, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]
) -> float:
    """The same loss from outputs that are already on the host, which saves a second pass."""
    losses = []
    for (_, _, targets), logits in zip(pieces, outputs, strict=True):
        if head == "regression":
            losses.append((logits[0] - targets[0]) ** 2)
        elif head == "qa":
            totals = np.logaddexp.reduce(logits[targets[:, 0] != IGNORED], axis=0)
            losses.append((totals - logits)[targets == 1])
        else:
            counted = np.flatnonzero(targets != IGNORED)
            totals = np.logaddexp.reduce(logits[counted], axis=1)
            losses.append(totals - logits[counted, targets[counted]])
    every = np.concatenate(losses, dtype=float)
    return float(mean(every.sum(), len(every)))
