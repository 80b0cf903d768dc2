"""ModernBERT: a norm before each branch, gated feed-forward layers, rotary positions, no biases."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.config.settings import ModelConfig
from rtd_jax.data.batch import Params, Vocabulary
from rtd_jax.errors import UserError
from rtd_jax.hub.config import HubConfig, number, require
from rtd_jax.hub.tensors import Links, dense_links, norm_links
from rtd_jax.models.heads import DetectionHead, spare_detection_links, task_logits
from rtd_jax.models.spec import Head, NetworkSpec
from rtd_jax.nn.attention.choice import AttentionNeeds
from rtd_jax.nn.attention.layer import Attention
from rtd_jax.nn.attention.mask import (
    AttentionMask,
    Direction,
    attention_mask,
    piece_positions,
    same_piece,
)
from rtd_jax.nn.layers import ComputeOptions, gelu
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.stack import Block, run_blocks

_FULL, _LOCAL = "full_attention", "sliding_attention"
_REPEAT_LOGIT = 5.0  # what a repeat gains over other tokens in a fresh repeat head, on average


@dataclass(frozen=True, kw_only=True)
class ModernBert(NetworkSpec):
    family = "modernbert"
    title = "A ModernBERT"
    architecture = "modern"
    use_bias = False

    class_prefix = "ModernBert"
    tensor_prefix = "model."
    tied_tensors: ClassVar = {"decoder.weight": "embeddings.tok_embeddings.weight"}
    config_keys: ClassVar = {
        "vocab_size": ("vocab_size", 50_368),
        "layers": ("num_hidden_layers", 22),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "feed_forward_width": ("intermediate_size", 1152),
        "max_positions": ("max_position_embeddings", 8192),
        "dropout": ("mlp_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "norm_epsilon": ("norm_eps", 1e-5),
    }
    fixed_config: ClassVar = {
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "norm_bias": False,
        "attention_bias": False,
        "mlp_bias": False,
        "classifier_bias": False,
    }

    norm_epsilon: float = 1e-5
    local_layers: tuple[int, ...] = ()  # these see `local_window` positions to either side
    local_window: int = 64
    local_rope_base: float = 10_000.0
    global_rope_base: float = 160_000.0
    repeat_heads: int = 0  # of the first layer: these start out finding repeats of a token
    pooling: Literal["cls", "mean"] = "cls"

    @property
    def attention_needs(self) -> AttentionNeeds:
        window = self.local_window if self.local_layers else None
        return super().attention_needs._replace(window=window)

    @classmethod
    def from_recipe(cls, model: ModelConfig, vocab_size: int) -> Self:
        return replace(
            super().from_recipe(model, vocab_size),
            local_layers=tuple(layer for layer in range(model.layers) if layer % 3),
            local_window=model.local_window,
            repeat_heads=model.repeat_heads,
            pooling="mean",  # local layers hide most text from the class token
        )

    def check(self, section: str) -> None:
        super().check(section)
        if (channels := self.width // self.heads) % 2:
            raise UserError(
                f"{section}.width / {section}.heads is {channels}, but rotary positions turn "
                "pairs of channels, so it must be even."
            )
        if self.repeat_heads > self.heads or (self.repeat_heads and channels < 8):
            obstacle = (
                f"model.heads is only {self.heads}"
                if self.repeat_heads > self.heads
                else f"model.width / model.heads is {channels}, and they need 8 or more"
            )
            raise UserError(
                f"model.repeat_heads is {self.repeat_heads}, but {obstacle}. "
                "Change that, or set model.repeat_heads=0."
            )

    def as_generator(self, layers: int) -> Self:
        local_layers = tuple(layer for layer in self.local_layers if layer < layers)
        return replace(self, layers=layers, local_layers=local_layers, repeat_heads=0)

    def encoder(self, compute: ComputeOptions, direction: Direction = "both") -> nn.Module:
        return ModernEncoder(self, compute, direction)

    def head_module(self) -> nn.Module:
        return DetectionHead() if self.head == "rtd" else ModernTaskHead(self)

    def reusable_head(self, params: Params, new: Head) -> Params:
        if self.head in ("none", "rtd", "linear_mlm"):  # its other heads all begin alike
            return {}
        return {name: params["head"][name] for name in ("dense", "norm")}

    def multiplications(self, length: int) -> int:
        """A local layer counts only its window."""
        local, window = len(self.local_layers), min(length, 2 * self.local_window + 1)
        attended = local * window + (self.layers - local) * length
        dense = self.layers * (4 * self.width + 3 * self.feed_forward_width)
        return length * self.width * (dense + 2 * attended)

    def body_links(self, *, pooler: bool) -> Links:
        width, inner = self.width, self.feed_forward_width
        norm = partial(norm_links, width=width, bias=False)
        dense = partial(dense_links, bias=False)
        yield self.token_link("embeddings/tokens", "embeddings.tok_embeddings.weight", width)
        yield from norm("embeddings/norm", "embeddings.norm")
        for layer in range(self.layers):
            ours, theirs = f"encoder/block_{layer}", f"layers.{layer}"
            if layer > 0:
                yield from norm(f"{ours}/attention_norm", f"{theirs}.attn_norm")
            yield from dense(f"{ours}/attention/qkv", f"{theirs}.attn.Wqkv", width, 3 * width)
            yield from dense(f"{ours}/attention/output", f"{theirs}.attn.Wo", width, width)
            yield from norm(f"{ours}/feed_forward_norm", f"{theirs}.mlp_norm")
            yield from dense(f"{ours}/up", f"{theirs}.mlp.Wi", width, 2 * inner)
            yield from dense(f"{ours}/down", f"{theirs}.mlp.Wo", inner, width)
        yield from norm("encoder/final_norm", "final_norm")

    def head_links(self) -> Links:
        width = self.width
        if self.head == "rtd":
            yield from spare_detection_links(width)
        elif self.head != "none":
            yield from dense_links("head/dense", "head.dense", width, width, bias=False)
            yield from norm_links("head/norm", "head.norm", width, bias=False)
            if self.head == "mlm":
                yield self.token_link("head/bias", "decoder.bias")
            else:
                yield from dense_links("head/output", "classifier", width, self.outputs)

    @classmethod
    def head_in(cls, has: Callable[..., bool]) -> Head | None:
        if has("rtd_head."):
            return "rtd"
        return "mlm" if has("decoder.", "head.") and not has("classifier.") else None

    def ignores(self, tensor: str) -> bool:
        return tensor == "embeddings.position_ids"

    def exported_head(self) -> Head | None:
        return None if self.head == "linear_mlm" else "none" if self.head == "rtd" else self.head

    def to_config(self, vocabulary: Vocabulary) -> HubConfig:
        bases = {_FULL: self.global_rope_base, _LOCAL: self.local_rope_base}
        return super().to_config(vocabulary) | {
            "embedding_dropout": self.dropout,
            "classifier_dropout": self.dropout,
            "classifier_pooling": self.pooling,
            "layer_types": [
                _LOCAL if n in self.local_layers else _FULL for n in range(self.layers)
            ],
            "local_attention": 2 * self.local_window,
            "rope_parameters": {
                kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()
            },
            # transformers 4 knows only these three.
            "global_attn_every_n_layers": min(
                set(range(1, self.layers)) - set(self.local_layers), default=max(self.layers, 3)
            ),
            "global_rope_theta": self.global_rope_base,
            "local_rope_theta": self.local_rope_base,
            "bos_token_id": vocabulary.cls_id,
            "cls_token_id": vocabulary.cls_id,
            "eos_token_id": vocabulary.sep_id,
            "sep_token_id": vocabulary.sep_id,
        }

    @classmethod
    def from_config(cls, config: HubConfig) -> Self:
        spec = super().from_config(config)
        if spec.width // spec.heads % 2:
            raise spec.unsuitable_heads()
        period = number(config, "global_attn_every_n_layers", 3)
        usual = [_LOCAL if layer % period else _FULL for layer in range(spec.layers)]
        kinds = config.get("layer_types") or usual
        require("the length of layer_types", len(kinds), spec.layers)
        for kind in kinds:
            require("an entry of layer_types", kind, _FULL, _LOCAL)
        pooling = config.get("classifier_pooling", "cls")
        require("classifier_pooling", pooling, "cls", "mean")

        def rope_base(kind: str, old_name: str, default: float) -> float:
            rope = (config.get("rope_parameters") or {}).get(kind) or {}
            require("the rope_type of rope_parameters", rope.get("rope_type", "default"), "default")
            return number(rope, "rope_theta", number(config, old_name, default))

        return replace(
            spec,
            local_layers=tuple(layer for layer, kind in enumerate(kinds) if kind == _LOCAL),
            local_window=number(config, "local_attention", 128) // 2,
            local_rope_base=rope_base(_LOCAL, "local_rope_theta", 10_000.0),
            global_rope_base=rope_base(_FULL, "global_rope_theta", 160_000.0),
            pooling=pooling,
        )


class RotaryContext(NamedTuple):
    """The mask of a local or a global layer, and the angles of its rotary positions."""

    mask: AttentionMask
    cos: Array  # [B, T, 1, D / H / 2]
    sin: Array

    @classmethod
    def of(cls, spec: ModernBert, segments: Array, direction: Direction, local: bool) -> Self:
        pairs = spec.width // spec.heads // 2
        base = spec.local_rope_base if local else spec.global_rope_base
        speeds = 1 / base ** (jnp.arange(pairs) / pairs)
        angles = piece_positions(segments)[..., None, None] * speeds
        mask = attention_mask(segments, direction, spec.local_window if local else None)
        return cls(mask, jnp.cos(angles), jnp.sin(angles))

    def rotate(self, x: Array) -> Array:
        """Turns channels j and j + half of [B, T, H, D / H]."""
        low, high = jnp.split(x, 2, axis=-1)
        turned = [low * self.cos - high * self.sin, high * self.cos + low * self.sin]
        return jnp.concatenate(turned, -1).astype(x.dtype)


class ModernBlock(Block):
    spec: ModernBert
    first: bool  # its input comes straight from the embeddings' norm

    @nn.compact
    def __call__(self, x: Array, context: RotaryContext, dropout: Dropout) -> Array:
        spec, dtype = self.spec, self.compute.dtype
        dense = partial(spec.dense, product_dtype=self.compute.product_dtype)
        attention = Attention(
            spec.heads, spec.attention_dropout, dense, self.compute, name="attention"
        )
        y = x.astype(dtype) if self.first else spec.norm(dtype, "attention_norm")(x)
        y = attention(y, context.mask, dropout.at(0), context.rotate)
        x += dropout.at(1)(y, spec.attention_dropout)

        y = spec.norm(dtype, "feed_forward_norm")(x)
        y, gate = jnp.split(dense(2 * spec.feed_forward_width, "up")(y), 2, axis=-1)
        return x + dense(spec.width, "down")(dropout.at(2)(gelu(y) * gate, spec.dropout))

    @nn.nowrap
    def fresh(self, key: Array) -> Params:
        context = RotaryContext.of(self.spec, jnp.ones((1, 1), int), "both", local=False)
        x = jnp.zeros((1, 1, self.spec.width))
        params = dict(self.init(key, x, context, Dropout(None))["params"])
        if self.first and self.spec.repeat_heads:
            qkv = params["attention"]["qkv"]
            qkv["kernel"] = _with_repeat_heads(key, qkv["kernel"], self.spec)
        return params


class ModernEncoder(nn.Module):
    spec: ModernBert
    compute: ComputeOptions
    direction: Direction

    @nn.compact
    def __call__(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        spec, layers = self.spec, range(self.spec.layers)
        x = dropout.at(0)(x, spec.dropout)  # the running sum is never normed, so it stays float32
        blocks = [ModernBlock(self.compute, spec, layer == 0, parent=None) for layer in layers]
        full, local = (RotaryContext.of(spec, segments, self.direction, x) for x in (False, True))
        contexts = [local if layer in spec.local_layers else full for layer in layers]
        x = run_blocks(self, blocks, contexts, x, dropout)
        return spec.norm(self.compute.dtype, "final_norm")(x)


class ModernTaskHead(nn.Module):
    spec: ModernBert

    @nn.compact
    def __call__(
        self, x: Array, segments: Array, dropout: Dropout, positions: Array | None = None
    ) -> Array:
        spec = self.spec
        if spec.head == "sequence_classification" and spec.pooling == "mean":
            members = same_piece(segments)
            x = (members / members.sum(-1, keepdims=True) @ x).astype(x.dtype)
        x = spec.norm(x.dtype, "norm")(gelu(spec.dense(spec.width, "dense")(x)))
        return task_logits(spec, x, dropout, positions)


def _with_repeat_heads(key: Array, kernel: Array, spec: ModernBert) -> Array:
    """Redraws the first heads of a [D, 3 D] kernel, to find where else a token occurs in its text.

    Comparing two sentences needs such a head, and a short run does not find one by itself. Keys
    that copy the queries are not enough, since each token then attends mostly to itself. So the
    channels that rotary positions turn fastest are copied with the opposite sign. At the token's
    own position they cancel the slow channels. A few positions away they are out of phase and add
    up to about nothing, which leaves the slow channels' match.
    """
    heads, channels = spec.repeat_heads, spec.width // spec.heads
    slowness = np.tile(np.linspace(0, 1, channels // 2, endpoint=False), 2)
    fast, slow = slowness < 1 / 4, slowness > 1 / 3
    shares = fast / fast.sum() + slow / slow.sum()
    deviations = np.sqrt(shares * _REPEAT_LOGIT * channels**0.5 / spec.width)

    queries = jax.random.normal(key, (spec.width, heads, channels)) * deviations
    pair = jnp.stack([queries, jnp.where(fast, -queries, queries)], axis=1)
    by_head = kernel.reshape(spec.width, 3, spec.heads, channels)
    return by_head.at[:, :2, :heads].set(pair).reshape(kernel.shape)
