"""The refinement of a mesh of many elements, by equidistribution (de Boor, 1973).

Each mesh spreads the roughness that the laws had on the last one evenly over its elements, and reaches as far as they
had mass. Only a mesh that comes near those two aims is checked. If it misses the tolerance, the aims are tightened.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zakai.core.adapt import Refinement
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.model.table import Steps
from zakai.numerics.elements import Mesh
from zakai.numerics.trees import take
from zakai.solvers.grid.diagnostics import require_defined
from zakai.solvers.grid.spectral.adaptation import FEWEST, ErrorIndicator, fitted_mesh
from zakai.solvers.grid.spectral.initial_mesh import InitialMesh, around_bumps, kinks
from zakai.solvers.grid.spectral.runs import MeshRuns
from zakai.transitions.time_grid import resolve_time, subdivide

SIZES = (128, 208, 336, 528, 832, 1264)
"""Meshes are padded to these numbers of nodes."""

WORK, STRICT_WORK = 3e11, 2e12
"""The most floating-point operations of one run, without and with a tol of the user's."""

WORK_ROWS = 1e5
"""A longer table may take more work, in proportion."""

PATIENCE = 8
"""Rounds after which meshes are checked even if they fall short of their aims, as they do beside a singularity."""

SMOOTHER, FAINTER = 30, 10
"""The factors by which the two aims are tightened."""

ROUNDING = 1e-13
"""A smaller roughness cannot be measured."""

LEAK = 0.01
"""A law that still loses so much mass at an end after `PATIENCE` rounds runs away from any mesh."""


class MeshState(NamedTuple):
    """A mesh, its steps in time, and what the next mesh will aim at."""

    mesh: Mesh
    runs: MeshRuns
    least_size: int  # to pad it to, which never falls, so that few programs are compiled
    roughness: float  # the aim for each element: see `ErrorIndicator`
    tail_mass: float  # the aim for the outermost ones
    pins: np.ndarray  # points that must be edges
    halvings: int = 0  # of the elements across narrow features
    patience: int = PATIENCE  # rounds left until a check is due
    number: int = 0  # of the round


class Round(NamedTuple):
    """What one mesh showed."""

    runs: MeshRuns
    indicator: ErrorIndicator
    solution: Solution | None  # None while the mesh is plainly unfit
    proposal: MeshState | None = None  # for the next round

    @property
    def next_size(self) -> int:
        """The nodes of the next round's mesh, if there is one."""
        return self.proposal.mesh.size if self.proposal else 0


