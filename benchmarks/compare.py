"""Alternates `rtd benchmark` with the PyTorch peer, and prints the ratio of their speeds.

    python benchmarks/compare.py

Each round runs ours and three forms of the peer, each in a process of its own: eager, eager with
accumulated gradients, and compiled. The ratio is against the fastest. Run nothing else meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path


def commands(arguments: argparse.Namespace) -> dict[str, list[str]]:
    rows, length, steps = arguments.rows, arguments.length, f"--steps={arguments.steps}"
    ours = [sys.executable, "-m", "rtd_jax", "benchmark", "--json", steps]
    ours += [f"--config={arguments.size}:{arguments.platform}"]
    ours += [f"--set=train.batch_size={rows}", f"--set=train.sequence_length={length}"]
    ours += [f"--set=tokenizer.vocab_size={arguments.vocab_size}"]
    peer = [arguments.peer_python, str(Path(__file__).with_name("peer.py")), steps]
    peer += [f"--size={arguments.size}", f"--rows={rows}", f"--length={length}"]
    peer += [f"--vocab-size={arguments.vocab_size}"]
    peer += ["--device=cuda" if arguments.platform == "gpu" else "--device=cpu"]
    split = {"eager peer in 4 parts": [*peer, "--microbatches=4"]}
    compiled = {} if arguments.eager_only else {"compiled peer": [*peer, "--compile"]}
    return {"rtd_jax": ours, "eager peer": peer} | split | compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="small")
    parser.add_argument("--platform", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--vocab-size", type=int, default=30_522)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager-only", action="store_true", help="for lack of a C++ compiler")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    arguments = parser.parse_args()

    runs = commands(arguments)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in runs}
    with tempfile.TemporaryDirectory() as cache:  # empty, so that our first round compiles
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        for number in range(1, arguments.rounds + 1):
            for name, command in runs.items():
                result = json.loads(subprocess.check_output(command, env=environment))
                results[name].append(result)
                print(f"round {number}, {name}: {json.dumps(result)}", file=sys.stderr)

    seconds = {name: [each["step_seconds"] for each in results[name]] for name in runs}
    memory = {name: max(each["peak_memory_mb"] for each in results[name]) for name in runs}
    speedups = {}
    for name in runs:
        rounds = [a / b for a, b in zip(seconds[name], seconds["rtd_jax"], strict=True)]
        speedups[name] = statistics.median(rounds)
        print(
            f"{name:22}{statistics.median(seconds[name]):7.3f} s a step{memory[name]:7.0f} MB"
            f"{speedups[name]:7.2f} × our time ({min(rounds):.2f} to {max(rounds):.2f})"
        )
    peer = min(set(runs) - {"rtd_jax"}, key=speedups.__getitem__)
    print(
        f"rtd_jax is {speedups[peer]:.2f} times as fast as the {peer}, "
        f"with {memory['rtd_jax'] / memory[peer]:.0%} of its memory."
    )


if __name__ == "__main__":
    main()
