import itertools
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from word_corpus import CLS, PAD, SEP, make_corpus

from rtd_jax.data import preparing
from rtd_jax.data.order import TrainingBatches, permute
from rtd_jax.data.packing import Rows
from rtd_jax.errors import UserError


def numbered_documents(sizes, first=5):
    """Documents in which no id occurs twice."""
    ids = itertools.count(first)
    return [list(itertools.islice(ids, size)) for size in sizes]


def make_rows(folder, documents, length):
    corpus = make_corpus(folder, documents)
    return Rows(corpus.train, length, corpus.tokenizer.vocabulary)


def pieces_of(batch):
    return [
        tokens[segments == number].tolist()
        for tokens, segments in zip(batch.tokens, batch.segments, strict=True)
        for number in range(1, segments.max() + 1)
    ]


def test_rows_are_windows_with_class_and_separator_around_each_piece(tmp_path):
    rows = make_rows(tmp_path, numbered_documents([1, 8, 4, 7, 1]), length=8)
    batch = rows.take(np.arange(len(rows) + 1))
    assert batch.tokens.tolist() == [
        [CLS, 5, SEP, CLS, 6, 7, 8, SEP],
        [CLS, 9, 10, 11, 12, 13, SEP, PAD],
        [CLS, 14, 15, 16, 17, SEP, PAD, PAD],
        [CLS, 18, 19, 20, 21, 22, SEP, PAD],
        [CLS, 23, 24, SEP, CLS, 25, SEP, PAD],
        [PAD] * 8,
    ]
    assert batch.segments[0].tolist() == [1, 1, 1, 2, 2, 2, 2, 2]
    assert np.array_equal(batch.segments == 0, batch.tokens == PAD)
    assert not batch.types.any()
    assert {array.dtype for array in batch[:3]} == {np.dtype(np.int32)}


@given(
    sizes=st.lists(st.integers(1, 3) | st.integers(1, 40), min_size=1, max_size=20),
    length=st.integers(8, 30),
    shard_values=st.sampled_from([3, 50, 10**6]),
    seed=st.integers(0, 2**31 - 1),
)
@example(sizes=[6, 1, 5], length=8, shard_values=50, seed=0)  # boundaries at both ends of a row
@settings(max_examples=150)
def test_every_token_appears_once_an_epoch_beside_its_own_document(
    sizes, length, shard_values, seed
):
    documents = numbered_documents(sizes)
    owner = {token: index for index, ids in enumerate(documents) for token in ids}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(preparing, "SHARD_VALUES", shard_values),
    ):
        rows = make_rows(Path(folder), documents, length)
        batches = TrainingBatches([rows], (), batch_size=len(rows), seed=seed)
        epochs = [batches.batch(step) for step in (0, 7)]
    for epoch in epochs:
        pieces = pieces_of(epoch)
        assert sorted(token for piece in pieces for token in piece[1:-1]) == list(owner)
        for first, *text, last in pieces:
            assert (first, last) == (CLS, SEP)
            assert text == list(range(text[0], text[-1] + 1))
            assert owner[text[0]] == owner[text[-1]]
        padding = epoch.segments == 0
        assert np.array_equal(padding, epoch.tokens == PAD)
        assert np.array_equal(padding, np.sort(padding, axis=1))
        assert np.sum(padding.sum(axis=1) > 4) <= 1  # only the last row may be far from full


def test_an_empty_split_has_no_rows(tmp_path):
    corpus = make_corpus(tmp_path, [[5]])
    rows = Rows(corpus.heldout, 8, corpus.tokenizer.vocabulary)
    assert len(rows) == 0
    assert not rows.take(np.arange(2)).segments.any()


@given(size=st.integers(1, 3000), key=st.integers(0, 2**64 - 1))
def test_a_shuffle_is_one_to_one(size, key):
    places = permute(np.arange(size), size, np.full(size, key, np.uint64))
    assert sorted(places) == list(range(size))


