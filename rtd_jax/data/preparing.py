"""Turns sources into a stored corpus, in one pass and in bounded memory."""

import hashlib
import itertools
import logging
import os
import re
import sqlite3
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import IO, Any, NamedTuple

import joblib
import numpy as np

from rtd_jax.config.settings import DataConfig
from rtd_jax.data import corpus
from rtd_jax.data.corpus import MANIFEST, UNFINISHED, Shard
from rtd_jax.data.reading import Passage, ReadLog, read_documents
from rtd_jax.data.tokenizer import HIGH_UNKNOWN_RATE, Tokenizer
from rtd_jax.errors import UserError
from rtd_jax.storage.folder import Folder, cache_room, crc32c

logger = logging.getLogger(__name__)

SHARD_VALUES = 2**29
BATCH_CHARACTERS = 2**17 * joblib.cpu_count()
# A document of more tokens waits on disk, and is never held out: it may be most of the text.
LONG_DOCUMENT = 2**20
SCRATCH_NAME = re.compile(r"\.(tokens|tokenizer|tokenizer_config|corpus|UNFINISHED)\..*partial")

Progress = Callable[[int], None]


def prepare(
    sources: Sequence[str],
    out: Folder,
    tokenizer: Tokenizer,
    data: DataConfig,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Writes a corpus to `out` and returns its summary. `progress` is told the tokens so far."""
    make_room(out)
    log = ReadLog()
    passages = read_documents(sources, data, log)
    # Reading starts before writing does, since `out` may lie inside a folder of sources.
    passages = itertools.chain(list(itertools.islice(passages, 1)), passages)
    documents = _gather(encode_passages(passages, tokenizer, progress), tokenizer.unk_id, out)
    dtype = np.dtype("<u2" if tokenizer.vocabulary.size <= 2**16 - 2 else "<u4")
    fingerprint = hashlib.sha256()
    unknown = duplicates = without_tokens = 0
    with ExitStack() as stack:
        train, heldout = (stack.enter_context(closing(StreamWriter(out, dtype))) for _ in range(2))
        seen = stack.enter_context(closing(SeenDocuments()))
        out.write(UNFINISHED, "`rtd prepare` has not finished writing this corpus.\n")
        try:
            for document in documents:
                if not document.tokens:
                    without_tokens += 1
                elif data.deduplicate and not seen.add(document.digest):
                    duplicates += 1
                else:
                    (heldout if _is_held_out(document, data) else train).add(document)
                    fingerprint.update(document.digest)
                    unknown += document.unknown
            log.report()
            if not train.documents:  # every document drew the held-out lot
                train, heldout = heldout, train
            if not train.documents:
                raise UserError(f"There is no text in {', '.join(map(str, sources))} to prepare.")
            _check_unknown(unknown / (train.tokens + heldout.tokens), tokenizer)
        except UserError:
            make_room(out)
            raise
        splits = {"train": train.finish(), "heldout": heldout.finish()}
    tokens = train.tokens + heldout.tokens
    summary = {
        "documents": train.documents + heldout.documents,
        "tokens": tokens,
        "unknown_rate": unknown / tokens,
        "fingerprint": fingerprint.hexdigest()[:32],
        "heldout_documents": heldout.documents,
        "heldout_tokens": heldout.tokens,
        "duplicates_dropped": duplicates,
        "documents_without_tokens": without_tokens,
        "reading": log.summary(),
    }
    if duplicates:
        logger.info(f"Dropped {duplicates:,} duplicate document(s).")
    if without_tokens:
        logger.warning(
            f"Left out {without_tokens:,} document(s) of characters that the tokenizer removes."
        )
    publish(out, tokenizer, {"dtype": dtype.name, "summary": summary, **splits})
    return summary


def publish(out: Folder, tokenizer: Tokenizer, contents: dict[str, Any]) -> None:
    """Completes a corpus whose shards are in place. The manifest, which says so, goes last."""
    tokenizer.save(out.path)
    for name in Tokenizer.FILES:
        out.push(name)
    checksums = {name: corpus.checksum(out.path / name) for name in Tokenizer.FILES}
    manifest = {
        "format": corpus.FORMAT,
        "version": corpus.VERSION,
        "tokenizer": {"name": tokenizer.name, "checksums": checksums},
    }
    out.write_json(MANIFEST, manifest | contents)
    out.remove(UNFINISHED)


def make_room(out: Folder) -> None:
    """Clears what an interrupted run left in `out`, and refuses to touch anything else."""
    names = out.files()
    scratch = set(filter(SCRATCH_NAME.fullmatch, names))
    marked = {UNFINISHED, *Tokenizer.FILES, *filter(corpus.SHARD_NAME.fullmatch, names)}
    if scratch.union(marked if UNFINISHED in names else ()).issuperset(names):
        for name in sorted(names, key=lambda name: name == UNFINISHED):  # the mark goes last
            out.remove(name)
    out.require_empty()


def encode_passages(
    passages: Iterable[Passage], tokenizer: Tokenizer, progress: Progress | None = None
) -> Iterator[tuple[np.ndarray, bool]]:
    """Each passage's ids, and whether it ends a document.

    The tokenizer works on the next batches while this thread reads and writes.
    """
    pending: deque[tuple[Future[list[np.ndarray]], list[bool]]] = deque()
    tokens = 0
    with ThreadPoolExecutor(2) as pool:
        for batch in itertools.chain(_batches(passages), [None]):
            if batch:
                texts, ends = [p.text for p in batch], [p.last for p in batch]
                pending.append((pool.submit(tokenizer.encode, texts), ends))
            while len(pending) > (2 if batch else 0):
                encoded, ends = pending.popleft()
                yield from zip(encoded.result(), ends, strict=True)
                tokens += sum(map(len, encoded.result()))
                if progress:
                    progress(tokens)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.text) + 16  # the shortest texts cost more than their characters
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Document(NamedTuple):
    digest: bytes  # of its ids
    tokens: int
    unknown: int
    parts: Iterable[np.ndarray]  # to be read before the next document is asked for


def _gather(
    passages: Iterator[tuple[np.ndarray, bool]], unk_id: int | None, out: Folder
) -> Iterator[Document]:
    """Joins passages into documents, whose fate is known only once all their ids are hashed."""
    with tempfile.SpooledTemporaryFile(4 * LONG_DOCUMENT, dir=str(out.path)) as spool:
        digest, tokens, unknown = hashlib.sha256(), 0, 0
        for ids, last in passages:
            digest.update(ids.data)
            tokens += len(ids)
            unknown += int(np.count_nonzero(ids == unk_id))
            is_whole = last and tokens == len(ids)
            if not is_whole:
                spool.write(ids.data)
            if last:
                parts = [ids] if is_whole else _read_back(spool)
                yield Document(digest.digest(), tokens, unknown, parts)
                digest, tokens, unknown = hashlib.sha256(), 0, 0
                if not is_whole:
                    spool.seek(0)
                    spool.truncate()


def _read_back(spool: IO[bytes]) -> Iterator[np.ndarray]:
    spool.seek(0)
    while block := spool.read(2**20):
        yield np.frombuffer(block, np.int32)


def _is_held_out(document: Document, data: DataConfig) -> bool:
    """Decided by the ids alone, so that all copies of a document fall on the same side."""
    lot = int.from_bytes(document.digest[:8]) / 2**64
    return lot < data.heldout_share and document.tokens <= LONG_DOCUMENT


class SeenDocuments:
    """A set of digests that moves to a temporary file when it outgrows 64 MB."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("PRAGMA cache_size = -65536")
        self._database.execute("CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID")

    def add(self, digest: bytes) -> bool:
        """Whether the digest is new."""
        insert = "INSERT OR IGNORE INTO seen VALUES (?)"
        return self._database.execute(insert, [digest[:16]]).rowcount == 1

    def close(self) -> None:
        self._database.close()


class StreamWriter:
    """Appends documents to one split, and publishes each shard as it fills."""

    def __init__(self, out: Folder, dtype: np.dtype) -> None:
        self.documents = self.tokens = 0
        self._out, self._dtype = out, dtype
        self._boundary = np.array(corpus.sentinels(dtype), dtype)
        self._fingerprint = hashlib.sha256()
        self._shards: list[Shard] = []
        self._scratch = out.path / f".tokens.{uuid.uuid4().hex[:8]}.partial"
        self._file: IO[bytes] | None = None
        self._values = 0

    def add(self, document: Document) -> None:
        for ids in document.parts:
            self._write(ids.astype(self._dtype))
        self._write(self._boundary)
        self._fingerprint.update(document.digest)
        self.documents += 1
        self.tokens += document.tokens

    def finish(self) -> dict[str, Any]:
        """The split's entry in the manifest."""
        self._end_shard()
        return {
            "documents": self.documents,
            "tokens": self.tokens,
            "fingerprint": self._fingerprint.hexdigest()[:32],
            "shards": [shard._asdict() for shard in self._shards],
        }

    def close(self) -> None:
        """Discards an unfinished shard."""
        self._scratch.unlink(missing_ok=True)
        if self._file:
            self._file.close()

    def _write(self, values: np.ndarray) -> None:
        self._file = self._file or self._scratch.open("wb", buffering=2**20)
        self._file.write(values.data)
        self._values += len(values)
        if self._values >= SHARD_VALUES:
            self._end_shard()

    def _end_shard(self) -> None:
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            shard = Shard(corpus.checksum(self._scratch), self._values, crc32c(self._scratch))
            self._scratch.replace(self._out.path / shard.name)
            self._out.push(shard.name)
            copies = sum(each.values for each in self._shards) + shard.values
            if self._out.remote and copies * self._dtype.itemsize > cache_room():
                (self._out.path / shard.name).unlink()
            self._shards.append(shard)
            self._file, self._values = None, 0


def _check_unknown(rate: float, tokenizer: Tokenizer) -> None:
    """A model that sees mostly the unknown token learns nothing, and yet its loss is low."""
    message = (
        f"{rate:.1%} of the tokens are unknown to the tokenizer ({tokenizer.name}). Train one on "
        "this text, with a vocabulary large enough for it. With --init, "
        "tokenizer.transfer=replace does so."
    )
    if rate > 0.5:
        raise UserError(message)
    if rate > HIGH_UNKNOWN_RATE:
        logger.warning(message)
