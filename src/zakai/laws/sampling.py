"""Samplers that `jax.random` lacks, or runs only in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.special import log_poisson


def rejection(key: Array, shape: tuple[int, ...], propose: Callable[[Array, Array], tuple[Array, Array]]) -> Array:
    """The first draw at each place that is not rejected. `propose` makes (draws, rejected) of two uniform arrays."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, kept, pending = state
        key, fresh = jax.random.split(key)
        draws, rejected = propose(*jax.random.uniform(fresh, (2, *shape)))
        return key, jnp.where(pending, draws, kept), pending & rejected

    return lax.while_loop(lambda state: state[2].any(), attempt, (key, jnp.zeros(shape), jnp.ones(shape, bool)))[1]


def poisson(key: Array, mean: Any, shape: tuple[int, ...]) -> Array:
    """Inversion below a mean of 10, and Hörmann's transformed rejection (PTRS) above."""
    small = ~((mean >= 10) & (mean < jnp.inf))
    rate = jnp.where(small, 10.0, mean)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        margin = 0.5 - abs(u - 0.5)
        k = jnp.floor((2 * a / margin + b) * (u - 0.5) + rate + 0.43)
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b)
        return k, (k < 0) | (jnp.log(height) > log_poisson(jnp.maximum(k, 0), rate))

    first, second = jax.random.split(key)
    cdf = jnp.cumsum(jnp.exp(log_poisson(jnp.arange(50.0), jnp.asarray(mean)[..., None])), -1)
    inverted = (jax.random.uniform(first, (*shape, 1)) > cdf).sum(-1)
    return jnp.where(small, inverted, rejection(second, shape, propose))


def von_mises(key: Array, concentration: Any, shape: tuple[int, ...]) -> Array:
    """Angles about 0, under a uniform envelope or the normal one that 1 - cos x >= 2 (x / pi)^2 gives."""
    peaked = concentration > 0.4

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        z = jax.scipy.special.ndtri(u)
        x = jnp.pi * jnp.where(peaked, z / (2 * jnp.sqrt(concentration)), 2 * u - 1)
        log_ratio = jnp.where(peaked, z**2 / 2, 0.0) - 2 * concentration * jnp.sin(x / 2) ** 2
        return x, (abs(x) > jnp.pi) | (jnp.log(v) > log_ratio)

    return rejection(key, shape, propose)
