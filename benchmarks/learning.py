"""Pre-trains for a budget, runs a fixed probe on the result, and prints one line of JSON.

    python benchmarks/learning.py DATA --config tiny --minutes 5 [--set KEY=VALUE]... [--screen]

DATA holds `corpus/` (or give --corpus), `heldout.txt`, `glue/SST-2`, `glue/STS-B`,
`tagging/conll2000` and `blimp`. A budget is turned into steps by timing the step on this machine,
so compiling does not count. What a run learns depends on its steps and not on the hardware: with
`--plan` on one machine and `--steps` on a faster one, a search takes far less than its budgets.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import probe
from race import recipe_of

import rtd_jax
from rtd_jax.cli import process
from rtd_jax.config.parsing import to_config_dict, update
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--corpus", type=Path, help="text to pre-train on")
    parser.add_argument("--config", default="tiny")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--init-generator",
        metavar="MODEL",
        help="of the recipe's generator sizes, or the budget is wrong",
    )
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--minutes", type=float)
    budget.add_argument("--steps", type=int, help="0 probes the fresh weights")
    parser.add_argument("--plan", action="store_true", help="only print the steps in the budget")
    parser.add_argument("--screen", action="store_true", help="use no dev or test file")
    parser.add_argument("--cache", type=Path, default=Path("runs/corpora"))
    parser.add_argument("--workdir", type=Path, help="keep the pre-trained model here")
    arguments = parser.parse_args()
    process.set_up()
    process.keep_step_memory()

    recipe = recipe_of(arguments.config, ["hardware.dtype=float32", *arguments.set])
    steps = steps_in(arguments.minutes, recipe) if arguments.minutes else arguments.steps
    result = {"config": arguments.config, "set": arguments.set, "steps": steps}
    if arguments.plan:
        return print(json.dumps(result))

    changes = (
        {"train.steps": steps} if steps else {"train.steps": 1, "optimizer.learning_rate": 1e-30}
    )
    changes |= dict.fromkeys(["evaluation.every_steps", "checkpoint.every_steps"], 10**9)
    corpus = prepared(arguments.corpus or arguments.data / "corpus", recipe, arguments.cache)
    with tempfile.TemporaryDirectory() as scratch:
        workdir = arguments.workdir or Path(scratch, "pretrained")
        config = to_config_dict(update(recipe, changes))
        figures = rtd_jax.pretrain(
            config, data=corpus, workdir=workdir, init_generator=arguments.init_generator
        )
        scores = probe.fine_tune(
            workdir,
            arguments.data,
            Path(scratch),
            recipe.seed,
            arguments.screen,
            recipe.hardware.dtype,
        )
        scores["mean"] = statistics.fmean(scores.values())
        scores |= {name: figures[name] for name in ("generator_loss", "random_swap_auc")}
        if recipe.objective.name != "mlm" and not arguments.screen:
            scores |= probe.detect(workdir, arguments.data)
    return print(json.dumps(result | scores))


if __name__ == "__main__":
    main()
