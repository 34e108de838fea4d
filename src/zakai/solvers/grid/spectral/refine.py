"""Plans for one state on a fixed mesh.

Each round runs the filter at two degrees, the lower one without the mesh's outermost elements, so that their
difference shows both a lack of resolution and mass that matters beyond the ends. The next mesh then spreads the
roughness of the laws evenly over its elements, and reaches as far as they have mass.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from zakai.core.gradient import Scored
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.substeps import MOST_PARTS, WHOLE, Substeps, Unfit
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.elements import Mesh, Operators
from zakai.numerics.semigroup import Digits, choose_digits
from zakai.numerics.trees import take
from zakai.solvers.grid.diagnostics import require_defined
from zakai.solvers.grid.spectral.adaptation import DEGREE, ErrorIndicator, fitted_mesh
from zakai.solvers.grid.spectral.initial_mesh import InitialMesh, around_bumps, kinks
from zakai.solvers.grid.spectral.kernel import SpectralElementFilter
from zakai.transitions.prior_chart import scalar_moments
from zakai.transitions.time_grid import resolve_time, subdivide

COARSE = 12
INNER = 0.88
"""The coarse mesh's degree; and for one stretched element, the share of its length."""

CHECK = (-2.0, 2.0)
"""Twice the difference covers the finer result's error even if that falls only as degree^-1.5.

At a wall it may fall as slowly as degree^-0.5, so there the check counts four times.
"""

SIZES = (128, 208, 336, 528, 832, 1264)
"""Meshes are padded to these numbers of nodes."""

SCORED = 2e7
"""If a run makes fewer multiplications, a fit's needless gradients cost less than one more compilation."""

ROUNDS = 40
WORK = {False: 3e11, True: 2e12}
"""The most floating-point operations of one run, without and with a tol of the user's; more for long tables."""


@dataclass(frozen=True, kw_only=True)
class TabulatedSubsteps(Substeps):
    """A mesh's table of exponentials can write only some gaps."""

    digits: Digits
    slack: float  # the share of a gap that may be left out

    def parts(self, gap: float, shortest: float) -> tuple[int, float]:
        digits = self.digits
        units, most = gap / digits.unit, digits.radix**digits.places - 1
        # Under one unit, two runs would make the same error.
        if units > most * MOST_PARTS or units < 1 and gap < shortest / 2:
            raise Unfit
        count, left_out = units / most, 0.0
        if not digits.order:  # every part must be a whole number of units
            whole = round(units)
            count, left_out = whole / most, abs(1 - whole / units)
            if count > 1:
                count = next((n for n in range(math.ceil(count), MOST_PARTS) if whole % n == 0), np.inf)
        if count > MOST_PARTS or left_out > self.slack:
            raise Unfit
        return max(math.ceil(count), 1), left_out


class Surveyed(Run):
    """A run whose reports come from the program that its survey has compiled."""

    def infos(self, params: Values, snapshots: bool = True) -> StepInfo:
        return super().infos(params, snapshots)


