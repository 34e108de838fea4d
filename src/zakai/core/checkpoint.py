"""A law in a form that owes nothing to a method, so that another resolution or release can go on from it."""

import numpy as np

from zakai.numerics.trees import Numbers

Checkpoint = dict[str, Numbers]
"""A Gaussian has `mean`, `axes` and `variances`, with covariance axesᵀ diag(variances) axes.

Any other law has nodes `x` of shape (..., states), in the order of a lattice if they form one, with masses
`factors` · exp(`logs`) of either sign. If it has a number of `patches`, the first axis runs over their lattices.
"""


def on_nodes(x: np.ndarray, factors: Numbers, logs: Numbers = 0.0) -> Checkpoint:
    """The law that gives masses factors · exp(logs) to the nodes x, (..., states)."""
    ones = np.ones(x.shape[:-1])
    return {"x": x, "factors": factors * ones, "logs": logs * ones}


def weighted(checkpoint: Checkpoint) -> tuple[np.ndarray, np.ndarray]:
    """The nodes (n, states) of a law that has them, and weights (n,) that sum to one."""
    weights = (checkpoint["factors"] * np.exp(checkpoint["logs"] - checkpoint["logs"].max())).ravel()
    return checkpoint["x"].reshape(len(weights), -1), weights / weights.sum()


def resampled(weights: np.ndarray, count: int) -> np.ndarray:
    """The indices of a systematic sample. Copies lie side by side, so its blocks still show the old sample's noise."""
    below = np.cumsum(np.maximum(weights, 0))
    return np.searchsorted(below, (np.arange(count) + 0.5) / count * below[-1])
