"""The grid solver: which grid to try, and in what order.

A chain of whole numbers has the finite-state filter, and several states the point-mass filter. One state has two grids.
The fixed mesh of spectral elements is the faster, and exact in time however stiff the model or whatever its boundaries.
The moving lattice of point masses follows a law that travels or narrows, keeps far tails, and integrates across a
likelihood's breakpoints.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from zakai.core.adapt import adapt
from zakai.core.failures import Heterogeneous
from zakai.core.laws import RunLaws
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.solver import Solver
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Table
from zakai.model.terms import Diffusion, MarkovChain
from zakai.solvers.audit import audited
from zakai.solvers.grid.finite_state.refine import BoxRefinement
from zakai.solvers.grid.point_mass.kernel import PointMassFilter
from zakai.solvers.grid.point_mass.refine import NEARLY, LatticeRefinement
from zakai.solvers.grid.point_mass.runs import LatticeRuns, unpadded
from zakai.solvers.grid.spectral.solutions import mesh_solutions
from zakai.solvers.grid.traits import counts

SMALL_MESH = 336
"""Past so many nodes the mesh gives way to the lattice, if that suits the model."""

NEAR_ENOUGH = 1e3
"""Without a tol of the user's, a mesh that comes within this factor of the aim is not followed by a lattice that does
not suit the model, which takes minutes and seldom gains much."""

RIPPLES = 35.0
"""A mode that was once so many nats fainter than the tolerance is lost in a mesh's rounding."""


@dataclass(frozen=True, kw_only=True)
class Grid(Solver):
    """The optimal filter for one to three states, by whichever kind of grid suits the model."""

    substeps: None = field(default=None, init=False)
    fallback: Solver | None = None  # for a feature that is too narrow for any grid
    quicker: Solver | None = None  # is tried first, and stands if it comes near enough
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
        for solution in self.quicker.solutions(problem) if self.quicker else ():
            yield solution._replace(solver=self.quicker)
            if not problem.strict and problem.error_ratio(solution.estimate) <= NEARLY:
                return
        yield from audited(self, unaudited, problem, self.fallback) if self.audits else unaudited(problem)

    def frozen_parameters(self, fk: FeynmanKac) -> list[str]:
        return fk.thresholds

    def rough_likelihood(self, plan: Plan) -> bool:
        """A lattice places its nodes anew at every value."""
        return any(isinstance(run.kernel, PointMassFilter) for run in plan.runs)

    def shares_nodes(self, fk: FeynmanKac) -> bool:
        return fk.dim == 1 or counts(fk)

    def gains_by_settling(self, fk: FeynmanKac) -> bool:
        return fk.dim == 1

    def for_stream(self, runs: tuple[Run, ...]) -> tuple[Run, ...]:
        return unpadded(runs) if isinstance(runs[0].kernel, PointMassFilter) else runs

    def draw_paths(
        self, laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        from zakai.solvers.grid.paths import draw_resampled  # it needs SciPy, which is slow to import

        return draw_resampled(laws, table, count, rng, most)


def unaudited(problem: Problem) -> Iterator[Solution]:
    """The solutions of each grid that may serve, the likeliest first."""
    if counts(problem.fk):
        yield from adapt(BoxRefinement(problem))
    elif problem.fk.dim > 1:
        yield from LatticeRefinement(LatticeRuns.of(problem)).solutions()
    else:
        yield from _one_state(problem)


def _one_state(problem: Problem) -> Iterator[Solution]:
    """The mesh's solutions. The lattice has one turn, which comes before, among or after them."""
    lattice = LatticeRuns.of(problem)
    on_lattice = LatticeRefinement(lattice).solutions() if lattice.applies else iter(())
    if _lattice_first(problem, lattice):
        yield from on_lattice

    nearest = np.inf
    for solution, next_size in mesh_solutions(problem, has_breakpoints=lattice.template.breakpoints > 0):
        if solution:
            nearest = min(nearest, problem.error_ratio(solution.estimate))
            yield solution
        if next_size > SMALL_MESH and lattice.suits and not problem.hints.bumps:
            yield from on_lattice
        if next_size > SMALL_MESH and problem.heterogeneous:
            raise Heterogeneous
    if lattice.suits or problem.strict or nearest > NEAR_ENOUGH:
        yield from on_lattice


def _lattice_first(problem: Problem, lattice: LatticeRuns) -> bool:
    """Whether a mesh would converge slowly, lose a faint mode, or need a new matrix for every row."""
    fk, hints = problem.fk, problem.hints
    if hints.bumps:  # only a mesh can put its edges round a narrow feature
        return False
    not_smooth = lattice.template.breakpoints or (fk.structure.noiseless and not fk.discrete_time)
    faint_mode = hints.windows or hints.depth > RIPPLES or "patches" in (problem.checkpoint or ())
    return bool(not_smooth or faint_mode or (lattice.suits and fk.structure.inhomogeneous))
