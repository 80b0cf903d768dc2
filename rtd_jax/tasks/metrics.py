"""Scores of predictions, as fractions. A correlation with a constant counts as 0.

scikit-learn and SciPy take seconds to import, so each is imported where it is called.
"""

import re
import string
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from rtd_jax.data.reading.decoding import nfc

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PLACE_FIRST = re.compile(r"(?P<place>[BIESLUMW]|[bieslumw](?=[-_]))([-_](?P<kind>.*))?")
_PLACE_LAST = re.compile(r"(?P<kind>.+)[-_](?P<place>[BIESLUMW])")


def classification_scores(
    truth: Sequence[int], predicted: Sequence[int], classes: int, positive: int = 1
) -> dict[str, float]:
    """`f1` is the positive class's, of two, or else the mean over the classes that occur."""
    from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

    labels = [positive] if classes == 2 else None
    # It warns of a single class, of one that never occurs, and of many classes in a small file.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return {
            "accuracy": float(accuracy_score(truth, predicted)),
            "f1": float(f1_score(truth, predicted, labels=labels, average="macro")),
            "matthews": float(matthews_corrcoef(truth, predicted)),
        }


def regression_scores(truth: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    from scipy import stats

    true, said = np.asarray(truth, float), np.asarray(predicted, float)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # nearly constant
        constant = np.ptp(true) == 0 or np.ptp(said) == 0
        return {
            "pearson": 0.0 if constant else float(stats.pearsonr(true, said).statistic),
            "spearman": 0.0 if constant else float(stats.spearmanr(true, said).statistic),
            # scikit-learn's raises on the NaN of a run that has diverged, which the loop explains.
            "rmse": float(np.sqrt(np.mean((true - said) ** 2))),
        }


@lru_cache(maxsize=2**12)
def split_tag(tag: str) -> tuple[str, str]:
    """A tag's place in its entity, and the entity's type: `B-CASE-NO` gives `B` and `CASE-NO`.

    The place may also follow the type. BILOU, BMES and BMEWO are read as IOBES. The place is empty
    for a tag of no such scheme.
    """
    if tag in ("O", "o"):
        return "O", ""
    found = _PLACE_FIRST.fullmatch(tag) or _PLACE_LAST.fullmatch(tag)
    if not found:
        return "", tag
    place = found["place"].upper()
    return {"L": "E", "U": "S", "W": "S", "M": "I"}.get(place, place), found["kind"] or ""


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The type, first word and last word of each entity. As in CoNLL, a stray `I` opens one."""
    found: list[tuple[str, int, int]] = []
    unfinished = None  # the type of the entity that the word before left open
    for index, (place, kind) in enumerate(map(split_tag, tags)):
        if place in ("I", "E") and kind == unfinished:
            found[-1] = kind, found[-1][1], index
        elif place != "O":
            found.append((kind, index, index))
        unfinished = kind if place in ("B", "I") else None
    return set(found)


def tagging_scores(
    truth: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]
) -> dict[str, float]:
    """`accuracy` is over words. The others are over entities, which must match exactly."""
    hits = have = given = right = words = 0
    for true_tags, said_tags in zip(truth, predicted, strict=True):
        true, said = entities(true_tags), entities(said_tags)
        hits, have, given = hits + len(true & said), have + len(true), given + len(said)
        right += sum(a == b for a, b in zip(true_tags, said_tags, strict=True))
        words += len(true_tags)
    return {
        "f1": _ratio(2 * hits, have + given),
        "precision": _ratio(hits, given),
        "recall": _ratio(hits, have),
        "accuracy": _ratio(right, words),
    }


def answer_words(answer: str) -> list[str]:
    """The words that SQuAD compares: in lower case, with no ASCII punctuation and no articles."""
    return re.sub(r"\b(an?|the)\b", " ", nfc(answer).lower().translate(_PUNCTUATION)).split()


def answer_scores(answers: Sequence[str], predicted: str) -> tuple[float, float]:
    """Exact match and word F1, each against the nearest answer. With no answer, "" is right."""
    said = answer_words(predicted)
    truths = [words for words in map(answer_words, answers) if words]
    if not truths:
        return float(not said), float(not said)
    overlaps = [
        (Counter(true) & Counter(said)).total() / (len(true) + len(said)) for true in truths
    ]
    return float(said in truths), 2 * max(overlaps)


def ranking_scores(queries: Sequence[Sequence[tuple[float, float]]]) -> dict[str, float]:
    """Each query has the rank, from 1, and the gain of each of its relevant documents."""

    def dcg(found: Iterable[tuple[float, float]]) -> float:
        return sum(gain / np.log2(1 + rank) for rank, gain in found if rank <= 10)

    def scores(found: Sequence[tuple[float, float]]) -> dict[str, float]:
        ranks, gains = np.array(found or [(np.inf, 1)]).T  # with nothing to find, all scores are 0
        return {
            "ndcg_at_10": dcg(found) / dcg(enumerate(sorted(gains, reverse=True), 1)),
            "recall_at_1": np.mean(ranks <= 1),
            "recall_at_10": np.mean(ranks <= 10),
            "mrr_at_10": (ranks.min() <= 10) / ranks.min(),
        }

    each = list(map(scores, queries))
    return {name: float(np.mean([query[name] for query in each])) for name in each[0]}


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else 0.0
