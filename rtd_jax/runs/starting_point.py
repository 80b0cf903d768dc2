"""Where pre-training starts: decided from the request for a new run, and read for a resumed one."""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.checkpoints.resuming import resumed_config
from rtd_jax.checkpoints.saving import read_references
from rtd_jax.checkpoints.workdir import RunRecord
from rtd_jax.config.parsing import update
from rtd_jax.config.request import Request
from rtd_jax.config.settings import PretrainConfig
from rtd_jax.data.batch import Params
from rtd_jax.data.contexts import Contexts
from rtd_jax.data.corpus import Corpus, is_corpus
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.inference.loading import load_model, stored_networks
from rtd_jax.models.catalog import spec_to_json
from rtd_jax.models.stored import ModelLike, StoredModel, TrainedNetwork, fingerprint
from rtd_jax.models.vocabulary import placed_by_context, with_tokenizer
from rtd_jax.objectives.averaging import start_of
from rtd_jax.objectives.catalog import fresh_networks, objective_class
from rtd_jax.objectives.generators import generator_kind
from rtd_jax.objectives.objective import Networks, continued
from rtd_jax.runs import budget
from rtd_jax.runs.corpora import new_corpora, resumed_corpora, training_batches
from rtd_jax.runs.run import Run

log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    """What `--data`, `--init` and `--init-generator` name."""

    sources: list[str]
    model: ModelLike | None
    generator: ModelLike | None


@dataclass(frozen=True)
class StartingPoint:
    recipe: PretrainConfig
    given: tuple[str, ...]
    corpora: list[Corpus]
    networks: Networks
    notes: Metadata
    references: Params
    weights: Params | None  # None from scratch, and once the run has a checkpoint of its own
    fingerprint: str  # of those weights
    awaits_timing: bool = False  # to turn its minutes into steps. All else is decided

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpora[0].tokenizer

    @property
    def record(self) -> RunRecord:
        inputs = {
            "tokenizer": self.tokenizer.fingerprint,
            "corpus": ", ".join(corpus.train.fingerprint for corpus in self.corpora),
            "init": self.fingerprint,
        }
        specs = {name: spec_to_json(spec) for name, spec in self.networks.specs.items()}
        notes = replace(self.notes, steps=self.recipe.train.steps)
        return RunRecord(self.recipe, specs, inputs, notes, self.given)


def new_start(run: Run, request: Request[PretrainConfig], inputs: Inputs) -> StartingPoint:
    # The settings, which follow from the model and the budget.
    model, generator = _load(request.config, inputs)
    first = model or generator
    if not first and generator_kind(request.config).must_be_given:
        raise UserError("generator.kind=frozen needs a masked language model as --init-generator.")
    recipe = budget.settled(_with_transfer(request, inputs), model, first)
    if model:  # now, not after the text has been prepared
        Networks({"model": model.network.spec}).require_positions(recipe.train.sequence_length)
    if model and _fills_masks(recipe, model) and "tokenizer.context_weight" not in request.given:
        recipe = update(recipe, {"tokenizer.context_weight": 0})

    # The text, and the networks, in the same tokens.
    recipe, corpora, comparison = new_corpora(run, recipe, inputs.sources, first)
    tokenizer = corpora[0].tokenizer
    model, generator = _in_tokens_of(corpora, recipe, model, generator)
    if model and recipe.train.steps == 0 and recipe.tokenizer.transfer != "trim":
        model = _without_task(model)
    networks, weights = _networks(recipe, tokenizer, model, generator)

    # What the workdir will say of them.
    own_corpus = corpora[0].train.folder.path == run.folder.path / "corpus"
    notes = replace(
        model.metadata if model else Metadata(trained_positions=1),
        given_tokenizer=bool(first or recipe.tokenizer.source or not own_corpus),
        init=model.name if model else None,
        init_generator=generator.name if generator else None,
        base_model=None,
        best_step=None,
        embeddings=networks.embeddings,
        vocabulary=comparison,
    )
    recipe = (
        _with_given_tokenizer(recipe, request.given, tokenizer) if notes.given_tokenizer else recipe
    )
    references = {}
    if recipe.train.steps != 0:
        networks.require_positions(length := recipe.train.sequence_length)
        objective = objective_class(recipe)(recipe, networks, tokenizer.vocabulary)
        references = objective.references(continued(model.network, model, recipe)) if model else {}
        if first and weights and recipe.objective.start_share:
            references["start"] = start_of(weights, first.tokenizer, tokenizer)
        notes = objective.annotated(notes.after_pretraining(length, networks.pooling))
    if model and "train.steps" not in request.given:
        recipe = budget.for_text(recipe, training_batches(recipe, corpora))
    digest, timed = fingerprint(weights) if weights else "none", bool(recipe.train.minutes)
    return StartingPoint(
        recipe, request.given, corpora, networks, notes, references, weights, digest, timed
    )


