"""The cheapest plan that matches a mesh's answer, for a likelihood that will be called often or a very long table.

A smooth law that keeps off any wall needs far fewer nodes on one stretched element than on many plain ones. No
indicator predicts how few, so a handful of stretches are tried against the answer already known.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np

from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.model.table import Steps
from zakai.numerics.elements import Mesh, Stretch
from zakai.numerics.trees import take
from zakai.solvers.grid.spectral.kernel import SpectralElementFilter
from zakai.solvers.grid.spectral.refine import Meshing, Round
from zakai.solvers.grid.spectral.single_element import NODES

CHECK = (-1.0, 1.0)
"""Here the error falls geometrically, so the difference alone covers that of the finer result."""

SHAPES = ((1.5, 0.97), (2.2, 0.97), (1.0, 0.97), (1.5, 0.99), (2.2, 0.9), (4.0, 0.99), (0.7, 0.9))
"""A stretch's core, in half-widths of the law's bulk, and its evenness."""

LOGARITHMIC = (0.0, 0.97)
"""The shape that spaces nodes evenly in the log of their distance from a state's only bound."""

REACHES = np.linspace(0.1, 1, 16).tolist()
COUNTS = range(24, 121, 2)
MARGIN = 6
"""The fine mesh has so many more nodes than the coarse one, whose error is what the check sees."""

FLOOR = 0.25
"""The search favours a coarse mesh whose errors happen to cancel. So the fine one is held to this part of the
tolerance, which is always counted as error."""

ROOMY = (96, 160)
"""Every roomy mesh has one of these sizes, so that few are compiled."""


def coarsen(problem: Problem, found: Round, rows: Steps, slack: float) -> Solution:
    """A plan for `rows`, whose error on those of `found` is at most `slack` times the tolerance."""
    assert found.solution is not None
    meshing, estimate = Meshing(problem, rows), found.solution.estimate
    if (pair := _stretched(problem, found, slack)) and problem.optimised:
        size = pair[0].size
        plan = _plan(problem, *(meshing.run(mesh, size, mesh is pair[1], diagnosed=False) for mesh in pair))
        return Solution(plan, plan.estimate(problem.params))
    if pair:
        plan = _plan(problem, _trimmed(meshing, pair[0], False), _trimmed(meshing, pair[1], True))
    elif found.meshing.varies or problem.optimised and len(rows.t) == len(estimate.loglik):
        return found.solution
    else:
        plan = meshing.plan(found.indicator.mesh)
    return Solution(
        plan, estimate if len(rows.t) == len(estimate.loglik) else plan.estimate(problem.params, problem.save_at)
    )


def _plan(problem: Problem, fine: Run, coarse: Run) -> Plan:
    assert isinstance(fine.kernel, SpectralElementFilter)
    kernel = replace(fine.kernel, rounding=fine.kernel.rounding + FLOOR * problem.tol / len(fine.rows.t))
    return Plan((replace(fine, kernel=kernel), coarse), (1, 0), [CHECK])


def _trimmed(meshing: Meshing, mesh: Mesh, coarse: bool) -> Run:
    """A run with no idle nodes, and room for the generator to grow only about fourfold."""
    run = meshing.run(mesh, mesh.size, coarse, diagnosed=False)
    if isinstance(kernel := run.kernel, SpectralElementFilter) and (digits := kernel.digits):
        halvings = int(np.log2(8 * digits.unit * meshing.rate(kernel.mesh) / digits.reach + 1))
        return replace(run, kernel=replace(kernel, digits=replace(digits, halvings=halvings)))
    return run


