"""The Flax modules that we offer to people who write their own loop, each made from a recipe."""

from dataclasses import replace
from typing import Self

from ml_collections import ConfigDict

from rtd_jax.config.recipes import load_recipe
from rtd_jax.errors import UserError
from rtd_jax.nn.layers import ComputeOptions
from rtd_jax.objectives import generators, pair
from rtd_jax.objectives.catalog import fresh_networks, objective_class
from rtd_jax.objectives.objective import Networks


class RTD(pair.Pair):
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

    @classmethod
    def from_config(cls, config: ConfigDict, vocab_size: int) -> Self:
        """The two networks of a recipe. If it trains only one, the other has the same sizes."""
        recipe = load_recipe(config)
        networks = fresh_networks(recipe, vocab_size)
        specs = networks.specs | {"discriminator": networks.encoder.with_head("rtd")}
        # A CPU's own form of bfloat16 has no forward-mode derivative, which a caller may want.
        compute = ComputeOptions.of(recipe.hardware)
        return cls(
            Networks(specs, networks.embeddings),
            generators.generator_kind(recipe),
            replace(compute, dtype=compute.product_dtype),
            getattr(objective_class(recipe), "generator_class", generators.Generator),
        )


class Generator(generators.Generator):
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
        both = RTD.from_config(config, vocab_size)
        if (both.kind.module or both.generator_class) is not generators.Generator:
            raise UserError("This recipe's generator is no masked language model. `RTD` holds it.")
        return cls(both.networks.specs["generator"], both.compute)


class Discriminator(pair.Discriminator):
    """The encoder being pre-trained: it gives logits, [B, T], which are positive for replaced."""

    @classmethod
    def from_config(cls, config: ConfigDict, vocab_size: int) -> Self:
        """The discriminator of a recipe, with embeddings of its own."""
        both = RTD.from_config(config, vocab_size)
        return cls(both.networks.encoder, both.compute)
