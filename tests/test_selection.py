"""Selecting whole words and spans."""

from functools import partial

import jax
import numpy as np
import pytest

import rtd_jax
from rtd_jax.data.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

BEGINS, CONTINUES, MASK = 10, 11, 4


def masked(tokens, **options):
    mask = partial(
        rtd_jax.mask_tokens, mask_id=MASK, special_ids=(2, 3), continuing_ids=(CONTINUES,)
    )
    return jax.device_get(jax.jit(partial(mask, **options))(jax.random.key(0), tokens))


def text(rows, length):
    tokens = np.random.default_rng(0).choice([BEGINS, BEGINS, BEGINS, CONTINUES], (rows, length))
    tokens[:, [0, 20]], tokens[:, [19, -1]] = 2, 3
    return tokens


@pytest.mark.parametrize("selection", ["words", "spans"])
def test_a_word_is_selected_and_masked_whole_or_not_at_all(selection):
    tokens = text(300, 128)
    result = masked(tokens, selection=selection)
    joined = (tokens[:, 1:] == CONTINUES) & (tokens[:, :-1] > 4)
    for flags in (result.selected, result.tokens == MASK):
        assert (flags[:, 1:] == flags[:, :-1])[joined].all() and flags[:, 1:][joined].any()
    assert not result.selected[tokens < 4].any()
    counts = result.selected.sum(1)
    assert counts.max() == 19 and counts.mean() > 18 and (counts == result.used.sum(1)).all()


@pytest.mark.parametrize("words", [1, 3, 6])
def test_spans_have_the_mean_length_that_is_asked_for(words):
    tokens = np.full((20, 2000), BEGINS)
    selected = masked(tokens, selection="spans", span_words=words, rate=0.1).selected
    runs = (selected[:, 1:] & ~selected[:, :-1]).sum()
    # A tenth of the spans are followed by another that is selected, and merge with it.
    assert selected.sum() / runs == pytest.approx(words / 0.9, rel=0.12)


def test_text_without_word_borders_is_still_selected():
    assert (masked(np.full((8, 64), CONTINUES), selection="words").selected.sum(1) == 8).all()
    assert (masked(np.full((8, 6), CONTINUES), selection="words").selected.sum(1) == 1).all()


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_every_kind_of_tokenizer_tells_which_tokens_go_on_with_a_word(kind, text_file, tmp_path):
    rtd_jax.train_tokenizer(text_file, tmp_path / "out", vocab_size=400, kind=kind)
    tokenizer = Tokenizer.load(tmp_path / "out")
    continuing = tokenizer.vocabulary_with_words().continuing_ids
    sentence = "An unquestionably peculiar sentence, of course."
    [(ids, offsets)] = tokenizer.encode_with_offsets([sentence])
    within = [sentence[start - 1 : start + 1].isalpha() for start, _ in offsets]
    spaced = [tokenizer.decode([each]) == " " for each in ids[:-1]]  # a space is a token of its own
    expected = [inside or after for inside, after in zip(within[1:], spaced, strict=True)]
    assert np.isin(ids[1:], continuing).tolist() == expected and any(expected)
