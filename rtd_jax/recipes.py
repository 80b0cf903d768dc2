"""What a recipe file starts from. Users copy such files, so this import must keep working."""

from ml_collections import ConfigDict

from rtd_jax.config.parsing import to_config_dict
from rtd_jax.config.settings import PretrainConfig


def defaults() -> ConfigDict:
    return to_config_dict(PretrainConfig())
