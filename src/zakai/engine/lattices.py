"""Plans for the moving lattice.

Space is refined along a ladder whose rungs have both more nodes and a greater depth, and checked against the rung
below. Time needs refining only where drift and noise are split. The noise is then added at the Gauss points of each
piece of a gap (Laskar and Robutel, 2001), which leaves an error in even powers of the piece's length: first three points
are checked against two, and if that is not enough, runs with more and more pieces are extrapolated.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zakai.engine.knots import resolve_time, subdivide
from zakai.engine.plan import Attempt, Estimate, Plan, Problem
from zakai.engine.signs import needed_depth, require_defined, require_finite
from zakai.engine.sweep import Run, take
from zakai.methods.grid.common import Region, corners_at
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.method import Report
from zakai.model.structure import structure
from zakai.model.table import Rows
from zakai.numerics.quadrature import gauss

COUNTS = {
    1: (40, 56, 80, 128, 192, 288, 448, 672, 1024, 1536, 2304, 3456, 5120, 7680),
    2: (20, 24, 32, 40, 48, 64, 80, 100, 128, 160, 200, 256),
    3: (16, 20, 24, 28, 32, 40, 48, 56, 64),
}
"""Nodes along each axis, for each number of states. The last keeps memory under about 1.5 GB."""

PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
DEEPEST = 1e7
WORK = {False: 1e12, True: 8e12}
"""The most floating-point operations of one attempt, without and with a tol of the user's; more for long tables."""


class Setting(NamedTuple):
    """One run's resolution."""

    count: int
    depth: float
    pieces: int
    points: int = 2


@dataclass
class Ladder:
    """Makes the runs of one problem, and remembers their reports."""

    problem: Problem
    template: MovingGrid
    rows: Rows  # the data's rows, with gaps cut to pieces of about one length
    done: dict[Setting, tuple[Run, Report]] = field(default_factory=dict)

    @property
    def splits(self) -> bool:
        """Whether the steps in time have an error."""
        motion = self.template.motion
        return self.problem.system.next is None and (motion.structure.timed or not motion.exact)

    def run(self, setting: Setting) -> Run:
        count, depth, pieces, points = setting
        dim, rows, method = self.problem.system.dim, self.rows, self.template
        rows = gauss_steps(subdivide(rows, pieces), points) if self.splits else rows._replace(pivot=0 * rows.t)
        size = count
        if method.motion.noiseless:
            size = count = count * {1: 16, 2: 2, 3: 1}[dim]
        elif not (self.problem.repeated or method.corners):
            # Idle nodes cost less than compiling again.
            shared = next((n for n in {1: (128, 448), 2: (32, 48), 3: ()}[dim] if n >= count), count)
            size = shared if len(rows.t) * shared ** (2 * dim) < 5e9 / {1: 100, 2: 1, 3: 1}[dim] else count
        deep = dim == 1 or depth > 600
        method = replace(method, size=size, count=count, depth=depth, deep=deep, stride=1.2 / (pieces * points))
        return Run(method, rows, longest=64 if size**dim < 2**15 else 8)

    def work(self, setting: Setting) -> float:
        """Roughly the floating-point operations of a run, counting an exponential as a hundred."""
        count, depth, pieces, points = setting
        method, dim = self.template, self.problem.system.dim
        nodes, steps = count**dim * (method.corners + 1), len(self.rows.t) * (pieces * points if self.splits else 1)
        if method.motion.noiseless:
            return steps * nodes * 3e4
        pair = 200 if dim == 1 or depth > 600 else 2
        return steps * (nodes * (pair * count**dim + 100 * dim * count + 5e3) + 2e6)

    def report(self, setting: Setting) -> Report:
        if setting not in self.done:
            run = self.run(setting)
            self.done[setting] = run, run.reports(self.problem.params)
        return self.done[setting][1]

    def attempt(self, settings: list[Setting], value: np.ndarray, checks: list[np.ndarray]) -> tuple[Attempt, list[Estimate]]:
        """The attempt, and what each check alone makes of its error."""
        reports = [self.report(setting) for setting in settings]
        runs = tuple(self.done[setting][0] for setting in settings)
        require_defined(runs, reports, self.problem.tol)
        require_finite(self.problem, runs, reports)
        # Beside a wall the error may fall only as the root of the step.
        caution = 2 if (self.template.region.bounded & ~np.array(self.template.logs)).any() else 1
        plan = Plan("grid", runs, value.tolist(), [(caution * check).tolist() for check in checks], self.template.region.wrap)
        parts = [replace(plan, checks=[check]).combine(reports) for check in plan.checks]
        return Attempt(plan, plan.combine(reports)), parts


