"""Paths of the state and of the observations."""

from dataclasses import dataclass

import numpy as np

from zakai.model.model import Model
from zakai.model.table import Table


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SimulationData:
    """The numbers of a `Simulation`."""

    model: Model
    table: Table
    method: str  # "exact", or the scheme
    seed: int
    x: np.ndarray  # (paths, rows, states), before `after_row`
    y: np.ndarray  # (paths, rows, observed columns)

    @property
    def times(self) -> np.ndarray:
        return self.table.times
