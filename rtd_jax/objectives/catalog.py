"""The pre-training objectives by name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rtd_jax.config.settings import PretrainConfig
from rtd_jax.data.batch import Vocabulary
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import choose
from rtd_jax.models.catalog import encoder_spec
from rtd_jax.objectives.electric import Electric
from rtd_jax.objectives.mlm import MaskedLanguageModelling
from rtd_jax.objectives.objective import Networks, PretrainObjective
from rtd_jax.objectives.rtd import ReplacedTokenDetection

OBJECTIVES: dict[str, type[PretrainObjective]] = {
    "rtd": ReplacedTokenDetection,
    "mlm": MaskedLanguageModelling,
    "electric": Electric,
}


def objective_class(config: PretrainConfig) -> type[PretrainObjective]:
    return choose("objective.name", config.objective.name, OBJECTIVES)


def fresh_networks(config: PretrainConfig, vocab_size: int) -> Networks:
    """The networks that a recipe describes."""
    objective = objective_class(config)
    objective.check(config)
    return objective.from_scratch(config, encoder_spec(config.model, vocab_size))


def vocabulary_for(
    config: PretrainConfig, tokenizer: Tokenizer, corpora: Sequence[Corpus] = ()
) -> Vocabulary:
    """With what the objective needs to know of words, and of the text that it trains on."""
    by_words = config.objective.selection in ("words", "spans")
    vocabulary = tokenizer.vocabulary_with_words() if by_words else tokenizer.vocabulary
    if not corpora or not config.objective.softmax_size:
        return vocabulary
    weights = config.data.weights or [len(corpus.train) for corpus in corpora]
    mixed = np.zeros(vocabulary.size)
    for weight, corpus in zip(weights, corpora, strict=False):  # their number is checked later
        mixed += weight * corpus.train.frequencies(vocabulary.size)
    mixed[list(vocabulary.special_ids)] = 0  # which are never selected
    return replace(vocabulary, frequencies=tuple(mixed.tolist()))
