"""Output layers, each as transformers has it for the network's family. Logits are float32."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rtd_jax.nn.layers import Dense, dense, gelu, initializer, norm
from rtd_jax.nn.randomness import Dropout
from rtd_jax.nn.sight import same_piece
from rtd_jax.specs import NetworkSpec


class Guesses(NamedTuple):
    """Logits over the vocabulary, not yet multiplied out, since they are large."""

    states: Array  # [B, K, E]
    table: Array  # [V, E]
    bias: Array  # [V]; minus infinity on the rows that alignment added

    def logits(self) -> Array:
        """[B, K, V]."""
        flat = self.states.reshape(-1, self.states.shape[-1])
        logits = jnp.einsum("ke,ve->kv", flat, self.table, preferred_element_type=jnp.float32)
        return (logits + self.bias).reshape(*self.states.shape[:-1], -1)


def _without_spare_rows(spec: NetworkSpec, bias: Array) -> Array:
    return jnp.where(jnp.arange(spec.table_rows) < spec.vocab_size, bias, -jnp.inf)


def uniform_guesses(spec: NetworkSpec, slots: tuple[int, ...]) -> Guesses:
    """The same logit for every token."""
    table = jnp.zeros((spec.table_rows, 1))
    return Guesses(jnp.zeros((*slots, 1)), table, _without_spare_rows(spec, table[:, 0]))


class VocabularyHead(nn.Module):
    """Guesses tokens, through the token table or through a linear layer of its own."""

    spec: NetworkSpec

    @nn.compact
    def __call__(self, x: Array, table: Array) -> Guesses:
        spec = self.spec
        if spec.head == "linear_mlm":
            table = self.param("table", initializer, (spec.table_rows, spec.width))
        else:
            x = norm(spec, x.dtype, "norm")(gelu(dense(spec, spec.embedding_width, "dense")(x)))
        bias = self.param("bias", nn.initializers.zeros, (spec.table_rows,))
        return Guesses(x, table.astype(x.dtype), _without_spare_rows(spec, bias))


class DetectionHead(nn.Module):
    """[B, T, D] -> [B, T]. A positive logit means replaced."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = gelu(Dense(x.shape[-1], name="dense")(x))
        return Dense(1, name="output")(x.astype(jnp.float32))[..., 0]


class TaskHead(nn.Module):
    """[B, T, D] -> [B, T, C]. A result for a whole piece stands at the piece's first token."""

    spec: NetworkSpec

    @nn.compact
    def __call__(self, x: Array, segments: Array, dropout: Dropout) -> Array:
        spec = self.spec
        whole_piece = spec.head in ("classification", "regression")
        if spec.modern:
            if whole_piece and spec.pooling == "mean":
                members = same_piece(segments)
                x = (members / members.sum(-1, keepdims=True) @ x).astype(x.dtype)
            x = norm(spec, x.dtype, "norm")(gelu(dense(spec, spec.width, "dense")(x)))
        elif whole_piece and spec.family == "bert":
            x = jnp.tanh(dense(spec, spec.width, "dense")(x))
        elif whole_piece:
            x = gelu(dense(spec, spec.width, "dense")(dropout.at(0)(x, spec.dropout)))
        if spec.head != "qa":
            x = dropout.at(1)(x, spec.dropout)
        outputs = {"regression": 1, "qa": 2}.get(spec.head, len(spec.labels))
        return Dense(outputs, name="output")(x.astype(jnp.float32))
