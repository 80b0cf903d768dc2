"""The records that pass from the data to the networks.

Shapes throughout the project use these letters: B rows, T tokens, K selected positions,
V vocabulary, E embedding width, D hidden width, F feed-forward width, H heads, C classes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

# A NumPy array on the host and a JAX array on a device. The data layer may not import JAX.
Array = Any
# Nested dicts of arrays, as Flax lays them out.
Params = dict[str, Any]


@dataclass(frozen=True)
class Vocabulary:
    """What the networks need to know of a tokenizer."""

    size: int
    pad_id: int
    cls_id: int
    sep_id: int
    mask_id: int
    special_ids: tuple[int, ...]  # the four above and any others, the unknown token among them
    continuing_ids: tuple[int, ...] = ()  # those that go on with a word, where that is needed
    frequencies: tuple[float, ...] = ()  # of each token in the corpus, where that is needed


class Batch(NamedTuple):
    """Rows of packed pieces. A piece opens with the class token and ends with the separator."""

    tokens: Array  # [B, T] int32
    segments: Array  # [B, T] int32: 1, 2, ... for the pieces of a row, and 0 for padding
    types: Array  # [B, T] int32: 1 in the second text of a pair, else 0
    targets: Array = (
        None  # [B, T, ...] what a task expects at each position, or [B, K, ...] of pieces
    )
