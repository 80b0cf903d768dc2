"""A generator and a discriminator, apart and together. `Network` describes their arguments."""

from dataclasses import replace
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rtd_jax.config.recipes import load_recipe
from rtd_jax.errors import UserError
from rtd_jax.models.heads import LMHead, LMHeadInputs, uniform_logits
from rtd_jax.models.network import Embeddings, Network
from rtd_jax.nn.layers import ComputeOptions, gather
from rtd_jax.nn.randomness import Dropout
from rtd_jax.objectives.pair import PairSpec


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
        pair = RTD.from_config(config, vocab_size)
        if pair.spec.generator.head == "cloze" or pair.spec.kind == "uniform":
            raise UserError("This recipe's generator is no masked language model. `RTD` holds it.")
        return cls(pair.spec.generator, pair.compute)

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


class UniformGenerator(Generator):
    """It has no weights, and finds every token equally likely."""

    def setup(self) -> None:
        pass

    def encode(self, tokens: Array, *_: Array | None) -> Array:
        return jnp.zeros((*tokens.shape, 0))

    def guess(self, hidden: Array) -> LMHeadInputs:
        return uniform_logits(self.spec, hidden.shape[:-1])


class Discriminator(Network):
    """The encoder being pre-trained: it gives logits, [B, T], which are positive for replaced."""

    @classmethod
    def from_config(cls, config: ConfigDict, vocab_size: int) -> Self:
        """The discriminator of a recipe, with embeddings of its own."""
        pair = RTD.from_config(config, vocab_size)
        return cls(pair.spec.discriminator, pair.compute)

    def setup(self) -> None:
        super().setup()
        self.correction = LMHead(self.spec)  # has weights only if it is used

    def detect(self, hidden: Array, segments: Array | None = None) -> Array:
        return self.head(hidden, segments, Dropout(None))

    def correct(self, hidden: Array) -> LMHeadInputs:
        """Guesses at the original tokens, for the correction loss."""
        return self.correction(hidden, self.embeddings.tables["tokens"])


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
    compute: ComputeOptions = ComputeOptions()
    generator_class: type[Generator] = Generator

    @classmethod
    def from_config(cls, config: ConfigDict, vocab_size: int) -> Self:
        """The two networks of a recipe. If it trains only one, the other has the same sizes."""
        from rtd_jax.objectives import catalog  # here, since the objectives import this module

        recipe = load_recipe(config)
        networks = catalog.fresh_networks(recipe, vocab_size)
        generator = networks.specs.get("generator", networks.encoder.with_head("mlm"))
        discriminator = networks.encoder.with_head("rtd")
        # A CPU's own form of bfloat16 has no forward-mode derivative, which a caller may want.
        compute = ComputeOptions.of(recipe.hardware)
        return cls(
            PairSpec(generator, discriminator, networks.embeddings, recipe.generator.kind),
            replace(compute, dtype=compute.product_dtype),
            getattr(catalog.objective_class(recipe), "generator_class", Generator),
        )

    def setup(self) -> None:
        spec, compute = self.spec, self.compute
        base = (lambda: self.generator.embeddings) if spec.embeddings == "gdes" else None
        shared = (lambda: self.embeddings) if spec.embeddings == "shared" else None
        tied = (lambda: self.generator.encoder) if spec.kind == "tied" else None
        kind = UniformGenerator if spec.kind == "uniform" else self.generator_class

        self.embeddings: Embeddings = Embeddings(spec.discriminator, base)
        self.generator: Generator = kind(spec.generator, compute, shared)
        self.discriminator = Discriminator(
            spec.discriminator, compute, lambda: self.embeddings, tied
        )

    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        """Both networks' logits for the same tokens. This is what `init` runs."""
        return self.generator(tokens), self.discriminator(tokens)
