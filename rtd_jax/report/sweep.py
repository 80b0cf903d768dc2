"""The settings that `rtd benchmark --sweep` tried, as a table, and the one to use."""

from collections.abc import Mapping
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Group
from rich.table import Table

from rtd_jax.report.figures import figures


def show_sweep(result: Mapping[str, Any]) -> Group:
    best, table = result["recommended"], Table(box=SIMPLE_HEAD)
    for heading in ("Devices", "Length", "Microbatch", "Tokens/s", "Of peak", "Recipe's hours"):
        table.add_column(heading, justify="right")
    for row in result["sweep"]:
        cells = [str(row[name]) for name in ("devices", "sequence_length", "microbatch_size")]
        if row["fits"]:
            share = f"{row['share_of_peak']:.0%}" if row["share_of_peak"] else ""
            cells += [f"{row['tokens_per_second']:,.0f}", share, f"{row['recipe_hours']:,.2f}"]
        else:
            cells.append("out of memory")
        table.add_row(*cells, style="bold green" if row == best else None)
    advice = (
        f"Fastest at the recipe's length: {best['devices']} device(s), with "
        f"--set hardware.microbatch_size={best['microbatch_size']}"
    )
    own = {name: value for name, value in result.items() if name not in ("sweep", "recommended")}
    return Group(figures(own), table, advice)
