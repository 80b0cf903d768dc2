"""A command's result, as lines of names and values."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from rtd_jax.config.parsing import flatten
from rtd_jax.report.terminal import decimals, plain


def figures(result: Mapping[str, Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", overflow="fold")
    table.add_column(overflow="fold")
    for name, value in flatten(result):
        table.add_row(Text(plain(name)), Text(plain(_spelt(value))))
    return table


def _spelt(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ("\n" if value and isinstance(value[0], dict) else ", ").join(map(_spelt, value))
    if isinstance(value, dict):
        return "  ".join(f"{name} {_spelt(each)}" for name, each in value.items())
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else decimals(value, 4)
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "none" if value is None else str(value)
