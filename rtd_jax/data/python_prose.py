"""English prose that every Python installation has: its reference manual and its docstrings."""

import ast
import importlib
import re
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_WORD = re.compile(r"[(\"“]?[A-Za-z][a-z'’-]*[)\"”]?[.,;:]?")


def paragraphs() -> list[str]:
    """Each distinct paragraph, on one line, without the code, tables and headings between."""
    blocks = (block for text in _texts() for block in re.split(r"\n\s*\n", text))
    lines = (" ".join(block.replace("*", "").split()) for block in blocks)
    return list(dict.fromkeys(filter(_is_prose, lines)))


def _texts() -> Iterator[str]:
    with suppress(ImportError):  # some distributions leave the manual out
        yield from importlib.import_module("pydoc_data.topics").topics.values()
    library = Path(sysconfig.get_path("stdlib"))
    tops = sorted(path for path in library.iterdir() if path.name not in _NOT_THE_LIBRARY)
    for top in tops:
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if path.suffix == ".py" and _NOT_THE_LIBRARY.isdisjoint(
                path.relative_to(library).parts
            ):
                yield from _docstrings(path)


def _docstrings(path: Path) -> Iterator[str]:
    """Parses the file, since importing some modules has effects."""
    with suppress(SyntaxError, ValueError, OSError):
        with warnings.catch_warnings(action="ignore"):
            nodes: list[ast.AST] = [ast.parse(path.read_bytes())]
        for node in nodes:
            if isinstance(node, _DOCUMENTED):
                yield ast.get_docstring(node) or ""
                nodes += node.body


def _is_prose(line: str) -> bool:
    words = line.split()
    ordinary = sum(1 for word in words if _WORD.fullmatch(word))
    return len(words) >= 6 and ordinary >= 0.7 * len(words) and ">>>" not in line
