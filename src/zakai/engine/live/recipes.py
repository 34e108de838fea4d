"""The steps that a run takes to a new row, read off those that its planner gave it for the earlier ones."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax
import numpy as np

from zakai.engine.knots import subdivide
from zakai.engine.lattices import gauss_steps
from zakai.engine.live.programs import pack
from zakai.engine.sweep import Run, take
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.particles import Cue
from zakai.model.table import Rows

MOST_PIECES = 512
"""A gap that would need more is left to the planner."""


class Unfit(Exception):
    """The plan does not hold for this row."""


Line = tuple[float, ...]
"""A step's fields of `Rows`, end to end."""


@dataclass(frozen=True)
class Recipe:
    """A gap is cut into equal parts no longer than `longest`, and each of those into the same `steps`."""

    shortest: float  # of the gaps that were planned for; inf if there were none
    longest: float
    steps: list[list[float]]  # in a part that ends at 0 and has length 1: each one's t, gap and pivot
    pivot: Any  # that of a step of which the planner asks nothing
    columns: int
    digits: Any  # a mesh's, which can write only some gaps
    slack: float  # the part of a gap that they may leave out

    @classmethod
    def each(cls, runs: Sequence[Run], tol: float) -> list["Recipe"]:
        """For the runs of one plan. Only if they differ in their steps has the length of those an error."""
        moving = [run.rows.gap[run.rows.gap > 0] for run in runs]
        points = [len(np.unique(run.rows.pivot[run.rows.gap > 0])) if _splits(run) else 0 for run in runs]
        counts = [len(gaps) // max(n, 1) for gaps, n in zip(moving, points, strict=True)]
        stepped, common = len(set(map(len, moving))) > 1, math.gcd(*counts)
        pieces = [count // common if stepped else 1 for count in counts]
        longest = moving[0].reshape(-1, pieces[0] * max(points[0], 1)).sum(1).max() if stepped else np.inf
        return [
            cls(
                float(gaps.min(initial=np.inf)),
                float(longest),
                _unit_steps(run.rows, *cuts),
                _plain(run.rows.pivot),
                run.rows.y.shape[1],
                getattr(run.method, "digits", None),
                min(1e-9, 1e-4 * tol),
            )
            for run, gaps, *cuts in zip(runs, moving, pieces, points, strict=True)
        ]

    def parts(self, gap: float) -> tuple[int, float]:
        """How many equal parts a gap takes, and the share of it that they leave out."""
        if not gap:
            return 1, 0.0
        if self.shortest == np.inf:
            raise Unfit
        count, slip = gap / self.longest * (1 - 1e-9), 0.0
        if digits := self.digits:
            units, most = gap / digits.unit, digits.radix**digits.places - 1
            # Under one unit, two runs would make the same error.
            if units > most * MOST_PIECES or units < 1 and gap < self.shortest / 2:
                raise Unfit
            count = (units if digits.order else round(units)) / most
            if not digits.order:
                slip, whole = abs(1 - round(units) / units), round(units)
                if count > 1:
                    count = next((n for n in range(math.ceil(count), MOST_PIECES) if whole % n == 0), np.inf)
        if count > MOST_PIECES or slip > self.slack:
            raise Unfit
        return max(math.ceil(count), 1), slip

    def through(self, rows: Iterable[Line]) -> tuple[list[Line], float]:
        """The steps through rows that have no pivots, and the greatest share of a gap that is left out.

        It is plain Python, since NumPy is slower on so few numbers.
        """
        lines, worst = list[Line](), 0.0
        for t, gap, first, opening, real, *cells, inserted in rows:
            count, slip = self.parts(gap)
            length, worst = gap / count, max(worst, slip)
            if gap and count * len(self.steps) > 1:
                held = cells[(len(cells) + self.columns) // 2 :]
                idle = [math.nan] * self.columns + held + held
                for later, (end, share, *pivot) in list(product(range(count)[::-1], self.steps))[:-1]:
                    step = t + (end - later) * length, share * length, first, opening, 0.0
                    lines.append((*step, *idle, *pivot, inserted))
                    first = 0.0
            _, share, *pivot = self.steps[-1]
            lines.append((t, share * length, first, opening, real, *cells, *pivot, inserted))
        return lines, worst


def _unit_steps(rows: Rows, pieces: int, points: int) -> list[list[float]]:
    """So many equal pieces, each split at so many of Gauss's `points`, if any."""
    unit = subdivide(take(rows, slice(1))._replace(t=np.zeros(1), gap=np.ones(1)), pieces)
    unit = gauss_steps(unit, points) if points else unit
    pivots = unit.pivot[:, None] if points else np.tile(pack(_plain(rows.pivot)), (pieces, 1))
    return np.column_stack([unit.t, unit.gap, pivots]).tolist()


def _splits(run: Run) -> bool:
    return isinstance(run.method, MovingGrid) and bool(run.rows.pivot.any())


def _plain(pivot: Any) -> Any:
    """The pivot of a step of which the planner asks nothing."""
    zero = jax.tree.map(np.zeros_like, take(pivot, 0))
    return zero._replace(reported=np.True_) if isinstance(zero, Cue) else zero
