import numpy as np
import pytest
import seqeval.metrics
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rtd_jax.tasks import metrics


@pytest.mark.parametrize(("classes", "used"), [(2, 2), (3, 3), (7, 5)])
def test_classification_scores_equal_scikit_learns(classes, used):
    random = np.random.default_rng(classes)
    truth = random.integers(0, used, 200)
    predicted = np.where(random.random(200) < 0.4, truth, random.integers(0, used, 200))
    average = "binary" if classes == 2 else "macro"
    assert metrics.classification_scores(truth, predicted, classes) == pytest.approx(
        {
            "accuracy": sklearn.metrics.accuracy_score(truth, predicted),
            "f1": sklearn.metrics.f1_score(truth, predicted, average=average),
            "matthews": sklearn.metrics.matthews_corrcoef(truth, predicted),
        }
    )


def test_correlations_equal_scipys_with_ties():
    random = np.random.default_rng(0)
    truth = random.integers(0, 6, 300)
    predicted = (truth + random.normal(0, 2, 300)).round(1)
    assert metrics.regression_scores(truth, predicted) == pytest.approx(
        {
            "pearson": stats.pearsonr(truth, predicted).statistic,
            "spearman": stats.spearmanr(truth, predicted).statistic,
            "rmse": sklearn.metrics.root_mean_squared_error(truth, predicted),
        }
    )


def test_a_constant_prediction_has_correlation_zero():
    assert metrics.classification_scores([0, 1, 1], [1, 1, 1], 2)["matthews"] == 0
    assert metrics.regression_scores([1, 2, 3], [0.1, 0.1, 0.1])["pearson"] == 0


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
