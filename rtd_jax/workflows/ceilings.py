"""What a step's speed is held against: its arithmetic, and the rates that the devices can reach."""

import re
import resource
import sys
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rtd_jax.config import PretrainConfig
from rtd_jax.specs import NetworkSpec, PairSpec

# Dense bfloat16 TFLOP/s of one JAX device, from the makers' data sheets. The first match counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "TPU v3": 61.5,  # a device is one of a chip's two cores
    "TPU v4 lite": 137,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
}


def flops_per_row(recipe: PretrainConfig, pair: PairSpec) -> float:
    """The arithmetic in a row's matrix products, counting the backward pass as twice the forward.

    Work that is only repeated, as under remat, does not count, nor does the optimizer's. A local
    layer counts only its window.
    """
    length, objective = recipe.train.sequence_length, recipe.objective
    selected = max(1, round(objective.selection_rate * length))

    def body(spec: NetworkSpec) -> int:
        feed_forward = (3 if spec.modern else 2) * spec.feed_forward_width
        local, window = len(spec.local_layers), min(length, 2 * spec.local_window + 1)
        attended = local * window + (spec.layers - local) * length
        blocks = spec.width * (spec.layers * (4 * spec.width + feed_forward) + 2 * attended)
        projection = spec.embedding_width * spec.width * (spec.embedding_width != spec.width)
        return length * (blocks + projection)

    def guessing(spec: NetworkSpec) -> int:
        if spec.head == "linear_mlm":
            return selected * spec.width * spec.vocab_size
        if spec.head == "cloze":  # the second tower, and a guess at every position
            return body(spec) + length * spec.embedding_width * (2 * spec.width + spec.vocab_size)
        return selected * spec.embedding_width * (spec.width + spec.vocab_size)

    passes = {"uniform": 0, "frozen": 1}.get(pair.kind, 3 + objective.sample_without_dropout)
    generator = passes * (body(pair.generator) + guessing(pair.generator))
    discriminator = body(pair.discriminator) + length * pair.discriminator.width**2
    discriminator += guessing(pair.discriminator) if objective.correction_weight else 0
    return 2 * (generator + (0 if pair.kind == "alone" else 3 * discriminator))


def peak_rate(device_kind: str, dtype: Any) -> float | None:
    """The published rate of one device, for bfloat16 on a chip that we know."""
    rates = [rate * 1e12 for name, rate in _PEAKS.items() if re.search(rf"\b{name}\b", device_kind)]
    return rates[0] if rates and dtype == jnp.bfloat16 else None


def matmul_rate(dtype: Any) -> float:
    """The best rate of one device on one large product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    wide = jnp.float32 if jax.default_backend() == "cpu" else None  # the result, as in the step
    multiply, times = jax.jit(partial(jnp.matmul, preferred_element_type=wide)), []
    for _ in range(8):
        began = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def peak_memory_mb() -> float:
    """Of the fullest device, or on a CPU of the whole process, compiler included."""
    if all(stats := [device.memory_stats() for device in jax.local_devices()]):
        return max(each["peak_bytes_in_use"] for each in stats) / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
