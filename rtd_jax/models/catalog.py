"""The families by name."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import msgspec

from rtd_jax.config.settings import ModelConfig
from rtd_jax.errors import choose
from rtd_jax.models.bert import Bert, Electra
from rtd_jax.models.deberta import Deberta
from rtd_jax.models.distilbert import DistilBert
from rtd_jax.models.modernbert import ModernBert
from rtd_jax.models.roberta import Roberta, XlmRoberta
from rtd_jax.models.spec import NetworkSpec

FAMILIES: dict[str, type[NetworkSpec]] = {
    each.family: each
    for each in (Electra, Bert, ModernBert, Roberta, XlmRoberta, DistilBert, Deberta)
}


def architectures() -> dict[str, type[NetworkSpec]]:
    """The families that a recipe can ask for."""
    return {each.architecture: each for each in FAMILIES.values() if each.architecture}


def encoder_spec(model: ModelConfig, vocab_size: int) -> NetworkSpec:
    """The encoder that a recipe describes, with no head."""
    family = choose("model.architecture", model.architecture, architectures())
    spec = family.from_recipe(model, vocab_size)
    spec.check("model")
    return spec


def spec_to_json(spec: NetworkSpec) -> dict[str, Any]:
    return {"family": spec.family} | asdict(spec)


def spec_from_json(stored: Mapping[str, Any]) -> NetworkSpec:
    """Format 1 gave every family the fields of all. Those of others are passed over."""
    return msgspec.convert(stored, FAMILIES[stored["family"]])
