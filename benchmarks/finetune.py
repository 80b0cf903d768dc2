"""Times fine-tuning BERT-Tiny on GLUE tasks, by rtd_jax and by PyTorch in turn.

    python benchmarks/finetune.py GLUE_FOLDER [--tasks sst2 stsb] [--repeats 1] [--epochs N]

Each run is a fresh process with an empty compilation cache. Its wall time includes imports,
reading, compilation, an evaluation after every epoch and saving the model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "google/bert_uncased_L-2_H-128_A-2"
TASKS = {"sst2": ("SST-2", 2, "accuracy"), "stsb": ("STS-B", 4, "spearman")}  # folder, epochs
RATE, BATCH_SIZE = 3e-4, 32


def ours(task: str, folder: Path, epochs: int, seed: int, out: str) -> list[str]:
    settings = {
        "seed": seed,
        "train.epochs": epochs,
        "train.batch_size": BATCH_SIZE,
        "optimizer.learning_rate": RATE,
        "optimizer.layer_decay": 1,
        "data.swap_pairs": False,
    }
    return [
        *(sys.executable, "-m", "rtd_jax", "finetune", MODEL, "--task", task, "--json"),
        *("--train", f"{folder}/train.tsv", "--validation", f"{folder}/dev.tsv", "--workdir", out),
        *(f"--set={key}={value}" for key, value in settings.items()),
    ]


def peer(task: str, folder: Path, epochs: int, seed: int, out: str) -> list[str]:
    script = Path(__file__).with_name("finetune_peer.py")
    return [
        sys.executable,
        *map(str, (script, MODEL, task, folder, out, epochs, RATE, BATCH_SIZE, seed)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("glue", type=Path, help="the folder that holds SST-2/ and STS-B/")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--epochs", type=int, help="in place of 2 for SST-2 and 4 for STS-B")
    arguments = parser.parse_args()
    for task in arguments.tasks:
        title, usual_epochs, metric = TASKS[task]
        epochs = arguments.epochs or usual_epochs
        for seed in range(arguments.repeats):
            for name, command in [("rtd_jax", ours), ("PyTorch", peer)]:
                with tempfile.TemporaryDirectory() as scratch:
                    began = time.perf_counter()
                    run = subprocess.run(
                        command(task, arguments.glue / title, epochs, seed, f"{scratch}/model"),
                        env=os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"},
                        capture_output=True,
                        text=True,
                    )
                    seconds = time.perf_counter() - began
                if run.returncode:
                    sys.exit(run.stderr)
                score = json.loads(run.stdout)[metric]
                print(
                    f"{title} seed {seed} {name}: {seconds:.1f} s, {metric} {score:.4f}", flush=True
                )


if __name__ == "__main__":
    main()
