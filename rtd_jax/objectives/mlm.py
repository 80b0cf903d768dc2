"""Masked language modelling: RTD's first two steps, with the generator as the encoder to keep."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from rtd_jax.batch import Batch, Params
from rtd_jax.nn.networks import gather
from rtd_jax.objectives.losses import mean
from rtd_jax.objectives.pretext import Pretext, Steps
from rtd_jax.training.objective import Outcome, Sums


class MaskedLanguageModelling(Pretext):
    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> Outcome:
        network, key = self.model.bind({"params": params}).generator, self._keys(keys, step)
        masked = self._mask(batch, key.mask)
        hidden = network.encode(masked.tokens, batch.segments, batch.types, key.generator)
        guesses = network.guess(gather(hidden, masked.positions))
        loss, verdicts = self._judge(guesses, gather(batch.tokens, masked.positions), masked)
        sums = self._counts(masked, batch.segments > 0) | {
            "generator_loss": loss,
            "selected": masked.used.sum(dtype=jnp.float32),
            "right": (verdicts.right & masked.used).sum(dtype=jnp.float32),
        }
        return Outcome(mean(loss, counts["selected_count"]), sums, Steps(masked, guesses, verdicts))

    def init(self, key: Array) -> Params:
        tokens = jnp.zeros((1, 1), int)
        return dict(self.model.init(key, method=lambda model: model.generator(tokens))["params"])

    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]:
        loss = float(mean(sums["generator_loss"], sums["selected_count"]))
        accuracy = float(mean(sums["right"], sums["selected"]))
        return {"loss": loss, "generator_loss": loss, "generator_accuracy": accuracy}
