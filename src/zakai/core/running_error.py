"""`Plan.combine`, one row at a time, for a stream. It is plain Python, since NumPy is slower on so few numbers."""

import math
from collections.abc import Sequence
from operator import add, sub
from typing import NamedTuple

import numpy as np

from zakai.core.error import ROUNDING, Trust
from zakai.core.plan import Plan
from zakai.core.split_plan import SplitPlan
from zakai.laws.state_space import StateSpace

LOGLIK, ERROR_FLOOR, ALARM, SUSPECT, VARIANCE, MOMENT_ERROR, MOMENTS = range(7)
"""The places of what a step finds: its log-likelihood, the fields of its `Monitor`, and whether its cells need
checking. The first four add up over steps. Means and then sds start at MOMENTS."""

Found = list[list[float]]
"""Those numbers for each run. Of runs that share a program, only the first has a `Monitor`."""

Weights = list[tuple[int, float]]
"""Runs by their index, each with its weight."""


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


class RunningError(NamedTuple):
    """The account of a block of rows."""

    sums: Sums = Sums()
    error_floor: float = 0.0
    alarm: float = 0.0  # its greatest sum over a stretch of rows that ends here (Page's CUSUM)
    variance: float = 0.0  # a Monte Carlo run's own count of it, unscaled
    earlier_variance: float = 0.0  # and that when the block began
    checks: tuple[float, ...] = ()  # for each: its sum, the largest of its partial sums, and its sum of squares

    def renewed(self) -> "RunningError":
        """For the next block."""
        return RunningError(alarm=self.alarm, variance=self.variance, earlier_variance=self.variance)


class Answer(NamedTuple):
    """At one row. A moment that does not exist is NaN."""

    loglik: float
    mean: list[float]
    sd: list[float]
    error: float  # of the worst mean or sd, in sds


class Combination(NamedTuple):
    """How the runs of a plan give its answer and its checks. Weights are of differences from the first run."""

    value: Weights
    checks: list[Weights]
    floors: Weights  # the runs whose error floor counts, and how much
    trust: Trust | None  # in the first run's own noise, if it is a Monte Carlo one
    periods: list[tuple[int, float]]  # the places of the means of periodic states, and their periods

    @classmethod
    def of(cls, plan: Plan, space: StateSpace, repeats_first: bool, trust: Trust | None) -> "Combination":
        """If `repeats_first`, there is one more run than the plan's, which should agree with the first."""
        checks, floors = _of_levels(plan) if isinstance(plan, SplitPlan) else (list(plan.checks), [(0, 1.0)])
        sparse = [_sparse(check) for check in checks]
        if repeats_first:
            sparse.append([(len(plan.runs), 1.0)])
        periods = [(MOMENTS + i, period) for i, period in enumerate(space.period) if period < math.inf]
        return cls(_sparse(plan.value), sparse, floors, trust, periods)

    def added(self, account: RunningError, found: Found, error_floor: float) -> tuple[RunningError, Answer]:
        """Add a row, with a further floor to its error. If a run broke down, an error is NaN or infinite."""
        first = value = found[0]
        dim = (len(first) - MOMENTS) // 2
        if self.value:
            value = list(map(add, first, self._weighted(self.value, found)))
        checks = [self._weighted(weights, found) for weights in self.checks]
        for k, weight in self.floors:
            error_floor += weight * found[k][ERROR_FLOOR]
        error_floor += account.error_floor

        totals, bound, bias = _accumulated(account.checks, checks)
        moment_error = _moment_error(first, value, checks, dim) if checks else 0.0
        loglik, variance = account.sums.loglik + value[LOGLIK], first[VARIANCE]
        if self.trust:
            own = self.trust.factor.variance * max(variance - account.earlier_variance, 0)
            # The log of an unbiased estimate is too low by half its variance.
            sums = Sums(loglik, error_floor, own, bias + own / 2)
            moment_error = math.hypot(moment_error, self.trust.factor.moments * first[MOMENT_ERROR])
        else:
            sums = Sums(loglik, error_floor + bound)
            moment_error += first[MOMENT_ERROR]
        alarm = max(0.0, account.alarm + first[ALARM])
        account = RunningError(sums, error_floor, alarm, variance, account.earlier_variance, totals)
        return account, Answer(value[LOGLIK], value[MOMENTS : MOMENTS + dim], value[MOMENTS + dim :], moment_error)

    def beyond_trust(self, account: RunningError, found: Found) -> bool:
        """Whether the Monte Carlo noise has grown too large for the run to measure it."""
        if self.trust is None:
            return False
        most = self.trust.most
        return account.variance - account.earlier_variance > most.variance or found[0][MOMENT_ERROR] > most.moments

    def furthest(self, found: Found) -> int:
        """The run whose moments differ most from the first's, or else the last."""
        sd = np.tile(np.reshape(found[0][MOMENTS:], (2, -1))[1], 2)
        changes = np.array([self._weighted([(k, 1.0)], found)[MOMENTS:] for k in range(len(found))])
        distances = np.nan_to_num(abs(changes) / np.where(sd > 0, sd, np.inf)).max(1)
        return len(found) - 1 - int(distances[::-1].argmax())

    def _weighted(self, weights: Weights, found: Found) -> list[float]:
        """Of differences from the first run, so that a large common part adds no rounding."""
        total = [0.0] * len(found[0])
        for k, weight in weights:
            change = list(map(sub, found[k], found[0]))
            for i, period in self.periods:
                change[i] = math.remainder(change[i], period)
            total = [part + weight * more for part, more in zip(total, change, strict=True)]
        return total


def _sparse(weights: Sequence[float]) -> Weights:
    return [(k, float(weight)) for k, weight in enumerate(weights) if k and weight]


def _of_levels(plan: SplitPlan) -> tuple[list[Sequence[float]], Weights]:
    """The checks across the levels and within them, over all the runs; and the runs whose error floor counts."""
    levels = [level.plan for level in plan.levels]
    checks: list[Sequence[float]] = [
        [weight * part for weight, level in zip(check, levels, strict=True) for part in level.value]
        for check in plan.outer.checks
    ]
    floors, start = [], 0
    for level, weight in zip(levels, plan.outer.value, strict=True):
        if weight:
            checks += [[0.0] * start + [weight * part for part in check] for check in level.checks]
            floors.append((start, abs(float(weight))))
        start += len(level.runs)
    return checks, floors


def _accumulated(totals: tuple[float, ...], checks: list[list[float]]) -> tuple[tuple[float, ...], float, float]:
    """`RunningError.checks` with one more row, the bound on the error that they give, and their sum as a bias."""
    kept, bound, bias = list(totals or [0.0] * 3 * len(checks)), 0.0, 0.0
    for k, check in enumerate(checks):
        shift = check[LOGLIK]
        total = kept[3 * k] + shift
        largest, squares = max(abs(total), kept[3 * k + 1]), kept[3 * k + 2] + shift * shift
        kept[3 * k : 3 * k + 3] = total, largest, squares
        bound += max(math.sqrt(squares), largest)
        bias += abs(total)
    return tuple(kept), bound, bias


def _moment_error(first: list[float], value: list[float], checks: list[list[float]], dim: int) -> float:
    """Of the worst mean or sd that exists, in sds."""
    worst = 0.0
    for i in range(MOMENTS, MOMENTS + dim):
        if math.isnan(first[i + dim]):
            continue
        excess = sum([max(abs(check[i + dim]), abs(check[i])) for check in checks]) - ROUNDING * abs(value[i])
        if not excess <= 0:
            sd = value[i + dim]
            worst = max(worst, excess / sd if sd > 0 and excess > 0 else math.inf)
    return worst
