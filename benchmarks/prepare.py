"""Measures `prepare` against the bare tokenizers library, and how it scales with the text.

    python benchmarks/prepare.py SOURCE...

The text is repeated up to each size. Every measurement runs in a fresh process.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers

from rtd_jax.config.settings import DataConfig, TokenizerConfig
from rtd_jax.data.preparing import prepare
from rtd_jax.data.reading import ReadLog, read_documents
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.data.tokenizer_training import train_tokenizer
from rtd_jax.storage.folder import Folder


def write_text(sources: list[str], path: Path, megabytes: int) -> None:
    passes = (read_documents(sources, DataConfig(), ReadLog()) for _ in itertools.count())
    with path.open("wb") as file:
        for text, last in itertools.chain.from_iterable(passes):
            file.write(text.encode() + b"\n\n" * last)
            if file.tell() >= megabytes * 1e6:
                return


def write_tokenizer(text: Path, folder: Path) -> None:
    train_tokenizer([str(text)], TokenizerConfig(), DataConfig())[0].save(folder)


def time_library(text: Path, folder: Path) -> float:
    """The library's fastest call on text that is already in memory. Its results are not used."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    documents = text.read_text(encoding="utf-8", errors="ignore").split("\n\n")
    size = max(1, round(len(documents) * 2e6 / text.stat().st_size))  # batches of 2 MB
    start = time.perf_counter()
    for first in range(0, len(documents), size):
        backend.encode_batch_fast(documents[first : first + size], add_special_tokens=False)
    return time.perf_counter() - start


def time_prepare(text: Path, folder: Path, data: DataConfig) -> tuple[float, float]:
    """Seconds from the file to a finished corpus, and peak megabytes."""
    tokenizer = Tokenizer.load(folder)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        prepare([str(text)], Folder(out), tokenizer, data)
        seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--compare-mb", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes-mb", type=int, nargs="*", default=[60, 600])
    parser.add_argument("--one-document", action="store_true", help="make each size one document")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        text, folder = Path(scratch, "text.txt"), Path(scratch, "tokenizer")
        write_text(options.sources, text, options.compare_mb)
        in_fresh_process(write_tokenizer, text, folder)
        ratios = []
        for _ in range(options.rounds):
            library = in_fresh_process(time_library, text, folder)
            ours, _ = in_fresh_process(time_prepare, text, folder, DataConfig())
            ratios.append(library / ours)
            print(f"{options.compare_mb} MB: tokenizers {library:.2f} s, prepare {ours:.2f} s")
        if ratios:
            print(f"prepare runs at {statistics.median(ratios):.0%} of the library's rate")
        data = DataConfig(documents="files" if options.one_document else "auto")
        for size in options.sizes_mb:
            write_text(options.sources, text, size)
            seconds, peak = in_fresh_process(time_prepare, text, folder, data)
            print(f"{size} MB: {seconds:.1f} s, {size / seconds:.2f} MB/s, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
