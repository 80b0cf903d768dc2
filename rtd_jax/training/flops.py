"""What a step's speed is held against: the FLOP rates that the devices can reach."""

import re
import resource
import sys
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rtd_jax.training.parallel import precision_of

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
    with precision_of(dtype):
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
