"""Carry many points along an ODE, each with steps as short as its own stiffness needs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.autodiff import until
from zakai.numerics.runge_kutta import RK4_TIMES, rk4

MOST_STEPS = 1024
"""A point that needs more has stalled."""

_UNDEFINED, _ESCAPED = 1, 2
"""Why a point failed. It is 0 if it has not."""


class Flowed(NamedTuple):
    """Points that did not arrive stay where they began."""

    x: Array  # (n, dim)
    undefined: Array  # the velocity was NaN on the way
    escaped: Array  # bound for infinity
    stalled: Array  # ran out of steps, or escaped

    @classmethod
    def to(cls, x: Array, undefined: Array | bool = False) -> "Flowed":
        """The outcome of a plain map."""
        nowhere = jnp.zeros(len(x), bool)
        return cls(x, nowhere | undefined, nowhere, nowhere)


def rate_of(slope: Array) -> Array:
    """The size of a Jacobian's eigenvalues, from its cycles, which no change of units alters."""
    dim = len(slope)
    squares = sum(abs(slope[i, j] * slope[j, i]) for i in range(dim) for j in range(i + 1))
    if dim < 3:
        return jnp.sqrt(squares)
    cubes = abs(slope[0, 1] * slope[1, 2] * slope[2, 0]) + abs(slope[1, 0] * slope[2, 1] * slope[0, 2])
    return jnp.maximum(jnp.sqrt(squares), jnp.exp(jnp.log(cubes) / 3))


def flow(velocity: Callable[[Array, Array], Array], x: Array, start: Array, length: Array, stride: Array) -> Flowed:
    """Classical Runge–Kutta for points x (n, dim) from `start` for `length`, with rate × step at most `stride`.

    `velocity` takes one point and a time.
    """
    # The velocity may jump in time at either end.
    inset = jnp.minimum(4e-16 * (abs(start) + length), length / 2)

    def f(x: Array, s: Array) -> Array:
        return velocity(x, start + jnp.clip(s, inset, length - inset))

    def advance(x: Array, done: Array) -> tuple[Array, Array]:
        rate = rate_of(lax.stop_gradient(jax.jacfwd(f)(x, done)))
        # Near a root such as sqrt(x) the rate has no bound, yet the point hardly moves.
        allowed = jnp.maximum(jnp.where(rate > 0, stride / rate, jnp.inf), 1e-14 * length)
        last = allowed >= length - done
        h = jnp.where(last, length - done, allowed)
        return rk4(f, x, done + RK4_TIMES * h, h)[0], jnp.where(last, length, done + h)

    far = lax.stop_gradient(1e9 * (abs(x).max(0) + 1e-100))[:, None]

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        here, done, failed = state
        there, reached = jax.vmap(advance, (1, 0), (1, 0))(here, done)
        runaway = (abs(there) > far).any(0) & (reached - done < 1e-9 * length) & (reached < length)
        cause = jnp.where(jnp.isinf(there).any(0) | runaway, _ESCAPED, jnp.isnan(there).any(0))
        failed = jnp.where(failed > 0, failed, cause)
        return jnp.where(failed > 0, here, there), jnp.where(failed > 0, length, reached), failed

    state = x.T, jnp.zeros(len(x)), jnp.zeros(len(x), int)
    there, done, failed = until(lambda state: state[1].min() >= length, step, state, MOST_STEPS)
    stalled = (done < length) | (failed == _ESCAPED)
    x = jnp.where((stalled | (failed > 0))[:, None], x, there.T)
    return Flowed(x, failed == _UNDEFINED, failed == _ESCAPED, stalled)
