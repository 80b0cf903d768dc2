"""Work is never lost, and a bad run never passes for a good one."""

import json
import math
import shutil
import unicodedata

import huggingface_hub
import jax
import numpy as np
import pytest
import transformers
from hub_models import as_run, reference, run_stock, save
from runs import LIGHT, TESTS, assert_identical, metrics, pretrain_arguments, saved_steps
from task_files import write
from test_checkpoints import saved, state
from word_corpus import make_corpus

import rtd_jax
from rtd_jax.checkpoints import saving
from rtd_jax.checkpoints.saving import Checkpoints
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.order import TrainingBatches
from rtd_jax.data.packing import Rows
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.inference.export import export
from rtd_jax.inference.loading import load_model
from rtd_jax.models.network import Network
from rtd_jax.objectives.catalog import stored_objective
from rtd_jax.objectives.health import WORSE_THAN_CHANCE, diagnose
from rtd_jax.report.terminal import decimals
from rtd_jax.runs.run import protect_inputs
from rtd_jax.storage.folder import Folder

STORED = TESTS / "fixtures/workdir-v1"
REVIEWS = "text,label\nthe soup.,soup\nthe bread.,bread\n"


@pytest.mark.parametrize("name", ["Thesis [2026]", "a*b?", "50% #1 & {x}|y", "caf\udce9 ü"])
def test_checkpoints_open_under_any_path(tmp_path, name):
    assert_identical(saved(Folder(tmp_path / name), [1]).read(1), state(1))


def test_a_checkpoint_that_was_written_without_its_top_index_opens(tmp_path):
    folder = shutil.copytree(STORED / "pretrained/checkpoints", tmp_path / "[1]")
    expected = Checkpoints(Folder(folder)).read(4)
    (folder / "4/manifest.ocdbt").unlink()
    shutil.rmtree(folder / "4/d")
    assert_identical(Checkpoints(Folder(folder)).read(4), expected)


def test_a_checkpoint_whose_index_was_not_written_does_not_count(tmp_path, monkeypatch):
    checkpoints = saved(Folder(tmp_path), [1])

    def start_writing(folder, arrays):
        finish = write(folder, arrays)
        return lambda: (finish(), folder.remove("manifest.ocdbt"))

    write = saving.start_writing
    monkeypatch.setattr(saving, "start_writing", start_writing)
    with pytest.raises(UserError, match="Could not save step 2"):
        saved(Folder(tmp_path), [2], keep=1)
    assert checkpoints.steps() == [1]


@pytest.mark.parametrize("name", ["predictions/test.csv", "tensorboard/test.csv", "metrics.jsonl"])
def test_an_input_is_never_written_over(tmp_path, rtd, name):
    workdir = shutil.copytree(STORED / "finetuned", tmp_path / "proj")
    (workdir / name).parent.mkdir(exist_ok=True)
    (link := tmp_path / "link.csv").symlink_to(write(workdir, name, REVIEWS))
    train = write(tmp_path, "a.csv", REVIEWS)
    files = ["--train", train, "--validation", train, "--test", link, "--workdir", workdir]
    status, _, message = rtd("finetune", STORED / "pretrained", "--task=classification", *files)
    assert status == 2 and "is an input" in message and link.read_text() == REVIEWS


