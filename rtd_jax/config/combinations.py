"""How settings bear on each other: those that clash, and those that a run chooses itself."""

from dataclasses import asdict
from typing import TypeVar

from rtd_jax.config.parsing import flatten, update
from rtd_jax.config.settings import PretrainConfig, RunConfig
from rtd_jax.errors import UserError

_DEFAULTS = dict(flatten(asdict(PretrainConfig())))

# Groups of settings that an objective may have no use for.
GENERATOR_OPTIMIZER = [key for key in _DEFAULTS if key.startswith("generator.optimizer.")]
TEMPERATURES = ["objective.temperature", "objective.start_temperature"]
SAMPLING = [*TEMPERATURES, "objective.disallow_correct", "objective.sample_without_dropout"]

NEW_TOKENIZER = ("tokenizer.kind", "tokenizer.vocab_size", "tokenizer.lowercase")
_SIZES = ("train.steps", "train.epochs", "train.batch_size", "train.sequence_length")

AnyRunConfig = TypeVar("AnyRunConfig", bound=RunConfig)


def open_settings(config: RunConfig) -> list[str]:
    values = dict(flatten(asdict(config)))
    keys = (*_SIZES, "optimizer.learning_rate", "tokenizer.transfer", *NEW_TOKENIZER)
    return [key for key in keys if values.get(key, 0) is None]


def as_settled(config: AnyRunConfig, earlier: RunConfig) -> AnyRunConfig:
    """The settings, with what an earlier start of the run chose for those that they leave open."""
    keys, stored = open_settings(config), dict(flatten(asdict(earlier)))
    if isinstance(config, PretrainConfig) and stored.get("train.minutes"):
        keys += ["train.minutes"] * ("train.steps" in keys and not config.train.minutes)
        keys += ["train.steps", "optimizer.warmup_steps"]
    asked = dict(flatten(asdict(config)))
    changed: dict[str, tuple[float | None, float]] = {
        "model.attention_dropout": (None, 0),
        "train.attention_dropout": (None, 0),
    }
    if asked.get("model.architecture") == "deberta":
        changed["objective.mask_share"] = (0.85, 1)
    # Where a default has changed since the run began, the run keeps the old one.
    keys += [key for key, values in changed.items() if (stored.get(key), asked.get(key)) == values]
    return update(config, {key: stored[key] for key in keys if key in stored})


def require_defaults(config: PretrainConfig, setting: str, keys: list[str], reason: str) -> None:
    """Refuses a change to any of `keys`, which the value of `setting` leaves without meaning."""
    values = dict(flatten(asdict(config)))
    if clashes := [key for key in keys if values[key] != _DEFAULTS[key]]:
        found = " or ".join(f"{key}={values[key]}" for key in clashes)
        remedy = " ".join(f"--set {key}={_DEFAULTS[key]}" for key in clashes)
        raise UserError(
            f"{setting}={values[setting]} does not go with {found}: {reason}. Use {remedy}"
        )
