"""Whether a mode that a grid or particles did not follow, as it was negligible, may have won since.

It can gain only on rows that fit the law badly, and no run shows its loss. So a CUSUM of the rows' excess negative
log-likelihood says how far into the tails a grid must reach, or how many particles are needed, to have followed it.
Where that is costly, there must also be a place for it to be: another mode of the likelihood far from the law, or the
only one where its tails are too long to draw the law there.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import StepInfo
from zakai.core.problem import Problem
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps, pad
from zakai.numerics.cusum import cusum
from zakai.numerics.precision import namespace
from zakai.numerics.trees import Numbers, take

DISTANCES = np.append(0, np.geomspace(0.02, 1e7, 127))
"""Sds from the mean at which the likelihood is read, along each axis and towards the origin."""

FAR = 6
"""A mode within so many sds of the mean is part of the law that the filter has."""

SIGNIFICANT = 7
"""Chance seldom takes the CUSUM past so many nats."""

BATCH = 64
"""Rows whose likelihoods are read at once."""


def cusum_increments(info: StepInfo, fk: FeynmanKac) -> tuple[Numbers, Numbers]:
    """A grid's excess negative log-likelihood at each step beyond what chance explains, and whether the step counts."""
    excess = info.diagnostics.excess_nll
    informative = namespace(excess).isfinite(excess) & (abs(info.loglik) > 1e-3)
    return excess - _allowance(fk), informative


def needed_tail_cutoff(info: StepInfo, fk: FeynmanKac, worst_case: bool = False) -> float:
    """The most nats by which any stretch of a grid's rows favours unlikely states, beyond what chance explains.

    A lost mode gains what chance was allowed too. So in the `worst_case`, a stretch that chance does not explain counts
    in full, up to fourfold.
    """
    increments, informative = cusum_increments(info, fk)
    gain = cusum(np.append(0, increments[informative]))
    if worst_case:
        steps = np.arange(len(gain))
        length = steps - np.maximum.accumulate(np.where(gain == 0, steps, 0))
        gain = gain + np.where(gain > SIGNIFICANT, np.minimum(_allowance(fk) * length, 3 * gain), 0)
    return float(gain.max())


def _allowance(fk: FeynmanKac) -> float:
    """Half a nat is expected of each state and each column. One more makes the CUSUM drift downwards."""
    return 1 + (fk.dim + len(fk.columns)) / 2


def particles_needed(problem: Problem, mean: np.ndarray, sd: np.ndarray, misfit: np.ndarray) -> np.ndarray:
    """The log of the particles that each row calls for, from the filter's moments (rows, states).

    A row's excess negative log-likelihood is its `misfit` plus the best log-likelihood that any state gives it.
    """
    if problem.fk.structure.gaussian_observations:
        return np.zeros(len(mean))
    laws, peaks = problem.fk.law_shapes, _peaks(problem, mean, sd)
    cells = (~np.isnan(problem.table.rows.y)).sum(1)
    gain = cusum(np.maximum(peaks.best + misfit, 0) - 1 - cells)
    cost = gain if laws.heavy_states else peaks.distance**2 / 2
    for_only_mode = np.where(laws.heavy_observations & (cost < gain + 5), np.minimum(gain, cost) + 3, 0)
    return np.maximum(peaks.far_mode * (gain - 3), for_only_mode)


def far_modes(problem: Problem, mean: np.ndarray, sd: np.ndarray) -> bool:
    """Whether some row's likelihood has another mode, far from the law that has these moments (rows, states)."""
    return not problem.fk.structure.gaussian_observations and bool(_peaks(problem, mean, sd).far_mode.any())


class LineScan(NamedTuple):
    """Log-likelihoods along lines that lead away from some rows' laws."""

    values: np.ndarray  # (rows, lines, distances)
    tops: np.ndarray  # (rows, lines), from a finer scan about the greatest value

    def has_mode(self, where: np.ndarray) -> np.ndarray:
        """For each row, whether its likelihood rises towards another mode at any of these points."""
        return (where & rises_again(self.values)).any((1, 2))


def scan_lines(fk: FeynmanKac, rows: Steps, centres: np.ndarray, lines: np.ndarray, distances: np.ndarray) -> LineScan:
    """At each row's centre (rows, states) plus the `distances` times each of its lines (rows, lines, states)."""
    return LineScan(*jax.device_get(_along(fk, rows, centres, lines, distances)))


def rises_again(values: np.ndarray) -> np.ndarray:
    """Where log-likelihoods, read outwards from a law along the last axis, have climbed out of a valley."""
    values = np.maximum(values, -1e200)  # lest a stand-in for -inf seem higher than a number below it
    valley = np.where(values < np.maximum.accumulate(values, -1) - 0.5, values, np.inf)
    return values > np.minimum.accumulate(valley, -1) + 1


class _Peaks(NamedTuple):
    """Of each row's likelihood."""

    best: np.ndarray  # its greatest log
    distance: np.ndarray  # of that from the mean, in sds
    far_mode: np.ndarray  # whether it has another mode


def _peaks(problem: Problem, mean: np.ndarray, sd: np.ndarray) -> _Peaks:
    fk, count = problem.fk, len(mean)
    mean = np.nan_to_num(mean, posinf=0)
    sd = np.nan_to_num(sd, posinf=0) * ~fk.space.periodic
    peaks = _Peaks(np.zeros(count), np.zeros(count), np.zeros(count, bool))
    for start in range(0, count, BATCH):
        part = slice(start, start + BATCH)
        centres, units = (np.resize(a[part], (BATCH, fk.dim)) for a in (mean, sd))
        rows = pad(take(problem.table.rows, part), BATCH)
        scan = take(scan_lines(fk, rows, centres, _lines(fk, centres, units), DISTANCES), slice(len(mean[part])))
        peaks.best[part] = scan.tops.max(1)
        peaks.distance[part] = DISTANCES[scan.values.max(1).argmax(1)]
        peaks.far_mode[part] = scan.has_mode(DISTANCES > FAR)
    return peaks


def _lines(fk: FeynmanKac, centres: np.ndarray, sds: np.ndarray) -> np.ndarray:
    """Steps of one sd both ways along the first 16 axes and, if there are several, along the line to the origin."""
    lines = sds[:, None] * np.eye(fk.dim)[:16]
    if fk.dim > 1:
        radial = np.nan_to_num(centres / np.linalg.norm(np.nan_to_num(centres / sds), axis=1, keepdims=True))
        lines = np.concatenate([lines, radial[:, None] * ~fk.space.periodic], 1)
    return np.concatenate([lines, -lines], 1)


@compiled()
def _along(fk: FeynmanKac, rows: Steps, centres: Array, lines: Array, distances: Array) -> tuple[Array, Array]:
    def scan(row: Steps, centre: Array, line: Array) -> tuple[Array, Array]:
        def read(distances: Array) -> Array:
            values = jax.vmap(partial(fk.log_potential, row))(fk.space.clamp(centre + distances[:, None] * line))
            return jnp.where(jnp.isfinite(values), values, -1e300)

        values = read(distances)
        return values, read(distances[values.argmax()] * np.linspace(0.85, 1.18, 128)).max()

    return jax.vmap(jax.vmap(scan, (None, None, 0)))(rows, centres, lines)
