"""The head for texts and pairs that get one result each, which stands at their first token."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from rtd_jax.data.pieces import Piece
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.head import EncodedExample, Head, room_for

_TEXTS_AT_ONCE = 8192  # the tokenizer's own records are far larger than the ids


class WholeTextHead(Head):
    layer = "sequence_classification"
    per_piece = True

    @abstractmethod
    def target(self, example: Example) -> np.number | np.ndarray:
        """What the loss gets for an example that has a target."""

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        cases, rooms = [], {count: room_for(count, self.spec, self.tokenizer) for count in (1, 2)}
        for first in range(0, len(examples), _TEXTS_AT_ONCE):
            some = examples[first : first + _TEXTS_AT_ONCE]
            encoded = iter(self.tokenizer.encode([text for each in some for text in each.texts]))
            for example in some:
                texts = [next(encoded) for _ in example.texts]
                room = rooms[len(texts)]
                truncated = sum(map(len, texts)) > room
                kept = _cut(texts, room, self.tokenizer) if truncated else texts
                tokens, types = self.tokenizer.add_special_tokens(*kept)
                piece = Piece(tokens, types, self._targets(example))
                cases.append(EncodedExample(example, [piece], truncated=truncated))
        return cases

    def _targets(self, example: Example) -> np.ndarray | None:
        return None if example.target is None else np.array([self.target(example)])


def _cut(texts: list[np.ndarray], room: int, tokenizer: Tokenizer) -> list[np.ndarray]:
    """Takes from the longer text first, as transformers does."""
    if len(texts) == 1:
        return [tokenizer.cut(texts[0], room)]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    kept = shorter if len(first) <= len(second) else room - shorter
    return [tokenizer.cut(first, kept), tokenizer.cut(second, room - kept)]
