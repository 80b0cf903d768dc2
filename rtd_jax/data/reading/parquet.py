"""Streams the rows of a Parquet file."""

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
            for batch in reader.iter_batches(batch_size=256, use_threads=False):
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UserError(
                f"{file.name} is not a whole Parquet file ({str(error).strip()}). "
                "Copy or download it again."
            ) from None
