"""Richardson's extrapolation: results from ever shorter steps, taken to a step of zero."""

import numpy as np

LEVELS = (1, 2, 3, 4, *(k * 2**j for j in range(1, 14) for k in (3, 4)))
"""Pieces into which a step is cut."""

WINDOW = 4
"""The most levels in one extrapolation."""

CAUTION = 3.0


def to_zero(steps: np.ndarray) -> np.ndarray:
    """The weights that give a polynomial's value at 0 from its values at the steps."""
    return np.array([np.prod([b / (b - a) for b in steps if b != a]) for a in steps])


def richardson(pieces: list[int], power: int) -> tuple[np.ndarray, np.ndarray]:
    """For results at these levels, finest first, whose error is a series in the step to this power.

    Returns the weights that give their limit, and those that give its error: what the coarsest of them changed.
    """
    steps = 1 / np.array(pieces) ** power
    value = to_zero(steps)
    return value, CAUTION * (value - np.append(to_zero(steps[:-1]), 0))
