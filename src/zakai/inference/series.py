"""Keep one series' trouble from the others.

All series are planned together first. If that fails, those that the failure points to are planned apart from the rest,
and so are groups at unlike levels or scales. A series is at fault only once it has failed alone, or among others that
all fail too. Each failure points to as many series as it can, so that their number adds few runs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from zakai.engine.options import SMALLEST_TOL, Options
from zakai.engine.plan import ROUNDING, Attempt, Planner, Problem
from zakai.engine.solve import Shortfall, accepts, choose, pose, shortfall, solve
from zakai.engine.traits import counts
from zakai.errors import AccuracyError, DataError, InputError, ModelError, ZakaiError
from zakai.inference.parts import Part, joined
from zakai.io.inserting import pick
from zakai.io.sheet import quoted
from zakai.io.tables import read_series
from zakai.model.model import Model
from zakai.model.table import Table

NAMED = 40
"""A message names so many series."""

EAGER = 2000
"""Past so many rows, a few series that have no finite result are set apart before the plan is refined for them."""

PATIENCE, REWARD = 12, 4
"""So many plans may fail without showing which series to blame, and so many more for each that succeeds."""

UNLIKE = 4.0
"""Series are unlike if their levels or scales span so many e-folds."""


class Faults(dict[Any, ZakaiError]):
    """What is wrong with each series that has been set aside, by its label."""

    def read(self, model: Model, data: Any) -> Table:
        """The series that can be read."""
        table, causes = read_series(data, model.layout, model.system.columns)
        self.update({label: DataError(cause) for label, cause in causes.items()})
        return table

    def pose(self, model: Model, table: Table, options: Options, **asks: bool) -> tuple[Problem, Planner]:
        """`engine.solve.pose`, for the series that pass the model's checks."""
        while True:
            try:
                return pose(model, table, options, **asks)
            except InputError as error:
                others = ~_holding(table, error.rows)
                if others.all() or not others.any():
                    raise self.first_of(error) from None
                self.note(table, {row: type(error)(cause) for row, cause in error.rows.items()})
                table = pick(table, np.flatnonzero(others))

    def solve(self, model: Model, problem: Problem, planner: Planner, most: float = np.inf) -> tuple[Table, Attempt]:
        """`engine.solve.solve`, for the series that have an answer, as long as `most` have none."""
        try:
            rows, attempt = _Search(model, problem, planner, self, most).run()
        except (Shortfall, AccuracyError, InputError) as error:
            raise self.first_of(error) from None
        return problem.table if len(rows) == len(problem.table) else pick(problem.table, rows), attempt

    def note(self, table: Table, errors: Mapping[int, ZakaiError]) -> None:
        """Blame the series of these rows."""
        assert table.series is not None
        self.update(zip(table.series[list(errors)].tolist(), errors.values(), strict=True))

    def first_of(self, error: Exception) -> Exception:
        """What to raise when the remaining series have no answer either."""
        return self.error(f"The others have no answer either: {error}") if self else error

    def require_none(self, result: Any = None) -> None:
        """Raise if any series was set aside, with the `result` of the others if they have one."""
        if self:
            raise self.error("The others are not affected, but there is no total." * (result is not None), result)

    def error(self, outlook: str, result: Any = None) -> ZakaiError:
        """Bad input comes before a lack of accuracy."""
        labels = sorted(self, key=lambda label: not isinstance(self[label], InputError))
        names = ", ".join(quoted(label) if isinstance(label, str) else str(label) for label in labels[:NAMED])
        names += f" and {len(labels) - NAMED:,} more" * (len(labels) > NAMED)
        which = f"{len(labels):,} series failed, this one first: {names}" if labels[1:] else f"Series {names} failed"
        error = type(first := self[labels[0]])(f"{str(first).rstrip('.')}. {which}. {outlook}".strip(), result)
        error.series = self.causes
        return error

    @property
    def causes(self) -> dict[Any, str]:
        return {label: str(error) for label, error in self.items()}


