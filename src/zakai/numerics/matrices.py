"""Covariances kept as P = Tᵀ diag(D) T with D ≥ 0, which no rounding can make indefinite.

This is the UD form (Bierman, 1977, Factorization Methods for Discrete Sequential Estimation). It is as accurate as a
square root but takes none, so that its derivatives are finite where P is singular. Nothing here has an absolute
threshold, and nothing calls LAPACK: small matrices compile to one fused loop.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.xla import small_matmul

EPS = float(np.finfo(float).eps)


class UDFactor(NamedTuple):
    """P = Tᵀ diag(D) T: a sum of independent parts, one along each row of T."""

    T: Array  # (parts, dim)
    D: Array  # (parts,)
    roundoff: Array  # (parts,) how far rounding may have moved D, in units of EPS

    @property
    def var(self) -> Array:
        """The diagonal of P. Like `cov`, it takes a stack of factors too."""
        return (self.D[..., None] * self.T**2).sum(-2)

    @property
    def cov(self) -> Array:
        return self.T.mT @ (self.D[..., None] * self.T)

    def map(self, A: Array) -> "UDFactor":
        """A P Aᵀ."""
        return self._replace(T=small_matmul(self.T, A.T))


def divide(a: Array, b: Array) -> Array:
    """a / b for a variance b, where b = 0 implies that a = 0."""
    return a / jnp.where(b == 0, 1, b)


def factorise(cov: Array) -> UDFactor:
    """Cholesky's method without roots, for a positive semidefinite matrix (n, n). T is unit upper triangular.

    A pivot that is zero to rounding is taken as zero. One that is clearly negative gives NaN.
    """
    index = jnp.arange(len(cov))
    var = jnp.diag(cov)

    def pivot(rest: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        left = rest[j, j]
        lost = (left <= 2 * EPS * var[j]) & (var[j] != 0)
        row = jnp.where((index > j) & ~lost, divide(rest[j], jnp.where(lost, 1, left)), index == j)
        left = jnp.where(lost, jnp.where(left < -(EPS**0.5) * var[j], jnp.nan, 0), left)
        return rest - row[:, None] * rest[j], (row, left)

    return UDFactor(*lax.scan(pivot, cov, index)[1], roundoff=lax.stop_gradient(var))


def add(first: UDFactor, second: UDFactor) -> UDFactor:
    """The sum of two covariances, by Thornton's weighted Gram–Schmidt. Its T is square and unit upper triangular."""
    index = jnp.arange(first.T.shape[1])

    def pivot(rest: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], UDFactor]:
        X, Y = rest
        x, y = X[:, j], Y[:, j]
        cov = (X * (x * first.D)[:, None]).sum(0) + (Y * (y * second.D)[:, None]).sum(0)
        row = jnp.where(index > j, divide(cov, cov[j]), index == j)
        roundoff = lax.stop_gradient((x * x * first.roundoff).sum() + (y * y * second.roundoff).sum())
        return (X - x[:, None] * row, Y - y[:, None] * row), UDFactor(row, cov[j], roundoff)

    return lax.scan(pivot, (first.T, second.T), index)[1]


def condition(P: UDFactor, h: Array, r: Array, r_roundoff: Array) -> tuple[UDFactor, Array, Array, Array]:
    """Bierman's update on one observation h·x + N(0, r), for h (dim,).

    Returns the new covariance, the gain (dim,), the observation's variance S and its roundoff. Variances are only ever
    added and scaled, so an observation far sharper than the law costs no accuracy.
    """
    f = small_matmul(P.T, h)
    f_size = small_matmul(abs(P.T), abs(h))

    def absorb(sums: tuple[Array, ...], part: tuple[UDFactor, Array, Array]) -> tuple[tuple[Array, ...], UDFactor]:
        S, S_roundoff, cross_cov = sums
        (T, D, roundoff), f, f_size = part
        wider = S + D * f * f
        kept = jnp.where(wider == 0, 1, divide(S, wider))
        moved = divide(D * f, wider)
        new = UDFactor(
            T - divide(f, S) * cross_cov, D * kept, lax.stop_gradient(roundoff * kept**2 + S_roundoff * moved**2)
        )
        # The last term is for a sum f that has cancelled.
        S_roundoff = lax.stop_gradient(S_roundoff + roundoff * f * f + D * (f_size - abs(f)) * (abs(f) + EPS * f_size))
        return (wider, S_roundoff, cross_cov + D * f * T), new

    start: tuple[Array, ...] = r, r_roundoff, jnp.zeros_like(h)
    (S, S_roundoff, cross_cov), P = lax.scan(absorb, start, (P, f, f_size), reverse=True)
    return P, divide(cross_cov, S), S, S_roundoff


