"""Pre-training continues from released weights, whichever networks were released."""

import functools
import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from hub_models import TOKENS, assert_same, load_stock, reference, save

import rtd_jax
from rtd_jax.config.parsing import flatten, update
from rtd_jax.config.settings import PretrainConfig
from rtd_jax.errors import UserError
from rtd_jax.inference.loading import load_model
from rtd_jax.objectives.rtd import ReplacedTokenDetection

pytestmark = pytest.mark.slow

ROW = np.array([[0, 7, 8, 4, 7, 10, 2]])


def recipe(**changes):
    """Twelve layers of width 256, and a generator of a quarter of that width."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return update(PretrainConfig(), {"generator.width": 64, "model.dropout": 0.25} | changes)


@pytest.fixture
def stored(tmp_path_factory):
    return lambda model, **options: load_model(save(model, tmp_path_factory.mktemp("m"), **options))


def start(config, model, generator=None):
    """The pair, its loaded weights, and the parts that start fresh. The weights must all fit."""
    networks, params = ReplacedTokenDetection.from_pretrained(config, model, generator)
    objective = ReplacedTokenDetection(config, networks, model.tokenizer.vocabulary)
    wanted = dict(flatten(jax.eval_shape(objective.init, jax.random.key(0))))
    loaded = dict(flatten(params))
    assert {key: wanted[key].shape for key in loaded} == jax.tree.map(np.shape, loaded)
    fresh = {".".join(key.split(".")[:2]) for key in wanted.keys() - loaded.keys()}
    return objective.model, params, fresh


def assert_logits(ours, model):
    with torch.no_grad():
        np.testing.assert_allclose(ours, model(torch.tensor(ROW)).logits, atol=1e-4)


def test_a_released_pair_keeps_both_networks_and_shares_its_embeddings(stored):
    discriminator = reference("ElectraForPreTraining")
    generator = reference("ElectraForMaskedLM", seed=1, hidden_size=8)
    generator.electra.embeddings.load_state_dict(discriminator.electra.embeddings.state_dict())
    pair, params, fresh = start(recipe(), stored(discriminator), stored(generator))

    assert pair.networks.embeddings == "shared"
    assert not fresh
    assert {(x.dropout, x.attention_dropout) for x in pair.networks.specs.values()} == {(0.25, 0)}
    guesses, logits = jax.jit(pair.apply)({"params": params}, ROW)
    assert_logits(guesses, generator)
    assert_logits(logits, discriminator)


def test_a_generator_with_other_embeddings_keeps_them(stored):
    discriminator, generator = reference("ElectraForPreTraining"), reference("BertForMaskedLM", 1)
    pair, params, fresh = start(recipe(), stored(discriminator), stored(generator))

    assert pair.networks.embeddings == "separate"
    assert not fresh
    guesses, logits = jax.jit(pair.apply)({"params": params}, ROW)
    assert_logits(guesses, generator)
    assert_logits(logits, discriminator)


def test_a_workdir_continues_with_all_that_it_trained(smoke_run):
    run = load_model(smoke_run)
    pair, params, _ = start(recipe(), run)
    assert pair.networks.specs["generator"] == replace(run.generator.spec, dropout=0.25)
    assert_same(params, run.run.params)


@pytest.mark.parametrize(
    ("class_name", "layers_and_width", "also_fresh"),
    [
        ("ElectraForPreTraining", (4, 8), set()),
        ("BertForTokenClassification", (4, 8), {"discriminator.head"}),
        ("ModernBertModel", (1, 32), {"discriminator.head"}),
    ],
)
def test_a_missing_generator_starts_fresh_in_the_recipes_proportion(
    class_name, layers_and_width, also_fresh, stored
):
    pair, _, fresh = start(recipe(), stored(reference(class_name, num_hidden_layers=4)))
    assert (
        pair.networks.specs["generator"].layers,
        pair.networks.specs["generator"].width,
    ) == layers_and_width
    assert pair.networks.embeddings == "shared"
    assert fresh == {"generator.encoder", "generator.head"} | also_fresh


@pytest.mark.parametrize("family", ["Bert", "ModernBert"])
def test_a_masked_language_model_lends_its_lower_layers_to_the_generator(family, stored, caplog):
    caplog.set_level("INFO")
    model, cut = (reference(f"{family}ForMaskedLM", num_hidden_layers=n) for n in (4, 2))
    assert not cut.load_state_dict(model.state_dict(), strict=False).missing_keys
    config = recipe(generator__width=128, objective__correction_weight=1.0)
    pair, params, fresh = start(config, stored(model))

    def guess(rtd):
        hidden = rtd.discriminator.encode(ROW)
        return rtd.generator(ROW), rtd.discriminator.correct(hidden).logits()[..., : len(TOKENS)]

    assert fresh == {"discriminator.head"}
    assert pair.networks.embeddings == "shared"
    assert "lowest 2 of 4 layers" in caplog.text
    guesses, corrections = jax.jit(functools.partial(pair.apply, method=guess))({"params": params})
    assert_logits(guesses, cut)
    assert_logits(corrections, model)


def test_rows_beyond_the_tokenizer_cannot_be_sampled(stored):
    pair, params, _ = start(recipe(), stored(reference("BertForMaskedLM", vocab_size=300)))
    generator = pair.bind({"params": params}).generator
    logits = generator.guess(np.ones((1, 1, 32), np.float32)).logits()
    assert np.flatnonzero(np.isfinite(logits)).tolist() == list(range(len(TOKENS)))


@pytest.mark.parametrize(
    ("class_name", "tokens", "message"),
    [
        ("ElectraForPreTraining", TOKENS, "cannot be the generator"),
        ("ElectraForMaskedLM", [*TOKENS[:-1], "other"], "different tokenizers"),
    ],
)
def test_a_generator_that_does_not_fit_is_refused(class_name, tokens, message, stored):
    discriminator = stored(reference("ElectraForPreTraining"))
    with pytest.raises(UserError, match=message):
        start(recipe(), discriminator, stored(reference(class_name), tokens=tokens))


def test_a_bert_trains_on_a_fresh_schedule_and_exports_as_electra(text_file, tmp_path):
    bert = reference("BertForMaskedLM", num_hidden_layers=1)
    config = rtd_jax.get_config("smoke")
    config.train.steps, config.log.every_steps, config.optimizer.learning_rate = 4, 1, 1e-4
    init, workdir = save(bert, tmp_path / "bert"), tmp_path / "run"
    rtd_jax.pretrain(config, data=text_file, workdir=workdir, init=init)

    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line["split"] == "train"] == [1, 2, 3, 4]
    rtd_jax.load(workdir).export(tmp_path / "out")
    trained = load_stock(tmp_path / "out").electra.state_dict()
    moves = [(trained[name] - old).abs().max() for name, old in bert.bert.state_dict().items()]
    assert 0 < max(moves) < 1e-3
    assert "model.width" not in (tmp_path / "out/README.md").read_text()  # the recipe's went unused
