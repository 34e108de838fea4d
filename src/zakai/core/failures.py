"""The ways in which a solver can fail, and the words for them."""

import numpy as np

from zakai.core.plan import Solution


class Undefined(Exception):
    """A planner found real mass at a state where a formula is undefined."""

    def __init__(self, row: int, x: np.ndarray) -> None:
        self.row, self.x = row, x


class Heterogeneous(Exception):
    """A planner leaves an `unlike` problem to be divided."""


class ToleranceNotMet(Exception):
    """The planners ran out. `best` is their nearest `solution`, if that gave numbers."""

    def __init__(self, message: str, solution: Solution) -> None:
        super().__init__(message)
        self.solution, self.best = solution, solution if np.isfinite(solution.estimate.loglik).all() else None
