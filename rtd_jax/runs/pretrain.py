"""Pre-training: text in, a workdir with a trained encoder out."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.checkpoints.workdir import RunRecord
from rtd_jax.config.recipes import Recipe, load_recipe
from rtd_jax.config.settings import PretrainConfig, TokenizerConfig
from rtd_jax.data.batch import Params, Vocabulary
from rtd_jax.data.corpus import Corpus
from rtd_jax.data.order import TrainingBatches
from rtd_jax.data.packing import Rows
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError, choose
from rtd_jax.inference.loading import load_model, stored_networks
from rtd_jax.models.catalog import architectures, spec_to_json
from rtd_jax.models.stored import fingerprint
from rtd_jax.nn.attention.choice import compute_for
from rtd_jax.objectives.catalog import fresh_networks, objective_class, vocabulary_for
from rtd_jax.objectives.health import diagnose
from rtd_jax.objectives.objective import Networks, PretrainObjective
from rtd_jax.runs.evaluate import heldout_evaluation
from rtd_jax.runs.prepare import (
    Sources,
    as_list,
    load_tokenizer,
    open_corpora,
    prepare_for_run,
    require_tokenizer,
)
from rtd_jax.runs.run import Run, open_run, protect_inputs
from rtd_jax.runs.sentences import keep_sentences
from rtd_jax.storage.folder import Folder, Location
from rtd_jax.training import hosts
from rtd_jax.training.devices import find_platform, with_hardware
from rtd_jax.training.loop import TrainingJob
from rtd_jax.training.optimizer import warmup_steps
from rtd_jax.training.parallel import DeviceLayout
from rtd_jax.training.trainer import Trainer, largest_divisor, rows_per_device

log = logging.getLogger(__name__)


class StartingPoint(NamedTuple):
    """The model that a run continues from."""

    networks: Networks
    tokenizer: Tokenizer
    weights: Params | None  # None once the run has a checkpoint of its own
    fingerprint: str
    notes: Metadata  # with the names of the models

    @property
    def name(self) -> str:
        return str(self.notes.init or self.notes.init_generator)


def pretrain(
    config: Recipe,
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
    recipe, sources = load_recipe(config), as_list(data)
    _check(recipe, sources, workdir, init, init_generator)

    with open_run(workdir, recipe) as run:
        # The data, in the tokens of the model to continue from if there is one.
        start = _starting_point(run, recipe, init, init_generator)
        corpora = _corpora(run, recipe, sources, start)
        tokenizer = corpora[0].tokenizer

        # The model and the objective.
        networks = start.networks if start else fresh_networks(recipe, tokenizer.vocabulary.size)
        objective = make_objective(recipe, networks, vocabulary_for(recipe, tokenizer))

        # The loop.
        job = _job(objective, corpora, run.folder)
        record = _record(recipe, objective, corpora, start, run)
        _, figures = run.train(job, record, tokenizer, start.weights if start else None)
    return figures


def make_objective(
    recipe: PretrainConfig, networks: Networks, vocabulary: Vocabulary
) -> PretrainObjective:
    """The recipe's objective, with the hardware settings that suit this machine."""
    length, encoder = recipe.train.sequence_length, networks.encoder
    recipe = with_hardware(recipe, length=length, width=encoder.width, layers=encoder.layers)
    needs = [spec.attention_needs for spec in networks.specs.values()]
    compute = compute_for(recipe.hardware, needs, length)
    return objective_class(recipe)(recipe, networks, vocabulary, compute)


def make_trainer(objective: PretrainObjective, layout: DeviceLayout | None = None) -> Trainer:
    """The step that `pretrain` runs, on all devices or on those of `layout`."""
    recipe = objective.config
    # Calls then end where something is due, and one program serves the whole run.
    period = math.gcd(*(x.every_steps for x in (recipe.log, recipe.evaluation, recipe.checkpoint)))
    return Trainer(
        objective,
        recipe.optimizer,
        layout or DeviceLayout(recipe.parallel.mode),
        steps=recipe.train.steps,
        rows=recipe.train.batch_size,
        microbatch_size=recipe.hardware.microbatch_size,
        steps_per_call=largest_divisor(period, recipe.hardware.steps_per_call or 1),
        groups=objective.optimizer_groups(),
    )


