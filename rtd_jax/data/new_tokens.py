"""Finds the tokens that a text wants and a tokenizer lacks: characters, words and pieces."""

import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.tokenizer_training import JOINERS

Pieces = tuple[str, ...]

BYTE = re.compile(r"<0x[0-9A-F]{2}>")
STEM = "q"  # stands for the text before a token. No common accent composes with it
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U0002a6df"
CHINESE_WORD = re.compile(f"[{_HAN}]{{2,}}")
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile(f"[\u0e00-\u109f\u1780-\u17ff々\u3041-\u30faー{_HAN}]+")
_RAREST = 10  # a word that occurs less often cannot teach much to an embedding of its own
_MOST_BYTES = 6_000_000  # of distinct runs, which bounds the work where hardly any run recurs


def frequent_runs(texts: Iterable[str]) -> dict[str, int]:
    """How often each run of characters between spaces occurs."""
    ranked = Counter(itertools.chain.from_iterable(map(str.split, texts))).most_common()
    sizes = itertools.accumulate((len(run.encode()) for run, _ in ranked), initial=0)
    return dict(entry for entry, size in zip(ranked, sizes, strict=False) if size < _MOST_BYTES)


def words_of(backend: tokenizers.Tokenizer, text: str) -> list[str]:
    """What the tokenizer's model is given, a word at a time."""
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    cutter = backend.pre_tokenizer
    return [word for word, _ in cutter.pre_tokenize_str(text)] if cutter else [text]


def is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M"


def in_word(character: str) -> bool:
    return character.isalpha() or is_mark(character) or character in JOINERS


class NewTokens:
    """What is frequent in `runs`, the most useful first."""

    def __init__(self, tokenizer: Tokenizer, runs: dict[str, int]) -> None:
        self._backend, self._runs = tokenizer.backend, runs
        self._model, self._unk_id = tokenizer.backend.model, tokenizer.unk_id
        self._known = tokenizer.backend.get_vocab()
        self._prefix = getattr(self._model, "continuing_subword_prefix", None) or ""
        self._words: Counter[str] = Counter()
        for run, count in runs.items():
            for word in words_of(self._backend, " " + run):
                self._words[word] += count

    def characters(self) -> list[str]:
        """Those that would be unknown, at the start of a word or inside it."""
        counts: Counter[str] = Counter()
        for word, count in self._words.items():
            for character in word:
                counts[character] += count
        frequent = self._frequent(counts)
        # WordPiece takes the longest token and never goes back. A new token can end inside an
        # old one, whose rest must then be spelt letter by letter.
        added = {each.content for each in self._backend.get_added_tokens_decoder().values()}
        spelt = self._known.keys() - added if self._prefix else ()
        inner = sorted({character for token in spelt for character in token[1:]})
        forms = [self._prefix + each for each in inner + frequent if self._continues_words(each)]
        return [token for token in dict.fromkeys(forms + frequent) if token not in self._known]

    def words(self, most: int) -> dict[str, Pieces]:
        """Whole words, and pieces of text that has no frequent words, each with its old pieces."""
        counts: Counter[str] = Counter()
        stretches = self._chinese_runs()
        for word, count in self._words.items():
            if _UNSPACED.search(word):
                for wanted, pieces in itertools.groupby(self._pieces(word), self._is_unspaced):
                    if wanted:
                        stretches[tuple(pieces)] += count
            else:
                counts[_without_punctuation(word)] += count
        # The rare words of a script that the model spells letter by letter.
        for word, count in counts.items():
            foreign = count < _RAREST and not word.lstrip("▁").isascii()
            if foreign and len(letters := self._pieces(word)) == len(word):
                stretches[letters] += count

        found = {x: self._pieces(x) for x in self._frequent(counts) if any(map(str.isalpha, x))}
        for group, count in _Merger(stretches, most).groups().items():
            found[token := self.joined(group)] = group
            counts[token] += count
        ranked = [x for x in self._frequent(counts) if len(found.get(x, ())) > 1]
        return {x: found[x] for x in [x for x in ranked if x not in self._known][:most]}

    def merges(self, most: int) -> list[tuple[str, str]]:
        """Those that BPE's training would have gone on to make, within words."""
        words: Counter[Pieces] = Counter()
        decode = self._backend.decoder.decode if self._backend.decoder else "".join
        for word, count in self._words.items():
            pieces = self._pieces(_without_punctuation(word))
            if len(pieces) > 1 and any(map(str.isalpha, decode(pieces))):
                words[pieces] += count
        merges = _Merger(words, most).merges()
        return [(self.joined(left), self.joined(right)) for left, right in merges]

    def longest_unspaced(self) -> int:
        return max((len(word) for word in self._words if _UNSPACED.search(word)), default=0)

    def joined(self, pieces: Pieces) -> str:
        return pieces[0] + "".join(piece.removeprefix(self._prefix) for piece in pieces[1:])

    def _frequent(self, counts: Counter[str]) -> list[str]:
        enough = [text for text, count in counts.items() if count >= _RAREST]
        return sorted(enough, key=lambda text: (-counts[text], text))

    def _pieces(self, word: str) -> Pieces:
        """Its tokens or, if some of it is unknown, its characters."""
        tokens = self._model.tokenize(word)
        if any(token.id == self._unk_id or BYTE.fullmatch(token.value) for token in tokens):
            return (word[0], *(self._prefix + character for character in word[1:]))
        return tuple(token.value for token in tokens)

    def _is_unspaced(self, piece: str) -> bool:
        return piece == "▁" or bool(_UNSPACED.fullmatch(piece.lstrip(self._prefix + "▁")))

    def _continues_words(self, character: str) -> bool:
        return words_of(self._backend, STEM + character) == [STEM + character]

    def _chinese_runs(self) -> Counter[Pieces]:
        """Those that the tokenizer's model never sees whole."""
        counts: Counter[Pieces] = Counter()
        if splits_chinese(self._backend):
            for run, count in self._runs.items():
                for characters in CHINESE_WORD.findall(run):
                    counts[tuple(characters)] += count
        return counts


