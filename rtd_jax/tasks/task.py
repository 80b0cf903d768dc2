"""A task is three things: a reader, a head with its loss, and a scorer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from rtd_jax.checkpoints.metadata import Metadata, TaskSpec
from rtd_jax.config.settings import FinetuneConfig
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.models.stored import StoredModel
from rtd_jax.tasks.examples import Example, Labels
from rtd_jax.tasks.head import Head
from rtd_jax.tasks.reader import Reader
from rtd_jax.tasks.scorer import Scorer


@dataclass(frozen=True)
class TaskKind:
    """What a task's name stands for: its parts, and how it trains unless it is told."""

    summary: str  # what such a model is, for its card
    reader: type[Reader]
    head: type[Head]
    scorer: type[Scorer]

    # The settings in which it differs from other tasks, and those that suit a certain model.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    defaults_for: Callable[[Metadata], dict[str, Any]] = lambda model: {}
    # Refuses a new run, given the model, the first validation file's examples and the settings.
    check: Callable[[StoredModel, Sequence[Example], FinetuneConfig], None] = lambda *given: None
    # See `catalog.sized`.
    least_epochs: int = 3
    ample_epochs: int = 20
    rate_factor: float = 1.0


@dataclass(frozen=True)
class Task:
    """The three parts, for one model."""

    kind: TaskKind
    spec: TaskSpec
    tokenizer: Tokenizer
    labels: Labels = field(default_factory=Labels)

    @cached_property
    def reader(self) -> Reader:
        return self.kind.reader(self.spec, self.labels)

    @cached_property
    def head(self) -> Head:
        return self.kind.head(self.spec, self.labels, self.tokenizer)

    @cached_property
    def scorer(self) -> Scorer:
        return self.kind.scorer(self.spec, self.labels)

    def with_fitted(self, fitted: Mapping[str, Any]) -> "Task":
        """With what `Head.calibrate` gave."""
        own = {name: fitted[name] for name in TaskSpec.FITTED if name in fitted}
        return replace(self, spec=replace(self.spec, **own))
