"""The figure of a diagnosis: each row's log predictive density, and each column's PIT values."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zakai.display.panels import Dots, Panel, pit_histogram
from zakai.display.plot import DATA_COLOURS, DOTS, GREY, MOST_COLUMNS, paint, positions, style, titled
from zakai.results.diagnosis import DiagnosisData

PIT_LIMITS = -0.03, 1.03


def draw_diagnosis(diagnosis: DiagnosisData) -> Figure:
    """All series share the panels."""
    table, columns = diagnosis.table, diagnosis.columns[:MOST_COLUMNS]
    x, dated = positions(table.times), table.times.dtype.kind == "M"
    figure = titled(f"Rows against their predicted laws: {Path(table.source).name}", 3 + 2.2 * len(columns))
    (top, spare), *panels = figure.subplots(1 + len(columns), 2, width_ratios=(4, 1), squeeze=False)
    spare.remove()
    density = np.where(np.isnan(table.rows.y).all(1), np.nan, diagnosis.row_loglik)
    paint(top, Panel("", [Dots("residual", "filtered", x, density)]))
    for found in diagnosis.surprising():
        at = x[found.row], density[found.row]
        top.plot(*at, color=DATA_COLOURS[0], markersize=5, **DOTS)
        top.annotate(found.time, at, (5, -3), textcoords="offset points", color=DATA_COLOURS[0], fontsize=8)
    style(top, np.sort(x), dated, "log predictive density", last=not columns)
    for (over_time, beside), name, pit in zip(panels, columns, diagnosis.pit.T, strict=False):
        paint(over_time, Panel(name, [Dots("residual", "filtered", x, pit)], PIT_LIMITS))
        style(over_time, np.sort(x), dated, f"PIT of {name}", last=name == columns[-1])
        _histogram(beside, pit)
    figure.axes[-2 if columns else 0].set_xlabel(table.time_name, color=GREY, parse_math=False)
    return figure


def _histogram(ax: Axes, pit: np.ndarray) -> None:
    panel = pit_histogram("rows; grey: 95% if uniform", pit)
    paint(ax, panel, sideways=True)
    ax.set(ylim=PIT_LIMITS, yticks=[])
    ax.set_xlabel(panel.title, color=GREY, fontsize=9)
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelcolor=GREY, labelsize=9)
