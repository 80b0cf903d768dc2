"""Reads data sets that tensorflow-datasets has prepared, without TensorFlow.

Only `builder_from_directory` is called, on a local folder: looking a data set up by name may
reach the network, and `data_source` refuses TFRecord files and loads Parquet whole.
"""

import logging
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.reading.files import File
from rtd_jax.data.reading.log import Origin, ReadLog, option
from rtd_jax.data.reading.parquet import parquet_rows
from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder, plainly_named

_SOURCE = re.compile(
    r"tfds:(?P<name>\w+(/[\w.+-]+)*)(:(?P<version>\d+\.\d+\.\d+))?(:(?P<split>.+))?"
)
_PREPARED = re.compile(r"(?:(?P<config>.+)/)?(?P<version>\d+\.\d+\.\d+)/dataset_info\.json")
_WIKI40B_MARKERS = re.compile(r"\s*(_START_(ARTICLE|SECTION|PARAGRAPH)_|_NEWLINE_)\s*")


class FileSlice(NamedTuple):
    """The records of one file that a split takes."""

    file: File
    start: int
    stop: int


@dataclass(frozen=True)
class Split:
    source: str
    folder: Folder
    info: Any  # tfds.core.DatasetInfo
    shards: list[FileSlice]

    def examples(self, log: ReadLog) -> Iterator[tuple[Origin, dict[str, Any]]]:
        """Each example as plain Python values, with class labels as their names."""
        from google.protobuf.message import DecodeError

        log.use(self.source, format="tfds")
        features = self.info.features
        records = (record for shard in self.shards for record in self._records(shard))
        for number, record in enumerate(records, start=1):
            origin = Origin(self.source, number, "record")
            try:
                example = _plain(features.deserialize_example_np(record), features)
            except (DecodeError, ValueError, KeyError, ImportError, NotImplementedError) as error:
                raise UserError(
                    f"{origin} cannot be decoded ({error}). Give a data set of UTF-8 text, "
                    "numbers and labels, or prepare this one again."
                ) from None
            if self.info.name == "wiki40b":
                example["text"] = _WIKI40B_MARKERS.sub("\n", example["text"]).strip()
            yield origin, example

    def _records(self, shard: FileSlice) -> Iterator[bytes]:
        records: Iterator[bytes]
        match self.info.file_format.value if self.info.file_format else "tfrecord":
            case "tfrecord":
                from rtd_jax.data.reading.tfrecord import tfrecords

                records = islice(tfrecords(shard.file), shard.start, shard.stop)
            case "parquet":
                rows = (row["data"] for row in parquet_rows(shard.file))
                records = islice(rows, shard.start, shard.stop)
            case "array_record":
                records = self._array_records(shard)
            case other:
                raise UserError(
                    f"{self.source} is stored as {other}, which needs TensorFlow. "
                    "Prepare it again with --file_format=array_record."
                )
        missing = shard.stop - shard.start
        for record in records:
            missing -= 1
            yield record
        if missing:
            raise _damaged(shard.file, f"it lacks {missing:,} of its records")

    def _array_records(self, shard: FileSlice) -> Iterator[bytes]:
        try:
            from array_record.python.array_record_module import ArrayRecordReader
        except ImportError:  # TFDS installs it on Linux alone
            raise UserError(f"{self.source} needs a package: pip install array-record") from None

        shard.file.open().close()  # a missing file gets the usual message
        reader = ArrayRecordReader(str(self.folder.pull(PurePosixPath(shard.file.name).name)))
        try:
            for start in range(shard.start, shard.stop, 256):
                yield from reader.read(start, min(start + 256, shard.stop))
            reader.close()
        except (RuntimeError, IndexError) as error:
            raise _damaged(shard.file, str(error)) from None


def is_tfds(source: str) -> bool:
    return source.startswith("tfds:")


def open_split(source: str, config: ReadConfig) -> Split:
    if not (parts := _SOURCE.fullmatch(source)):
        raise UserError(
            f"{source!r} is not of the form tfds:NAME[/CONFIG][:VERSION][:SPLIT], "
            "as in tfds:glue/sst2:validation or tfds:c4/en:train[:1%]."
        )
    folder = _find_prepared(parts["name"], parts["version"], config)
    info = _read_info(folder)
    names = list(info.splits)
    split = parts["split"] or (names[0] if len(names) == 1 else "train")
    try:
        instructions = info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError):
        instructions = []
    if not any(part.take for part in instructions):
        raise UserError(
            f"tfds:{parts['name']} has no split {split!r}, or it is empty. Its splits are "
            f"{', '.join(names)}. Name one or a slice, as in tfds:{parts['name']}:{names[0]}[:10%]."
        )
    shards = []
    for part in instructions:
        name = PurePosixPath(part.filename).name
        location = f"{folder if folder.remote else folder.path}/{name}"
        stop = part.examples_in_shard if part.take < 0 else part.skip + part.take
        shards.append(FileSlice(File(location, location), part.skip, stop))
    return Split(source, folder, info, shards)


def _find_prepared(name: str, version: str | None, config: ReadConfig) -> Folder:
    """The folder of the version asked for, or else of the newest."""
    root = Folder(config.tfds_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    folder = root / name
    prepared = [found for file in folder.files() if (found := _PREPARED.fullmatch(file))]
    configs = sorted({found["config"] for found in prepared if found["config"]})
    chosen = None
    if configs and folder.has(".config/metadata.json"):
        chosen = folder.read_json(".config/metadata.json").get("default_config_name")
    versions = [
        found["version"]
        for found in prepared
        if found["config"] == chosen and version in (None, found["version"])
    ]
    if versions:
        newest = max(versions, key=lambda version: [int(part) for part in version.split(".")])
        return folder / (f"{chosen}/{newest}" if chosen else newest)
    if configs and not version:
        choices = ", ".join(f"tfds:{name}/{config}" for config in configs)
        raise UserError(f"tfds:{name} needs a config. These are prepared in {root}: {choices}.")
    full_name = f"{name}:{version}" if version else name
    place = shlex.quote(str(root if root.remote else root.path))
    raise UserError(
        f"tfds:{full_name} is not prepared in {root}. If it is elsewhere, name that folder with "
        f"{option('tfds_dir', 'DIR')}. Or prepare it, which needs TensorFlow:\n"
        "  pip install tensorflow\n"
        f"  tfds build {full_name} --data_dir={place} --file_format=array_record"
    )


def _read_info(folder: Folder) -> Any:
    for name in folder.files():
        if name.endswith((".json", ".txt")):  # the description, features and label names
            folder.pull(name)
    # TFDS gives a root logger without handlers one of its own, which would echo our messages.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        import tensorflow_datasets as tfds  # here, since it takes seconds

        with plainly_named(folder.path) as path:
            return tfds.builder_from_directory(path).info
    except Exception as error:  # TFDS has no error class of its own
        raise UserError(
            f"{folder} is not a data set that can be read ({error}). Prepare it again."
        ) from None
    finally:
        logging.root.removeHandler(placeholder)


def _plain(value: Any, feature: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item, feature[name]) for name, item in value.items()}
    if hasattr(value, "tolist"):  # one of NumPy's arrays or scalars
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item, feature) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(feature, "int2str"):  # a ClassLabel, or a sequence of them
        return None if value < 0 else feature.int2str(value)
    return value


def _damaged(file: File, cause: str) -> UserError:
    return UserError(f"{file.name} is damaged ({cause}). Copy or prepare the data set again.")
