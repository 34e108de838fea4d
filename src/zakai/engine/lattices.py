"""Plans for the moving lattice.

Space is refined along a ladder whose rungs have both more nodes and a greater depth, and checked against the rung
below. Time needs refining only where drift and noise are split. The noise is then added at the Gauss points of each
piece of a gap (Laskar and Robutel, 2001), which leaves an error in even powers of the piece's length: first three
points are checked against two, and if that is not enough, runs with more and more pieces are extrapolated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zakai.engine.knots import resolve_time, subdivide
from zakai.engine.plan import Attempt, Plan, Problem
from zakai.engine.signs import explodes, needed_depth, require_defined
from zakai.engine.sweep import Run
from zakai.engine.traits import corner_count, heavy, logarithmic, obstacle, spiky
from zakai.errors import AccuracyError, ModelError
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.method import Report
from zakai.model.table import Rows
from zakai.numerics.lattice import Range
from zakai.numerics.quadrature import gauss

COUNTS = {
    1: (40, 56, 80, 128, 192, 288, 448, 672, 1024, 1536, 2304, 3456, 5120, 7680),
    2: (20, 24, 28, 32, 40, 48, 64, 80, 100, 128, 160, 200, 256),
    3: (16, 20, 24, 28, 32, 40, 48, 56, 64),
}
"""Nodes along each axis, for each number of states. The last keeps memory under about 1.5 GB."""

SHARED = {1: (128, 448, 1536), 2: (32, 48, 64, 100), 3: (24, 32)}
"""Sizes that lower rungs are padded to, as long as that costs less than compiling."""

PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
DEEPEST = 1e7
WORK = {False: 1e12, True: 6e12}
"""The most floating-point operations of one attempt, without and with a tol of the user's; more for long tables."""


class Setting(NamedTuple):
    """One run's resolution."""

    nodes: int  # along each axis
    depth: float
    pieces: int = 1
    points: int = 2


class Design(NamedTuple):
    """Runs, their weights in the answer, and their weights in the checks of space and of time."""

    settings: list[Setting]
    value: Any
    checks: Sequence[Any]


