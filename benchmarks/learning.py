"""Pre-trains for a budget, runs `probe.py` and `blimp.py` on the result, and prints a line of JSON.

    python benchmarks/learning.py DATA --config tiny --minutes 5 [--set KEY=VALUE]...

DATA holds `corpus/` (or give --corpus), `blimp` and the probe's files. A budget is turned into
steps by timing the step on this machine, so compiling does not count. What a run learns depends on
its steps and not on the hardware: with `--plan` on one machine and `train.steps` on a faster one,
a search takes far less than its budgets.
"""

import argparse
import json
import tempfile
from pathlib import Path

from blimp import paradigms
from probe import probe
from race import recipe_of

import rtd_jax
from rtd_jax.cli import process
from rtd_jax.config.settings import PretrainConfig, TokenizerConfig
from rtd_jax.data.reading import describe_sources

ROUND = 50  # steps


def steps_in(minutes: float, recipe: PretrainConfig) -> int:
    from rtd_jax.runs.benchmark import StepTimer

    return ROUND * round(60 * minutes / StepTimer(recipe).measure(40)["step_seconds"] / ROUND)


def prepared(text: Path, recipe: PretrainConfig, cache: Path) -> Path:
    """Runs with the same text and tokenizer settings share one corpus, and so one vocabulary."""
    digest = describe_sources([str(text)], recipe.data)[:8]
    settings = {key: getattr(recipe.tokenizer, key) for key in vars(TokenizerConfig())}
    name = "-".join(map(str, [digest, *settings.values()]))
    if not (cache / f"{name}.tokenizer").exists():
        rtd_jax.train_tokenizer(text, cache / f"{name}.tokenizer", **settings)
    if not (cache / name).exists():
        rtd_jax.prepare(text, cache / name, tokenizer=cache / f"{name}.tokenizer")
    return cache / name


def train(recipe: PretrainConfig, minutes: float, **arguments) -> int:
    """For so many minutes, or else for the recipe's steps. No steps leave the fresh weights."""
    steps = steps_in(minutes, recipe) if minutes else recipe.train.steps
    changes = dict.fromkeys(["evaluation.every_steps", "checkpoint.every_steps"], 10**9)
    changes |= {"train.steps": steps or 1} | ({} if steps else {"optimizer.learning_rate": 1e-30})
    rtd_jax.pretrain(recipe, settings=changes, **arguments)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--corpus", type=Path, help="text to pre-train on")
    parser.add_argument("--config", default="tiny")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--minutes", type=float, default=0, help="in place of train.steps")
    parser.add_argument("--plan", action="store_true", help="only print the steps in the budget")
    parser.add_argument("--seeds", type=int, default=1, help="of the probe")
    parser.add_argument("--cache", type=Path, default=Path("runs/corpora"))
    parser.add_argument("--workdir", type=Path, help="keep the pre-trained model here")
    arguments = parser.parse_args()
    process.set_up()
    process.keep_step_memory()

    recipe, minutes = recipe_of(arguments.config, arguments.set), arguments.minutes
    if arguments.plan:
        return print(steps_in(minutes, recipe))
    corpus = prepared(arguments.corpus or arguments.data / "corpus", recipe, arguments.cache)
    with tempfile.TemporaryDirectory() as scratch:
        workdir = arguments.workdir or Path(scratch, "pretrained")
        steps = train(recipe, minutes, data=corpus, workdir=workdir)
        result = {"config": arguments.config, "set": arguments.set, "steps": steps}
        result |= probe(workdir, arguments.data, recipe.seed, arguments.seeds)
        result["blimp"] = paradigms(workdir, arguments.data / "blimp")["all"].round(4).tolist()
    return print(json.dumps(result))


if __name__ == "__main__":
    main()