@dataclass
class MeshRefinement(Refinement[MeshState, Round]):
    """Ever better meshes for some rows of a problem."""

    problem: Problem
    rows: Steps
    initial: InitialMesh
    start: Mesh | None  # in place of an even mesh over the priors
    hard: bool  # a large mesh is to be expected

    rounds = 40

    def __post_init__(self) -> None:
        self.budget = (STRICT_WORK if self.problem.strict else WORK) * max(1, len(self.problem.table) / WORK_ROWS)

    def first(self) -> MeshState:
        fk, tol, initial = self.problem.fk, self.problem.tol, self.initial
        mesh = self.start or self._fitted(np.linspace(initial.core[0], initial.core[1], 8), initial.pins, 0)
        steps = _with_priors(self.rows)
        if fk.structure.time_dependent and not fk.discrete_time:
            steps = resolve_time(fk, steps, mesh.edges[1:-1, None], 1e-3 * tol)
        # On a short table, idle nodes cost less than compiling for a second size.
        count = len(steps.t)
        spare_sizes = sum([count < 4096 and not fk.structure.inhomogeneous, count < 1024 and self.hard])
        return MeshState(
            mesh,
            MeshRuns(self.problem, steps),
            least_size=SIZES[spare_sizes],
            roughness=min(2e-3, tol**0.5),
            tail_mass=min(1e-8, 0.01 * tol) / np.sqrt(count),
            pins=initial.pins,
        )

    def solve(self, state: MeshState) -> Round:
        problem, mesh = self.problem, state.mesh
        size = next(size for size in SIZES if size >= max(state.least_size, mesh.size))
        plan = state.runs.plan(mesh, size)
        indicator = ErrorIndicator.of(mesh, plan.runs[0], problem.params)
        onward = state._replace(least_size=size, patience=state.patience - 1, number=state.number + 1)

        solution = None
        meets_aims = indicator.meets(state.roughness, state.tail_mass)
        if meets_aims or state.patience <= 0 or indicator.info.diagnostics.undefined.sum() > problem.tol:
            infos = [indicator.info, *(run.infos(problem.params, snapshots=True) for run in plan.runs[1:])]
            require_defined(plan.runs, infos, problem.tol)
            solution = Solution(plan, plan.combine(infos), f"The law has features too fine for {mesh.size} nodes.")
            ratios = [problem.error_ratio(replace(plan, checks=[check]).combine(infos)) for check in plan.checks]
            if state.runs.varies:
                onward = _refine_time(onward, ratios[1])
            if meets_aims and ratios[0] > 0.5:
                onward = _refine_space(onward)
        return Round(state.runs, indicator, solution, self._with_next_mesh(onward, indicator, solution is not None))

    def refine(self, state: MeshState, found: Round) -> MeshState | None:
        assert found.proposal is not None
        info = found.indicator.info
        runs_away = state.number > PATIENCE and info.diagnostics.lost.max() > LEAK
        impossible = found.solution and np.isneginf(info.loglik).any()
        if runs_away or impossible or found.proposal.roughness < ROUNDING or found.next_size > SIZES[-1]:
            return None
        return found.proposal

    def work(self, state: MeshState) -> float:
        return state.runs.work(state.mesh.size)

    def _with_next_mesh(self, state: MeshState, indicator: ErrorIndicator, checked: bool) -> MeshState:
        """Once a mesh has been checked, no element that has mass is widened."""
        pins = np.union1d(state.pins, kinks(self.problem, state.mesh)) if self.initial.kinked else state.pins
        edges = indicator.next_edges(state.roughness, state.tail_mass, self.initial.kept, 1 if checked else FEWEST)
        return state._replace(mesh=self._fitted(edges, pins, state.halvings), pins=pins)

    def _fitted(self, edges: np.ndarray, pins: np.ndarray, halvings: int) -> Mesh:
        on_features = around_bumps(self.problem, np.ptp(self.initial.core), halvings)
        return fitted_mesh(edges, self.problem.fk.space, np.union1d(pins, on_features))


def _refine_time(state: MeshState, error_ratio: float) -> MeshState:
    """With shorter steps, if the error in time calls for them. It falls as their fourth power."""
    if not 0.5 < error_ratio < np.inf:
        return state
    pieces = min(int(1.5 + (3 * error_ratio) ** 0.25), 4)
    return state._replace(runs=replace(state.runs, steps=subdivide(state.runs.steps, pieces)))


def _refine_space(state: MeshState) -> MeshState:
    """With tighter aims. Elements on a narrow feature are halved too: one in the dynamics may leave laws smooth."""
    return state._replace(
        roughness=state.roughness / SMOOTHER,
        tail_mass=state.tail_mass / FAINTER,
        halvings=min(state.halvings + 1, 2),
        patience=1,
    )


def _with_priors(rows: Steps) -> Steps:
    """Give a prior that holds before its first row a step of its own, so that the error indicator sees it."""
    has_lead_in = rows.starts_series & (rows.dt > 0)
    parent = np.repeat(np.arange(len(rows.t)), np.where(has_lead_in, 2, 1))
    added = np.diff(parent, append=-1) == 0
    rows = take(rows, parent)
    return rows._replace(
        t=np.where(added, rows.start, rows.t),
        dt=np.where(added, 0.0, rows.dt),
        starts_series=rows.starts_series & ~np.roll(added, 1),
        is_row=rows.is_row & ~added,
        y=np.where(added[:, None], np.nan, rows.y),
    )
