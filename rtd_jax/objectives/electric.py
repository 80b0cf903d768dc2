"""Electric: the discriminator learns an energy for each token, by noise-contrastive estimation.

Its head's output is minus the log of the probability of a token in its context. So, unlike RTD's
logit, it does not depend on the generator, and its negated sum scores a text.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.batch import Batch, Params
from rtd_jax.nn.networks import gather
from rtd_jax.objectives.guessing import Sampling, judge
from rtd_jax.objectives.losses import binary_cross_entropy
from rtd_jax.objectives.pretext import Detection, Steps
from rtd_jax.objectives.rtd import ReplacedTokenDetection
from rtd_jax.training.objective import Outcome, Sums


def noise_odds(selection_rate: float) -> float:
    """The log odds that a position holds noise, before anything is read."""
    return math.log(selection_rate / (1 - selection_rate))


class Electric(ReplacedTokenDetection):
    generator_count = "token_count"

    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> Outcome:
        model, key = self.model.bind({"params": params}), self._keys(keys, step)
        generator, discriminator = model.generator, model.discriminator
        tokens, segments, types, _ = batch

        # Nothing is masked: the towers read the clean text, and guess at every position.
        masked = self._mask(batch, key.mask)._replace(tokens=tokens)
        guesses = generator.guess(generator.encode(tokens, segments, types, key.generator))
        limit = self.model.compute.logits_at_once
        generator_loss, verdicts = judge(
            guesses, tokens, segments > 0, Sampling(key.sample), logits_at_once=limit
        )

        # Every selected position is noise, even where the sample is the original.
        corrupted = jnp.where(masked.selected, verdicts.samples, tokens)
        log_q = -jnp.where(masked.selected, verdicts.sample_losses, verdicts.losses)

        hidden = discriminator.encode(corrupted, segments, types, key.discriminator)
        energies = discriminator.detect(hidden)
        logits = energies + jax.lax.stop_gradient(log_q) + noise_odds(self.config.selection_rate)
        losses = binary_cross_entropy(logits, masked.selected)

        steps = Steps(
            masked,
            guesses._replace(states=gather(guesses.states, masked.positions)),
            jax.tree.map(lambda x: gather(x, masked.positions), verdicts),
            Detection(corrupted, masked.selected, logits, losses),
        )
        sums = {"generator_loss": generator_loss} | self._tallies(steps, batch)
        sums |= self._correction(model, hidden, gather(tokens, masked.positions), masked)
        return Outcome(self._losses(sums | counts)["loss"], sums, steps)
