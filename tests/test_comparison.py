"""Baselines, paired intervals, and the table and verdict that are made of them."""

import json
import math
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import seqeval.metrics
from runs import TESTS
from scipy import stats
from sklearn import metrics
from task_files import bare_task, examples_of, read, write

from rtd_jax.checkpoints.metadata import Pooling, Teacher
from rtd_jax.checkpoints.outcomes import (
    Evidence,
    Outcomes,
    read_comparison,
    read_evidence,
    write_evidence,
)
from rtd_jax.checkpoints.workdir import read_record, write_record
from rtd_jax.data.reading import Origin
from rtd_jax.report.model_card import Description, Provenance, model_card
from rtd_jax.runs.comparison import compare
from rtd_jax.runs.report import keep_comparison
from rtd_jax.runs.task_evidence import outcomes_of
from rtd_jax.storage.folder import Folder
from rtd_jax.tasks import bootstrap
from rtd_jax.tasks.baselines import fit_baseline
from rtd_jax.tasks.examples import Answers, Example
from rtd_jax.tasks.retrieval import DOCUMENT, PAIR

STORED = TESTS / "fixtures/outcomes-v1"
HERE, N = Origin("file", 1), 60


def example(target, *texts):
    return Example(HERE, texts or ("text",), target)


def labelled(labels):
    return lambda n: example(labels[n]), lambda n: {"label": labels[n]}


def as_set(flags):
    return [label for label, flag in zip("abc", flags, strict=True) if flag]


