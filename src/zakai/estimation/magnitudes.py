"""The values that a table suggests for a parameter whose unit is not known, by dimensional analysis."""

import numpy as np

from zakai.model.table import Steps
from zakai.numerics.coordinates import Coordinates

APART = 1.5
"""Scales whose logs are closer count as one."""

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
"""Quantiles of the times and of each column, for a parameter that says where something happens."""

DIMENSIONS = (0, -1), (1, 0), (0, 0), (1, -0.5), (-1, 0), (0, 1), (1, -1), (2, 0), (-1, -1)
"""Powers of a column's size and of a time, the commonest first: a rate, a level, a pure number, a diffusion, ..."""


def suggested(rows: Steps, coordinates: Coordinates) -> list[np.ndarray]:
    """The values to try for each coordinate. Those that are likelier come more than once."""
    columns = [column[np.isfinite(column)] for column in (*rows.y.T, *rows.inputs.T)]
    columns = [column for column in columns if column.size]
    logs = _log_scales(rows, columns)
    signed_scales = np.ravel([np.exp(logs), -np.exp(logs)], "F")
    levels = np.unique([np.quantile(column, LEVELS) for column in (rows.t, *columns)])
    found = []
    for low, high in coordinates.ranges:
        own = Coordinates(np.array([low]), np.array([high]))
        if own.bounded[0]:
            from_scales, from_levels = (own.unconstrain(x[(x > low) & (x < high)]) for x in (signed_scales, levels))
            found.append(np.append(_thinned([*from_scales, 0.0]), from_levels))
        else:  # it may be the log of a scale too
            found.append(np.concatenate([signed_scales, np.exp(logs), levels, levels, levels, logs]))
    return found


def _log_scales(rows: Steps, columns: list[np.ndarray]) -> np.ndarray:
    """The logs of every product of a size and a time, raised to the `DIMENSIONS`."""
    gaps = rows.dt[rows.dt > 0]
    times = np.zeros(2)
    if gaps.size:
        usual, duration, shortest = np.log([np.median(gaps), gaps.sum() / rows.starts_series.sum(), gaps.min()])
        times = np.array([usual, (usual + duration) / 2, duration, shortest])
    sizes = np.array([size for column in columns for size in (column.std(), abs(column).mean())])
    sizes = np.append(np.log(sizes[np.isfinite(sizes) & (sizes > 0)]), 0)
    return _thinned([log for a, b in DIMENSIONS for log in np.add.outer(a * sizes, b * times).ravel()])


def _thinned(logs: list[float]) -> np.ndarray:
    kept: list[float] = []
    for log in logs:
        if all(abs(log - other) >= APART for other in kept):
            kept.append(log)
    return np.array(kept)
