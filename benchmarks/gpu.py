"""Times our step and the compiled PyTorch peer's on one GPU, and checks our numbers there.

    python benchmarks/gpu.py                     # every part, the most important first
    python benchmarks/gpu.py small base:ours     # a recipe's contenders, or one of them
    python benchmarks/gpu.py numerics
    python benchmarks/gpu.py base --set model.attention_dropout=0.1   # with plain attention

One process runs at a time. Each result is added to `--out` as it arrives, and the table shows all
that this file holds, so parts can be run on different days. The status is 1 if a part fails.
A recipe has `--minutes` in all. Our step may take half, and the peer the rest. The eager peer goes
before the compiled one, so that there is a ratio even if compiling takes too long.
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

from race import answer, deadline, recipe_of, start, start_ours, start_peer, turn

from rtd_jax.errors import UserError

PARTS = ("base", "numerics", "modern_base", "deberta_base", "small")
CONTENDERS = ("ours", "eager", "peer")
STEPS, ROWS = 10, 256
# For a machine without a GPU. The times then mean nothing.
SCALED_DOWN = [
    *("model.layers=1", "model.width=32", "model.heads=1", "model.feed_forward_width=32"),
    *("model.repeat_heads=0", "generator.layers=1", "tokenizer.vocab_size=128"),
    *("train.batch_size=2", "train.sequence_length=16", "hardware.platform=cpu"),
]


def checks(platform: str, seconds: float) -> Iterator[dict]:
    process = start("numerics.py", {"platform": platform})
    with deadline(process, seconds):
        yield from (json.loads(line) for line in process.stdout if line.startswith("{"))
        if process.wait():
            raise ChildProcessError("a check failed or did not run")


def speed(name: str, who: str, settings: list[str], earlier: list[dict], seconds: float) -> dict:
    """The peer takes as many rows at once as we did, or else 32,768 tokens."""
    recipe, began = recipe_of(name, settings), time.monotonic()
    if recipe.train.batch_size > ROWS:  # a batch for many hosts would only repeat microbatches
        recipe = recipe_of(name, [*settings, f"train.batch_size={ROWS}"])
    if who == "ours":
        process = start_ours(recipe)
    else:
        ours, train = latest(earlier, name, settings, "ours"), recipe.train
        parts = -(-train.batch_size // ours.get("microbatch_size", 2**15 // train.sequence_length))
        process = start_peer(recipe, parts, who == "peer" and recipe.hardware.platform == "gpu")
    with deadline(process, seconds - (time.monotonic() - began)):
        answer(process)
        figures = turn(process, STEPS) | {"process_seconds": time.monotonic() - began}
    return {"recipe": name, "set": settings, "who": who} | figures


def run(part: str, settings: list[str], earlier: list[dict], seconds: float) -> Iterator[dict]:
    """Each result as it arrives. That of a contender that fails has only an `error`."""
    name, _, chosen = part.partition(":")
    end = time.monotonic() + seconds
    for who in [chosen] if chosen or name == "numerics" else CONTENDERS:
        left = (end - time.monotonic()) / (1 if chosen or who in ("", "peer") else 2)
        try:
            if name == "numerics":
                yield from checks("cpu" if "hardware.platform=cpu" in settings else "gpu", left)
            else:
                yield speed(name, who, settings, earlier, left)
        except (ChildProcessError, UserError) as error:
            yield {"error": f"{name} {who}: {error}"}


def latest(results: list[dict], name: str, settings: list[str], who: str) -> dict:
    wanted = {"recipe": name, "set": settings, "who": who}.items()
    return next((each for each in reversed(results) if wanted <= each.items()), {})


def show(results: list[dict]) -> None:
    print("| Recipe | Device | Attention | Tokens/s | Of peak | Step | × eager | × compiled |")
    print("| --- " * 8 + "|")
    runs = dict.fromkeys((each["recipe"], *each["set"]) for each in results if "who" in each)
    for name, *settings in runs:
        ours, *peers = (latest(results, name, settings, who) for who in CONTENDERS)
        if not ours:
            continue
        step, share = ours["step_seconds"], ours["share_of_peak"]
        cells = [" ".join([name, *settings[1:]]), ours["device"], ours["attention"]]
        cells += [f"{ours['tokens_per_second']:,.0f}", f"{share:.1%}" if share else "-"]
        cells += [f"{1e3 * step:.1f} ms"] + [
            f"{peer['step_seconds'] / step:.2f}" if peer.get("device") == ours["device"] else "-"
            for peer in peers
        ]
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
    parser.add_argument("--minutes", type=float, default=5.8, help="for each part")
    parser.add_argument("--cpu", action="store_true", help="try the script, scaled down")
    arguments = parser.parse_args()
    if not (arguments.cpu or any(Path("/dev").glob("nvidia*")) or shutil.which("nvidia-smi")):
        parser.error("this machine shows no NVIDIA GPU. To try the script without one, add --cpu")
    settings = (SCALED_DOWN if arguments.cpu else ["hardware.platform=gpu"]) + arguments.set
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    if any(part.partition(":")[2] not in ("", *CONTENDERS) for part in arguments.parts):
        parser.error(f"WHO is one of: {', '.join(CONTENDERS)}")

    with arguments.out.open("a+", encoding="utf-8") as out:
        out.seek(0)
        results, failed = list(map(json.loads, out)), False
        for part in arguments.parts:
            for result in run(part, settings, results, 60 * arguments.minutes):
                results.append(result)
                failed |= "error" in result
                for file in (out, sys.stderr):
                    print(json.dumps(result), file=file, flush=True)
    show(results)
    sys.exit(failed)


if __name__ == "__main__":
    main()