def require_positions(networks: Networks, length: int) -> None:
    if length > networks.max_positions:
        network = "model" if length > networks.encoder.max_positions else "generator"
        raise UserError(
            f"train.sequence_length is {length}, but there are only {networks.max_positions} "
            f"positions. Lower it or, when training from scratch, raise {network}.max_positions."
        )


def _check(
    recipe: PretrainConfig,
    sources: list[str],
    workdir: Location,
    init: Location | None,
    generator: Location | None,
) -> None:
    """Finds the mistakes that can be found before any slow work."""
    objective_class(recipe).check(recipe)
    choose("model.architecture", recipe.model.architecture, architectures())
    if generator and not init and recipe.generator.kind != "frozen":
        raise UserError(
            "--init-generator needs --init, which names the discriminator, or else "
            "generator.kind=frozen."
        )
    if any(Folder(workdir).path == Path(name).absolute() for name in sources):
        raise UserError(f"{workdir} is both the data and the workdir. Give the run its own folder.")
    protect_inputs(workdir, sources)
    find_platform(recipe.hardware.platform)
    rows_per_device(recipe.train.batch_size, jax.device_count())
    if not init and not generator:
        require_positions(fresh_networks(recipe, vocab_size=1), recipe.train.sequence_length)


def _starting_point(
    run: Run, recipe: PretrainConfig, init: Location | None, init_generator: Location | None
) -> StartingPoint | None:
    model, generator = (load_model(name) if name else None for name in (init, init_generator))
    if first := model or generator:
        networks, weights = objective_class(recipe).from_pretrained(recipe, model, generator)
        require_positions(networks, recipe.train.sequence_length)
        names = [each.name if each else None for each in (model, generator)]
        # A frozen generator alone leaves the encoder to start from scratch.
        notes = Metadata(init=names[0], init_generator=names[1], trained_positions=1)
        if model:
            known = model.metadata
            notes = replace(
                notes, trained_positions=known.trained_positions, hub_name=known.hub_name
            )
            log.info("The model brings its own sizes. Those in model.* only scale its generator.")
        return StartingPoint(networks, first.tokenizer, weights, fingerprint(weights), notes)
    if (earlier := run.earlier) and (earlier.notes.init or earlier.notes.init_generator):
        # The run needs that model no more, so it resumes even if the model is gone.
        networks, tokenizer = stored_networks(run.folder, earlier), load_tokenizer(str(run.folder))
        return StartingPoint(networks, tokenizer, None, earlier.inputs["init"], earlier.notes)
    if recipe.generator.kind == "frozen":
        raise UserError("generator.kind=frozen needs a masked language model as --init-generator.")
    return None


def _corpora(
    run: Run, recipe: PretrainConfig, sources: list[str], start: StartingPoint | None
) -> list[Corpus]:
    tokenizer = start.tokenizer if start else None
    if corpora := open_corpora(sources):
        owner = start.name if start else sources[0]
        require_tokenizer(corpora, sources, tokenizer or corpora[0].tokenizer, owner)
        size = corpora[0].tokenizer.vocabulary.size
        log.info(
            f"Using the prepared corpus as it is, with its {size:,} "
            "kinds of token. Of the settings tokenizer.* and data.*, only data.weights applies."
        )
        return corpora

    def prepare() -> None:
        kept = run.earlier and run.folder.has("tokenizer/tokenizer_config.json")
        known = tokenizer or (load_tokenizer(str(run.folder)) if kept else None)
        prepare_for_run(sources, run.folder, recipe, known, started=bool(run.earlier))

    hosts.on_primary(prepare)
    run.require_shared("corpus/corpus.json")
    corpora = [Corpus.open(run.folder / "corpus")]
    if start:
        require_tokenizer(corpora, [f"{run.folder}/corpus"], start.tokenizer, start.name)
    return corpora


