"""Counts the elements that a compiled step moves between devices, in each parallel mode.

    python benchmarks/traffic.py --config base --set model.layers=1

The devices are simulated, and nothing runs. An array counts at its whole size, once. What lies in a
loop is listed apart, since it would move on every turn.
"""

import argparse
import json
import math
import re
from collections import Counter

import jax
import numpy as np
from race import recipe_of

from rtd_jax.data.batch import Batch, Vocabulary
from rtd_jax.objectives.catalog import fresh_networks
from rtd_jax.runs.pretrain import make_objective, make_trainer
from rtd_jax.training.step import StepInput

DEVICES = 8
KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"


def traffic(program: str) -> Counter[str]:
    moved: Counter[str] = Counter()
    inner, _, entry = program.partition("\nENTRY ")
    for text, place in [(entry, ""), (inner, " in a loop")]:
        for shapes, kind in re.findall(rf" = (.*?) ({KINDS})(?:-start)?\(", text):
            sizes = (json.loads(shape) for shape in re.findall(r"\[[\d,]*\]", shapes))
            parts = DEVICES if kind == "reduce-scatter" else 1  # whose result is one device's
            moved[kind + place] += parts * sum(map(math.prod, sizes))
    return moved


def measure(name: str, settings: list[str]) -> dict:
    results = {}
    for mode in ("pmap", "jit", "fsdp"):
        recipe = recipe_of(name, [*settings, f"parallel.mode={mode}"])
        size, train = recipe.tokenizer.vocab_size, recipe.train
        vocabulary = Vocabulary(size, 0, 1, 2, 3, (0, 1, 2, 3))
        trainer = make_trainer(make_objective(recipe, fresh_networks(recipe, size), vocabulary))
        table = np.zeros((train.batch_size, train.sequence_length), np.int32)
        inputs = StepInput.of(Batch(table, table, table), table[:, 0], 0, trainer.schedule)
        step = trainer.layout.jit_step(trainer.function, trainer.shapes)
        results[mode] = traffic(step.lower(trainer.shapes, inputs, {}).compile().as_text())
    return {"parameters": sum(x.size for x in jax.tree.leaves(trainer.shapes.params))} | results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="base")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    results = measure(arguments.config, arguments.set)
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
