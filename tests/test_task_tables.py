import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from task_files import bare_task, cases_of, read, spell, tokenizer, write
from test_reading_tfds import prepare

from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.glue import submission, submission_name

CLEAN = "text,label\ngood film,pos\nbad plot,neg\nthe film,pos\n"


def contents(data):
    return [(case.example.texts, case.pieces[0].targets[0]) for case in cases_of(data)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.csv", "\ufeff Text ;LABEL\r\ngood film; pos\r\n\r\nbad plot;neg\r\nthe film;POS "),
        ("a.tsv", "id\tclass\tcomment\n1\tpos\tgood film\n2\tneg\tbad plot\n3\tpos\tthe film\n"),
        (
            "a.jsonl",
            '{"text": "good film", "label": "pos"}\n{"label": "neg", "Text": "bad plot"}\n'
            '{"text": "the film", "label": "Pos"}',
        ),
    ],
)
def test_files_as_people_save_them_give_the_same_examples(tmp_path, name, text):
    data = read("classification", write(tmp_path, name, text))
    assert data.task.labels == ("neg", "pos")
    assert contents(data) == [(("good film",), 1), (("bad plot",), 0), (("the film",), 1)]


def test_numbered_labels_are_in_numeric_order_however_they_are_typed(tmp_path):
    rows = [{"text": "a", "label": label} for label in (10, 2, "2", 2.0, 0)]
    data = read("classification", write(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))))
    assert data.task.labels == ("0", "2", "10")


def test_named_columns_make_a_pair_which_can_be_swapped(tmp_path):
    file = write(tmp_path, "a.csv", "y,left,right\n0,good film,plot\n1,bad,bad\n")
    columns = {"data__text_field": "left", "data__pair_field": "RIGHT", "data__label_field": "y"}
    data = read("classification", file, data__swap_pairs=True, **columns)
    straight, swapped = (cases[0].pieces[0] for cases in data.training)
    assert spell(straight) == "[CLS] good film [SEP] plot [SEP]"
    assert straight.types.tolist() == [0, 0, 0, 0, 1, 1]
    assert spell(swapped) == "[CLS] plot [SEP] good film [SEP]"


