"""The figure of a diagnosis: each row's log predictive density, and each column's PIT values."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import binom

from zakai.display.plot import BAND, DATA_COLOURS, DOTS, GREY, INK, MOST_COLUMNS, positions, style, titled
from zakai.display.scene import extremes
from zakai.results.diagnosis import DiagnosisData

BINS, MOST_DOTS = 10, 4000


def draw_diagnosis(diagnosis: DiagnosisData) -> Figure:
    """All series share the panels."""
    table, columns = diagnosis.table, diagnosis.columns[:MOST_COLUMNS]
    x, dated = positions(table.times), table.times.dtype.kind == "M"
    figure = titled(f"Rows against their predicted laws: {Path(table.source).name}", 3 + 2.2 * len(columns))
    (top, spare), *panels = figure.subplots(1 + len(columns), 2, width_ratios=(4, 1), squeeze=False)
    spare.remove()
    density = np.where(np.isnan(table.rows.y).all(1), np.nan, diagnosis.row_loglik)
    _dots(top, x, density)
    for found in diagnosis.surprising():
        at = x[found.row], density[found.row]
        top.plot(*at, color=DATA_COLOURS[0], markersize=5, **DOTS)
        top.annotate(found.time, at, (5, -3), textcoords="offset points", color=DATA_COLOURS[0], fontsize=8)
    style(top, np.sort(x), dated, "log predictive density", last=not columns)
    for (over_time, beside), name, pit in zip(panels, columns, diagnosis.pit.T, strict=False):
        _dots(over_time, x, pit)
        style(over_time, np.sort(x), dated, f"PIT of {name}", last=name == columns[-1])
        over_time.set_ylim(-0.03, 1.03)
        _histogram(beside, pit[~np.isnan(pit)])
    figure.axes[-2 if columns else 0].set_xlabel(table.time_name, color=GREY, parse_math=False)
    return figure


def _dots(ax: Axes, x: np.ndarray, values: np.ndarray) -> None:
    kept = np.union1d(extremes(values, 100), np.arange(0, len(x), 1 + len(x) // MOST_DOTS))
    ax.plot(x[kept], values[kept], color=INK, markersize=3 if len(kept) < 500 else 1.8, alpha=0.7, **DOTS)


def _histogram(ax: Axes, pit: np.ndarray) -> None:
    ax.hist(pit, BINS, range=(0, 1), orientation="horizontal", color=BAND, rwidth=0.9)
    ax.axvspan(*binom.interval(0.95, len(pit), 1 / BINS), color=GREY, alpha=0.2, linewidth=0)
    ax.set(ylim=(-0.03, 1.03), yticks=[])
    ax.set_xlabel("rows; grey: 95% if uniform", color=GREY, fontsize=9)
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelcolor=GREY, labelsize=9)
