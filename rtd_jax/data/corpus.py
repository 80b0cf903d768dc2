"""Opens a prepared corpus. `docs/reference.md` describes the stored format."""

import hashlib
import logging
import mmap
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.storage import heartbeat
from rtd_jax.storage.folder import Folder, Location, cache_dir, cache_room, is_remote, sha256

log = logging.getLogger(__name__)

FORMAT = "rtd_jax corpus"
VERSION = 2
MANIFEST = "corpus.json"
UNFINISHED = "UNFINISHED"
SHARD_NAME = re.compile(r"tokens-[0-9a-f]{32}\.bin")
_STRETCH, _MOST_STRETCHES = 1024, 16_384
REMEDY = "Copy the corpus again, or prepare it again."


def sentinels(dtype: np.dtype) -> tuple[int, int]:
    """The two values that follow each document: it ends, and the next begins."""
    largest = int(np.iinfo(dtype).max)
    return largest - 1, largest


def checksum(path: Path) -> str:
    return sha256(path)[:32]


class Shard(NamedTuple):
    checksum: str
    values: int  # token ids and sentinels
    crc32c: str | None = None  # to compare with a bucket's own; version 1 has none

    @property
    def name(self) -> str:
        """Named by content, so that a cached copy cannot pass for another corpus's shard."""
        return f"tokens-{self.checksum}.bin"


