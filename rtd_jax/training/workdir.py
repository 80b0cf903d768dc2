"""A run's folder, and the record in it that says what the run is."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rtd_jax.errors import UserError
from rtd_jax.recipes import flatten
from rtd_jax.specs import NetworkSpec, PairSpec
from rtd_jax.storage import Folder

FORMAT = 1
_RECORD = "config.json"
_WRITTEN = (
    "metrics.jsonl",
    "sentences.json",
    "report.html",
    "checkpoints/",
    "tensorboard/",
    "tokenizer/",
)
# These settings change how a run is carried out, not what it learns.
_FREE = ("hardware.", "parallel.", "checkpoint.", "log.", "evaluation.", "profile.", "train.max_")


@dataclass(frozen=True)
class Record:
    """`config.json`. With the tokenizer and a checkpoint, it is all that loading a model needs."""

    kind: Literal["pretrain", "finetune"]
    config: dict[str, Any]
    networks: dict[str, NetworkSpec]  # "generator" and "discriminator", or "model"
    inputs: dict[str, str]  # fingerprints of what the run learns from, which a resume must match
    notes: dict[str, Any] = field(default_factory=dict)  # whatever else its workflow wants kept

    @property
    def pair(self) -> PairSpec:
        """The networks of a pre-training run."""
        return PairSpec(
            self.networks["generator"],
            self.networks["discriminator"],
            self.notes["embeddings"],
            self.notes["generator_kind"],
        )


def is_workdir(folder: Folder) -> bool:
    if not folder.has(_RECORD):
        return False
    fields = folder.read_json(_RECORD)
    return isinstance(fields, dict) and "rtd_jax_workdir" in fields


def read_record(folder: Folder) -> Record:
    fields = folder.read_json(_RECORD)
    try:
        if fields.pop("rtd_jax_workdir") > FORMAT:
            raise UserError(f"{folder} was written by a newer rtd_jax. Upgrade to read it.")
        networks = {name: NetworkSpec.from_json(spec) for name, spec in fields["networks"].items()}
        return Record(**fields | {"networks": networks})
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder}/{_RECORD} is damaged: {error!r}.") from None


def write_record(folder: Folder, record: Record) -> None:
    folder.write_json(_RECORD, {"rtd_jax_workdir": FORMAT} | asdict(record))


def earlier_record(folder: Folder) -> Record | None:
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


def require_same_recipe(folder: Folder, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuses to resume with other settings. `train.steps` may grow."""
    before, after = (
        {key: list(value) if isinstance(value, tuple) else value for key, value in flatten(config)}
        for config in (earlier, now)
    )
    if after.get("train.steps", 0) > before.get("train.steps", 0):
        del before["train.steps"]
    _refuse_changes(folder, {k: v for k, v in before.items() if not k.startswith(_FREE)}, after)


def require_same_inputs(folder: Folder, earlier: dict[str, str], now: dict[str, str]) -> None:
    _refuse_changes(folder, dict.fromkeys(now) | earlier, now)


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
