"""The mean and covariance of independent laws."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from zakai.laws import Law, Mixture, MultiNormal, MultiStudentT, Normal, Point, Stationary
from zakai.numerics.matrices import dense
from zakai.numerics.precision import namespace


def mean_and_cov(laws: Sequence[Law], full: bool = False) -> tuple[Array, Array]:
    """The joint mean (n,) and covariance (n, n) of independent laws that cover n numbers; NaN where there is none.

    Unless `full`, a covariance that is known to be diagonal is given as its diagonal (n,). A `Stationary` marker counts
    as a point at 0.
    """
    means, covs = zip(*map(_moments, laws), strict=True)
    if not full and all(cov.ndim == 1 for cov in covs):
        return jnp.concatenate(means), jnp.concatenate(covs)
    return jnp.concatenate(means), block_diag(*map(dense, covs))


def _moments(law: Law) -> tuple[Array, Array]:
    def each(value: Array | float) -> Array:
        return jnp.broadcast_to(value, (law.size,))

    # A Gaussian's mean is its argument: `Law.mean` would mask it, and so hide from a jaxpr that it is affine.
    match law:
        case Normal(loc=mean, scale=sd):
            return each(mean), each(namespace(sd).where(sd > 0, sd**2, np.nan))
        case MultiNormal(loc=mean, cov=cov):
            return each(mean), jnp.asarray(cov)
        case Point(value=mean):
            return each(mean), jnp.zeros(law.size)
        case Stationary():
            return jnp.zeros(law.size), jnp.zeros(law.size)
        case MultiStudentT(df=df, cov=scale):
            return each(law.mean), scale * df / jnp.where(df > 2, df - 2, jnp.nan)
        case Mixture() if law.size > 1:
            return each(law.mean), _mixture_cov(law)
    return each(law.mean), each(law.sd**2)


def _mixture_cov(law: Mixture) -> Array:
    """By the law of total covariance."""
    total = jnp.zeros((law.size, law.size))
    for weight, part in zip(law.weights, law.parts, strict=True):
        mean, cov = _moments(part)
        total += weight * (dense(cov) + jnp.outer(mean - law.mean, mean - law.mean))
    return total / sum(law.weights)
