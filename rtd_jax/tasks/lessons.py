"""What a teacher says of a text in each task, and how a student learns from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.checkpoints.pool import Labelled
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.pieces import IGNORED, Piece
from rtd_jax.data.reading import Origin
from rtd_jax.models.network import Network
from rtd_jax.nn.attention.mask import piece_positions
from rtd_jax.nn.pooling import similarities
from rtd_jax.objectives.losses import masked_sum, mean
from rtd_jax.tasks import raw_words
from rtd_jax.tasks.batches import TaskBatches
from rtd_jax.tasks.calibration import CalibratedHead, log_softmax
from rtd_jax.tasks.embedding import Contrast, PairBatches, links_of
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.head import EncodedExample, Outputs
from rtd_jax.tasks.objective import Loss, TaskObjective, holds_piece
from rtd_jax.tasks.raw_texts import Texts
from rtd_jax.tasks.regression import ValueHead
from rtd_jax.tasks.retrieval import DOCUMENT, PAIR
from rtd_jax.tasks.tagging import TagHead
from rtd_jax.tasks.task import Task
from rtd_jax.training.objective import LossOutput, Sums

_MOST_REPEATS = 10  # of the true examples, in an epoch
_TAUGHT = -2  # the target of a text that comes with the teacher's vector
_SOFTNESS = 0.1  # divides the cosines of teacher and student


def _cross_entropy(logits: Array, batch: Batch) -> Array:
    return -(batch.targets * jax.nn.log_softmax(logits.astype(jnp.float32))).sum(-1)


def _binary_cross_entropy(logits: Array, batch: Batch) -> Array:
    logits = logits.astype(jnp.float32)
    return (jax.nn.softplus(logits) - batch.targets * logits).sum(-1)


@dataclass(frozen=True)
class Lesson:
    """The teacher's texts are more training examples, whose targets are probabilities.

    This one is classification's. The other tasks say where they differ.
    """

    loss: ClassVar = Loss(_cross_entropy, lambda batch: batch.targets[..., 0] != IGNORED)
    texts_per_example: ClassVar = 5  # true examples are repeated until there is one for so many
    # Of a teacher's fine-tuning on a CPU: if it is narrow, and from width 512.
    teacher_steps: ClassVar[tuple[int, int] | None] = 250, 250

    task: Task  # the student's
    pool: Sequence[Labelled] = ()

    def texts_of(self, example: Example) -> Texts:
        """As a raw document would have them."""
        return example.texts

    def inputs(self, texts: Texts) -> Texts:
        """What teacher and student read of such texts."""
        return texts

    def example(self, inputs: Texts) -> Example:
        return Example(Origin("the unlabelled text", 0), inputs)

    def label(self, teacher: Task, case: EncodedExample, outputs: Outputs) -> np.ndarray:
        """What the teacher says, [places, C]."""
        return np.exp(log_softmax(self._logits(teacher, outputs[0])))

    def true_pieces(self, case: EncodedExample) -> list[Piece]:
        """With targets of the same form as the teacher's."""
        table = np.eye(len(self.task.labels) + 1, len(self.task.labels), dtype=np.float32)
        table[IGNORED] = IGNORED
        return [piece._replace(targets=table[piece.targets]) for piece in case.pieces]

    def taught_pieces(self, case: EncodedExample, said: np.ndarray) -> list[Piece]:
        return [case.pieces[0]._replace(targets=said)]

    def batches(
        self, versions: Sequence[Sequence[EncodedExample]], batch_size: int, max_length: int
    ) -> TaskBatches:
        taught = [piece for pieces in self._taught() for piece in pieces]
        true = [[piece for x in cases for piece in self.true_pieces(x)] for cases in versions]
        mixed = [pieces * self._repeats(len(pieces), len(taught)) + taught for pieces in true]
        return TaskBatches.of_pieces(mixed, batch_size, max_length, self.task.head.per_piece)

    def objective(self, model: Network, batches: TaskBatches) -> TaskObjective:
        return TaskObjective(self.loss, model, per_piece=self.task.head.per_piece)

    def _logits(self, teacher: Task, logits: np.ndarray) -> np.ndarray:
        """Calibrated, and in the order of the student's labels."""
        assert isinstance(teacher.head, CalibratedHead)
        order = np.array([teacher.labels.class_of(label) for label in self.task.labels])
        return teacher.head.calibrated(logits)[:, order]

    def _taught(self) -> list[list[Piece]]:
        cases = self.task.head.encode([self.example(each.inputs) for each in self.pool])
        return [self.taught_pieces(x, each.said) for x, each in zip(cases, self.pool, strict=True)]

    def _repeats(self, true: int, taught: int) -> int:
        return min(max(1, round(taught / self.texts_per_example / max(true, 1))), _MOST_REPEATS)


class LabelSetLesson(Lesson):
    loss = Loss(_binary_cross_entropy, holds_piece)
    teacher_steps = 750, 450  # each label has few examples

    def label(self, teacher: Task, case: EncodedExample, outputs: Outputs) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -self._logits(teacher, outputs[0])))

    def true_pieces(self, case: EncodedExample) -> list[Piece]:
        return [piece._replace(targets=piece.targets.astype(np.float32)) for piece in case.pieces]


class ValueLesson(Lesson):
    loss = ValueHead.loss

    def label(self, teacher: Task, case: EncodedExample, outputs: Outputs) -> np.ndarray:
        return np.array([[teacher.head.decode(case, outputs)["value"]]])

    def true_pieces(self, case: EncodedExample) -> list[Piece]:
        return case.pieces

    def taught_pieces(self, case: EncodedExample, said: np.ndarray) -> list[Piece]:
        spec = self.task.spec
        return super().taught_pieces(case, (said[0] - spec.target_mean) / spec.target_scale)


