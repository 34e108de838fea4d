"""When a model is observed, as far as a proof needs to know."""

from typing import NamedTuple

import numpy as np

from zakai.model import continuous_observation
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps, Table


class Schedule(NamedTuple):
    """A table's rows; or two rows that stand for complete ones at a regular spacing; or none."""

    rows: Steps | None
    given: bool  # the rows are a table's, so their times, inputs and observations may be used
    start: float = 0.0  # otherwise, the time from which the model runs

    @classmethod
    def of(cls, fk: FeynmanKac, table: Table) -> "Schedule":
        """The table's. A continuous column is missing only in a gap that its record does not cover."""
        rows = table.rows
        if not rows.dt[~rows.starts_series].any():
            return cls.without_data(fk, None, float(rows.start.min()))
        continuous = continuous_observation.columns(fk.system, fk.params)
        y = continuous_observation.slopes(fk.system, fk.params, table)
        return cls(rows._replace(y=np.where(continuous & (rows.dt[:, None] == 0), 0, y)), given=True)

    @classmethod
    def without_data(cls, fk: FeynmanKac, every: float | None, start: float) -> "Schedule":
        """Complete rows that are `every` apart, from the time `start`. With None, a diffusion's times are unknown."""
        if every is None and fk.discrete_time:
            every = 1.0
        if every is None:
            return cls(None, False, start)
        dt = np.array([0, every])
        first = np.array([True, False])
        inputs = np.ones((2, len(fk.inputs)))
        rows = Steps(start + dt, dt, first, first, np.ones(2, bool), np.ones((2, len(fk.columns))), inputs, inputs)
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
        """Whether every row but a series' first has all its observations."""
        return self.rows is None or not np.isnan(self.rows.y[~self.rows.starts_series]).any()
