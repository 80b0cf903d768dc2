"""The seven steps of one forward pass, as a record and as a table."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rtd_jax.report.terminal import plain, shade


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Labels and probabilities are of being original, as the method is usually taught.

    A masked language model has no steps 3 to 6.
    """

    tokens: list[str]
    # 1. Masking
    selected_positions: list[int]
    masked_tokens: list[str]
    # 2. Generator forward pass, one entry for each selected position
    candidates: list[list[str]]
    candidate_probabilities: list[list[float]]
    generator_losses: list[float]
    # 3. Sampling
    corrupted_tokens: list[str] = field(default_factory=list)
    # 4. Label creation
    labels: list[int] = field(default_factory=list)
    # 5. Discriminator forward pass
    original_probabilities: list[float] = field(default_factory=list)
    # 6. Discriminator loss
    discriminator_losses: list[float] = field(default_factory=list)
    # 7. Combined loss
    reduction: str
    generator_loss: float | None  # a uniform generator has none
    discriminator_loss: float | None = None
    discriminator_weight: float = 0.0
    further_terms: dict[str, tuple[float, float]]  # each one's weight and loss
    loss: float

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        for name, (weight, loss) in fields.pop("further_terms").items():
            fields |= {f"{name}_loss": loss, f"{name}_weight": weight}
        return fields

    def __rich__(self) -> RenderableType:
        tokens = self._token_table() if self.labels else self._masked_text()
        return Group(tokens, self._candidate_table(), self._total())

    def _masked_text(self) -> Text:
        words = (
            Text(plain(token), "bold yellow" if index in self.selected_positions else "")
            for index, token in enumerate(self.masked_tokens)
        )
        return Text.assemble(("  1 Masked  ", "bold"), Text(" ").join(words))

    def _token_table(self) -> Table:
        table = Table("", "Token", "1 Masked", "3 Sampled", "4 Label", box=SIMPLE_HEAD)
        table.add_column("5 P(orig.)", justify="right")
        table.add_column("6 Loss", justify="right")
        for index, token in enumerate(self.tokens):
            selected, original = index in self.selected_positions, self.labels[index]
            probability = self.original_probabilities[index]
            verdict = ("green" if original else "bold red") if selected else "dim"
            table.add_row(
                Text(str(index), "dim"),
                Text(plain(token)),
                Text(plain(self.masked_tokens[index]), "bold yellow" if selected else "dim"),
                Text(plain(self.corrupted_tokens[index]), verdict),
                Text("1 original" if original else "0 replaced", verdict),
                Text.assemble((f"{probability:.3f}", shade(1 - probability))),
                f"{self.discriminator_losses[index]:.3f}",
            )
        return table

    def _candidate_table(self) -> Table:
        table = Table("", "Token", "2 The generator's top candidates", "Loss", box=SIMPLE_HEAD)
        for slot, index in enumerate(self.selected_positions):
            styles = {self.corrupted_tokens[index]: "bold red"} if self.labels else {}
            styles[self.tokens[index]] = "green"
            guesses = zip(self.candidates[slot], self.candidate_probabilities[slot], strict=True)
            table.add_row(
                Text(str(index), "dim"),
                Text(plain(self.tokens[index])),
                Text("  ").join(
                    Text(f"{plain(token)} {p:.2f}", styles.get(token, "")) for token, p in guesses
                ),
                f"{self.generator_losses[slot]:.3f}",
            )
        return table

    def _total(self) -> Text:
        terms = [] if self.generator_loss is None else [f"generator {self.generator_loss:.6f}"]
        if self.discriminator_loss is not None:
            terms.append(
                f"{self.discriminator_weight:g} × discriminator {self.discriminator_loss:.6f}"
            )
        for name, (weight, loss) in self.further_terms.items():
            if weight:
                terms.append(f"{weight:g} × {name.replace('_', ' ')} {loss:.6f}")
        return Text.assemble(
            (f"  7 Combined loss, from {self.reduction}s over tokens\n", "bold"),
            f"    {' + '.join(terms)}\n    = ",
            (f"{self.loss:.6f}", "bold"),
        )
