"""Reads a Hugging Face folder's tokenizer as transformers does, without transformers."""

import base64
import json
import logging
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder

log = logging.getLogger(__name__)

# The roles of special tokens, under their keys in tokenizer_config.json, and their usual names.
USUAL_NAMES = {
    "cls_token": ("[CLS]", "<s>", "<cls>", "<bos>"),
    "sep_token": ("[SEP]", "</s>", "<sep>", "<eos>"),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
}
MAIN_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "spm.model")
# For these, transformers takes the vocabulary from the files and the rules from the settings.
BERT_FAMILY = {"bert", "electra", "distilbert", "mobilebert", "convbert", "squeezebert"}
ROBERTA_FAMILY = {"roberta", "bart", "longformer"}
# The families whose classes also put their own frame around a text.
FRAMING_FAMILIES = BERT_FAMILY | ROBERTA_FAMILY | {"debertav2", "xlmroberta"}
# Settings that describe the files which they came in, or that tokenizer.json takes over.
_OF_THE_FILES = re.compile(
    r"_.*|.*_file|name_or_path|is_local|local_files_only|backend|(tokenizer|processor)_class"
    r"|auto_map|init_inputs|added_tokens_decoder|add_[be]os_token|max_len"
)

Settings = dict[str, Any]


def read_tokenizer(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str], Settings]:
    """The tokenizer in a folder or a file, the token in each role, and its other settings."""
    file = _main_file(path)
    try:
        settings = _read_settings(file.parent) if file.name in MAIN_FILES else {}
        backend = _build(file, settings)
        _add_listed_tokens(backend, settings)
    except (UserError, OSError):
        raise
    except Exception as error:  # the library raises no narrower class
        raise UserError(
            f"{file} cannot be read as a tokenizer: {error}. Copy or download its folder again."
        ) from None
    if backend.truncation and backend.truncation["direction"] == "left":
        settings.setdefault("truncation_side", "left")
    backend.no_truncation()
    backend.no_padding()
    return backend, _find_roles(backend, settings, path), _other_settings(backend, settings)


def _other_settings(backend: tokenizers.Tokenizer, settings: Settings) -> Settings:
    """Without tokens that the vocabulary lacks, since transformers would give them new ids."""

    def known(entry: Any) -> bool:
        return backend.token_to_id(_content(entry) or "") is not None

    kept: Settings = {}
    for key, value in ({"model_max_length": settings.get("max_len")} | settings).items():
        if key in USUAL_NAMES or _OF_THE_FILES.fullmatch(key) or value is None:
            continue
        if key.endswith("_token") and isinstance(value, str | dict):
            kept |= {key: _content(value)} if known(value) else {}
        elif key.endswith("_special_tokens") and isinstance(value, list):
            kept[key] = [_content(entry) for entry in value if known(entry)]
        elif key.endswith("_special_tokens") and isinstance(value, dict):
            kept[key] = {name: _content(entry) for name, entry in value.items() if known(entry)}
        else:
            kept[key] = value
    return kept


