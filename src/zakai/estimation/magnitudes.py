"""The values that a table suggests for a parameter whose unit is not known."""

import numpy as np

from zakai.model.table import Steps
from zakai.numerics.coordinates import Coordinates

APART = 1.5
"""Scales whose logs are closer count as one."""

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
"""Quantiles of the times and of each column, for a parameter that says where something happens."""


def suggested(rows: Steps, coordinates: Coordinates) -> list[np.ndarray]:
    """Each coordinate's values. Those that are likelier come more than once."""
    columns = [own for column in (*rows.y.T, *rows.inputs.T) if (own := column[np.isfinite(column)]).size]
    logs = _log_scales(rows, columns)
    levels = np.unique([np.quantile(column, LEVELS) for column in (rows.t, *columns)])
    found = []
    for low, high in zip(coordinates.low, coordinates.high, strict=True):
        own, signed = Coordinates(np.array([low]), np.array([high])), np.ravel([np.exp(logs), -np.exp(logs)], "F")
        if own.bounded[0]:
            inside = [own.of(x[(x > low) & (x < high)]) for x in (signed, levels)]
            found.append(np.append(_thinned([*inside[0], 0.0]), inside[1]))
        else:  # it may be the log of a scale too
            found.append(np.concatenate([signed, np.exp(logs), levels, levels, levels, logs]))
    return found


def _log_scales(rows: Steps, columns: list[np.ndarray]) -> np.ndarray:
    """Of times, sizes and spreads; of their reciprocals; and of rates, noises and variances made from them."""
    gaps = rows.dt[rows.dt > 0]
    times = np.log([np.median(gaps), gaps.sum() / rows.starts_series.sum(), gaps.min()]) if gaps.size else np.zeros(1)
    times = np.insert(times, 1, times[:2].mean())
    sizes = np.array([size for column in columns for size in (column.std(), abs(column).mean())])
    sizes = np.log(sizes[np.isfinite(sizes) & (sizes > 0)])
    powers = (0, -1), (1, 0), (0, 0), (1, -0.5), (-1, 0), (0, 1), (1, -1), (2, 0), (-1, -1)
    return _thinned([log for a, b in powers for log in np.add.outer(a * np.append(sizes, 0), b * times).ravel()])


def _thinned(logs: list[float]) -> np.ndarray:
    kept: list[float] = []
    for log in logs:
        if all(abs(log - other) >= APART for other in kept):
            kept.append(log)
    return np.array(kept)
