"""Checks the numbers on a GPU, and then times our step beside the compiled PyTorch peer.

    python benchmarks/gpu.py [--out gpu.json]

It runs from a bare checkout, given the dependencies, PyTorch and transformers. It prints a table,
writes the same as JSON, and ends with status 1 if anything fails. `--cpu` is a scaled-down run of
the same code, for a machine without a GPU; its times mean nothing.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from race import OURS, race, recipe_of, start, start_ours, start_peer

from rtd_jax.config import PretrainConfig
from rtd_jax.recipes import with_profile

BEGAN = time.monotonic()
TIMING_SECONDS = 80  # allowed after the compilers' time
RECIPES = ("small", "base", "modern_base")
SCALED_DOWN = [
    *("model.layers=1", "model.width=32", "model.heads=1", "model.feed_forward_width=32"),
    *("model.repeat_heads=0", "generator.layers=1", "tokenizer.vocab_size=128"),
    *("train.batch_size=2", "train.sequence_length=16", "hardware.platform=cpu"),
]
# The checks need no speed, and tuning their matrix products would take the other compilers' time.
UNTUNED = " --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"


def contenders(recipe: PretrainConfig, platform: str, memory: int) -> dict:
    """Both take as many rows at once as our profile gives for this much memory."""
    length, model, rows = recipe.train.sequence_length, recipe.model, recipe.train.batch_size
    sizes = {"length": length, "width": model.width, "layers": model.layers}
    hardware = with_profile(recipe.hardware, platform, **sizes, memory=memory)
    parts = next(n for n in count(1) if rows % n == 0 and rows // n <= hardware.microbatch_size)
    ours = start_ours(replace(recipe, hardware=hardware))
    return {OURS: ours, "peer": start_peer(recipe, parts, compiled=platform == "gpu")}


def end_at(seconds: float, process: subprocess.Popen) -> threading.Timer:
    timer = threading.Timer(BEGAN + seconds - time.monotonic(), process.kill)
    timer.daemon = True
    timer.start()
    return timer


def answers(name: str, process: subprocess.Popen, wanted: int, patience: float) -> list[dict]:
    """Those that come in time. A late process is ended, so that the others are still measured."""
    timer, given = end_at(patience, process), []
    for line in islice((line for line in process.stdout if line.startswith("{")), wanted):
        given.append(json.loads(line))
        say(f"{name}: {len(given)} of {wanted} done")
    timer.cancel()
    if len(given) < wanted:
        say(f"{name} failed, or did not compile in time")
    return given


def measure(recipes: list[tuple[str, PretrainConfig]], patience: float) -> Iterator[dict]:
    """The result as it stands after each part, so that an interruption loses little."""
    platform = recipes[0][1].hardware.platform
    architectures = sorted({recipe.model.architecture for _, recipe in recipes})
    flags = os.environ.get("XLA_FLAGS", "") + (UNTUNED if platform == "gpu" else "")
    checking = start("numerics.py", {"architectures": architectures}, XLA_FLAGS=flags)
    plan = answers("Planning the checks", checking, 1, patience)
    result = plan[0] if plan else sys.exit(1)
    if result["platform"] != platform:
        checking.kill()
        sys.exit(f"JAX runs on the {result['platform'].upper()} here, so add or drop --cpu.")

    # Compiling takes most of the time, so all do it at once. They must share the device's memory.
    races = {name: contenders(recipe, platform, result["memory"] // 2) for name, recipe in recipes}
    with ThreadPoolExecutor(2 * len(races)) as pool:
        ready = {
            process: pool.submit(answers, f"Compiling {name} for {who}", process, 1, patience)
            for name, both in races.items()
            for who, process in both.items()
        }
        checks = answers("The checks", checking, result["checks_planned"], patience)
        result |= {"checks": checks, "speeds": {}}
        yield result
    checking.communicate()

    for process in ready:
        end_at(patience + TIMING_SECONDS, process)
    for name, both in races.items():
        some = {who: process for who, process in both.items() if ready[process].result()}
        if OURS in some:
            say(f"Timing {name}")
            try:
                result["speeds"][name] = race(some, 4, rounds=3)
            except (SystemExit, BrokenPipeError) as error:
                say(f"Timing {name} failed: {error}")
            yield result


def say(message: str) -> None:
    print(f"{time.monotonic() - BEGAN:4.0f} s  {message}", file=sys.stderr, flush=True)


def show(result: dict) -> None:
    print(f"{result['device']}, JAX {result['jax']}, {result['seconds']:.0f} seconds\n")
    print(f"{len(result['checks'])} of {result['checks_planned']} checks ran.\n")
    print("| Check | Output error | Gradient error | Passed |\n| --- | --- | --- | --- |")
    for each in result["checks"]:
        errors = f"{each['output_error']:.1e} | {each['gradient_error']:.1e}"
        print(f"| {each['check']} | {errors} | {'yes' if each['passed'] else 'NO'} |")
    print("\n| Recipe | Attention | Tokens/s | Of peak | Step | Peer's | Ratio | MB | Peer's |")
    print("| --- " * 9 + "|")
    for name, both in result["speeds"].items():
        ours = both[OURS]
        peer = both.get(
            "peer", dict.fromkeys(("step_seconds", "ratio", "peak_memory_mb"), math.nan)
        )
        share = f"{ours['share_of_peak']:.1%}" if ours["share_of_peak"] else "unknown"
        print(
            f"| {name} | {ours['attention']} | {ours['tokens_per_second']:,.0f} | {share} "
            f"| {1e3 * ours['step_seconds']:.1f} ms | {1e3 * peer['step_seconds']:.1f} ms "
            f"| {peer['ratio']:.2f} | {ours['peak_memory_mb']:,.0f} "
            f"| {peer['peak_memory_mb']:,.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--patience", type=float, default=390, help="seconds to wait for compilers")
    arguments = parser.parse_args()
    settings = SCALED_DOWN if arguments.cpu else ["hardware.platform=gpu"]
    recipes = [(name, recipe_of(name, settings)) for name in arguments.recipes]

    with tempfile.TemporaryDirectory() as cache:  # kernels tuned on a shared device are not kept
        device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # the peer uses one
        os.environ.update(RTD_CACHE_DIR=cache, CUDA_VISIBLE_DEVICES=device)
        for result in measure(recipes, arguments.patience):
            result["seconds"] = time.monotonic() - BEGAN
            arguments.out.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    show(result)
    passed = sum(each["passed"] for each in result["checks"])
    timed = sum(map(len, result["speeds"].values()))
    sys.exit(passed < result["checks_planned"] or timed < 2 * len(recipes))


if __name__ == "__main__":
    main()
