"""What people hold in a notebook gives what the same data gives as a file."""

import json

import datasets
import jax
import numpy as np
import pandas as pd
import pytest
from hub_models import load_stock, reference, run_stock, save
from runs import TESTS
from task_files import cases_of, read

import rtd_jax
from rtd_jax import UserError
from rtd_jax.data.reading.held import as_sources

TEXTS = ["The chef cooked.", "A meal, and\nmore of it.", "他在北京。"]
LABELS = ["good", "bad", "good"]
FRAME = pd.DataFrame({"id": np.arange(3), "text": TEXTS, "label": LABELS}, index=[7, 3, 5])
DATASET = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
STORED = TESTS / "fixtures/workdir-v1"


@pytest.fixture
def bert(tmp_path):
    return rtd_jax.load(save(reference("BertForSequenceClassification"), tmp_path / "bert"))


def test_every_holder_of_texts_gives_the_files_corpus(bert, tmp_path):
    (file := tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in TEXTS))
    DATASET.save_to_disk(tmp_path / "saved")
    holders = [TEXTS, iter(TEXTS), np.array(TEXTS), FRAME, FRAME.text, FRAME.to_dict("records")]
    holders += [FRAME.to_dict("list"), DATASET, DATASET["text"], DATASET.data.table]
    holders += [tmp_path / "saved", [str(file)], [FRAME[:1], FRAME[1:]]]
    expected = rtd_jax.prepare(file, tmp_path / "file", tokenizer=bert)["fingerprint"]
    for number, holder in enumerate(holders):
        found = rtd_jax.prepare(holder, tmp_path / str(number), tokenizer=bert)
        assert found["fingerprint"] == expected, number


def test_labels_keep_their_names(tmp_path):
    DATASET.save_to_disk(tmp_path)
    for holder in (FRAME, DATASET, tmp_path, list(zip(TEXTS, LABELS, strict=True))):
        with as_sources(holder, "train", [("text", "label")]) as [source]:
            cases = cases_of(read("classification", source))
        assert [case.example.target for case in cases] == LABELS


@pytest.mark.parametrize(
    ("holder", "message"),
    [
        (["corpsu.txt", "my notes.txt"], "no file or folder 'corpsu.txt'"),
        (datasets.DatasetDict(train=DATASET, test=DATASET), "Choose one: train, test"),
        ({"text": "one"}, "must hold columns"),
        (FRAME[:0], "sources is empty"),
        (7, "sources is 7"),
        (["A text of some words.", 7], "<sources>, line 2"),
    ],
)
def test_what_is_no_text_is_refused(holder, message, tmp_path):
    with pytest.raises(UserError, match=message):
        rtd_jax.train_tokenizer(holder, tmp_path)


def test_a_model_reads_the_texts_of_a_table_and_not_its_column_names(bert):
    for table in (FRAME, DATASET, FRAME.to_dict("records")):
        np.testing.assert_array_equal(bert.embed(table), bert.embed(TEXTS))
    ours, expected = bert.predict(FRAME), bert.predict(TEXTS)
    assert [each["probabilities"] for each in ours] == [x["probabilities"] for x in expected]


def test_weights_that_the_user_trained_are_exported(bert, tmp_path):
    tokens = np.array([bert.tokenizer.encode(TEXTS[0]).ids])
    params = jax.tree.map(lambda weight: 1.1 * weight, bert.params)
    bert.export(out := tmp_path / "out", params=params)
    theirs = run_stock(load_stock(out), out, TEXTS[0]).logits
    np.testing.assert_allclose(jax.jit(bert.apply)(params, tokens)[:, 0], theirs, atol=1e-4)
    with pytest.raises(UserError, match="names and shapes"):
        bert.export(tmp_path / "other", params=params["encoder"])


@pytest.mark.slow
def test_traces_and_scores_show_as_html_in_which_text_stays_text():
    model, text = rtd_jax.load(STORED / "pretrained"), "the <b>soup."
    for result in (model.score(text), model.score([text]), model.trace(text)):
        assert json.loads(json.dumps(result)) == result
        assert result._repr_html_().startswith("<pre") and "<b>" not in result._repr_html_()
    assert "&lt;" in model.score(text)._repr_html_()
