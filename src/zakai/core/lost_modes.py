"""Whether a mode that a grid or particles did not follow, as it was negligible, may have won since.

It can gain only on rows that fit the law badly, and no run shows its loss. So a stretch of such rows calls for the
depth, or the particles, that would have followed it. Where that is dear, there must also be a place for it to be:
another mode of the likelihood far from the law, or the only one where its tails are too long to draw the law there.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import StepInfo
from zakai.core.problem import Problem
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.system import System
from zakai.model.table import Steps, pad
from zakai.numerics.trees import take

REACH = np.append(0, np.geomspace(0.02, 1e7, 127))
"""Sds from the mean at which the likelihood is read, along each axis and towards the origin."""

BATCH = 64


def needed_depth(info: StepInfo, system: System, whole: bool = False) -> float:
    """The most nats by which any stretch of a grid's rows favours unlikely states, beyond what chance explains.

    A rival gains what chance was allowed too, so with `whole` a stretch that chance does not explain counts in full,
    up to fourfold.
    """
    informative = np.isfinite(info.diagnostics.surprise) & (abs(info.loglik) > 1e-3)
    allowance = 1 + (system.dim + len(system.columns)) / 2
    excess = _stretches(np.append(0, info.diagnostics.surprise[informative] - allowance))
    steps = np.arange(len(excess))
    length = steps - np.maximum.accumulate(steps * (excess == 0))
    return float((excess + whole * (excess > 7) * np.minimum(allowance * length, 3 * excess)).max())


def particles_needed(problem: Problem, mean: np.ndarray, sd: np.ndarray, misfit: np.ndarray) -> np.ndarray:
    """The log of the particles that each row calls for. Its surprise is its `misfit` plus its best log-likelihood."""
    if problem.fk.structure.gaussian_observations:
        return np.zeros(len(mean))
    best, distance, other = _survey(problem, mean, sd)
    gain = _stretches(np.maximum(best + misfit, 0) - 1 - (~np.isnan(problem.table.rows.y)).sum(1))
    cost = gain if problem.fk.law_shapes.heavy_states else distance**2 / 2
    unseen = np.where(problem.fk.law_shapes.heavy_observations & (cost < gain + 5), np.minimum(gain, cost) + 3, 0)
    return np.maximum(other * (gain - 3), unseen)


def far_modes(problem: Problem, mean: np.ndarray, sd: np.ndarray) -> bool:
    """Whether some row's likelihood has another mode, far from the law."""
    return not problem.fk.structure.gaussian_observations and bool(_survey(problem, mean, sd)[2].any())


def rises_again(values: np.ndarray) -> np.ndarray:
    """Where log-likelihoods, read outwards from a law along the last axis, have climbed out of a valley."""
    values = np.maximum(values, -1e200)  # lest a stand-in for -inf seem higher than a number below it
    valley = np.where(values < np.maximum.accumulate(values, -1) - 0.5, values, np.inf)
    return values > np.minimum.accumulate(valley, -1) + 1


def along(problem: Problem, rows: Steps, centres: np.ndarray, lines: np.ndarray, reach: np.ndarray) -> Any:
    """Each row's log-likelihood at its centre plus `reach` times each of its lines, and the top of each line."""
    return jax.device_get(_along(problem.fk, rows, centres, lines, reach))


def _stretches(terms: np.ndarray) -> np.ndarray:
    """At each term, the greatest sum of any stretch that ends there, or 0."""
    total = np.cumsum(terms)
    return total - np.minimum.accumulate(np.minimum(total, 0))


def _survey(problem: Problem, mean: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row: its best log-likelihood, how many sds away that is, and whether it has another mode."""
    rows, space, dim = problem.table.rows, problem.fk.space, problem.fk.dim
    mean, sd = np.nan_to_num(mean, posinf=0), np.nan_to_num(sd, posinf=0) * ~space.periodic
    best, distance, other = np.zeros(len(mean)), np.zeros(len(mean)), np.zeros(len(mean), bool)
    for start in range(0, len(mean), BATCH):
        part = slice(start, start + BATCH)
        centre, unit = (np.resize(a[part], (BATCH, dim)) for a in (mean, sd))
        radial = np.nan_to_num(centre / np.linalg.norm(np.nan_to_num(centre / unit), axis=1, keepdims=True))
        lines = np.concatenate([unit[:, None] * np.eye(dim)[:16], radial[:, None][:, : dim - 1] * ~space.periodic], 1)
        found = along(problem, pad(take(rows, part), BATCH), centre, np.concatenate([lines, -lines], 1), REACH)
        values, tops = take(found, slice(len(mean[part])))
        other[part] = ((REACH > 6) & rises_again(values)).any((1, 2))
        best[part], distance[part] = tops.max(1), REACH[values.max(1).argmax(1)]
    return best, distance, other


@compiled()
def _along(fk: FeynmanKac, rows: Steps, centres: Array, lines: Array, reach: Array) -> Any:
    def scan(row: Steps, centre: Array, line: Array) -> tuple[Array, Array]:
        def read(reach: Any) -> Array:
            values = jax.vmap(partial(fk.log_potential, row))(fk.space.clamp(centre + reach[:, None] * line))
            return jnp.where(jnp.isfinite(values), values, -1e300)

        values = read(reach)
        return values, read(reach[values.argmax()] * np.linspace(0.85, 1.18, 128)).max()

    return jax.vmap(jax.vmap(scan, (None, None, 0)))(rows, centres, lines)
