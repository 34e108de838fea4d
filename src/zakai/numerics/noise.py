"""Random numbers for clouds of points, from a hash of counters and a JAX key.

Noise is most of the cost of a particle's step. These take three quarters of the time of the fastest generator in
`jax.random`, and half as long to compile. They have the 24 bits of a float32, which does a cloud no harm.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.xla import symmetric_draw_once


def fold(key: Array, count: Any) -> Array:
    """An independent key for each count."""
    words = jax.random.key_data(key)
    words = _mix(_mix(words[::-1] + jnp.asarray(count).astype(jnp.uint32)) ^ words)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def split(key: Array, count: int) -> list[Array]:
    return [fold(key, k) for k in range(count)]


def each(key: Array, count: int) -> Array:
    """A key for each of so many points, of the kind from which a law's own sampler draws fastest."""
    return jax.random.wrap_key_data(_bits(key, (count, 1)), impl="philox2x32")


def uniform(key: Array, shape: tuple[int, ...] = ()) -> Array:
    """In float32, and never 0 or 1."""
    return (_bits(key, shape) >> 8 | 1).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def exponential(key: Array, shape: tuple[int, ...]) -> Array:
    return -jnp.log(uniform(key, shape)).astype(float)


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    def draw(key: Array) -> Array:
        return 2**0.5 * lax.erf_inv(2 * uniform(key, shape) - 1)

    return symmetric_draw_once(draw, key).astype(float)


def _bits(key: Array, shape: tuple[int, ...]) -> Array:
    words = jax.random.key_data(key)
    return _mix(_mix(lax.iota(jnp.uint32, math.prod(shape)) ^ words[0]) + words[-1]).reshape(shape)


def _mix(x: Array) -> Array:
    """The finaliser of MurmurHash3: a bijection of 32 bits, each of which flips about half of the others."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
