"""Lets what can be read only once be read again, without waiting for its end."""

import atexit
import functools
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rtd_jax.errors import UserError

HEAD = 4096  # bytes that tell what a file is
_BLOCK = 2**16
# So does a first line, unless it may open a JSON array.
_TELLING_LINE = re.compile(rb"[^\w\[]*\w.*\n")


class Pipe:
    """What has been read is kept in a file, `copy`, that lasts as long as the process."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._ended = stream, False
        handle, self.copy = tempfile.mkstemp(prefix="rtd-input-")
        os.close(handle)
        atexit.register(Path(self.copy).unlink, missing_ok=True)
        start = b""
        while len(start) < HEAD and not _TELLING_LINE.match(start) and not self._ended:
            start += self._read_more()

    def blocks(self) -> Iterator[bytes]:
        """The bytes from the start, and then as they arrive."""
        with Path(self.copy).open("rb", buffering=0) as copy:
            while (block := copy.read(_BLOCK)) or not self._ended:
                if block:
                    yield block
                else:
                    self._read_more()

    def finish(self) -> None:
        while not self._ended:
            self._read_more()

    def _read_more(self) -> bytes:
        try:
            block = self._stream.read(_BLOCK)
            with Path(self.copy).open("ab") as copy:
                copy.write(block)
        except OSError as error:
            raise UserError(
                f"Cannot copy piped input to {self.copy}: {error.strerror}. "
                "Set TMPDIR to a folder with room for it, or give a file."
            ) from None
        self._ended = not block
        return block


def is_pipe(source: str) -> bool:
    """Whether it is standard input, or a local name of neither a file nor a folder."""
    try:
        mode = Path(source).expanduser().stat().st_mode
    except (OSError, RuntimeError, ValueError):  # reading it will say what is wrong
        return source == "-"
    return source == "-" or not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def open_pipe(source: str) -> Pipe:
    """The same one each time."""
    return _open(sys.stdin.buffer if source == "-" else Path(source).expanduser())


@functools.cache
def _open(place: BinaryIO | Path) -> Pipe:
    """Without a buffer, which would wait until it is full, and hold a lock while Python ends."""
    if isinstance(place, Path):
        stream = place.open("rb", buffering=0)
        atexit.register(stream.close)
        return Pipe(stream)
    return Pipe(getattr(place, "raw", place))
