"""Keep a random step of a diffusion within the states' bounds, state by state.

- Where there is noise at the boundary, the state is pushed back by as much as a Brownian bridge across the step
  overshoots it (Lépingle, 1995). That is exact for constant coefficients, and of order one otherwise.
- Where the noise dies at the boundary, a state close to it moves as the square-root process that matches it there, by
  Andersen's (2008) two-moment draw. It cannot cross, and it stays if the drift vanishes too.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc

from zakai.laws.state_space import StateSpace
from zakai.numerics import noise
from zakai.numerics.loops import small_sum, where_rarely

LAYER = 4.0
"""Within so many sds of a step, a boundary is close."""

PSI_SWITCH = 1.5
"""Andersen's ratio of variance to squared mean, above which a draw is exponential rather than a squared normal."""


class FreeStep(NamedTuple):
    """A step that took no notice of the bounds. Each field but `h` is (states,)."""

    start: Array
    end: Array
    h: Array
    var: Array  # of the noise at the start, per unit of time
    increment: Array  # C dW


def clearance(space: StateSpace, x: Array) -> Array:
    """Each state's distance from its nearer boundary, negative beyond it."""
    low, high = np.array(space.low), np.array(space.high)
    return jnp.where(space.bounded, jnp.minimum(x - low, high - x), jnp.inf)


def confine(
    space: StateSpace, free: FreeStep, key: Array, coefficients: Callable[[Array], tuple[Array, Array]] | None
) -> Array:
    """The step's end (states,), corrected for each state's nearer boundary.

    `coefficients` gives the drift and the noise's variance at a state, each (states,). It is None for additive noise.
    """
    x, h = free.start, free.h
    low, high = np.array(space.low), np.array(space.high)
    lower = x - low <= high - x
    inward = jnp.where(lower, 1, -1)
    boundary = jnp.where(space.bounded, jnp.where(lower, low, high), x)
    before = inward * (x - boundary)
    after = inward * (free.end - boundary)

    # The bridge's least distance is (before + after - dip) / 2.
    dip = jnp.sqrt((after - before) ** 2 + 2 * free.var * h * noise.exponential(key, x.shape))
    distance = after + jnp.maximum((dip - before - after) / 2, 0)

    if coefficients is not None:

        def at(distance: Array) -> list[Array]:
            """Each state's inward drift and variance, if it alone were so far from its boundary."""
            own = np.eye(len(x), dtype=bool)[space.bounded]
            drift, var = jax.vmap(coefficients)(jnp.where(own, boundary + inward * distance, x))
            return [small_sum(jnp.where(own, part, 0)) for part in (inward * drift, var)]

        z = inward * free.increment / jnp.sqrt(jnp.where(free.var > 0, free.var, 1) * h)
        distance = where_rarely(*_where_noise_dies(at, boundary, before, h, z), distance)

    return mirrored(jnp.where(space.bounded, boundary + inward * distance, free.end), low, high)


def mirrored(y: Array, low: Array | np.ndarray, high: Array | np.ndarray) -> Array:
    """y, reflected at any boundary that it has passed. If that takes it past the other, it stops there."""
    reflected = jnp.where(y > high, 2 * high - y, jnp.where(y < low, 2 * low - y, y))
    return jnp.clip(reflected, low, high)


def _where_noise_dies(
    at: Callable[[Array], list[Array]], boundary: Array, before: Array, h: Array, z: Array
) -> tuple[Array, Callable[[], Array]]:
    """Which states are close to a boundary that has no noise, and a function that draws their next distance from it."""
    push, var_boundary = at(0 * before)
    push = jnp.where(push * h > 1e-15 * abs(boundary) + 1e-90, push, 0)  # `clamp` reads it a hair inside
    typical = before + push * h / 2
    drift, var_typical = at(typical)
    span = jnp.where(typical > 0, typical, 1)
    absorbed = (typical == 0) & (var_boundary * h < (1e-7 * abs(boundary) + 1e-40) ** 2)
    close = (var_boundary < 1e-6 * var_typical) & (before**2 < LAYER**2 * var_typical * h)
    return absorbed | close, partial(_square_root, before, push, (drift - push) / span, var_typical / span, h, z)


def _square_root(x: Array, push: Array, slope: Array, spread: Array, h: Array, z: Array) -> Array:
    """A draw with the mean and variance of dx = (push + slope x) dt + sqrt(spread x) dW after h, from a normal z.

    Factors that have no units are found in float32, whose special functions are several times faster.
    """
    growth = (slope * h).astype(jnp.float32)
    span = h * jnp.where(abs(growth) < 1e-7, 1, jnp.expm1(growth) / growth)
    grown = x * jnp.maximum(1 + slope * span, 0)
    mean = grown + push * span
    psi = (spread * span * (grown + push * span / 2) / mean**2).astype(jnp.float32)
    z = jnp.minimum(z, 12).astype(jnp.float32)
    rest = jnp.sqrt(jnp.maximum(1 - psi / 2, 0))
    quadratic = (jnp.sqrt(rest) + z * jnp.sqrt(psi / 2 / (1 + rest))) ** 2
    exponential = (psi + 1) / 2 * jnp.maximum(-jnp.log((psi + 1) / 4 * erfc(z / 2**0.5)), 0)
    factor = jnp.where(psi > PSI_SWITCH, exponential, jnp.where(psi > 0, quadratic, 1))
    return jnp.where(psi < jnp.inf, mean * factor, 0)
