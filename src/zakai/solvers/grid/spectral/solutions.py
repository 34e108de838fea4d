"""The solutions of the fixed mesh: a single element first, then many, and for a long table a pilot run before both."""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from zakai.core.adapt import adapt
from zakai.core.failures import Undefined
from zakai.core.lost_modes import needed_tail_cutoff, scan_lines
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.model.table import Steps
from zakai.numerics.elements import Mesh
from zakai.numerics.trees import take
from zakai.solvers.grid.spectral import single_element
from zakai.solvers.grid.spectral.coarsening import coarsen
from zakai.solvers.grid.spectral.initial_mesh import InitialMesh
from zakai.solvers.grid.spectral.pilot import extremes_first
from zakai.solvers.grid.spectral.refine import MeshRefinement, Round

PILOT, LONG = 2048, 16384
"""A table of more than LONG rows is first planned on PILOT of them."""

COARSENED = 0.4
"""The share of the tolerance that a likelihood's cheapest mesh may use. The rest is for other parameter values."""

SUSPECT = 8
"""Rows that favour unlikely states by so many nats may be the work of a mode beyond the mesh."""

WORST_ROWS = 16
"""So many of those have their likelihoods searched for it."""

_DISTANCES = np.geomspace(1e-4, 1e6, 2048)
"""From the mean, in lengths of the mesh."""

_LOST_MODE = "Later rows may favour a far mode that was negligible before, and it could not be followed."

Progress = tuple[Solution | None, float]
"""A round's solution, if it has one, and the nodes of the mesh that would follow it."""


def mesh_solutions(problem: Problem, has_breakpoints: bool) -> Iterator[Progress]:
    """Every round is reported, so that the caller can turn to another grid before a mesh grows large."""
    rows, start = problem.table.rows, None
    if len(rows.t) > LONG and not problem.fk.structure.inhomogeneous:
        start = yield from _from_pilot(problem, has_breakpoints)
    for found in _rounds(problem, rows, has_breakpoints, start):
        solution = found.solution
        if solution and _loses_a_mode(problem, found):
            yield Solution(solution.plan, solution.estimate._replace(loglik_error=np.inf), _LOST_MODE), np.inf
            return
        if solution and problem.likelihood_only and problem.error_ratio(solution.estimate) <= 1:
            solution = coarsen(problem, found, rows, COARSENED)
        yield solution, found.next_size


def _from_pilot(problem: Problem, has_breakpoints: bool) -> Generator[Progress, None, Mesh | None]:
    """Plan on some rows, for their share of the tolerance. Returns a mesh to start from, should that plan fail."""
    rows, start = problem.table.rows, None
    order = extremes_first(rows, PILOT)
    reordered = replace(problem, table=replace(problem.table, rows=take(rows, order)))
    share = PILOT / len(rows.t)
    pilot = replace(reordered, tol=problem.tol * share**0.75)
    try:
        for found in _rounds(pilot, take(reordered.table.rows, slice(PILOT)), has_breakpoints):
            start = None if found.indicator.mesh.stretch else found.indicator.mesh
            if found.solution and pilot.error_ratio(found.solution.estimate) <= 1:
                if not _loses_a_mode(problem, found):
                    yield coarsen(reordered, found, rows, 0.5 * share), 0
                break
            yield None, found.next_size
    except Undefined as error:
        raise Undefined(int(np.arange(len(rows.t))[order][error.row]), error.x) from None
    return start


def _rounds(problem: Problem, rows: Steps, has_breakpoints: bool, start: Mesh | None = None) -> Iterator[Round]:
    initial = InitialMesh.of(problem)
    smooth = not has_breakpoints and single_element.applies(problem, initial)
    found = single_element.solve(problem, rows, initial.core) if smooth else None
    if found and not _loses_a_mode(problem, found):
        yield found
    yield from adapt(MeshRefinement(problem, rows, initial, start, hard=smooth))


def _loses_a_mode(problem: Problem, found: Round) -> bool:
    """Whether rows fit badly on the mesh and their likelihood has another mode beyond its ends."""
    assert found.solution is not None
    fk, info, mesh = problem.fk, found.indicator.info, found.indicator.mesh
    if not mesh.open.any() or needed_tail_cutoff(info, fk) < SUSPECT:
        return False
    worst = np.resize(np.argsort(-np.nan_to_num(info.diagnostics.excess_nll)), WORST_ROWS)
    centres = np.nan_to_num(info.mean[worst])
    lines = np.resize([-1, 1], (WORST_ROWS, 2, 1)) * np.ptp(mesh.edges)
    scan = scan_lines(fk, take(found.solution.plan.runs[0].rows, worst), centres, lines, _DISTANCES)
    x = np.clip(centres[..., None] + lines * _DISTANCES, fk.space.low, fk.space.high)
    return bool(scan.has_mode((x < mesh.edges[0]) | (x > mesh.edges[-1])).any())
