"""What a model's folder says is computed, carried to the export, or refused by name."""

import json
import os
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hub_models import reference, save
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from task_files import write

import rtd_jax
from rtd_jax import UserError
from rtd_jax.checkpoints.workdir import read_record
from rtd_jax.inference import embed as embedding
from rtd_jax.storage.folder import Folder

TEXTS = ["the chef cooked", "", "  A meal, möchte. " * 9, "the"]
PAIRS = [("the chef", "cooked the meal"), ("a", "b c " * 30)]
PROMPTS = {"query": "Q, ", "passage": "the meal "}
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save(reference("BertModel", num_hidden_layers=1), tmp_path_factory.mktemp("bert"))


def encoder(bert, folder, *more, mode="mean", include_prompt=True, **settings):
    pooling = modules.Pooling(32, mode, include_prompt)
    parts = [modules.Transformer(str(bert), max_seq_length=20), pooling, *more]
    theirs = SentenceTransformer(modules=parts, device="cpu", **settings)
    for weight in torch.nn.ModuleList(more).parameters():
        torch.nn.init.normal_(weight, 0, 0.3)
    theirs.save(str(folder), create_model_card=False)
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_embeds_alike(folder, out, prompts=(None,)):
    """We, and sentence-transformers on our export, give its vectors for the folder."""
    model = rtd_jax.load(folder)
    model.export(out)
    theirs, again = (SentenceTransformer(str(x), device="cpu") for x in (folder, out))
    for name in prompts:
        expected = theirs.encode(TEXTS, prompt_name=name)
        np.testing.assert_allclose(model.embed(TEXTS, prompt=name), expected, atol=2e-5)
        np.testing.assert_allclose(again.encode(TEXTS, prompt_name=name), expected, atol=2e-5)
    assert (again.prompts, again.similarity_fn_name) == (theirs.prompts, theirs.similarity_fn_name)
    assert model.embed([]).shape == (0, expected.shape[1])


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_and_prompt(include_prompt, bert, tmp_path):
    modes = modules.Pooling.POOLING_MODES[:: 1 if include_prompt else -1]
    settings = {"prompts": PROMPTS, "default_prompt_name": "passage", "similarity_fn_name": "dot"}
    folder = encoder(bert, tmp_path / "in", mode=modes, include_prompt=include_prompt, **settings)
    assert_embeds_alike(folder, tmp_path / "out", [None, "query", "document"])


