"""The mean and covariance of independent laws."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from zakai.laws import Law, Mixture, MultiNormal, MultiStudentT
from zakai.laws import Normal as NormalLaw
from zakai.numerics.matrices import dense
from zakai.numerics.precision import namespace


def mean_and_cov(laws: Sequence[Law]) -> tuple[Array, Array]:
    """The mean and covariance of independent laws, or their variances if these say all; NaN where there is none."""
    means, covs = zip(*map(_moments, laws), strict=True)
    if all(cov.ndim == 1 for cov in covs):
        return jnp.concatenate(means), jnp.concatenate(covs)
    return jnp.concatenate(means), block_diag(*map(dense, covs))


def _moments(law: Any) -> tuple[Array, Array]:
    if isinstance(law, NormalLaw):
        var = namespace(law.scale).where(law.scale > 0, law.scale**2, np.nan)
        return jnp.broadcast_to(law.loc, (law.size,)), jnp.broadcast_to(var, (law.size,))
    mean = jnp.broadcast_to(law.mean, (law.size,))
    if isinstance(law, MultiNormal):
        return mean, jnp.asarray(law.cov)
    if isinstance(law, MultiStudentT):
        return mean, law.cov * law.df / jnp.where(law.df > 2, law.df - 2, jnp.nan)
    if isinstance(law, Mixture) and law.size > 1:
        each = zip(law.weights, (mean_and_cov([part]) for part in law.parts), strict=True)
        total = sum(w * (dense(P) + jnp.outer(m - mean, m - mean)) for w, (m, P) in each)
        return mean, jnp.asarray(total / sum(law.weights))
    return mean, jnp.broadcast_to(law.sd**2, (law.size,))
