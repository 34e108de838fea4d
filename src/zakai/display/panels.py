"""A panel of a figure as data, and the panels that matplotlib figures and web pages share.

A mark's `role` says what it stands for, and its `tone` whose it is: a kind of law, such as "filtered", or a column of
data. How these look is left to the renderer.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from zakai.display.scene import extent_of

BINS = 10
"""Of a histogram of PIT values."""

DATA_TONES = ("data-0", "data-1", "data-2", "data-3")


class Line(NamedTuple):
    """It is broken where y is undefined."""

    role: Literal["mean", "edge", "guide"]
    tone: str
    x: np.ndarray
    y: np.ndarray
    rows: int = 0  # of the data that it spans: the more there are, the lighter it must be drawn


class Dots(NamedTuple):
    """A renderer may thin them, but keeps the outliers."""

    role: Literal["mean", "data", "residual"]
    tone: str
    x: np.ndarray
    y: np.ndarray


class Band(NamedTuple):
    """The area between two curves."""

    role: Literal["spread", "expected", "bars"]
    tone: str
    x: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Density(NamedTuple):
    """Shading by a law's density, relative to its peak at each x."""

    tone: str
    x: np.ndarray
    quantiles: np.ndarray  # (len(x), scene.LEVELS)
    period: float


Mark = Line | Dots | Band | Density


class Panel(NamedTuple):
    """Marks in the order of drawing."""

    title: str
    marks: Sequence[Mark]
    limits: tuple[float, float] | None = None  # of y; None leaves them to the renderer


class Course(NamedTuple):
    """One state's law over time: its mean at every row, and its whole law at some."""

    kind: str  # "filtered" or "smoothed"
    mean: np.ndarray  # (rows,)
    quantiles: np.ndarray  # (some, scene.LEVELS)
    low: np.ndarray  # (some,) the 5% quantile
    high: np.ndarray  # (some,) the 95% quantile


def state_panel(
    name: str, x: np.ndarray, some: np.ndarray, courses: Sequence[Course], data: Mapping[int, np.ndarray], period: float
) -> Panel:
    """A state's density, band and mean, under the data that measure it.

    Args:
        name: The state's.
        x: The time of each row, (rows,).
        some: The times at which the courses hold whole laws.
        courses: One for each kind of law.
        data: The values (rows,) of each column to draw, by the column's index.
        period: Infinite unless the state is an angle, whose lines would jump at the ends of the turn.
    """
    periodic, lasts = np.isfinite(period), some[-1] > some[0]
    if periodic:
        limits = -period / 2, period / 2
        data = {column: (y + period / 2) % period - period / 2 for column, y in data.items()}
    else:
        _, means, _, lows, highs = zip(*courses, strict=True)
        limits = extent_of(np.concatenate(lows), np.concatenate(highs), np.concatenate([*means, *data.values()]))
    marks: list[Mark] = []
    for kind, mean, quantiles, low, high in courses:
        if lasts:
            marks.append(Density(kind, some, quantiles, period))
        if periodic:
            marks.append(Dots("mean", kind, x, mean))
        elif lasts:
            marks += [Line("edge", kind, some, edge, len(x)) for edge in (low, high)]
            marks.append(Line("mean", kind, x, mean, len(x)))
        else:
            marks.append(Line("edge", kind, some[[0, -1]], np.array([low.min(), high.max()])))
            marks.append(Dots("mean", kind, x, mean))
    return Panel(name, marks + [data_dots(column, x, y) for column, y in data.items()], limits)


def data_dots(column: int, x: np.ndarray, y: np.ndarray) -> Dots:
    """The values of the column that has this index."""
    return Dots("data", DATA_TONES[column % len(DATA_TONES)], x, y)


def pit_histogram(title: str, pit: np.ndarray) -> Panel:
    """Counts of the PIT values (rows,) that are known, over the band that holds 95% of counts if they are uniform."""
    from scipy.stats import binom

    counts, edges = np.histogram(pit[~np.isnan(pit)], BINS, (0, 1))
    low, high = binom.interval(0.95, counts.sum(), 1 / BINS)
    # The bars are one outline, which goes up, across and down for each.
    sides = np.column_stack([edges[:-1] + 0.008, edges[1:] - 0.008]).repeat(2, 1).ravel()
    bars = Band("bars", "filtered", sides, 0 * sides, np.outer(counts, [0, 1, 1, 0]).ravel())
    return Panel(title, [expected(0, 1, low, high), bars], (0, 1.1 * max(high, counts.max(), 1)))


def expected(left: float, right: float, low: float, high: float) -> Band:
    """The level band in which values should lie."""
    return Band("expected", "", np.array([left, right]), np.full(2, low), np.full(2, high))
