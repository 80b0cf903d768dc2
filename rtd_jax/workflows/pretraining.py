"""Pre-training: text in, a workdir with a trained encoder out."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from rtd_jax.batch import Params
from rtd_jax.combinations import require_sensible
from rtd_jax.config import PretrainConfig
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.order import TrainingBatches
from rtd_jax.data.packing import Rows
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.objectives.health import diagnose
from rtd_jax.recipes import freeze, get_config
from rtd_jax.specs import PairSpec, pair_spec
from rtd_jax.storage import Folder, Location
from rtd_jax.training import hosts
from rtd_jax.training.loop import Job
from rtd_jax.training.optimizer import warmup_steps
from rtd_jax.training.trainer import rows_per_device
from rtd_jax.training.workdir import Record
from rtd_jax.workflows import corpora
from rtd_jax.workflows.corpora import Sources
from rtd_jax.workflows.evaluating import heldout_evaluation
from rtd_jax.workflows.hardware import find_platform
from rtd_jax.workflows.initialising import starting_point
from rtd_jax.workflows.loading import load_model
from rtd_jax.workflows.pairs import make_trainer, require_positions, vocabulary_for
from rtd_jax.workflows.running import Run, open_run
from rtd_jax.workflows.sentences import keep_sentences

log = logging.getLogger(__name__)

_NO_START = {"init": None, "init_generator": None}


class Start(NamedTuple):
    """The model that a run continues from."""

    name: str  # of the model that brings the tokenizer
    pair: PairSpec
    tokenizer: Tokenizer
    params: Params | None  # None once the run has a checkpoint of its own
    fingerprint: str
    notes: dict[str, str | None]  # the names of "init" and "init_generator"


def pretrain(
    config: ConfigDict | str,
    *,
    data: Sources,
    workdir: Location,
    init: Location | None = None,
    init_generator: Location | None = None,
) -> dict[str, Any]:
    """Pre-trains in `workdir`, or resumes the run there. Gives the figures on held-out text.

    `config` is a recipe's name or comes from `get_config`. `data` names text or prepared corpora.
    `init` is a model to continue from, and `init_generator` a generator to go with it.

    >>> pretrain("smoke", data=text_file, workdir=tmp_path / "run")["step"]
    20
    """
    recipe = freeze(get_config(config) if isinstance(config, str) else config, PretrainConfig)
    names = corpora.as_list(data)
    require_sensible(recipe)
    if init_generator and not init and recipe.generator.kind != "frozen":
        raise UserError(
            "--init-generator needs --init, which names the discriminator, or else "
            "generator.kind=frozen."
        )
    if any(Folder(workdir).path == Path(name).absolute() for name in names):
        raise UserError(f"{workdir} is both the data and the workdir. Give the run its own folder.")
    find_platform(recipe.hardware.platform)
    rows_per_device(recipe.train.batch_size, jax.device_count())
    if (
        not init and not init_generator
    ):  # before any slow work; the size of the vocabulary does not matter yet
        require_positions(pair_spec(recipe, 1), recipe.train.sequence_length)

    with open_run(workdir, "pretrain", recipe) as run:
        start = _start(run, recipe, init, init_generator)
        if start:
            require_positions(start.pair, recipe.train.sequence_length)
        texts = _corpora(run, recipe, names, start)
        tokenizer = texts[0].tokenizer
        pair = start.pair if start else pair_spec(recipe, tokenizer.vocabulary.size)
        record = Record(
            "pretrain",
            asdict(recipe),
            {"generator": pair.generator, "discriminator": pair.discriminator},
            inputs={
                "tokenizer": tokenizer.fingerprint,
                "corpus": ", ".join(text.train.fingerprint for text in texts),
                "init": start.fingerprint if start else "none",
            },
            notes={
                "embeddings": pair.embeddings,
                "generator_kind": pair.kind,
                **(start.notes if start else _NO_START),
            },
        )
        job = _job(recipe, pair, texts, run.folder)
        return run.train(job, record, tokenizer, lambda: start.params if start else None)[1]


def _start(
    run: Run, recipe: PretrainConfig, init: Location | None, generator: Location | None
) -> Start | None:
    models = [load_model(name) if name else None for name in (init, generator)]
    if model := models[0] or models[1]:
        pair, params = starting_point(recipe, *models)
        weights = hashlib.sha256()
        for leaf in jax.tree.leaves(params):
            weights.update(leaf.tobytes())
        notes = {
            key: each.name if each else None for key, each in zip(_NO_START, models, strict=True)
        }
        return Start(model.name, pair, model.tokenizer, params, weights.hexdigest()[:32], notes)
    earlier = run.earlier
    notes = {key: earlier.notes[key] if earlier else None for key in _NO_START}
    if earlier and (name := notes["init"] or notes["init_generator"]):
        # The run needs that model no more, so it resumes even if the model is gone.
        tokenizer = corpora.load_tokenizer(str(run.folder))
        return Start(name, earlier.pair, tokenizer, None, earlier.inputs["init"], notes)
    if recipe.generator.kind == "frozen":
        raise UserError("generator.kind=frozen needs a masked language model as --init-generator.")
    return None


def _corpora(
    run: Run, recipe: PretrainConfig, names: list[str], start: Start | None
) -> list[Corpus]:
    tokenizer = start.tokenizer if start else None
    if texts := corpora.open_corpora(names):
        owner = start.name if start else names[0]
        corpora.require_tokenizer(texts, names, tokenizer or texts[0].tokenizer, owner)
        log.info(
            f"Using the prepared corpus as it is, with its {texts[0].tokenizer.vocabulary.size:,} "
            "kinds of token. Of the settings tokenizer.* and data.*, only data.weights applies."
        )
        return texts

    def prepare() -> None:
        kept = run.earlier and run.folder.has("tokenizer/tokenizer_config.json")
        known = tokenizer or (corpora.load_tokenizer(str(run.folder)) if kept else None)
        corpora.prepare_for_run(names, run.folder, recipe, known, started=bool(run.earlier))

    hosts.on_primary(prepare)
    run.require_shared("corpus/corpus.json")
    texts = [Corpus.open(run.folder / "corpus")]
    if start:
        corpora.require_tokenizer(texts, [f"{run.folder}/corpus"], start.tokenizer, start.name)
    return texts


def _job(recipe: PretrainConfig, pair: PairSpec, texts: Sequence[Corpus], folder: Folder) -> Job:
    train, vocabulary = recipe.train, vocabulary_for(recipe.objective, texts[0].tokenizer)
    rows = [Rows(text.train, train.sequence_length, vocabulary) for text in texts]
    batches = TrainingBatches(rows, recipe.data.weights, train.batch_size, recipe.seed)
    trainer = make_trainer(recipe, pair, vocabulary)

    trained = trainer.function.trained(trainer.shapes.params)
    weights = sum(leaf.size for leaf in jax.tree.leaves(trained))
    passes = " and ".join(f"{count:,.2f}" for count in batches.passes(train.steps))
    log.info(
        f"Training {weights:,} parameters on {trainer.layout.devices} "
        f"{jax.default_backend().upper()} device(s): {train.steps:,} steps of {train.batch_size} "
        f"rows of {train.sequence_length} tokens, which is {passes} passes over the text."
    )
    evaluation = heldout_evaluation(trainer, texts, train.sequence_length, recipe.evaluation.rows)
    keep = partial(keep_sentences, folder, texts[0].tokenizer) if hosts.is_primary() else None
    return Job(
        trainer,
        recipe,
        batches.batch,
        partial(evaluation, watch=keep),
        evaluate_every=recipe.evaluation.every_steps,
        max_skipped_steps=train.max_skipped_steps,
        tokens_per_step=train.batch_size * train.sequence_length,
        diagnose=partial(
            diagnose,
            warmup_steps=warmup_steps(recipe.optimizer, train.steps),
            generator_learns=pair.kind not in ("uniform", "frozen"),
        ),
    )
