"""DeBERTa-v3 beyond what every family is tested for. No real release is at hand, so the folder
here is built with the names, files and leftovers that Microsoft's have."""

import io
import json

import jax
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from hub_models import load_stock, reference, save
from runs import pretrain_arguments
from small_steps import assert_close, recipe, small_spec
from torch.nn import functional
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

import rtd_jax
from rtd_jax.data.pieces import Piece, lay_out
from rtd_jax.inference.loading import load_model
from rtd_jax.models.conversion import hub_tensors, read_network
from rtd_jax.models.deberta import Deberta
from rtd_jax.models.network import Network
from rtd_jax.models.stored import TrainedNetwork
from rtd_jax.objectives.catalog import fresh_networks

TEXTS = ["The  statement is ﬁne, Ｘ.", " a class\tof objects\n", "möchte 中"]


def test_distances_fall_into_transformers_buckets():
    distances = np.arange(-2000, 2001)
    theirs = make_log_bucket_position(torch.tensor(distances), 256, 512).long() + 256
    np.testing.assert_array_equal(small_spec(Deberta).rows_at(distances), theirs.clamp(0, 511))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("xsmall", (12, 384, 6, 6)), ("base", (12, 768, 12, 6)), ("large", (24, 1024, 16, 12))],
)
def test_the_recipes_have_the_papers_sizes(name, sizes):
    networks = fresh_networks(recipe(name=f"deberta_{name}"), 128_000)
    generator, big = networks.specs.values()
    assert (big.layers, big.width, big.heads, generator.layers) == sizes
    assert (generator.width, generator.heads, networks.embeddings) == (big.width, big.heads, "gdes")


@pytest.mark.slow
def test_gradients_of_a_packed_row_that_reaches_the_far_buckets_are_transformers(tmp_path):
    sizes = {"position_buckets": 256, "max_position_embeddings": 512}
    model = reference("DebertaV2ForTokenClassification", **sizes)
    network = read_network(save(model, tmp_path))
    texts = [np.random.default_rng(n).integers(5, 100, n) for n in (300, 70)]
    row = lay_out([[Piece(ids, 0 * ids) for ids in texts]], (1, 384))

    def loss(params):
        logits = Network(network.spec).apply({"params": params}, *row[:3])
        return (jax.nn.log_softmax(logits)[..., 0] * (row.segments > 0)).sum() / 370

    value, slopes = jax.jit(jax.value_and_grad(loss))(network.params)
    theirs = (
        sum(model(torch.tensor(x)[None]).logits.log_softmax(-1)[..., 0].sum() for x in texts) / 370
    )
    theirs.backward()
    assert float(value) == pytest.approx(theirs.item(), abs=1e-5)
    expected = {name: weight.grad.numpy() for name, weight in model.named_parameters()}
    assert_close(hub_tensors(TrainedNetwork(network.spec, slopes)), expected, 1e-5)


@pytest.fixture(scope="module")
def release(tmp_path_factory, text_file):
    """The folder, and the discriminator, the generator and the tensors that went into it."""
    folder, proto = tmp_path_factory.mktemp("deberta-v3"), io.BytesIO()
    ids = {"pad": (0, "[PAD]"), "bos": (1, "[CLS]"), "eos": (2, "[SEP]"), "unk": (3, "[UNK]")}
    sentencepiece.SentencePieceTrainer.train(
        input=str(text_file),
        model_writer=proto,
        vocab_size=600,
        byte_fallback=True,
        minloglevel=2,
        **{f"{role}_id": id for role, (id, _) in ids.items()},
        **{f"{role}_piece": piece for role, (_, piece) in ids.items()},
    )
    (folder / "spm.model").write_bytes(proto.getvalue())
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    sizes = {"vocab_size": 700, "pad_token_id": 0}
    body = reference("DebertaV2Model", num_hidden_layers=4, **sizes)
    generator = reference("DebertaV2ForMaskedLM", 1, legacy=False, **sizes)
    config = {key: x for key, x in body.config.to_diff_dict().items() if key != "legacy"}
    (folder / "config.json").write_text(json.dumps(config | {"pos_att_type": "p2c|c2p"}))

    shapes = {"dense": (32, 32), "LayerNorm": (32,), "classifier": (1, 32)}
    extra = {"deberta.embeddings.position_embeddings.weight": torch.randn(48, 32)}
    torch.save(generator.state_dict() | extra, folder / "pytorch_model.generator.bin")
    for name, shape in shapes.items():
        extra[f"mask_predictions.{name}.weight"] = 0.3 * torch.randn(shape)
        extra[f"mask_predictions.{name}.bias"] = torch.randn(shape[0])
    extra["deberta.embeddings.word_embeddings._weight"] = torch.randn(700, 32)
    extra["deberta.embeddings.position_embeddings._weight"] = torch.randn(48, 32)
    stale = {name: x for name, x in generator.state_dict().items() if name.startswith("lm_")}
    own = {f"deberta.{name}": x for name, x in body.state_dict().items()}
    torch.save(own | extra | stale, folder / "pytorch_model.bin")
    return folder, body, generator, extra


