"""The law of the state and of the observations after the last of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zakai.arguments import whole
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
    method: str = "auto",
    tol: float | None = None,
    **options: Any,
) -> Forecast:
    """Predict from each series' last observation up to the time `until`, or for `steps` steps, as in `filter`.

    Rows of `data` after that observation give future inputs, and are reported. So are steps of `every`: a number, or
    words such as "month", and by default those of the data's own calendar. `probabilities` are events such as "x > 3",
    each of which gets a column in the output.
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
        whole, laws = Result(**fields), fields["laws"]

        def part(rows: np.ndarray) -> dict[str, Any]:
            found = {name: getattr(whole, name)[rows] for name in ("row_loglik", "mean", "sd")}
            return fields | found | {"table": pick(table, rows), "laws": laws.pick(rows)}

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
    calendar, chain, ahead = Calendar.of(table, model.layout), model.system.discrete_time, _ahead(table)
    usual = calendar.usual_step(table) if every is None else None
    kept, times = np.ones(len(table), bool), []
    for span in series_spans(table):
        own, row = table.times[span], max(int(np.count_nonzero(~ahead[span])) - 1, 0)
        # The steps go on from the table's last row, unless they are an SDE's and were asked for.
        listed = np.unique(own[row:]) if chain or every is None else own[row : row + 1]
        step = usual or calendar.step(1 if every is None else every, listed[-1])
        if steps is not None:
            end = np.append(listed, calendar.after(listed[-1], step, steps))[steps]
        elif (end := calendar.read("until", until, own[row])) <= own[row]:
            raise InputError(
                f"until is {until}, which is not after the last observation ({table.where(span.start + row)}). "
                "For the law at earlier times, use smooth."
            )
        kept[span], start = own <= end, listed[listed <= end][-1]
        if steps is not None:
            ticks = calendar.after(start, step, steps + 1 - int((listed <= end).sum()))
        elif chain:
            ticks = calendar.ticks(start, end, step)
            if not len(ticks) and start == own[row]:
                raise InputError(f"until is {until}, which is less than one step of the chain after the last row.")
        else:
            ticks = _usual_ticks(calendar, start, end, usual) if every is None else calendar.ticks(start, end, step)
            nearness = 1e-6 * calendar.between(end, start) / max(len(ticks), 1)
            ticks = np.append(ticks[calendar.between(end, ticks) > nearness], end)
        times.append(ticks)
    table = insert(pick(table, np.flatnonzero(kept)), calendar, times)
    if model.system.after_row is None or _reads_inputs(model):
        return table
    # Past the table's end the times stand for its future rows, so a running total restarts at each.
    within = [np.cumsum(table.rows.applies_after_row[span][::-1])[::-1] > 0 for span in series_spans(table)]
    return replace(table, rows=table.rows._replace(inserted=table.rows.inserted & np.concatenate(within)))


def _usual_ticks(calendar: Calendar, start: Any, end: Any, usual: "Step | None") -> np.ndarray:
    """Times at the data's usual step, or at a longer one if those would be too many."""
    if usual is None or isinstance(usual, float):
        left = float(calendar.between(end, start))
        return calendar.ticks(start, end, max(usual or left or 1.0, left / MOST_USUAL_STEPS))
    ticks = calendar.ticks(start, end, usual)
    stride = len(ticks) // MOST_USUAL_STEPS + 1
    return ticks[stride - 1 :: stride]


def _reads_inputs(model: Model) -> bool:
    """Whether `after_row` does. A dose must not be given again merely because its input still holds."""
    system, jump = model.system, model.system.after_row
    assert jump is not None
    args = np.zeros(len(system.inputs)), np.zeros(system.dim), np.zeros(()), model.values
    return degree(lambda inputs, x, t, params: jump(x, t, system.values(params, inputs)), *args) > CONSTANT
