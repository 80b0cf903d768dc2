"""Evaluating a pre-trained model on text: during a run, and for `rtd evaluate`."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rtd_jax.checkpoints.metrics import ON_TRAINING_DATA, MetricsLine, without_nan
from rtd_jax.config.parsing import update
from rtd_jax.config.settings import DataConfig
from rtd_jax.data import preparing
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.corpus import Corpus, Stream
from rtd_jax.data.order import draw_lots
from rtd_jax.data.packing import Rows
from rtd_jax.data.pairing import paired
from rtd_jax.inference.loading import load_model
from rtd_jax.models.stored import StoredModel
from rtd_jax.objectives.catalog import stored_objective, vocabulary_for
from rtd_jax.objectives.evaluation import Evaluation, Watcher
from rtd_jax.objectives.objective import PretrainObjective
from rtd_jax.runs.prepare import Sources, named, open_corpora, require_tokenizer
from rtd_jax.runs.task_scores import evaluate_task
from rtd_jax.storage.folder import Folder, Location
from rtd_jax.tasks.catalog import task_of
from rtd_jax.training.parallel import DeviceLayout
from rtd_jax.training.trainer import Trainer

log = logging.getLogger(__name__)

_TOKENS_PER_DEVICE = 2048


def evaluate(model: Location | StoredModel, data: Sources, **reading: Any) -> dict[str, Any]:
    """A fine-tuned model's scores on labelled data, or a pre-trained one's figures on text."""
    stored = load_model(model)
    stored.require_exact()
    task = task_of(stored)
    with named(data, columns=task.reader.tuple_fields if task else ()) as names:
        if task:
            return evaluate_task(task, stored, names, reading)
        return _on_text(stored, names, reading)


def _on_text(stored: StoredModel, names: list[str], reading: dict[str, Any]) -> dict[str, Any]:
    """On all of the given text, or on the held-out part of the given corpora."""
    settings = update(DataConfig(heldout_share=0), reading)
    objective, params = stored_objective(stored)
    length = objective.config.train.sequence_length
    with tempfile.TemporaryDirectory() as scratch:
        remark: MetricsLine = {}
        if texts := open_corpora(names):
            require_tokenizer(texts, names, stored.tokenizer, stored.name)
            streams, remark = _heldout(texts)
        else:
            preparing.prepare(names, Folder(scratch), stored.tokenizer, settings)
            texts = [Corpus.open(Folder(scratch))]
            streams = [texts[0].train]
        objective = replace(
            objective, vocabulary=vocabulary_for(objective.config, stored.tokenizer, texts)
        )
        layout = DeviceLayout("jit")
        rows = _Sample(streams, objective)
        each = max(1, _TOKENS_PER_DEVICE // length)
        figures = Evaluation(objective, layout, rows.take, rows.count, each)(layout.place(params))
    return without_nan({"step": stored.run.step if stored.run else None} | figures | remark)


@dataclass(frozen=True)
class HeldOut:
    """A run's evaluation, as a function of its parameters."""

    figures: Evaluation
    remark: MetricsLine
    watch: Watcher | None

    @classmethod
    def of(
        cls,
        objective: PretrainObjective,
        trainer: Trainer,
        texts: Sequence[Corpus],
        watch: Watcher | None,
    ) -> "HeldOut":
        (streams, remark), config = _heldout(texts), objective.config
        most = config.evaluation.rows
        rows, each = _Sample(streams, objective, most), trainer.microbatch_size
        return cls(
            Evaluation(objective, trainer.layout, rows.take, rows.count, each), remark, watch
        )

    def __call__(self, params: Params) -> MetricsLine:
        return self.figures(params, self.watch) | self.remark


def _heldout(texts: Sequence[Corpus]) -> tuple[list[Stream], MetricsLine]:
    """The streams to evaluate on, and what their figures must say of themselves."""
    if streams := [text.heldout for text in texts if text.heldout.tokens]:
        return streams, {}
    log.warning(
        'No document was held out, so the "held-out" figures are on training text and flatter '
        "the model. Prepare more documents, or hold out a larger share of them."
    )
    return [text.train for text in texts], {ON_TRAINING_DATA: True}


class _Sample:
    """Evenly spaced rows of some streams, numbered from 0. Later numbers give padding."""

    def __init__(
        self, streams: Sequence[Stream], objective: PretrainObjective, most: int = 2**31
    ) -> None:
        length, self._vocabulary = objective.config.train.sequence_length, objective.vocabulary
        self._rows = [Rows(stream, length, self._vocabulary) for stream in streams]
        self._pairs = bool(objective.config.objective.same_document_weight)
        self._total = sum(map(len, self._rows))
        self.count = min(self._total, most)

    def take(self, numbers: np.ndarray) -> Batch:
        batch = self._single(numbers)
        if not self._pairs:
            return batch
        donors = self._single((numbers + self.count // 2) % self.count)
        return paired(batch, donors, draw_lots(numbers, batch), self._vocabulary)

    def _single(self, numbers: np.ndarray) -> Batch:
        wanted = numbers.astype(np.int64) * self._total // self.count
        batch = self._rows[0].take(wanted)
        for before, rows in zip(self._rows, self._rows[1:], strict=False):
            wanted = wanted - len(before)
            later = rows.take(wanted[wanted >= 0])
            batch.tokens[wanted >= 0], batch.segments[wanted >= 0] = later.tokens, later.segments
        return batch
