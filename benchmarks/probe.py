"""The fixed probe of `learning.py`: three fine-tuning scores, and two that need no fine-tuning."""

import random
from pathlib import Path

import numpy as np
from blimp import accuracies

import rtd_jax

# The task, its score, epochs and learning rate. GLUE's are those of `finetune.py`.
TASKS = {
    "chunking": ("tagging", "f1", 10, 1e-3),
    "stsb": ("stsb", "spearman", 4, 3e-4),
    "sst2": ("sst2", "accuracy", 2, 3e-4),
}
SENTENCES = 500


def fine_tune(
    model: Path, data: Path, scratch: Path, seed: int, screen: bool, dtype: str
) -> dict[str, float]:
    scores = {}
    for name, (train, validation) in files(data, scratch, screen).items():
        task, score, epochs, rate = TASKS[name]
        settings = {
            "seed": seed,
            "train.epochs": epochs,
            "optimizer.learning_rate": rate,
            "optimizer.layer_decay": 1,
            "data.swap_pairs": False,
            "hardware.dtype": dtype,
        }
        result = rtd_jax.finetune(
            model,
            task=task,
            train=train,
            validation=validation,
            workdir=scratch / name,
            settings=settings,
        )
        scores[name] = result[score]
    return scores


def detect(model: Path, data: Path) -> dict[str, float]:
    from rtd_jax.runs.evaluate import evaluate

    loaded = rtd_jax.load(model)
    blimp = np.mean([accuracies(loaded, path)[0] for path in (data / "blimp").glob("*.jsonl")])
    auc = evaluate(model, data / "heldout.txt")["random_swap_auc"]
    return {"blimp": float(blimp), "random_swap_auc": auc}


def files(data: Path, scratch: Path, screen: bool) -> dict[str, tuple[Path, Path]]:
    """Each task's training and validation file. To screen, both come from the training file."""

    def write(name: str, records: list[str], end: str = "\n") -> Path:
        (scratch / name).write_text(end.join(records) + end, encoding="utf-8")
        return scratch / name

    conll, glue = data / "tagging/conll2000", data / "glue"
    sentences = (conll / "train.txt").read_text(encoding="utf-8").split("\n\n")
    first = write("first.txt", sentences[:SENTENCES], "\n\n")
    folders = {"stsb": glue / "STS-B", "sst2": glue / "SST-2"}
    if not screen:
        official = {name: (path / "train.tsv", path / "dev.tsv") for name, path in folders.items()}
        return {"chunking": (first, conll / "test.txt")} | official

    chosen = {"chunking": (first, write("later.txt", sentences[-1500:], "\n\n"))}
    for name, folder in folders.items():
        header, *rows = (folder / "train.tsv").read_text(encoding="utf-8").strip().split("\n")
        random.Random(0).shuffle(rows)
        kept, held = split_phrases(rows) if name == "sst2" else (rows[1000:], rows[:1000])
        chosen[name] = (
            write(f"{name}-a.tsv", [header, *kept]),
            write(f"{name}-b.tsv", [header, *held]),
        )
    return chosen


def split_phrases(rows: list[str]) -> tuple[list[str], list[str]]:
    """SST-2 trains on overlapping phrases. None may share three words in a row with a held one."""

    def triples(row: str) -> set[tuple[str, ...]]:
        words = row.partition("\t")[0].split()
        return set(zip(words, words[1:], words[2:], strict=False))

    held = [row for row in rows if len(row.split()) > 15][:1500]
    seen = set().union(*map(triples, held))
    return [row for row in rows if seen.isdisjoint(triples(row))], held
