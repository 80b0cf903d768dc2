"""Alternates `rtd pretrain` with `rtd benchmark`: a real run's share of the rate, and its start.

    python benchmarks/sustained.py CORPUS

CORPUS is prepared with 30,522 tokens. The run logs every step and saves twice in its 24, which is
far more often than a real one. All starts but the first find the compiled step in the cache.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RTD = [sys.executable, "-m", "rtd_jax"]
STEPS, TOKENS = 24, 16 * 128
SETTINGS = ["train.batch_size=16", f"train.steps={STEPS}", "optimizer.warmup_steps=2"]
SETTINGS += ["log.every_steps=1", "checkpoint.every_steps=10", "evaluation.rows=4"]
RECIPE = ["--config=small", *(f"--set={each}" for each in SETTINGS)]


def main(corpus: str) -> None:
    for _ in range(3):
        with tempfile.TemporaryDirectory() as workdir:
            began = time.time()
            command = [*RTD, "pretrain", *RECIPE, "--data", corpus, "--workdir", workdir]
            subprocess.run(command, check=True, capture_output=True)
            lines = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
            times = [line["time"] for line in lines if line["split"] == "train"]
        rate = TOKENS * (STEPS - 1) / (times[-1] - times[0])
        bare = json.loads(subprocess.check_output([*RTD, "benchmark", *RECIPE, "--json"]))
        print(
            f"first step done after {times[0] - began:.1f} s; {rate:,.0f} tokens/s, which is "
            f"{rate / bare['tokens_per_second']:.0%} of the benchmark's, which is "
            f"{bare['share_of_matmul_rate']:.0%} of the matmul rate",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1])
