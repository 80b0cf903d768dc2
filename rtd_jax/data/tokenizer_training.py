"""Trains a WordPiece, byte-level BPE or Unigram tokenizer on a sample of the text."""

import heapq
import json
import logging
import random
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from rtd_jax.config.settings import DataConfig, TokenizerConfig
from rtd_jax.data.reading import ReadLog, read_documents
from rtd_jax.data.tokenizer import HIGH_UNKNOWN_RATE, Tokenizer
from rtd_jax.errors import UserError

logger = logging.getLogger(__name__)

ROLES = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
SPECIALS = list(ROLES.values())
# Characters of text for each entry of the vocabulary. Unigram's trainer is much the slowest.
SAMPLE_PER_ENTRY = {"wordpiece": 2_000, "bpe": 2_000, "unigram": 400}
SAMPLE_LIMITS = (4_000_000, 100_000_000)
REPORT_SAMPLE = 500_000
JOINERS = "\u200c\u200d"  # invisible, but part of a word's spelling in Persian or Hindi
LONGEST_WORD = 48  # in characters; longer runs, as in scripts without spaces, are cut
WORD = re.compile(r"[一-鿿]|[^\s一-鿿]+")  # for the report: a Chinese character counts as one


def train_tokenizer(
    sources: Sequence[str], config: TokenizerConfig, data: DataConfig, *, read_again: bool = False
) -> tuple[Tokenizer, dict[str, Any]]:
    """A new tokenizer, and a report on how it fits the text.

    With `read_again`, it is left to the caller's own pass to say how the sources were read.
    """
    _require_room(config)
    log = ReadLog()
    size = int(np.clip(SAMPLE_PER_ENTRY[config.kind] * config.vocab_size, *SAMPLE_LIMITS))
    sample = draw_sample((passage.text for passage in read_documents(sources, data, log)), size)
    if not (read_again and sample):
        log.report()
    if not sample:
        raise UserError(f"There is no text in {', '.join(map(str, sources))} to train on.")
    tokenizer = train_on(sample, config)
    return tokenizer, {
        "kind": config.kind,
        **_measure(tokenizer, draw_sample(sample, REPORT_SAMPLE)),
    }


def train_on(sample: list[str], config: TokenizerConfig) -> Tokenizer:
    _require_room(config)
    train = {"wordpiece": _train_wordpiece, "bpe": _train_bpe, "unigram": _train_unigram}
    backend = train[config.kind](sample, config)
    # The mask takes the space before it, which is part of the token that it stands for.
    backend.add_special_tokens([tokenizers.AddedToken("[MASK]", lstrip=True, special=True)])
    return Tokenizer(backend, ROLES, f"{config.kind} of {backend.get_vocab_size():,} tokens")


def _require_room(config: TokenizerConfig) -> None:
    smallest = len(SPECIALS) + (256 if config.kind == "bpe" else 16)
    if config.vocab_size < smallest:
        raise UserError(
            f"A {config.kind} vocabulary of {config.vocab_size} has no room for an alphabet. "
            f"Set the vocabulary size to {smallest} or more."
        )


def draw_sample(texts: Iterable[str], size: int) -> list[str]:
    """About `size` characters, from texts that all have the same chance to be drawn."""
    lots = random.Random(0)
    drawn: list[tuple[float, str]] = []
    characters, lowest = 0, 0.0
    for text in texts:
        if (lot := lots.random()) >= lowest:
            heapq.heappush(drawn, (lot, text))
            characters += len(text)
            while characters - len(drawn[0][1]) >= size:
                lowest, dropped = heapq.heappop(drawn)
                characters -= len(dropped)
    texts = [text for _, text in drawn]
    lots.shuffle(texts)  # or a second draw, with the same lots, would follow the first
    return texts


def _train_wordpiece(sample: list[str], config: TokenizerConfig) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = _normalizer(config, space_out_chinese=True)
    backend.decoder = decoders.WordPiece()
    words = pre_tokenizers.BertPreTokenizer()

    def continues_words(character: str) -> bool:
        return len(words.pre_tokenize_str(backend.normalizer.normalize_str(character * 2))) == 1

    ranked = _rank_characters(sample, backend.normalizer, config.vocab_size)
    entries = np.cumsum([1 + continues_words(character) for character in ranked])
    alphabet = sorted(ranked[: int(np.sum(entries <= _alphabet_room(config)))])
    # One strange character makes WordPiece give up on a whole word, so it becomes its own word.
    known = _character_class(alphabet)
    cuts = Regex(rf"[^\s{known}]|[{known}]{{{LONGEST_WORD}}}")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(cuts, "isolated"), words])
    # The trainer breaks ties by id, and numbers the "##x" symbols in hash order. Naming them all
    # beforehand, as if they were special, makes it deterministic.
    symbols = [*alphabet, *(f"##{c}" for c in alphabet if continues_words(c))]
    trainer = trainers.WordPieceTrainer(
        vocab_size=config.vocab_size,
        special_tokens=[*SPECIALS, *symbols],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    scratch = tokenizers.Tokenizer.from_str(backend.to_str())
    scratch.train_from_iterator(sample, trainer)
    vocabulary = scratch.get_vocab(with_added_tokens=False)
    backend.model = models.WordPiece(vocabulary, unk_token="[UNK]")
    return backend


def _train_bpe(sample: list[str], config: TokenizerConfig) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), *_case_folding(config)])
    # GPT-2's pattern would cut a word at every combining mark, such as a Hindi vowel sign.
    run = f"{{1,{LONGEST_WORD}}}"
    words = Regex(rf" ?[\p{{L}}\p{{M}}]{run}| ?\p{{N}}{run}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]{run}|\s")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            # A space at the start, so that a first word, or a word given alone, is like any other.
            pre_tokenizers.Metaspace(" ", split=False),
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocab_size,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    return backend


