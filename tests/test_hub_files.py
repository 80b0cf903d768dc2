"""Every form in which weights are released is read exactly, and what is not understood is named."""

import json
import pickle
import re
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import torch
from hub_models import assert_same, reference, save
from safetensors.torch import load_file, save_file

import rtd_jax
from rtd_jax.errors import UserError
from rtd_jax.hub.downloads import fetch
from rtd_jax.models.conversion import read_network
from rtd_jax.storage.folder import Folder


@pytest.fixture(scope="module")
def model():
    return reference("BertForPreTraining")


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("bert"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - drop}))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def as_pickle(folder, content, zipped=True):
    (folder / "model.safetensors").unlink()
    torch.save(content, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    return folder / "pytorch_model.bin"


def assert_reads_as(folder, original):
    network, expected = read_network(folder), read_network(original)
    assert network.spec == expected.spec
    assert_same(network.params, expected.params)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_are_read_with_tied_strided_and_offset_tensors(zipped, model, folder, original):
    tensors = model.state_dict()
    kernel, bias = "bert.pooler.dense.weight", "bert.pooler.dense.bias"
    tensors[kernel] = torch.nn.Parameter(tensors[kernel].T.contiguous().T)
    tensors[bias] = torch.cat([torch.ones(5), tensors[bias]])[5:]
    tensors["bert.embeddings.position_ids"] = torch.arange(48).expand(1, -1)
    as_pickle(folder, tensors, zipped)
    assert_reads_as(folder, original)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_holds_code_is_refused_and_not_run(zipped, folder, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    as_pickle(folder, {"weight": MakesAFile()}, zipped)
    with pytest.raises(UserError, match=r"pytorch_model\.bin.*io\.open"):
        read_network(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])
@pytest.mark.parametrize("keep", [0, 40, -1])
def test_a_truncated_file_is_named(form, keep, model, folder):
    path = folder / "model.safetensors"
    if form != "safetensors":
        path = as_pickle(folder, model.state_dict(), form == "zip")
    path.write_bytes(path.read_bytes()[: -30 if keep < 0 else keep])
    with pytest.raises(UserError, match=f"{path.name} cannot be read"):
        read_network(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({"weight": [1.0]}), "cannot be read as plain PyTorch weights"),
    ],
)
def test_a_file_that_holds_no_weights_is_explained(content, message, folder):
    as_pickle(folder, {}).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_network(folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pickled", [True, False])
def test_half_precision_is_widened_exactly(dtype, pickled, tmp_path):
    model = reference("BertForMaskedLM").to(dtype)
    save(model, tmp_path / "half")
    if pickled:
        as_pickle(tmp_path / "half", model.state_dict())
    assert_reads_as(tmp_path / "half", save(model.float(), tmp_path / "full"))


def test_shards_are_joined_and_a_lost_one_is_named(model, original, tmp_path):
    save(model, tmp_path, max_shard_size="20KB")
    assert_reads_as(tmp_path, original)
    lost = sorted(tmp_path.glob("model-*.safetensors"))[1]
    lost.unlink()
    with pytest.raises(UserError, match=lost.name):
        read_network(tmp_path)


def test_the_first_releases_names_and_config_are_understood(model, folder, original):
    def old(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    as_pickle(folder, {old(name): tensor for name, tensor in model.state_dict().items()})
    edit_config(folder, drop={"model_type", "architectures", "layer_norm_eps"})
    assert_reads_as(folder, original)


def test_an_unused_pooler_is_kept_for_fine_tuning(model, original):
    pooler = read_network(original).params["pooler"]
    np.testing.assert_array_equal(pooler["kernel"], model.bert.pooler.dense.weight.detach().T)


def test_the_idle_projection_of_early_electra_conversions_is_passed_over(tmp_path):
    model = reference("ElectraForPreTraining", embedding_size=32)
    extra = {"weight": torch.ones(32, 32), "bias": torch.ones(32)}
    folder = save(model, tmp_path / "early")
    edit_tensors(folder, {f"electra.embeddings_project.{k}": v for k, v in extra.items()})
    assert_reads_as(folder, save(model, tmp_path / "later"))


def test_a_modernbert_config_from_transformers_4_is_understood(tmp_path):
    save(reference("ModernBertModel", num_hidden_layers=4), tmp_path)
    old = {"global_attn_every_n_layers": 2, "local_rope_theta": 7, "global_rope_theta": 11.0}
    edit_config(tmp_path, drop={"layer_types", "rope_parameters"}, **old)
    spec = read_network(tmp_path).spec
    assert (spec.local_layers, spec.local_rope_base, spec.global_rope_base) == ((1, 3), 7, 11)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("encoder.layer.1.attention.self.key.bias", None, "missing"),
        ("encoder.layer.2.output.dense.bias", torch.ones(32), "unknown"),
        ("pooler.dense.bias", torch.ones(31), r"shape \[31\].*\[32\]"),
        ("pooler.dense.bias", torch.ones(32, dtype=torch.int8), "quantized"),
        ("pooler.dense.bias", torch.full([32], torch.nan), "NaN"),
        ("cls.predictions.decoder.weight", torch.ones(121, 32), "not tied"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor, message, folder):
    edit_tensors(folder, {name if name.startswith("cls") else f"bert.{name}": tensor})
    with pytest.raises(UserError, match=message) as error:
        read_network(folder)
    assert name in str(error.value)
    assert str(folder) in str(error.value)


@pytest.mark.parametrize(
    ("class_name", "key", "value"),
    [
        ("BertModel", "model_type", "albert"),
        ("DebertaV2Model", "share_att_key", False),
        ("DebertaV2Model", "conv_kernel_size", 3),
        ("RobertaModel", "pad_token_id", None),
        ("DistilBertModel", "activation", "relu"),
        ("BertModel", "hidden_act", "gelu_new"),
        ("BertModel", "position_embedding_type", "relative_key"),
        ("BertModel", "is_decoder", True),
        ("BertModel", "quantization_config", {"bits": 4}),
        ("BertModel", "hidden_size", "32"),
        ("BertModel", "num_attention_heads", 0),
        ("BertForTokenClassification", "architectures", None),
        ("BertForTokenClassification", "id2label", {"1": "a", "2": "b"}),
        ("BertForTokenClassification", "id2label", ["a", "b"]),
        ("BertForSequenceClassification", "problem_type", "regression"),
        ("ModernBertModel", "norm_bias", True),
        ("ModernBertModel", "layer_types", ["full_attention"]),
        ("ModernBertModel", "rope_parameters", {"full_attention": {"rope_type": "yarn"}}),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(class_name, key, value, tmp_path):
    reference(class_name).save_pretrained(tmp_path)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(UserError, match=rf"config\.json: .*{key}"):
        read_network(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_lost_file_is_named(name, folder):
    (folder / name).unlink()
    with pytest.raises(UserError, match=re.escape(name)):
        read_network(folder)


def test_rows_for_alignment_are_zero_and_everything_is_float32(original):
    network = read_network(original)
    assert network.params["embeddings"]["tokens"].shape == (128, 32)
    assert not network.params["embeddings"]["tokens"][network.spec.vocab_size :].any()
    assert {leaf.dtype for leaf in jax.tree.leaves(network.params)} == {np.dtype("float32")}


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """Stands in for the hub, where "me/old" has a pickle alone. Lists the names asked for."""
    asked = []

    def download(name, revision, allow_patterns):
        asked.append(name)
        if name != "me/old":
            raise OSError("404 Client Error.\nA long trace")
        for file in {"config.json", "vocab.txt", "pytorch_model.bin"} & set(allow_patterns):
            Folder(tmp_path / "snapshot").write(file, "")
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    return asked


def test_weights_are_downloaded_only_when_wanted(downloads):
    assert not (fetch("me/old", weights=False) / "pytorch_model.bin").exists()
    assert (fetch("me/old") / "pytorch_model.bin").exists()


def test_a_revision_is_fetched_whole_and_its_commit_reaches_the_export(
    original, monkeypatch, tmp_path
):
    commit, asked = "c0ffee" + "0" * 34, []
    snapshot = shutil.copytree(original, tmp_path / commit)

    def download(name, revision, allow_patterns):
        asked.append((name, revision))
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    rtd_jax.load("me/model@v1.0").export(tmp_path / "out")
    assert asked == [("me/model", "v1.0"), ("me/model", commit)]  # a tag may move meanwhile
    notes = json.loads((tmp_path / "out/config.json").read_text())["rtd_jax"]
    assert (notes["hub_name"], notes["hub_commit"]) == ("me/model", commit)


def test_an_unknown_hub_name_gets_a_message_of_one_line(downloads):
    with pytest.raises(UserError, match=r"^There is no folder 'me/olf'.*404.*login$"):
        fetch("me/olf")


@pytest.mark.parametrize("name", ["runs/tini", "./tiny", "a/b/c", "tiny/", "my model", ""])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(name, downloads, tmp_path):
    (tmp_path / "runs/tiny").mkdir(parents=True)
    with pytest.raises(UserError, match="There is no folder") as error:
        fetch(name)
    assert not downloads
    assert ("Did you mean 'runs/tiny'?" in str(error.value)) == (name == "runs/tini")


def test_a_model_in_an_object_store_is_read(original, bucket):
    remote = Folder(f"{bucket}/model")
    shutil.copytree(original, remote.path)
    for path in original.iterdir():
        remote.push(path.name)
    shutil.rmtree(remote.path)
    assert_reads_as(fetch(str(remote)), original)
