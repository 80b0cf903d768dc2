"""What using a fine-tuned model takes, besides its network and its tokenizer."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class TaskSpec:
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

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        changed: dict[str, Any] = {"text_fields": tuple(fields["text_fields"])}
        return cls(**fields | changed)
