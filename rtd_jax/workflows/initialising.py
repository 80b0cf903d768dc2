"""Where continued pre-training starts: the two networks that `--init` makes of a stored model."""

import logging
from dataclasses import replace
from typing import Literal

import jax
import numpy as np

from rtd_jax.batch import Params
from rtd_jax.config import PretrainConfig
from rtd_jax.errors import UserError
from rtd_jax.hub import Network
from rtd_jax.specs import NetworkSpec, PairSpec, pair_spec, with_generator
from rtd_jax.workflows.loading import Stored

log = logging.getLogger(__name__)


def starting_point(
    config: PretrainConfig, model: Stored | None, generator: Stored | None = None
) -> tuple[PairSpec, Params]:
    """The networks to train, and those of their weights that do not start fresh.

    The weights are laid out as the `RTD` module's are. Only a frozen generator needs no `model`.
    """
    kind = "alone" if config.objective.name == "mlm" else config.generator.kind
    if generator and kind not in ("trained", "frozen"):
        setting = "objective.name=mlm" if kind == "alone" else f"generator.kind={kind}"
        raise UserError(f"A run with {setting} has no use for --init-generator. Leave it out.")
    if model is None:
        assert generator
        start = _given_generator(generator, generator, config)
        spec = pair_spec(config, start.spec.vocab_size).discriminator
        return PairSpec(start.spec, spec, "separate", "frozen"), {"generator": _own(start)}

    source = _adapted(model.network, model, config)
    spec = replace(source.spec, head="rtd")
    params = {"embeddings": source.params["embeddings"]}
    if kind != "alone":
        params["discriminator"] = _discriminator_params(source, model, config)
    if kind in ("alone", "tied"):  # the generator holds the one encoder
        params.get("discriminator", {}).pop("encoder", None)
        params["generator"] = {"encoder": source.params["encoder"]}
        if source.spec.head == "mlm" and config.generator.output == "tied":
            params["generator"]["head"] = source.params["head"]
    if kind not in ("trained", "frozen"):
        return with_generator(spec, config), params

    heads = _generator_heads(config)
    if generator or kind == "frozen" or (model.generator and model.generator.spec.head in heads):
        start = _given_generator(generator or model, model, config)
    elif source.spec.head in heads:
        start = _lower_layers(source, config)
    else:
        pair = _with_fresh_generator(spec, config)
        if pair.embeddings == "gdes":
            params["generator"] = {"embeddings": source.params["embeddings"]}
        return pair, _as_residuals(pair, params)

    pair = PairSpec(start.spec, spec, _sharing(config, source, start), config.generator.kind)
    log.info(f"The embeddings of the two networks are {pair.embeddings}.")
    params["generator"] = _own(start)
    if pair.embeddings == "shared":
        del params["generator"]["embeddings"]
    return pair, _as_residuals(pair, params)


def _own(network: Network) -> Params:
    return {name: part for name, part in network.params.items() if name != "pooler"}


def _generator_heads(config: PretrainConfig) -> tuple[str, ...]:
    return ("cloze",) if config.objective.name == "electric" else ("mlm", "linear_mlm")


def _sharing(
    config: PretrainConfig, source: Network, generator: Network
) -> Literal["shared", "gdes", "separate"]:
    """Networks that were not trained with one set of embeddings keep their own."""
    wanted = "separate" if config.generator.kind == "frozen" else config.generator.embeddings
    ours, theirs = source.params["embeddings"], generator.params["embeddings"]
    alike = jax.tree.map(np.shape, ours) == jax.tree.map(np.shape, theirs)
    if wanted == "gdes" and not alike:
        raise UserError(
            "generator.embeddings=gdes needs a generator whose tables have the shapes of the "
            "discriminator's. Give another, or set generator.embeddings=separate."
        )
    if wanted != "shared":
        return wanted
    same = alike and source.spec.norm_epsilon == generator.spec.norm_epsilon
    return (
        wanted if same and jax.tree.all(jax.tree.map(np.array_equal, ours, theirs)) else "separate"
    )


def _as_residuals(pair: PairSpec, params: Params) -> Params:
    """Under GDES, the discriminator holds only what its tables add to the generator's."""
    if pair.embeddings != "gdes":
        return params
    ours, base = params["embeddings"], params["generator"]["embeddings"]
    residuals = {name: ours[name] - base[name] for name in ours.keys() - {"norm"}}
    return params | {"embeddings": ours | residuals}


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
    if source.spec.head == "rtd" and bool(model.electric_rate) == (
        config.objective.name == "electric"
    ):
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
    if network.spec.head not in _generator_heads(config):
        electric = config.objective.name == "electric"
        raise UserError(
            f"{stored.name} cannot be the generator: it has no layer that guesses tokens as this "
            "objective needs. Give --init-generator "
            + ("the workdir of an Electric run." if electric else "a masked language model.")
        )
    if stored.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise UserError(
            f"{stored.name} and {model.name} have different tokenizers, so one cannot read what "
            "the other samples. Give a pair that was trained together, or no --init-generator."
        )
    log.info(f"The generator comes from {stored.name}.")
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
    shared = wanted.embeddings != "separate"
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
