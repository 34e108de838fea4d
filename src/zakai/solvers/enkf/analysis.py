"""The update: members move linearly, so that their mean and covariance are those of Bayes' rule for a Gaussian.

With a key, each member sees its own perturbed copy of the observations (Burgers, van Leeuwen and Evensen, 1998).
Without, the anomalies shrink by a square root (Whitaker and Hamill, 2002; Tippett and others, 2003).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from zakai.numerics.matrices import divide, root
from zakai.numerics.noise import fold, normal
from zakai.numerics.special import LOG_2PI
from zakai.numerics.trees import Numbers, take
from zakai.solvers.enkf.observations import Family, Observations

SINGULAR = 1e-5
"""A pivot below this share of its diagonal entry has lost too many digits for `batch_update`."""

LOG_CUTOFF = 25
"""For an observation that is not Gaussian, nodes close in on where the posterior is within so many nats of its top."""

_SEARCH = np.sinh(np.linspace(-9, 9, 97))
"""The first of those nodes, in predicted sds: out to 4000, for an outlier."""

_ZOOM = np.linspace(0, 1, 48)


class Localisation(NamedTuple):
    """For each observation, the lines of the augmented ensemble that it moves, and by what share of the regression."""

    lines: Numbers  # (observations, most); an index past the last line stands for none
    taper: Numbers  # (observations, most)

    def states_moved(self, dim: int) -> float:
        """How many of so many states an observation moves on average, each counted by its taper."""
        return float((self.taper * (self.lines < dim)).sum(1).mean())


def average(X: Array) -> Array:
    """Over the members. A product with a vector is faster than a sum down the columns."""
    return jnp.matmul(np.full(len(X), 1 / len(X)), X)


def batch_update(X: Array, observations: Observations, key: Array | None) -> tuple[Array, Array]:
    """The members (members, states) after Gaussian observations, and their log-likelihood.

    It takes one factorisation, of the observations' number or the members', whichever is less. The log-likelihood is
    NaN if their covariance is so near to singular that `serial_update` should be used.
    """
    count = len(X)
    seen = ~jnp.isnan(observations.y)
    (predicted,), (sd,) = observations.linked, observations.fixed
    mean = average(predicted)
    weight = seen / sd
    scale = (count - 1) ** 0.5

    # In units of the observations' noise, the innovation v has the covariance I + YᵀY, and the gain is AᵀY over that.
    A = (X - average(X)) / scale
    Y = (predicted - mean) * (weight / scale)
    v = jnp.where(seen, observations.y - mean, 0) * weight
    D = None if key is None else v - scale * Y + _centred(key, Y.shape)  # each member's own innovation
    if len(v) > count:
        S = jnp.eye(count) + Y @ Y.T
        change, square, pivots = _in_member_space(A, Y, S, v, D)
    else:
        S = jnp.eye(len(v)) + Y.T @ Y
        change, square, pivots = _in_observation_space(A, Y, S, v, D)

    log_normaliser = jnp.where(seen, jnp.log(sd) + LOG_2PI / 2, 0).sum()
    log_normaliser += jnp.where(pivots > SINGULAR * jnp.diag(S), jnp.log(pivots) / 2, jnp.nan).sum()
    return X + change, observations.offset - square / 2 - log_normaliser


def _in_member_space(A: Array, Y: Array, S: Array, v: Array, D: Array | None) -> tuple[Array, Array, Array]:
    """The members' change, the innovation's squared Mahalanobis length, and the pivots of S = I + YYᵀ."""
    L = jnp.linalg.cholesky(S)
    w = cho_solve((L, True), Y @ v)
    if D is None:
        transform = w + (len(A) - 1) ** 0.5 * (_inverse_root(S) - jnp.eye(len(A)))
    else:
        transform = cho_solve((L, True), Y @ D.T).T
    return transform @ A, ((v - w @ Y) ** 2).sum() + w @ w, jnp.diag(L) ** 2


def _in_observation_space(A: Array, Y: Array, S: Array, v: Array, D: Array | None) -> tuple[Array, Array, Array]:
    """The same, for S = I + YᵀY."""
    if D is not None:
        inverse, pivots = _invert(S)
        return D @ inverse @ (Y.T @ A), inverse @ v @ v, pivots
    L = lax.linalg.cholesky(S.T, symmetrize_input=False)
    z = _over(v[None], L)[0]
    shrunk = z - (len(A) - 1) ** 0.5 * _over(Y, L + jnp.eye(len(L)))
    return shrunk @ _over(A.T @ Y, L).T, z @ z, jnp.diag(L) ** 2


def serial_update(
    X: Array,
    families: tuple[Family, ...],
    groups: list[Observations],
    localisation: Localisation | None,
    key: Array | None,
) -> tuple[Array, Array]:
    """The members (members, states) after each family's observations, and their log-likelihood.

    They are taken one at a time, in Anderson's (2003) two steps: update an observation's own argument, then regress all
    else on that. The augmented ensemble has a line for each state, and then for each argument of each observation.
    """
    count, dim = X.shape
    augmented = jnp.concatenate([X.T, *(group.linked.transpose(2, 0, 1).reshape(-1, count) for group in groups)])
    loglik = jnp.zeros(())
    first_line, first = dim, 0
    for family, group in zip(families, groups, strict=True):
        size = len(group.y)
        lines = first_line + family.width * np.arange(size)
        near = take(localisation, slice(first, first + size))
        noise = None if key is None else _centred(fold(key, first), (count, size)).T
        each = group.y, group.fixed, lines, near, noise
        augmented, logliks = lax.scan(partial(_assimilate, family), augmented, each)
        loglik = loglik + logliks.sum() + group.offset
        first_line += family.width * size
        first += size
    return augmented[:dim].T, loglik


def _assimilate(family: Family, augmented: Array, observation: tuple) -> tuple[Array, Array]:
    """The augmented ensemble (lines, members) after one observation, and its log-likelihood."""
    y, fixed, line, near, noise = observation
    a, change, loglik = _own_update(family, lax.dynamic_slice_in_dim(augmented, line, family.width), y, fixed, noise)
    part = augmented if near is None else augmented.at[near.lines].get(mode="clip")
    slope = divide(((part - part[:, :1]) * a).sum(1), (a * a).sum())
    if near is None:
        return augmented + slope[:, None] * change, loglik
    return augmented.at[near.lines].add((near.taper * slope)[:, None] * change, mode="drop"), loglik


def _own_update(
    family: Family, U: Array, y: Array, fixed: list[Array], noise: Array | None
) -> tuple[Array, Array, Array]:
    """The anomalies of an observation's first argument, each member's change in it, and its log-likelihood.

    U (width, members) holds the arguments that depend on the state.
    """
    seen = ~jnp.isnan(y)
    y = jnp.nan_to_num(y, nan=0.5)
    centre = U.mean(1)
    A = U - centre[:, None]
    a = A[0]
    var = (a**2).sum() / (len(a) - 1)
    # The update shifts the argument's mean, and keeps a share of its variance.
    if family.gaussian:
        sd, innovation = fixed[0], y - centre[0]
        total = var + sd**2
        shift = var / total * innovation
        kept = sd**2 / total
        loglik = jnp.where(sd > 0, -(innovation**2 / total + jnp.log(total) + LOG_2PI) / 2, jnp.nan)
    else:
        along = divide((A * a).sum(1) / (len(a) - 1), root(var))
        shift, kept, loglik = _posterior_moments(lambda z: family.law(fixed, centre + z * along).logpdf(y))
        shift *= root(var)
    change = shift + (root(kept) - 1) * a
    if noise is not None:
        perturbed = shift + (kept - 1) * a + root(kept * jnp.maximum(1 - kept, 0) * var) * noise
        change = jnp.where(kept < 1, perturbed, change)
    return a, jnp.where(seen & (loglik > -jnp.inf), change, 0), jnp.where(seen, loglik, 0)


def _posterior_moments(log_likelihood: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """Mean, variance and log mass of N(0, 1) times a likelihood, on nodes that close in on the product."""

    def log_product(z: Array) -> Array:
        found = jax.vmap(log_likelihood)(z)
        return jnp.where(found < jnp.inf, found - z**2 / 2, -jnp.inf)

    def close_in(z: Array) -> Array:
        logs = log_product(z)
        held = logs >= logs.max() - LOG_CUTOFF
        index = np.arange(len(z))
        low = z[jnp.maximum(jnp.where(held, index, len(z)).min() - 1, 0)]
        high = z[jnp.minimum(jnp.where(held, index, 0).max() + 1, len(z) - 1)]
        return low + (high - low) * _ZOOM

    z = lax.stop_gradient(lax.fori_loop(0, 3, lambda _, z: close_in(z), close_in(jnp.asarray(_SEARCH))))
    logs = log_product(z)
    top = lax.stop_gradient(logs.max())
    w = jnp.exp(jnp.where(top > -jnp.inf, logs - top, 0))  # an empty cell of counts must not spoil the gradient
    mean = w @ z / w.sum()
    loglik = top + jnp.log(w.sum() * (z[1] - z[0])) - LOG_2PI / 2
    return mean, w @ (z - mean) ** 2 / w.sum(), jnp.where(top > -jnp.inf, loglik, top)


def _centred(key: Array, shape: tuple[int, ...]) -> Array:
    """Perturbations that leave the members' mean alone."""
    noise = normal(key, shape)
    return noise - average(noise)


