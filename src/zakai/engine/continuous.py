"""Plans for a law that is weighted all along each gap, by any method.

Between samples Y is straight, so Zakai's equation is ∂ρ = L*ρ + Vρ with V = hᵀR⁻¹Y' - hᵀR⁻¹h / 2. A gap is cut into n
pieces, and half of each piece's weight is applied at either end, as an ordinary reading of Y'. That is Strang's
splitting: it keeps the law positive, and its error is a series in 1/n², which extrapolation over n removes.
Where V has a jump or a kink, the noise smooths it over a width of √(1/n), and the series has half powers too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.branches import Branches
from zakai.engine.options import APPROXIMATE, SMALLEST_TOL
from zakai.engine.plan import Attempt, Estimate, Plan, Planner, Problem, Undefined, best_of
from zakai.engine.sweep import CHUNKS, join, pad, take
from zakai.methods.method import Report
from zakai.model import signals
from zakai.model.cache import compiled
from zakai.model.structure import structure
from zakai.model.system import System, Values
from zakai.model.table import Rows, Table
from zakai.numerics.extrapolation import LEVELS, WINDOW, richardson
from zakai.numerics.jaxprs import CONSTANT, degree, switches
from zakai.numerics.matrices import EPS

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
class Split(Plan):
    """`outer` combines the levels, finest first, as a plan does its runs."""

    levels: tuple[Level, ...] = ()
    outer: Plan = Plan("", ())
    branches: Branches | None = None  # if the levels' rows are those of its sweep, and not the table's

    @classmethod
    def of(cls, levels: Sequence[Level], outer: Plan, table: Table, branches: Branches | None) -> "Split":
        first, pairs = levels[0], zip(levels, outer.value, strict=True)
        runs = tuple(run for level in levels for run in level.plan.runs)
        value = [weight * part for level, weight in pairs for part in level.plan.value]
        last = first.last[branches.reported] if branches else first.last
        rows = last if first.plan.rows is None else first.plan.rows[last]
        parts: dict[str, Any] = {"levels": tuple(levels), "outer": outer, "branches": branches}
        return cls(outer.name, runs, value, rows=rows, finer=(table, last), **parts)

    def combine(self, reports: Sequence[Report], xp: Any = np) -> Estimate:
        rest = iter(reports)
        found = [lv.gathered(lv.plan.combine([next(rest) for _ in lv.plan.runs], xp), xp) for lv in self.levels]
        return self.from_levels(found, xp)

    def passes(self, params: Values, estimate: Estimate | None = None) -> bool:
        return self.levels[0].plan.passes(params)

    def from_levels(self, found: Sequence[Estimate], xp: Any = np) -> Estimate:
        joined = self.outer.across(found, xp)
        return self.branches.gathered(joined) if self.branches else joined


def attempts(name: str, planner: Planner, problem: Problem) -> Iterator[Attempt]:
    """`planner` is the named method's, and is asked for each level."""
    ladder, fixed = Ladder(name, planner, problem), problem.options.substeps
    if not ladder.weighted.any() or (fixed and name not in ("kalman", "grid")):
        yield ladder.attempt([ladder.solve(fixed or 1, problem.tol)], [1.0], [])
    elif ladder.rough:
        yield ladder.roughly()
    elif name == "particle":
        yield from ladder.sampled()
    else:
        yield from ladder.extrapolated()


class Solved(NamedTuple):
    level: Level
    table: Table
    estimate: Estimate  # on the rows of the problem's table
    trouble: str
    sd: Any  # on the level's own rows, if `roughly` will read it


