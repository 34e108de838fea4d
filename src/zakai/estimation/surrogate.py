"""The particle filter's likelihood as a smooth objective.

Resampling makes that likelihood jump, so it has no gradient. The unscented filter's is smooth and of much the same
shape, and their difference changes slowly. So the search maximises the unscented likelihood, plus a parabola through
that difference along each axis of the peak. It measures the difference again wherever the peak moves out of reach.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zakai.core.failures import ToleranceNotMet
from zakai.core.problem import Purpose
from zakai.core.progress import announce
from zakai.core.solve import solve
from zakai.errors import AccuracyError
from zakai.estimation.objective import LogLikelihood, Ranges
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.maximum import Maximum
from zakai.numerics.trust_region import Evaluation, scales
from zakai.solvers import SURROGATE
from zakai.solvers.auto import pose
from zakai.solvers.options import Options

TOL = 0.15
"""Of each run of the particle filter, if the user set none. It places the peak to a fifteenth of a standard error."""

REACH = 1.5
"""The difference is measured so many standard errors to either side of the peak."""

TRUST = 4.0
"""A parabola levels out at so many times that reach."""

ROUNDS = 6
"""A peak that has not settled after so many corrections is one that the unscented filter cannot lead to."""


class QuadraticCorrection(NamedTuple):
    """level + Σ (slope s + bend s²), where s is the saturated distance from the centre along each axis."""

    centre: np.ndarray
    inverse: np.ndarray  # (axes, coordinates) from a change in u to distances, in reaches
    level: float
    slope: np.ndarray
    bend: np.ndarray

    def distances(self, u: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.inverse @ np.nan_to_num(u - self.centre, posinf=1e9, neginf=-1e9)

    def serves(self, u: np.ndarray, axes: np.ndarray) -> bool:
        """Whether a peak at u with these axes lies among the points that were measured, and is not much wider."""
        return bool(
            np.linalg.norm(self.distances(u)) <= 1 and (np.linalg.norm(self.inverse @ axes.T, axis=0) < 1.4).all()
        )

    def times(self, factor: float) -> "QuadraticCorrection":
        return self._replace(level=factor * self.level, slope=factor * self.slope, bend=factor * self.bend)

    def at(self, u: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and its gradient."""
        s, unit = np.tanh(self.distances(u) / TRUST), np.tanh(1 / TRUST)
        value = self.level + self.slope @ s / unit + self.bend @ (s / unit) ** 2
        return value, (self.slope + 2 * self.bend * s / unit) * (1 - s**2) / (unit * TRUST) @ self.inverse


