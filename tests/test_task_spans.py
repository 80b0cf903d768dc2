import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from task_files import (
    bare_task,
    cases_of,
    examples_of,
    perfect_outputs,
    read,
    squad,
    write,
)

from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Answers, Example

CONTEXT = "Rene\u0301e lives in Rome."  # the decomposed accent counts as a character
PARAGRAPH = {"context": CONTEXT, "qas": [{"question": "Where?", "qid": "q", "answers": ["rome"]}]}
PARAGRAPH["qas"][0]["detected_answers"] = [{"text": "rome", "char_spans": [[16, 19]]}]
FLAT = {
    "question": "Where?",
    "context": CONTEXT,
    "answers": {"text": ["Rome"], "answer_start": [16]},
}


def answers(data):
    return [
        data.task.head.decode(case, perfect_outputs(data.task, case)) for case in cases_of(data)
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("squad.json", squad((CONTEXT, ("Where?", "Rome")))),
        ("mrqa.jsonl", '{"header": {"dataset": "a"}}\n' + json.dumps(PARAGRAPH)),
        ("bare.jsonl", json.dumps(PARAGRAPH)),
        ("flat.jsonl", json.dumps(FLAT)),
        ("frame.json", FLAT | {"answers": [{"text": "ROME", "answer_start": 16.0}]}),
        ("composed.json", FLAT | {"answers": [{"text": "Rome ", "answer_start": "15"}]}),
    ],
)
def test_each_format_points_at_the_same_answer(tmp_path, name, content):
    data = read("qa", write(tmp_path, name, content))
    assert answers(data) == [{"answer": "Rome", "start": 16, "end": 20}]
    assert data.task.scorer.score(examples_of(data), answers(data)) == {"exact_match": 1, "f1": 1}
    assert data.task.spec.no_answer_threshold is None


@given(st.integers(0, 60), st.integers(0, 60), st.integers(16, 40))
def test_an_answer_anywhere_in_a_long_context_is_found(before, after, length):
    context = "film " * before + "Anna in Rome" + " plot" * after
    truth = Answers(("Anna in Rome",), (5 * before, 5 * before + 12))
    task = bare_task("qa", length, no_answer_threshold=0.0)
    (case,) = task.head.encode([Example(None, ("Where was", context), truth)])
    assert all(len(piece.tokens) <= length for piece in case.pieces)
    assert not case.truncated
    assert task.head.decode(case, perfect_outputs(task, case))["answer"] == "Anna in Rome"


@given(st.integers(0, 2**32))
def test_the_span_is_the_best_of_those_that_are_allowed(seed):
    task = bare_task("qa", 32, max_answer_tokens=3)
    (case,) = task.head.encode([Example(None, ("Where", "a b c d e f g h"))])
    logits = np.random.default_rng(seed).normal(size=(12, 2))
    spans = [(first, last) for first in range(8) for last in range(first, min(first + 3, 8))]
    first, last = max(spans, key=lambda span: logits[3 + span[0], 0] + logits[3 + span[1], 1])
    assert task.head.decode(case, [logits])["answer"] == " ".join("abcdefgh"[first : last + 1])


def test_the_no_answer_threshold_is_the_one_with_the_best_f1(tmp_path):
    asked = [("a", "Rome"), ("b", "Rome"), ("c", None), ("d", None), ("e", "Rome")]
    data = read("qa", write(tmp_path, "a.json", squad(("in Rome", *asked))))
    cases, outputs = cases_of(data), []
    for lead in (9, 7, 5, 3, 1):  # of "Rome" over no answer
        outputs.append([np.zeros((6, 2))])
        outputs[-1][0][4] = lead / 2
    task = data.task.with_fitted(data.task.head.calibrate(cases, outputs))
    assert task.spec.no_answer_threshold == 6
    predictions = list(map(task.head.decode, cases, outputs))
    assert [each["answer"] for each in predictions] == ["Rome", "Rome", "", "", ""]
    assert task.scorer.score(examples_of(data), predictions) == {"exact_match": 0.8, "f1": 0.8}


def test_a_cut_question_and_an_answer_that_no_window_holds_are_counted(tmp_path):
    context = "Rome " + "film " * 20 + "plot"
    asked = [("a", "Rome"), ("b " * 9, "Rome"), ("c", context)]
    file = write(tmp_path, "a.json", squad((context, *asked), ("", ("d", None))))
    data = read("qa", file, train__sequence_length=16)
    assert data.counts[file] == {"examples": 4, "truncated": 2}
    assert answers(data)[3]["answer"] == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": [{"text": "Rome", "answer_start": 2}]}, "context has ' Rom'. It stands at 3"),
        ({"answers": [{"text": "Rom", "answer_start": -4}]}, "It stands at 3"),
        ({"answers": [{"text": "Oslo", "answer_start": 3}]}, "nowhere in the context"),
        ({"answers": [{"text": "Rome"}]}, "'answer_start' is missing"),
        ({"answers": [], "is_impossible": False}, "has no answer"),
        ({"question": None}, "'question' is missing"),
    ],
)
def test_a_faulty_question_is_named_with_its_file_and_line(tmp_path, change, message):
    content = squad(("in Rome", ("first", "Rome"), ("second", "Rome")))
    content["data"][0]["paragraphs"][0]["qas"][1] |= change
    file = write(tmp_path, "a.json", content)
    lines = Path(file).read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "id of second" in text)
    with pytest.raises(UserError, match=f"a.json, line {line}, question 'id of second'.*{message}"):
        read("qa", file)
