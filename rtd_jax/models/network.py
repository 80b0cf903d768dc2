"""A whole network of any family: embeddings, an encoder and a head."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rtd_jax.data.batch import Batch
from rtd_jax.models.heads import LM_HEADS, LMHead, LMHeadInputs
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.nn.attention.mask import piece_starts
from rtd_jax.nn.layers import ComputeOptions, gather, initializer
from rtd_jax.nn.randomness import Dropout


class Embeddings(nn.Module):
    """The tables and their norm: the part that a generator and a discriminator can share."""

    spec: NetworkSpec
    # Under GDES, these tables are residuals that start at zero, over those of another network.
    base: Callable[[], "Embeddings"] | None = None

    def setup(self) -> None:
        sizes = self.spec.table_sizes()
        self.tables = {name: self._table(name, rows) for name, rows in sizes.items()}
        self.norm = self.spec.norm(jnp.float32, "norm")

    @nn.nowrap
    def _table(self, name: str, rows: int) -> Array:
        shape = (rows, self.spec.embedding_width)
        if self.base is None:
            return self.param(name, initializer, shape)
        residual = self.param(name, nn.initializers.zeros, shape)
        return jax.lax.stop_gradient(self.base().tables[name]) + residual

    def __call__(self, tokens: Array, segments: Array, types: Array) -> Array:
        """[B, T] each -> [B, T, E]."""
        return self.norm(self.spec.embed(self.tables, Batch(tokens, segments, types)))


class Network(nn.Module):
    """It takes `tokens`, [B, T], and these optional arguments:

    - `segments`, [B, T]: 0 on padding, and 1, 2, ... on a row's pieces. An attention mask will do.
    - `types`, [B, T]: token types.
    - `dropout_key`: one PRNG key, or one for each row. Without it, dropout is off.
    """

    spec: NetworkSpec
    compute: ComputeOptions = ComputeOptions()
    # Parts that belong to another module. They are functions, which keep their owner alive: Flax
    # would take a module whose owner has been collected, as in `model.bind(variables).generator`,
    # for one of this network's own.
    shared_embeddings: Callable[[], Embeddings] | None = None
    shared_encoder: Callable[[], nn.Module] | None = None

    def setup(self) -> None:
        spec, embeddings, encoder = self.spec, self.shared_embeddings, self.shared_encoder
        self.embeddings = embeddings() if embeddings else Embeddings(spec)
        self.encoder = encoder() if encoder else spec.encoder(self.compute)
        if spec.head != "none":
            self.head = LMHead(spec) if spec.head in LM_HEADS else spec.head_module()

    def __call__(
        self,
        tokens: Array,
        segments: Array | None = None,
        types: Array | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        """The head's logits. A result for a whole piece stands at the piece's first token."""
        segments = jnp.ones_like(tokens) if segments is None else segments
        hidden = self.encode(tokens, segments, types, dropout_key)
        if self.spec.head == "none":
            return hidden
        if self.spec.head in LM_HEADS:
            return self.guess(hidden).logits()[..., : self.spec.vocab_size]
        return self.head(hidden, segments, Dropout.from_key(dropout_key, len(tokens)).at(1))

    def of_pieces(self, batch: Batch, slots: int, dropout_key: Array | None = None) -> Array:
        """Only the results for whole pieces, [B, slots, C], in rows that hold so many at most."""
        hidden = self.encode(batch.tokens, batch.segments, batch.types, dropout_key)
        starts = piece_starts(batch.segments, slots)
        if self.spec.head == "none":
            return gather(hidden, starts)
        dropout = Dropout.from_key(dropout_key, len(hidden)).at(1)
        return self.head(hidden, batch.segments, dropout, starts)

    def encode(
        self,
        tokens: Array,
        segments: Array | None = None,
        types: Array | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        """The last hidden states, [B, T, D]."""
        segments = jnp.ones_like(tokens) if segments is None else segments
        types = jnp.zeros_like(tokens) if types is None else types
        dropout = Dropout.from_key(dropout_key, len(tokens)).at(0)
        return self._read(self.embeddings(tokens, segments, types), segments, dropout)

    def guess(self, hidden: Array) -> LMHeadInputs:
        """A language model's logits for some hidden states, not yet multiplied out."""
        return self.head(hidden, self.embeddings.tables["tokens"])

    @nn.nowrap
    def _read(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        return self.encoder(x, segments, dropout)
