"""Fits a released model's tokenizer to a text, and says how its tokens spell the new ones."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models

from rtd_jax.data.new_tokens import (
    BYTE,
    CHINESE_WORD,
    STEM,
    NewTokens,
    Pieces,
    frequent_runs,
    is_mark,
    splits_chinese,
    words_of,
)
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.tokenizer_training import JOINERS
from rtd_jax.errors import UserError

Rules = dict[str, Any]  # the contents of tokenizer.json


def trim(tokenizer: Tokenizer, used: np.ndarray) -> Tokenizer:
    """Keeps the tokens that are `used`, by id, and those that are needed to spell anything else.

    A text that had only such tokens is cut into the same ones as before.
    """
    rules, tokens = _rules_and_tokens(tokenizer)
    model = rules["model"]
    kept = {tokenizer.token(id) for id in np.flatnonzero(used).tolist()}
    kept |= {added["content"] for added in rules["added_tokens"]}
    if model["type"] == "BPE":
        kept, model["merges"] = _with_their_merges(model, tokens, kept)
    else:
        kept |= _alphabet(model, tokens)
    tokens = [token for token in tokens if token in kept]
    return _rebuilt(tokenizer, rules, tokens, f"{tokenizer.name}, trimmed")


def extend(tokenizer: Tokenizer, texts: Sequence[str], most: int) -> Tokenizer:
    """Adds up to `most` tokens, for what is frequent in `texts`."""
    rules, tokens = _rules_and_tokens(tokenizer)
    model, runs = rules["model"], frequent_runs(texts)
    if _is_cut_at_marks(rules, runs):
        rules["pre_tokenizer"] = _keeping_marks(rules["pre_tokenizer"])
        tokenizer = _rebuilt(tokenizer, rules, tokens, tokenizer.name)
    found = NewTokens(tokenizer, runs)
    new = found.characters()[:most]

    if model["type"] == "BPE":  # the new merges come last, so they only join the old tokens
        merges = found.merges(most - len(new))
        model["merges"] += merges
        new += map(found.joined, merges)
    else:
        words = found.words(most - len(new))
        if model["type"] == "Unigram":
            model["vocab"] += _scored(model, {character: (character,) for character in new} | words)
        elif found.longest_unspaced() > (limit := model["max_input_chars_per_word"]):
            # WordPiece gives up on a longer word, which in Thai is an ordinary clause.
            steps = [rules["pre_tokenizer"], _isolating(f".{{{limit}}}")]
            rules["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*filter(None, steps)]}
        if splits_chinese(tokenizer.backend):  # added tokens are found before the text is split
            flags = dict.fromkeys(
                ("single_word", "lstrip", "rstrip", "normalized", "special"), False
            )
            chinese = filter(CHINESE_WORD.fullmatch, words)
            rules["added_tokens"] += [{"content": word, **flags} for word in chinese]
        new += words
    tokens = list(dict.fromkeys(tokens + new))
    return _rebuilt(tokenizer, rules, tokens, f"{tokenizer.name}, extended")


def spellings(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each id of `new`, the ids of `old` that spell its token."""
    ids, roles = old.backend.get_vocab(), {token: role for role, token in new.roles.items()}
    alike = old.config.kind == new.config.kind
    # A new byte-level vocabulary may differ in case, which only the text of a token can bridge.
    in_bytes = old.config.lowercase <= new.config.lowercase and all(
        isinstance(each.backend.decoder, decoders.ByteLevel) for each in (old, new)
    )
    added = {token.content for token in new.backend.get_added_tokens_decoder().values()}
    inside = _inside_words(old.backend)
    stand_in = [old.vocabulary.mask_id if old.unk_id is None else old.unk_id]

    def spell(id: int) -> list[int]:
        token = new.token(id)
        if roles.get(token) in old.roles:
            return [ids[old.roles[roles[token]]]]
        if token in ids and (alike or id in new.vocabulary.special_ids):
            return [ids[token]]
        if in_bytes and token not in added:  # it may hold only part of a character
            return [piece.id for piece in old.backend.model.tokenize(token)] or stand_in
        # After the stem, a token that continues a word joins it, and any other stands apart.
        first, *others = words_of(old.backend, STEM + new.decode([id]))
        rest = first.lower().find(STEM) + 1
        pieces = inside.tokenize(first[rest:]) if first[rest:] else []
        pieces += [piece for word in others for piece in old.backend.model.tokenize(word)]
        return [piece.id for piece in pieces] or stand_in

    return [spell(id) for id in range(new.vocabulary.size)]


def mean_rows(table: np.ndarray, spelt: Sequence[Sequence[int]]) -> np.ndarray:
    """A row for each spelling: the mean of its pieces' rows."""
    rows = np.asarray(table)[[pieces[0] for pieces in spelt]]
    for index, pieces in enumerate(spelt):
        if len(pieces) > 1:
            rows[index] = np.mean([table[piece] for piece in pieces], axis=0)
    return rows


