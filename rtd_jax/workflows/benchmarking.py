"""The compiled throughput of the very step that trains."""

import resource
import statistics
import sys
import time
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rtd_jax.batch import Batch, Vocabulary
from rtd_jax.config import PretrainConfig
from rtd_jax.errors import UserError
from rtd_jax.recipes import freeze
from rtd_jax.specs import NetworkSpec, PairSpec, pair_spec
from rtd_jax.training.trainer import Trainer
from rtd_jax.workflows.hardware import with_hardware
from rtd_jax.workflows.pretraining import make_trainer, require_positions

_WARM_UP_STEPS = 2
_SPECIALS = (0, 1, 2, 3)


def benchmark(config: ConfigDict, steps: int = 10) -> dict[str, Any]:
    """Times `steps` updates on fresh random batches, after compiling and warming up."""
    recipe = freeze(config, PretrainConfig)
    rows, length, size = (
        recipe.train.batch_size,
        recipe.train.sequence_length,
        recipe.tokenizer.vocab_size,
    )
    if size <= len(_SPECIALS):
        raise UserError(f"tokenizer.vocab_size is {size}, which leaves no room for text.")
    pair = pair_spec(recipe, size)
    require_positions(pair, length)
    hardware = with_hardware(recipe, pair.discriminator, length).hardware
    trainer = make_trainer(recipe, pair, Vocabulary(size, *_SPECIALS, special_ids=_SPECIALS))

    with trainer.explaining_memory():
        first, *durations = _durations(trainer, recipe, _WARM_UP_STEPS + steps)
    seconds = statistics.median(durations[_WARM_UP_STEPS:])
    memory = _peak_memory_mb()  # before the large matrices below can raise it
    flops = rows * flops_per_row(recipe, pair) / seconds
    matmul = _matmul_rate(hardware.dtype) * trainer.layout.devices
    return {
        "tokens_per_second": rows * length / seconds,
        "step_seconds": seconds,
        "compile_seconds": first - seconds,
        "peak_memory_mb": memory,
        "model_flops_per_second": flops,
        "matmul_flops_per_second": matmul,
        "share_of_matmul_rate": flops / matmul,
        "device": jax.devices()[0].device_kind,
        "devices": trainer.layout.devices,
        "dtype": hardware.dtype,
        "microbatch_size": trainer.microbatch_size,
    }


def _durations(trainer: Trainer, recipe: PretrainConfig, steps: int) -> list[float]:
    """Of the first step, which compiles, and of `steps` more."""
    own, random = trainer.layout.own_rows(trainer.rows), np.random.default_rng(recipe.seed)
    shape = (own.stop - own.start, recipe.train.sequence_length)

    def fresh() -> Batch:
        tokens = random.integers(len(_SPECIALS), recipe.tokenizer.vocab_size, shape, np.int32)
        return Batch(tokens, np.ones_like(tokens), np.zeros_like(tokens))

    state = jax.block_until_ready(trainer.init(recipe.seed))
    times = [time.perf_counter()]
    state, running = jax.block_until_ready(trainer.step(state, fresh()))
    for _ in range(steps):  # one step ahead, as in the training loop
        times.append(time.perf_counter())
        state, queued = trainer.step(state, fresh())
        jax.block_until_ready(running)
        running = queued
    times.append(time.perf_counter())
    jax.block_until_ready(running)
    return [end - begin for begin, end in pairwise(times)]


def flops_per_row(recipe: PretrainConfig, pair: PairSpec) -> float:
    """The arithmetic in a row's matrix products, counting the backward pass as twice the forward.

    Work that is only repeated, as under remat, does not count.
    """
    length, objective = recipe.train.sequence_length, recipe.objective
    selected = max(1, round(objective.selection_rate * length))

    def body(spec: NetworkSpec) -> int:
        feed_forward = (3 if spec.modern else 2) * spec.feed_forward_width
        block = spec.width * (4 * spec.width + 2 * length + feed_forward)
        projection = spec.embedding_width * spec.width * (spec.embedding_width != spec.width)
        return length * (spec.layers * block + projection)

    def guesses(spec: NetworkSpec) -> int:
        if spec.head == "linear_mlm":
            return selected * spec.width * spec.vocab_size
        return selected * spec.embedding_width * (spec.width + spec.vocab_size)

    generator = body(pair.generator) + guesses(pair.generator)
    discriminator = body(pair.discriminator) + length * pair.discriminator.width**2
    correction = guesses(pair.discriminator) if objective.correction_weight else 0
    second_pass = generator if objective.sample_without_dropout else 0
    return 2 * (3 * (generator + discriminator + correction) + second_pass)


def _peak_memory_mb() -> float:
    """Of the fullest device, or on a CPU of the whole process, compiler included."""
    if all(stats := [device.memory_stats() for device in jax.local_devices()]):
        return max(each["peak_bytes_in_use"] for each in stats) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def _matmul_rate(dtype: Any) -> float:
    """The best rate of one device on one large product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, multiply = (
        jax.random.normal(jax.random.key(0), (size, size), dtype),
        jax.jit(jnp.matmul),
    )
    times = []
    for _ in range(8):
        began = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