@dataclass
class Ladder:
    """Makes the runs of one problem, and remembers their reports."""

    problem: Problem
    template: MovingGrid
    done: dict[Setting, tuple[Run, Report]] = field(default_factory=dict)
    sizes: set[int] = field(default_factory=set)  # already compiled for

    @classmethod
    def of(cls, problem: Problem) -> "Ladder":
        spikes = spiky(problem)
        template = MovingGrid(
            system=problem.system,
            structure=problem.structure,
            region=problem.region,
            logs=logarithmic(problem),
            order=12 if problem.tol >= 1e-8 else 16,
            corners=corner_count(problem, spikes),
            spikes=spikes,
        )
        return cls(problem, template)

    @property
    def applies(self) -> bool:
        return obstacle(self.problem) is None

    @property
    def walled(self) -> bool:
        return bool((self.problem.region.bounded & ~np.array(self.template.logs)).any())

    @cached_property
    def suits(self) -> bool:
        """Whether the lattice can be expected to converge quickly."""
        return self.applies and not self.walled and not heavy(self.problem)

    @property
    def splits(self) -> bool:
        """Whether the steps in time have an error."""
        return self.problem.system.next is None and (self.problem.structure.timed or not self.template.motion.exact)

    @cached_property
    def rows(self) -> Rows:
        """The data's rows, with long gaps cut to pieces of about the usual length."""
        problem, rows = self.problem, self.problem.table.rows
        if not (self.splits and rows.gap.any()):
            return rows
        longest = 1.5 * rows.gap[rows.gap > 0].mean()
        if problem.structure.timed:
            points = np.asarray(problem.region.clamp(np.random.default_rng(0).normal(size=(4, problem.system.dim))))
            rows = resolve_time(problem.system, problem.params, rows, points, max(0.01 * problem.tol, 1e-7))
        return rows if self.template.motion.exact else subdivide(rows, np.ceil(rows.gap / longest))

    def attempts(self) -> Iterator[Attempt]:
        """Ever finer plans, until the next would pass the limit of work or of memory."""
        problem, counts = self.problem, COUNTS[self.problem.system.dim]
        if reason := obstacle(problem):
            raise ModelError(reason)
        limit = WORK[problem.insist] * max(1, len(problem.table) / 2000)
        base = np.log(max(len(problem.table), 20) / problem.tol) - 0.3
        climbed, level, extra, overshot, impossible = 0, 0, 0.0, False, False

        while level + 2 <= len(PIECES):
            # The kernels are right to exp(-depth) with about two nodes for each nat. Far tails, which noise resolves,
            # need about one node for each sd.
            far = np.sqrt(2 * (base + extra))
            lowest = int(np.searchsorted(counts, max(2 * base, min(4 * far, 50 + 2.2 * far) * (not impossible))))
            rung = min(lowest, len(counts) - 2) + climbed
            if rung + 1 >= len(counts):
                return
            coarse, fine = (
                Setting(counts[rung + k], round(base + max(2, 0.15 * base) * (climbed + k) + extra * (1 + 0.03 * k), 1))
                for k in (0, 1)
            )
            design = self._design(fine, coarse, level)
            if self.done and sum(self._work(s) for s in design.settings if s not in self.done) > limit:
                return

            first = self._report(design.settings[0])
            impossible = np.isneginf(first.loglik).any()
            wanted = 10 * fine.depth if impossible else 1.1 * max(needed_depth(first, problem.system) - 5, 0)
            if wanted > extra + 0.1 * base and extra < DEEPEST:
                attempt = self._attempt(Design(design.settings[:1], [1.0], []))[0]
                yield Attempt(attempt.plan, attempt.estimate._replace(loglik_error=np.inf), _FAR_OUT)
                # A posterior that the lattice cut off is further out than it seems.
                overshot = not np.nanmax(first.extra.surprise) < 0.8 * fine.depth
                extra = min(wanted * (3 if overshot else 1.05), DEEPEST)
                continue
            if overshot and np.isfinite(first.doubt).all() and 1.5 * wanted + 10 < extra and wanted > extra / 5:
                extra, overshot = 1.1 * wanted, False
                continue

            attempt, misses = self._attempt(design)
            yield attempt
            if impossible:
                return
            if self.splits and level == 0:
                # The first design cannot tell space from time; one more run can.
                three = [design.settings[0], coarse._replace(points=3), coarse]
                misses = self._attempt(Design(three, [1.0, 0, 0], [[-2.0, 2, 0], [0, -2.0, 2]]))[1]
            space, time = misses[0], max(misses[1:], default=0)
            # An error in space shows in the check of time too, but not the reverse.
            if time <= 0.5 or (space > 0.5 and time <= 10 * space):
                climbed += 1 + (space > 30 and problem.system.dim < 3 and rung + 3 < len(counts))
            else:
                level += 1 + (level > 0 and time > 300)

    def _design(self, fine: Setting, coarse: Setting, level: int) -> Design:
        if not self.splits:
            return Design([fine, coarse], [1.0, 0], [[-2.0, 2]])
        if level == 0:
            return Design([fine._replace(points=3), coarse], [1.0, 0], [[-2.0, 2]])
        pieces = PIECES[: level + 2][:-5:-1]
        settings = [*(fine._replace(pieces=n) for n in pieces), coarse._replace(pieces=pieces[0])]
        space = np.pad([-2.0], (0, len(pieces)), constant_values=0) + np.pad([2.0], (len(pieces), 0))
        time = np.pad(_extrapolation(pieces[:-1]), (0, 2)) - np.pad(_extrapolation(pieces[1:]), 1)
        return Design(settings, np.pad(_extrapolation(pieces), (0, 1)), [space, 1.5 * time])

    def _attempt(self, design: Design) -> tuple[Attempt, list[float]]:
        """The attempt, and by how much each check alone says that it misses."""
        problem, reports = self.problem, [self._report(setting) for setting in design.settings]
        runs = tuple(self.done[setting][0] for setting in design.settings)
        if len(runs) > 1:
            require_defined(runs, reports, problem.tol)
            if (row := explodes(runs, reports, problem.tol)) is not None:
                raise AccuracyError(self._explosion(row, design.settings[0]))
        # Beside a wall the error may fall only as the root of the step.
        checks = (np.array(design.checks) * (1 + self.walled)).tolist()
        plan = Plan("grid", runs, list(design.value), checks, problem.region.wrap)
        misses = [problem.miss(replace(plan, checks=[check]).combine(reports)) for check in checks]
        return Attempt(plan, plan.combine(reports), _trouble(design.settings[0], misses)), misses

    def _explosion(self, row: int, setting: Setting) -> str:
        finer = setting._replace(nodes=8 * setting.nodes, pieces=6)
        setting = finer if self.problem.system.dim == 1 and self._work(finer) < 1e11 else setting
        escaped = self._report(setting).extra.lost[self.done[setting][0].steps_of(row)]
        return (
            f"{self.problem.table.where(row)}: the SDE explodes. Given the earlier rows, about "
            f"{100 * (1 - (1 - escaped).prod()):.2g}% of its paths reach infinity before this one. Check the drift's "
            "sign, or bound the state with min or max."
        )

    def _report(self, setting: Setting) -> Report:
        if setting not in self.done:
            run = self._run(setting)
            self.done[setting] = run, run.reports(self.problem.params)
        return self.done[setting][1]

    def _run(self, setting: Setting) -> Run:
        nodes, depth, pieces, points = setting
        dim, rows, method = self.problem.system.dim, self.rows, self.template
        rows = gauss_steps(subdivide(rows, pieces), points) if self.splits else rows._replace(pivot=0 * rows.t)
        size = nodes
        if not self.problem.repeated:
            compiled = {n for n in SHARED[dim] if n in self.sizes and self._work(setting._replace(nodes=n)) < 1e11}
            cheap = {n for n in SHARED[dim] if self._work(setting._replace(nodes=n)) < 3e10}
            size = min(
                (n for n in compiled if n >= nodes), default=max((n for n in cheap if n >= nodes), default=nodes)
            )
            self.sizes.add(size)
        if method.motion.noiseless and not method.corners:
            # Nodes that are never spread again cost little, and must serve every row.
            nodes, size = (n * {1: 16, 2: 4, 3: 2}[dim] for n in (nodes, size))
        stride = 1.2 / (pieces * points)
        if method.corners:
            rule = gauss(nodes)
            method = replace(
                method, rule=(np.pad(rule[0], (0, size - nodes), "edge"), np.pad(rule[1], (0, size - nodes)))
            )
        method = replace(method, size=size, count=nodes, depth=depth, span=self._span(depth), stride=stride)
        return Run(method, rows, longest=64 if size**dim < 2**14 and len(self.rows.t) > 16 else 8)

    def _span(self, depth: float) -> Range:
        if self.problem.system.dim == 1 or depth > Range.DOUBLE.value:
            return Range.UNLIMITED
        noise = 3e-6 * np.sqrt(len(self.rows.t))
        return Range.SINGLE if depth < Range.SINGLE.value and noise < self.problem.tol / 5 else Range.DOUBLE

    def _work(self, setting: Setting) -> float:
        """Roughly the floating-point operations of a run, counting an exponential as a hundred."""
        nodes, depth, pieces, points = setting
        method, dim = self.template, self.problem.system.dim
        cloud = nodes**dim * (method.corners + 1)
        steps = len(self.rows.t) * (pieces * points if self.splits else 1)
        if method.motion.noiseless:
            return steps * cloud * 1e5
        pair = {Range.SINGLE: 1.2, Range.DOUBLE: 2, Range.UNLIMITED: 200}[self._span(depth)]
        return steps * (cloud * (pair * nodes**dim + 100 * dim * nodes + 5e3) + 2e6)


