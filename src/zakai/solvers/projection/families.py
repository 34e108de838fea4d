"""A family's densities on a window, and the one of them that is nearest to some weighted points.

Nearest is in the Kullback–Leibler sense. For an exponential family that is moment matching, and over a short step it
is the projection in Fisher's metric. The points are a true law and the window is bounded, so a fit always exists.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.hermite_e import herme2poly

from zakai import laws
from zakai.numerics.matrices import solve_positive
from zakai.numerics.trees import Numbers, PyTree
from zakai.solvers.projection.window import Nodes, Window

MOST_ITERATIONS, CONVERGED = 200, 1e-9
"""A fit ends when the square of Newton's decrement, about twice the nats still to gain, is so small."""

FITTED = 1e-6
"""Rounding can stop it short of that. A fit whose decrement is below this still counts."""


class Expansion(NamedTuple):
    """The cross-entropy near some θ."""

    value: Array
    slope: Array  # (parameters,)
    curvature: Array  # (parameters, parameters)
    fisher: Array  # the same shape, and positive definite


class Fit(NamedTuple):
    theta: Array
    degree: Array  # of a polynomial family: less than was asked if that could not be fitted
    misfit: Array  # the last decrement


@dataclass(frozen=True)
class Polynomials:
    """exp of a polynomial in z, written in orthonormal Hermite polynomials."""

    dim: int
    degree: int

    @property
    def powers(self) -> np.ndarray:
        """(states, parameters): the degree along each axis of each polynomial of the basis."""
        every = np.indices((self.degree + 1,) * self.dim).reshape(self.dim, -1)
        return every[:, (every.sum(0) > 0) & (every.sum(0) <= self.degree)]

    def logs(self, theta: Numbers, x: Numbers, z: Numbers) -> Numbers:
        """Unnormalised log-densities at points, given in both coordinates."""
        return theta @ self.scores(theta, x, z)

    def scores(self, theta: Numbers, x: Numbers, z: Numbers) -> Numbers:
        """Their derivatives in θ, (parameters, n)."""
        return math.prod(map(_hermite, self.powers, z))

    def derivatives(self, theta: Array, window: Window, x: Array) -> tuple[Array, Array]:
        """The first two of `logs` in x, with the points along the last axis. Each is a polynomial of the same basis."""
        powers = np.pad(self.powers, ((0, 0), (1, 0)))
        unit = np.eye(self.dim, dtype=int)
        # The derivative of the kth orthonormal Hermite polynomial is √k times the one before.
        lowers = (powers.T[None, :, None] + unit[:, None, None] == powers.T).all(3) * np.sqrt(powers[:, None])
        along = jnp.tensordot(window._replace(centre=np.zeros(self.dim)).whiten(1.0 * unit), lowers, (0, 0))
        first = along[..., 1:] @ theta
        features = math.prod(map(_hermite, powers, window.whiten(x)))
        return first @ features, (along @ first.T).transpose(0, 2, 1) @ features

    def fit(self, window: Window, nodes: Nodes, x: Array, weights: Array, previous: Array | None) -> Fit:
        """The member nearest to the points x (states, n), searched for from the Gaussian or the `previous` θ.

        If the search fails, the degree is lowered two at a time.
        """
        powers = self.powers
        total = powers.sum(0)
        first, *second = (_hermite(np.arange(self.degree + 1), z) for z in window.clip(window.whiten(x)))
        eta = ((first * weights) @ second[0].T if second else first @ weights)[tuple(powers)]
        # The mean and the covariance are those of the points before any beyond the window were brought to its edge.
        eta = jnp.where(total > 2, eta, 0)
        features = self.scores(None, nodes.x, nodes.z)
        gaussian = np.where((total == 2) & (powers.max(0) == 2), -(0.5**0.5), 0)
        starts = jnp.stack([gaussian, gaussian if previous is None else previous])

        def task(degree: Array) -> tuple[Array, ...]:
            used = (total <= degree) & (window.has_spread[:, None] | (powers == 0)).all(0)
            return features, nodes.log_volume, eta, used

        def lower(last: Fit) -> Fit:
            args = lax.stop_gradient(task(last.degree - 2))
            theta, misfit = _descend(_exponential, lax.stop_gradient(starts) * args[3], args)
            return Fit(theta, last.degree - 2, misfit)

        none = Fit(jnp.zeros(len(total)), jnp.array(self.degree + 2.0), jnp.array(np.inf))
        found = lax.while_loop(lambda last: ~(last.misfit < FITTED) & (last.degree > 2), lower, none)
        return found._replace(theta=_minimum(_exponential, found.theta, task(found.degree)))