@pytest.mark.parametrize(
    ("train", "validation", "message"),
    [
        (CLEAN, "text,label\nfilm,negg\nplot,poss\n", r"dev.csv, line 2 .*'negg'.*mean 'neg'"),
        (CLEAN, "words,label\nfilm,pos\n", r"dev.csv, line 1 has no column 'text'"),
        (CLEAN, "text\nfilm\n", r"dev.csv, line 1 has no column 'label'"),
        (CLEAN, "text,label\n", r"dev.csv has no examples"),
        ("text,kind\na,b\n", CLEAN, r"train.csv, line 1 has no column 'label'.*data.label_field"),
        ("a,b,label\nx,y,1\n", CLEAN, r"train.csv, line 1 .*data.text_field"),
        ("sentence2,label\nx,1\n", CLEAN, r"train.csv, line 1 has no column 'text'"),
        (CLEAN + "plot,\n", CLEAN, r"train.csv, line 5 has no label"),
        ("text,label\na,pos\nb,Pos\n", CLEAN, r"Every example in .*train.csv has the label"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, train, validation, message):
    files = write(tmp_path, "train.csv", train), write(tmp_path, "dev.csv", validation)
    with pytest.raises(UserError, match=message):
        read("classification", *files)


def test_a_label_that_is_nan_counts_as_missing(tmp_path):
    file = write(tmp_path, "a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "label": NaN}')
    with pytest.raises(UserError, match="line 2 has no label"):
        read("classification", file)


def test_a_label_that_occurs_once_is_refused_if_it_looks_like_a_common_one(tmp_path):
    rows = CLEAN + "a,neg\n" * 20 + "a,class 1\n" * 20
    with pytest.raises(UserError, match=r"line 45 has the label 'neg\.'.* like 'neg'"):
        read("classification", write(tmp_path, "a.csv", rows + "a,neg.\n"))
    data = read("classification", write(tmp_path, "a.csv", rows + "a,class 12\na,other\n"))
    assert {"class 12", "other"} < set(data.task.labels)


def test_values_with_decimal_commas_are_learned_as_standard_scores(tmp_path):
    data = read("regression", write(tmp_path, "a.csv", "text;score\na;1.000,5\nb;3.000,5\n"))
    assert contents(data) == [(("a",), -1), (("b",), 1)]
    assert data.task.head.decode(cases_of(data)[0], [np.array([[0.5]])]) == {"value": 2500.5}


def test_cut_examples_are_kept_counted_and_reported(tmp_path, caplog):
    file = write(tmp_path, "a.csv", CLEAN + "film " * 7 + ",neg\n" + "film " * 6 + ",neg\n")
    data = read("classification", file, train__sequence_length=8)
    assert data.counts[file] == {"examples": 5, "truncated": 1}
    assert "a.csv, line 5" in caplog.text


@given(st.integers(1, 14), st.integers(1, 14), st.integers(8, 13))
def test_pairs_are_cut_as_the_tokenizers_library_cuts_them(first, second, length):
    texts = "good " * first, "bad " * second
    task = bare_task("classification", length)
    reference = tokenizers.Tokenizer.from_str(tokenizer().backend.to_str())
    reference.enable_truncation(length)
    (case,) = task.head.encode([Example(None, texts)])
    assert case.pieces[0].tokens.tolist() == reference.encode(*texts).ids


ONE, TWO = ('"a',), ('"a', 'b"')


@pytest.mark.parametrize(
    ("task", "text", "texts", "target"),
    [
        ("cola", 'x1\t0\t*\t"a\nx1\t1\t\tb"\n', ONE, "0"),
        ("cola", '"x1"\t"0"\t""\t"""a"\n', ONE, "0"),
        ("cola", 'Sentence\tlabel\n"a\t0\n', ONE, "0"),
        ("sst2", 'sentence\tlabel\n"a \t1\n', ONE, "1"),
        ("mrpc", '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t"a\tb"\n', TWO, "1"),
        (
            "stsb",
            'index\tsentence1\tsentence2\tscore\n0\t"a\tb"\t3.800\n1\ta\tb\t0.500\n',
            TWO,
            3.8,
        ),
        ("qqp", 'id\tqid1\tquestion1\tquestion2\tis_duplicate\n5\t6\t"a\tb"\t0\n', TWO, "0"),
        ("mnli", 'sentence1\tsentence2\tlabel1\tgold_label\n"a\tb"\tx\tneutral\n', TWO, "neutral"),
        ("qnli", 'index\tquestion\tsentence\tlabel\n0\t"a\tb"\tentailment\n', TWO, "entailment"),
        ("rte", 'index\tsentence1\tsentence2\tlabel\n0\t"a\tb"\tentailment\n', TWO, "entailment"),
        ("wnli", 'index\tsentence1\tsentence2\tlabel\n0\t"a\tb"\t1\n', TWO, "1"),
    ],
)
def test_glue_is_read_in_its_original_layout_and_as_saved_again(
    tmp_path, task, text, texts, target
):
    example = cases_of(read(task, write(tmp_path, "train.tsv", text)))[0].example
    assert (example.texts, example.target) == (texts, target)


def test_glue_is_read_with_hugging_faces_columns_and_numbers(tmp_path):
    file = write(tmp_path, "a.jsonl", '{"premise": "a", "hypothesis": "b", "label": 2}')
    assert cases_of(read("mnli", file))[0].example.target == "contradiction"


def test_glue_is_read_from_tfds(tmp_path):
    label = tfds.features.ClassLabel(names=["negative", "positive"])
    features = {"sentence": tfds.features.Text(), "label": label, "idx": np.int32}
    splits = {
        split: [
            {"sentence": "film", "label": label, "idx": 1 - i} for i, label in enumerate(labels)
        ]
        for split, labels in {"train": [0, 1], "validation": [1], "test": [-1, -1]}.items()
    }
    prepare(tmp_path, "glue", features, splits, configs=["sst2"])
    name = "tfds:glue/sst2"
    data = read("sst2", name, f"{name}:validation", [f"{name}:test"], data__tfds_dir=str(tmp_path))
    assert [case.pieces[0].targets[0] for case in data.training[0]] == [0, 1]
    assert contents(data) == [(("film",), 1)]
    examples = [case.example for case in data.test[f"{name}:test"]]
    predictions = [{"label": "1"}, {"label": "0"}]
    assert submission(examples, predictions) == "index\tprediction\n0\t0\n1\t1\n"


def test_a_submission_holds_nothing_of_the_users_file_but_numbers(tmp_path):
    train = write(tmp_path, "train.tsv", "sentence1\tsentence2\tscore\na\tb\t1\na\tc\t2\n")
    test = write(tmp_path, "test.tsv", "index\tsentence1\tsentence2\n=A1\ta\tb\n9\ta\tc\n")
    examples = [case.example for case in read("stsb", train, test=[test]).test[test]]
    written = submission(examples, [{"value": 5.2}, {"value": 1.23456}])
    assert written == "index\tprediction\n0\t5.000\n1\t1.235\n"


def test_mnli_has_a_submission_file_for_each_test_set():
    sources = ["MNLI/test_matched.tsv", "tfds:glue/mnli:test_mismatched", "diagnostic.tsv"]
    names = [submission_name("mnli", source) for source in sources]
    assert names == ["MNLI-m.tsv", "MNLI-mm.tsv", "AX.tsv"]
