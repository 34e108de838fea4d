"""What `check` found, and the forms that it can take."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from zakai.diagnostics.approximation_error.combine import UNRESOLVED, Errors
from zakai.display.presented import Presented
from zakai.display.verdict import CONDITIONS, summarise_check, verdict
from zakai.inference.result import Result, by_row, defined
from zakai.io.export import Export
from zakai.solvers.gaussian.bounds import Budget

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CLOSE, EXACT = 0.1, 1e-3
"""Errors of the mean in sds, or Hellinger distances, below which a filter has these grades."""


class Proven(NamedTuple):
    """At each row, NaN where a condition fails; and the budget, or why there is none."""

    local: np.ndarray
    stepping: np.ndarray
    factor: np.ndarray
    budget: Budget | str


@dataclass(frozen=True, eq=False, repr=False)
class Check(Presented):
    """An approximate filter's distance from the optimal one. What is unknown is NaN.

    `hellinger_bound`, `bayes_factor` and `budget` are proven bounds, under `conditions`. All else is an estimate.
    """

    result: Result  # of the filter itself
    reference: str
    _errors: Errors
    _proven: Proven
    notes: tuple[str, ...] = ()

    conditions = CONDITIONS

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
        """Rows × states: the optimal mean less the filter's, in the filter's sds."""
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
        return self._proven.local

    @property
    def time_step_error(self) -> np.ndarray:
        """In sds, between a Gaussian filter as it was run and its equations, to which the bounds apply."""
        return self._proven.stepping

    @property
    def bayes_factor(self) -> np.ndarray:
        """Each row multiplies an inherited error in total variation by at most this."""
        return self._proven.factor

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

    @property
    def verdict(self) -> str:
        """One line, which says what to use instead if anything."""
        return verdict(self)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. What is undefined is None."""
        numbers = "loglik loglik_error optimal_loglik optimal_loglik_error mean_error hellinger_error resolution"
        return {
            "method": self.method,
            "reference": self.reference,
            "rows": len(self.status),
            **{name: defined(getattr(self, name)) for name in numbers.split()},
            "lost_rows": self.lost_rows.tolist(),
            "grade": self.grade,
            "verdict": self.verdict,
            "bounds": {
                "hellinger_bound": _span(self.hellinger_bound),
                "time_step_error": _span(self.time_step_error),
                "bayes_factor": _span(self.bayes_factor),
                "budget": self.budget and self.budget._asdict(),
                "no_budget": self.no_budget,
                "conditions": CONDITIONS,
            },
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        return summarise_check(self)

    def _draw(self) -> "Figure":
        from zakai.display.distances import draw_check

        return draw_check(self)

    @property
    def _inputs(self) -> list[Path]:
        return [Path(self.result.table.source)]

    @property
    def _export(self) -> Export:
        result, values = self.result, dict[str, np.ndarray]()
        for name, mean, sd, shift in zip(result.states, result.mean.T, result.sd.T, self.shift.T, strict=True):
            values |= {f"{name}_mean": mean, f"{name}_sd": sd, f"{name}_shift": shift}
        values |= {"loglik": result.row_loglik, "optimal_loglik": self._errors.row_loglik}
        values |= {"mean_error": np.sqrt((self.shift**2).mean(1)), "lost": self._errors.lost.astype(int)}
        for name in ("hellinger", "mass_outside", "status", "hellinger_bound", "time_step_error", "bayes_factor"):
            values[name] = getattr(self, name)
        values["bayes_factor"] = np.where(np.isinf(self.bayes_factor), np.nan, self.bayes_factor)
        facts = {name: fact for name, fact in self.to_dict().items() if not isinstance(fact, list)}
        return by_row(result.table, values, facts)


def _span(values: np.ndarray) -> dict[str, Any] | None:
    known = values[np.isfinite(values)]
    return {"median": float(np.median(known)), "max": float(known.max()), "rows": known.size} if known.size else None
