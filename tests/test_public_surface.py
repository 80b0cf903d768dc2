"""What programs may rely on. A name may be added to `public_surface.json`, and never changed."""

import argparse
import inspect
import json
import re
from typing import Literal, get_args, get_origin

import pytest
from runs import TESTS, pretrain_arguments

import rtd_jax
from rtd_jax.checkpoints.metrics import read_metrics
from rtd_jax.cli.arguments import parser
from rtd_jax.config.parsing import _kinds, _without_none
from rtd_jax.config.recipes import recipe_names
from rtd_jax.config.settings import FinetuneConfig, PretrainConfig
from rtd_jax.models.catalog import architectures
from rtd_jax.objectives.catalog import OBJECTIVES
from rtd_jax.storage.folder import Folder
from rtd_jax.tasks.catalog import TASKS

PINNED = json.loads((TESTS / "public_surface.json").read_text())


def signature(function):
    """Without annotations, which may be reworded."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def python_names():
    names = {name: getattr(rtd_jax, name) for name in rtd_jax.__all__}
    members = {"Model": [name for name in vars(rtd_jax.Model) if not name.startswith("_")]}
    members |= dict.fromkeys(("Generator", "Discriminator", "RTD"), ("from_config", "__call__"))
    for owner, some in members.items():
        names |= {f"{owner}.{name}": getattr(names[owner], name) for name in some}
    return [name + (signature(x) if inspect.isroutine(x) else "") for name, x in names.items()]


def commands():
    [sub] = [each for each in parser()._actions if isinstance(each, argparse._SubParsersAction)]
    return {
        name: " ".join(
            "|".join([*action.option_strings[-1:], *(action.choices or ())]) or action.metavar
            for action in command._actions
        )
        for name, command in sub.choices.items()
    }


def settings(schema):
    kinds = {key: _without_none(kind) for key, kind in _kinds(schema)}
    choices = {key: get_args(kind) for key, kind in kinds.items() if get_origin(kind) is Literal}
    choices |= {"model.architecture": architectures(), "objective.name": OBJECTIVES}
    return ["|".join([key, *choices.get(key, ())]) for key in kinds]


SURFACE = {
    "python": python_names,
    "commands": commands,
    "recipes": recipe_names,
    "tasks": lambda: list(TASKS),
    "pretrain settings": lambda: settings(PretrainConfig),
    "finetune settings": lambda: settings(FinetuneConfig),
}


@pytest.mark.parametrize("part", SURFACE)
def test_the_public_names_are_the_pinned_ones(part):
    assert SURFACE[part]() == PINNED[part]


def assert_fields(name, result):
    assert " ".join(sorted(result)) == PINNED["fields"][name]


def test_the_fields_of_results_are_the_pinned_ones(rtd, smoke_run, text_file, tmp_path):
    stored = TESTS / "fixtures/workdir-v1"
    (tmp_path / "task.csv").write_text("text,label\nthe soup.,soup\nthe bread.,bread\n")
    task = [f"--{name}={tmp_path}/task.csv" for name in ("train", "validation")]
    for command in [
        ["tokenizer", text_file, "--out", tmp_path / "tokenizer", "--vocab-size=200"],
        ["prepare", text_file, "--out", tmp_path / "corpus", "--tokenizer", smoke_run],
        pretrain_arguments(text_file, smoke_run),
        ["trace", "--example"],
        ["score", stored / "pretrained", "the soup."],
        [
            "finetune",
            stored / "pretrained",
            "--task=classification",
            *task,
            "--workdir",
            tmp_path / "w",
        ],
        ["predict", stored / "finetuned", "the soup."],
        ["export", smoke_run, "--out", tmp_path / "model"],
        ["report", smoke_run, "--out", tmp_path / "report.html"],
    ]:
        assert_fields(command[0], json.loads(rtd(*command, "--json")[1]))
    lines = read_metrics(Folder(smoke_run))
    assert_fields("a training line", lines[0])
    assert_fields("a held-out line", lines[-1])


def test_the_environment_variables_are_the_pinned_ones():
    source = "".join(path.read_text() for path in (TESTS.parent / "rtd_jax").rglob("*.py"))
    assert sorted(set(re.findall(r"RTD_[A-Z_]*[A-Z]\b", source))) == PINNED["environment"]
