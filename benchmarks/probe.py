"""Scores an encoder on three tasks with few examples, where pre-training matters most.

    python benchmarks/probe.py DATA MODEL [--seeds 3]

DATA holds `tagging/conll2000`, `biomed/ncbi-disease` and `glue/SST-2`. Each task is scored on two
files: settings are chosen by `screen`, and `report` is for the manual. Nothing is chosen on either
within a probe: the model is that of the last epoch.
"""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path

import numpy as np

import rtd_jax
from rtd_jax.cli import process

# The task, its score and its epochs.
TASKS = {
    "chunks": ("tagging", "f1", 15),
    "diseases": ("tagging", "f1", 6),
    "sentiment": ("sst2", "accuracy", 3),
}
SETTINGS = {
    "train.batch_size": 16,
    "train.dropout": 0,
    "train.keep_best": False,
    "optimizer.learning_rate": 1e-3,
    "optimizer.layer_decay": 1,
}
RARE_CHUNKS = re.compile(r"[BI]-(CONJP|INTJ|LST|UCP)")  # which 100 sentences may well lack


def probe(model: Path | str, data: Path, seed: int = 0, seeds: int = 1) -> dict:
    """Each score's mean over the seeds, and each seed's mean over the tasks."""
    scores: dict[str, dict] = {"screen": {}, "report": {}}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (train, watched, *scored) in files(data, Path(scratch)).items():
            task, score, epochs = TASKS[name]
            result = rtd_jax.finetune(
                model,
                task=task,
                train=train,
                validation=watched,
                test=scored,
                workdir=Path(scratch, name),
                settings=SETTINGS | {"seed": seed, "train.seeds": seeds, "train.epochs": epochs},
            )
            runs = result.get("seeds", [result])
            for kind, file in zip(scores, scored, strict=True):
                scores[kind][name] = [run["files"][str(file)][score] for run in runs]
    return {
        kind: {name: round(np.mean(values), 4) for name, values in each.items()}
        | {"mean": np.mean(list(each.values()), 0).round(4).tolist()}
        for kind, each in scores.items()
    }


def files(data: Path, scratch: Path) -> dict[str, list[Path]]:
    """Each task's training file, a small one to validate on, and those of `screen` and `report`."""

    def write(name: str, parts: list[list[str]], end: str) -> list[Path]:
        paths = [scratch / f"{number}-{name}" for number in range(len(parts))]
        for path, records in zip(paths, parts, strict=True):
            path.write_text(end.join(records) + end, encoding="utf-8")
        return paths

    def records(path: Path, end: str) -> list[str]:
        return path.read_text(encoding="utf-8").strip().split(end)

    conll, ncbi, sst = data / "tagging/conll2000", data / "biomed/ncbi-disease", data / "glue/SST-2"
    chunks, unseen = (
        [RARE_CHUNKS.sub("O", each) for each in records(conll / name, "\n\n")]
        for name in ("train.txt", "test.txt")
    )
    diseases = records(ncbi / "dev.txt", "\n\n")
    header, *rows = records(sst / "train.tsv", "\n")
    random.Random(0).shuffle(rows)
    kept, held = split_phrases([row for row in rows if len(row.split()) > 5])
    phrases = [[header, *part] for part in (kept[:2000], held[:16], held)]
    return {
        "chunks": write("chunks.txt", [chunks[:100], chunks[-16:], chunks[-1000:], unseen], "\n\n"),
        "diseases": [
            ncbi / "train-1000.txt",
            *write("diseases.txt", [diseases[:16]], "\n\n"),
            ncbi / "dev.txt",
            ncbi / "test.txt",
        ],
        "sentiment": [*write("phrases.tsv", phrases, "\n"), sst / "dev.tsv"],
    }


def split_phrases(rows: list[str]) -> tuple[list[str], list[str]]:
    """SST-2 trains on overlapping phrases. None may share three words in a row with a held one."""

    def triples(row: str) -> set[tuple[str, ...]]:
        words = row.partition("\t")[0].split()
        return set(zip(words, words[1:], words[2:], strict=False))

    held = [row for row in rows if len(row.split()) > 15][:1500]
    seen = set().union(*map(triples, held))
    return [row for row in rows if seen.isdisjoint(triples(row))], held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    process.set_up()
    process.keep_step_memory()
    print(json.dumps(probe(arguments.model, arguments.data, seeds=arguments.seeds)))


if __name__ == "__main__":
    main()
