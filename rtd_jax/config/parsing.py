"""The edge of configuration: dicts and `--set` texts in, checked and frozen settings out."""

import ast
import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec
from ml_collections import ConfigDict

from rtd_jax.errors import UserError, choose, suggest

Settings = TypeVar("Settings")


def to_config_dict(settings: Any) -> ConfigDict:
    return ConfigDict(dataclasses.asdict(settings)).lock()


def parse_settings(config: ConfigDict | Mapping[str, Any], schema: type[Settings]) -> Settings:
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
    required = _without_none(kind)
    value = value.tolist() if hasattr(value, "tolist") else value  # from NumPy
    if get_origin(required) is tuple:
        values = value if isinstance(value, tuple | list) else [value]
        return tuple(_checked(key, each, get_args(required)[0]) for each in values)
    try:
        # Lax, so that 1e6 is a count. But text is no number, and a number no truth value.
        return msgspec.convert(value, kind, strict=isinstance(value, str) or required is bool)
    except (msgspec.ValidationError, UnicodeError):
        if get_origin(required) is Literal:
            return choose(key, value, dict.fromkeys(get_args(required)))
        plain = {bool: "True or False, without quotes", str: "text"}
        expected = plain.get(required) or get_args(required)[1].description
        raise UserError(f"{key} must be {expected}, not {value!r}.") from None
