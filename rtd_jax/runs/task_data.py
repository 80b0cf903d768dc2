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

_NEARLY_ALL = 0.9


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
    # Each source's `examples`, how many were `truncated`, and any `left_out` or `in_training`.
    counts: dict[str, dict[str, int]]
    trained_on: set[str]  # the validation and test sources that are training data
    left_out: tuple[int, ...]  # the indices of the training examples that are held out too

    def remark(self, source: str) -> dict[str, Any]:
        """What a source's scores must say of themselves."""
        return {ON_TRAINING_DATA: True} if source in self.trained_on else {}


def new_task_data(
    task: Task, config: TaskConfig, files: TaskFiles, *, fits_length: bool = False
) -> TaskData:
    """The training file settles the task's columns, its labels and the rest of its spec."""
    examples, spec = read_examples(task.reader.read_training, files.train, config)
    unfitted = replace(task, spec=spec)
    task = _fitted(unfitted, examples)
    task.reader.refuse_slips(examples)
    held_out = _read_held_out(task, config, files)
    if left_out := _held_out_too(task, examples, held_out):
        examples = _without(examples, left_out)
        task = _fitted(unfitted, examples)
    if fits_length:
        task = replace(
            task, spec=replace(task.spec, sequence_length=task.head.length_for(examples))
        )
    data = _encoded(task, examples, held_out, left_out, config, files)
    _check_unknown_tokens(files.train, data.training[0], task.tokenizer)
    # Training data would only teach the model to be surer still.
    spec = replace(task.spec, calibrates=files.validation[0] not in data.trained_on)
    return replace(data, task=replace(task, spec=spec))


def resumed_task_data(
    task: Task, config: TaskConfig, files: TaskFiles, left_out: tuple[int, ...]
) -> TaskData:
    """The spec stays. The labels are found again, to be compared with those of the run."""
    examples, spec = read_examples(task.reader.read_training, files.train, config)
    kept = _without(examples, left_out)
    task = replace(task, spec=spec, labels=task.reader.fit(kept)[1])
    held_out = _read_held_out(task, config, files)
    if late := sorted(set(_held_out_too(task, examples, held_out)) - set(left_out)):
        raise UserError(
            f"This run has trained on {len(late):,} example(s) of a validation or test file that "
            f"it did not begin with, first at {examples[late[0]].origin}. Remove them from that "
            "file, or choose another --workdir."
        )
    return _encoded(task, kept, held_out, left_out, config, files)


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


def _fitted(task: Task, examples: list[Example]) -> Task:
    spec, labels = task.reader.fit(examples)
    return replace(task, spec=spec, labels=labels)


def _read_held_out(task: Task, config: TaskConfig, files: TaskFiles) -> dict[str, list[Example]]:
    _require_distinct_outputs(task.spec.name, files.test)
    held_out = {}
    for source in dict.fromkeys([*files.validation, *files.test]):
        labelled = source in files.validation
        found, _ = read_examples(task.reader.read, source, config, labelled=labelled)
        if not labelled and all(task.reader.is_placeholder(each.target) for each in found):
            found = [each._replace(target=None) for each in found]
        held_out[source] = found
    return held_out


def _scored_identities(task: Task, examples: list[Example]) -> list[tuple[str, ...]]:
    return list(filter(None, (task.reader.identity(x) for x in examples if x.target is not None)))


def _held_out_too(
    task: Task, examples: list[Example], held_out: dict[str, list[Example]]
) -> tuple[int, ...]:
    """The training examples that would flatter a score.

    A source that would leave next to none is the training data itself, and takes none away.
    """
    if task.spec.keeps_all_rows or task.spec.name in GLUE:
        return ()
    identities, found = list(map(task.reader.identity, examples)), set[int]()
    for others in held_out.values():
        theirs = set(_scored_identities(task, others))
        more = found | {index for index, each in enumerate(identities) if each in theirs}
        if len(more) < _NEARLY_ALL * len(examples):
            found = more
    return tuple(sorted(found))


def _without(examples: list[Example], indices: tuple[int, ...]) -> list[Example]:
    unwanted = set(indices)
    return [example for index, example in enumerate(examples) if index not in unwanted]


def _encoded(
    task: Task,
    examples: list[Example],
    held_out: dict[str, list[Example]],
    left_out: tuple[int, ...],
    config: TaskConfig,
    files: TaskFiles,
) -> TaskData:
    counts: dict[str, dict[str, int]] = {}

    def encode(source: str, examples: list[Example]) -> list[EncodedExample]:
        cases = task.head.encode(examples)
        cut = report_truncation(cases, task.spec.sequence_length)
        counts.setdefault(source, {"examples": len(cases), "truncated": cut})
        return cases

    if config.swap_pairs and len(task.spec.text_fields) != 2:
        raise UserError("data.swap_pairs is for tasks on pairs of texts. Leave it at False.")
    _describe(task, examples[0])
    versions = [encode(files.train, examples)]
    if config.swap_pairs:
        versions.append(task.head.encode([x._replace(texts=x.texts[::-1]) for x in examples]))
    if left_out:
        counts[files.train]["left_out"] = len(left_out)
        log.info(
            f"Left {len(left_out):,} example(s) of {files.train} out of training, since a "
            "validation or test file has them too."
        )

    seen, cases, trained_on = set(map(task.reader.identity, examples)), {}, set()
    for source, others in held_out.items():
        cases[source] = encode(source, others)
        shared = [each for each in _scored_identities(task, others) if each in seen]
        if 2 * len(shared) > len(others) or 2 * len(set(shared)) > len(seen):
            trained_on.add(source)
            _warn_of_flattery(source, len(shared), len(others), files.train)
        elif shared:  # as in GLUE, which keeps its published splits
            counts[source]["in_training"] = len(shared)
    validation, test = ({x: cases[x] for x in each} for each in (files.validation, files.test))
    return TaskData(task, versions, validation, test, counts, trained_on, left_out)


def _warn_of_flattery(source: str, shared: int, total: int, train: str) -> None:
    split = f" Name a split, as in {train}:validation." if train.startswith("tfds:") else ""
    log.warning(
        f"{shared:,} of the {total:,} examples in {source} are training data, so its scores will "
        f"flatter.{split}"
    )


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


def _check_unknown_tokens(source: str, cases: list[EncodedExample], tokenizer: Tokenizer) -> None:
    sample = [piece for case in cases[:: max(1, len(cases) // 2000)] for piece in case.pieces]
    unknown = sum(int((piece.tokens == tokenizer.unk_id).sum()) for piece in sample)
    rate = unknown / max(1, sum(len(piece.tokens) - 2 for piece in sample))  # but for the frame
    message = (
        f"The model's tokenizer does not know {rate:.1%} of the tokens in {source}. Use a model "
        "that was pre-trained on such text, or adapt this one with tokenizer.transfer=replace."
    )
    if rate > 0.5:
        raise UserError(message)
    if rate > HIGH_UNKNOWN_RATE:
        log.warning(message)
