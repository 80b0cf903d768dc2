"""What every task does: examples become pieces, outputs become predictions, and those, scores."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from rtd_jax.config import TaskConfig
from rtd_jax.data.pieces import Piece
from rtd_jax.data.reading import ReadLog
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.specs import HeadKind
from rtd_jax.tasks.examples import Example, label_key
from rtd_jax.tasks.spec import TaskSpec

logger = logging.getLogger(__name__)

Prediction = dict[str, Any]
Outputs = Sequence[np.ndarray]  # [T, C] for each piece of one case


class Case(NamedTuple):
    """An example as the network sees it."""

    example: Example
    pieces: list[Piece]  # several where a long text is seen through windows
    places: Any = None  # where the task finds its result in each piece's outputs
    truncated: bool = False


@dataclass(frozen=True)
class Task(ABC):
    head: ClassVar[HeadKind]

    spec: TaskSpec
    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()

    @classmethod
    @abstractmethod
    def read(
        cls, source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        """A source's examples, and the spec with the columns that they came from.

        Unless `labelled`, the source may lack targets.
        """

    @abstractmethod
    def fit(self, examples: Sequence[Example]) -> Self:
        """This task with what its training examples settle, such as the labels."""

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> list[Case]:
        """The pieces of an example that has a target carry targets."""

    @abstractmethod
    def decode(self, case: Case, outputs: Outputs) -> Prediction: ...

    @abstractmethod
    def score(
        self, cases: Sequence[Case], predictions: Sequence[Prediction]
    ) -> dict[str, float]: ...

    def calibrate(self, cases: Sequence[Case], outputs: Sequence[Outputs]) -> Self:
        """This task with what its validation examples settle."""
        return self

    def class_of(self, label: str) -> int | None:
        return self._classes.get(label_key(label))

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {label_key(label): index for index, label in enumerate(self.labels)}

    def room(self, texts: int) -> int:
        """How many tokens of text fit a piece that frames one text, or two."""
        return self.spec.sequence_length - len(
            self.tokenizer.frame([], [] if texts > 1 else None)[0]
        )

    def windows(self, tokens: int, room: int) -> list[range]:
        """Overlapping stretches, of `room` tokens at most, that cover a text."""
        overlap = min(self.spec.window_overlap, room // 2)
        starts = range(0, max(tokens - overlap, 1), room - overlap)
        return [range(start, min(start + room, tokens)) for start in starts]


def report_truncation(cases: Sequence[Case], sequence_length: int) -> int:
    """Warns of the examples that lost text, and returns their number."""
    cut = [case.example for case in cases if case.truncated]
    if cut:
        first = str(cut[0].origin) + (f" (id {cut[0].id[:80]!r})" if cut[0].id else "")
        logger.warning(
            "%d of %d examples were cut to fit pieces of %d tokens (train.sequence_length), "
            "first at %s.",
            *(len(cut), len(cases), sequence_length, first),
        )
    return len(cut)
