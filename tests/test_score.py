"""`score`, `embed` and `apply` give what transformers computes, for texts of any length."""

import io
import json

import jax
import numpy as np
import pytest
import torch
from hub_models import LETTERS, TOKENS, as_run, reference, run_stock, save
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import rtd_jax
from rtd_jax.config.settings import ReadConfig
from rtd_jax.errors import UserError
from rtd_jax.inference import score as scoring
from rtd_jax.inference.loading import load_model
from rtd_jax.report.score import show_score

TEXTS = ["the chef cooked Şirket.", "a meal", "the [MASK]"]


@pytest.fixture(scope="module")
def stock():
    return reference("ElectraForPreTraining")


@pytest.fixture(scope="module")
def folder(stock, tmp_path_factory):
    return save(stock, tmp_path_factory.mktemp("discriminator"))


@pytest.fixture(scope="module")
def model(folder):
    return rtd_jax.load(folder)


def test_probabilities_and_scores_are_transformers(model, stock, folder):
    for text, result in zip(TEXTS[:2], model.score(TEXTS), strict=False):
        logits = run_stock(stock, folder, text).logits[0, 1:-1]
        np.testing.assert_allclose(result["replaced_probability"], logits.sigmoid(), atol=1e-5)
        assert result["score"] == pytest.approx(
            (1 - logits.sigmoid()).log().mean().item(), abs=1e-4
        )
        pieces = [text[start:end] for start, end in result["offsets"]]
        assert pieces == [token.removeprefix("##") for token in result["tokens"]]


def test_bfloat16_scores_and_embeds_nearly_the_same_and_only_when_asked(model, folder, rtd):
    low = rtd_jax.load(folder, dtype="bfloat16")
    exact, rough = model.embed(TEXTS), low.embed(TEXTS)
    assert rough.dtype == np.float32
    assert 0 < np.linalg.norm(rough - exact) < 0.03 * np.linalg.norm(exact)
    printed = json.loads(rtd("score", folder, TEXTS[0], "--dtype=bfloat16", "--json")[1])
    assert printed["score"] == low.score(TEXTS[0])["score"] != model.score(TEXTS[0])["score"]
    with pytest.raises(UserError, match="Did you mean 'bfloat16'"):
        rtd_jax.load(folder, dtype="bfloat")


def test_a_record_is_scored_by_its_text_and_not_by_its_syntax(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "text": "a meal"}\n')
    assert list(scoring.read_texts(str(tmp_path / "a.jsonl"), ReadConfig())) == ["a meal"]


def test_a_special_tokens_name_is_scored_as_text(model):
    assert model.score("the [MASK]")["tokens"] == [
        "the",
        "[UNK]",
        "M",
        "##A",
        "##S",
        "##K",
        "[UNK]",
    ]


def test_a_text_with_no_tokens_keeps_its_place_and_has_no_score(model):
    results = model.score(["", "the", " \n"])
    assert [len(result["replaced_probability"]) for result in results] == [0, 1, 0]
    assert [result["score"] is None for result in results] == [True, False, True]
    assert model.score([]) == []
    assert model.embed([]).shape == (0, 32)


@given(tokens=st.integers(0, 200), room=st.integers(1, 40))
def test_windows_keep_each_token_once_and_with_context_on_both_sides(tokens, room):
    kept = []
    for window in scoring.windows(tokens, room):
        seen = list(range(tokens))[window.seen]
        assert len(seen) == min(room, tokens)
        some = ["class", *seen, "separator"][window.kept]
        for token in set(some) - {"class", "separator"}:
            assert token - seen[0] >= min(room // 4, token)
            assert seen[-1] - token >= min(room // 4, tokens - 1 - token)
        kept += some
    assert kept == ["class", *range(tokens), "separator"]


def test_a_long_text_is_read_in_windows_of_the_trained_length(stock, folder, monkeypatch):
    monkeypatch.setattr("rtd_jax.inference.groups._TEXTS_AT_ONCE", 2)
    monkeypatch.setattr(scoring, "_TOKENS_AT_ONCE", 20)
    stored, letters = as_run(load_model(folder), sequence_length=10), LETTERS[:16]
    texts = ["a", "b", " ".join(letters)]

    # Windows start at tokens 0, 4 and 8, and hand over at 6 and 10.
    logits, states = [], []
    for start, kept in [(0, slice(0, 7)), (4, slice(3, 7)), (8, slice(3, 10))]:
        window = " ".join(letters[start : start + 8])
        logits.append(run_stock(stock, folder, window).logits[0, kept])
        states.append(run_stock(stock.electra, folder, window).last_hidden_state[0, kept])
    *_, result = scoring.score(stored, iter(texts))
    np.testing.assert_allclose(result.logits, torch.cat(logits)[1:-1], atol=1e-4)
    np.testing.assert_allclose(
        rtd_jax.Model(stored).embed(texts)[2], torch.cat(states).mean(0), atol=1e-4
    )


def test_a_model_with_another_head_embeds_but_does_not_score(tmp_path):
    stock = reference("ModernBertForMaskedLM")
    model = rtd_jax.load(save(stock, tmp_path))

    expected = [run_stock(stock.model, tmp_path, text)[0][0].mean(0) for text in ["", *TEXTS[:2]]]
    np.testing.assert_allclose(model.embed(["", *TEXTS[:2]]), np.stack(expected), atol=1e-4)
    assert model.embed("a meal").shape == (32,)
    with pytest.raises(UserError, match="rtd pretrain --init"):
        model.score(TEXTS)


@pytest.mark.parametrize("text", [None, b"bytes", ("a", "pair"), "half \udc80"])
def test_what_is_not_text_is_refused(text, model):
    for method in (model.score, model.embed):
        with pytest.raises(UserError, match=r"string|Unicode"):
            method(["fine", text])


def test_apply_is_a_pure_function_of_the_params_that_it_is_given(model, stock):
    tokens = np.array([[0, TOKENS.index("chef"), TOKENS.index("meal"), 2, 1]])
    mask, apply = (tokens != 1).astype(int), jax.jit(model.apply)
    with torch.no_grad():
        expected = stock(torch.tensor(tokens), torch.tensor(mask)).logits.numpy()[:, :4]

    shifted = model.params
    shifted["head"]["output"]["bias"] += 3
    np.testing.assert_allclose(apply(shifted, tokens, mask)[:, :4], expected + 3, atol=1e-4)
    np.testing.assert_allclose(apply(model.params, tokens, mask)[:, :4], expected, atol=1e-4)


def test_the_view_colours_suspects_and_names_them():
    shown = show_score("the chef ate", np.array([[0, 3], [4, 8], [9, 12]]), np.r_[0, 0.1, 0.9], -1)
    coloured = [shown.plain[s.start : s.end] for s in shown.spans if s.style not in ("dim", "")]
    assert coloured == ["ate"]
    assert shown.plain == "the chef ate\n  score -1.000; most likely replaced: ate (0.90)"


def test_the_view_shows_markup_and_escape_codes_as_text():
    text, output = "[bold]a[/bold] :smile: \x1b[2J", io.StringIO()
    Console(file=output, width=200).print(show_score(text, np.array([[23, 27]]), np.ones(1), -1))
    assert output.getvalue().startswith("[bold]a[/bold] :smile: \\x1b[2J\n")
    assert "\x1b" not in output.getvalue()
