"""Keep one series' failure from the others, and name it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from zakai.core.failures import ToleranceNotMet
from zakai.core.plan import Solution
from zakai.core.problem import Problem, Purpose
from zakai.core.solver import Solver
from zakai.errors import AccuracyError, DataError, InputError, ZakaiError
from zakai.inference.panel.partition import PanelPartitioner, in_series_of
from zakai.io.inserting import pick
from zakai.io.sheet import quoted
from zakai.io.tables import read_series
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.solvers.auto import pose
from zakai.solvers.options import Options

MOST_NAMED = 40
"""A message names so many series."""


class SeriesErrors(dict[Any, ZakaiError]):
    """What is wrong with each series that has been set aside, by its label."""

    def read(self, model: Model, data: Any) -> Table:
        """The series that can be read."""
        table, causes = read_series(data, model.layout, model.system.columns)
        self.update({label: DataError(cause) for label, cause in causes.items()})
        return table

    def pose(self, model: Model, table: Table, options: Options, purpose: Purpose) -> tuple[Solver, Problem]:
        """`solvers.auto.pose`, for the series that pass the model's checks."""
        while True:
            try:
                return pose(model, table, options, purpose)
            except InputError as error:
                others = ~in_series_of(table, error.rows)
                if others.all() or not others.any():
                    raise self.combined_with(error) from None
                self.record(table, {row: type(error)(cause) for row, cause in error.rows.items()})
                table = pick(table, np.flatnonzero(others))

    def solve(
        self, model: Model, solver: Solver, problem: Problem, most_failed: float = np.inf
    ) -> tuple[Table, Solution]:
        """`core.solve.solve` for the series that have an answer, with their table. It stops at `most_failed` others."""
        search = PanelPartitioner(model, solver, problem, most_failed)
        try:
            rows, solution = search.run()
        except (ToleranceNotMet, AccuracyError, InputError) as error:
            raise self.combined_with(error) from None
        if search.errors:
            self.record(problem.table, dict(sorted(search.errors.items())))
        table = problem.table if len(rows) == len(problem.table) else pick(problem.table, rows)
        return table, solution

    def record(self, table: Table, errors: Mapping[int, ZakaiError]) -> None:
        """Set aside the series of these rows."""
        assert table.series is not None
        self.update(zip(table.series[list(errors)].tolist(), errors.values(), strict=True))

    def combined_with(self, error: Exception) -> Exception:
        """What to raise when the remaining series have no answer either."""
        return self.error(f"The others have no answer either: {error}") if self else error

    def require_none(self, result: Any = None) -> None:
        """Raise if any series was set aside, with the `result` of the others if they have one."""
        if self:
            raise self.error("" if result is None else "The others are not affected, but there is no total.", result)

    def error(self, outlook: str, result: Any = None) -> ZakaiError:
        """One error for them all, of the first one's kind. Bad input comes before a lack of accuracy."""
        labels = sorted(self, key=lambda label: not isinstance(self[label], InputError))
        names = ", ".join(quoted(label) if isinstance(label, str) else str(label) for label in labels[:MOST_NAMED])
        if len(labels) > MOST_NAMED:
            names += f" and {len(labels) - MOST_NAMED:,} more"
        which = f"{len(labels):,} series failed, this one first: {names}" if labels[1:] else f"Series {names} failed"
        first = self[labels[0]]
        error = type(first)(f"{str(first).rstrip('.')}. {which}. {outlook}".strip(), result)
        error.series = self.causes
        return error

    @property
    def causes(self) -> dict[Any, str]:
        return {label: str(error) for label, error in self.items()}


def solve_all(model: Model, solver: Solver, problem: Problem, most_failed: float = np.inf) -> Solution:
    """`core.solve.solve`, with several plans if one does not serve. An error names up to `most_failed` series."""
    errors = SeriesErrors()
    _, solution = errors.solve(model, solver, problem, most_failed)
    errors.require_none()
    return solution
