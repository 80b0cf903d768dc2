"""Alternates our step with the PyTorch peer's on a CPU, and prints the ratio of their speeds.

    python benchmarks/race.py [--config small] [--set KEY=VALUE]...

Each contender is a process that compiles, and then times a few steps whenever it is its turn. The
peer enters three times: eager, eager with accumulated gradients, and compiled. The ratio is against
the fastest. A last line shows the eager peer with the allocator settings that `rtd` makes for
itself. With `--set hardware.dtype=bfloat16`, the peer runs under autocast. Run nothing else
meanwhile.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE.parent))  # so that a checkout needs no installing

from rtd_jax.config.parsing import parse_assignments, update
from rtd_jax.config.recipes import load_recipe
from rtd_jax.config.settings import PretrainConfig
from rtd_jax.errors import UserError

OURS = "rtd_jax"
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
CPU_SETTINGS = ["train.batch_size=16", "train.sequence_length=128"]
CPU_SETTINGS += ["hardware.platform=cpu", "hardware.dtype=float32"]


def recipe_of(name: str, assignments: Iterable[str]) -> PretrainConfig:
    recipe = load_recipe(name)
    return update(recipe, parse_assignments(assignments, PretrainConfig))


def start(
    script: str, argument: dict, python: str = sys.executable, **environment: str
) -> subprocess.Popen:
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path} | environment
    command, pipe = [python, str(HERE / script), json.dumps(argument)], subprocess.PIPE
    # In a group of its own, so that `deadline` can end the compiler's workers with it.
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=variables, process_group=0
    )


@contextmanager
def deadline(process: subprocess.Popen, seconds: float) -> Iterator[None]:
    """Ends a contender and all that it started, after so long or else with the block."""

    def end() -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter
            os.killpg(process.pid, signal.SIGKILL)

    began, timer = time.monotonic(), threading.Timer(seconds, end)
    timer.start()
    try:
        yield
    except (ChildProcessError, BrokenPipeError) as error:
        late = time.monotonic() - began >= seconds
        cause = f"{process.args[1]} did not finish in {seconds:.0f} s." if late else error
        raise ChildProcessError(cause) from None
    finally:
        timer.cancel()
        end()
        process.wait()


def start_ours(recipe: PretrainConfig) -> subprocess.Popen:
    return start("ours.py", asdict(recipe))


def start_peer(
    recipe: PretrainConfig,
    microbatches: int,
    compiled: bool,
    python: str = sys.executable,
    **environment: str,
) -> subprocess.Popen:
    # Imported here, so that a race's first contender does not wait for JAX to load twice.
    from rtd_jax.models.catalog import spec_to_json
    from rtd_jax.objectives.catalog import fresh_networks

    method = recipe.objective.name, recipe.generator.kind, recipe.generator.embeddings
    if method[:2] != ("rtd", "trained") or method[2] == "separate":
        raise UserError("The peer is RTD with a trained generator and shared embeddings.")
    specs = fresh_networks(recipe, recipe.tokenizer.vocab_size).specs
    task = {
        "pair": {name: spec_to_json(spec) for name, spec in specs.items()},
        "objective": asdict(recipe.objective),
        "gdes": method[2] == "gdes",
        "optimizer": recipe.optimizer.name,
        "shape": [recipe.train.batch_size, recipe.train.sequence_length],
        "device": "cuda" if recipe.hardware.platform == "gpu" else "cpu",
        "autocast": recipe.hardware.dtype != "float32",
        "microbatches": microbatches,
        "compile": compiled,
    }
    return start("peer.py", task, python, **environment)


def answer(process: subprocess.Popen) -> dict:
    """A process's next line of JSON. A contender's first says that it is ready."""
    for line in process.stdout:
        if line.startswith("{"):
            return json.loads(line)
    raise ChildProcessError(f"{process.args[1]} ended with status {process.wait()}; see above.")


def turn(process: subprocess.Popen, steps: int) -> dict:
    """Has a ready contender time so many steps."""
    print(steps, file=process.stdin, flush=True)
    return answer(process)


def race(contenders: dict[str, subprocess.Popen], steps: int, rounds: int) -> dict[str, dict]:
    """Each ready contender's figures, with its time as a multiple of ours in the same round."""
    results: dict[str, list[dict]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, process in contenders.items():
            results[name].append(turn(process, steps))
    for process in contenders.values():
        process.communicate()

    def summary(own: list[dict]) -> dict:
        pairs = zip(own, results[OURS], strict=True)
        ratios = sorted(theirs["step_seconds"] / ours["step_seconds"] for theirs, ours in pairs)
        middle = sorted(own, key=lambda each: each["step_seconds"])[len(own) // 2]
        memory = own[-1]["peak_memory_mb"]
        return middle | {
            "peak_memory_mb": memory,
            "ratio": statistics.median(ratios),
            "ratios": ratios,
        }

    return {name: summary(own) for name, own in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="small")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=3, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    fewer = parser.add_mutually_exclusive_group()
    fewer.add_argument("--eager-only", action="store_true", help="for lack of a C++ compiler")
    fewer.add_argument("--compiled-only", action="store_true", help="for lack of memory")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    arguments = parser.parse_args()
    recipe = recipe_of(arguments.config, [*CPU_SETTINGS, *arguments.set])

    eager = {"eager peer": (1, False), "eager peer in 4 parts": (4, False)}
    forms = {} if arguments.compiled_only else eager
    forms |= {} if arguments.eager_only else {"compiled peer": (1, True)}
    contenders = {OURS: start_ours(recipe)}
    contenders |= {
        name: start_peer(recipe, *form, arguments.peer_python) for name, form in forms.items()
    }
    contenders["eager, our allocator"] = start_peer(
        recipe, 1, False, arguments.peer_python, **ALLOCATOR
    )
    for process in contenders.values():
        answer(process)
    results = race(contenders, arguments.steps, arguments.rounds)

    for name, each in results.items():
        print(
            f"{name:22}{each['step_seconds']:7.3f} s a step{each['peak_memory_mb']:7.0f} MB"
            f"{each['ratio']:7.2f} × our time ({each['ratios'][0]:.2f} to {each['ratios'][-1]:.2f})"
        )
    peer = min(forms, key=lambda name: results[name]["ratio"])
    memory = results[OURS]["peak_memory_mb"] / results[peer]["peak_memory_mb"]
    print(
        f"rtd_jax is {results[peer]['ratio']:.2f} times as fast as the {peer}, "
        f"with {memory:.0%} of its memory."
    )


if __name__ == "__main__":
    main()
