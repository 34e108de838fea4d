"""`Plan.combine`, one row at a time. It is plain Python, since NumPy is slower on so few numbers."""

import math
from operator import add, sub
from typing import Any, NamedTuple

import numpy as np

from zakai.core.error import ROUNDING, Trust
from zakai.core.plan import Plan
from zakai.core.splitting import SplitPlan
from zakai.laws.state_space import StateSpace

LOGLIK, DOUBT, ALARM, ODD, VARIANCE, NOISE, MOMENTS = range(7)
"""What a step finds. The first four add up over steps. Means and then sds start at MOMENTS."""


Found = list[list[float]]
"""Those fields for each run. Of a program's runs, only the first has those from DOUBT to NOISE."""


class Sums(NamedTuple):
    """A log-likelihood, and the parts of its error, all of which add up over rows and over series."""

    loglik: float = 0.0
    bound: float = 0.0
    variance: float = 0.0
    bias: float = 0.0

    @property
    def error(self) -> float:
        return abs(self.bound) + math.sqrt(abs(self.variance) + self.bias**2)

    def plus(self, other: "Sums") -> "Sums":
        return Sums(self[0] + other[0], self[1] + other[1], self[2] + other[2], self[3] + other[3])

    def minus(self, other: "Sums") -> "Sums":
        return Sums(self[0] - other[0], self[1] - other[1], self[2] - other[2], self[3] - other[3])


class Tally(NamedTuple):
    """The account of a block of rows."""

    sums: Sums = Sums()
    error_floor: float = 0.0
    alarm: float = 0.0  # its greatest sum over a stretch of rows that ends here
    variance: float = 0.0  # the particles' own count of it, unscaled
    earlier: float = 0.0  # and that when the block began
    checks: tuple[float, ...] = ()  # for each: its sum, the largest of its partial sums, and its sum of squares

    def renewed(self) -> "Tally":
        """For the next block."""
        return Tally(alarm=self.alarm, variance=self.variance, earlier=self.variance)


class Answer(NamedTuple):
    """At one row. A moment that does not exist is NaN."""

    loglik: float
    mean: list[float]
    sd: list[float]
    error: float  # of the worst mean or sd, in sds


class Mix(NamedTuple):
    """How the runs of a plan give its answer and its checks."""

    weights: list[list[tuple[int, float]]]  # the answer's, then each check's: of later runs' differences from the first
    doubts: list[tuple[int, float]]  # the runs whose doubt counts, and how much
    trust: Trust | None  # in the first run's own noise, if it has particles
    circles: list[tuple[int, float]]  # the fields that are means of angles, and their periods

    @classmethod
    def of(cls, plan: Plan, space: StateSpace, echo: bool, trust: Trust | None) -> "Mix":
        """An `echo` is one more run, which should agree with the first."""
        weights, doubts = list[Any]([plan.value, *plan.checks]), [(0, 1.0)]
        if isinstance(plan, SplitPlan):
            inner, doubts = [level.plan for level in plan.levels], []
            weights += [
                np.concatenate([w * np.array(p.value) for w, p in zip(check, inner, strict=True)])
                for check in plan.outer.checks
            ]
            ends = np.cumsum([0, *(len(level.runs) for level in inner)]).tolist()
            for level, weight, start, end in zip(inner, plan.outer.value, ends, ends[1:], strict=False):
                if weight:
                    weights += [weight * np.pad(check, (start, ends[-1] - end)) for check in level.checks]
                    doubts.append((start, abs(float(weight))))
        sparse = [[(k, float(weight)) for k, weight in enumerate(line) if k and weight] for line in weights]
        sparse += [[(len(plan.runs), 1.0)]] * echo
        circles = [(MOMENTS + i, period) for i, period in enumerate(space.period) if period < math.inf]
        return cls(sparse, doubts, trust, circles)

    def furthest(self, found: Found) -> int:
        """The run whose moments differ most from the first's, or else the last."""
        sd = np.tile(np.reshape(found[0][MOMENTS:], (2, -1))[1], 2)
        changes = np.array([self._mixed([(k, 1.0)], found)[MOMENTS:] for k in range(len(found))])
        return len(found) - 1 - int(np.nan_to_num(abs(changes) / np.where(sd > 0, sd, np.inf)).max(1)[::-1].argmax())

    def doubted(self, tally: Tally, found: Found) -> bool:
        """Whether the particles' noise has grown too large to be taken on their word."""
        if self.trust is None:
            return False
        return tally.variance - tally.earlier > self.trust.most.variance or found[0][NOISE] > self.trust.most.moments

    def added(self, tally: Tally, found: Found, error_floor: float) -> tuple[Tally, Answer]:
        """Add a row. If a run broke down, an error is NaN or infinite."""
        lead = value = found[0]
        checks, dim = [self._mixed(weights, found) for weights in self.weights[1:]], (len(lead) - MOMENTS) // 2
        if self.weights[0]:
            value = list(map(add, lead, self._mixed(self.weights[0], found)))
        for k, weight in self.doubts:
            error_floor += weight * found[k][DOUBT]
        error_floor += tally.error_floor

        kept, spread, bias = list(tally.checks or [0.0] * 3 * len(checks)), 0.0, 0.0
        for k, check in enumerate(checks):
            total = kept[3 * k] + check[0]
            kept[3 * k : 3 * k + 3] = total, max(abs(total), kept[3 * k + 1]), kept[3 * k + 2] + check[0] * check[0]
            spread, bias = spread + max(math.sqrt(kept[3 * k + 2]), kept[3 * k + 1]), bias + abs(total)
        worst = 0.0
        for i in range(MOMENTS, MOMENTS + dim) if checks else ():
            if lead[i + dim] == lead[i + dim]:
                excess = sum([max(abs(c[i + dim]), abs(c[i])) for c in checks]) - ROUNDING * abs(value[i])
                if not excess <= 0:
                    worst = max(worst, excess / value[i + dim] if value[i + dim] > 0 < excess else math.inf)

        loglik, variance = tally.sums.loglik + value[0], lead[VARIANCE]
        if self.trust:
            own, noise = (
                self.trust.factor.variance * max(variance - tally.earlier, 0),
                self.trust.factor.moments * lead[NOISE],
            )
            # The log of an unbiased estimate is too low by half its variance.
            sums, worst = Sums(loglik, error_floor, own, bias + own / 2), math.hypot(worst, noise)
        else:
            sums, worst = Sums(loglik, error_floor + spread), worst + lead[NOISE]
        tally = Tally(sums, error_floor, max(0.0, tally.alarm + lead[ALARM]), variance, tally.earlier, tuple(kept))
        return tally, Answer(value[0], value[MOMENTS : MOMENTS + dim], value[MOMENTS + dim :], worst)

    def _mixed(self, weights: list[tuple[int, float]], found: Found) -> list[float]:
        """Of differences from the first run, so that a large common part adds no rounding."""
        total = [0.0] * len(found[0])
        for k, weight in weights:
            change = list(map(sub, found[k], found[0]))
            for i, period in self.circles:
                change[i] = math.remainder(change[i], period)
            total = [part + weight * more for part, more in zip(total, change, strict=True)]
        return total
