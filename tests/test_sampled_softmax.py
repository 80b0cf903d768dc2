"""The sampled softmax, against the whole one in NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from rtd_jax.models.heads import LMHeadInputs
from rtd_jax.objectives.sampled_softmax import draw_shortlist, sampled_cross_entropy
from rtd_jax.objectives.token_loss import Sampling

RANDOM = np.random.default_rng(0)
FREQUENCIES = np.where(np.arange(300) % 10, 1 / (1 + RANDOM.permutation(300)), 0)
USED = FREQUENCIES > 0
STATES, TABLE = (RANDOM.normal(0, 0.5, shape).astype(np.float32) for shape in [(2, 3, 8), (300, 8)])
BIAS = np.log(FREQUENCIES + 1e-3).astype(np.float32)
ORIGINALS = np.array([[1, 2, 3], [FREQUENCIES.argmax(), 77, 299]])
LOGITS = np.where(USED, STATES.astype(float) @ TABLE.T + BIAS, -np.inf)
OWN = np.take_along_axis(LOGITS, ORIGINALS[..., None], -1)[..., 0]


def run(key, size, table=TABLE, **sampling):
    first, second = jax.random.split(key)
    return sampled_cross_entropy(
        LMHeadInputs(STATES, jax.numpy.asarray(table), jax.numpy.asarray(BIAS)),
        ORIGINALS,
        np.ones((2, 3), bool),
        Sampling(jax.random.split(second), **sampling),
        draw_shortlist(first, FREQUENCIES, size),
    )


def many(size, **sampling):
    keys = jax.random.split(jax.random.key(0), 4000)
    return jax.jit(jax.vmap(lambda key: run(key, size, **sampling)[1]))(keys)


def test_a_shortlist_of_all_used_tokens_gives_their_softmax_and_leaves_the_others_alone():
    loss, slope = jax.jit(jax.value_and_grad(lambda x: run(jax.random.key(0), 384, x)[0]))(TABLE)
    assert loss == pytest.approx((logsumexp(LOGITS, -1) - OWN).sum(), rel=1e-5)
    errors = softmax(LOGITS, -1) - np.eye(300)[ORIGINALS]
    np.testing.assert_allclose(slope, np.einsum("bkv,bke->ve", errors, STATES), atol=1e-5)
    assert not np.asarray(slope)[~USED].any()


def test_a_short_one_gets_the_softmaxs_sum_right_on_average():
    sums = np.exp(np.asarray(many(32).losses) + OWN)
    exact, standard_errors = np.exp(logsumexp(LOGITS, -1)), sums.std(0) / len(sums) ** 0.5
    assert (standard_errors < 0.01 * exact).all()
    assert (np.abs(sums.mean(0) - exact) < 4 * standard_errors).all()


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_samples_follow_the_whole_softmax(temperature):
    samples = np.asarray(many(128, temperature=temperature, forbidden=ORIGINALS).samples)
    assert (samples != ORIGINALS).all() and USED[samples].all()
    expected = softmax(np.where(np.arange(300) == 1, -np.inf, LOGITS[0, 0]) / temperature)
    common = np.argsort(-FREQUENCIES)[:20]
    assert np.isin(samples[:, 0, 0], common).mean() == pytest.approx(
        expected[common].sum(), abs=0.03
    )
