"""Alternates our embedding of a file's texts with sentence-transformers', each in a new process.

    python benchmarks/embed.py DATA/finance/train.csv [--model MODEL]

Loading the model is not timed. A first call includes our compiling, with no cache, and a second
does not. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import numpy as np

from rtd_jax.config.settings import ReadConfig
from rtd_jax.inference.score import read_texts

ROUNDS = 3


def measure(who: str, model: str, file: str) -> dict:
    if who == "ours":
        import rtd_jax

        embed = rtd_jax.load(model).embed
    else:
        from sentence_transformers import SentenceTransformer

        embed = SentenceTransformer(model, device="cpu").encode
    texts, result = list(read_texts(file, ReadConfig())), {}
    for call in ("first", "second"):
        began = time.perf_counter()
        vectors = embed(texts)
        result[call] = time.perf_counter() - began
    return result | {"sums": vectors.sum(1).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--who", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.who:
        return print(json.dumps(measure(arguments.who, arguments.model, arguments.file)))

    def run(who: str) -> dict:
        return json.loads(subprocess.check_output([sys.executable, *sys.argv, f"--who={who}"]))

    rounds = [(run("ours"), run("peer")) for _ in range(ROUNDS)]
    np.testing.assert_allclose(*(each["sums"] for each in rounds[0]), atol=1e-4)
    for call in ("first", "second"):
        ratios = sorted(peer[call] / ours[call] for ours, peer in rounds)
        seconds = statistics.median(ours[call] for ours, _ in rounds)
        print(
            f"{call} call: {seconds:.1f} s, {statistics.median(ratios):.2f} times as fast "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    return None


if __name__ == "__main__":
    main()
