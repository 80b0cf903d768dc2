"""What the training step needs of the thing that it minimises."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from jax import Array

from rtd_jax.data.batch import Batch, Params

Sums = dict[str, Array]


class LossOutput(NamedTuple):
    """The result of one pass over some of a batch's rows."""

    loss: Array | float  # these rows' share of the whole batch's loss
    sums: Sums  # scalars that add up over rows, from which `summarize` makes metrics
    intermediates: Any = None  # intermediate arrays, for evaluation and tracing


class Objective(Protocol):
    """`keys` always holds one PRNG key for each row.

    `params` may have "references": frozen weights, which are no part of the train state.
    """

    @property
    def whole_batch(self) -> bool:
        """Whether the loss compares rows with each other. If so, it is a `WholeBatchObjective`."""

    def init(self, key: Array) -> Params:
        """Fresh parameters."""

    def count(self, batch: Batch, keys: Array) -> Sums:
        """The denominators of the loss, for these rows.

        They are summed over microbatches and devices before anything is differentiated. That is
        what makes accumulated gradients exact when rows hold unequal numbers of tokens.
        """

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> LossOutput:
        """One pass over these rows, where `counts` are those of the whole batch.

        `step` is the number of the update. It is None in evaluation, which has no dropout.
        """

    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Metrics, `loss` among them, from sums over any number of rows."""


class WholeBatchObjective(Objective, Protocol):
    """Its loss is no sum over rows, as with in-batch negatives. So it comes in two halves."""

    def outputs(self, params: Params, batch: Batch, keys: Array, step: Array | None) -> Array:
        """[B, ...] for these rows, each from its own row alone."""

    def loss(self, outputs: Array, batch: Batch, counts: Sums) -> LossOutput:
        """From the outputs of all rows of the global batch."""
