"""Brings the record of an earlier release up to date, as it is read. Nothing else knows them."""

from typing import Any

from rtd_jax.config.parsing import flatten
from rtd_jax.hub.downloads import is_hub_name

FORMAT = 3

# Settings whose defaults are no longer those of format 2. A run of that time keeps its own.
_CHANGED_DEFAULTS = (
    "model.attention_dropout",
    "objective.mask_share",
    "train.attention_dropout",
    "train.keep_best",
)
_GUESSED = ("data.encoding", "data.quotes", "data.ignore_fields", "data.decimal")


def upgrade(stored: dict[str, Any]) -> None:
    for step in (_from_1, _from_2)[stored["rtd_jax_workdir"] - 1 :]:
        step(stored)


def _from_1(stored: dict[str, Any]) -> None:
    """Format 1 named heads after tasks, and gave a masked language model a discriminator."""
    notes, objective = stored["notes"], stored["config"].get("objective", {})
    stored["config"].get("model", stored["config"]["train"]).setdefault("attention_dropout", None)
    notes["sequence_length"] = stored["config"]["train"]["sequence_length"]
    notes["steps"] = stored["config"]["train"].get("steps")
    notes["given_tokenizer"] = bool(notes.get("init") or notes.get("init_generator"))
    if base := notes.get("init") or notes.get("base_model"):
        notes["hub_name"] = base if "/" in base and is_hub_name(base) else None
    else:
        notes["trained_positions"] = notes["sequence_length"]
    if objective.get("name") == "electric":
        notes["electric_rate"] = objective["selection_rate"]
    if notes.get("generator_kind") == "alone":
        del stored["networks"]["discriminator"]
    whole_text = {"head": "sequence_classification"}
    heads: dict[str, dict[str, Any]] = {
        "classification": whole_text | {"problem_type": "single_label_classification"},
        "regression": {**whole_text, "problem_type": "regression", "labels": ["value"]},
        "tagging": {"head": "token_classification"},
        "qa": {"head": "question_answering"},
    }
    for spec in stored["networks"].values():
        spec |= heads.get(spec["head"], {})


def _from_2(stored: dict[str, Any]) -> None:
    """Format 2 did not say which settings the user gave, nor what its readers had guessed."""
    values = dict(flatten(stored["config"]))
    stored["given"] = [key for key in values if key not in _CHANGED_DEFAULTS]
    stored["unknown"] = [key for key in _GUESSED if values.get(key) in (None, "auto")]