def splits_chinese(backend: tokenizers.Tokenizer) -> bool:
    """Whether each Chinese character is a word, as it is to BERT."""
    return words_of(backend, "中文") == ["中", "文"]


def _without_punctuation(word: str) -> str:
    """SentencePiece leaves punctuation on its word."""
    return "▁" + "".join(itertools.takewhile(in_word, word[1:])) if word[0] == "▁" else word


class _Merger:
    """The library's BPE, trained on sequences of pieces. It sees each piece as one character."""

    def __init__(self, counts: Counter[Pieces], most: int) -> None:
        pieces = sorted(set().union(*counts))
        codes = {piece: chr(0x10000 + index) for index, piece in enumerate(pieces)}
        self._pieces = {code: piece for piece, code in codes.items()}
        self._counts = {"".join(map(codes.__getitem__, each)): n for each, n in counts.items()}
        self._bpe = tokenizers.Tokenizer(models.BPE())
        self._bpe.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        trainer = trainers.BpeTrainer(
            vocab_size=len(pieces) + most, min_frequency=_RAREST, show_progress=False
        )
        self._bpe.train_from_iterator((f"{x} " * n for x, n in self._counts.items()), trainer)

    def merges(self) -> list[tuple[Pieces, Pieces]]:
        merges = json.loads(self._bpe.to_str())["model"]["merges"]
        return [(self._decoded(left), self._decoded(right)) for left, right in merges]

    def groups(self) -> Counter[Pieces]:
        """How often each group of pieces is left once all merges are made."""
        counts: Counter[Pieces] = Counter()
        for sequence, count in self._counts.items():
            for token in self._bpe.model.tokenize(sequence):
                counts[self._decoded(token.value)] += count
        return counts

    def _decoded(self, codes: str) -> Pieces:
        return tuple(self._pieces[code] for code in codes)
