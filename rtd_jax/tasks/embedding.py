"""Embedding: a text's vector is drawn to that of its answer, and from all others in the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.checkpoints.metadata import Metadata, Pooling, TaskSpec
from rtd_jax.config.settings import FinetuneConfig, TaskConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.pieces import IGNORED, Piece
from rtd_jax.data.reading import ReadLog
from rtd_jax.errors import UserError
from rtd_jax.models.network import Network
from rtd_jax.nn.pooling import pool, unit_length
from rtd_jax.objectives.losses import masked_sum, mean
from rtd_jax.tasks.batches import TaskBatches
from rtd_jax.tasks.examples import Example, Labels, Prediction
from rtd_jax.tasks.head import EncodedExample, Head, Outputs, room_for
from rtd_jax.tasks.metrics import ranking_scores
from rtd_jax.tasks.objective import TaskObjective, opens_piece
from rtd_jax.tasks.reader import Reader
from rtd_jax.tasks.retrieval import CANDIDATE, DOCUMENT, PAIR, Query, read_retrieval
from rtd_jax.tasks.scorer import Scorer
from rtd_jax.tasks.task import TaskKind
from rtd_jax.training.objective import LossOutput, Sums

# Raw documents give pairs of two random stretches, of so many tokens.
_QUERY_TOKENS, _ANSWER_TOKENS = (8, 24), (32, 64)
_LEAST_PAIRS = 8192  # in an epoch. Few documents are each cut several times
_QUERIES_AT_ONCE = 256


class PairReader(Reader):
    tuple_fields: ClassVar = [("query", "positive"), ("query", "positive", "negative")]

    def read(
        self, source: str, config: TaskConfig, log: ReadLog, *, labelled: bool
    ) -> tuple[list[Example], TaskSpec]:
        return read_retrieval(source, config, log, training=False), self.spec

    def read_training(
        self, source: str, config: TaskConfig, log: ReadLog
    ) -> tuple[list[Example], TaskSpec]:
        return read_retrieval(source, config, log, training=True), self.spec

    def fit(self, examples: Sequence[Example]) -> tuple[TaskSpec, Labels]:
        answers = {text for each in examples for text in each.texts[each.target == PAIR :]}
        if len(answers) < 2:
            raise UserError(
                f"{examples[0].origin.file} has only one document or answer, so there is nothing "
                "to tell it from. Give several, with a blank line between documents."
            )
        return self.spec, Labels()

    def spell(self, example: Example) -> str:
        if example.target == DOCUMENT:
            return f"a raw document, to cut pairs from: {example.texts[0]!r}"
        return f"the query {example.texts[0]!r} and its answer {example.texts[1]!r}"

    def is_among(self, example: Example, training: set[tuple[str, ...]]) -> bool:
        """A collection's documents may be trained on. Only its queries must be new."""
        return example.target != CANDIDATE and example.texts in training


