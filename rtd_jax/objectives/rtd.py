"""Replaced Token Detection: the seven steps from a batch of text to a loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.batch import Batch, Params, Vocabulary
from rtd_jax.config import ObjectiveConfig
from rtd_jax.nn.heads import Guesses
from rtd_jax.nn.networks import RTD, gather
from rtd_jax.nn.randomness import split
from rtd_jax.objectives.corruption import (
    Masked,
    label_replacements,
    map_used_slots,
    mask_tokens,
    sample_replacements,
)
from rtd_jax.objectives.losses import (
    binary_cross_entropy,
    combine,
    cross_entropy,
    entropy,
    loss_counts,
    masked_sum,
    mean,
)
from rtd_jax.training.objective import Outcome, Sums


class Steps(NamedTuple):
    """What each step made. `rtd trace` shows these, so it cannot drift from training."""

    masked: Masked
    guesses: Guesses
    generator_losses: Array  # [B, K]
    samples: Array  # [B, K]
    corrupted: Array  # [B, T]
    replaced: Array  # [B, T]
    logits: Array  # [B, T]; positive means replaced
    discriminator_losses: Array  # [B, T]


@dataclass(frozen=True)
class ReplacedTokenDetection:
    model: RTD
    config: ObjectiveConfig
    vocabulary: Vocabulary

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, *, train: bool
    ) -> Outcome:
        config, model = self.config, self.model.bind({"params": params})
        generator, discriminator = model.generator, model.discriminator
        tokens, segments, types, _ = batch
        mask_key, sample_key, *dropout_keys = split(keys, 4)
        generator_key, discriminator_key = dropout_keys if train else (None, None)

        # 1. Masking.
        masked = self._mask(batch, mask_key)
        originals = gather(tokens, masked.positions)

        # 2. Generator forward pass, with logits at the selected positions only.
        def guess(dropout_key: Array | None) -> Guesses:
            hidden = generator.encode(masked.tokens, segments, types, dropout_key)
            return generator.guess(gather(hidden, masked.positions))

        guesses = guess(generator_key)
        generator_losses, right = self._judge(guesses, originals, masked)

        # 3. Sampling. No gradient passes through the sample.
        source = guess(None) if train and config.sample_without_dropout else guesses
        samples = self._sample(source, originals, masked, sample_key)
        corrupted = masked.fill(tokens, samples)

        # 4. Label creation.
        replaced = label_replacements(tokens, corrupted)

        # 5. Discriminator forward pass. The segments are those of the clean text.
        hidden = discriminator.encode(corrupted, segments, types, discriminator_key)
        logits = discriminator.detect(hidden)

        # 6. Discriminator loss, at every real token.
        losses = binary_cross_entropy(logits, replaced)

        # 7. Combined loss.
        steps = Steps(
            masked, guesses, generator_losses, samples, corrupted, replaced, logits, losses
        )
        sums = self._sums(steps, right, batch)
        if config.correction_weight:
            corrections = discriminator.correct(gather(hidden, masked.positions))
            correction_losses, _ = self._judge(corrections, originals, masked)
            sums["correction_loss"] = masked_sum(correction_losses, masked.used)
        return Outcome(self._losses(sums | counts)["loss"], sums, steps)

    def init(self, key: Array) -> Params:
        def use_every_layer(model: RTD, tokens: Array) -> None:
            model(tokens)
            if self.config.correction_weight:
                model.discriminator.correct(model.discriminator.encode(tokens))

        return dict(self.model.init(key, jnp.zeros((1, 1), int), method=use_every_layer)["params"])

    def count(self, batch: Batch, keys: Array) -> Sums:
        masked = self._mask(batch, split(keys, 4)[0])
        return self._counts(masked, real=batch.segments > 0)

    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]:
        def ratio(top: str, bottom: str) -> float:
            return mean(sums[top], sums[bottom])

        share = ratio("replaced", "real")
        return {name: float(loss) for name, loss in self._losses(sums).items()} | {
            # The best that a discriminator can do by giving every token one probability.
            "constant_guess_loss": entropy(share) * ratio("real", "discriminator_count"),
            "generator_accuracy": ratio("right", "selected"),
            "share_replaced": share,
            "share_special": ratio("special", "real"),
            "precision": ratio("caught", "flagged"),
            "recall": ratio("caught", "replaced"),
        }

    @jax.named_scope("masking")
    def _mask(self, batch: Batch, key: Array) -> Masked:
        return mask_tokens(
            key,
            batch.tokens,
            mask_id=self.vocabulary.mask_id,
            special_ids=self.vocabulary.special_ids,
            real=batch.segments > 0,
            rate=self.config.selection_rate,
            mask_share=self.config.mask_share,
            selection=self.config.selection,
        )

    def _usual_slots(self, masked: Masked) -> int:
        return math.ceil(self.config.selection_rate * masked.tokens.shape[1])

    @jax.named_scope("token_loss")
    def _judge(self, guesses: Guesses, originals: Array, masked: Masked) -> tuple[Array, Array]:
        """The loss in each slot, and whether the likeliest token is the original."""

        def judge(states: Array, originals: Array) -> tuple[Array, Array]:
            logits = guesses.logits(states)
            chosen = jnp.take_along_axis(logits, originals[..., None], axis=-1)[..., 0]
            return cross_entropy(logits, originals), chosen >= logits.max(-1)

        width = self._usual_slots(masked)
        return map_used_slots(judge, masked.used, width, guesses.states, originals)

    @jax.named_scope("sampling")
    def _sample(self, guesses: Guesses, originals: Array, masked: Masked, key: Array) -> Array:
        def sample(states: Array, originals: Array, keys: Array) -> Array:
            return sample_replacements(
                keys,
                guesses.logits(states),
                temperature=self.config.temperature,
                forbidden=originals if self.config.disallow_correct else None,
            )

        keys, width = split(key, originals.shape[1]).T, self._usual_slots(masked)
        return map_used_slots(sample, masked.used, width, guesses.states, originals, keys)

    def _counts(self, masked: Masked, real: Array) -> Sums:
        generator, discriminator = loss_counts(masked.used, real, self.config.reduction)
        return {"generator_count": generator, "discriminator_count": discriminator}

    def _sums(self, steps: Steps, right: Array, batch: Batch) -> Sums:
        real = batch.segments > 0
        used, flagged = steps.masked.used, real & (steps.logits > 0)
        tallies = {
            "real": real,
            "special": real & jnp.isin(batch.tokens, jnp.array(self.vocabulary.special_ids)),
            "selected": used,
            "right": right & used,
            "replaced": steps.replaced,
            "flagged": flagged,
            "caught": flagged & steps.replaced,
        }
        return {
            "generator_loss": masked_sum(steps.generator_losses, used),
            "discriminator_loss": masked_sum(steps.discriminator_losses, real),
            **self._counts(steps.masked, real),
            **{name: flags.sum(dtype=jnp.float32) for name, flags in tallies.items()},
        }

    def _losses(self, sums: Mapping[str, Array | float]) -> Sums:
        """Works on the step's arrays and on the host's totals alike."""
        total, generator, discriminator = combine(
            sums["generator_loss"],
            sums["discriminator_loss"],
            sums["generator_count"],
            sums["discriminator_count"],
            self.config.discriminator_weight,
        )
        losses = {"loss": total, "generator_loss": generator, "discriminator_loss": discriminator}
        if self.config.correction_weight:
            losses["correction_loss"] = mean(sums["correction_loss"], sums["generator_count"])
            losses["loss"] = total + self.config.correction_weight * losses["correction_loss"]
        return losses