def attempts(problem: Problem) -> Iterator[Attempt]:
    """Ever finer plans, until the next would pass the limit of work or of memory."""
    ladder, counts = _ladder(problem), COUNTS[problem.system.dim]
    base = np.log(np.sqrt(len(problem.table)) / problem.tol) + 1.5
    limit = WORK[problem.insist] * max(1, len(problem.table) / 2000)
    rung, extra, level, floor, last = 0, 0.0, 0, 0, None

    def setting(rung: int, pieces: int, points: int = 2) -> Setting:
        return Setting(counts[rung], round(base * (1 + 0.18 * (rung - floor)) + extra * (1 + 0.03 * (rung - floor)), 1), pieces, points)

    while True:
        # Start where a Gaussian law has two nodes to its sd, or somewhat fewer if it must be followed far out.
        lowest = min(int(np.searchsorted(counts, max(3.9 * np.sqrt(2 * base), 2.2 * np.sqrt(2 * extra)))), len(counts) - 2)
        if rung <= lowest:
            rung, floor = lowest + 1, lowest
        settings, value, checks = _design(ladder.splits, level, lambda *time, down=0: setting(rung - down, *time))
        if ladder.done and sum(ladder.work(s) for s in settings if s not in ladder.done) > limit:
            break
        first = ladder.report(settings[0])
        wanted = 1.1 * max(needed_depth(first, problem.system) - 5, 0)
        if np.isneginf(first.loglik).any():
            wanted = 10 * (base + extra)
        if wanted > extra + 0.1 * base and extra < DEEPEST:
            # A posterior that the lattice cut off is further out than it seems.
            extra = min(wanted * (3 if wanted > 0.7 * (base + extra) else 1.1), DEEPEST)
            last = first, settings[0]
            if np.isneginf(first.loglik).any():
                yield ladder.attempt(settings[:1], np.ones(1), [np.full(1, np.nan)])[0]
            continue
        if 30 < 1.5 * wanted + 20 < extra and last is not None and np.isfinite(first.loglik).all():
            extra, last, rung = 1.1 * wanted, None, 0
            continue
        attempt, parts = ladder.attempt(settings, value, checks)
        misses = [problem.miss(part) for part in parts]
        yield attempt._replace(trouble=_trouble(problem, settings[0], misses))
        if np.isneginf(first.loglik).any():
            return
        if ladder.splits and level == 0:
            # The first design cannot tell space from time; one more run can.
            pair = [settings[0], settings[0]._replace(count=settings[1].count, depth=settings[1].depth), settings[1]]
            attempt, parts = ladder.attempt(pair, np.eye(3)[0], [np.array([-2.0, 2, 0]), np.array([0, -2.0, 2])])
            misses = [problem.miss(part) for part in parts]
        space, time = misses[0], max(misses[1:], default=0)
        # An error in space shows in the check of time too, but not the reverse.
        if space > 0.5 and time < 10 * space or time <= 0.5:
            rung += 1
        else:
            level += 1 + (level > 0 and time > 300)
        if rung == len(counts) or level + 2 > len(PIECES):
            return


def _design(splits: bool, level: int, setting) -> tuple[list[Setting], np.ndarray, list[np.ndarray]]:
    """The runs at this level of refinement in time, their weights in the answer, and the checks of space and time."""
    if not splits or level == 0:
        return [setting(1, 3), setting(1, 2, down=1)], np.array([1.0, 0]), [np.array([-2.0, 2])]
    pieces = np.array(PIECES[: level + 2][:-5:-1])
    settings = [*(setting(int(n)) for n in pieces), setting(int(pieces[0]), down=1)]
    space = np.zeros(len(settings))
    space[[0, -1]] = -2, 2
    time = np.pad(_extrapolation(pieces[:-1]), (0, 2)) - np.pad(_extrapolation(pieces[1:]), (1, 1))
    return settings, np.pad(_extrapolation(pieces), (0, 1)), [space, 1.5 * time]


