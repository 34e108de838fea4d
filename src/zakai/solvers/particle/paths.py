"""Whole paths from a particle smoother: the ancestors of particles drawn at the end of each series."""

from dataclasses import replace
from typing import Any

import numpy as np

from zakai.core.laws import RunLaws

MOST_RUNS = 24


def draw_ancestors(laws: RunLaws, count: int, rng: np.random.Generator) -> np.ndarray:
    """Paths × rows × states. A run gives about as many as it has distinct ones, and fresh runs give the rest."""
    found, left = [], count
    while left:
        kernel: Any = laws.run.kernel
        run = replace(laws.run, kernel=replace(kernel, seed=rng.integers(2**32, dtype=np.uint32)))
        ends, path, distinct = np.append(run.rows.starts_series[1:], True), [], left
        for steps, _, _, _, snapshots in run.chunks(laws.params, snapshots=True):
            for k in range(steps.stop - steps.start - 1, -1, -1):
                if ends[steps.start + k]:
                    picked = rng.choice(kernel.count, left, p=snapshots.weights[k] / snapshots.weights[k].sum())
                if run.rows.is_row[steps.start + k]:
                    path.append(snapshots.x[k][:, picked].T)
                distinct, picked = min(distinct, len(np.unique(picked))), snapshots.parents[k][picked]
        kept = left if 2 * distinct >= left else min(max(distinct, -(-count // MOST_RUNS)), left)
        found.append(np.stack(path[::-1], 1)[:kept])
        left -= kept
    return np.concatenate(found)
