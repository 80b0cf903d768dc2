"""Random draws that depend on a row's own key, and so not on how rows are spread over devices."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


def as_typed(key: Array) -> Array:
    """Accepts the raw arrays of `jax.random.PRNGKey` as well as `jax.random.key`."""
    return key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)


def split(keys: Array, count: int) -> Array:
    """Splits every key: [...] -> [count, ...]."""
    keys = as_typed(keys)
    parts = jax.vmap(lambda key: jax.random.split(key, count), out_axes=1)(keys.reshape(-1))
    return parts.reshape(count, *keys.shape)


def uniform(keys: Array, shape: tuple[int, ...]) -> Array:
    """Draws from [0, 1). `keys` is one key, or has the leading axes of `shape`."""
    keys = as_typed(keys)
    draws = jax.vmap(lambda key: jax.random.uniform(key, shape[keys.ndim :]))(keys.reshape(-1))
    return draws.reshape(shape)


def _mix(value: Array, first: Array, second: Array) -> Array:
    """A keyed 32-bit hash: three rounds of multiplying by an odd number and folding."""
    value = (value ^ first) * jnp.uint32(0x9E3779B1)
    value = (value ^ (value >> 16) ^ second) * jnp.uint32(0x7FEB352D)
    return (value ^ (value >> 15)) * jnp.uint32(0x846CA68B)


def keeps(index: Array, first: Array, second: Array, rate: float) -> Array:
    """Whether dropout keeps the element at a flat `index` of the row with these two seeds."""
    return _mix(index, first, second) >= jnp.uint32(min(round(rate * 2**32), 2**32 - 1))


class Dropout(NamedTuple):
    """The source of dropout masks for one place in a network.

    A mask bit is a short hash of the row's seed and the element's index. It fuses into its
    neighbours, whereas `jax.random.bernoulli` costs more on a CPU than the layers around it.
    """

    seeds: Array | None  # [B, 2] uint32; None turns dropout off

    @classmethod
    def from_key(cls, key: Array | None, rows: int) -> "Dropout":
        """`key` is one key, one key for each row, or None."""
        if key is None:
            return cls(None)
        key = as_typed(key)
        keys = key if key.ndim else jax.random.split(key, rows)
        return cls(jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(keys))

    def at(self, place: int | Array) -> "Dropout":
        """An independent source for the numbered place below this one."""
        if self.seeds is None:
            return self
        words = 2 * jnp.asarray(place, jnp.uint32) + jnp.arange(2, dtype=jnp.uint32)
        mixed = _mix(words, self.seeds[:, :1], self.seeds[:, 1:])
        return Dropout(mixed ^ (mixed >> 16))

    def __call__(self, x: Array, rate: float) -> Array:
        """Zeroes a share `rate` of `x`, [B, ...], and scales up the rest."""
        if self.seeds is None or rate == 0:
            return x
        index = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32).reshape(x.shape[1:])
        first, second = self.seeds.T.reshape(2, -1, *[1] * index.ndim)
        return jnp.where(keeps(index, first, second, rate), x * (1 / (1 - rate)), 0)
