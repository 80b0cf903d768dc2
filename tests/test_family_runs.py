"""Each kind of run, as a user has it: pre-train, trace, score, export and go on from it."""

import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from flax.traverse_util import flatten_dict, unflatten_dict
from runs import LIGHT, assert_identical, metrics, pretrain_arguments, saved_state
from small_steps import assert_close, recipe

import rtd_jax
from rtd_jax.errors import UserError
from rtd_jax.inference.loading import load_model
from rtd_jax.objectives.catalog import objective_class

pytestmark = pytest.mark.slow

TEXT = "The function returns a new list."


@pytest.fixture
def pretrain(rtd, smoke_run, tmp_path):
    def run(name, *flags, **settings):
        arguments = pretrain_arguments(smoke_run / "corpus", tmp_path / name, **settings)
        status, output, messages = rtd(*arguments, *flags, "--json")
        assert status == 0, messages
        return tmp_path / name, json.loads(output)

    return run


def test_a_masked_language_model_fills_masks_in_transformers_and_serves_frozen(
    pretrain, rtd, tmp_path
):
    run, figures = pretrain("mlm", objective_name="mlm", objective_selection="words")
    assert figures["loss"] < metrics(run)[0]["loss"] and figures["random_swap_auc"] is None
    status, shown, _ = rtd("trace", run, TEXT)
    assert status == 0 and "top candidates" in shown and "discriminator" not in shown
    assert rtd("export", run, "--out", tmp_path / "out")[0] == 0
    assert len(transformers.pipeline("fill-mask", str(tmp_path / "out"))("A [MASK] list.")) == 5

    frozen, _ = pretrain("frozen", "--init-generator", tmp_path / "out", generator_kind="frozen")
    ours, given = load_model(frozen).generator.params, load_model(tmp_path / "out").network.params
    assert_identical(ours, given)
    shutil.rmtree(tmp_path / "out")
    assert pretrain("frozen", generator_kind="frozen", train_steps=20)[1]["step"] == 20
    status, _, messages = rtd(*pretrain_arguments(run, tmp_path / "x", generator_kind="frozen"))
    assert status == 2 and "--init-generator" in messages


def test_electric_scores_a_text_by_the_negated_sum_of_its_energies(pretrain, tmp_path):
    run, _ = pretrain("electric", objective_name="electric", generator_embeddings="gdes")
    model = rtd_jax.load(run)
    model.export(tmp_path / "out")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT, return_tensors="pt")
    with torch.no_grad():
        energies = transformers.ElectraForPreTraining.from_pretrained(tmp_path / "out")(**inputs)
    for each in (model, rtd_jax.load(tmp_path / "out")):
        assert each.score(TEXT)["score"] == pytest.approx(
            -energies.logits[0, 1:-1].sum().item(), abs=1e-4
        )

    trace = model.trace(TEXT)
    assert trace["masked_tokens"] == trace["tokens"]
    assert np.flatnonzero(np.array(trace["labels"]) == 0).tolist() == trace["selected_positions"]
    with pytest.raises(UserError, match="no generator that transformers has a class for"):
        model.export(tmp_path / "towers", network="generator")


def test_a_run_extended_in_its_stable_phase_is_the_run_that_was_planned_longer(pretrain):
    settings = LIGHT | {"optimizer_schedule": "wsd", "optimizer_decay_share": 0.5}
    planned, _ = pretrain("planned", **settings, train_steps=30)
    rates = [line["learning_rate"] for line in metrics(planned) if line["split"] == "train"]
    assert rates == pytest.approx(3e-3 * np.array([1, 1, 1, 11 / 15, 6 / 15, 1 / 15]))
    extended, _ = pretrain("extended", **settings, train_steps=20)
    shutil.rmtree(extended / "checkpoints/20")
    pretrain("extended", **settings, train_steps=30)
    assert_identical(saved_state(extended), saved_state(planned))


def test_several_steps_in_a_call_change_no_result(pretrain, light_run):
    """The profile's window falls inside two calls, whose steps then go one at a time."""
    run, _ = pretrain(
        "several", **LIGHT, hardware_steps_per_call=5, profile_start_step=8, profile_steps=3
    )
    assert_close(saved_state(run), saved_state(light_run), 1e-5)
    for line, expected in zip(metrics(run), metrics(light_run), strict=True):
        assert line == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"generator.embeddings": "gdes"},
        {"generator.kind": "tied", "generator.width": None},
        {"generator.kind": "uniform"},
        {"generator.kind": "frozen"},
        {"objective.name": "electric", "generator.embeddings": "gdes"},
        {"objective.name": "mlm"},
    ],
    ids=str,
)
def test_every_method_continues_from_a_models_own_encoder(changes, smoke_run):
    config, model = recipe(changes), load_model(smoke_run)
    networks, given = objective_class(config).from_pretrained(config, model, None)
    objective = objective_class(config)(config, networks, model.tokenizer.vocabulary)
    shapes = flatten_dict(jax.eval_shape(objective.init, jax.random.key(0)))
    assert all(shapes[path].shape == leaf.shape for path, leaf in flatten_dict(given).items())
    start = objective.trained_networks(unflatten_dict(shapes | flatten_dict(given)))[0].params
    for part in ("embeddings", "encoder"):
        assert_close(start[part], model.network.params[part], 1e-7)
