"""What a MODEL argument names: a workdir, a Hugging Face folder or a hub name."""

import os
from dataclasses import dataclass, replace
from typing import Any, get_args

from rtd_jax import hub
from rtd_jax.config import Dtype
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError, suggest
from rtd_jax.hub import Network
from rtd_jax.nn.pair import discriminator_params, generator_params
from rtd_jax.storage import Folder, Location
from rtd_jax.training.checkpoints import Checkpoints
from rtd_jax.training.metrics import Line, read_metrics
from rtd_jax.training.workdir import Record, is_workdir, read_record


@dataclass(frozen=True)
class StoredRun:
    """The run that a model came from, up to the checkpoint that was loaded."""

    folder: Folder
    record: Record
    step: int
    metrics: list[Line]
    params: dict[str, Any]  # all that the run trains, as its objective lays them out


@dataclass(frozen=True)
class Stored:
    name: str
    tokenizer: Tokenizer
    network: Network  # the discriminator, or whatever else the model is
    generator: Network | None = None  # only a pre-training workdir has both
    run: StoredRun | None = None  # None for a Hugging Face model
    dtype: Dtype = "float32"  # in which it scores, embeds and predicts

    @property
    def electric_rate(self) -> float | None:
        """The selection rate of a model whose head gives Electric's energies, and else None."""
        if not self.run:
            return (
                self.network.notes.get("electric_rate") if self.network.spec.head == "rtd" else None
            )
        objective = self.run.record.config.get("objective", {})
        return objective["selection_rate"] if objective.get("name") == "electric" else None


def load_model(location: Location, dtype: Dtype = "float32") -> Stored:
    if dtype not in get_args(Dtype):
        raise UserError(f"dtype cannot be {dtype!r}. {suggest(str(dtype), get_args(Dtype))}")
    name, folder = os.fspath(location), Folder(location)
    if is_workdir(folder):
        return replace(_load_workdir(folder), dtype=dtype)
    path = folder.pull_all() if folder.remote else hub.fetch(name)
    network = hub.read_network(path)
    tokenizer = Tokenizer.load(path, name)
    if tokenizer.vocabulary.size > network.spec.vocab_size:
        raise UserError(
            f"The tokenizer of {name} has {tokenizer.vocabulary.size} tokens, but its model has "
            f"embeddings for only {network.spec.vocab_size}. They do not belong together."
        )
    return Stored(name, tokenizer, network, dtype=dtype)


def _load_workdir(folder: Folder) -> Stored:
    record, checkpoints = read_record(folder), Checkpoints(folder / "checkpoints")
    step = checkpoints.latest_sound(tidy=False)
    if step is None:
        raise UserError(f"The run in {folder} has no checkpoint yet. Let it train for longer.")
    params = checkpoints.read(step)["params"]
    metrics = [line for line in read_metrics(folder) if line["step"] <= step]
    run = StoredRun(folder, record, step, metrics, params)
    tokenizer = Tokenizer.load((folder / "tokenizer").pull_all(), str(folder))
    if tokenizer.fingerprint != record.inputs.get("tokenizer", tokenizer.fingerprint):
        raise UserError(f"{folder}/tokenizer is not the tokenizer that this run was trained with.")
    if record.kind == "finetune":
        return Stored(str(folder), tokenizer, Network(record.networks["model"], params), run=run)
    pair, generator = record.pair, None
    if pair.kind != "uniform":
        generator = Network(pair.generator, generator_params(pair, params))
    if generator and pair.kind == "alone":
        return Stored(str(folder), tokenizer, generator, run=run)
    discriminator = Network(pair.discriminator, discriminator_params(pair, params))
    return Stored(str(folder), tokenizer, discriminator, generator, run)
