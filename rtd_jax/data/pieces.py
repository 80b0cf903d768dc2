"""Packs pieces that must stay whole, such as a task's examples, into the rows of a batch."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtd_jax.data.batch import Array, Batch

IGNORED = -1  # the target of a position at which nothing is expected


class Piece(NamedTuple):
    """One input to a network, with its class token and separators in place."""

    tokens: Array  # [T] int
    types: Array  # [T] int: 1 in the second text of a pair, else 0
    targets: Array = None  # [T, ...] what a task expects at each position, or [1, ...] of all


def pack(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """The indices of the pieces in each row. The longest goes first, to the tightest gap."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free places, row), in order
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        if length > row_length:
            raise ValueError(f"A piece of {length} tokens does not fit a row of {row_length}.")
        tightest = bisect_left(gaps, (length, 0))
        if tightest < len(gaps):
            free, row = gaps.pop(tightest)
        else:
            free, row = row_length, len(rows)
            rows.append([])
        rows[row].append(index)
        if free > length:
            insort(gaps, (free - length, row))
    return rows


def lay_out(
    rows: Sequence[Sequence[Piece]], shape: tuple[int, int], slots: int | None = None
) -> Batch:
    """A batch of the given shape, [B, T], that holds these rows and then padding.

    Padding has token 0, whatever that stands for: it is told apart by its segment alone.
    With `slots`, each piece has one target, and these lie side by side: [B, slots, ...].
    """
    tokens, segments, types = np.zeros((3, *shape), np.int32)
    sample = next((piece.targets for row in rows for piece in row), None)
    places = shape[0], slots or shape[1]
    targets = None if sample is None else np.full(places + sample.shape[1:], IGNORED, sample.dtype)
    for row, pieces in enumerate(rows):
        start = 0
        for segment, piece in enumerate(pieces, 1):
            place = row, slice(start, start + len(piece.tokens))
            tokens[place], segments[place], types[place] = piece.tokens, segment, piece.types
            if targets is not None:
                targets[(row, slice(segment - 1, segment)) if slots else place] = piece.targets
            start += len(piece.tokens)
    return Batch(tokens, segments, types, targets)
