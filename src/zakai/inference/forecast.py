"""The law of the state and of the observations after the last of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zakai.arguments import whole
from zakai.core.solver import Solver
from zakai.errors import InputError
from zakai.inference.filter import infer
from zakai.inference.prediction import Forecast
from zakai.inference.result import Result
from zakai.io.calendars import Calendar, Step
from zakai.io.inserting import insert, pick, series_spans
from zakai.io.tables import read_table
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.model.validation import require_given_inputs
from zakai.numerics.jaxprs import CONSTANT, degree
from zakai.numerics.precision import float64
from zakai.results.forecast import Event
from zakai.solvers.options import Options

MOST_USUAL_STEPS = 200
"""Without `every`, an SDE's forecast adds at most so many times."""


@float64
def forecast(
    model: Model,
    data: Any,
    *,
    until: Any = None,
    every: Any = None,
    steps: int | None = None,
    probabilities: Sequence[str] = (),
    method: str | Solver = "auto",
    tol: float | None = None,
    **options: Any,
) -> Forecast:
    """The laws of the state and of the observations after each series' last observation.

    Args:
        model: The model, at its parameters' values.
        data: The table, as in `filter`. Rows after the last observation give future inputs, and are forecast too.
        until: The time at which the forecast ends. Give either this or `steps`.
        every: The step between the forecast's times, such as 0.5 or "month". By default it is the data's own.
        steps: The number of steps to forecast.
        probabilities: Events such as "x > 3", of a state or a column. Each gets a column in the result's table.
        method: As in `filter`.
        tol: As in `filter`.
        **options: As in `filter`.

    Returns:
        At the future times, the `mean` and `sd` (times, states), and the `observation_mean` and `observation_sd`
            (times, columns). `history` is the filter up to the last observation.
    """
    if (until is None) == (steps is None):
        raise InputError("Say how far to forecast: give either until or steps.")
    steps = None if steps is None else whole("steps", steps)
    require_given_inputs(model)
    texts = [probabilities] if isinstance(probabilities, str) else probabilities
    events = tuple(Event.read(text, model.system) for text in texts)
    table = _extended(model, read_table(data, model.layout, model.system.columns), until, every, steps)
    ahead = _ahead(table)

    def finish(**fields: Any) -> Forecast:
        def part(rows: np.ndarray) -> dict[str, Any]:
            found = {name: fields[name][rows] for name in ("row_loglik", "mean", "sd")}
            return fields | found | {"table": pick(table, rows), "laws": fields["laws"].pick(rows)}

        history = None if ahead.all() else Result(**part(np.flatnonzero(~ahead)))
        fields["kind"] = "predicted"
        return Forecast(**part(np.flatnonzero(ahead)), history=history, events=events)

    return infer(finish, "filtered", model, table, Options.of(method=method, tol=tol, **options))


def _ahead(table: Table) -> np.ndarray:
    """The rows after the last observation of their series."""
    seen = ~np.isnan(table.rows.y).all(1)
    return np.concatenate([np.cumsum(seen[span][::-1])[::-1] == 0 for span in series_spans(table)])


def _extended(model: Model, table: Table, until: Any, every: Any, steps: int | None) -> Table:
    """The table up to the forecast's end, with the times of the forecast put in."""
    calendar, ahead = Calendar.of(table, model.layout), _ahead(table)
    usual = calendar.usual_step(table) if every is None else None
    horizon = _Horizon(calendar, until, every, steps, usual, model.system.discrete_time)
    kept, times = np.ones(len(table), bool), []
    for span in series_spans(table):
        last_seen = span.start + max(int(np.count_nonzero(~ahead[span])) - 1, 0)
        end, further = horizon.times(table.times[last_seen : span.stop], table.where(last_seen))
        kept[span] = table.times[span] <= end
        times.append(further)
    table = insert(pick(table, np.flatnonzero(kept)), calendar, times)
    if model.system.after_row is None or _reads_inputs(model):
        return table
    # Past the table's end the times stand for its future rows, so a running total restarts at each.
    within = [np.cumsum(table.rows.applies_after_row[span][::-1])[::-1] > 0 for span in series_spans(table)]
    return replace(table, rows=table.rows._replace(inserted=table.rows.inserted & np.concatenate(within)))


@dataclass(frozen=True)
class _Horizon:
    """How far to forecast and in what steps, as `forecast` was asked."""

    calendar: Calendar
    until: Any
    every: Any
    steps: int | None
    usual: "Step | None"  # the data's own step, unless `every` replaces it
    chain: bool

    def times(self, own: np.ndarray, where: str) -> tuple[Any, np.ndarray]:
        """One series' end, and the times to add. `own` are its times from its last observation, which is `where`."""
        calendar = self.calendar
        # The steps go on from the table's last row, unless they are an SDE's and were asked for.
        listed = np.unique(own) if self.chain or self.every is None else own[:1]
        step = self.usual or calendar.step(1 if self.every is None else self.every, listed[-1])
        if self.steps is not None:
            end = np.append(listed, calendar.after(listed[-1], step, self.steps))[self.steps]
            listed = listed[listed <= end]
            return end, calendar.after(listed[-1], step, self.steps + 1 - len(listed))
        end = calendar.read("until", self.until, own[0])
        if end <= own[0]:
            raise InputError(
                f"until is {self.until}, which is not after the last observation ({where}). "
                "For the law at earlier times, use smooth."
            )
        start = listed[listed <= end][-1]
        if self.chain:
            ticks = calendar.ticks(start, end, step)
            if not len(ticks) and start == own[0]:
                raise InputError(f"until is {self.until}, which is less than one step of the chain after the last row.")
            return end, ticks
        ticks = self._usual_ticks(start, end) if self.every is None else calendar.ticks(start, end, step)
        nearness = 1e-6 * calendar.between(end, start) / max(len(ticks), 1)  # a tick so near the end is the end
        return end, np.append(ticks[calendar.between(end, ticks) > nearness], end)

    def _usual_ticks(self, start: Any, end: Any) -> np.ndarray:
        """Times at the data's usual step, or at a longer one if those would be too many."""
        if self.usual is None or isinstance(self.usual, float):
            left = float(self.calendar.between(end, start))
            return self.calendar.ticks(start, end, max(self.usual or left or 1.0, left / MOST_USUAL_STEPS))
        ticks = self.calendar.ticks(start, end, self.usual)
        stride = len(ticks) // MOST_USUAL_STEPS + 1
        return ticks[stride - 1 :: stride]


def _reads_inputs(model: Model) -> bool:
    """Whether `after_row` does. A dose must not be given again merely because its input still holds."""
    system, jump = model.system, model.system.after_row
    assert jump is not None
    args = np.zeros(len(system.inputs)), np.zeros(system.dim), np.zeros(()), model.values
    return degree(lambda inputs, x, t, params: jump(x, t, system.values(params, inputs)), *args) > CONSTANT
