"""Deals a task's pieces into batches that all have one shape and little padding."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from rtd_jax.data.batch import Batch
from rtd_jax.data.pieces import Piece, lay_out, pack

_SHORTEST_ROW = 64
_ROW_ALIGNMENT = 8


class TaskBatches:
    """The batch of each step, as a pure function of the seed and the step.

    Sorted by length, the examples are cut into `batch_size` strata, and every batch takes one at
    random from each. So a batch is a fair sample, and room for the longest pieces of each
    stratum, packed into rows once, holds any batch of the run.

    `lengths`, [examples, pieces], has 0 where an example has fewer pieces. `draw` gives an
    example's pieces for a seed, an epoch and its index. With `per_piece`, each has one target.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        draw: Callable[[int, int, int], Sequence[Piece]],
        batch_size: int,
        max_length: int,
        per_piece: bool = False,
    ) -> None:
        self._lengths, self._draw = lengths, draw
        self.steps_per_epoch = -(-len(lengths) // batch_size)
        self.tokens_per_step = int(lengths.sum()) / self.steps_per_epoch
        self.longest = int(lengths.max())
        self._deal = lru_cache(maxsize=1)(self._deal_epoch)
        hands = self._deal(0, 0)
        room = np.where(hands[..., None] >= 0, lengths[hands], 0).max(1)
        places, slots = np.argwhere(room).tolist(), room[room > 0].tolist()
        self.row_length = _best_row_length(slots, max_length)
        self._places_of_rows = [[places[n] for n in row] for row in pack(slots, self.row_length)]
        self.rows = len(self._places_of_rows)
        self.most_pieces = max(map(len, self._places_of_rows))
        self._slots = self.most_pieces if per_piece else None

    @classmethod
    def of_pieces(
        cls,
        versions: Sequence[Sequence[Piece]],
        batch_size: int,
        max_length: int,
        per_piece: bool = False,
    ) -> "TaskBatches":
        """`versions` holds lists of the same pieces, equally long in each, which take turns."""
        lengths = np.array([[len(piece.tokens)] for piece in versions[0]], np.int64)

        def draw(seed: int, epoch: int, index: int) -> list[Piece]:
            return [versions[(epoch + index) % len(versions)][index]]

        return cls(lengths, draw, batch_size, max_length, per_piece)

    def batch(self, seed: int, step: int, rows: int) -> Batch:
        """Rows beyond `self.rows` are empty, so the others do not depend on the device count."""
        epoch, turn = divmod(step, self.steps_per_epoch)
        hand = [
            self._draw(seed, epoch, n) if n >= 0 else () for n in self._deal(seed, epoch)[:, turn]
        ]
        pieces = [
            [hand[stratum][n] for stratum, n in row if n < len(hand[stratum])]
            for row in self._places_of_rows
        ]
        return lay_out(pieces, (rows, self.row_length), self._slots)

    def _deal_epoch(self, seed: int, epoch: int) -> np.ndarray:
        """[strata, steps]: an example's index, or -1 where the last stratum has run out."""
        random, lengths = np.random.default_rng([seed, epoch]), self._lengths
        order = np.lexsort([random.random(len(lengths)), *-lengths.T, -lengths.max(1)])
        order = np.pad(order, (0, -len(order) % self.steps_per_epoch), constant_values=-1)
        return random.permuted(order.reshape(-1, self.steps_per_epoch), axis=1)


def _best_row_length(slots: list[int], max_length: int) -> int:
    """The length that leaves least padding. Rows stay short, as attention grows with the square."""
    shortest = -(-max(slots) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    longest = max(shortest * 5 // 4, _SHORTEST_ROW)
    lengths = [min(length, max_length) for length in range(shortest, longest + 1, _ROW_ALIGNMENT)]
    return min(lengths, key=lambda length: length * len(pack(slots, length)))
