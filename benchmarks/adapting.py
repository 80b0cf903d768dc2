"""The yardstick of `adapt`: what it gains in a field, and what it costs on other tasks.

    python benchmarks/adapting.py DATA [FIELD...] [--seeds 3] [--set KEY=VALUE]...

For each seed it adapts a model to the field's text, and fine-tunes both that and the download with
the same seed and settings. DATA holds `biomed`, `finance`, `hausa` and `glue`. Every result is kept
under `--out`, so the same command goes on where it stopped. Choose settings by dev scores alone.

The budgets are by the clock, so run nothing else meanwhile. What a run learns depends on its steps
and not on the hardware, so a GPU with `--steps --processes 15` gives the same table in minutes.
"""

import argparse
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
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
    "objective.start_share": 0,
    "objective.selection": "words",
    "objective.selection_rate": 0.4,
    "objective.mask_share": 0.6,
    "tokenizer.context_weight": 2,
    "optimizer.learning_rate": 7e-4,
    "optimizer.token_rate_factor": 1,
    "optimizer.epsilon": 1e-6,
}


class Job(NamedTuple):
    task: str | None  # None scores the model as it is
    folder: str
    files: tuple[str, ...]  # to train, to validate and to test
    score: str
    settings: dict | None = None


class Field(NamedTuple):
    model: str
    text: str
    jobs: tuple[str, ...]
    minutes: float
    steps: tuple[int, int]  # that two cores take in that time, and the rows of each
    settings: dict | None = None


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
    "Search": Job(None, "biomed/search", (), "ndcg_at_10"),
}
FIELDS = {
    "biomed": Field(
        TINY, "biomed/text", ("NCBI-disease", "STS-B", "MRPC", "SST-2"), 10, (7000, 16)
    ),
    "masking": Field(TINY, "biomed/text", ("NCBI-disease", "STS-B"), 10, (7000, 16), MASKING),
    "finance": Field(TINY, "finance/text.txt.xz", ("Central banks",), 10, (7000, 16)),
    "hausa": Field(TINY, "hausa/text.txt.xz", ("Hausa names", "Hausa pairs"), 10, (4000, 16)),
    "minilm": Field(MINILM, "biomed/text", ("NCBI-disease", "Search"), 30, (2000, 8)),
}


def adapt(arguments: argparse.Namespace, name: str, seed: int) -> Path:
    field, workdir = FIELDS[name], arguments.out / ",".join([name, *arguments.set]) / str(seed)
    fixed = dict(zip(("train.steps", "train.batch_size"), field.steps, strict=True))
    settings = (fixed if arguments.steps else {"train.minutes": field.minutes}) | {"seed": seed}
    settings |= (field.settings or {}) | parse_assignments(arguments.set, PretrainConfig)
    inputs = {"data": arguments.data / field.text, "init": field.model}
    rtd_jax.pretrain("adapt", workdir=workdir, settings=settings, **inputs)
    return workdir


def scores(model: str | Path, job: Job, data: Path, workdir: Path, seed: int) -> list[float]:
    """On the dev file, and on the test file if there is one."""
    if not job.task:
        return [rtd_jax.load(model).evaluate(data / job.folder)[job.score]]
    paths = [data / job.folder / name for name in job.files]
    files = dict(zip(("train", "validation", "test"), paths, strict=False))
    settings = (job.settings or {}) | {"seed": seed}
    result = rtd_jax.finetune(model, task=job.task, workdir=workdir, settings=settings, **files)
    return [part[job.score] for part in (result, result.get("test")) if part]


def measure(arguments: argparse.Namespace, name: str, seed: int) -> dict[str, list[float]]:
    """Each job's scores, for a field's adapted model or else for the download of that name."""
    process.set_up()
    process.keep_step_memory()
    place = arguments.out / (",".join([name, *arguments.set]) if name in FIELDS else name)
    fields = [FIELDS[each] for each in arguments.fields if name in (each, FIELDS[each].model)]
    titles = dict.fromkeys(x for field in fields for x in field.jobs if x in arguments.jobs)
    kept = {title: place / f"{title}-{seed}.json" for title in titles}
    if missing := [title for title in titles if not kept[title].exists()]:
        model = adapt(arguments, name, 0 if arguments.once else seed) if name in FIELDS else name
        place.mkdir(parents=True, exist_ok=True)
        for title in missing:
            found = scores(model, JOBS[title], arguments.data, place / f"{title}-{seed}", seed)
            kept[title].write_text(json.dumps(found))
    return {title: json.loads(file.read_text()) for title, file in kept.items()}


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
    parser.add_argument("--once", action="store_true", help="one adapted model for all seeds")
    parser.add_argument("--steps", action="store_true", help="in place of the budgets")
    parser.add_argument("--processes", type=int, default=1, help="at once, with --steps")
    arguments = parser.parse_args()
    if arguments.processes > 1 and (arguments.once or not arguments.steps):
        parser.error("runs side by side need --steps, and a model each")

    seeds, downloads = range(arguments.seeds), [FIELDS[x].model for x in arguments.fields]
    runs = [(name, n) for name in dict.fromkeys(downloads + arguments.fields) for n in seeds]
    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        results = pool.map(partial(measure, arguments), *zip(*runs, strict=True))
        found = dict(zip(runs, results, strict=True))

    print("| Field | Task | Download, dev | Test | Adapted, dev | Test |\n" + "| --- " * 6 + "|")
    for name, download in zip(arguments.fields, downloads, strict=True):
        for title in found[name, 0]:
            before, after = (cells([found[x, n][title] for n in seeds]) for x in (download, name))
            print(f"| {name} | {title} | {before} | {after} |")


if __name__ == "__main__":
    main()
