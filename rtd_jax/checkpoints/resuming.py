"""Whether a command means the run that its workdir holds, and with what settings that goes on."""

from typing import Any, cast

from rtd_jax.checkpoints.workdir import RunRecord, encoder_among, kind_of
from rtd_jax.config.parsing import update
from rtd_jax.config.request import NEW_TOKENIZER, AnyRunConfig, Request, open_settings, values_of
from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder

# These settings change how a run is carried out, not what it learns.
_FREE = ("hardware.", "parallel.", "checkpoint.", "log.", "evaluation.", "profile.")
_FREE_IN_TRAIN = ("train.max_skipped_steps", "train.seeds")


def resumed_config(
    folder: Folder, record: RunRecord, request: Request[AnyRunConfig]
) -> AnyRunConfig:
    """The run's own settings, whatever the defaults are now. `train.steps` may grow.

    It refuses a change to any that the user gave, then or now.
    """
    if (kind := kind_of(record.config)) != kind_of(request.config):
        raise UserError(f"{folder} holds a {kind} run. Choose another --workdir.")
    before, now = values_of(record.config), values_of(request.config)
    taken = {key: x for key, x in now.items() if key.startswith(_FREE + _FREE_IN_TRAIN)}
    taken |= {key: now[key] for key in record.unknown if key in request.given}

    fixed = {*record.given, *request.given}
    if "recipe" in record.given and before["recipe"] != now["recipe"]:
        fixed = set(before)  # another recipe will do, if it comes to the same
    fixed -= {"recipe", *open_settings(request.config)}
    if record.notes.given_tokenizer:
        fixed -= set(NEW_TOKENIZER)
    # A run that only changed a vocabulary holds no networks to train.
    can_grow = "train.steps" in fixed and "transferred" not in record.networks
    if before.get("train.minutes"):  # which has settled these once and for all
        fixed -= {"train.steps", "optimizer.warmup_steps"}
        fixed -= set() if now["train.minutes"] else {"train.minutes"}
    elif can_grow and now["train.steps"] > before["train.steps"]:
        taken["train.steps"] = now["train.steps"]

    _refuse_changes(folder, {k: x for k, x in before.items() if k in fixed - taken.keys()}, now)
    return cast(AnyRunConfig, update(record.config, taken))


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
