"""Where continued pre-training starts: the two networks that `--init` makes of a stored model."""

import logging
from dataclasses import replace

import jax
import numpy as np

from rtd_jax.batch import Params
from rtd_jax.config import PretrainConfig
from rtd_jax.errors import UserError
from rtd_jax.hub import Network
from rtd_jax.specs import NetworkSpec, PairSpec, with_generator
from rtd_jax.workflows.loading import Stored

log = logging.getLogger(__name__)


def starting_point(
    config: PretrainConfig, model: Stored, generator: Stored | None = None
) -> tuple[PairSpec, Params]:
    """The networks to train, and those of their weights that do not start fresh.

    The weights are laid out as the `RTD` module's are.
    """
    source = _adapted(model.network, model, config)
    spec = replace(source.spec, head="rtd")
    params = {
        "embeddings": source.params["embeddings"],
        "discriminator": _discriminator_params(source, model, config),
    }

    if generator or model.generator:
        start = _given_generator(generator or model, model, config)
    elif source.spec.head == "mlm":
        start = _lower_layers(source, config)
    else:
        return _with_fresh_generator(spec, config), params

    shared = config.generator.embeddings == "shared" and _same_embeddings(source, start)
    log.info(f"The two networks {'share their' if shared else 'keep separate'} embeddings.")
    parts = ["encoder", "head"] if shared else ["embeddings", "encoder", "head"]
    params["generator"] = {part: start.params[part] for part in parts}
    return PairSpec(start.spec, spec, shared), params


def _adapted(network: Network, stored: Stored, config: PretrainConfig) -> Network:
    """A network with the recipe's dropout, and without tokens that the tokenizer lacks."""
    model = config.model
    spec = replace(
        network.spec,
        family="modernbert" if network.spec.modern else "electra",  # BERT's body is ELECTRA's
        vocab_size=stored.tokenizer.vocabulary.size,
        dropout=model.dropout,
        attention_dropout=(
            model.dropout if model.attention_dropout is None else model.attention_dropout
        ),
        labels=(),
    )
    params = {name: dict(part) for name, part in network.params.items()}
    for part, name in [("embeddings", "tokens"), ("head", "table"), ("head", "bias")]:
        if name in params.get(part, {}):
            params[part][name] = params[part][name][: spec.table_rows]
    return Network(spec, params)


def _discriminator_params(source: Network, model: Stored, config: PretrainConfig) -> Params:
    params = {"encoder": source.params["encoder"]}
    if source.spec.head == "rtd":
        params["head"] = source.params["head"]
        log.info(f"The discriminator continues from {model.name}.")
    else:
        log.info(f"The discriminator is the encoder of {model.name}, with a fresh RTD head.")
    if config.objective.correction_weight:
        trained = model.run.params.get("discriminator", {}) if model.run else {}
        if "correction" in trained:
            params["correction"] = trained["correction"]
        elif source.spec.head == "mlm":  # the same layers, trained for the same job
            params["correction"] = source.params["head"]
    return params


def _given_generator(stored: Stored, model: Stored, config: PretrainConfig) -> Network:
    network = stored.generator or stored.network
    if network.spec.head not in ("mlm", "linear_mlm"):
        raise UserError(
            f"{stored.name} cannot be the generator: it has no layer that guesses tokens. Give "
            "--init-generator a masked language model, or leave it out."
        )
    if stored.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise UserError(
            f"{stored.name} and {model.name} have different tokenizers, so one cannot read what "
            "the other samples. Give a pair that was trained together, or no --init-generator."
        )
    log.info(f"The generator continues from {stored.name}.")
    return _adapted(network, stored, config)


def _lower_layers(source: Network, config: PretrainConfig) -> Network:
    """A generator cut from a masked language model.

    A fresh one would begin by sampling noise, and the whole model would double the cost of a step.
    """
    layers = _depth_at_full_width(source.spec, config)
    log.info(
        f"The generator is a copy of its lowest {layers} of {source.spec.layers} layers and its "
        "output layer. To use all of them, give the same model as --init-generator."
    )
    local_layers = tuple(layer for layer in source.spec.local_layers if layer < layers)
    dropped = {f"block_{layer}" for layer in range(layers, source.spec.layers)}
    encoder = {name: part for name, part in source.params["encoder"].items() if name not in dropped}
    spec = replace(source.spec, layers=layers, local_layers=local_layers)
    return Network(spec, source.params | {"encoder": encoder})


def _with_fresh_generator(spec: NetworkSpec, config: PretrainConfig) -> PairSpec:
    """The recipe's generator, in the same proportion to this discriminator as to the recipe's."""
    wanted = config.generator
    depth_share, width_share = _generator_shares(config)
    if spec.modern or width_share == 1:  # a modern network can share embeddings at no other width
        layers, width, heads = _depth_at_full_width(spec, config), spec.width, spec.heads
    else:
        layers = max(1, round(spec.layers * depth_share))
        heads = max(1, round(spec.heads * width_share))
        width = heads * max(1, round(spec.width * width_share / heads))
    shared = wanted.embeddings == "shared"
    scaled = replace(
        wanted,
        layers=layers,
        width=width,
        heads=heads,
        feed_forward_width=None,
        max_positions=None if shared else wanted.max_positions,
    )
    log.info(f"The generator starts fresh, with {layers} layers of width {width}.")
    return with_generator(spec, replace(config, generator=scaled))


def _generator_shares(config: PretrainConfig) -> tuple[float, float]:
    """The depth and width of the recipe's generator, as shares of its discriminator's."""
    model, wanted = config.model, config.generator
    layers, width = wanted.layers or model.layers, wanted.width or model.width
    return layers / model.layers, width / model.width


def _depth_at_full_width(spec: NetworkSpec, config: PretrainConfig) -> int:
    """A generator that cannot be narrower is shallower by the same share."""
    depth_share, width_share = _generator_shares(config)
    return min(spec.layers, max(1, round(spec.layers * depth_share * width_share)))


def _same_embeddings(first: Network, second: Network) -> bool:
    ours, theirs = first.params["embeddings"], second.params["embeddings"]
    return (
        first.spec.norm_epsilon == second.spec.norm_epsilon
        and first.spec.family == second.spec.family
        and jax.tree.all(jax.tree.map(np.array_equal, ours, theirs))
    )
