"""Runge–Kutta steps for dy/dt = f(y, t), and the control of their length (Hairer, Nørsett and Wanner, 1993, II)."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.trees import Numbers

Y = TypeVar("Y")

RK4_TIMES = np.array([0, 0.5, 0.5, 1])
"""The fractions of a step at which `rk4` reads the slope."""

_REACHES, _WEIGHTS = np.array([0.5, 0.5, 1, 1]), np.array([0, 1 / 3, 2 / 3, 1 / 3])

DORMAND_PRINCE = np.array(
    [
        [1 / 5, 0, 0, 0, 0, 0, 0],
        [3 / 40, 9 / 40, 0, 0, 0, 0, 0],
        [44 / 45, -56 / 15, 32 / 9, 0, 0, 0, 0],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729, 0, 0, 0],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656, 0, 0],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84, 0],
    ]
)
"""The fifth-order tableau of Dormand and Prince (1980), for `tableau_step`. Its last slope is that at the end."""

DORMAND_PRINCE_ERROR = np.array([71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40])
"""h times this sum of the slopes is the error of the embedded method, which goes as h⁵."""

SAFETY = 0.85
"""The next step aims below the tolerance by this factor, so that few are rejected."""


def rk4(slope: Callable[[Y, Numbers], Y], y: Y, times: Numbers, h: Numbers, looped: bool = False) -> tuple[Y, Y]:
    """One step of the classical method for a tree of arrays y. Returns the end, and h times the last slope.

    `slope` gets each of the four `times` in turn, which stand for the `RK4_TIMES`. If `looped`, the stages are a loop:
    that compiles `slope` once, and keeps XLA from recomputing each stage wherever a stencil reads it.
    """

    def stage(carry: tuple[Y, Y], parts: tuple[Numbers, ...]) -> tuple[tuple[Y, Y], None]:
        (point, total), (t, reach, weight) = carry, parts
        total = jax.tree.map(lambda total, point, y: total + weight * (point - y), total, point, y)
        point = jax.tree.map(lambda y, k: y + reach * h * k, y, slope(point, t))
        return (point, total), None

    carry, stages = (y, y), (times, _REACHES, _WEIGHTS)
    if looped:
        carry, _ = lax.scan(stage, carry, stages)
    else:
        for parts in zip(*stages, strict=True):
            carry, _ = stage(carry, parts)
    last = jax.tree.map(jnp.subtract, carry[0], y)
    return jax.tree.map(lambda total, last: total + last / 6, carry[1], last), last


def tableau_step(
    tableau: np.ndarray, slope: Callable[[Array, Array], Array], y: Array, t: Array, h: Array
) -> tuple[Array, Array]:
    """One step of an explicit method from y at time t. Returns the end, and the slopes (stages, *y.shape).

    Line k of the tableau leads from the first k + 1 slopes to the next stage, and the last line to the end. The stages
    are a loop, so that `slope` is compiled once.
    """

    def stage(carry: tuple[Array, Array], parts: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
        point, slopes = carry
        k, line, fraction = parts
        slopes = slopes.at[k].set(slope(point, t + fraction * h))
        return (y + h * (line.reshape(-1, *[1] * y.ndim) * slopes).sum(0), slopes), None

    fractions = np.append(0, tableau.sum(1)[:-1])
    stages = jax.tree.map(jnp.asarray, (np.arange(len(tableau)), tableau, fractions))
    return lax.scan(stage, (y, jnp.zeros((len(tableau), *y.shape))), stages)[0]


def equal_steps(left: Array, longest: Array) -> Array:
    """How many equal steps cover the time that is left, if none is longer than `longest` by more than rounding."""
    return jnp.maximum(jnp.ceil(left / longest - 1e-6), 1)


def step_factor(error_ratio: Array, order: float, least: float, most: float, safety: float = SAFETY) -> Array:
    """By how much to multiply a step whose error, which goes as its length to this order, was so many times too large.

    The factor lies between `least` and `most`. An error that is not a number gives the least. Where no step is ever
    rejected, `safety` can be 1.
    """
    factor = safety * jnp.exp(-jnp.log(error_ratio + 1e-30) / order)
    return jnp.where(error_ratio < np.inf, jnp.clip(factor, least, most), least)
