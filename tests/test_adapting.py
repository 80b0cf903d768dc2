"""`--config adapt` and `train.minutes`, as a user runs them."""

import json
import os
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
import transformers
from hub_models import RTD_HEAD, load_stock, reference, run_stock, save
from runs import assert_identical, light_arguments, pretrain_arguments, saved_state
from sklearn.metrics import roc_auc_score
from small_steps import assert_close, small_spec

import rtd_jax
from rtd_jax.config.request import pretraining_request
from rtd_jax.inference.loading import load_model
from rtd_jax.runs import budget, corpora
from rtd_jax.training.trainer import Trainer

pytestmark = pytest.mark.slow

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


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


@pytest.mark.parametrize(
    "kind", ["RobertaForMaskedLM", "BertForSequenceClassification", "BertModel"]
)
def test_trimming_changes_only_the_vocabulary(kind, rtd, tmp_path):
    model = save(reference(kind, num_hidden_layers=1), tmp_path / "model")
    (tmp_path / "text.txt").write_text("the meal.")
    arguments = adapt(model, tmp_path / "text.txt", tmp_path / "run", "train.steps=0")
    for _ in range(2):
        result = json.loads(rtd(*arguments, "--set=tokenizer.transfer=trim")[1])
        assert result["vocab_size_before"] - result["vocab_size"] == 2  # "chef" and "cooked"
    status, _, error = rtd(*arguments, "--set=train.steps=2")
    assert status == 2 and "train.steps: 0 in the workdir, 2 now" in error
    assert rtd("export", tmp_path / "run", "--out", tmp_path / "out")[0] == 0
    assert rtd("report", tmp_path / "run", "--out", tmp_path / "page.html")[0] == 0
    assert "Replaced Token Detection" not in (tmp_path / "out/README.md").read_text().split("##")[0]
    before, after = (
        run_stock(getattr(transformers, kind).from_pretrained(x), x, "the meal, öl.")
        for x in (model, tmp_path / "out")
    )
    for old, new in zip(before.values(), after.values(), strict=True):
        if "MaskedLM" in kind:
            names = (
                transformers.AutoTokenizer.from_pretrained(x) for x in (model, tmp_path / "out")
            )
            was, now = (each.get_vocab() for each in names)
            old = old[..., [was[token] for token in sorted(now, key=now.get)]]
        torch.testing.assert_close(new, old)


def test_a_classifier_with_new_words_and_no_training_no_longer_predicts(rtd, text_file, tmp_path):
    model = save(
        reference("BertForSequenceClassification", num_hidden_layers=1), tmp_path / "model"
    )
    settings = ["train.steps=0", "tokenizer.transfer=extend"]
    assert rtd(*adapt(model, text_file, tmp_path / "run", *settings))[0] == 0
    assert rtd("predict", tmp_path / "run", "the meal")[0] == 2
    assert rtd_jax.load(tmp_path / "run").export(tmp_path / "out")["class"] == "BertModel"


def test_adapt_learns_on_a_bert_which_stays_a_bert_that_can_compare_texts(rtd, text_file, tmp_path):
    """The skill is that of the release's own next-sentence head, on the exported body."""

    def held_out(name, *settings):
        sizes = ["train.batch_size=8", "train.sequence_length=64", "evaluation.rows=64"]
        sizes.append("data.heldout_share=0.2")
        return json.loads(rtd(*adapt(BERT_TINY, text_file, tmp_path / name, *sizes, *settings))[1])

    first = held_out("untrained", "train.steps=1", "optimizer.learning_rate=1e-12")
    last = held_out("run", "train.steps=80")
    assert last["correction_loss"] < 0.95 * first["correction_loss"]
    assert last["same_document_accuracy"] > 0.6 and last["generator_loss"] is None

    rtd_jax.load(tmp_path / "run").export(tmp_path / "out")
    model = transformers.BertForNextSentencePrediction.from_pretrained(BERT_TINY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT_TINY)
    texts = [x.split() for x in text_file.read_text().split("\n\n") if len(x.split()) > 30][:100]
    starts, ends = ([" ".join(x[part]) for x in texts] for part in (slice(15), slice(15, 30)))
    pairs = tokenizer(starts * 2, ends + ends[50:] + ends[:50], padding=True, return_tensors="pt")

    def skill():
        with torch.no_grad():
            return roc_auc_score([1] * 100 + [0] * 100, model(**pairs).logits.softmax(-1)[:, 0])

    before = skill()
    model.bert, loading = transformers.AutoModel.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert type(model.bert).__name__ == "BertModel" and not loading["missing_keys"]
    assert skill() > before - 0.02 > 0.7


def test_new_words_keep_a_trained_correction_head(rtd, roberta, text_file, tmp_path):
    first, trimmed, last = (tmp_path / name for name in ("first", "trimmed", "last"))
    rtd(*adapt(roberta, text_file, first, "train.steps=2", "objective.start_share=0"))
    rtd(*adapt(first, text_file, trimmed, "train.steps=0", "tokenizer.transfer=trim"))
    rtd(*adapt(trimmed, text_file, last, "train.steps=1", "optimizer.learning_rate=1e-12"))
    before, after = (saved_state(x)["params"]["discriminator"]["correction"] for x in (first, last))
    assert_close(after["dense"], before["dense"], 1e-6)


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
        (pretrain_arguments(text_file, run, objective_start_share=0.5), "Give --init"),
    ]:
        status, _, messages = rtd(*arguments)
        assert status == 2 and remedy in messages