def _invert(S: Array) -> tuple[Array, Array]:
    """The inverse of a covariance, and its Cholesky pivots. For tens of rows, sweeps of two are faster than LAPACK."""
    size = len(S)
    scale = lax.rsqrt(jnp.diag(S))
    index = np.arange(size + size % 2)

    def sweep(M: Array, k: Array) -> tuple[Array, Array]:
        first, second = lax.dynamic_slice_in_dim(M, k, 2)
        (p, _), (q, s) = lax.dynamic_slice(M, (k, k), (2, 2))
        a, c = jnp.sqrt(p), jnp.sqrt(s - q * q / p)
        u = (first - (index == k)) / a
        v = (second - (index == k + 1) - q / a * u) / c
        return M - u[:, None] * u - v[:, None] * v, jnp.stack([a, c])

    unit = jnp.eye(len(index)).at[:size, :size].set(S * scale * scale[:, None])
    swept, roots = lax.scan(sweep, unit, jnp.asarray(index[::2]))
    inverse = (2 * jnp.eye(size) - swept[:size, :size]) * scale * scale[:, None]
    return inverse, (roots.ravel()[:size] / scale) ** 2


def _over(B: Array, L: Array) -> Array:
    """B L⁻ᵀ."""
    return lax.linalg.triangular_solve(L, B.T, left_side=True, lower=True).T


@jax.custom_jvp
def _inverse_root(M: Array) -> Array:
    values, V = jnp.linalg.eigh(M)
    return V / jnp.sqrt(values) @ V.T


@_inverse_root.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """By divided differences of the eigenvalues, which stay finite where these coincide."""
    values, V = jnp.linalg.eigh(primals[0])
    r = jnp.sqrt(values)
    return V / r @ V.T, -V @ (V.T @ tangents[0] @ V / (r * r[:, None] * (r + r[:, None]))) @ V.T
