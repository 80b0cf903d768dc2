"""A digest of sources' contents, by which a resumed run can tell that its text has changed."""

import hashlib
import os
from collections.abc import Sequence

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.reading.files import File, find_files
from rtd_jax.data.reading.formats import with_formats
from rtd_jax.data.reading.log import ReadLog
from rtd_jax.data.reading.tfds import is_tfds, open_split

_BUDGET = 2**28  # bytes to read in all
_LEAST_SHARE = 2**16
_SAMPLES = 16


def describe_sources(sources: Sequence[str], config: ReadConfig) -> str:
    """Names and dates do not count. A file above its share of the budget is only sampled."""
    digest = hashlib.sha256()
    files: list[File] = []
    for source in sources:
        if is_tfds(source):
            for shard in open_split(source, config).shards:
                digest.update(f"{shard.start}:{shard.stop},".encode())
                files.append(shard.file)
        else:
            found = with_formats(find_files(source, ReadLog()), config, ReadLog())
            files += (file for file, _ in found)
    for file in files:
        digest.update(_file_digest(file, max(_BUDGET // len(files), _LEAST_SHARE)))
    return digest.hexdigest()[:32]


def _file_digest(file: File, share: int) -> bytes:
    with file.open() as stream:
        size = stream.seek(0, os.SEEK_END)
        digest = hashlib.sha256(f"{size},".encode())
        length = -(-min(size, share) // _SAMPLES)  # the samples of a small file cover all of it
        for sample in range(_SAMPLES):
            stream.seek((size - length) * sample // (_SAMPLES - 1))
            digest.update(stream.read(length))
    return digest.digest()
