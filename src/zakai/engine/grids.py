"""Which grid to try, and in what order."""

import os
from collections.abc import Iterator

from zakai.engine import lattices, meshing
from zakai.engine.plan import Attempt, Problem


def attempts(problem: Problem) -> Iterator[Attempt]:
    if problem.system.dim == 1 and os.environ.get("G") != "B":
        yield from (s.attempt for s in meshing.refine(problem, 432))
    if os.environ.get("G") != "A":
        yield from lattices.attempts(problem)
