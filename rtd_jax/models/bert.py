"""BERT and ELECTRA. They share a body, with a norm after each residual sum, and differ in heads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rtd_jax.config.settings import ModelConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.errors import UserError
from rtd_jax.hub.tensors import Links, TensorLink, dense_links, norm_links
from rtd_jax.models.heads import DetectionHead, spare_detection_links, task_logits
from rtd_jax.models.spec import Head, NetworkSpec
from rtd_jax.nn.attention.layer import Attention
from rtd_jax.nn.attention.mask import AttentionMask, Direction, attention_mask, piece_positions
from rtd_jax.nn.layers import ComputeOptions, gelu
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.stack import Block, run_blocks


class BlockNames(NamedTuple):
    """What transformers calls the parts of a block."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    feed_forward_norm: str = "output.LayerNorm"


class LMNames(NamedTuple):
    dense: str
    norm: str
    bias: str


@dataclass(frozen=True, kw_only=True)
class Electra(NetworkSpec):
    family = "electra"
    title = "An ELECTRA"
    architecture: ClassVar[str | None] = "classic"
    has_projection = True

    class_prefix = "Electra"
    tensor_prefix = "electra."
    tied_tensors: ClassVar = {"generator_lm_head.weight": "embeddings.word_embeddings.weight"}
    config_keys: ClassVar = {
        "vocab_size": ("vocab_size", 30_522),
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 256),
        "heads": ("num_attention_heads", 4),
        "feed_forward_width": ("intermediate_size", 1024),
        "embedding_width": ("embedding_size", 128),
        "max_positions": ("max_position_embeddings", 512),
        "type_count": ("type_vocab_size", 2),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
    }
    fixed_config: ClassVar = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }
    block_names: ClassVar = BlockNames()
    lm_names: ClassVar = LMNames(
        "generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head.bias"
    )
    drops_attention_output: ClassVar[bool] = True

    type_count: int = 2

    @property
    def first_position(self) -> int:
        """The row of the position table at which a piece starts."""
        return 0

    @property
    def reads_token_types(self) -> bool:
        return self.type_count > 1

    @classmethod
    def from_recipe(cls, model: ModelConfig, vocab_size: int) -> Self:
        if model.repeat_heads:
            raise UserError(
                f"model.repeat_heads is {model.repeat_heads}, but model.architecture is not "
                "modern. Change that, or set model.repeat_heads=0."
            )
        return super().from_recipe(model, vocab_size)

    def table_sizes(self) -> dict[str, int]:
        sizes = {"positions": self.first_position + self.max_positions, "types": self.type_count}
        return super().table_sizes() | {name: rows for name, rows in sizes.items() if rows}

    def embed(self, tables: Mapping[str, Array], batch: Batch) -> Array:
        if (length := batch.tokens.shape[1]) > self.max_positions:
            raise UserError(
                f"Rows have {length} tokens, but the model has only {self.max_positions} positions."
            )
        x = super().embed(tables, batch)
        positions = self.first_position + piece_positions(batch.segments)
        x += jnp.take(tables["positions"], positions, axis=0)
        # Not a lookup, whose gradient has every token of a batch contend for the same row.
        types = jnp.minimum(batch.types, self.type_count - 1)[..., None]  # a model may have one
        return x + sum(
            jnp.where(types == n, row, 0) for n, row in enumerate(tables.get("types", ()))
        )

    def encoder(self, compute: ComputeOptions, direction: Direction = "both") -> nn.Module:
        return BertEncoder(self, compute, direction)

    def head_module(self) -> nn.Module:
        return DetectionHead() if self.head == "rtd" else BertTaskHead(self)

    def pool(self, x: Array, dropout: Dropout) -> Array:
        """The first layer of a sequence classification head."""
        return gelu(self.dense(self.width, "dense")(dropout(x, self.dropout)))

    def reusable_head(self, params: Params, new: Head) -> Params:
        if new != "sequence_classification":
            return {}
        if self.head == new:
            return {"dense": params["head"]["dense"]}
        return {"dense": params["pooler"]} if "pooler" in params else {}

    def multiplications(self, length: int) -> int:
        block = self.width * (4 * self.width + 2 * self.feed_forward_width + 2 * length)
        projection = self.embedding_width * self.width * (self.embedding_width != self.width)
        return length * (self.layers * block + projection)

    def body_links(self, *, pooler: bool) -> Links:
        width, inner, embedding = self.width, self.feed_forward_width, self.embedding_width
        yield self.token_link("embeddings/tokens", "embeddings.word_embeddings.weight", embedding)
        for ours, theirs in [("positions", "position"), ("types", "token_type")]:
            name = f"embeddings.{theirs}_embeddings.weight"
            if rows := self.table_sizes().get(ours):
                yield TensorLink(f"embeddings/{ours}", (name,), (rows, embedding))
        yield from norm_links("embeddings/norm", "embeddings.LayerNorm", embedding)
        if embedding != width:
            yield from dense_links("encoder/projection", "embeddings_project", embedding, width)

        names = self.block_names
        for layer in range(self.layers):
            ours, theirs = f"encoder/block_{layer}/", f"{names.layers}.{layer}."
            qkv = [theirs + name for name in names.qkv]
            yield from dense_links(ours + "attention/qkv", qkv, width, width)
            yield from dense_links(ours + "attention/output", theirs + names.output, width, width)
            yield from dense_links(ours + "up", theirs + names.up, width, inner)
            yield from dense_links(ours + "down", theirs + names.down, inner, width)
            for norm in ("attention_norm", "feed_forward_norm"):
                yield from norm_links(ours + norm, theirs + getattr(names, norm), width)

    def head_links(self) -> Links:
        width, embedding = self.width, self.embedding_width
        match self.head:
            case "rtd":
                name = "discriminator_predictions.dense"
                yield from dense_links("head/dense", name, width, width)
                yield from dense_links("head/output", f"{name}_prediction", width, 1)
            case "mlm":
                yield from dense_links("head/dense", self.lm_names.dense, width, embedding)
                yield from norm_links("head/norm", self.lm_names.norm, embedding)
                yield self.token_link("head/bias", self.lm_names.bias)
            case "linear_mlm":
                yield self.token_link("head/table", "classifier.weight", width)
                yield self.token_link("head/bias", "classifier.bias")
            case "sequence_classification":
                yield from self._classifier_links()
            case "token_classification":
                yield from dense_links("head/output", "classifier", width, self.outputs)
            case "question_answering":
                yield from dense_links("head/output", "qa_outputs", width, self.outputs)

    def _classifier_links(self) -> Links:
        yield from dense_links("head/dense", "classifier.dense", self.width, self.width)
        yield from dense_links("head/output", "classifier.out_proj", self.width, self.outputs)

    @classmethod
    def head_in(cls, has: Callable[..., bool]) -> Head | None:
        signs: dict[Head, bool] = {
            "rtd": has("discriminator_predictions."),
            "question_answering": has("qa_outputs."),
            "sequence_classification": has("classifier.dense.", "classifier.out_proj."),
            "mlm": has(*cls.lm_names) and not has("classifier."),
        }
        return next((head for head, seen in signs.items() if seen), None)

    def ignores(self, tensor: str) -> bool:
        # Early conversions have a projection even at equal widths, where transformers skips it.
        idle = tensor.startswith("embeddings_project.") and self.embedding_width == self.width
        buffers = ("embeddings.position_ids", "embeddings.token_type_ids")
        return idle or tensor in buffers or tensor.startswith("cls.seq_relationship.")


