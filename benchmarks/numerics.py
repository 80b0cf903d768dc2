"""Checks bfloat16 against float32, and each fused kernel against plain attention, for `gpu.py`.

An error is |ours - reference| / |reference|, over a whole array or a whole gradient.
"""

import json
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import rtd_jax
from rtd_jax.nn.attention import plain_attention
from rtd_jax.nn.kernels import fused_attention
from rtd_jax.nn.layers import Compute
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.sight import sight
from rtd_jax.objectives.losses import binary_cross_entropy, cross_entropy
from rtd_jax.workflows.hardware import device_memory

ON_GPU = jax.default_backend() == "gpu"
ROWS, LENGTH = (4, 512) if ON_GPU else (2, 128)
LIMIT = 0.03  # bfloat16 keeps 8 bits, so a single rounding is up to 0.004
RANDOM = np.random.default_rng(0)
SEGMENTS = 1 + np.cumsum(RANDOM.random((ROWS, LENGTH)) < 3 / LENGTH, axis=1, dtype=np.int32)


def comparison(name: str, ours: tuple, reference: tuple) -> dict:
    """Both are an output and a gradient."""

    def error(*trees: object) -> float:
        got, wanted = (
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)
            for tree in trees
        )
        return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))

    output, gradient = map(error, ours, reference)
    passed = output < LIMIT and gradient < LIMIT
    return {"check": name, "output_error": output, "gradient_error": gradient, "passed": passed}


def precision(architecture: str) -> dict:
    """Both networks' losses on fixed tokens. Sampled ones would differ, and hide the rounding."""
    config = rtd_jax.get_config("small" if ON_GPU else "smoke")
    config.model.update(architecture=architecture, layers=1, embedding_width=None)
    config.generator.width = None
    tokens, targets = RANDOM.integers(0, 1000, (2, ROWS, LENGTH), np.int32)
    model = rtd_jax.RTD.from_config(config, 1000)
    variables = jax.jit(model.init)(jax.random.key(0), tokens)

    def losses(dtype: str, variables: dict, tokens: jax.Array, segments: jax.Array) -> tuple:
        bound = model.clone(compute=Compute(jnp.dtype(dtype))).bind(variables)
        inputs = (tokens, segments, None, jax.random.key(1))
        each = cross_entropy(bound.generator(*inputs), targets)
        each += binary_cross_entropy(bound.discriminator(*inputs), targets < 150)
        return each.mean(), each

    low, full = (
        jax.jit(jax.grad(partial(losses, dtype), has_aux=True))(variables, tokens, SEGMENTS)[::-1]
        for dtype in ("bfloat16", "float32")
    )
    return comparison(f"bfloat16, {architecture}", low, full)


def kernel(name: str, rate: float, local: bool) -> dict:
    """The kernel in bfloat16, against plain attention in float32, on packed rows."""
    spec = rtd_jax.Discriminator.from_config(rtd_jax.get_config("modern_small"), 8).spec
    qkv, slope = (jnp.bfloat16(RANDOM.normal(size=(ROWS, LENGTH, *n, 2, 64))) for n in ([3], []))

    @partial(jax.jit, static_argnums=0)
    def run(attend: Callable, qkv: jax.Array, slope: jax.Array, *rest: jax.Array) -> tuple:
        segments, key = rest
        seen, dropout = sight(spec, segments, "both ways", local=local), Dropout.from_key(key, ROWS)
        output, pull = jax.vjp(lambda x: attend(x, seen, dropout, rate), qkv)
        return jnp.float32(output), jnp.float32(pull(slope)[0])

    fused = partial(fused_attention, compute=Compute(kernel=name, interpret=not ON_GPU))
    with jax.default_matmul_precision("default"):
        ours = run(fused, qkv, slope, SEGMENTS, jax.random.key(0))
    reference = run(
        plain_attention, jnp.float32(qkv), jnp.float32(slope), SEGMENTS, jax.random.key(0)
    )
    return comparison(f"{name}, {'local' if local else 'global'}, dropout {rate}", ours, reference)


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    device = jax.devices()[0]
    found = {"device": device.device_kind, "platform": device.platform, "memory": device_memory()}
    print(json.dumps(found | {"jax": jax.__version__}), flush=True)
    cases = [("cudnn", 0, False), ("cudnn", 0, True), ("triton", 0.1, False)] if ON_GPU else []
    checks = [precision(name) for name in json.loads(sys.argv[1])["architectures"]]
    checks += [kernel(*case) for case in [*cases, ("triton", 0 if ON_GPU else 0.1, True)]]
    print(json.dumps({"checks": checks}))
