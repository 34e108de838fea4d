"""Which grid to try, and in what order.

One state has two. The fixed mesh is the faster, and exact in time however stiff the model or whatever its walls. The
moving lattice follows a law that travels or narrows, keeps far tails, and integrates across a likelihood's corners.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from zakai.core.adapt import adapt
from zakai.core.failures import Heterogeneous, Undefined
from zakai.core.laws import RunLaws
from zakai.core.lost_modes import along, needed_depth, rises_again
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.solver import Solver
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.structure import thresholds
from zakai.model.table import Steps, Table
from zakai.model.terms import Diffusion, MarkovChain
from zakai.numerics.elements import Mesh
from zakai.numerics.trees import take
from zakai.solvers.audit import audited
from zakai.solvers.grid.finite_state.refine import BoxRefinement
from zakai.solvers.grid.point_mass.kernel import PointMassFilter
from zakai.solvers.grid.point_mass.refine import LatticeRefinement
from zakai.solvers.grid.spectral import single_element
from zakai.solvers.grid.spectral.coarsening import coarsen
from zakai.solvers.grid.spectral.initial_mesh import InitialMesh
from zakai.solvers.grid.spectral.pilot import extremes_first
from zakai.solvers.grid.spectral.refine import Round, refine
from zakai.solvers.grid.traits import counts

SMALL = 336
"""Past so many nodes the mesh gives way to the lattice, if that suits the model."""

CONTENT = 1e3
"""Without a tol of the user's, a mesh that comes within this factor of the aim is the last try."""

RIPPLES = 35.0
"""A mode that was once so many nats fainter than the tolerance is lost in a mesh's rounding."""

PILOT, LONG = 2048, 16384
"""A table of more than LONG rows is first planned on PILOT of them."""