class UserFamily:
    """A family of the user's, whose densities are functions of the state itself."""

    def logs(self, theta: Numbers, x: Numbers, z: Numbers) -> Array:
        raise NotImplementedError

    def derivatives(self, theta: Array, window: Window, x: Array) -> tuple[Array, Array]:
        slope = jax.jacfwd(lambda x: self.logs(theta, x[:, None], None)[0])
        return jax.vmap(slope, 1, -1)(x), jax.vmap(jax.jacfwd(slope), 1, -1)(x)


@dataclass(frozen=True)
class Exponential(UserFamily):
    """The user's statistics."""

    given: laws.Statistics

    def logs(self, theta: Numbers, x: Numbers, z: Numbers) -> Array:
        return theta @ self.scores(theta, x, z)

    def scores(self, theta: Numbers, x: Array, z: Numbers) -> Array:
        return jax.vmap(lambda x: jnp.ravel(jnp.asarray(self.given.statistics(x), float)), 1, 1)(x)

    def fit(self, window: Window, nodes: Nodes, x: Array, weights: Array, previous: Array | None) -> Fit:
        eta = self.scores(None, x, None) @ weights
        features = self.scores(None, nodes.x, None) - eta[:, None]
        log_normal = -(nodes.z**2).sum(0) / 2
        gaussian, _ = least_squares(features, log_normal, jax.nn.softmax(log_normal + nodes.log_volume))
        starts = jnp.stack([0 * gaussian, gaussian, gaussian if previous is None else previous])
        return _fitted(
            _exponential, starts, (features, nodes.log_volume, 0 * eta, jnp.full(len(eta), window.has_spread.any()))
        )


@dataclass(frozen=True)
class General(UserFamily):
    """The user's densities. The cross-entropy need not be convex, so a fit follows one local minimum."""

    given: laws.Parametric

    def logs(self, theta: Numbers, x: Numbers, z: Numbers) -> Array:
        return jax.vmap(lambda x: jnp.reshape(self.given.logpdf(x, theta), ()), 1)(x)

    def scores(self, theta: Array, x: Array, z: Numbers) -> Array:
        return jax.jacfwd(self.logs)(theta, x, z).T

    def fit(self, window: Window, nodes: Nodes, x: Array, weights: Array, previous: Array | None) -> Fit:
        var = (window.root**2).sum(1)
        start = jnp.ravel(jnp.asarray(self.given.start(window.centre, jnp.sqrt(jnp.where(var > 0, var, 1))), float))
        starts = jnp.stack([start, start if previous is None else previous])
        found = _fitted(self._expand, starts, (nodes.x, nodes.log_volume, x, weights))
        # Where parameters are redundant, as a mixture's are at one Gaussian, the search ends anywhere along them.
        return found._replace(misfit=jnp.where(found.misfit < 1e-2, 0, found.misfit))

    def _expand(self, theta: Array, nodes: Array, log_volume: Array, x: Array, weights: Array) -> Expansion:
        def value(theta: Array) -> Array:
            return jax.nn.logsumexp(self.logs(theta, nodes, None) + log_volume) - weights @ self.logs(theta, x, None)

        q = jax.nn.softmax(self.logs(theta, nodes, None) + log_volume)
        scores = self.scores(theta, nodes, None)
        fisher = _covariance(scores - (scores @ q)[:, None], q)
        floor = jnp.diag(jnp.diag(fisher) + 1e-6 * (scores**2).mean(1) + (jnp.diag(fisher) == 0))
        curvature = jax.jacfwd(jax.grad(value))(theta)
        return Expansion(*jax.value_and_grad(value)(theta), curvature + 1e-9 * floor, fisher + 1e-2 * floor)


Family = Polynomials | Exponential | General


