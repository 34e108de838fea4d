"""Coordinates without bounds: the log of the distance from one bound, the log odds between two, or the number itself.

A bound is an infinite coordinate.
"""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from zakai.numerics.precision import namespace
from zakai.numerics.trees import Numbers

OFF_BOUND = 4.0
"""No gradient leads away from a bound, so a search that is to start on one starts at this coordinate, or minus it."""


@dataclass(frozen=True)
class Coordinates:
    """Between numbers x within [low, high] and coordinates u, both (..., n). Each u grows with its x."""

    low: np.ndarray  # (n,)
    high: np.ndarray  # (n,)

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.low) | np.isfinite(self.high)

    def unconstrain(self, x: np.ndarray) -> np.ndarray:
        """From x to u."""
        with np.errstate(divide="ignore"):
            above, below = (np.log(np.where(np.isfinite(d), d, 1)) for d in (x - self.low, self.high - x))
        return np.where(self.bounded, above - below, x)

    def start(self, x: np.ndarray) -> np.ndarray:
        """`unconstrain`, but a little inside for a number that lies on its bound."""
        return off_bounds(self.unconstrain(x))

    def constrain(self, u: Numbers) -> Numbers:
        """From u to x. It can be traced."""
        xp = namespace(u)
        with np.errstate(over="ignore"):
            return xp.stack([_constrain(xp, u[..., i], *ends) for i, ends in enumerate(self.ranges)], -1)

    def log_jacobian(self, u: Numbers) -> Numbers:
        """log dx/du for each coordinate. It can be traced."""
        xp = namespace(u)
        return xp.stack([_log_derivative(xp, u[..., i], *ends) for i, ends in enumerate(self.ranges)], -1)

    def bound(self, i: int, side: int) -> float:
        """Number i's lower bound for the side -1, and its upper one for 1."""
        return self.low[i] if side < 0 else self.high[i]

    @property
    def ranges(self) -> list[tuple[float, float]]:
        return list(zip(self.low, self.high, strict=True))


def off_bounds(u: np.ndarray) -> np.ndarray:
    """The coordinates, with any that is on a bound moved a little inside."""
    return np.nan_to_num(u, neginf=-OFF_BOUND, posinf=OFF_BOUND)


def _constrain(xp: ModuleType, u: Numbers, low: float, high: float) -> Numbers:
    if np.isfinite(high - low):
        # Measured from the nearer bound, which no rounding can then overstep.
        distance = (high - low) * xp.exp(-xp.logaddexp(0, xp.where(u < 0, -u, u)))
        return xp.where(u < 0, low + distance, high - distance)
    if np.isfinite(low):
        return low + xp.exp(u)
    if np.isfinite(high):
        return high - xp.exp(-u)
    return u


def _log_derivative(xp: ModuleType, u: Numbers, low: float, high: float) -> Numbers:
    if np.isfinite(high - low):
        return np.log(high - low) - xp.logaddexp(0, u) - xp.logaddexp(0, -u)
    if np.isfinite(low):
        return u
    if np.isfinite(high):
        return -u
    return xp.zeros_like(u)
