"""Continuous observation, by any solver: a law that is weighted all along each gap.

Between samples Y is straight, so Zakai's equation is ∂ρ = L*ρ + Vρ with V = hᵀR⁻¹Y' - hᵀR⁻¹h / 2. A gap is cut into n
pieces, and half of each piece's weight is applied at either end, as an ordinary observation of Y'. That is Strang's
(1968) splitting: it keeps the law positive, and its error is a series in 1/n², which extrapolation removes.
Where V has a jump or a kink, the noise smooths it over a width of √(1/n), and the series has half powers too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from zakai.core.adapt import Refinement, adapt, best_of
from zakai.core.error import Estimate
from zakai.core.failures import Undefined
from zakai.core.plan import Plan, Solution
from zakai.core.problem import SMALLEST_TOL, Problem
from zakai.core.solver import Solver
from zakai.core.split_plan import Level, SplitPlan
from zakai.core.split_table import SplitTable
from zakai.laws import Law
from zakai.model.continuous_observation import as_readings, signals
from zakai.model.structure import structure
from zakai.model.table import Table
from zakai.model.terms import Values
from zakai.numerics.extrapolation import LEVELS, WINDOW, richardson
from zakai.numerics.jaxprs import switches
from zakai.numerics.trees import Numbers

USUAL = 10_000
"""Without a tol of the user's, the aim is for each so many samples."""

STEPS = {False: (30_000, 3), True: (500_000, 8)}
"""Without and with a tol of the user's, a level may have so many steps, or else so many pieces. One state may have ten
times the steps."""

WOBBLE = 0.02
"""Without error control, pieces are so short that half of one moves an sd by this share."""

TOO_SHARP = "The record tells too much within each gap, or the dynamics are too fast: sample it more finely."


def split_solutions(solver: Solver, problem: Problem) -> Iterator[Solution]:
    """The solutions of a problem that is `continuous`. The solver is asked for each level."""
    levels = SplittingLevels(solver, problem)
    if solver.substeps or not levels.table.weighted.any():
        yield levels.solution([levels.solve(solver.substeps or 1, problem.tol)])
    elif levels.uncontrolled:
        *_, last = adapt(Shortening(levels))
        yield levels.solution([last])
    elif solver.monte_carlo:
        yield from adapt(BiasCheck(levels))
    else:
        yield from Extrapolation(levels).solutions()


def is_symmetric(solver: Solver, problem: Problem) -> bool:
    """Whether the update is symmetric in time. An approximate filter's is not, so its series has odd powers too."""
    system, params = problem.fk.system, problem.params
    return not solver.approximate or structure(as_readings(system, params), params).linear_gaussian


class Solved(NamedTuple):
    """One level."""

    level: Level
    table: Table  # its own
    estimate: Estimate  # on the rows of the problem's table
    failure_reason: str
    sd: Numbers  # on its own rows, if `Shortening` will read it


class SplittingLevels:
    """One problem, with its gaps in any number of pieces."""

    def __init__(self, solver: Solver, problem: Problem) -> None:
        self.solver = replace(solver, substeps=1) if solver.substeps else solver
        self.symmetric = is_symmetric(solver, problem)
        self.table = SplitTable(problem, self.symmetric)
        self.problem = replace(problem, table=self.table.table)
        self.uncontrolled = solver.approximate and solver.random or not (self.symmetric or problem.strict)

    def allows(self, pieces: int) -> bool:
        """Whether so many pieces are within the budget."""
        return pieces <= self.most_pieces

    @property
    def most_pieces(self) -> float:
        steps, anyway = STEPS[self.problem.strict]
        steps *= 10 if self.problem.fk.dim == 1 else 1
        return max(anyway, steps / max(int(self.table.weighted.sum()), 1))

    def solve(self, pieces: int, tol: float) -> Solved:
        """The level with so many pieces, to within tol of its own limit."""
        source, branches = self.problem.table, self.table.branches
        rows, owner, noise = self.table.split(pieces)
        table = replace(source, rows=rows, times=rows.t, numbers=source.numbers[owner], lines=None, series=None)
        last = np.searchsorted(owner, np.arange(len(source)), "right") - 1
        inner = replace(self.problem, fk=self.table.fk, table=table, tol=max(tol, SMALLEST_TOL))
        if not inner.likelihood_only:
            inner = replace(inner, save_at=last)
        try:
            plan, found, failure_reason, _ = best_of(inner, self.solver.solutions(inner))
        except Undefined as error:
            row = owner[error.row]
            raise Undefined(int(branches.source[row] if branches else row), error.x) from None
        level = Level(pieces, plan, last, noise)
        return Solved(level, table, level.gathered(found), failure_reason, found.sd if self.uncontrolled else None)

    def solution(self, done: Sequence[Solved], value: Numbers = (1.0,), checks: Numbers = ()) -> Solution:
        """From levels, finest first, and their weights as in a `Plan`."""
        outer = type(done[0].level.plan)((), value, checks, self.problem.fk.space.wrap)
        plan = SplitPlan.of([solved.level for solved in done], outer, done[0].table, self.table.branches)
        return Solution(plan, plan.from_levels([solved.estimate for solved in done]), done[0].failure_reason)


