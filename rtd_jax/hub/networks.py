"""Reads and writes a whole network: config.json and the weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from rtd_jax.batch import Params, Vocabulary
from rtd_jax.errors import UserError
from rtd_jax.hub.configs import class_name, family_of, to_config, to_spec
from rtd_jax.hub.files import Tensors, read_object, read_tensors
from rtd_jax.hub.layout import PREFIXES, Slot, body_slots, head_slots
from rtd_jax.specs import NetworkSpec
from rtd_jax.storage import Folder

# Tensors that releases carry and that no prediction of ours depends on.
_UNUSED = re.compile(r"embeddings\.(position|token_type)_ids|cls\.seq_relationship\.(weight|bias)")
# Tied tensors: a file may hold the copy, the original or both.
_ORIGINALS = {
    "generator_lm_head.weight": "embeddings.word_embeddings.weight",
    "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "decoder.weight": "embeddings.tok_embeddings.weight",
}

NOTES_FORMAT = 1


@dataclass(frozen=True)
class Network:
    """A network's description and its float32 weights, laid out as `nn` builds them.

    A BERT pooler that the head does not use is kept as `params["pooler"]`, for fine-tuning.
    """

    spec: NetworkSpec
    params: Params
    notes: dict[str, Any] = field(default_factory=dict)  # kept in config.json, under "rtd_jax"


def to_tensors(network: Network) -> Tensors:
    """The weights under their names in transformers, without the rows that alignment added."""
    spec = network.spec
    prefix = "" if class_name(spec).endswith("Model") else PREFIXES[spec.family]
    body = body_slots(spec, pooler="pooler" in network.params)
    tensors = {}
    for start, slots in [(prefix, body), ("", head_slots(spec))]:
        for slot in slots:
            *parents, leaf = slot.path.split("/")
            value = np.asarray(_branch(network.params, parents)[leaf], np.float32)
            value = value.T if slot.transposed else value
            value = value[: spec.vocab_size] if slot.aligned else value
            for name, part in zip(slot.names, np.split(value, len(slot.names)), strict=True):
                tensors[start + name] = np.ascontiguousarray(part)
    return tensors


def write_network(folder: Path, network: Network, vocabulary: Vocabulary) -> None:
    """Writes config.json and model.safetensors."""
    notes = {"rtd_jax": {"format": NOTES_FORMAT} | network.notes} if network.notes else {}
    Folder(folder).write_json("config.json", to_config(network.spec, vocabulary) | notes)
    save_file(to_tensors(network), folder / "model.safetensors", metadata={"format": "pt"})
    # safetensors makes its file private, whatever the umask says.
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)


def read_network(folder: Path) -> Network:
    """Reads an ELECTRA, BERT or ModernBERT model with its head. Every tensor is accounted for."""
    folder = Path(folder)
    config = read_object(folder / "config.json")
    with _blaming(folder / "config.json"):
        family = family_of(config)
    notes = dict(config.get("rtd_jax") or {})
    if notes.pop("format", NOTES_FORMAT) > NOTES_FORMAT:
        raise UserError(f"{folder} was exported by a newer rtd_jax. Upgrade to read it.")
    stored = read_tensors(folder)
    with _blaming(folder):
        tensors = _standard(stored, PREFIXES[family])
    with _blaming(folder / "config.json"):
        spec = to_spec(config, tensors)
    with _blaming(folder):
        return Network(spec, _to_params(spec, tensors), notes)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _standard(stored: Tensors, prefix: str) -> Tensors:
    """Each tensor that counts, once, under its present name and without the body's prefix."""
    tensors: Tensors = {}
    stored_as: dict[str, str] = {}
    for stored_name, tensor in stored.items():
        name = stored_name.removeprefix(prefix)
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
        name = _ORIGINALS.get(name, name)
        if name in tensors and not np.array_equal(tensors[name], tensor):
            raise UserError(
                f"{stored_name} and {stored_as[name]} differ, but must be one tensor. "
                "An output layer that is not tied to the token table is not supported."
            )
        if not _UNUSED.fullmatch(name):
            tensors[name], stored_as[name] = tensor, stored_name
    return tensors


def _to_params(spec: NetworkSpec, tensors: Tensors) -> Params:
    pooler = any(name.startswith("pooler.") for name in tensors)
    slots = [*body_slots(spec, pooler=pooler), *head_slots(spec)]
    expected = {name for slot in slots for name in slot.names}
    unknown = tensors.keys() - expected
    if spec.family == "electra":
        # Early conversions have a projection even at equal widths, where transformers skips it.
        unknown -= {"embeddings_project.weight", "embeddings_project.bias"}
    problems = [
        f"{kind} tensors: {_some(names)}"
        for kind, names in [("missing", expected - tensors.keys()), ("unknown", unknown)]
        if names
    ]
    if problems:
        raise UserError(
            f"The weights do not fit config.json. There are {'; and '.join(problems)}. "
            "Check that both come from one model, of a stock transformers class."
        )

    params: Params = {}
    for slot in slots:
        value = np.concatenate([_checked(slot, name, tensors[name]) for name in slot.names])
        if slot.aligned:
            value = np.pad(value, [(0, spec.table_rows - len(value))] + [(0, 0)] * (value.ndim - 1))
        *parents, leaf = slot.path.split("/")
        _branch(params, parents)[leaf] = np.ascontiguousarray(value.T if slot.transposed else value)
    return params


def _checked(slot: Slot, name: str, tensor: np.ndarray) -> np.ndarray:
    if tensor.shape != slot.shape:
        raise UserError(
            f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(slot.shape)}. "
            "Check that both come from one model."
        )
    if "float" not in tensor.dtype.name:
        raise UserError(f"{name} holds {tensor.dtype} values. Use a model that is not quantized.")
    tensor = tensor.astype(np.float32, copy=False)
    if not np.isfinite(tensor).all():
        raise UserError(f"{name} holds NaN or infinity. Use another copy or an earlier checkpoint.")
    return tensor


def _branch(tree: Params, keys: list[str]) -> Params:
    for key in keys:
        tree = tree.setdefault(key, {})
    return tree


def _some(names: set[str], shown: int = 6) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest
