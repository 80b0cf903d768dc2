"""The sizes of a generator and a discriminator, and the weights that they have in common."""

from dataclasses import dataclass, replace

from rtd_jax.config.settings import GeneratorConfig, GeneratorKind, Sharing
from rtd_jax.data.batch import Params
from rtd_jax.errors import UserError
from rtd_jax.models.spec import Head, NetworkSpec
from rtd_jax.objectives.objective import Networks


@dataclass(frozen=True)
class PairSpec:
    generator: NetworkSpec  # of a uniform one, only the vocabulary counts
    discriminator: NetworkSpec
    embeddings: Sharing
    kind: GeneratorKind = "trained"

    @property
    def networks(self) -> Networks:
        specs = {"generator": self.generator, "discriminator": self.discriminator}
        return Networks(specs, self.embeddings)


def with_generator(discriminator: NetworkSpec, wanted: GeneratorConfig, head: Head) -> PairSpec:
    """Pairs a discriminator with the generator that the recipe describes for it."""
    if wanted.kind in ("tied", "uniform"):
        return PairSpec(discriminator.with_head(head), discriminator, "shared", wanted.kind)

    embeddings = "separate" if wanted.kind == "frozen" else wanted.embeddings
    shared = embeddings != "separate"
    width = wanted.width or discriminator.width
    if shared and wanted.max_positions not in (None, discriminator.max_positions):
        raise UserError(
            "generator.max_positions differs from model.max_positions, but the networks share "
            "their embeddings. Leave it at None, or set generator.embeddings=separate."
        )
    if shared and not discriminator.has_projection and width != discriminator.width:
        raise UserError(
            f"generator.width is {width} and model.width is {discriminator.width}, but "
            f"{discriminator.architecture} networks have no projection and can share embeddings "
            "only at equal width. Set generator.width=None and lower generator.layers, or set "
            "generator.embeddings=separate."
        )
    generator = replace(
        discriminator.as_generator(wanted.layers or discriminator.layers),
        width=width,
        heads=wanted.heads or max(1, width // 64),
        feed_forward_width=wanted.feed_forward_width
        or discriminator.feed_forward_width * width // discriminator.width,
        embedding_width=discriminator.embedding_width if shared else width,
        max_positions=wanted.max_positions or discriminator.max_positions,
        head=head,
    )
    generator.check("generator")
    return PairSpec(generator, discriminator, embeddings, wanted.kind)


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
