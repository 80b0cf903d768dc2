"""Predictions of a model that has a task head, whether fine-tuned here or elsewhere."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice

from rtd_jax.config import ReadConfig, TaskConfig
from rtd_jax.data.reading import Origin, ReadLog, format_of, read_lines, read_table
from rtd_jax.data.reading.decoding import nfc
from rtd_jax.errors import UserError
from rtd_jax.hub import Network
from rtd_jax.tasks.catalog import TASKS
from rtd_jax.tasks.examples import Example
from rtd_jax.tasks.spec import TaskSpec
from rtd_jax.tasks.tables import read_rows
from rtd_jax.tasks.task import Case, Outputs, Prediction, Task, report_truncation
from rtd_jax.workflows.forward import Forward
from rtd_jax.workflows.loading import Stored

# A text; a pair, or a question and its context; a sentence's words; or what `read_inputs` gives.
Input = str | Sequence[str] | Example

_LONGEST_PIECE = 2048  # for a model that does not say what length it was trained at


def predict(stored: Stored, inputs: Sequence[Input]) -> list[Prediction]:
    """One prediction for each input, in order."""
    task = task_of(stored)
    if isinstance(inputs, str):
        raise UserError("predict takes a list of inputs. Put the text in a list.")
    examples = [_example(task, each, number) for number, each in enumerate(inputs, 1)]
    cases = task.encode(examples)
    report_truncation(cases, task.spec.sequence_length)
    forward = Forward(stored.network.spec, stored.network.params, stored.dtype)
    return decode_cases(task, cases, run_cases(forward, cases))


def read_inputs(stored: Stored, source: str, config: ReadConfig) -> list[Example]:
    """The inputs in a file: one on each line, or one in each record."""
    task, log = task_of(stored), ReadLog()
    kind, spec = format_of(source, config), replace(task.spec, label_field=None)
    settings = TaskConfig(**asdict(config))
    if kind == "text":
        may_be_pairs = _takes_pairs(task) or not task.spec.text_fields  # others' models do not say
        examples = [
            Example(origin, _split(task, line, at_tab=may_be_pairs))
            for origin, line in read_lines(source, config, log)
        ]
    elif task.head == "qa" and kind in ("csv", "tsv"):
        spec = replace(spec, text_fields=("question", "context"))
        examples, _ = read_rows(source, spec, settings, log, labelled=False)
    elif task.head == "tagging" and not _has_words(source, config):
        rows, _ = read_rows(source, spec, settings, log, labelled=False)
        examples = [row._replace(texts=_split(task, row.texts[0])) for row in rows]
    else:
        examples, _ = task.read(source, spec, settings, log, labelled=False)
    log.report()
    return [example._replace(target=None) for example in examples]


def task_of(stored: Stored) -> Task:
    network = stored.network.spec
    if network.head not in TASKS:
        raise UserError(
            f"{stored.name} has no task head, so it has nothing to predict. "
            "Train one with `rtd finetune`, or see how plausible a text is with `rtd score`."
        )
    notes = stored.run.record.notes if stored.run else stored.network.notes
    if "task" in notes:
        try:
            spec = TaskSpec.from_json(notes["task"])
        except (KeyError, TypeError) as error:
            raise UserError(f"The config.json of {stored.name} is damaged: {error!r}.") from None
    else:
        length = 384 if network.head == "qa" else _LONGEST_PIECE
        spec = TaskSpec(network.head, min(length, network.max_positions))
    return TASKS[network.head](spec, stored.tokenizer, network.labels)


def in_target_units(stored: Stored) -> Stored:
    """The same model, with a regression's mean and scale moved into its output layer."""
    if not stored.run or stored.network.spec.head != "regression":
        return stored
    spec, params = task_of(stored).spec, stored.network.params
    output = {name: spec.target_scale * part for name, part in params["head"]["output"].items()}
    output["bias"] += spec.target_mean
    network = Network(stored.network.spec, params | {"head": params["head"] | {"output": output}})
    plain = asdict(replace(spec, target_mean=0.0, target_scale=1.0))
    record = replace(stored.run.record, notes=stored.run.record.notes | {"task": plain})
    return replace(stored, network=network, run=replace(stored.run, record=record))


def run_cases(forward: Forward, cases: Sequence[Case]) -> list[Outputs]:
    outputs = iter(forward([piece for case in cases for piece in case.pieces]))
    return [list(islice(outputs, len(case.pieces))) for case in cases]


def decode_cases(task: Task, cases: Sequence[Case], outputs: Sequence[Outputs]) -> list[Prediction]:
    """Each prediction, with its example's id if that has one."""
    return [
        ({} if case.example.id is None else {"id": case.example.id}) | task.decode(case, output)
        for case, output in zip(cases, outputs, strict=True)
    ]


def _example(task: Task, given: Input, number: int) -> Example:
    if isinstance(given, Example):
        example = given
    elif isinstance(given, str):
        example = Example(Origin(f"input {number}", 0), _split(task, nfc(given)))
    elif isinstance(given, Sequence) and all(isinstance(text, str) for text in given):
        example = Example(Origin(f"input {number}", 0), tuple(nfc(str(text)) for text in given))
    else:
        raise UserError(f"Input {number} is {repr(given)[:40]}. Give a text, or a list of texts.")
    allowed = (2,) if _takes_pairs(task) else (1,) if task.spec.text_fields else (1, 2)
    if task.head != "tagging" and len(example.texts) not in allowed:
        wanted = "a question and its context" if task.head == "qa" else "a pair of texts"
        remedy = (
            f"{wanted}. Give the second with --pair, after a tab on the line, or in a tuple"
            if _takes_pairs(task)
            else "one text at a time. Give each on its own"
        )
        count = len(example.texts)
        raise UserError(f"{example.origin} has {count} text(s), but this model takes {remedy}.")
    return example


def _takes_pairs(task: Task) -> bool:
    return task.head == "qa" or len(task.spec.text_fields) == 2


def _split(task: Task, text: str, *, at_tab: bool = False) -> tuple[str, ...]:
    if task.head == "tagging":
        return tuple(text.split())
    return tuple(part.strip() for part in (text.split("\t") if at_tab else [text]))


def _has_words(source: str, config: ReadConfig) -> bool:
    return any(map(read_table(source, config, ReadLog()).find, ("tokens", "words")))
