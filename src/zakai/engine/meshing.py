"""Plans for one state on a fixed mesh.

Each round runs the filter at two degrees, the lower one without the mesh's outermost elements, so that their
difference shows both a lack of resolution and mass that matters beyond the ends. The next mesh then spreads the
roughness of the laws evenly over its elements, and reaches as far as they have mass.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from zakai.engine.edges import DEGREE, Survey, fitted_mesh
from zakai.engine.knots import resolve_time, subdivide
from zakai.engine.outset import Outset, around_bumps, kinks
from zakai.engine.plan import Attempt, Plan, Problem
from zakai.engine.score import Scored
from zakai.engine.signs import require_defined
from zakai.engine.sweep import Run, take
from zakai.methods.grid.fixed import FixedGrid, coefficients
from zakai.methods.method import Report
from zakai.model.cache import compiled
from zakai.model.system import System, Values
from zakai.model.table import Rows
from zakai.numerics.elements import Mesh, Operators
from zakai.numerics.semigroup import choose_digits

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


class Surveyed(Run):
    """A run whose reports come from the program that its survey has compiled."""

    def reports(self, params: Values, notes: bool = True) -> Report:
        return super().reports(params, notes)


@dataclass(frozen=True)
class Meshing:
    """Runs any mesh on some rows of a problem."""

    problem: Problem
    rows: Rows

    @property
    def varies(self) -> bool:
        """Whether every step has a generator of its own, and so an error in time."""
        return self.problem.structure.varies and self.problem.system.next is None

    def run(self, mesh: Mesh, size: int, coarse: bool = False, watchful: bool = True) -> Run:
        """Padded to `size` nodes. Only a stretched mesh can be less than `watchful`."""
        problem, operators, digits = self.problem, mesh.operators(size, DEGREE), None
        if not (self.varies or problem.system.next):
            digits = choose_digits(self.rows.gap, problem.tol, partial(self.rate, operators), coarse)
        method = FixedGrid(
            system=problem.system,
            structure=problem.structure,
            region=problem.region,
            lean=mesh.stretch is not None,
            watchful=watchful,
            mesh=operators,
            digits=digits,
            spacing=1.3 if coarse else 1.0,
            rounding=1e-13 + (digits.blur(self.rows.gap) if digits else 0),
        )
        longest = 64 if problem.structure.varies else 4096 if size <= 336 else 512
        fitting = problem.roomy and not watchful and not problem.origin
        cheap = fitting and len(self.rows.t) * size**2 * (digits.places if digits else 1) < SCORED
        kind = Scored if cheap else Surveyed if watchful and len(self.rows.t) <= 4096 else Run
        return problem.run(method, self.rows, longest, kind)

    def rate(self, operators: Operators) -> float:
        """The norm of the generator."""
        drift, variance = _coefficients(self.problem.system, self.problem.params, take(self.rows, 0), operators.x)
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
            return Plan("grid", (fine, coarse), (1, 0), [check], self.problem.region.wrap)
        halved = replace(fine, rows=subdivide(self.rows, 2))
        return Plan("grid", (halved, fine, coarse), (1, 0, 0), [(0, *check), (-1, 1, 0)], self.problem.region.wrap)

    def work(self, size: int) -> float:
        return len(self.rows.t) * size**2 * (20 * size if self.problem.structure.varies else 20)


class Round(NamedTuple):
    meshing: Meshing
    survey: Survey
    attempt: Attempt | None  # None while the mesh is plainly unfit
    coming: int  # nodes in the next round's mesh


def refine(problem: Problem, rows: Rows, outset: Outset, start: Mesh | None, hard: bool) -> Iterator[Round]:
    """Ever better meshes for these rows, until the limits of size and work. `hard` expects a large one."""
    system, params, tol = problem.system, problem.params, problem.tol
    core, kept, pins, kinked = outset
    halvings, rows = 0, _show_priors(rows)

    def fitted(edges: np.ndarray) -> Mesh:
        return fitted_mesh(edges, problem.region, np.union1d(pins, around_bumps(problem, np.ptp(core), halvings)))

    mesh = start or fitted(np.linspace(core[0], core[1], 8))
    if problem.structure.timed and not system.next:
        rows = resolve_time(system, params, rows, mesh.edges[1:-1, None], 1e-3 * tol)
    meshing = Meshing(problem, rows)
    rough, faint = min(2e-3, tol**0.5), min(1e-8, 0.01 * tol) / np.sqrt(len(rows.t))
    # On a short table, idle nodes cost less than compiling for a second size.
    size, waited = SIZES[(len(rows.t) < 4096 and not problem.structure.varies) + (hard and len(rows.t) < 1024)], 0
    limit = WORK[problem.insist] * max(1, len(problem.table) / 1e5)

    for count in range(ROUNDS):
        size = next(n for n in SIZES if n >= max(size, mesh.size))
        plan = meshing.plan(mesh, size)
        survey = Survey.of(mesh, plan.runs[0], params)
        signs, ready, waited = survey.report.extra, survey.shows(rough, faint), waited + 1
        now, attempt = meshing, None
        if ready or waited > 8 or signs.undefined.sum() > tol:
            reports = [survey.report, *(run.reports(params, notes=True) for run in plan.runs[1:])]
            require_defined(plan.runs, reports, tol)
            attempt = Attempt(plan, plan.combine(reports), f"The law has features too fine for {mesh.size} nodes.")
            space, *time = (problem.miss(replace(plan, checks=[check]).combine(reports)) for check in plan.checks)
            if time and 0.5 < time[0] < np.inf:
                meshing = replace(meshing, rows=subdivide(meshing.rows, min(int(1.5 + (3 * time[0]) ** 0.25), 4)))
            if ready and space > 0.5:
                rough, faint, waited = rough / 30, faint / 10, 7
                # A feature of the dynamics need not make any law rough.
                halvings = min(halvings + 1, 2)

        if kinked:
            pins = np.union1d(pins, kinks(problem, mesh))
        mesh = fitted(survey.next_edges(rough, faint, kept, 1 if attempt else 0.7))
        yield Round(now, survey, attempt, mesh.size)
        runs_away = count > 8 and signs.lost.max() > 0.01
        impossible = attempt and np.isneginf(survey.report.loglik).any()
        if runs_away or impossible or rough < 1e-13 or mesh.size > SIZES[-1] or meshing.work(mesh.size) > limit:
            return


def _show_priors(rows: Rows) -> Rows:
    """Give a prior that holds before its first row a step of its own, so that the survey sees it."""
    parent = np.repeat(np.arange(len(rows.t)), 1 + (rows.first & (rows.gap > 0)))
    added, rows = np.diff(parent, append=-1) == 0, take(rows, parent)
    return rows._replace(
        t=rows.t - added * rows.gap,
        gap=rows.gap * ~added,
        first=rows.first & ~np.roll(added, 1),
        real=rows.real & ~added,
        y=np.where(added[:, None], np.nan, rows.y),
    )


@compiled(static_argnums=0)
def _coefficients(system: System, params: Values, row: Rows, x: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda x: coefficients(system, x, row.t, system.values(params, row.held)))(x)
