"""Entities in raw text, from a network that has learned exactly what training showed it."""

import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from task_files import cases_of, read, write

from rtd_jax.checkpoints.metadata import WordRules
from rtd_jax.config.settings import DataConfig, TokenizerConfig
from rtd_jax.data.reading import Origin
from rtd_jax.data.tokenizer_training import train_tokenizer
from rtd_jax.tasks import raw_words


def conll(*sentences):
    return "".join(x.replace(" ", "\n").replace("/", " ") + "\n\n" for x in sentences)


def entities_in(data, text):
    """The network knows the training sentence by heart, and fails on any other tokens."""
    [learned], task = cases_of(data)[0].pieces, data.task
    [case] = task.head.encode([task.reader.raw_example(Origin("", 0), text)])
    assert any(np.array_equal(piece.tokens, learned.tokens) for piece in case.pieces)
    outputs = [
        9 * np.eye(len(task.labels))[learned.targets]
        if np.array_equal(piece.tokens, learned.tokens)
        else np.zeros((len(piece.tokens), len(task.labels)))
        for piece in case.pieces
    ]
    prediction = task.head.decode(case, outputs)
    assert prediction["words"] == text.split() and len(prediction["tags"]) == len(text.split())
    for entity in prediction["entities"]:
        assert text[entity["start"] : entity["end"]] == entity["text"]
        assert entity["confidence"] == pytest.approx(1 / (1 + (len(task.labels) - 1) / np.e**9))
    return [(entity["type"], entity["text"]) for entity in prediction["entities"]]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
@pytest.mark.parametrize(
    ("sentence", "text", "expected"),
    [
        (
            "(/O cystic/B-D fibrosis/I-D ,/O X/B-D -/I-D linked/I-D )/O",
            " (cystic  fibrosis, X-linked)",
            [("D", "cystic  fibrosis"), ("D", "X-linked")],
        ),
        (
            "Jean-René/S-PER met/O anti-war/O Ann/B-PER Lee-Ray/E-PER of/B-X a/I-PER ./O",
            unicodedata.normalize("NFD", "Jean-René met anti-war Ann Lee-Ray of a."),
            [("PER", "Jean-Rene\u0301"), ("PER", "Ann Lee-Ray"), ("X", "of"), ("PER", "a")],
        ),
        ("他/O 在/O 北/B-LOC 京/I-LOC 。/O", "他在北京。", [("LOC", "北京")]),
    ],
    ids=["split punctuation", "hyphens within words", "characters"],
)
def test_raw_text_gives_the_entities_of_its_split_words(kind, sentence, text, expected, tmp_path):
    source = write(tmp_path, "train.txt", conll(*[sentence] * 3))
    tokenizer, _ = train_tokenizer([source], TokenizerConfig(kind, 300), DataConfig())
    data = read("tagging", source, tokens=tokenizer)
    assert entities_in(data, text) == expected


def test_words_of_several_characters_are_found_in_text_without_spaces(tmp_path):
    source = write(tmp_path, "a.txt", conll("他/O 住在/O 北京/B-LOC 朝阳/I-LOC 附近/O"))
    tokenizer, _ = train_tokenizer([source], TokenizerConfig("wordpiece", 99), DataConfig())
    data = read("tagging", source, tokens=tokenizer)
    assert entities_in(data, "他住在北京朝阳附近") == [("LOC", "北京朝阳")]


def test_parts_of_speech_are_no_entities(tmp_path):
    data = read("tagging", write(tmp_path, "a.txt", conll("the/DET film/NOUN")))
    [case] = cases_of(data)
    assert set(data.task.head.decode(case, [np.zeros((4, 2))])) == {"words", "tags"}


@given(st.text(), st.sampled_from([WordRules(), WordRules("-.", True)]))
def test_words_and_units_lose_nothing_but_spaces(text, rules):
    visible = "".join(text.replace("\u200b", "").replace("\ufeff", "").split())
    for spans in (raw_words.words(text, rules), raw_words.units(text)):
        assert "".join(text[start:stop] for start, stop in spans) == visible
