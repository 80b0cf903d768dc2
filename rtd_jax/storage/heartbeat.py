"""Signs of life for `launch/watch.sh`, which notices a run that hangs."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_file: Path | None = None
_last = 0.0


@contextmanager
def beating() -> Iterator[None]:
    """Only within this block are beats expected. An empty file tells the watcher so."""
    global _file
    name = os.environ.get("RTD_HEARTBEAT")
    _file = Path(name) if name else None
    beat()
    try:
        yield
    finally:
        _write("")
        _file = None


def beat() -> None:
    global _last
    if _file and (now := time.monotonic()) - _last > 0.5:
        _last = now
        _write(str(now))


def _write(text: str) -> None:
    with suppress(OSError):  # a full disk must not end a run whose workdir is elsewhere
        if _file:
            _file.write_text(text, encoding="ascii")
