"""The steps that a run takes to a new row, read off those that its planner gave it for the earlier ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from zakai.engine.knots import subdivide
from zakai.engine.lattices import gauss_steps
from zakai.engine.live.programs import pack_steps
from zakai.engine.sweep import Run, take
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.particles import Cue
from zakai.model.table import Rows

MOST_PIECES = 512
"""A gap that would need more is left to the planner."""


class Unfit(Exception):
    """The plan does not hold for this row."""


@dataclass(frozen=True)
class Recipe:
    """A gap is cut into equal parts no longer than `longest`, each into `pieces`, and each of those at `points`."""

    shortest: float  # of the gaps that were planned for; inf if there were none
    longest: float
    pieces: int
    points: int  # of Gauss; 0 where drift and noise are not split
    pivot: Any  # otherwise, that of every step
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
                cuts[0],
                cuts[1],
                _plain(run.rows.pivot),
                getattr(run.method, "digits", None),
                min(1e-9, 1e-4 * tol),
            )
            for run, gaps, *cuts in zip(runs, moving, pieces, points, strict=True)
        ]

    @cached_property
    def tail(self) -> tuple[float, ...] | None:
        """What follows a row's own fields in its line, if a row can be a single step."""
        whole = self.pieces == 1 and not self.points
        return (*(float(x) for leaf in jax.tree.leaves(self.pivot) for x in np.ravel(leaf)), 0.0) if whole else None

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

    def steps(self, rows: Rows) -> tuple[np.ndarray, float]:
        """The lines of the steps through some rows, and the share of their gaps that is left out."""
        counts, slips = np.transpose([self.parts(gap) for gap in rows.gap.tolist()])
        rows = subdivide(rows, counts * self.pieces)
        if self.points:
            return pack_steps(gauss_steps(rows, self.points)), slips.max()
        pivot = jax.tree.map(lambda a: np.repeat(np.asarray(a)[None], len(rows.t), 0), self.pivot)
        return pack_steps(rows._replace(pivot=pivot)), slips.max()


def _splits(run: Run) -> bool:
    return isinstance(run.method, MovingGrid) and bool(run.rows.pivot.any())


def _plain(pivot: Any) -> Any:
    """The pivot of a step of which the planner asks nothing."""
    zero = jax.tree.map(np.zeros_like, take(pivot, 0))
    return zero._replace(reported=np.True_) if isinstance(zero, Cue) else zero
