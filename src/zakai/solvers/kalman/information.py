"""The backward information filter, in factored form: half of the two-filter smoother (Fraser and Potter, 1969).

The log-likelihood of the later rows at x is -½ Σ Dᵢ (Tᵢ · [x, -1])² and a constant. So a message is a `UDFactor`, with
T (states, states + 1), whose parts are independent observations of x: each has its value in the last column and its
precision in D. No transition or covariance is ever inverted, so known states, noiseless ones and vague priors need no
care, and the smoothed law comes from the filter's own update.
"""

import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.matrices import UDFactor, add, condition, parts, substitute
from zakai.numerics.xla import small_matmul
from zakai.solvers.kalman.covariance import Observations


def uninformative(dim: int) -> UDFactor:
    """The message of no rows."""
    return parts(jnp.zeros((dim, dim + 1)), jnp.zeros(dim))


def with_observations(message: UDFactor, observations: Observations) -> UDFactor:
    """The message with more observations of the same state. The last part of the sum is free of x, and is dropped."""
    T, D, _ = add(message, parts(jnp.column_stack([observations.H, observations.y]), 1 / observations.r))
    return parts(T[:-1], D[:-1])


def through_map(message: UDFactor, A: Array, shift: Array) -> UDFactor:
    """From a message about A x + shift to one about x."""
    H, y = message.T[:, :-1], message.T[:, -1]
    return message._replace(T=jnp.column_stack([small_matmul(H, A), y - small_matmul(H, shift)]))


def through_noise(message: UDFactor, Q: UDFactor) -> UDFactor:
    """From a message about x + N(0, Q) to one about x. The noise is common to its parts, so they are decorrelated."""
    dim = len(message.D)
    T = _whitened(message)
    noise = add(parts(jnp.eye(dim), jnp.ones(dim)), Q.map(T[:, :-1]))
    return parts(substitute(noise.T, T, transposed=True), 1 / noise.D)


def posterior(message: UDFactor, mean: Array, P: UDFactor) -> tuple[Array, UDFactor]:
    """The mean and covariance of N(mean, P) given the message."""

    def absorb(law: tuple[Array, UDFactor], observation: Array) -> tuple[tuple[Array, UDFactor], None]:
        mean, P = law
        h, y = observation[:-1], observation[-1]
        P, gain, *_ = condition(P, h, jnp.ones(()), jnp.zeros(()))
        return (mean + gain * (y - (h * mean).sum()), P), None

    return lax.scan(absorb, (mean, P), _whitened(message))[0]


def _whitened(message: UDFactor) -> Array:
    return jnp.sqrt(message.D)[:, None] * message.T
