"""Embeddings and the stack of blocks: from tokens to hidden states."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.batch import Params
from rtd_jax.errors import UserError
from rtd_jax.nn.blocks import ClassicBlock, ModernBlock
from rtd_jax.nn.layers import Compute, dense, initializer, norm
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.repeats import with_repeat_heads
from rtd_jax.nn.sight import Looks, Sight, piece_positions, sight
from rtd_jax.specs import NetworkSpec


class Embeddings(nn.Module):
    """The tables and their norm: the part that a generator and a discriminator can share."""

    spec: NetworkSpec
    # Under GDES, these tables are residuals that start at zero, over those of another network.
    base: Callable[[], "Embeddings"] | None = None

    def setup(self) -> None:
        spec = self.spec
        self.tokens = self._table("tokens", spec.table_rows)
        if not spec.modern:
            self.positions = self._table("positions", spec.max_positions)
            self.types = self._table("types", spec.type_count)
        self.norm = norm(spec, jnp.float32, "norm")

    @nn.nowrap
    def _table(self, name: str, rows: int) -> Array:
        shape = (rows, self.spec.embedding_width)
        if self.base is None:
            return self.param(name, initializer, shape)
        residual = self.param(name, nn.initializers.zeros, shape)
        return jax.lax.stop_gradient(getattr(self.base(), name)) + residual

    def __call__(self, tokens: Array, segments: Array, types: Array) -> Array:
        """[B, T] each -> [B, T, E]. An id beyond a table gives NaN, not another row."""
        x = jnp.take(self.tokens, tokens, axis=0)
        if not self.spec.modern:
            if tokens.shape[1] > self.spec.max_positions:
                raise UserError(
                    f"Rows have {tokens.shape[1]} tokens, but the model has only "
                    f"{self.spec.max_positions} positions."
                )
            x += jnp.take(self.positions, piece_positions(segments), axis=0)
            # Not a lookup, whose gradient has every token of a batch contend for the same row.
            kinds = jnp.minimum(types, len(self.types) - 1)[..., None]  # a model may have one type
            x += sum(jnp.where(kinds == kind, row, 0) for kind, row in enumerate(self.types))
        return self.norm(x)


class Encoder(nn.Module):
    spec: NetworkSpec
    compute: Compute
    looks: Looks = "both ways"

    @nn.compact
    def __call__(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        """[B, T, E] -> [B, T, D]."""
        spec, dtype = self.spec, self.compute.dtype
        x = dropout.at(0)(x, spec.dropout)
        if not spec.modern:  # a modern network's running sum is never normed, so it stays float32
            x = x.astype(dtype)
        if spec.embedding_width != spec.width:
            x = dense(spec, spec.width, "projection")(x)

        kind = ModernBlock if spec.modern else ClassicBlock
        first, later = (kind(spec, self.compute, each, parent=None) for each in (True, False))
        blocks = [first if spec.modern and not layer else later for layer in range(spec.layers)]
        weights = [
            self.param(f"block_{n}", lambda key, b=block: _fresh(key, b))
            for n, block in enumerate(blocks)
        ]
        if not self.is_initializing():
            x = self._run(blocks, weights, x, segments, dropout)
        return norm(spec, dtype, "final_norm")(x) if spec.modern else x

    @nn.nowrap
    def _run(
        self, blocks: list[Any], weights: list[Params], x: Array, segments: Array, dropout: Dropout
    ) -> Array:
        spec, turns = self.spec, self._scanned_layers()
        kinds = {local: sight(spec, segments, self.looks, local=local) for local in (False, True)}
        sights = [kinds[layer in spec.local_layers] for layer in range(spec.layers)]

        def turn(x: Array, inputs: Any) -> tuple[Array, None]:
            for like, params, layer in zip(turns[0], *inputs, strict=True):
                x = _apply(blocks[like], params, x, sights[like], dropout.at(layer + 1))
            return x, None

        for layer, block in enumerate(blocks):
            if layer not in turns:
                with jax.named_scope(f"block_{layer}"):
                    x = _apply(block, weights[layer], x, sights[layer], dropout.at(layer + 1))
            elif layer == 1:  # stacked here, not stored so, or checkpoints would depend on it
                grouped = [[weights[each] for each in layers] for layers in turns]
                stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *grouped)
                x, _ = jax.lax.scan(turn, x, (stacked, turns))
        return x

    @nn.nowrap
    def _scanned_layers(self) -> np.ndarray:
        """[turns, period]: layers after the first, in whole repeats of local and global ones."""
        local = [layer in self.spec.local_layers for layer in range(1, self.spec.layers)]
        if not local or not self.compute.scan:
            return np.empty((0, 0), int)
        period = next(n for n in range(1, len(local) + 1) if local[n:] == local[:-n])
        return 1 + np.arange(len(local) // period * period).reshape(-1, period)


# A block is traced once through these, not once for each layer, which would be most of a start.


@partial(jax.jit, static_argnums=1)
def _fresh(key: Array, block: Any) -> Params:
    seen = sight(block.spec, jnp.ones((1, 1), int), "both ways", local=False)
    params = block.init(key, jnp.zeros((1, 1, block.spec.width)), seen, Dropout(None))["params"]
    if block.first and block.spec.repeat_heads:
        qkv = params["attention"]["qkv"]
        qkv["kernel"] = with_repeat_heads(key, qkv["kernel"], block.spec)
    return params


@partial(jax.jit, static_argnums=0)
def _apply(block: Any, params: Params, x: Array, seen: Sight, dropout: Dropout) -> Array:
    run = jax.checkpoint(block.apply) if block.compute.remat else block.apply
    return run({"params": params}, x, seen, dropout)