class Stream:
    """The documents of one split, end to end, read through memory maps."""

    def __init__(self, folder: Folder, dtype: np.dtype, entry: dict[str, Any]) -> None:
        self.folder = folder
        self.dtype = dtype
        self.documents: int = entry["documents"]
        self.tokens: int = entry["tokens"]
        self.fingerprint: str = entry["fingerprint"]
        self.shards = [Shard(**shard) for shard in entry["shards"]]
        self._starts = np.cumsum([0, *(shard.values for shard in self.shards)])
        self._maps: dict[int, mmap.mmap] = {}
        if len(self) != self.tokens + 2 * self.documents:
            raise ValueError("its counts do not add up")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """[B, width] values from each start on. Past the stream's end are sentinels."""
        size = self.dtype.itemsize
        filler = np.full(width, sentinels(self.dtype)[0], self.dtype).tobytes()
        indices = np.searchsorted(self._starts, starts, side="right") - 1
        offsets = (starts - self._starts[indices]) * size
        ranges = []
        for index, offset in zip(indices.tolist(), offsets.tolist(), strict=True):
            wanted = width * size
            while wanted:  # more than once only where a window runs over the end of a shard
                left = (
                    self.shards[index].values * size - offset
                    if index < len(self.shards)
                    else wanted
                )
                ranges.append((index, offset, offset + min(wanted, left)))
                index, offset, wanted = index + 1, 0, wanted - min(wanted, left)
        found = iter(self._read([each for each in ranges if each[0] < len(self.shards)]))
        parts = [next(found) if n < len(self.shards) else filler[: b - a] for n, a, b in ranges]
        return np.frombuffer(bytearray().join(parts), self.dtype).reshape(len(starts), width)

    def _read(self, ranges: list[tuple[int, int, int]]) -> list[bytes]:
        if not (ranges and self._is_read_by_ranges):
            return [self._map(index)[start:stop] for index, start, stop in ranges]
        found = self.folder.read_ranges([(self.shards[n].name, a, b) for n, a, b in ranges])
        for data, (index, start, stop) in zip(found, ranges, strict=True):
            if len(data) != stop - start:
                raise UserError(f"{self.folder}/{self.shards[index].name} is cut short. {REMEDY}")
        return found

    @cached_property
    def _is_read_by_ranges(self) -> bool:
        """Rows come from all shards in turn, so a cache of only some would fetch without end."""
        if not self.folder.remote:
            return False
        needed = sum(x.values for x in self.shards if not self._is_on_disk(x)) * self.dtype.itemsize
        if needed <= (room := cache_room()):
            return False
        log.info(
            f"{self.folder} needs {needed / 1e9:.3g} GB, and {cache_dir()} has room for "
            f"{room / 1e9:.3g}. So each row is read from there, which is slower. To keep a copy, "
            "set RTD_CACHE_DIR to a folder on a larger disk."
        )
        self._verify_in_place()
        return True

    def _verify_in_place(self) -> None:
        """Reads every remote shard through, but for those whose CRC-32C the store vouches for."""
        known = self.folder.known_checksums()
        for shard in self.shards:
            if shard.crc32c and shard.crc32c == known.get(shard.name):
                continue
            log.info(f"Checking {self.folder}/{shard.name}")
            digest = hashlib.sha256()
            for block in self.folder.read_blocks(shard.name):
                digest.update(block)
                heartbeat.beat()
            if digest.hexdigest()[:32] != shard.checksum:
                raise self._damaged(shard)

    def sample(self) -> np.ndarray:
        """The stream in rows, or evenly spaced stretches of a long one."""
        starts = np.arange(0, len(self), max(_STRETCH, len(self) // _MOST_STRETCHES))
        return self.windows(starts, _STRETCH)

    def frequencies(self, vocab_size: int) -> np.ndarray:
        """Each token's share of the sample."""
        values = self.sample()
        return np.bincount(values[values < vocab_size], minlength=vocab_size) / values.size

    def check(self) -> None:
        """Refuses missing shards and, where they are local, shards of the wrong size."""
        present = set(self.folder.files())
        for shard in self.shards:
            if shard.name not in present:
                raise UserError(f"{self.folder}/{shard.name} is missing. {REMEDY}")
            if not self.folder.remote and not self._is_on_disk(shard):
                raise UserError(
                    f"{self.folder}/{shard.name} is damaged: it should have "
                    f"{shard.values * self.dtype.itemsize:,} bytes. {REMEDY}"
                )

    def _is_on_disk(self, shard: Shard) -> bool:
        path = self.folder.path / shard.name
        return path.is_file() and path.stat().st_size == shard.values * self.dtype.itemsize

    def _map(self, index: int) -> mmap.mmap:
        if index not in self._maps:
            shard = self.shards[index]
            self._verify(shard)
            heartbeat.beat()  # the first batch may need every shard
            with (self.folder.path / shard.name).open("rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            memory.madvise(mmap.MADV_RANDOM)  # rows are shuffled, so reading ahead is wasted
            self._maps[index] = memory
        return self._maps[index]

    def _verify(self, shard: Shard) -> None:
        """Reads a shard through once. A remote one is fetched, unless a sound copy is at hand."""
        path = self.folder.path / shard.name
        if self._is_on_disk(shard) and checksum(path) == shard.checksum:
            return
        if self.folder.remote:
            log.info(f"Fetching {self.folder}/{shard.name}")
            if checksum(self.folder.pull(shard.name)) == shard.checksum:
                return
            path.unlink()
        raise self._damaged(shard)

    def _damaged(self, shard: Shard) -> UserError:
        return UserError(f"{self.folder}/{shard.name} is damaged: wrong checksum. {REMEDY}")


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    fingerprint: str
    summary: dict[str, Any]  # what `prepare` returned
    train: Stream
    heldout: Stream

    @classmethod
    def open(cls, folder: Folder) -> "Corpus":
        """Reads no tokens yet. A remote shard is fetched when it is first needed, and kept."""
        manifest = _read_manifest(folder)
        try:
            dtype = np.dtype({"uint16": "<u2", "uint32": "<u4"}[manifest["dtype"]])
            train, heldout = (Stream(folder, dtype, manifest[key]) for key in ("train", "heldout"))
            name, checksums = manifest["tokenizer"]["name"], manifest["tokenizer"]["checksums"]
            summary, fingerprint = manifest["summary"], manifest["summary"]["fingerprint"]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder}/{MANIFEST} is damaged ({error!r}). {REMEDY}") from None
        train.check()
        heldout.check()
        for file in Tokenizer.FILES:
            if not folder.has(file) or checksum(folder.pull(file)) != checksums.get(file):
                raise UserError(f"{folder}/{file} is missing or has been changed. {REMEDY}")
        if folder.remote:
            _drop_stale_shards(folder, [*train.shards, *heldout.shards])
        return cls(Tokenizer.load(folder.path, name), fingerprint, summary, train, heldout)


def is_corpus(location: Location) -> bool:
    """Whether a source is a prepared corpus, and not text. An unfinished corpus is refused."""
    try:
        if not is_remote(location) and not Path(location).expanduser().is_dir():
            return False
    except (OSError, RuntimeError):  # it is not even a possible path
        return False
    folder = Folder(location)
    # A folder of text may hold a corpus.json of its own, so one file is not proof.
    manifest, tokenizer = folder.has(MANIFEST), folder.has("tokenizer.json")
    if manifest and tokenizer:
        return True
    if not manifest and folder.has(UNFINISHED):
        raise _unfinished(folder)
    return (manifest or tokenizer) and any(map(SHARD_NAME.fullmatch, folder.files()))


def _unfinished(folder: Folder) -> UserError:
    return UserError(
        f"{folder} is an unfinished corpus: `rtd prepare` was interrupted, or is still running. "
        "Run it again with the same --out, or wait for it."
    )


def _read_manifest(folder: Folder) -> dict[str, Any]:
    if not folder.has(MANIFEST):
        if folder.has(UNFINISHED):
            raise _unfinished(folder)
        raise UserError(f"{folder} is not a whole corpus: it has no {MANIFEST}. {REMEDY}")
    manifest = folder.read_json(MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise UserError(
            f"{folder}/{MANIFEST} was not written by `rtd prepare`. If it holds text, give the "
            "file itself as the source."
        )
    if manifest.get("version") not in range(1, VERSION + 1):
        raise UserError(
            f"{folder} is a corpus of format version {manifest.get('version')}, and this rtd_jax "
            f"reads up to {VERSION}. Install a newer rtd_jax, or prepare the corpus again."
        )
    return manifest


def _drop_stale_shards(folder: Folder, shards: list[Shard]) -> None:
    """Frees the local disk of what an earlier corpus in the same remote place left there."""
    current = {shard.name for shard in shards}
    for path in folder.path.iterdir():
        if SHARD_NAME.fullmatch(path.name) and path.name not in current:
            path.unlink(missing_ok=True)
