"""Replaced Token Detection: the seven steps from a batch of text to a loss."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from rtd_jax.config.combinations import GENERATOR_OPTIMIZER, TEMPERATURES, require_defaults
from rtd_jax.config.settings import OptimizerConfig, PretrainConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.models.heads import LMHeadInputs
from rtd_jax.models.spec import Head, NetworkSpec
from rtd_jax.models.stored import StoredModel, TrainedNetwork
from rtd_jax.nn.layers import gather
from rtd_jax.objectives.losses import binary_cross_entropy, combine, entropy, masked_sum, mean
from rtd_jax.objectives.masking import Masked
from rtd_jax.objectives.networks import RTD, Generator
from rtd_jax.objectives.objective import Detection, Intermediates, Networks, PretrainObjective
from rtd_jax.objectives.pair import PairSpec, discriminator_params, generator_params, with_generator
from rtd_jax.objectives.sampling import label_replacements
from rtd_jax.objectives.token_loss import Sampling
from rtd_jax.objectives.warm_start import WarmStart
from rtd_jax.training.objective import LossOutput, Sums


class ReplacedTokenDetection(PretrainObjective):
    method = "Pre-trained by Replaced Token Detection"
    generator_class: ClassVar[type[Generator]] = Generator
    generator_count = "selected_count"  # what the generator's summed loss is divided by

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> LossOutput:
        model, key = self.model.bind({"params": params}), self._keys(keys, step)
        generator, discriminator = model.generator, model.discriminator
        tokens, segments, types, _ = batch

        # 1. Masking.
        masked = self._mask(batch, key.mask)
        originals = gather(tokens, masked.positions)

        # 2. Generator forward pass, with logits at the selected positions only.
        def guess(dropout_key: Array | None) -> LMHeadInputs:
            hidden = generator.encode(masked.tokens, segments, types, dropout_key)
            return generator.guess(gather(hidden, masked.positions))

        guesses = guess(key.generator)

        # 3. Sampling, in the pass over the logits that gives their loss. It passes no gradient.
        sampling = self._sampling(key.sample, originals, step)
        generator_loss, outputs = self._token_loss(guesses, originals, masked, step, sampling)
        if self.config.objective.sample_without_dropout and key.generator is not None:
            _, second = self._token_loss(guess(None), originals, masked, step, sampling)
            outputs = outputs._replace(samples=second.samples)
        corrupted = masked.fill(tokens, outputs.samples)

        # 4. Label creation.
        replaced = label_replacements(tokens, corrupted)

        # 5. Discriminator forward pass. The segments are those of the clean text.
        hidden = discriminator.encode(corrupted, segments, types, key.discriminator)
        logits = discriminator.detect(hidden, segments)

        # 6. Discriminator loss, at every real token.
        losses = binary_cross_entropy(logits, replaced)

        # 7. Combined loss.
        intermediates = Intermediates(
            masked, guesses, outputs, Detection(corrupted, replaced, logits, losses)
        )
        sums = {"generator_loss": generator_loss} | self._tallies(intermediates, batch)
        sums |= self._correction(model, hidden, originals, masked, step)
        return LossOutput(self._losses(sums | counts)["loss"], sums, intermediates)

    @property
    def pair(self) -> PairSpec:
        generator, discriminator = self.networks.specs["generator"], self.networks.encoder
        return PairSpec(
            generator, discriminator, self.networks.embeddings, self.config.generator.kind
        )

    @property
    def model(self) -> RTD:
        return RTD(self.pair, self.compute, self.generator_class)

    @classmethod
    def check(cls, config: PretrainConfig) -> None:
        wanted, refuse = config.generator, partial(require_defaults, config, "generator.kind")
        if wanted.kind == "tied":
            sizes = ("layers", "width", "heads", "feed_forward_width", "max_positions")
            keys = [
                f"generator.{n}" for n in sizes if getattr(wanted, n) != getattr(config.model, n)
            ]
            refuse([*keys, "generator.embeddings", *GENERATOR_OPTIMIZER], "both are one network")
        if wanted.kind == "frozen":
            keys = GENERATOR_OPTIMIZER + ["generator.embeddings"] * (wanted.embeddings == "gdes")
            refuse(keys, "such a generator is not trained")
        if wanted.kind == "uniform":
            keys = ["generator.embeddings", "generator.output", *GENERATOR_OPTIMIZER, *TEMPERATURES]
            refuse(keys, "it has no weights, and finds all tokens equally likely")
        super().check(config)

    @classmethod
    def generator_head(cls, config: PretrainConfig) -> Head:
        return "mlm" if config.generator.output == "tied" else "linear_mlm"

    @classmethod
    def from_scratch(cls, config: PretrainConfig, encoder: NetworkSpec) -> Networks:
        head = cls.generator_head(config)
        return with_generator(encoder.with_head("rtd"), config.generator, head).networks

    @classmethod
    def from_pretrained(
        cls, config: PretrainConfig, model: StoredModel | None, generator: StoredModel | None
    ) -> tuple[Networks, Params]:
        start = WarmStart(config, cls.generator_head(config), cls.gives_energies)
        pair, params = start.from_models(model, generator)
        return pair.networks, params

    def init(self, key: Array) -> Params:
        def use_every_layer(model: RTD, tokens: Array) -> None:
            model(tokens)
            if self.config.objective.correction_weight:
                model.discriminator.correct(model.discriminator.encode(tokens))

        params = dict(
            self.model.init(key, jnp.zeros((1, 1), int), method=use_every_layer)["params"]
        )
        if head := params["discriminator"].get("correction"):
            params["discriminator"]["correction"] = self._with_priors(head)
        return params

    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]:
        def ratio(top: str, bottom: str) -> float:
            return mean(sums[top], sums[bottom])

        share = ratio("replaced", "real")
        return {name: float(loss) for name, loss in self._losses(sums).items()} | {
            # The best that a discriminator can do by giving every token one probability.
            "constant_guess_loss": entropy(share) * ratio("real", "token_count"),
            "generator_accuracy": ratio("right", "selected"),
            "share_replaced": share,
            "share_special": ratio("special", "real"),
            "precision": ratio("caught", "flagged"),
            "recall": ratio("caught", "replaced"),
        }

    def detect(self, params: Params, tokens: Array, segments: Array) -> Array:
        return self.model.bind({"params": params}).discriminator(tokens, segments)

    def trained_networks(self, params: Params) -> tuple[TrainedNetwork, TrainedNetwork | None]:
        pair = self.pair
        discriminator = TrainedNetwork(pair.discriminator, discriminator_params(pair, params))
        if pair.kind == "uniform":
            return discriminator, None
        return discriminator, TrainedNetwork(pair.generator, generator_params(pair, params))

    def optimizer_groups(self) -> dict[str, OptimizerConfig | None]:
        if self.pair.kind == "frozen":
            return {"generator": None}
        own = {key: x for key, x in vars(self.config.generator.optimizer).items() if x is not None}
        apart = own or self.pair.embeddings == "gdes"  # under which each network is clipped alone
        return {"generator": replace(self.config.optimizer, **own)} if apart else {}

    def flops_per_row(self) -> float:
        spec, objective = self.pair.discriminator, self.config.objective
        length = self.config.train.sequence_length
        discriminator = 2 * (spec.multiplications(length) + length * spec.width**2)
        if objective.correction_weight:
            discriminator += self._language_model_flops(spec, encodes=False)
        passes = {"uniform": 0, "frozen": 1}.get(
            self.pair.kind, 3 + objective.sample_without_dropout
        )
        return 3 * discriminator + passes * self._generator_flops()

    def _generator_flops(self) -> int:
        return self._language_model_flops(self.pair.generator)

    def _sampling(self, keys: Array, originals: Array, step: Array | None) -> Sampling:
        """The temperature falls exponentially to its setting, at which evaluation samples."""
        config = self.config.objective
        temperature = None if config.temperature == 1 else jnp.float32(config.temperature)
        if config.start_temperature is not None and step is not None:
            excess = config.start_temperature - config.temperature
            temperature = config.temperature + excess * jnp.exp(-step / config.temperature_steps)
        return Sampling(keys, temperature, originals if config.disallow_correct else None)

    def _correction(
        self, model: RTD, hidden: Array, originals: Array, masked: Masked, step: Array | None
    ) -> Sums:
        """If it is asked to, the discriminator also guesses the original tokens."""
        if not self.config.objective.correction_weight:
            return {}
        corrections = model.discriminator.correct(gather(hidden, masked.positions))
        return {"correction_loss": self._token_loss(corrections, originals, masked, step)[0]}

    def _tallies(self, intermediates: Intermediates, batch: Batch) -> Sums:
        masked, _, outputs, detection = intermediates
        assert detection is not None
        real = batch.segments > 0
        flagged = real & (detection.logits > 0)
        flags = {
            "real": real,
            "special": real & jnp.isin(batch.tokens, jnp.array(self.vocabulary.special_ids)),
            "selected": masked.used,
            "right": outputs.right & masked.used,
            "replaced": detection.replaced,
            "flagged": flagged,
            "caught": flagged & detection.replaced,
        }
        return {
            "discriminator_loss": masked_sum(detection.losses, real),
            **self._counts(masked, real),
            **{name: each.sum(dtype=jnp.float32) for name, each in flags.items()},
        }

    def _losses(self, sums: Mapping[str, Array | float]) -> Sums:
        """Works on the step's arrays and on the host's totals alike."""
        total, generator, discriminator = combine(
            sums["generator_loss"],
            sums["discriminator_loss"],
            sums[self.generator_count],
            sums["token_count"],
            self.config.objective.discriminator_weight,
        )
        losses = {"loss": total, "generator_loss": generator, "discriminator_loss": discriminator}
        if self.config.objective.correction_weight:
            losses["correction_loss"] = mean(sums["correction_loss"], sums["selected_count"])
            losses["loss"] = (
                total + self.config.objective.correction_weight * losses["correction_loss"]
            )
        return losses
