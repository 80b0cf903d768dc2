"""What using a model takes, besides its network and its tokenizer."""

from dataclasses import asdict, dataclass
from typing import Any

from rtd_jax.config.settings import Sharing


@dataclass(frozen=True)
class TaskSpec:
    """How a fine-tuned model reads its inputs and decodes its outputs."""

    name: str
    sequence_length: int
    window_overlap: int = 128
    max_answer_tokens: int = 30

    text_fields: tuple[str, ...] = ()  # the columns that training read: one, or two for pairs
    label_field: str | None = None

    # A regression's value is mean + scale × the network's output.
    target_mean: float = 0.0
    target_scale: float = 1.0

    # By how much an answer must beat "no answer". With None, there is always an answer.
    no_answer_threshold: float | None = None


@dataclass(frozen=True)
class Metadata:
    """A workdir keeps all of it. An export keeps the first three fields, where they are set."""

    sequence_length: int | None = None  # of the rows that the model was trained on
    electric_rate: float | None = None  # the selection rate, if the head gives Electric's energies
    task: TaskSpec | None = None

    embeddings: Sharing = "shared"  # among a pre-training run's networks
    # The names of the models that a pre-training or a fine-tuning run started from.
    init: str | None = None
    init_generator: str | None = None
    base_model: str | None = None

    def exported(self) -> dict[str, Any]:
        values, names = asdict(self), ("sequence_length", "electric_rate", "task")
        return {name: values[name] for name in names if values[name] is not None}