@dataclass(frozen=True)
class Meshing:
    """Runs any mesh on some rows of a problem."""

    problem: Problem
    rows: Steps

    @property
    def varies(self) -> bool:
        """Whether every step has a generator of its own, and so an error in time."""
        return self.problem.fk.structure.inhomogeneous and not self.problem.fk.discrete_time

    def run(self, mesh: Mesh, size: int, coarse: bool = False, diagnosed: bool = True) -> Run:
        """Padded to `size` nodes. Only a stretched mesh can be less than `diagnosed`."""
        problem, operators, digits = self.problem, mesh.operators(size, DEGREE), None
        if not (self.varies or problem.fk.discrete_time):
            digits = choose_digits(self.rows.dt, problem.tol, partial(self.rate, operators), coarse)
        kernel = SpectralElementFilter(
            fk=problem.fk,
            collocated=mesh.stretch is not None,
            diagnosed=diagnosed,
            mesh=operators,
            digits=digits,
            spacing=1.3 if coarse else 1.0,
            rounding=1e-13 + (digits.blur(self.rows.dt) if digits else 0),
        )
        longest = 64 if problem.fk.structure.inhomogeneous else 4096 if size <= 336 else 512
        fitting = problem.optimised and not diagnosed and not problem.streaming
        cheap = fitting and len(self.rows.t) * size**2 * (digits.places if digits else 1) < SCORED
        kind = Scored if cheap else Surveyed if diagnosed and len(self.rows.t) <= 4096 else Run
        return problem.run(kernel, self.rows, longest, self._substeps(digits), kind)

    def _substeps(self, digits: Digits | None) -> Substeps:
        if digits:
            return TabulatedSubsteps(digits=digits, slack=min(1e-9, 1e-4 * self.problem.tol))
        return Substeps(float(self.rows.dt.max())) if self.varies else WHOLE

    def rate(self, operators: Operators) -> float:
        """The norm of the generator."""
        drift, variance = _coefficients(self.problem.fk, take(self.rows, 0), operators.x)
        sizes = np.abs(drift) * abs(operators.first).sum(1) + np.abs(variance) / 2 * abs(operators.second).sum(1)
        return float(np.max(sizes, where=np.isfinite(sizes), initial=0))

    def plan(self, mesh: Mesh, size: int | None = None) -> Plan:
        """With both meshes padded to `size`, if given, so that they share their compiled code."""
        if mesh.stretch:
            inner = replace(mesh, edges=mesh.stretch.scaled(mesh.edges, INNER), degree=mesh.degree * 3 // 4)
        else:
            inner = replace(mesh, edges=mesh.edges[int(mesh.open[0]) : len(mesh.edges) - mesh.open[1]], degree=COARSE)
        fine, coarse = self.run(mesh, size or mesh.size), self.run(inner, size or inner.size, coarse=True)
        check = np.multiply(CHECK, 4 if any(mesh.walls) else 1).tolist()
        if not self.varies:
            return Plan((fine, coarse), (1, 0), [check], self.problem.fk.space.wrap)
        halving = replace(fine.substeps, cut=partial(subdivide, counts=2))
        halved = replace(fine, rows=halving.cut(self.rows), substeps=halving)
        return Plan((halved, fine, coarse), (1, 0, 0), [(0, *check), (-1, 1, 0)], self.problem.fk.space.wrap)

    def work(self, size: int) -> float:
        return len(self.rows.t) * size**2 * (20 * size if self.problem.fk.structure.inhomogeneous else 20)


class Round(NamedTuple):
    meshing: Meshing
    indicator: ErrorIndicator
    solution: Solution | None  # None while the mesh is plainly unfit
    coming: int  # nodes in the next round's mesh


def refine(problem: Problem, rows: Steps, initial: InitialMesh, start: Mesh | None, hard: bool) -> Iterator[Round]:
    """Ever better meshes for these rows, until the limits of size and work. `hard` expects a large one."""
    system, params, tol = problem.fk.system, problem.params, problem.tol
    core, kept, pins, kinked = initial
    halvings, rows = 0, _show_priors(rows)

    def fitted(edges: np.ndarray) -> Mesh:
        return fitted_mesh(edges, problem.fk.space, np.union1d(pins, around_bumps(problem, np.ptp(core), halvings)))

    mesh = start or fitted(np.linspace(core[0], core[1], 8))
    if problem.fk.structure.time_dependent and not system.discrete_time:
        rows = resolve_time(problem.fk, rows, mesh.edges[1:-1, None], 1e-3 * tol)
    meshing = Meshing(problem, rows)
    rough, faint = min(2e-3, tol**0.5), min(1e-8, 0.01 * tol) / np.sqrt(len(rows.t))
    # On a short table, idle nodes cost less than compiling for a second size.
    size, waited = (
        SIZES[(len(rows.t) < 4096 and not problem.fk.structure.inhomogeneous) + (hard and len(rows.t) < 1024)],
        0,
    )
    limit = WORK[problem.strict] * max(1, len(problem.table) / 1e5)

    for count in range(ROUNDS):
        size = next(n for n in SIZES if n >= max(size, mesh.size))
        plan = meshing.plan(mesh, size)
        indicator = ErrorIndicator.of(mesh, plan.runs[0], params)
        diagnostics, ready, waited = indicator.info.diagnostics, indicator.shows(rough, faint), waited + 1
        now, solution = meshing, None
        if ready or waited > 8 or diagnostics.undefined.sum() > tol:
            infos = [indicator.info, *(run.infos(params, snapshots=True) for run in plan.runs[1:])]
            require_defined(plan.runs, infos, tol)
            solution = Solution(plan, plan.combine(infos), f"The law has features too fine for {mesh.size} nodes.")
            in_space, *in_time = (
                problem.error_ratio(replace(plan, checks=[check]).combine(infos)) for check in plan.checks
            )
            if in_time and 0.5 < in_time[0] < np.inf:
                meshing = replace(meshing, rows=subdivide(meshing.rows, min(int(1.5 + (3 * in_time[0]) ** 0.25), 4)))
            if ready and in_space > 0.5:
                rough, faint, waited = rough / 30, faint / 10, 7
                # A feature of the dynamics need not make any law rough.
                halvings = min(halvings + 1, 2)

        if kinked:
            pins = np.union1d(pins, kinks(problem, mesh))
        mesh = fitted(indicator.next_edges(rough, faint, kept, 1 if solution else 0.7))
        yield Round(now, indicator, solution, mesh.size)
        runs_away = count > 8 and diagnostics.lost.max() > 0.01
        impossible = solution and np.isneginf(indicator.info.loglik).any()
        if runs_away or impossible or rough < 1e-13 or mesh.size > SIZES[-1] or meshing.work(mesh.size) > limit:
            return


def _show_priors(rows: Steps) -> Steps:
    """Give a prior that holds before its first row a step of its own, so that the survey sees it."""
    parent = np.repeat(np.arange(len(rows.t)), 1 + (rows.starts_series & (rows.dt > 0)))
    added, rows = np.diff(parent, append=-1) == 0, take(rows, parent)
    return rows._replace(
        t=rows.t - added * rows.dt,
        dt=rows.dt * ~added,
        starts_series=rows.starts_series & ~np.roll(added, 1),
        is_row=rows.is_row & ~added,
        y=np.where(added[:, None], np.nan, rows.y),
    )


@compiled()
def _coefficients(fk: FeynmanKac, row: Steps, x: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda x: scalar_moments(fk.transition(row), x, row.t))(x)
