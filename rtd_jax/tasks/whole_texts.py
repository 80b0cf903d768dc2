"""Encodes texts and pairs that get one result each. Its target stands at their first token."""

from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array

from rtd_jax.data.batch import Batch
from rtd_jax.data.pieces import IGNORED, Piece
from rtd_jax.nn.attention.mask import piece_positions
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.task import EncodedExample, Task

_TEXTS_AT_ONCE = 8192  # the tokenizer's own records are far larger than the ids


def whole_pieces(
    task: Task, examples: Sequence[Example], targets: Sequence[np.number | np.ndarray | None]
) -> Iterator[EncodedExample]:
    rooms = {count: task.room(count) for count in (1, 2)}
    for first in range(0, len(examples), _TEXTS_AT_ONCE):
        some = slice(first, first + _TEXTS_AT_ONCE)
        encoded = iter(task.tokenizer.encode([t for each in examples[some] for t in each.texts]))
        for example, target in zip(examples[some], targets[some], strict=True):
            texts = [next(encoded) for _ in example.texts]
            room = rooms[len(texts)]
            truncated = sum(map(len, texts)) > room
            tokens, types = task.tokenizer.add_special_tokens(
                *(_cut(texts, room) if truncated else texts)
            )
            expected = None
            if isinstance(target, np.ndarray):  # the same at every token, which takes no memory
                expected = np.broadcast_to(target, (len(tokens), len(target)))
            elif target is not None:
                expected = np.full(len(tokens), IGNORED, target.dtype)
                expected[0] = target
            yield EncodedExample(example, [Piece(tokens, types, expected)], truncated=truncated)


def opens_piece(batch: Batch) -> Array:
    return (piece_positions(batch.segments) == 0) & (batch.segments > 0)


def _cut(texts: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Takes from the end of the longer text first, as transformers does."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    kept = shorter if len(first) <= len(second) else room - shorter
    return [first[:kept], second[: room - kept]]
