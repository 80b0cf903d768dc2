"""Pre-training as a user runs it."""

import json
import shutil

import pytest
from runs import (
    LIGHT,
    assert_identical,
    light_arguments,
    metrics,
    pretrain_arguments,
    saved_state,
    saved_steps,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from word_corpus import make_corpus

import rtd_jax
from rtd_jax.checkpoints import events
from rtd_jax.objectives.mlm import MaskedLanguageModelling
from rtd_jax.storage import lock
from rtd_jax.storage.folder import Folder

pytestmark = pytest.mark.slow

FIGURES = {
    *("step", "loss", "generator_loss", "discriminator_loss", "constant_guess_loss"),
    *("generator_accuracy", "share_replaced", "share_special", "precision", "recall"),
}
HELD_OUT = FIGURES | {"discriminator_auc", "random_swap_auc"}


@pytest.fixture
def run(tmp_path, smoke_run):
    return shutil.copytree(smoke_run, tmp_path / "run")


@pytest.fixture
def light(tmp_path, light_run):
    return shutil.copytree(light_run, tmp_path / "run")


def test_a_run_records_its_figures_as_json_lines_and_tensorboard_events(smoke_run):
    lines = metrics(smoke_run)
    train, heldout = ([x for x in lines if x["split"] == split] for split in ("train", "heldout"))
    assert [[line["step"] for line in part] for part in (train, heldout)] == [
        [5, 10, 15, 20],
        [10, 20],
    ]
    assert set(train[0]) >= FIGURES | {"learning_rate"} and set(heldout[0]) >= HELD_OUT
    assert train[-1]["generator_loss"] < train[0]["generator_loss"]
    assert train[-1]["discriminator_loss"] < train[0]["discriminator_loss"]

    board = EventAccumulator(str(smoke_run / "tensorboard")).Reload()
    for tag, part in [("train/loss", train), ("heldout/random_swap_auc", heldout)]:
        expected = {line["step"]: line[tag.split("/")[1]] for line in part}
        assert {each.step: each.value for each in board.Scalars(tag)} == pytest.approx(expected)


def test_tensorboard_reads_large_steps_and_long_events(tmp_path):
    values = {f"train/figure_{number}": number / 4 for number in range(30)}
    data = events.file_header() + events.scalars(1_000_000, 12.5, values)
    (tmp_path / "events.out.tfevents.1").write_bytes(data)
    [event] = EventAccumulator(str(tmp_path)).Reload().Scalars("train/figure_29")
    assert (event.wall_time, event.step, event.value) == (12.5, 1_000_000, 7.25)


def test_a_finished_run_is_not_trained_again(run, smoke_run, text_file, rtd):
    status, output, messages = rtd(*pretrain_arguments(text_file, run), "--json")
    assert status == 0 and "complete" in messages and "Prepared" not in messages
    assert json.loads(output) | {"split": "heldout"} == metrics(smoke_run)[-1]
    assert metrics(run) == metrics(smoke_run)


def test_evaluate_gives_the_runs_own_figures_and_takes_text_too(run, text_file, rtd):
    whole = json.loads(rtd(*pretrain_arguments(text_file, run, evaluation_rows=10**6), "--json")[1])
    figures = json.loads(rtd("evaluate", run, "--data", run / "corpus", "--json")[1])
    assert figures == pytest.approx(whole, abs=1e-4)
    on_text = json.loads(rtd("evaluate", run, "--data", text_file, "--json")[1])
    assert set(on_text) == HELD_OUT and on_text["loss"] != figures["loss"]


@pytest.mark.parametrize("mode", ["pmap", "fsdp"])
def test_a_run_traces_its_step_and_its_evaluation_once_fresh_or_resumed(
    tmp_path, text_file, mode, rtd, monkeypatch
):
    traces, objective = [], MaskedLanguageModelling.__call__

    def noting(self, params, batch, keys, counts, step):
        traces.append("evaluation" if step is None else "step")
        return objective(self, params, batch, keys, counts, step)

    monkeypatch.setattr(MaskedLanguageModelling, "__call__", noting)
    for _ in ("fresh", "resumed"):
        assert rtd(*pretrain_arguments(text_file, tmp_path, parallel_mode=mode, **LIGHT))[0] == 0
        shutil.rmtree(tmp_path / "checkpoints/20")
    assert traces == ["step", "evaluation"] * 2


def test_more_steps_extend_a_run_and_say_what_becomes_of_the_schedule(light, text_file, rtd):
    status, _, messages = rtd(*light_arguments(text_file, light, train_steps=30))
    assert status == 0 and "from 20 to 30" in messages and "from 0 to 0.001" in messages
    assert saved_steps(light) == [10, 20, 30]


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"optimizer_learning_rate": 0.01}, "optimizer.learning_rate: 0.003 in the workdir, 0.01"),
        ({"train_steps": 15}, "train.steps: 20 in the workdir, 15 now"),
        ({"tokenizer_vocab_size": 300}, "tokenizer.vocab_size: 512"),
    ],
)
def test_a_changed_recipe_is_refused_with_the_difference(run, text_file, rtd, settings, difference):
    before = (run / "config.json").read_text()
    status, _, message = rtd(*pretrain_arguments(text_file, run, **settings))
    assert status == 2 and difference in message
    assert (run / "config.json").read_text() == before


