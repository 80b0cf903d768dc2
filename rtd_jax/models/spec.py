"""What a family must say of itself. Each is a subclass of `NetworkSpec`, in a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rtd_jax.config.settings import ModelConfig
from rtd_jax.data.batch import Batch, Params, Vocabulary
from rtd_jax.errors import UserError
from rtd_jax.hub.config import HubConfig, number, require
from rtd_jax.hub.files import Tensors
from rtd_jax.hub.tensors import Links, TensorLink
from rtd_jax.nn.attention.choice import AttentionNeeds
from rtd_jax.nn.attention.mask import Direction
from rtd_jax.nn.layers import ComputeOptions, Dense

# Token tables are padded to a multiple of this on every platform, so that matrix units are filled
# and a checkpoint does not depend on the hardware that wrote it.
VOCABULARY_ALIGNMENT = 128

Head = Literal[
    "none",  # hidden states alone
    "rtd",  # one logit a token: positive means replaced
    "mlm",  # dense, GELU, LayerNorm, then the token table and a bias
    "linear_mlm",  # one untied linear layer over the vocabulary
    "cloze",  # as "mlm", over two towers that each look one way
    # The heads of transformers from which a task chooses.
    "sequence_classification",
    "token_classification",
    "question_answering",
]


@dataclass(frozen=True, kw_only=True)
class NetworkSpec(ABC):
    """One encoder and its head: what Flax builds, a workdir records and transformers is told."""

    family: ClassVar[str]  # transformers' `model_type`
    title: ClassVar[str]  # for the model card, with its article
    architecture: ClassVar[str | None] = None  # the `model.architecture` that makes a new one
    use_bias: ClassVar[bool] = True  # in dense layers and norms
    has_projection: ClassVar[bool] = False  # from embeddings of another width
    has_pooler: ClassVar[bool] = False  # a layer on the class token, which classifiers reuse

    class_prefix: ClassVar[str]  # of its classes in transformers
    tensor_prefix: ClassVar[str]  # of the body's tensors, in a class with a head
    tied_tensors: ClassVar[dict[str, str]]  # the original of each copy
    # For each field, its key in config.json and what transformers assumes in its absence.
    config_keys: ClassVar[dict[str, tuple[str, int | float]]]
    fixed_config: ClassVar[HubConfig]  # choices that transformers offers and we do not
    generator_file: ClassVar[str | None] = None  # in which a release keeps its generator

    vocab_size: int
    layers: int
    width: int
    heads: int
    feed_forward_width: int
    embedding_width: int
    max_positions: int
    dropout: float = 0.1
    attention_dropout: float = 0.1
    norm_epsilon: float = 1e-12
    init_scale: float = 0.02  # the deviation of the normal that fresh weights are cut from
    head: Head = "none"
    labels: tuple[str, ...] = ()  # of a task head's outputs
    problem_type: str | None = None  # as in transformers, for a sequence classification head

    @property
    def table_rows(self) -> int:
        """The vocabulary size with the rows that alignment adds."""
        return -(-self.vocab_size // VOCABULARY_ALIGNMENT) * VOCABULARY_ALIGNMENT

    @property
    def rough_size(self) -> int:
        """About how many parameters it has."""
        return self.multiplications(1) + self.table_rows * self.embedding_width

    @property
    def outputs(self) -> int:
        """How many logits a task's head gives at each token."""
        return 2 if self.head == "question_answering" else len(self.labels)

    @property
    def reads_token_types(self) -> bool:
        return False

    @property
    def attention_needs(self) -> AttentionNeeds:
        return AttentionNeeds(self.width // self.heads, self.attention_dropout)

    # From a recipe.

    @classmethod
    def from_recipe(cls, model: ModelConfig, vocab_size: int) -> Self:
        return cls(
            vocab_size=vocab_size,
            layers=model.layers,
            width=model.width,
            heads=model.heads or max(1, model.width // 64),
            feed_forward_width=model.feed_forward_width or 4 * model.width,
            embedding_width=model.embedding_width or model.width,
            max_positions=model.max_positions,
            init_scale=model.init_scale,
        ).with_dropout(model.dropout, model.attention_dropout)

    def check(self, section: str) -> None:
        """Refuses sizes that cannot be built. `section` names the settings that they came from."""
        if self.width % self.heads:
            raise UserError(
                f"{section}.width ({self.width}) must be a multiple of "
                f"{section}.heads ({self.heads})."
            )
        if self.embedding_width != self.width and not self.has_projection:
            raise UserError(
                f"model.embedding_width is {self.embedding_width} and model.width is {self.width}, "
                f"but the {self.architecture} architecture has no projection. "
                "Set model.embedding_width=None."
            )

    def with_dropout(self, rate: float, in_attention: float | None) -> Self:
        in_attention = rate if in_attention is None else in_attention
        return replace(self, dropout=rate, attention_dropout=in_attention)

    def with_head(
        self, head: Head, labels: tuple[str, ...] = (), problem_type: str | None = None
    ) -> Self:
        return replace(self, head=head, labels=labels, problem_type=problem_type)

    def as_generator(self, layers: int) -> Self:
        """A network like this one, of another depth, to be its generator."""
        return replace(self, layers=layers)

    def for_pretraining(self) -> "NetworkSpec":
        """What this network becomes when it is pre-trained further."""
        return self

    def for_vocabulary(self, params: Params, vocabulary: Vocabulary) -> tuple[Self, Params]:
        """Mends whatever, besides the token table, depends on a tokenizer's ids."""
        return self, params

    # The layers.

    def dense(self, features: int, name: str, product_dtype: Any = None) -> Dense:
        return Dense(features, self.use_bias, self.init_scale, product_dtype, name=name)

    def norm(self, dtype: Any, name: str) -> nn.LayerNorm:
        return nn.LayerNorm(
            self.norm_epsilon, dtype, use_bias=self.use_bias, use_fast_variance=False, name=name
        )

    def table_sizes(self) -> dict[str, int]:
        """The rows of each embedding table."""
        return {"tokens": self.table_rows}

    def embed(self, tables: Mapping[str, Array], batch: Batch) -> Array:
        """[B, T, E], before the norm. An id beyond a table gives NaN, not another row."""
        return jnp.take(tables["tokens"], batch.tokens, axis=0)

    @abstractmethod
    def encoder(self, compute: ComputeOptions, direction: Direction = "both") -> nn.Module:
        """Maps embeddings, segments and a `Dropout` to hidden states, [B, T, D]."""

    @abstractmethod
    def head_module(self) -> nn.Module:
        """Maps hidden states, segments and a `Dropout` to the logits of an RTD or a task head.

        A task head also takes the positions, [B, K], at which alone its logits are wanted.
        """

    @abstractmethod
    def reusable_head(self, params: Params, new: Head) -> Params:
        """The layers of this network's head that transformers would keep under a new one."""

    @abstractmethod
    def multiplications(self, length: int) -> int:
        """In the matrix products of the encoder's forward pass over one row."""

    # To and from transformers.

    @abstractmethod
    def body_links(self, *, pooler: bool) -> Links:
        """The tensors' names have no prefix. `pooler` says whether one is there, used or not."""

    @abstractmethod
    def head_links(self) -> Links: ...

    @classmethod
    @abstractmethod
    def head_in(cls, has: Callable[..., bool]) -> Head | None:
        """The head that a file's tensors reveal. `has` says if any begins with a given prefix."""

    def ignores(self, tensor: str) -> bool:
        """Whether releases carry this tensor, and no prediction depends on it."""
        return False

    def released_generator(self, tensors: Tensors) -> Self:
        """What the tensors of `generator_file` make, beside this discriminator."""
        raise NotImplementedError

    def exported_head(self) -> Head | None:
        """The head of the class that loads this network, or None if transformers has none."""
        return self.head

    def exported_params(self, params: Params) -> Params:
        """With any weights that the class in transformers has, and this network does not."""
        return params

    def to_config(self, vocabulary: Vocabulary) -> HubConfig:
        """The body's keys of config.json."""
        sizes = {key: getattr(self, name) for name, (key, _) in self.config_keys.items()}
        return sizes | self.fixed_config | {"pad_token_id": vocabulary.pad_id}

    @classmethod
    def from_config(cls, config: HubConfig) -> Self:
        """The body that a config.json describes."""
        for name, value in cls.fixed_config.items():
            require(name, config.get(name), None, value)
        sizes = {name: number(config, *key) for name, key in cls.config_keys.items()}
        spec = cls(**{"embedding_width": sizes["width"]} | sizes)
        if spec.width % spec.heads:
            raise spec.unsuitable_heads()
        return spec

    def unsuitable_heads(self) -> UserError:
        return UserError(f"hidden_size ({self.width}) does not suit {self.heads} attention heads.")

    def token_link(self, path: str, name: str, *columns: int) -> TensorLink:
        """A tensor with a row for each token."""
        spare_rows = self.table_rows - self.vocab_size
        return TensorLink(path, (name,), (self.vocab_size, *columns), spare_rows)
