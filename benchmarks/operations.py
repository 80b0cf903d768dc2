"""Where the time of a step goes, by kind of operation.

    taskset -c 0 python benchmarks/operations.py --config small --set train.batch_size=16

On a CPU, give it one core, or operations that overlap are each charged for the wait. A fused
operation counts as its last part, or as a product if it holds one.
"""

import argparse
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from race import recipe_of

from rtd_jax.cli import process

# The first that occurs in an operation's name decides.
KINDS = {
    "optimizer": "optimizer",
    "logits, loss and sampling": "guessing",
    "embeddings": "embeddings",
    "norms": "norm",
    "GELU": "gelu",
    "attention: softmax, dropout, rotation, transposes": r"attention(?!/qkv|/output)|fmha|sdpa",
    "biases, residuals and their dropout": "Block",
    "adding up microbatches": "while",
    "other": "",
}
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)


def describe(program: str) -> Iterator[tuple[str, tuple[str, str]]]:
    """The name of each instruction, with its kind, and its shape and origin."""
    bodies = dict(re.findall(r"^%(\S+) .*?\{$(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    for name, shape, operation, rest in _INSTRUCTION.findall(program):
        origin = "".join(re.findall(r'op_name="([^"]*)"', rest))
        body = "".join(bodies.get(each, "") for each in re.findall(r"calls=%([\w.-]+)", rest))
        if operation == "dot" or " dot(" in body:
            kind = "products"
        else:
            kind = next(kind for kind, sign in KINDS.items() if re.search(sign, origin))
        if operation not in ("while", "call", "conditional"):
            shape = re.sub(r"\{.*?\}", "", shape)[:50]
            yield name.replace(".", "_"), (kind, f"{shape} {'/'.join(origin.split('/')[-3:])}")


def profile(stopwatch, calls: int = 2) -> Counter[tuple[str, str]]:
    """Seconds in a step, for each kind and origin."""
    import jax

    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            stopwatch.trainer.read([stopwatch.dispatch() for _ in range(calls)][-1])
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    loaded = jax.devices()[0].client.live_executables()
    programs = (module.to_string() for each in loaded for module in each.hlo_modules())
    known, seconds = dict(describe(max(programs, key=len))), Counter()
    for plane in trace.planes:
        on_gpu = plane.name.startswith("/device:GPU")
        if not on_gpu and jax.default_backend() != "cpu":
            continue
        for event in (event for line in plane.lines for event in line.events):
            key = known.get(event.name.replace(".", "_"))
            if on_gpu and not key:  # a library's kernel
                kind = "products" if re.search("gemm|nvjet", event.name) else "other"
                key = ("fused attention" if "cudnn" in event.name else kind, event.name[:80])
            if key:
                seconds[key] += event.duration_ns / 1e9 / calls / stopwatch.trainer.steps_per_call
    return seconds


def show(seconds: Counter[tuple[str, str]], top: int) -> None:
    kinds = Counter()
    for (kind, _), each in seconds.items():
        kinds[kind] += each
    for name, each in [*kinds.most_common(), *seconds.most_common(top)]:
        print(f"{1e3 * each:8.2f} ms {each / kinds.total():6.1%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="small")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--top", type=int, default=0, help="also list so many single operations")
    arguments = parser.parse_args()
    process.set_up()
    process.keep_step_memory()
    from rtd_jax.runs.benchmark import StepTimer

    show(profile(StepTimer(recipe_of(arguments.config, arguments.set))), arguments.top)


if __name__ == "__main__":
    main()
