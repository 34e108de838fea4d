"""Draws a `Panel` with matplotlib, and holds the look that all figures share."""

import io
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from zakai.display.panels import DATA_TONES, Band, Density, Dots, Line, Panel
from zakai.display.scene import density_image, extremes, thinned
from zakai.model.table import Table

MOST_STATES, MOST_COLUMNS, MOST_SERIES = 6, 3, 12

INK, GREY, BAND = "#12355b", "#5c6673", "#4f86b8"
DATA_COLOURS = ("#d9541e", "#2e8b57", "#8e4fa8", "#a67c00")
SHADES = LinearSegmentedColormap.from_list("density", ["#ffffff", "#cfe4f4", "#9cc6e6", "#6aa5d4"])
DOTS: dict[str, Any] = {"linestyle": "", "marker": "o", "markeredgewidth": 0}

CROWDED, DENSE = 500, 4000
"""Rows past which marks are drawn finer; and past which there are several to a pixel, so that they are thinned."""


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
    """Head the panel with the series of this row, if the table has several."""
    if table.series is not None:
        ax.set_title(f"{table.series_name} {table.series[row]}", loc="left", fontsize=9, color=GREY, parse_math=False)


def positions(times: np.ndarray) -> np.ndarray:
    """Times as numbers along an axis."""
    return dates.date2num(times) if times.dtype.kind == "M" else times.astype(float)


def style(ax: Axes, x: np.ndarray, dated: bool, name: str, last: bool) -> None:
    """Give a panel the times x, in order, and its name. Only the `last` of a stack labels its times."""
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


def paint(ax: Axes, panel: Panel, sideways: bool = False) -> None:
    """Draw the panel's marks. One that has only bands may be turned `sideways`, with its x upwards."""
    for mark in panel.marks:
        match mark:
            case Line():
                _line(ax, mark)
            case Dots():
                _dots(ax, mark)
            case Band(role, _, x, low, high):
                colour, alpha, layer = (GREY, 0.2, 2) if role == "expected" else (BAND, 1, 1)
                fill = ax.fill_betweenx if sideways else ax.fill_between
                fill(x, low, high, color=colour, alpha=alpha, linewidth=0, zorder=layer)
            case Density():
                assert panel.limits is not None
                _density(ax, mark, panel.limits)
    if panel.limits is not None:
        (ax.set_xlim if sideways else ax.set_ylim)(panel.limits)


def _line(ax: Axes, line: Line) -> None:
    crowded, dense = line.rows > CROWDED, line.rows > DENSE
    kept = extremes(line.y, DENSE // 2)
    x, y = line.x[kept], line.y[kept]
    # With many rows to a pixel the line fills an area, which must not hide what lies under it.
    if line.role == "mean":
        ax.plot(x, y, color=INK, linewidth=0.6 if crowded else 1.3, alpha=0.4 if dense else 1, zorder=3)
    else:
        ax.plot(x, y, color=BAND, linewidth=0.4 if crowded else 0.7, alpha=0.3 if dense else 1)


def _dots(ax: Axes, dots: Dots) -> None:
    kept = thinned(dots.y, DENSE, runs={"mean": DENSE // 2, "data": 500, "residual": 100}[dots.role])
    look: dict[str, Any]
    if dots.role == "data":
        size, alpha, layer = (3.4, 0.9, 3.5) if len(kept) <= 400 else (2.2, 0.55, 2.5)
        look = {"color": DATA_COLOURS[DATA_TONES.index(dots.tone)], "markersize": size, "alpha": alpha, "zorder": layer}
    elif dots.role == "mean":
        look = {"color": INK, "markersize": 3 if len(kept) <= CROWDED else 1.5, "zorder": 3}
    else:
        look = {"color": INK, "markersize": 3 if len(kept) <= CROWDED else 1.8, "alpha": 0.7}
    ax.plot(dots.x[kept], dots.y[kept], **look, **DOTS)


def _density(ax: Axes, density: Density, limits: tuple[float, float]) -> None:
    width = int(ax.bbox.width * 1.2)  # about one cell to a pixel, once the layout has widened the panel
    image = density_image(density.x, density.quantiles, np.linspace(*limits, 501), density.period, width)
    extent = (density.x[0], density.x[-1], *limits)
    ax.imshow(image, SHADES, vmin=0, vmax=1, extent=extent, origin="lower", aspect="auto", interpolation="bilinear")
