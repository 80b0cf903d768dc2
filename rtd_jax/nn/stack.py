"""Runs a stack of transformer blocks, unrolled or as a loop."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.data.batch import Params
from rtd_jax.nn.layers import ComputeOptions
from rtd_jax.nn.randomness import Dropout


class Block(nn.Module):
    """Maps [B, T, D] to [B, T, D]. It is called with those, its context and a `Dropout`.

    The context is whatever the family's layers have in common, such as the attention mask.
    """

    compute: ComputeOptions

    @nn.nowrap
    def fresh(self, key: Array) -> Params:
        """New weights."""
        raise NotImplementedError


def run_blocks(
    owner: nn.Module, blocks: Sequence[Block], contexts: Sequence[Any], x: Array, dropout: Dropout
) -> Array:
    """Gives `owner` the weights `block_0`, `block_1`, ..., and runs each block in its context."""
    weights = [
        owner.param(f"block_{layer}", partial(_fresh, block)) for layer, block in enumerate(blocks)
    ]
    if owner.is_initializing():
        return x
    turns = _scanned_layers(contexts) if blocks[0].compute.scan else np.empty((0, 0), int)

    def turn(x: Array, inputs: Any) -> tuple[Array, None]:
        for like, params, layer in zip(turns[0], *inputs, strict=True):
            x = apply_block(blocks[like], params, x, contexts[like], dropout.at(layer + 1))
        return x, None

    for layer, block in enumerate(blocks):
        if layer not in turns:
            with jax.named_scope(f"block_{layer}"):
                x = apply_block(block, weights[layer], x, contexts[layer], dropout.at(layer + 1))
        elif layer == 1:  # stacked here, not stored so, or checkpoints would depend on it
            grouped = [[weights[each] for each in layers] for layers in turns]
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *grouped)
            x, _ = jax.lax.scan(turn, x, (stacked, turns))
    return x


def _scanned_layers(contexts: Sequence[Any]) -> np.ndarray:
    """[turns, period]: the layers after the first, in whole repeats of their pattern."""
    pattern = [id(context) for context in contexts[1:]]
    period = next((n for n in range(1, len(pattern)) if pattern[n:] == pattern[:-n]), len(pattern))
    period = max(period, 1)
    return 1 + np.arange(len(pattern) // period * period).reshape(-1, period)


# A block is traced once through these, not once for each layer, which would be most of a start.


@partial(jax.jit, static_argnums=0)
def _fresh(block: Block, key: Array) -> Params:
    return block.fresh(key)


@partial(jax.jit, static_argnums=0)
def apply_block(block: Any, params: Params, x: Array, context: Any, dropout: Dropout) -> Array:
    run = jax.checkpoint(block.apply) if block.compute.remat else block.apply
    return run({"params": params}, x, context, dropout)
