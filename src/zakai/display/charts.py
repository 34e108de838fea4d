"""Draws a `Panel` as SVG, by way of the template `chart.html`.

Marks are paths in a box of `WIDTH` by `HEIGHT`, which the page stretches to any size while strokes and labels keep
theirs. So a chart needs no script, and takes its colours from the style sheet. Matplotlib's own SVG can do neither.
"""

import base64
import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from zakai.display.axis import Axis
from zakai.display.panels import Band, Density, Dots, Line, Panel
from zakai.display.scene import density_image, extremes, thinned

WIDTH, HEIGHT = 2000, 500

MOST_POINTS, MOST_DOTS, CROWDED_DOTS = 700, 2000, 400
"""Points kept of a line, and dots; and the dots past which they are drawn finer."""

SHADES = {"filtered": (62, 142, 222), "smoothed": (34, 168, 132)}
"""Between the colours that the style sheet gives each kind on a light and on a dark ground."""


@dataclass
class Chart:
    """Each mark and image has CSS classes, which say what it is. "only" shows it only while its law is chosen."""

    title: str
    x: Axis
    y: Axis
    x_title: str
    marks: list[tuple[str, str]] = field(default_factory=list)  # with its path
    images: list[tuple[str, float, float, str]] = field(default_factory=list)  # with its left, width and address


def chart(panel: Panel, x: Axis, x_title: str, y: Axis | None = None, pixels: tuple[int, int] = (1000, 220)) -> Chart:
    """The panel on these axes. `y` is by default from its limits, and a density has so many pixels across and up."""
    if y is None:
        assert panel.limits is not None
        y = Axis.around(panel.limits, margin=0)
    found = Chart(panel.title, x, y, x_title)
    for mark in panel.marks:
        match mark:
            case Line():
                _line(found, mark)
            case Dots():
                _dots(found, mark)
            case Band():
                _band(found, mark)
            case Density():
                _density(found, mark, *pixels)
    return found


def _line(chart: Chart, line: Line) -> None:
    if line.role == "edge" and line.rows > MOST_POINTS:
        return  # it would hide the density
    kept = extremes(line.y, MOST_POINTS // 2)
    after_gap = np.diff(np.cumsum(~np.isfinite(line.y))[kept], prepend=-1) > 0
    classes = ["line", line.role, line.tone]
    if line.role == "edge":
        classes.append("only")
    if len(line.x) > MOST_POINTS:
        classes.append("crowded")
    _add_path(chart, classes, line.x[kept], line.y[kept], after_gap)


def _dots(chart: Chart, dots: Dots) -> None:
    kept = thinned(dots.y, MOST_DOTS, runs=100)
    classes = ["dots", dots.role, dots.tone, "crowded" if len(kept) > CROWDED_DOTS else ""]
    _add_path(chart, classes, dots.x[kept], dots.y[kept], np.ones(len(kept), bool))


def _band(chart: Chart, band: Band) -> None:
    kept = np.isfinite(band.low + band.high)
    x = np.append(band.x[kept], band.x[kept][::-1])
    y = np.append(band.low[kept], band.high[kept][::-1])
    _add_path(chart, ["area", band.role, band.tone], x, y, np.arange(len(x)) == 0)


def _add_path(chart: Chart, classes: list[str], x: np.ndarray, y: np.ndarray, starts: np.ndarray) -> None:
    """Steps are relative, which is shortest. A piece opens with a stroke of no length, whose cap is a dot."""
    points = np.stack([WIDTH * chart.x.share(x), HEIGHT * (1 - chart.y.share(y))], 1).clip(-1e5, 1e5).round()
    steps = np.diff(points, axis=0, prepend=0).astype(int).tolist()
    path = (f"m{a} {b}h0" if start else f"l{a} {b}" for (a, b), start in zip(steps, starts, strict=True))
    chart.marks.append((" ".join(filter(None, classes)), "".join(path)))


def _density(chart: Chart, density: Density, width: int, height: int) -> None:
    """One colour at sixteen opacities, which suits any ground."""
    edges = np.linspace(chart.y.low, chart.y.high, height + 1)
    shares = density_image(density.x, density.quantiles, edges, density.period, width)[::-1]
    image, file = Image.fromarray((15 * shares).round().astype(np.uint8)), io.BytesIO()
    image.putpalette(SHADES[density.tone] * 16)
    image.save(file, "png", bits=4, transparency=bytes(range(0, 160, 10)), compress_level=9)
    address = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    left, right = WIDTH * chart.x.share(density.x[[0, -1]])
    chart.images.append((f"{density.tone} only", round(left, 1), round(right - left, 1), address))
