"""Where pre-training starts: its corpora and, with `--init`, a model fitted to their tokens."""

import logging
from typing import NamedTuple

import numpy as np

from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.checkpoints.workdir import RunRecord
from rtd_jax.config.settings import PretrainConfig
from rtd_jax.data import preparing, tokenizer_training, transfer
from rtd_jax.data.batch import Params
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.reading import ReadLog, read_documents
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.inference.loading import load_model, stored_networks
from rtd_jax.models.stored import StoredModel, fingerprint
from rtd_jax.models.vocabulary import with_tokenizer
from rtd_jax.objectives.catalog import fresh_networks, objective_class
from rtd_jax.objectives.objective import Networks
from rtd_jax.runs.prepare import (
    Loaded,
    load_tokenizer,
    open_corpora,
    prepare_for_run,
    require_tokenizer,
    stored_or_name,
)
from rtd_jax.runs.run import Run
from rtd_jax.storage.folder import Location
from rtd_jax.training import hosts

log = logging.getLogger(__name__)

_WORDS_SAMPLE = 50_000_000  # characters in which words are counted


class Models(NamedTuple):
    """What `--init` and `--init-generator` name."""

    model: StoredModel | None = None
    generator: StoredModel | None = None

    @property
    def first(self) -> StoredModel | None:
        return self.model or self.generator


class StartingPoint(NamedTuple):
    corpora: list[Corpus]
    networks: Networks
    weights: Params | None  # None from scratch, and once the run has a checkpoint of its own
    fingerprint: str
    notes: Metadata


def load_models(
    earlier: RunRecord | None, recipe: PretrainConfig, *given: Location | Loaded | None
) -> Models:
    """A resumed run fetches nothing, unless it is given other names, which must then be checked."""
    models = [stored_or_name(each) if each else None for each in given]
    if earlier:
        known = earlier.notes.init, earlier.notes.init_generator
        if [str(x).rstrip("/") for x in known] == [str(x).rstrip("/") for x in models]:
            return Models()
    samples = recipe.generator.kind in ("trained", "frozen")
    return Models(*(load_model(each, with_generator=samples) if each else None for each in models))


def starting_point(
    run: Run, recipe: PretrainConfig, sources: list[str], models: Models
) -> StartingPoint:
    earlier, first = run.earlier, models.first
    if not first and not earlier and recipe.generator.kind == "frozen":
        raise UserError("generator.kind=frozen needs a masked language model as --init-generator.")
    corpora, report = _corpora(run, recipe, sources, first)
    tokenizer = corpora[0].tokenizer
    if earlier and not first and (earlier.notes.init or earlier.notes.init_generator):
        networks = stored_networks(run.folder, earlier)
        return StartingPoint(corpora, networks, None, earlier.inputs["init"], earlier.notes)
    if not first:
        made_here = corpora[0].train.folder.path == run.folder.path / "corpus"
        made_here &= not recipe.tokenizer.source
        given = earlier.notes.given_tokenizer if earlier else not made_here
        notes = Metadata(given_tokenizer=given, trained_positions=1)
        networks = fresh_networks(recipe, tokenizer.vocabulary.size)
        return StartingPoint(corpora, networks, None, "none", notes)

    fitted = [x and (with_tokenizer(x, tokenizer) if _changes(recipe) else x) for x in models]
    networks, weights = objective_class(recipe).from_pretrained(recipe, *fitted)
    init, generator = (each.name if each else None for each in models)
    # A frozen generator alone leaves the encoder to start from scratch.
    known = models.model.metadata if models.model else Metadata(trained_positions=1)
    notes = Metadata(
        trained_positions=known.trained_positions,
        hub_name=known.hub_name,
        hub_commit=known.hub_commit,
        pooling=known.pooling,
        given_tokenizer=True,
        init=init,
        init_generator=generator,
        vocabulary=earlier.notes.vocabulary if earlier else report,
    )
    return StartingPoint(corpora, networks, weights, fingerprint(weights), notes)


