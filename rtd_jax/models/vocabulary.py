"""Carries a trained model over to another tokenizer."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rtd_jax.data.batch import Params
from rtd_jax.data.contexts import Contexts
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.transfer import mean_rows, spellings
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.models.stored import StoredModel, TrainedNetwork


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
    """Moves each token that `old` lacks towards the old ones that the text uses as it does."""
    is_new = ~kept_tokens(old, model.tokenizer)

    def placed(network: TrainedNetwork) -> TrainedNetwork:
        embeddings = network.params["embeddings"]
        table = np.array(embeddings["tokens"])
        rows = table[: len(is_new)]  # without any spare ones
        rows += weight * contexts.shifts(rows, is_new)
        params = network.params | {"embeddings": embeddings | {"tokens": table}}
        return replace(network, params=params)

    generator = placed(model.generator) if model.generator else None
    return replace(model, network=placed(model.network), generator=generator)


def kept_tokens(old: Tokenizer, new: Tokenizer) -> np.ndarray:
    """For each id of `new`, whether `old` has its token."""
    had = old.backend.get_vocab()
    return np.array([new.token(id) in had for id in range(new.vocabulary.size)])


def map_token_rows(change: Callable[[np.ndarray], np.ndarray], params: Params) -> Params:
    """Changes each of a network's parameters that has a row for each token."""
    params = {name: dict(part) for name, part in params.items()}
    for part, name in [("embeddings", "tokens"), ("head", "table"), ("head", "bias")]:
        if name in params.get(part, {}):
            params[part][name] = change(params[part][name])
    return params