def class_settings(backend: tokenizers.Tokenizer) -> Settings:
    """The class in transformers that keeps a tokenizer's rules, and what it needs to be told.

    A model's own class replaces the rules in tokenizer.json with its own. Only RoBERTa's is named,
    where those are the same, since no other heeds the `add_prefix_space` that split words need.
    """
    rules = json.loads(backend.to_str())
    model, words, frame = rules["model"], rules["pre_tokenizer"], rules["post_processor"]
    options = ("unk_token", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    kinds = [part and part["type"] for part in (rules["normalizer"], words, model, frame)]
    plain = kinds == [None, "ByteLevel", "BPE", "RobertaProcessing"] and words["use_regex"]
    if not plain or any(map(model.get, options)):
        return {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        "tokenizer_class": "RobertaTokenizer",
        "add_prefix_space": words["add_prefix_space"],
        "trim_offsets": frame["trim_offsets"],
        "bos_token": frame["cls"][0],
        "eos_token": frame["sep"][0],
        "unk_token": None,  # unless it has that role
    }


def _main_file(path: Path) -> Path:
    for file in (path, *(path / name for name in MAIN_FILES)):
        if file.is_file():
            return file
    raise UserError(
        f"{path} holds no tokenizer. Give a folder with tokenizer.json, with vocab.txt, "
        "with vocab.json and merges.txt, or with DeBERTa's spm.model."
    )


def _read_settings(path: Path) -> Settings:
    folder = Folder(path)

    def read(name: str) -> Settings:
        return folder.read_json(name) if folder.has(name) else {}

    settings, model = read("tokenizer_config.json"), read("config.json")
    if "added_tokens_decoder" not in settings:  # the older layout, which has two more files
        settings |= read("special_tokens_map.json")
        added = read("added_tokens.json").items()
        settings["added_tokens_decoder"] = {index: {"content": token} for token, index in added}
    named = settings.get("tokenizer_class") or model.get("tokenizer_class")
    family = (named or model.get("model_type") or "").removesuffix("Fast").removesuffix("Tokenizer")
    return settings | {"family": family.lower().replace("-", "")}


def _build(file: Path, settings: Settings) -> tokenizers.Tokenizer:
    if settings.get("family") == "bertjapanese":  # BERT's rules would give other ids, unnoticed
        raise UserError(
            f"{file.parent} has a BertJapaneseTokenizer, whose rules are code in transformers and "
            "cannot be read from its files. Use another tokenizer, or a model that has another."
        )
    if file.suffix == ".txt":
        lines = file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        vocabulary = {token: index for index, token in enumerate(lines)}
        unknown = _content(settings.get("unk_token")) or "[UNK]"
        backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
        return _with_bert_rules(backend, settings, file)
    if file.name == "vocab.json":
        model = models.BPE.from_file(str(file), str(file.with_name("merges.txt")))
        return _with_roberta_rules(tokenizers.Tokenizer(model), settings)
    if file.name == "spm.model":
        return _with_deberta_rules(*_read_sentencepiece(file), settings)
    backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    if isinstance(backend.model, models.Unigram):
        found = re.search(r'"precompiled_charsmap":"([^"]+)"', backend.to_str())
        characters = base64.b64decode(found[1] if found else "")
        if settings.get("family") == "debertav2":
            return _with_deberta_rules(backend, characters, settings)
        if settings.get("family") == "xlmroberta":
            return _with_xlm_roberta_rules(backend, characters, settings)
    if settings.get("family") in BERT_FAMILY and isinstance(backend.model, models.WordPiece):
        return _with_bert_rules(backend, settings, file)
    if settings.get("family") in ROBERTA_FAMILY and isinstance(backend.model, models.BPE):
        return _with_roberta_rules(backend, settings)
    return backend


def _with_bert_rules(
    backend: tokenizers.Tokenizer, settings: Settings, file: Path
) -> tokenizers.Tokenizer:
    lowercase = settings.get("do_lower_case")
    if lowercase is None:
        cased = any(token.isascii() and token.istitle() for token in backend.get_vocab())
        # transformers lower-cases unless told not to, but it opens no folder without a family.
        lowercase = bool(settings.get("family")) or not cased
        if lowercase and cased:
            log.warning(
                f"{file} has capital letters, yet text is lower-cased, as in transformers. To keep "
                'case, put {"do_lower_case": false} in tokenizer_config.json beside it.'
            )
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=lowercase,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _with_roberta_rules(backend: tokenizers.Tokenizer, settings: Settings) -> tokenizers.Tokenizer:
    prefix = settings.get("add_prefix_space", False)
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    backend.decoder = decoders.ByteLevel()
    sep = _content(settings.get("sep_token")) or "</s>"
    cls = _content(settings.get("cls_token")) or "<s>"
    sep_id, cls_id = backend.token_to_id(sep), backend.token_to_id(cls)
    if sep_id is not None and cls_id is not None:
        backend.post_processor = processors.RobertaProcessing(
            (sep, sep_id), (cls, cls_id), settings.get("trim_offsets", True), prefix
        )
    return backend


def _with_xlm_roberta_rules(
    backend: tokenizers.Tokenizer, characters: bytes, settings: Settings
) -> tokenizers.Tokenizer:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    backend.normalizer = normalizers.Precompiled(characters) if characters else None
    spaces = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return backend


def _read_sentencepiece(file: Path) -> tuple[tokenizers.Tokenizer, bytes]:
    """The tokenizer without its rules, and its table for normalising characters."""
    from sentencepiece import sentencepiece_model_pb2  # here, since few models need it

    proto = sentencepiece_model_pb2.ModelProto.FromString(file.read_bytes())  # type: ignore[attr-defined]
    if not proto.pieces or proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise ValueError("it is no Unigram model")
    pieces = [(each.piece, each.score) for each in proto.pieces]
    # transformers 5 drops the fallback to bytes, but the model was trained with it.
    model = models.Unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)
    backend = tokenizers.Tokenizer(model)
    # Releases lack the mask token, and their embeddings have it after the last piece.
    controls = [each.piece for each in proto.pieces if each.type == each.CONTROL]
    backend.add_special_tokens([*controls, "[MASK]"])
    return backend, proto.normalizer_spec.precompiled_charsmap


