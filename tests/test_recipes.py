from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from small_steps import VOCABULARY, make_objective, recipe

import rtd_jax
from rtd_jax import UserError
from rtd_jax.config.parsing import parse_assignments
from rtd_jax.config.recipes import recipe_names, with_profile
from rtd_jax.config.settings import HardwareConfig, PretrainConfig
from rtd_jax.data.batch import Vocabulary
from rtd_jax.models.conversion import hub_config
from rtd_jax.objectives.catalog import fresh_networks
from rtd_jax.training import devices


def with_settings(*assignments):
    return recipe(parse_assignments(assignments, PretrainConfig))


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_describes_networks_that_fit_its_rows(name):
    config = recipe(name=name)
    assert fresh_networks(config, 1000).max_positions >= (config.train.sequence_length or 8)


@pytest.mark.parametrize(
    ("name", "shape", "generator", "run"),
    [
        ("small", (12, 256, 4, 128), (12, 64, 1, 256), (0.15, 5e-4, 128, 128, 1_000_000)),
        ("base", (12, 768, 12, 768), (12, 256, 4, 1024), (0.15, 2e-4, 256, 512, 766_000)),
        ("large", (24, 1024, 16, 1024), (24, 256, 4, 1024), (0.25, 2e-4, 2048, 512, 400_000)),
    ],
)
def test_the_papers_recipes_have_the_papers_numbers(name, shape, generator, run):
    config = recipe(name=name)
    small, big = fresh_networks(config, 30_522).specs.values()
    train, optimizer = config.train, config.optimizer
    assert (big.layers, big.width, big.heads, big.embedding_width) == shape
    assert (small.layers, small.width, small.heads, small.feed_forward_width) == generator
    assert run[:2] == (config.objective.selection_rate, optimizer.learning_rate)
    assert run[2:] == (train.batch_size, train.sequence_length, train.steps)
    assert (optimizer.name, optimizer.warmup_steps, big.dropout) == ("paper_adam", 10_000, 0.1)
    assert small.attention_dropout == big.attention_dropout == 0  # our one departure here


@pytest.mark.parametrize("name", ["deberta_xsmall", "deberta_base", "deberta_large"])
def test_debertas_recipes_mask_every_selected_token(name):
    assert recipe(name=name).objective.mask_share == 1


@pytest.mark.parametrize(("mode", "rows"), [("pmap", 31), ("fsdp", 33)])
def test_a_v5e_uses_the_memory_that_the_state_leaves_it(mode, rows, monkeypatch):
    """Of 15.75 GiB, 135M weights take 2.16 GB or, among 8 chips, 1.28. A row may take 472 MB."""
    chip = SimpleNamespace(memory_stats=lambda: {"bytes_limit": int(15.75 * 2**30)})
    monkeypatch.setattr(jax, "local_devices", lambda: [chip])
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    monkeypatch.setattr(devices, "find_platform", lambda _: "tpu")
    config = recipe({"parallel.mode": mode}, "base")
    chosen = devices.with_hardware(config, 135_000_000, length=512, width=768, layers=12)
    assert chosen.hardware.microbatch_size == rows


def test_small_has_as_many_parameters_as_transformers_electra():
    import torch
    import transformers

    objective = make_objective(name="small", vocabulary=Vocabulary(30_592, 0, 1, 2, 3, ()))
    shapes = objective.trained_networks(jax.eval_shape(objective.init, jax.random.key(0)))[0].params
    with torch.device("meta"):
        theirs = transformers.ElectraForPreTraining(transformers.ElectraConfig(vocab_size=30_592))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == theirs.num_parameters()


def test_numpys_numbers_are_numbers():
    config = recipe({"train.steps": np.int64(7), "optimizer.learning_rate": np.float32(0.5)})
    assert repr((config.train.steps, config.optimizer.learning_rate)) == "(7, 0.5)"