class VectorHead(Head):
    """A piece's target names an answer: 2 n for a query that has answer n, and 2 n + 1 for n."""

    layer = "none"
    predicts = False

    @staticmethod
    def new_spec(spec: TaskSpec, config: FinetuneConfig, model: Metadata) -> TaskSpec:
        pooling = model.pooling or Pooling("mean", normalize=True)
        pooling = replace(pooling, max_length=spec.sequence_length)
        return replace(spec, pooling=pooling, temperature=config.train.temperature)

    def encode(self, examples: Sequence[Example]) -> list[EncodedExample]:
        """A document is not cut yet. It stands for a pair: a stretch of it, and itself."""
        texts = list(dict.fromkeys(text for example in examples for text in example.texts))
        ids: list[np.ndarray] = []
        for first in range(0, len(texts), 4096):
            ids += self.tokenizer.encode(list(map(self._pooling.prepared, texts[first:][:4096])))
        numbers, cases = {text: n for n, text in enumerate(texts)}, []
        random, room = np.random.default_rng(0), room_for(1, self.spec, self.tokenizer)
        for example in examples:
            found = [numbers[text] for text in example.texts]
            parts = [ids[n][:room] for n in found]
            cut = example.target != DOCUMENT and any(len(ids[n]) > room for n in found)
            whole = ids[found[0]] if example.target == DOCUMENT else None
            if whole is not None:
                size = min(_QUERY_TOKENS[1], room, -(-len(whole) // 2))
                parts, found = [self._stretch(whole, size, random), *parts], 2 * found
            targets = [2 * found[len(found) > 1], *(2 * n + 1 for n in found[1:])]
            cases.append(
                EncodedExample(example, list(map(self._piece, parts, targets)), whole, cut)
            )
        return cases

    def decode(self, case: EncodedExample, outputs: Outputs) -> Prediction:
        return {"vectors": outputs}

    def batches(
        self, versions: Sequence[Sequence[EncodedExample]], batch_size: int, max_length: int
    ) -> TaskBatches:
        cases = versions[0]
        if batch_size < 2:
            raise UserError("train.batch_size must be 2 or more, since the others are negatives.")
        if cases[0].example.target == PAIR:
            lengths = np.zeros((len(cases), max(len(case.pieces) for case in cases)), int)
            for row, case in zip(lengths, cases, strict=True):
                row[: len(case.pieces)] = [len(piece.tokens) for piece in case.pieces]
            return TaskBatches(lengths, lambda *at: cases[at[2]].pieces, batch_size, max_length)

        repeats = min(-(-_LEAST_PAIRS // len(cases)), 16)
        tokens = np.tile([len(case.places) for case in cases], repeats)
        random = np.random.default_rng(0)
        drawn = [
            random.integers(*x, len(tokens), endpoint=True) for x in (_QUERY_TOKENS, _ANSWER_TOKENS)
        ]
        room = room_for(1, self.spec, self.tokenizer)
        sizes = np.minimum(np.minimum(drawn, [-(-tokens // 2), tokens]), room).T

        def draw(seed: int, epoch: int, index: int) -> list[Piece]:
            case, random = cases[index % len(cases)], np.random.default_rng([seed, epoch, index])
            return [
                self._piece(self._stretch(case.places, size, random), piece.targets[0])
                for size, piece in zip(sizes[index], case.pieces, strict=True)
            ]

        return TaskBatches(sizes + 2, draw, batch_size, max_length)

    def objective(self, model: Network, batches: TaskBatches) -> TaskObjective:
        slots = batches.most_pieces
        return _Contrast(self.loss, model, self._pooling, self.spec.temperature, slots)

    @property
    def _pooling(self) -> Pooling:
        assert self.spec.pooling
        return self.spec.pooling

    def _piece(self, ids: np.ndarray, target: int) -> Piece:
        tokens, types = self.tokenizer.add_special_tokens(ids)
        return Piece(tokens, types, np.broadcast_to(np.int32(target), len(tokens)))

    def _stretch(self, ids: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
        """So many tokens, from the start of a random word."""
        start = random.integers(len(ids) - size + 1)
        while start and self._continues[ids[start]] and random.random() > 0.01:
            start -= 1
        return ids[start : start + size]

    @cached_property
    def _continues(self) -> np.ndarray:
        vocabulary = self.tokenizer.vocabulary_with_words()
        return np.isin(np.arange(vocabulary.size), vocabulary.continuing_ids)


@dataclass(frozen=True)
class _Contrast(TaskObjective):
    """A softmax over every answer in the global batch. Copies of a query's own all count."""

    pooling: Pooling
    temperature: float
    slots: int  # the most pieces in a row
    whole_batch = True

    def outputs(self, params: Params, batch: Batch, keys: Array, step: Array | None) -> Array:
        hidden = super().outputs(params, batch, keys, step)
        return pool(hidden, batch.segments, self.slots, replace(self.pooling, normalize=True))

    def loss(self, outputs: Array, batch: Batch, counts: Sums) -> LossOutput:
        members = batch.segments[:, None] == 1 + jnp.arange(self.slots)[:, None]
        targets = jnp.where(members, batch.targets[:, None], IGNORED).max(-1).ravel()
        vectors = outputs.reshape(len(targets), -1)
        is_query, is_answer = ((targets >= 0) & (targets % 2 == side) for side in (0, 1))
        logits = jnp.where(is_answer, vectors @ vectors.T / self.temperature, -1e9)
        own = jnp.where(targets == targets[:, None] + 1, logits, -1e9)
        total = masked_sum(jax.nn.logsumexp(logits, 1) - jax.nn.logsumexp(own, 1), is_query)
        sums = {"loss": total, "targets": is_query.sum(dtype=jnp.float32)}
        return LossOutput(mean(total, counts["targets"]), sums)

    def count(self, batch: Batch, keys: Array) -> Sums:
        return {"targets": (opens_piece(batch) & (batch.targets % 2 == 0)).sum(dtype=jnp.float32)}


class SearchScorer(Scorer):
    main_score = "ndcg_at_10"
    gives_loss = True
    scores_before_training = True

    def score(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        """Each query is searched for among all the file's answers, by cosine."""
        candidates: dict[str, np.ndarray] = {}
        queries: dict[Any, tuple[np.ndarray, dict[str, float]]] = {}
        for example, prediction in zip(examples, predictions, strict=True):
            first, *others = prediction["vectors"]
            if example.target == CANDIDATE:
                candidates[str(example.id)] = first
            elif isinstance(example.target, Query):
                queries[example.id] = first, example.target.gains
            else:
                answers = example.texts[example.target == PAIR :]
                candidates |= dict(zip(answers, others, strict=True))
                queries.setdefault(example.texts[0], (first, {}))[1][answers[0]] = 1.0

        places = {name: place for place, name in enumerate(candidates)}
        table = np.asarray(unit_length(jnp.array(np.stack(list(candidates.values())))))
        asked, ranks, losses = list(queries.values()), [], []
        for start in range(0, len(asked), _QUERIES_AT_ONCE):
            vectors, judged = zip(*asked[start : start + _QUERIES_AT_ONCE], strict=True)
            similarities = np.asarray(unit_length(jnp.array(np.stack(vectors)))) @ table.T
            for row, gains in zip(similarities / self.spec.temperature, judged, strict=True):
                ranks.append([(_rank(row, places.get(name)), x) for name, x in gains.items()])
                if own := [row[places[name]] for name in gains if name in places]:
                    losses.append(np.logaddexp.reduce(row) - np.logaddexp.reduce(own))
        return {"loss": float(np.mean(losses))} | ranking_scores(ranks)


def _rank(row: np.ndarray, place: int | None) -> float:
    """From 1. A tie goes to the others, so vectors that are all alike do not look perfect."""
    return np.inf if place is None else int((row >= row[place]).sum())


def _defaults_for(model: Metadata) -> dict[str, Any]:
    """A sentence encoder keeps its length, and has much to lose at the usual rate.

    Any other has to learn which words matter, and a rare word's embedding gets few updates.
    """
    if not model.pooling:
        return {"optimizer.token_rate_factor": 20, "optimizer.layer_decay": 1}
    return {"train.sequence_length": model.pooling.max_length, "optimizer.learning_rate": 2e-5}


EMBEDDING = TaskKind(
    "sentence encoder, for search",
    PairReader,
    VectorHead,
    SearchScorer,
    defaults={"train.batch_size": 64, "train.sequence_length": 256, "train.dropout": 0},
    defaults_for=_defaults_for,
    least_epochs=1,
    ample_epochs=10,
)