def solve_all(model: Model, problem: Problem, planner: Planner, most: float = np.inf) -> Attempt:
    """`engine.solve.solve`, with several plans if one does not serve. An error names up to `most` series at fault."""
    attempt = (faults := Faults()).solve(model, problem, planner, most)[1]
    faults.require_none()
    return attempt


class _Search:
    """Divides the series until each group has a plan or is at fault."""

    def __init__(self, model: Model, problem: Problem, planner: Planner, faults: Faults, most: float) -> None:
        self.model, self.problem, self.planner, self.faults, self.most = model, problem, planner, faults, most
        self.parts: list[Part] = []
        self.errors: dict[int, ZakaiError] = {}  # by a row of each series at fault
        self.failures: list[Exception] = []  # of which only the whole table's may carry an attempt
        self.patience = PATIENCE

    def run(self) -> Part:
        table = self.problem.table
        if not table.rows.first[1:].any():
            return Part(np.arange(len(table)), solve(self.model, self.problem, self.planner))
        self.settle(np.arange(len(table)), self.problem.tol)
        found = joined(self.parts) if self.parts else None
        if found and accepts(self.problem, found.attempt.estimate):
            self.faults.note(table, dict(sorted(self.errors.items())))
            return found
        # No series is to blame if the rest fail too.
        raise shortfall(self.problem, found.attempt) if found and len(found.rows) == len(table) else self.failures[0]

    def settle(self, rows: np.ndarray, tol: float, suspect: bool = False, again: bool = False) -> float:
        """Plan for these rows, which are `suspect`, or are tried `again` without some that were. Returns tol spent."""
        if len(self.errors) >= self.most:
            return 0
        table = self.problem.table if len(rows) == len(self.problem.table) else pick(self.problem.table, rows)
        problem = replace(self.problem, table=table, tol=max(tol, SMALLEST_TOL))
        try:
            attempt = solve(self.model, problem, self._watched)
            self.patience += REWARD
            return self._keep(rows, attempt, tol)
        except _Astray as astray:
            named, groups = astray.rows, []
        except (Shortfall, AccuracyError, ModelError, DataError) as error:
            if isinstance(error, InputError) and not error.rows:
                raise
            partial = isinstance(error, Shortfall) and table is not self.problem.table
            self.failures.append(AccuracyError(str(error)) if partial else error)
            errors = self._blamed(problem, error, suspect)
            named, best = _holding(table, errors), getattr(error, "best", None)
            blind = not (errors or best)
            groups = self._unlike(problem) if named.all() or not errors else []
            groups = groups or (_quarters(table, ~named) if blind else [])
            self.patience -= bool(groups or again)
            if self.patience < 0 or not (groups or named.any() and not named.all()):
                if best and not errors:
                    return self._keep(rows, best, tol)
                self._condemn(rows, table, errors, error)
                return 0
        if not groups:
            # Where failures show one series at a time, smaller groups save running all the rest again for each.
            groups = [named, *(again and _quarters(table, ~named) or [~named])]
        left = tol
        for k, group in enumerate(groups):
            left -= self.settle(rows[group], left / (len(groups) - k), group is named, groups[0] is named and k > 0)
        return tol - left

    def _keep(self, rows: np.ndarray, attempt: Attempt, tol: float) -> float:
        self.parts.append(Part(rows, attempt))
        return float(np.fmin(attempt.estimate.loglik_error, tol))

    def _condemn(self, rows: np.ndarray, table: Table, errors: dict[int, ZakaiError], error: Exception) -> None:
        firsts = np.flatnonzero(table.rows.first & ~_holding(table, errors))
        cause = "Not computed: it was planned with other series, and they failed. " * bool(table.rows.first[1:].any())
        errors = errors | dict.fromkeys(firsts.tolist(), AccuracyError(f"{cause}{error}"))
        self.errors |= {int(rows[row]): own for row, own in errors.items()}

    def _watched(self, problem: Problem) -> Iterator[Attempt]:
        for attempt in self.planner(problem):
            if len(problem.table) > EAGER and attempt.plan.name == "grid":
                astray = _holding(problem.table, np.flatnonzero(~np.isfinite(attempt.estimate.loglik)))
                if 0 < astray.mean() < 0.25:
                    raise _Astray(astray)
            yield attempt

    def _blamed(self, problem: Problem, error: Exception, suspect: bool) -> dict[int, ZakaiError]:
        """A row of each series that seems unable to meet the user's tol even alone, and why."""
        if isinstance(error, ZakaiError):
            return {row: type(error)(cause) for row, cause in error.rows.items()}
        assert isinstance(error, Shortfall)
        whole, attempt = replace(problem, tol=self.problem.tol), error.attempt
        estimate, starts = attempt.estimate, np.flatnonzero(problem.table.rows.first)
        if len(starts) == 1:
            return {} if accepts(whole, estimate) else {0: AccuracyError(str(shortfall(whole, attempt)))}
        with np.errstate(invalid="ignore"):
            loglik, own = (np.add.reduceat(values, starts) for values in (estimate.loglik, estimate.blame))
            moments = 0 if problem.repeated else np.maximum.reduceat(estimate.moment_error, starts)
            worst = np.nan_to_num(np.maximum(own - ROUNDING * abs(loglik), moments), nan=np.inf)
        guilty, allowed = ~np.isfinite(loglik), whole.tol if whole.insist else 1
        if not guilty.any():
            # An error that all series share is no one's fault.
            usual = 0 if suspect else min(100 * np.quantile(worst, 0.25, method="lower"), 1)
            guilty = worst > max(allowed, usual)
        if not (guilty.any() or np.isfinite(estimate.loglik_error)):
            guilty[np.argmin(np.minimum.reduceat(estimate.loglik, starts))] = True
        ends = np.append(starts[1:], len(problem.table))
        return {
            int(starts[k]): AccuracyError(str(shortfall(whole, attempt, slice(starts[k], ends[k]))))
            for k in np.flatnonzero(guilty)
        }

    def _unlike(self, problem: Problem) -> list[np.ndarray]:
        """Groups of like series, if they differ and must share their nodes."""
        fixed = choose(self.model, problem.options.method, exacting=True) == "grid"
        fixed = fixed and (problem.system.dim == 1 or counts(problem))
        key = max(_traits(problem.table), key=np.ptp, default=np.zeros(1)) if fixed else np.zeros(1)
        if np.ptp(key) < UNLIKE:
            return []
        bins = np.digitize(key, np.linspace(key.min(), key.max(), min(int(np.ptp(key) / UNLIKE) + 2, 5))[1:-1])
        return [(bins == own)[np.cumsum(problem.table.rows.first) - 1] for own in np.unique(bins)]


class _Astray(Exception):
    """A few series, with these rows, have no finite result on a grid that may serve the others."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows


def _holding(table: Table, rows: Any) -> np.ndarray:
    """Which rows belong to the series of any of these."""
    series = np.cumsum(table.rows.first)
    return np.isin(series, series[list(rows)])


def _quarters(table: Table, rows: np.ndarray) -> list[np.ndarray]:
    """These rows in up to four groups of whole series; none if they are of one series."""
    place = np.cumsum(table.rows.first & rows) - 1
    quarter = 4 * place // (place[-1] + 1)
    return [rows & (quarter == own) for own in np.unique(quarter[rows])] if place[-1] else []


def _traits(table: Table) -> Iterator[np.ndarray]:
    """For each series, on a logarithmic scale: the level and the spread of each column, and the size of each input."""
    starts, series = np.flatnonzero(table.rows.first), np.cumsum(table.rows.first) - 1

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
