"""Pre-training: text in, a workdir with a trained encoder out."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from rtd_jax.checkpoints.workdir import RunRecord
from rtd_jax.config.combinations import as_settled, open_settings, require_defaults
from rtd_jax.config.parsing import update
from rtd_jax.config.recipes import Recipe, load_recipe
from rtd_jax.config.settings import PretrainConfig, TokenizerConfig
from rtd_jax.data.batch import Vocabulary
from rtd_jax.data.corpus import is_corpus
from rtd_jax.data.order import TrainingBatches
from rtd_jax.data.packing import Rows
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError, choose
from rtd_jax.models.catalog import architectures, spec_to_json
from rtd_jax.nn.attention.choice import compute_for
from rtd_jax.objectives.catalog import fresh_networks, objective_class, vocabulary_for
from rtd_jax.objectives.health import diagnose
from rtd_jax.objectives.objective import Networks, PretrainObjective
from rtd_jax.runs import budget
from rtd_jax.runs.evaluate import HeldOut
from rtd_jax.runs.prepare import Loaded, Sources, named
from rtd_jax.runs.run import Run, open_run, protect_inputs
from rtd_jax.runs.sentences import keep_sentences
from rtd_jax.runs.starting_point import Models, StartingPoint, load_models, starting_point
from rtd_jax.storage.folder import Folder, Location
from rtd_jax.training import hosts
from rtd_jax.training.devices import find_platform, with_hardware
from rtd_jax.training.loop import TrainingJob
from rtd_jax.training.optimizer import Schedule
from rtd_jax.training.parallel import DeviceLayout
from rtd_jax.training.trainer import Trainer, largest_divisor, rows_per_device

log = logging.getLogger(__name__)


def pretrain(
    config: Recipe,
    *,
    data: Sources,
    workdir: Location,
    init: Location | Loaded | None = None,
    init_generator: Location | Loaded | None = None,
) -> dict[str, Any]:
    """Pre-trains in `workdir`, or resumes the run there. Gives the figures on held-out text.

    `config` is a recipe's name or comes from `get_config`. `data` names text or prepared corpora,
    or is texts, records, a DataFrame or a Dataset. `init` is a model to continue from, and
    `init_generator` a generator to go with it.

    >>> pretrain("smoke", data=text_file, workdir=tmp_path / "run")["step"]
    20
    """
    began, recipe = time.monotonic(), load_recipe(config)
    with ExitStack() as stack:
        sources = stack.enter_context(named(data))
        _check(recipe, sources, workdir, bool(init), bool(init_generator))
        run = stack.enter_context(open_run(workdir, recipe))

        # The data, and any model to continue from, in the same tokens.
        models = load_models(run.earlier, recipe, init, init_generator)
        recipe = _settled(recipe, run, sources, models)
        start = starting_point(run, recipe, sources, models)
        corpora, tokenizer = start.corpora, start.corpora[0].tokenizer

        # The objective.
        vocabulary = vocabulary_for(recipe, tokenizer, corpora)
        objective = make_objective(recipe, start.networks, vocabulary)

        # The loop.
        recipe, job = _job(recipe, objective, start, run, began)
        _, figures = run.train(job, _record(recipe, objective, start), tokenizer, start.weights)
    return figures | (start.notes.vocabulary or {})


def make_objective(
    recipe: PretrainConfig, networks: Networks, vocabulary: Vocabulary
) -> PretrainObjective:
    """The recipe's objective, with the hardware settings that suit this machine."""
    length, encoder = recipe.train.sequence_length, networks.encoder
    size = sum(spec.rough_size for spec in networks.specs.values())
    recipe = with_hardware(recipe, size, length=length, width=encoder.width, layers=encoder.layers)
    needs = [spec.attention_needs for spec in networks.specs.values()]
    compute = compute_for(recipe.hardware, needs, length)
    return objective_class(recipe)(recipe, networks, vocabulary, compute)


