"""The generator and discriminator that `--init` and `--init-generator` make of stored models."""

import logging
from dataclasses import dataclass, replace

import jax
import numpy as np

from rtd_jax.config.settings import PretrainConfig, Sharing
from rtd_jax.data.batch import Params
from rtd_jax.errors import UserError
from rtd_jax.models.catalog import encoder_spec
from rtd_jax.models.spec import Head, NetworkSpec
from rtd_jax.models.stored import StoredModel, TrainedNetwork
from rtd_jax.objectives.generators import generator_kind
from rtd_jax.objectives.objective import Networks, continued

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmStart:
    config: PretrainConfig
    heads: tuple[Head, ...]  # that a generator may have, of which a fresh one gets the first
    keeps_head: bool  # a detection head of the model's would mean what this objective's does

    def from_models(
        self, model: StoredModel | None, generator: StoredModel | None
    ) -> tuple[Networks, Params]:
        """The networks to train, and those of their weights that do not start fresh.

        The weights are laid out as a `Pair`'s are. Only a frozen generator needs no `model`.
        """
        config, kind = self.config, generator_kind(self.config)
        if generator and not kind.stands_apart:
            raise UserError(
                f"A run with generator.kind={config.generator.kind} has no use for "
                "--init-generator. Leave it out."
            )
        if model is None:
            assert generator
            start = self._given_generator(generator, generator)
            spec = encoder_spec(config.model, start.spec.vocab_size).with_head("rtd")
            return _paired(start.spec, spec, "separate", {"generator": start.params})

        source = continued(model.network, model, config)
        spec = source.spec.with_head("rtd")
        params = {
            "embeddings": source.params["embeddings"],
            "discriminator": self._discriminator_params(source, model),
        }
        if kind.lends_encoder:
            params["generator"] = {"encoder": params["discriminator"].pop("encoder")}
            if source.spec.head == self.heads[0] == "mlm":
                params["generator"]["head"] = source.params["head"]
        if not kind.stands_apart:
            return _paired(spec.with_head(self.heads[0]), spec, "shared", params)

        if generator or kind.must_be_given or self._suits(model.generator):
            start = self._given_generator(generator or model, model)
        elif self._suits(source):
            start = self._lower_layers(source)
        else:
            sharing = kind.sharing(config.generator)
            if sharing == "gdes":
                params["generator"] = {"embeddings": source.params["embeddings"]}
            return _paired(self._fresh_generator(spec), spec, sharing, params)

        sharing = self._sharing(source, start)
        log.info(f"The embeddings of the two networks are {sharing}.")
        params["generator"] = dict(start.params)
        if sharing == "shared":
            del params["generator"]["embeddings"]
        return _paired(start.spec, spec, sharing, params)

    def _suits(self, generator: TrainedNetwork | None) -> bool:
        return generator is not None and generator.spec.head in self.heads

    def _discriminator_params(self, source: TrainedNetwork, model: StoredModel) -> Params:
        params = {"encoder": source.params["encoder"]}
        if source.spec.head == "rtd" and self.keeps_head:
            params["head"] = source.params["head"]
            log.info(f"The discriminator continues from {model.name}.")
        else:
            log.info(f"The discriminator is the encoder of {model.name}, with a fresh RTD head.")
        if self.config.objective.correction_weight:
            if model.correction:
                params["correction"] = model.correction
            elif source.spec.head == "mlm":  # the same layers, trained for the same job
                params["correction"] = source.params["head"]
        return params

    def _given_generator(self, stored: StoredModel, model: StoredModel) -> TrainedNetwork:
        network = stored.generator or stored.network
        if not self._suits(network):
            name = self.config.objective.name
            source = "a masked language model" if "mlm" in self.heads else f"a run of {name}"
            raise UserError(
                f"{stored.name} cannot be the generator: it has no layer that guesses tokens as "
                f"this objective needs. Give --init-generator {source}."
            )
        if stored.tokenizer.fingerprint != model.tokenizer.fingerprint:
            raise UserError(
                f"{stored.name} and {model.name} have different tokenizers, so one cannot read "
                "what the other samples. Give a pair that was trained together, or no "
                "--init-generator."
            )
        log.info(f"The generator comes from {stored.name}.")
        return continued(network, stored, self.config)

    def _lower_layers(self, source: TrainedNetwork) -> TrainedNetwork:
        """A generator cut from a masked language model.

        A fresh one would begin by sampling noise, and the whole model would double a step's cost.
        """
        layers = self._depth_at_full_width(source.spec)
        log.info(
            f"The generator is a copy of its lowest {layers} of {source.spec.layers} layers and "
            "its output layer. To use all of them, give the same model as --init-generator."
        )
        dropped = {f"block_{layer}" for layer in range(layers, source.spec.layers)}
        encoder = {name: x for name, x in source.params["encoder"].items() if name not in dropped}
        return TrainedNetwork(
            source.spec.as_generator(layers), source.params | {"encoder": encoder}
        )

    def _fresh_generator(self, spec: NetworkSpec) -> NetworkSpec:
        """The recipe's generator, scaled from the recipe's discriminator to this one."""
        wanted = self.config.generator
        depth_share, width_share = self._generator_shares()
        if width_share == 1 or not spec.has_projection:  # which sharing at another width needs
            layers, width, heads = self._depth_at_full_width(spec), spec.width, spec.heads
        else:
            layers = max(1, round(spec.layers * depth_share))
            heads = max(1, round(spec.heads * width_share))
            width = heads * max(1, round(spec.width * width_share / heads))
        scaled = replace(
            wanted,
            layers=layers,
            width=width,
            heads=heads,
            feed_forward_width=None,
            max_positions=wanted.max_positions if wanted.embeddings == "separate" else None,
        )
        log.info(f"The generator starts fresh, with {layers} layers of width {width}.")
        return generator_kind(self.config).spec(spec, scaled, self.heads[0])

    def _generator_shares(self) -> tuple[float, float]:
        """The depth and width of the recipe's generator, as shares of its discriminator's."""
        model, wanted = self.config.model, self.config.generator
        layers, width = wanted.layers or model.layers, wanted.width or model.width
        return layers / model.layers, width / model.width

    def _depth_at_full_width(self, spec: NetworkSpec) -> int:
        """A generator that cannot be narrower is shallower by the same share."""
        depth_share, width_share = self._generator_shares()
        return min(spec.layers, max(1, round(spec.layers * depth_share * width_share)))

    def _sharing(self, source: TrainedNetwork, generator: TrainedNetwork) -> Sharing:
        """Networks that were not trained with one set of embeddings keep their own."""
        wanted = generator_kind(self.config).sharing(self.config.generator)
        ours, theirs = source.params["embeddings"], generator.params["embeddings"]
        alike = jax.tree.map(np.shape, ours) == jax.tree.map(np.shape, theirs)
        if wanted == "gdes" and not alike:
            raise UserError(
                "generator.embeddings=gdes needs a generator whose tables have the shapes of the "
                "discriminator's. Give another, or set generator.embeddings=separate."
            )
        if wanted != "shared":
            return wanted
        alike = alike and source.spec.norm_epsilon == generator.spec.norm_epsilon
        same = alike and jax.tree.all(jax.tree.map(np.array_equal, ours, theirs))
        return "shared" if same else "separate"


def _paired(
    generator: NetworkSpec, discriminator: NetworkSpec, sharing: Sharing, params: Params
) -> tuple[Networks, Params]:
    """Under GDES, the discriminator holds only what its tables add to the generator's."""
    if sharing == "gdes":
        ours, base = params["embeddings"], params["generator"]["embeddings"]
        residuals = {name: ours[name] - base[name] for name in ours.keys() - {"norm"}}
        params = params | {"embeddings": ours | residuals}
    return Networks({"generator": generator, "discriminator": discriminator}, sharing), params
