"""Sizes a pre-training run: the settings that its recipe leaves open, and its time budget."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from rtd_jax.config.combinations import open_settings
from rtd_jax.config.parsing import update
from rtd_jax.config.settings import PretrainConfig, TokenizerConfig
from rtd_jax.data.batch import Batch, Params
from rtd_jax.data.tokenizer import Tokenizer
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.training import hosts
from rtd_jax.training.optimizer import Schedule
from rtd_jax.training.trainer import Trainer

log = logging.getLogger(__name__)

_USUAL_MINUTES = 60.0
# FLOP/s of a CPU core and of an accelerator. They are fixed, so that a command chooses the same
# batch every time, and need only be right within a few times.
_CORE_RATE, _ACCELERATOR_RATE = 2e10, 5e13
_BATCH_TOKENS = (1024, 2**18)
_TIMING_SHARE, _TIMING_SECONDS = 0.02, 30.0
_MANY_PASSES, _MOST_PASSES, _LONG_RUN = 10, 40, 1000


def settled(
    recipe: PretrainConfig, encoder: NetworkSpec, tokenizer: Tokenizer | None
) -> PretrainConfig:
    """The recipe with a value for each open setting but `train.steps`, which may need timing."""
    train, left_open = recipe.train, open_settings(recipe)
    if "train.steps" in left_open and not train.minutes:
        log.info(f"No train.minutes or train.steps was given: taking {_USUAL_MINUTES:g} minutes.")
        train = replace(train, minutes=_USUAL_MINUTES)
    length = train.sequence_length or min(128, encoder.max_positions)
    # A batch gets as many tokens as the run gets steps, so the two grow alike with the budget.
    steps = math.sqrt(_tokens_in(train.minutes, encoder, length)) if train.minutes else train.steps
    tokens = min(max(steps, _BATCH_TOKENS[0]), _BATCH_TOKENS[1])
    rows = jax.device_count() * 2 ** max(0, int(math.log2(tokens / length / jax.device_count())))
    like = tokenizer.config if tokenizer else TokenizerConfig()
    values = {
        "train.sequence_length": length,
        "train.batch_size": rows,
        "optimizer.learning_rate": _learning_rate(encoder, (train.batch_size or rows) * length),
        "tokenizer.transfer": "extend" if tokenizer else "keep",
        "tokenizer.kind": like.kind,
        "tokenizer.vocab_size": min(like.vocab_size, TokenizerConfig.vocab_size),
        "tokenizer.lowercase": like.lowercase,
    }
    if recipe.tokenizer.source and tokenizer:
        values["tokenizer.transfer"] = "replace"
    chosen = {key: value for key, value in values.items() if key in left_open}
    if told := [f"{key}={x}" for key, x in chosen.items() if key.startswith(("train", "optim"))]:
        log.info(f"For this model and budget, the run takes {', '.join(told)}.")
    return update(replace(recipe, train=train), chosen)


def _tokens_in(minutes: float, encoder: NetworkSpec, length: int) -> float:
    cores = (os.cpu_count() or 1) * jax.process_count()
    on_cpu = jax.default_backend() == "cpu"
    rate = _CORE_RATE * cores if on_cpu else _ACCELERATOR_RATE * jax.device_count()
    return 60 * minutes * rate * length / (6 * encoder.multiplications(length))


def _learning_rate(encoder: NetworkSpec, batch_tokens: int) -> float:
    """A wider or deeper model needs a lower rate, and a larger batch bears a higher one."""
    size = encoder.width / 128 * math.sqrt(encoder.layers / 2)
    return float(f"{2e-3 / size * min(batch_tokens / 2048, 4) ** 0.5:.2g}")


def timed(
    recipe: PretrainConfig,
    trainer: Trainer,
    weights: Params | None,
    batches: Callable[[int, slice], Batch],
    evaluation_seconds: Callable[[Params], float],
    began: float,
) -> int:
    """The steps that fit what is left of `train.minutes`. The timed steps are thrown away."""
    assert recipe.train.minutes
    trainer.schedule = Schedule.of(recipe.optimizer, 10**6)
    budget, count = 60 * recipe.train.minutes, trainer.steps_per_call
    own, state = trainer.layout.own_rows(trainer.rows), trainer.init(recipe.seed, weights)

    def step_seconds(calls: int) -> float:
        nonlocal state
        start = time.monotonic()
        for first in range(0, calls * count, count):
            state, _ = trainer.step(state, *(batches(first + n, own) for n in range(count)))
        jax.block_until_ready(state)
        return (time.monotonic() - start) / (calls * count)

    log.info("Timing the first steps.")
    step_seconds(1)  # which compiles
    evaluation, once = evaluation_seconds(state.params), count * step_seconds(1)
    # All hosts must take the same steps, so the first one's clock decides.
    window = min(_TIMING_SHARE * budget, _TIMING_SECONDS)
    step = step_seconds(hosts.on_primary(lambda: math.ceil(window / once)))
    step += evaluation / recipe.evaluation.every_steps

    left = budget - (time.monotonic() - began) - evaluation
    if left < budget / 2:
        log.warning(
            f"Getting ready took over half of train.minutes={recipe.train.minutes:g}. The steps "
            "still get half, so the run will end late."
        )
    return int(hosts.on_primary(lambda: count * max(1, int(max(left, budget / 2) / step / count))))


def with_steps(recipe: PretrainConfig, steps: int, passes_per_step: float) -> PretrainConfig:
    """The recipe at the length that timing found, with a warm-up of at most a tenth of that."""
    if recipe.train.steps is None and steps * passes_per_step > _MOST_PASSES:
        steps = max(1, round(_MOST_PASSES / passes_per_step))
        log.warning(f"The run will end early, after {_MOST_PASSES} passes over so little text.")
    warmup = recipe.optimizer.warmup_steps
    warmup = warmup and min(warmup, steps // 10)
    return update(recipe, {"train.steps": steps, "optimizer.warmup_steps": warmup})


def announce(recipe: PretrainConfig, parameters: int, passes: Sequence[float]) -> None:
    train = recipe.train
    tokens = train.steps * train.batch_size * train.sequence_length
    log.info(
        f"Training {parameters:,} parameters on {jax.device_count()} "
        f"{jax.default_backend().upper()} device(s): {train.steps:,} steps of {train.batch_size} "
        f"rows of {train.sequence_length} tokens, which is {tokens:,} tokens, or "
        f"{' and '.join(f'{count:,.2f}' for count in passes)} passes over the text."
    )
    if max(passes) > _MANY_PASSES and (train.minutes or train.steps >= _LONG_RUN):
        log.warning(
            f"The text is too little for this run, which reads it {max(passes):,.0f} times. Beyond "
            f"about {_MANY_PASSES} passes a model mostly learns it by heart. Add text, or shorten "
            "the run."
        )
