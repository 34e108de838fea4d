"""A law as quadrature needs it: its log density on arrays, and where its mass lies."""

from dataclasses import dataclass
from functools import cache, cached_property, singledispatch
from itertools import product
from typing import Any

import numpy as np

from zakai.laws.combined import Censored, Mixture
from zakai.laws.continuous import Normal, VonMises
from zakai.laws.discrete import Point
from zakai.laws.divergences.closed import covariance, square_root
from zakai.laws.law import Law
from zakai.laws.multivariate import Elliptical, MultiNormal
from zakai.laws.named import Named, Scalar, holds

Rule = tuple[np.ndarray, np.ndarray]
"""Points (n, dim) and weights, whose sums approximate expectations."""

_WIDTHS = np.array([-16, -11, -8, -6, -4.5, -3, -2, -1, 0, 1, 2, 3, 4.5, 6, 8, 11, 16])


@dataclass(frozen=True, eq=False)
class View:
    """Any law with a `logpdf`. Representations that know more of themselves register subclasses with `view`."""

    law: Any
    exact = True  # the density is known however far out

    def log(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        """The log density at points (n,) or (n, dim), and by how many nats it may be too high where it is a guess."""
        law, count = self.law, len(x)
        if isinstance(law, Normal) and not law.shape:
            return -(((x - law.loc) / law.scale) ** 2) / 2 - np.log(law.scale * np.sqrt(2 * np.pi)), 0.0
        if isinstance(law, Normal | MultiNormal) and x.ndim == 2:
            root, inverse = self._root
            squares = (((x - law.loc) @ inverse.T) ** 2).sum(1)
            return -squares / 2 - np.linalg.slogdet(root * np.sqrt(2 * np.pi))[1], 0.0
        if isinstance(law, Named):  # it compiles for each length
            x = x[np.minimum(np.arange(2048 * 8 ** max(0, (count - 1).bit_length() // 3 - 3)), count - 1)]
        x = x.reshape(-1, *law.shape)
        found = np.reshape(law.logpdf(x), (len(x), -1)).sum(1)
        outside = ((x < law.support[0]) | (x > law.support[1])).reshape(len(x), -1).any(1)
        return np.where(outside, -np.inf, found)[:count], 0.0

    @cached_property
    def _root(self) -> tuple[np.ndarray, np.ndarray]:
        return square_root(covariance(self.law))

    @property
    def flat(self) -> bool:
        """Whether the law lies on a subspace, and so has no density."""
        return isinstance(self.law, MultiNormal) and len(self._root[1]) < self.law.size

    @property
    def period(self) -> float:
        """Of a density on the line that repeats."""
        return 2 * np.pi if isinstance(self.law, Named) and holds(self.law, VonMises) else np.inf

    @property
    def ends(self) -> tuple[float, float]:
        low, high = self.law.support
        return float(np.min(low)), float(np.max(high))

    def knots(self) -> np.ndarray:
        """Points of the line, between which the density is easy to integrate."""
        centres, widths = self.law.landmarks()
        return (np.ravel(centres)[:, None] + np.ravel(widths)[:, None] * _WIDTHS).ravel()

    def atoms(self) -> Rule | None:
        """The points that have a probability of their own, with it, if they can be listed."""
        law = self.law
        if isinstance(law, Point):
            return np.reshape(law.value, (1, -1)), np.ones(1)
        if isinstance(law, Censored) and not law.discrete and law.size == 1:
            ends = np.ravel([end for end in (law.low, law.high) if np.isfinite(end)])
            return ends[:, None], np.exp(law.logpdf(ends))
        return None

    def rule(self, level: int) -> Rule:
        """For several dimensions. Each level has more points than the one before, and reaches further."""
        law, (z, weights) = self.law, normal_rule(self.law.size, level)
        if isinstance(law, Normal | MultiNormal):
            return law.loc + z @ self._root[0].T, weights
        if isinstance(law, Mixture):
            points, shares = zip(*(view(part).rule(level) for part in law.parts), strict=True)
            return np.concatenate(points), np.concatenate(np.array(law.weights)[:, None] * shares) / sum(law.weights)
        if isinstance(law, Scalar):
            return law.quantile(np.clip(Normal(0, 1).cdf(z), 1e-300, 1 - 2e-16)), weights
        centres, widths = (np.reshape(part, (-1, law.size)) for part in law.landmarks())
        centre, root = centres.mean(0), np.diag(np.sqrt((widths**2).mean(0) + centres.var(0)))
        if isinstance(law, Elliptical):
            root = np.linalg.cholesky(law.cov)
        # Importance sampling, from a law with heavier tails whose centre and axes are learnt on the way.
        radius = np.linalg.norm(z, axis=1, keepdims=True)
        bend = 0.5 if law.heavy else 0.05
        stretch = np.exp(bend * radius**2 / (law.size + 1))
        log_volume = radius**2 / 2 + law.size * np.log(stretch) + np.log1p(2 * np.log(stretch))
        for _ in range(1 if law.heavy else 3):
            x = centre + z * stretch @ root.T
            scale = np.linalg.slogdet(root * np.sqrt(2 * np.pi))[1]
            found = weights * np.exp(self.log(x)[0] + log_volume[:, 0] + scale)
            centre = np.average(x, 0, found + 1e-300)
            root = np.linalg.cholesky(np.cov(x.T, aweights=found + 1e-300, ddof=0) + 0.01 * root @ root.T)
        return x, found


@singledispatch
def view(law: Law) -> View:
    return View(law)


@dataclass(frozen=True, eq=False)
class Wrapped(View):
    """A law whose states with a finite period are angles."""

    inner: View
    periods: np.ndarray

    def log(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        turn = np.where(np.isfinite(self.periods), self.periods, 0)
        x = x - turn * np.round((x - self.law.mean) / self.periods)
        counts = np.ceil(np.minimum(8 * np.ravel(self.law.sd) / self.periods, 12) - 0.5).astype(int)
        shifts = turn * np.array(list(product(*(range(-n, n + 1) for n in counts))))
        logs, slacks = zip(*(self.inner.log(x + shift) for shift in shifts), strict=True)
        total = np.logaddexp.reduce(logs)
        return total, sum(np.nan_to_num(np.exp(log - total)) * slack for log, slack in zip(logs, slacks, strict=True))

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.inner.exact

    @property
    def period(self) -> float:
        return float(self.periods[0])

    def knots(self) -> np.ndarray:
        return self.inner.knots()

    def rule(self, level: int) -> Rule:
        return self.inner.rule(level)


@cache
def normal_rule(dim: int, level: int) -> Rule:
    """For the standard normal law: a turned lattice in a ball up to three dimensions, and Sobol' points beyond."""
    if dim > 3:
        from scipy.special import ndtri
        from scipy.stats import qmc

        z = ndtri(qmc.Sobol(dim, seed=level).random_base2(12 + level) + 2.0**-31)
        z -= z.mean(0)  # so that quadratics come out exactly
        return np.linalg.solve(np.linalg.cholesky(z.T @ z / len(z)), z.T).T, np.full(len(z), 1 / len(z))
    radius, step = 6 + level / 2, (0.5 if dim == 2 else 0.8) * 0.7**level
    line = step * np.arange(-(radius // step), radius // step + 1)
    z = np.stack(np.meshgrid(*[line] * dim), -1).reshape(-1, dim)
    # Turning it keeps its lines off any kink that follows an axis.
    z = z[(z**2).sum(1) < radius**2] @ np.linalg.qr(np.random.default_rng(level).normal(size=(dim, dim)))[0]
    weights = np.exp(-(z**2).sum(1) / 2)
    return z, weights / weights.sum()
