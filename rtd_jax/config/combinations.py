"""Settings that clash, because one of them leaves the others without meaning."""

from dataclasses import asdict

from rtd_jax.config.parsing import flatten
from rtd_jax.config.settings import PretrainConfig
from rtd_jax.errors import UserError

_DEFAULTS = dict(flatten(asdict(PretrainConfig())))

# Groups of settings that an objective may have no use for.
GENERATOR_OPTIMIZER = [key for key in _DEFAULTS if key.startswith("generator.optimizer.")]
TEMPERATURES = ["objective.temperature", "objective.start_temperature"]
SAMPLING = [*TEMPERATURES, "objective.disallow_correct", "objective.sample_without_dropout"]


def require_defaults(config: PretrainConfig, setting: str, keys: list[str], reason: str) -> None:
    """Refuses a change to any of `keys`, which the value of `setting` leaves without meaning."""
    values = dict(flatten(asdict(config)))
    if clashes := [key for key in keys if values[key] != _DEFAULTS[key]]:
        found = " or ".join(f"{key}={values[key]}" for key in clashes)
        remedy = " ".join(f"--set {key}={_DEFAULTS[key]}" for key in clashes)
        raise UserError(
            f"{setting}={values[setting]} does not go with {found}: {reason}. Use {remedy}"
        )
