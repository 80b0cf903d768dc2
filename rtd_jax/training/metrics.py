"""The record of a run: `metrics.jsonl`, and the same figures as TensorBoard events."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rtd_jax.errors import Unreachable
from rtd_jax.storage import Folder

Line = dict[str, Any]

_LINES = "metrics.jsonl"
_PUBLISH_SECONDS = 60  # an object store cannot append, so both files are uploaded whole


def read_metrics(folder: Folder) -> list[Line]:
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


def without_nan(line: Line) -> Line:
    """JSON has no NaN, so a figure that is not finite becomes null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in line.items()
    }


class MetricsLog:
    """Continues the record from `step`. Later lines are dropped: those steps will run again."""

    def __init__(self, folder: Folder, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self.folder = folder
        self.lines = [line for line in read_metrics(folder) if line["step"] <= step]
        folder.write(_LINES, "".join(json.dumps(line) + "\n" for line in self.lines))

        board = folder / "tensorboard"
        board.clear()
        board.path.mkdir(parents=True)
        self._events = EventsWriter(str(board.path / "events"))
        for line in self.lines:
            self._write_event(line)
        self._published = time.monotonic()

    def write(self, line: Line) -> None:
        line = without_nan(line | {"time": round(time.time(), 3)})
        self.lines.append(line)
        with (self.folder.path / _LINES).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self._write_event(line)
        self._events.flush()
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            with suppress(Unreachable):  # the next upload has these lines too
                self.publish()

    def publish(self) -> None:
        self._events.flush()
        self.folder.push(_LINES)
        for path in Path(self.folder.path, "tensorboard").iterdir():
            self.folder.push(f"tensorboard/{path.name}")
        self._published = time.monotonic()

    def close(self) -> None:
        self.publish()
        self._events.close()

    def _write_event(self, line: Line) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(step=line["step"], wall_time=line.get("time", 0))
        for name, value in line.items():
            if isinstance(value, int | float) and name not in ("step", "time"):
                event.summary.value.add(tag=f"{line['split']}/{name}", simple_value=value)
        self._events.write_event(event)
