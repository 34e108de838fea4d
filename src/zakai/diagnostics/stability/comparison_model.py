"""The Gaussian model whose curvatures are the proven lower bounds. The real filter forgets at least as fast.

Its rate is the growth of u'' = ω² u, where each row adds J u to u' (see docs/stability.md). The pair (u, u') is kept at
unit size, with the log of its scale beside it, so that nothing overflows. Each J is (rows,).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zakai.model.table import Steps
from zakai.numerics.proofs.algebra import Unprovable


class ComparisonModel(NamedTuple):
    """Lower bounds on the curvatures of `curvature.py`."""

    potential: float  # ω² = κ²/2, of V and the continuous observations
    terminal: float  # of -U = -log φ, which acts at the path's end
    singular_values: tuple[float, float] | None = None  # in their place for a chain: the least and greatest of A

    def require_finite(self) -> None:
        if self.terminal == -math.inf:
            raise Unprovable("A.1 fails: no bound could be proven on how fast the drift pushes states apart")
        if self.potential == -math.inf:
            raise Unprovable("A.2 fails: no lower bound could be proven on the Hessian of W")

    def continuous_rate(self) -> float | None:
        """The rate with no discrete observations, if there is one."""
        return self.potential**0.5 if self.potential > 0 and self.potential**0.5 + self.terminal > 0 else None

    def steady_rate(self, rows: Steps, J: np.ndarray) -> float | None:
        """The rate if a series' pattern of gaps and observations went on repeating: the least over the series."""
        matrices = self._transfer_matrices(rows, J)
        rates = []
        for series in _series(rows):
            cycle = series[1:]
            duration = rows.dt[cycle].sum()
            if duration > 0:
                rates.append(_growth(matrices[cycle], self.terminal) / duration)
        return float(min(rates)) if rates and np.min(rates) > 0 else None

    def contraction(self, rows: Steps, J: np.ndarray) -> np.ndarray:
        """(rows,) 1 / (u' + terminal · u) for u(0) = 0 and u'(0) = 1; infinite where that is not positive."""
        matrices = self._transfer_matrices(rows, J)
        u, du, log_scale = np.array([found for own in _series(rows) for found in _iterate(matrices[own], 0.0, 1.0)]).T
        growth = du + self.terminal * u
        return np.where(growth > 0, np.exp(-log_scale) / growth, np.inf)

    def _transfer_matrices(self, rows: Steps, J: np.ndarray) -> np.ndarray:
        """(rows, 5): each (a, b, c, d, s) takes (u, u') to eˢ (a u + b u', c u + d u'). NaN where u may pass zero."""
        dt = rows.dt
        if self.singular_values:
            smallest, largest = np.maximum(self.singular_values, (0, 1e-150))
            # The pair is (u, u') for the law of the state before this step.
            moves = ~rows.starts_series | (dt > 0)
            a = np.where(moves, smallest**2, 1)
            b = np.where(moves, 1, 0)
            c = np.zeros(len(dt))
            d = np.ones(len(dt))
            s = -np.log(largest) * moves
        elif self.potential > 0:
            omega = self.potential**0.5
            a = d = np.ones(len(dt))
            b = np.tanh(omega * dt) / omega
            c = self.potential * b
            s = np.logaddexp(omega * dt, -omega * dt) - math.log(2)  # log cosh
        else:
            angle = (-self.potential) ** 0.5 * dt
            a = d = np.where(angle < np.pi, np.cos(angle), np.nan)
            b = dt * np.sinc(angle / np.pi)
            c = self.potential * b
            s = np.zeros(len(dt))
        return np.stack([a, b, c + J * a, d + J * b, s], 1)


def _series(rows: Steps) -> list[np.ndarray]:
    return np.split(np.arange(len(rows.t)), np.flatnonzero(rows.starts_series)[1:])


def _iterate(matrices: np.ndarray, u: float, du: float) -> Iterator[tuple[float, float, float]]:
    """After each step, (u, u') scaled to unit size, and the log of that scale. It is NaN once u has passed zero."""
    log_scale = 0.0
    for a, b, c, d, s in matrices.tolist():
        u, du = a * u + b * du, c * u + d * du
        size = abs(u) + abs(du) if u >= 0 and (u or du > 0) else math.nan
        u, du = u / size, du / size
        log_scale = log_scale + s + math.log(size)
        yield u, du, log_scale


def _growth(matrices: np.ndarray, terminal: float) -> float:
    """The log growth over one cycle, of the fastest solution. NaN unless it keeps u and u' + terminal · u positive."""
    a, b, c, d = 1.0, 0.0, 0.0, 1.0
    for p, q, r, s, _ in matrices.tolist():
        a, b, c, d = p * a + q * c, p * b + q * d, r * a + s * c, r * b + s * d
        size = max(abs(a), abs(b), abs(c), abs(d), 1e-300)
        a, b, c, d = a / size, b / size, c / size, d / size
    # The larger root of the cycle's fixed point in m = u'/u, which is m = (c + d m) / (a + b m).
    discriminant = (d - a) ** 2 + 4 * b * c
    if not (discriminant > 0 and b > 0):
        return math.nan
    m = (d - a + discriminant**0.5) / (2 * b) if d > a else 2 * c / (a - d + discriminant**0.5)
    u, du, log_scale = np.array(list(_iterate(matrices, 1.0, m))).T
    growth = log_scale[-1] + np.log(u[-1])
    at_rows = du + terminal * u
    positive = ((at_rows > 0) | (terminal == 0) & (at_rows == 0)).all()
    return float(growth) if positive and growth > 1e-12 * len(matrices) else math.nan
