"""Embeddings and the stack of blocks: from tokens to hidden states."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rtd_jax.errors import UserError
from rtd_jax.nn.blocks import ClassicBlock, ModernBlock
from rtd_jax.nn.layers import Compute, dense, initializer, norm
from rtd_jax.nn.randomness import Dropout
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

        kinds = {local: sight(spec, segments, self.looks, local=local) for local in (False, True)}
        sights = [kinds[layer in spec.local_layers] for layer in range(spec.layers)]
        turns = self._scanned_layers()
        for layer in range(spec.layers):
            if layer not in turns:
                block = self._block(first=layer == 0, name=f"block_{layer}")
                x = block(x, sights[layer], dropout.at(layer + 1))
            elif layer == 1:
                x = self._scan(x, turns, sights, dropout)
        return norm(spec, dtype, "final_norm")(x) if spec.modern else x

    @nn.nowrap
    def _block(self, **options: Any) -> nn.Module:
        kind: Any = ModernBlock if self.spec.modern else ClassicBlock
        if self.compute.remat:
            kind = nn.remat(kind)
        return kind(self.spec, self.compute, **options)

    def _scanned_layers(self) -> np.ndarray:
        """[turns, period]: layers after the first, in whole repeats of local and global ones."""
        local = [layer in self.spec.local_layers for layer in range(1, self.spec.layers)]
        if not local or not self.compute.scan or self.is_initializing():
            return np.empty((0, 0), int)
        period = next(n for n in range(1, len(local) + 1) if local[n:] == local[:-n])
        return 1 + np.arange(len(local) // period * period).reshape(-1, period)

    def _scan(self, x: Array, turns: np.ndarray, sights: list[Sight], dropout: Dropout) -> Array:
        """Runs these layers as one loop, which compiles faster.

        The weights are stacked here, not stored stacked, so that checkpoints do not depend on it.
        """
        weights = [[self.variables["params"][f"block_{layer}"] for layer in turn] for turn in turns]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
        block = self._block(first=False, parent=None)

        def run(x: Any, inputs: Any) -> tuple[Any, None]:
            for first, params, layer in zip(turns[0], *inputs, strict=True):
                x = block.apply({"params": params}, x, sights[first], dropout.at(layer + 1))
            return x, None

        return jax.lax.scan(run, x, (stacked, turns))[0]
