"""The law of the state given all rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zakai.arguments import whole
from zakai.core.laws import RunLaws
from zakai.core.solver import Solver
from zakai.errors import AccuracyError, InputError
from zakai.inference.filter import infer_each
from zakai.inference.panel.errors import SeriesErrors
from zakai.inference.panel.plan import PanelLaws
from zakai.inference.result import Result
from zakai.inference.simulation import Simulation
from zakai.io.calendars import Calendar
from zakai.io.inserting import insert, pick, series_spans, split
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.precision import float64
from zakai.solvers.options import Options

CANDIDATES, PIECES = (2**12, 2**15, 2**17), 8
"""The most candidates for one step of a grid's path, in each attempt; and how a gap that they do not bridge is cut."""

BRIDGE_TOL = 1e-3
"""For one state's laws within those gaps. They only guide the paths, so the default would be wasted."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Smoothed(Result):
    """The law given all rows, at each of them and at any times put among them."""

    laws: RunLaws | PanelLaws

    @property
    def inserted(self) -> np.ndarray:
        """Which rows come from `at` or `every`, and not from the data."""
        return ~self.table.rows.applies_after_row

    @float64
    def paths(self, count: int = 1, *, seed: int = 0) -> Simulation:
        """Independent whole paths given all rows: their `x` is (paths, rows, states), and their `y` the data.

        The Kalman smoother's are exact. A grid's are resampled from the model's own steps, outside `tol`.
        """
        count, seed = whole("paths", count), whole("seed", seed, 0)
        # A chain's steps cannot be cut, so it has only one attempt.
        x = self._sample_paths(count, seed, CANDIDATES[-1:] if self.model.system.discrete_time else CANDIDATES)
        method = f"smoothed, {self.solver.path_kind}"
        y = np.broadcast_to(self.table.rows.y, (count, *self.table.rows.y.shape))
        return Simulation(model=self.model, table=self.table, method=method, seed=seed, x=x, y=y)

    def _sample_paths(self, count: int, seed: int, budgets: tuple[int, ...]) -> np.ndarray:
        """(paths, rows, states), by backward sampling. `budgets` holds the candidates of each attempt that is left."""
        if isinstance(self.laws, PanelLaws):
            pairs = zip(self.laws.shares, self.laws.laws, strict=True)
            parts = [replace(self, table=pick(self.table, rows), laws=laws) for rows, laws in pairs]
            seeds = np.random.SeedSequence(seed).generate_state(len(parts)).tolist()
            return self.laws.merged([part._sample_paths(count, seeds[k], budgets) for k, part in enumerate(parts)], 1)
        table, rows = self.laws.finer or (self.table, np.arange(len(self.table)))
        laws = RunLaws(self.laws.run, self.laws.params)
        x, broken = self.solver.draw_paths(laws, table, count, np.random.default_rng(seed), budgets[0])
        if broken is not None:
            broken = np.diff(np.cumsum(broken)[rows], prepend=0) > 0  # anywhere in the gap before each of our rows
        if broken is None or not broken.any():
            return x[:, rows]
        if len(budgets) == 1:
            raise AccuracyError(
                f"{self.table.where(int(broken.argmax()))}: paths cannot be drawn through this row, as too few of the "
                "model's own steps fit it: it is very sharp or very unlikely. The smoothed laws are not affected."
            )
        # A move that is rare in one step is made of several that are not.
        table, rows = split(self.table, np.where(broken, PIECES, 1))
        options = Options(self.solver, BRIDGE_TOL if len(self.states) == 1 else None)
        finer = infer_each(Smoothed, "smoothed", self.model, table, options, SeriesErrors(), None)
        return finer._sample_paths(count, seed, budgets[1:])[:, rows]

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        marks = {} if self.table.rows.inserted is None else {"inserted": self.inserted.astype(int)}
        return super()._columns | marks | {"kind": np.full(len(self.table), self.kind, object)}


@float64
def smooth(
    model: Model,
    data: Any,
    *,
    method: str | Solver = "auto",
    tol: float | None = None,
    at: Any = None,
    every: Any = None,
    executor: Any = None,
    **options: Any,
) -> Smoothed:
    """The law of the state at each row, given all the rows of its series.

    Args:
        model: The model, at its parameters' values.
        data: The table, as in `filter`.
        method: As in `filter`.
        tol: As in `filter`, but it bounds the error of the smoothed means and sds.
        at: Further times at which to give the law. They must lie within the data.
        every: A step, such as 0.5 or "month", for further times from each series' first row to its last.
        executor: As in `filter`.
        **options: As in `filter`.

    Returns:
        The `mean` and `sd` (rows, states) and each whole `law`, at the data's rows and the further times, which
            `inserted` marks. `paths` draws whole paths.
    """
    errors = SeriesErrors()
    table = errors.read(model, data)
    if at is not None or every is not None:
        table = _with_times(model, table, [] if at is None else list(np.ravel(at)), every)
    asked = Options.of(method=method, tol=tol, **options)
    return infer_each(Smoothed, "smoothed", model, table, asked, errors, executor)


def _with_times(model: Model, table: Table, at: list[Any], every: Any) -> Table:
    """Each series takes those of the times that lie between its prior and its last row."""
    if model.system.discrete_time:
        raise InputError("A Markov chain has no state between rows. For a further step, add a row with empty cells.")
    calendar = Calendar.of(table, model.layout)
    asked = np.array([calendar.read("at", time) for time in at]) if at else table.times[:0]
    times, taken = [], np.zeros(len(asked), bool)
    for span in series_spans(table):
        first, last = table.times[span][[0, -1]]
        within = (calendar.between(first, asked) <= table.rows.dt[span.start] * (1 + 1e-12)) & (asked <= last)
        ticks = asked[:0] if every is None else calendar.ticks(first, last, calendar.step(every, first))
        times.append(np.append(asked[within], ticks))
        taken |= within
    if not taken.all():
        raise InputError(
            f"{table.source}: the time {at[taken.argmin()]} is outside the data. For a later one use forecast, and for "
            "an earlier one set [data] start."
        )
    return insert(table, calendar, times)
