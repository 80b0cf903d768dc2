"""What the pre-training objectives share: a pair of networks, masking, and guessing tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array

from rtd_jax.batch import Batch, Params, Vocabulary
from rtd_jax.config import ObjectiveConfig
from rtd_jax.nn.heads import Guesses
from rtd_jax.nn.pair import RTD
from rtd_jax.nn.randomness import split
from rtd_jax.objectives.guessing import Sampling, Verdicts, judge
from rtd_jax.objectives.losses import loss_counts
from rtd_jax.objectives.masking import Masked, mask_tokens
from rtd_jax.training.objective import Outcome, Sums


class Keys(NamedTuple):
    """Each has one key for each row. Those for dropout are None in evaluation."""

    mask: Array
    sample: Array
    generator: Array | None
    discriminator: Array | None


class Detection(NamedTuple):
    corrupted: Array  # [B, T]
    replaced: Array  # [B, T]
    logits: Array  # [B, T]; positive means replaced
    losses: Array  # [B, T]


class Steps(NamedTuple):
    """What each step made. `rtd trace` shows these, so it cannot drift from training."""

    masked: Masked
    guesses: Guesses
    verdicts: Verdicts
    detection: Detection | None = None


@dataclass(frozen=True)
class Pretext(ABC):
    """An `Objective` whose details are `Steps`."""

    model: RTD
    config: ObjectiveConfig
    vocabulary: Vocabulary

    @abstractmethod
    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> Outcome: ...

    @abstractmethod
    def init(self, key: Array) -> Params: ...

    @abstractmethod
    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]: ...

    def count(self, batch: Batch, keys: Array) -> Sums:
        return self._counts(self._mask(batch, self._keys(keys, None).mask), batch.segments > 0)

    def _counts(self, masked: Masked, real: Array) -> Sums:
        selected, tokens = loss_counts(masked.used, real, self.config.reduction)
        return {"selected_count": selected, "token_count": tokens}

    def _keys(self, keys: Array, step: Array | None) -> Keys:
        mask, sample, generator, discriminator = split(keys, 4)
        if step is None:
            return Keys(mask, sample, None, None)
        frozen = self.model.spec.kind == "frozen"
        return Keys(mask, sample, None if frozen else generator, discriminator)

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
            continuing_ids=self.vocabulary.continuing_ids,
            span_words=self.config.span_words,
        )

    def _judge(
        self, guesses: Guesses, originals: Array, masked: Masked, sampling: Sampling | None = None
    ) -> tuple[Array, Verdicts]:
        """The summed loss of guesses at the selected positions, and the verdict on each."""
        usual = math.ceil(self.config.selection_rate * masked.tokens.shape[1])
        limit, dtype = self.model.compute.logits_at_once, self.model.compute.product_dtype
        guesses = Guesses(guesses.states.astype(dtype), guesses.table.astype(dtype), guesses.bias)
        return judge(
            guesses, originals, masked.used, sampling, logits_at_once=limit, usual_slots=usual
        )
