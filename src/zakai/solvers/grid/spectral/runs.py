"""The runs of a mesh, and the plan that checks one against another.

The check runs at a lower degree and without the mesh's outermost elements, so that the difference shows both a lack of
resolution and mass that matters beyond the ends.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jax import Array

from zakai.core.gradient import Scored
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.substeps import MOST_PARTS, WHOLE, Substeps, Unfit
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.chunking import CHUNKS, chunk_within
from zakai.numerics.elements import Mesh, Operators
from zakai.numerics.semigroup import ExponentialTable, choose_table
from zakai.numerics.trees import take
from zakai.solvers.grid.spectral.adaptation import DEGREE
from zakai.solvers.grid.spectral.kernel import SpectralElementFilter
from zakai.transitions.prior_chart import scalar_moments
from zakai.transitions.time_grid import subdivide

COARSE_DEGREE = 12
"""Of the mesh that checks."""

INNER = 0.88
"""One stretched element is checked on this share of its length, with three quarters of its nodes."""

CHECK = (-2.0, 2.0)
"""Twice the difference covers the finer result's error even if that falls only as degree^-1.5.

At a boundary it may fall as slowly as degree^-0.5, so there the check counts four times.
"""

SCORED = 2e7
"""If a run makes fewer multiplications, a fit's needless gradients cost less than one more compilation."""

CHUNK_NODES = 4096 * 336
"""The most nodes in all the steps of a chunk."""


@dataclass(frozen=True, kw_only=True)
class TabulatedSubsteps(Substeps):
    """A mesh's table of exponentials can write only some gaps."""

    exponentials: ExponentialTable
    slack: float  # the share of a gap that may be left out

    def parts(self, gap: float, shortest: float) -> tuple[int, float]:
        table = self.exponentials
        units = gap / table.unit
        most = table.radix**table.places - 1
        # Under one unit, two runs would make the same error.
        if units > most * MOST_PARTS or (units < 1 and gap < shortest / 2):
            raise Unfit
        count, left_out = units / most, 0.0
        if not table.order:  # every part must be a whole number of units
            whole = round(units)
            count, left_out = whole / most, abs(1 - whole / units)
            if count > 1:
                count = next((n for n in range(math.ceil(count), MOST_PARTS) if whole % n == 0), np.inf)
        if count > MOST_PARTS or left_out > self.slack:
            raise Unfit
        return max(math.ceil(count), 1), left_out


class SnapshotRun(Run):
    """A run whose infos come from the program with snapshots, which its `ErrorIndicator` has compiled already."""

    def infos(self, params: Values, snapshots: bool = True) -> StepInfo:
        return super().infos(params, snapshots)


@dataclass(frozen=True)
class MeshRuns:
    """Runs any mesh through some steps of a problem."""

    problem: Problem
    steps: Steps

    @property
    def varies(self) -> bool:
        """Whether every step has a generator of its own, and so an error in time."""
        return self.problem.fk.structure.inhomogeneous and not self.problem.fk.discrete_time

    def run(self, mesh: Mesh, size: int, coarse: bool = False, diagnosed: bool = True) -> Run:
        """Padded to `size` nodes. Only a stretched mesh can go without being `diagnosed`.

        A `coarse` run is also coarser in time and in its quadrature, so that a check shows those errors too.
        """
        fk, gaps = self.problem.fk, self.steps.dt
        operators = mesh.operators(size, DEGREE)
        table = None
        if not (self.varies or fk.discrete_time):
            table = choose_table(gaps, self.problem.tol, partial(self.rate, operators), coarse)
        kernel = SpectralElementFilter(
            fk=fk,
            collocated=mesh.stretch is not None,
            diagnosed=diagnosed,
            mesh=operators,
            exponentials=table,
            spacing=1.3 if coarse else 1.0,
            rounding=1e-13 + (table.roundoff(gaps) if table else 0),
        )
        longest = CHUNKS[1] if fk.structure.inhomogeneous else chunk_within(CHUNK_NODES, size)
        return self.problem.run(kernel, self.steps, longest, self._substeps(table), self._kind(kernel))

    def _kind(self, kernel: SpectralElementFilter) -> type[Run]:
        """The kind of run that compiles the fewest programs, unless the table is long enough to pay for another."""
        count = len(self.steps.t)
        if kernel.diagnosed:
            return SnapshotRun if count <= CHUNKS[3] else Run
        products = count * (kernel.exponentials.places if kernel.exponentials else 1)
        fitting = self.problem.optimised and not self.problem.streaming
        return Scored if fitting and products * len(kernel.mesh.x) ** 2 < SCORED else Run

    def _substeps(self, table: ExponentialTable | None) -> Substeps:
        if table:
            return TabulatedSubsteps(exponentials=table, slack=min(1e-9, 1e-4 * self.problem.tol))
        return Substeps(float(self.steps.dt.max())) if self.varies else WHOLE

    def rate(self, operators: Operators) -> float:
        """The norm of the generator."""
        drift, variance = _coefficients(self.problem.fk, take(self.steps, 0), operators.x)
        sizes = np.abs(drift) * abs(operators.first).sum(1) + np.abs(variance) / 2 * abs(operators.second).sum(1)
        return float(np.max(sizes, where=np.isfinite(sizes), initial=0))

    def plan(self, mesh: Mesh, size: int | None = None) -> Plan:
        """Its first check is of space, and any second of time. Meshes padded to one `size` share their program."""
        inner, wrap = _inner(mesh), self.problem.fk.space.wrap
        fine = self.run(mesh, size or mesh.size)
        coarse = self.run(inner, size or inner.size, coarse=True)
        check = np.multiply(CHECK, 4 if any(mesh.boundaries) else 1).tolist()
        if not self.varies:
            return Plan((fine, coarse), (1, 0), [check], wrap)
        halving = replace(fine.substeps, cut=partial(subdivide, counts=2))
        halved = replace(fine, rows=halving.cut(self.steps), substeps=halving)
        return Plan((halved, fine, coarse), (1, 0, 0), [(0, *check), (-1, 1, 0)], wrap)

    def work(self, size: int) -> float:
        """Roughly the floating-point operations of a run on so many nodes."""
        return len(self.steps.t) * size**2 * (20 * size if self.problem.fk.structure.inhomogeneous else 20)


def _inner(mesh: Mesh) -> Mesh:
    """The mesh that checks this one."""
    if mesh.stretch:
        return replace(mesh, edges=mesh.stretch.scaled(mesh.edges, INNER), degree=mesh.degree * 3 // 4)
    left, right = mesh.open.astype(int)
    return replace(mesh, edges=mesh.edges[left : len(mesh.edges) - right], degree=COARSE_DEGREE)


@compiled()
def _coefficients(fk: FeynmanKac, row: Steps, x: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda x: scalar_moments(fk.transition(row), x, row.t))(x)
