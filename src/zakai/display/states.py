"""The figure of a result: each state's density over time with its bands, and the data."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from zakai.display.panels import Course, Panel, data_dots, state_panel
from zakai.display.plot import (
    BAND,
    DATA_COLOURS,
    DOTS,
    GREY,
    INK,
    MOST_COLUMNS,
    MOST_SERIES,
    MOST_STATES,
    SHADES,
    name_series,
    paint,
    positions,
    style,
    titled,
)
from zakai.display.scene import band, overlays, periods, sample_laws, spread
from zakai.io.inserting import by_series
from zakai.results.result import ResultData

MOST_LAWS = 1200
"""Whole laws fetched for one figure. Longer results are sampled evenly in time."""


def draw_states(result: ResultData, rows: np.ndarray) -> Figure:
    """A panel for each state, and one for each column that measures no state directly; all repeated for each series."""
    table, columns = result.table, result.model.system.columns
    states = min(len(result.states), MOST_STATES)
    homes = overlays(result)
    apart = [c for c in range(len(columns)) if c not in homes][:MOST_COLUMNS]
    heights = [1.0] * states + [0.5] * len(apart)
    spans = by_series(table, rows)
    shown = spans[: max(4, MOST_SERIES // len(heights) // 4 * 4)]
    across = min(len(shown), 3 if len(shown) in (5, 6, 9) else 4)
    down = math.ceil(len(shown) / across)

    counts = {"states": (states, len(result.states)), "series": (len(shown), len(spans))}
    cuts = "".join(f", first {part} of {whole:,} {name}" for name, (part, whole) in counts.items() if part < whole)
    height = 1.2 + (3.7 if states * down == 1 else 2.1) * sum(heights) * down
    figure = titled(f"{result.kind.capitalize()} law: {Path(table.source).name}{cuts}", height)
    grid = figure.subplots(len(heights) * down, across, squeeze=False, height_ratios=heights * down)
    stacks = [grid[i * len(heights) : (i + 1) * len(heights), k] for i in range(down) for k in range(across)]
    for n, (axes, span) in enumerate(zip(stacks, shown, strict=False)):
        x = positions(table.times[span])
        panels = _state_panels(result, span, x, states, homes, MOST_LAWS // len(shown))
        panels += [Panel(columns[c], [data_dots(c, x, table.rows.y[span, c])]) for c in apart]
        for ax, panel in zip(axes, panels, strict=True):
            paint(ax, panel)
            style(ax, x, table.times.dtype.kind == "M", panel.title if n % across == 0 else "", last=ax is axes[-1])
        if n >= len(shown) - across:
            axes[-1].set_xlabel(table.time_name, color=GREY, parse_math=False)
        name_series(axes[0], table, span[0])
    for axes in stacks[len(shown) :]:
        for ax in axes:
            ax.remove()

    drawn = [c for c, state in homes.items() if state < states] + apart
    _legend(figure, {c: columns[c] for c in drawn[: len(DATA_COLOURS)]})
    return figure


def _state_panels(
    result: ResultData, span: np.ndarray, x: np.ndarray, states: int, homes: dict[int, int], most_laws: int
) -> list[Panel]:
    """Of the first few states, on the rows of one series."""
    picked, period, panels = spread(x, most_laws), periods(result), []
    for j, quantiles in enumerate(sample_laws(result, span[picked], states)):
        course = Course(result.kind, result.mean[span, j], quantiles, band(quantiles, 0.05), band(quantiles, 0.95))
        data = {c: result.table.rows.y[span, c] for c, home in homes.items() if home == j}
        panels.append(state_panel(result.states[j], x, x[picked], [course], data, period[j]))
    return panels


def _legend(figure: Figure, columns: dict[int, str]) -> None:
    handles = [
        Patch(color=SHADES(0.75), label="density, relative to its peak"),
        Line2D([], [], color=INK, linewidth=1.3, label="mean"),
        Line2D([], [], color=BAND, linewidth=0.7, label="5% and 95%"),
    ]
    for c, name in columns.items():
        colour = DATA_COLOURS[c % len(DATA_COLOURS)]
        handles.append(Line2D([], [], color=colour, markersize=4, label=f"data: {name}", **DOTS))
    legend = figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9, labelcolor=GREY
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
