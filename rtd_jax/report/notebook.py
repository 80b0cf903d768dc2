"""Results that a notebook shows as a terminal would. To a program they are dicts and lists."""

import io
from typing import Any

import numpy as np
from rich.console import Console, Group, RenderableType

from rtd_jax.report.score import show_score
from rtd_jax.report.trace import Trace

_MOST_SHOWN = 50


class TraceResult(dict[str, Any]):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.to_json())
        self._trace = trace

    def _repr_html_(self) -> str:
        return _html(self._trace)


class ScoreResult(dict[str, Any]):
    def __rich__(self) -> RenderableType:
        offsets, probabilities = np.array(self["offsets"], int), self["replaced_probability"]
        return show_score(self["text"], offsets, np.array(probabilities), self["score"])

    def _repr_html_(self) -> str:
        return _html(self)


class ScoreResults(list[dict[str, Any]]):
    def _repr_html_(self) -> str:
        rest = [f"and {len(self) - _MOST_SHOWN:,} more"] * (len(self) > _MOST_SHOWN)
        return _html(Group(*map(ScoreResult, self[:_MOST_SHOWN]), *rest))


def _html(view: RenderableType) -> str:
    console = Console(file=io.StringIO(), record=True, width=110, force_jupyter=False, markup=False)
    console.print(view)
    frame = '<pre style="font-family:monospace;white-space:pre-wrap">{code}</pre>'
    return console.export_html(code_format=frame, inline_styles=True)