def resumed_start(
    run: Run, record: RunRecord, request: Request[PretrainConfig], inputs: Inputs
) -> StartingPoint:
    """It fetches no model, unless it is given other names, whose weights must then be the same."""
    recipe, notes = resumed_config(run.folder, record, request), record.notes
    corpora, digest = resumed_corpora(run, recipe, inputs.sources), record.inputs["init"]
    names = [str(x).rstrip("/") for x in (notes.init, notes.init_generator, *inputs[1:])]
    if any(inputs[1:]) and names[:2] != names[2:]:
        models = _in_tokens_of(corpora, recipe, *_load(recipe, inputs))
        digest = fingerprint(_networks(recipe, corpora[0].tokenizer, *models)[1] or {})
    given = tuple(dict.fromkeys(record.given + request.given[1:]))
    networks, references = stored_networks(run.folder, record), read_references(run.folder)
    return StartingPoint(recipe, given, corpora, networks, notes, references, None, digest)


def _load(recipe: PretrainConfig, inputs: Inputs) -> list[StoredModel | None]:
    wanted = generator_kind(recipe).stands_apart or recipe.train.steps == 0
    return [load_model(each, with_generator=wanted) if each else None for each in inputs[1:]]


def _in_tokens_of(
    corpora: list[Corpus],
    recipe: PretrainConfig,
    model: StoredModel | None,
    generator: StoredModel | None,
) -> tuple[StoredModel | None, StoredModel | None]:
    tokenizer, weight = corpora[0].tokenizer, recipe.tokenizer.context_weight
    moved, generator = (x and with_tokenizer(x, tokenizer) for x in (model, generator))
    if model and moved and moved is not model and weight and recipe.tokenizer.transfer != "trim":
        rows = np.concatenate([each.train.sample() for each in corpora])
        contexts = Contexts.of(rows, tokenizer.vocabulary.size)
        moved = placed_by_context(moved, model.tokenizer, contexts, weight)
    return moved, generator


def _fills_masks(recipe: PretrainConfig, model: StoredModel) -> bool:
    """Whether the result will. It would then guess a placed token far too often."""
    if recipe.train.steps == 0:
        return model.network.spec.head == "mlm"
    return recipe.objective.name == "mlm"


def _with_transfer(request: Request[PretrainConfig], inputs: Inputs) -> Request[PretrainConfig]:
    """What becomes of the model's vocabulary, where that is open and the text need not decide."""
    settings = request.config.tokenizer
    if not (inputs.model or inputs.generator) and settings.transfer != "keep":
        raise UserError(
            "This recipe adapts a released model: name one with --init MODEL. To train from "
            "scratch, use a recipe such as tiny, in which tokenizer.transfer is keep."
        )
    if not inputs.model and request.config.objective.start_share:
        raise UserError("objective.start_share needs a model to average with. Give --init.")
    if settings.transfer:
        return request
    if settings.source:
        implied = "replace"
    elif is_corpus(inputs.sources[0]):
        implied = "keep"
    elif "tokenizer.new_words" in request.given:
        implied = "extend"
    else:
        return request
    return replace(request, config=update(request.config, {"tokenizer.transfer": implied}))


def _without_task(model: StoredModel) -> StoredModel:
    """New tokens change what a model predicts, so it is no longer fit for its task."""
    spec, params, known = model.network.spec, model.network.params, model.metadata
    if spec.head in ("mlm", "rtd", "none"):
        return model
    body = {name: part for name, part in params.items() if name != "head"}
    known = replace(known, task=None, carried=known.carried.after_training())
    return replace(model, network=TrainedNetwork(spec.with_head("none"), body), metadata=known)


def _networks(
    recipe: PretrainConfig,
    tokenizer: Tokenizer,
    model: StoredModel | None,
    generator: StoredModel | None,
) -> tuple[Networks, Params | None]:
    if model and recipe.train.steps == 0:  # only its vocabulary changes, so it stays as it is
        other = generator and (generator.generator or generator.network)
        parts = {"transferred": model.network, "generator": other or model.generator}
        weights = {name: part.params for name, part in parts.items() if part}
        weights |= {"correction": model.correction} if model.correction else {}
        return Networks({name: part.spec for name, part in parts.items() if part}), weights
    if not (model or generator):
        return fresh_networks(recipe, tokenizer.vocabulary.size), None
    networks, weights = objective_class(recipe).from_pretrained(recipe, model, generator)
    if model and recipe.objective.vector_weight and not model.metadata.obstacle:
        networks = replace(networks, pooling=model.metadata.pooling)
    if model:
        for term in objective_class(recipe)(recipe, networks, tokenizer.vocabulary).terms:
            weights |= term.starting_weights(model.network)
    return networks, weights


def _with_given_tokenizer(
    recipe: PretrainConfig, given: tuple[str, ...], tokenizer: Tokenizer
) -> PretrainConfig:
    """The settings as they truly are, for the record."""
    asked, found = vars(recipe.tokenizer), vars(tokenizer.config)
    differing = [key for key in found if asked[key] != found[key] and f"tokenizer.{key}" in given]
    unmet = [f"tokenizer.{key}={asked[key]}" for key in differing]
    if unmet and recipe.tokenizer.transfer == "keep":
        log.warning(f"{' and '.join(unmet)}: no effect, since the tokenizer is {tokenizer.name}.")
    return replace(recipe, tokenizer=replace(recipe.tokenizer, **found))
