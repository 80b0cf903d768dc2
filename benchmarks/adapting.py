"""The yardstick of `adapt`: what it gains in a field, and what it costs on other tasks.

    python benchmarks/adapting.py DATA [FIELD...] [--seeds 3] [--set KEY=VALUE]...

For each seed it adapts a model to the field's text, and fine-tunes both that and the download with
the same seed and settings. DATA holds `biomed`, `finance`, `hausa` and `glue`. Every run keeps its
workdir under `--out`, so the same command goes on where it stopped. Choose settings by the dev
column alone. The budget is by the clock, so run nothing else meanwhile.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import rtd_jax
from rtd_jax.cli import process
from rtd_jax.config.parsing import parse_assignments
from rtd_jax.config.settings import PretrainConfig

TINY, MINILM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
MASKING = {  # the best that was found for masked language modelling
    "objective.name": "mlm",
    "generator.kind": "trained",
    "objective.correction_weight": 0,
    "objective.same_document_weight": 0,
    "objective.selection": "words",
    "objective.selection_rate": 0.4,
    "objective.mask_share": 0.6,
    "optimizer.learning_rate": 7e-4,
    "optimizer.token_rate_factor": 1,
}


class Job(NamedTuple):
    task: str
    folder: str
    files: tuple[str, ...]  # to train, to validate and to test
    score: str
    settings: dict | None = None


class Field(NamedTuple):
    model: str
    text: str
    jobs: tuple[str, ...]
    settings: dict


CONLL, CSV = ("train-1000.txt", "dev.txt", "test.txt"), ("train.csv", "dev.csv", "test.csv")
GLUE, LAST = ("train.tsv", "dev.tsv"), {"train.keep_best": False}  # its dev file must not choose
JOBS = {
    "NCBI-disease": Job("tagging", "biomed/ncbi-disease", CONLL, "f1"),
    "STS-B": Job("stsb", "glue/STS-B", GLUE, "spearman", LAST | {"train.epochs": 4}),
    "MRPC": Job("mrpc", "glue/MRPC", GLUE, "f1", LAST | {"train.epochs": 4}),
    "SST-2": Job("sst2", "glue/SST-2", GLUE, "accuracy", LAST | {"train.epochs": 1}),
    "Central banks": Job("classification", "finance", CSV, "f1"),
    "Hausa names": Job("tagging", "hausa/names", CONLL, "f1"),
    "Hausa pairs": Job("regression", "hausa/pairs", CSV, "spearman"),
}
TEN = {"train.minutes": 10}
FIELDS = {
    "biomed": Field(TINY, "biomed/text", ("NCBI-disease", "STS-B", "MRPC", "SST-2"), TEN),
    "masking": Field(TINY, "biomed/text", ("NCBI-disease",), TEN | MASKING),
    "finance": Field(TINY, "finance/text.txt.xz", ("Central banks",), TEN),
    "hausa": Field(TINY, "hausa/text.txt.xz", ("Hausa names", "Hausa pairs"), TEN),
    "minilm": Field(MINILM, "biomed/text", ("NCBI-disease",), {"train.minutes": 30}),
}


def scores(model: str | Path, job: Job, data: Path, workdir: Path, seed: int) -> list[float]:
    """On the dev file, and on the test file if there is one."""
    paths = [data / job.folder / name for name in job.files]
    files = dict(zip(("train", "validation", "test"), paths, strict=False))
    settings = (job.settings or {}) | {"seed": seed}
    result = rtd_jax.finetune(model, task=job.task, workdir=workdir, settings=settings, **files)
    return [part[job.score] for part in (result, result.get("test")) if part]


def cells(by_seed: list[list[float]]) -> str:
    def cell(values: tuple[float, ...]) -> str:
        spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):.3f}{spread}"

    return " | ".join([*map(cell, zip(*by_seed, strict=True)), ""][:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("fields", nargs="*", default=list(FIELDS), help=", ".join(FIELDS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, help="only these")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/adapting"))
    arguments = parser.parse_args()
    process.set_up()
    process.keep_step_memory()
    data, out, seeds = arguments.data, arguments.out, range(arguments.seeds)
    changes = parse_assignments(arguments.set, PretrainConfig)

    print("| Field | Task | Download, dev | Test | Adapted, dev | Test |\n" + "| --- " * 6 + "|")
    for name in arguments.fields:
        field, place = FIELDS[name], out / ",".join([name, *arguments.set])
        for seed in seeds:
            settings = field.settings | changes | {"seed": seed}
            inputs = {"data": data / field.text, "init": field.model}
            rtd_jax.pretrain("adapt", workdir=place / str(seed), settings=settings, **inputs)
        for title in (each for each in field.jobs if each in arguments.jobs):
            job, plain = JOBS[title], out / field.model
            before = [scores(field.model, job, data, plain / f"{title}-{n}", n) for n in seeds]
            after = [scores(place / str(n), job, data, place / f"{title}-{n}", n) for n in seeds]
            print(f"| {name} | {title} | {cells(before)} | {cells(after)} |", flush=True)


if __name__ == "__main__":
    main()
