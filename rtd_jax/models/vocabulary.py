"""Carries a trained model over to another tokenizer."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rtd_jax.data.batch import Params
from rtd_jax.data.contexts import Contexts
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.transfer import mean_rows, spellings
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.models.stored import StoredModel, TrainedNetwork

log = logging.getLogger(__name__)


def with_tokenizer(model: StoredModel, tokenizer: Tokenizer) -> StoredModel:
    """A token keeps its embedding, and a new one starts at the mean of its old pieces'."""
    if tokenizer.fingerprint == model.tokenizer.fingerprint:
        return model
    spelt = spellings(model.tokenizer, tokenizer)

    def rows(spec: NetworkSpec, params: Params) -> Params:
        spare = (0, spec.table_rows - spec.vocab_size)
        return map_token_rows(
            lambda old: np.pad(mean_rows(old, spelt), [spare, (0, 0)][: old.ndim]), params
        )

    def carried(network: TrainedNetwork) -> TrainedNetwork:
        spec = replace(network.spec, vocab_size=len(spelt))
        params = rows(spec, network.params)
        return TrainedNetwork(*spec.for_vocabulary(params, tokenizer.vocabulary))

    network = carried(model.network)
    settings = model.metadata.carried
    config = {key: x for key, x in settings.config.items() if "token_id" not in key}
    return replace(
        model,
        metadata=replace(model.metadata, carried=replace(settings, config=config)),
        tokenizer=tokenizer,
        network=network,
        generator=carried(model.generator) if model.generator else None,
        correction=model.correction and rows(network.spec, {"head": model.correction})["head"],
        run=None,
    )


def placed_by_context(
    model: StoredModel, old: Tokenizer, contexts: Contexts, weight: float
) -> StoredModel:
    """Moves each token that is no single one of `old` towards those that the text uses alike."""
    special = set(old.vocabulary.special_ids)  # which stand in for what cannot be spelt
    is_new = np.array([len(x) > 1 or x[0] in special for x in spellings(old, model.tokenizer)])
    is_new[list(model.tokenizer.vocabulary.special_ids)] = False
    params = model.network.params
    table = np.array(params["embeddings"]["tokens"])
    rows = table[: len(is_new)]  # without any spare ones
    rows += weight * (shifts := contexts.shifts(rows, is_new))
    log.info(
        f"The text says enough to place {shifts.any(axis=1).sum():,} of the {is_new.sum():,} new "
        "tokens near those that it uses alike."
    )
    params = params | {"embeddings": params["embeddings"] | {"tokens": table}}
    return replace(model, network=replace(model.network, params=params))


def map_token_rows(change: Callable[[np.ndarray], np.ndarray], params: Params) -> Params:
    """Changes each of a network's parameters that has a row for each token."""
    params = {name: dict(part) for name, part in params.items()}
    for part, name in [("embeddings", "tokens"), ("head", "table"), ("head", "bias")]:
        if name in params.get(part, {}):
            params[part][name] = change(params[part][name])
    return params
