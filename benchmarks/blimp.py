"""Measures how often `score` prefers the grammatical sentence of a BLiMP pair.

    python benchmarks/blimp.py MODEL FOLDER

FOLDER holds JSON lines files from the `data` folder of github.com/alexwarstadt/blimp. Chance is
0.5, and a tie counts as half. The second column ranks by the sum over tokens, not by the mean.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import rtd_jax


def accuracies(model: rtd_jax.Model, path: Path) -> np.ndarray:
    pairs = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]

    def scores(field: str) -> np.ndarray:
        results = model.score(pair[field] for pair in pairs)
        return np.array([[r["score"], r["score"] * len(r["tokens"])] for r in results])

    return (np.sign(scores("sentence_good") - scores("sentence_bad")).mean(0) + 1) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.jsonl"))
    if not paths:
        parser.error(f"{arguments.folder} has no .jsonl files")

    model = rtd_jax.load(arguments.model)
    rows = {path.stem: accuracies(model, path) for path in paths}
    rows["all"] = np.mean(list(rows.values()), axis=0)
    print("| Paradigm | `score` | Sum over tokens |\n| --- | --- | --- |")
    for name, (by_mean, by_sum) in rows.items():
        print(f"| {name} | {by_mean:.3f} | {by_sum:.3f} |")


if __name__ == "__main__":
    main()