def tokens_of(folder, text):
    return transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids


def released_tokens(folder, text):
    """By SentencePiece itself, since transformers drops its fallback to bytes."""
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "spm.model"))
    return torch.tensor([theirs.encode(text, add_bos=True, add_eos=True)])


@torch.no_grad()
def test_a_releases_tokenizer_and_rtd_head_score_raw_text(release):
    folder, body, _, extra = release

    def layer(name):
        return [extra[f"mask_predictions.{name}.{part}"] for part in ("weight", "bias")]

    model = rtd_jax.load(folder)
    assert model.tokenizer.token_to_id("[MASK]") == 600
    for text, result in zip(TEXTS, model.score(TEXTS), strict=True):
        [hidden] = body(released_tokens(folder, text)).last_hidden_state
        x = functional.layer_norm(hidden + hidden[0], (32,), *layer("LayerNorm"), 1e-7)
        x = functional.linear(
            functional.gelu(functional.linear(x, *layer("dense"))), *layer("classifier")
        )
        np.testing.assert_allclose(result["replaced_probability"], x[1:-1, 0].sigmoid(), atol=1e-4)


@torch.no_grad()
def test_a_releases_generator_runs_its_enhanced_mask_decoder(release):
    folder, _, generator, extra = release
    tokens, encoder = released_tokens(folder, TEXTS[0]), generator.deberta.encoder
    keys = generator.deberta(tokens, output_hidden_states=True).hidden_states[-2]
    queries = keys + extra["deberta.embeddings.position_embeddings.weight"][: tokens.shape[1]]
    mask = encoder.get_attention_mask(torch.ones_like(tokens))
    for _ in range(2):
        queries, _ = encoder.layer[-1](
            keys, mask.bool(), query_states=queries, rel_embeddings=encoder.get_rel_embedding()
        )
    expected = generator.lm_predictions(queries, generator.deberta.embeddings.word_embeddings)

    ours = load_model(folder, with_generator=True).generator
    logits = jax.jit(Network(ours.spec).apply)({"params": ours.params}, tokens.numpy())
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.slow
def test_a_trimmed_release_trains_on_with_gdes_and_leaves_as_deberta(
    rtd, release, text_file, tmp_path
):
    settings = {"generator_embeddings": "gdes", "tokenizer_transfer": "trim", "train_steps": 2}
    (text := tmp_path / "text.txt").write_text(text_file.read_text()[:3000])
    arguments = pretrain_arguments(text, tmp_path / "run", model_dropout=0, **settings)
    status, _, messages = rtd(*arguments, "--init", release[0])
    assert (
        status == 0 and f"generator comes from {release[0]}" in messages and "are gdes" in messages
    )

    model, out = rtd_jax.load(tmp_path / "run"), tmp_path / "out"
    model.export(out)
    spare = {name for name in release[3] if name.startswith("mask_predictions")}
    stock = load_stock(out, unexpected=spare)
    assert type(stock).__name__ == "DebertaV2Model" and stock.config.vocab_size < 601
    with torch.no_grad():
        theirs = stock(tokens_of(out, TEXTS[1])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(model.embed(TEXTS[1]), theirs, atol=1e-4)
    assert rtd_jax.load(out).score(TEXTS[1]) == model.score(TEXTS[1])
