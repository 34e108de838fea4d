"""A result in a notebook: its summary, and a sketch of the moments that it already holds. Nothing is computed."""

from typing import Protocol, runtime_checkable

import numpy as np

from zakai.display.axis import Axis, numeric
from zakai.display.charts import Chart, chart
from zakai.display.panels import Band, Line, Panel
from zakai.display.scene import extent_of
from zakai.display.summary import short
from zakai.display.templating import asset, fill
from zakai.model.table import Table

MOST_STATES, RUNS = 3, 400


@runtime_checkable
class Track(Protocol):
    """Moments at each row of a table."""

    states: tuple[str, ...]
    table: Table
    mean: np.ndarray
    sd: np.ndarray


def card(result: object) -> str:
    """The HTML for any result."""
    charts = _sketches(result) if isinstance(result, Track) else []
    return fill("card.html", kind=type(result).__name__, summary=repr(result), charts=charts, style=asset("chart.css"))


def _sketches(result: Track) -> list[Chart]:
    """Of the last series, which is the one that a summary ends with."""
    table, charts = result.table, []
    span = slice(np.flatnonzero(table.rows.starts_series)[-1], None)
    x, axis = numeric(table.times[span]), Axis.along(table.times[span])
    series = "" if table.series is None else f", {short(table.series_name)} {short(table.series[-1])}"
    starts = np.arange(0, len(x), 1 + len(x) // RUNS)
    for name, mean, sd in zip(result.states[:MOST_STATES], result.mean[span].T, result.sd[span].T, strict=False):
        low, high = np.fmin.reduceat(mean - 2 * sd, starts), np.fmax.reduceat(mean + 2 * sd, starts)
        known = np.isfinite(low + high)
        if known.sum() > 1:
            marks = Band("spread", "filtered", x[starts], low, high), Line("mean", "filtered", x, mean)
            panel = Panel(f"{short(name)}: mean ± 2 sd{series}", marks, extent_of(low[known], high[known], mean))
            charts.append(chart(panel, axis, short(table.time_name)))
    return charts
