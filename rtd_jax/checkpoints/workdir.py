"""A run's folder, and the record in it that says what the run is."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePath
from typing import Any, TypeVar

import msgspec

from rtd_jax.checkpoints.metadata import Metadata
from rtd_jax.config.combinations import NEW_TOKENIZER
from rtd_jax.config.parsing import flatten
from rtd_jax.config.settings import FinetuneConfig, PretrainConfig, RunConfig
from rtd_jax.data.reading.files import File
from rtd_jax.errors import UserError, reading_stored
from rtd_jax.hub.downloads import is_hub_name
from rtd_jax.storage.folder import Folder, is_remote

Spec = TypeVar("Spec")

FORMAT = 2
_RECORD = "config.json"
_WRITTEN = (
    "metrics.jsonl",
    "sentences.json",
    "mistakes.json",
    "report.html",
    "rtd-versions.txt",
    "checkpoints/",
    "predictions/",
    "profile/",
    "seeds/",
    "tensorboard/",
    "tokenizer/",
)
# These settings change how a run is carried out, not what it learns.
_FREE = ("hardware.", "parallel.", "checkpoint.", "log.", "evaluation.", "profile.", "train.max_")
_ONCE_GUESSED = ("data.encoding", "data.quotes", "data.ignore_fields", "data.decimal")


@dataclass(frozen=True)
class RunRecord:
    """`config.json`. With the tokenizer and a checkpoint, it is all that loading a model needs."""

    config: RunConfig  # that of pre-training, or of fine-tuning
    networks: dict[str, dict[str, Any]]  # each one's spec
    inputs: dict[str, str]  # fingerprints of what the run learns from, which a resume must match
    notes: Metadata


def encoder_among(networks: Mapping[str, Spec]) -> Spec:
    """The network that a run is for: its discriminator, or else the only one."""
    return networks.get("discriminator") or next(iter(networks.values()))


def kind_of(config: RunConfig) -> str:
    return "pretrain" if isinstance(config, PretrainConfig) else "finetune"


def is_workdir(folder: Folder) -> bool:
    if not folder.has(_RECORD):
        return False
    fields = folder.read_json(_RECORD)
    return isinstance(fields, dict) and "rtd_jax_workdir" in fields


def read_record(folder: Folder) -> RunRecord:
    stored = folder.read_json(_RECORD)
    with reading_stored(f"{folder}/{_RECORD}"):
        if stored["rtd_jax_workdir"] > FORMAT:
            raise UserError(f"{folder} was written by a newer rtd_jax. Upgrade to read it.")
        if stored["rtd_jax_workdir"] == 1:
            _upgrade(stored)
        schema = {"pretrain": PretrainConfig, "finetune": FinetuneConfig}[stored["kind"]]
        config: Any = msgspec.convert(stored["config"], schema)
        return replace(msgspec.convert(stored, RunRecord), config=config)


def _upgrade(stored: dict[str, Any]) -> None:
    """Format 1 named heads after tasks, and gave a masked language model a discriminator."""
    notes, objective = stored["notes"], stored["config"].get("objective", {})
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


def write_record(folder: Folder, record: RunRecord) -> None:
    header = {"rtd_jax_workdir": FORMAT, "kind": kind_of(record.config)}
    folder.write_json(_RECORD, header | asdict(record))


def earlier_record(folder: Folder) -> RunRecord | None:
    """The record of the run that a folder holds. A folder with others' files in our way raises."""
    if folder.path.is_file():
        raise UserError(f"The workdir {folder} is a file. Choose a folder.")
    if is_workdir(folder):
        return read_record(folder)
    if in_the_way := [name for name in folder.files() if name.startswith((_RECORD, *_WRITTEN))]:
        raise UserError(
            f"{folder} is not the workdir of a run, and training there would overwrite "
            f"{in_the_way[0]}. Choose another --workdir."
        )
    return None


def require_outside(folder: Folder, inputs: Iterable[File]) -> None:
    """Refuses an input that lies where the run writes, or clears what it wrote."""

    def real(place: str) -> PurePath:
        place = place.removeprefix("file://")
        return PurePath(place) if is_remote(place) else Path(place).expanduser().resolve()

    written = [real(f"{folder}/{name}") for name in (_RECORD, *_WRITTEN, "corpus")]
    for file in inputs:
        if any(map(real(file.location).is_relative_to, written)):
            raise UserError(
                f"{file.name} is an input, and lies where the run in {folder} writes. Move it, or "
                "choose another --workdir."
            )


def require_same_recipe(folder: Folder, record: RunRecord, now: RunConfig) -> None:
    """Refuses to resume with other settings. `train.steps` may grow."""
    if kind_of(earlier := record.config) != kind_of(now):
        raise UserError(f"{folder} holds a {kind_of(earlier)} run. Choose another --workdir.")
    before, after = (dict(flatten(asdict(config))) for config in (earlier, now))
    if after.get("train.steps", 0) > before.get("train.steps", 0):
        del before["train.steps"]
    free = (*_FREE, *NEW_TOKENIZER) if record.notes.given_tokenizer else _FREE
    # A run may have begun with a release that guessed these. Its files are checked all the same.
    unset = tuple(key for key in _ONCE_GUESSED if before.get(key) in (None, "auto"))
    _refuse_changes(
        folder, {k: v for k, v in before.items() if not k.startswith(free + unset)}, after
    )


def require_same_inputs(folder: Folder, earlier: RunRecord, now: RunRecord) -> None:
    """The labels count too, since a later release may read the same file in another way."""
    before, after = (
        each.inputs | {"labels": list(encoder_among(each.networks)["labels"])}
        for each in (earlier, now)
    )
    _refuse_changes(folder, dict.fromkeys(after) | before, after)


def _refuse_changes(folder: Folder, before: dict[str, Any], after: dict[str, Any]) -> None:
    changes = [
        f"  {key}: {value!r} in the workdir, {after.get(key)!r} now"
        for key, value in before.items()
        if after.get(key) != value
    ]
    if changes:
        raise UserError(
            f"{folder} holds a run that differs from this one:\n"
            + "\n".join(changes)
            + "\nTo resume it, undo the change. To start a new run, choose another --workdir."
        )
