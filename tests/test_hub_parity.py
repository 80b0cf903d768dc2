"""From raw text to logits, our networks and transformers' agree, in both directions."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers
from hub_models import (
    RTD_HEAD,
    assert_same,
    load_stock,
    random_params,
    reference,
    run_stock,
    save,
    shapes,
)

from rtd_jax.data.pieces import Piece, lay_out
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.hub.downloads import fetch
from rtd_jax.models.conversion import hub_tensors, read_network, write_network
from rtd_jax.models.network import Network
from rtd_jax.models.stored import TrainedNetwork

PAIR = ("the chef cooked Şirket, möchte.", "the meal ılık")  # longer than the local window
THREE = {"id2label": {0: "no", 1: "B-CASE-NO", 2: "ja, schön"}}
SEQUENCE, TOKEN = "sequence_classification", "token_classification"
CASES = [
    ("ElectraModel", "none", {}),
    ("ElectraForPreTraining", "rtd", {}),
    ("ElectraForPreTraining", "rtd", {"embedding_size": 32}),
    ("ElectraForMaskedLM", "mlm", {"hidden_size": 8}),
    ("ElectraForSequenceClassification", SEQUENCE, THREE),
    ("ElectraForSequenceClassification", SEQUENCE, {"num_labels": 1}),
    ("ElectraForTokenClassification", TOKEN, THREE),
    ("ElectraForQuestionAnswering", "question_answering", {}),
    ("BertModel", "none", {}),
    ("BertForMaskedLM", "mlm", {}),
    ("BertForSequenceClassification", SEQUENCE, {}),
    ("BertForSequenceClassification", SEQUENCE, {"num_labels": 1}),
    ("BertForTokenClassification", TOKEN, THREE),
    ("BertForQuestionAnswering", "question_answering", {}),
    ("ModernBertModel", "none", {}),
    ("ModernBertForMaskedLM", "mlm", {}),
    ("ModernBertForSequenceClassification", SEQUENCE, THREE),
    (
        "ModernBertForSequenceClassification",
        SEQUENCE,
        {"num_labels": 1, "classifier_pooling": "mean"},
    ),
    ("ModernBertForTokenClassification", TOKEN, THREE),
    ("ModernBertForQuestionAnswering", "question_answering", {}),
    *(
        (family + suffix, head, settings)
        for family in ("Roberta", "DistilBert", "DebertaV2")
        for suffix, head, settings in [
            ("Model", "none", {}),
            ("ForMaskedLM", "mlm", {}),
            ("ForSequenceClassification", SEQUENCE, THREE),
            ("ForTokenClassification", TOKEN, THREE),
            ("ForQuestionAnswering", "question_answering", {}),
        ]
    ),
    ("XLMRobertaForMaskedLM", "mlm", {}),
    ("XLMRobertaForSequenceClassification", SEQUENCE, {"num_labels": 1}),
]
every_class = pytest.mark.parametrize(("class_name", "head", "settings"), CASES)


@functools.cache
def compiled(spec):
    return jax.jit(Network(spec).apply)


def ours(network, tokenizer, texts=PAIR):
    """Our outputs for a pair, in a row that ends in padding."""
    tokens, types = tokenizer.add_special_tokens(*tokenizer.encode(texts))
    rows = [tokens, np.ones_like(tokens), types]
    rows = [np.pad(row, (0, network.spec.max_positions - len(row)))[None] for row in rows]
    outputs = np.asarray(compiled(network.spec)({"params": network.params}, *rows))[0]
    whole_text = network.spec.head == SEQUENCE
    return outputs[0] if whole_text else outputs[: len(tokens)]


def theirs(model, folder, texts=PAIR):
    output = run_stock(model, folder, *texts)
    if "start_logits" in output:
        return torch.stack([output.start_logits, output.end_logits], -1)[0].numpy()
    return output[0][0].numpy()


def assert_close(actual, expected):
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0, strict=True)


def write(network, tokenizer, folder):
    write_network(folder, network, tokenizer.vocabulary)
    tokenizer.save(folder, token_types=network.spec.reads_token_types)
    return folder


def invented(folder, **changes):
    """A network that was never in transformers, of the same shape as the folder's."""
    spec = replace(read_network(folder).spec, **changes)
    return TrainedNetwork(spec, random_params(spec)), Tokenizer.load(folder)


