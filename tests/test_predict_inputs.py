"""What `predict` makes of a table's columns and of its empty cells."""

import json

import pandas as pd
import pytest
import transformers
from hub_models import reference, save
from runs import TESTS
from task_files import write

import rtd_jax
from rtd_jax import UserError

CLASSIFIER = TESTS / "fixtures/workdir-v1/finetuned"


def test_a_reranker_reads_the_query_and_the_document(tmp_path, rtd):
    theirs = reference("BertForSequenceClassification", num_labels=1)
    folder, pair = save(theirs, tmp_path / "model"), ("the chef cooked", "the meal the chef ate")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*pair, return_tensors="pt")
    expected = {"value": pytest.approx(theirs(**inputs).logits.item(), abs=1e-5)}

    def run(names, *options):
        file = write(tmp_path, "a.json", dict(zip(names, pair, strict=True)))
        return rtd("predict", folder, "--input", file, "--json", *options)

    assert json.loads(run(["query", "document"])[1]) == expected
    status, _, message = run(["query", "hit"])
    assert status == 2 and "--pair-field" in message
    assert json.loads(run(["query", "hit"], "--pair-field", "hit")[1]) == expected

    model, records = rtd_jax.load(folder), [{"query": pair[0], "hit": pair[1]}]
    with pytest.raises(UserError, match="'hit' would be passed over"):
        model.predict(records)
    assert model.predict(records, pair_field="hit") == [expected]


def test_an_empty_text_gets_no_label_however_it_arrives(tmp_path, rtd):
    model = rtd_jax.load(CLASSIFIER)
    soup, bread = (each["label"] for each in model.predict(["the soup.", "the bread."]))
    table = write(tmp_path, "a.csv", "text,year\nthe soup.,1\n,2\nthe bread.,3\n")
    frame = pd.read_csv(table)
    found = [model.predict(x) for x in (frame, frame["text"], frame["text"].astype("string"))]
    for file in (table, write(tmp_path, "a.txt", "the soup.\n \nthe bread.\n")):
        output = rtd("predict", CLASSIFIER, "--input", file, "--json")[1]
        found.append([json.loads(line) for line in output.splitlines()])
    for predictions in found:
        assert [each["label"] for each in predictions] == [soup, None, bread]
        assert predictions[1]["probabilities"] == {}