def _extrapolation(pieces: np.ndarray) -> np.ndarray:
    """Weights that cancel the terms in 1/n², 1/n⁴, … of results with n pieces."""
    squares = pieces.astype(float) ** 2
    return (squares[:, None] / (squares[:, None] - squares + np.diag(squares))).prod(1)


def _trouble(problem: Problem, setting: Setting, misses: list[float]) -> str:
    if len(misses) > 1 and misses[1] > 10 * misses[0]:
        return "The dynamics are too fast for the gaps between rows: check the units of time, or remove a fast state."
    if setting.depth > 100:
        return "The data lie very far out in the model's tails: check for outliers, or try a law with heavier tails."
    return f"The law has features too fine for {setting.count} nodes a state: other coordinates may suit it better."


def gauss_steps(rows: Rows, points: int) -> Rows:
    """Split each step in proportion to the Gauss weights, with each part's pivot at its Gauss point."""
    nodes, weights = gauss(points)
    split = subdivide(rows, points)
    part = (np.cumsum(split.gap > 0) - 1) % points
    whole, ends = split.gap * points, np.cumsum(weights)
    ends[-1] = 1
    t = split.t + whole * (ends[part] - (part + 1) / points)
    return split._replace(t=t, gap=whole * weights[part], pivot=(1 - (ends - nodes) / weights)[part])


def _ladder(problem: Problem) -> Ladder:
    system, params, rows = problem.system, problem.params, problem.table.rows
    found, region, row = structure(system, params), Region.of(system, params), take(rows, 0)
    corners = jax.eval_shape(corners_at(system, params, row), np.zeros(system.dim)).size
    template = MovingGrid(
        system=system,
        structure=found,
        region=region,
        logs=logarithmic(problem),
        size=0,
        order=next(order for order, tol in ((6, 1e-3), (8, 1e-5), (12, 1e-9), (16, 0)) if problem.tol >= tol),
        deep=False,
        corners=min(corners + (corners > 0 and system.dim == 1), 8 if system.dim == 1 else 2),
        count=0,
        depth=0.0,
        stride=0.0,
    )
    ladder = Ladder(problem, template, rows)
    if ladder.splits and rows.gap.any():
        if found.timed:
            points = np.asarray(region.clamp(np.random.default_rng(0).normal(size=(4, system.dim))))
            ladder.rows = resolve_time(system, params, rows, points, 0.01 * problem.tol)
        if not template.motion.exact:
            ladder.rows = subdivide(ladder.rows, np.ceil(ladder.rows.gap / (1.5 * rows.gap[rows.gap > 0].mean())))
    return ladder


def logarithmic(problem: Problem) -> tuple[bool, ...]:
    """The states to take logs of, if that makes all the noise constant: those whose noise is a multiple of x - min."""
    system, params, rows = problem.system, problem.params, problem.table.rows
    found, low = structure(system, params), np.array(Region.of(system, params).low)
    if found.constant_noise or not found.affine_noise:
        return (False,) * system.dim
    floor, sample = np.where(np.isfinite(low), low, 0), np.linspace(0, len(rows.t) - 1, 8).astype(int)

    @jax.jit
    @jax.vmap
    def terms(t: jax.Array, held: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        values = system.values(params, held)
        at_floor = jax.vmap(lambda i: system.drift(floor + jnp.arange(system.dim).__ne__(i), t, values)[i])(jnp.arange(system.dim))
        return system.diffusion(floor, t, values), jax.jacfwd(system.diffusion)(floor, t, values), at_floor

    constant, slope, inflow = jax.device_get(terms(rows.t[sample], rows.held[sample]))
    reads = slope.any((0, 2))
    logs = np.diag(reads)
    fits = not (reads != np.diag(logs)).any() and not constant[:, logs].any() and np.isfinite(low[logs]).all()
    return tuple((logs & fits & (inflow[:, logs] >= 0).all()).tolist())
