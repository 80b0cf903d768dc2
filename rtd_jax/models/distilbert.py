"""DistilBERT: BERT's body under other names, with no token types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
from jax import Array

from rtd_jax.hub.tensors import Links, dense_links
from rtd_jax.models.bert import BertRelative, BlockNames, LMNames
from rtd_jax.models.spec import Head
from rtd_jax.nn.randomness import Dropout


@dataclass(frozen=True, kw_only=True)
class DistilBert(BertRelative):
    family = "distilbert"
    title = "A DistilBERT"
    drops_attention_output = False

    class_prefix = "DistilBert"
    tensor_prefix = "distilbert."
    tied_tensors: ClassVar = {"vocab_projector.weight": "embeddings.word_embeddings.weight"}
    config_keys: ClassVar = {
        "vocab_size": ("vocab_size", 30_522),
        "layers": ("n_layers", 6),
        "width": ("dim", 768),
        "heads": ("n_heads", 12),
        "feed_forward_width": ("hidden_dim", 3072),
        "max_positions": ("max_position_embeddings", 512),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
    }
    # `sinusoidal_pos_embds` says only how the table began. The weights hold it either way.
    fixed_config: ClassVar = {"activation": "gelu"}
    block_names: ClassVar = BlockNames(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        "sa_layer_norm",
        "ffn.lin1",
        "ffn.lin2",
        "output_layer_norm",
    )
    lm_names: ClassVar = LMNames("vocab_transform", "vocab_layer_norm", "vocab_projector.bias")

    type_count: int = 0

    def pool(self, x: Array, dropout: Dropout) -> Array:
        return jax.nn.relu(self.dense(self.width, "dense")(x))

    def _classifier_links(self) -> Links:
        yield from dense_links("head/dense", "pre_classifier", self.width, self.width)
        yield from dense_links("head/output", "classifier", self.width, self.outputs)

    @classmethod
    def head_in(cls, has: Callable[..., bool]) -> Head | None:
        return "sequence_classification" if has("pre_classifier.") else super().head_in(has)