def test_the_modules_after_pooling_and_a_cut_vector(bert, tmp_path):
    layers = [
        modules.Dense(32, 16, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(16),
        modules.Dense(16, 16, use_residual=True),
        modules.Normalize(),
        modules.Dense(16, 12, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    folder = encoder(bert, tmp_path / "in", *layers, mode="cls", truncate_dim=8)
    assert_embeds_alike(folder, tmp_path / "out")


def test_an_old_layout_that_lowers_case_and_cuts_from_the_left(bert, tmp_path):
    folder = encoder(bert, tmp_path / "in")
    (folder / "sentence_bert_config.json").unlink()
    write(folder, "sentence_roberta_config.json", {"max_seq_length": 9, "do_lower_case": True})
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    write(folder, "1_Pooling/config.json", {"word_embedding_dimension": 32} | flags)
    edit(folder / "tokenizer_config.json", truncation_side="left")
    assert_embeds_alike(folder, tmp_path / "out")


def test_the_command_takes_a_prompt_by_its_name(rtd, bert, tmp_path):
    folder = encoder(bert, tmp_path / "in", modules.Dense(32, 8), prompts=PROMPTS)
    command = ["--input", write(tmp_path, "a.txt", "\n".join(TEXTS)), "--out", tmp_path / "a.npy"]
    status, _, message = rtd("embed", folder, *command, "--prompt", "querry")
    assert status == 2 and "'query'" in message
    assert "has no prompts" in rtd("embed", bert, *command, "--prompt", "query")[2]
    rtd("embed", folder, *command, "--prompt", "query")
    expected = SentenceTransformer(str(folder), device="cpu").encode_query(TEXTS)
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "Mish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("tokenizer.json", {"post_processor": None}, "does not frame"),
    ],
)
def test_vectors_that_would_differ_are_refused(file, changes, named, bert, tmp_path):
    folder = encoder(bert, tmp_path / "in", modules.Dense(32, 8))
    edit(folder / file, **changes)
    model, pairs = rtd_jax.load(folder), [("a", "b"), ("c", "d")]
    data = {"train": pairs, "validation": pairs, "workdir": tmp_path / "run"}
    for use in (
        lambda: model.embed(TEXTS),
        lambda: model.export(tmp_path / "out"),
        lambda: rtd_jax.finetune(model, task="embedding", **data),
    ):
        with pytest.raises(UserError, match=named):
            use()


def reranker(folder, **config):
    model = reference("BertForSequenceClassification", num_hidden_layers=1, num_labels=1)
    edit(save(model, folder) / "config.json", **config)
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"sbert_ce_default_activation_function": IDENTITY},
        {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}},
        None,
    ],
    ids=["sigmoid", "oldest", "older", "present"],
)
def test_a_reranker_keeps_its_activation_and_its_length(config, tmp_path):
    folder = reranker(tmp_path / "in", **config or {})
    edit(folder / "tokenizer_config.json", model_max_length=20)
    if config is None:
        theirs = CrossEncoder(str(folder), activation_fn=torch.nn.Tanh(), device="cpu")
        theirs.save_pretrained(str(folder := tmp_path / "saved"), create_model_card=False)
    model, out = rtd_jax.load(folder), tmp_path / "out"
    model.export(out)
    theirs, again = (CrossEncoder(str(x), device="cpu") for x in (folder, out))
    np.testing.assert_allclose(again.predict(PAIRS), theirs.predict(PAIRS), atol=1e-6)
    logits = theirs.predict(PAIRS, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose([x["value"] for x in model.predict(PAIRS)], logits, atol=1e-5)
    before, after = (transformers.pipeline("text-classification", str(x)) for x in (folder, out))
    assert after("the chef") == before("the chef")


def test_a_tokenizer_that_gives_no_types_gives_none_here(tmp_path):
    folder = reranker(tmp_path / "in", sbert_ce_default_activation_function=IDENTITY)
    edit(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    (model := rtd_jax.load(folder)).export(tmp_path / "out")
    for each in (folder, tmp_path / "out"):
        [expected] = CrossEncoder(str(each), device="cpu").predict(PAIRS[:1])
        assert model.predict(PAIRS[:1])[0]["value"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_fine_tuning_carries_what_still_applies_past_a_module_that_we_lack(tmp_path):
    sigmoid = {"activation_fn": "torch.nn.Sigmoid"}
    folder = reranker(tmp_path / "in", license_note=["mine"], sentence_transformers=sigmoid)
    edit(folder / "tokenizer_config.json", bos_token="[CLS]", clean_up_tokenization_spaces=True)
    write(folder, "modules.json", [{"path": "", "type": "theirs.Transformer"}])
    rows = [{"sentence1": a, "sentence2": b, "label": 3.5 * n} for n, (a, b) in enumerate(PAIRS)]
    data = {"train": rows, "validation": rows, "workdir": tmp_path / "run"}
    settings = {"train.epochs": 1, "train.sequence_length": 48}
    rtd_jax.finetune(folder, task="regression", settings=settings, **data)
    (model := rtd_jax.load(tmp_path / "run")).export(tmp_path / "out")
    theirs = CrossEncoder(str(tmp_path / "out"), device="cpu")
    values = [each["value"] for each in model.predict(PAIRS)]
    np.testing.assert_allclose(theirs.predict(PAIRS), values, atol=1e-4)
    assert theirs.config.license_note == ["mine"]
    assert theirs.tokenizer.bos_token == "[CLS]" and theirs.tokenizer.clean_up_tokenization_spaces


def test_trimming_keeps_a_sentence_encoder_whole(bert, tmp_path):
    folder = encoder(bert, tmp_path / "in", modules.Dense(32, 8), prompts=PROMPTS)
    edit(folder / "config_sentence_transformers.json", note="mine")
    settings = {"train.steps": 0, "tokenizer.transfer": "trim"}
    text = write(tmp_path, "a.txt", "the chef cooked the meal\n\n" * 40)
    rtd_jax.pretrain("adapt", data=text, init=folder, workdir=tmp_path / "run", settings=settings)
    rtd_jax.load(tmp_path / "run").export(out := tmp_path / "out")
    theirs, again = (SentenceTransformer(str(x), device="cpu") for x in (folder, out))
    np.testing.assert_allclose(again.encode_query(TEXTS), theirs.encode_query(TEXTS), atol=1e-5)
    assert json.loads((out / "config_sentence_transformers.json").read_text())["note"] == "mine"


def test_a_workdir_of_format_2_keeps_its_prompt(tmp_path):
    record = json.loads(
        (Path(__file__).parent / "fixtures/workdir-v2/finetuned/config.json").read_text()
    )
    record["notes"]["pooling"] = {"mode": "cls", "normalize": True, "prompt": "Q, "}
    write(tmp_path, "config.json", record)
    assert read_record(Folder(tmp_path)).notes.pooling.search_prompts == ("Q, ", "Q, ")


def during_embedding(monkeypatch, act):
    means = embedding._means
    monkeypatch.setattr(embedding, "_means", lambda *given: (act(), means(*given))[1])


def test_sigterm_leaves_no_scratch_file(rtd, bert, tmp_path, monkeypatch):
    during_embedding(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGTERM))
    out = tmp_path / "out/a.npy"
    assert rtd("embed", bert, "--input", write(tmp_path, "a.txt", "a"), "--out", out)[0] == 143
    assert not list(out.parent.iterdir())


def test_a_file_that_appears_meanwhile_stays(rtd, bert, tmp_path, monkeypatch):
    out = tmp_path / "out/a.npy"
    during_embedding(monkeypatch, lambda: out.write_text("mine"))
    status, _, message = rtd("embed", bert, "--input", write(tmp_path, "a.txt", "a"), "--out", out)
    assert status == 2 and "exists already" in message
    assert [file.read_text() for file in out.parent.iterdir()] == ["mine"]


def test_long_texts_are_not_held_together(bert, tmp_path):
    stored = rtd_jax.load(encoder(bert, tmp_path / "in"))._stored

    def peak(count):
        tracemalloc.start()
        texts = (f"{n} " + "the chef " * 20_000 for n in range(count))
        assert sum(map(len, embedding.embed(stored, texts))) == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(2)  # which compiles
    assert peak(100) < 2 * peak(6)
