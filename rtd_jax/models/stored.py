"""A trained model as it is held in memory, whether it came from a workdir or from transformers."""

import hashlib
import logging
from dataclasses import dataclass

import jax
import numpy as np

from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.checkpoints.metrics import MetricsLine
from rtd_jax.checkpoints.workdir import RunRecord
from rtd_jax.config.settings import Dtype
from rtd_jax.data.batch import Params
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.storage.folder import Location

log = logging.getLogger(__name__)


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
    latest: int | None = None  # the step that the run reached, if a checkpoint before it was loaded

    @property
    def shortfall(self) -> str | None:
        """How far the run got, unless that is known to be its end."""
        step, steps = self.latest or self.step, self.record.notes.steps
        if steps is None:
            return f"step {step:,}"
        return f"step {step:,} of {steps:,}" if step < steps else None


@dataclass(frozen=True, repr=False)
class StoredModel:
    name: str
    tokenizer: Tokenizer
    metadata: Metadata
    network: TrainedNetwork  # the discriminator, or whatever else the model is
    generator: TrainedNetwork | None = None  # only a pre-training workdir has both
    run: StoredRun | None = None  # None for a Hugging Face model
    correction: Params | None = None  # the head that a run's correction loss trained
    dtype: Dtype = "float32"  # in which it scores, embeds and predicts

    def require_exact(self) -> None:
        """Refuses to give vectors or predictions that would not be the model's own."""
        if obstacle := self.metadata.obstacle:
            raise UserError(
                f"{self.name} has {obstacle}, which rtd_jax does not compute, so its results would "
                "differ. Run it in the library that made it. Here it can be pre-trained further, "
                "or fine-tuned on any task but embedding."
            )

    def warn_of_length(self, length: int) -> None:
        if (trained := self.metadata.trained_positions) and length > trained:
            log.warning(
                f"{self.name} was trained on texts of up to {trained} tokens, and here it reads "
                f"{length}. It has learned nothing about the later positions. To keep within "
                f"them, fine-tune with --set train.sequence_length={trained}."
            )


class Loaded:
    """The base of `rtd_jax.Model`, by which any function here can take one."""

    _stored: StoredModel


ModelLike = Location | Loaded


def fingerprint(params: Params) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()[:32]
