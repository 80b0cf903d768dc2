"""DeBERTa-v3: BERT's block, whose attention also weighs each word against each distance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.data.batch import Batch, Params, Vocabulary
from rtd_jax.hub.config import HubConfig, number, require
from rtd_jax.hub.files import Tensors
from rtd_jax.hub.tensors import Links, TensorLink, dense_links, norm_links
from rtd_jax.models.bert import Bert, BertRelative, BertTaskHead, BlockNames, after_attention
from rtd_jax.models.heads import DetectionHead
from rtd_jax.models.spec import Head, NetworkSpec
from rtd_jax.nn.attention.choice import AttentionNeeds
from rtd_jax.nn.attention.mask import AttentionMask, Direction, attention_mask, piece_positions
from rtd_jax.nn.layers import ComputeOptions, gather, gelu, initializer
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.stack import Block, apply_block, run_blocks

_STRIP = 64  # tokens that are weighed against their distances in one product


@dataclass(frozen=True, kw_only=True)
class Deberta(BertRelative):
    family = "deberta-v2"
    title = "A DeBERTa-v3"
    architecture = "deberta"
    generator_file = "pytorch_model.generator.bin"

    class_prefix = "DebertaV2"
    tensor_prefix = "deberta."
    # Microsoft's names for the output layer, and a misspelling in its code, are other names too.
    tied_tensors: ClassVar = Bert.tied_tensors | {
        "lm_predictions.lm_head.bias": "cls.predictions.bias",
        **{
            f"{theirs}.{part}": f"{ours}.{part}"
            for part in ("weight", "bias")
            for theirs, ours in [
                ("lm_predictions.lm_head.dense", Bert.lm_names.dense),
                ("lm_predictions.lm_head.LayerNorm", Bert.lm_names.norm),
                ("mask_predictions.classifer", "mask_predictions.classifier"),
            ]
        },
    }
    config_keys: ClassVar = {
        **{name: key for name, key in Bert.config_keys.items() if name != "type_count"},
        "vocab_size": ("vocab_size", 128_100),
        "layers": ("num_hidden_layers", 24),
        "width": ("hidden_size", 1536),
        "heads": ("num_attention_heads", 24),
        "feed_forward_width": ("intermediate_size", 6144),
        "norm_epsilon": ("layer_norm_eps", 1e-7),
    }
    fixed_config: ClassVar = {
        "hidden_act": "gelu",
        "pooler_hidden_act": "gelu",
        "type_vocab_size": 0,
        "conv_kernel_size": 0,
    }
    # transformers assumes the opposite of each of these.
    stated_config: ClassVar = {
        "relative_attention": True,
        "position_biased_input": False,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
    }
    block_names: ClassVar = BlockNames(
        qkv=tuple(f"attention.self.{part}_proj" for part in ("query", "key", "value"))
    )
    lm_names: ClassVar = Bert.lm_names

    norm_epsilon: float = 1e-7
    type_count: int = 0
    buckets: int = 256  # rows of the relative table to either side
    max_distance: int = 512  # at which the logarithmic buckets run out
    mask_decoder: bool = False  # as in the generators that Microsoft released

    @property
    def attention_needs(self) -> AttentionNeeds:
        return super().attention_needs._replace(biased=True)

    def rows_at(self, distances: np.ndarray) -> np.ndarray:
        """Near distances have a row of the relative table each, and far ones share."""
        near, size = self.buckets // 2, np.abs(distances).astype(np.float32)
        growth = np.log(np.maximum(size, near) / near) / np.log(
            np.float32((self.max_distance - 1) / near)
        )
        buckets = np.where(size <= near, size, near + np.ceil(growth * (near - 1))).astype(int)
        return np.clip(np.sign(distances) * buckets + self.buckets, 0, 2 * self.buckets - 1)

    def table_sizes(self) -> dict[str, int]:
        return NetworkSpec.table_sizes(self)

    def embed(self, tables: Mapping[str, Array], batch: Batch) -> Array:
        return NetworkSpec.embed(self, tables, batch)

    def encoder(self, compute: ComputeOptions, direction: Direction = "both") -> nn.Module:
        return DebertaEncoder(self, compute, direction)

    def head_module(self) -> nn.Module:
        return DebertaDetectionHead(self) if self.head == "rtd" else BertTaskHead(self)

    def pool(self, x: Array, dropout: Dropout) -> Array:
        return gelu(self.dense(self.width, "dense")(x))

    def multiplications(self, length: int) -> int:
        """With the three terms of a score, but without projecting the relative table."""
        layers = self.layers + self.mask_decoder
        return (
            length
            * self.width
            * layers
            * (4 * self.width + 2 * self.feed_forward_width + 4 * length)
        )

    def body_links(self, *, pooler: bool) -> Links:
        yield from super().body_links(pooler=pooler)
        table = ("encoder.rel_embeddings.weight",), (2 * self.buckets, self.width)
        yield TensorLink("encoder/relative_embeddings", *table)
        yield from norm_links("encoder/relative_embeddings_norm", "encoder.LayerNorm", self.width)
        if self.mask_decoder:
            table = ("embeddings.position_embeddings.weight",), (self.max_positions, self.width)
            yield TensorLink("encoder/position_embeddings", *table)

    def head_links(self) -> Links:
        if self.head != "rtd":
            yield from super().head_links()
            return
        yield from norm_links("head/norm", "mask_predictions.LayerNorm", self.width)
        yield from dense_links(
            "head/detect/dense", "mask_predictions.dense", self.width, self.width
        )
        yield from dense_links("head/detect/output", "mask_predictions.classifier", self.width, 1)

    def _classifier_links(self) -> Links:
        yield from dense_links("head/dense", "pooler.dense", self.width, self.width)
        yield from dense_links("head/output", "classifier", self.width, self.outputs)

    @classmethod
    def head_in(cls, has: Callable[..., bool]) -> Head | None:
        if has("classifier.") and has("pooler."):
            return "sequence_classification"
        return "rtd" if has("mask_predictions.") else super().head_in(has)

    def ignores(self, tensor: str) -> bool:
        """A release's `_weight` is GDES's residual, which its `weight` already includes."""
        unused = ("embeddings.position_embeddings.",) * (not self.mask_decoder)
        unused += ("cls.predictions.",) * (self.head == "rtd")  # the generator's, left behind
        return tensor.endswith("._weight") or tensor.startswith(unused) or super().ignores(tensor)

    def exported_head(self) -> Head | None:
        return None if self.mask_decoder else super().exported_head()

    def released_generator(self, tensors: Tensors) -> Self:
        layers = {name.split(".")[2] for name in tensors if name.startswith("encoder.layer.")}
        return replace(self, layers=len(layers), head="mlm", mask_decoder=True)

    def to_config(self, vocabulary: Vocabulary) -> HubConfig:
        return (
            super().to_config(vocabulary)
            | self.stated_config
            | {
                "pos_att_type": ["p2c", "c2p"],
                "position_buckets": self.buckets,
                "max_relative_positions": self.max_distance,
                "pooler_hidden_size": self.width,
                "legacy": True,
            }
        )

    @classmethod
    def from_config(cls, config: HubConfig) -> Self:
        spec, terms = super().from_config(config), config.get("pos_att_type") or []
        for name, value in cls.stated_config.items():
            require(name, config.get(name), value)
        terms = terms.lower().replace(" ", "").split("|") if isinstance(terms, str) else terms
        require("pos_att_type", terms, ["p2c", "c2p"], ["c2p", "p2c"])
        require("embedding_size", config.get("embedding_size"), None, spec.width)
        require(
            "attention_head_size", config.get("attention_head_size"), None, spec.width // spec.heads
        )
        stated = config.get("max_relative_positions", -1) != -1
        return replace(
            spec,
            buckets=number(config, "position_buckets", -1),
            max_distance=number(config, "max_relative_positions", 1)
            if stated
            else spec.max_positions,
        )


class RelativeContext(NamedTuple):
    mask: AttentionMask
    table: Array  # [R, D] the relative table's rows that a row of this length reaches, normed
    queries: Array | None = None  # [B, T, D] in the mask decoder, whose keys are the block's input


def _reached_rows(spec: Deberta, length: int) -> slice:
    low, high = spec.rows_at(np.array([-length, length]))
    return slice(int(low), int(high) + 1)


def by_distance(x: Array, table: Array, rows_at: Callable[[np.ndarray], np.ndarray]) -> Array:
    """x[i] · table[rows_at(i − j)], from [B, H, T, D / H] and [H, R, D / H], as [B, H, T, T].

    A gather would be slow. A strip of tokens is instead multiplied by all the distances that it
    has, from far left to far right. Each line of that then needs shifting by one more than the line
    above, which is the same as reading its memory as lines that are one shorter.
    """
    *leading, length, _ = x.shape
    strip = next((n for n in range(_STRIP, _STRIP // 4, -1) if length % n == 0), length)
    ends, reach = np.arange(strip - 1, length, strip), length + strip
    distances = np.maximum(ends[:, None] - np.arange(reach), -length)
    strips = x.reshape(*leading, len(ends), strip, -1)
    wide = jnp.einsum("bhnsd,hnrd->bhnsr", strips, table[:, rows_at(distances)])
    flat = wide.reshape(*leading, len(ends), -1)[..., strip - 1 : strip - 1 + strip * (reach - 1)]
    return flat.reshape(*leading, length, reach - 1)[..., :length]


class DisentangledAttention(nn.Module):
    spec: Deberta
    compute: ComputeOptions

    @nn.compact
    def __call__(self, x: Array, context: RelativeContext, dropout: Dropout) -> Array:
        spec, first = self.spec, _reached_rows(self.spec, x.shape[1]).start
        dense = partial(spec.dense, product_dtype=self.compute.product_dtype)
        projection = dense(3 * spec.width, "qkv")

        def project(states: Array) -> list[Array]:
            parts = projection(states).reshape(*states.shape[:-1], 3, spec.heads, -1)
            return [part.swapaxes(-2, -3) for part in jnp.unstack(parts, axis=-3)]

        def rows_at(distances: np.ndarray) -> np.ndarray:
            return spec.rows_at(distances) - first

        def attend(query: Array, key: Array, value: Array, queries: Array, keys: Array) -> Array:
            scores = jnp.einsum("bhtd,bhsd->bhts", query, key, preferred_element_type=jnp.float32)
            scores += by_distance(query, keys, rows_at)
            scores += by_distance(key, queries, lambda distances: rows_at(-distances)).mT
            scores = jnp.where(context.mask.visible[:, None], scores, -jnp.inf)
            weights = jax.nn.softmax(scores * (3 * query.shape[-1]) ** -0.5).astype(value.dtype)
            return dropout(weights, spec.attention_dropout) @ value

        query, key, value = project(x)
        query = query if context.queries is None else project(context.queries)[0]
        # In bfloat16 the [T, T] tables would outweigh all else that the backward pass keeps.
        run = jax.checkpoint(attend) if x.dtype == jnp.bfloat16 else attend
        mixed = run(query, key, value, *project(context.table)[:2])
        return dense(spec.width, "output")(mixed.swapaxes(1, 2).reshape(x.shape))


class DebertaBlock(Block):
    spec: Deberta

    @nn.compact
    def __call__(self, x: Array, context: RelativeContext, dropout: Dropout) -> Array:
        spec = self.spec
        y = DisentangledAttention(spec, self.compute, name="attention")(x, context, dropout.at(0))
        x = x if context.queries is None else context.queries
        return after_attention(spec, self.compute, x, y, dropout)

    @nn.nowrap
    def fresh(self, key: Array) -> Params:
        mask, x = attention_mask(jnp.ones((1, 1), int)), jnp.zeros((1, 1, self.spec.width))
        context = RelativeContext(mask, jnp.zeros((3, self.spec.width)))
        return dict(self.init(key, x, context, Dropout(None))["params"])


class DebertaEncoder(nn.Module):
    """The relative table has no dropout, since that could not follow each row's own key."""

    spec: Deberta
    compute: ComputeOptions
    direction: Direction

    @nn.compact
    def __call__(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        spec, dtype = self.spec, self.compute.dtype
        x = dropout.at(0)(x, spec.dropout).astype(dtype)
        table = self.param("relative_embeddings", initializer, (2 * spec.buckets, spec.width))
        table = spec.norm(dtype, "relative_embeddings_norm")(table[_reached_rows(spec, x.shape[1])])
        context = RelativeContext(attention_mask(segments, self.direction), table)
        block, layers = (
            DebertaBlock(self.compute, spec, parent=None),
            spec.layers - spec.mask_decoder,
        )
        x = run_blocks(self, [block] * layers, [context] * layers, x, dropout) if layers else x
        if not spec.mask_decoder:
            return x

        # The last block runs twice, with absolute positions added to what makes its queries.
        last = self.param(f"block_{layers}", block.fresh)
        positions = self.param("position_embeddings", initializer, (spec.max_positions, spec.width))
        queries = x + jnp.take(positions, piece_positions(segments), axis=0).astype(dtype)
        for turn in (1, 2):
            queries = apply_block(
                block, last, x, context._replace(queries=queries), dropout.at(layers + turn)
            )
        return queries


class DebertaDetectionHead(nn.Module):
    """It reads each token together with the class token of its own piece."""

    spec: Deberta

    @nn.compact
    def __call__(self, x: Array, segments: Array | None, dropout: Dropout) -> Array:
        segments = jnp.ones(x.shape[:2], int) if segments is None else segments
        x += gather(x, jnp.arange(x.shape[1]) - piece_positions(segments))
        return DetectionHead(name="detect")(self.spec.norm(x.dtype, "norm")(x), segments, dropout)
