"""The Gaussian model whose curvatures are the proven lower bounds. The real filter forgets at least as fast.

Its rate is the growth of u'' = ω² u, where each row adds J u to u' (see docs/stability.md). All is done with the
ratio m = u'/u and with log u, which do not overflow.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from zakai.model.table import Steps


class Transfer(NamedTuple):
    potential: float  # ω²
    drift: float  # the least curvature of -log φ
    stretch: tuple[float, float] | None = None  # of a chain: the least and greatest singular values of its slope

    def continuous_rate(self) -> float | None:
        """With no discrete readings."""
        return self.potential**0.5 if self.potential > 0 and self.potential**0.5 + self.drift > 0 else None

    def steps(self, rows: Steps, J: Any) -> np.ndarray:
        """For each row, (a, b, c, d, s): (u, u') becomes eˢ (a u + b u', c u + d u'). NaN where u may pass zero."""
        gap, one = rows.dt, np.ones(len(rows.dt))
        if self.stretch:
            least, most = np.maximum(self.stretch, (0, 1e-150))
            # The pair is (u, u') for the law of the state before this step.
            moves = ~rows.starts_series | (gap > 0)
            a, b, c, d = (np.where(moves, *pair) for pair in ((least**2, 1), (1, 0), (0, 0), (1, 1)))
            scale = -np.log(most) * moves
        elif self.potential > 0:
            turn = self.potential**0.5 * gap
            a = d = one
            b, scale = np.tanh(turn) / self.potential**0.5, np.logaddexp(turn, -turn) - math.log(2)
            c = self.potential * b
        else:
            turn = (-self.potential) ** 0.5 * gap
            a = d = np.where(turn < np.pi, np.cos(turn), np.nan)
            b, scale = gap * np.sinc(turn / np.pi), 0 * one
            c = self.potential * b
        return np.stack([a, b, c + J * a, d + J * b, scale], 1)


def _spans(rows: Steps) -> list[np.ndarray]:
    return np.split(np.arange(len(rows.t)), np.flatnonzero(rows.starts_series)[1:])


def _follow(steps: np.ndarray, u: float, slope: float) -> Iterator[tuple[float, float, float]]:
    """After each step, (u, u') scaled to unit size, and the log of that scale. It is NaN once u has passed zero."""
    log = 0.0
    for a, b, c, d, scale in steps.tolist():
        u, slope = a * u + b * slope, c * u + d * slope
        size = abs(u) + abs(slope) if u >= 0 and (u or slope > 0) else math.nan
        u, slope, log = u / size, slope / size, log + scale + math.log(size)
        yield u, slope, log


def contraction(transfer: Transfer, rows: Steps, J: np.ndarray) -> np.ndarray:
    """At each row, 1 / (u' + drift · u) for u(0) = 0 and u'(0) = 1; infinite where that is not positive."""
    steps = transfer.steps(rows, J)
    u, slope, log = np.array([found for span in _spans(rows) for found in _follow(steps[span], 0.0, 1.0)]).T
    growth = slope + transfer.drift * u
    return np.where(growth > 0, np.exp(-log) / growth, np.inf)


def steady_rate(transfer: Transfer, rows: Steps, J: np.ndarray) -> float | None:
    """The rate if a series' pattern of gaps and readings went on repeating: the least over the series."""
    steps, rates = transfer.steps(rows, J), []
    for span in (span[1:] for span in _spans(rows)):
        if (duration := rows.dt[span].sum()) > 0:
            rates.append(_growth(steps[span], transfer.drift) / duration)
    return float(min(rates)) if rates and np.min(rates) > 0 else None


def _growth(steps: np.ndarray, drift: float) -> float:
    """Over one cycle, along the solution that grows fastest. It must keep u and u' + drift · u positive."""
    a, b, c, d = 1.0, 0.0, 0.0, 1.0
    for p, q, r, s, _ in steps.tolist():
        a, b, c, d = p * a + q * c, p * b + q * d, r * a + s * c, r * b + s * d
        size = max(abs(a), abs(b), abs(c), abs(d), 1e-300)
        a, b, c, d = a / size, b / size, c / size, d / size
    # The larger root of the cycle's fixed point, m = (c + d m) / (a + b m).
    square = (d - a) ** 2 + 4 * b * c
    if not (square > 0 and b > 0):
        return math.nan
    m = (d - a + square**0.5) / (2 * b) if d > a else 2 * c / (a - d + square**0.5)
    u, slope, log = np.array(list(_follow(steps, 1.0, m))).T
    growth = log[-1] + np.log(u[-1])
    ends = slope + drift * u
    return (
        float(growth) if growth > 1e-12 * len(steps) and ((ends > 0) | (drift == 0) & (ends == 0)).all() else math.nan
    )
