"""Richardson's extrapolation: results from ever shorter steps, taken to a step of zero."""

from typing import Any

import numpy as np

LEVELS = (1, 2, 3, 4, *(k * 2**j for j in range(1, 14) for k in (3, 4)))
"""Pieces into which a step is cut."""

WINDOW = 4
"""The most levels in one extrapolation."""

CAUTION = 3.0


def to_zero(pieces: Any, power: float, first: float | None = None) -> np.ndarray:
    """The weights that give the limit of results with so many pieces, if their error is a series in the step.

    Its exponents rise by `power` from the `first`, which by default is `power` too.
    """
    pieces = np.divide(pieces, np.max(pieces))
    steps = pieces**-power
    # A divided difference cancels any polynomial of lower degree.
    weights = pieces ** (first or power) / (steps[:, None] - steps + np.eye(len(steps))).prod(1)
    return weights / weights.sum()


def richardson(pieces: list[int], power: float, first: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """`to_zero` for levels from the finest down, and the weights that give its error: what the coarsest changed."""
    value = to_zero(pieces, power, first)
    return value, CAUTION * (value - np.append(to_zero(pieces[:-1], power, first) if len(pieces) > 1 else [], 0))
