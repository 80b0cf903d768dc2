"""A run's held-out figures over time, as a table with bars."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.table import Table
from rich.text import Text

_COLUMNS = {
    "generator_loss": "Generator\nloss",
    "discriminator_loss": "Discriminator\nloss",
    "constant_guess_loss": "Constant\nguess",
}


def curves(lines: Sequence[Mapping[str, Any]]) -> Table:
    table = Table(box=SIMPLE_HEAD, title="On held-out text", title_justify="left")
    for heading in ("Step", *_COLUMNS.values()):
        table.add_column(heading, justify="right")
    table.add_column("Random-swap AUC\n(0.5 is chance)", no_wrap=True)
    for line in lines:
        if line["split"] == "heldout":
            auc = line["random_swap_auc"]
            bar = Text.assemble(f"{auc:.3f} ", ("█" * round(40 * (auc - 0.5)), "green"))
            table.add_row(str(line["step"]), *(f"{line[name]:.3f}" for name in _COLUMNS), bar)
    return table