def _with_deberta_rules(
    backend: tokenizers.Tokenizer, characters: bytes, settings: Settings
) -> tokenizers.Tokenizer:
    strip = normalizers.Strip(left=False)
    steps = (
        [normalizers.Precompiled(characters), strip, normalizers.Replace(Regex(" {2,}"), " ")]
        if characters
        else [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    )
    folding = [normalizers.Lowercase()] * bool(settings.get("do_lower_case"))
    backend.normalizer = normalizers.Sequence([*folding, *steps])
    scheme = "always" if settings.get("add_prefix_space", True) else "first"
    marks = [pre_tokenizers.Punctuation()] * bool(settings.get("split_by_punct"))
    spaces = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*marks, spaces])
    backend.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)]
    )
    return backend


def _add_listed_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """Adds the tokens that only the settings list, in the order that gives them their ids."""
    by_id = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    for _, entry in by_id:
        if entry["content"] not in _added(backend):
            backend.add_tokens([_added_token(entry, special=entry.get("special", False))])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [settings.get(key) for key in ("bos_token", "eos_token", *USUAL_NAMES)]
    for entry in filter(None, [*named, *(extra.values() if isinstance(extra, dict) else extra)]):
        # One that the vocabulary lacks would get an id that no trained model has a row for.
        if backend.token_to_id(_content(entry) or "") is not None:
            make_special(backend, entry)


def make_special(backend: tokenizers.Tokenizer, entry: str | Settings) -> None:
    known = _added(backend).get(_content(entry) or "")
    if known is None or not known.special:
        backend.add_special_tokens([_added_token(entry, special=True)])


def _added(backend: tokenizers.Tokenizer) -> dict[str, AddedToken]:
    return {token.content: token for token in backend.get_added_tokens_decoder().values()}


def _added_token(entry: str | Settings, special: bool) -> AddedToken:
    fields = {"content": entry} if isinstance(entry, str) else entry
    flags = {k: fields[k] for k in ("single_word", "lstrip", "rstrip", "normalized") if k in fields}
    return AddedToken(fields["content"], special=special, **flags)


def _content(entry: str | Settings | None) -> str | None:
    return entry["content"] if isinstance(entry, dict) else entry


def _find_roles(backend: tokenizers.Tokenizer, settings: Settings, path: Path) -> dict[str, str]:
    """Asks the settings first, then the tokenizer's own template, then tries the usual names."""
    frame = backend.encode("").tokens
    first, last = frame if len(frame) == 2 else (None, None)
    model = json.loads(backend.to_str())["model"]
    unk_id = model.get("unk_id")
    implied = {
        "cls_token": [first, settings.get("bos_token")],
        "sep_token": [last, settings.get("eos_token")],
        "unk_token": [model.get("unk_token") if unk_id is None else backend.id_to_token(unk_id)],
    }
    roles = {}
    for role, usual in USUAL_NAMES.items():
        names = map(_content, [settings.get(role), *implied.get(role, []), *usual])
        if found := [name for name in names if name and backend.token_to_id(name) is not None]:
            roles[role] = found[0]
        elif role != "unk_token" or model.get("unk_token"):
            raise UserError(
                f"The tokenizer in {path} has no {role}, such as {' or '.join(usual[:2])}. Name "
                f'one of its tokens as "{role}" in tokenizer_config.json, or use another tokenizer.'
            )
    return roles
