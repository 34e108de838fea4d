"""A grid's law as weighted points that lie much closer than its nodes, for integrands as sharp as a step."""

from typing import Any

import numpy as np

from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms, Joint

SCORES = np.linspace(-7, 7, 2048)
"""One state is read at its quantiles at these normal scores."""

COUNT = 8191
GENERATORS = {2: (1, 3457), 3: (1, 3457, 2970)}
"""Several states are read at the points k · generator / COUNT, modulo 1: a lattice rule, whose points all differ along
every axis."""


def fine_points(law: Any, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Points (n, states) and weights. Their number is the same for every law of one run."""
    if isinstance(law, Atoms):
        return law.nodes.reshape(-1, dim), law.weights
    if isinstance(law, Joint):
        return _on_lattice(law)
    return _on_line(law)


def _on_line(law: Law) -> tuple[np.ndarray, np.ndarray]:
    from scipy.special import ndtr

    return np.reshape(law.quantile(ndtr(SCORES)), (-1, 1)), np.exp(-(SCORES**2) / 2)


def _on_lattice(law: Joint) -> tuple[np.ndarray, np.ndarray]:
    """Positions and weights are smooth functions of a node's indices, so both can be interpolated."""
    from scipy.ndimage import map_coordinates

    weights, x = law.weights.reshape(law.lattice), law.nodes.T.reshape(-1, *law.lattice)
    box = tuple(slice(held.min(), held.max() + 1) for held in np.nonzero(weights > 1e-7 * weights.max()))
    unit = (np.outer(GENERATORS[len(box)], np.arange(COUNT)) % COUNT + 0.5) / COUNT
    places = unit * (np.array(weights[box].shape) - 1)[:, None]
    *states, weights = (map_coordinates(values[box], places, order=5, mode="nearest") for values in (*x, weights))
    return np.clip(np.stack(states, 1), law.space.low, law.space.high), np.maximum(weights, 0)