def settled(name, settings, **sizes):
    network = SimpleNamespace(spec=small_spec(max_positions=512, **sizes))
    model = SimpleNamespace(network=network, run=None) if sizes else None
    return budget.settled(pretraining_request(name, settings), model)


@pytest.mark.parametrize(
    ("copies", "steps", "expected"), [(4, 10**4, "extend"), (4, 100, "keep"), (1, 10**4, "keep")]
)
def test_a_known_language_gets_new_words_only_with_text_and_steps_enough(
    copies, steps, expected, text_file
):
    model = load_model(BERT_TINY)
    recipe = budget.settled(pretraining_request("adapt", {"train.steps": steps}), model)
    assert corpora._chosen(model, text_file.read_text().split("\n\n") * copies, recipe) == expected


def test_a_larger_budget_gets_a_larger_batch_and_a_larger_model_a_lower_rate():
    def chosen(minutes, **sizes):
        config = settled("adapt", {"train.minutes": minutes}, **sizes)
        assert config.train.batch_size % jax.device_count() == 0
        return config.train.batch_size, config.optimizer.learning_rate

    tiny = {"width": 128, "feed_forward_width": 512, "layers": 2}
    assert chosen(1000, **tiny)[0] >= 8 * chosen(10, **tiny)[0]
    assert chosen(10, **tiny)[1] > 5 * chosen(10, width=768, feed_forward_width=3072, layers=12)[1]


@pytest.mark.parametrize("name", ["tiny", "hour", "small"])
def test_a_released_model_gets_a_gentle_rate_unless_the_user_gives_one(name):
    key, config = "optimizer.learning_rate", rtd_jax.get_config(name)
    usual = config.optimizer.learning_rate
    assert settled(name, {}).optimizer.learning_rate == usual
    assert settled(name, {}, width=400).optimizer.learning_rate == 1e-4
    assert settled(name, {key: usual}, width=400).optimizer.learning_rate == usual
    config.optimizer.learning_rate = 0.01
    assert settled(config, {}, width=400).optimizer.learning_rate == 0.01


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("hour", {"train.steps": 5}, (5, None, 0)),
        ("small", {"train.steps": 2000}, (2000, None, 200)),
        ("small", {"train.steps": 2000, "optimizer.warmup_steps": 500}, (2000, None, 500)),
        ("tiny", {"train.minutes": 9}, (None, 9, 100)),
        ("tiny", {"train.minutes": 9, "train.steps": 5000}, (5000, 9, 100)),
    ],
)
def test_the_users_length_replaces_the_recipes_and_shortens_its_warm_up(name, settings, expected):
    config = settled(name, settings)
    assert (config.train.steps, config.train.minutes, config.optimizer.warmup_steps) == expected


@pytest.mark.parametrize(("most", "steps"), [(None, 12), (7, 7)])
def test_a_budget_ends_after_ten_passes_or_the_users_steps(most, steps, rtd, tmp_path, clock):
    (text := tmp_path / "text.txt").write_text("a b c " * 100)  # ten rows, and a batch has eight
    settings = {"train_minutes": 60} | ({"train_steps": most} if most else {})
    clock.each = 100
    _, output, _ = rtd(*light_arguments(text, tmp_path / "run", **settings), "--json")
    assert json.loads(output)["step"] == steps


def test_the_batch_follows_the_cores_that_the_process_may_use(monkeypatch):
    sizes = {"width": 128, "feed_forward_width": 512, "layers": 2}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    alone = settled("adapt", {}, **sizes).train.batch_size
    monkeypatch.setattr(os, "cpu_count", lambda: 1024)
    assert settled("adapt", {}, **sizes).train.batch_size == alone


def test_the_model_is_an_average_with_its_start_but_for_new_words_and_resumes_without_it(
    rtd, roberta, text_file, tmp_path
):
    run, start = tmp_path / "run", rtd_jax.load(roberta).params
    settings = ["train.steps=6", "train.batch_size=8", "checkpoint.every_steps=4"]
    settings.append("objective.start_share=0.4")
    arguments = adapt(roberta, text_file, run, *settings, "tokenizer.transfer=extend")
    figures = json.loads(rtd(*arguments)[1])
    unbroken, model = saved_state(run), rtd_jax.load(run)
    trained = unbroken["params"]
    assert "references" not in trained

    def mixed(then, now):
        return 0.4 * then + 0.6 * now

    layers = jax.tree.map(mixed, start["encoder"], trained["discriminator"]["encoder"])
    assert_close(model.params["encoder"], layers, 1e-6)
    then, now = (x["embeddings"]["tokens"] for x in (start, trained))
    old = figures["vocab_size_before"]
    rows = np.concatenate([mixed(then[:old], now[:old]), now[old:]])
    np.testing.assert_allclose(model.params["embeddings"]["tokens"], rows, atol=1e-6)
    assert len(rows) > old and not np.allclose(rows, now, atol=1e-5)

    shutil.rmtree(roberta)
    shutil.rmtree(run / "checkpoints/6")
    assert json.loads(rtd(*arguments)[1]) == figures
    assert_identical(saved_state(run), unbroken)
