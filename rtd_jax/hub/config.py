"""Checked values from the config.json of transformers."""

import json
import math
from typing import Any

from rtd_jax.errors import UserError

HubConfig = dict[str, Any]


def number(config: HubConfig, name: str, default: Any) -> Any:
    """A count or a real number, as `default` is."""
    value = config.get(name, default)
    if isinstance(default, int):
        if type(value) is not int or value < 1:
            raise UserError(f"{name} is {json.dumps(value)}. It must be a whole number above 0.")
    elif type(value) not in (int, float) or not 0 <= value < math.inf:
        raise UserError(f"{name} is {json.dumps(value)}. It must be a number of 0 or more.")
    return type(default)(value)


def require(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        choices = " or ".join(json.dumps(choice) for choice in allowed if choice is not None)
        remedy = f"Only {choices} is supported." if choices else "That is not supported."
        raise UserError(f"{name} is {json.dumps(value)}. {remedy}")
