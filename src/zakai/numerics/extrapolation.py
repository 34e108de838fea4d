"""Richardson's extrapolation: results from ever shorter steps, taken to a step of zero."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

T = TypeVar("T")

LEVELS = (1, 2, 3, 4, *(k * 2**j for j in range(1, 14) for k in (3, 4)))
"""Pieces into which a step is cut."""

WINDOW = 4
"""The most levels in one extrapolation."""

CAUTION = 3.0
"""The error is taken as so many times the change that the coarsest level made."""

SLOW_CAUTION = 1.25
"""And as so many times the sum of the changes that are yet to come, if those fall slowly."""


def to_zero(pieces: ArrayLike, power: float, first: float | None = None) -> np.ndarray:
    """The weights that give the limit of results with so many pieces, if their error is a series in the step.

    Its exponents rise by `power` from the `first`, which by default is `power` too.
    """
    shares = np.divide(pieces, np.max(pieces))
    steps = shares**-power
    # A divided difference cancels any polynomial of lower degree.
    weights = shares ** (first or power) / (steps[:, None] - steps + np.eye(len(steps))).prod(1)
    return weights / weights.sum()


def richardson(pieces: list[int], power: float, first: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """`to_zero` for levels from the finest down, and the weights that give its error: what the coarsest changed."""
    value = to_zero(pieces, power, first)
    return value, CAUTION * (value - np.append(to_zero(pieces[:-1], power, first) if len(pieces) > 1 else [], 0))


def slow_check(pieces: list[int], power: float) -> np.ndarray:
    """Weights that give the error of the limit of the first `WINDOW` levels, if it is no series in this power.

    At a kink or a jump the error may fall as slowly as the root of the step. So the change that the finest level made
    to the limit counts as one term of a sum that converges that slowly. It takes two to `WINDOW` + 1 levels.
    """
    now, before = to_zero(pieces[:WINDOW], power), to_zero(pieces[1:], power)
    change = np.pad(now, (0, len(pieces) - len(now))) - np.append(0, before)
    return SLOW_CAUTION / (np.sqrt(pieces[0] / pieces[1]) - 1) * change


def weighted_sum(weights: ArrayLike, results: Sequence[T]) -> T:
    """Σ weight × result for like trees of arrays, and weights that sum to one or to zero.

    It works from differences, so that a large common part adds no rounding. What is not finite in the first stays so.
    """
    factors = np.asarray(weights)

    def total(base: np.ndarray, *others: np.ndarray) -> np.ndarray:
        change = sum(weight * (other - base) for weight, other in zip(factors[1:], others, strict=True))
        return np.where(np.isfinite(base), round(factors.sum()) * base + change, base)

    with np.errstate(invalid="ignore"):
        return jax.tree.map(total, *results)
