"""Whole networks: the generator, the discriminator, and a task's model.

Each takes `tokens`, [B, T], and these optional arguments:

- `segments`, [B, T]: 0 on padding, and 1, 2, ... on the pieces of a row. An attention mask will do.
- `types`, [B, T]: token types.
- `dropout_key`: one PRNG key, or one for each row. Without it, dropout is off.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rtd_jax.config import PretrainConfig
from rtd_jax.errors import UserError
from rtd_jax.nn.encoder import Embeddings, Encoder
from rtd_jax.nn.heads import DetectionHead, Guesses, TaskHead, VocabularyHead
from rtd_jax.nn.layers import Compute
from rtd_jax.nn.randomness import Dropout
from rtd_jax.recipes import freeze
from rtd_jax.specs import NetworkSpec, PairSpec, pair_spec


def gather(x: Array, positions: Array) -> Array:
    """Picks from each row: [B, T, ...] and [B, K] -> [B, K, ...]."""
    return jnp.asarray(x)[jnp.arange(len(x))[:, None], positions]


def from_recipe(config: ConfigDict, vocab_size: int) -> tuple[PairSpec, Compute]:
    frozen = freeze(config, PretrainConfig)
    compute = Compute.of(frozen.hardware)
    # A CPU's own form of bfloat16 has no forward-mode derivative, which a caller may want.
    return pair_spec(frozen, vocab_size), replace(compute, dtype=compute.product_dtype)


class Network(nn.Module):
    spec: NetworkSpec
    compute: Compute = Compute()
    # Parts that belong to another module. They are functions, which keep their owner alive: Flax
    # would take a module whose owner has been collected, as in `model.bind(variables).generator`,
    # for one of this network's own.
    shared_embeddings: Callable[[], Embeddings] | None = None
    shared_encoder: Callable[[], Encoder] | None = None

    def setup(self) -> None:
        embeddings, encoder = self.shared_embeddings, self.shared_encoder
        self.embeddings = embeddings() if embeddings else Embeddings(self.spec)
        self.encoder = encoder() if encoder else Encoder(self.spec, self.compute)

    def encode(
        self,
        tokens: Array,
        segments: Array | None = None,
        types: Array | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        """The last hidden states, [B, T, D]."""
        segments = jnp.ones_like(tokens) if segments is None else segments
        types = jnp.zeros_like(tokens) if types is None else types
        dropout = Dropout.from_key(dropout_key, len(tokens)).at(0)
        return self._read(self.embeddings(tokens, segments, types), segments, dropout)

    @nn.nowrap
    def _read(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        return self.encoder(x, segments, dropout)


class Generator(Network):
    """A masked language model: it gives logits over the vocabulary.

    >>> import jax, jax.numpy as jnp, rtd_jax
    >>> generator = rtd_jax.Generator.from_config(rtd_jax.get_config("smoke"), vocab_size=100)
    >>> tokens = jnp.ones((2, 8), int)
    >>> variables = generator.init(jax.random.key(0), tokens)
    >>> generator.apply(variables, tokens, positions=jnp.array([[1], [5]])).shape
    (2, 1, 100)
    """

    @classmethod
    def from_config(cls, config: ConfigDict, vocab_size: int) -> Self:
        """The generator of a recipe, with embeddings of its own."""
        pair, compute = from_recipe(config, vocab_size)
        if pair.generator.head == "cloze" or pair.kind == "uniform":
            raise UserError("This recipe's generator is no masked language model. `RTD` holds it.")
        return cls(pair.generator, compute)

    def setup(self) -> None:
        super().setup()
        self.head = VocabularyHead(self.spec)

    def guess(self, hidden: Array) -> Guesses:
        return self.head(hidden, self.embeddings.tokens)

    def __call__(
        self,
        tokens: Array,
        segments: Array | None = None,
        types: Array | None = None,
        dropout_key: Array | None = None,
        positions: Array | None = None,
    ) -> Array:
        """Logits [B, K, V] at `positions`, [B, K], or else at every position."""
        hidden = self.encode(tokens, segments, types, dropout_key)
        guesses = self.guess(hidden if positions is None else gather(hidden, positions))
        return guesses.logits()[..., : self.spec.vocab_size]


class Discriminator(Network):
    """The encoder being pre-trained: it gives a logit for each token, positive for replaced."""

    @classmethod
    def from_config(cls, config: ConfigDict, vocab_size: int) -> Self:
        """The discriminator of a recipe, with embeddings of its own."""
        pair, compute = from_recipe(config, vocab_size)
        return cls(pair.discriminator, compute)

    def setup(self) -> None:
        super().setup()
        self.head = DetectionHead()
        self.correction = VocabularyHead(self.spec)  # has weights only if it is used

    def detect(self, hidden: Array) -> Array:
        return self.head(hidden)

    def correct(self, hidden: Array) -> Guesses:
        """Guesses at the original tokens, for the correction loss."""
        return self.correction(hidden, self.embeddings.tokens)

    def __call__(
        self,
        tokens: Array,
        segments: Array | None = None,
        types: Array | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        """Logits, [B, T]."""
        return self.detect(self.encode(tokens, segments, types, dropout_key))


class TaskModel(Network):
    """An encoder with a classification, regression, tagging or question-answering head."""

    def setup(self) -> None:
        super().setup()
        self.head = TaskHead(self.spec)

    def __call__(
        self,
        tokens: Array,
        segments: Array | None = None,
        types: Array | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        """Logits, [B, T, C]. A result for a whole piece stands at the piece's first token."""
        segments = jnp.ones_like(tokens) if segments is None else segments
        hidden = self.encode(tokens, segments, types, dropout_key)
        return self.head(hidden, segments, Dropout.from_key(dropout_key, len(tokens)).at(1))


class Body(Network):
    """An encoder with no head: it gives its last hidden states."""

    __call__ = Network.encode


def build(spec: NetworkSpec, compute: Compute = Compute()) -> Network:  # noqa: B008
    """The network that a spec describes."""
    kinds = {"none": Body, "rtd": Discriminator, "mlm": Generator, "linear_mlm": Generator}
    return kinds.get(spec.head, TaskModel)(spec, compute)