def test_changed_text_a_changed_corpus_and_a_changed_tokenizer_are_refused(
    run, text_file, tmp_path, rtd
):
    other = tmp_path / "other.txt"
    other.write_text(text_file.read_text()[:20_000])
    rtd_jax.prepare(other, tmp_path / "same-tokenizer", tokenizer=run)
    rtd_jax.prepare(other, tmp_path / "own-tokenizer")
    for data, cause in [
        (other, "is not the corpus that the run"),
        (tmp_path / "same-tokenizer", "  corpus: '"),
        (tmp_path / "own-tokenizer", "  tokenizer: '"),
    ]:
        status, _, message = rtd(*pretrain_arguments(data, run))
        assert status == 2 and cause in message


def test_a_deleted_corpus_is_prepared_again_with_the_same_tokenizer(
    light, light_run, text_file, rtd
):
    shutil.rmtree(light / "corpus")
    shutil.rmtree(light / "checkpoints/20")
    status, _, messages = rtd(*light_arguments(text_file, light))
    assert status == 0 and "Prepared" in messages and "Training a tokenizer" not in messages
    assert_identical(saved_state(light), saved_state(light_run))


def test_data_and_a_model_with_different_tokenizers_are_refused_naming_both(
    smoke_run, tmp_path, rtd
):
    make_corpus(tmp_path, [[5, 6, 7]])
    for arguments in [
        ("evaluate", smoke_run, "--data", tmp_path / "corpus"),
        (*pretrain_arguments(tmp_path / "corpus", tmp_path / "run"), "--init", smoke_run),
    ]:
        status, _, message = rtd(*arguments)
        assert status == 2 and "'1000 numbers'" in message and f"'{smoke_run}'" in message


def test_a_corpus_smaller_than_a_batch_trains_with_a_large_foreign_vocabulary(tmp_path, rtd):
    """Its special tokens are <s> = 0, <pad> = 1, </s> = 2 and <mask> = 4."""
    make_corpus(tmp_path, [[119_546, 65_536, 32_768] * 15], size=119_547)
    arguments = pretrain_arguments(tmp_path / "corpus", tmp_path / "run", train_steps=10, **LIGHT)
    status, output, messages = rtd(*arguments, "--json")
    assert status == 0 and "40.00 passes" in messages and "No document was held out" in messages
    assert json.loads(output)["generator_loss"] < 11.69  # the uniform guess

    trace = json.loads(rtd("trace", tmp_path / "run", "119546 65536 <mask>", "--json")[1])
    assert trace["tokens"] == ["<s>", "119546", "65536", "<unk>", "</s>"]
    assert set(trace["candidates"][0][:3]) == {"119546", "65536", "32768"}