def _stretched(problem: Problem, found: Round, slack: float) -> tuple[Mesh, Mesh] | None:
    """A fine and a coarse mesh of one element, if the model allows them and they pay."""
    assert found.solution is not None
    indicator, space = found.indicator, problem.fk.space
    if (
        problem.fk.structure.inhomogeneous
        or indicator.mesh.circle
        or indicator.info.sd[0, 0] == 0
        or problem.hints.bumps
    ):
        return None
    reference = take(indicator.info._replace(diagnostics=()), found.solution.plan.runs[0].row_steps)
    meshing = Meshing(problem, take(problem.table.rows, slice(len(reference.loglik))))
    x, span, mass = indicator.mesh.nodes, indicator.span, indicator.total.sum()

    def touches(ends: np.ndarray) -> np.ndarray:
        return np.array(indicator.mesh.walls) & ((ends - x[[2, -3]]) * (1, -1) <= 0)

    faint, walls = 0.1 * slack * problem.tol / mass, space.boundaries
    bulk, tails, ends = (span(share * mass) for share in (0.01, 1e-5, faint))
    if touches(tails if len(walls) == 1 else ends).any():
        return None
    if touches(ends).any():
        # Ripples hide the faintest mass beside a wall. Extend the tail as if it were log-normal.
        middle = np.sqrt(np.prod(bulk - walls))
        power = np.sqrt(np.log(faint) / np.log(1e-5))
        ends = np.where(touches(ends), walls + (tails - walls) * (abs(tails - walls) / middle) ** (power - 1), ends)
    shapes = (LOGARITHMIC,) * (len(walls) == 1) + SHAPES

    def mesh(count: int, shape: tuple[float, float], room: float, reach: float) -> Mesh:
        """It covers the share `reach` of the way from the tails to the ends, and then has `room` to spare."""
        far = tails + reach * (ends - tails)
        if shape == LOGARITHMIC:
            far = (tails - walls) * ((ends - walls) / (tails - walls)) ** reach
            edges = walls + far * (far**2 / np.prod(bulk - walls)) ** (room / 2)
            return Mesh(edges, count - 1, stretch=Stretch(walls[0], 0.01 * abs(edges - walls).min(), shape[1]))
        edges = far + room * (far - bulk.mean())
        return Mesh(edges, count - 1, stretch=Stretch(bulk.mean(), shape[0] * np.ptp(bulk) / 2, shape[1]))

    @cache
    def miss(count: int, shape: tuple[float, float], room: float, reach: float) -> float:
        tried = mesh(count, shape, room, reach)
        if not space.low[0] < tried.edges[0] < tried.edges[1] < space.high[0]:
            return np.inf
        # Either way the program is one that is needed anyway: the fit's own, or that of the first glance.
        size = min(n for n in ROOMY if n >= count) if problem.optimised else NODES
        run = meshing.run(tried, size, diagnosed=not problem.optimised)
        infos: list[StepInfo] = [reference, run.infos(problem.params)]
        return problem.error_ratio(Plan((run, run), (1, 0), [CHECK]).combine(infos))

    def holds(count: int, shape: tuple[float, float], room: float = 0.03, most: float = slack) -> bool:
        return miss(count, shape, room, reach) <= min(most, slack)

    # One long element has ripples up to its very ends, which hide where the mass stops.
    reach, large = 1.0, ROOMY[0] if problem.optimised else COUNTS[-1]
    if indicator.mesh.stretch and ((ends - x[[8, -9]]) * (1, -1) <= 0).any():
        reach = REACHES[bisect_left(REACHES[:-1], True, key=lambda r: miss(large, shapes[0], 0, r) <= slack / 2)]

    if problem.optimised:
        sizes = (
            size for size in ROOMY if size == ROOMY[0] or indicator.mesh.stretch or 1.5 * size < indicator.mesh.size
        )
        for size, room, shape in product(sizes, (0.4, 0.1), shapes[:3]):
            fine, coarse = (size, shape, room + 0.1), (size * 7 // 8, shape, room)
            if holds(*coarse) and holds(*fine, FLOOR):
                return mesh(*fine, reach), mesh(*coarse, reach)
        return None

    best = None
    for shape in shapes:
        counts = COUNTS if best is None else range(COUNTS[0], best[0], COUNTS.step)
        if counts and holds(counts[-1], shape):
            best = counts[bisect_left(counts, True, key=partial(holds, shape=shape))], shape
    if best is None:
        return None
    finer = (count for count in range(best[0] + MARGIN, 129, 2) if holds(count, best[1], 0.1, FLOOR))
    return next(((mesh(count, best[1], 0.1, reach), mesh(*best, 0.03, reach)) for count in finer), None)
