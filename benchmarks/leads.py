"""Published ideas as objectives, for `learning.py --set objective.name=NAME` to try."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp

from rtd_jax.models.heads import LMHeadInputs
from rtd_jax.nn.layers import gather
from rtd_jax.nn.randomness import split, uniform
from rtd_jax.objectives.masking import Masked
from rtd_jax.objectives.rtd import ReplacedTokenDetection


@dataclass(frozen=True, eq=False)
class FallingRate(ReplacedTokenDetection):
    """The selection rate falls to half of its setting, as in GPT-BERT (arXiv 2410.24159)."""

    share: jax.Array | float = 1.0

    def __call__(self, params, batch, keys, counts, step):
        share = 1.0 if step is None else 1 - step / self.config.train.steps / 2
        counts = counts | {"selected_count": counts["selected_count"] * share}
        now = replace(self, share=share)
        return ReplacedTokenDetection.__call__(now, params, batch, keys, counts, step)

    def _mask(self, batch, key):
        tokens, _, positions, used = super()._mask(batch, key)
        used &= jnp.arange(used.shape[1]) < jnp.round(self.share * used.sum(1, keepdims=True))
        rows = jnp.arange(len(tokens))[:, None]
        selected = jnp.zeros(tokens.shape, bool).at[rows, positions].set(used)
        return Masked(jnp.where(selected, tokens, batch.tokens), selected, positions, used)


class Guesser(nn.Module):
    width: int

    @nn.compact
    def __call__(self, ends, offsets):
        hidden = nn.Dense(self.width)(ends) + nn.Embed(13, self.width)(offsets)
        return nn.LayerNorm()(nn.Dense(self.width)(nn.gelu(hidden)))


@dataclass(frozen=True, eq=False)
class BoundaryWindow(ReplacedTokenDetection):
    """Guesses each selected token from the states at the ends of a window of 3 to 12 around it.

    This is ModernELECTRA's loss (arXiv 2611.31495), at its weight beside that of detection. It
    needs the correction loss, whose output layer it shares. A window may cross into the next piece.
    """

    seen: list | None = None  # gets the discriminator's states

    def init(self, key):
        spec = self.networks.encoder
        example = jnp.zeros((1, 2 * spec.width)), jnp.zeros(1, int)
        return super().init(key) | {"window": Guesser(spec.embedding_width).init(key, *example)}

    def __call__(self, params, batch, keys, counts, step):
        now = replace(self, seen=[])
        output = ReplacedTokenDetection.__call__(now, params, batch, keys, counts, step)
        [hidden], masked = now.seen, output.intermediates.masked
        places, last = masked.positions, hidden.shape[1] - 1
        first, second = (uniform(key, places.shape) for key in split(keys, 6)[4:])
        size = 3 + (10 * first).astype(int)
        left = 1 + ((size - 2) * second).astype(int)
        ends = [gather(hidden, jnp.clip(places - left + x, 0, last)) for x in (0, size - 1)]
        guesser = Guesser(self.networks.encoder.embedding_width)
        states = guesser.apply(params["window"], jnp.concatenate(ends, -1), left)
        correction = self.model.bind({"params": params}).discriminator.correct(ends[0])
        guesses = LMHeadInputs(states, correction.table, correction.bias)
        loss, _ = self._token_loss(guesses, gather(batch.tokens, places), masked, step)
        weight = 0.003 * self.config.objective.discriminator_weight
        return output._replace(loss=output.loss + weight * loss / counts["selected_count"])

    def _correction(self, model, hidden, *others):
        self.seen.append(hidden)
        return super()._correction(model, hidden, *others)


LEADS = {"falling_rate": FallingRate, "boundary_window": BoundaryWindow}
