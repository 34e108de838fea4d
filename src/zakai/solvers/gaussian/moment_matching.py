"""The Gaussian with the posterior's own mean and covariance: the update of assumed-density filtering (Kushner, 1967).

Write x = m + z S with z standard normal. The likelihood g reads only k directions of z, the rows of E, so it changes
only the law of u = E z. The moments of g(u) N(u; 0, I) come by quadrature, and x = m + u V + (the rest), with V = E S.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws.state_space import StateSpace
from zakai.model.breakpoints import breakpoints_at
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.cubature import UNSCENTED
from zakai.numerics.matrices import UDFactor, add, inverse, modified_cholesky, parts
from zakai.numerics.peaks import orthonormal, posterior_rule
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.linearise import NEGLIGIBLE, Gaussian

MOST_STATES = 3
"""A column that reads more is integrated along the two directions in which it changes most."""

TURNS = 6
"""To either side, in the sum that wraps a normal law. Its sd is at most about a period."""


def match_moments(
    fk: FeynmanKac, law: Gaussian, step: Steps, states: Array, points: int
) -> tuple[Array, UDFactor, Array]:
    """Condition the law on a row whose cells read only these states, with so many `points` in each panel.

    Returns the shift of the mean, the covariance, and the log of the evidence. An impossible row changes nothing.
    """
    space, S = fk.space, law.sqrt

    def log_likelihood(x: Array) -> Array:
        return fk.log_potential(step, space.clamp(x))

    E = _directions(log_likelihood, law.mean, S, states)
    V = small_matmul(E, S)
    breakpoints = breakpoints_at(fk, step, narrow_components=True)

    def state_at(u: Array) -> Array:
        return law.mean + (u[:, None] * V).sum(0)

    def log_g(u: Array) -> Array:
        return log_likelihood(state_at(u))

    u, w, peaks = posterior_rule(log_g, lambda u: breakpoints(space.clamp(state_at(u))), len(E), points)
    log_prior = -(u * u).sum(1) / 2 - len(E) * np.log(2 * np.pi) / 2
    logs = where_defined(log_g, u)
    undefined = jnp.isnan(logs)
    undefined_mass = lax.stop_gradient(jnp.where(undefined, w * jnp.exp(log_prior), 0).sum())
    logs = jnp.where(undefined | (w <= 0), -jnp.inf, logs) + log_prior
    if space.periodic.any():
        logs += _one_period(space, small_matmul(u, V), small_matmul(peaks, V), law.P.var, states)
    top = lax.stop_gradient(logs.max())
    w = w * jnp.exp(logs - top)
    mass = w.sum()

    if (space.bounded | space.periodic).any() and len(states) <= MOST_STATES:
        u += _into_space(space, jax.vmap(state_at)(u), w, V, states)
    mean = (w[:, None] * u).sum(0) / mass
    cov = (w[:, None, None] * (u - mean)[:, :, None] * (u - mean)[:, None]).sum(0) / mass
    P = add(parts(S - small_matmul(E.T, V), jnp.ones(fk.dim)), modified_cholesky(cov).map(V.T))

    possible = top > -jnp.inf
    log_evidence = jnp.where(undefined_mass > NEGLIGIBLE, jnp.nan, jnp.where(possible, top + jnp.log(mass), -jnp.inf))
    P = jax.tree.map(lambda new, old: jnp.where(possible, new, old), P, law.P)
    return jnp.where(possible, small_matmul(V.T, mean), 0), P, log_evidence


def _directions(log_likelihood: Callable[[Array], Array], mean: Array, S: Array, states: Array) -> Array:
    """E: orthonormal rows that span the states which are read or, of many, the gradients at the sigma points."""
    if len(states) <= MOST_STATES:
        read = S.T[states]
        return orthonormal(read * lax.rsqrt((read**2).sum(1, keepdims=True) + 1e-300), len(states))
    z = UNSCENTED.nodes(len(mean))[0] * (3 / len(mean)) ** 0.5
    gradients = where_defined(jax.grad(log_likelihood), mean + z @ S)
    return orthonormal(jnp.nan_to_num(small_matmul(gradients, S.T)), 2)


def _into_space(space: StateSpace, x: Array, w: Array, V: Array, states: Array) -> Array:
    """How far to move each node's u so that it counts where its likelihood was read.

    That is at the boundary for a node beyond one, and near the mode for an angle.
    """
    moves = space.wrap(space.clamp(x), x[w.argmax()]) - x
    read = V[:, states]
    return small_matmul(small_matmul(moves[:, states], inverse(modified_cholesky(small_matmul(read.T, read)))), read.T)


def _one_period(space: StateSpace, offsets: Array, peaks: Array, var: Array, states: Array) -> Array:
    """Log weights that keep one period, about a peak, of each periodic state that is read, and wrap its normal law."""
    read = space.periodic & (states[:, None] == np.arange(len(var))).any(0) & (var > 0)
    period = np.where(space.periodic, space.period, 1)
    var = jnp.where(read, var, 1)
    images = space.wrap(offsets) + np.arange(-TURNS, TURNS + 1)[:, None, None] * period
    wrapped = jax.nn.logsumexp((offsets - images) * (offsets + images) / (2 * var), 0)
    within = abs(offsets - peaks) <= period / 2
    return jnp.where(read, jnp.where(within, wrapped, -jnp.inf), 0).sum(1)