def _record(
    recipe: PretrainConfig,
    objective: PretrainObjective,
    corpora: Sequence[Corpus],
    start: StartingPoint | None,
    run: Run,
) -> RunRecord:
    inputs = {
        "tokenizer": corpora[0].tokenizer.fingerprint,
        "corpus": ", ".join(corpus.train.fingerprint for corpus in corpora),
        "init": start.fingerprint if start else "none",
    }
    length, origin = recipe.train.sequence_length, start.notes if start else None
    made_here = not start and corpora[0].train.folder.path == run.folder.path / "corpus"
    given = run.earlier.notes.given_tokenizer if run.earlier else not made_here
    notes = replace(
        origin or Metadata(),
        sequence_length=length,
        electric_rate=recipe.objective.selection_rate if objective.gives_energies else None,
        trained_positions=origin.positions_after(length) if origin else length,
        steps=recipe.train.steps,
        given_tokenizer=given,
        embeddings=objective.networks.embeddings,
    )
    if given:
        recipe = _with_given_tokenizer(recipe, corpora[0].tokenizer)
    specs = {name: spec_to_json(spec) for name, spec in objective.networks.specs.items()}
    return RunRecord(recipe, specs, inputs, notes)


def _with_given_tokenizer(recipe: PretrainConfig, tokenizer: Tokenizer) -> PretrainConfig:
    """The settings as they truly are, for the record."""
    usual, asked, found = (vars(x) for x in (TokenizerConfig(), recipe.tokenizer, tokenizer.config))
    if unmet := [f"tokenizer.{k}={x}" for k, x in asked.items() if x not in (usual[k], found[k])]:
        log.warning(f"{' and '.join(unmet)}: no effect, since the tokenizer is {tokenizer.name}.")
    return replace(recipe, tokenizer=tokenizer.config)


def _job(objective: PretrainObjective, corpora: Sequence[Corpus], folder: Folder) -> TrainingJob:
    recipe, train = objective.config, objective.config.train
    rows = [Rows(corpus.train, train.sequence_length, objective.vocabulary) for corpus in corpora]
    batches = TrainingBatches(
        rows, recipe.data.weights, train.batch_size, recipe.seed, train.random_token_types
    )
    trainer = make_trainer(objective)

    trained = trainer.function.trained(trainer.shapes.params)
    weights = sum(leaf.size for leaf in jax.tree.leaves(trained))
    passes = " and ".join(f"{count:,.2f}" for count in batches.passes(train.steps))
    log.info(
        f"Training {weights:,} parameters on {trainer.layout.devices} "
        f"{jax.default_backend().upper()} device(s): {train.steps:,} steps of {train.batch_size} "
        f"rows of {train.sequence_length} tokens, which is {passes} passes over the text."
    )
    # The losses of blind guesses.
    per_row = train.sequence_length if recipe.objective.reduction == "sum" else 1
    blind = per_row * math.log(objective.vocabulary.size)
    settings = recipe.objective
    blind_total = (1 + settings.correction_weight) * blind + settings.discriminator_weight * per_row
    keep = partial(keep_sentences, folder, corpora[0].tokenizer) if hosts.is_primary() else None
    return TrainingJob(
        trainer,
        recipe,
        batches.batch,
        heldout_evaluation(objective, trainer, corpora, keep),
        evaluate_every=recipe.evaluation.every_steps,
        worst_loss=20 * blind_total,
        max_skipped_steps=train.max_skipped_steps,
        tokens_per_step=train.batch_size * train.sequence_length,
        diagnose=partial(
            diagnose,
            warmup_steps=warmup_steps(recipe.optimizer, train.steps),
            blind_loss=blind,
            generator_learns=recipe.generator.kind not in ("uniform", "frozen"),
        ),
    )
