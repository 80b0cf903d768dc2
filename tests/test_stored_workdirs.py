"""Workdirs of each format, and exports, that every later release must open. Never remake them."""

import json
import shutil

import numpy as np
import pytest
from runs import TESTS, metrics, saved_steps

import rtd_jax
from rtd_jax.checkpoints.upgrades import FORMAT

pytestmark = pytest.mark.slow


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request):
    return TESTS / f"fixtures/workdir-v{request.param}"


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def test_a_stored_pre_training_run_scores_as_it_did(stored, expected):
    result = rtd_jax.load(stored / "pretrained").score(expected["text"])
    assert result["tokens"] == expected["tokens"]
    np.testing.assert_allclose(result["replaced_probability"], expected["replaced"], atol=1e-5)


@pytest.mark.parametrize("name", ["finetuned", "exported"])
def test_a_stored_fine_tuning_run_and_its_export_predict_as_they_did(name, stored, expected):
    result = rtd_jax.load(stored / name).predict(expected["text"])
    assert result["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)


@pytest.mark.parametrize("data", ["text.txt", "pretrained/corpus"])
def test_a_stored_run_resumes_with_its_optimizer_state(data, stored, expected, tmp_path, rtd):
    """It was stopped at step 4 of 8. The expected loss is that of the run that was not."""
    workdir = shutil.copytree(stored / "pretrained", tmp_path / "run")
    status, _, _ = rtd(
        "pretrain",
        "--config",
        stored / "recipe.py",
        "--data",
        stored / data,
        "--workdir",
        workdir,
    )
    assert status == 0 and saved_steps(workdir) == [4, 8]
    assert metrics(workdir)[-1]["loss"] == pytest.approx(expected["final_loss"], rel=1e-4)


def test_the_second_format_has_a_checkpoint_in_parts_and_mistakes_for_its_report(tmp_path, rtd):
    stored = TESTS / "fixtures/workdir-v2"
    assert (stored / "pretrained/checkpoints/4/host-1/blocks.safetensors").exists()
    assert rtd("report", stored / "finetuned", "--out", tmp_path / "page.html")[0] == 0
    worst = json.loads((stored / "finetuned/mistakes.json").read_text())["worst_errors"][0]
    assert worst["text"] in (tmp_path / "page.html").read_text()


def test_a_workdir_of_a_later_format_is_refused(stored, tmp_path):
    workdir = shutil.copytree(stored / "pretrained", tmp_path / "run")
    record = json.loads((workdir / "config.json").read_text())
    (workdir / "config.json").write_text(json.dumps(record | {"rtd_jax_workdir": FORMAT + 1}))
    with pytest.raises(rtd_jax.UserError, match="newer rtd_jax"):
        rtd_jax.load(workdir)