@every_class
def test_an_imported_model_gives_transformers_logits(class_name, head, settings, tmp_path):
    model = reference(class_name, **settings)
    network = read_network(save(model, tmp_path))

    assert network.spec.head == head
    if settings.get("num_labels") == 1:
        assert network.spec.problem_type == "regression"
    elif head in (SEQUENCE, TOKEN):
        assert network.spec.labels == tuple(model.config.id2label.values())
    used = {name: part for name, part in network.params.items() if name != "pooler"}
    assert jax.tree.map(np.shape, used) == jax.tree.map(np.shape, shapes(network.spec))
    assert_close(ours(network, Tokenizer.load(tmp_path)), theirs(model, tmp_path))


@every_class
def test_an_export_gives_our_logits_and_comes_back_unchanged(class_name, head, settings, tmp_path):
    source = save(reference(class_name, **settings), tmp_path / "source")
    network, tokenizer = invented(source)
    if class_name in ("BertModel", "RobertaModel"):
        network.params["pooler"] = read_network(source).params["pooler"]
    out = write(network, tokenizer, tmp_path / "out")

    model = load_stock(out)
    assert type(model).__name__ == class_name
    assert_close(ours(network, tokenizer), theirs(model, out))
    back = read_network(out)
    assert back.spec == network.spec
    assert_same(back.params, network.params)


@pytest.mark.parametrize("family", ["Roberta", "DistilBert"])
def test_each_piece_of_a_packed_row_gets_the_logits_that_it_gets_alone(family, tmp_path):
    model = reference(f"{family}ForTokenClassification")
    network, tokenizer = read_network(save(model, tmp_path)), Tokenizer.load(tmp_path)
    pieces = [Piece(*tokenizer.add_special_tokens(ids)) for ids in tokenizer.encode(PAIR)]
    row = lay_out([pieces], (1, network.spec.max_positions))
    logits = compiled(network.spec)({"params": network.params}, *row[:3])
    for segment, text in enumerate(PAIR, 1):
        assert_close(np.asarray(logits)[row.segments == segment], theirs(model, tmp_path, [text]))


@pytest.mark.parametrize(
    ("family", "new_layers"),
    [("ModernBert", {"head"}), ("Roberta", set()), ("DistilBert", {"pre_classifier"})],
)
def test_a_discriminator_with_no_class_is_a_stock_body_that_keeps_its_head(
    family, new_layers, tmp_path
):
    network, tokenizer = invented(save(reference(f"{family}Model"), tmp_path / "in"), head="rtd")
    out = write(network, tokenizer, tmp_path / "out")

    hidden = torch.tensor(theirs(load_stock(out, RTD_HEAD), out))
    head = {name: torch.tensor(tensor) for name, tensor in hub_tensors(network).items()}
    linear, gelu = torch.nn.functional.linear, torch.nn.functional.gelu
    hidden = gelu(linear(hidden, head["rtd_head.dense.weight"], head["rtd_head.dense.bias"]))
    logits = linear(hidden, head["rtd_head.output.weight"], head["rtd_head.output.bias"])
    assert_close(ours(network, tokenizer), logits[:, 0].numpy())
    back = read_network(out)
    assert back.spec == network.spec
    assert_same({part: back.params[part] for part in network.params}, network.params)

    _, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        out, output_loading_info=True
    )
    assert {name.split(".")[0] for name in report["missing_keys"]} == {"classifier", *new_layers}


def test_a_linear_generator_is_a_token_classifier_over_the_vocabulary(tmp_path):
    network, tokenizer = invented(save(reference("ElectraModel"), tmp_path), head="linear_mlm")
    out = write(network, tokenizer, tmp_path / "out")

    assert_close(ours(network, tokenizer), theirs(load_stock(out), out))
    back = read_network(out)
    assert back.spec == network.spec
    assert_same(back.params, network.params)


def test_a_modern_linear_generator_is_refused_and_nothing_is_written(tmp_path):
    network, tokenizer = invented(save(reference("ModernBertModel"), tmp_path), head="linear_mlm")
    with pytest.raises(UserError, match=r"generator\.output=tied"):
        write(network, tokenizer, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_released_bert_tiny_gives_transformers_logits():
    name = "google/bert_uncased_L-2_H-128_A-2"
    folder = fetch(name)
    texts = ("The Chef cooked the unbelievable crème brûlée.", "It was served at 8pm!")
    expected = theirs(transformers.BertForMaskedLM.from_pretrained(folder).eval(), folder, texts)

    assert_close(ours(read_network(folder), Tokenizer.load(folder), texts), expected)
