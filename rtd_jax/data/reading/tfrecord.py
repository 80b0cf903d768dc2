"""Reads TFRecord files without TensorFlow.

A record is a length of 8 bytes and then that much data, each followed by a checksum of 4 bytes.
"""

import struct
from collections.abc import Iterator
from itertools import count

import google_crc32c

from rtd_jax.data.reading import limits
from rtd_jax.data.reading.files import File
from rtd_jax.data.reading.log import Origin
from rtd_jax.errors import UserError


def tfrecords(file: File) -> Iterator[bytes]:
    with file.open() as stream:
        for number in count(1):
            if not (header := stream.read(12)):
                return
            origin = Origin(file.name, number, "record")
            (length,) = struct.unpack("<Q", _checked(header[:8], header[8:], origin))
            if length > limits.MAX_RECORD:
                raise limits.too_long(origin)
            yield _checked(stream.read(length), stream.read(4), origin)


def masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _checked(data: bytes, checksum: bytes, origin: Origin) -> bytes:
    if checksum != masked_crc(data):
        raise UserError(f"{origin} is damaged or cut short. Copy or prepare the data set again.")
    return data
