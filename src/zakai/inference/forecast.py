"""The law of the state and of the observations after the last of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zakai.engine.options import Options
from zakai.errors import InputError
from zakai.inference.filter import infer
from zakai.inference.prediction import Event, Forecast
from zakai.inference.result import Result
from zakai.io.inserting import Calendar, insert, pick, series_spans
from zakai.io.tables import read_table
from zakai.model.checks import require_given_inputs
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.jaxprs import CONSTANT, degree
from zakai.numerics.precision import float64

MOST_USUAL_STEPS = 200
"""Without `every`, an SDE's forecast adds at most so many times."""


@float64
def forecast(
    model: Model,
    data: Any,
    *,
    until: Any,
    every: Any = None,
    probabilities: Sequence[str] = (),
    method: str = "auto",
    tol: float | None = None,
    **options: Any,
) -> Forecast:
    """Predict from each series' last observation up to the time `until`, by a method chosen as in `filter`.

    Rows of `data` after that observation give future inputs, and are reported. So are steps of `every`, by default the
    data's usual gap. `probabilities` are events such as "x > 3", each of which gets a column in the output.
    """
    require_given_inputs(model)
    texts = [probabilities] if isinstance(probabilities, str) else probabilities
    events = tuple(Event.read(text, model.system) for text in texts)
    table = _extended(model, read_table(data, model.layout, model.system.columns), until, every)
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


def _extended(model: Model, table: Table, until: Any, every: Any) -> Table:
    """The table up to `until`, with the times of the forecast put in."""
    calendar, chain, ahead = Calendar.of(table, model.layout), model.system.next is not None, _ahead(table)
    gaps = table.rows.gap[~table.rows.first & (table.rows.gap > 0)]
    kept, times = np.ones(len(table), bool), []
    for span in series_spans(table):
        own, row = table.times[span], max(int(np.count_nonzero(~ahead[span])) - 1, 0)
        end = calendar.read("until", until, own[row])
        if end <= own[row]:
            raise InputError(
                f"until is {until}, which is not after the last observation ({table.where(span.start + row)}). "
                "For the law at earlier times, use smooth."
            )
        kept[span] = own <= end
        last = own[kept[span]][-1]
        left = calendar.between(end, last)
        usual = float(np.median(gaps)) if gaps.size else 1.0 if chain else left or 1.0
        if chain:
            ticks = calendar.ticks(last, end, usual if every is None else every)
            if not len(ticks) and last == own[row]:
                raise InputError(f"until is {until}, which is less than one step of the chain after the last row.")
        else:
            start, step = (last, max(usual, left / MOST_USUAL_STEPS)) if every is None else (own[row], every)
            ticks = calendar.ticks(start, end, step)
            ticks = np.append(ticks[calendar.between(end, ticks) > 1e-6 * float(step)], end)
        times.append(ticks)
    table = insert(pick(table, np.flatnonzero(kept)), calendar, times)
    if model.system.after_row is None or _reads_inputs(model):
        return table
    # Past the table's end the times stand for its future rows, so a running total restarts at each.
    within = [np.cumsum(table.rows.jumps[span][::-1])[::-1] > 0 for span in series_spans(table)]
    return replace(table, rows=table.rows._replace(inserted=table.rows.inserted & np.concatenate(within)))


def _reads_inputs(model: Model) -> bool:
    """Whether `after_row` does. A dose must not be given again merely because its input still holds."""
    system, jump = model.system, model.system.after_row
    assert jump is not None
    args = np.zeros(len(system.inputs)), np.zeros(system.dim), np.zeros(()), model.values
    return degree(lambda inputs, x, t, params: jump(x, t, system.values(params, inputs)), *args) > CONSTANT
