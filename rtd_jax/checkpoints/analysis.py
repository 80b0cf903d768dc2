"""A fine-tuned model's mistakes on its validation file, kept in a workdir for its report."""

from typing import Any, TypedDict

import msgspec

from rtd_jax.errors import UserError, reading_stored
from rtd_jax.storage.folder import Folder

FORMAT = 1
NAME = "mistakes.json"


class _Cell(TypedDict):
    expected: str | None
    predicted: str | None
    count: int


class _Error(TypedDict):
    text: str
    expected: str
    predicted: str


class _Analysis(TypedDict):
    confusion: list[_Cell]
    worst_errors: list[_Error]


def write_analysis(folder: Folder, analysis: dict[str, Any]) -> None:
    folder.write_json(NAME, {"rtd_jax_mistakes": FORMAT} | analysis)


def read_analysis(folder: Folder) -> dict[str, Any]:
    if not folder.has(NAME):
        return {}
    fields = folder.read_json(NAME)
    with reading_stored(f"{folder}/{NAME}"):
        if fields["rtd_jax_mistakes"] > FORMAT:
            raise UserError(f"{folder}/{NAME} was written by a newer rtd_jax. Upgrade to read it.")
        return dict(msgspec.convert(fields, _Analysis))
