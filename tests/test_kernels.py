"""Fused attention against plain attention. On a CPU, ordinary operations stand in for a kernel."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from small_steps import assert_close, make_batch, recipe

from rtd_jax.config.recipes import with_profile
from rtd_jax.config.settings import HardwareConfig
from rtd_jax.nn.attention import choice
from rtd_jax.nn.attention.choice import AttentionNeeds, choose_kernel, compute_for
from rtd_jax.nn.attention.fused import fused_attention
from rtd_jax.nn.attention.layer import Attention, plain_attention
from rtd_jax.nn.attention.mask import attention_mask
from rtd_jax.nn.layers import ComputeOptions, Dense
from rtd_jax.nn.randomness import Dropout
from rtd_jax.objectives.catalog import fresh_networks

pytestmark = pytest.mark.slow

NEEDS = AttentionNeeds(head_width=32, dropout=0, window=20)
SEGMENTS = make_batch([[5, 150, 60], [254]], length=256).segments
DROPOUT = Dropout(np.array([[1, 2], [3, 4]], np.uint32))


@pytest.mark.parametrize(
    ("kernel", "looks", "local"),
    [
        ("splash", "both", False),
        ("splash", "both", True),
        ("splash", "left", False),
        ("cudnn", "both", False),
        ("cudnn", "both", True),
        ("cudnn", "right", False),
    ],
)
def test_a_kernel_gives_plain_attention_and_its_gradient_on_packed_rows(kernel, looks, local):
    *qkv, slope = np.random.default_rng(0).normal(size=(4, 2, 256, 2, 32)).astype(np.float32)

    def run(attend, qkv):
        seen = attention_mask(SEGMENTS, looks, 20 if local else None)
        output, pull = jax.vjp(lambda qkv: attend(*qkv, seen), qkv)
        return output, pull(slope)

    fused = partial(fused_attention, compute=ComputeOptions(kernel=kernel, interpret=True))
    unfused = partial(plain_attention, dropout=Dropout(None), rate=0)
    assert_close(*(jax.jit(partial(run, attend))(qkv) for attend in (fused, unfused)), 1e-5)


@pytest.mark.parametrize("kernel", ["cudnn", "splash"])
def test_a_kernel_without_dropout_never_leaves_it_out(kernel):
    layer = Attention(
        2, 0.1, lambda width, name: Dense(width, name=name), ComputeOptions(kernel=kernel)
    )
    inputs = np.ones((2, 256, 64)), attention_mask(SEGMENTS), DROPOUT
    variables = jax.eval_shape(layer.init, jax.random.key(0), *inputs)
    with pytest.raises(ValueError, match="no dropout"):
        jax.eval_shape(layer.apply, variables, *inputs)


def test_plain_attention_in_bfloat16_keeps_no_table_for_the_backward_pass():
    layer = Attention(2, 0.1, lambda width, name: Dense(width, name=name), ComputeOptions())
    others = attention_mask(SEGMENTS), DROPOUT

    def tables(dtype):
        x = np.ones((2, 256, 64), dtype)
        variables = jax.eval_shape(layer.init, jax.random.key(0), x, *others)
        pull = jax.eval_shape(
            lambda v: jax.vjp(lambda v: layer.apply(v, x, *others), v)[1], variables
        )
        return [each.shape for each in jax.tree.leaves(pull)].count((2, 2, 256, 256))

    assert tables(jax.numpy.bfloat16) == 0 < tables(np.float32)


def test_a_kernel_that_is_wrong_or_does_not_run_gives_way_to_plain_attention(monkeypatch, caplog):
    working = ComputeOptions(kernel="cudnn", interpret=True)
    assert choice.kernel_fault(NEEDS, working, 64) is None
    settings = HardwareConfig("gpu", "bfloat16", attention="fused")
    assert compute_for(settings, [NEEDS], 64).kernel == "plain"  # a CPU cannot run it uninterpreted
    assert "does not run here" in caplog.text

    def ignoring_documents(query, key, value, seen, compute):
        everything = seen.replace(visible=seen.visible | True)
        return plain_attention(query, key, value, everything, Dropout(None), 0)

    monkeypatch.setattr(choice, "fused_attention", ignoring_documents)
    assert "differs from plain attention" in choice.kernel_fault(NEEDS, working, 64)


def chosen(name, platform, length=128, changes=None, **settings):
    config = recipe(changes or {}, name)
    hardware = with_profile(config.hardware, platform, length=length, width=256, layers=12)
    needs = [spec.attention_needs for spec in fresh_networks(config, 1000).specs.values()]
    return choose_kernel(replace(hardware, **settings), needs, length)


@pytest.mark.parametrize("name", ["small", "base", "large", "modern_small", "modern_base", "adapt"])
def test_a_recipe_gets_a_fused_kernel(name):
    assert [chosen(name, platform)[0] for platform in ("gpu", "tpu")] == ["cudnn", "splash"]


def test_dropout_gets_plain_attention_and_the_one_setting_that_buys_a_kernel():
    paper = {"model.attention_dropout": 0.1}
    kernel, reason = chosen("base", "gpu", changes=paper)
    assert kernel == "plain" and reason.endswith("model.attention_dropout=0")
    assert "attention_dropout" not in chosen("base", "gpu", changes=paper, dtype="float32")[1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"length": 101}, "101"),
        ({"dtype": "float32"}, "bfloat16"),
        ({"attention": "plain"}, "is plain"),
    ],
)
def test_plain_attention_comes_with_its_reason(changes, cause):
    kernel, reason = chosen("modern_base", "gpu", **changes)
    assert kernel == "plain" and cause in reason
