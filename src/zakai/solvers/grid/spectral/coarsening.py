"""The cheapest plan that matches a mesh's answer, for a likelihood that will be called often or a very long table.

A smooth law that keeps off any boundary needs far fewer nodes on one stretched element than on many plain ones. No
indicator predicts how few, so a handful of stretches are tried against the answer already known.
"""

from bisect import bisect_left
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.model.table import Steps
from zakai.numerics.elements import Mesh
from zakai.numerics.trees import take
from zakai.solvers.grid.spectral.adaptation import ErrorIndicator
from zakai.solvers.grid.spectral.kernel import SpectralElementFilter
from zakai.solvers.grid.spectral.refine import Round
from zakai.solvers.grid.spectral.runs import MeshRuns
from zakai.solvers.grid.spectral.stretch import NODES, Shape, fits

CHECK = (-1.0, 1.0)
"""Here the error falls geometrically, so the difference alone covers that of the finer result."""

SHAPES = Shape(1.5), Shape(2.2), Shape(1.0), Shape(1.5, 0.99), Shape(2.2, 0.9), Shape(4.0, 0.99), Shape(0.7, 0.9)
"""The likeliest first."""

LOGARITHMIC = Shape(0.01, logarithmic=True)
"""Tried before those, if the state has just one boundary."""

REACHES = np.linspace(0.1, 1, 16).tolist()
"""Shares of the way from a law's tails to where its mass seems to stop."""

COUNTS = range(24, 121, 2)
"""Of the coarse mesh's nodes. With more, one element gains little over many."""

MARGIN = 6
"""The fine mesh has so many more nodes than the coarse one, whose error is what the check sees."""

FLOOR = 0.25
"""The search favours a coarse mesh whose errors happen to cancel. So the fine one is held to this part of the
tolerance, which is always counted as error."""

FIT_SIZES = (96, 160)
"""Every mesh for a fit has one of these sizes, so that few are compiled."""


def coarsen(problem: Problem, found: Round, rows: Steps, slack: float) -> Solution:
    """A plan for `rows`, whose error on those of `found` is at most `slack` times the tolerance."""
    assert found.solution is not None
    runs, estimate = MeshRuns(problem, rows), found.solution.estimate
    same_rows = len(rows.t) == len(estimate.loglik)
    if pair := _stretched(problem, found, slack):
        fine, coarse = pair
        if problem.optimised:
            both = runs.run(fine, fine.size, diagnosed=False), runs.run(coarse, fine.size, coarse=True, diagnosed=False)
            plan = _plan(problem, *both)
            return Solution(plan, plan.estimate(problem.params))
        plan = _plan(problem, _trimmed(runs, fine, coarse=False), _trimmed(runs, coarse, coarse=True))
    elif found.runs.varies or (problem.optimised and same_rows):
        return found.solution
    else:
        plan = runs.plan(found.indicator.mesh)
    return Solution(plan, estimate if same_rows else plan.estimate(problem.params, problem.save_at))


def _plan(problem: Problem, fine: Run, coarse: Run) -> Plan:
    assert isinstance(fine.kernel, SpectralElementFilter)
    kernel = replace(fine.kernel, rounding=fine.kernel.rounding + FLOOR * problem.tol / len(fine.rows.t))
    return Plan((replace(fine, kernel=kernel), coarse), (1, 0), [CHECK])


def _trimmed(runs: MeshRuns, mesh: Mesh, coarse: bool) -> Run:
    """A run with no idle nodes, and room for the generator to grow only about fourfold."""
    run = runs.run(mesh, mesh.size, coarse, diagnosed=False)
    kernel = run.kernel
    assert isinstance(kernel, SpectralElementFilter)
    if (table := kernel.exponentials) is None:
        return run
    halvings = int(np.log2(8 * table.unit * runs.rate(kernel.mesh) / table.reach + 1))
    return replace(run, kernel=replace(kernel, exponentials=replace(table, halvings=halvings)))


def _stretched(problem: Problem, found: Round, slack: float) -> tuple[Mesh, Mesh] | None:
    """A fine and a coarse mesh of one element, if the model allows them and they pay."""
    indicator = found.indicator
    known_start = indicator.info.sd[0, 0] == 0
    if problem.fk.structure.inhomogeneous or indicator.mesh.periodic or known_start or problem.hints.bumps:
        return None
    extent = _extent(indicator, problem.fk.space.boundaries, 0.1 * slack * problem.tol)
    if extent is None:
        return None
    search = _Search(problem, found, extent, slack)
    return search.for_fit() if problem.optimised else search.smallest()


class _Extent(NamedTuple):
    """Pairs of points, beyond which all rows' laws together have ever less mass."""

    bulk: np.ndarray
    tails: np.ndarray
    ends: np.ndarray


