"""RoBERTa and XLM-R: BERT's body, with positions that start after the padding token's id."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.data.batch import Params, Vocabulary
from rtd_jax.errors import UserError
from rtd_jax.hub.config import HubConfig
from rtd_jax.hub.tensors import Links, dense_links
from rtd_jax.models.bert import Bert, BertRelative, LMNames
from rtd_jax.models.spec import Head
from rtd_jax.nn.randomness import Dropout


@dataclass(frozen=True, kw_only=True)
class Roberta(BertRelative):
    family = "roberta"
    title = "A RoBERTa"

    class_prefix = "Roberta"
    tensor_prefix = "roberta."
    tied_tensors: ClassVar = {
        "lm_head.decoder.weight": "embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }
    config_keys: ClassVar = Bert.config_keys | {"vocab_size": ("vocab_size", 50_265)}
    lm_names: ClassVar = LMNames("lm_head.dense", "lm_head.layer_norm", "lm_head.bias")

    padding_id: int = 1

    @property
    def first_position(self) -> int:
        return self.padding_id + 1

    def for_vocabulary(self, params: Params, vocabulary: Vocabulary) -> tuple[Self, Params]:
        """Another padding id moves the positions along their table."""
        spec, tables = replace(self, padding_id=vocabulary.pad_id), params["embeddings"]
        if spec.padding_id == self.padding_id:
            return self, params
        moved = np.pad(
            tables["positions"][self.first_position :], [(spec.first_position, 0), (0, 0)]
        )
        return spec, params | {"embeddings": tables | {"positions": moved}}

    def pool(self, x: Array, dropout: Dropout) -> Array:
        return jnp.tanh(self.dense(self.width, "dense")(dropout(x, self.dropout)))

    def reusable_head(self, params: Params, new: Head) -> Params:
        return super().reusable_head(params, new) if self.head == new else {}  # never the pooler

    def body_links(self, *, pooler: bool) -> Links:
        yield from super().body_links(pooler=pooler)
        if pooler and self.exported_head() == "none":
            yield from dense_links("pooler", "pooler.dense", self.width, self.width)

    def ignores(self, tensor: str) -> bool:
        """Releases carry a pooler that none of their heads uses."""
        idle = tensor.startswith("pooler.") and self.exported_head() != "none"
        return idle or super().ignores(tensor)

    def exported_params(self, params: Params) -> Params:
        """transformers' bare model has a pooler, and would otherwise draw one at every load."""
        plain = {"kernel": np.eye(self.width), "bias": np.zeros(self.width)}
        return {"pooler": plain} | params

    def to_config(self, vocabulary: Vocabulary) -> HubConfig:
        return super().to_config(vocabulary) | {
            "max_position_embeddings": self.first_position + self.max_positions,
            "pad_token_id": self.padding_id,
            "bos_token_id": vocabulary.cls_id,
            "eos_token_id": vocabulary.sep_id,
        }

    @classmethod
    def from_config(cls, config: HubConfig) -> Self:
        spec, padding = super().from_config(config), config.get("pad_token_id", 1)
        if type(padding) is not int or not 0 <= padding < spec.max_positions - 1:
            raise UserError(
                f"pad_token_id is {padding}. Positions start after it, so it must be a whole "
                f"number below max_position_embeddings ({spec.max_positions})."
            )
        return replace(spec, padding_id=padding, max_positions=spec.max_positions - padding - 1)


@dataclass(frozen=True, kw_only=True)
class XlmRoberta(Roberta):
    family = "xlm-roberta"
    title = "An XLM-R"
    class_prefix = "XLMRoberta"
    config_keys: ClassVar = Bert.config_keys
