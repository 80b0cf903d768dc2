"""Complete descriptions of networks: what `nn` builds, `hub` translates and a workdir records."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from rtd_jax.combinations import require_sensible
from rtd_jax.config import PretrainConfig
from rtd_jax.errors import UserError

# Token tables are padded to a multiple of this on every platform, so that matrix units are filled
# and a checkpoint does not depend on the hardware that wrote it.
VOCABULARY_ALIGNMENT = 128

# Whose conventions a network follows. ELECTRA and BERT share the classic body and differ in heads.
Family = Literal["electra", "bert", "modernbert"]
HeadKind = Literal[
    "none",  # hidden states alone
    "rtd",  # one logit a token: positive means replaced
    "mlm",  # dense, GELU, LayerNorm, then the token table and a bias
    "linear_mlm",  # one untied linear layer over the vocabulary
    "cloze",  # as "mlm", over two towers that each look one way: Electric's generator
    "classification",
    "regression",
    "tagging",
    "qa",  # a start and an end logit a token
]


@dataclass(frozen=True)
class NetworkSpec:
    """One encoder and its head."""

    family: Family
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
    head: HeadKind = "none"
    labels: tuple[str, ...] = ()  # of a classification or tagging head

    type_count: int = 2  # classic only

    # Modern only.
    local_layers: tuple[int, ...] = ()  # these see `local_window` positions to either side
    local_window: int = 64
    local_rope_base: float = 10_000.0
    global_rope_base: float = 160_000.0
    repeat_heads: int = 0  # of the first layer: these start out finding repeats of a token
    pooling: Literal["cls", "mean"] = "cls"

    @property
    def modern(self) -> bool:
        return self.family == "modernbert"

    @property
    def table_rows(self) -> int:
        """The vocabulary size with the rows that alignment adds."""
        return -(-self.vocab_size // VOCABULARY_ALIGNMENT) * VOCABULARY_ALIGNMENT

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        tuples: dict[str, Any] = {name: tuple(fields[name]) for name in ("labels", "local_layers")}
        return cls(**fields | tuples)


@dataclass(frozen=True)
class PairSpec:
    """The two networks of a pre-training run, and what they have in common.

    A "uniform" generator has no weights, and one that is "alone" is a masked language model with
    no discriminator. The missing network's spec then only repeats the other's sizes.
    """

    generator: NetworkSpec
    discriminator: NetworkSpec
    embeddings: Literal["shared", "gdes", "separate"]
    kind: Literal["trained", "tied", "uniform", "frozen", "alone"] = "trained"

    @property
    def max_positions(self) -> int:
        return min(self.generator.max_positions, self.discriminator.max_positions)


def pair_spec(config: PretrainConfig, vocab_size: int) -> PairSpec:
    """The networks that a recipe describes."""
    model = config.model
    modern = model.architecture == "modern"
    discriminator = NetworkSpec(
        family="modernbert" if modern else "electra",
        vocab_size=vocab_size,
        layers=model.layers,
        width=model.width,
        heads=model.heads or max(1, model.width // 64),
        feed_forward_width=model.feed_forward_width or 4 * model.width,
        embedding_width=model.embedding_width or model.width,
        max_positions=model.max_positions,
        dropout=model.dropout,
        attention_dropout=(
            model.dropout if model.attention_dropout is None else model.attention_dropout
        ),
        norm_epsilon=1e-5 if modern else 1e-12,
        init_scale=model.init_scale,
        head="rtd",
        local_window=model.local_window,
        local_layers=tuple(layer for layer in range(model.layers) if modern and layer % 3),
        repeat_heads=model.repeat_heads,
        pooling="mean" if modern else "cls",  # local layers hide most text from the class token
    )
    _check(discriminator, "model")
    return with_generator(discriminator, config)


def with_generator(discriminator: NetworkSpec, config: PretrainConfig) -> PairSpec:
    """Pairs a discriminator with the generator that the recipe describes for it."""
    require_sensible(config)
    wanted, objective = config.generator, config.objective.name
    head: HeadKind = "mlm" if wanted.output == "tied" else "linear_mlm"
    if objective == "mlm":
        return PairSpec(replace(discriminator, head="mlm"), discriminator, "shared", "alone")
    if wanted.kind in ("tied", "uniform"):
        return PairSpec(replace(discriminator, head=head), discriminator, "shared", wanted.kind)

    embeddings = "separate" if wanted.kind == "frozen" else wanted.embeddings
    shared = embeddings != "separate"
    layers = wanted.layers or discriminator.layers
    width = wanted.width or discriminator.width
    if shared and wanted.max_positions not in (None, discriminator.max_positions):
        raise UserError(
            "generator.max_positions differs from model.max_positions, but the networks share "
            "their embeddings. Leave it at None, or set generator.embeddings=separate."
        )
    if shared and discriminator.modern and width != discriminator.width:
        raise UserError(
            f"generator.width is {width} and model.width is {discriminator.width}, but modern "
            "networks have no projection and can share embeddings only at equal width. Set "
            "generator.width=None and lower generator.layers, or set generator.embeddings=separate."
        )
    generator = replace(
        discriminator,
        layers=layers,
        width=width,
        heads=wanted.heads or max(1, width // 64),
        feed_forward_width=wanted.feed_forward_width
        or discriminator.feed_forward_width * width // discriminator.width,
        embedding_width=discriminator.embedding_width if shared else width,
        max_positions=wanted.max_positions or discriminator.max_positions,
        head="cloze" if objective == "electric" else head,
        local_layers=tuple(layer for layer in discriminator.local_layers if layer < layers),
        repeat_heads=0,
    )
    _check(generator, "generator")
    return PairSpec(generator, discriminator, embeddings, wanted.kind)


def _check(spec: NetworkSpec, section: str) -> None:
    if spec.width % spec.heads:
        raise UserError(
            f"{section}.width ({spec.width}) must be a multiple of {section}.heads ({spec.heads})."
        )
    if spec.modern and spec.width // spec.heads % 2:
        raise UserError(
            f"{section}.width / {section}.heads is {spec.width // spec.heads}, but rotary "
            "positions turn pairs of channels, so it must be even."
        )
    if spec.modern and spec.embedding_width != spec.width:
        raise UserError(
            f"model.embedding_width is {spec.embedding_width} and model.width is {spec.width}, "
            "but the modern architecture has no projection. Set model.embedding_width=None."
        )
    if spec.repeat_heads and (obstacle := _against_repeat_heads(spec)):
        raise UserError(
            f"model.repeat_heads is {spec.repeat_heads}, but {obstacle}. "
            "Change that, or set model.repeat_heads=0."
        )


def _against_repeat_heads(spec: NetworkSpec) -> str | None:
    if not spec.modern:
        return "model.architecture is not modern"
    if spec.repeat_heads > spec.heads:
        return f"model.heads is only {spec.heads}"
    if spec.width // spec.heads < 8:
        return f"model.width / model.heads is {spec.width // spec.heads}, and they need 8 or more"
    return None
