"""A softmax over a sample of the vocabulary, which costs the same however large that is.

Each step draws one shortlist for all rows. A token's chance to be on it grows with its frequency in
the corpus, and its weight in the softmax's sum is divided by that chance, so the sum is right on
average (Jean and colleagues, arXiv 1412.2007). A token that the corpus lacks is never drawn, and
so keeps the embedding that it came with.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.models.heads import LMHeadInputs
from rtd_jax.objectives.losses import masked_sum
from rtd_jax.objectives.sampling import sample_replacements
from rtd_jax.objectives.token_loss import Sampling, TokenOutputs

_CERTAIN = 2**16  # chances are whole multiples of one in this, so that their sums are exact


class Shortlist(NamedTuple):
    ids: Array  # [N]; the first place is kept for each position's original token
    log_chances: Array  # [N]


def draw_shortlist(key: Array, frequencies: np.ndarray, size: int) -> Shortlist:
    """By systematic sampling: the chances lie end to end, and a comb is laid over them."""
    chances = _chances(frequencies, size - 1)
    ends = np.cumsum(chances, dtype=np.int32)
    teeth = jax.random.randint(key, (), 0, _CERTAIN) + _CERTAIN * jnp.arange(-1, size - 1)
    ids = jnp.minimum(jnp.searchsorted(ends, teeth, side="right"), len(ends) - 1)
    logs = jnp.log(jnp.asarray(chances)[ids] / _CERTAIN)
    return Shortlist(ids, jnp.where((teeth >= 0) & (teeth < ends[-1]), logs, jnp.inf))


def _chances(frequencies: np.ndarray, draws: int) -> np.ndarray:
    """In proportion to the frequencies' 3/4 power, as in word2vec, but none above certainty."""
    weights, used = frequencies**0.75, np.count_nonzero(frequencies)
    if used <= draws:
        return np.where(frequencies > 0, _CERTAIN, 0)
    ranked = np.sort(weights)[::-1]
    scales = (draws - np.arange(draws)) / np.cumsum(ranked[::-1])[::-1][:draws]
    scale = scales[np.argmax(scales * ranked[:draws] <= 1)]
    return (np.minimum(scale * weights, 1) * _CERTAIN).astype(np.int64)


@jax.named_scope("token_loss")
def sampled_cross_entropy(
    guesses: LMHeadInputs,
    originals: Array,
    used: Array,
    sampling: Sampling | None,
    shortlist: Shortlist,
) -> tuple[Array, TokenOutputs]:
    """As `chunked_cross_entropy`, among each original token and the shortlist."""
    (states, table, bias), ids = guesses, shortlist.ids
    own = (states * table[originals]).sum(-1, dtype=jnp.float32) + bias[originals]
    others = LMHeadInputs(states, table[ids], bias[ids] - shortlist.log_chances).logits()
    others = jnp.where(ids == originals[..., None], -jnp.inf, others)
    rival = jax.lax.stop_gradient(others.max(-1))
    top = jax.lax.stop_gradient(jnp.maximum(rival, own))
    log_total = top + jnp.log(jnp.exp(others - top[..., None]).sum(-1) + jnp.exp(own - top))
    losses = log_total - own

    samples, sample_losses = originals, losses
    if sampling:
        logits = jnp.where(jnp.arange(len(ids)) == 0, own[..., None], others)
        tempered = logits
        if sampling.temperature is not None:  # which the correction for chance must escape
            chances = jnp.nan_to_num(shortlist.log_chances, posinf=0)
            tempered = (logits + chances) / sampling.temperature - chances
        forbidden = None if sampling.forbidden is None else jnp.zeros_like(originals)
        places = sample_replacements(sampling.keys, tempered, forbidden=forbidden)
        samples = jnp.where(places == 0, originals, ids[places])
        sample_losses = log_total - jnp.take_along_axis(logits, places[..., None], -1)[..., 0]
    outputs = TokenOutputs(losses, own > rival, samples, sample_losses)
    return masked_sum(losses, used), jax.lax.stop_gradient(outputs)
