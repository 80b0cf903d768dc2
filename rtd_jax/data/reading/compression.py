"""A file's bytes, block by block, unpacked if its first bytes show that it is compressed."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, AnyStr

from rtd_jax.data.reading.files import File
from rtd_jax.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 2**16
SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zstd")

_LONG_WINDOWS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # `zstd --long`
_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(zstd.open, options=_LONG_WINDOWS),
}


def byte_blocks(file: File) -> Iterator[bytes]:
    with file.open() as stream:
        try:
            magic = stream.read(10)
            stream.seek(0)
            opened = (unpack(stream) for sign, unpack in _OPENERS.items() if re.match(sign, magic))
            yield from iter(partial(next(opened, stream).read, BLOCK), b"")
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(
                f"{file.name} is damaged or cut short ({error}). Copy or download it again."
            ) from None


def first_bytes(file: File) -> bytes:
    """Enough of the unpacked file's start to tell what it is."""
    return fill(b"", byte_blocks(file), 4096)[:4096]


def fill(start: AnyStr, blocks: Iterator[AnyStr], length: int) -> AnyStr:
    """Adds whole blocks to `start` until it has this length, or they run out."""
    while len(start) < length and (block := next(blocks, None)):
        start += block
    return start
