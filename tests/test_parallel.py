import pickle
import shutil
from functools import partial

import jax
import layout_worker
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from runs import (
    LIGHT,
    RTD,
    TESTS,
    finish,
    metrics,
    pretrain_arguments,
    saved_state,
    started,
    two_hosts,
)
from small_steps import assert_close, make_feed, make_objective, recipe, uneven_batch

from rtd_jax.config.recipes import with_profile
from rtd_jax.config.settings import OptimizerConfig
from rtd_jax.data.batch import Batch, Vocabulary
from rtd_jax.nn.attention.choice import choose_kernel
from rtd_jax.nn.layers import ComputeOptions
from rtd_jax.objectives.catalog import fresh_networks
from rtd_jax.objectives.rtd import ReplacedTokenDetection
from rtd_jax.storage.folder import Folder
from rtd_jax.training.parallel import AXIS, DeviceLayout
from rtd_jax.training.step import TrainStep
from rtd_jax.training.trainer import largest_divisor

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def one_device():
    return layout_worker.measure("pmap", 1)


def check_gradients(path, one_device):
    results = pickle.loads(path.read_bytes())
    for result in [one_device, *results.values()]:
        assert_close(result["gradients"], one_device["gradients"], 1e-5)
        assert_close(result["sums"], one_device["sums"], 1e-5)
        assert_close(result["whole batch"], layout_worker.InBatchNegatives().expected(), 1e-5)
    return results


def test_every_mode_on_several_devices_gives_the_same_gradients(tmp_path, one_device):
    layouts = ["pmap:8", "jit:2", "fsdp:8"]
    command = [TESTS / "layout_worker.py", tmp_path / "out", *layouts]
    with started(command, tmp_path / "log", JAX_NUM_CPU_DEVICES=8) as process:
        finish(process)
    results = check_gradients(tmp_path / "out", one_device)
    assert list(results) == layouts
    assert 1 / 8 <= results["fsdp:8"]["share"] < 1.25 / 8  # vectors are not split


def test_deberta_gives_the_same_gradients_when_its_rows_or_its_weights_are_split(tmp_path):
    command = [TESTS / "layout_worker.py", tmp_path / "out", "pmap:2:deberta", "fsdp:4:deberta"]
    with started(command, tmp_path / "log", JAX_NUM_CPU_DEVICES=4) as process:
        alone = layout_worker.measure("pmap", 1, "deberta")
        finish(process)
    assert len(check_gradients(tmp_path / "out", alone)) == 2


def test_two_processes_give_the_same_gradients(tmp_path, one_device):
    command = [
        TESTS / "layout_worker.py",
        tmp_path / "out",
        *(f"{mode}:4" for mode in ("pmap", "fsdp")),
    ]
    with two_hosts(command, tmp_path, JAX_NUM_CPU_DEVICES=2) as processes:
        for process in processes:
            finish(process)
    assert len(check_gradients(tmp_path / "out", one_device)) == 2


def test_a_checkpoint_passes_from_layout_to_layout(tmp_path, light_run, text_file, rtd, bucket):
    """Each leg redoes the end of a run in an object store, from where the leg before it saved."""
    workdir = Folder(f"{bucket}/run")
    shutil.copytree(light_run, workdir.path)
    workdir.push_all()
    workdir.drop_mirror()

    def leg(back_to, **settings):
        for step in range(back_to + 1, 21):
            (workdir / f"checkpoints/{step}").clear()
        saving = {"checkpoint_every_steps": 2, "checkpoint_keep": 9}
        return pretrain_arguments(text_file, workdir, **LIGHT, **saving, **settings)

    arguments = leg(10, parallel_mode="fsdp", hardware_remat=True)
    with started(RTD + arguments, tmp_path / "log", JAX_NUM_CPU_DEVICES=8) as process:
        assert "Resuming from step 10" in finish(process)
    with two_hosts(RTD + leg(12, parallel_mode="fsdp"), tmp_path) as processes:
        assert all("Resuming from step 12" in finish(process) for process in processes)
    with started(RTD + leg(14), tmp_path / "log", JAX_NUM_CPU_DEVICES=2) as process:
        assert "Resuming from step 14" in finish(process)
    status, _, messages = rtd(*leg(16, parallel_mode="jit", hardware_microbatch_size=2))
    assert status == 0 and "Resuming from step 16" in messages

    assert_close(saved_state(str(workdir)), saved_state(light_run), 1e-4)
    assert metrics(str(workdir))[-1] == pytest.approx(metrics(light_run)[-1], abs=1e-3)


def lowered(config, mode, platform):
    """The step for eight accelerators. With cuDNN it is for one, since JAX wants a real device."""
    rows, length = config.train.batch_size, config.train.sequence_length
    sizes = {"length": length, "width": config.model.width, "layers": config.model.layers}
    hardware = with_profile(config.hardware, "gpu" if platform == "cuda" else "tpu", **sizes)
    networks = fresh_networks(config, 30_522)
    kernel, _ = choose_kernel(hardware, [networks.encoder.attention_needs], length)
    vocabulary, compute = Vocabulary(30_522, 0, 1, 2, 3, (0,)), ComputeOptions.of(hardware, kernel)
    objective = ReplacedTokenDetection(config, networks, vocabulary, compute)
    microbatches = rows // 8 // largest_divisor(rows // 8, hardware.microbatch_size)
    step = TrainStep(objective, config.optimizer, microbatches)

    state = jax.eval_shape(step.init, 0)
    table = np.zeros((rows, length), np.int32)
    eight = AbstractMesh((8,), (AXIS,), axis_types=(AxisType.Auto,))
    jitted = DeviceLayout(mode, None if kernel == "cudnn" else eight).jit_step(step, state)
    traced = jitted.trace(state, make_feed(Batch(table, table, table)))
    return traced.lower(lowering_platforms=(platform,))


@pytest.mark.parametrize(
    ("name", "mode", "platform"),
    [("small", "pmap", "cuda"), ("base", "jit", "tpu"), ("large", "fsdp", "cuda")],
)
def test_the_papers_recipes_lower_for_eight_accelerators_and_reuse_the_state(name, mode, platform):
    step = lowered(recipe({"hardware.scan": True}, name), mode, platform)
    (state, inputs), _ = step.args_info
    assert all(each.donated for each in jax.tree.leaves(state))
    assert not any(each.donated for each in jax.tree.leaves(inputs))


@pytest.mark.parametrize(
    ("platform", "call"),
    [("tpu", "tpu_custom_call"), ("cuda", "cudnn$fmhaScaleBiasSoftmaxBackward")],
)
def test_a_modern_recipe_lowers_with_its_fused_kernel(platform, call, monkeypatch):
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    monkeypatch.setattr(version, lambda: 91_200)  # all that JAX asks of the library itself
    config = recipe({"model.layers": 2, "generator.layers": 1}, "modern_base")
    assert call in lowered(config, "fsdp", platform).as_text()  # only the text names a kernel


def test_gradients_cross_the_devices_once_however_many_microbatches_there_are():
    step = TrainStep(make_objective(), OptimizerConfig(), microbatches=4)
    state, feed = jax.eval_shape(step.init, 0), make_feed(uneven_batch(8))
    traced = jax.make_jaxpr(partial(step.gradients, axis=AXIS), axis_env=[(AXIS, 8)])(state, feed)
    sums = [each for each in traced.eqns if each.primitive.name == "psum"]
    assert str(traced).count("psum[") == len(sums)  # so none is inside the loop
    shapes = [value.aval.shape for each in sums for value in each.invars]
    assert shapes.count(state.params["embeddings"]["tokens"].shape) == 1
