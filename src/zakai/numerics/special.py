"""Special functions that keep their relative accuracy at huge counts and in far tails, with finite gradients.

Densities use the saddle-point form, in which every term is as small as the result: k! = k^k e^-k exp(stirling(k)).
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LOG_2PI = float(np.log(2 * np.pi))

# The trapezoid rule on s = exp(t - e^-t), for integrands on (0, inf) that decay on any scale from 1 to 1e6.
_T = np.arange(-30, 146) / 8
_NODES = np.exp(_T - np.exp(-_T))
_WEIGHTS = _NODES * (1 + np.exp(-_T)) / 8


def safe_log(x: Any) -> Array:
    """log x, but 0 at x = 0: for a term that is masked or multiplied by zero there."""
    return jnp.log(jnp.where(x == 0, 1.0, x))


def stirling(k: Any) -> Array:
    """log k! - k log k + k, for real k >= 0."""
    large = k > 20
    big, small = jnp.where(large, k, 20.0), jnp.where(large, 20.0, k)
    r = 1 / big
    series = r * _horner(r * r, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188])
    return jnp.where(
        large, (LOG_2PI + jnp.log(big)) / 2 + series, lax.lgamma(small + 1) - small * safe_log(small) + small
    )


def deviance(k: Any, mean: Any, log_mean: Any) -> Array:
    """k log(k / mean) + mean - k, for k, mean >= 0. `log_mean` is finite, and ignored where mean is 0.

    Near k = mean the terms cancel, so a series takes over: that needs no logarithm of a mix of k and mean.
    """
    excess = mean - k
    near = abs(excess) < 0.01 * k
    v = jnp.where(near, excess, 0.0) * (1 / jnp.where(k == 0, 1.0, k))
    series = excess * v * _horner(v, [(-1) ** n / n for n in range(2, 10)])
    direct = k * (safe_log(k) - log_mean) + excess
    return jnp.where((mean == 0) & (k > 0), jnp.inf, jnp.where(near, series, direct))


def log_poisson(k: Any, mean: Any) -> Array:
    """log(mean^k e^-mean / k!), for real k >= 0."""
    return -stirling(k) - deviance(k, mean, safe_log(mean))


def log_binomial(a: Any, b: Any, p: Any, q: Any) -> Array:
    """log((a + b)! / (a! b!) p^a q^b), for real a, b >= 0. The caller gives q = 1 - p, as exactly as it can."""
    n = a + b
    constant = stirling(n) - stirling(a) - stirling(b)
    return constant - deviance(a, n * p, safe_log(n) + safe_log(p)) - deviance(b, n * q, safe_log(n) + safe_log(q))


def log_student(df: Any, dim: Any, squared: Any) -> Array:
    """The log-density of the standard Student law in `dim` dimensions, at a squared distance from its centre."""
    z, h = df / 2, dim / 2
    constant = stirling(z + h) - stirling(z) + (z + h - 1) * jnp.log1p(h / z) - h * (1 + LOG_2PI)
    return constant - (z + h) * jnp.log1p(squared * (1 / df))


def both_tails(log_tail: Any, lower: Any) -> tuple[Array, Array]:
    """The logs of the lower and upper tails, from the one that is not close to 1."""
    rest = jnp.log1p(-jnp.exp(log_tail))
    return jnp.where(lower, log_tail, rest), jnp.where(lower, rest, log_tail)


def gamma_tails(a: Any, x: Any) -> tuple[Array, Array]:
    """The logs of the regularised incomplete gamma functions P(a, x) and Q(a, x), for a, x > 0.

    The tail is the density of log X at log x times an integral of order one, taken by a fixed rule. Unlike a continued
    fraction, that costs the same at any a, cannot underflow, and has derivatives in every argument.
    """
    a, x = jnp.broadcast_arrays(a, x)
    lower = x < a + 1
    width = lax.stop_gradient(1 / (abs(x - a) + jnp.sqrt(x)))
    s = jnp.minimum(jnp.where(lower, -width, width)[..., None] * _NODES, 30.0)
    integral = jnp.exp(a[..., None] * s - x[..., None] * jnp.expm1(s)) @ _WEIGHTS
    return both_tails(log_poisson(a, x) + jnp.log(a) + jnp.log(width * integral), lower)


def beta_tails(a: Any, b: Any, x: Any, y: Any) -> tuple[Array, Array]:
    """The logs of the regularised incomplete beta function I_x(a, b) and of its complement, for y = 1 - x in (0, 1).

    As `gamma_tails`, with the density of logit X.
    """
    lower = x * (b + 1) < y * (a + 1)
    a, b, x, y = (jnp.where(lower, u, v)[..., None] for u, v in ((a, b), (b, a), (x, y), (y, x)))
    width = lax.stop_gradient(1 / (abs(a * y - b * x) + jnp.sqrt((a + b) * x * y)))
    s = width * _NODES
    # Two forms of one exponent: each is free of cancellation where its own factor, x or y, is the smaller.
    by_y = (y < x) & (s < 30)
    change = jnp.log1p(jnp.where(by_y, y, x) * jnp.expm1(jnp.where(by_y, s, -s)))
    integral = jnp.exp(jnp.where(by_y, b, -a) * s - (a + b) * change) @ _WEIGHTS
    density = log_binomial(a, b, x, y) + jnp.log(a * b / (a + b))
    return both_tails(density[..., 0] + jnp.log(width[..., 0] * integral), lower)


def _horner(x: Any, coefficients: list[float]) -> Any:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