_FAR_OUT = "The data lie very far out in the model's tails: check for outliers, or try a law with heavier tails."


def _trouble(setting: Setting, misses: list[float]) -> str:
    if len(misses) > 1 and misses[1] > 10 * misses[0]:
        return "The dynamics are too fast for the gaps between rows: check the units of time, or remove a fast state."
    if setting.depth > 100:
        return _FAR_OUT
    return f"The law has features too fine for {setting.nodes} nodes a state: other coordinates may suit it better."


def _extrapolation(pieces: Sequence[int]) -> np.ndarray:
    """Weights that cancel the terms in 1/n², 1/n⁴, … of results with n pieces."""
    squares = np.square(pieces, dtype=float)
    return (squares[:, None] / (squares[:, None] - squares + np.diag(squares))).prod(1)


def gauss_steps(rows: Rows, points: int) -> Rows:
    """Split each step in proportion to the Gauss weights, with each part's pivot at its Gauss point."""
    nodes, weights = gauss(points)
    split, ends = subdivide(rows, points), np.append(np.cumsum(weights)[:-1], 1)
    part, whole = (np.cumsum(split.gap > 0) - 1) % points, split.gap * points
    t = split.t + whole * (ends[part] - (part + 1) / points)
    return split._replace(t=t, gap=whole * weights[part], pivot=(1 - (ends - nodes) / weights)[part])
