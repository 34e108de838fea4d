"""The update: members move linearly, so that their mean and covariance are those of Bayes' rule for a Gaussian.

With a key, each member sees its own perturbed copy of the readings (Burgers, van Leeuwen and Evensen, 1998). Without,
the deviations from the mean shrink by a square root (Whitaker and Hamill, 2002; Tippett and others, 2003).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from zakai.numerics.matrices import divide, root
from zakai.numerics.noise import fold, normal
from zakai.numerics.special import LOG_2PI
from zakai.solvers.enkf.observations import Kind, Readings

_SEARCH, _ZOOM = np.sinh(np.linspace(-9, 9, 97)), np.linspace(0, 1, 48)


class Reach(NamedTuple):
    """For each reading, the lines of `in_turn`'s table that it moves, and by what fraction of the regression."""

    lines: Any  # (readings, most); an index past the table's end stands for none
    taper: Any


def average(X: Array) -> Array:
    """Over the members. A product with a vector is faster than a sum down the columns."""
    return jnp.matmul(np.full(len(X), 1 / len(X)), X)


def at_once(X: Array, readings: Readings, key: Array | None) -> tuple[Array, Array]:
    """Gaussian readings, by one factorisation of their number's size or the members', whichever is less.

    The log-likelihood is NaN if their covariance is so near to singular that `in_turn` should be used.
    """
    count, seen, (sd,) = len(X), ~jnp.isnan(readings.y), readings.fixed
    mean, weight, scale = average(readings.linked[0]), seen / sd, (count - 1) ** 0.5
    # In units of the readings' noise, S = I + YᵀY and the gain is AᵀY S⁻¹.
    A, Y = (X - average(X)) / scale, (readings.linked[0] - mean) * (weight / scale)
    v = jnp.where(seen, readings.y - mean, 0) * weight
    D = None if key is None else v - scale * Y + _centred(key, Y.shape)
    S = jnp.eye(min(Y.shape)) + (Y.T @ Y if len(v) <= count else Y @ Y.T)
    if len(v) > count:
        L = jnp.linalg.cholesky(S)
        w, pivots = cho_solve((L, True), Y @ v), jnp.diag(L) ** 2
        T = w + scale * (_inverse_root(S) - jnp.eye(count)) if D is None else cho_solve((L, True), Y @ D.T).T
        change, square = T @ A, ((v - w @ Y) ** 2).sum() + w @ w
    elif D is None:
        L = lax.linalg.cholesky(S.T, symmetrize_input=False)
        z, pivots = _over(v[None], L)[0], jnp.diag(L) ** 2
        change, square = (z - scale * _over(Y, L + jnp.eye(len(L)))) @ _over(A.T @ Y, L).T, z @ z
    else:
        inverse, pivots = _invert(S)
        change, square = D @ inverse @ (Y.T @ A), inverse @ v @ v
    logs = jnp.where(seen, jnp.log(sd) + LOG_2PI / 2, 0).sum()
    logs += jnp.where(pivots > 1e-5 * jnp.diag(S), jnp.log(pivots) / 2, jnp.nan).sum()
    return X + change, readings.offset - square / 2 - logs


def in_turn(
    X: Array, kinds: tuple[Kind, ...], groups: list[Readings], reach: Reach | None, key: Array | None
) -> tuple[Array, Array]:
    """One reading at a time, in Anderson's (2003) two steps: update its own argument, then regress all else on that.

    The table has a line for each state, and then for each argument of each reading.
    """
    count, dim = X.shape
    table = jnp.concatenate([X.T, *(group.linked.transpose(2, 0, 1).reshape(-1, count) for group in groups)])
    loglik, line, first = jnp.zeros(()), dim, 0
    for kind, group in zip(kinds, groups, strict=True):

        def absorb(table: Array, reading: tuple, kind: Kind = kind) -> tuple[Array, Array]:
            y, fixed, line, near, noise = reading
            a, change, loglik = _own_update(kind, lax.dynamic_slice_in_dim(table, line, kind.width), y, fixed, noise)
            part = table if near is None else table.at[near.lines].get(mode="clip")
            slope = divide(((part - part[:, :1]) * a).sum(1), (a * a).sum())
            if near is None:
                return table + slope[:, None] * change, loglik
            return table.at[near.lines].add((near.taper * slope)[:, None] * change, mode="drop"), loglik

        size = len(group.y)
        near = reach and Reach(*(a[first : first + size] for a in reach))
        noise = None if key is None else _centred(fold(key, first), (count, size)).T
        table, logs = lax.scan(absorb, table, (group.y, group.fixed, line + kind.width * np.arange(size), near, noise))
        loglik, line, first = loglik + logs.sum() + group.offset, line + kind.width * size, first + size
    return table[:dim].T, loglik


