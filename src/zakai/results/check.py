"""Estimates of an approximate filter's distance from the optimal one, and proven bounds on it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zakai.results.result import ResultData
from zakai.solvers.references import Budget, Reference

CONDITIONS = {
    "hellinger_bound": "one gap alone: smooth coefficients, no wall within reach, and exact time steps",
    "bayes_factor": "one row alone: an exact Bayes step, in total variation",
    "budget": "on average over data drawn from the model, not on these data; three standard errors included",
}

SHARP, COARSE, MISSING, UNRESOLVED, UNPROBED = "sharp", "coarse", "mass missing", "unresolved", "not probed"


class Errors(NamedTuple):
    """Estimates of a filter's distance from the optimal one. What is unknown is NaN."""

    shift: np.ndarray  # (rows, states) the optimal mean less the filter's, in the filter's sds
    hellinger: np.ndarray
    outside: np.ndarray  # the optimal law's mass outside the filter's
    lost: np.ndarray
    status: np.ndarray
    row_loglik: np.ndarray  # the optimal filter's
    loglik: float  # the optimal filter's
    loglik_se: float
    mean_error: float
    noise: float  # the least mean_error that could be told from zero


CLOSE, EXACT = 0.1, 1e-3
"""Errors of the mean in sds, or Hellinger distances, below which a filter has these grades."""


class Proven(NamedTuple):
    """At each row, NaN where a condition fails; and the budget, or why there is none."""

    hellinger_bound: np.ndarray
    time_step_error: np.ndarray
    bayes_factor: np.ndarray
    budget: Budget | str


def spread_of(values: np.ndarray) -> dict[str, float] | None:
    """The median, the maximum and the number of the finite values, if there are any."""
    known = values[np.isfinite(values)]
    return {"median": float(np.median(known)), "max": float(known.max()), "rows": known.size} if known.size else None


@dataclass(frozen=True, eq=False, repr=False)
class CheckData:
    """The numbers of a `Check`."""

    result: ResultData
    against: Reference
    _errors: Errors
    _proven: Proven
    notes: tuple[str, ...] = ()

    conditions = CONDITIONS

    @property
    def reference(self) -> str:
        """The name of what stood in for the optimal filter."""
        return self.against.name

    @property
    def method(self) -> str:
        return self.result.method

    @property
    def loglik(self) -> float:
        """The filter's own."""
        return self.result.loglik

    @property
    def optimal_loglik(self) -> float:
        return self._errors.loglik

    @property
    def optimal_loglik_error(self) -> float:
        """The reference's own error: the grid's cautious one, or a standard error."""
        return self._errors.loglik_se

    @property
    def loglik_error(self) -> float:
        return abs(self.optimal_loglik - self.loglik)

    @property
    def mean_error(self) -> float:
        """The root mean square over rows and states, in the filter's own sds."""
        return float(self._errors.mean_error)

    @property
    def resolution(self) -> float:
        """A `mean_error` below this is within the reference's own error."""
        return float(self._errors.noise)

    @property
    def hellinger_error(self) -> float:
        """The root mean square of `hellinger`."""
        known = self.hellinger[~np.isnan(self.hellinger)]
        return float(np.sqrt(np.mean(known**2))) if known.size else np.nan

    @property
    def shift(self) -> np.ndarray:
        """(rows, states): the optimal mean less the filter's, in the filter's sds."""
        return self._errors.shift

    @property
    def hellinger(self) -> np.ndarray:
        """Each row's distance, from 0 to √2."""
        return self._errors.hellinger

    @property
    def mass_outside(self) -> np.ndarray:
        """The optimal law's mass where the filter's has next to none."""
        return self._errors.outside

    @property
    def lost_rows(self) -> np.ndarray:
        """The rows, from 0, at which that is over 2%."""
        return np.flatnonzero(self._errors.lost)

    @property
    def status(self) -> np.ndarray:
        """How well each row's error is known: sharp, coarse, mass missing, not probed or unresolved."""
        return self._errors.status

    @property
    def hellinger_bound(self) -> np.ndarray:
        """On the distance that the gap before each row adds."""
        return self._proven.hellinger_bound

    @property
    def time_step_error(self) -> np.ndarray:
        """In sds, between a Gaussian filter as it was run and its equations, to which the bounds apply."""
        return self._proven.time_step_error

    @property
    def bayes_factor(self) -> np.ndarray:
        """Each row multiplies an inherited error in total variation by at most this."""
        return self._proven.bayes_factor

    @property
    def budget(self) -> Budget | None:
        return None if isinstance(self._proven.budget, str) else self._proven.budget

    @property
    def no_budget(self) -> str | None:
        """Why there is none."""
        return self._proven.budget if isinstance(self._proven.budget, str) else None

    @property
    def grade(self) -> str:
        """The verdict's first word: lost, poor, unresolved, close or exact."""
        if self.lost_rows.size:
            return "lost"
        if self.mean_error > max(CLOSE, self.resolution) or self.hellinger_error > 2 * CLOSE * self._width:
            return "poor"
        if np.isnan(self.mass_outside).mean() > 0.1 or not self.resolution < CLOSE or np.isnan(self.mean_error):
            return UNRESOLVED
        return "close" if np.fmax(self.mean_error + self.resolution, self.hellinger_error) > EXACT else "exact"

    @property
    def _width(self) -> float:
        """The same small error in every state gives a distance that grows as this."""
        return min(len(self.result.states), 9) ** 0.5
