"""Fresh weights for attention heads that find where else a token occurs in its text.

Comparing two sentences needs such a head, and a short run does not find one by itself. Keys that
copy the queries are not enough, since each token then attends mostly to itself. So the channels
that rotary positions turn fastest are copied with the opposite sign. At the token's own position
they cancel the slow channels. A few positions away they are out of phase and add up to about
nothing, which leaves the slow channels' match.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.specs import NetworkSpec

_REPEAT_LOGIT = 5.0  # what a repeat gains over other tokens, on average


def with_repeat_heads(key: Array, kernel: Array, spec: NetworkSpec) -> Array:
    """Redraws the first heads of a [D, 3 D] kernel of queries, keys and values."""
    heads, channels = spec.repeat_heads, spec.width // spec.heads
    slowness = np.tile(np.linspace(0, 1, channels // 2, endpoint=False), 2)
    fast, slow = slowness < 1 / 4, slowness > 1 / 3
    shares = fast / fast.sum() + slow / slow.sum()
    deviations = np.sqrt(shares * _REPEAT_LOGIT * channels**0.5 / spec.width)

    queries = jax.random.normal(key, (spec.width, heads, channels)) * deviations
    pair = jnp.stack([queries, jnp.where(fast, -queries, queries)], axis=1)
    by_head = kernel.reshape(spec.width, 3, spec.heads, channels)
    return by_head.at[:, :2, :heads].set(pair).reshape(kernel.shape)
