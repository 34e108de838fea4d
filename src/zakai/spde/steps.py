"""One time step of dc = (−λ c + N(c, t)) dt + noise. The linear part and its noise are exact, at any step.

With z = −λh, the exponential integrators are written in φ₀ = exp z and φ_{j+1} = (φ_j − 1/j!) / z.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.matrices import EPS
from zakai.numerics.xla import barrier
from zakai.spde.dynamics import Dynamics, scaled

MOST_ITERATIONS, SETTLED = 100, 1e-12

_NODES = 0.5 + np.array([-1, 1]) * 3**0.5 / 6
_GAUSS = 0.25 + np.array([[0, -1], [1, 0]]) * 3**0.5 / 6


def phis(z: Array) -> tuple[Array, Array, Array, Array]:
    """φ₀ to φ₃ at z <= 0. Near 0 the recurrence cancels, so there it is run backwards from the series of φ₃."""
    near = z > -0.5
    small, inverse = jnp.where(near, z, 0.0), 1 / jnp.where(near, 1.0, z)
    series: Any = 0.0
    for j in range(14, 2, -1):
        series = series * small + 1 / math.factorial(j)
    zeroth = jnp.exp(z)
    first = jnp.where(near, 1 + small * (0.5 + small * series), (zeroth - 1) * inverse)
    second = jnp.where(near, 0.5 + small * series, (first - 1) * inverse)
    return zeroth, first, second, jnp.where(near, series, (second - 0.5) * inverse)


def weights(dynamics: Dynamics, h: Array) -> tuple[Array, ...]:
    """What `smooth_step` needs for a step of this length."""
    if dynamics.conservative:
        return ()
    (E, one, two, three), (half_E, half_one, half_two, _) = (phis(-share * h * dynamics.decay) for share in (1, 0.5))
    return barrier((E, h * one, h * two, h * three, half_E, h / 2 * half_one, h * half_two))


def smooth_step(dynamics: Dynamics, c: Array, t: Array, h: Array, weights: tuple[Array, ...]) -> Array:
    """Without noise: Krogstad's exponential Runge–Kutta method, of order four (Krogstad, 2005)."""
    if dynamics.conservative:
        return _gauss_step(dynamics, c, t, h)
    E, one, two, three, half_E, half_one, half_two = weights
    start, end = _ends(t, h)
    N1 = dynamics.explicit(c, start)
    a = scaled(half_E, c) + scaled(half_one, N1)
    D2 = dynamics.explicit(a, t + h / 2) - N1
    D3 = dynamics.explicit(a + scaled(half_two, D2), t + h / 2) - N1
    euler = scaled(E, c) + scaled(one, N1)
    D4 = dynamics.explicit(euler + scaled(2 * two, D3), end) - N1
    return euler + scaled(2 * two - 4 * three, D2 + D3) + scaled(4 * three - two, D4)


def _gauss_step(dynamics: Dynamics, c: Array, t: Array, h: Array) -> Array:
    """For λ = 0: Gauss–Legendre collocation of order four, which keeps every quadratic invariant.

    Its stages are iterated to rounding. The result is NaN if the step is too long for that.
    """

    def iterate(last: Any) -> Any:
        slopes, change, _, count = last
        stages = jnp.stack([c + scaled(h * a, slopes[0]) + scaled(h * b, slopes[1]) for a, b in _GAUSS])
        fresh = jax.vmap(dynamics.explicit)(stages, t + h * _NODES)
        return fresh, h * size(fresh - slopes), change, count + 1

    def unsettled(last: Any) -> Array:
        _, change, before, count = last
        stalled = (change > before / 1.5) & (change <= SETTLED * scale)  # the more modes, the more rounding
        return (change > 8 * EPS * scale) & ~stalled & (count < MOST_ITERATIONS)

    scale, still = size(c), jnp.zeros((2, *c.shape), c.dtype)
    slopes, change, *_ = lax.while_loop(unsettled, iterate, (still, jnp.inf, jnp.inf, 0))
    return c + scaled(jnp.where(change <= SETTLED * scale, h / 2, jnp.nan), slopes[0] + slopes[1])


def spread(dynamics: Dynamics, h: Array) -> Array:
    """The sd of the integral of exp(−λ(h − s)) dβ(s) over a step."""
    return jnp.sqrt(h * phis(-2 * h * dynamics.decay)[1])


def noisy_step(dynamics: Dynamics, c: Array, t: Array, h: Array, W: Array) -> tuple[Array, Array, Array | None]:
    """Exponential Heun. `W` is a draw of the noise's coefficients over a unit of time.

    Returns the new coefficients, the corrector's share of them, and C(u) if the noise is multiplicative. C is read
    where the drift alone leads in half a step: that is known at the start, as Itô's integral asks.
    """
    E, one, two, _ = phis(-h * dynamics.decay)
    E, one, two, sd = barrier((E, h * one, h * two, spread(dynamics, h)))
    start, end = _ends(t, h)
    N, C = dynamics.explicit(c, start), None
    if dynamics.multiplier is not None:
        half_E, half_one, *_ = barrier(phis(-h / 2 * dynamics.decay))
        C = dynamics.loading(scaled(half_E, c) + scaled(h / 2 * half_one, N), t + h / 2)
        W = scaled(dynamics.writes, dynamics.space.from_fine(C * dynamics.space.to_fine(W)))
    guess = scaled(E, c) + scaled(one, N) + scaled(sd, W)
    correction = scaled(two, dynamics.explicit(guess, end) - N)
    return guess + correction, correction, C


def _ends(t: Array, h: Array) -> tuple[Array, Array]:
    """A hair inside the step, since a term may jump at either end."""
    hair = jnp.minimum(1e-10 * h + 8 * EPS * abs(t), h / 2)
    return t + hair, t + h - hair


def size(c: Array) -> Array:
    """A norm that squares nothing, and so neither overflows nor underflows."""
    return (abs(c.real) + abs(c.imag)).sum()
