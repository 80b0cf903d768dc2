"""Times our step and the compiled PyTorch peer's on one GPU, and checks our numbers there.

    python benchmarks/gpu.py                     # every part, the most important first
    python benchmarks/gpu.py small base:ours     # a recipe's two contenders, or one of them
    python benchmarks/gpu.py numerics
    python benchmarks/gpu.py base --set model.attention_dropout=0    # with fused attention

One process runs at a time. Each result is added to `--out` as it arrives, and the table shows all
that this file holds, so parts can be run on different days. The status is 1 if a part fails.
It runs from a bare checkout, given the dependencies, PyTorch and transformers.
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from race import answer, recipe_of, start, start_ours, start_peer, turn

from rtd_jax.errors import UserError

PARTS = ("base", "numerics", "modern_base", "deberta_base", "small")
STEPS, ROWS = 10, 256
# For a machine without a GPU. The times then mean nothing.
SCALED_DOWN = [
    *("model.layers=1", "model.width=32", "model.heads=1", "model.feed_forward_width=32"),
    *("model.repeat_heads=0", "generator.layers=1", "tokenizer.vocab_size=128"),
    *("train.batch_size=2", "train.sequence_length=16", "hardware.platform=cpu"),
]


def checks(platform: str) -> Iterator[dict]:
    with start("numerics.py", {"platform": platform}) as process:
        yield from (json.loads(line) for line in process.stdout if line.startswith("{"))
    if process.returncode:
        raise ChildProcessError("a check failed or did not run")


def speed(name: str, who: str, settings: list[str], earlier: list[dict]) -> Iterator[dict]:
    """The peer takes as many rows at once as we did, or else 32,768 tokens."""
    recipe, began = recipe_of(name, settings), time.monotonic()
    if recipe.train.batch_size > ROWS:  # a batch for many hosts would only repeat microbatches
        recipe = recipe_of(name, [*settings, f"train.batch_size={ROWS}"])
    if who == "ours":
        process = start_ours(recipe)
    else:
        ours, train = latest(earlier, name, settings, "ours"), recipe.train
        parts = -(-train.batch_size // ours.get("microbatch_size", 2**15 // train.sequence_length))
        process = start_peer(recipe, parts, compiled=recipe.hardware.platform == "gpu")
    with process:
        answer(process)
        figures = turn(process, STEPS) | {"process_seconds": time.monotonic() - began}
        yield {"recipe": name, "set": settings, "who": who} | figures


def latest(results: list[dict], name: str, settings: list[str], who: str) -> dict:
    wanted = {"recipe": name, "set": settings, "who": who}.items()
    return next((each for each in reversed(results) if wanted <= each.items()), {})


def show(results: list[dict]) -> None:
    print("| Recipe | Device | Attention | Tokens/s | Of peak | Step | Peer's | Ratio |")
    print("| --- " * 8 + "|")
    runs = dict.fromkeys((each["recipe"], *each["set"]) for each in results if "who" in each)
    for name, *settings in runs:
        ours, peer = (latest(results, name, settings, who) for who in ("ours", "peer"))
        cells = [" ".join([name, *settings[1:]]), (ours or peer)["device"], *["-"] * 6]
        if ours:
            share = f"{ours['share_of_peak']:.1%}" if ours["share_of_peak"] else "-"
            cells[2:5] = ours["attention"], f"{ours['tokens_per_second']:,.0f}", share
        cells[5:7] = (f"{1e3 * x['step_seconds']:.1f} ms" if x else "-" for x in (ours, peer))
        if ours and ours["device"] == peer.get("device"):
            cells[7] = f"{peer['step_seconds'] / ours['step_seconds']:.2f}"
        print(f"| {' | '.join(cells)} |")
    if checked := {each["check"]: each for each in results if "check" in each}:
        print("\n| Check | Output error | Gradient error | Passed |\n| --- | --- | --- | --- |")
    for name, each in checked.items():
        errors = f"{each['output_error']:.1e} | {each['gradient_error']:.1e}"
        print(f"| {name} | {errors} | {'yes' if each['passed'] else 'NO'} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="RECIPE[:WHO] | numerics")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.jsonl"))
    parser.add_argument("--cpu", action="store_true", help="try the script, scaled down")
    arguments = parser.parse_args()
    if not (arguments.cpu or any(Path("/dev").glob("nvidia*")) or shutil.which("nvidia-smi")):
        parser.error("this machine shows no NVIDIA GPU. To try the script without one, add --cpu")
    settings = (SCALED_DOWN if arguments.cpu else ["hardware.platform=gpu"]) + arguments.set
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    with arguments.out.open("a+", encoding="utf-8") as out:
        out.seek(0)
        results, failed = list(map(json.loads, out)), False
        jobs = []  # generators, so each starts only when the last has ended
        for name, _, who in (part.partition(":") for part in arguments.parts):
            if name == "numerics":
                jobs.append(checks("cpu" if arguments.cpu else "gpu"))
            elif who not in ("", "ours", "peer"):
                parser.error(f"WHO is ours or peer, not {who!r}")
            else:
                contenders = [who] if who else ["ours", "peer"]
                jobs += [speed(name, each, settings, results) for each in contenders]
        for job in jobs:
            try:
                for result in job:
                    results.append(result)
                    for file in (out, sys.stderr):
                        print(json.dumps(result), file=file, flush=True)
            except (ChildProcessError, UserError) as error:
                print(f"Failed: {error}", file=sys.stderr)
                failed = True
    show(results)
    sys.exit(failed)


if __name__ == "__main__":
    main()
