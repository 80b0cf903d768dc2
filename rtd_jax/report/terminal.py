"""What all terminal output shares: users' text stays text, and one scale of colour."""

import logging
import re

from rich.console import Console
from rich.style import Style
from rich.text import Text

# Control characters but for newline and tab, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# Both follow `sys.stdout` and `sys.stderr` as they are when something is printed.
results = Console(markup=False, emoji=False, highlight=False)
messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(text: str) -> str:
    """Spells out the characters that a terminal would obey, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def decimals(value: float, places: int) -> str:
    """So many decimals, unless a small number would lose its digits to them."""
    return f"{value:.3g}" if 0 < abs(value) < 10 ** (2 - places) else f"{value:.{places}f}"


def shade(probability: float) -> Style:
    """From no colour, for a token that looks original, to red, for one that looks replaced."""
    if probability < 0.2:
        return Style()
    fade = round(235 - 150 * probability)
    return Style(color="black", bgcolor=f"rgb(255,{fade},{fade - 30})")


class MessageHandler(logging.Handler):
    """Prints log records to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        label = Text("Warning: ", "yellow") if record.levelno >= logging.WARNING else Text()
        messages.print(Text.assemble(label, plain(record.getMessage())), soft_wrap=True)
