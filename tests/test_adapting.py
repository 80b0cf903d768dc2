"""`--config adapt` and `train.minutes`, as a user runs them."""

import json
import shutil
from types import SimpleNamespace

import jax
import pytest
import torch
import transformers
from hub_models import RTD_HEAD, load_stock, reference, run_stock, save
from runs import assert_identical, light_arguments, pretrain_arguments, saved_state
from small_steps import recipe, small_spec

from rtd_jax.runs import budget
from rtd_jax.training.trainer import Trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def roberta(tmp_path):
    return save(reference("RobertaForMaskedLM", num_hidden_layers=1), tmp_path / "roberta")


def adapt(model, data, workdir, *settings):
    paths = [f"--init={model}", f"--data={data}", f"--workdir={workdir}"]
    return ["pretrain", "--config=adapt", *paths, *(f"--set={each}" for each in settings), "--json"]


def stored_config(workdir):
    return json.loads((workdir / "config.json").read_text())["config"]


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in steps, which take half a second each."""
    clock, step = SimpleNamespace(now=0.0, each=0.5), Trainer.step

    def timed_step(self, state, *batches, **options):
        clock.now += clock.each * len(batches)
        return step(self, state, *batches, **options)

    monkeypatch.setattr(Trainer, "step", timed_step)
    for module in ("runs.budget", "runs.pretrain", "objectives.evaluation"):
        monkeypatch.setattr(f"rtd_jax.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_budget_fixes_the_steps_once_and_resumes_exactly(rtd, text_file, tmp_path, clock):
    settings = {"train_minutes": 0.25, "optimizer_warmup_steps": 1000, "checkpoint_keep": 9}
    arguments = light_arguments(text_file, tmp_path, **settings)
    status, _, messages = rtd(*arguments)
    assert status == 0 and clock.now == 15
    config = stored_config(tmp_path)
    assert (config["train"]["steps"], config["optimizer"]["warmup_steps"]) == (27, 2)
    assert f"{27 * 8 * 32:,} tokens, or 0." in messages
    unbroken = saved_state(tmp_path)

    for step in (20, 27):
        shutil.rmtree(tmp_path / f"checkpoints/{step}")
    clock.each = 0.1  # a faster machine
    assert "Resuming from step 10" in rtd(*arguments)[2]
    assert_identical(saved_state(tmp_path), unbroken)
    status, _, messages = rtd(*arguments, "--set=train.minutes=1")
    assert status == 2 and "train.minutes: 0.25 in the workdir" in messages


def test_adapt_needs_nothing_but_a_budget_and_resumes_without_the_model(
    rtd, roberta, text_file, tmp_path, clock
):
    arguments = adapt(roberta, text_file, tmp_path / "run", "train.minutes=0.1")
    status, output, messages = rtd(*arguments)
    assert status == 0 and "from scratch" not in messages, messages
    result = json.loads(output)
    assert result["tokens_per_word"] < 0.6 * result["tokens_per_word_before"]

    assert rtd("export", tmp_path / "run", "--out", tmp_path / "out")[0] == 0
    assert load_stock(tmp_path / "out", RTD_HEAD).config.model_type == "roberta"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.tokenize("the statement") == ["the", "statement"]

    shutil.rmtree(roberta)
    assert json.loads(rtd(*arguments)[1]) == result
    status, _, messages = rtd(*arguments, "--set=tokenizer.transfer=trim")
    assert status == 2 and "'extend' in the workdir" in messages


def test_no_steps_only_trim(rtd, roberta, tmp_path):
    (tmp_path / "text.txt").write_text("the meal.")
    settings = ["train.steps=0", "tokenizer.transfer=trim"]
    result = json.loads(rtd(*adapt(roberta, tmp_path / "text.txt", tmp_path / "run", *settings))[1])
    assert result["vocab_size_before"] - result["vocab_size"] == 2  # "chef" and "cooked"
    rtd("export", tmp_path / "run", "--out", tmp_path / "out")
    before, after = (
        run_stock(transformers.AutoModel.from_pretrained(folder), folder, "the meal, öl.")[0]
        for folder in (roberta, tmp_path / "out")
    )
    assert torch.equal(before, after)


def test_a_users_tokenizer_replaces_the_models(rtd, roberta, light_run, text_file, tmp_path):
    theirs = json.loads((light_run / "tokenizer/tokenizer.json").read_text())["model"]["vocab"]
    for name, data, setting in [
        ("named", text_file, f"tokenizer.source={light_run}"),
        ("prepared", light_run / "corpus", "tokenizer.transfer=replace"),
    ]:
        assert rtd(*adapt(roberta, data, tmp_path / name, "train.steps=0", setting))[0] == 0
        rtd("export", tmp_path / name, "--out", tmp_path / f"{name}-out")
        out = tmp_path / f"{name}-out"
        assert transformers.AutoTokenizer.from_pretrained(out).get_vocab() == theirs
        assert transformers.AutoConfig.from_pretrained(out).vocab_size == len(theirs)


def test_mistakes_name_the_way_out(rtd, roberta, text_file, tmp_path):
    rtd("prepare", text_file, "--tokenizer", roberta, "--out", tmp_path / "corpus")
    run = tmp_path / "run"
    for arguments, remedy in [
        ([x for x in adapt(roberta, text_file, run) if "--init" not in x], "--init MODEL"),
        (adapt(roberta, tmp_path / "corpus", run, "tokenizer.transfer=trim"), "the text itself"),
        (adapt(roberta, text_file, run, "train.sequence_length=47"), "only 46 positions"),
        (pretrain_arguments(text_file, run, train_steps=0), "1 or more"),
        (pretrain_arguments(text_file, run, tokenizer_new_words=5), "it adds none"),
        (
            [*pretrain_arguments(text_file, run, train_sequence_length=64), f"--init={roberta}"],
            "use --config adapt",
        ),
    ]:
        status, _, messages = rtd(*arguments)
        assert status == 2 and remedy in messages


def test_a_larger_budget_gets_a_larger_batch_and_a_larger_model_a_lower_rate():
    def chosen(minutes, **sizes):
        spec = small_spec(max_positions=512, **sizes)
        config = budget.settled(recipe({"train.minutes": minutes}, "adapt"), spec, None)
        assert config.train.batch_size % jax.device_count() == 0
        return config.train.batch_size, config.optimizer.learning_rate

    tiny = {"width": 128, "feed_forward_width": 512, "layers": 2}
    assert chosen(1000, **tiny)[0] >= 8 * chosen(10, **tiny)[0]
    assert chosen(10, **tiny)[1] > 5 * chosen(10, width=768, feed_forward_width=3072, layers=12)[1]


def test_too_little_text_is_warned_of_and_ends_an_open_run_early(caplog):
    sizes = {"train.minutes": 10.0, "train.batch_size": 8, "train.sequence_length": 64}
    config = budget.with_steps(recipe(sizes, "adapt"), 5000, passes_per_step=0.1)
    assert config.train.steps == 400
    budget.announce(config, 1, [40.0])
    assert "end early" in caplog.text and "too little" in caplog.text
    assert budget.with_steps(recipe(sizes), 5000, passes_per_step=0.1).train.steps == 5000
