"""Random numbers for many points at once, from JAX's Philox generator (Salmon, Moraes, Dror and Shaw, 2011).

Noise is most of the cost of a particle's step. On a CPU, Philox takes a fraction of the time of JAX's default
generator, and float32 functions a fraction of that of float64 ones. So every function here reads its key as a Philox
key, whatever its kind, and draws have seven digits, which does a Monte Carlo estimate no harm. As in JAX, a key should
serve only one call.

`jax.random.normal` in float32 never passes 5.4 sds, which one draw in 15 million should. The normals here are Box and
Muller's (1958), √(-2 log u) (cos θ, sin θ). Their u has 40 bits, so they reach 7.5 sds, which one in 2e13 should pass.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from zakai.numerics.xla import computed_once

_PHILOX = {1: "philox2x32", 2: "philox4x32"}
"""The generator for a key of so many 32-bit words."""

_QUARTER_TURNS = np.array([[0], [2**30]], np.uint32)
"""Added to an angle whose whole turn is 2³², these make its cosine a cosine and a sine."""


def fold(key: Array, count: ArrayLike) -> Array:
    """An independent key for each count, of the same kind as this one."""
    return _like(key, jax.random.fold_in(_philox(key), jnp.asarray(count).astype(jnp.uint32)))


def split(key: Array, count: int) -> list[Array]:
    """So many independent keys, of the same kind as this one."""
    return list(_like(key, jax.random.split(_philox(key), count)))


def each(key: Array, count: int) -> Array:
    """A key for each of so many points, (count,), of the kind from which a law's own sampler draws fastest."""
    return jax.random.wrap_key_data(_bits(key, (count, 1)), impl=_PHILOX[1])


def uniform(key: Array, shape: tuple[int, ...] = ()) -> Array:
    """Uniform draws in float32, which are never 0 or 1."""
    odd = _bits(key, shape) >> 8 | 1
    return odd.astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def signs(key: Array, count: int) -> Array:
    """So many independent draws of ±1, in float32. One word of the generator gives 32 of them."""
    words = _bits(key, (-(-count // 32),))
    bits = (words[:, None] >> np.arange(min(count, 32), dtype=np.uint32)).ravel()[:count] & 1
    return jnp.where(bits == 1, np.float32(1), np.float32(-1))


def exponential(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws of mean one, which reach 22.9."""
    return -jnp.log((_bits(key, shape).astype(jnp.float32) + 0.5) * 2.0**-32).astype(float)


def normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Standard normal draws, which reach 7.5 sds."""
    size = math.prod(shape)
    high, low = computed_once(lambda: _word_pairs(key, -(-size // 2)))
    pairs = computed_once(lambda: box_muller(high, low))
    return pairs.ravel()[:size].reshape(shape).astype(float)


def box_muller(high: Array, low: Array) -> Array:
    """Two independent float32 normals, (2, n), from each pair of uniform 32-bit words, (n,).

    The top 24 bits of `low` give θ. The bits of `high`, followed by the last 8 of `low`, give u.
    """
    fraction = ((low & 255).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-8
    u = (high.astype(jnp.float32) + fraction) * 2.0**-32
    turns = (low + _QUARTER_TURNS).astype(jnp.int32) >> 8
    theta = (turns.astype(jnp.float32) + 0.5) * (2 * np.pi * 2.0**-24)
    return jnp.sqrt(-2 * jnp.log(u)) * _sine(np.pi / 2 - abs(theta))


def _sine(angle: Array) -> Array:
    """By Taylor's series, which is exact in float32 up to π/2. XLA's own sine would triple the cost of a draw."""
    series = jnp.zeros_like(angle)
    for power in range(11, 0, -2):
        series = 1 / math.factorial(power) - series * angle**2
    return angle * series


def _word_pairs(key: Array, count: int) -> tuple[Array, Array]:
    """Two arrays of so many random words. A folded key is two words of one pass, where `bits` would give one."""
    wide = jax.random.wrap_key_data(jnp.resize(jax.random.key_data(key), (2,)), impl=_PHILOX[2])
    words = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(wide, lax.iota(jnp.uint32, count)))
    return words[:, 0], words[:, 1]


def _bits(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.bits(_philox(key), shape, jnp.uint32)


def _philox(key: Array) -> Array:
    words = jax.random.key_data(key)
    return jax.random.wrap_key_data(words, impl=_PHILOX[len(words)])


def _like(key: Array, keys: Array) -> Array:
    """A loop that carries a key needs the same kind back."""
    return jax.random.wrap_key_data(jax.random.key_data(keys), impl=jax.random.key_impl(key))
