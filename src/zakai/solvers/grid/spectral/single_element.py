"""A first try for one state: a single stretched element, which compiles and runs several times faster than a mesh.

It serves a smooth law that keeps off any wall and fits its rows. It has no answer to any trouble, and gives way.
"""

import numpy as np

from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.model.table import Steps
from zakai.numerics.elements import Mesh, Stretch
from zakai.solvers.grid.spectral.adaptation import ErrorIndicator
from zakai.solvers.grid.spectral.initial_mesh import InitialMesh
from zakai.solvers.grid.spectral.refine import INNER, Meshing, Round
from zakai.solvers.grid.traits import logarithmic

NODES = 160
ROUNDS = 5

REACH = 12
"""Tails longer than so many half-widths of the bulk may be power laws, whose ends two like meshes cannot check."""


def applies(problem: Problem, initial: InitialMesh) -> bool:
    """Whether nothing that is known beforehand speaks against it."""
    walls = problem.fk.space.boundaries
    smooth = not (initial.kinked or initial.kept.size or np.setdiff1d(initial.pins, walls).size)
    return (
        smooth
        and len(walls) < 2
        and not (
            problem.fk.structure.inhomogeneous or problem.fk.space.periodic[0] or problem.fk.law_shapes.heavy_states
        )
    )


def solve(problem: Problem, rows: Steps, core: np.ndarray) -> Round | None:
    """A round that meets the tolerance, if a few runs find one. The priors lie within `core`."""
    walls, side = problem.fk.space.boundaries, 1 if np.isfinite(problem.fk.space.low[0]) else -1
    if np.isin(walls, core).any() and not (problem.fk.discrete_time or any(logarithmic(problem))):
        return None  # the law starts beside a wall that the noise can reach

    def level(x: np.ndarray) -> np.ndarray:
        """The coordinate in which the tails are judged: x, or the log of its distance from the wall."""
        return side * np.log(np.maximum(abs(x - walls), 1e-4 * np.ptp(x))) if walls.size else x

    def stretched(bulk: np.ndarray, ends: np.ndarray) -> Mesh:
        """A mesh whose inner check reaches these ends."""
        if walls.size:
            ends = walls + side * np.exp(side * ends)
            stretch = Stretch(walls[0], 0.002 * abs(ends - walls).min(), 0.97)
        else:
            stretch = Stretch(bulk.mean(), 0.9 * np.ptp(bulk), 0.97)
        return Mesh(stretch.scaled(ends, 1 / INNER), NODES - 1, stretch=stretch)

    meshing, prior = Meshing(problem, rows), level(core)
    mesh, missed = stretched(prior.mean() + (prior - prior.mean()) / 3, prior), np.inf
    for count in range(ROUNDS):
        if not problem.fk.space.low[0] < mesh.edges[0] < mesh.edges[1] < problem.fk.space.high[0]:
            return None
        plan = meshing.plan(mesh, NODES)
        indicator = ErrorIndicator.of(mesh, plan.runs[0], problem.params)
        if not np.isfinite(indicator.total).all():
            return None
        if indicator.info.error_floor.sum() < 0.3 * problem.tol:
            estimate = plan.combine([indicator.info, plan.runs[1].infos(problem.params)])
            if (miss := problem.error_ratio(estimate)) <= 1:
                return Round(meshing, indicator, Solution(plan, estimate), 0)
            if miss > 0.3 * missed:
                return None
            missed = miss
        mass = indicator.total.sum()
        bulk, tails, ends = (level(indicator.span(m)) for m in (0.01 * mass, 1e-5 * mass, 0.003 * problem.tol))
        # Where the mesh's end or its ripples hide the faintest mass, the tail is continued.
        hidden, cut = ((found - level(mesh.nodes[[4, -5]])) * (1, -1) <= 0 for found in (ends, tails))
        ends = np.where(hidden, tails + 1.8 * (tails - bulk) + cut * np.ptp(tails) * np.array([-1, 1]), ends)
        if rows.dt[rows.starts_series].any():
            start = prior.mean() + 0.87 * (prior - prior.mean())
            ends = np.array([min(ends[0], start[0]), max(ends[1], start[1])])
        if not 0 < np.ptp(ends) < REACH * np.ptp(bulk) or count > 2 and missed == np.inf:
            return None
        mesh = stretched(bulk, ends)
    return None
