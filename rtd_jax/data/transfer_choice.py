"""Chooses between extending a model's vocabulary and replacing it, from a sample of the text."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from tokenizers import pre_tokenizers

from rtd_jax.config.settings import RunTokenizerConfig, Transfer
from rtd_jax.data.contexts import LEAST_EXAMPLES, can_teach
from rtd_jax.data.new_tokens import is_mark
from rtd_jax.data.tokenizer import HIGH_UNKNOWN_RATE, Tokenizer
from rtd_jax.data.tokenizer_training import draw_sample, train_on
from rtd_jax.data.transfer import extend

# In characters: the least that a vocabulary is made from, and the most that a trial reads.
_LEAST_TEXT, _TRIAL_TEXT = 100_000, 4_000_000
_FAMILIAR = 1.5  # tokens for each word or punctuation mark, in a language that the model knows
_MANY_MARKS = 0.05  # of the characters. French or German can be read without their accents
_MUCH_LONGER = 1.25
# In less text than this, a new vocabulary is shorter only by tokens too rare to be learned.
_AMPLE_TEXT = 1_000_000


def choose_transfer(
    old: Tokenizer, sample: Sequence[str], config: RunTokenizerConfig
) -> tuple[Transfer, str]:
    """`extend`, unless `replace` is clearly better; and the reason."""
    if sum(map(len, sample)) < _LEAST_TEXT:
        return "extend", "there is too little text for a new vocabulary"
    if knows_language(old, sample):
        return "extend", "the model's tokenizer suits the text"
    if (lost := _lost_marks(old, _glimpse(sample))) > _MANY_MARKS:
        return "replace", f"the model's tokenizer drops marks that are {lost:.0%} of the text"

    # A new vocabulary holds even the rare words of its own text, so other text judges it.
    text = " ".join(draw_sample(sample, _TRIAL_TEXT))[:_TRIAL_TEXT]
    parts = [text[start : start + 2000] for start in range(0, len(text), 2000)]
    seen, unseen = parts[len(parts) // 10 :], parts[: len(parts) // 10]
    tokens, unknown = _fit(extend(old, seen, config.new_words), unseen)
    new_tokens, new_unknown = _fit(train_on(seen, config), unseen)
    if unknown > new_unknown + HIGH_UNKNOWN_RATE:
        return "replace", f"{unknown:.1%} of an extended vocabulary's tokens would be unknown"
    if len(text) < _AMPLE_TEXT:
        return "extend", "there is too little text to learn a new vocabulary from"
    ratio = tokens / new_tokens
    reason = f"an extended vocabulary gives {ratio:.2f} times as many tokens as a new one"
    return "replace" if ratio > _MUCH_LONGER else "extend", reason


def choose_for_vectors(
    old: Tokenizer, sample: Sequence[str], config: RunTokenizerConfig
) -> tuple[Transfer, str]:
    """For a sentence encoder, whose vectors bear new words only if those are placed well."""
    if config.context_weight and knows_language(old, sample):
        counts = np.bincount(np.concatenate(old.encode(draw_sample(sample, _TRIAL_TEXT))))
        if can_teach(counts).sum() >= 2 * LEAST_EXAMPLES:  # as new words will swallow some
            return "extend", "the model knows the language, and the text can place new words"
    return "keep", "new tokens might harm this sentence encoder's vectors"


def _glimpse(sample: Sequence[str]) -> str:
    return " ".join(draw_sample(sample, _LEAST_TEXT))[: 2 * _LEAST_TEXT]


def knows_language(tokenizer: Tokenizer, sample: Sequence[str]) -> bool:
    tokens, unknown = _fit(tokenizer, [text := _glimpse(sample)])
    words = len(pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text))
    return tokens <= _FAMILIAR * words and unknown <= HIGH_UNKNOWN_RATE


def _fit(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[int, float]:
    """How many tokens the texts have, and what share of them is unknown."""
    ids = np.concatenate(tokenizer.encode(texts))
    count = max(len(ids), 1)
    return count, float(np.sum(ids == tokenizer.unk_id) / count)


def _lost_marks(tokenizer: Tokenizer, text: str) -> float:
    normalizer = tokenizer.backend.normalizer
    kept = normalizer.normalize_str(text) if normalizer else text
    before, after = (sum(map(is_mark, unicodedata.normalize("NFD", x))) for x in (text, kept))
    return (before - after) / len(text)