class TagLesson(Lesson):
    """The teacher tags words, so its tokens need not be the student's."""

    teacher_steps = 250, 150  # a step has a label for every word

    def texts_of(self, example: Example) -> Texts:
        return (" ".join(example.texts),)

    def inputs(self, texts: Texts) -> Texts:
        [text], rules = texts, self.task.spec.word_rules
        assert rules
        return tuple(text[start:stop] for start, stop in raw_words.words(text, rules))

    def label(self, teacher: Task, case: EncodedExample, outputs: Outputs) -> np.ndarray:
        return super().label(teacher, case, [np.concatenate(outputs)[case.places.words]])

    def taught_pieces(self, case: EncodedExample, said: np.ndarray) -> list[Piece]:
        head = self.task.head
        assert isinstance(head, TagHead)
        (words, units, _), ends = case.places, np.cumsum([len(x.tokens) for x in case.pieces])
        targets = np.full((ends[-1], said.shape[1]), IGNORED, np.float32)
        if head.inner_tags.any():
            targets[units] = said[np.searchsorted(words, units, side="right") - 1] @ head.inner_tags
        targets[words] = said
        parts = zip(case.pieces, np.split(targets, ends[:-1]), strict=True)
        return [piece._replace(targets=part) for piece, part in parts]


class VectorLesson(Lesson):
    """A piece's target is its number as in `VectorHead`, its unpooled tokens, and then a vector.

    Raw training documents are cut up and labelled like the others, and give no true examples.
    """

    texts_per_example = 1  # the true pairs of a batch are each other's negatives
    teacher_steps = None  # it keeps its plan, which may be one epoch

    def texts_of(self, example: Example) -> Texts:
        if example.target != DOCUMENT:
            return example.texts[:2]
        return example.texts[0][:80], example.texts[0][:300]

    def example(self, inputs: Texts) -> Example:
        return super().example(inputs)._replace(target=PAIR)

    def label(self, teacher: Task, case: EncodedExample, outputs: Outputs) -> np.ndarray:
        return np.stack(outputs)

    def taught_pieces(self, case: EncodedExample, said: np.ndarray) -> list[Piece]:
        return [_with_vector(x, _TAUGHT, own) for x, own in zip(case.pieces, said, strict=True)]

    def batches(
        self, versions: Sequence[Sequence[EncodedExample]], batch_size: int, max_length: int
    ) -> TaskBatches:
        pairs = [case for case in versions[0] if case.example.target == PAIR]
        none = np.zeros_like(self.pool[0].said[0])
        true = [[_with_vector(x, x.targets[-1], none) for x in case.pieces] for case in pairs]
        mixed = true * self._repeats(len(true), len(self.pool)) + self._taught()
        return PairBatches.of(mixed, links_of(pairs), batch_size, max_length, per_piece=True)

    def objective(self, model: Network, batches: TaskBatches) -> TaskObjective:
        return _Imitation(**vars(self.task.head.objective(model, batches)))


def _with_vector(piece: Piece, number: int, vector: np.ndarray) -> Piece:
    unpooled = (piece.targets == IGNORED).sum()
    return piece._replace(targets=np.r_[number, unpooled, vector].astype(np.float32)[None])


class _Imitation(Contrast):
    """Each text should rank the batch's others as the teacher does, whatever their widths."""

    def outputs(self, params: Params, batch: Batch, keys: Array, step: Array | None) -> Array:
        return super().outputs(params, _by_token(batch), keys, step)

    def loss(self, outputs: Array, batch: Batch, counts: Sums) -> LossOutput:
        taught = batch.targets[..., 0].ravel() == _TAUGHT
        others = taught & ~jnp.eye(len(taught), dtype=bool)

        def ranking(vectors: Array) -> Array:
            vectors = vectors.reshape(len(taught), -1)
            logits = similarities(vectors, vectors, "cosine") / _SOFTNESS
            return jax.nn.log_softmax(jnp.where(others, logits, -1e9))

        wanted = ranking(batch.targets[..., 2:])
        divergence = masked_sum((jnp.exp(wanted) * (wanted - ranking(outputs))).sum(-1), taught)
        true = super().loss(outputs, _by_token(batch), counts).sums
        sums = {"loss": true["loss"] + divergence, "targets": true["targets"] + taught.sum()}
        return LossOutput(mean(sums["loss"], counts["targets"]), sums)

    def count(self, batch: Batch, keys: Array) -> Sums:
        queries = super().count(_by_token(batch), keys)["targets"]
        return {"targets": queries + (batch.targets[..., 0] == _TAUGHT).sum()}


def _by_token(batch: Batch) -> Batch:
    """With the targets that `VectorHead` gives."""
    slots = jnp.maximum(batch.segments - 1, 0)
    numbers, unpooled = (jnp.take_along_axis(batch.targets[..., n], slots, 1) for n in (0, 1))
    pooled = (batch.segments > 0) & (piece_positions(batch.segments) >= unpooled)
    return batch._replace(targets=jnp.where(pooled, numbers, IGNORED).astype(jnp.int32))


LESSONS: dict[str, type[Lesson]] = {
    "classification": Lesson,
    "multilabel": LabelSetLesson,
    "regression": ValueLesson,
    "tagging": TagLesson,
    "embedding": VectorLesson,
}
