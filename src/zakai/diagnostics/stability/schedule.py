"""When a model is observed, as far as a proof needs to know."""

from typing import NamedTuple

import numpy as np

from zakai.model import continuous_observation
from zakai.model.system import System
from zakai.model.table import Steps, Table
from zakai.model.terms import Values


class Schedule(NamedTuple):
    """A table's rows; or two rows that stand for complete ones at a regular spacing; or none."""

    rows: Steps | None
    given: bool  # the rows are a table's, so their times, inputs and readings may be used
    start: float = 0.0  # otherwise, the time from which the model runs

    @classmethod
    def of(cls, system: System, params: Values, table: Table) -> "Schedule":
        """A continuous column is missing only in a gap that its record does not cover."""
        rows, marked = table.rows, continuous_observation.columns(system, params)
        if not rows.dt[~rows.starts_series].any():
            return cls.without_data(system, None, float((rows.start).min()))
        return cls(
            rows._replace(
                y=np.where(marked & (rows.dt[:, None] == 0), 0, continuous_observation.slopes(system, params, table))
            ),
            True,
        )

    @classmethod
    def without_data(cls, system: System, every: float | None, start: float) -> "Schedule":
        every = 1.0 if every is None and system.discrete_time else every
        if every is None:
            return cls(None, False, start)
        gap, first, inputs = np.array([0, every]), np.array([True, False]), np.ones((2, len(system.inputs)))
        rows = Steps(start + gap, gap, first, first, first | True, np.ones((2, len(system.columns))), inputs, inputs)
        return cls(rows, False, start)

    @property
    def spacing(self) -> float | None:
        """The time between rows, if it is the same for all up to the rounding of the times."""
        if self.rows is None or self.rows.starts_series.all():
            return None
        gaps = self.rows.dt[~self.rows.starts_series]
        regular = np.ptp(gaps) <= 1e-6 * gaps.mean() + 4 * np.spacing(abs(self.rows.t).max())
        return float(gaps.mean()) if regular and gaps.min() > 0 else None

    @property
    def complete(self) -> bool:
        """Whether every row but a series' first has all its readings."""
        return self.rows is None or not np.isnan(self.rows.y[~self.rows.starts_series]).any()
