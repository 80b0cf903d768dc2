"""Translates between a `NetworkSpec` and the config.json of transformers."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rtd_jax.batch import Vocabulary
from rtd_jax.errors import UserError
from rtd_jax.hub.files import Tensors
from rtd_jax.specs import Family, HeadKind, NetworkSpec

Config = dict[str, Any]

_CLASSES = {"electra": "Electra", "bert": "Bert", "modernbert": "ModernBert"}
_SUFFIXES = {
    "none": "Model",
    "rtd": "ForPreTraining",
    "mlm": "ForMaskedLM",
    "linear_mlm": "ForTokenClassification",  # whose labels are the vocabulary
    "classification": "ForSequenceClassification",
    "regression": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
}


class _Key(NamedTuple):
    """The key that holds a field of the spec, and what each family assumes in its absence."""

    name: str
    electra: int | float | None  # None: the family has no such key
    bert: int | float | None
    modernbert: int | float | None


_KEYS = [
    ("vocab_size", _Key("vocab_size", 30_522, 30_522, 50_368)),
    ("layers", _Key("num_hidden_layers", 12, 12, 22)),
    ("width", _Key("hidden_size", 256, 768, 768)),
    ("heads", _Key("num_attention_heads", 4, 12, 12)),
    ("feed_forward_width", _Key("intermediate_size", 1024, 3072, 1152)),
    ("embedding_width", _Key("embedding_size", 128, None, None)),
    ("max_positions", _Key("max_position_embeddings", 512, 512, 8192)),
    ("type_count", _Key("type_vocab_size", 2, 2, None)),
    ("dropout", _Key("hidden_dropout_prob", 0.1, 0.1, None)),
    ("dropout", _Key("mlp_dropout", None, None, 0.0)),
    ("attention_dropout", _Key("attention_probs_dropout_prob", 0.1, 0.1, None)),
    ("attention_dropout", _Key("attention_dropout", None, None, 0.0)),
    ("norm_epsilon", _Key("layer_norm_eps", 1e-12, 1e-12, None)),
    ("norm_epsilon", _Key("norm_eps", None, None, 1e-5)),
]
# Choices that transformers offers and our networks do not.
_CLASSIC_FIXED = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
}
_MODERN_FIXED = {
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "norm_bias": False,
    "attention_bias": False,
    "mlp_bias": False,
    "classifier_bias": False,
}


def class_name(spec: NetworkSpec) -> str:
    """The class that computes this network in transformers."""
    if spec.modern and spec.head == "rtd":
        return "ModernBertModel"  # none has such a head
    if (spec.family, spec.head) in [("modernbert", "linear_mlm"), ("bert", "rtd")]:
        raise UserError(
            f"transformers has no {_CLASSES[spec.family]} class with a {spec.head} head, so this "
            "network cannot be exported exactly. Train generators with generator.output=tied."
        )
    return _CLASSES[spec.family] + _SUFFIXES[spec.head]


def to_config(spec: NetworkSpec, vocabulary: Vocabulary) -> Config:
    """The contents of config.json."""
    config: Config = {"architectures": [class_name(spec)], "model_type": spec.family}
    for field, key in _KEYS:
        if getattr(key, spec.family) is not None:
            config[key.name] = getattr(spec, field)
    config |= _modern_config(spec, vocabulary) if spec.modern else _CLASSIC_FIXED
    config |= {"pad_token_id": vocabulary.pad_id, "dtype": "float32"}

    labels = spec.labels
    if spec.head == "regression":
        config["problem_type"], labels = "regression", ("value",)
    elif spec.head == "classification":
        config["problem_type"] = "single_label_classification"
    elif spec.head == "linear_mlm":
        config["labels_are_vocabulary"] = True
        labels = labels or _unnamed(spec.vocab_size)
    if labels:
        config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    return config


def _modern_config(spec: NetworkSpec, vocabulary: Vocabulary) -> Config:
    bases = {"full_attention": spec.global_rope_base, "sliding_attention": spec.local_rope_base}
    return _MODERN_FIXED | {
        "embedding_dropout": spec.dropout,
        "classifier_dropout": spec.dropout,
        "classifier_pooling": spec.pooling,
        "layer_types": [
            "sliding_attention" if layer in spec.local_layers else "full_attention"
            for layer in range(spec.layers)
        ],
        "local_attention": 2 * spec.local_window,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()
        },
        # transformers 4 knows only these two.
        "global_rope_theta": spec.global_rope_base,
        "local_rope_theta": spec.local_rope_base,
        "bos_token_id": vocabulary.cls_id,
        "cls_token_id": vocabulary.cls_id,
        "eos_token_id": vocabulary.sep_id,
        "sep_token_id": vocabulary.sep_id,
    }


def family_of(config: Config) -> Family:
    family: Any = config.get("model_type", "bert")  # BERT's first releases predate the key
    if family not in list(_CLASSES):
        raise UserError(f"model_type is {family!r}. Use an ELECTRA, BERT or ModernBERT model.")
    return family


def to_spec(config: Config, tensors: Tensors) -> NetworkSpec:
    """The network that a config.json describes, with the head that the tensors have."""
    family = family_of(config)
    for name, value in (_MODERN_FIXED if family == "modernbert" else _CLASSIC_FIXED).items():
        _require(name, config.get(name), None, value)
    for name in ("quantization_config", "pruned_heads", "rope_scaling"):
        _require(name, config.get(name) or None, None)

    fields: Config = {
        field: _number(config, key.name, default)
        for field, key in _KEYS
        if (default := getattr(key, family)) is not None
    }
    spec = NetworkSpec(family, **{"embedding_width": fields["width"]} | fields)
    if spec.width % (spec.heads * (2 if spec.modern else 1)):
        raise UserError(f"hidden_size ({spec.width}) does not suit {spec.heads} attention heads.")
    return _with_head(_with_modern_fields(spec, config) if spec.modern else spec, config, tensors)


def _with_modern_fields(spec: NetworkSpec, config: Config) -> NetworkSpec:
    period = _number(config, "global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [
        "sliding_attention" if layer % period else "full_attention" for layer in range(spec.layers)
    ]
    _require("the length of layer_types", len(kinds), spec.layers)
    for kind in kinds:
        _require("an entry of layer_types", kind, "full_attention", "sliding_attention")
    pooling = config.get("classifier_pooling", "cls")
    _require("classifier_pooling", pooling, "cls", "mean")

    def rope_base(kind: str, old_name: str, default: float) -> float:
        rope = (config.get("rope_parameters") or {}).get(kind) or {}
        _require("the rope_type of rope_parameters", rope.get("rope_type", "default"), "default")
        return _number(rope, "rope_theta", _number(config, old_name, default))

    return replace(
        spec,
        local_layers=tuple(layer for layer, kind in enumerate(kinds) if kind != "full_attention"),
        local_window=_number(config, "local_attention", 128) // 2,
        local_rope_base=rope_base("sliding_attention", "local_rope_theta", 10_000.0),
        global_rope_base=rope_base("full_attention", "global_rope_theta", 160_000.0),
        pooling=pooling,
    )


def _with_head(spec: NetworkSpec, config: Config, tensors: Tensors) -> NetworkSpec:
    head = _head(config, lambda *prefixes: any(name.startswith(prefixes) for name in tensors))
    if head not in ("classification", "tagging"):
        return replace(spec, head=head)

    named = config.get("id2label") or {}
    output = tensors.get("classifier.out_proj.bias", tensors.get("classifier.bias", np.zeros(2)))
    if set(named) != set(map(str, range(len(named)))):
        raise UserError("id2label must number its labels 0, 1, 2 and so on.")
    labels = tuple(str(named[str(index)]) for index in range(len(named)))
    labels = labels or _unnamed(output.size)
    if head == "classification" and len(labels) == 1:
        return replace(spec, head="regression")
    if head == "classification":
        _require("problem_type", config.get("problem_type"), None, "single_label_classification")
    return replace(spec, head=head, labels=labels)


def _head(config: Config, has: Callable[..., bool]) -> HeadKind:
    """The tensors decide where they can, since many configs name the wrong class, or none."""
    if has("discriminator_predictions.", "rtd_head."):
        return "rtd"
    if has("qa_outputs."):
        return "qa"
    if has("classifier.dense.", "classifier.out_proj."):
        return "classification"
    if has("classifier."):
        if config.get("labels_are_vocabulary"):
            return "linear_mlm"
        heads: tuple[HeadKind, ...] = ("classification", "tagging", "qa")
        for head in heads:
            if _SUFFIXES[head] in str(config.get("architectures")):
                return head
        raise UserError(
            f"The weights have a classifier, but architectures is {config.get('architectures')}. "
            f"It must name a class that ends in one of: {', '.join(_SUFFIXES[h] for h in heads)}."
        )
    if has("generator_", "cls.predictions.", "decoder.", "head."):
        return "mlm"
    return "none"


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _number(config: Config, name: str, default: Any) -> Any:
    """A count or a real number, as `default` is."""
    value = config.get(name, default)
    if isinstance(default, int):
        if type(value) is not int or value < 1:
            raise UserError(f"{name} is {json.dumps(value)}. It must be a whole number above 0.")
    elif type(value) not in (int, float) or not 0 <= value < math.inf:
        raise UserError(f"{name} is {json.dumps(value)}. It must be a number of 0 or more.")
    return type(default)(value)


def _require(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        choices = " or ".join(json.dumps(choice) for choice in allowed if choice is not None)
        remedy = f"Only {choices} is supported." if choices else "That is not supported."
        raise UserError(f"{name} is {json.dumps(value)}. {remedy}")
