"""Plans for series that one plan does not serve.

All series are planned together first. If that fails, those that the failure points to are planned apart from the rest,
and so are groups at unlike levels or scales. A series is at fault only once it has failed alone, or among others that
all fail too. Each failure points to as many series as it can, so that their number adds few runs.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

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

EAGER = 2000
"""Past so many rows, a few series that have no finite result are set apart before the plan is refined for them."""

PATIENCE, REWARD = 12, 4
"""So many plans may fail without showing which series to blame, and so many more for each that succeeds."""

UNLIKE = 4.0
"""Series are unlike if their levels or scales span so many e-folds."""


class PanelPartitioner:
    """Divides the series until each group has a plan or is at fault. It stops once `most` are."""

    def __init__(self, model: Model, solver: Solver, problem: Problem, most: float) -> None:
        self.model, self.solver, self.problem, self.most = model, solver, problem, most
        self.parts: list[Part] = []
        self.errors: dict[int, ZakaiError] = {}  # by a row of each series at fault
        self.failures: list[Exception] = []  # of which only the whole table's may carry an attempt
        self.patience, self.hopeful = PATIENCE, False

    def run(self) -> Part:
        table = self.problem.table
        if not table.rows.starts_series[1:].any():
            return Part(np.arange(len(table)), solve(self.model, self.solver, self.problem))
        self.settle(np.arange(len(table)), self.problem.tol)
        found = joined(self.parts) if self.parts else None
        if found and self.problem.accepts(found.solution.estimate):
            return found
        # No series is to blame if the rest fail too.
        raise (
            tolerance_not_met(self.problem, found.solution)
            if found and len(found.rows) == len(table)
            else self.failures[0]
        )

    def settle(self, rows: np.ndarray, tol: float, suspect: bool = False, again: bool = False) -> float:
        """Plan for these rows, which are `suspect`, or are tried `again` without some that were. Returns tol spent."""
        if len(self.errors) >= self.most:
            return 0
        problem = self._posed(rows, tol)
        table, unlike = problem.table, self._unlike(problem) if self.patience > 0 else []
        try:
            solution = solve(
                self.model, self.solver, replace(problem, heterogeneous=bool(unlike)), partial(self._watched, table)
            )
            self.patience += REWARD
            return self._keep(rows, solution, tol)
        except Heterogeneous:
            self.patience -= 1
            return self._each(rows, tol, unlike)
        except _Astray as astray:
            named = astray.rows
        except (ToleranceNotMet, AccuracyError, ModelError, DataError) as error:
            if isinstance(error, InputError) and not error.rows:
                raise
            of_part = isinstance(error, ToleranceNotMet) and table is not self.problem.table
            self.failures.append(AccuracyError(str(error)) if of_part else error)
            errors, best = self._blamed(problem, error, suspect), getattr(error, "best", None)
            named = holding(table, errors)
            if named.all() or not errors:
                groups = unlike or ([] if errors or best else self._quarters(rows, table, ~named))
                self.patience -= bool(groups)
                if groups and self.patience >= 0:
                    return self._each(rows, tol, groups)
                return self._keep(rows, best, tol) if best and not errors else self._condemn(rows, table, errors, error)
            self.patience -= again
            if again and self.patience < 0:
                return self._condemn(rows, table, errors, error)
        # Where failures show one series at a time, smaller groups save running all the rest again for each.
        others = again and self._quarters(rows, table, ~named) or [~named]
        spent = self.settle(rows[named], tol / 2, suspect=True)
        return spent + self._each(rows, tol - spent, others, again=True)

    def _each(self, rows: np.ndarray, tol: float, groups: list[np.ndarray], again: bool = False) -> float:
        """Settle the groups in turn, each with an equal share of the tol that is left."""
        left = tol
        for k, group in enumerate(groups):
            left -= self.settle(rows[group], left / (len(groups) - k), again=again)
        return tol - left

    def _posed(self, rows: np.ndarray, tol: float) -> Problem:
        table = self.problem.table if len(rows) == len(self.problem.table) else pick(self.problem.table, rows)
        return replace(self.problem, table=table, tol=max(tol, SMALLEST_TOL))

    def _quarters(self, rows: np.ndarray, table: Table, some: np.ndarray) -> list[np.ndarray]:
        """`some` of the rows in up to four groups of whole series; none if they are of one series."""
        place = np.cumsum(table.rows.starts_series & some) - 1
        if not place[-1]:
            return []
        # Before a long search, see that the fault is not the model's.
        controls = (rows[some & (place == own)] for own in np.unique(place[-1] * np.array([1, 2, 3]) // 3))
        if not (self.hopeful or any(map(self._solves, controls))):
            raise self.failures[0]
        self.hopeful, quarter = True, 4 * place // (place[-1] + 1)
        return [some & (quarter == own) for own in np.unique(quarter[some])]

    def _solves(self, rows: np.ndarray) -> bool:
        with suppress(ToleranceNotMet, AccuracyError, InputError):
            return bool(solve(self.model, self.solver, self._posed(rows, self.problem.tol)))
        return False

    def _keep(self, rows: np.ndarray, solution: Solution, tol: float) -> float:
        self.parts.append(Part(rows, solution))
        self.hopeful = True
        return float(np.fmin(solution.estimate.loglik_error, tol))

    def _condemn(self, rows: np.ndarray, table: Table, errors: dict[int, ZakaiError], error: Exception) -> float:
        firsts = np.flatnonzero(table.rows.starts_series & ~holding(table, errors))
        cause = "Not computed: it was planned with other series, and they failed. " * bool(
            table.rows.starts_series[1:].any()
        )
        errors = errors | dict.fromkeys(firsts.tolist(), AccuracyError(f"{cause}{error}"))
        self.errors |= {int(rows[row]): own for row, own in errors.items()}
        return 0

    def _watched(self, table: Table, solution: Solution) -> Solution:
        """Stop a solver that would go on refining for the sake of a few series."""
        if len(table) > EAGER and self.solver.error_kind is ErrorKind.DETERMINISTIC and not solution.solver:
            astray = holding(table, np.flatnonzero(~np.isfinite(solution.estimate.loglik)))
            if 0 < astray.mean() < 0.25:
                raise _Astray(astray)
        return solution

    def _blamed(self, problem: Problem, error: Exception, suspect: bool) -> dict[int, ZakaiError]:
        """A row of each series that seems unable to meet the user's tol even alone, and why."""
        if isinstance(error, ZakaiError):
            return {row: type(error)(cause) for row, cause in error.rows.items()}
        assert isinstance(error, ToleranceNotMet)
        whole, solution = replace(problem, tol=self.problem.tol), error.solution
        estimate, starts = solution.estimate, np.flatnonzero(problem.table.rows.starts_series)
        if len(starts) == 1:
            return {} if whole.accepts(estimate) else {0: AccuracyError(str(tolerance_not_met(whole, solution)))}
        with np.errstate(invalid="ignore"):
            loglik, own = (np.add.reduceat(values, starts) for values in (estimate.loglik, estimate.local_error))
            moments = 0 if problem.likelihood_only else np.maximum.reduceat(estimate.moment_error, starts)
            worst = np.nan_to_num(np.maximum(own - ROUNDING * abs(loglik), moments), nan=np.inf)
        guilty, allowed = ~np.isfinite(loglik), whole.tol if whole.strict else 1
        if not guilty.any():
            # An error that all series share is no one's fault.
            usual = 0 if suspect else min(100 * np.quantile(worst, 0.25, method="lower"), 1)
            guilty = worst > max(allowed, usual)
        if not (guilty.any() or np.isfinite(estimate.loglik_error)):
            guilty[np.argmin(np.minimum.reduceat(estimate.loglik, starts))] = True
        ends = np.append(starts[1:], len(problem.table))
        return {
            int(starts[k]): AccuracyError(str(tolerance_not_met(whole, solution, slice(starts[k], ends[k]))))
            for k in np.flatnonzero(guilty)
        }

    @cached_property
    def _shares_nodes(self) -> bool:
        return self.solver.shares_nodes(self.problem.fk)

    def _unlike(self, problem: Problem) -> list[np.ndarray]:
        """Groups of like series, if they differ and must share their nodes."""
        key = max(_traits(problem.table), key=np.ptp, default=np.zeros(1)) if self._shares_nodes else np.zeros(1)
        if np.ptp(key) < UNLIKE:
            return []
        bins = np.digitize(key, np.linspace(key.min(), key.max(), min(int(np.ptp(key) / UNLIKE) + 2, 5))[1:-1])
        return [(bins == own)[np.cumsum(problem.table.rows.starts_series) - 1] for own in np.unique(bins)]


class _Astray(Exception):
    """A few series, with these rows, have no finite result on a grid that may serve the others."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows


def holding(table: Table, rows: Any) -> np.ndarray:
    """Which rows belong to the series of any of these."""
    series = np.cumsum(table.rows.starts_series)
    return np.isin(series, series[list(rows)])


def _traits(table: Table) -> Iterator[np.ndarray]:
    """For each series, on a logarithmic scale: the level and the spread of each column, and the size of each input."""
    starts, series = np.flatnonzero(table.rows.starts_series), np.cumsum(table.rows.starts_series) - 1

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
