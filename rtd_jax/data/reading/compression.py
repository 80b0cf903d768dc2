"""A file's bytes, block by block, unpacked if its first bytes show that it is compressed."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import zstandard

from rtd_jax.data.reading.files import File
from rtd_jax.errors import UserError

BLOCK = 2**16
SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zstd")

_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or one to skip


def byte_blocks(file: File) -> Iterator[bytes]:
    with file.open() as stream:
        try:
            magic = stream.read(10)
            stream.seek(0)
            if magic.startswith(b"\x1f\x8b"):
                yield from _blocks(gzip.GzipFile(fileobj=stream, mode="rb"))
            elif magic.startswith(b"\xfd7zXZ\x00"):
                yield from _blocks(lzma.LZMAFile(stream))  # noqa: SIM115 (`stream` is closed)
            elif _BZIP2.match(magic):
                yield from _blocks(bz2.BZ2File(stream))
            elif _ZSTD.match(magic):
                yield from _zstd_blocks(stream)
            else:
                yield from _blocks(stream)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise UserError(
                f"{file.name} is damaged or cut short ({error}). Copy or download it again."
            ) from None


def _blocks(stream: BinaryIO | gzip.GzipFile | lzma.LZMAFile | bz2.BZ2File) -> Iterator[bytes]:
    while block := stream.read(BLOCK):
        yield block


def _zstd_blocks(stream: BinaryIO) -> Iterator[bytes]:
    # The library's own stream reader takes a file that is cut short for a whole one.
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame = decompressor.decompressobj()
    packed = b""
    # Small reads, as a kilobyte can unpack to 32 MB.
    while packed := packed or stream.read(1024):
        if frame.eof:
            frame = decompressor.decompressobj()
        block = frame.decompress(packed)
        yield from (block[start : start + BLOCK] for start in range(0, len(block), BLOCK))
        packed = frame.unused_data
    if not frame.eof:
        raise EOFError("it ends inside a frame")


def first_bytes(file: File) -> bytes:
    """Enough of the unpacked file's start to tell what it is."""
    head = b""
    for block in byte_blocks(file):
        head += block
        if len(head) >= 4096:
            break
    return head[:4096]