def least_squares(features: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """The least-squares coefficients of y on the features and a constant, and the mean square of what is left."""
    features = features - (features @ weights)[:, None]
    y = y - y @ weights
    cov = _covariance(features, weights)
    slopes = solve_positive(cov + jnp.diag(1e-13 * jnp.diag(cov) + (jnp.diag(cov) < 1e-200)), features @ (weights * y))
    return slopes, (y - slopes @ features) ** 2 @ weights


def _hermite(degrees: np.ndarray, z: Numbers) -> Numbers:
    """Orthonormal Hermite polynomials (degrees, n). Horner's rule vectorises, as a recurrence does not."""
    unit = np.eye(degrees.max() + 1)
    terms = np.array([np.pad(herme2poly(unit[k]), (0, len(unit) - 1 - k)) / math.factorial(k) ** 0.5 for k in degrees])
    return reduce(lambda total, term: total * z + term, terms.T[::-1, :, None])


def _covariance(centred: Array, weights: Array) -> Array:
    """About zero."""
    scaled = centred * weights
    return (scaled[:, None] * centred).sum(2) if len(centred) <= 8 else scaled @ centred.T


def _exponential(theta: Array, features: Array, log_volume: Array, eta: Array, used: Array) -> Expansion:
    """Of an exponential family, for target moments η. The features that are not `used` keep their θ."""
    logs = theta @ features + log_volume
    top = lax.stop_gradient(logs.max())
    masses = jnp.exp(logs - top)
    weights = masses / masses.sum()
    mean = features @ weights
    cov = jnp.where(used & used[:, None], _covariance(features, weights) - mean * mean[:, None], np.eye(len(eta)))
    cov *= 1 + 1e-14 * np.eye(len(eta))
    return Expansion(top + jnp.log(masses.sum()) - theta @ eta, jnp.where(used, mean - eta, 0), cov, cov)


class _Search(NamedTuple):
    iterations: Numbers
    damping: Array
    decrement: Array  # squared
    trial: Array  # the θ to try next
    theta: Array  # the best so far
    expansion: Expansion  # about that


def _descend(expand: Callable[..., Expansion], starts: Array, args: tuple[Array, ...]) -> tuple[Array, Array]:
    """Newton's method from the best of the starts, damped by Fisher's matrix as far as it takes to go downhill.

    Returns θ and the square of the last decrement.
    """

    def iterate(now: _Search) -> _Search:
        found = expand(now.trial, *args)
        better = found.value <= now.expansion.value + 1e-14 * (1 + abs(found.value))
        theta, here = jax.tree.map(partial(jnp.where, better), (now.trial, found), (now.theta, now.expansion))
        relaxed = jnp.where(now.damping > 0.1, now.damping / 4, now.damping / 64)
        damping = jnp.where(better, relaxed, 3 * now.damping + 1)
        change = solve_positive(here.curvature + damping * here.fisher, here.slope)
        return _Search(now.iterations + 1, damping, (1 + damping) * here.slope @ change, theta - change, theta, here)

    values = jax.vmap(lambda theta: expand(theta, *args).value)(starts)
    start = starts[jnp.argmin(jnp.where(jnp.isnan(values), jnp.inf, values))]
    unknown = jax.tree.map(lambda a: jnp.full(a.shape, jnp.inf), jax.eval_shape(expand, start, *args))
    first = _Search(0, jnp.zeros(()), jnp.array(np.inf), start, start, unknown)
    end = lax.while_loop(lambda now: (now.iterations < MOST_ITERATIONS) & ~(now.decrement < CONVERGED), iterate, first)
    return jnp.where(end.decrement < CONVERGED, end.trial, end.theta), end.decrement


def _fitted(expand: Callable[..., Expansion], starts: Array, args: tuple[Array, ...]) -> Fit:
    theta, misfit = _descend(expand, *lax.stop_gradient((starts, args)))
    return Fit(_minimum(expand, theta, args), jnp.array(np.inf), misfit)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimum(expand: Callable[..., Expansion], theta: Array, args: tuple[Array, ...]) -> Array:
    """θ, which is known to be the minimum, with the derivative that keeps it so."""
    return theta


@_minimum.defjvp
def _(
    expand: Callable[..., Expansion], primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    theta = _minimum(expand, *primals)
    here, change = jax.jvp(lambda args: expand(theta, *args), primals[1:], tangents[1:])
    return theta, -jnp.linalg.solve(here.curvature, change.slope)
