"""Plans for a law that is weighted all along each gap, by any method.

Between samples Y is straight, so Zakai's equation is ∂ρ = L*ρ + Vρ with V = hᵀR⁻¹Y' - hᵀR⁻¹h / 2. A gap is cut into n
pieces, and half of each piece's weight is applied at either end, as an ordinary reading of Y'. That is Strang's
splitting: it keeps the law positive, and its error is a series in 1/n², which extrapolation over n removes.
Where V has a jump or a kink, the noise smooths it over a width of √(1/n), and the series has half powers too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.adapt import best_of
from zakai.core.branches import Branches
from zakai.core.error import Estimate
from zakai.core.failures import Undefined
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan, Solution
from zakai.core.problem import SMALLEST_TOL, Problem
from zakai.core.solver import Solver
from zakai.model import continuous_observation
from zakai.model.cache import compiled
from zakai.model.feynman_kac import bind
from zakai.model.structure import structure
from zakai.model.system import System
from zakai.model.table import Steps, Table, pad
from zakai.model.terms import Values
from zakai.numerics.chunking import CHUNKS
from zakai.numerics.extrapolation import LEVELS, WINDOW, richardson
from zakai.numerics.jaxprs import CONSTANT, degree, switches
from zakai.numerics.matrices import EPS
from zakai.numerics.trees import join, take

USUAL = 10_000
"""Without a tol of the user's, the aim is for each so many samples."""

STEPS = {False: (30_000, 3), True: (500_000, 8)}
"""Without and with a tol of the user's, a level may have so many steps, or else so many pieces."""

TOO_SHARP = "The record tells too much within each gap, or the dynamics are too fast: sample it more finely."


class Level(NamedTuple):
    """A plan for the table with readings at the ends of so many pieces."""

    pieces: int
    plan: Plan
    last: np.ndarray  # for each row of the table, the last of its rows that leads to it
    noise: np.ndarray  # and the log-likelihood of those if the record were pure noise

    def gathered(self, found: Estimate, xp: Any = np) -> Estimate:
        """From its own rows to the table's."""
        found = found.gathered(self.last, xp)
        return found._replace(loglik=found.loglik - self.noise)


@dataclass(frozen=True)
class SplitPlan(Plan):
    """`outer` combines the levels, finest first, as a plan does its runs."""

    levels: tuple[Level, ...] = ()
    outer: Plan = Plan(())
    branches: Branches | None = None  # if the levels' rows are those of its sweep, and not the table's

    @classmethod
    def of(cls, levels: Sequence[Level], outer: Plan, table: Table, branches: Branches | None) -> "SplitPlan":
        first, pairs = levels[0], zip(levels, outer.value, strict=True)
        runs = tuple(run for level in levels for run in level.plan.runs)
        value = [weight * part for level, weight in pairs for part in level.plan.value]
        last = first.last[branches.reported] if branches else first.last
        rows = last if first.plan.rows is None else first.plan.rows[last]
        parts: dict[str, Any] = {"levels": tuple(levels), "outer": outer, "branches": branches}
        return cls(runs, value, rows=rows, finer=(table, last), **parts)

    def combine(self, infos: Sequence[StepInfo], xp: Any = np) -> Estimate:
        rest = iter(infos)
        found = [lv.gathered(lv.plan.combine([next(rest) for _ in lv.plan.runs], xp), xp) for lv in self.levels]
        return self.from_levels(found, xp)

    def passes(self, params: Values, estimate: Estimate | None = None) -> bool:
        return self.levels[0].plan.passes(params)

    def for_reuse(self, params: Values) -> Self:
        first, *others = self.levels
        return replace(self, levels=(first._replace(plan=first.plan.for_reuse(params)), *others))

    def from_levels(self, found: Sequence[Estimate], xp: Any = np) -> Estimate:
        joined = self.outer.across(found, xp)
        return self.branches.gathered(joined) if self.branches else joined


def split_solutions(solver: Solver, problem: Problem) -> Iterator[Solution]:
    """The solver is asked for each level."""
    ladder, fixed = SplittingLevels(solver, problem), solver.substeps
    if not ladder.weighted.any() or fixed:
        yield ladder.solution([ladder.solve(fixed or 1, problem.tol)], [1.0], [])
    elif ladder.rough:
        yield ladder.roughly()
    elif solver.monte_carlo:
        yield from ladder.sampled()
    else:
        yield from ladder.extrapolated()


