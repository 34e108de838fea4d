"""What the genealogy of the particles says: the errors of their moments, and their weights given later rows.

Relatives lie side by side, so blocks of neighbours are nearly independent, and their spread gives a standard error.

A particle's smoothed weight is that of its descendants (Kitagawa, 1996). Far enough back these have few ancestors. So a
second, younger set of descendants is followed too, and takes over when the two agree: the filter has then forgotten
what lay between.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws.state_space import StateSpace, moments
from zakai.numerics.resampling import block_sums

AGREEMENT = 3
"""Two smoothed means agree if they are within so many standard errors."""

THINNED = 12
"""The young weights are compared once their effective sample size has fallen by this factor, and so have had time to
forget where they began."""


def summary(x: Array, weights: Array, count: int, space: StateSpace) -> tuple[Array, Array, Array]:
    """Means and sds of particles (states, n), and the largest of their standard errors in sds, from `count` blocks."""
    if space.periodic.any():
        mean, sd = moments(jnp.where(weights > 0, x, 0).T, weights, space)
        _, _, error = _about(jnp.nan_to_num(mean, posinf=0), x, weights, count, space)
        return mean, sd, error
    # Measured from a heavy particle, so that one pass loses no accuracy and a law with no spread has none.
    some = slice(None, None, max(len(weights) // 64, 1))
    origin = jnp.nan_to_num(x[:, some][:, weights[some].argmax()], posinf=0, neginf=0)
    return _about(origin, x, weights, count, space)


def _about(origin: Array, x: Array, weights: Array, count: int, space: StateSpace) -> tuple[Array, Array, Array]:
    """`summary`, from the particles' offsets from this state."""
    offsets = space.wrap(x.T - origin).T
    shares, first, second = (block_sums(weights, a, count) for a in (None, offsets, offsets**2))
    shift = first.sum(1, keepdims=True)
    centred_first = first - shift * shares
    centred_second = second - shift * (2 * first - shift * shares)
    var = jnp.maximum(centred_second.sum(1), 0)
    unit = jnp.where(var > 0, var, 1)
    var_of_mean = (centred_first**2).sum(1) / unit
    var_of_var = (((centred_second - var[:, None] * shares) / unit[:, None]) ** 2).sum(1)
    error = jnp.sqrt(jnp.maximum(var_of_mean, var_of_var / 4).max() * count / (count - 1))
    return origin + shift[:, 0], jnp.sqrt(var), error


def renewed(smoothed: Array, x: Array, filtered: Array, untwisted: Array, enough: Array, space: StateSpace) -> Array:
    """The old and the young smoothed weights, (2, n), at a step. Where there are none yet, the filter's begin them.

    The old ones stay while their effective sample size is `enough`, or the `filtered` weights are not `untwisted`.
    """
    count = len(filtered)
    smoothed = jnp.where(smoothed.any(), smoothed, filtered)
    old_ess, young_ess = 1 / (smoothed**2).sum(1)

    def compare() -> Array:
        old, young = smoothed
        old_mean, _, error = summary(x, old, min(16, count), space)
        young_mean, sd, _ = summary(x, young, min(16, count), space)
        agree = (abs(space.wrap(old_mean - young_mean)) <= AGREEMENT * jnp.maximum(error, old_ess**-0.5) * sd).all()
        return jnp.where(agree, jnp.stack([young, filtered]), smoothed)

    due = untwisted & (old_ess < enough) & (young_ess < np.maximum(count / THINNED, min(count / 4, 30)))
    return lax.cond(due, compare, lambda: smoothed)
