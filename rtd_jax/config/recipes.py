"""Finds and runs recipes and hardware profiles, which are Python files."""

import os
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, get_args

from ml_collections import ConfigDict

from rtd_jax.config.parsing import parse_settings, to_config_dict, update
from rtd_jax.config.settings import HardwareConfig, Platform, PretrainConfig
from rtd_jax.errors import UserError, suggest

Recipe: TypeAlias = PretrainConfig | ConfigDict | Mapping[str, Any] | str | os.PathLike[str]

PLATFORMS = get_args(Platform)
# An installed package holds the folder. In a checkout it lies beside the package.
_PACKAGE = Path(__file__).parents[1]
_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def recipe_names() -> list[str]:
    return sorted({path.stem for path in _CONFIGS.glob("[a-z]*.py")} - set(PLATFORMS))


def get_config(recipe: str | os.PathLike[str] | None = None) -> ConfigDict:
    """The settings of `RECIPE[:HARDWARE]`, locked against misspelt keys.

    RECIPE is a built-in name, or the path of a `.py` file with a `get_config()` function. With
    none, each setting has its default.

    >>> config = get_config("small:cpu")
    >>> config.train.steps = 1000
    >>> config.model.width, config.hardware.platform
    (256, 'cpu')
    """
    return to_config_dict(PretrainConfig() if recipe is None else load_recipe(os.fspath(recipe)))


def load_recipe(recipe: Recipe) -> PretrainConfig:
    """Checked and frozen settings, from a recipe in any of its forms."""
    if isinstance(recipe, PretrainConfig):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        return parse_settings(recipe, PretrainConfig)
    name, platform = os.fspath(recipe), None
    if ":" in name and not name.endswith(".py"):
        name, platform = name.rsplit(":", 1)
        if platform not in PLATFORMS:
            raise UserError(f"There is no hardware {platform!r}. {suggest(platform, PLATFORMS)}")
    if name.endswith(".py"):
        path = Path(name).expanduser()
    elif name in recipe_names():
        path = _CONFIGS / f"{name}.py"
    else:
        raise UserError(
            f"There is no recipe {name!r}. {suggest(name, recipe_names())} "
            "A recipe of your own is a file whose name ends in .py."
        )
    config = parse_settings(_run_recipe(path), PretrainConfig)
    if not name.endswith(".py"):
        config = update(config, {"recipe": name})
    return update(config, {"hardware.platform": platform}) if platform else config


def _run_recipe(path: Path) -> ConfigDict:
    if not path.is_file():
        raise UserError(f"The config file {path} does not exist.")
    try:
        names = runpy.run_path(str(path))
        config = names["get_config"]() if "get_config" in names else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"{path}{lines[-1] if lines else ''}: {cause}") from error
    if not isinstance(config, ConfigDict | dict):
        raise UserError(f"{path} must define get_config(), and that must return the config.")
    return config


def with_profile(hardware: HardwareConfig, platform: Platform, **sizes: int) -> HardwareConfig:
    """Fills in, from the platform's profile, the hardware settings that are still None."""
    profile = runpy.run_path(str(_CONFIGS / f"{platform}.py"))["get_profile"](**sizes)
    chosen = {key: value for key, value in vars(hardware).items() if value is not None}
    return HardwareConfig(**profile.to_dict() | chosen | {"platform": platform})
