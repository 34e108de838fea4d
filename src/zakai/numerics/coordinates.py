"""Coordinates without bounds: the log of the distance from one bound, the log odds between two, or the number itself.

A bound is an infinite coordinate.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from zakai.numerics.precision import namespace


@dataclass(frozen=True)
class Coordinates:
    """Between numbers x within [low, high] and coordinates u, along the last axis. Both grow together."""

    low: np.ndarray
    high: np.ndarray

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.low) | np.isfinite(self.high)

    def of(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            above, below = (np.log(np.where(np.isfinite(d), d, 1)) for d in (x - self.low, self.high - x))
        return np.where(self.bounded, above - below, x)

    def start(self, x: np.ndarray) -> np.ndarray:
        """`of`, but a little inside for a number that lies on its bound."""
        return np.nan_to_num(self.of(x), neginf=-4.0, posinf=4.0)

    def numbers(self, u: Any) -> Any:
        xp = namespace(u)
        with np.errstate(over="ignore"):
            return xp.stack([_number(xp, u[..., i], *ends) for i, ends in enumerate(self._ends)], -1)

    def log_slopes(self, u: Any) -> Any:
        """log dx/du."""
        xp = namespace(u)
        return xp.stack([_log_slope(xp, u[..., i], *ends) for i, ends in enumerate(self._ends)], -1)

    @property
    def _ends(self) -> list[tuple[float, float]]:
        return list(zip(self.low, self.high, strict=True))


def _number(xp: Any, u: Any, low: float, high: float) -> Any:
    if np.isfinite(high - low):
        # Measured from the nearer bound, which no rounding can then overstep.
        distance = (high - low) * xp.exp(-xp.logaddexp(0, xp.where(u < 0, -u, u)))
        return xp.where(u < 0, low + distance, high - distance)
    return low + xp.exp(u) if np.isfinite(low) else high - xp.exp(-u) if np.isfinite(high) else u


def _log_slope(xp: Any, u: Any, low: float, high: float) -> Any:
    if np.isfinite(high - low):
        return np.log(high - low) - xp.logaddexp(0, u) - xp.logaddexp(0, -u)
    return u if np.isfinite(low) else -u if np.isfinite(high) else xp.zeros_like(u)
