"""Reads and encodes all the files of a fine-tuning run, so that faults show before it starts."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.checkpoints.metrics import ON_TRAINING_DATA
from rtd_jax.config.settings import FinetuneConfig
from rtd_jax.data.reading import ReadLog
from rtd_jax.data.tokenizer import HIGH_UNKNOWN_RATE, Tokenizer
from rtd_jax.errors import UserError, choose
from rtd_jax.models.stored import StoredModel
from rtd_jax.tasks.catalog import task_class
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.glue import GLUE, submission_name
from rtd_jax.tasks.task import EncodedExample, Task, report_truncation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskData:
    task: Task
    training: list[list[EncodedExample]]  # and then the same with pairs swapped, if they are
    validation: dict[str, list[EncodedExample]]  # by source
    test: dict[str, list[EncodedExample]]
    counts: dict[str, dict[str, int]]  # each source's `examples`, and how many were `truncated`
    trained_on: set[str]  # the validation and test sources that are mostly training examples

    def remark(self, source: str) -> dict[str, Any]:
        """What a source's scores must say of themselves."""
        return {ON_TRAINING_DATA: True} if source in self.trained_on else {}


def read_task_data(
    name: str,
    tokenizer: Tokenizer,
    config: FinetuneConfig,
    train: str,
    validation: Sequence[str],
    test: Sequence[str],
    model: StoredModel | None = None,
    earlier: TaskSpec | None = None,
) -> TaskData:
    """`earlier` is the spec of the run that is being resumed."""
    data, length = config.data, config.train.sequence_length
    kind = task_class(name)
    counts: dict[str, dict[str, int]] = {}

    def read(source: str, spec: TaskSpec, reader: Any) -> tuple[list[Example], TaskSpec]:
        reading = ReadLog()
        examples, spec = reader(source, spec, data, reading)
        reading.report()
        if not examples:
            raise UserError(f"{source} has no examples. Give a file with at least one.")
        return examples, spec

    def encode(source: str, examples: list[Example]) -> list[EncodedExample]:
        cases = task.encode(examples)
        counts[source] = {"examples": len(cases), "truncated": report_truncation(cases, length)}
        return cases

    _require_distinct_outputs(name, test)
    spec = kind.new_spec(name, config, model)
    if earlier:  # a run goes on with the columns and rows that it began with
        settled = ("text_fields", "label_field", "label_separator", "columns", "keeps_all_rows")
        spec = replace(spec, **{field: getattr(earlier, field) for field in settled})
    examples, spec = read(train, spec, kind.read_training)
    task = kind(spec, tokenizer).fit(examples)
    if earlier:  # a tagger that began without word rules goes on without them
        task = replace(task, spec=replace(task.spec, word_rules=earlier.word_rules))
    if data.swap_pairs and len(spec.text_fields) != 2:
        raise UserError("data.swap_pairs is for tasks on pairs of texts. Leave it at False.")
    _describe(task, examples[0])
    versions = [encode(train, examples)]
    if data.swap_pairs:
        versions.append(task.encode([each._replace(texts=each.texts[::-1]) for each in examples]))
    _warn_of_unknown_tokens(train, versions[0], tokenizer)

    def held_out_cases(source: str, labelled: bool) -> list[EncodedExample]:
        found, _ = read(source, spec, partial(kind.read, labelled=labelled))
        return encode(source, _without_placeholders(task, found, labelled))

    held_out = {source: held_out_cases(source, True) for source in validation}
    unseen = {source: held_out_cases(source, False) for source in test}
    seen, trained_on = {example.texts for example in examples}, set()
    for source, cases in (held_out | unseen).items():
        if 2 * (shared := sum(task.is_among(case.example, seen) for case in cases)) > len(cases):
            split = f" Name a split, as in {train}:validation." if train.startswith("tfds:") else ""
            log.warning(
                f"{shared:,} of the {len(cases):,} examples in {source} are training data, so its "
                f"scores will flatter.{split}"
            )
            trained_on.add(source)
    return TaskData(task, versions, held_out, unseen, counts, trained_on)


def _describe(task: Task, first: Example) -> None:
    """Shows how the training file was read, and checks the positive label against it."""
    spec, labels = task.spec, task.labels
    if spec.text_fields:
        log.info(
            "Learning %r from %s.", spec.label_field, " and ".join(map(repr, spec.text_fields))
        )
    log.info(f"The first example, at {first.origin}, was read as: {task.spell(first):.300}")
    if spec.positive_label is not None and not task.has_positive_label:
        raise UserError("data.positive_label is for classification with two labels.")
    if task.has_positive_label:
        positive = spec.positive_label or labels[1]
        if task.class_of(positive) is None:
            choose("data.positive_label", positive, dict.fromkeys(labels))
        log.info(f"F1 is that of the label {positive!r}, which data.positive_label chooses.")


def _without_placeholders(task: Task, examples: list[Example], labelled: bool) -> list[Example]:
    if labelled or not all(task.is_placeholder(each.target) for each in examples):
        return examples
    return [each._replace(target=None) for each in examples]


def predictions_name(task: str, source: str) -> str:
    """The file that takes the predictions for a test source."""
    if task in GLUE:
        return submission_name(task, source)
    stem = PurePosixPath(source).name.strip("<>").lstrip(".").partition(".")[0]
    return re.sub(r"[^\w-]+", "-", stem) + ".jsonl"


def _require_distinct_outputs(task: str, sources: Sequence[str]) -> None:
    taken: dict[str, str] = {}
    for source in sources:
        name = predictions_name(task, source)
        if taken.setdefault(name, source) != source:
            raise UserError(
                f"The predictions for {taken[name]} and for {source} would both be written to "
                f"{name}. Rename one, or give it to `rtd predict` afterwards."
            )


def _warn_of_unknown_tokens(source: str, cases: list[EncodedExample], tokenizer: Tokenizer) -> None:
    sample = [piece for case in cases[:: max(1, len(cases) // 2000)] for piece in case.pieces]
    unknown = sum(int((piece.tokens == tokenizer.unk_id).sum()) for piece in sample)
    rate = unknown / sum(len(piece.tokens) for piece in sample)
    if rate > HIGH_UNKNOWN_RATE:
        log.warning(
            f"The model's tokenizer does not know {rate:.1%} of the tokens in {source}. "
            "A model that was pre-trained on such text would do better."
        )
