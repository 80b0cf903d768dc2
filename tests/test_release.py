"""Runs of every objective and task that 09ba105 stored, and the numbers that it gave for them."""

import json
import shutil
from pathlib import Path

import jax
import pytest
from runs import TESTS

import rtd_jax

pytestmark = pytest.mark.slow

RELEASE = TESTS / "fixtures/release-09ba105"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
TEXT = "the cook sold the bread."


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "stored", tmp_path / "stored"))


def assert_holds(found, expected, place=""):
    """A later release may add fields, and another processor may round in another way."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(found[name], value, f"{place}.{name}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), place
    else:
        assert found == expected, place


def recipe(objective, architecture):
    config = rtd_jax.get_config()
    config.tokenizer.vocab_size = 64
    config.model.update(architecture=architecture, layers=2, width=8, heads=1, init_scale=0.3)
    config.model.update(feed_forward_width=8, max_positions=32, local_window=2)
    config.generator.layers, config.objective.name = 1, objective
    config.optimizer.update(name="adamw", learning_rate=0.02, warmup_steps=1)
    config.train.update(steps=4, batch_size=4, sequence_length=16)
    config.data.heldout_share, config.evaluation.rows = 0.3, 8
    config.checkpoint.every_steps = config.log.every_steps = 2
    return config


def shapes(model):
    return [
        f"{jax.tree_util.keystr(path, simple=True, separator='/')}{leaf.shape}"
        for path, leaf in jax.tree.leaves_with_path(model.params)
    ]


def exported(model, name):
    result = model.export(f"{name}-export")
    return result, json.loads(Path(result["out"], "config.json").read_text())


@pytest.mark.parametrize("name", ["mlm", "electric"])
def test_a_stored_encoder_embeds_traces_and_exports_as_it_did(name):
    model, expected = rtd_jax.load(name), EXPECTED["stored_encoders"]
    found = [shapes(model), model.embed(TEXT).tolist(), model.trace(TEXT), *exported(model, name)]
    assert_holds(found, expected[name])
    if name == "electric":
        assert_holds(
            [model.score(TEXT), rtd_jax.load("electric-export").score(TEXT)], expected["score"]
        )


@pytest.mark.parametrize("task", ["regression", "tagging", "qa"])
def test_a_stored_task_model_and_its_export_predict_as_they_did(task):
    model, inputs = rtd_jax.load(task), [("who sold?", TEXT) if task == "qa" else TEXT]
    found = [shapes(model), model.predict(inputs), *exported(model, task)]
    found.append(rtd_jax.load(f"{task}-export").predict(inputs))
    assert_holds(found, EXPECTED["stored_task_models"][task])


def test_a_stored_run_resumes_with_the_attention_dropout_that_it_began_with():
    shutil.rmtree("mlm/checkpoints/4")
    for _ in range(2):  # the second time, from the record that the first has rewritten
        figures = rtd_jax.pretrain(recipe("mlm", "modern"), data="text.txt", workdir="mlm")
        assert_holds(figures, EXPECTED["resumed_run"])


def test_training_with_the_settings_of_then_gives_the_numbers_of_then():
    config = recipe("rtd", "classic")
    config.model.attention_dropout = 0.1
    figures = rtd_jax.pretrain(config, data="text.txt", workdir="new", init="mlm")
    files = {"train": "scores.csv", "validation": "scores.csv", "workdir": "tuned"}
    settings = {"train.epochs": 2, "train.attention_dropout": 0.1}
    scores = rtd_jax.finetune("new", task="regression", **files, settings=settings)
    assert_holds([figures, scores], EXPECTED["new_runs"])
