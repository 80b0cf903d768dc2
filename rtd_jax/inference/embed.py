"""A vector for each text, in memory or streamed to a file."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rtd_jax.config.settings import ReadConfig
from rtd_jax.data.pieces import Piece
from rtd_jax.data.reading import ReadLog
from rtd_jax.data.reading.decoding import nfc
from rtd_jax.errors import UserError
from rtd_jax.inference.forward import Forward
from rtd_jax.inference.score import TEXTS_AT_ONCE, checked_text, chunks, window_outputs
from rtd_jax.models.stored import StoredModel
from rtd_jax.report.progress import counting
from rtd_jax.storage.folder import Folder, Location, replacing
from rtd_jax.tasks.retrieval import read_searchable

log = logging.getLogger(__name__)


def embed(stored: StoredModel, texts: Iterable[str]) -> Iterator[np.ndarray]:
    """[N, D] for some of the texts at a time.

    A sentence encoder pools and cuts as it was trained to. Any other model gives the mean last
    hidden state of the whole text, its class token and separator included.
    """
    spec, pooling, tokenizer = stored.network.spec, stored.metadata.pooling, stored.tokenizer
    body = {name: stored.network.params[name] for name in ("embeddings", "encoder")}
    forward, cut = Forward(spec.with_head("none"), body, stored.dtype, pooling), 0
    for some in chunks((nfc(checked_text(text)) for text in texts), TEXTS_AT_ONCE):
        if pooling:
            ids, room = tokenizer.encode(list(map(pooling.prepared, some))), pooling.max_length - 2
            cut += sum(len(each) > room for each in ids)
            yield np.stack(forward([Piece(*tokenizer.add_special_tokens(x[:room])) for x in ids]))
        else:
            ids, means = tokenizer.encode(some), np.zeros((len(some), spec.width), np.float32)
            for index, states in window_outputs(stored, forward, ids):
                means[index] += states.sum(0) / (len(ids[index]) + 2)
            yield means
    if pooling and cut:
        log.info(f"{cut:,} text(s) were cut to the model's {pooling.max_length} tokens.")


def warn_if_untrained(stored: StoredModel) -> None:
    if not stored.metadata.pooling:
        log.warning(
            f"{stored.name} was not trained to embed texts, so its vectors are poor for search. "
            "Train it with: rtd finetune MODEL --task embedding"
        )


def embed_file(
    stored: StoredModel, source: str, out: Location, config: ReadConfig
) -> dict[str, Any]:
    """Writes a row for each line or record. A first pass counts them, and finds any fault."""
    parent, name = os.path.split(out)
    folder = Folder(parent or ".")
    if not name or folder.has(name) or os.path.lexists(folder.path / name):
        raise UserError(f"{os.fspath(out)!r} exists already. Choose another --out, or remove it.")
    reading = ReadLog()
    shape = sum(1 for _ in read_searchable(source, config, reading)), stored.network.spec.width
    reading.report()
    warn_if_untrained(stored)
    texts, done = read_searchable(source, config, ReadLog()), 0
    with (
        replacing(folder.path / name) as scratch,
        scratch.open("wb") as file,
        counting("texts embedded", shape[0]) as progress,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for vectors in embed(stored, texts):
            file.write(vectors.astype("<f4").tobytes())
            progress(done := done + len(vectors))
        if done != shape[0]:
            raise UserError(f"{source} changed while it was read. Nothing was written.")
    folder.push(name)
    return {"out": os.fspath(out), "texts": done, "dimensions": shape[1]}
