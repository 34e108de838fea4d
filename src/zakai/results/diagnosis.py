"""Each row against its one-step prediction, and the tests of those residuals.

If the model is right, the probability integral transforms (PIT) uₖ = P(Yₖ ≤ yₖ | y₁, …, yₖ₋₁) are independent and
uniform (Rosenblatt, 1952). Their normal scores are then white noise.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zakai.arguments import whole
from zakai.io.export import times_as_text
from zakai.laws import Normal
from zakai.model.model import Model
from zakai.model.table import Table


class Surprise(NamedTuple):
    """A cell of the data, and how unlikely it was."""

    row: int  # in the result, from 0
    where: str  # in the source
    time: str
    column: str
    value: float
    tail: float
    loglik: float


def _ljung_box(z: np.ndarray) -> float:
    """The p-value of Ljung and Box (1978), with up to ten lags."""
    from scipy.stats import chi2

    lags = np.arange(1, min(len(z) // 5, 10) + 1)
    z = z - z.sum() / max(len(z), 1)
    if not lags.size or not z.any():
        return np.nan
    correlations = np.array([z[lag:] @ z[:-lag] for lag in lags]) / (z @ z)
    return float(chi2.sf(len(z) * (len(z) + 2) * (correlations**2 / (len(z) - lags)).sum(), len(lags)))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DiagnosisData:
    """The numbers of a `Diagnosis`."""

    model: Model
    table: Table
    method: str
    loglik: float
    loglik_error: float | None
    row_loglik: np.ndarray  # (rows,) the log of each row's predictive density
    pit: np.ndarray  # (rows, columns) the predictive distribution function at the value, uniform if the model is right
    log_tail: np.ndarray  # (rows, columns) of twice the chance of a value as far out on its side, at most 1

    @property
    def columns(self) -> tuple[str, ...]:
        return self.model.system.columns

    @property
    def times(self) -> np.ndarray:
        return self.table.times

    @cached_property
    def uniformity(self) -> dict[str, float]:
        """For each column, the p-value of Kolmogorov and Smirnov's test that its PIT values are uniform."""
        from scipy.stats import kstest

        known = {name: pit[~np.isnan(pit)] for name, pit in zip(self.columns, self.pit.T, strict=True)}
        return {name: float(kstest(pit, "uniform").pvalue) if pit.size else np.nan for name, pit in known.items()}

    @cached_property
    def innovations(self) -> np.ndarray:
        """The PIT values as normal scores: white noise of sd 1 if the model is right."""
        return Normal(0, 1).quantile(np.clip(self.pit, 1e-16, 1 - 1e-16))

    @cached_property
    def whiteness(self) -> dict[str, float]:
        """For each column, the p-value of Ljung and Box's test that its innovations are uncorrelated."""
        return {name: _ljung_box(z[~np.isnan(z)]) for name, z in zip(self.columns, self.innovations.T, strict=True)}

    def surprising(self, count: int = 5) -> list[Surprise]:
        """The rows furthest out in a tail of their prediction. Those whose tails are unknown follow, by density."""
        y, table = self.table.rows.y, self.table
        logs = np.where(np.isnan(y), np.inf, np.nan_to_num(self.log_tail, nan=1, neginf=-np.inf))
        worst, column = logs.min(1), logs.argmin(1)
        rows = np.lexsort((self.row_loglik, worst))[: min(whole("count", count), (worst < np.inf).sum())].tolist()
        return [
            Surprise(
                row,
                table.where(row),
                times_as_text(table.times[[row]])[0],
                self.columns[column[row]],
                *map(float, (y[row, column[row]], np.exp(self.log_tail[row, column[row]]), self.row_loglik[row])),
            )
            for row in rows
        ]
