"""Streams the rows of a Parquet file."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from rtd_jax.data.reading.compression import byte_blocks
from rtd_jax.data.reading.files import File
from rtd_jax.errors import UserError


def parquet_rows(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow  # here, since it is slow to import
    import pyarrow.parquet

    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if stream.read(4) != b"PAR1":  # its index is at its end, so it must be unpacked first
            stream = stack.enter_context(tempfile.TemporaryFile())
            stream.writelines(byte_blocks(file))
        try:
            # Without a buffer size, a whole row group is read at once.
            reader = pyarrow.parquet.ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            features = _features(reader.schema_arrow.metadata)
            for batch in reader.iter_batches(batch_size=256, use_threads=False):
                rows = batch.to_pylist()
                yield from (_named(row, features) for row in rows) if features else rows
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UserError(
                f"{file.name} is not a whole Parquet file ({str(error).strip()}). "
                "Copy or download it again."
            ) from None


def _features(metadata: dict[bytes, bytes] | None) -> dict[str, Any]:
    """How the `datasets` library describes the columns that hold lists of class labels.

    A single label stays a number: it may be a rating, and its order says which class is positive.
    """
    about = json.loads((metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    return {
        name: each
        for name, each in features.items()
        if "ClassLabel" in str(each) and "names" not in each
    }


def _named(value: Any, feature: Any) -> Any:
    """The value with its class labels as their names. A negative one is no label."""
    match value, feature:
        case int(), {"_type": "ClassLabel", "names": list(names)} if value < len(names):
            return names[value] if value >= 0 else None
        case list(), {"feature": inner} | [inner]:
            return [_named(item, inner) for item in value]
        case dict(), dict():
            return {name: _named(item, feature.get(name)) for name, item in value.items()}
    return value
