"""A model is given another vocabulary. Stock transformers is the judge of what comes out."""

import numpy as np
import pytest
import torch
import transformers
from hub_models import load_stock, reference, save
from hypothesis import given
from hypothesis import strategies as st

from rtd_jax.config.settings import DataConfig, TokenizerConfig
from rtd_jax.data import transfer
from rtd_jax.data.tokenizer_training import train_tokenizer
from rtd_jax.hub.downloads import fetch
from rtd_jax.inference.export import export
from rtd_jax.inference.loading import load_model
from rtd_jax.models.vocabulary import with_tokenizer
from rtd_jax.runs.prepare import load_tokenizer

KINDS = ["wordpiece", "bpe", "unigram"]
FIELD = ["The statement names hemochromatosis, and then the thalassemia object."] * 10
FIELD += ["One word is rare: xeroderma."]


@pytest.fixture(scope="module")
def trained(text_file):
    def train(kind, size=600):
        return train_tokenizer([str(text_file)], TokenizerConfig(kind, size), DataConfig())[0]

    return {kind: train(kind) for kind in KINDS}


@pytest.fixture(scope="module", params=KINDS)
def model(request, trained, tmp_path_factory):
    tokenizer, folder = trained[request.param], tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": tokenizer.vocabulary.size, "pad_token_id": 0}
    reference("RobertaForMaskedLM", **sizes).save_pretrained(folder)
    tokenizer.save(folder, token_types=False)
    return load_model(folder)


def trimmed_to(tokenizer, texts):
    ids = np.concatenate(tokenizer.encode(texts))
    return transfer.trim(tokenizer, np.bincount(ids, minlength=tokenizer.vocabulary.size) > 0)


@pytest.fixture(scope="module")
def trimmed(model):
    return trimmed_to(model.tokenizer, FIELD)


def pieces(tokenizer, text):
    return [tokenizer.token(id) for id in tokenizer.encode([text])[0]]


def stock(folder):
    return transformers.AutoTokenizer.from_pretrained(folder), load_stock(folder)


def hidden_states(folder, text):
    tokenizer, network = stock(folder)
    with torch.no_grad():
        return network.roberta(**tokenizer(text, return_tensors="pt")).last_hidden_state


def test_a_trimmed_model_has_the_originals_hidden_states_on_the_text_it_kept(
    model, trimmed, tmp_path
):
    assert trimmed.vocabulary.size < 0.6 * model.tokenizer.vocabulary.size
    export(with_tokenizer(model, trimmed), tmp_path)
    for text in FIELD[-2:]:
        assert torch.equal(hidden_states(tmp_path, text), hidden_states(model.name, text))


@given(st.text() | st.text("etaoinshrdlu .,_"))
def test_a_trimmed_tokenizer_spells_whatever_the_original_could(model, trimmed, text):
    def spelt(tokenizer):
        return tokenizer.decode(tokenizer.encode([text])[0])

    assert spelt(trimmed) == spelt(model.tokenizer)


def test_frequent_words_become_one_token_that_starts_at_the_mean_of_its_pieces(model, tmp_path):
    extended = transfer.extend(model.tokenizer, FIELD, most=100)
    export(with_tokenizer(model, extended), tmp_path)
    (old, before), (new, after) = stock(model.name), stock(tmp_path)
    tables = [each.get_input_embeddings().weight.detach() for each in (before, after)]

    def ids(tokenizer, text):
        return tokenizer(text, add_special_tokens=False).input_ids

    for word in ("hemochromatosis", "thalassemia"):
        [token], parts = ids(new, word), ids(old, word)
        assert len(parts) > 2
        assert token in ids(new, FIELD[0])
        torch.testing.assert_close(tables[1][token], tables[0][parts].mean(0))
    assert ids(new, FIELD[-1]) == ids(old, FIELD[-1])
    assert torch.equal(tables[1][: len(old)], tables[0])
    assert transfer.extend(model.tokenizer, FIELD, most=1).vocabulary.size == len(old) + 1


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_of_another_tokenizer_is_spelt_by_the_old_ones(model, trained, kind):
    old, new = model.tokenizer, transfer.extend(trained[kind], FIELD, most=100)
    spelt = transfer.spellings(old, new)
    text = "An unstatemented hemochromatosis, objecting"
    through_new = [piece for id in new.encode([text])[0] for piece in spelt[id]]
    assert old.decode(through_new).split() == old.decode(old.encode([text])[0]).split()
    assert spelt[new.vocabulary.mask_id] == [old.vocabulary.mask_id]


def test_robertas_positions_follow_a_new_padding_id(trained, tmp_path):

    model = load_model(save(reference("RobertaForMaskedLM"), tmp_path / "old"))
    new = trained["wordpiece"]
    assert new.vocabulary.pad_id != model.tokenizer.vocabulary.pad_id
    export(with_tokenizer(model, new), tmp_path / "new")
    assert pieces(new, "the , a .") == pieces(model.tokenizer, "the , a .")
    assert torch.equal(*(hidden_states(tmp_path / x, "the , a .") for x in ("old", "new")))


def test_bert_tinys_own_tokenizer_is_trimmed_and_extended(text_file):
    original = load_tokenizer(str(fetch("google/bert_uncased_L-2_H-128_A-2", weights=False)))
    text = text_file.read_text(encoding="utf-8")
    trimmed = trimmed_to(original, [text])
    assert trimmed.vocabulary.size < 5000
    assert pieces(trimmed, text) == pieces(original, text)
    assert "[UNK]" not in pieces(trimmed, "Zürich’s quokkas, 中国")
    assert len(pieces(original, "hemochromatosis")) == 5
    assert pieces(transfer.extend(original, FIELD, 10), "Hemochromatosis") == ["hemochromatosis"]
