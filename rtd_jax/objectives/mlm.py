"""Masked language modelling: one network guesses the masked tokens, and is the encoder to keep."""

from collections.abc import Mapping

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rtd_jax.config.combinations import GENERATOR_OPTIMIZER, SAMPLING, require_defaults
from rtd_jax.config.settings import PretrainConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.errors import UserError
from rtd_jax.models.network import Embeddings, Network
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.models.stored import StoredModel, TrainedNetwork
from rtd_jax.nn.layers import ComputeOptions, gather
from rtd_jax.objectives.losses import mean
from rtd_jax.objectives.objective import Intermediates, Networks, PretrainObjective, continued
from rtd_jax.training.objective import LossOutput, Sums


class LanguageModel(nn.Module):
    """Its parameters lie where an RTD generator's do."""

    spec: NetworkSpec
    compute: ComputeOptions

    def setup(self) -> None:
        self.embeddings = Embeddings(self.spec)
        self.generator = Network(self.spec, self.compute, lambda: self.embeddings)

    def __call__(self, tokens: Array) -> Array:
        return self.generator(tokens)


class MaskedLanguageModelling(PretrainObjective):
    method = "Pre-trained by masked language modelling"

    @property
    def model(self) -> LanguageModel:
        return LanguageModel(self.networks.encoder, self.compute)

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> LossOutput:
        network, key = self.model.bind({"params": params}).generator, self._keys(keys, step)
        masked = self._mask(batch, key.mask)
        hidden = network.encode(masked.tokens, batch.segments, batch.types, key.generator)
        guesses = network.guess(gather(hidden, masked.positions))
        originals = gather(batch.tokens, masked.positions)
        loss, outputs = self._token_loss(guesses, originals, masked, step)
        sums = self._counts(masked, batch.segments > 0) | {
            "generator_loss": loss,
            "selected": masked.used.sum(dtype=jnp.float32),
            "right": (outputs.right & masked.used).sum(dtype=jnp.float32),
        }
        return LossOutput(
            mean(loss, counts["selected_count"]), sums, Intermediates(masked, guesses, outputs)
        )

    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]:
        loss = float(mean(sums["generator_loss"], sums["selected_count"]))
        accuracy = float(mean(sums["right"], sums["selected"]))
        return {"loss": loss, "generator_loss": loss, "generator_accuracy": accuracy}

    @classmethod
    def check(cls, config: PretrainConfig) -> None:
        keys = ["generator.kind", "generator.embeddings", "generator.output", *GENERATOR_OPTIMIZER]
        keys += [*SAMPLING, "objective.correction_weight"]
        require_defaults(
            config, "objective.name", keys, "it trains one network, and samples nothing"
        )
        super().check(config)

    @classmethod
    def from_scratch(cls, config: PretrainConfig, encoder: NetworkSpec) -> Networks:
        return Networks({"generator": encoder.with_head("mlm")})

    @classmethod
    def from_pretrained(
        cls, config: PretrainConfig, model: StoredModel | None, generator: StoredModel | None
    ) -> tuple[Networks, Params]:
        if generator or not model:
            raise UserError(
                "A run with objective.name=mlm has no use for --init-generator. Leave it out."
            )
        source = continued(model.network, model, config)
        parts = ["encoder", "head"] if source.spec.head == "mlm" else ["encoder"]
        own = {name: source.params[name] for name in parts}
        params = {"embeddings": source.params["embeddings"], "generator": own}
        return cls.from_scratch(config, source.spec), params

    def init(self, key: Array) -> Params:
        params = dict(self.model.init(key, jnp.zeros((1, 1), int))["params"])
        params["generator"]["head"] = self._with_priors(params["generator"]["head"])
        return params

    def trained_networks(self, params: Params) -> tuple[TrainedNetwork, None]:
        own = {"embeddings": params["embeddings"]} | params["generator"]
        return TrainedNetwork(self.networks.encoder, own), None

    def flops_per_row(self) -> float:
        return 3 * self._language_model_flops(self.networks.encoder)
