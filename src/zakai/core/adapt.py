"""The loop that meets a tolerance: run, estimate the error, refine, and keep within a budget."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from zakai.core.plan import Solution
from zakai.core.problem import Problem

Resolution = TypeVar("Resolution")
"""Whatever says how finely a solver works: a number of nodes, a step's length, or several such."""

Result = TypeVar("Result")


class Refinement(ABC, Generic[Resolution, Result]):
    """One solver's way through ever finer resolutions of one problem. For a filter, each result is a `Solution`."""

    rounds: float = math.inf  # the most resolutions to try
    budget: float = math.inf  # the most `work` that any but the first may take

    @abstractmethod
    def first(self) -> Resolution:
        """The resolution to start from."""

    @abstractmethod
    def solve(self, resolution: Resolution, /) -> Result:
        """Run at this resolution, and estimate the error."""

    @abstractmethod
    def refine(self, resolution: Resolution, result: Result, /) -> Resolution | None:
        """The resolution to try after one that missed the tolerance, or None if none would do better."""

    def work(self, resolution: Resolution, /) -> float:
        """What `solve` would cost, in the units of `budget`."""
        return 0.0


def adapt(refinement: Refinement[Resolution, Result]) -> Iterator[Result]:
    """The results at ever finer resolutions. Each is computed only if the caller was not content with the last."""
    resolution, tried = refinement.first(), 0
    while True:
        yield (result := refinement.solve(resolution))
        if (tried := tried + 1) >= refinement.rounds:
            return
        finer = refinement.refine(resolution, result)
        if finer is None or refinement.work(finer) > refinement.budget:
            return
        resolution = finer


def best_of(problem: Problem, solutions: Iterable[Solution]) -> Solution:
    """The first solution that meets the tolerance, or else the nearest."""
    best = None
    with np.errstate(all="ignore"):
        for solution in solutions:
            if (ratio := problem.error_ratio(solution.estimate)) <= 1:
                return solution
            if best is None or ratio <= problem.error_ratio(best.estimate):
                best = solution
    assert best is not None
    return best
