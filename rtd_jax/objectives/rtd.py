"""Replaced Token Detection: the seven steps from a batch of text to a loss."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from rtd_jax.batch import Batch, Params
from rtd_jax.nn.heads import Guesses
from rtd_jax.nn.networks import gather
from rtd_jax.nn.pair import RTD
from rtd_jax.objectives.corruption import label_replacements
from rtd_jax.objectives.guessing import Sampling
from rtd_jax.objectives.losses import binary_cross_entropy, combine, entropy, masked_sum, mean
from rtd_jax.objectives.masking import Masked
from rtd_jax.objectives.pretext import Detection, Pretext, Steps
from rtd_jax.training.objective import Outcome, Sums


class ReplacedTokenDetection(Pretext):
    generator_count = "selected_count"  # what the generator's summed loss is divided by

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> Outcome:
        model, key = self.model.bind({"params": params}), self._keys(keys, step)
        generator, discriminator = model.generator, model.discriminator
        tokens, segments, types, _ = batch

        # 1. Masking.
        masked = self._mask(batch, key.mask)
        originals = gather(tokens, masked.positions)

        # 2. Generator forward pass, with logits at the selected positions only.
        def guess(dropout_key: Array | None) -> Guesses:
            hidden = generator.encode(masked.tokens, segments, types, dropout_key)
            return generator.guess(gather(hidden, masked.positions))

        guesses = guess(key.generator)

        # 3. Sampling, in the pass over the logits that gives their loss. It passes no gradient.
        sampling = self._sampling(key.sample, originals, step)
        generator_loss, verdicts = self._judge(guesses, originals, masked, sampling)
        if self.config.sample_without_dropout and key.generator is not None:
            _, second = self._judge(guess(None), originals, masked, sampling)
            verdicts = verdicts._replace(samples=second.samples)
        corrupted = masked.fill(tokens, verdicts.samples)

        # 4. Label creation.
        replaced = label_replacements(tokens, corrupted)

        # 5. Discriminator forward pass. The segments are those of the clean text.
        hidden = discriminator.encode(corrupted, segments, types, key.discriminator)
        logits = discriminator.detect(hidden)

        # 6. Discriminator loss, at every real token.
        losses = binary_cross_entropy(logits, replaced)

        # 7. Combined loss.
        steps = Steps(masked, guesses, verdicts, Detection(corrupted, replaced, logits, losses))
        sums = {"generator_loss": generator_loss} | self._tallies(steps, batch)
        sums |= self._correction(model, hidden, originals, masked)
        return Outcome(self._losses(sums | counts)["loss"], sums, steps)

    def init(self, key: Array) -> Params:
        def use_every_layer(model: RTD, tokens: Array) -> None:
            model(tokens)
            if self.config.correction_weight:
                model.discriminator.correct(model.discriminator.encode(tokens))

        return dict(self.model.init(key, jnp.zeros((1, 1), int), method=use_every_layer)["params"])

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

    def _sampling(self, keys: Array, originals: Array, step: Array | None) -> Sampling:
        """The temperature falls exponentially to its setting, at which evaluation samples."""
        config = self.config
        temperature = None if config.temperature == 1 else jnp.float32(config.temperature)
        if config.start_temperature is not None and step is not None:
            excess = config.start_temperature - config.temperature
            temperature = config.temperature + excess * jnp.exp(-step / config.temperature_steps)
        return Sampling(keys, temperature, originals if config.disallow_correct else None)

    def _correction(self, model: RTD, hidden: Array, originals: Array, masked: Masked) -> Sums:
        """If it is asked to, the discriminator also guesses the original tokens."""
        if not self.config.correction_weight:
            return {}
        corrections = model.discriminator.correct(gather(hidden, masked.positions))
        return {"correction_loss": self._judge(corrections, originals, masked)[0]}

    def _tallies(self, steps: Steps, batch: Batch) -> Sums:
        masked, _, verdicts, detection = steps
        assert detection is not None
        real = batch.segments > 0
        flagged = real & (detection.logits > 0)
        flags = {
            "real": real,
            "special": real & jnp.isin(batch.tokens, jnp.array(self.vocabulary.special_ids)),
            "selected": masked.used,
            "right": verdicts.right & masked.used,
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
            self.config.discriminator_weight,
        )
        losses = {"loss": total, "generator_loss": generator, "discriminator_loss": discriminator}
        if self.config.correction_weight:
            losses["correction_loss"] = mean(sums["correction_loss"], sums["selected_count"])
            losses["loss"] = total + self.config.correction_weight * losses["correction_loss"]
        return losses
