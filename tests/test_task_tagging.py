import pytest
from hypothesis import given
from hypothesis import strategies as st
from task_files import (
    bare_task,
    cases_of,
    examples_of,
    perfect_outputs,
    read,
    spell,
    tokenizer,
    write,
)

from rtd_jax.data.pieces import IGNORED
from rtd_jax.errors import UserError
from rtd_jax.tasks.examples import Example

CLEAN = "Rose B-PER\nrose O\n\n# B-CASE-NO\n12 I-CASE-NO"


def tagged_words(task, case):
    prediction = task.head.decode(case, perfect_outputs(task, case))
    return {key: prediction[key] for key in ("words", "tags")}


def sentences(data):
    return [tagged_words(data.task, case) for case in cases_of(data)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", CLEAN),
        (
            "a.conll",
            "-DOCSTART- -X- O\r\n\r\n# sent_id = 1\r\nRose NN B-PER\r\nrose  V  O \r\n \r\n\r\n"
            "# # B-CASE-NO\r\n12 CD I-CASE-NO\r\n\r\n",
        ),
        ("a.tsv", CLEAN.replace(" ", "\t")),
        (
            "a.jsonl",
            '{"tokens": ["Rose", "rose"], "ner_tags": ["B-PER", "O"]}\n'
            '{"tokens": ["#", "12"], "ner_tags": ["B-CASE-NO", "I-CASE-NO"]}',
        ),
    ],
)
def test_every_sentence_is_read_with_its_case_and_hyphenated_tags(tmp_path, name, text):
    data = read("tagging", write(tmp_path, name, text))
    assert sentences(data) == [
        {"words": ["Rose", "rose"], "tags": ["B-PER", "O"]},
        {"words": ["#", "12"], "tags": ["B-CASE-NO", "I-CASE-NO"]},
    ]
    assert [spell(case.pieces[0]) for case in data.training[0]] == [
        "[CLS] Rose rose [SEP]",
        "[CLS] # 1 ##2 [SEP]",
    ]


WORD = st.sampled_from(["Rome", "in", "U.S.", "\u200b", "日本", "x" * 30])


@given(
    st.lists(st.tuples(WORD, st.sampled_from(["O", "B-A", "I-A"])), max_size=40),
    st.integers(8, 24),
    st.integers(0, 20),
)
def test_every_word_of_a_long_sentence_is_taught_once_and_predicted(tagged, length, overlap):
    words, tags = [word for word, _ in tagged], [tag for _, tag in tagged]
    task = bare_task("tagging", length, overlap, labels=("B-A", "I-A", "O"))
    (case,) = task.head.encode([Example(None, tuple(words), tuple((None, tag) for tag in tags))])
    assert all(len(piece.tokens) <= length for piece in case.pieces)
    taught = [token for p in case.pieces for token in p.tokens[p.targets != IGNORED]]
    first = {"U.S.": "U", "\u200b": "[UNK]", "日本": "[UNK]", "x" * 30: "x"}
    assert list(map(tokenizer().token, taught)) == [first.get(word, word) for word in words]
    assert tagged_words(task, case) == {"words": words, "tags": tags}


def test_a_word_is_judged_in_the_window_where_it_has_most_context():
    task = bare_task("tagging", 10, 4)
    (case,) = task.head.encode([Example(None, ("film",) * 12)])  # windows 0 to 7, and 4 to 11
    assert case.places.words.tolist() == [*range(1, 7), *range(10 + 3, 10 + 9)]


def test_an_unseen_place_in_a_known_entity_is_reported_and_scored_as_a_miss(tmp_path, caplog):
    validation = write(tmp_path, "dev.txt", "Anna B-PER\nRose I-PER\n")
    data = read("tagging", write(tmp_path, "train.txt", CLEAN), validation)
    assert "dev.txt, line 2 has the label 'I-PER'" in caplog.text
    scores = data.task.scorer.score(examples_of(data), [{"tags": ["B-PER", "O"]}])
    assert (scores["f1"], scores["accuracy"]) == (0, 0.5)


def test_tags_that_mark_no_entities_get_accuracy_alone(tmp_path):
    file = write(tmp_path, "a.txt", "1 the DT x\n2 film NN x\n")
    data = read("tagging", file, data__text_field="2", data__label_field="3")
    assert sentences(data) == [{"words": ["the", "film"], "tags": ["DT", "NN"]}]
    assert data.task.scorer.score(examples_of(data), [{"tags": ["DT", "DT"]}]) == {"accuracy": 0.5}


@pytest.mark.parametrize(
    ("train", "validation", "message"),
    [
        (CLEAN, "in O\n\nin O\nRome LOC", r"dev.txt, line 4 has the label 'LOC'"),
        (CLEAN, "in O\nRome\n", r"dev.txt, line 2 has 1 column.*most lines have 2"),
        ("wort typ\n" + CLEAN, CLEAN, r"train.txt, line 1 has the tag 'typ'"),
        ("a NN B-NP B-PER\nb V B-VP O\nc V B-VP 0", CLEAN, r"line 3 has the tag '0'"),
        ("in\nRome\n", CLEAN, r"train.txt, line 1 has one column"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, train, validation, message):
    files = write(tmp_path, "train.txt", train), write(tmp_path, "dev.txt", validation)
    with pytest.raises(UserError, match=message):
        read("tagging", *files)