def test_values_are_read_as_their_keys_types():
    config = with_settings(
        "train.steps=1e6",
        "objective.disallow_correct=true",
        "optimizer.learning_rate=1",
        "generator.width=None",
        "data.text_field=2020",
        "data.weights=3,1",
    )
    assert repr((config.train.steps, config.optimizer.learning_rate)) == "(1000000, 1.0)"
    assert (config.objective.disallow_correct, config.generator.width) == (True, None)
    assert (config.data.text_field, config.data.weights) == ("2020", (3.0, 1.0))
    assert with_settings("objective.disallow_correct=False").objective.disallow_correct is False


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.stpes=5", "Did you mean 'train.steps'"),
        ("learning_rate=1", "Did you mean 'optimizer.learning_rate'"),
        ("optimizer.learning_rate=1e999", "a number above 0"),
        ("parallel.mode=fdsp", "Did you mean 'fsdp'"),
        ('objective.disallow_correct="False"', "True or False, without quotes"),
        ("train.steps=2.5", "train.steps must be a whole number"),
        ("train.steps=True", "train.steps must be a whole number"),
        ("train.batch_size=0", "of 1 or more"),
        ("seed=" + "9" * 400, "seed must be"),
        ("model.dropout=1", "from 0 to below 1"),
        ("optimizer.learning_rate=nan", "a number above 0"),
        ("train.steps", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_remedy(assignment, message):
    with pytest.raises(UserError, match=message):
        with_settings(assignment)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.architecture": "modren"}, "Did you mean 'modern'"),
        ({"objective.name": "elektric"}, "Did you mean 'electric'"),
        ({"model.heads": 5}, "multiple of model.heads"),
        ({"model.architecture": "modern"}, "only at equal width"),
        ({"model.architecture": "modern", "model.embedding_width": 8}, "no projection"),
        ({"generator.max_positions": 64}, "share their embeddings"),
    ],
)
def test_settings_that_cannot_go_together_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        fresh_networks(recipe(changes), 100)


@pytest.mark.parametrize(
    ("name", "message"),
    [("smal", "Did you mean 'small'"), ("tiny:cuda", "no hardware 'cuda'"), ("no.py", "not exist")],
)
def test_an_unknown_recipe_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        rtd_jax.get_config(name)


def own_recipe(tmp_path, line):
    path = tmp_path / "mine.py"
    start = "import rtd_jax\ndef get_config():\n    config = rtd_jax.get_config('tiny')\n"
    path.write_text(f"{start}    {line}\n    return config\n")
    return path


def test_a_users_own_file_is_a_recipe(tmp_path):
    config = rtd_jax.get_config(f"{own_recipe(tmp_path, 'config.train.steps = 7')}:tpu")
    assert (config.train.steps, config.model.width, config.hardware.platform) == (7, 128, "tpu")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.train.stpes = 7", r'(?s)mine.py, line 4.*Did you mean "steps"'),
        ("config.data.deduplicate = 'False'", "mine.py, line 4.*deduplicate"),
        ("config.hardware.remat = 'False'", "hardware.remat must be True or False"),
        ("config.unlock(); config.trian = {'steps': 1}", "Did you mean 'train.steps'"),
        ("config = None", "must return the config"),
        ("config = = 1", "SyntaxError"),
    ],
)
def test_a_mistake_in_a_users_file_is_located(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        rtd_jax.get_config(own_recipe(tmp_path, line))


def test_a_profile_fills_in_only_what_the_user_left_open():
    sizes = {"length": 128, "width": 256, "layers": 12}
    assert with_profile(HardwareConfig(), "cpu", **sizes).microbatch_size == 8
    for platform in ("gpu", "tpu"):
        assert with_profile(HardwareConfig(), platform, **sizes).dtype == "bfloat16"
        assert with_profile(HardwareConfig(dtype="float32"), platform, **sizes).dtype == "float32"


@pytest.mark.parametrize(
    ("flags", "width", "dtype"),
    [
        ("avx512f avx512_bf16 amx_bf16", 128, "bfloat16"),
        ("avx512f avx512_bf16", 32, "float32"),
        ("avx512f avx512_vnni", 768, "float32"),
    ],
)
def test_the_cpu_profile_takes_bfloat16_where_it_pays(flags, width, dtype, monkeypatch):
    monkeypatch.setattr(Path, "exists", lambda path: True)
    monkeypatch.setattr(
        Path, "read_text", lambda path, encoding: f"flags\t: fpu {flags}\nbugs\t:\n"
    )
    assert with_profile(HardwareConfig(), "cpu", length=64, width=width, layers=3).dtype == dtype


def test_our_modern_models_pool_by_the_mean_as_the_released_modernbert_does():
    spec = fresh_networks(recipe(name="tiny"), 200).encoder
    assert hub_config(spec, VOCABULARY)["classifier_pooling"] == "mean"
