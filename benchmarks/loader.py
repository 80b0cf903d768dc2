"""Measures how soon a huge corpus yields a batch, and how many tokens a second the loader supplies.

    python benchmarks/loader.py

The shards are sparse files, so this measures the loader and the page faults, not a disk.
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import tokenizers

from rtd_jax.data.corpus import Corpus, Shard, Stream
from rtd_jax.data.order import TrainingBatches
from rtd_jax.data.packing import Rows
from rtd_jax.data.preparing import SHARD_VALUES, publish
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.tokenizer_training import ROLES, SPECIALS
from rtd_jax.storage.folder import Folder

SHAPES = [(128, 128), (256, 512), (2048, 512)]  # rows and length of small, base and large


def write_sparse_corpus(path: Path, tokens: int) -> None:
    """One document of nothing but token 0."""
    words = [*(f"word{index}" for index in range(30_517)), *SPECIALS]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    full, rest = divmod(tokens, SHARD_VALUES)
    sizes = [SHARD_VALUES] * full + [rest + 2]
    shards = [Shard(f"{index:032x}", size) for index, size in enumerate(sizes)]
    Stream._verify = lambda self, shard: None  # their checksums are made up, and cost time once
    for shard in shards:
        with (path / shard.name).open("wb") as file:
            file.truncate(2 * shard.values)
    with (path / shards[-1].name).open("r+b") as file:
        file.seek(2 * rest)
        file.write(np.array([65534, 65535], "<u2").data)
    empty = {"documents": 0, "tokens": 0, "fingerprint": "", "shards": []}
    train = empty | {"documents": 1, "tokens": tokens, "shards": [s._asdict() for s in shards]}
    contents = {"dtype": "uint16", "summary": {"fingerprint": ""}, "train": train, "heldout": empty}
    publish(Folder(path), Tokenizer(tokenizers.Tokenizer(model), ROLES, "words"), contents)


def open_batches(path: Path, batch_size: int, length: int) -> TrainingBatches:
    corpus = Corpus.open(Folder(path))
    rows = Rows(corpus.train, length, corpus.tokenizer.vocabulary)
    return TrainingBatches([rows], (), batch_size, seed=batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=10_000_000_000)
    parser.add_argument("--seconds", type=float, default=2, help="for each shape of batch")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch)
        write_sparse_corpus(path, options.tokens)
        start = time.perf_counter()
        open_batches(path, *SHAPES[0]).batch(0)
        print(f"{options.tokens:,} tokens: first batch after {time.perf_counter() - start:.2f} s")

        tracemalloc.start()
        open_batches(path, *SHAPES[0]).batch(0)
        print(f"peak Python and NumPy memory: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
        tracemalloc.stop()

        for batch_size, length in SHAPES:
            batches = open_batches(path, batch_size, length)
            start, steps = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start) < options.seconds:
                batches.batch(steps)
                steps += 1
            rate = steps * batch_size * length / seconds
            print(f"{batch_size} rows of {length}: {rate / 1e6:.1f} million tokens a second")


if __name__ == "__main__":
    main()
