"""Writes a model as a Hugging Face folder: weights, config, tokenizer and model card."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rtd_jax import hub
from rtd_jax.errors import UserError, suggest
from rtd_jax.recipes import flatten
from rtd_jax.storage import Folder, Location
from rtd_jax.views.model_card import Provenance, model_card
from rtd_jax.workflows.loading import Stored
from rtd_jax.workflows.predicting import in_target_units

_NETWORKS = ("discriminator", "generator")


def export(stored: Stored, out: Location, network: str = "discriminator") -> dict[str, Any]:
    """Writes one network to `out`, which must be new or empty, and says what was written."""
    stored = in_target_units(stored)
    chosen, tokenizer, folder = _choose(stored, network), stored.tokenizer, Folder(out)
    spec = chosen.spec
    if spec.head == "linear_mlm":
        spec = replace(spec, labels=tuple(map(tokenizer.token, range(spec.vocab_size))))
    class_name = hub.class_name(spec)
    parameters = sum(tensor.size for tensor in hub.to_tensors(chosen).values())
    frozen = stored.run and stored.run.record.notes.get("generator_kind") == "frozen"
    untrained = frozen and network == "generator"
    card = model_card(spec, class_name, parameters, None if untrained else _provenance(stored))

    with _publishing(folder) as scratch:
        written = hub.Network(spec, chosen.params, _notes(stored))
        hub.write_network(scratch, written, tokenizer.vocabulary)
        token_types = not spec.modern and spec.type_count > 1
        tokenizer.save(scratch, max_length=spec.max_positions, token_types=token_types)
        (scratch / "README.md").write_text(card, encoding="utf-8")
    return {
        "out": str(folder),
        "class": class_name,
        "parameters": parameters,
        "step": stored.run.step if stored.run else None,
        "files": folder.files(),
    }


def _choose(stored: Stored, network: str) -> hub.Network:
    if network not in _NETWORKS:
        raise UserError(f"There is no network {network!r}. {suggest(str(network), _NETWORKS)}")
    if network == "discriminator":
        return stored.network
    generator = stored.generator or stored.network
    if generator.spec.head == "cloze":
        raise UserError("transformers has no class for the two towers of Electric's generator.")
    if generator.spec.head not in ("mlm", "linear_mlm"):
        raise UserError(
            f"{stored.name} has no generator. Export it from the workdir of a run that has one."
        )
    return generator


def _notes(stored: Stored) -> dict[str, Any]:
    """What `score` and `predict` need in order to treat the export as they treat the run."""
    if not stored.run:
        return stored.network.notes
    record = stored.run.record
    notes = {"sequence_length": record.config["train"]["sequence_length"]}
    if stored.electric_rate:
        notes["electric_rate"] = stored.electric_rate
    return notes | ({"task": record.notes["task"]} if "task" in record.notes else {})


def _provenance(stored: Stored) -> Provenance | None:
    if not stored.run:
        return None
    run = stored.run
    heldout = [line for line in run.metrics if line.get("split") == "heldout"]
    base = run.record.notes.get("base_model") or run.record.notes.get("init")
    # A tokenizer may have been given, and a base model overrides the recipe's sizes.
    unused = ["tokenizer.", *["model."] * bool(base)]
    if base or run.record.notes.get("init_generator"):
        unused += [f"generator.{size}" for size in ("layers", "width", "heads", "feed", "max")]
    recipe = {
        key: value
        for key, value in flatten(run.record.config)
        if key.endswith("dropout") or not key.startswith(tuple(unused))
    }
    return Provenance(
        kind=run.record.kind,
        step=run.step,
        recipe=recipe,
        metrics=heldout[-1] if heldout else {},
        base_model=base if base and hub.is_hub_name(base) else None,  # a local path stays private
    )


@contextmanager
def _publishing(folder: Folder) -> Iterator[Path]:
    """Yields a scratch folder. Its files reach `folder` if all goes well, and otherwise none."""
    folder.require_empty()
    try:
        with ExitStack() as undo:
            if not folder.path.exists():
                folder.path.mkdir(parents=True)
                undo.callback(folder.path.rmdir)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.path) as scratch:
                yield Path(scratch)
                # Without config.json a folder is no model, so even a killed export cannot load.
                for path in sorted(Path(scratch).iterdir(), key=lambda p: p.name == "config.json"):
                    undo.callback(folder.remove, path.name)
                    path.replace(folder.path / path.name)
                    folder.push(path.name)
            undo.pop_all()
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {folder}: {error}. Nothing was exported.") from None
    folder.drop_mirror()
