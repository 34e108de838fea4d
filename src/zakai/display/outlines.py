"""A law's density as a few small whole numbers, which is what a page can afford for each of thousands of rows."""

from typing import Any

import numpy as np

from zakai.display.scene import LEVELS
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms

POINTS, TOP, CELLS = 48, 200, 256
"""The points of an outline, the height of its peak, and the cells in which the density is first measured."""

_BELL = (TOP * np.exp(-(np.linspace(-3.5, 3.5, 57) ** 2) / 4)).round().astype(int).tolist()


def bell(mean: float, sd: float) -> dict[str, Any]:
    """`outline`, for a Gaussian law."""
    if not sd > 1e-14 * abs(mean):
        return {"start": mean}
    sizes = {"step": float(f"{sd / 8:.5g}"), "peak": float(f"{(2 * np.pi) ** -0.5 / sd:.3g}")}
    return {"start": mean - 3.5 * sd, **sizes, "moves": [0] + [1] * 56, "heights": _BELL}


def outline(law: Law, quantiles: np.ndarray) -> dict[str, Any]:
    """The density at `start + step · cumsum(moves)` is `peak · (heights / TOP)²`, and is straight in between.

    `quantiles` are at `LEVELS`. If the law is of whole numbers, the outline is of their probabilities. One that is all
    at `start` has no outline.
    """
    low, high = float(quantiles[0]), float(quantiles[-1])
    if not high - low > 1e-13 * abs(low):
        return {"start": low}
    whole = law.discrete and bool((quantiles % 1 == 0).all())
    if whole:
        start, step, last = low, 1.0, round(high - low)
    else:
        bulk = np.ptp(np.interp([0.02, 0.98], LEVELS, quantiles))
        last = round(300 * (high - low) / (bulk if bulk > 1e-4 * (high - low) else high - low))
        start, step = low, (high - low) / last
    cells = CELLS
    if isinstance(law, Atoms) and not whole:  # a sample, whose histogram must be coarse
        cells = int(np.clip(0.5 / np.linalg.norm(law.weights), 5, 40))
    # Half the cells are even, for the valleys, and half follow the mass.
    places = (quantiles - low) / step
    nodes = np.interp(np.linspace(0, 2, cells + 1), np.linspace(0, 1, len(places)) + places / last, places)
    edges = np.unique(np.append(nodes.round(), last + 1)) - 0.5 if whole else np.unique(nodes.round())
    below = np.array(law.cdf(start + step * edges), float)
    if quantiles[1] == low and not whole:  # mass on a boundary counts in the first cell
        below[0] = 0
    x, density = (edges[1:] + edges[:-1]) / 2, np.maximum(np.diff(below) / np.diff(edges), 0)
    root = np.sqrt(density / density.max())
    # The points that are kept lie evenly along the curve of the root against the cell's number.
    length = np.cumsum(np.hypot(1 / len(x), np.diff(root, prepend=root[0]) / 2))
    even = np.interp(np.linspace(length[0], length[-1], POINTS), length, x)
    kept = np.arange(last + 1) if last < POINTS else np.unique(np.append(even, [x[root.argmax()], 0, last]).round())
    return {
        "start": start,
        "step": float(f"{step:.5g}"),
        "peak": float(f"{density.max() / step:.3g}"),
        "moves": np.diff(kept, prepend=0).astype(int).tolist(),
        "heights": (TOP * np.interp(kept, x, root)).round().astype(int).tolist(),
    } | ({"whole": True} if whole else {})
