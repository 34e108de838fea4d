"""Arrays of intervals, rounded outwards (Moore, 1966). An end may be infinite. What is undefined is the whole line.

Every result is widened by 64 units in the last place, far more than the error of NumPy's elementary functions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

PAD, TINY = 2.0**-46, 1e-300
"""The relative widening, and the absolute one that covers underflow."""


@dataclass(frozen=True)
class Interval:
    """The ends are numbers, or NumPy arrays that broadcast together. `&` is the intersection."""

    low: Any
    high: Any

    @classmethod
    def around(cls, low: Any, high: Any, tiny: Any = 0.0) -> "Interval":
        """From ends that were rounded to nearest, and by up to `tiny` if they underflowed."""
        low, high = np.minimum(low, 1e308), np.maximum(high, -1e308)
        return cls(np.fmax(low - PAD * abs(low) - tiny, -np.inf), np.fmin(high + PAD * abs(high) + tiny, np.inf))

    @property
    def size(self) -> Any:
        """The greatest absolute value."""
        return np.maximum(-self.low, self.high)

    def __abs__(self) -> "Interval":
        return Interval(np.maximum(np.maximum(self.low, -self.high), 0), self.size)

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __and__(self, other: "Interval") -> "Interval":
        return Interval(np.maximum(self.low, other.low), np.minimum(self.high, other.high))

    def __add__(self, other: "Interval") -> "Interval":
        return Interval.around(self.low + other.low, self.high + other.high)

    def __mul__(self, other: "Interval") -> "Interval":
        if isinstance(self.low, float) and (self.low > 0 or self.high < 0) and self.size < np.inf:  # a constant
            if self.high < 0:
                return -self * -other
            low, high = other.low, other.high
            tiny = TINY * (low < 0), TINY * (high > 0)
            low, high = np.minimum(self.low * low, self.high * low), np.maximum(self.low * high, self.high * high)
            return Interval.around(low - tiny[0], high + tiny[1])
        # An infinite end is never reached, so zero times it is zero, and `fmin` and `fmax` may skip that NaN.
        a, b, c, d = (x * y for x in (self.low, self.high) for y in (other.low, other.high))
        found = Interval.around(np.fmin(np.fmin(a, b), np.fmin(c, d)), np.fmax(np.fmax(a, b), np.fmax(c, d)), TINY)
        up, down, rising, falling = self.high > 0, self.low < 0, other.high > 0, other.low < 0
        return Interval(
            np.where(up & falling | down & rising, found.low, np.maximum(found.low, 0)),
            np.where(up & rising | down & falling, found.high, np.minimum(found.high, 0)),
        )

    def __pow__(self, exponent: Any) -> "Interval":
        if exponent == 1:
            return self
        power = float(exponent)
        base = abs(self) if exponent % 2 == 0 else self
        a, b = np.power(base.low + 0.0, power), np.power(base.high + 0.0, power)
        found = Interval.around(np.minimum(a, b), np.maximum(a, b), TINY)
        if exponent % 1:  # rounding the exponent moves the result by up to 745 ulps
            found = found * Interval(1 - 1e-12, 1 + 1e-12)
        defined = (base.low >= 0) | (power > 0) | (base.high < 0)
        return found.where(defined, WHOLE) & Interval(np.where(base.low >= 0, 0.0, -np.inf), np.inf)

    def where(self, keep: Any, other: "Interval") -> "Interval":
        """This one where `keep`, and the other elsewhere."""
        return Interval(np.where(keep, self.low, other.low), np.where(keep, self.high, other.high))

    def rising(self, f: Callable[[Any], Any], low: float = -np.inf, high: float = np.inf) -> "Interval":
        """Under an increasing function with this range."""
        return Interval.around(f(self.low), f(self.high), TINY) & Interval(low, high)


WHOLE = Interval(-np.inf, np.inf)


def _wave(x: Interval, f: Callable[[Any], Any], crest: float) -> Interval:
    """The sine or the cosine, which is 1 at `crest`."""

    def reaches(at: float) -> Any:
        turns = Interval.around((x.low - at) / (2 * np.pi), (x.high - at) / (2 * np.pi), PAD)
        return np.floor(turns.high) >= turns.low

    a, b = f(x.low), f(x.high)
    found = Interval.around(np.minimum(a, b), np.maximum(a, b), PAD) & Interval(-1, 1)
    return Interval(np.where(reaches(crest + np.pi), -1, found.low), np.where(reaches(crest), 1, found.high))


FUNCTIONS: dict[str, Callable[[Interval], Interval]] = {
    "abs": abs,
    "atan": lambda x: x.rising(np.arctan),
    "cos": lambda x: _wave(x, np.cos, 0.0),
    "erf": lambda x: x.rising(np.vectorize(math.erf, otypes=[float]), -1, 1),
    "exp": lambda x: x.rising(np.exp, 0),
    "log": lambda x: x.rising(np.log).where(x.low >= 0, WHOLE),
    "sech2": lambda x: (-abs(x)).rising(lambda u: np.cosh(u) ** -2.0, 0, 1),
    "sin": lambda x: _wave(x, np.sin, np.pi / 2),
    "softplus": lambda x: x.rising(lambda u: np.logaddexp(u, 0), 0),
    "sum": lambda x: x,
    "tanh": lambda x: x.rising(np.tanh, -1, 1),
}