def _is_cut_at_marks(rules: Rules, runs: dict[str, int]) -> bool:
    """Whether GPT-2's pattern, which ends a word at a combining mark, cuts many of these."""
    cutter = rules["pre_tokenizer"] or {}
    if cutter.get("type") != "ByteLevel" or not cutter["use_regex"]:
        return False

    def is_cut(run: str) -> bool:
        return any(a.isalpha() and (is_mark(b) or b in JOINERS) for a, b in pairwise(run))

    marked = (count for run, count in runs.items() if not run.isascii() and is_cut(run))
    # A few stray accents are not worth the loss of RoBERTa's own class in transformers.
    return sum(marked) > 0.01 * sum(runs.values())


def _keeping_marks(byte_level: Rules) -> Rules:
    """The same pre-tokenizer, except that a word goes on through its marks and joiners."""
    word = rf" ?\p{{L}}[\p{{L}}\p{{M}}{JOINERS}]*"
    pattern = rf"'s|'t|'re|'ve|'m|'ll|'d|{word}| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
    space = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
    steps = [space] if byte_level["add_prefix_space"] else []
    steps += [_isolating(pattern), byte_level | {"add_prefix_space": False, "use_regex": False}]
    return {"type": "Sequence", "pretokenizers": steps}


def _isolating(pattern: str) -> Rules:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _scored(model: Rules, new: dict[str, Pieces]) -> list[tuple[str, float]]:
    """A token just beats its pieces. None is below the lowest score, which prices the unknown."""
    scores = dict(model["vocab"])
    lowest = min(scores.values())
    return [
        (token, max(lowest, sum((scores.get(x) or lowest) + 0.01 for x in pieces) - 0.01))
        for token, pieces in new.items()
    ]


def _inside_words(backend: tokenizers.Tokenizer) -> models.Model:
    """A model that spells the rest of a word. Only WordPiece has other tokens for that."""
    model = backend.model
    if not isinstance(model, models.WordPiece):
        return model
    ids, prefix = backend.get_vocab(), model.continuing_subword_prefix
    bare = {token.removeprefix(prefix): id for token, id in ids.items() if token.startswith(prefix)}
    inner = {token: id for token, id in ids.items() if token.startswith(prefix)}
    return models.WordPiece(
        inner | bare | {model.unk_token: ids[model.unk_token]},
        unk_token=model.unk_token,
        continuing_subword_prefix=prefix,
    )


def _alphabet(model: Rules, tokens: Sequence[str]) -> set[str]:
    """Single characters and bytes, and the tokens that those cannot spell."""
    prefix = model.get("continuing_subword_prefix") or ""
    known = set(tokens)

    def is_needed(token: str) -> bool:
        text = token.removeprefix(prefix) or token
        first = token[: len(token) - len(text) + 1]
        letters = {first, *(prefix + letter for letter in text[1:])}
        return len(text) == 1 or not known.issuperset(letters) or bool(BYTE.fullmatch(token))

    needed = set(filter(is_needed, tokens))
    if model["type"] == "Unigram":  # the lowest score sets the price of an unknown character
        needed.add(min(model["vocab"], key=lambda entry: entry[1])[0])
    return needed


def _with_their_merges(
    model: Rules, tokens: Iterable[str], wanted: set[str]
) -> tuple[set[str], list[list[str]]]:
    """The wanted tokens, all on the way to them, and those that no merge makes; and the merges."""
    prefix = model["continuing_subword_prefix"] or ""
    parts: defaultdict[str, list[str]] = defaultdict(list)
    for left, right in model["merges"]:
        parts[left + right.removeprefix(prefix)] += [left, right]
    kept = {token for token in tokens if token not in parts}
    while wanted := wanted - kept:
        kept |= wanted
        wanted = {part for token in wanted for part in parts[token]}
    return kept, [[a, b] for a, b in model["merges"] if a + b.removeprefix(prefix) in kept]


def _rules_and_tokens(tokenizer: Tokenizer) -> tuple[Rules, list[str]]:
    rules = json.loads(tokenizer.backend.to_str())
    if rules["model"]["type"] not in ("WordPiece", "BPE", "Unigram"):
        raise UserError(
            f"The tokenizer of {tokenizer.name} is a {rules['model']['type']} model, which has no "
            "pieces to spell words with. Set tokenizer.transfer=keep."
        )
    ids = tokenizer.backend.get_vocab()
    return rules, sorted(ids, key=ids.__getitem__)


def _rebuilt(old: Tokenizer, rules: Rules, tokens: Sequence[str], name: str) -> Tokenizer:
    """The tokenizer with these tokens, numbered in order."""
    model, ids = rules["model"], {token: id for id, token in enumerate(tokens)}
    if model["type"] == "Unigram":
        if model["unk_id"] is not None:
            model["unk_id"] = ids[old.token(model["unk_id"])]
        scores = dict(model["vocab"])
        model["vocab"] = [(token, scores.get(token, 0.0)) for token in tokens]
    else:
        model["vocab"] = ids
    for added in rules["added_tokens"]:
        added["id"] = ids[added["content"]]
    processor = rules["post_processor"]
    for step in processor.get("processors", [processor]):
        for special in step.get("special_tokens", {}).values():
            special["ids"] = [ids[old.token(id)] for id in special["ids"]]
        for role in step.keys() & {"cls", "sep"}:
            step[role][1] = ids[old.token(step[role][1])]
    backend = tokenizers.Tokenizer.from_str(json.dumps(rules))
    return Tokenizer(backend, old.roles, name, old.settings)
