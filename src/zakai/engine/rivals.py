"""Whether a mode that was dropped as negligible may have won since.

It can gain only on rows that fit the law badly. If a stretch of them gives away more than the law was kept to, and the
likelihood of one has another mode far from the law, no refinement would show the loss.
"""

from functools import partial

import jax
import numpy as np
from jax import Array

from zakai.engine.plan import Problem
from zakai.engine.sweep import pad, take
from zakai.methods.grid.common import likelihood_at
from zakai.model.system import System, Values
from zakai.model.table import Rows

REACH = np.append(0, np.geomspace(0.2, 1e7, 127))
"""Sds from the mean at which the likelihood is read, along each axis and towards the origin."""

BATCH = 64


def rival(problem: Problem, mean: np.ndarray, sd: np.ndarray, misfit: np.ndarray, depth: float) -> int | None:
    """The row at which that may have happened. A row's surprise is its `misfit` plus its greatest log-likelihood."""
    rows, region, dim = problem.table.rows, problem.region, problem.system.dim
    if problem.structure.gaussian_observations:
        return None
    mean, sd = np.nan_to_num(mean, posinf=0), np.nan_to_num(sd, posinf=0) * ~region.circles
    best, other = np.zeros(len(mean)), np.zeros(len(mean), bool)
    for start in range(0, len(mean), BATCH):
        part = slice(start, start + BATCH)
        centre, unit = (np.resize(a[part], (BATCH, dim)) for a in (mean, sd))
        radial = np.nan_to_num(centre / np.linalg.norm(np.nan_to_num(centre / unit), axis=1, keepdims=True))
        lines = np.concatenate([unit[:, None] * np.eye(dim)[:16], radial[:, None] * ~region.circles], 1)
        x = centre[:, None, None] + np.concatenate([lines, -lines], 1)[:, :, None] * REACH[:, None]
        x = np.clip(x, region.low, region.high)
        values = _likelihoods(problem.system, problem.params, pad(take(rows, part), BATCH), x)[: len(mean[part])]
        values = np.nan_to_num(values, nan=-1e300, posinf=-1e300, neginf=-1e300)
        # The deepest valley so far on the way out from the law, and then a rise from it.
        valley = np.where(values < np.maximum.accumulate(values, -1) - 0.5, values, np.inf)
        other[part] = ((REACH > 6) & (values > np.minimum.accumulate(valley, -1) + 1)).any((1, 2))
        best[part] = values[..., REACH < 30].max((1, 2))
    excess = np.cumsum(np.maximum(best + misfit, 0) - 1 - (~np.isnan(rows.y)).sum(1))
    suspect = other & (excess - np.minimum.accumulate(np.minimum(excess, 0)) > depth)
    return int(suspect.argmax()) if suspect.any() else None


@partial(jax.jit, static_argnums=0)
def _likelihoods(system: System, params: Values, rows: Rows, x: Array) -> Array:
    return jax.vmap(lambda row, x: jax.vmap(jax.vmap(likelihood_at(system, params, row)))(x))(rows, x)
