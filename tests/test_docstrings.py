"""Runs the examples in the docstrings."""

import doctest
import importlib
from pathlib import Path

import pytest

import rtd_jax

pytestmark = pytest.mark.slow

PACKAGE = Path(rtd_jax.__file__).parent
MODULES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in PACKAGE.rglob("*.py")
    if "    >>> " in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_give_what_they_show(name, smoke_run, text_file, tmp_path):
    names = {"workdir": smoke_run, "text_file": text_file, "tmp_path": tmp_path}
    failed, tried = doctest.testmod(importlib.import_module(name), extraglobs=names)
    assert tried and not failed