def parts(T: Array, D: Array) -> UDFactor:
    """Tᵀ diag(D) T, with no record of rounding."""
    return UDFactor(T, D, jnp.zeros_like(D))


def root(var: Array) -> Array:
    """The square root, with a derivative of 0 at 0."""
    return jnp.where(var == 0, 0, jnp.sqrt(jnp.where(var == 0, 1, var)))


def dense(cov: Array) -> Array:
    """The matrix for which a vector of variances stands."""
    return jnp.where(np.eye(len(cov), dtype=bool), cov, 0) if cov.ndim == 1 else cov


def modified_cholesky(cov: Array) -> UDFactor:
    """`factorise` for a matrix (n, n) that a truncation error may have made indefinite, or for a diagonal (n,).

    As in Gill and Murray's (1974) method, a pivot is raised until no correlation passes 1, or until it would be the
    smaller change to raise the other variance; and then by as much again.
    """
    if cov.ndim == 1:
        return parts(jnp.asarray(np.eye(len(cov))), cov)
    if len(cov) == 1:
        return parts(jnp.ones((1, 1)), jnp.where(cov[0] < 0, 0, cov[0]))
    index = np.arange(len(cov))
    diagonal = np.eye(len(cov), dtype=bool)
    size = abs(lax.stop_gradient(cov))
    sd = jnp.sqrt(jnp.where(diagonal, size, 0).sum(0))
    # The least sd of each state that its covariances with the others allow.
    sd = jnp.where(sd > 0, divide(size, sd), 0).max(1)

    def pivot(rest: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        var = jnp.where(diagonal, rest, 0).sum(0)
        line = jnp.where((index > j) & (sd > 0), rest[j], 0)
        ratio = jnp.minimum(jnp.where(var > 0, divide(abs(line), var), np.inf), divide(sd[j], sd))
        least = lax.stop_gradient((abs(line) * ratio).max())
        left = jnp.where(rest[j, j] < least, 2 * least - rest[j, j], rest[j, j])
        row = jnp.where(index == j, 1, divide(line, left))
        return rest - row[:, None] * line, (row, left)

    return parts(*lax.scan(pivot, cov, jnp.asarray(index))[1])


def substitute(T: Array, B: Array, transposed: bool = False) -> Array:
    """T⁻¹ B or T⁻ᵀ B, for a unit upper triangular T (n, n) and a matrix B (n, k). T's diagonal is not read."""
    lines = jnp.triu(T, 1) if transposed else jnp.triu(T, 1).T

    def eliminate(B: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        j, line = step
        return B - line[:, None] * B[j], None

    return lax.scan(eliminate, B, (jnp.arange(len(T)), lines), reverse=not transposed)[0]


def inverse(P: UDFactor) -> Array:
    """A generalised inverse, for a T that is unit upper triangular."""
    whiten = substitute(P.T, jnp.eye(len(P.D)))
    return small_matmul(whiten * divide(1.0 * (P.D > 0), P.D), whiten.T)


def psd_sqrt(cov: Array) -> Array:
    """The lower triangular L with L Lᵀ = cov, which may be singular."""
    T, D, _ = factorise(cov)
    return T.T * root(D)


def cholesky_and_inverse(M: Array) -> tuple[Array, Array]:
    """The upper triangular L with Lᵀ L = M, and its inverse, which is not finite unless M is positive definite."""
    T, D, _ = factorise(M)
    scale = lax.rsqrt(D)
    return T * (D * scale)[:, None], substitute(T, jnp.diag(scale))


def solve_positive(M: Array, b: Array) -> Array:
    """M⁻¹ b for a vector b, by Gauss–Jordan elimination. NaN unless M is positive definite."""

    def eliminate(k: Array, rows: Array) -> Array:
        row = rows[k] / jnp.where(rows[k, k] > 0, rows[k, k], jnp.nan)
        return jnp.where(np.arange(len(b))[:, None] == k, row, rows - rows[:, k, None] * row)

    return lax.fori_loop(0, len(b), eliminate, jnp.column_stack([M, b]))[:, -1]