class Extrapolation(Refinement[int, list[Solved]]):
    """For a deterministic solver. A resolution is a number of pieces; a result, the latest levels, finest first."""

    def __init__(self, levels: SplittingLevels) -> None:
        self.levels, self.problem, self.done = levels, levels.problem, list[Solved]()
        self.pieces = [pieces for pieces in LEVELS if levels.allows(pieces)]
        if not self.problem.strict:
            self.problem = replace(self.problem, tol=self.problem.tol * max(levels.table.weighted.sum() / USUAL, 1))
        # The error's series goes up by `power` from its `lowest` power.
        self.power, self.lowest = 1.0, 1.0
        if levels.symmetric:
            self.power, self.lowest = (0.5, 1.5) if _has_kinks(self.problem) else (2, 2)

    def first(self) -> int:
        return self.pieces[0]

    def solve(self, pieces: int) -> list[Solved]:
        if self.done and not (self.problem.likelihood_only or self.problem.streaming):
            # Only the finest level's runs are needed again, and a long table's are large.
            last = self.done[0]
            self.done[0] = last._replace(level=last.level._replace(plan=Plan((), ())), table=self.problem.table)
            del last
        magnified = 8 if self.power == 2 else 100  # about how much extrapolation multiplies a level's own error
        self.done = [self.levels.solve(pieces, self.problem.tol / magnified), *self.done[: WINDOW - 1]]
        return self.done

    def refine(self, pieces: int, done: list[Solved]) -> int | None:
        return next((more for more in self.pieces if more > pieces), None)

    def solutions(self) -> Iterator[Solution]:
        """Only those that may be final, since a caller would keep the runs of any other in memory."""
        for done in adapt(self):
            if not np.isfinite(done[0].estimate.loglik).all():
                yield self.levels.solution(done[:1])
                return
            if len(done) == 2 and self.problem.likelihood_only and self.power == 2:
                yield self._cheap(done[0], done[1])
            if len(done) > 1 and (final := self._final(done)):
                yield final
                return

    def _final(self, done: list[Solved]) -> Solution | None:
        """The extrapolation, if it meets the tolerance, or if more pieces cannot be had or would not help."""
        value, check = richardson([solved.level.pieces for solved in done], self.power, self.lowest)
        solution = self.levels.solution(done, value, [check])
        ratio = self.problem.error_ratio(solution.estimate)
        of_levels = self.problem.error_ratio(Plan((), value.tolist()).across([solved.estimate for solved in done]))
        if of_levels > max(1, ratio / 2):
            return solution
        if ratio <= 1 or done[0].level.pieces == self.pieces[-1]:
            return solution._replace(failure_reason=TOO_SHARP)
        return None

    def _cheap(self, fine: Solved, coarse: Solved) -> Solution:
        """The coarse level answers, and the fine one needs no checks of its own: its errors show in the difference."""
        plan = fine.level.plan
        runs, value = zip(*((run, w) for run, w in zip(plan.runs, plan.value, strict=True) if w), strict=True)
        unchecked = fine._replace(level=fine.level._replace(plan=replace(plan, runs=runs, value=value, checks=())))
        return self.levels.solution([unchecked, coarse], [0.0, 1.0], [[2.0, -2.0]])


@dataclass
class BiasCheck(Refinement[int, Solution]):
    """Monte Carlo noise is not extrapolated. A level with a third of the pieces, and more noise, shows the bias.

    A resolution is the pieces of that level.
    """

    levels: SplittingLevels
    noise: float = field(init=False, default=np.inf)  # of the latest finer level

    rounds = 8

    def first(self) -> int:
        return 1

    def solve(self, pieces: int) -> Solution:
        tol = self.levels.problem.tol
        fine, coarse = self.levels.solve(3 * pieces, 0.85 * tol), self.levels.solve(pieces, min(2.5 * tol, 1))
        self.noise = fine.estimate.loglik_error
        return self.levels.solution([fine, coarse], [1.0, 0.0], [[1 / 8, -1 / 8]])  # of order two, and 3² - 1 = 8

    def refine(self, pieces: int, solution: Solution) -> int | None:
        biased = solution.estimate.loglik_error > 1.2 * self.noise
        return 2 * pieces if biased and self.levels.allows(2 * pieces) else None


@dataclass
class Shortening(Refinement[int, Solved]):
    """For a filter with no error control: pieces so short that the law hardly changes in one."""

    levels: SplittingLevels

    rounds = 4

    def first(self) -> int:
        return 1

    def solve(self, pieces: int) -> Solved:
        return self.levels.solve(pieces, self.levels.problem.tol)

    def refine(self, pieces: int, solved: Solved) -> int | None:
        wanted = min(1 + pieces * self._wobble(solved) / WOBBLE, self.levels.most_pieces)
        more = max(count for count in LEVELS if count <= wanted)
        return more if more > pieces else None

    def _wobble(self, solved: Solved) -> float:
        """How far the observation at a gap's opening, which stands for half a piece, moves a law's sd."""
        rows, sd = solved.table.rows, solved.sd
        on_record = ~np.isnan(rows.y[:, self.levels.table.continuous]).all(1)
        opens = np.flatnonzero(on_record & (rows.dt == 0) & ~rows.starts_series)
        moves = np.nan_to_num(abs(sd[opens - 1] / sd[opens] - 1), posinf=0).max(1)
        return float(np.quantile(moves, 0.9)) if opens.size else 0.3 / solved.level.pieces


def _has_kinks(problem: Problem) -> bool:
    """Whether V may jump or kink in the state. A boundary that reflects makes a kink of any slope."""
    fk, system = problem.fk, problem.fk.system
    functions = [law for (_, law), _ in signals(system, fk.params)]

    def laws(x: Array, t: Array, params: Values, inputs: Array) -> list[Law]:
        return [law(x, t, system.values(params, inputs)) for law in functions]

    reflects = fk.space.bounded.any() and fk.structure.constant_noise
    args = np.zeros(fk.dim), np.zeros(()), fk.params, np.zeros(len(fk.inputs))
    return bool(reflects or jax.eval_shape(switches(laws), *args).size)
