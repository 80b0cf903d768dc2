"""What the company that a new token keeps says of its embedding.

A token is described by its neighbours' embeddings. A regression learns from the old tokens how that
maps to a token's own embedding, and answers for the new ones (à la carte, arXiv 1805.05388).
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

_REACH = 5  # tokens to either side
_LEAST_OLD, _LEAST_NEW = 20, 5  # occurrences of a token that is learned from, and that is moved
LEAST_EXAMPLES = 500
_RIDGE = 3.0


def can_teach(counts: np.ndarray) -> np.ndarray:
    return counts >= _LEAST_OLD


@dataclass(frozen=True)
class Contexts:
    counts: np.ndarray  # [V]
    sides: tuple[sparse.csr_array, ...]  # [V, V] for the token before, that after, and those near

    @classmethod
    def of(cls, rows: np.ndarray, size: int) -> "Contexts":
        """`rows`, [B, T], are stretches of a corpus. Values from `size` up part its documents."""
        documents = np.cumsum(rows >= size, axis=1, dtype=np.int16)

        def pairs(distance: int) -> sparse.csr_array:
            first, second = rows[:, :-distance], rows[:, distance:]
            within = (first < size) & (documents[:, :-distance] == documents[:, distance:])
            places = first[within].astype(np.int32), second[within].astype(np.int32)
            return sparse.csr_array((np.ones(len(places[0]), np.int32), places), (size, size))

        after, near = pairs(1), sum(map(pairs, range(3, _REACH + 1)), pairs(2))
        sides = tuple(map(_association, (after.T, after, near + near.T)))
        return cls(np.bincount(rows[rows < size], minlength=size), sides)

    def shifts(self, table: np.ndarray, is_new: np.ndarray) -> np.ndarray:
        """How each new token's row should differ from a usual one, [V, E]. The others get zero."""
        shifts = np.zeros(table.shape, np.float16)  # so coarse that every machine gets the same
        known = np.flatnonzero(~is_new & can_teach(self.counts))
        new, seen = np.flatnonzero(is_new & (self.counts >= _LEAST_NEW)), self.counts > 0
        if len(known) < LEAST_EXAMPLES:
            return shifts
        centre = table[known].mean(axis=0, dtype=float)

        def described(tokens: np.ndarray) -> np.ndarray:
            sums = [side[tokens][:, seen] @ (table[seen] - centre) for side in self.sides]
            return np.hstack([x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-12) for x in sums])

        examples = described(known)
        examples -= (usual := examples.mean(axis=0))
        squares = examples.T @ examples + _RIDGE * np.eye(len(usual))
        mapping = np.linalg.solve(squares, examples.T @ (table[known] - centre))
        shifts[new] = (described(new) - usual) @ mapping
        return shifts


def _association(counts: sparse.sparray) -> sparse.csr_array:
    """Positive pointwise mutual information. The power keeps rare neighbours from weighing most."""
    counts = counts.tocoo()
    totals, shares = counts.sum(axis=1), counts.sum(axis=0) ** 0.75
    ratios = counts.data / totals[counts.row] * shares.sum() / shares[counts.col]
    values = np.log(np.maximum(ratios, 1))
    return sparse.csr_array((values, (counts.row, counts.col)), counts.shape)