def _train_unigram(sample: list[str], config: TokenizerConfig) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.Unigram())
    backend.normalizer = _normalizer(config, space_out_chinese=False)
    backend.decoder = decoders.Metaspace()
    words = Regex(rf"▁?[\p{{L}}\p{{M}}\p{{N}}{JOINERS}]{{1,{LONGEST_WORD}}}|▁?.")
    steps = [
        pre_tokenizers.WhitespaceSplit(),
        pre_tokenizers.Metaspace(),
        pre_tokenizers.Split(words, "isolated"),
    ]
    ranked = _rank_characters(sample, backend.normalizer, config.vocab_size)
    alphabet = ranked[: _alphabet_room(config) - 1]
    # This trainer keeps every character that it sees, so it is not shown the others.
    strange = pre_tokenizers.Split(Regex(rf"[^\s{_character_class(alphabet)}]+"), "removed")
    backend.pre_tokenizer = pre_tokenizers.Sequence([strange, *steps])
    trainer = trainers.UnigramTrainer(
        vocab_size=config.vocab_size,
        special_tokens=SPECIALS,
        unk_token="[UNK]",
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    pieces = json.loads(backend.to_str())["model"]["vocab"][len(SPECIALS) :]
    vocabulary = [(token, 0.0) for token in SPECIALS] + _without_hash_order(pieces)
    backend.model = models.Unigram(vocabulary, unk_id=SPECIALS.index("[UNK]"))
    return backend


def _without_hash_order(pieces: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """The trainer scores its least useful characters 0.0001 apart, in hash order. They now tie."""
    lowest = min(score for _, score in pieces)
    band = lowest + 1e-4 * sum(len(piece) == 1 for piece, _ in pieces)
    scores = {
        piece: round(lowest if len(piece) == 1 and score <= band else score, 4)
        for piece, score in pieces
    }
    return sorted(scores.items(), key=lambda item: (-item[1], item[0]))


def _normalizer(config: TokenizerConfig, space_out_chinese: bool) -> normalizers.Normalizer:
    """BERT's, but it keeps accents, the vowel signs of many scripts, and the joiners."""
    unseen = Regex(f"[[\\p{{Cc}}\\p{{Cf}}\\p{{Co}}\ufffd]&&[^\\t\\n\\r{JOINERS}]]")
    spacing = normalizers.BertNormalizer(
        False, space_out_chinese, strip_accents=False, lowercase=False
    )
    steps = [normalizers.NFC(), normalizers.Replace(unseen, ""), spacing, *_case_folding(config)]
    return normalizers.Sequence(steps)


def _case_folding(config: TokenizerConfig) -> list[normalizers.Normalizer]:
    """Letter by letter, İ would become i with a second dot, and Σ never a word's final ς."""
    if not config.lowercase:
        return []
    mending = [normalizers.Replace("i\u0307", "i"), normalizers.Replace("ς", "σ")]
    return [normalizers.Lowercase(), *mending, normalizers.NFC()]


def _alphabet_room(config: TokenizerConfig) -> int:
    return (config.vocab_size - len(SPECIALS)) * 7 // 8


def _rank_characters(
    sample: list[str], normalizer: normalizers.Normalizer, vocab_size: int
) -> list[str]:
    """The characters that deserve a place in the vocabulary, the most frequent first."""
    raw = np.zeros(0x110000, np.int64)
    for start in range(0, len(sample), 256):
        text = unicodedata.normalize("NFC", " ".join(sample[start : start + 256]))
        found = np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4"))
        raw[: len(found)] += found
    counts: Counter[str] = Counter()
    for point in np.flatnonzero(raw):
        for character in "".join(normalizer.normalize_str(chr(point)).split()):
            counts[character] += int(raw[point])
    if not counts:
        raise UserError("The text has no visible characters to train a tokenizer on.")
    # A rarer character would take the place of a word piece that is used far more often.
    rare = counts.total() / (200 * vocab_size)
    ranked = [character for character, count in counts.most_common() if count > rare]
    if vocab_size >= 1024:  # there is room for what anyone may type, even if the text lacks it
        ranked += "".join(normalizer.normalize_str(string.printable).split())
    return list(dict.fromkeys(ranked))


def _character_class(characters: Iterable[str]) -> str:
    return "".join(map(re.escape, sorted(characters)))


def count_words(texts: Iterable[str]) -> int:
    return max(1, sum(len(WORD.findall(text)) for text in texts))


def _measure(tokenizer: Tokenizer, texts: list[str]) -> dict[str, Any]:
    ids = np.concatenate(tokenizer.encode(texts))
    unknown_rate = float(np.sum(ids == tokenizer.unk_id) / max(len(ids), 1))
    if unknown_rate > HIGH_UNKNOWN_RATE:
        logger.warning(
            f"{unknown_rate:.1%} of the tokens are unknown, since the text has more characters "
            "than the vocabulary has room for. Raise the vocabulary size, or train a bpe tokenizer."
        )
    return {
        "vocab_size": tokenizer.vocabulary.size,
        "tokens_per_word": len(ids) / count_words(texts),
        "characters_per_token": sum(map(len, texts)) / max(len(ids), 1),
        "unknown_rate": unknown_rate,
    }
