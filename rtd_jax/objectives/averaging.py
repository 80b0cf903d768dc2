"""The model of a run is its weights averaged with those that it started from (arXiv 2109.01903).

That gives back most of what it forgot, and little of what it learned. Training never sees it.
"""

import math

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from rtd_jax.config.settings import PretrainConfig
from rtd_jax.data.batch import Params
from rtd_jax.data.tokenizer import Tokenizer

# A longer run goes further, and the way back may lead through bad weights. So it goes back no
# further than a run of this length, taking distance to grow with the root of the steps.
_FULL_SHARE_STEPS = 10_000


def start_of(weights: Params, old: Tokenizer, new: Tokenizer) -> Params:
    """The reference to average with. A new token has nothing to go back to."""
    had = old.backend.get_vocab()
    known = [new.token(id) in had for id in range(new.vocabulary.size)]
    return {"weights": weights, "known": np.array(known, np.float32)}


def averaged(params: Params, config: PretrainConfig) -> Params:
    """`params` come with their references. Those that started fresh stay as they are."""
    if not config.objective.start_share:
        return params
    share = config.objective.start_share * min(1, math.sqrt(_FULL_SHARE_STEPS / config.train.steps))
    start, now = params["references"]["start"], flatten_dict(params)
    for path, then in flatten_dict(start["weights"]).items():
        back = share * (then - now[path])
        if path[-1] == "tokens":  # a spare row beyond the vocabulary is never read
            back *= start["known"].take(np.arange(len(back)), mode="clip")[:, None]
        now[path] = now[path] + back
    return unflatten_dict(now)
