"""Deals a task's pieces into batches that all have one shape and little padding."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rtd_jax.data.batch import Batch
from rtd_jax.data.pieces import Piece, lay_out, pack

_SHORTEST_ROW = 64
_ROW_ALIGNMENT = 8


class TaskBatches:
    """The batch of each step, as a pure function of the seed and the step.

    Sorted by length, the pieces are cut into `batch_size` strata, and every batch takes one piece
    at random from each. So a batch is a fair sample, and room for the longest piece of each
    stratum, packed into rows once, holds any batch of the run.

    `versions` holds lists of the same pieces, equally long in each, which take turns by epoch.
    """

    def __init__(
        self, versions: Sequence[Sequence[Piece]], batch_size: int, max_length: int
    ) -> None:
        self._versions = versions
        self._lengths = np.array([len(piece.tokens) for piece in versions[0]], np.int64)
        self.steps_per_epoch = -(-len(self._lengths) // batch_size)
        slots = np.sort(self._lengths)[::-1][:: self.steps_per_epoch].tolist()
        self.row_length = _best_row_length(slots, max_length)
        self._strata_of_rows = pack(slots, self.row_length)
        self.rows = len(self._strata_of_rows)
        self._deal = lru_cache(maxsize=1)(self._deal_epoch)

    def batch(self, seed: int, step: int, rows: int) -> Batch:
        """Rows beyond `self.rows` are empty, so the others do not depend on the device count."""
        epoch, turn = divmod(step, self.steps_per_epoch)
        hand = self._deal(seed, epoch)[:, turn]
        indices = [hand[strata][hand[strata] >= 0] for strata in self._strata_of_rows]
        versions = self._versions
        pieces = [[versions[(epoch + i) % len(versions)][i] for i in row] for row in indices]
        return lay_out(pieces, (rows, self.row_length))

    def _deal_epoch(self, seed: int, epoch: int) -> np.ndarray:
        """[strata, steps]: a piece's index, or -1 where the last stratum has run out."""
        random = np.random.default_rng([seed, epoch])
        order = np.lexsort([random.random(len(self._lengths)), -self._lengths])
        order = np.pad(order, (0, -len(order) % self.steps_per_epoch), constant_values=-1)
        return random.permuted(order.reshape(-1, self.steps_per_epoch), axis=1)


def _best_row_length(slots: list[int], max_length: int) -> int:
    """The length that leaves least padding. Rows stay short, as attention grows with the square."""
    shortest = -(-slots[0] // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    longest = max(shortest * 5 // 4, _SHORTEST_ROW)
    lengths = [min(length, max_length) for length in range(shortest, longest + 1, _ROW_ALIGNMENT)]
    return min(lengths, key=lambda length: length * len(pack(slots, length)))
