"""Whole paths given all rows, by forward filtering and backward sampling (Carter and Kohn, 1994)."""

import numpy as np

from zakai.core.laws import RunLaws


def draw_backwards(laws: RunLaws, count: int, rng: np.random.Generator) -> np.ndarray:
    """So many paths (paths, rows, states) of a Gaussian smoother, drawn last row first as departures from its means."""
    fk, steps = laws.run.kernel.fk, laws.run.rows
    found = []
    departure = np.zeros((count, fk.dim))
    for span, _, _, snapshots, _ in laws.run.chunks(laws.params, snapshots=True):
        sqrts = np.sqrt(snapshots.noise.D)[..., None] * snapshots.noise.T
        if span.stop == len(steps.t):
            sqrts[-1] = np.sqrt(snapshots.P.D[-1])[:, None] * snapshots.P.T[-1]
        for k, is_row in reversed(list(enumerate(steps.is_row[span]))):
            departure = departure @ snapshots.gain[k].T + rng.standard_normal(departure.shape) @ sqrts[k]
            if is_row:
                found.append(snapshots.mean[k] + departure)
    return np.asarray(fk.space.wrap(np.clip(np.stack(found[::-1], 1), fk.space.low, fk.space.high)))
