"""The figure of a forecast: the filter's last stretch, then the predicted bands of each state and column."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zakai.display.plot import (
    BAND,
    DATA_COLOURS,
    DOTS,
    GREY,
    INK,
    MOST_COLUMNS,
    MOST_STATES,
    name_series,
    positions,
    style,
    titled,
)
from zakai.display.summary import only_if
from zakai.io.inserting import by_series
from zakai.results.forecast import ForecastData

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
MOST_SERIES, MOST_PAST = 4, 1000


def draw_forecast(forecast: ForecastData, rows: np.ndarray) -> Figure:
    """A column of panels for each series."""
    table, past = forecast.table, forecast.history
    states, columns = forecast.states[:MOST_STATES], forecast.columns[:MOST_COLUMNS]
    spans = by_series(table, rows)
    bands = np.concatenate(
        [forecast.quantiles(LEVELS)[:, : len(states)], forecast.observation_quantiles(LEVELS)[:, : len(columns)]], 1
    )
    filtered = np.zeros(0) if past is None else past.quantiles(LEVELS)
    cut = f", first {MOST_SERIES} of {len(spans):,} series" if len(spans) > MOST_SERIES else ""
    figure = titled(f"Predicted law: {Path(table.source).name}{cut}", 1.2 + 2.3 * bands.shape[1])
    grid = figure.subplots(bands.shape[1], min(len(spans), MOST_SERIES), squeeze=False)
    for axes, span in zip(grid.T, spans, strict=False):
        x = shown = positions(table.times[span])
        if past is not None:
            own = np.arange(len(past.table))
            own = own if table.series is None else own[past.table.series == table.series[span[0]]]
            own = own[-min(max(3 * len(span), 40), MOST_PAST) :]
            before = positions(past.times[own])
            shown = np.append(before, x)
            for j, ax in enumerate(axes[: len(states)]):
                _fan(ax, before, filtered[own, j], GREY, GREY, "filtered")
            for c, ax in enumerate(axes[len(states) :]):
                ax.plot(before, past.table.rows.y[own, c], color=DATA_COLOURS[0], markersize=3, label="data", **DOTS)
        for j, (ax, name) in enumerate(zip(axes, (*states, *columns), strict=True)):
            _fan(ax, x, bands[span, j], BAND, INK, "predicted")
            style(ax, shown, table.times.dtype.kind == "M", name, last=ax is axes[-1])
        axes[-1].set_xlabel(table.time_name, color=GREY, parse_math=False)
        name_series(axes[0], table, span[0])
    handles = {line.get_label(): line for ax in grid[:, 0] for line in ax.lines}
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=3, frameon=False, labelcolor=GREY)
    return figure


def _fan(ax: Axes, x: np.ndarray, bands: np.ndarray, shade: str, ink: str, kind: str) -> None:
    for k in (0, 1):
        if len(x) == 1:
            ax.vlines(x, bands[:, k], bands[:, -1 - k], color=shade, alpha=0.3, linewidth=6)
        else:
            ax.fill_between(x, bands[:, k], bands[:, -1 - k], color=shade, alpha=0.22, linewidth=0)
    ax.plot(
        x, bands[:, 2], color=ink, linewidth=1.3, marker=only_if(len(x) == 1, "o"), label=f"{kind}: median, 50% and 90%"
    )