def make_trainer(objective: PretrainObjective, mesh: Mesh | None = None) -> Trainer:
    """The step that `pretrain` runs, on all devices or on those of `mesh`."""
    recipe = objective.config
    # Calls then end where something is due, and one program serves the whole run.
    period = math.gcd(*(x.every_steps for x in (recipe.log, recipe.evaluation, recipe.checkpoint)))
    return Trainer(
        objective,
        recipe.optimizer,
        DeviceLayout(recipe.parallel.mode, mesh, recipe.hardware.dtype),
        steps=recipe.train.steps or 0,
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
    init: bool,
    generator: bool,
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
    rows_per_device(recipe.train.batch_size or 0, jax.device_count())
    if not init and not generator:
        require_positions(fresh_networks(recipe, vocab_size=1), recipe.train.sequence_length or 0)

    transfer = recipe.tokenizer.transfer
    if recipe.train.steps == 0 and transfer == "keep":
        raise UserError(
            "train.steps must be a whole number of 1 or more. Only a tokenizer.transfer needs none."
        )
    if transfer not in (None, "extend"):
        require_defaults(recipe, "tokenizer.transfer", ["tokenizer.new_words"], "it adds none")
    if (init or generator) and transfer not in (None, "replace"):
        require_defaults(recipe, "tokenizer.transfer", ["tokenizer.source"], "that is for replace")


def _settled(
    recipe: PretrainConfig, run: Run, sources: list[str], models: Models
) -> PretrainConfig:
    """The recipe with what it leaves open, as the run began or else as the model suggests."""
    if run.earlier:
        return as_settled(recipe, run.earlier.config)
    first, transfer = models.first, recipe.tokenizer.transfer
    if not first and transfer != "keep":
        raise UserError(
            "This recipe adapts a released model: name one with --init MODEL. To train from "
            "scratch, use a recipe such as tiny, in which tokenizer.transfer is keep."
        )
    if transfer is None and is_corpus(sources[0]) and not recipe.tokenizer.source:
        recipe = update(recipe, {"tokenizer.transfer": "keep"})
    if models.model and not models.model.run and not open_settings(recipe):
        log.warning(
            "This recipe is for training from scratch, and can make a released model worse. "
            "To improve one, use --config adapt."
        )
    encoder = models.model.network.spec if models.model else fresh_networks(recipe, 1).encoder
    recipe = budget.settled(recipe, encoder, first.tokenizer if first else None)
    if models.model:  # now, not after the text has been prepared
        require_positions(Networks({"model": encoder}), recipe.train.sequence_length)
    return recipe


def _record(
    recipe: PretrainConfig, objective: PretrainObjective, start: StartingPoint
) -> RunRecord:
    tokenizer, length = start.corpora[0].tokenizer, recipe.train.sequence_length
    inputs = {
        "tokenizer": tokenizer.fingerprint,
        "corpus": ", ".join(corpus.train.fingerprint for corpus in start.corpora),
        "init": start.fingerprint,
    }
    notes = replace(
        start.notes,
        sequence_length=length,
        electric_rate=recipe.objective.selection_rate if objective.gives_energies else None,
        trained_positions=start.notes.positions_after(length),
        pooling=None if recipe.train.steps else start.notes.pooling,  # which training undoes
        steps=recipe.train.steps,
        embeddings=objective.networks.embeddings,
    )
    if notes.given_tokenizer:
        recipe = _with_given_tokenizer(recipe, tokenizer)
    specs = {name: spec_to_json(spec) for name, spec in objective.networks.specs.items()}
    return RunRecord(recipe, specs, inputs, notes)


def _with_given_tokenizer(recipe: PretrainConfig, tokenizer: Tokenizer) -> PretrainConfig:
    """The settings as they truly are, for the record."""
    usual, asked, found = (vars(x) for x in (TokenizerConfig(), recipe.tokenizer, tokenizer.config))
    unmet = [f"tokenizer.{k}={asked[k]}" for k in found if asked[k] not in (usual[k], found[k])]
    if unmet and recipe.tokenizer.transfer == "keep":
        log.warning(f"{' and '.join(unmet)}: no effect, since the tokenizer is {tokenizer.name}.")
    return replace(recipe, tokenizer=replace(recipe.tokenizer, **found))


def _job(
    recipe: PretrainConfig,
    objective: PretrainObjective,
    start: StartingPoint,
    run: Run,
    began: float,
) -> tuple[PretrainConfig, TrainingJob]:
    """What the loop is to do, and the recipe with its steps, if those took timing."""
    train, corpora = recipe.train, start.corpora
    require_positions(start.networks, train.sequence_length)
    rows = [Rows(corpus.train, train.sequence_length, objective.vocabulary) for corpus in corpora]
    batches = TrainingBatches(
        rows, recipe.data.weights, train.batch_size, recipe.seed, train.random_token_types
    )
    trainer = make_trainer(objective)
    keep = partial(keep_sentences, run.folder, corpora[0].tokenizer) if hosts.is_primary() else None
    evaluation = HeldOut.of(objective, trainer, corpora, keep)

    if train.minutes and not run.earlier:
        with trainer.explaining_memory():
            steps = budget.timed(
                recipe, trainer, start.weights, batches.batch, evaluation.figures.seconds, began
            )
        recipe = budget.with_steps(recipe, steps, max(batches.passes(steps)) / steps)
        trainer.schedule = Schedule.of(recipe.optimizer, recipe.train.steps)
    trained = jax.tree.leaves(trainer.function.trained(trainer.shapes.params))
    budget.announce(recipe, sum(leaf.size for leaf in trained), batches.passes(trainer.steps))

    # The losses of blind guesses.
    per_row = train.sequence_length if recipe.objective.reduction == "sum" else 1
    blind = per_row * math.log(objective.vocabulary.size)
    settings = recipe.objective
    blind_total = (1 + settings.correction_weight) * blind + settings.discriminator_weight * per_row
    return recipe, TrainingJob(
        trainer,
        recipe,
        batches.batch,
        evaluation,
        evaluate_every=recipe.evaluation.every_steps,
        worst_loss=20 * blind_total,
        max_skipped_steps=train.max_skipped_steps,
        tokens_per_step=train.batch_size * train.sequence_length,
        diagnose=partial(
            diagnose,
            warmup_steps=trainer.schedule.warmup_steps,
            blind_loss=blind,
            generator_learns=recipe.generator.kind not in ("uniform", "frozen"),
        ),
    )
