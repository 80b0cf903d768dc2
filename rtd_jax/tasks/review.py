"""Where a model goes wrong: scores for each label, what it confuses, and its worst errors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rtd_jax.tasks.examples import Example

# What was expected and what was predicted. None is a label or an entity that is not there.
Pair = tuple[str | None, str | None]

_WORST, _LONGEST_TEXT = 20, 400


class Review(NamedTuple):
    """One prediction, held against its target."""

    expected: str
    predicted: str
    badness: float  # 0 if it is right
    pairs: Sequence[Pair] = ()


def label_scores(pairs: Sequence[Pair]) -> dict[str, dict[str, Any]]:
    hits = Counter(expected for expected, predicted in pairs if expected == predicted)
    have, given = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    return {
        label: {
            "precision": hits[label] / max(given[label], 1),
            "recall": hits[label] / max(have[label], 1),
            "f1": 2 * hits[label] / (have[label] + given[label]),
            "support": have[label],
        }
        for label in sorted(label for label in have.keys() | given.keys() if label is not None)
    }


def analysis(examples: Iterable[Example], reviews: Sequence[Review]) -> dict[str, Any]:
    pairs = [pair for review in reviews for pair in review.pairs]
    worst = sorted(zip(reviews, examples, strict=True), key=lambda each: -each[0].badness)[:_WORST]
    return {
        "per_label": label_scores(pairs),
        "confusion": [
            {"expected": expected, "predicted": predicted, "count": count}
            for (expected, predicted), count in Counter(pairs).most_common()
        ],
        "worst_errors": [
            {
                "line": example.origin.line,
                "text": " ".join(example.texts)[:_LONGEST_TEXT],
                "expected": review.expected,
                "predicted": review.predicted,
            }
            for review, example in worst
            if review.badness
        ],
    }
