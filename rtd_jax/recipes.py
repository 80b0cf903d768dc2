"""The edge of configuration: recipes and `--set` in, checked and frozen settings out."""

import ast
import dataclasses
import math
import numbers
import os
import runpy
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ml_collections import ConfigDict

from rtd_jax.config import HardwareConfig, Platform, PretrainConfig
from rtd_jax.errors import UserError, suggest

Settings = TypeVar("Settings")

PLATFORMS = get_args(Platform)
# An installed package holds the folder. In a checkout it lies beside the package.
_HERE = Path(__file__).parent
_CONFIGS = _HERE / "configs" if (_HERE / "configs").is_dir() else _HERE.parent / "configs"


def defaults() -> ConfigDict:
    """The settings from which the built-in recipes start."""
    return thaw(PretrainConfig())


def recipe_names() -> list[str]:
    return sorted({path.stem for path in _CONFIGS.glob("[a-z]*.py")} - set(PLATFORMS))


def get_config(recipe: str | os.PathLike[str]) -> ConfigDict:
    """The settings of `RECIPE[:HARDWARE]`, locked against misspelt keys.

    RECIPE is a built-in name, or the path of a `.py` file with a `get_config()` function.

    >>> config = get_config("small:cpu")
    >>> config.train.steps = 1000
    >>> config.model.width, config.hardware.platform
    (256, 'cpu')
    """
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
    config = thaw(freeze(_run_recipe(path), PretrainConfig))
    if platform:
        config.hardware.platform = platform
    return config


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


def thaw(settings: Any) -> ConfigDict:
    return ConfigDict(dataclasses.asdict(settings)).lock()


def freeze(config: ConfigDict | Mapping[str, Any], schema: type[Settings]) -> Settings:
    """Checks every key and value. Keys that are absent take their defaults."""
    return update(schema(), dict(flatten(config)))


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value."""
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def update(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A copy of frozen settings, with checked values at the given dotted keys."""
    kinds = dict(_kinds(type(settings)))
    for key, value in changes.items():
        settings = _replace(settings, key, _checked(key, value, _kind_of(key, kinds)))
    return settings


def parse_assignments(assignments: Iterable[str], schema: type) -> dict[str, Any]:
    """Reads `KEY=VALUE` texts, each value as its key's type."""
    kinds = dict(_kinds(schema))
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, as in seed=1, but got {assignment!r}.")
        changes[key.strip()] = _parse(text, _kind_of(key.strip(), kinds))
    return changes


def _kinds(schema: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(schema, include_extras=True).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from _kinds(kind, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", kind


def _kind_of(key: str, kinds: dict[str, Any]) -> Any:
    if key in kinds:
        return kinds[key]
    related = [name for name in kinds if name.endswith(f".{key}") or name.startswith(f"{key}.")]
    raise UserError(f"There is no setting {key!r}. {suggest(key, related or kinds)}")


def _replace(settings: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    inner = _replace(getattr(settings, name), rest, value) if rest else value
    return dataclasses.replace(settings, **{name: inner})


def _without_none(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) in (Union, types.UnionType) else kind


def _parse(text: str, kind: Any) -> Any:
    word, required = text.strip().lower(), _without_none(kind)
    if word == "none" and required is not kind:
        return None
    if required is str or get_origin(required) is Literal:
        return text
    if word in ("true", "false"):
        return word == "true"
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return text  # `_checked` says what was expected


def _checked(key: str, value: Any, kind: Any) -> Any:
    if value is None and _without_none(kind) is not kind:
        return None
    kind = _without_none(kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        if value in arguments:
            return value
        raise UserError(f"{key} cannot be {value!r}. {suggest(str(value), arguments)}")
    if origin is tuple:
        values = value if isinstance(value, tuple | list) else [value]
        return tuple(_checked(key, each, arguments[0]) for each in values)
    if origin is Annotated:
        number, (low, high, expected) = arguments
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        in_range = real and low <= value <= high and value != math.inf
        if in_range and (number is float or value == int(value)):  # so 1e6 is a count
            return number(value)
    elif isinstance(value, kind):
        return value
    else:
        expected = "True or False, without quotes" if kind is bool else "text"
    raise UserError(f"{key} must be {expected}, not {value!r}.")
