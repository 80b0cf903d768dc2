import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from small_steps import MASK, SPECIALS, make_batch

import rtd_jax
from rtd_jax.objectives.sampling import _invert

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
_mask = jax.jit(
    rtd_jax.mask_tokens, static_argnames=("mask_id", "special_ids", "rate", "selection")
)
_sample = jax.jit(rtd_jax.sample_replacements, static_argnames="temperature")


def mask(tokens, key=KEY, **options):
    return jax.device_get(_mask(key, tokens, mask_id=MASK, special_ids=SPECIALS, **options))


def test_half_of_eight_tokens_is_four_distinct_positions():
    masked = mask(np.full((500, 8), 9), rate=0.5)
    assert masked.used.all()
    assert all(len(set(row)) == 4 for row in masked.positions)
    assert (masked.selected.sum(1) == 4).all()
    assert stats.chisquare(masked.selected.sum(0)).pvalue > 1e-3


def test_selected_tokens_are_masked_or_kept_and_specials_are_never_selected():
    batch = make_batch([[30, 20, 64]] * 5600, length=128)
    masked = mask(batch.tokens, real=batch.segments > 0)
    selected, changed = masked.selected, masked.tokens != batch.tokens
    assert selected.sum() == 5600 * 18  # 15% of 120 real tokens
    assert not (selected & np.isin(batch.tokens, SPECIALS)).any()
    assert not (changed & ~selected).any()
    assert (masked.tokens[changed] == MASK).all()
    assert stats.binomtest(int(changed.sum()), int(selected.sum()), 0.85).pvalue > 1e-3


@given(st.lists(st.integers(0, 30), min_size=4, max_size=4), st.integers(0, 2**31 - 1))
def test_a_row_selects_its_rounded_share_but_at_least_one(words, seed):
    batch = make_batch([[count] for count in words], length=32)
    masked = mask(batch.tokens, jax.random.key(seed), real=batch.segments > 0)
    expected = [min(count, max(1, round(0.15 * (count + 2)))) for count in words]
    assert masked.selected.sum(1).tolist() == masked.used.sum(1).tolist() == expected
    assert np.take_along_axis(masked.selected, masked.positions, 1)[masked.used].all()


def test_padding_is_not_selected_whatever_id_it_holds():
    real = np.arange(16) < np.array([[4], [0]])
    assert (mask(np.full((2, 16), 9), real=real, rate=1.0).selected == real).all()


def test_a_coin_selects_binomially_and_drops_none():
    masked = mask(np.full((40_000, 12), 9), selection="coin", mask_share=1.0)
    counts = masked.used.sum(1)
    observed = np.bincount(np.minimum(counts, 7))
    expected = [*stats.binom.pmf(range(7), 12, 0.15), stats.binom.sf(6, 12, 0.15)]
    assert stats.chisquare(observed, len(counts) * np.array(expected)).pvalue > 1e-3
    assert ((masked.tokens == MASK).sum(1) == counts).all()


def test_a_row_with_its_own_key_is_masked_the_same_in_any_batch():
    tokens, keys = np.full((6, 32), 9), jax.random.split(KEY, 6)
    assert (mask(tokens, keys).selected[4:] == mask(tokens[4:], keys[4:]).selected).all()


def test_an_old_style_key_works():
    tokens = np.full((6, 32), 9)
    assert (mask(tokens, jax.random.PRNGKey(0)).selected == mask(tokens).selected).all()


@pytest.mark.parametrize(("size", "temperature"), [(7, 1.0), (300, 1.0), (384, 2.0), (300, 0.7)])
def test_samples_follow_the_exact_softmax(size, temperature):
    logits = np.random.default_rng(size).normal(0, 0.8, size)
    many = jnp.broadcast_to(logits, (400, 250, size))
    samples = np.asarray(_sample(KEY, many, temperature=temperature))
    expected = samples.size * special.softmax(logits / temperature)
    assert stats.chisquare(np.bincount(samples.ravel(), minlength=size), expected).pvalue > 1e-3


def test_samples_are_independent_across_rows_and_positions():
    samples = np.asarray(_sample(jax.random.split(KEY, 200), jnp.zeros((200, 200, 4))))
    for first, second in [(samples[::2], samples[1::2]), (samples[:, ::2], samples[:, 1::2])]:
        assert stats.chisquare(np.bincount((4 * first + second).ravel())).pvalue > 1e-3


def test_a_forbidden_token_leaves_the_others_in_proportion():
    logits = jnp.broadcast_to(jnp.array([0.0, 500.0, np.log(3)]), (100, 100, 3))
    counts = np.bincount(np.ravel(_sample(KEY, logits, forbidden=jnp.ones((100, 100), int))))
    assert counts[1] == 0
    assert stats.binomtest(int(counts[2]), 10_000, 0.75).pvalue > 1e-3


def test_the_extreme_draws_never_pick_an_entry_of_weight_zero():
    weights = np.zeros((2, 128), np.float32)
    weights[:, 40:90] = np.random.default_rng(0).uniform(0.1, 1, 50)
    draws = np.array([0, np.nextafter(np.float32(1), 0)], np.float32)
    assert _invert(weights, draws).tolist() == [40, 89]
