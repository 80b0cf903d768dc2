"""Cuts documents into passages, by a rule that looks at their text alone."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LONGEST = 2**14

_UP_TO_LAST_GAP = re.compile(r".*\S(?=[ \t\n])", re.DOTALL)


class Passage(NamedTuple):
    """A stretch of a document. Joined with nothing between them, its passages give it back."""

    text: str
    last: bool


# A stretch of any length, and whether its document ends there. Only the last may end in a space.
Fragment = tuple[str, bool]


def cut_passages(fragments: Iterable[Fragment]) -> Iterator[Passage]:
    """Strips, tidies and cuts each document, and drops those that are empty."""
    held = ""
    for fragment, last in fragments:
        text = _tidy(held + fragment if held else fragment.lstrip())
        if last:
            text = text.rstrip()
        # The next fragment may open with an accent for this one's last letter, so cuts stay back.
        keep = LONGEST if last else 2 * LONGEST
        start = 0
        while len(text) - start > keep:
            end = _cut(text, start)
            yield Passage(text[start:end], False)
            start = end
        held = text[start:]
        if last and held:
            yield Passage(held, True)
            held = ""


def _tidy(text: str) -> str:
    """Removes what people cannot see, and so save in many ways: decomposed accents, end spaces."""
    return "\n".join([unicodedata.normalize("NFC", line.rstrip()) for line in text.split("\n")])


def _cut(text: str, start: int) -> int:
    end = start + LONGEST
    if words := _UP_TO_LAST_GAP.match(text, start, end + 1):
        return words.end()
    letters = (at for at in range(end, end - 32, -1) if unicodedata.category(text[at])[0] != "M")
    return next(letters, end)