def _changes(recipe: PretrainConfig) -> bool:
    return recipe.tokenizer.transfer != "keep"


def _corpora(
    run: Run, recipe: PretrainConfig, sources: list[str], model: StoredModel | None
) -> tuple[list[Corpus], dict[str, float] | None]:
    """The corpora and, if they were made for a model just now, how its tokenizer compares."""
    own = recipe.tokenizer.source
    if corpora := open_corpora(sources):
        tokenizer, owner = corpora[0].tokenizer, sources[0]
        if model and not _changes(recipe):
            tokenizer, owner = model.tokenizer, model.name
        elif own and not run.earlier:
            tokenizer, owner = load_tokenizer(own), own
        elif model and tokenizer.fingerprint == model.tokenizer.fingerprint:
            raise UserError(
                f"tokenizer.transfer is {recipe.tokenizer.transfer}, but {owner} is already cut "
                f"into the tokens of {model.name}. Give the text itself as --data."
            )
        require_tokenizer(corpora, sources, tokenizer, owner)
        log.info(
            f"Using the prepared corpus as it is, with its {tokenizer.vocabulary.size:,} "
            "kinds of token. Of the settings tokenizer.* and data.*, only data.weights applies."
        )
        return corpora, None

    def prepare() -> dict[str, float] | None:
        sample, tokenizer = [], None
        if run.earlier and run.folder.has("tokenizer/tokenizer_config.json"):
            tokenizer = load_tokenizer(str(run.folder))
        elif own:
            tokenizer = load_tokenizer(own)
        if model and not run.earlier:
            texts = (each.text for each in read_documents(sources, recipe.data, ReadLog()))
            sample = tokenizer_training.draw_sample(texts, _WORDS_SAMPLE)
        if model and not tokenizer:
            tokenizer = _transferred(model.tokenizer, sources, sample, recipe)
        prepare_for_run(sources, run.folder, recipe, tokenizer, started=bool(run.earlier))
        if not (model and sample):
            return None
        new = tokenizer or load_tokenizer(str(run.folder / "corpus"))
        return _compare(model.tokenizer, new, sample, recipe.tokenizer.transfer)

    report = hosts.on_primary(prepare)
    run.require_shared("corpus/corpus.json")
    corpora = [Corpus.open(run.folder / "corpus")]
    if model and not _changes(recipe):
        require_tokenizer(corpora, [f"{run.folder}/corpus"], model.tokenizer, model.name)
    return corpora, report


def _transferred(
    old: Tokenizer, sources: list[str], sample: list[str], recipe: PretrainConfig
) -> Tokenizer | None:
    """None asks for a new tokenizer, as from scratch."""
    if recipe.tokenizer.transfer == "trim":
        used = np.zeros(old.vocabulary.size, bool)
        passages = read_documents(sources, recipe.data, ReadLog())
        for ids, _ in preparing.encode_passages(passages, old):
            used[ids] = True
        return transfer.trim(old, used)
    if recipe.tokenizer.transfer == "extend":
        return transfer.extend(old, sample, recipe.tokenizer.new_words)
    return None if _changes(recipe) else old


def _compare(old: Tokenizer, new: Tokenizer, sample: list[str], change: str) -> dict[str, float]:
    texts = tokenizer_training.draw_sample(sample, tokenizer_training.REPORT_SAMPLE)
    words = tokenizer_training.count_words(texts)
    before, after = (sum(map(len, each.encode(texts))) / words for each in (old, new))
    log.info(
        f"With tokenizer.transfer={change}, the vocabulary goes from {old.vocabulary.size:,} "
        f"tokens to {new.vocabulary.size:,}, and the text from {before:.2f} tokens per word to "
        f"{after:.2f}."
    )
    return {
        "vocab_size_before": old.vocabulary.size,
        "vocab_size": new.vocabulary.size,
        "tokens_per_word_before": before,
        "tokens_per_word": after,
    }
