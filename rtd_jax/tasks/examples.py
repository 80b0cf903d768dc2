"""A task's examples as they are read, and their labels, however these are spelled."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rtd_jax.data.reading import Origin
from rtd_jax.data.reading.table import fold
from rtd_jax.errors import UserError, suggest

log = logging.getLogger(__name__)

# What spreadsheets, data frames and databases write in place of a value.
_MISSING = re.compile(r"|NaN|<NA>|\\N|#(?i:N/A|NV|N/D|[A-Z/0]+[!?])")
_MAYBE_MISSING = ("na", "n/a", "nan", "null", "none", "?")  # these can also be meant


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


def is_missing(cell: Any) -> bool:
    if isinstance(cell, float):
        return not math.isfinite(cell)
    return cell is None or (isinstance(cell, str) and bool(_MISSING.fullmatch(cell)))


def spell_label(cell: Any, origin: Origin) -> str:
    """A label as text, from a table's cell or a JSON value."""
    if is_missing(cell):
        found = f": {cell!r} marks a missing value" if cell else ""
        raise UserError(f"{origin} has no label{found}. Give it one, or remove it.")
    if isinstance(cell, list | dict):
        raise UserError(f"{origin}: the label is {repr(cell)[:40]}. Give one word or one number.")
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


@lru_cache(maxsize=2**16)
def label_key(label: str) -> str:
    """What all spellings of a label share. Spreadsheets and data frames turn 1 into 1.0."""
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", fold(label))


def distinct_labels(spellings: Iterable[str]) -> tuple[str, ...]:
    """The labels in order, each in its commonest spelling."""
    groups = defaultdict(list)
    for label, _ in Counter(spellings).most_common():
        groups[label_key(label)].append(label)
    for group in groups.values():
        if len(group) > 1:
            log.warning("%s are taken to be one label.", " and ".join(map(repr, group)))
    numeric = all(re.fullmatch(r"-?\d+", key) for key in groups)
    return tuple(groups[key][0] for key in (sorted(groups, key=int) if numeric else sorted(groups)))


def warn_of_odd_labels(examples: Sequence[Example]) -> None:
    """Each would otherwise become a class of its own, unnoticed."""
    origins = {each.target: each.origin for each in reversed(examples)}
    keys = set(map(label_key, origins))
    for label, origin in reversed(origins.items()):
        parts = [part for part in re.split(r"[][\s,;|'\"]+", label) if part]
        alone = [label_key(part) in keys for part in set(parts)]
        if len(alone) > 1 and (all(alone) or (any(alone) and re.search(r"[,;|]\S", label))):
            log.warning(
                f"{origin} has {label!r}, which joins other labels, so this looks multi-label. "
                "Classification gives one label to a text, and takes each combination for a class."
            )
            break
    for label, origin in origins.items():
        if fold(label) in _MAYBE_MISSING:
            log.warning(
                f"{origin} has {label!r}, which is learned as a label. If it marks a missing "
                "value, remove those rows."
            )


def unknown_label(label: str, origin: Origin, labels: Sequence[str]) -> UserError:
    hint = suggest(label, labels[:50])
    return UserError(
        f"{origin} has the label {label!r}, which the training data does not have. {hint} "
        "Correct it, or add training examples that have it."
    )
