"""What the family tree of particles says: the errors of their moments, and their weights given later rows.

Relatives lie side by side, so blocks of neighbours are nearly independent, and their spread gives a standard error.

A particle's smoothed weight is that of its descendants. Far enough back these have few ancestors. So a second, younger
set of descendants is followed too, and takes over when the two agree: the filter has then forgotten what lay between.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws.state_space import StateSpace, moments
from zakai.numerics.resampling import block_sums


def summary(x: Array, weights: Array, count: int, space: StateSpace) -> tuple[Array, Array, Array]:
    """Means and sds of particles (states, n), and the largest of their standard errors in sds, from `count` blocks."""
    # Measured from a heavy particle, so that one pass loses no accuracy and a law with no spread has none.
    some = slice(None, None, max(len(weights) // 64, 1))
    origin = jnp.nan_to_num(x[:, some][:, weights[some].argmax()], posinf=0, neginf=0)
    if space.periodic.any():
        mean, circular = moments(jnp.where(weights > 0, x, 0).T, weights, space)
        origin = jnp.nan_to_num(mean, posinf=0)
    offsets = space.wrap(x.T - origin).T
    shares, first, second = (block_sums(weights, a, count) for a in (None, offsets, offsets**2))
    shift = first.sum(1, keepdims=True)
    first, second = first - shift * shares, second - shift * (2 * first - shift * shares)
    var = jnp.maximum(second.sum(1), 0)
    unit = jnp.where(var > 0, var, 1)
    of_mean, of_sd = (first**2).sum(1) / unit, (((second - var[:, None] * shares) / unit[:, None]) ** 2).sum(1)
    error = jnp.sqrt(jnp.maximum(of_mean, of_sd / 4).max() * count / (count - 1))
    return (mean, circular, error) if space.periodic.any() else (origin + shift[:, 0], jnp.sqrt(var), error)


def renewed(later: Array, x: Array, filtered: Array, plain: Array, enough: Array, space: StateSpace) -> Array:
    """The old and the young smoothed weights, (2, n), at a step. Where there are none yet, the filter's begin them."""
    later, count = jnp.where(later.any(), later, filtered), len(filtered)
    old, young = 1 / (later**2).sum(1)

    def compare() -> Array:
        (mean, _, error), (other, sd, _) = (summary(x, weights, min(16, count), space) for weights in later)
        agree = (abs(space.wrap(mean - other)) <= 3 * jnp.maximum(error, old**-0.5) * sd).all()
        return jnp.where(agree, jnp.stack([later[1], filtered]), later)

    due = plain & (old < enough) & (young < np.maximum(count / 12, min(count / 4, 30)))
    return lax.cond(due, compare, lambda: later)
