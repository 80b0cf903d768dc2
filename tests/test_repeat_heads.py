"""Heads that start out attending to the other occurrences of a token."""

import jax
import numpy as np
import pytest
from scipy import special

import rtd_jax
from rtd_jax.errors import UserError

LENGTH = 48


def config_with(**model):
    config = rtd_jax.get_config("tiny")
    config.model.update({"heads": 2, "repeat_heads": 1} | model)
    return config


def fresh(config):
    model = rtd_jax.RTD.from_config(config, vocab_size=100)
    return jax.jit(model.init)(jax.random.key(0), np.ones((1, 1), int))["params"]


def attention(kernel, embedded):
    """[B, H, T, T], with rotary positions as products of complex numbers."""
    parts = (embedded @ np.float64(kernel)).reshape(*embedded.shape[:2], 3, 2, 2, 32)
    turns = np.exp(1j * np.arange(LENGTH)[:, None, None] * 160_000 ** -(np.arange(32) / 32))
    queries, keys = ((parts[:, :, n, :, 0] + 1j * parts[:, :, n, :, 1]) * turns for n in (0, 1))
    return special.softmax(np.einsum("bqhc,bkhc->bhqk", queries, keys.conj()).real / 8, -1)


@pytest.mark.parametrize("distance", [8, 20, 40])
@pytest.mark.slow
def test_a_fresh_repeat_head_prefers_a_repeat_to_the_token_itself_and_to_the_rest(distance):
    kernel = fresh(config_with())["discriminator"]["encoder"]["block_0"]["attention"]["qkv"]
    embedded = np.random.default_rng(0).normal(size=(200, LENGTH, 128))
    embedded[:, 3 + distance] = embedded[:, 3]
    finder, ordinary = attention(kernel["kernel"], embedded)[:, :, 3].mean(0)
    assert finder[3 + distance] > 3 * np.delete(finder, 3 + distance).max()
    assert ordinary.max() < 2 / LENGTH


@pytest.mark.slow
def test_only_the_queries_and_keys_of_those_heads_in_the_discriminators_first_layer_differ():
    given, plain = fresh(config_with()), fresh(config_with(repeat_heads=0))
    differs = jax.tree.map(np.not_equal, given, plain)
    kernel = differs["discriminator"]["encoder"]["block_0"]["attention"]["qkv"].pop("kernel")
    assert not any(leaf.any() for leaf in jax.tree.leaves(differs))
    by_part_and_head = kernel.reshape(128, 3, 2, 64).any((0, 3))
    assert by_part_and_head.tolist() == [[True, False], [True, False], [False, False]]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"architecture": "classic"}, "model.architecture is not modern"),
        ({"repeat_heads": 3}, "model.heads is only 2"),
        ({"heads": 32}, "model.width / model.heads is 4"),
    ],
)
def test_repeat_heads_that_cannot_be_made_are_refused(model, cause):
    with pytest.raises(UserError, match=rf"{cause}.*set model\.repeat_heads=0"):
        fresh(config_with(**model))
