"""The figure of a result: each state's density over time with its bands, and the data."""

import io
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from zakai.display.scene import band, density_image, extent_of, extremes, overlays, sample_laws, spread
from zakai.io.inserting import by_series
from zakai.model.table import Table
from zakai.results.result import ResultData

MOST_STATES, MOST_COLUMNS, MOST_SERIES = 6, 3, 12
MOST_LAWS = 1200
"""Whole laws fetched for one figure. Longer results are sampled evenly in time."""

INK, GREY, BAND = "#12355b", "#5c6673", "#4f86b8"
DATA_COLOURS = ("#d9541e", "#2e8b57", "#8e4fa8", "#a67c00")
SHADES = LinearSegmentedColormap.from_list("density", ["#ffffff", "#cfe4f4", "#9cc6e6", "#6aa5d4"])
DOTS: dict[str, Any] = {"linestyle": "", "marker": "o", "markeredgewidth": 0}


class Picture(Figure):
    """A figure that shows in a notebook although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=100)
        return png.getvalue()


def titled(title: str, height: float, size: int = 13) -> Picture:
    """An empty figure, so many inches high."""
    figure = Picture((11, height), dpi=150, layout="constrained", facecolor="white")
    figure.suptitle(title, x=0.008, ha="left", fontsize=size, color=INK, parse_math=False)
    return figure


def name_series(ax: Axes, table: Table, row: int) -> None:
    if table.series is not None:
        ax.set_title(f"{table.series_name} {table.series[row]}", loc="left", fontsize=9, color=GREY, parse_math=False)


def draw(result: ResultData, rows: np.ndarray) -> Figure:
    """A panel for each state, and one for each column that measures no state directly; all repeated for each series."""
    table, system = result.table, result.model.system
    states = min(system.dim, MOST_STATES)
    homes = overlays(result)
    apart = [c for c in range(len(system.columns)) if c not in homes][:MOST_COLUMNS]
    heights = [1.0] * states + [0.5] * len(apart)
    spans = by_series(table, rows)
    shown = spans[: max(4, MOST_SERIES // len(heights) // 4 * 4)]
    across = min(len(shown), 3 if len(shown) in (5, 6, 9) else 4)
    down = -(-len(shown) // across)
    with jax.enable_x64(True):
        periods = np.asarray(system.limits(result.model.values)[2])

    counts = {"states": (states, system.dim), "series": (len(shown), len(spans))}
    cuts = "".join(f", first {part} of {whole:,} {name}" for name, (part, whole) in counts.items() if part < whole)
    height = 1.2 + (3.7 if states * down == 1 else 2.1) * sum(heights) * down
    figure = titled(f"{result.kind.capitalize()} law: {Path(table.source).name}{cuts}", height)
    grid = figure.subplots(len(heights) * down, across, squeeze=False, height_ratios=heights * down)
    blocks = [grid[i * len(heights) : (i + 1) * len(heights), k] for i in range(down) for k in range(across)]
    for n, (axes, span) in enumerate(zip(blocks, shown, strict=False)):
        times = table.times[span]
        x = positions(times)
        picked = spread(x, MOST_LAWS // len(shown))
        for j, quantiles in enumerate(sample_laws(result, span[picked], states)):
            data = {c: table.rows.y[span, c] for c, home in homes.items() if home == j}
            _draw_state(axes[j], x, result.mean[span, j], picked, quantiles, periods[j], data)
        for ax, c in zip(axes[states:], apart, strict=True):
            _draw_data(ax, x, table.rows.y[span, c], c)
        names = [*result.states[:states], *(system.columns[c] for c in apart)]
        for ax, name in zip(axes, names, strict=True):
            style(ax, x, times.dtype.kind == "M", name if n % across == 0 else "", last=ax is axes[-1])
        if n >= len(shown) - across:
            axes[-1].set_xlabel(table.time_name, color=GREY, parse_math=False)
        name_series(axes[0], table, span[0])
    for axes in blocks[len(shown) :]:
        for ax in axes:
            ax.remove()

    _legend(figure, {c: system.columns[c] for c in [*(c for c, j in homes.items() if j < states), *apart][:4]})
    return figure


def positions(times: np.ndarray) -> np.ndarray:
    """Times as numbers along an axis."""
    return dates.date2num(times) if times.dtype.kind == "M" else times.astype(float)


def _draw_state(
    ax: Axes,
    x: np.ndarray,
    mean: np.ndarray,
    picked: np.ndarray,
    quantiles: np.ndarray,
    period: float,
    data: dict[int, np.ndarray],
) -> None:
    low, high = band(quantiles, 0.05), band(quantiles, 0.95)
    if np.isfinite(period):
        limits = (-period / 2, period / 2)
        data = {c: (y + period / 2) % period - period / 2 for c, y in data.items()}
    else:
        limits = extent_of(low, high, np.concatenate([mean, *data.values()]))
    if x[-1] > x[0]:
        width = int(ax.bbox.width * 1.2)  # about one cell to a pixel, once the layout has widened the panel
        image = density_image(x[picked], quantiles, np.linspace(*limits, 501), period, width)
        extent = (x[0], x[-1], *limits)
        ax.imshow(image, SHADES, vmin=0, vmax=1, extent=extent, origin="lower", aspect="auto", interpolation="bilinear")
    else:
        ax.vlines(x[picked], low, high, color=BAND)
    kept = extremes(mean, 2000)
    crowded, thinned = len(kept) > 500, len(x) > 4000
    if np.isfinite(period) or x[-1] == x[0]:
        ax.plot(x[kept], mean[kept], color=INK, markersize=1.5 if crowded else 3, zorder=3, **DOTS)
    else:
        for edge in (low, high):
            ax.plot(x[picked], edge, color=BAND, linewidth=0.4 if crowded else 0.7, alpha=0.3 if thinned else 1)
        # With many rows to a pixel the line fills an area, which must not hide what lies under it.
        ax.plot(
            x[kept], mean[kept], color=INK, linewidth=0.6 if crowded else 1.3, alpha=0.4 if thinned else 1, zorder=3
        )
    for c, y in data.items():
        _draw_data(ax, x, y, c)
    ax.set_ylim(limits)


def _draw_data(ax: Axes, x: np.ndarray, y: np.ndarray, column: int) -> None:
    # An even sample shows where the data mostly are, and the extremes keep every outlier.
    kept = np.union1d(extremes(y, 500), np.flatnonzero(np.isfinite(y))[:: 1 + len(y) // 4000])
    size, alpha, layer = (3.4, 0.9, 3.5) if len(kept) <= 400 else (2.2, 0.55, 2.5)
    ax.plot(x[kept], y[kept], color=_colour(column), markersize=size, alpha=alpha, zorder=layer, **DOTS)


def _colour(column: int) -> str:
    return DATA_COLOURS[column % len(DATA_COLOURS)]


def style(ax: Axes, x: np.ndarray, dated: bool, name: str, last: bool) -> None:
    margin = 0.015 * (x[-1] - x[0]) or max(0.5, 1e-9 * abs(x[0]))
    ax.set_xlim(x[0] - margin, x[-1] + margin)
    if dated:
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=last))
    ax.set_ylabel(name, color=INK, parse_math=False)
    ax.set_facecolor("white")
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color("#c3c9d1")
    ax.tick_params(color="#c3c9d1", labelcolor=GREY, labelsize=9, labelbottom=last)
    ax.grid(axis="y", color=INK, alpha=0.07, linewidth=0.7)


def _legend(figure: Figure, columns: dict[int, str]) -> None:
    handles = [
        Patch(color=SHADES(0.75), label="density, relative to its peak"),
        Line2D([], [], color=INK, linewidth=1.3, label="mean"),
        Line2D([], [], color=BAND, linewidth=0.7, label="5% and 95%"),
        *(Line2D([], [], color=_colour(c), markersize=4, label=f"data: {name}", **DOTS) for c, name in columns.items()),
    ]
    legend = figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9, labelcolor=GREY
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
