"""A tokenizer: text to ids, with special tokens known by their roles and never by name."""

import copy
import hashlib
import json
import re
import unicodedata
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tokenizers
from tokenizers import processors

from rtd_jax.config.settings import TokenizerConfig, TokenizerKind
from rtd_jax.data.batch import Vocabulary
from rtd_jax.data.tokenizer_files import (
    FRAMING_FAMILIES,
    Settings,
    class_settings,
    make_special,
    read_tokenizer,
)
from rtd_jax.storage.folder import Folder

HIGH_UNKNOWN_RATE = 0.01  # a larger share of unknown tokens earns a warning

# Encoding takes some hundred bytes a character, so a long text is cut where two words meet.
_PART = re.compile(r".{32768,}?\S(?= \S)|.+", re.DOTALL)

Ids = Sequence[int] | np.ndarray
Cut = TypeVar("Cut", str, np.ndarray)


class Encoded(NamedTuple):
    ids: np.ndarray  # [N]
    offsets: np.ndarray  # [N, 2] start and end in characters


class TemplateItem(NamedTuple):
    """A place in a template: a special token, or the next text if `token` is None."""

    token: int | None
    type: int


class Tokenizer:
    FILES = ("tokenizer.json", "tokenizer_config.json")  # what `save` writes

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        roles: dict[str, str],
        name: str,
        settings: Settings | None = None,
    ) -> None:
        """`roles` gives the special tokens, under keys such as "mask_token".

        `settings` are the rest of tokenizer_config.json, and are saved again.
        """
        for token in roles.values():
            make_special(backend, token)
        ids: dict[str, Any] = {role: backend.token_to_id(token) for role, token in roles.items()}
        added = backend.get_added_tokens_decoder()
        self.name = name
        self.unk_id: int | None = ids.get("unk_token")
        self.vocabulary = Vocabulary(
            size=max(backend.get_vocab().values()) + 1,
            pad_id=ids["pad_token"],
            cls_id=ids["cls_token"],
            sep_id=ids["sep_token"],
            mask_id=ids["mask_token"],
            special_ids=tuple(sorted(index for index, token in added.items() if token.special)),
        )
        self.backend = backend
        self.roles = roles
        self.settings = dict(settings or {})
        frames_itself = self.settings.pop("family", None) in FRAMING_FAMILIES
        # Whether transformers puts other tokens around a text than we do.
        self.reframed = self._settle_templates() and not frames_itself
        self._single, self._pair = self._template(1), self._template(2)

    @classmethod
    def load(cls, folder: Path, name: str | None = None) -> "Tokenizer":
        """Opens a local Hugging Face folder, or its tokenizer.json or vocab.txt."""
        backend, roles, settings = read_tokenizer(Path(folder))
        return cls(backend, roles, name or str(folder), settings)

    def save(
        self, folder: Path, *, max_length: int | None = None, token_types: bool = True
    ) -> None:
        """Writes `FILES`, from which transformers' AutoTokenizer gives the same ids."""
        types = ["token_type_ids"] if token_types and self._gives_types else []
        settings = self.settings | class_settings(self.backend) | self.roles
        settings["model_input_names"] = ["input_ids", *types, "attention_mask"]
        settings |= {"model_max_length": max_length} if max_length else {}
        out = Folder(folder)
        out.write("tokenizer.json", self.backend.to_str())
        out.write_json("tokenizer_config.json", settings)

    def with_settings(self, **changes: Any) -> "Tokenizer":
        changed = copy.copy(self)
        changed.settings = self.settings | changes
        return changed

    @property
    def max_length(self) -> int | None:
        """Where transformers cuts a text. For no limit it writes a huge number."""
        length = self.settings.get("model_max_length")
        return int(length) if isinstance(length, int | float) and 2 < length < 2**31 else None

    @property
    def _gives_types(self) -> bool:
        return "token_type_ids" in self.settings.get("model_input_names", ["token_type_ids"])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides which ids a text gets."""
        # The library can misread the last bit of a Unigram score, so that bit must not count.
        spec = json.loads(self.backend.to_str(), parse_float=lambda x: float(np.float32(x)))
        parts = [spec[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        text = json.dumps([*parts, self.roles], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def config(self) -> TokenizerConfig:
        """The settings that come nearest to describing it."""
        kinds: dict[str, TokenizerKind] = {"BPE": "bpe", "Unigram": "unigram"}
        kind = kinds.get(type(self.backend.model).__name__, "wordpiece")
        normalizer = self.backend.normalizer
        lowercase = normalizer is not None and "A" not in normalizer.normalize_str("A")
        return TokenizerConfig(kind, self.vocabulary.size, lowercase)

    def token(self, id: int) -> str:
        return self.backend.id_to_token(int(id)) or ""

    def decode(self, ids: Ids) -> str:
        """The text of tokens from the middle of a text: a word begins with its space."""
        # A decoder treats its first token differently, so another token goes first.
        first = self.vocabulary.cls_id
        text = self.backend.decode([first, *map(int, ids)], skip_special_tokens=False)
        return text.removeprefix(self.backend.decode([first], skip_special_tokens=False))

    def vocabulary_with_words(self) -> Vocabulary:
        """With the ids whose text joins a letter, digit, mark or byte to the token before."""

        def continues(text: str) -> bool:
            return text != "" and (
                text[0] in "\ufffd\u200c\u200d" or unicodedata.category(text[0])[0] in "LNM"
            )

        ids = (id for id in range(self.vocabulary.size) if continues(self.decode([id])))
        return replace(self.vocabulary, continuing_ids=tuple(ids))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, on every core. No control token is added or recognised."""
        encodings = self._literal.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_in_parts(self, texts: Sequence[str]) -> list[np.ndarray]:
        """As `encode`, in little more memory than the ids take."""
        parts = [_PART.findall(text) or [""] for text in texts]
        firsts = self.encode([each[0] for each in parts])
        return [
            np.concatenate([first, *(self.encode([part])[0] for part in each[1:])])
            for first, each in zip(firsts, parts, strict=True)
        ]

    def encode_enough(self, texts: Sequence[str], room: int) -> list[np.ndarray]:
        """As `encode`, but of a long text only as much as `cut` needs, with a wide margin."""
        size = 32 * (room + 16)
        found = self.encode([self.cut(text, size) for text in texts])
        for index, text in enumerate(texts):
            read = size
            while read < len(text) and len(found[index]) < 2 * room + 16:
                read *= 2
                [found[index]] = self.encode([self.cut(text, read)])
        return found

    def cut(self, items: Cut, room: int) -> Cut:
        """So many ids or characters, from the end that this tokenizer keeps."""
        if self.settings.get("truncation_side") == "left":
            return items[max(0, len(items) - room) :]
        return items[:room]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Encoded]:
        encodings = self._literal.encode_batch(list(texts), add_special_tokens=False)
        return [_encoded(encoding) for encoding in encodings]

    def add_special_tokens(
        self, first_ids: Ids, second_ids: Ids | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and types of a text or a pair, with the special tokens around them."""
        template = self._single if second_ids is None else self._pair
        texts = iter([first_ids, second_ids])
        parts = [
            np.asarray(next(texts) if item.token is None else [item.token], np.int32)
            for item in template
        ]
        types = np.array([item.type * self._gives_types for item in template], np.int32)
        return np.concatenate(parts), types.repeat([len(part) for part in parts])

    def _settle_templates(self) -> bool:
        """Takes BERT's templates if its own do not frame a text as training does, and says so."""
        cls, sep = self.vocabulary.cls_id, self.vocabulary.sep_id
        single, pair = ([item.token for item in self._template(n)] for n in (1, 2))
        if unfit := single != [cls, None, sep] or (pair[0], pair[-1]) != (cls, sep):
            steps = [self.backend.post_processor]  # a byte-level one trims offsets, so it stays
            steps = [step for step in steps if isinstance(step, processors.ByteLevel)]
            template = processors.TemplateProcessing(
                single="cls $A sep",
                pair="cls $A sep $B:1 sep:1",
                special_tokens=[
                    {"id": "cls", "ids": [cls], "tokens": [self.token(cls)]},
                    {"id": "sep", "ids": [sep], "tokens": [self.token(sep)]},
                ],
            )
            self.backend.post_processor = processors.Sequence([*steps, template])
        return unfit

    def _template(self, texts: int) -> list[TemplateItem]:
        """Finds the template by framing texts of one token each."""
        mask = self.roles["mask_token"]
        probe = self.backend.encode(mask, mask if texts == 2 else None)
        items = zip(probe.ids, probe.special_tokens_mask, probe.type_ids, strict=True)
        return [TemplateItem(token if added else None, kind) for token, added, kind in items]

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A copy in which no text can spell a control token, since they go by other names.

        Other special tokens are markers that a user added, such as `[E1]`, and stay tokens.

        The library's `encode_special_tokens` would hide the markers, and a Unigram model would
        still find "</s>" in its own vocabulary.
        """
        spec = json.loads(self.backend.to_str())
        model = spec["model"]
        hidden = list(self.roles.values())
        if self.settings.get("split_special_tokens"):
            hidden = list(map(self.token, self.vocabulary.special_ids))
        alias = {token: uuid.uuid4().hex for token in hidden}
        for added in spec["added_tokens"]:
            added["content"] = alias.get(added["content"], added["content"])
        if model["type"] == "Unigram":
            model["vocab"] = [(alias.get(token, token), score) for token, score in model["vocab"]]
        else:
            model["vocab"] = {alias.get(token, token): i for token, i in model["vocab"].items()}
            model["unk_token"] = alias.get(model["unk_token"], model["unk_token"])
        if model["type"] == "BPE":
            prefix = model["continuing_subword_prefix"] or ""
            model["dropout"] = None  # a text must have one encoding, or duplicates could leak
            model["merges"] = [
                (left, right)
                for left, right in model["merges"]
                if alias.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
            ]
        return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _encoded(encoding: tokenizers.Encoding) -> Encoded:
    return Encoded(
        ids=np.array(encoding.ids, np.int32),
        offsets=np.array(encoding.offsets, np.int32).reshape(-1, 2),
    )