@dataclass(frozen=True, kw_only=True)
class Grid(Solver):
    """The optimal filter for one to three states, by whichever kind of grid suits the model."""

    substeps: None = field(default=None, init=False)
    fallback: Solver | None = None  # for a feature that is too narrow for any grid
    audits: bool = True  # it searches for mass that its grids never saw

    name = "grid"
    title = "grid filter"
    terms = Diffusion, MarkovChain
    drops_modes = True
    alternative = "particle"
    path_kind = "resampled"

    def refusal(self, fk: FeynmanKac) -> str | None:
        if fk.dim <= 3:
            return super().refusal(fk)
        other = "kalman" if fk.linear_gaussian else "particle"
        return f"the grid takes 1 to 3 states and the model has {fk.dim}; use {other}."

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        return audited(self, unaudited, problem, self.fallback) if self.audits else unaudited(problem)

    def frozen_parameters(self, fk: FeynmanKac) -> list[str]:
        return thresholds(fk.system, fk.params)

    def rough_likelihood(self, plan: Plan) -> bool:
        """A lattice places its nodes anew at every value."""
        return any(isinstance(run.kernel, PointMassFilter) for run in plan.runs)

    def shares_nodes(self, fk: FeynmanKac) -> bool:
        return fk.dim == 1 or counts(fk)

    def gains_by_settling(self, fk: FeynmanKac) -> bool:
        return fk.dim == 1

    def for_stream(self, runs: tuple[Run, ...]) -> tuple[Run, ...]:
        return _unpadded(runs) if isinstance(runs[0].kernel, PointMassFilter) else runs

    def draw_paths(
        self, laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        from zakai.solvers.grid.paths import draw_resampled  # it needs SciPy, which is slow to import

        return draw_resampled(laws, table, count, rng, most)


def unaudited(problem: Problem) -> Iterator[Solution]:
    """The solutions of each grid that may serve, the likeliest first."""
    if counts(problem.fk):
        yield from adapt(BoxRefinement(problem))
        return
    ladder = LatticeRefinement.of(problem)
    if problem.fk.dim > 1:
        yield from ladder.solutions()
        return
    moving = ladder.solutions() if ladder.applies else iter(())
    awkward = ladder.template.corners or problem.fk.structure.noiseless and not problem.fk.discrete_time
    hints = problem.hints
    faint = ladder.applies and (hints.windows or hints.depth > RIPPLES or "patches" in (problem.checkpoint or ()))
    if not hints.bumps and (awkward or faint or ladder.suits and problem.fk.structure.inhomogeneous):
        yield from moving
    rounds = _rounds(problem, ladder.template.corners > 0)
    nearest = np.inf
    for coming, solution in rounds:
        if solution:
            nearest = min(nearest, problem.error_ratio(solution.estimate))
            yield solution
        if coming > SMALL and ladder.suits and not hints.bumps:
            yield from moving
        if coming > SMALL and problem.heterogeneous:
            raise Heterogeneous
    # Where the lattice does not suit, it takes minutes and seldom gains much.
    if ladder.suits or problem.strict or nearest > CONTENT:
        yield from moving


def _rounds(problem: Problem, corners: bool) -> Iterator[tuple[float, Solution | None]]:
    """The mesh's attempts, each with the size of the mesh that would follow it."""
    rows, start = problem.table.rows, None

    def meshes(problem: Problem, rows: Steps, start: Mesh | None = None) -> Iterator[Round]:
        initial = InitialMesh.of(problem)
        smooth = not corners and single_element.applies(problem, initial)
        if smooth and (found := single_element.solve(problem, rows, initial.core)) and not _blind(problem, found):
            yield found
        yield from refine(problem, rows, initial, start, hard=smooth)

    if len(rows.t) > LONG and not problem.fk.structure.inhomogeneous:
        order = extremes_first(rows, PILOT)
        sample = replace(problem, table=replace(problem.table, rows=take(rows, order)))
        pilot = replace(sample, tol=problem.tol * (PILOT / len(rows.t)) ** 0.75)
        try:
            for found in meshes(pilot, take(sample.table.rows, slice(PILOT))):
                start = None if found.indicator.mesh.stretch else found.indicator.mesh
                if found.solution and pilot.error_ratio(found.solution.estimate) <= 1:
                    if not _blind(problem, found):
                        yield 0, coarsen(sample, found, rows, 0.5 * PILOT / len(rows.t))
                    break
                yield found.coming, None
        except Undefined as error:
            raise Undefined(int(np.arange(len(rows.t))[order][error.row]), error.x) from None
    for found in meshes(problem, rows, start):
        if (solution := found.solution) and _blind(problem, found):
            yield np.inf, Solution(solution.plan, solution.estimate._replace(loglik_error=np.inf), _BLIND)
            return
        if solution and problem.likelihood_only and problem.error_ratio(solution.estimate) <= 1:
            solution = coarsen(problem, found, rows, 0.4)
        yield found.coming, solution


_BLIND = "Later rows may favour a far mode that was negligible before, and it could not be followed."


def _blind(problem: Problem, found: Round) -> bool:
    """Whether rows fit badly on the mesh and their likelihood has another mode beyond its ends."""
    assert found.solution is not None
    info, mesh = found.indicator.info, found.indicator.mesh
    if not mesh.open.any() or needed_depth(info, problem.fk.system) < 8:
        return False
    steps = np.resize(np.argsort(-np.nan_to_num(info.diagnostics.surprise)), 16)
    centres, lines = np.nan_to_num(info.mean[steps]), np.resize([-1, 1], (len(steps), 2, 1)) * np.ptp(mesh.edges)
    reach = np.geomspace(1e-4, 1e6, 2048)
    values, _ = along(problem, take(found.solution.plan.runs[0].rows, steps), centres, lines, reach)
    x = np.clip(centres[..., None] + lines * reach, problem.fk.space.low, problem.fk.space.high)
    return bool((((x < mesh.edges[0]) | (x > mesh.edges[-1])) & rises_again(values)).any())


def _unpadded(runs: tuple[Any, ...]) -> tuple[Run, ...]:
    """A planner pads a lattice as far as a few rows can bear. A stream has many, and its runs share just one size."""
    size = max(run.kernel.count for run in runs)
    size = max(2 ** (size - 1).bit_length(), 64) if runs[0].kernel.fk.dim == 1 else size
    fitted = ((run, min(size, run.kernel.size)) for run in runs)
    return tuple(
        replace(run, kernel=replace(run.kernel, size=n, rule=take(run.kernel.rule, slice(n)))) for run, n in fitted
    )
