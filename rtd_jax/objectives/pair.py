"""A generator and a discriminator over one set of parameters, and how to take the two apart."""

from typing import Self

import flax.linen as nn
from jax import Array

from rtd_jax.data.batch import Params
from rtd_jax.models.heads import LMHead, LMHeadInputs
from rtd_jax.models.network import Embeddings, Network
from rtd_jax.models.stored import TrainedNetwork
from rtd_jax.nn.layers import ComputeOptions
from rtd_jax.nn.randomness import Dropout
from rtd_jax.objectives.generators import Generator, GeneratorKind, generator_kind
from rtd_jax.objectives.objective import Networks, PretrainObjective


class Discriminator(Network):
    """The encoder being pre-trained: it gives logits, [B, T], which are positive for replaced."""

    def setup(self) -> None:
        super().setup()
        self.correction = LMHead(self.spec)  # has weights only if it is used

    def detect(self, hidden: Array, segments: Array | None = None) -> Array:
        return self.head(hidden, segments, Dropout(None))

    def correct(self, hidden: Array) -> LMHeadInputs:
        """Guesses at the original tokens, for the correction loss."""
        return self.correction(hidden, self.embeddings.tables["tokens"])


class Pair(nn.Module):
    networks: Networks
    kind: GeneratorKind = GeneratorKind()
    compute: ComputeOptions = ComputeOptions()
    generator_class: type[Generator] = Generator

    @classmethod
    def of(cls, objective: PretrainObjective, generator_class: type[Generator] = Generator) -> Self:
        kind = generator_kind(objective.config)
        return cls(objective.networks, kind, objective.compute, generator_class)

    def setup(self) -> None:
        specs, sharing, compute = self.networks.specs, self.networks.embeddings, self.compute
        base = (lambda: self.generator.embeddings) if sharing == "gdes" else None
        shared = (lambda: self.embeddings) if sharing == "shared" else None
        lent = (lambda: self.generator.encoder) if self.kind.lends_encoder else None
        module = self.kind.module or self.generator_class

        self.embeddings: Embeddings = Embeddings(specs["discriminator"], base)
        self.generator: Generator = module(specs["generator"], compute, shared)
        self.discriminator = Discriminator(
            specs["discriminator"], compute, lambda: self.embeddings, lent
        )

    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        """Both networks' logits for the same tokens. This is what `init` runs."""
        return self.generator(tokens), self.discriminator(tokens)


def taken_apart(networks: Networks, params: Params) -> tuple[TrainedNetwork, TrainedNetwork | None]:
    """The discriminator, and the generator if it has weights, each able to stand alone."""
    specs, embeddings = networks.specs, params["embeddings"]
    generator = params.get("generator", {})
    if networks.embeddings == "gdes":  # each table is the sum of its two parts
        base, tables = generator["embeddings"], embeddings.keys() - {"norm"}
        embeddings = embeddings | {name: base[name] + embeddings[name] for name in tables}
    own = generator | params["discriminator"]  # so a tied generator gives its encoder
    parts = {"embeddings": embeddings, "encoder": own["encoder"], "head": own["head"]}
    discriminator = TrainedNetwork(specs["discriminator"], parts)
    if not generator:
        return discriminator, None
    return discriminator, TrainedNetwork(specs["generator"], {"embeddings": embeddings} | generator)