def _extent(indicator: ErrorIndicator, boundaries: np.ndarray, negligible: float) -> _Extent | None:
    """None if mass that is not `negligible` lies on a boundary."""
    mass = indicator.total.sum()
    faint = negligible / mass
    bulk, tails, ends = (indicator.span(share * mass) for share in (0.01, 1e-5, faint))

    def touches(points: np.ndarray) -> np.ndarray:
        return np.array(indicator.mesh.boundaries) & _near_ends(points, indicator.mesh, 2)

    if touches(tails if len(boundaries) == 1 else ends).any():
        return None
    if touches(ends).any():
        # Ripples hide the faintest mass beside a boundary. Extend the tail as if it were log-normal.
        middle = np.sqrt(np.prod(bulk - boundaries))
        power = np.sqrt(np.log(faint) / np.log(1e-5))
        extended = boundaries + (tails - boundaries) * (abs(tails - boundaries) / middle) ** (power - 1)
        ends = np.where(touches(ends), extended, ends)
    return _Extent(bulk, tails, ends)


def _near_ends(points: np.ndarray, mesh: Mesh, nodes: int) -> np.ndarray:
    """Whether each of a pair of points lies within so many nodes of its own end of the mesh."""
    return (points - mesh.nodes[[nodes, -1 - nodes]]) * (1, -1) <= 0


class _Trial(NamedTuple):
    """A stretched element."""

    nodes: int
    shape: Shape
    room: float  # to spare beyond the law, as a share of the distance from its middle
    reach: float  # one of the `REACHES`


class _Search:
    """Tries stretched elements against a round's answer."""

    def __init__(self, problem: Problem, found: Round, extent: _Extent, slack: float) -> None:
        assert found.solution is not None
        self.problem, self.extent, self.slack = problem, extent, slack
        self.known = found.indicator.mesh
        self.reference = take(found.indicator.info._replace(diagnostics=()), found.solution.plan.runs[0].row_steps)
        self.runs = MeshRuns(problem, take(problem.table.rows, slice(len(self.reference.loglik))))
        self.shapes = (LOGARITHMIC, *SHAPES) if len(problem.fk.space.boundaries) == 1 else SHAPES
        self._ratios: dict[_Trial, float] = {}

    def for_fit(self) -> tuple[Mesh, Mesh] | None:
        """The first pair that holds, with as much room as can be had for the law to move with the parameters."""
        reach = self._reach(FIT_SIZES[0])
        larger_pays = self.known.stretch or 1.5 * FIT_SIZES[1] < self.known.size
        for size, room, shape in product(FIT_SIZES if larger_pays else FIT_SIZES[:1], (0.4, 0.1), self.shapes[:3]):
            fine = _Trial(size, shape, room + 0.1, reach)
            coarse = _Trial(size * 7 // 8, shape, room, reach)
            if self._holds(coarse) and self._holds(fine, FLOOR):
                return self._mesh(fine), self._mesh(coarse)
        return None

    def smallest(self) -> tuple[Mesh, Mesh] | None:
        """The pair with the fewest nodes, by bisection for each shape that beats the best so far."""
        reach, coarse = self._reach(COUNTS[-1]), None
        for shape in self.shapes:
            trials = [_Trial(nodes, shape, 0.03, reach) for nodes in COUNTS if coarse is None or nodes < coarse.nodes]
            if trials and self._holds(trials[-1]):
                coarse = trials[bisect_left(trials, True, key=self._holds)]
        if coarse is None:
            return None
        for nodes in range(coarse.nodes + MARGIN, 129, 2):
            fine = coarse._replace(nodes=nodes, room=0.1)
            if self._holds(fine, FLOOR):
                return self._mesh(fine), self._mesh(coarse)
        return None

    def _reach(self, nodes: int) -> float:
        """One long element has ripples up to its very ends, which hide where the mass stops. Then that is sought."""
        if not (self.known.stretch and _near_ends(self.extent.ends, self.known, 8).any()):
            return 1.0

        def enough(reach: float) -> bool:
            return self._holds(_Trial(nodes, self.shapes[0], 0, reach), self.slack / 2)

        return REACHES[bisect_left(REACHES[:-1], True, key=enough)]

    def _holds(self, trial: _Trial, most: float = np.inf) -> bool:
        """Whether its error ratio is within both the slack and `most`."""
        if trial not in self._ratios:
            self._ratios[trial] = self._error_ratio(self._mesh(trial))
        return self._ratios[trial] <= min(most, self.slack)

    def _error_ratio(self, mesh: Mesh) -> float:
        problem = self.problem
        if not fits(mesh, problem.fk.space):
            return np.inf
        # Either way the program is one that is needed anyway: the fit's own, or that of `single_element`.
        size = min(size for size in FIT_SIZES if size >= mesh.size) if problem.optimised else NODES
        run = self.runs.run(mesh, size, diagnosed=not problem.optimised)
        infos = [self.reference, run.infos(problem.params)]
        return problem.error_ratio(Plan((run, run), (1, 0), [CHECK]).combine(infos))

    def _mesh(self, trial: _Trial) -> Mesh:
        bulk, tails, ends = self.extent
        boundary = self.problem.fk.space.boundaries
        if trial.shape.logarithmic:
            far = (tails - boundary) * ((ends - boundary) / (tails - boundary)) ** trial.reach
            edges = boundary + far * (far**2 / np.prod(bulk - boundary)) ** (trial.room / 2)
        else:
            far = tails + trial.reach * (ends - tails)
            edges = far + trial.room * (far - bulk.mean())
        return trial.shape.mesh(edges, trial.nodes, bulk, boundary)
