"""Turns texts into the pieces that a sentence encoder reads: prompted, cut and framed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rtd_jax.checkpoints.metadata import Pooling
from rtd_jax.data.pieces import IGNORED, Piece
from rtd_jax.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    pooling: Pooling
    prompt: str  # its text

    @property
    def room(self) -> int:
        """For the tokens of the prompt and the text."""
        return self.pooling.max_length - 2

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text after the prompt. A long one has more than `room`, but not all."""
        return self.tokenizer.encode_enough(
            [self.pooling.cased(self.prompt + text) for text in texts], self.room
        )

    def before(self, ids: np.ndarray) -> np.ndarray:
        """The prompt, and then ids from the middle of a text, which bring their own space."""
        return np.concatenate([self._unspaced_ids, ids])

    def piece(self, ids: np.ndarray, target: int = 0) -> Piece:
        """The tokens that are pooled get the target. The separator always is one."""
        tokens, types = self.tokenizer.add_special_tokens(self.tokenizer.cut(ids, self.room))
        targets = np.full(len(tokens), target, np.int32)
        if self.prompt and not self.pooling.include_prompt:
            targets[: min(1 + len(self._ids), len(tokens) - 1)] = IGNORED
        return Piece(tokens, types, targets)

    @cached_property
    def _ids(self) -> np.ndarray:
        return self.encode([""])[0]

    @cached_property
    def _unspaced_ids(self) -> np.ndarray:
        return self.tokenizer.encode([self.pooling.cased(self.prompt.rstrip(" "))])[0]
