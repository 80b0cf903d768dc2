"""The record of a run: `metrics.jsonl`, and the same figures as TensorBoard events."""

import json
import math
import time
from contextlib import suppress
from typing import Any

from rtd_jax.checkpoints import events
from rtd_jax.errors import Unreachable
from rtd_jax.storage.folder import Folder

MetricsLine = dict[str, Any]

# Is true in a held-out line, or in a result, whose figures are not from held-out data after all.
ON_TRAINING_DATA = "on_training_data"
# Is true there if the model gives every example the same prediction.
CONSTANT = "constant_prediction"

_LINES = "metrics.jsonl"
_PUBLISH_SECONDS = 60  # an object store cannot append, so both files are uploaded whole


def read_metrics(folder: Folder) -> list[MetricsLine]:
    """Every whole line. One that a crash tore is left out."""
    if not folder.has(_LINES):
        return []
    lines = []
    for text in folder.read(_LINES).splitlines():
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def without_nan(line: MetricsLine) -> MetricsLine:
    """JSON has no NaN, so a figure that is not finite becomes null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in line.items()
    }


class MetricsLog:
    """Continues the record from `step`. Later lines are dropped: those steps will run again."""

    def __init__(self, folder: Folder, step: int) -> None:
        self.folder = folder
        self.lines = [line for line in read_metrics(folder) if step and line["step"] <= step]
        folder.write(_LINES, "".join(json.dumps(line) + "\n" for line in self.lines))

        # A new file, since a TensorBoard that is open has read the old one beyond this step.
        (folder / "tensorboard").clear()
        (folder.path / "tensorboard").mkdir()
        self._events = f"tensorboard/events.out.tfevents.{time.time():.0f}.rtd"
        self._append(self._events, events.file_header() + b"".join(map(_event, self.lines)))
        self._published = time.monotonic()

    def write(self, line: MetricsLine) -> None:
        line = without_nan(line | {"time": round(time.time(), 3)})
        self.lines.append(line)
        self._append(_LINES, json.dumps(line).encode() + b"\n")
        self._append(self._events, _event(line))
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            with suppress(Unreachable):  # the next upload has these lines too
                self.publish()

    def publish(self) -> None:
        self._published = time.monotonic()
        self.folder.push(_LINES)
        self.folder.push(self._events)

    def close(self) -> None:
        self.publish()

    def _append(self, name: str, data: bytes) -> None:
        with (self.folder.path / name).open("ab") as file:
            file.write(data)


def _event(line: MetricsLine) -> bytes:
    figures = {
        f"{line['split']}/{name}": value
        for name, value in line.items()
        if isinstance(value, int | float) and name not in ("step", "time") and abs(value) < 3e38
    }
    return events.scalars(line["step"], line.get("time", 0), figures)
