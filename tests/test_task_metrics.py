import numpy as np
import pytest
import seqeval.metrics
from hypothesis import given
from hypothesis import strategies as st

from rtd_jax.tasks import metrics

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.mark.parametrize(
    ("truth", "predicted", "classes", "positive", "expected"),
    [
        # 2 true positives, 1 true negative, 1 false positive and 1 false negative
        ([1, 1, 1, 0, 0], [1, 1, 0, 1, 0], 2, 1, (3 / 5, 2 / 3, 1 / 6)),
        ([1, 1, 1, 0, 0], [1, 1, 0, 1, 0], 2, 0, (3 / 5, 1 / 2, 1 / 6)),
        # F1 is 2/3, 1/2, 0 and 0; the fifth class occurs on neither side
        ([0, 0, 1, 1, 2], [0, 1, 1, 3, 3], 5, 1, (2 / 5, 7 / 24, 1 / 4)),
        ([0, 1, 1], [1, 1, 1], 2, 1, (2 / 3, 4 / 5, 0)),
        ([0, 0], [0, 0], 2, 1, (1, 0, 0)),
        ([2], [2], 3, 1, (1, 1, 0)),
        (list(range(30)), list(range(30)), 30, 1, (1, 1, 1)),
    ],
)
def test_classification_scores_are_those_worked_out(truth, predicted, classes, positive, expected):
    scores = metrics.classification_scores(truth, predicted, classes, positive)
    assert scores == pytest.approx(dict(zip(("accuracy", "f1", "matthews"), expected, strict=True)))


def test_correlations_are_numpys_and_tied_values_share_a_rank():
    truth, predicted = [1, 2, 2, 9], [0, 5, 2, 5]
    assert metrics.regression_scores(truth, predicted) == pytest.approx(
        {
            "pearson": np.corrcoef(truth, predicted)[0, 1],
            "spearman": np.corrcoef([1, 2.5, 2.5, 4], [1, 3.5, 2, 3.5])[0, 1],
            "rmse": (26 / 4) ** 0.5,
        }
    )


@pytest.mark.parametrize("sides", [([1, 2, 3], [0.1] * 3), ([2, 2], [1, 3]), ([1], [2])])
def test_a_constant_has_correlation_zero(sides):
    scores = metrics.regression_scores(*sides)
    assert scores["pearson"] == scores["spearman"] == 0


def test_nearly_constant_and_diverged_predictions_are_scored_without_a_word():
    assert metrics.regression_scores([1, 2], [1, 1 + 1e-14])["spearman"] == pytest.approx(1)
    assert np.isnan(metrics.regression_scores([1, 2], [np.nan, np.inf])["rmse"])


TAGS = st.sampled_from(["O", *(f"{place}-{kind}" for place in "BIES" for kind in ("A", "CASE-NO"))])


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=12), min_size=1, max_size=8))
def test_entity_scores_equal_seqevals(sentences):
    truth, predicted = ([[pair[side] for pair in each] for each in sentences] for side in (0, 1))
    for tags in truth:
        expected = seqeval.metrics.sequence_labeling.get_entities(tags)
        assert metrics.entities(tags) == set(expected)
    assert metrics.tagging_scores(truth, predicted) == pytest.approx(
        {
            "f1": seqeval.metrics.f1_score(truth, predicted, zero_division=0),
            "precision": seqeval.metrics.precision_score(truth, predicted, zero_division=0),
            "recall": seqeval.metrics.recall_score(truth, predicted, zero_division=0),
            "accuracy": seqeval.metrics.accuracy_score(truth, predicted),
        }
    )


def test_bilou_marks_the_same_entities_as_iobes():
    assert metrics.entities(["B-A", "L-A", "U-A", "U-B"]) == {("A", 0, 1), ("A", 2, 2), ("B", 3, 3)}


@pytest.mark.parametrize(
    ("answers", "predicted", "expected"),
    [
        (["The Eiffel Tower"], "eiffel  tower!", (1, 1)),
        (["Denver Broncos"], "the Broncos", (0, 2 / 3)),  # precision 1, recall 1/2
        (["red", "dark red wine"], "dark wine", (0, 0.8)),  # the nearer answer counts
        (["go go go"], "go", (0, 0.5)),  # a word counts as often as it is in both
        (["theatre"], "atre", (0, 0)),
        (["1,000"], "1000", (1, 1)),
        (["Paris"], "", (0, 0)),
        ([], "", (1, 1)),
        ([], "Paris", (0, 0)),
    ],
)
def test_answers_are_scored_as_squad_defines(answers, predicted, expected):
    assert metrics.answer_scores(answers, predicted) == pytest.approx(expected)