def test_a_shuffle_sends_neighbours_anywhere_independently():
    keys = np.random.default_rng(0).integers(0, 2**64, 40_000, np.uint64)
    first, second = (permute(np.full(len(keys), n), 10**10, keys) // 10**9 for n in (0, 1))
    counts = np.bincount(10 * first + second, minlength=100)
    assert np.sum((counts - 400) ** 2 / 400) < 149  # chi-square, 99 degrees, p = 0.001


@pytest.fixture(scope="module")
def two_corpora(tmp_path_factory):
    """50 and 20 rows, each of one document's six ids. Ids from 500 on are the second's."""
    return [
        make_rows(tmp_path_factory.mktemp("rows"), numbered_documents([6 * rows], first), 8)
        for rows, first in ((50, 5), (20, 500))
    ]


def first_ids(batches, steps):
    return np.concatenate([batches.batch(step).tokens[:, 1] for step in steps])


def test_order_changes_with_epoch_and_seed_but_not_with_batch_size(two_corpora):
    def order(batch_size, seed):
        batches = TrainingBatches(two_corpora[:1], (), batch_size, seed)
        return first_ids(batches, range(100 // batch_size)).tolist()

    assert order(20, seed=0) == order(25, seed=0)
    assert order(20, seed=0)[:50] != order(20, seed=0)[50:]
    assert order(20, seed=0)[50:] != order(20, seed=1)[:50] != order(20, seed=0)[:50]


def test_the_parts_of_a_batch_make_the_whole_and_read_only_their_rows(two_corpora):
    batches = TrainingBatches(two_corpora, (1, 2), batch_size=12, seed=3)
    with mock.patch.object(Rows, "take", autospec=True, side_effect=Rows.take) as take:
        parts = [batches.batch(9, slice(start, start + 3)) for start in range(0, 12, 3)]
    assert sum(len(call.args[1]) for call in take.call_args_list) == 12
    for field, whole in enumerate(batches.batch(9)[:3]):
        assert np.array_equal(np.concatenate([part[field] for part in parts]), whole)


def test_a_corpus_smaller_than_a_batch_wraps(two_corpora):
    batches = TrainingBatches(two_corpora[1:], (), batch_size=60, seed=0)
    assert Counter(first_ids(batches, [0]).tolist()) == dict.fromkeys(range(500, 620, 6), 3)
    assert batches.passes(10) == [30]


def test_corpora_mix_by_weight_and_each_keeps_its_own_epochs(two_corpora):
    batches = TrainingBatches(two_corpora, (1, 3), batch_size=8, seed=0)
    ids = first_ids(batches, range(25))
    assert (ids.reshape(25, 8) >= 500).sum(axis=1).tolist() == [6] * 25
    assert sorted(ids[ids < 500]) == list(range(5, 305, 6))
    assert sorted(ids[ids >= 500][20:40]) == list(range(500, 620, 6))
    assert batches.passes(25) == [1, 7.5]


def test_without_weights_an_epoch_is_every_row_of_every_corpus(two_corpora):
    batches = TrainingBatches([*two_corpora, two_corpora[1]], (), batch_size=9, seed=0)
    expected = [*range(5, 305, 6), *range(500, 620, 6), *range(500, 620, 6)]
    assert sorted(first_ids(batches, range(10**9, 10**9 + 10))) == sorted(expected)
    assert batches.passes(10) == [1, 1, 1]


def test_weights_must_match_the_corpora_in_number(two_corpora):
    with pytest.raises(UserError, match=r"data\.weights has 3"):
        TrainingBatches(two_corpora, (1, 2, 3), batch_size=8, seed=0)


def test_half_the_rows_switch_to_the_second_type_within_each_piece(tmp_path):
    rows = make_rows(tmp_path, numbered_documents([9] * 50), length=32)
    batch = TrainingBatches([rows], (), batch_size=1000, seed=0).batch(0)
    paired = batch.types.any(axis=1)
    assert 450 < paired.sum() < 550
    assert not batch.types[batch.segments == 0].any()
    pieces = pieces_of(batch._replace(tokens=batch.types[paired], segments=batch.segments[paired]))
    assert all(piece == sorted(piece) and piece[:2] == [0, 0] and piece[-1] for piece in pieces)
    assert {piece.index(1) for piece in pieces if len(piece) == 11} == set(range(2, 11))
