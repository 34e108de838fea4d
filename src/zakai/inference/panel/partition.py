"""Plans for series that one plan does not serve.

All series are planned together first. If that fails, those that the failure points to are planned apart from the rest,
and so are groups at unlike levels or scales. A series is at fault only once it has failed alone, or among others that
all fail too. Each failure points to as many series as it can, so that their number adds few runs.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from zakai.core.error import ROUNDING
from zakai.core.failures import Heterogeneous, ToleranceNotMet, tolerance_not_met
from zakai.core.plan import Solution
from zakai.core.problem import SMALLEST_TOL, Problem
from zakai.core.solve import solve
from zakai.core.solver import ErrorKind, Solver
from zakai.errors import AccuracyError, DataError, InputError, ModelError, ZakaiError
from zakai.inference.panel.plan import Part, joined
from zakai.io.inserting import pick
from zakai.model.model import Model
from zakai.model.table import Table

EARLY_STOP_ROWS = 2000
"""Past so many rows, a few series that have no finite result are set apart before the plan is refined for them."""

RETRIES, RETRIES_PER_SUCCESS = 12, 4
"""So many plans may fail without showing which series are at fault, and so many more for each that succeeds."""

HETEROGENEOUS = 4.0
"""Series are unlike if their levels or scales span so many e-folds."""


class PanelPartitioner:
    """Divides the series until each group has a plan or has failed. It stops once `most_failed` series have.

    Each `rows` holds indices into the whole table, of whole series. Each group is a mask over some such `rows`.
    """

    def __init__(self, model: Model, solver: Solver, problem: Problem, most_failed: float) -> None:
        self.model = model
        self.solver = solver
        self.problem = problem
        self.most_failed = most_failed
        self.parts: list[Part] = []
        self.errors: dict[int, ZakaiError] = {}  # by a row of each series that has failed
        self.failures: list[Exception] = []  # of which only the whole table's may carry a solution
        self.retries = RETRIES
        self.any_solved = False

    def run(self) -> Part:
        """The solution for all the series that have one. The others are then in `errors`."""
        table = self.problem.table
        if not table.rows.starts_series[1:].any():
            return Part(np.arange(len(table)), solve(self.model, self.solver, self.problem))
        self._solve_group(np.arange(len(table)), self.problem.tol)
        found = joined(self.parts) if self.parts else None
        if found and self.problem.accepts(found.solution.estimate):
            return found
        # No series is at fault if the rest fail too.
        if found and len(found.rows) == len(table):
            raise tolerance_not_met(self.problem, found.solution)
        raise self.failures[0]

    def _solve_group(self, rows: np.ndarray, tol: float, suspect: bool = False, again: bool = False) -> float:
        """Plan for these rows, which are `suspect`, or are tried `again` without some that were. Returns tol spent."""
        if len(self.errors) >= self.most_failed:
            return 0
        problem = self._subproblem(rows, tol)
        table = problem.table
        like_groups = self._like_groups(problem) if self.retries > 0 else []
        posed = replace(problem, heterogeneous=bool(like_groups))
        try:
            solution = solve(self.model, self.solver, posed, partial(self._stop_early, table))
            self.retries += RETRIES_PER_SUCCESS
            return self._keep(rows, solution, tol)
        except Heterogeneous:
            self.retries -= 1
            return self._solve_groups(rows, tol, like_groups)
        except _NotFinite as stopped:
            suspects = stopped.rows
        except (ToleranceNotMet, AccuracyError, ModelError, DataError) as error:
            if isinstance(error, InputError) and not error.rows:
                raise
            of_part = isinstance(error, ToleranceNotMet) and table is not self.problem.table
            self.failures.append(AccuracyError(str(error)) if of_part else error)
            errors = self._series_errors(problem, error, suspect)
            suspects = in_series_of(table, errors)
            if suspects.all() or not errors:
                return self._without_suspects(rows, table, tol, error, errors, like_groups)
            if again:
                self.retries -= 1
                if self.retries < 0:
                    return self._set_aside(rows, table, errors, error)
        # Where failures show one series at a time, smaller groups save running all the rest again for each.
        others = self._quarters(rows, table, ~suspects) if again else []
        spent = self._solve_group(rows[suspects], tol / 2, suspect=True)
        return spent + self._solve_groups(rows, tol - spent, others or [~suspects], again=True)

    def _without_suspects(
        self,
        rows: np.ndarray,
        table: Table,
        tol: float,
        error: Exception,
        errors: dict[int, ZakaiError],
        groups: list[np.ndarray],
    ) -> float:
        """After a failure that points to all of a group's series, or to none: divide it, keep it, or give it up."""
        usable = None if errors else getattr(error, "best", None)
        if not (groups or errors or usable):
            groups = self._quarters(rows, table, np.ones(len(rows), bool))
        if groups:
            self.retries -= 1
            if self.retries >= 0:
                return self._solve_groups(rows, tol, groups)
        return self._keep(rows, usable, tol) if usable else self._set_aside(rows, table, errors, error)

    def _solve_groups(self, rows: np.ndarray, tol: float, groups: list[np.ndarray], again: bool = False) -> float:
        """Solve the groups in turn, each with an equal share of the tol that is left."""
        left = tol
        for k, group in enumerate(groups):
            left -= self._solve_group(rows[group], left / (len(groups) - k), again=again)
        return tol - left

    def _subproblem(self, rows: np.ndarray, tol: float) -> Problem:
        table = self.problem.table if len(rows) == len(self.problem.table) else pick(self.problem.table, rows)
        return replace(self.problem, table=table, tol=max(tol, SMALLEST_TOL))

    def _quarters(self, rows: np.ndarray, table: Table, some: np.ndarray) -> list[np.ndarray]:
        """`some` of the rows in up to four groups of whole series; none if they are of one series."""
        place = np.cumsum(table.rows.starts_series & some) - 1
        if not place[-1]:
            return []
        # Before a long search, see that the fault is not the model's.
        controls = (rows[some & (place == own)] for own in np.unique(place[-1] * np.array([1, 2, 3]) // 3))
        if not (self.any_solved or any(map(self._solves, controls))):
            raise self.failures[0]
        self.any_solved = True
        quarter = 4 * place // (place[-1] + 1)
        return [some & (quarter == own) for own in np.unique(quarter[some])]

    def _solves(self, rows: np.ndarray) -> bool:
        with suppress(ToleranceNotMet, AccuracyError, InputError):
            return bool(solve(self.model, self.solver, self._subproblem(rows, self.problem.tol)))
        return False

    def _keep(self, rows: np.ndarray, solution: Solution, tol: float) -> float:
        self.parts.append(Part(rows, solution))
        self.any_solved = True
        return float(np.fmin(solution.estimate.loglik_error, tol))

    def _set_aside(self, rows: np.ndarray, table: Table, errors: dict[int, ZakaiError], error: Exception) -> float:
        """Record that all these series have failed: with their own `errors`, or else with the group's."""
        firsts = np.flatnonzero(table.rows.starts_series & ~in_series_of(table, errors))
        several = table.rows.starts_series[1:].any()
        cause = "Not computed: it was planned with other series, and they failed. " if several else ""
        errors = errors | dict.fromkeys(firsts.tolist(), AccuracyError(f"{cause}{error}"))
        self.errors |= {int(rows[row]): own for row, own in errors.items()}
        return 0

    def _stop_early(self, table: Table, solution: Solution) -> Solution:
        """Stop a solver that would go on refining for the sake of a few series."""
        if len(table) > EARLY_STOP_ROWS and self.solver.error_kind is ErrorKind.DETERMINISTIC and not solution.solver:
            not_finite = in_series_of(table, np.flatnonzero(~np.isfinite(solution.estimate.loglik)))
            if 0 < not_finite.mean() < 0.25:
                raise _NotFinite(not_finite)
        return solution

    def _series_errors(self, problem: Problem, error: Exception, suspect: bool) -> dict[int, ZakaiError]:
        """A row of each series that seems unable to meet the user's tol even alone, and why."""
        if isinstance(error, ZakaiError):
            return {row: type(error)(cause) for row, cause in error.rows.items()}
        assert isinstance(error, ToleranceNotMet)
        whole = replace(problem, tol=self.problem.tol)
        solution = error.solution
        estimate = solution.estimate
        starts = np.flatnonzero(problem.table.rows.starts_series)
        if len(starts) == 1:
            return {} if whole.accepts(estimate) else {0: AccuracyError(str(tolerance_not_met(whole, solution)))}
        with np.errstate(invalid="ignore"):
            loglik, own = (np.add.reduceat(values, starts) for values in (estimate.loglik, estimate.local_error))
            moments = 0 if problem.likelihood_only else np.maximum.reduceat(estimate.moment_error, starts)
            worst = np.nan_to_num(np.maximum(own - ROUNDING * abs(loglik), moments), nan=np.inf)
        failing = ~np.isfinite(loglik)
        if not failing.any():
            # An error that all series share is no one's fault.
            usual = 0 if suspect else min(100 * np.quantile(worst, 0.25, method="lower"), 1)
            failing = worst > max(whole.tol if whole.strict else 1, usual)
        if not (failing.any() or np.isfinite(estimate.loglik_error)):
            failing[np.argmin(np.minimum.reduceat(estimate.loglik, starts))] = True
        ends = np.append(starts[1:], len(problem.table))
        return {
            int(starts[k]): AccuracyError(str(tolerance_not_met(whole, solution, slice(starts[k], ends[k]))))
            for k in np.flatnonzero(failing)
        }

    @cached_property
    def _shares_nodes(self) -> bool:
        return self.solver.shares_nodes(self.problem.fk)

    def _like_groups(self, problem: Problem) -> list[np.ndarray]:
        """Groups of like series, if they differ and must share their nodes."""
        if not self._shares_nodes:
            return []
        key = max(_levels_and_scales(problem.table), key=np.ptp, default=np.zeros(1))
        if np.ptp(key) < HETEROGENEOUS:
            return []
        count = min(int(np.ptp(key) / HETEROGENEOUS) + 1, 4)
        bins = np.digitize(key, np.linspace(key.min(), key.max(), count + 1)[1:-1])
        return [(bins == own)[np.cumsum(problem.table.rows.starts_series) - 1] for own in np.unique(bins)]


class _NotFinite(Exception):
    """A few series, with these rows, have no finite result on a grid that may serve the others."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows


def in_series_of(table: Table, rows: Iterable[int]) -> np.ndarray:
    """A mask of the table's rows that belong to the series of any of these."""
    series = np.cumsum(table.rows.starts_series)
    return np.isin(series, series[list(rows)])


def _levels_and_scales(table: Table) -> Iterator[np.ndarray]:
    """For each series, on a logarithmic scale: the level and the spread of each column, and the size of each input."""
    starts = np.flatnonzero(table.rows.starts_series)
    series = np.cumsum(table.rows.starts_series) - 1

    def filled(values: np.ndarray) -> np.ndarray:
        known = np.isfinite(values)
        return np.where(known, values, np.median(values[known]) if known.any() else 0)

    with np.errstate(all="ignore"):
        found = [np.log(np.maximum.reduceat(abs(column), starts)) for column in table.rows.inputs.T]
        for y in table.rows.y.T:
            seen = np.add.reduceat(~np.isnan(y), starts)
            level = np.add.reduceat(np.nan_to_num(y), starts) / seen
            spread = np.log(np.add.reduceat(np.nan_to_num(y - level[series]) ** 2, starts) / (seen - 1)) / 2
            if np.isfinite(spread).any():
                usual = np.exp(np.quantile(spread[np.isfinite(spread)], 0.25))
                found += [np.arcsinh((level - np.nanmedian(level)) / usual), np.where(seen > 3, spread, np.nan)]
            else:
                found.append(np.log(abs(level)))
    return map(filled, found)
