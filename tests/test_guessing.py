"""The one pass over the logits, with its hand-written gradient, against automatic derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from small_steps import assert_close

from rtd_jax.models.heads import LMHeadInputs
from rtd_jax.objectives.token_loss import Sampling, chunked_cross_entropy

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
GUESSES = LMHeadInputs(
    *(RANDOM.normal(size=s).astype(np.float32) for s in [(3, 11, 8), (128, 8), 128])
)
ORIGINALS = RANDOM.integers(0, 128, (3, 11))
USED = np.arange(11) < np.array([[0], [5], [2]])


def judged(used, **options):
    def loss(guesses):
        sampling = Sampling(jax.random.split(jax.random.key(0), 3))
        total, outputs = chunked_cross_entropy(guesses, ORIGINALS, used, sampling, **options)
        return 3 * total, outputs

    return jax.jit(jax.grad(loss, has_aux=True))(GUESSES)


@pytest.mark.parametrize(("slots", "usual"), [(11, None), (4, None), (11, 3)])
def test_chunks_change_neither_the_loss_nor_its_gradient_nor_the_samples(slots, usual):
    used = USED if usual else ~USED

    def loss(guesses):
        losses = optax.softmax_cross_entropy_with_integer_labels(guesses.logits(), ORIGINALS)
        return 3 * (losses * used).sum(), losses

    expected, losses = jax.jit(jax.grad(loss, has_aux=True))(GUESSES)
    gradients, outputs = judged(used, logits_at_once=3 * slots * 128, usual_slots=usual)
    assert_close((gradients, outputs.losses[used]), (expected, losses[used]), 1e-5)
    assert (outputs.samples == judged(used, logits_at_once=2**20)[1].samples)[used].all()
    assert outputs.losses[:, 6:].any() == (usual is None)  # no row uses those chunks


def test_memory_does_not_grow_with_slots_times_vocabulary():
    def scratch(slots):
        def loss(guesses, originals):
            return chunked_cross_entropy(guesses, originals, originals >= 0, logits_at_once=2**18)[
                0
            ]

        guesses = LMHeadInputs(jnp.ones((4, slots, 8)), jnp.ones((8192, 8)), jnp.ones(8192))
        lowered = jax.jit(jax.grad(loss)).lower(guesses, jnp.ones((4, slots), int))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(800) < 1.2 * scratch(80)