class SurrogateLikelihood(LogLikelihood):
    """Its plans are the unscented filter's. The method in `options` is the Monte Carlo solver that corrects them."""

    def __init__(self, model: Model, table: Table, options: Options, ranges: Ranges) -> None:
        self._sampling, self._errors = options, list[float]()
        self._patches: list[QuadraticCorrection] = []
        self._weight = 1.0  # of the unscented filter's log-likelihood
        super().__init__(model, table, Options(SURROGATE), ranges)

    @property
    def method(self) -> str:
        return self._sampling.method.name

    @property
    def notes(self) -> list[str]:
        return [
            f"The unscented filter led the search, and {len(self._errors)} runs of the particle filter corrected it. "
            f"They leave a Monte Carlo error of about {np.median(self._errors) / REACH:.1g} se in each estimate."
        ]

    def evaluate(self, u: np.ndarray, floor: float = -np.inf) -> Evaluation:
        correction = sum(patch.at(u)[0] for patch in self._patches)
        value, error = super().evaluate(u, (floor - correction) / self._weight)
        return Evaluation(self._weight * value + correction, error)

    def grad(self, u: np.ndarray) -> np.ndarray:
        return sum((patch.at(u)[1] for patch in self._patches), self._weight * super().grad(u))

    def reported_error(self, error: float) -> float:
        return error

    def final_value(self, u: np.ndarray) -> Evaluation:
        """A run of the particle filter, independent of those before."""
        model, count = self.model_at(u), len(self._errors)
        announce(f"particle filter, run {count + 1}")
        sampler = self._sampling.method
        options = replace(self._sampling, method=replace(sampler, seed=(sampler.seed + count) % 2**63))
        solver, problem = pose(model, self.table, options, Purpose.LIKELIHOOD)
        try:
            found = solve(model, solver, problem if problem.strict else replace(problem, tol=TOL)).estimate
        except ToleranceNotMet as short:
            raise AccuracyError(
                f"The particle filter fails at {self._written(u)}, where the fit has led. If a noise has fallen to 0 "
                f"there, give it a min or fix it; or fit with the method ukf, and run check. {short}"
            ) from None
        self._errors.append(float(found.loglik_error))
        return Evaluation(float(found.loglik.sum()), self._errors[-1])

    def revise(self, maximum: Maximum) -> bool:
        point = maximum.point
        values, vectors = point.eigen()
        axes = (REACH * vectors * point.widths[:, None] / np.sqrt(np.maximum(values, 1e-12))).T
        axes /= np.maximum(1, abs(axes / scales(self, point)).max(1, keepdims=True))
        if self._patches and self._patches[-1].serves(point.u, axes):
            self._confirm_ends(maximum)
            return False
        if len(self._patches) == ROUNDS:
            raise self._misled(point.u, f"the peak had not settled after {ROUNDS} corrections")
        stencil = [point.u, *(point.u + side * axis for side in (-1, 1) for axis in axes)]
        own, found, errors = np.array([self._measure(u) for u in stencil]).T
        noise = (errors[1:].reshape(2, -1) ** 2).sum(0) / 4
        (_, bend), (_, true_bend) = _parabolas(own), _parabolas(found)
        # A peak that is too sharp is flattened first: a parabola that cancelled most of it would leave its skew.
        sharp = (bend < -0.3) & (_significant(true_bend - bend, noise + errors[0] ** 2) > 0)
        share = np.clip(np.min(true_bend[sharp] / bend[sharp], initial=1), 0.1, 1)
        slope, bend = map(_significant, _parabolas(found - share * own), (noise, noise + errors[0] ** 2))
        inverse = np.linalg.inv(axes[:, point.free].T) @ np.eye(len(point.u))[point.free]
        patch = QuadraticCorrection(point.u, inverse, found[0] - share * own[0], slope, bend)
        self._weight *= share
        self._patches = [*(old.times(share) for old in self._patches), patch]
        return True

    def _measure(self, u: np.ndarray) -> tuple[float, float, float]:
        """The surrogate's value, what the particle filter finds, and its error."""
        if (own := self.evaluate(u).value) == -np.inf:
            raise self._misled(u, "it breaks down close to the peak")
        return own, *self.final_value(u)

    def _confirm_ends(self, maximum: Maximum) -> None:
        """A parameter that the search left at a limit, or found idle, must be no better elsewhere with particles."""
        u = maximum.point.u
        for i, side in maximum.limits.items():
            assert maximum.last_inside is not None
            beside = u[i] + np.array([-1, 1]) * scales(self, maximum.point)[i]
            for value in [maximum.last_inside[i]] if side else beside:
                own, found, error = self._measure(np.where(np.arange(len(u)) == i, value, u))
                if abs(found - own) > 0.5 + 4 * error:
                    raise self._misled(u, f"it does not see what the data say of {self.names[i]}")

    def _misled(self, u: np.ndarray, cause: str) -> AccuracyError:
        other = "the grid" if self.model.system.dim <= 3 else "enkf or projection, and run check"
        return AccuracyError(
            f"The unscented filter cannot lead the particle filter's fit near {self._written(u)}: {cause}. Try {other}."
        )

    def _written(self, u: np.ndarray) -> str:
        return ", ".join(f"{name} = {x:.4g}" for name, x in zip(self.names, self.coordinates.constrain(u), strict=True))


def _parabolas(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each axis's slope and bend, from the values at the centre, then behind it, and then ahead."""
    behind, ahead = values[1:].reshape(2, -1)
    return (ahead - behind) / 2, (ahead + behind) / 2 - values[0]


def _significant(estimates: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Zero if within two standard errors of it, so that noise alone gives a ridge no peak."""
    return np.where(estimates**2 > 4 * variances, estimates, 0)
