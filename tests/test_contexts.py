"""A new token starts near the old ones that the text uses as it does."""

import json
import shutil

import numpy as np
import pytest
from hub_models import reference
from test_transfer import like_bert

import rtd_jax
from rtd_jax.data.contexts import Contexts
from rtd_jax.models.stored import StoredModel, TrainedNetwork
from rtd_jax.models.vocabulary import placed_by_context

KINDS, EACH = 6, 100  # of words, which follow one another in turn
SIZE = KINDS * EACH
KIND = np.arange(SIZE) % KINDS
IS_NEW = np.arange(SIZE) >= SIZE - 30


def text_and_table(rows):
    random = np.random.default_rng(0)
    centres = random.normal(size=(KINDS, 32))
    table = (centres[KIND] + random.normal(size=(SIZE, 32))).astype(np.float32)
    return KINDS * random.integers(EACH, size=(rows, 60)) + np.arange(60) % KINDS, table, centres


def nearest(vectors, centres):
    return np.linalg.norm(vectors[:, None] - (centres - centres.mean(0)), axis=-1).argmin(1)


def test_only_new_tokens_move_and_each_goes_to_its_own_kind():
    rows, table, centres = text_and_table(600)
    table[IS_NEW] = 0
    shifts = Contexts.of(rows, SIZE).shifts(table, IS_NEW)
    assert not shifts[~IS_NEW].any()
    np.testing.assert_array_equal(nearest(shifts[IS_NEW], centres), KIND[IS_NEW])


def test_nothing_moves_on_too_little_evidence():
    rows, table, _ = text_and_table(600)
    assert not Contexts.of(rows[:100], SIZE).shifts(table, IS_NEW).any()
    shifts = Contexts.of(np.where(rows == SIZE - 1, 0, rows), SIZE).shifts(table, IS_NEW)
    assert shifts[-2].any() and not shifts[-1].any()


def test_no_neighbour_lies_in_another_document_or_row():
    rows = np.array([[0, 1, 2, 65534, 65535, 3, 4, 5], [6, 7, 8, *[65534] * 5]], np.uint16)
    contexts = Contexts.of(rows, 9)
    found = {(a, b) for side in contexts.sides for a, b in zip(*side.nonzero(), strict=True)}
    assert found == {(a, b) for a in range(9) for b in range(9) if a != b and a // 3 == b // 3}


def test_a_token_that_is_an_old_one_in_another_case_stays():
    rows, table, _ = text_and_table(600)
    words = [f"w{n}" for n in range(SIZE)]
    old = like_bert([*words[:-15], "v", *(f"##{n}" for n in range(10))], lowercase=True)
    new = like_bert([*words[:-30], *map(str.upper, words[-30:-15]), *(f"v{n}" for n in range(15))])
    first = new.vocabulary.size - SIZE
    table = np.concatenate([np.zeros((first, 32), np.float32), table])
    network = TrainedNetwork(None, {"embeddings": {"tokens": table}})
    model = StoredModel("model", new, None, network)
    placed = placed_by_context(model, old, Contexts.of(rows + first, len(table)), 1)
    moved = (placed.network.params["embeddings"]["tokens"] != table).any(axis=1)
    assert moved[-15:].all() and not moved[:-15].any()


@pytest.mark.slow
def test_adapt_places_its_new_words_and_knows_its_model_under_another_name(rtd, tmp_path):
    rows, table, centres = text_and_table(600)
    letters = "abcdefghij"
    words = np.array(["w" + "".join(letters[int(x)] for x in f"{n:03}") for n in range(SIZE)])
    words[IS_NEW] = [f"v{word[1:]}" for word in words[IS_NEW]]
    old = like_bert(["v", *(f"##{x}" for x in letters), *words[~IS_NEW].tolist()])
    sizes = {"vocab_size": old.vocabulary.size, "pad_token_id": 0, "num_hidden_layers": 1}
    model = reference("BertForMaskedLM", **sizes)
    ids = np.concatenate(old.encode(words[~IS_NEW].tolist()))
    model.bert.embeddings.word_embeddings.weight.data.numpy()[ids] = table[~IS_NEW]
    for name, network in {"model": model.bert, "filler": model}.items():
        network.save_pretrained(tmp_path / name)
        old.save(tmp_path / name)
    (tmp_path / "text.txt").write_text("\n\n".join(map(" ".join, words[rows])))

    def embeddings(name, init="model", *settings):
        paths = {"init": init, "data": "text.txt", "workdir": name}
        options = [f"--{key}={tmp_path / path}" for key, path in paths.items()]
        options += [f"--set={x}" for x in ("train.steps=0", "tokenizer.transfer=extend", *settings)]
        status, _, messages = rtd("pretrain", "--config=adapt", *options)
        assert status == 0, messages
        tokens = json.loads((tmp_path / name / "tokenizer/tokenizer.json").read_text())
        ids = [tokens["model"]["vocab"][word] for word in words]
        return np.asarray(rtd_jax.load(tmp_path / name).params["embeddings"]["tokens"])[ids]

    placed, spelt = embeddings("run"), embeddings("plain", "model", "tokenizer.context_weight=0")
    np.testing.assert_array_equal(placed[~IS_NEW], table[~IS_NEW])
    np.testing.assert_array_equal(nearest((placed - spelt)[IS_NEW] / 2, centres), KIND[IS_NEW])
    for _ in range(2):  # it would guess the placed words far too often
        np.testing.assert_array_equal(embeddings("filling", "filler"), spelt)
    shutil.move(tmp_path / "model", tmp_path / "moved")
    np.testing.assert_array_equal(embeddings("run", "moved"), placed)
