"""What a plot shows, as arrays: which data share a state's axis, and a picture of the density over time."""

import math

import jax
import numpy as np
from scipy.special import ndtr

from zakai.numerics.precision import float64
from zakai.results.result import ResultData

SCORES = np.linspace(-3.5, 3.5, 141)
"""Each drawn law is held as its quantiles at these normal scores, so that the tails get their share of points."""

LEVELS = ndtr(SCORES)

MOST = 32
"""States and columns that are searched for overlays. A plot shows far fewer."""


@float64
def overlays(result: ResultData) -> dict[int, int]:
    """For each column that measures a state directly, that state.

    It does if its likelihood, as a function of the state, peaks near the observed value on most of a sample of rows.
    """
    system, rows = result.model.system, result.table.rows
    pairs, probes = [], []
    for c, y in enumerate(rows.y.T[:MOST]):
        seen = np.flatnonzero(np.isfinite(y) & np.isfinite(result.mean).all(1))
        if not seen.size:
            continue
        sample = seen[np.linspace(0, len(seen) - 1, 16).astype(int)]
        step = 0.3 * (y[seen].std() or abs(y[seen[0]]) or 1.0)
        alone = np.where(np.arange(rows.y.shape[1]) == c, rows.y[sample], np.nan)
        for j in range(min(system.dim, MOST)):
            pairs.append((c, j))
            for shift in (0, -step, step):
                x = result.mean[sample]
                x[:, j] = y[sample] + shift
                probes.append((x, rows.t[sample], rows.inputs[sample], alone))
    if not pairs:
        return {}

    def score(x: jax.Array, t: jax.Array, inputs: jax.Array, y: jax.Array) -> jax.Array:
        return system.log_likelihood(x, t, system.values(result.model.values, inputs), y)

    scores = np.asarray(jax.jit(jax.vmap(score))(*map(np.concatenate, zip(*probes, strict=True))))
    scores = np.where(np.isnan(scores), -np.inf, scores).reshape(len(pairs), 3, -1)
    peaks = (scores[:, 0] > scores[:, 1:].max(1)).mean(1)
    return {c: j for (c, j), share in zip(pairs, peaks, strict=True) if share > 0.65}


@float64
def periods(result: ResultData) -> tuple[float, ...]:
    """Each state's, which is infinite unless it is an angle."""
    return result.model.system.space(result.model.values).period


@float64
def sample_laws(result: ResultData, rows: np.ndarray, states: int) -> np.ndarray:
    """States × rows × `LEVELS` of quantiles, for increasing rows."""
    laws = (result.law(row) for row in rows)
    found = [[np.broadcast_to(law.marginal(j).quantile(LEVELS), LEVELS.shape) for j in range(states)] for law in laws]
    return np.swapaxes(found, 0, 1)


def band(quantiles: np.ndarray, level: float) -> np.ndarray:
    """One level's quantile at each row, from rows × `LEVELS`."""
    return np.array([np.interp(level, LEVELS, row) for row in quantiles])


def density_image(times: np.ndarray, quantiles: np.ndarray, edges: np.ndarray, period: float, width: int) -> np.ndarray:
    """Cells between `edges` × `width` even times: the mass in each, relative to the largest at that time.

    Between rows the quantiles move linearly, so a law slides from one row to the next instead of fading.
    For an angle the nearest row is used, and its mass is folded into one turn.
    """
    centres = times[0] + (times[-1] - times[0]) * (np.arange(width) + 0.5) / width
    place = np.interp(centres, times, np.arange(len(times)))
    turns = [0.0] if np.isinf(period) else [-period, 0.0, period]
    below, weight = np.divmod(place if np.isinf(period) else np.rint(place), 1)
    before, after = quantiles[below.astype(int)], quantiles[np.minimum(below.astype(int) + 1, len(times) - 1)]
    between = before + weight[:, None] * (after - before)
    mass = np.array([sum(np.diff(ndtr(np.interp(edges + turn, q, SCORES))) for turn in turns) for q in between]).T
    return mass / np.maximum(mass.max(0), np.finfo(float).tiny)


def extremes(values: np.ndarray, bins: int) -> np.ndarray:
    """Indices that keep a long series' outline: its lowest and highest defined value in each of about `bins` runs."""
    kept = np.flatnonzero(np.isfinite(values))
    if len(kept) <= 2 * bins:
        return kept
    size = math.ceil(len(kept) / bins)
    runs = np.pad(kept, (0, -len(kept) % size), "edge").reshape(-1, size)
    picks = np.stack([values[runs].argmin(1), values[runs].argmax(1)], 1)
    return np.unique(np.take_along_axis(runs, picks, 1))


def thinned(values: np.ndarray, most: int, runs: int) -> np.ndarray:
    """Indices of an even sample of up to `most`, which shows where the values mostly are, and of their `extremes`."""
    known = np.flatnonzero(np.isfinite(values))
    return np.union1d(extremes(values, runs), known[:: 1 + len(known) // most])


def spread(x: np.ndarray, count: int) -> np.ndarray:
    """At most about `count` rows, evenly spread in time, with those on both sides of any long gap."""
    if len(x) <= count:
        return np.arange(len(x))
    at = np.searchsorted(x, np.linspace(x[0], x[-1], count))
    stuck = at[1:][np.diff(at) == 0]
    return np.unique(np.concatenate([at, np.maximum(stuck - 1, 0), [len(x) - 1]]))


def extent_of(low: np.ndarray, high: np.ndarray, points: np.ndarray) -> tuple[float, float]:
    """Room for the bands, means and data. A few very wide laws, such as a vague prior, may run off the panel."""
    width = high - low
    usual = width <= 10 * max(np.median(width), np.ptp(low / 2 + high / 2))
    values = np.concatenate([low[usual], high[usual], points[np.isfinite(points)]])
    margin = 0.08 * np.ptp(values) or 0.5 * abs(values[0]) or 1.0
    return values.min() - margin, values.max() + margin
