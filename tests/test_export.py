"""An export is a complete, stock Hugging Face folder, or nothing."""

import json
import os
import shutil
import stat

import huggingface_hub
import numpy as np
import pytest
import transformers
from hub_models import as_run, assert_same, load_stock, reference, run_stock, save
from markdown_it import MarkdownIt
from object_store import ObjectStore

import rtd_jax
from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import Unreachable, UserError
from rtd_jax.inference.export import export
from rtd_jax.inference.loading import load_model
from rtd_jax.runs.model import Model
from rtd_jax.storage.folder import Folder

FILES = ["README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
TEXT = "the chef cooked the meal"
LABELS = {"id2label": {0: "O", 1: "B-CASE-NO", 2: "schön"}}


@pytest.fixture(scope="module")
def run(smoke_run):
    return load_model(smoke_run)


def fine_tuned(folder, class_name, task, settings=LABELS, **task_fields):
    stored = load_model(save(reference(class_name, **settings), folder))
    return as_run(stored, task=TaskSpec(task, 48, **task_fields))


def test_both_networks_of_a_run_load_in_transformers_and_come_back_unchanged(run, tmp_path):
    for name, network, kind in [
        ("discriminator", run.network, "ElectraForPreTraining"),
        ("generator", run.generator, "ElectraForMaskedLM"),
    ]:
        result = export(run, tmp_path / name, name)
        model, back = load_stock(tmp_path / name), load_model(tmp_path / name)

        assert type(model).__name__ == result["class"] == kind
        assert (result["parameters"], result["files"]) == (model.num_parameters(), FILES)
        assert back.network.spec == network.spec
        assert back.tokenizer.fingerprint == run.tokenizer.fingerprint
        size = network.spec.vocab_size
        assert_same(back.network.params["encoder"], network.params["encoder"])
        assert_same(*(n.params["embeddings"]["tokens"][:size] for n in (back.network, network)))
    assert len(transformers.pipeline("fill-mask", str(tmp_path / name))("the [MASK] meal")) == 5


def test_a_moved_run_without_its_corpus_scores_and_exports_offline(
    smoke_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    moved = shutil.copytree(smoke_run, tmp_path / "moved", ignore=shutil.ignore_patterns("corpus"))
    model = rtd_jax.load(moved)
    model.export(tmp_path / "out")

    short, long = model.score([TEXT, TEXT * 40])
    logits = run_stock(load_stock(tmp_path / "out"), tmp_path / "out", TEXT).logits[0, 1:-1]
    np.testing.assert_allclose(short["replaced_probability"], logits.sigmoid(), atol=1e-5)
    assert rtd_jax.load(tmp_path / "out").score([TEXT, TEXT * 40]) == [short, long]


def test_case_and_marks_stay_distinct_after_export(tmp_path):
    words = ["möchte", "mochte", "Şirket", "şirket", "ılık", "ilik"]
    words += ["कि", "क", "น้ำ", "นำ", "中文", "文中"]
    (tmp_path / "text.txt").write_text("\n".join(words * 3), encoding="utf-8")
    rtd_jax.train_tokenizer(tmp_path / "text.txt", out=tmp_path / "in", vocab_size=100)
    tokenizer = Tokenizer.load(tmp_path / "in")
    reference("ElectraForPreTraining", vocab_size=128).save_pretrained(tmp_path / "in")
    export(load_model(tmp_path / "in"), tmp_path / "out")

    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(words).input_ids
    assert theirs == [
        tokenizer.add_special_tokens(ids)[0].tolist() for ids in tokenizer.encode(words)
    ]
    assert len(set(map(tuple, theirs))) == len(words)
    assert not any(tokenizer.unk_id in ids for ids in theirs)


@pytest.mark.parametrize("family", ["Electra", "ModernBert"])
def test_a_pipeline_classifies_pairs_as_we_do(family, tmp_path):
    stored = fine_tuned(tmp_path, f"{family}ForSequenceClassification", "classification")
    export(stored, tmp_path / "out")

    [ours] = Model(stored).predict([(TEXT, "a meal")])
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    theirs = classify({"text": TEXT, "text_pair": "a meal"}, top_k=None)
    assert ours["label"] == theirs[0]["label"]
    expected = {each["label"]: each["score"] for each in theirs}
    assert ours["probabilities"] == pytest.approx(expected, abs=1e-5)


def test_a_pipeline_tags_as_we_do(tmp_path):
    stored = fine_tuned(tmp_path, "ElectraForTokenClassification", "tagging")
    export(stored, tmp_path / "out")

    tag = transformers.pipeline("token-classification", str(tmp_path / "out"), ignore_labels=[])
    text = "the chef a b c , D cooked e f ."
    expected = [token["entity"] for token in tag(text)]
    assert len(set(expected)) > 1
    assert Model(stored).predict(text)["tags"] == expected


def test_a_regression_is_exported_in_the_units_of_its_targets(tmp_path):
    name, units = "BertForSequenceClassification", {"target_mean": 500.0, "target_scale": 20.0}
    stored = fine_tuned(tmp_path, name, "regression", {"num_labels": 1}, **units)
    Model(stored).export(tmp_path / "out")

    expected = 500 + 20 * run_stock(load_stock(tmp_path), tmp_path, TEXT).logits.item()
    [theirs] = transformers.pipeline("text-classification", str(tmp_path / "out"))(TEXT)
    assert theirs["score"] == pytest.approx(expected, abs=1e-3)
    assert rtd_jax.load(tmp_path / "out").predict(TEXT)["value"] == pytest.approx(
        expected, abs=1e-3
    )


def test_the_card_gives_the_recipe_and_the_last_held_out_figures(run, smoke_run, tmp_path):
    export(run, tmp_path)
    blocks = MarkdownIt().parse((tmp_path / "README.md").read_text(encoding="utf-8"))
    recipe, figures = (json.loads(block.content) for block in blocks if block.info == "json")

    lines = map(json.loads, (smoke_run / "metrics.jsonl").read_text().splitlines())
    last = [line for line in lines if line["split"] == "heldout"][-1]
    assert recipe["optimizer.learning_rate"] == rtd_jax.get_config("smoke").optimizer.learning_rate
    assert figures["loss"] == pytest.approx(last["loss"], rel=1e-3)


def test_users_text_stays_text_in_the_card_and_local_paths_stay_out(tmp_path):
    odd = '"\n```\n---\n# Title\u2028<b>bold</b> [link](x) a: b'
    model = reference("BertForSequenceClassification", id2label={0: odd, 1: "```"})
    data = TaskConfig(text_field=odd, tfds_dir="/home/private")
    stored = as_run(load_model(save(model, tmp_path)), data=data, base_model="/home/private/run")
    export(stored, tmp_path / "out")

    card = huggingface_hub.ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    blocks = MarkdownIt().parse(card.text)
    labels, recipe = (json.loads(block.content) for block in blocks if block.info == "json")
    assert (labels, recipe["data.text_field"]) == ([odd, "```"], odd)
    assert not any("bold" in block.content for block in blocks if block.type != "fence")
    assert "private" not in card.text


@pytest.mark.parametrize("out", [".", "mine.txt", "mine.txt/below"])
def test_nothing_that_exists_is_overwritten(out, run, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(UserError, match=r"not empty|Cannot write"):
        export(run, tmp_path / out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError("No space left"), UserError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_export_leaves_nothing(error, raised, run, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(Tokenizer, "save", fail)
    with pytest.raises(raised):
        export(run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_upload_that_fails_leaves_nothing_and_can_be_repeated(run, bucket, monkeypatch):
    put_file = ObjectStore.put_file

    def fail_last(store, source, target):
        if target.endswith("/config.json"):
            raise OSError("connection lost")
        put_file(store, source, target)

    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="connection lost"):
        patch.setattr(ObjectStore, "put_file", fail_last)
        export(run, f"{bucket}/out")
    assert Folder(f"{bucket}/out").files() == []

    assert export(run, f"{bucket}/out")["files"] == FILES
    assert_same(load_model(f"{bucket}/out").network.params["head"], run.network.params["head"])


def test_exported_files_are_as_readable_as_the_umask_allows(run, tmp_path):
    before = os.umask(0o022)
    try:
        export(run, tmp_path / "out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {0o644}


@pytest.mark.parametrize(
    ("network", "message"), [("generator", "has no generator"), ("generater", "Did you mean")]
)
def test_a_network_that_is_not_there_is_refused(network, message, tmp_path):
    stored = load_model(save(reference("ElectraForPreTraining"), tmp_path))
    with pytest.raises(UserError, match=message):
        export(stored, tmp_path / "out", network)


def test_an_exported_question_answerer_keeps_its_threshold_and_windows(tmp_path):
    question = [("the chef", "a b c d e f g h " * 12)]
    answers = []
    for threshold in (-1e3, 1e3):
        settings = {"no_answer_threshold": threshold, "window_overlap": 3}
        stored = fine_tuned(tmp_path / "in", "ElectraForQuestionAnswering", "qa", {}, **settings)
        export(stored, tmp_path / str(threshold))
        answers += rtd_jax.load(tmp_path / str(threshold)).predict(question)
        assert answers[-1:] == Model(stored).predict(question)
    assert [bool(each["answer"]) for each in answers] == [True, False]
