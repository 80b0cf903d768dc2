"""A new family, term, objective and task, each made of a few lines and one more in a table."""

import json
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from hub_models import run_stock
from runs import pretrain_arguments

import rtd_jax
from rtd_jax.data.pieces import IGNORED
from rtd_jax.models.bert import Bert
from rtd_jax.models.catalog import FAMILIES
from rtd_jax.objectives import terms
from rtd_jax.objectives.catalog import OBJECTIVES
from rtd_jax.objectives.losses import masked_sum
from rtd_jax.objectives.mlm import MaskedLanguageModelling
from rtd_jax.objectives.objective import Term
from rtd_jax.tasks.catalog import TASKS
from rtd_jax.tasks.classification import ClassReader
from rtd_jax.tasks.objective import Loss
from rtd_jax.tasks.scorer import Scorer
from rtd_jax.tasks.task import TaskKind
from rtd_jax.tasks.whole_texts import WholeTextHead

pytestmark = pytest.mark.slow


@dataclass(frozen=True, kw_only=True)
class Ernie(Bert):
    """transformers has a class of this name, with BERT's tensors under another prefix."""

    family, title, architecture = "ernie", "An ERNIE", "ernie"
    class_prefix, tensor_prefix = "Ernie", "ernie."

    def for_pretraining(self):
        return self


class Shrinking(Term):
    """Draws the hidden states towards zero."""

    name, weight = "shrinking", 0.5

    def count(self, batch, masked):
        return (batch.segments > 0).sum(dtype=float)

    def __call__(self, params, seen):
        return {"shrinking_loss": masked_sum((seen.hidden**2).mean(-1), seen.batch.segments > 0)}


class Copying(MaskedLanguageModelling):
    """It reads the clean text, and must give back the selected tokens."""

    method = "Pre-trained by copying"

    def mask(self, batch, key):
        return super().mask(batch, key)._replace(tokens=batch.tokens)


def clustering_losses(states, batch):
    """Texts with one label draw together, and apart from all others in the batch."""
    vectors, labels = states.reshape(-1, states.shape[-1]), batch.targets.ravel()
    rivals = (labels != IGNORED) & ~jnp.eye(len(labels), dtype=bool)
    logits = jnp.where(rivals, vectors @ vectors.T / 8, -1e9)
    alike = jnp.where(labels == labels[:, None], logits, -1e9)
    return (jax.nn.logsumexp(logits, 1) - jax.nn.logsumexp(alike, 1)).reshape(states.shape[:2])


class ClusterHead(WholeTextHead):
    layer, problem_type, loss = "none", None, Loss(clustering_losses, whole_batch=True)

    def target(self, example):
        return np.int32(self.labels.class_of(example.target))

    def decode(self, case, outputs):
        return {"vector": outputs[0][0].tolist()}


class NeighbourScorer(Scorer):
    def score(self, examples, predictions):
        vectors = np.array([each["vector"] for each in predictions])
        nearest = (vectors @ vectors.T - 1e9 * np.eye(len(examples))).argmax(1)
        labels = np.array([example.target for example in examples])
        return {"accuracy": float(np.mean(labels == labels[nearest]))}


CLUSTERING = TaskKind("encoder for clustering", ClassReader, ClusterHead, NeighbourScorer)


def test_they_train_load_predict_and_export(rtd, text_file, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "ernie", Ernie)
    monkeypatch.setitem(OBJECTIVES, "copying", Copying)
    monkeypatch.setattr(terms, "OPTIONAL_TERMS", [Shrinking])
    monkeypatch.setitem(TASKS, "clustering", CLUSTERING)

    run, settings = tmp_path / "run", {"model_architecture": "ernie", "objective_name": "copying"}
    settings["objective_selection_rate"] = 1
    _, output, _ = rtd(*pretrain_arguments(text_file, run, model_dropout=0, **settings), "--json")
    figures = json.loads(output)
    assert figures["generator_loss"] < 0.9 * math.log(512) and figures["shrinking_loss"] < 1
    assert figures["loss"] == pytest.approx(
        figures["generator_loss"] + figures["shrinking_loss"] / 2
    )
    assert rtd_jax.load(run).export(tmp_path / "first")["class"] == "ErnieForMaskedLM"
    assert "Pre-trained by copying" in (tmp_path / "first/README.md").read_text()

    words = ["the", "of", "a", "is", "in", "to", "and", "for"]
    rows = [f"{word} {label} {word},{label}\n" for word in words for label in ("class", "value")]
    (file := tmp_path / "task.csv").write_text("".join(["text,label\n", *rows]))
    settings = {"train.epochs": 40, "optimizer.learning_rate": 0.01, "hardware.microbatch_size": 1}
    result = rtd_jax.finetune(
        tmp_path / "first",
        task="clustering",
        train=file,
        validation=file,
        workdir=tmp_path / "tuned",
        settings=settings | {"train.dropout": 0},
    )
    assert result["accuracy"] == 1 and result["loss"] < 0.1

    model, out = rtd_jax.load(tmp_path / "tuned"), tmp_path / "second"
    assert model.export(out)["class"] == "ErnieModel"
    theirs = run_stock(transformers.AutoModel.from_pretrained(out), out, "a class")[0][0, 0]
    np.testing.assert_allclose(model.predict("a class")["vector"], theirs, atol=1e-4)
