"""A task's examples as they are read, and their labels, however these are spelled."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from rtd_jax.data.reading import Origin
from rtd_jax.errors import UserError, suggest
from rtd_jax.tasks.cells import label_key

log = logging.getLogger(__name__)

_MISSING_MARKS = ("na", "n/a", "nan", "null", "?")

Prediction = dict[str, Any]


class Example(NamedTuple):
    origin: Origin
    texts: tuple[str, ...]  # a text, a pair, a question and its context, or a sentence's words
    target: Any = None  # a label, a number, a tag for each word, or `Answers`; None if unknown
    id: str | None = None
    raw: str | None = None  # the text that a tagger's words were cut from, as it was given


class Answers(NamedTuple):
    """What a question's answer is. An unanswerable question has no text and no span."""

    texts: tuple[str, ...]  # any of them is right
    span: tuple[int, int] | None  # the characters of the context that training points at


class Labels(tuple[str, ...]):
    """A task's labels, in the order of its head's logits."""

    def class_of(self, label: str) -> int | None:
        return self._classes.get(label_key(label))

    def spelled(self, label: str) -> str:
        """As the training data spells it, if that has it."""
        index = self.class_of(label)
        return label if index is None else self[index]

    @cached_property
    def _classes(self) -> dict[str, int]:
        return {label_key(label): index for index, label in enumerate(self)}


def distinct_labels(spellings: Iterable[str]) -> Labels:
    """The labels in order, each in its commonest spelling."""
    groups = defaultdict(list)
    for label, _ in Counter(spellings).most_common():
        groups[label_key(label)].append(label)
    for group in groups.values():
        if len(group) > 1:
            log.warning("%s are taken to be one label.", " and ".join(map(repr, group)))
    numeric = all(re.fullmatch(r"-?\d+", key) for key in groups)
    return Labels(groups[key][0] for key in sorted(groups, key=int if numeric else str))


def refuse_missing_marks(origins: Mapping[str, Origin], others: Iterable[str] = ()) -> None:
    """`none` is a usual class, so it marks a missing value only among numbers."""
    numbered = all(key.isdecimal() for key in set(map(label_key, [*origins, *others])) - {"none"})
    for label, origin in origins.items():
        if (key := label_key(label)) in _MISSING_MARKS or (key == "none" and numbered):
            raise UserError(
                f"{origin} has the label {label!r}, which usually marks a missing value. Remove "
                "those rows or, if it is a class, give it another name."
            )


def refuse_joined_labels(origins: Mapping[str, Origin], others: Iterable[str] = ()) -> None:
    """Each combination would become a class of its own. A name may still hold a comma."""
    keys = set(map(label_key, [*origins, *others]))
    for label, origin in origins.items():
        if label.startswith("{") and label.endswith("}"):
            raise UserError(f"{origin}: the label is {label!r:.40}. Give one word or one number.")
        parts = set(filter(None, re.split(r"[][{}'\"]|\s*[,;|]\s*", label_key(label))))
        known = [part in keys for part in parts]
        tight = re.search(r"[,;|]\S", label) and any(known)
        if len(parts) > 1 and (all(known) or tight or all(map(str.isdecimal, parts))):
            raise UserError(
                f"{origin} has {label!r}, which joins several labels, and classification gives a "
                "text one. Use --task multilabel or, if it is one class, give it another name."
            )


def report_unseen(uses: Iterable[tuple[Origin, str]], labels: Labels) -> None:
    """Labels that training lacks count as misses. If it lacks all, they are named another way."""
    unseen: dict[str, Origin] = {}
    any_known = False
    for origin, label in uses:
        if labels.class_of(label) is None:
            unseen.setdefault(label, origin)
        else:
            any_known = True
    for label, origin in list(unseen.items())[:5]:
        if not any_known:
            raise unknown_label(label, origin, labels)
        log.warning(
            f"{origin} has the label {label!r}, which the training data does not have. "
            "It cannot be predicted, and counts as a miss."
        )


def unknown_label(label: str, origin: Origin, labels: Sequence[str]) -> UserError:
    hint = suggest(label, labels[:50])
    return UserError(
        f"{origin} has the label {label!r}, which the training data does not have. {hint} "
        "Correct it, or add training examples that have it."
    )
