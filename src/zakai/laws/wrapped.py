"""Laws of angles: a law on the line, wrapped round a circle. Its density is the sum of the law's over all turns."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.chebyshev import chebpts1

from zakai.laws.continuous import Normal, StudentT, Symmetric, Uniform
from zakai.laws.law import Fault
from zakai.laws.multivariate import Elliptical, MultiStudentT, factor
from zakai.laws.named import Named, kernel, sum_present
from zakai.numerics.precision import namespace
from zakai.numerics.special import LOG_2PI

TURNS = 16
"""On either side, that are summed one by one. The rest are integrated."""

_NODES = (chebpts1(10) + 1) / 8
"""Squared distances from the centre, in periods, at which the sum over the far turns is found."""

_TO_POWERS = np.linalg.inv(np.vander(8 * _NODES - 1))

_CORRECTION = np.array([367, -4691, 52558, -52558, 4691, -367]) / 967680
"""Euler and Maclaurin's: from three terms on either side of a cut, what the integral beyond has over the sum."""


class Wrapped(Named):
    """A law of `WRAPPABLE` kind, with a period for each component. A component whose period is 0 is left on the line.

    Draws lie within half a period of 0. `mean` and `sd` are those of the law on the line.
    """

    def __init__(self, law: Any, period: Any) -> None:
        self.law, self.period = law, namespace(period).broadcast_to(period, law.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.law.shape

    @property
    def heavy(self) -> bool:
        return self.law.heavy

    @property
    def mean(self) -> Any:
        return self.law.mean

    @property
    def sd(self) -> Any:
        return self.law.sd

    @kernel
    def logpdf(self, x: Any) -> Array:
        if isinstance(self.law, Elliptical):
            return jnp.vectorize(self.log_likelihood, signature="(n)->()")(x)
        return _log_density(self.law, self.period, x)

    @kernel
    def log_likelihood(self, y: Any) -> Array:
        return _joint(self.law, self.period, y) if isinstance(self.law, Elliptical) else sum_present(self, y)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return shortest(self.law._sample(key, shape), self.period)

    def marginal(self, i: int) -> Any:
        law, period = self.law.marginal(i), self.period.reshape(-1)[i]
        return law if namespace(period) is np and period == 0 else Wrapped(law, period)

    def corners(self, y: Any) -> Any:
        found, period = self.law.corners(y).reshape(-1, self.size), self.period.reshape(-1)
        return jnp.where(period > 0, jnp.sin(np.pi * found / _positive(period)), found).ravel()

    def landmarks(self) -> tuple[Any, Any]:
        return self.law.landmarks()

    def arguments(self) -> Iterator[tuple[str, Any]]:
        return self.law.arguments()

    def faults(self) -> Iterator[Fault]:
        return self.law.faults()

    def _invalid(self) -> Any:
        return self.law._invalid()


WRAPPABLE = Symmetric, Uniform, Elliptical


def is_wrapped(law: Any) -> bool:
    return isinstance(law, Wrapped)


def unwrapped(law: Any) -> Any:
    """The law, or laws, on the line."""
    return jax.tree.map(lambda part: part.law if is_wrapped(part) else part, law, is_leaf=is_wrapped)


def periods(law: Any) -> Any:
    """Of each component of a law, or of the parts of a mixture; 0 for a component on the line."""
    found = (part.period for part in jax.tree.leaves(law, is_wrapped) if is_wrapped(part))
    return next(found, np.zeros(law.shape))


def shortest(change: Any, period: Any) -> Any:
    """The same change of angle, the short way round. A period of 0 leaves it as it is."""
    if namespace(period) is np and not np.any(period):
        return change
    return change - period * jnp.round(change / _positive(period))


def _positive(period: Any) -> Any:
    return namespace(period).where(period > 0, period, 1.0)


def _log_density(law: Symmetric | Uniform, period: Any, x: Any) -> Array:
    """For each component."""
    if namespace(period) is np and not period.any():
        return law.logpdf(x)
    turn = _positive(period)
    if isinstance(law, Uniform):
        turns = jnp.ceil((law.high - x) / turn) - jnp.ceil((law.low - x) / turn)
        found = jnp.log(jax.lax.stop_gradient(turns)) + law.logpdf((law.low + law.high) / 2)
    else:
        tame = law._tamed()
        u, step = shortest(x - tame.loc, turn) / turn, turn / tame.scale
        found = _normal_over_turns(u, step) if isinstance(tame, Normal) else _over_turns(tame, u, step)
        found += law._poison() - jnp.log(tame.scale)
    return found if namespace(period) is np and period.all() else jnp.where(period > 0, found, law.logpdf(x))


def _over_turns(law: Symmetric, u: Array, step: Any) -> Array:
    """log Σ f(step (u + k)) over whole k, for the law's standard density f and |u| ≤ ½. It is right to about 1e-9.

    The three nearest terms are summed. The rest is smooth and even in u, so it is interpolated from a few nodes, which
    serve every state unless the law's spread depends on the state.
    """
    axes = (1,) * max(np.ndim(step), np.ndim(getattr(law, "df", 0)))
    nodes = np.sqrt(_NODES).reshape(-1, *axes) * np.array([1, -1]).reshape(2, 1, *axes)
    weights = np.ones(TURNS + 2)
    weights[-3:] = 0
    weights[-6:] -= _CORRECTION
    opposite = law._standard(step / 2)  # no nearest term is less, so terms in this unit cannot overflow
    terms = jnp.exp(law._standard(step * (np.arange(2, TURNS + 4).reshape(-1, 1, 1, *axes) + nodes)) - opposite)
    beyond = jnp.exp(law._beyond(step * (TURNS + 0.5 + nodes)) - opposite) / step
    far = jnp.tensordot(_TO_POWERS, (jnp.tensordot(weights, terms, 1) + beyond).sum(0), 1)

    nearest, rest = law._standard(step * u), 0.0
    for coefficient in far:
        rest = rest * (8 * u * u - 1) + coefficient
    others = jnp.exp(law._standard(step * (u - 1)) - nearest) + jnp.exp(law._standard(step * (u + 1)) - nearest)
    return nearest + jnp.log1p(others + rest * jnp.exp(opposite - nearest))


def _normal_over_turns(u: Array, step: Any) -> Array:
    """`_over_turns` for the normal law, to 1e-11: nine terms if it is narrow, and else two of its Fourier series."""
    wide = step < 1.7
    sides = [jnp.exp(-(step**2) * (0.5 + side)) for side in (u, -u)]
    q = sides[0] * sides[1]
    others = sum(a * (1 + a * q * (1 + a * q**2 * (1 + a * q**3))) for a in sides)
    wave = 2 * jnp.exp(-2 * (np.pi / step) ** 2) * jnp.cos(2 * np.pi * u)
    level = jnp.where(wide, -jnp.log(step), -((step * u) ** 2 + LOG_2PI) / 2)
    return level + jnp.log1p(jnp.where(wide, wave, others))


def _joint(law: Elliptical, period: Any, y: Array) -> Array:
    """The cells that are present, each given those before it, with the angles last.

    That is the wrapped law if there is one angle. Of several, each is given the others as read the short way round.
    """
    order = namespace(period).argsort(period > 0, stable=True)
    present, period = ~jnp.isnan(y[order]), period[order]
    residual = jnp.where(present, y[order] - jnp.asarray(law.loc)[order], 0)
    cov = jnp.where(present[:, None] & present, jnp.asarray(law.cov)[order][:, order], np.eye(len(y)))
    columns, pivots = factor(cov, jnp)
    total = squared = count = jnp.zeros(())
    for j, column in enumerate(columns):
        own: Symmetric = Normal(0, jnp.sqrt(pivots[j]))
        if isinstance(law, MultiStudentT):
            own = StudentT(law.df + count, 0, own.scale * jnp.sqrt((law.df + squared) / (law.df + count)))
        total += jnp.where(present[j], _log_density(own, period[j], residual[j]), 0)
        e = shortest(residual[j], period[j])
        residual, squared, count = residual - e * column, squared + e**2 / pivots[j], count + present[j]
    return total + jnp.where(law._invalid() & present.any(), jnp.nan, 0)
