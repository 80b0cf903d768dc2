"""Adapts a released model to a text, fine-tunes the result, and prints one line of JSON.

    python benchmarks/adapting.py DATA [--model MODEL] [--set KEY=VALUE]... [--tasks ncbi stsb]

DATA holds `biomed/text`, `biomed/ncbi-disease`, `glue`, `multilingual` and `tagging`. With no
`--set`, the model is scored as it was downloaded. What a run learns depends on its steps and not on
the clock, so `train.steps` replays a budget that `train.minutes` has measured. Scores are those of
the last epoch, so that nothing is chosen on the file that is scored.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rtd_jax
from rtd_jax.cli import process

# The task, its training file, the file that settings were chosen on, the one to report, the score,
# and the epochs and learning rate for BERT-Tiny.
NCBI, UD = "biomed/ncbi-disease/", "tagging/ud-turkish-imst/"
TASKS = {
    "ncbi": (
        "tagging",
        NCBI + "train-1000.txt",
        NCBI + "dev.txt",
        NCBI + "test.txt",
        "f1",
        15,
        1e-3,
    ),
    "sst2": ("sst2", "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv", None, "accuracy", 1, 3e-4),
    "stsb": ("stsb", "glue/STS-B/train.tsv", "glue/STS-B/dev.tsv", None, "spearman", 4, 3e-4),
    "turkish": ("tagging", UD + "train.conllu.xz", UD + "dev.conllu.xz", None, "accuracy", 1, 3e-4),
}


def adapt(arguments: argparse.Namespace, workdir: Path) -> dict:
    command = [sys.executable, "-m", "rtd_jax", "pretrain", "--config=adapt", "--json"]
    command += [f"--init={arguments.model}", f"--data={arguments.data / arguments.text}"]
    command += [f"--workdir={workdir}", *(f"--set={each}" for each in arguments.set)]
    began = time.monotonic()
    figures = json.loads(subprocess.check_output(command))
    config = json.loads((workdir / "config.json").read_text())["config"]
    kept = {name: figures.get(name) for name in ("step", "vocab_size", "tokens_per_word")}
    chosen = {"batch": config["train"]["batch_size"], "rate": config["optimizer"]["learning_rate"]}
    return kept | chosen | {"seconds": round(time.monotonic() - began)}


def fine_tune(model: Path, name: str, arguments: argparse.Namespace, workdir: Path) -> dict:
    task, train, dev, test, score, epochs, rate = TASKS[name]
    settings = {
        "train.epochs": arguments.epochs or epochs,
        "optimizer.learning_rate": arguments.rate or rate,
        "train.seeds": arguments.seeds,
        "train.keep_best": False,
    }
    train, dev, test = (file and arguments.data / file for file in (train, dev, test))
    result = rtd_jax.finetune(
        model, task=task, train=train, validation=dev, test=test, workdir=workdir, settings=settings
    )
    runs = result.get("seeds", [result])
    scores = {f"{name} dev": [run[score] for run in runs]}
    if test:
        scores[f"{name} test"] = [run["files"][str(test)][score] for run in runs]
    return {key: [round(each, 4) for each in values] for key, values in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--text", default="biomed/text", help="under DATA")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--tasks", nargs="*", default=["ncbi"], choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3, help="of fine-tuning")
    parser.add_argument("--epochs", type=int, help="of fine-tuning")
    parser.add_argument("--rate", type=float, help="of fine-tuning")
    parser.add_argument("--workdir", type=Path, help="keep the adapted model here")
    arguments = parser.parse_args()
    process.set_up()
    process.keep_step_memory()

    result = {"model": arguments.model, "set": arguments.set}
    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model
        if arguments.set:
            model = arguments.workdir or Path(scratch, "adapted")
            result |= adapt(arguments, model)
        for name in arguments.tasks:
            result |= fine_tune(model, name, arguments, Path(scratch, name))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