TAGS = np.array(["O", "B-X", "I-X"])
TAGGED = (lambda n: example([(HERE, x) for x in TAGS[n]]), lambda n: {"tags": list(TAGS[n])})
# A task, the numbers that stand for an example, how it and a prediction are made, and the score.
CASES = {
    "macro F1": (
        bare_task("classification", 8, labels="cab"), 3, (), *labelled("abc"),
        lambda *x: metrics.f1_score(*x, average="macro"),
    ),
    "F1 of one": (
        bare_task("classification", 8, labels="ab", positive_label="a"), 2, (), *labelled("ab"),
        lambda *x: metrics.f1_score(*x, pos_label=0),
    ),
    "accuracy": (
        bare_task("classification", 8, labels="ab"), 2, (), *labelled("ab"), metrics.accuracy_score
    ),
    "matthews": (
        bare_task("cola", 8, labels="01"), 2, (), *labelled("01"), metrics.matthews_corrcoef
    ),
    "micro F1": (
        bare_task("multilabel", 8, labels="abc"), 2, (3,),
        lambda n: example(as_set(n)), lambda n: {"labels": as_set(n)},
        lambda *x: metrics.f1_score(*x, average="micro"),
    ),
    "spearman": (
        bare_task("regression", 8), 9, (), example, lambda n: {"value": n},
        lambda *x: stats.spearmanr(*x).statistic,
    ),
    "entities": (
        bare_task("tagging", 8, labels=TAGS.tolist()), 3, (4,), *TAGGED,
        lambda *x: seqeval.metrics.f1_score(*(TAGS[side].tolist() for side in x)),
    ),
    "tags": (
        bare_task("tagging", 8, labels=[*TAGS.tolist(), "NOUN"]), 3, (4,), *TAGGED,
        lambda *x: metrics.accuracy_score(*map(np.ravel, x)),
    ),
    "answers": (
        bare_task("qa", 8), 3, (), lambda n: example(Answers((f"w{n}",), None)),
        lambda n: {"answer": f"w{n}"}, metrics.accuracy_score,
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_an_interval_is_scipys_with_the_usual_librarys_score(case, monkeypatch):
    """With the same seed both draw the same examples, so they must agree to the last digits."""
    task, kinds, shape, make, predict, score = CASES[case]
    monkeypatch.setattr(bootstrap, "_RESAMPLES", 100)
    random = np.random.default_rng(1)
    truth, *noise = random.integers(kinds, size=(3, N, *shape))
    runs = [np.where(random.random(truth.shape) < 0.6, truth, each) for each in noise]
    ours, theirs = (
        [task.scorer.outcomes(list(map(make, truth)), list(map(predict, run)))] for run in runs
    )
    assert bootstrap.score_of(ours) == pytest.approx(score(truth, runs[0]))
    expected = stats.bootstrap(
        [np.arange(N)],
        lambda at: score(truth[at], runs[0][at]) - score(truth[at], runs[1][at]),
        n_resamples=100,
        vectorized=False,
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    found = bootstrap.interval(bootstrap.resampled(ours), bootstrap.resampled(theirs))
    assert found == pytest.approx(list(expected.confidence_interval))


def baseline_score(task, training, held_out):
    _, predict = fit_baseline(task.scorer, training, held_out)
    outcomes = task.scorer.outcomes(held_out, predict(held_out))
    score = task.scorer.score(held_out, predict(held_out))[outcomes.score]
    assert bootstrap.score_of([outcomes]) == pytest.approx(score)
    return score


def chinese(random, count):
    return "".join(map(chr, random.integers(0x4E00, 0x4F00, count)))


@pytest.mark.parametrize("name", ["classification", "multilabel", "regression"])
def test_tf_idf_finds_the_telling_word_in_a_script_without_spaces(name):
    random, words = np.random.default_rng(0), ["高兴", "难过", "生气"]
    targets = {
        "classification": "abc",
        "multilabel": [[], ["a"], ["b", "c"]],
        "regression": [0, 1, 2],
    }
    examples = [
        example(targets[name][n % 3], chinese(random, 3) + words[n % 3] + chinese(random, 3))
        for n in range(90)
    ]
    assert baseline_score(bare_task(name, 8, labels="abc"), examples[:60], examples[60:]) > 0.94


@pytest.mark.parametrize(("name", "targets"), [("classification", "ab"), ("regression", [0, 1])])
def test_tf_idf_sees_what_a_pair_shares(name, targets):
    """Neither text alone says anything. With tied targets, Spearman's score is at most 0.866."""
    random = np.random.default_rng(0)
    texts = [chinese(random, 8) for _ in range(90)]
    examples = [
        example(targets[n % 2], text, text[4:] * (n % 2) + chinese(random, 8 - 4 * (n % 2)))
        for n, text in enumerate(texts)
    ]
    assert baseline_score(bare_task(name, 8, labels="ab"), examples[:60], examples[60:]) > 0.85


def test_a_word_gets_its_commonest_tag_and_an_unknown_one_that_of_most_words():
    def sentence(text):
        words, tags = zip(*(pair.split("/") for pair in text.split()), strict=True)
        return example([(HERE, tag) for tag in tags], *words)

    training = [sentence("the/DET the/DET the/DET run/VERB run/VERB run/NOUN cat/NOUN dog/NOUN")]
    task = bare_task("tagging", 8, labels=["DET", "NOUN", "VERB"])
    assert baseline_score(task, training, [sentence("The/DET fox/NOUN run/VERB run/NOUN")]) == 0.75


def test_bm25_ranks_as_its_formula_does():
    random, words = np.random.default_rng(0), [f"w{n}" for n in range(30)]
    documents = [list(random.choice(words, 5 + n)) for n in range(20)]
    queries = [list(random.choice(document, 3)) for document in documents]
    holders = Counter(word for document in documents for word in set(document))

    def bm25(query, document):
        damping = 1.2 * (0.25 + 0.75 * len(document) / 14.5)
        return sum(
            math.log(1 + (20 - holders[word] + 0.5) / (holders[word] + 0.5))
            * document.count(word)
            / (document.count(word) + damping)
            for word in query
        )

    table = [[bm25(query, document) for document in documents] for query in queries]
    examples = [example(PAIR, *map(" ".join, x)) for x in zip(queries, documents, strict=True)]
    task = bare_task("embedding", 8, pooling=Pooling("mean", True))
    expected = metrics.ndcg_score(np.eye(20), table, k=10)
    assert 0.3 < expected < 0.95 and baseline_score(task, [], examples) == pytest.approx(expected)
    assert fit_baseline(task.scorer, [], examples)[1]([example(DOCUMENT)]) is None


def right(count, fingerprint="same", total=100):
    """The outcomes of a model that gets the first so many examples right."""
    return Outcomes("f1", "ratio", [(int(n < count), 1) for n in range(total)], None, fingerprint)


@pytest.fixture
def run(tmp_path):
    """Makes a workdir whose model and baseline got so many right, on validation and on test."""

    def seeds(split):
        return [split] if isinstance(split, Outcomes) else list(map(right, np.ravel(split)))

    def evidence(name, *splits):
        found = dict(zip(("validation", "test"), map(seeds, splits), strict=False))
        return Evidence(name, 4_400_000, [1.5], found)

    def make(name, *splits, baseline=(10, 10), **changes):
        folder = Folder(shutil.copytree(STORED / "run", tmp_path / name))
        rival = evidence("TF-IDF", *baseline[: len(splits)])
        changes |= {"model": evidence("this model", *splits), "baseline": rival}
        write_evidence(folder, replace(read_evidence(folder), **changes))
        return folder

    return make


@pytest.mark.parametrize(
    ("download", "taught", "baseline", "verdict"),
    [
        (
            (50, 50), (60, 70), (10, 10),
            "The gain is more than noise: on the test file, taught, the best on validation, is "
            "0.200 ahead of download and is 0.600 ahead of TF-IDF.",
        ),
        ((50, 50), (60, 70), (10, 90), "The baseline wins: on the test file, taught"),
        ((50, 50), (60, 70), (10, 71), "0.010 behind TF-IDF (within noise)."),
        ((50, 50), (60, 70), (10, 69), "The lead on the baseline may be noise"),
        ((50, 50), (60, 51), (10, 10), "The gain may be noise"),
        ((50, 50), ([60] * 3, [48, 70, 72]), (10, 10), "The gain may be noise"),
        ((50, 50), ([60] * 3, [68, 70, 72]), (10, 10), "The gain is more than noise"),
        ((50, 50), (60, 30), (10, 10), "The test file disagrees with validation"),
        ((50, 50), (40, 90), (10, 10), "download, the best on validation, is 0.400 behind taught"),
        ((50, 50), (50, 50), (10, 10), "Nothing improved on the reference"),
        ((50,), (70,), (10,), "that file also chose the model"),
    ],
)  # fmt: skip
def test_the_verdict_says_what_the_examples_show(run, download, taught, baseline, verdict):
    runs = {"download": run("a", *download, baseline=baseline), "taught": run("b", *taught)}
    assert verdict in compare(runs)["verdict"]


def test_the_teacher_is_shown_but_never_chosen(run):
    runs = {"download": run("a", 50, 50), "taught": run("b", 60, 70)}
    record = read_record(runs["taught"])
    scores = {"validation": {"f1": 0.85}, "test": {"f1": 0.95}}
    notes = replace(record.notes, teacher=Teacher("some/big", None, 7, 1, "", scores))
    write_record(runs["taught"], replace(record, notes=notes))
    as_it_came = compare(runs)["teacher"]
    assert (as_it_came["name"], as_it_came["test"], as_it_came["parameters"]) == ("big", 0.95, 7)
    run("b/teacher", 90, 90)
    found = compare(runs, {"taught": 9})
    assert (found["chosen"], found["teacher"]["test"]) == ("taught", 0.9)
    assert [each["minutes"] for each in found["candidates"]] == [1.5, 9]
    # The gain is 20 examples of 100, so it is binomial.
    binomial = np.array(stats.binom.interval(0.95, 100, 0.2)) / 100
    assert found["candidates"][1]["interval"] == pytest.approx(binomial, abs=0.011)


def test_runs_are_compared_only_on_held_out_examples_that_they_share(run):
    first, other_test = run("a", 50, 50), run("b", 60, right(99, "other"))
    found = compare({"a": first, "b": other_test})
    assert found["split"] == "validation" and "test" not in found["candidates"][1]
    found = compare({"a": first, "b": other_test, "c": run("c", right(99, "other"), 70)})
    assert [each["name"] for each in found["candidates"]] == ["a", "c"]
    assert "validation" not in found["candidates"][1] and found["notes"][0].startswith("b is not")

    flattered = run("d", 99, flatters=True)
    assert compare({"a": first, "d": flattered})["chosen"] == "a"
    assert "no verdict" in compare({"d": flattered})["verdict"]
    assert "no verdict" in compare({"e": run("e", right(19, total=19))})["verdict"]


def test_runs_without_outcomes_for_their_model_are_named_and_still_shown(run, rtd, tmp_path):
    older, stale = TESTS / "fixtures/workdir-v2/finetuned", run("stale", 99, 99, steps=(1, 1))
    out = tmp_path / "page.html"
    found = json.loads(rtd("report", older, run("a", 50, 50), stale, "--out", out, "--json")[1])
    assert found["runs"] == ["finetuned", "a", "stale"]
    assert [note.split()[0] for note in found["comparison"]["notes"]] == ["finetuned", "stale"]
    status, shown, _ = rtd("report", older, stale, "--out", out, "--json")
    assert status == 0 and "comparison" not in json.loads(shown)


def test_names_stay_text_in_terminal_report_and_card(run, rtd, tmp_path):
    name = "<i>[red]|*x*\x1b"
    first, second = run("a", 50, 50), run(name, 60, 70)
    shown = rtd("report", first, second, "--out", tmp_path / "page.html")[1]
    assert "<i>[red]|*x*\\x1b" in shown and "\x1b" not in shown

    keep_comparison(first, compare({"a": first, name: second}))
    page = first.read("report.html")
    assert "<td><bdi>&lt;i&gt;[red]|*x*\\x1b (chosen)" in page and "<i>[red]" not in page
    provenance = Provenance("Fine-tuned", 1, {}, {}, False, False, {}, read_comparison(first))
    card = model_card(Description("A", "bert", "x", "", [], None, []), provenance)
    assert r"| \<i\>\[red\]\|\*x\*\\x1b (chosen) | 4.4M | 1.5 | 0.600 | 0.700 | +0.200 (" in card


def test_stored_outcomes_give_the_stored_comparison_and_match_their_examples(tmp_path):
    folder = Folder(STORED / "run")
    stored, found = read_comparison(folder), compare({"this model": folder})
    for key in ("validation", "test", "difference"):
        assert found["baseline"][key] == pytest.approx(stored["baseline"][key])

    rows = [line.split(",") for line in (STORED / "test.csv").read_text().splitlines()[:0:-1]]
    resaved = write(tmp_path, "other.json", [{"text": a, "label": b} for a, b in rows])
    data, [kept] = read("classification", resaved), read_evidence(folder).model.splits["test"]
    examples, said = examples_of(data), [{"label": "good"}] * len(rows)
    again = outcomes_of(data.task, examples, said)
    assert again.fingerprint == kept.fingerprint
    assert [pair[0] for pair in again.pairs] == [pair[0] for pair in kept.pairs]
    examples[0] = examples[0]._replace(target="other")
    assert outcomes_of(data.task, examples, said).fingerprint != kept.fingerprint