@dataclass(frozen=True, kw_only=True)
class BertRelative(Electra):
    """No class of it has an RTD head, so that leaves as spare tensors beside the body."""

    architecture: ClassVar[str | None] = None
    has_projection = False

    def head_links(self) -> Links:
        return spare_detection_links(self.width) if self.head == "rtd" else super().head_links()

    @classmethod
    def head_in(cls, has: Callable[..., bool]) -> Head | None:
        return "rtd" if has("rtd_head.") else super().head_in(has)

    def exported_head(self) -> Head | None:
        return None if self.head == "linear_mlm" else "none" if self.head == "rtd" else self.head


@dataclass(frozen=True, kw_only=True)
class Bert(BertRelative):
    family = "bert"
    title = "A BERT"
    has_pooler = True

    class_prefix = "Bert"
    tensor_prefix = "bert."
    tied_tensors: ClassVar = {
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    config_keys: ClassVar = {
        **{name: key for name, key in Electra.config_keys.items() if name != "embedding_width"},
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "feed_forward_width": ("intermediate_size", 3072),
    }
    lm_names: ClassVar = LMNames(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.bias",
    )

    def for_pretraining(self) -> NetworkSpec:
        """The same body as an ELECTRA, which has a class for a discriminator."""
        return Electra(**vars(self))

    def pool(self, x: Array, dropout: Dropout) -> Array:
        return jnp.tanh(self.dense(self.width, "dense")(x))

    def body_links(self, *, pooler: bool) -> Links:
        """A pooler that the head does not use is kept apart, for a later classifier."""
        yield from super().body_links(pooler=pooler)
        if (used := self.head == "sequence_classification") or pooler:
            path = "head/dense" if used else "pooler"
            yield from dense_links(path, "pooler.dense", self.width, self.width)

    def _classifier_links(self) -> Links:
        yield from dense_links("head/output", "classifier", self.width, self.outputs)


def after_attention(
    spec: Electra, compute: ComputeOptions, x: Array, attended: Array, dropout: Dropout
) -> Array:
    """The rest of a block. Its layers become those of the module that calls it."""
    dense = partial(spec.dense, product_dtype=compute.product_dtype)
    y = dropout.at(1)(attended, spec.dropout * spec.drops_attention_output)
    x = spec.norm(compute.dtype, "attention_norm")(x + y)

    y = gelu(dense(spec.feed_forward_width, "up")(x))
    y = dense(spec.width, "down")(y)
    return spec.norm(compute.dtype, "feed_forward_norm")(x + dropout.at(2)(y, spec.dropout))


class BertBlock(Block):
    spec: Electra

    @nn.compact
    def __call__(self, x: Array, mask: AttentionMask, dropout: Dropout) -> Array:
        spec = self.spec
        dense = partial(spec.dense, product_dtype=self.compute.product_dtype)
        attention = Attention(
            spec.heads, spec.attention_dropout, dense, self.compute, name="attention"
        )
        return after_attention(spec, self.compute, x, attention(x, mask, dropout.at(0)), dropout)

    @nn.nowrap
    def fresh(self, key: Array) -> Params:
        x, mask = jnp.zeros((1, 1, self.spec.width)), attention_mask(jnp.ones((1, 1), int))
        return dict(self.init(key, x, mask, Dropout(None))["params"])


class BertEncoder(nn.Module):
    spec: Electra
    compute: ComputeOptions
    direction: Direction

    @nn.compact
    def __call__(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        spec = self.spec
        x = dropout.at(0)(x, spec.dropout).astype(self.compute.dtype)
        if spec.embedding_width != spec.width:
            x = spec.dense(spec.width, "projection")(x)
        block = BertBlock(self.compute, spec, parent=None)
        mask = attention_mask(segments, self.direction)
        return run_blocks(self, [block] * spec.layers, [mask] * spec.layers, x, dropout)


class BertTaskHead(nn.Module):
    spec: Electra

    @nn.compact
    def __call__(
        self, x: Array, segments: Array, dropout: Dropout, positions: Array | None = None
    ) -> Array:
        spec = self.spec
        if spec.head == "sequence_classification":
            x = spec.pool(x, dropout.at(0))
        return task_logits(spec, x, dropout, positions)
