"""Fits a released model's tokenizer to a text, and says how its tokens spell the new ones."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models

from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError

Rules = dict[str, Any]  # the contents of tokenizer.json

RAREST_WORD = 10  # a word that occurs less often cannot teach much to an embedding of its own
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACED_WORD = re.compile(r"▁[^\W\d_]+")
_STEM = "q"  # stands for the text before a token. No common accent composes with it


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
    return _rebuilt(tokenizer, rules, [token for token in tokens if token in kept], "trimmed")


def extend(tokenizer: Tokenizer, texts: Sequence[str], most: int) -> Tokenizer:
    """Adds the most frequent words of `texts` that are unknown, or are cut into pieces."""
    rules, tokens = _rules_and_tokens(tokenizer)
    model, backend, known = rules["model"], tokenizer.backend, set(tokens)
    counts: Counter[str] = Counter()
    for run, count in Counter(run for text in texts for run in text.split()).items():
        for word in _words(backend, " " + run):
            # SentencePiece leaves punctuation on its word.
            counts[found[0] if (found := _SPACED_WORD.match(word)) else word] += count

    new: dict[str, list[str]] = {}
    for word, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if count < RAREST_WORD or len(new) == most:
            break
        ids = [piece.id for piece in backend.model.tokenize(word)]
        if word not in known and any(map(str.isalpha, tokenizer.decode(ids))):
            new[word] = list(map(tokenizer.token, ids))

    if model["type"] == "BPE":
        model["ignore_merges"] = True  # a whole word is looked up before any merge is tried
    if model["type"] == "Unigram":  # a word just beats its pieces, so no other text is cut anew
        scores = dict(model["vocab"])
        lowest = min(scores.values())
        model["vocab"] += [
            (word, max(lowest, sum(scores.get(x, 0) or lowest for x in pieces) + 0.01))
            for word, pieces in new.items()
        ]
    return _rebuilt(tokenizer, rules, [*tokens, *new], "extended")


def spellings(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each id of `new`, the ids of `old` that spell its token."""
    ids, roles = old.backend.get_vocab(), {token: role for role, token in new.roles.items()}
    alike = old.config.kind == new.config.kind
    inside = _inside_words(old.backend)
    stand_in = [old.vocabulary.mask_id if old.unk_id is None else old.unk_id]

    def spell(id: int) -> list[int]:
        token = new.token(id)
        if roles.get(token) in old.roles:
            return [ids[old.roles[roles[token]]]]
        if token in ids and (alike or id in new.vocabulary.special_ids):
            return [ids[token]]
        # After the stem, a token that continues a word joins it, and any other stands apart.
        first, *others = _words(old.backend, _STEM + new.decode([id]))
        rest = first.lower().find(_STEM) + 1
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


def _words(backend: tokenizers.Tokenizer, text: str) -> list[str]:
    """What the tokenizer's model is given, a word at a time."""
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    cutter = backend.pre_tokenizer
    return [word for word, _ in cutter.pre_tokenize_str(text)] if cutter else [text]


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
        return len(text) == 1 or not known.issuperset(letters) or bool(_BYTE.fullmatch(token))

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


def _rebuilt(old: Tokenizer, rules: Rules, tokens: Sequence[str], change: str) -> Tokenizer:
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
    return Tokenizer(backend, old.roles, f"{old.name}, {change}", old.settings)