class Solved(NamedTuple):
    level: Level
    table: Table
    estimate: Estimate  # on the rows of the problem's table
    failure_reason: str
    sd: Any  # on the level's own rows, if `roughly` will read it


class SplittingLevels:
    """One problem at several levels."""

    def __init__(self, solver: Solver, problem: Problem) -> None:
        system, params, table = problem.fk.system, problem.params, problem.table
        self.system, self.marked = (
            continuous_observation.as_readings(system, params),
            continuous_observation.columns(system, params),
        )
        self.y, self.branches = continuous_observation.slopes(system, params, table), None
        # A likelihood, a smoother and a stream's plan report no filtered law before the last row.
        filters = not (problem.likelihood_only or problem.smoothed or problem.streaming)
        if filters and ((waits := continuous_observation.last_samples(system, params, table.rows)) >= 0).any():
            self.system, self.branches = continuous_observation.with_branches(system, params), Branches.of(waits)
            self.y = np.where(self.branches.unseen, np.nan, self.y[self.branches.source])
            rows, numbers = take((table.rows, table.numbers), self.branches.source)
            problem = replace(problem, table=replace(table, rows=rows, times=rows.t, numbers=numbers))
        self.solver, self.problem = replace(solver, substeps=1) if solver.substeps else solver, problem
        self.weighted = ~np.isnan(self.y[:, self.marked]).all(1)
        self.gaps = _evened(problem.table.rows)
        # An approximate filter's update is not symmetric in time, so its series has odd powers too.
        self.symmetric = not solver.approximate or structure(self.system, problem.params).linear_gaussian
        self.rough = solver.approximate and solver.random or not (self.symmetric or problem.strict)

    def extrapolated(self) -> Iterator[Solution]:
        problem, done = self.problem, list[Solved]()
        power, first = (1, 1) if not self.symmetric else (0.5, 1.5) if self._cornered() else (2, 2)
        if not problem.strict:
            problem = replace(problem, tol=problem.tol * max(self.weighted.sum() / USUAL, 1))
        for pieces in (levels := list(filter(self.allows, LEVELS))):
            done = [self.solve(pieces, problem.tol / (8 if power == 2 else 100)), *done[: WINDOW - 1]]
            if not np.isfinite(done[0].estimate.loglik).all():
                yield self.solution(done[:1], [1.0], [])
                return
            if len(done) == 2 and problem.likelihood_only and power == 2:
                yield self.cheaply(*done)
            if len(done) > 1:
                value, check = richardson([solved.level.pieces for solved in done], power, first)
                solution = self.solution(done, value, [check])
                own = problem.error_ratio(Plan((), value.tolist()).across([solved.estimate for solved in done]))
                stuck = own > 1 and own > problem.error_ratio(solution.estimate) / 2
                if stuck or problem.error_ratio(solution.estimate) <= 1 or pieces == levels[-1]:
                    yield solution._replace(failure_reason=done[0].failure_reason if stuck else TOO_SHARP)
                    return
                del solution
            if not (problem.likelihood_only or problem.streaming):
                # Only the finest level's runs are needed again, and a long table's are large.
                done[0] = done[0]._replace(level=done[0].level._replace(plan=Plan((), ())), table=problem.table)

    def cheaply(self, fine: Solved, coarse: Solved) -> Solution:
        """The coarse level answers, and the fine one needs no checks of its own: its errors show in the difference."""
        plan = fine.level.plan
        runs, value = zip(*(pair for pair in zip(plan.runs, plan.value, strict=True) if pair[1]), strict=True)
        bare = fine._replace(level=fine.level._replace(plan=replace(plan, runs=runs, value=value, checks=())))
        return self.solution([bare, coarse], [0.0, 1.0], [[2.0, -2.0]])

    def sampled(self) -> Iterator[Solution]:
        """Noise is not extrapolated. A level with pieces three times as long, and fewer particles, shows the bias."""
        tol = self.problem.tol
        for pieces in filter(self.allows, (1, 2, 4, 8, 16, 32, 64, 128)):
            pair = [self.solve(3 * pieces, 0.85 * tol), self.solve(pieces, min(2.5 * tol, 1))]
            fine = pair[0].estimate
            solution = self.solution(pair, [1.0, 0.0], [[1 / 8, -1 / 8]])
            yield solution._replace(failure_reason=pair[0].failure_reason)
            if not solution.estimate.loglik_error > 1.2 * fine.loglik_error:
                return

    def roughly(self) -> Solution:
        """With pieces so short that the law hardly changes in one."""
        solved = self.solve(1, self.problem.tol)
        for _ in range(3):
            pieces = max(
                filter(self.allows, (n for n in LEVELS if n <= 1 + solved.level.pieces * self._wobble(solved) / 0.02))
            )
            if pieces <= solved.level.pieces:
                break
            solved = self.solve(pieces, self.problem.tol)
        return self.solution([solved], [1.0], [])

    def allows(self, pieces: int) -> bool:
        steps, anyway = STEPS[self.problem.strict]
        return pieces <= anyway or pieces * int(self.weighted.sum()) <= steps * (10 if self.system.dim == 1 else 1)

    def solution(self, done: Sequence[Solved], value: Any, checks: Any) -> Solution:
        outer = type(done[0].level.plan)((), value, checks, self.problem.fk.space.wrap)
        plan = SplitPlan.of([solved.level for solved in done], outer, done[0].table, self.branches)
        return Solution(plan, plan.from_levels([solved.estimate for solved in done]), done[0].failure_reason)

    def solve(self, pieces: int, tol: float) -> Solved:
        problem, (rows, owner, noise) = self.problem, self.finer(pieces)
        source = problem.table
        table = replace(source, rows=rows, times=rows.t, numbers=source.numbers[owner], lines=None, series=None)
        last = np.searchsorted(owner, np.arange(len(source)), "right") - 1
        inner = replace(problem, fk=bind(self.system, problem.params), table=table, tol=max(tol, SMALLEST_TOL))
        inner = inner if problem.likelihood_only else replace(inner, save_at=last)
        try:
            plan, found, failure_reason, _ = best_of(inner, self.solver.solutions(inner))
        except Undefined as error:
            row = owner[error.row]
            raise Undefined(int(self.branches.source[row] if self.branches else row), error.x) from None
        level = Level(pieces, plan, last, noise)
        return Solved(level, table, level.gathered(found), failure_reason, found.sd if self.rough else None)

    def _wobble(self, solved: Solved) -> float:
        """How far the reading at a gap's opening, which stands for half a piece, moves a law's sd."""
        rows, sd = solved.table.rows, solved.sd
        read = ~np.isnan(rows.y[:, self.marked]).all(1)
        opens = np.flatnonzero(read & (rows.dt == 0) & ~rows.starts_series)
        moves = np.nan_to_num(abs(sd[opens - 1] / sd[opens] - 1), posinf=0).max(1)
        return float(np.quantile(moves, 0.9)) if opens.size else 0.3 / solved.level.pieces

    def finer(self, pieces: int) -> tuple[Steps, np.ndarray, np.ndarray]:
        """The finer table's rows, the row that each leads to, and `Level.noise`."""
        starts = range(0, len(self.y), CHUNKS[-1])
        finer, owner = join([self._cut(pieces, slice(start, start + CHUNKS[-1])) for start in starts])
        finer = (
            finer._replace(inputs_during=np.broadcast_to(1.0, finer.inputs_during.shape))
            if finer.inputs_during.shape[1] == 1
            else finer
        )
        if self.problem.likelihood_only and self.symmetric and self._steady():
            finer, owner = self._merged(finer, owner)
        return finer, owner, np.bincount(owner, self._noise(finer), len(self.y))

    def _cut(self, pieces: int, part: slice) -> tuple[Steps, np.ndarray]:
        """Readings at the ends of the pieces, then the row itself if it does more."""
        problem, rows, marked = self.problem, self.problem.table.rows, self.marked
        apart = not marked.all() or problem.fk.system.after_row is not None
        counts = np.where(self.weighted[part], pieces + 1 + apart, 1)
        owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        place, owner = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner], owner + part.start
        weighted, opens = self.weighted[owner], place == 0
        reads, length = weighted & (place <= pieces), self.gaps[owner] / pieces
        own = take(rows._replace(dt=self.gaps), owner)
        duration = np.where(reads, length / (1 + (opens | (place == pieces))), 1)
        inputs = np.where(reads[:, None], own.inputs_during, own.inputs)
        added = [self.branches.number[owner], duration] if self.branches else [duration]
        finer = Steps(
            t=np.where(reads, own.inside((pieces - place) * length), own.t),
            dt=np.where(weighted, length * (reads & ~opens), rows.dt[owner]),
            starts_series=own.starts_series & opens,
            is_lead_in=own.is_lead_in,
            is_row=np.ones(len(owner), bool),
            y=np.where(reads[:, None] == marked, self.y[owner], np.nan),
            inputs=np.column_stack([inputs, *added]),
            inputs_during=np.column_stack([own.inputs_during, *added]),
            inserted=~((np.diff(owner, append=-1) != 0) & own.applies_after_row),
        )
        return finer, owner

    def _merged(self, rows: Steps, owner: np.ndarray) -> tuple[Steps, np.ndarray]:
        """A likelihood needs no law at a row, so the readings on its two sides can be one.

        Levels can then be compared only at the ends of the stretches that were merged, which are kept short.
        """
        y, duration = rows.y, rows.inputs[:, -1]
        joins = (np.diff(owner) > 0) & ~rows.starts_series[1:] & (np.isnan(y[1:]) == np.isnan(y[:-1])).all(1)
        joins &= ~np.isnan(y[1:, self.marked]).all(1) & (owner[1:] % max(len(self.weighted) // 256, 1) > 0)
        ends, left = owner[np.append((np.diff(owner) > 0) & ~joins, True)], np.flatnonzero(joins)
        y[left] += (y[left + 1] - y[left]) * (duration[left + 1] / (duration[left] + duration[left + 1]))[:, None]
        duration[left] += duration[left + 1]
        kept = np.append(True, ~joins)
        return take(rows, kept), ends[np.searchsorted(ends, owner[kept])]

    def _cornered(self) -> bool:
        """Whether V may jump or kink in the state. A wall that reflects makes a kink of any slope."""
        system, params = self.problem.fk.system, self.problem.params
        laws = [law for (_, law), _ in continuous_observation.signals(system, params)]

        def sensors(x: Array, t: Array, params: Values, inputs: Array) -> list[Any]:
            return [law(x, t, system.values(params, inputs)) for law in laws]

        args = np.zeros(system.dim), np.zeros(()), params, np.zeros(len(system.inputs))
        reflects = self.problem.fk.space.bounded.any() and self.problem.fk.structure.constant_noise
        return bool(reflects or jax.eval_shape(switches(sensors), *args).size)

    def _steady(self) -> bool:
        """Whether a reading's law is the same on both sides of a row."""
        system, params = self.problem.fk.system, self.problem.params

        def laws(when: tuple[Any, Any], x: Any, params: Values) -> list[Any]:
            return jax.tree.leaves([law(x, when[0], system.values(params, when[1])) for _, law in system.observations])

        return degree(laws, (np.zeros(()), np.zeros(len(system.inputs))), np.zeros(system.dim), params) <= CONSTANT

    def _noise(self, rows: Steps) -> np.ndarray:
        system, params, size = self.problem.fk.system, self.problem.params, CHUNKS[-1 if len(rows.t) > CHUNKS[3] else 3]
        sensors = tuple(
            (law, (part.start, part.stop)) for (_, law), part in continuous_observation.signals(system, params)
        )
        parts = (pad(take(rows, slice(start, start + size)), size) for start in range(0, len(rows.t), size))
        return np.concatenate([_pure_noise(system, sensors, params, part) for part in parts])[: len(rows.t)]


def _evened(rows: Steps) -> np.ndarray:
    """The gaps, made equal where they differ from the usual one only by the rounding of the times."""
    rounding = np.minimum(4 * EPS * abs(rows.t).max(), 1e-9 * rows.dt)
    alike = (abs(rows.dt - np.median(rows.dt)) <= rounding) & (rows.dt > 0)
    return np.where(alike, rows.dt[alike].mean(), rows.dt) if alike.any() else rows.dt


@compiled(static_argnums=(0, 1))
def _pure_noise(
    system: System, sensors: tuple[tuple[Callable[..., Any], Any], ...], params: Values, rows: Steps
) -> Any:
    def at(row: Steps) -> Array:
        total = jnp.zeros(())
        for function, part in sensors:
            law = function(jnp.zeros(system.dim), row.t, system.values(params, row.inputs))
            silent = type(law)(jnp.zeros(law.shape), law.matrix if law.scale is None else law.scale)
            total += silent.over(row.inputs[-1]).log_likelihood(row.y[slice(*part)])
        return total

    return jax.vmap(at)(rows)
