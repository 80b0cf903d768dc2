"""Rows made into pairs of texts, for the same-document loss."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from small_steps import CLS, SEP, VOCABULARY, make_batch

from rtd_jax.data.order import draw_lots
from rtd_jax.data.pairing import paired
from rtd_jax.data.pieces import IGNORED

rows = st.lists(st.lists(st.integers(0, 19), max_size=3), min_size=1, max_size=4)


def pairs_of(sizes, seed):
    """Each piece's words before, and its tokens, types and target after. Donors' ids are large."""
    batch, donors = make_batch(sizes, 64, seed), make_batch([[3, 20]] * len(sizes), 64, seed + 1)
    donors.tokens[donors.tokens > 4] += 1000
    lots = draw_lots(seed * 1000 + np.arange(len(sizes)), batch)
    made = paired(batch, donors, lots, VOCABULARY)
    assert (made.segments == batch.segments).all()
    assert (made.tokens == batch.tokens)[batch.segments == 0].all()
    for row, pieces in enumerate(sizes):
        for number in range(1, len(pieces) + 1):
            own = batch.segments[row] == number
            arrays = (x[row, own].tolist() for x in (batch.tokens, made.tokens, made.types))
            assert (made.targets[row, own][1:] == IGNORED).all()
            yield *arrays, made.targets[row, own][0]


@given(rows, st.integers(0, 99))
def test_a_pair_is_framed_as_berts_and_its_target_says_whose_the_second_text_is(sizes, seed):
    for before, tokens, types, target in pairs_of(sizes, seed):
        if len(before) < 11:
            assert (tokens, target) == (before, IGNORED) and not any(types)
            continue
        cut = tokens.index(SEP)
        first, second = tokens[1:cut], tokens[cut + 1 : -1]
        assert tokens == [CLS, *before[1:cut], SEP, *second, SEP] and first and second
        assert types == [0] * (cut + 1) + [1] * (len(second) + 1)
        assert {token > 1000 for token in second} == {target == 0}
        assert target == 0 or second == before[cut + 1 : -1] or set(second) <= set(first)


def test_half_the_pairs_are_foreign_and_a_quarter_go_on():
    made = list(pairs_of([[40]] * 2000, 0))
    goes_on = [before[-9:] == tokens[-9:] for before, tokens, _, _ in made]
    assert 0.46 < np.mean([target for *_, target in made]) < 0.54
    assert 0.22 < np.mean(goes_on) < 0.28
