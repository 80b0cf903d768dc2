"""The generator and discriminator that `--init` and `--init-generator` make of stored models."""

import logging
from dataclasses import dataclass, replace

import jax
import numpy as np

from rtd_jax.config.settings import PretrainConfig, Sharing
from rtd_jax.data.batch import Params
from rtd_jax.errors import UserError
from rtd_jax.models.catalog import encoder_spec
from rtd_jax.models.heads import LM_HEADS
from rtd_jax.models.spec import Head, NetworkSpec
from rtd_jax.models.stored import StoredModel, TrainedNetwork
from rtd_jax.objectives.objective import continued
from rtd_jax.objectives.pair import PairSpec, with_generator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmStart:
    config: PretrainConfig
    head: Head  # of a fresh generator
    gives_energies: bool

    def from_models(
        self, model: StoredModel | None, generator: StoredModel | None
    ) -> tuple[PairSpec, Params]:
        """The networks to train, and those of their weights that do not start fresh.

        The weights are laid out as `RTD`'s are. Only a frozen generator needs no `model`.
        """
        config, kind = self.config, self.config.generator.kind
        if generator and kind not in ("trained", "frozen"):
            raise UserError(
                f"A run with generator.kind={kind} has no use for --init-generator. Leave it out."
            )
        if model is None:
            assert generator
            start = self._given_generator(generator, generator)
            spec = encoder_spec(config.model, start.spec.vocab_size).with_head("rtd")
            return PairSpec(start.spec, spec, "separate", kind), {"generator": start.params}

        source = continued(model.network, model, config)
        spec = source.spec.with_head("rtd")
        params = {
            "embeddings": source.params["embeddings"],
            "discriminator": self._discriminator_params(source, model),
        }
        if kind == "tied":  # the generator holds the one encoder
            params["generator"] = {"encoder": params["discriminator"].pop("encoder")}
            if source.spec.head == self.head == "mlm":
                params["generator"]["head"] = source.params["head"]
        if kind in ("tied", "uniform"):
            return with_generator(spec, config.generator, self.head), params

        if generator or kind == "frozen" or (model.generator and self._suits(model.generator)):
            start = self._given_generator(generator or model, model)
        elif self._suits(source):
            start = self._lower_layers(source)
        else:
            pair = self._with_fresh_generator(spec)
            if pair.embeddings == "gdes":
                params["generator"] = {"embeddings": source.params["embeddings"]}
            return pair, _as_residuals(pair, params)

        pair = PairSpec(start.spec, spec, self._sharing(source, start), kind)
        log.info(f"The embeddings of the two networks are {pair.embeddings}.")
        params["generator"] = dict(start.params)
        if pair.embeddings == "shared":
            del params["generator"]["embeddings"]
        return pair, _as_residuals(pair, params)

    def _suits(self, generator: TrainedNetwork) -> bool:
        """Whether it guesses tokens as this objective needs: by two towers, or from masks."""
        head = generator.spec.head
        return head in LM_HEADS and (head == "cloze") == (self.head == "cloze")

    def _discriminator_params(self, source: TrainedNetwork, model: StoredModel) -> Params:
        params = {"encoder": source.params["encoder"]}
        if source.spec.head == "rtd" and bool(model.metadata.electric_rate) == self.gives_energies:
            params["head"] = source.params["head"]
            log.info(f"The discriminator continues from {model.name}.")
        else:
            log.info(f"The discriminator is the encoder of {model.name}, with a fresh RTD head.")
        if self.config.objective.correction_weight:
            trained = model.run.params.get("discriminator", {}) if model.run else {}
            if "correction" in trained:
                params["correction"] = trained["correction"]
            elif source.spec.head == "mlm":  # the same layers, trained for the same job
                params["correction"] = source.params["head"]
        return params

    def _given_generator(self, stored: StoredModel, model: StoredModel) -> TrainedNetwork:
        network = stored.generator or stored.network
        if not self._suits(network):
            towers = self.head == "cloze"
            raise UserError(
                f"{stored.name} cannot be the generator: it has no layer that guesses tokens as "
                "this objective needs. Give --init-generator "
                + ("the workdir of an Electric run." if towers else "a masked language model.")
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

    def _with_fresh_generator(self, spec: NetworkSpec) -> PairSpec:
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
        return with_generator(spec, scaled, self.head)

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
        config = self.config.generator
        wanted = "separate" if config.kind == "frozen" else config.embeddings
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


def _as_residuals(pair: PairSpec, params: Params) -> Params:
    """Under GDES, the discriminator holds only what its tables add to the generator's."""
    if pair.embeddings != "gdes":
        return params
    ours, base = params["embeddings"], params["generator"]["embeddings"]
    residuals = {name: ours[name] - base[name] for name in ours.keys() - {"norm"}}
    return params | {"embeddings": ours | residuals}