@pytest.mark.parametrize(("name", "kind"), [("handbook", "unigram"), ("tiny", "bpe")])
def test_other_recipes_and_tokenizers_learn(tmp_path, text_file, name, kind):
    config = rtd_jax.get_config(name)
    config.tokenizer.update(kind=kind, vocab_size=400)
    config.model.update(layers=1, width=32, heads=2)
    config.generator.layers, config.evaluation.rows = 1, 8
    config.train.update(steps=30, batch_size=8, sequence_length=32)
    config.optimizer.warmup_steps, config.log.every_steps = 2, 10
    rtd_jax.pretrain(config, data=text_file, workdir=tmp_path)
    first, _, last, _ = metrics(tmp_path)
    assert last["loss"] < 0.95 * first["loss"]
    trace = rtd_jax.load(tmp_path).trace("A short sentence.")
    assert trace["selected_positions"] and trace["loss"] > 0


def test_corpora_are_mixed_by_weight(tmp_path, text_file, light_run, rtd):
    for name in ("a", "b"):
        rtd_jax.prepare(text_file, tmp_path / name, tokenizer=light_run, heldout_share=0.05)
    arguments = light_arguments(tmp_path / "a", tmp_path / "run", data_weights="3,1")
    status, _, messages = rtd(*arguments, "--data", tmp_path / "b")
    first, second = messages.split("tokens, or ")[1].split(" passes")[0].split(" and ")
    assert status == 0 and float(first) > 2 * float(second)


def test_checkpoints_by_the_clock_and_a_profile_with_named_scopes(run, text_file, rtd):
    shutil.rmtree(run / "checkpoints/20")
    settings = {"checkpoint_every_minutes": 1e-9, "checkpoint_keep": 20, "profile_start_step": 12}
    assert rtd(*pretrain_arguments(text_file, run, profile_steps=2, **settings))[0] == 0
    assert any(10 < step < 20 for step in saved_steps(run))
    [profile] = (run / "profile").rglob("*.xplane.pb")
    for scope in (b"masking", b"sampling", b"optimizer", b"block_0"):
        assert scope in profile.read_bytes()


def test_a_run_and_its_corpus_live_in_an_object_store(
    bucket, tmp_path, text_file, smoke_run, rtd, monkeypatch
):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.5)
    rtd_jax.prepare(text_file, f"{bucket}/corpus", tokenizer=smoke_run)
    arguments = pretrain_arguments(f"{bucket}/corpus", f"{bucket}/run")
    assert rtd(*arguments)[0] == 0
    Folder(f"{bucket}/run/checkpoints/20").clear()
    shutil.rmtree(tmp_path / "cache")  # as on a new machine

    status, _, messages = rtd(*arguments)
    assert status == 0 and "Resuming from step 10" in messages
    shutil.rmtree(tmp_path / "cache")
    assert_identical(saved_state(f"{bucket}/run"), saved_state(smoke_run))
    assert metrics(f"{bucket}/run") == metrics(smoke_run)
    assert len(Folder(f"{bucket}/run/tensorboard").files()) == 1
    assert rtd("score", f"{bucket}/run", "Some text.")[0] == 0


def test_milestones_are_saved_and_outlast_the_setting(light, text_file, rtd):
    shutil.rmtree(light / "checkpoints/20")
    rtd(*light_arguments(text_file, light, checkpoint_keep=1, checkpoint_keep_every_steps=13))
    assert saved_steps(light) == [13, 20]
    rtd(*light_arguments(text_file, light, checkpoint_keep=1, train_steps=30))
    assert saved_steps(light) == [13, 20, 30]


def test_a_run_with_no_checkpoint_starts_afresh_with_other_settings(light, text_file, rtd):
    shutil.rmtree(light / "checkpoints")
    status, _, messages = rtd(*light_arguments(text_file, light, optimizer_warmup_steps=1000))
    assert status == 0 and "Prepared" not in messages
    assert metrics(light)[0]["learning_rate"] == pytest.approx(3e-3 * 5 / 1000 * 16 / 20)


def test_a_workdir_inside_the_data_does_not_become_text(tmp_path, text_file, light_run, rtd):
    shutil.copy(text_file, tmp_path)
    for expected in ("Prepared 600 documents", "complete"):
        status, _, messages = rtd(*light_arguments(tmp_path, tmp_path / "runs/smoke"))
        assert status == 0 and expected in messages


def test_a_folder_with_other_files_in_the_way_is_left_alone(tmp_path, text_file, rtd):
    (tmp_path / "config.json").write_text("{}")
    status, _, message = rtd(*pretrain_arguments(text_file, tmp_path))
    assert status == 2 and "would overwrite config.json" in message
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
