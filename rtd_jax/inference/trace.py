"""Following one sentence through the seven steps of the objective that trains."""

import itertools
import unicodedata
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rtd_jax.data.batch import Batch, Params
from rtd_jax.errors import UserError
from rtd_jax.models.stored import StoredModel
from rtd_jax.objectives.catalog import stored_objective
from rtd_jax.objectives.losses import binary_cross_entropy, rtd_loss
from rtd_jax.objectives.sampling import label_replacements
from rtd_jax.objectives.terms import OPTIONAL_TERMS
from rtd_jax.report.trace import Trace

_CANDIDATES = 4


def trace(stored: StoredModel, text: str, seed: int = 0) -> Trace:
    objective, params = stored_objective(stored)
    tokenizer, config = stored.tokenizer, objective.config.objective
    [ids] = tokenizer.encode([unicodedata.normalize("NFC", text)])
    tokens, types = tokenizer.add_special_tokens(ids)
    if np.isin(ids, tokenizer.vocabulary.special_ids).all():
        raise UserError(f"There is nothing to mask in {text!r}: the model knows no token in it.")
    if len(tokens) > (limit := objective.networks.max_positions):
        raise UserError(
            f"The text has {len(tokens)} tokens, and the model {limit} positions. Trace a "
            "shorter text. `rtd score` takes any length."
        )
    stored.warn_of_length(len(tokens))
    batch = Batch(tokens[None], np.ones_like(tokens)[None], types[None])

    @jax.jit
    def run(params: Params, keys: jax.Array) -> Any:
        _, sums, seen = objective(params, batch, keys, objective.count(batch, keys), None)
        guesses, _, outputs = seen.generator
        top = jax.lax.top_k(jax.nn.softmax(guesses.logits()), _CANDIDATES)
        steps = seen.masked, top, outputs.losses, seen.shown, seen.detection
        return sums, jax.tree.map(lambda x: x[0], steps)

    for attempt in itertools.count():  # a coin may select nothing, which would show nothing
        keys = jax.random.fold_in(jax.random.key(seed), attempt)[None]
        sums, steps = jax.device_get(run(params, keys))
        masked, (probabilities, candidates), generator_losses, shown, detection = steps
        if masked.used.any():
            break

    def spelt(ids: np.ndarray) -> list[str]:
        return [tokenizer.token(each) for each in ids]

    slots = np.argsort(masked.positions[masked.used])
    losses = objective.summarize({name: float(value) for name, value in sums.items()})
    guessed = Trace(
        tokens=spelt(tokens),
        selected_positions=masked.positions[slots].tolist(),
        masked_tokens=spelt(masked.tokens),
        candidates=[spelt(row) for row in candidates[slots]],
        candidate_probabilities=probabilities[slots].tolist(),
        generator_losses=generator_losses[slots].tolist(),
        reduction=config.reduction,
        generator_loss=losses.get("generator_loss"),
        further_terms={
            kind.name: (kind(objective).weight, losses.get(f"{kind.name}_loss", 0.0))
            for kind in OPTIONAL_TERMS
        },
        loss=losses["loss"],
    )
    if detection is None:
        return guessed
    return replace(
        guessed,
        corrupted_tokens=spelt(shown),
        labels=(~detection.replaced).astype(int).tolist(),
        original_probabilities=jax.nn.sigmoid(-detection.logits).tolist(),
        discriminator_losses=detection.losses.tolist(),
        discriminator_loss=losses["discriminator_loss"],
        discriminator_weight=config.discriminator_weight,
    )


@jax.enable_x64(True)  # float32 would get the total's last digit wrong
def trace_example() -> Trace:
    """The Language AI Handbook's worked example: its probabilities, through our loss functions."""
    tokens = ["The", "scientist", "discovered", "a", "cure"]
    guesses = {"researcher": 0.31, "doctor": 0.22, "scientist": 0.18, "professor": 0.14}
    is_original = np.array([[0.92, 0.34, 0.88, 0.95, 0.91]])
    position, sample, weight = 1, "researcher", 50.0

    corrupted = [sample if index == position else token for index, token in enumerate(tokens)]
    ids = {token: number for number, token in enumerate([*tokens, sample])}
    rows = (jnp.array([[ids[token] for token in row]]) for row in (tokens, corrupted))
    replaced = label_replacements(*rows)
    generator_logits = jnp.asarray(np.log([[[*guesses.values(), 1 - sum(guesses.values())]]]))
    logits = jnp.asarray(np.log((1 - is_original) / is_original))
    losses = rtd_loss(
        generator_logits,
        jnp.array([[list(guesses).index(tokens[position])]]),
        jnp.array([[True]]),
        logits,
        replaced,
        jnp.ones_like(replaced),
        discriminator_weight=weight,
        reduction="sum",
    )
    return Trace(
        tokens=tokens,
        selected_positions=[position],
        masked_tokens=["[MASK]" if i == position else token for i, token in enumerate(tokens)],
        candidates=[list(guesses)],
        candidate_probabilities=[list(guesses.values())],
        generator_losses=[float(losses.generator)],
        corrupted_tokens=corrupted,
        labels=(~replaced[0]).astype(int).tolist(),
        original_probabilities=is_original[0].tolist(),
        discriminator_losses=binary_cross_entropy(logits, replaced)[0].tolist(),
        reduction="sum",
        generator_loss=float(losses.generator),
        discriminator_loss=float(losses.discriminator),
        discriminator_weight=weight,
        further_terms={kind.name: (0.0, 0.0) for kind in OPTIONAL_TERMS},
        loss=float(losses.total),
    )
