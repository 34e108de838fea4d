"""A run's steps to a new row, by its solver's `Substeps`. It is plain Python: NumPy is slower on so few numbers."""

import math
from collections.abc import Iterable
from itertools import product

import jax
import numpy as np

from zakai.core.run import Run
from zakai.core.substeps import Unfit
from zakai.numerics.trees import take

Line = tuple[float, ...]
"""A step's fields of `Steps`, end to end."""


class Stepping:
    """One run's `Substeps`, worked out for a part that ends at time 0 and has length 1."""

    def __init__(self, run: Run) -> None:
        self.rule, self.columns = run.substeps, run.rows.y.shape[1]
        self.shortest = float(run.rows.dt[run.rows.dt > 0].min(initial=np.inf))  # of the gaps that were planned for
        unit = self.rule.cut(take(run.rows, slice(1))._replace(t=np.zeros(1), dt=np.ones(1), solver_data=None))
        self.solver_data = take(unit.solver_data, -1)
        self.steps: list[list[float]] = np.column_stack([unit.t, unit.dt, *jax.tree.leaves(unit.solver_data)]).tolist()

    def parts(self, gap: float) -> tuple[int, float]:
        """How many equal parts a gap takes, and the share of it that they leave out."""
        if not gap:
            return 1, 0.0
        if self.shortest == math.inf:
            raise Unfit
        return self.rule.parts(gap, self.shortest)

    def through(self, rows: Iterable[Line]) -> tuple[list[Line], float]:
        """The steps through rows that have no `solver_data`, and the greatest share of a gap that is left out."""
        lines, worst = list[Line](), 0.0
        for t, gap, first, opening, real, *cells, inserted in rows:
            count, left_out = self.parts(gap)
            length, worst = gap / count, max(worst, left_out)
            if gap and count * len(self.steps) > 1:
                held = cells[(len(cells) + self.columns) // 2 :]
                idle = [math.nan] * self.columns + held + held
                for later, (end, share, *solver_data) in list(product(range(count)[::-1], self.steps))[:-1]:
                    step = t + (end - later) * length, share * length, first, opening, 0.0
                    lines.append((*step, *idle, *solver_data, inserted))
                    first = 0.0
            _, share, *solver_data = self.steps[-1]
            lines.append((t, share * length, first, opening, real, *cells, *solver_data, inserted))
        return lines, worst
