"""Embeddings and the stack of blocks: from tokens to hidden states."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.errors import UserError
from rtd_jax.nn.attention import Sight, piece_positions, sight
from rtd_jax.nn.blocks import ClassicBlock, ModernBlock
from rtd_jax.nn.layers import Compute, dense, initializer, norm
from rtd_jax.nn.randomness import Dropout
from rtd_jax.specs import NetworkSpec


class Embeddings(nn.Module):
    """The tables and their norm: the part that a generator and a discriminator can share."""

    spec: NetworkSpec

    def setup(self) -> None:
        spec = self.spec
        self.tokens = self.param("tokens", initializer, (spec.table_rows, spec.embedding_width))
        if not spec.modern:
            shape = (spec.max_positions, spec.embedding_width)
            self.positions = self.param("positions", initializer, shape)
            self.types = self.param("types", initializer, (spec.type_count, spec.embedding_width))
        self.norm = norm(spec, jnp.float32, "norm")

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
            x += jnp.take(self.types, types, axis=0, mode="clip")  # a model may have one type
        return self.norm(x)


class Encoder(nn.Module):
    spec: NetworkSpec
    compute: Compute

    @nn.compact
    def __call__(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        """[B, T, E] -> [B, T, D]."""
        spec, dtype = self.spec, self.compute.dtype
        x = dropout.at(0)(x, spec.dropout)
        if not spec.modern:  # a modern network's running sum is never normed, so it stays float32
            x = x.astype(dtype)
        if spec.embedding_width != spec.width:
            x = dense(spec, spec.width, "projection")(x)

        sights = {local: sight(spec, segments, local=local) for local in (False, True)}
        scanned = self.compute.scan and spec.layers > 1 and not self.is_initializing()
        for layer in range(1 if scanned else spec.layers):
            block = self._block(first=layer == 0, name=f"block_{layer}")
            x = block(x, sights[layer in spec.local_layers], dropout.at(layer + 1))
        if scanned:
            x = self._scan_later_blocks(x, sights, dropout)
        return norm(spec, dtype, "final_norm")(x) if spec.modern else x

    @nn.nowrap
    def _block(self, **options: Any) -> nn.Module:
        kind: Any = ModernBlock if self.spec.modern else ClassicBlock
        if self.compute.remat:
            kind = nn.remat(kind)
        return kind(self.spec, self.compute.dtype, **options)

    def _scan_later_blocks(self, x: Array, sights: dict[bool, Sight], dropout: Dropout) -> Array:
        """Runs the blocks after the first as one loop, which compiles faster.

        The weights are stacked here, not stored stacked, so that checkpoints do not depend on it.
        """
        layers = range(1, self.spec.layers)
        weights = [self.variables["params"][f"block_{layer}"] for layer in layers]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
        is_local = jnp.array([layer in self.spec.local_layers for layer in layers])
        block = self._block(first=False, parent=None)

        def run(x: Array, inputs: Any) -> tuple[Any, None]:
            params, layer, local = inputs
            seen = jax.tree.map(lambda a, b: jnp.where(local, a, b), sights[True], sights[False])
            return block.apply({"params": params}, x, seen, dropout.at(layer + 1)), None

        return jax.lax.scan(run, x, (stacked, jnp.array(layers), is_local))[0]
