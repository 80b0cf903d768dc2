"""Reads and encodes all the files of a fine-tuning run, so that faults show before it starts."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.checkpoints.metrics import ON_TRAINING_DATA
from rtd_jax.config.settings import TaskConfig
from rtd_jax.data.reading import ReadLog
from rtd_jax.data.tokenizer import HIGH_UNKNOWN_RATE, Tokenizer
from rtd_jax.errors import UserError, choose
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.glue import GLUE, submission_name
from rtd_jax.tasks.head import EncodedExample, report_truncation
from rtd_jax.tasks.task import Task

log = logging.getLogger(__name__)


class TaskFiles(NamedTuple):
    train: str
    validation: Sequence[str]  # the first chooses the epoch, and what is fitted
    test: Sequence[str] = ()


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


def new_task_data(task: Task, config: TaskConfig, files: TaskFiles) -> TaskData:
    """The training file settles the task's columns, its labels and the rest of its spec."""
    examples, spec = read_examples(task.reader.read_training, files.train, config)
    spec, labels = replace(task, spec=spec).reader.fit(examples)
    return _encoded(replace(task, spec=spec, labels=labels), examples, config, files)


def resumed_task_data(task: Task, config: TaskConfig, files: TaskFiles) -> TaskData:
    """The spec stays. The labels are found again, to be compared with those of the run."""
    examples, spec = read_examples(task.reader.read_training, files.train, config)
    _, labels = task.reader.fit(examples)
    return _encoded(replace(task, spec=spec, labels=labels), examples, config, files)


def read_examples(
    read: Callable[..., tuple[list[Example], TaskSpec]],
    source: str,
    config: TaskConfig,
    **options: bool,
) -> tuple[list[Example], TaskSpec]:
    reading = ReadLog()
    examples, spec = read(source, config, reading, **options)
    reading.report()
    if not examples:
        raise UserError(f"{source} has no examples. Give a file with at least one.")
    return examples, spec


def _encoded(task: Task, examples: list[Example], config: TaskConfig, files: TaskFiles) -> TaskData:
    counts: dict[str, dict[str, int]] = {}

    def encode(source: str, examples: list[Example]) -> list[EncodedExample]:
        cases = task.head.encode(examples)
        cut = report_truncation(cases, task.spec.sequence_length)
        counts[source] = {"examples": len(cases), "truncated": cut}
        return cases

    def held_out(source: str, labelled: bool) -> list[EncodedExample]:
        found, _ = read_examples(task.reader.read, source, config, labelled=labelled)
        if not labelled and all(task.reader.is_placeholder(each.target) for each in found):
            found = [each._replace(target=None) for each in found]
        return encode(source, found)

    _require_distinct_outputs(task.spec.name, files.test)
    if config.swap_pairs and len(task.spec.text_fields) != 2:
        raise UserError("data.swap_pairs is for tasks on pairs of texts. Leave it at False.")
    _describe(task, examples[0])
    versions = [encode(files.train, examples)]
    if config.swap_pairs:
        versions.append(task.head.encode([x._replace(texts=x.texts[::-1]) for x in examples]))
    _warn_of_unknown_tokens(files.train, versions[0], task.tokenizer)
    validation = {source: held_out(source, True) for source in files.validation}
    test = {source: held_out(source, False) for source in files.test}
    trained_on = _trained_on(task, files.train, examples, validation | test)
    return TaskData(task, versions, validation, test, counts, trained_on)


def _trained_on(
    task: Task, train: str, examples: list[Example], held_out: dict[str, list[EncodedExample]]
) -> set[str]:
    seen, sources = {example.texts for example in examples}, set()
    for source, cases in held_out.items():
        shared = sum(task.reader.is_among(case.example, seen) for case in cases)
        if 2 * shared > len(cases):
            split = f" Name a split, as in {train}:validation." if train.startswith("tfds:") else ""
            log.warning(
                f"{shared:,} of the {len(cases):,} examples in {source} are training data, so its "
                f"scores will flatter.{split}"
            )
            sources.add(source)
    return sources


def _describe(task: Task, first: Example) -> None:
    """Shows how the training file was read, and checks the positive label against it."""
    spec, spelled = task.spec, task.reader.spell(first)
    if spec.text_fields:
        log.info(f"Learning {spec.label_field!r} from {' and '.join(map(repr, spec.text_fields))}.")
    log.info(f"The first example, at {first.origin}, was read as: {spelled:.300}")
    if positive := task.scorer.positive_label:
        if task.labels.class_of(positive) is None:
            choose("data.positive_label", positive, dict.fromkeys(task.labels))
        log.info(f"F1 is that of the label {positive!r}, which data.positive_label chooses.")
    elif spec.positive_label is not None:
        raise UserError("data.positive_label is for classification with two labels.")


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
