"""A generator and a discriminator together, with the weights that they share."""

from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rtd_jax.batch import Params
from rtd_jax.nn.encoder import Embeddings, Encoder
from rtd_jax.nn.heads import Guesses, uniform_guesses
from rtd_jax.nn.layers import Compute
from rtd_jax.nn.networks import Discriminator, Generator, from_recipe
from rtd_jax.nn.randomness import Dropout
from rtd_jax.specs import PairSpec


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
        return cls(*from_recipe(config, vocab_size))

    def setup(self) -> None:
        spec, compute = self.spec, self.compute
        base = (lambda: self.generator.embeddings) if spec.embeddings == "gdes" else None
        shared = (lambda: self.embeddings) if spec.embeddings == "shared" else None
        tied = (lambda: self.generator.encoder) if spec.kind == "tied" else None
        trained = TwoTowers if spec.generator.head == "cloze" else Generator
        kind = UniformGenerator if spec.kind == "uniform" else trained

        self.embeddings: Embeddings = Embeddings(spec.discriminator, base)
        self.generator: Generator = kind(spec.generator, compute, shared)
        self.discriminator = Discriminator(
            spec.discriminator, compute, lambda: self.embeddings, tied
        )

    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        """Both networks' logits for the same tokens. This is what `init` runs."""
        return self.generator(tokens), self.discriminator(tokens)


class UniformGenerator(Generator):
    """It has no weights, and finds every token equally likely."""

    def setup(self) -> None:
        pass

    def encode(self, tokens: Array, *_: Array | None) -> Array:
        return jnp.zeros((*tokens.shape, 0))

    def guess(self, hidden: Array) -> Guesses:
        return uniform_guesses(self.spec, hidden.shape[:-1])


class TwoTowers(Generator):
    """Electric's generator. Its state at a position, [B, T, 2 D], never sees the token there."""

    def setup(self) -> None:
        super().setup()
        self.before = Encoder(self.spec, self.compute, "left")
        self.after = Encoder(self.spec, self.compute, "right")

    @nn.nowrap
    def _read(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        def neighbours(states: Array, shift: int) -> Array:
            source = jnp.arange(segments.shape[1]) - shift
            inside = (source >= 0) & (source < len(source))
            same_piece = inside & (jnp.roll(segments, shift, axis=1) == segments)
            return jnp.where(same_piece[..., None], jnp.roll(states, shift, axis=1), 0)

        before = neighbours(self.before(x, segments, dropout.at(0)), 1)
        after = neighbours(self.after(x, segments, dropout.at(1)), -1)
        return jnp.concatenate([before, after], axis=-1)


def generator_params(spec: PairSpec, pair: Params) -> Params:
    """Cuts the parameters of the generator alone out of an `RTD`'s."""
    shared = {"embeddings": pair["embeddings"]} if spec.embeddings == "shared" else {}
    return shared | pair["generator"]


def discriminator_params(spec: PairSpec, pair: Params) -> Params:
    """The same for the discriminator. Under GDES, each table is the sum of its two parts."""
    embeddings = pair["embeddings"]
    if spec.embeddings == "gdes":
        base = pair["generator"]["embeddings"]
        tables = embeddings.keys() - {"norm"}
        embeddings = embeddings | {name: base[name] + embeddings[name] for name in tables}
    encoder = pair["generator" if spec.kind == "tied" else "discriminator"]["encoder"]
    return {"embeddings": embeddings, "encoder": encoder, "head": pair["discriminator"]["head"]}
