"""What later rows say of a Gaussian state: the backward half of the two-filter smoother, in factored form.

Their log-likelihood at x is -½ Σ Dᵢ (Tᵢ · [x, -1])² and a constant: a `UDFactor` whose parts are independent readings of
x, each with its value in the last column and its precision in D. No transition or covariance is ever inverted, so
known states, noiseless ones and vague priors need no care, and the smoothed law comes from the filter's own update.
"""

import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.matrices import UDFactor, add, condition
from zakai.numerics.xla import small_matmul


def backward_init(dim: int) -> UDFactor:
    return _readings(jnp.zeros((dim, dim + 1)), jnp.zeros(dim))


def joined(later: UDFactor, H: Array, y: Array, r: Array) -> UDFactor:
    """With further readings y = H x + N(0, diag r). The last part of the sum is free of x, and is dropped."""
    T, D, _ = add(later, _readings(jnp.column_stack([H, y]), 1 / r))
    return _readings(T[:-1], D[:-1])


def through(later: UDFactor, A: Array, shift: Array) -> UDFactor:
    """From readings of A x + shift to readings of x."""
    H, y = later.T[:, :-1], later.T[:, -1]
    return later._replace(T=jnp.column_stack([small_matmul(H, A), y - small_matmul(H, shift)]))


def blurred(later: UDFactor, Q: UDFactor) -> UDFactor:
    """From readings of x + N(0, Q) to readings of x. The noise is common to them all, so they are made independent."""
    dim, T = len(later.D), _whitened(later)
    lines, variances, _ = add(_readings(jnp.eye(dim), jnp.ones(dim)), Q.map(T[:, :-1]))

    def eliminate(T: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        j, line = step
        return T - line[:, None] * T[j], None

    return _readings(lax.scan(eliminate, T, (jnp.arange(dim), jnp.triu(lines, 1)))[0], 1 / variances)


def given(later: UDFactor, mean: Array, P: UDFactor) -> tuple[Array, UDFactor]:
    """N(mean, P) conditioned on the readings."""

    def absorb(law: tuple[Array, UDFactor], reading: Array) -> tuple[tuple[Array, UDFactor], None]:
        (mean, P), h, y = law, reading[:-1], reading[-1]
        P, gain, *_ = condition(P, h, jnp.ones(()), jnp.zeros(()))
        return (mean + gain * (y - (h * mean).sum()), P), None

    return lax.scan(absorb, (mean, P), _whitened(later))[0]


def _readings(T: Array, precisions: Array) -> UDFactor:
    return UDFactor(T, precisions, jnp.zeros_like(precisions))


def _whitened(later: UDFactor) -> Array:
    return jnp.sqrt(later.D)[:, None] * later.T
