"""The objective and trainer of a pair of networks: from a recipe, or from a stored model."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

from rtd_jax.batch import Params, Vocabulary
from rtd_jax.config import ObjectiveConfig, OptimizerConfig, PretrainConfig
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.nn.pair import RTD
from rtd_jax.objectives.catalog import make_objective
from rtd_jax.objectives.pretext import Pretext
from rtd_jax.recipes import freeze
from rtd_jax.specs import PairSpec
from rtd_jax.training.parallel import Layout
from rtd_jax.training.trainer import Trainer, largest_divisor
from rtd_jax.workflows.hardware import compute_for, with_hardware
from rtd_jax.workflows.loading import Stored

log = logging.getLogger(__name__)


def make_trainer(
    recipe: PretrainConfig, pair: PairSpec, vocabulary: Vocabulary, layout: Layout | None = None
) -> Trainer:
    """The step that `pretrain` runs, on all of this machine's devices or on those of `layout`."""
    length = recipe.train.sequence_length
    hardware = with_hardware(recipe, pair.discriminator, length).hardware
    trained = [pair.discriminator, pair.generator]
    if pair.kind == "frozen":
        trained[1] = replace(pair.generator, attention_dropout=0)
    # Calls then end where something is due, and one program serves the whole run.
    periods = (recipe.log, recipe.evaluation, recipe.checkpoint)
    period = math.gcd(*(each.every_steps for each in periods))
    return Trainer(
        make_objective(
            RTD(pair, compute_for(hardware, trained, length)), recipe.objective, vocabulary
        ),
        recipe.optimizer,
        layout or Layout(recipe.parallel.mode),
        steps=recipe.train.steps,
        rows=recipe.train.batch_size,
        microbatch_size=hardware.microbatch_size,
        steps_per_call=largest_divisor(period, hardware.steps_per_call or 1),
        apart=generator_apart(recipe, pair),
    )


def generator_apart(recipe: PretrainConfig, pair: PairSpec) -> dict[str, OptimizerConfig | None]:
    """How the generator is optimised, if not together with the discriminator."""
    if pair.kind == "frozen":
        return {"generator": None}
    own = {
        key: value for key, value in vars(recipe.generator.optimizer).items() if value is not None
    }
    return (
        {"generator": replace(recipe.optimizer, **own)} if own or pair.embeddings == "gdes" else {}
    )


def vocabulary_for(objective: ObjectiveConfig, tokenizer: Tokenizer) -> Vocabulary:
    by_words = objective.selection in ("words", "spans")
    return tokenizer.vocabulary_with_words() if by_words else tokenizer.vocabulary


def require_positions(pair: PairSpec, length: int) -> None:
    if length > pair.max_positions:
        network = "model" if length > pair.discriminator.max_positions else "generator"
        raise UserError(
            f"train.sequence_length is {length}, but there are only {pair.max_positions} "
            f"positions. Lower it or, when training from scratch, raise {network}.max_positions."
        )


class StoredPair(NamedTuple):
    objective: Pretext
    params: Params
    length: int  # of the rows that it was trained on, as far as we know


def stored_pair(stored: Stored) -> StoredPair:
    """For evaluating and tracing a model."""
    spec, params = stored.network.spec, stored.network.params
    if stored.run and stored.run.record.kind == "pretrain":
        recipe = freeze(stored.run.record.config, PretrainConfig)
        vocabulary = vocabulary_for(recipe.objective, stored.tokenizer)
        objective = make_objective(RTD(stored.run.record.pair), recipe.objective, vocabulary)
        return StoredPair(objective, stored.run.params, recipe.train.sequence_length)

    vocabulary = stored.tokenizer.vocabulary
    if spec.head == "mlm":
        pair, config = PairSpec(spec, spec, "shared", "alone"), ObjectiveConfig("mlm")
    elif spec.head == "rtd":
        log.warning(
            f"{stored.name} comes without a generator, so replacements are drawn uniformly."
        )
        pair = PairSpec(replace(spec, vocab_size=vocabulary.size), spec, "shared", "uniform")
        rate = stored.electric_rate
        config = ObjectiveConfig("electric", selection_rate=rate) if rate else ObjectiveConfig()
    else:
        raise UserError(
            f"{stored.name} has no head that detects replaced tokens (its head is {spec.head!r}). "
            "Give a pre-training workdir, a discriminator or a masked language model. "
            "`rtd pretrain --init` trains one."
        )
    holder = "generator" if spec.head == "mlm" else "discriminator"
    params = {
        "embeddings": params["embeddings"],
        holder: {part: params[part] for part in ("encoder", "head")},
    }
    return StoredPair(
        make_objective(RTD(pair), config, vocabulary), params, min(spec.max_positions, 128)
    )
