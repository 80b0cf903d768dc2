"""Cuts raw text as a tagger's training sentences were cut, and joins tags into entities.

A unit is the least that an entity can be: a run of letters and digits, one character of a script
without spaces, or one mark of punctuation. A word has one unit or several, as "X-linked" has three.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rtd_jax.checkpoints.metadata import WordRules
from rtd_jax.tasks.metrics import entities, split_tag

Span = tuple[int, int]

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Chinese characters.
_UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U0003ffff]"
)
_UNIT = re.compile(r"[am]+|[upj]m*")
_LEAST_USES = 3


def _kinds(text: str, joiners: str = "") -> str:
    """A letter for each character: alphanumeric, mark, unspaced, joiner, punctuation or space."""

    def kind(character: str) -> str:
        category = unicodedata.category(character)
        if character.isspace() or character in "\u200b\ufeff":
            return " "
        if category[0] == "M" or category == "Cf":
            return "m"
        if category[0] not in "LN":
            return "j" if character in joiners else "p"
        return "u" if _UNSPACED.match(character) else "a"

    return "".join(map(kind, text))


def units(text: str) -> list[Span]:
    return [found.span() for found in _UNIT.finditer(_kinds(text))]


def words(text: str, rules: WordRules) -> list[Span]:
    unspaced = "(?:um*)+" if rules.long_unspaced_words else "um*"
    pattern = rf"[am]+(?:j[am]+)*|{unspaced}|[pj]m*"
    return [found.span() for found in re.finditer(pattern, _kinds(text, rules.joiners))]


def word_rules(training_words: Iterable[str]) -> WordRules:
    joiners: Counter[str] = Counter()
    unspaced: Counter[bool] = Counter()
    for word, count in Counter(training_words).items():
        kinds = _kinds(word)
        for found in re.finditer("(?<=[am])p(?=a)", kinds):
            joiners[word[found.start()]] += count
        if "u" in kinds:
            unspaced[kinds.count("u") > 1] += count
    often = "".join(sorted(mark for mark, count in joiners.items() if count >= _LEAST_USES))
    return WordRules(often, unspaced[True] > 0.1 * unspaced.total())


def find_entities(
    text: str, spans: Sequence[Span], tags: Sequence[str], confidences: Sequence[float]
) -> list[dict[str, Any]]:
    """From a tag and its probability for each unit."""
    tags = list(tags)
    for index in range(1, len(tags)):
        # A word's own tag stands at its first unit, and may say that the entity ends there.
        (before, kind), touches = split_tag(tags[index - 1]), spans[index - 1][1] == spans[index][0]
        if touches and before in ("S", "E") and split_tag(tags[index]) == ("I", kind):
            tags[index - 1] = f"{'B' if before == 'S' else 'I'}-{kind}"
    return [
        {
            "type": kind,
            "text": text[spans[first][0] : spans[last][1]],
            "start": spans[first][0],
            "end": spans[last][1],
            "confidence": sum(confidences[first : last + 1]) / (last + 1 - first),
        }
        for kind, first, last in sorted(entities(tags), key=lambda entity: entity[1])
    ]
