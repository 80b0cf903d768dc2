"""Checks bfloat16 against float32, and cuDNN against plain attention, for `gpu.py`.

An error is |ours - reference| / |reference|, over a whole array or a whole gradient.
"""

import json
import sys
from functools import partial

import jax
import numpy as np

import rtd_jax
from rtd_jax.config.settings import HardwareConfig
from rtd_jax.nn.attention.choice import TOLERANCE, AttentionNeeds, kernel_errors
from rtd_jax.nn.layers import ComputeOptions
from rtd_jax.objectives.losses import binary_cross_entropy, cross_entropy
from rtd_jax.training.devices import find_platform

PLATFORM = find_platform(json.loads(sys.argv[1])["platform"])
ON_GPU = PLATFORM == "gpu"
ROWS, LENGTH = (4, 512) if ON_GPU else (2, 128)
RANDOM = np.random.default_rng(0)
SEGMENTS = 1 + np.cumsum(RANDOM.random((ROWS, LENGTH)) < 3 / LENGTH, axis=1, dtype=np.int32)


def verdict(name: str, output: float, gradient: float) -> dict:
    passed = output < TOLERANCE and gradient < TOLERANCE
    name += "" if ON_GPU else ", imitated on a CPU"
    return {"check": name, "output_error": output, "gradient_error": gradient, "passed": passed}


def error(*trees: object) -> float:
    leaves = ([np.ravel(leaf) for leaf in jax.tree.leaves(tree)] for tree in trees)
    got, wanted = (np.concatenate(some, dtype=float) for some in leaves)
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


@jax.default_matmul_precision("highest")
def precision(architecture: str) -> dict:
    """Both networks' losses on fixed tokens. Sampled ones would differ, and hide the rounding."""
    config = rtd_jax.get_config("small" if ON_GPU else "smoke")
    config.model.update(architecture=architecture, layers=1, embedding_width=None)
    config.generator.width = None
    tokens, targets = RANDOM.integers(0, 1000, (2, ROWS, LENGTH), np.int32)
    model = rtd_jax.RTD.from_config(config, 1000)
    variables = jax.jit(model.init)(jax.random.key(0), tokens)

    def losses(dtype: str, variables: dict, tokens: jax.Array, segments: jax.Array) -> tuple:
        bound = model.clone(compute=ComputeOptions.of(HardwareConfig(PLATFORM, dtype))).bind(
            variables
        )
        inputs = (tokens, segments, None, jax.random.key(1))
        each = cross_entropy(bound.generator(*inputs), targets)
        each += binary_cross_entropy(bound.discriminator(*inputs), targets < 150)
        return each.mean(), each

    low, full = (
        jax.jit(jax.grad(partial(losses, dtype), has_aux=True))(variables, tokens, SEGMENTS)[::-1]
        for dtype in ("bfloat16", "float32")
    )
    return verdict(f"bfloat16, {architecture}", *map(error, low, full))


def kernel(local: bool) -> dict:
    needs = AttentionNeeds(head_width=64, dropout=0, window=64 if local else None)
    compute = ComputeOptions(kernel="cudnn", interpret=not ON_GPU)
    errors = kernel_errors(needs, compute, LENGTH)
    return verdict(f"cuDNN, packed rows{', local windows' if local else ''}", *errors)


if __name__ == "__main__":
    passed = True
    for check, case in [
        (kernel, False),
        (kernel, True),
        (precision, "classic"),
        (precision, "modern"),
    ]:
        result = check(case)
        print(json.dumps(result), flush=True)
        passed &= result["passed"]
    sys.exit(not passed)
