"""Which rows a training step sees: a pure function of the seed and the step, with no state."""

import math
from collections.abc import Sequence

import numpy as np

from rtd_jax.data.batch import Batch
from rtd_jax.data.packing import Rows
from rtd_jax.data.pairing import paired
from rtd_jax.errors import UserError


class TrainingBatches:
    """An endless run of rows, numbered from 0, of which each step takes the next `batch_size`.

    The corpora take turns in proportion to `weights`, or to their sizes if there are none. Each
    goes through all its rows, in a new order every epoch.
    """

    def __init__(
        self,
        rows: Sequence[Rows],
        weights: Sequence[float],
        batch_size: int,
        seed: int,
        random_types: bool = True,
        pairs: bool = False,
    ) -> None:
        if weights and len(weights) != len(rows):
            raise UserError(
                f"data.weights has {len(weights)} value(s), but the number of corpora is "
                f"{len(rows)}. Give one weight for each corpus, or none to mix them by size."
            )
        self.rows = rows
        self.batch_size = batch_size
        self.random_types, self.pairs = random_types, pairs
        self._key = _hash(np.zeros(1, np.uint64), seed)
        weights = weights or [len(corpus) for corpus in rows]
        # Each corpus takes its share of the rows that the corpora before it have left.
        self._shares = [weight / sum(weights[index:]) for index, weight in enumerate(weights)]

    def batch(self, step: int, part: slice = slice(None)) -> Batch:
        """A part of a step's global batch. No other row is read."""
        numbers = step * self.batch_size + np.arange(self.batch_size)[part]
        batch, keys = self._rows(numbers, self._key), _hash(_hash(self._key, 0), numbers)
        if self.pairs:  # the other texts come from a second order of the same rows
            donors = self._rows(numbers, ~self._key)
            return paired(batch, donors, draw_lots(keys, batch), self.rows[0].vocabulary)
        return (
            batch._replace(types=_draw_types(batch.segments, keys)) if self.random_types else batch
        )

    def _rows(self, numbers: np.ndarray, key: np.ndarray) -> Batch:
        tokens, segments = np.empty((2, len(numbers), self.rows[0].length), np.int32)
        places, turns = np.arange(len(numbers)), numbers
        for index, (rows, share) in enumerate(zip(self.rows, self._shares, strict=True)):
            before = _taken(turns, share)
            taken = _taken(turns + 1, share) > before
            epochs, positions = np.divmod(before[taken], len(rows))
            keys = _hash(_hash(key, index + 1), epochs)
            batch = rows.take(permute(positions, len(rows), keys))
            tokens[places[taken]], segments[places[taken]] = batch.tokens, batch.segments
            places, turns = places[~taken], (turns - before)[~taken]
        return Batch(tokens, segments, np.zeros_like(tokens))

    def passes(self, steps: int) -> list[float]:
        """How many times a run of this length goes through each corpus."""
        passes, left = [], steps * self.batch_size
        for rows, share in zip(self.rows, self._shares, strict=True):
            taken = int(_taken(np.array(left), share))
            passes.append(taken / len(rows))
            left -= taken
        return passes


def permute(positions: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each position goes in the shuffle of `range(size)` that its key stands for.

    A Feistel network shuffles the smallest square that holds `size`. A position that lands beyond
    `size` goes through again, which keeps the mapping one to one.
    """
    side = math.isqrt(size - 1) + 1
    places = positions.astype(np.uint64)
    outside = np.ones(len(places), bool)
    while outside.any():
        left, right = np.divmod(places[outside], side)
        key = keys[outside]
        for number in range(6):
            left, right = right, (left + _hash(key + number * side, right) % side) % side
        places[outside] = left * side + right
        outside = places >= size
    return places.astype(np.int64)


def draw_lots(keys: np.ndarray, batch: Batch) -> np.ndarray:
    """A random number for each position, from one key for each row."""
    bits = _hash(keys.astype(np.uint64)[:, None], np.arange(batch.tokens.shape[1]))
    return (bits >> 1).astype(np.int64)


def _taken(turns: np.ndarray, share: float) -> np.ndarray:
    """How many of the first `turns` turns go to a corpus with this share."""
    return np.floor(turns * share + 0.5).astype(np.int64)


def _draw_types(segments: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """In half the rows, type 1 from a random place in each piece onward.

    Otherwise the second type's embedding would reach tasks on pairs of texts untrained.
    """
    opens_piece = np.ones(segments.shape, bool)  # padding counts as a piece
    opens_piece[:, 1:] = segments[:, 1:] != segments[:, :-1]
    starts = np.flatnonzero(opens_piece)
    sizes = np.diff(starts, append=segments.size)
    row_keys, pieces = keys[starts // segments.shape[1]], segments.ravel()[starts]
    lots = (_hash(row_keys, pieces) >> 1).astype(np.int64)
    is_paired = (row_keys % 2 == 1) & (pieces > 0)
    # The class token and the first token of text stay in the first type.
    cuts = np.where(is_paired, 2 + lots % np.maximum(sizes - 2, 1), sizes)
    runs = np.stack([cuts, sizes - cuts], axis=1).ravel()
    return (np.arange(len(runs), dtype=np.int32) % 2).repeat(runs).reshape(segments.shape)


def _hash(keys: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """64 random bits for each key and value, by the mixing steps of SplitMix64."""
    bits = (keys + np.asarray(values, np.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
