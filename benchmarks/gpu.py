"""Checks the numbers on a GPU, and then times our step beside the compiled PyTorch peer.

    python benchmarks/gpu.py [--out gpu.json]

It runs from a bare checkout, given the dependencies, PyTorch and transformers. It prints a table,
writes the same as JSON, and ends with status 1 if anything fails. `--cpu` is a scaled-down run of
the same code, for a machine without a GPU; its times mean nothing.
"""

import argparse
import json
import math
import select
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

from race import OURS, answer, race, recipe_of, start, start_ours, start_peer

from rtd_jax.config import PretrainConfig
from rtd_jax.recipes import with_profile

RECIPES = ("small", "base", "modern_base")
SCALED_DOWN = [
    *("model.layers=1", "model.width=32", "model.heads=1", "model.feed_forward_width=32"),
    *("generator.layers=1", "tokenizer.vocab_size=128"),
    *("train.batch_size=2", "train.sequence_length=16", "hardware.platform=cpu"),
]


def contenders(recipe: PretrainConfig, platform: str, memory: int) -> dict:
    """Both take as many rows at once as our profile gives for this much memory."""
    length, model, rows = recipe.train.sequence_length, recipe.model, recipe.train.batch_size
    sizes = {"length": length, "width": model.width, "layers": model.layers}
    hardware = with_profile(recipe.hardware, platform, **sizes, memory=memory)
    parts = next(n for n in count(1) if rows % n == 0 and rows // n <= hardware.microbatch_size)
    ours = start_ours(replace(recipe, hardware=hardware))
    return {OURS: ours, "peer": start_peer(recipe, parts, compiled=platform == "gpu")}


def is_ready(process: subprocess.Popen, name: str, deadline: float) -> bool:
    """A contender that fails or is late is left out, so that the others are still measured."""
    while select.select([process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
        line = process.stdout.readline()
        if line.startswith("{"):
            return True
        if not line:
            break
    print(f"{name} failed, or did not compile in time.", file=sys.stderr)
    process.kill()
    process.wait()
    return False


def show(result: dict) -> None:
    print(f"{result['device']}, JAX {result['jax']}, {result['seconds']:.0f} seconds\n")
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
    parser.add_argument("--patience", type=float, default=420, help="seconds to wait for compilers")
    arguments = parser.parse_args()
    settings = SCALED_DOWN if arguments.cpu else ["hardware.platform=gpu"]
    recipes = [(name, recipe_of(name, settings)) for name in arguments.recipes]

    began = time.monotonic()
    deadline = began + arguments.patience
    checking = start(
        "numerics.py", {"architectures": sorted({r.model.architecture for _, r in recipes})}
    )
    result = answer(checking)
    if result["platform"] != recipes[0][1].hardware.platform:
        checking.kill()
        parser.error(f"JAX runs on the {result['platform'].upper()} here, so add or drop --cpu")
    # Compiling takes most of the time, so all do it at once. They must share the device's memory.
    memory = result["memory"] // 2
    races = {name: contenders(recipe, result["platform"], memory) for name, recipe in recipes}
    result |= answer(checking)
    checking.communicate()
    ready = {
        name: {
            who: each for who, each in both.items() if is_ready(each, f"{who} on {name}", deadline)
        }
        for name, both in races.items()
    }
    result["speeds"] = {
        name: race(some, 4, rounds=3) for name, some in ready.items() if OURS in some
    }
    result["seconds"] = time.monotonic() - began
    arguments.out.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    show(result)
    sys.exit(ready != races or not all(each["passed"] for each in result["checks"]))


if __name__ == "__main__":
    main()
