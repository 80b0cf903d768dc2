"""Encodes scalars as TensorBoard events.

The libraries that do this import TensorFlow or PyTorch wherever those are installed, which costs
seconds and hundreds of megabytes. The format is a `tensorflow.Event` protobuf in a TFRecord.
"""

import struct
from collections.abc import Mapping

from rtd_jax.data.reading.tfrecord import masked_crc


def file_header() -> bytes:
    return _record(_field(3, b"brain.Event:2"))


def scalars(step: int, time: float, values: Mapping[str, float]) -> bytes:
    summary = b"".join(
        _field(1, _field(1, tag.encode()) + b"\x15" + struct.pack("<f", value))
        for tag, value in values.items()
    )
    return _record(b"\x09" + struct.pack("<d", time) + b"\x10" + _varint(step) + _field(5, summary))


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _varint(number >> 7) if number > 127 else bytes([number])


def _record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + masked_crc(length) + data + masked_crc(data)
