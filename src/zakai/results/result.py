"""The law of the state at each row of a table."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from zakai.core.solver import Solver
from zakai.errors import InputError
from zakai.laws import Law
from zakai.model.model import Model
from zakai.model.table import Table


class Laws(Protocol):
    """The whole law at each row, computed on demand."""

    def __getitem__(self, row: int, /) -> Law:
        """Cheap when rows are asked for in increasing order."""

    def quantiles(self, levels: np.ndarray, /) -> np.ndarray:
        """(rows, states, levels), at the cost of a pass over the data."""

    def diagnostics(self) -> dict[str, np.ndarray]:
        """Further figures for each row, by name."""


def read_levels(levels: float | Sequence[float] | np.ndarray) -> np.ndarray:
    """The user's levels of quantiles, as an array of the same shape."""
    asked = np.asarray(levels, float)
    if not asked.size or not ((asked > 0) & (asked < 1)).all():
        raise InputError(f"levels must lie strictly between 0 and 1, not {levels}.")
    return asked


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ResultData:
    """The numbers of a `Result`."""

    model: Model
    table: Table
    solver: Solver
    kind: str  # which rows each law is conditioned on: "filtered", "smoothed" or "predicted"
    loglik: float
    loglik_error: float | None
    moment_error: float | None  # of the worst mean or sd, in its row's sd
    row_loglik: np.ndarray  # (rows,) the log of each row's predictive density
    mean: np.ndarray  # (rows, states)
    sd: np.ndarray  # (rows, states)
    laws: Laws
    failed: Mapping[Any, str] = field(default_factory=dict)  # series that are left out, and why; then there is no total

    @property
    def method(self) -> str:
        """The name of the method that gave it."""
        return self.solver.name

    @property
    def states(self) -> tuple[str, ...]:
        """The names along the last axis of `mean` and `sd`."""
        return self.model.system.states

    @property
    def times(self) -> np.ndarray:
        """Each row's time as the data gave it: a number or a datetime64, which is in UTC if it had a zone."""
        return self.table.times

    @property
    def log_mass(self) -> np.ndarray:
        """At each row, the log-likelihood of its series so far: the log of the unnormalised filter's integral."""
        total, first = np.cumsum(self.row_loglik), self.table.rows.starts_series
        return total - (total - self.row_loglik)[first][np.cumsum(first) - 1]

    @cached_property
    def diagnostics(self) -> dict[str, np.ndarray]:
        """A method's own figures for each row: the projection filter's `residual` and `hellinger_bound`."""
        return self.laws.diagnostics() if self.solver.measures_residual else {}

    def law(self, row: int) -> Law:
        """The whole law at a row, counted from 0, or from the end if negative."""
        count = len(self.table)
        if not -count <= operator.index(row) < count:
            raise IndexError(f"there is no row {row}: the result has {count} rows, counted from 0")
        return self.laws[int(row) % count]

    def quantiles(self, levels: float | Sequence[float] | np.ndarray) -> np.ndarray:
        """Each state's quantiles at every row: (rows, states, levels), or (rows, states) for one number."""
        asked = read_levels(levels)
        return np.asarray(self.laws.quantiles(asked.ravel())).reshape(self.mean.shape + asked.shape)
