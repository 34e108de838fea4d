"""The cheapest plan that matches a mesh's answer, for a likelihood that will be called often or a very long table.

A smooth law on the open line needs far fewer nodes on one stretched element than on many plain ones. No indicator
predicts how few, so a handful of stretches are tried against the answer already known.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

import numpy as np

from zakai.engine.meshing import CHECK, Meshing, Round
from zakai.engine.plan import Attempt, Plan, Problem
from zakai.engine.sweep import Run, take
from zakai.methods.method import Report
from zakai.model.table import Rows
from zakai.numerics.elements import Mesh, Stretch

COUNTS = range(24, 121, 4)
MARGIN = 8
"""The fine mesh has so many more nodes than the coarse one, whose error is what the check sees."""


def economise(problem: Problem, found: Round, rows: Rows, slack: float) -> Attempt:
    """A plan for `rows`, whose error on those of `found` is at most `slack` times the tolerance."""
    assert found.attempt is not None
    meshing, estimate = Meshing(problem, rows), found.attempt.estimate
    if pair := _stretched(problem, found, slack):
        plan = Plan("grid", tuple(_trimmed(meshing, mesh) for mesh in pair), (1, 0), [CHECK])
    elif found.meshing.varies:
        return found.attempt
    else:
        plan = meshing.plan(found.survey.mesh)
    return Attempt(plan, estimate if len(rows.t) == len(estimate.loglik) else plan.estimate(problem.params))


def _trimmed(meshing: Meshing, mesh: Mesh) -> Run:
    """A run with no idle nodes, and room for the generator to grow only eightfold."""
    run = meshing.run(mesh, mesh.size, lean=True)
    if digits := run.method.digits:
        halvings = max(0, int(np.log2(8 * digits.unit * meshing.rate(run.method.mesh) + 1)))
        return replace(run, method=replace(run.method, digits=replace(digits, halvings=halvings)))
    return run


def _stretched(problem: Problem, found: Round, slack: float) -> tuple[Mesh, Mesh] | None:
    """A fine and a coarse mesh of one element, if the model allows them and they pay."""
    survey, system = found.survey, problem.system
    if problem.structure.varies or system.after_row or not survey.mesh.open.all() or survey.report.sd[0, 0] == 0:
        return None
    reference = take(survey.report._replace(extra=()), found.attempt.plan.runs[0].real)
    meshing = Meshing(problem, take(problem.table.rows, slice(len(reference.loglik))))
    x, below = survey.mesh.nodes, np.cumsum(survey.total)
    above = np.cumsum(survey.total[::-1])[::-1]

    def span(mass: float) -> np.ndarray:
        """Beyond which all rows together have this mass."""
        tails = np.log(np.maximum.accumulate(abs(below))), np.log(np.maximum.accumulate(abs(above[::-1])))
        return np.array([np.interp(np.log(mass), tail, ends) for tail, ends in zip(tails, (x, x[::-1]), strict=True)])

    bulk, ends = span(0.01 * below[-1]), span(0.02 * slack * problem.tol)

    def mesh(count: int, core: float, room: float) -> Mesh:
        edges = ends + room * (ends - bulk.mean())
        return Mesh(edges, count - 1, stretch=Stretch(bulk.mean(), core * np.ptp(bulk) / 2, 0.97))

    @cache
    def holds(count: int, core: float, room: float = 0.04) -> bool:
        run = meshing.run(mesh(count, core, room), COUNTS[-1] + MARGIN, lean=True)
        reports: list[Report] = [reference, run.reports(problem.params)]
        return problem.miss(Plan("grid", (run, run), (1, 0), [CHECK]).combine(reports)) <= slack

    best = None
    for core in (1.5, 4.0, 0.8):
        counts = COUNTS if best is None else range(COUNTS[0], best[0], COUNTS.step)
        if counts and holds(counts[-1], core):
            best = counts[bisect_left(counts, True, key=lambda count, core=core: holds(count, core))], core
    if best is None or not holds(best[0] + MARGIN, best[1], 0.12):
        return None
    return mesh(best[0] + MARGIN, best[1], 0.12), mesh(*best, 0.04)
