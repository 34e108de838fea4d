"""A first try for one state: a single stretched element, which compiles and runs several times faster than a mesh.

It serves a smooth law that keeps off any boundary and fits its rows. It has no answer to any trouble, and gives way. So
its few rounds only look for the law's extent, and yield nothing until one of them meets the tolerance.
"""

from dataclasses import dataclass, replace

import numpy as np

from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.laws.state_space import StateSpace
from zakai.model.table import Steps
from zakai.numerics.elements import Mesh
from zakai.solvers.grid.spectral.adaptation import ErrorIndicator
from zakai.solvers.grid.spectral.initial_mesh import InitialMesh
from zakai.solvers.grid.spectral.refine import Round
from zakai.solvers.grid.spectral.runs import INNER, MeshRuns
from zakai.solvers.grid.spectral.stretch import NODES, Shape, fits
from zakai.solvers.grid.traits import logarithmic

ROUNDS, UNCHECKED_ROUNDS = 5, 4
"""The most rounds, and the most while each loses too much mass to be worth checking."""

PROGRESS = 0.3
"""Each check must cut the error to this share of the last, or else the law's extent was not the trouble."""

REACH = 12
"""Tails longer than so many half-widths of the bulk may be power laws, whose ends two like meshes cannot check."""

ON_LINE, ON_HALF_LINE = Shape(1.8), Shape(0.002, logarithmic=True)


def applies(problem: Problem, initial: InitialMesh) -> bool:
    """Whether nothing that is known beforehand speaks against it."""
    fk, boundaries = problem.fk, problem.fk.space.boundaries
    if initial.kinked or initial.kept.size or np.setdiff1d(initial.pins, boundaries).size:
        return False
    return not (len(boundaries) > 1 or fk.structure.inhomogeneous or fk.space.periodic[0] or fk.law_shapes.heavy_states)


def solve(problem: Problem, rows: Steps, core: np.ndarray) -> Round | None:
    """A round that meets the tolerance, if a few runs find one. The priors lie between the two ends of `core`."""
    space = problem.fk.space
    if np.isin(space.boundaries, core).any() and not (problem.fk.discrete_time or any(logarithmic(problem))):
        return None  # the law starts beside a boundary that the noise can reach
    runs, scale = MeshRuns(problem, rows), _Scale(space)
    prior = scale.of(core)
    mesh = scale.mesh(bulk=prior.mean() + (prior - prior.mean()) / 3, ends=prior)
    last_ratio = np.inf
    for count in range(1, ROUNDS + 1):
        if not fits(mesh, space):
            return None
        plan = runs.plan(mesh, NODES)
        indicator = ErrorIndicator.of(mesh, plan.runs[0], problem.params)
        if not np.isfinite(indicator.total).all():
            return None
        if indicator.info.error_floor.sum() < 0.3 * problem.tol:
            estimate = plan.combine([indicator.info, plan.runs[1].infos(problem.params)])
            ratio = problem.error_ratio(estimate)
            if ratio <= 1:
                return Round(runs, indicator, Solution(plan, estimate))
            if ratio > PROGRESS * last_ratio:
                return None
            last_ratio = ratio

        bulk, ends = _extent(indicator, scale, problem.tol)
        if rows.dt[rows.starts_series].any():  # the indicator has not seen a prior that holds before its first row
            start = prior.mean() + 0.87 * (prior - prior.mean())
            ends = np.array([min(ends[0], start[0]), max(ends[1], start[1])])
        if not 0 < np.ptp(ends) < REACH * np.ptp(bulk) or (count >= UNCHECKED_ROUNDS and last_ratio == np.inf):
            return None
        mesh = scale.mesh(bulk, ends)
    return None


@dataclass(frozen=True)
class _Scale:
    """The increasing coordinate in which tails are judged: x, or the log of its distance from the only boundary."""

    space: StateSpace

    @property
    def side(self) -> int:
        return 1 if np.isfinite(self.space.low[0]) else -1

    def of(self, x: np.ndarray) -> np.ndarray:
        boundary = self.space.boundaries
        return self.side * np.log(np.maximum(abs(x - boundary), 1e-4 * np.ptp(x))) if boundary.size else x

    def mesh(self, bulk: np.ndarray, ends: np.ndarray) -> Mesh:
        """One whose inner check reaches these ends, which like the bulk are in this coordinate."""
        boundary = self.space.boundaries
        if boundary.size:
            ends = boundary + self.side * np.exp(self.side * ends)
        inner = (ON_HALF_LINE if boundary.size else ON_LINE).mesh(ends, NODES, bulk, boundary)
        assert inner.stretch is not None
        return replace(inner, edges=inner.stretch.scaled(ends, 1 / INNER))


def _extent(indicator: ErrorIndicator, scale: _Scale, tol: float) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the laws' bulk, and those beyond which their mass does not matter."""
    mass = indicator.total.sum()
    bulk, tails, ends = (scale.of(indicator.span(beyond)) for beyond in (0.01 * mass, 1e-5 * mass, 0.003 * tol))
    # Where the mesh's end or its ripples hide the faintest mass, the tail is continued.
    outwards, rim = np.array([-1, 1]), scale.of(indicator.mesh.nodes[[4, -5]])
    hidden, cut_off = ((points - rim) * outwards >= 0 for points in (ends, tails))
    continued = tails + 1.8 * (tails - bulk) + np.where(cut_off, np.ptp(tails) * outwards, 0)
    return bulk, np.where(hidden, continued, ends)
