"""Fused attention against plain attention. The Pallas kernels are interpreted on the CPU."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from small_steps import MODERN, assert_close, make_batch, make_objective, recipe

from rtd_jax.config import HardwareConfig
from rtd_jax.nn import kernel_check, kernels
from rtd_jax.nn.attention import plain_attention
from rtd_jax.nn.kernels import choose_kernel, fused_attention
from rtd_jax.nn.layers import Compute
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.sight import sight
from rtd_jax.recipes import with_profile
from rtd_jax.specs import pair_spec
from rtd_jax.training.parallel import AXIS, Layout
from rtd_jax.workflows.hardware import compute_for

SPEC = make_objective(
    MODERN | {"model.width": 64, "model.local_window": 20}
).model.spec.discriminator
SEGMENTS = make_batch([[5, 150, 60], [254]], length=256).segments
DROPOUT = Dropout(np.array([[1, 2], [3, 4]], np.uint32))


@pytest.mark.parametrize(
    ("kernel", "rate", "looks", "local"),
    [
        ("splash", 0, "both ways", False),
        ("splash", 0, "left", True),
        ("triton", 0.3, "both ways", False),
        ("triton", 0.3, "both ways", True),
        ("triton", 0, "right", False),
    ],
)
def test_a_kernel_gives_plain_attention_and_its_gradient_on_packed_rows(kernel, rate, looks, local):
    rng = np.random.default_rng(0)
    qkv, slope = (rng.normal(size=(2, 256, *n, 2, 32)).astype(np.float32) for n in ([3], []))

    def run(attend, qkv):
        seen = sight(SPEC, SEGMENTS, looks, local=local)
        output, pull = jax.vjp(lambda qkv: attend(qkv, seen, DROPOUT, rate), qkv)
        return output, pull(slope)

    fused = partial(fused_attention, compute=Compute(kernel=kernel, interpret=True))
    ours, plain = (jax.jit(partial(run, attend))(qkv) for attend in (fused, plain_attention))
    assert_close(ours, plain, 1e-5)


def test_a_kernel_is_given_each_devices_own_rows():
    layout = Layout("jit", AbstractMesh((2,), (AXIS,), axis_types=(AxisType.Auto,)))

    def attend(qkv):
        seen = sight(SPEC, SEGMENTS, "both ways", local=False)
        return fused_attention(qkv, seen, DROPOUT, 0, Compute(kernel="splash"))

    traced = jax.make_jaxpr(layout._on_mesh(attend))(np.ones((2, 256, 3, 2, 32), np.float32))
    [split] = [each for each in traced.eqns if each.primitive.name == "shard_map"]
    assert (1, 256, 3, 2, 32) in [each.aval.shape for each in split.params["jaxpr"].invars]


@pytest.mark.parametrize("kernel", ["cudnn", "splash"])
def test_a_kernel_without_dropout_never_leaves_it_out(kernel):
    seen = sight(SPEC, SEGMENTS, "both ways", local=False)
    with pytest.raises(ValueError, match="no dropout"):
        fused_attention(np.ones((2, 256, 3, 2, 32)), seen, DROPOUT, 0.1, Compute(kernel=kernel))


def test_a_kernel_that_is_wrong_or_does_not_run_gives_way_to_plain_attention(monkeypatch, caplog):
    spec = replace(SPEC, attention_dropout=0)
    working = Compute(kernel="triton", interpret=True)
    assert kernel_check.kernel_fault(spec, working, 64) is None
    settings = HardwareConfig("gpu", "bfloat16", attention="fused")
    assert compute_for(settings, [spec], 64).kernel == "plain"  # a CPU cannot run it uninterpreted
    assert "does not run here" in caplog.text

    def ignoring_documents(qkv, seen, dropout, rate, compute):
        return plain_attention(qkv, seen.replace(visible=seen.visible | True), dropout, rate)

    monkeypatch.setattr(kernel_check, "fused_attention", ignoring_documents)
    assert "differs from plain attention" in kernel_check.kernel_fault(spec, working, 64)


def chosen(name, platform, length=128, **settings):
    config = recipe(name=name)
    hardware = with_profile(config.hardware, platform, length=length, width=256, layers=12)
    pair = pair_spec(config, 1000)
    return choose_kernel(
        replace(hardware, **settings), [pair.generator, pair.discriminator], length
    )


@pytest.mark.parametrize("name", ["modern_small", "modern_base"])
def test_the_modern_recipes_get_a_fused_kernel(name, monkeypatch):
    assert [chosen(name, platform)[0] for platform in ("gpu", "tpu")] == ["triton", "splash"]
    monkeypatch.setattr(kernels, "_has_triton", lambda: False)
    assert chosen(name, "gpu")[0] == "cudnn"


def test_dropout_gets_the_kernel_that_has_it_or_else_plain_attention(monkeypatch):
    assert chosen("base", "gpu")[0] == "triton"
    monkeypatch.setattr(kernels, "_has_triton", lambda: False)
    for platform in ("gpu", "tpu"):
        kernel, reason = chosen("base", platform)
        assert kernel == "plain" and "attention_dropout" in reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"length": 100}, "100"),
        ({"dtype": "float32"}, "bfloat16"),
        ({"attention": "plain"}, "is plain"),
    ],
)
def test_plain_attention_comes_with_its_reason(changes, cause):
    kernel, reason = chosen("modern_base", "gpu", **changes)
    assert kernel == "plain" and cause in reason
