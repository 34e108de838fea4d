"""Whole paths given all rows, from the Kalman smoother: each step's law given the last has a closed form."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from zakai.core.laws import RunLaws
from zakai.model.cache import compiled
from zakai.model.table import Steps, pad
from zakai.numerics.trees import take
from zakai.solvers.kalman.kernel import KalmanFilter

BATCH = 64
"""Steps in a call."""


def draw_forwards(laws: RunLaws, count: int, rng: np.random.Generator) -> np.ndarray:
    rows, found, x = laws.run.rows, [], np.zeros((count, laws.run.kernel.fk.dim))
    for steps, kernel, _, snapshots, _ in laws.run.in_order(laws.params):
        for start in range(steps.start, steps.stop, BATCH):
            part = take(rows, slice(start, min(start + BATCH, steps.stop)))
            held = take(snapshots, start - steps.start + np.minimum(np.arange(BATCH), len(part.t) - 1))
            noise = rng.standard_normal((BATCH, *x.shape))
            x, states = _bridges(kernel, held, pad(part, BATCH), x, noise)
            found.append(np.asarray(states)[: len(part.t)][part.is_row])
    return np.concatenate(found).swapaxes(0, 1)


@compiled()
def _bridges(kernel: KalmanFilter, snapshots: Any, rows: Steps, x: Array, noise: Array) -> tuple[Array, Array]:
    bridge = jax.vmap(kernel.bridge, (None, None, 0, 0))
    return lax.scan(lambda x, step: bridge(step[0], step[1], x, step[2])[::-1], x, (snapshots, rows, noise))
