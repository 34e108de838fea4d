"""Whole paths from a particle smoother: the ancestors of particles drawn at the end of each series."""

from dataclasses import replace

import numpy as np

from zakai.core.laws import RunLaws
from zakai.solvers.particle.kernel import ParticleFilter

MOST_RUNS = 24
"""Each run gives at least its share of the paths, however few of them are distinct, which bounds the time."""


def draw_ancestors(laws: RunLaws, count: int, rng: np.random.Generator) -> np.ndarray:
    """(paths, rows, states). A run gives about as many as it has distinct ones, and fresh runs give the rest."""
    found, left = [], count
    while left:
        paths, distinct = _from_fresh_run(laws, left, rng)
        least = -(-count // MOST_RUNS)
        kept = left if 2 * distinct >= left else min(max(distinct, least), left)
        found.append(paths[:kept])
        left -= kept
    return np.concatenate(found)


def _from_fresh_run(laws: RunLaws, count: int, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """So many paths, and how many of them are distinct at the step where fewest are."""
    kernel = laws.run.kernel
    assert isinstance(kernel, ParticleFilter)
    run = replace(laws.run, kernel=replace(kernel, seed=rng.integers(2**32, dtype=np.uint32)))
    ends_series = np.append(run.rows.starts_series[1:], True)
    backwards, distinct = [], count
    for chunk in run.chunks(laws.params, snapshots=True):
        snapshots = chunk.snapshots
        for step in reversed(range(chunk.steps.start, chunk.steps.stop)):
            k = step - chunk.steps.start
            if ends_series[step]:
                picked = rng.choice(kernel.count, count, p=snapshots.weights[k] / snapshots.weights[k].sum())
            if run.rows.is_row[step]:
                backwards.append(snapshots.x[k][:, picked].T)
            distinct = min(distinct, len(np.unique(picked)))
            picked = snapshots.ancestors[k][picked]
    return np.stack(backwards[::-1], 1), distinct
