"""The corpora of a pre-training run, in the tokens of its model or in new ones."""

import logging

import numpy as np

from rtd_jax.config.parsing import update
from rtd_jax.config.settings import PretrainConfig
from rtd_jax.data import preparing, tokenizer_training, transfer
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.order import TrainingBatches
from rtd_jax.data.packing import Rows
from rtd_jax.data.reading import ReadLog, read_documents
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.transfer_choice import choose_for_vectors, choose_transfer, knows_language
from rtd_jax.errors import UserError
from rtd_jax.models.stored import StoredModel
from rtd_jax.runs import budget
from rtd_jax.runs.prepare import (
    load_tokenizer,
    open_corpora,
    prepare_for_run,
    require_tokenizer,
    still_has_corpus,
)
from rtd_jax.runs.run import Run
from rtd_jax.training import hosts

log = logging.getLogger(__name__)

_WORDS_SAMPLE = 50_000_000  # characters in which words are counted
_LONG_ENOUGH = 1_000_000  # tokens of training, for new tokens to settle
_ENOUGH_TEXT = 500_000  # characters. A budget ends after ten passes, so less makes a short run


def new_corpora(
    run: Run, recipe: PretrainConfig, sources: list[str], model: StoredModel | None
) -> tuple[PretrainConfig, list[Corpus], dict[str, float] | None]:
    """The recipe, with `tokenizer.transfer` chosen if it was open, and the corpora.

    If they were made for a model just now, also how its tokenizer compares.
    """
    if corpora := open_corpora(sources):
        _check_prepared(corpora, recipe, sources, model)
        return recipe, corpora, None

    def prepare() -> tuple[str, dict[str, float] | None]:
        tokenizer = load_tokenizer(recipe.tokenizer.source) if recipe.tokenizer.source else None
        if not model:
            prepare_for_run(sources, run.folder, recipe, tokenizer)
            return recipe.tokenizer.transfer, None
        texts = (each.text for each in read_documents(sources, recipe.data, ReadLog()))
        sample = tokenizer_training.draw_sample(texts, _WORDS_SAMPLE)
        change = recipe.tokenizer.transfer or _chosen(model, sample, recipe)
        settled = update(recipe, {"tokenizer.transfer": change})
        tokenizer = tokenizer or _transferred(model.tokenizer, sources, sample, settled)
        prepare_for_run(sources, run.folder, settled, tokenizer)
        new = tokenizer or load_tokenizer(str(run.folder / "corpus"))
        return change, _compare(model.tokenizer, new, sample, change)

    change, comparison = hosts.on_primary(prepare)
    return update(recipe, {"tokenizer.transfer": change}), _own_corpus(run), comparison


def resumed_corpora(run: Run, recipe: PretrainConfig, sources: list[str]) -> list[Corpus]:
    """A corpus that was deleted is made again, with the run's tokenizer."""
    if corpora := open_corpora(sources):
        return corpora

    def prepare() -> None:
        if not still_has_corpus(sources, run.folder, recipe.data):
            prepare_for_run(sources, run.folder, recipe, load_tokenizer(str(run.folder)))

    hosts.on_primary(prepare)
    return _own_corpus(run)


def training_batches(recipe: PretrainConfig, corpora: list[Corpus]) -> TrainingBatches:
    train = recipe.train
    rows = [Rows(each.train, train.sequence_length, each.tokenizer.vocabulary) for each in corpora]
    return TrainingBatches(
        rows,
        recipe.data.weights,
        train.batch_size,
        recipe.seed,
        train.random_token_types,
        bool(recipe.objective.same_document_weight),
    )


def _own_corpus(run: Run) -> list[Corpus]:
    run.require_shared("corpus/corpus.json")
    return [Corpus.open(run.folder / "corpus")]


def _check_prepared(
    corpora: list[Corpus], recipe: PretrainConfig, sources: list[str], model: StoredModel | None
) -> None:
    tokenizer, owner = corpora[0].tokenizer, sources[0]
    if model and recipe.tokenizer.transfer == "keep":
        tokenizer, owner = model.tokenizer, model.name
    elif own := recipe.tokenizer.source:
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


def _chosen(model: StoredModel, sample: list[str], recipe: PretrainConfig) -> str:
    change: str
    is_short = budget.tokens_planned(recipe, model.network.spec) < _LONG_ENOUGH
    is_small = sum(map(len, sample)) < _ENOUGH_TEXT
    if (is_short or is_small) and knows_language(model.tokenizer, sample):
        change, reason = "keep", "the model knows the language, and the run or the text is short"
    elif model.metadata.pooling and recipe.objective.vector_weight:
        change, reason = choose_for_vectors(model.tokenizer, sample, recipe.tokenizer)
    elif is_short:
        change, reason = "extend", "the run is too short to learn a new vocabulary"
    else:
        change, reason = choose_transfer(model.tokenizer, sample, recipe.tokenizer)
    log.info(f"Taking tokenizer.transfer={change}, since {reason}.")
    return change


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
    return old if recipe.tokenizer.transfer == "keep" else None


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
