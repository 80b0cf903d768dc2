"""A small cased tokenizer, and files, for the tests of fine-tuning tasks."""

import functools
import json
import string
import tempfile
from pathlib import Path

import numpy as np

from rtd_jax.checkpoints.metadata import TaskSpec
from rtd_jax.config.parsing import update
from rtd_jax.config.settings import FinetuneConfig
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.runs.task_data import TaskFiles, new_task_data
from rtd_jax.tasks.catalog import TASKS, new_task
from rtd_jax.tasks.examples import Labels
from rtd_jax.tasks.task import Task

WORDS = "good bad film plot the was in lives Anna Rome rose Rose Where".split()  # noqa: SIM905


@functools.cache
def tokenizer():
    """Any word that is not in WORDS is spelled letter by letter."""
    letters = [*string.ascii_letters, *string.digits, "é"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.punctuation]
    tokens += [*letters, *(f"##{letter}" for letter in letters)]
    with tempfile.TemporaryDirectory() as name:
        Path(name, "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
        Path(name, "tokenizer_config.json").write_text('{"do_lower_case": false}')
        return Tokenizer.load(Path(name))


def spell(piece):
    return " ".join(map(tokenizer().token, piece.tokens))


def write(folder, name, content):
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    (folder / name).write_text(text, encoding="utf-8", newline="")
    return str(folder / name)


def read(task, train, validation=None, test=(), tokens=None, **settings):
    """Settings are spelled with `__` for the dot."""
    changes = {key.replace("__", "."): value for key, value in settings.items()}
    config = update(FinetuneConfig(), changes)
    files = TaskFiles(train, [validation or train], test)
    return new_task_data(new_task(task, config, tokens or tokenizer()), config.data, files)


def bare_task(name, *spec, labels=(), **fields):
    """One that has read no file."""
    return Task(TASKS[name], TaskSpec(name, *spec, **fields), tokenizer(), Labels(labels))


def cases_of(data):
    return next(iter(data.validation.values()))


def examples_of(data):
    return [case.example for case in cases_of(data)]


def perfect_outputs(task, case):
    """What a network that has learned the case's targets would give."""
    if task.head.layer == "question_answering":
        return [10.0 * (piece.targets == 1) for piece in case.pieces]
    return [np.eye(len(task.labels))[piece.targets] for piece in case.pieces]


def squad(*paragraphs):
    """Each paragraph is a context, then (question, answer or None) pairs."""

    def question(context, text, answer):
        answers = [{"text": answer, "answer_start": context.index(answer)}] if answer else []
        return {"question": text, "id": f"id of {text}", "answers": answers}

    return {
        "data": [
            {"paragraphs": [{"context": context, "qas": [question(context, *q) for q in asked]}]}
            for context, *asked in paragraphs
        ]
    }
