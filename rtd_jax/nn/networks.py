"""Whole networks: the generator, the discriminator, the two together, and a task's model.

Each takes `tokens`, [B, T], and these optional arguments:

- `segments`, [B, T]: 0 on padding, and 1, 2, ... on the pieces of a row. An attention mask will do.
- `types`, [B, T]: token types.
- `dropout_key`: one PRNG key, or one for each row. Without it, dropout is off.
"""

from collections.abc import Callable
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rtd_jax.batch import Params
from rtd_jax.config import PretrainConfig
from rtd_jax.nn.encoder import Embeddings, Encoder
from rtd_jax.nn.heads import DetectionHead, Guesses, TaskHead, VocabularyHead
from rtd_jax.nn.layers import Compute
from rtd_jax.nn.randomness import Dropout
from rtd_jax.recipes import freeze
from rtd_jax.specs import NetworkSpec, PairSpec, pair_spec


def gather(x: Array, positions: Array) -> Array:
    """Picks from each row: [B, T, ...] and [B, K] -> [B, K, ...]."""
    return jnp.asarray(x)[jnp.arange(len(x))[:, None], positions]


class _Network(nn.Module):
    spec: NetworkSpec
    compute: Compute = Compute()
    # A function, so that it keeps its owner alive: Flax would take a module whose owner has been
    # collected, as in `model.bind(variables).generator`, for one of this network's own.
    shared: Callable[[], Embeddings] | None = None

    def setup(self) -> None:
        self.embeddings = self.shared() if self.shared else Embeddings(self.spec)
        self.encoder = Encoder(self.spec, self.compute)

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
        return self.encoder(self.embeddings(tokens, segments, types), segments, dropout)


class Generator(_Network):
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
        pair = RTD.from_config(config, vocab_size)
        return cls(pair.spec.generator, pair.compute)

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


class Discriminator(_Network):
    """The encoder being pre-trained: it gives a logit for each token, positive for replaced."""

    @classmethod
    def from_config(cls, config: ConfigDict, vocab_size: int) -> Self:
        """The discriminator of a recipe, with embeddings of its own."""
        pair = RTD.from_config(config, vocab_size)
        return cls(pair.spec.discriminator, pair.compute)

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


class RTD(nn.Module):
    """A `generator` and a `discriminator` over one set of parameters, sharing embeddings.

    >>> import jax, jax.numpy as jnp, rtd_jax
    >>> model = rtd_jax.RTD.from_config(rtd_jax.get_config("smoke"), vocab_size=100)
    >>> tokens = jnp.ones((2, 8), int)
    >>> variables = model.init(jax.random.key(0), tokens)
    >>> sorted(variables["params"])
    ['discriminator', 'embeddings', 'generator']
    >>> model.bind(variables).discriminator(tokens).shape
    (2, 8)
    """

    spec: PairSpec
    compute: Compute = Compute()

    @classmethod
    def from_config(cls, config: ConfigDict, vocab_size: int) -> Self:
        """The two networks of a recipe."""
        frozen = freeze(config, PretrainConfig)
        return cls(pair_spec(frozen, vocab_size), Compute.of(frozen.hardware))

    def setup(self) -> None:
        self.embeddings = Embeddings(self.spec.discriminator)

        def embeddings() -> Embeddings:
            return self.embeddings

        shared = embeddings if self.spec.shared_embeddings else None
        self.generator = Generator(self.spec.generator, self.compute, shared)
        self.discriminator = Discriminator(self.spec.discriminator, self.compute, embeddings)

    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        """Both networks' logits for the same tokens. This is what `init` runs."""
        return self.generator(tokens), self.discriminator(tokens)


def network_params(pair: Params, network: str) -> Params:
    """Cuts the parameters of the "generator" or the "discriminator" alone out of an `RTD`'s."""
    own = {name: part for name, part in pair[network].items() if name != "correction"}
    return {"embeddings": pair["embeddings"]} | own


class TaskModel(_Network):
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


class Body(_Network):
    """An encoder with no head: it gives its last hidden states."""

    __call__ = _Network.encode


def build(spec: NetworkSpec, compute: Compute = Compute()) -> _Network:  # noqa: B008
    """The network that a spec describes."""
    kinds = {"none": Body, "rtd": Discriminator, "mlm": Generator, "linear_mlm": Generator}
    return kinds.get(spec.head, TaskModel)(spec, compute)