class Ladder:
    """One problem at several levels."""

    def __init__(self, name: str, planner: Planner, problem: Problem) -> None:
        system, params, table = problem.system, problem.params, problem.table
        self.system, self.marked = signals.as_readings(system, params), signals.columns(system, params)
        self.y, self.branches = signals.slopes(system, params, table), None
        # A likelihood, a smoother and a stream's plan report no filtered law before the last row.
        filters = not (problem.repeated or problem.smoothed or problem.origin)
        if filters and ((waits := signals.last_samples(system, params, table.rows)) >= 0).any():
            self.system, self.branches = signals.with_branches(system, params), Branches.of(waits)
            self.y = np.where(self.branches.unseen, np.nan, self.y[self.branches.source])
            rows, numbers = take((table.rows, table.numbers), self.branches.source)
            problem = replace(problem, table=replace(table, rows=rows, times=rows.t, numbers=numbers))
        self.name, self.planner, self.problem = name, planner, problem
        self.weighted = ~np.isnan(self.y[:, self.marked]).all(1)
        self.gaps = _evened(problem.table.rows)
        # An approximate filter's update is not symmetric in time, so its series has odd powers too.
        self.symmetric = name not in APPROXIMATE or structure(self.system, problem.params).linear_gaussian
        self.rough = name == "enkf" or not (self.symmetric or problem.insist)

    def extrapolated(self) -> Iterator[Attempt]:
        problem, done = self.problem, list[Solved]()
        power, first = (1, 1) if not self.symmetric else (0.5, 1.5) if self._cornered() else (2, 2)
        if not problem.insist:
            problem = replace(problem, tol=problem.tol * max(self.weighted.sum() / USUAL, 1))
        for pieces in (levels := list(filter(self.allows, LEVELS))):
            done = [self.solve(pieces, problem.tol / (8 if power == 2 else 100)), *done[: WINDOW - 1]]
            if not np.isfinite(done[0].estimate.loglik).all():
                yield self.attempt(done[:1], [1.0], [])
                return
            if len(done) == 2 and problem.repeated and power == 2:
                yield self.cheaply(*done)
            if len(done) > 1:
                value, check = richardson([solved.level.pieces for solved in done], power, first)
                attempt = self.attempt(done, value, [check])
                own = problem.miss(Plan(self.name, (), value.tolist()).across([solved.estimate for solved in done]))
                stuck = own > 1 and own > problem.miss(attempt.estimate) / 2
                if stuck or problem.miss(attempt.estimate) <= 1 or pieces == levels[-1]:
                    yield attempt._replace(trouble=done[0].trouble if stuck else TOO_SHARP)
                    return
                del attempt
            if not (problem.repeated or problem.origin):
                # Only the finest level's runs are needed again, and a long table's are large.
                done[0] = done[0]._replace(level=done[0].level._replace(plan=Plan("", (), ())), table=problem.table)

    def cheaply(self, fine: Solved, coarse: Solved) -> Attempt:
        """The coarse level answers, and the fine one needs no checks of its own: its errors show in the difference."""
        plan = fine.level.plan
        runs, value = zip(*(pair for pair in zip(plan.runs, plan.value, strict=True) if pair[1]), strict=True)
        bare = fine._replace(level=fine.level._replace(plan=replace(plan, runs=runs, value=value, checks=())))
        return self.attempt([bare, coarse], [0.0, 1.0], [[2.0, -2.0]])

    def sampled(self) -> Iterator[Attempt]:
        """Noise is not extrapolated. A level with pieces three times as long, and fewer particles, shows the bias."""
        tol = self.problem.tol
        for pieces in filter(self.allows, (1, 2, 4, 8, 16, 32, 64, 128)):
            pair = [self.solve(3 * pieces, 0.85 * tol), self.solve(pieces, min(2.5 * tol, 1))]
            fine = pair[0].estimate
            attempt = self.attempt(pair, [1.0, 0.0], [[1 / 8, -1 / 8]])
            yield attempt._replace(trouble=pair[0].trouble)
            if not attempt.estimate.loglik_error > 1.2 * fine.loglik_error:
                return

    def roughly(self) -> Attempt:
        """With pieces so short that the law hardly changes in one."""
        solved = self.solve(1, self.problem.tol)
        for _ in range(3):
            pieces = max(
                filter(self.allows, (n for n in LEVELS if n <= 1 + solved.level.pieces * self._wobble(solved) / 0.02))
            )
            if pieces <= solved.level.pieces:
                break
            solved = self.solve(pieces, self.problem.tol)
        return self.attempt([solved], [1.0], [])

    def allows(self, pieces: int) -> bool:
        steps, anyway = STEPS[self.problem.insist]
        return pieces <= anyway or pieces * int(self.weighted.sum()) <= steps * (10 if self.system.dim == 1 else 1)

    def attempt(self, done: Sequence[Solved], value: Any, checks: Any) -> Attempt:
        outer = type(done[0].level.plan)(self.name, (), value, checks, self.problem.region.wrap)
        plan = Split.of([solved.level for solved in done], outer, done[0].table, self.branches)
        return Attempt(plan, plan.from_levels([solved.estimate for solved in done]), done[0].trouble)

    def solve(self, pieces: int, tol: float) -> Solved:
        problem, (rows, owner, noise) = self.problem, self.finer(pieces)
        source, options = problem.table, problem.options
        table = replace(source, rows=rows, times=rows.t, numbers=source.numbers[owner], lines=None, series=None)
        options = replace(options, substeps=options.substeps and 1)
        last = np.searchsorted(owner, np.arange(len(source)), "right") - 1
        inner = replace(problem, system=self.system, table=table, tol=max(tol, SMALLEST_TOL), options=options)
        inner = inner if problem.repeated else replace(inner, wanted=last)
        try:
            plan, found, trouble = best_of(inner, self.planner)
        except Undefined as error:
            row = owner[error.row]
            raise Undefined(int(self.branches.source[row] if self.branches else row), error.x) from None
        level = Level(pieces, plan, last, noise)
        return Solved(level, table, level.gathered(found), trouble, found.sd if self.rough else None)

    def _wobble(self, solved: Solved) -> float:
        """How far the reading at a gap's opening, which stands for half a piece, moves a law's sd."""
        rows, sd = solved.table.rows, solved.sd
        read = ~np.isnan(rows.y[:, self.marked]).all(1)
        opens = np.flatnonzero(read & (rows.gap == 0) & ~rows.first)
        moves = np.nan_to_num(abs(sd[opens - 1] / sd[opens] - 1), posinf=0).max(1)
        return float(np.quantile(moves, 0.9)) if opens.size else 0.3 / solved.level.pieces

    def finer(self, pieces: int) -> tuple[Rows, np.ndarray, np.ndarray]:
        """The finer table's rows, the row that each leads to, and `Level.noise`."""
        starts = range(0, len(self.y), CHUNKS[-1])
        finer, owner = join([self._cut(pieces, slice(start, start + CHUNKS[-1])) for start in starts])
        finer = finer._replace(held=np.broadcast_to(1.0, finer.held.shape)) if finer.held.shape[1] == 1 else finer
        if self.problem.repeated and self.symmetric and self._steady():
            finer, owner = self._merged(finer, owner)
        return finer, owner, np.bincount(owner, self._noise(finer), len(self.y))

    def _cut(self, pieces: int, part: slice) -> tuple[Rows, np.ndarray]:
        """Readings at the ends of the pieces, then the row itself if it does more."""
        problem, rows, marked = self.problem, self.problem.table.rows, self.marked
        apart = not marked.all() or problem.system.after_row is not None
        counts = np.where(self.weighted[part], pieces + 1 + apart, 1)
        owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        place, owner = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner], owner + part.start
        weighted, opens = self.weighted[owner], place == 0
        reads, length = weighted & (place <= pieces), self.gaps[owner] / pieces
        own = take(rows._replace(gap=self.gaps), owner)
        duration = np.where(reads, length / (1 + (opens | (place == pieces))), 1)
        inputs = np.where(reads[:, None], own.held, own.inputs)
        added = [self.branches.number[owner], duration] if self.branches else [duration]
        finer = Rows(
            t=np.where(reads, own.inside((pieces - place) * length), own.t),
            gap=np.where(weighted, length * (reads & ~opens), rows.gap[owner]),
            first=own.first & opens,
            opening=own.opening,
            real=np.ones(len(owner), bool),
            y=np.where(reads[:, None] == marked, self.y[owner], np.nan),
            inputs=np.column_stack([inputs, *added]),
            held=np.column_stack([own.held, *added]),
            inserted=~((np.diff(owner, append=-1) != 0) & own.jumps),
        )
        return finer, owner

    def _merged(self, rows: Rows, owner: np.ndarray) -> tuple[Rows, np.ndarray]:
        """A likelihood needs no law at a row, so the readings on its two sides can be one.

        Levels can then be compared only at the ends of the stretches that were merged, which are kept short.
        """
        y, duration = rows.y, rows.inputs[:, -1]
        joins = (np.diff(owner) > 0) & ~rows.first[1:] & (np.isnan(y[1:]) == np.isnan(y[:-1])).all(1)
        joins &= ~np.isnan(y[1:, self.marked]).all(1) & (owner[1:] % max(len(self.weighted) // 256, 1) > 0)
        ends, left = owner[np.append((np.diff(owner) > 0) & ~joins, True)], np.flatnonzero(joins)
        y[left] += (y[left + 1] - y[left]) * (duration[left + 1] / (duration[left] + duration[left + 1]))[:, None]
        duration[left] += duration[left + 1]
        kept = np.append(True, ~joins)
        return take(rows, kept), ends[np.searchsorted(ends, owner[kept])]

    def _cornered(self) -> bool:
        """Whether V may jump or kink in the state. A wall that reflects makes a kink of any slope."""
        system, params = self.problem.system, self.problem.params
        laws = [law for (_, law), _ in signals.signals(system, params)]

        def sensors(x: Array, t: Array, params: Values, inputs: Array) -> list[Any]:
            return [law(x, t, system.values(params, inputs)) for law in laws]

        args = np.zeros(system.dim), np.zeros(()), params, np.zeros(len(system.inputs))
        reflects = self.problem.region.bounded.any() and self.problem.structure.constant_noise
        return bool(reflects or jax.eval_shape(switches(sensors), *args).size)

    def _steady(self) -> bool:
        """Whether a reading's law is the same on both sides of a row."""
        system, params = self.problem.system, self.problem.params

        def laws(when: tuple[Any, Any], x: Any, params: Values) -> list[Any]:
            return jax.tree.leaves([law(x, when[0], system.values(params, when[1])) for _, law in system.observations])

        return degree(laws, (np.zeros(()), np.zeros(len(system.inputs))), np.zeros(system.dim), params) <= CONSTANT

    def _noise(self, rows: Rows) -> np.ndarray:
        system, params, size = self.problem.system, self.problem.params, CHUNKS[-1 if len(rows.t) > CHUNKS[3] else 3]
        sensors = tuple((law, (part.start, part.stop)) for (_, law), part in signals.signals(system, params))
        parts = (pad(take(rows, slice(start, start + size)), size) for start in range(0, len(rows.t), size))
        return np.concatenate([_pure_noise(system, sensors, params, part) for part in parts])[: len(rows.t)]


def _evened(rows: Rows) -> np.ndarray:
    """The gaps, made equal where they differ from the usual one only by the rounding of the times."""
    rounding = np.minimum(4 * EPS * abs(rows.t).max(), 1e-9 * rows.gap)
    alike = (abs(rows.gap - np.median(rows.gap)) <= rounding) & (rows.gap > 0)
    return np.where(alike, rows.gap[alike].mean(), rows.gap) if alike.any() else rows.gap


@compiled(static_argnums=(0, 1))
def _pure_noise(system: System, sensors: tuple[tuple[Callable[..., Any], Any], ...], params: Values, rows: Rows) -> Any:
    def at(row: Rows) -> Array:
        total = jnp.zeros(())
        for function, part in sensors:
            law = function(jnp.zeros(system.dim), row.t, system.values(params, row.inputs))
            silent = type(law)(jnp.zeros(law.shape), law.matrix if law.scale is None else law.scale)
            total += silent.over(row.inputs[-1]).log_likelihood(row.y[slice(*part)])
        return total

    return jax.vmap(at)(rows)
