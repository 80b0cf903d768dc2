"""What a pre-training objective must say of itself, and the steps that all of them share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from rtd_jax.checkpoints.workdir import encoder_among
from rtd_jax.config.combinations import require_defaults
from rtd_jax.config.settings import OptimizerConfig, PretrainConfig, Sharing
from rtd_jax.data.batch import Batch, Params, Vocabulary
from rtd_jax.models.heads import LMHeadInputs
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.models.stored import StoredModel, TrainedNetwork
from rtd_jax.models.vocabulary import map_token_rows
from rtd_jax.nn.layers import ComputeOptions
from rtd_jax.nn.randomness import split
from rtd_jax.objectives.losses import loss_counts
from rtd_jax.objectives.masking import Masked, mask_tokens
from rtd_jax.objectives.sampled_softmax import draw_shortlist, sampled_cross_entropy
from rtd_jax.objectives.token_loss import Sampling, TokenOutputs, chunked_cross_entropy
from rtd_jax.training.objective import LossOutput, Sums


class Networks(NamedTuple):
    """What an objective trains, as its workdir records it."""

    specs: dict[str, NetworkSpec]
    embeddings: Sharing = "shared"

    @property
    def encoder(self) -> NetworkSpec:
        return encoder_among(self.specs)

    @property
    def max_positions(self) -> int:
        return min(spec.max_positions for spec in self.specs.values())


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


class Intermediates(NamedTuple):
    """What each step made. `rtd trace` shows these, so it cannot drift from training."""

    masked: Masked
    guesses: LMHeadInputs
    outputs: TokenOutputs
    detection: Detection | None = None


@dataclass(frozen=True, eq=False)
class PretrainObjective(ABC):
    """An `Objective` of the training step, whose intermediates are `Intermediates`."""

    method: ClassVar[str]  # for the model card, which goes on "with rtd_jax"
    gives_energies: ClassVar[bool] = False  # in place of logits, from its detection head
    whole_batch: ClassVar[bool] = False

    config: PretrainConfig
    networks: Networks
    vocabulary: Vocabulary
    compute: ComputeOptions = ComputeOptions()

    @classmethod
    def check(cls, config: PretrainConfig) -> None:
        """Refuses settings that would have no effect, or a wrong one."""
        refuse = partial(require_defaults, config)
        if config.objective.selection != "spans":
            refuse("objective.selection", ["objective.span_words"], "that is for spans")
        if config.objective.start_temperature is None:
            refuse("objective.start_temperature", ["objective.temperature_steps"], "nothing falls")
        if config.optimizer.schedule != "wsd":
            refuse("optimizer.schedule", ["optimizer.decay_share"], "that is for wsd")

    @classmethod
    @abstractmethod
    def from_scratch(cls, config: PretrainConfig, encoder: NetworkSpec) -> Networks:
        """The networks that train this encoder."""

    @classmethod
    @abstractmethod
    def from_pretrained(
        cls, config: PretrainConfig, model: StoredModel | None, generator: StoredModel | None
    ) -> tuple[Networks, Params]:
        """The same for `--init` and `--init-generator`, with the weights that they supply."""

    @abstractmethod
    def init(self, key: Array) -> Params: ...

    @abstractmethod
    def __call__(
        self, params: Params, batch: Batch, keys: Array, counts: Sums, step: Array | None
    ) -> LossOutput: ...

    @abstractmethod
    def summarize(self, sums: Mapping[str, float]) -> dict[str, float]: ...

    @abstractmethod
    def trained_networks(self, params: Params) -> tuple[TrainedNetwork, TrainedNetwork | None]:
        """The encoder that the run is for, and any generator, each able to stand alone."""

    @abstractmethod
    def flops_per_row(self) -> float:
        """In a step's matrix products, counting the backward pass as twice the forward.

        Work that is only repeated, as under remat, does not count, nor does the optimizer's.
        """

    def optimizer_groups(self) -> dict[str, OptimizerConfig | None]:
        """Top-level parts of the parameters with their own settings. None freezes a part."""
        return {}

    def detect(self, params: Params, tokens: Array, segments: Array) -> Array:
        """The detection head's outputs, [B, T], if the intermediates have a `Detection`."""
        raise NotImplementedError

    def count(self, batch: Batch, keys: Array) -> Sums:
        return self._counts(self._mask(batch, self._keys(keys, None).mask), batch.segments > 0)

    def _counts(self, masked: Masked, real: Array) -> Sums:
        selected, tokens = loss_counts(masked.used, real, self.config.objective.reduction)
        return {"selected_count": selected, "token_count": tokens}

    def _keys(self, keys: Array, step: Array | None) -> Keys:
        mask, sample, generator, discriminator = split(keys, 4)
        if step is None:
            return Keys(mask, sample, None, None)
        frozen = self.config.generator.kind == "frozen"
        return Keys(mask, sample, None if frozen else generator, discriminator)

    @jax.named_scope("masking")
    def _mask(self, batch: Batch, key: Array) -> Masked:
        return mask_tokens(
            key,
            batch.tokens,
            mask_id=self.vocabulary.mask_id,
            special_ids=self.vocabulary.special_ids,
            real=batch.segments > 0,
            rate=self.config.objective.selection_rate,
            mask_share=self.config.objective.mask_share,
            selection=self.config.objective.selection,
            continuing_ids=self.vocabulary.continuing_ids,
            span_words=self.config.objective.span_words,
        )

    def _token_loss(
        self,
        guesses: LMHeadInputs,
        originals: Array,
        masked: Masked,
        step: Array | None,
        sampling: Sampling | None = None,
    ) -> tuple[Array, TokenOutputs]:
        """The summed loss of guesses at the selected positions, and the outputs at each."""
        usual = math.ceil(self.config.objective.selection_rate * masked.tokens.shape[1])
        limit, dtype = self.compute.logits_at_once, self.compute.product_dtype
        guesses = LMHeadInputs(
            guesses.states.astype(dtype), guesses.table.astype(dtype), guesses.bias
        )
        if (size := self.config.objective.softmax_size) and step is not None:
            frequencies = self.vocabulary.frequencies or np.ones(self.vocabulary.size)
            key = jax.random.fold_in(jax.random.key(0), step)
            shortlist = draw_shortlist(key, np.array(frequencies), size)
            return sampled_cross_entropy(guesses, originals, masked.used, sampling, shortlist)
        return chunked_cross_entropy(
            guesses, originals, masked.used, sampling, logits_at_once=limit, usual_slots=usual
        )

    def _with_priors(self, head: Params) -> Params:
        """A fresh output layer starts at the tokens' frequencies, where those are known.

        Otherwise a loaded encoder would first be bent to learn them.
        """
        if not any(frequencies := np.array(self.vocabulary.frequencies)):
            return head
        logs = np.log(frequencies / frequencies.mean() + 1e-3)
        return head | {"bias": head["bias"].at[: len(logs)].set(logs)}

    def _language_model_flops(self, spec: NetworkSpec, *, encodes: bool = True) -> int:
        """Of one forward pass that guesses at the selected positions."""
        length = self.config.train.sequence_length
        selected = max(1, round(self.config.objective.selection_rate * length))
        tokens = self.config.objective.softmax_size or spec.vocab_size
        each = spec.embedding_width * (spec.width + tokens)
        if spec.head == "linear_mlm":
            each = spec.width * tokens
        return 2 * (encodes * spec.multiplications(length) + selected * each)


def continued(
    network: TrainedNetwork, stored: StoredModel, config: PretrainConfig
) -> TrainedNetwork:
    """A network with the recipe's dropout, and without tokens that its tokenizer lacks."""
    spec = network.spec.for_pretraining().with_head(network.spec.head)
    spec = spec.with_dropout(config.model.dropout, config.model.attention_dropout)
    spec = replace(spec, vocab_size=stored.tokenizer.vocabulary.size)
    params = {name: part for name, part in network.params.items() if name != "pooler"}
    return TrainedNetwork(spec, map_token_rows(lambda rows: rows[: spec.table_rows], params))
