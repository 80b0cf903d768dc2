"""A trained model as it is held in memory, whether it came from a workdir or from transformers."""

import hashlib
from dataclasses import dataclass

import jax
import numpy as np

from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.checkpoints.metrics import MetricsLine
from rtd_jax.checkpoints.workdir import RunRecord
from rtd_jax.config.settings import Dtype
from rtd_jax.data.batch import Params
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.models.spec import NetworkSpec


@dataclass(frozen=True)
class TrainedNetwork:
    """A network's description and its float32 weights, laid out as `Network` builds them."""

    spec: NetworkSpec
    params: Params


@dataclass(frozen=True)
class StoredRun:
    """The run that a model came from, up to the checkpoint that was loaded."""

    record: RunRecord
    networks: dict[str, NetworkSpec]
    step: int
    metrics: list[MetricsLine]
    params: Params  # all that the run trains, as its objective lays them out


@dataclass(frozen=True)
class StoredModel:
    name: str
    tokenizer: Tokenizer
    metadata: Metadata
    network: TrainedNetwork  # the discriminator, or whatever else the model is
    generator: TrainedNetwork | None = None  # only a pre-training workdir has both
    run: StoredRun | None = None  # None for a Hugging Face model
    dtype: Dtype = "float32"  # in which it scores, embeds and predicts


def fingerprint(params: Params) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()[:32]