def _own_update(kind: Kind, U: Array, y: Array, fixed: list[Array], noise: Array | None) -> tuple[Array, Array, Array]:
    """The deviations of a reading's first argument, each member's change in it, and the reading's log-likelihood."""
    centre, seen, y = U.mean(1), ~jnp.isnan(y), jnp.nan_to_num(y, nan=0.5)
    A = U - centre[:, None]
    a, var = A[0], (A[0] ** 2).sum() / (A.shape[1] - 1)
    if kind.gaussian:
        total = var + fixed[0] ** 2
        shift, kept = var / total * (y - centre[0]), fixed[0] ** 2 / total
        loglik = jnp.where(fixed[0] > 0, -((y - centre[0]) ** 2 / total + jnp.log(total) + LOG_2PI) / 2, jnp.nan)
    else:
        along = divide((A * a).sum(1) / (len(a) - 1), root(var))
        shift, kept, loglik = _tilted(lambda z: kind.law(fixed, centre + z * along).logpdf(y))
        shift *= root(var)
    change = shift + (root(kept) - 1) * a
    if noise is not None:
        change = jnp.where(
            kept < 1, shift + (kept - 1) * a + root(kept * jnp.maximum(1 - kept, 0) * var) * noise, change
        )
    return a, jnp.where(seen & (loglik > -jnp.inf), change, 0), jnp.where(seen, loglik, 0)


def _tilted(log_likelihood: Any) -> tuple[Array, Array, Array]:
    """Mean, variance and log mass of N(0, 1) times a likelihood, on nodes that close in on the product."""

    def logs(z: Array) -> Array:
        found = jax.vmap(log_likelihood)(z)
        return jnp.where(found < jnp.inf, found - z**2 / 2, -jnp.inf)

    def close_in(z: Array) -> Array:
        found = logs(z)
        held, index = found >= found.max() - 25, np.arange(len(z))
        low = z[jnp.maximum(jnp.where(held, index, len(z)).min() - 1, 0)]
        return low + (z[jnp.minimum(jnp.where(held, index, 0).max() + 1, len(z) - 1)] - low) * _ZOOM

    z = lax.stop_gradient(lax.fori_loop(0, 3, lambda _, z: close_in(z), close_in(jnp.asarray(_SEARCH))))
    found = logs(z)
    top = lax.stop_gradient(found.max())
    w = jnp.exp(jnp.where(top > -jnp.inf, found - top, 0))  # an empty cell of counts must not spoil the gradient
    mean = w @ z / w.sum()
    loglik = top + jnp.log(w.sum() * (z[1] - z[0])) - LOG_2PI / 2
    return mean, w @ (z - mean) ** 2 / w.sum(), jnp.where(top > -jnp.inf, loglik, top)


def _centred(key: Array, shape: tuple[int, ...]) -> Array:
    """Perturbations that leave the members' mean alone."""
    noise = normal(key, shape)
    return noise - average(noise)


def _invert(S: Array) -> tuple[Array, Array]:
    """The inverse of a covariance, and its Cholesky pivots. For tens of rows, sweeps of two are faster than LAPACK."""
    size, scale = len(S), lax.rsqrt(jnp.diag(S))
    index = np.arange(size + size % 2)

    def sweep(M: Array, k: Array) -> tuple[Array, Array]:
        (first, second), ((p, _), (q, s)) = lax.dynamic_slice_in_dim(M, k, 2), lax.dynamic_slice(M, (k, k), (2, 2))
        a, c = jnp.sqrt(p), jnp.sqrt(s - q * q / p)
        u = (first - (index == k)) / a
        v = (second - (index == k + 1) - q / a * u) / c
        return M - u[:, None] * u - v[:, None] * v, jnp.stack([a, c])

    unit = jnp.eye(len(index)).at[:size, :size].set(S * scale * scale[:, None])
    swept, roots = lax.scan(sweep, unit, jnp.asarray(index[::2]))
    return (2 * jnp.eye(size) - swept[:size, :size]) * scale * scale[:, None], (roots.ravel()[:size] / scale) ** 2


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