def test_an_input_is_found_behind_a_link_or_a_url(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/predictions").symlink_to(tmp_path)
    test = write(tmp_path, "test.jsonl", "{}")
    for workdir, source in [(tmp_path / "run", f"file://{test}"), (f"file://{tmp_path}/run", test)]:
        with pytest.raises(UserError, match="is an input"):
            protect_inputs(workdir, [source])


def test_a_shard_that_was_partly_zeroed_is_refused_when_it_is_read(tmp_path):
    make_corpus(tmp_path, [range(5, 900)])
    [shard] = (tmp_path / "corpus").glob("tokens-*")
    with shard.open("r+b") as file:
        file.write(bytes(100))
    with pytest.raises(UserError, match="wrong checksum"):
        Corpus.open(Folder(tmp_path / "corpus")).train.windows(np.array([500]), 8)


def test_what_a_killed_export_left_does_not_block_the_next(tmp_path):
    (tmp_path / ".partial-x1y2z3_4").mkdir()
    for name in (".partial-x1y2z3_4/config.json", "README.md", "mine.txt"):
        write(tmp_path, name, "left")
    with pytest.raises(UserError, match="not empty"):
        rtd_jax.load(STORED / "exported").export(tmp_path)
    (tmp_path / "mine.txt").unlink()
    assert len(rtd_jax.load(STORED / "exported").export(tmp_path)["files"]) == 5


@pytest.mark.slow
@pytest.mark.parametrize("rate", [300, 1e30])
def test_a_run_that_diverges_fails_and_leaves_no_model(tmp_path, text_file, rtd, rate):
    arguments = pretrain_arguments(text_file, tmp_path, optimizer_learning_rate=rate, **LIGHT)
    status, _, message = rtd(*arguments)
    assert status == 2 and "has diverged" in message and saved_steps(tmp_path) == []


def test_guesses_far_worse_than_chance_earn_a_warning():
    line = {"step": 5, "generator_loss": 13.0}
    assert [diagnose([line], 0, blind_loss=x) for x in (6.2, 7.0)] == [[WORSE_THAN_CHANCE], []]


@pytest.mark.parametrize(("layer", "cause"), [("electra", "blown up"), ("discr", "not finite")])
def test_a_model_that_has_blown_up_gives_a_message_and_no_numbers(tmp_path, rtd, layer, cause):
    model = reference("ElectraForPreTraining")
    for name, weight in model.named_parameters():
        weight.data *= 1e30 if name.startswith(layer) else 1
    status, output, message = rtd("score", save(model, tmp_path), "the meal", "--json")
    assert (status, output) == (2, "") and cause in message


def test_an_unfinished_run_says_so_and_so_does_its_card(tmp_path, caplog):
    rtd_jax.load(STORED / "finetuned")
    assert not caplog.messages
    workdir = shutil.copytree(STORED / "finetuned", tmp_path / "run")
    write(workdir, "config.json", (workdir / "config.json").read_text().replace('hs": 3', 'hs": 9'))
    rtd_jax.load(workdir)
    rtd_jax.load(STORED / "pretrained").export(tmp_path / "out")
    assert "step 6 of 18" in caplog.text and "step 4 of 8" in caplog.text
    assert "unfinished:** it stopped at step 4 of 8" in (tmp_path / "out/README.md").read_text()


def test_a_given_tokenizer_is_recorded_as_it_is(tmp_path, light_run, text_file, rtd):
    asked = {"tokenizer_vocab_size": 99, "tokenizer_kind": "bpe", **LIGHT}
    arguments = [*pretrain_arguments(text_file, tmp_path, **asked), "--init", light_run]
    status, _, messages = rtd(*arguments)
    assert status == 0 and "tokenizer.vocab_size=99: no effect" in messages
    assert rtd(*arguments)[0] == 0  # the same command resumes, though the record differs from it
    stored = json.loads((tmp_path / "config.json").read_text())["config"]["tokenizer"]
    assert (stored["kind"], stored["vocab_size"], stored["lowercase"]) == ("wordpiece", 512, False)


def test_figures_from_training_text_are_not_called_held_out(tmp_path, light_run, text_file, rtd):
    rtd_jax.prepare(text_file, tmp_path / "corpus", tokenizer=light_run, heldout_share=0)
    run = tmp_path / "run"
    assert json.loads(rtd(*pretrain_arguments(tmp_path / "corpus", run, **LIGHT), "--json")[1])[
        "on_training_data"
    ]
    assert "on_training_data" not in metrics(light_run)[-1]
    assert "on training data" in (run / "report.html").read_text()
    for number, model in enumerate([run, STORED / "finetuned"]):
        rtd_jax.load(model).export(tmp_path / str(number))
        assert "Held-out" not in (tmp_path / f"{number}/README.md").read_text()


def test_unknown_tokens_lower_a_score():
    known, mixed, unknown = rtd_jax.load(STORED / "pretrained").score(
        ["the soup", "the soup 字", "字 字"]
    )
    assert known["score"] > mixed["score"] > unknown["score"] == pytest.approx(-math.log(63))
    assert [each["unknown_tokens"] for each in (known, mixed, unknown)] == [0, 1, 2]


def test_an_export_keeps_to_the_positions_that_training_reached(tmp_path, light_run, caplog):
    rtd_jax.load(light_run).export(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["model_max_length"] == 32
    assert "only 32 of its 128 positions" in (tmp_path / "README.md").read_text()
    assert stored_objective(load_model(tmp_path))[0].config.train.sequence_length == 32
    rtd_jax.load(tmp_path).trace("the " * 40)
    assert "up to 32 tokens, and here it reads 42" in caplog.text


def test_random_token_types_can_be_turned_off(tmp_path):
    corpus = make_corpus(tmp_path, [range(5, 900)])
    rows = [Rows(corpus.train, 16, corpus.tokenizer.vocabulary)]
    on, off = (TrainingBatches(rows, (), 8, 0, random).batch(0) for random in (True, False))
    assert on.types.any() and not off.types.any() and (on.tokens == off.tokens).all()


def test_float32_inference_asks_any_device_for_all_its_digits(monkeypatch, tmp_path):
    asked, call = [], Network.__call__

    def noting(*arguments):
        asked.append(jax.config.jax_default_matmul_precision)
        return call(*arguments)

    monkeypatch.setattr(Network, "__call__", noting)
    folder = save(reference("BertModel", layer_norm_eps=0.123), tmp_path)  # not yet compiled
    for dtype in ("float32", "bfloat16"):
        rtd_jax.load(folder, dtype=dtype).embed("a")
    assert asked == ["highest", None]


def test_markers_that_a_user_added_are_tokens_as_in_transformers(tmp_path):
    model = reference("BertForSequenceClassification", vocab_size=128)
    tokenizer = transformers.AutoTokenizer.from_pretrained(save(model, tmp_path))
    tokenizer.add_special_tokens({"extra_special_tokens": ["[E1]", "[/E1]"]})
    tokenizer.save_pretrained(tmp_path)
    text = "[E1] the chef [/E1] cooked"
    ours = rtd_jax.load(tmp_path).predict(text)["probabilities"].values()
    np.testing.assert_allclose([*ours], run_stock(model, tmp_path, text).logits[0].softmax(0), 1e-4)


def test_offsets_index_the_text_as_it_was_given(tmp_path, rtd):
    folder = save(reference("ElectraForQuestionAnswering"), tmp_path / "reader")
    model, question = rtd_jax.load(folder), "the chef"
    composed = "  " + "ö, ö " * 3 + "the chef cooked the meal"
    given = unicodedata.normalize("NFD", composed)
    expected, found = model.predict([(question, composed), (question, given)])
    assert found["end"] > expected["end"]
    assert unicodedata.normalize("NFC", given[found["start"] : found["end"]]) == expected["answer"]
    for file in [
        write(tmp_path, "a.txt", f"{question}\t{given}"),
        write(tmp_path, "a.csv", f'question,context\n{question},"{given}"'),
        write(tmp_path, "a.json", {"question": question, "context": given}),
    ]:
        assert json.loads(rtd("predict", folder, "--input", file, "--json")[1]) == found

    folder = save(reference("ElectraForPreTraining"), tmp_path / "scorer")
    for source in ([given], ["--input", write(tmp_path, "b.txt", given)]):
        score = json.loads(rtd("score", folder, *source, "--json")[1])
        assert score["text"] == given and given[slice(*score["offsets"][-1])] == "meal"


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_capitals_fold_to_their_small_spelling_and_joiners_stay(tmp_path, kind):
    pairs = {"İki": "iki", "İKİ": "iki", "ΟΔΟΣ": "οδος", "ПАРОМ": "паром", "J\u030c": "ǰ"}
    spellings = ["نامه\u200cای", "نامهای", "क्\u200dष", "क्ष"]
    source = write(tmp_path, "a.txt", "\n".join([*pairs.values(), *spellings] * 20))
    rtd_jax.train_tokenizer(source, tmp_path / "t", vocab_size=300, kind=kind, lowercase=True)
    tokenizer = Tokenizer.load(tmp_path / "t")

    def ids(texts):
        return [tuple(each) for each in tokenizer.encode(list(texts))]

    assert ids(pairs) == ids(pairs.values()) and len(set(ids(spellings))) == 4
    assert not any(tokenizer.unk_id in each for each in ids([*pairs, *spellings]))


def test_a_hub_model_is_refused_before_its_weights_and_named_in_its_descendants_cards(
    tmp_path, monkeypatch
):
    folder, asked = save(reference("BertModel"), tmp_path / "model"), []

    def download(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    name = load_model("me/bert").metadata.hub_name
    export(as_run(load_model(folder), base_model="runs/mine", hub_name=name), tmp_path / "out")
    assert huggingface_hub.ModelCard.load(tmp_path / "out/README.md").data.base_model == "me/bert"

    asked.clear()
    write(folder, "config.json", {"model_type": "t5"})
    with pytest.raises(UserError, match="model_type is 't5'"):
        load_model("me/t5")
    assert "model.safetensors" not in asked


def test_a_small_figure_keeps_its_digits():
    assert [decimals(x, 4) for x in (0.000025, 0.5, 0.0)] == ["2.5e-05", "0.5000", "0.0000"]
