"""`rtd benchmark`, and the scripts that hold it against the peer."""

import json
import runpy
import sysconfig
from dataclasses import asdict, replace

import jax.numpy as jnp
import pytest
import torch
from runs import TESTS, finish, started
from small_steps import MODERN, VOCABULARY, make_objective
from test_public_surface import assert_fields
from torch.utils.flop_counter import FlopCounterMode

from rtd_jax.models.catalog import spec_to_json
from rtd_jax.runs import benchmark
from rtd_jax.training import flops
from rtd_jax.training.trainer import OutOfMemory

pytestmark = pytest.mark.slow

BENCHMARKS = TESTS.parent / "benchmarks"


def test_the_benchmarks_figures_agree_with_each_other(rtd):
    result = json.loads(
        rtd("benchmark", "--config=smoke:cpu", "--set=objective.name=mlm", "--steps=3", "--json")[1]
    )
    assert result["tokens_per_second"] * result["step_seconds"] == pytest.approx(8 * 32)
    assert result["recipe_hours"] * 3600 == pytest.approx(20 * result["step_seconds"])
    assert 0 < result["model_flops_per_second"] < result["matmul_flops_per_second"]
    assert result["compile_seconds"] > 0 and result["peak_memory_mb"] > 100
    assert (result["share_of_peak"], result["attention"]) == (None, "plain")
    assert_fields("benchmark", result)


def test_a_sweep_recommends_the_fastest_setting_that_fits_at_the_recipes_length(rtd, monkeypatch):
    class Machine:
        """It has four devices. Each holds 256 tokens, and is faster on more and shorter rows."""

        def __init__(self, recipe, devices=None):
            self.length, self.size = recipe.train.sequence_length, recipe.hardware.microbatch_size
            self.devices = devices or 4
            if self.length * self.size > 256:
                raise OutOfMemory("Out of memory", self.size)

        def measure(self, calls):
            rate = self.devices * self.size / self.length
            setting = {"devices": self.devices, "microbatch_size": self.size, "dtype": "float32"}
            figures = ("tokens_per_second", "model_flops_per_second", "recipe_hours")
            return setting | dict.fromkeys(figures, rate)

    monkeypatch.setattr(benchmark, "StepTimer", Machine)
    monkeypatch.setattr(flops, "matmul_rate", lambda dtype: 1e9)
    command = ["benchmark", "--config=smoke", "--set=train.batch_size=128", "--sweep"]
    result = json.loads(rtd(*command, "--set=hardware.microbatch_size=32", "--json")[1])
    tried = {tuple(row.values())[:4] for row in result["sweep"]}
    assert tried == {
        *[(4, 32, 8, True), (4, 32, 4, True), (4, 32, 16, False), (4, 32, 32, False)],
        *[(1, 32, 8, True), (2, 32, 8, True), (4, 16, 16, True), (4, 64, 4, True)],
    }
    assert tuple(result["recommended"].values())[:3] == (4, 32, 8)
    assert_fields("a row of a sweep", result["recommended"])
    shown = rtd(*command, "--set=hardware.microbatch_size=2")[1]
    assert "hardware.microbatch_size=8" in shown


@pytest.mark.parametrize(
    "changes", [{}, MODERN | {"model.embedding_width": None, "objective.correction_weight": 1}]
)
def test_the_count_of_operations_is_pytorchs(changes):
    # With dropout, PyTorch's attention is made of products that its counter sees.
    objective = make_objective(
        changes | {"model.layers": 3, "model.attention_dropout": 0.1},
        "small",
        replace(VOCABULARY, size=1000),
    )
    specs = {name: spec_to_json(spec) for name, spec in objective.networks.specs.items()}
    peer = runpy.run_path(str(BENCHMARKS / "peer.py"))["Pair"](
        specs, asdict(objective.config.objective), gdes=False
    )
    with FlopCounterMode(display=False) as counter:
        peer(torch.randint(4, 1000, (1, 128))).backward()
    assert objective.flops_per_row() == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        *[("TPU v5e", 197), ("TPU v5 lite", 197), ("TPU v5p", 459), ("TPU v5", 459)],
        *[("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA L40S", 362)],
        *[("NVIDIA L4", 121), ("NVIDIA RTX A1000", None), ("cpu", None)],
    ],
)
def test_a_chip_has_its_published_peak_under_each_of_its_names(kind, teraflops):
    assert flops.peak_rate(kind, jnp.bfloat16) == (teraflops and teraflops * 1e12)


def test_the_gpu_script_runs_uninstalled_keeps_its_deadline_and_joins_its_parts(tmp_path):
    # With -S, Python skips the file through which an editable install is found.
    script = ["-S", BENCHMARKS / "gpu.py", "--cpu", f"--out={tmp_path}/out"]
    bare = {"PYTHONPATH": sysconfig.get_path("purelib")}
    late = [*script, "no_such_recipe:ours", "small:eager", "--minutes=0.005"]
    with started(late, tmp_path / "first", **bare) as process:
        assert "no recipe 'no_such_recipe'" in finish(process, 1)
    for parts in (["small:ours"], ["small:peer", "numerics"]):
        with started([*script, *parts], tmp_path / "second", **bare) as process:
            shown = finish(process)
    _, cut, ours, peer, *checks = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert "did not finish in" in cut["error"]
    assert f"| - | {peer['step_seconds'] / ours['step_seconds']:.2f} |" in shown
    assert [0 < each["gradient_error"] < 0.03 for each in checks] == [True] * 4
