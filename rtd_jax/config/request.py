"""What a user asks for: settings, and which of them are the user's own and not a default."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from rtd_jax.config.parsing import flatten, update
from rtd_jax.config.recipes import Recipe, load_recipe
from rtd_jax.config.settings import PretrainConfig, RunConfig

AnyRunConfig = TypeVar("AnyRunConfig", bound=RunConfig)

NEW_TOKENIZER = ("tokenizer.kind", "tokenizer.vocab_size", "tokenizer.lowercase")
_SIZES = ("train.steps", "train.epochs", "train.batch_size", "train.sequence_length")


@dataclass(frozen=True)
class Request(Generic[AnyRunConfig]):
    """A run may fit a default to its circumstances. What the user gave, it keeps or refuses."""

    config: AnyRunConfig
    given: tuple[str, ...]


def pretraining_request(
    recipe: Recipe, settings: Mapping[str, Any] | None = None
) -> Request[PretrainConfig]:
    """The user's own are `settings`, and whatever else differs from the built-in recipe."""
    changes = dict(flatten(settings or {}))
    config = update(load_recipe(recipe), changes)
    usual = values_of(load_recipe(config.recipe) if config.recipe else PretrainConfig())
    own = [key for key, x in values_of(config).items() if key in changes or x != usual[key]]
    return Request(config, ("recipe", *own))


def values_of(config: RunConfig) -> dict[str, Any]:
    return dict(flatten(asdict(config)))


def open_settings(config: RunConfig) -> list[str]:
    """Those that are None, and so are left for the run to choose."""
    values = values_of(config)
    keys = (*_SIZES, "optimizer.learning_rate", "tokenizer.transfer", *NEW_TOKENIZER)
    return [key for key in keys if values.get(key, 0) is None]
