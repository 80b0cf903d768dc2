"""The RTD objective of a stored model, for evaluating and tracing it."""

import logging
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from rtd_jax.batch import Params
from rtd_jax.config import ObjectiveConfig, PretrainConfig
from rtd_jax.errors import UserError
from rtd_jax.nn.networks import RTD
from rtd_jax.objectives.rtd import ReplacedTokenDetection
from rtd_jax.recipes import freeze
from rtd_jax.specs import PairSpec
from rtd_jax.workflows.loading import Stored

log = logging.getLogger(__name__)


class StoredPair(NamedTuple):
    objective: ReplacedTokenDetection
    params: Params
    length: int  # of the rows that it was trained on, as far as we know


def stored_pair(stored: Stored) -> StoredPair:
    vocabulary, spec = stored.tokenizer.vocabulary, stored.network.spec
    if spec.head != "rtd":
        raise UserError(
            f"{stored.name} has no head that detects replaced tokens (its head is {spec.head!r}). "
            "Give a pre-training workdir or a discriminator. `rtd pretrain --init` trains one."
        )
    if stored.run:
        recipe = freeze(stored.run.record.config, PretrainConfig)
        objective = ReplacedTokenDetection(
            RTD(stored.run.record.pair), recipe.objective, vocabulary
        )
        return StoredPair(objective, stored.run.params, recipe.train.sequence_length)

    log.warning(f"{stored.name} comes without a generator, so replacements are drawn uniformly.")
    # A generator with no layers and zero weights gives every token the same logit.
    generator = replace(spec, head="linear_mlm", vocab_size=vocabulary.size, layers=0)
    pair = PairSpec(generator, spec, shared_embeddings=False)
    objective = ReplacedTokenDetection(RTD(pair), ObjectiveConfig(), vocabulary)
    shapes = jax.eval_shape(objective.init, jax.random.key(0))["generator"]
    params = {
        "embeddings": stored.network.params["embeddings"],
        "discriminator": {name: stored.network.params[name] for name in ("encoder", "head")},
        "generator": jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes),
    }
    return StoredPair(objective, params, min(spec.max_positions, 128))
