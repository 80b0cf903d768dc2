"""The output layers that families have in common. Logits are float32."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rtd_jax.hub.tensors import Links, dense_links
from rtd_jax.models.spec import NetworkSpec
from rtd_jax.nn.layers import Dense, gather, gelu, initializer
from rtd_jax.nn.randomness import Dropout

LM_HEADS = ("mlm", "linear_mlm", "cloze")


class LMHeadInputs(NamedTuple):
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


def uniform_logits(spec: NetworkSpec, slots: tuple[int, ...]) -> LMHeadInputs:
    """The same logit for every token."""
    table = jnp.zeros((spec.table_rows, 1))
    return LMHeadInputs(jnp.zeros((*slots, 1)), table, _without_spare_rows(spec, table[:, 0]))


class LMHead(nn.Module):
    """Guesses tokens, through the token table or through a linear layer of its own."""

    spec: NetworkSpec

    @nn.compact
    def __call__(self, x: Array, table: Array) -> LMHeadInputs:
        spec = self.spec
        if spec.head == "linear_mlm":
            table = self.param("table", initializer, (spec.table_rows, spec.width))
        else:
            x = spec.norm(x.dtype, "norm")(gelu(spec.dense(spec.embedding_width, "dense")(x)))
        bias = self.param("bias", nn.initializers.zeros, (spec.table_rows,))
        return LMHeadInputs(x, table.astype(x.dtype), _without_spare_rows(spec, bias))


class DetectionHead(nn.Module):
    """[B, T, D] -> [B, T]. A positive logit means replaced."""

    @nn.compact
    def __call__(self, x: Array, segments: Array | None, dropout: Dropout) -> Array:
        x = gelu(Dense(x.shape[-1], name="dense")(x))
        return Dense(1, name="output")(x.astype(jnp.float32))[..., 0]


def task_logits(spec: NetworkSpec, x: Array, dropout: Dropout, positions: Array | None) -> Array:
    """The end of every task head: [B, T, D] -> [B, T, C], or [B, K, C] at some `positions`."""
    if spec.head != "question_answering":
        x = dropout.at(1)(x, spec.dropout)
    if positions is not None:
        x = gather(x, positions)
    return Dense(spec.outputs, name="output")(x.astype(jnp.float32))


def spare_detection_links(width: int) -> Links:
    """Where no class has an RTD head, a discriminator leaves as a body with these to spare."""
    yield from dense_links("head/dense", "rtd_head.dense", width, width)
    yield from dense_links("head/output", "rtd_head.output", width, 1)
