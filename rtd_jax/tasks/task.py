"""What every task does: it reads and encodes examples, and owns its head, loss and scores."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import FinetuneConfig, TaskConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.pieces import IGNORED, Piece
from rtd_jax.data.reading import ReadLog
from rtd_jax.data.reading.decoding import nfc
from rtd_jax.data.reading.log import Origin
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.models.network import Network
from rtd_jax.models.spec import Head
from rtd_jax.models.stored import StoredModel
from rtd_jax.objectives.losses import cross_entropy
from rtd_jax.tasks.batches import TaskBatches
from rtd_jax.tasks.cells import label_key
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.glue import GLUE
from rtd_jax.tasks.objective import TaskObjective
from rtd_jax.tasks.review import Review
from rtd_jax.tasks.tables import read_inputs

logger = logging.getLogger(__name__)

Prediction = dict[str, Any]
Outputs = Sequence[np.ndarray]  # [T, C] for each piece of one case


class EncodedExample(NamedTuple):
    """An example as the network sees it."""

    example: Example
    pieces: list[Piece]  # several where a long text is seen through windows
    places: Any = None  # where the task finds its result in each piece's outputs
    truncated: bool = False


@dataclass(frozen=True)
class Task(ABC):
    head: ClassVar[Head]  # which the model's family builds, with a logit for each label
    problem_type: ClassVar[str | None] = None  # as transformers knows it
    summary: ClassVar[str]  # what such a model is, for its card
    main_score: ClassVar[str] = "accuracy"
    defaults: ClassVar[dict[str, Any]] = {}  # settings in which it differs from other tasks
    whole_batch: ClassVar[bool] = False  # whether `losses` compares the rows of the global batch
    keeps_output_layer: ClassVar[bool] = True  # of a model that has one for the same labels
    no_prediction: ClassVar[Prediction | None] = None  # what an empty text gets, in place of one
    pair_name: ClassVar[str] = "a pair of texts"
    # What the items of a record are, if it is a tuple of so many.
    tuple_fields: ClassVar = [("text", "label"), ("sentence1", "sentence2", "label")]
    scores_before_training: ClassVar[bool] = False  # as it can, if it has no fresh head

    # How long and how fast a run trains, unless it is told. See `catalog.sized`.
    least_epochs: ClassVar[int] = 3
    ample_epochs: ClassVar[int] = 20
    rate_factor: ClassVar[float] = 1.0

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

    @classmethod
    def read_training(
        cls, source: str, spec: TaskSpec, config: TaskConfig, log: ReadLog
    ) -> tuple[list[Example], TaskSpec]:
        return cls.read(source, spec, config, log, labelled=True)

    @classmethod
    def defaults_for(cls, model: StoredModel) -> dict[str, Any]:
        """Settings that suit this model, beyond its size."""
        return {}

    @classmethod
    def new_spec(cls, name: str, config: FinetuneConfig, model: StoredModel | None) -> TaskSpec:
        """What the settings say, before any file is read."""
        data, length = config.data, config.train.sequence_length
        spec = TaskSpec(name, length, data.window_overlap, data.max_answer_tokens)
        return replace(spec, positive_label=data.positive_label, keeps_all_rows=name in GLUE)

    @abstractmethod
    def fit(self, examples: Sequence[Example]) -> Self:
        """This task with what its training examples settle, such as the labels."""

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        """The pieces of an example that has a target carry targets."""

    def batches(
        self, versions: Sequence[Sequence[EncodedExample]], batch_size: int, max_length: int
    ) -> TaskBatches:
        """`versions` holds the training examples, and then the same with pairs swapped."""
        pieces = [[piece for case in cases for piece in case.pieces] for cases in versions]
        return TaskBatches.of_pieces(pieces, batch_size, max_length)

    def objective(self, model: Network, batches: TaskBatches) -> TaskObjective:
        return TaskObjective(type(self), model)

    def output_bias(self) -> np.ndarray | None:
        """Where a fresh output layer's bias starts, if not at zero."""
        return None

    @staticmethod
    def counted(batch: Batch) -> Array:
        """Where the loss counts. It is the mean over those places."""
        return batch.targets != IGNORED

    @staticmethod
    def losses(logits: Array, batch: Batch) -> Array:
        """The loss at each place, from [B, T, C]. Unless a task says otherwise, it has classes."""
        return cross_entropy(logits, jnp.maximum(batch.targets, 0))

    def blind_loss(self, cases: Sequence[EncodedExample]) -> float:
        """Roughly the loss of a model that has learned nothing. Far more shows divergence."""
        return 1.0

    @abstractmethod
    def decode(self, case: EncodedExample, outputs: Outputs) -> Prediction: ...

    @abstractmethod
    def score(
        self, cases: Sequence[EncodedExample], predictions: Sequence[Prediction]
    ) -> dict[str, float]: ...

    def review(self, case: EncodedExample, prediction: Prediction) -> Review | None:
        return None

    def calibrate(self, cases: Sequence[EncodedExample], outputs: Sequence[Outputs]) -> Self:
        """This task with what its validation examples settle."""
        return self

    @property
    def calibration(self) -> dict[str, float]:
        """The fields of the spec that `calibrate` sets."""
        return {}

    @property
    def best_by(self) -> str:
        """The score by which the best epoch is chosen, or "loss"."""
        return self.main_score

    def is_among(self, example: Example, training: set[tuple[str, ...]]) -> bool:
        return example.texts in training

    @property
    def has_positive_label(self) -> bool:
        return False

    def spell(self, example: Example) -> str:
        """An example, for the log."""
        return f"{example.target!r} for {' and '.join(map(repr, example.texts))}"

    def is_placeholder(self, target: Any) -> bool:
        """Hugging Face's test sets have -1 where the label is kept secret."""
        return label_key(str(target)) == "-1" and self.class_of("-1") is None

    def in_target_units(self, params: Params) -> tuple[TaskSpec, Params]:
        """The same model, with any scaling that `decode` does moved into its weights."""
        return self.spec, params

    def read_inputs(self, source: str, config: TaskConfig, log: ReadLog) -> list[Example]:
        """The inputs to predict in a file of records."""
        return read_inputs(source, self.spec, config, log)

    def split(self, text: str, *, is_line: bool = False) -> tuple[str, ...]:
        """The texts of an input that is given as one string. In a line, a tab parts a pair."""
        at_tab = is_line and 2 in self.text_counts
        return tuple(part.strip() for part in (text.split("\t") if at_tab else [text]))

    def raw_example(self, origin: Origin, text: str, *, is_line: bool = False) -> Example:
        return Example(origin, self.split(text, is_line=is_line))

    def composed(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """An input's texts as training saw such texts."""
        return tuple(map(nfc, texts))

    @property
    def text_counts(self) -> Container[int]:
        """How many texts an input may have. Others' models do not say whether they take pairs."""
        return [len(self.spec.text_fields)] if self.spec.text_fields else [1, 2]

    def class_of(self, label: str) -> int | None:
        return self._classes.get(label_key(label))

    def spelled(self, label: str) -> str:
        """As the training data spells it, if that has it."""
        index = self.class_of(label)
        return label if index is None else self.labels[index]

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {label_key(label): index for index, label in enumerate(self.labels)}

    def room(self, texts: int) -> int:
        """How many tokens of text fit a piece that holds one text, or two."""
        return self.spec.sequence_length - len(
            self.tokenizer.add_special_tokens([], [] if texts > 1 else None)[0]
        )

    def windows(self, tokens: int, room: int) -> list[range]:
        """Overlapping stretches, of `room` tokens at most, that cover a text."""
        overlap = min(self.spec.window_overlap, room // 2)
        starts = range(0, max(tokens - overlap, 1), room - overlap)
        return [range(start, min(start + room, tokens)) for start in starts]


def report_truncation(cases: Sequence[EncodedExample], sequence_length: int) -> int:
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
