"""Whole paths given all rows, by forward filtering and backward sampling (Carter and Kohn, 1994)."""

from typing import Any

import numpy as np

from zakai.core.laws import RunLaws


def draw_backwards(laws: RunLaws, count: int, rng: np.random.Generator) -> np.ndarray:
    """A Gaussian smoother's paths, from the last row to the first, as departures from its means."""
    kernel: Any = laws.run.kernel
    found, departure = [], np.zeros((count, kernel.fk.dim))
    for steps, _, _, snapshots, _ in laws.run.chunks(laws.params, snapshots=True):
        spreads = np.sqrt(snapshots.rest.D)[..., None] * snapshots.rest.T
        if steps.stop == len(laws.run.rows.t):
            spreads[-1] = np.sqrt(snapshots.P.D[-1])[:, None] * snapshots.P.T[-1]
        for k, real in reversed(list(enumerate(laws.run.rows.is_row[steps]))):
            departure = departure @ snapshots.gain[k].T + rng.standard_normal(departure.shape) @ spreads[k]
            if real:
                found.append(snapshots.mean[k] + departure)
    space = kernel.motion.space
    return space.wrap(np.clip(np.stack(found[::-1], 1), space.low, space.high))
