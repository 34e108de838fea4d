"""A plan: runs at several resolutions, and how they combine into an answer and its error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zakai.engine.sweep import Run, take
from zakai.methods.method import Report
from zakai.model.system import System, Values
from zakai.model.table import Table

ROUNDING = 1e-12
"""Every result may be off by this fraction of its size, beyond the tolerance."""


@dataclass(frozen=True)
class Problem:
    """What a planner is asked."""

    system: System
    params: Values
    table: Table
    tol: float
    repeated: bool = False  # the plan will run many times, so a faster one is worth a longer search


class Estimate(NamedTuple):
    """A plan's answer for each row of the data."""

    loglik: Any  # (rows,)
    mean: Any  # (rows, states)
    sd: Any  # (rows, states)
    loglik_error: Any  # of the total
    moment_error: Any  # (rows,) of the worst mean or sd, in that row's sd
    blame: Any  # (rows,) each row's part in loglik_error


@dataclass(frozen=True)
class Plan:
    """The answer is `value @ results`, and each line of `checks @ results` estimates one source of its error.

    The first run is the finest: it supplies the whole laws.
    """

    name: str
    runs: tuple[Run, ...]
    value: Sequence[float] = (1.0,)
    checks: Sequence[Sequence[float]] = ()

    def combine(self, reports: Sequence[Report], xp: Any = np) -> Estimate:
        """Join the runs' reports, with NumPy or `jax.numpy`."""
        rows = [
            report if len(run.real) == len(run.rows.t) else take(report._replace(extra=()), run.real)
            for run, report in zip(self.runs, reports, strict=True)
        ]

        def mix(weights: Sequence[float], field: str) -> Any:
            # Differences from the first run, so that a large common part adds no rounding.
            base, *others = (getattr(report, field) for report in rows)
            change = sum(w * (other - base) for w, other in zip(weights[1:], others, strict=True) if w)
            return round(sum(weights)) * base + change

        loglik, mean, sd = (mix(self.value, field) for field in ("loglik", "mean", "sd"))
        error, blame, moved = reports[0].doubt.sum(), rows[0].doubt, xp.zeros_like(mean)
        for check in self.checks:
            change = mix(check, "loglik")
            # The total can cancel by chance; its partial sums and its root sum of squares cannot.
            error = error + xp.maximum(abs(xp.cumsum(change)).max(), xp.sqrt(change @ change))
            blame = blame + abs(change)
            moved = moved + xp.maximum(abs(mix(check, "mean")), abs(mix(check, "sd")))
        excess = moved - ROUNDING * abs(mean)
        return Estimate(loglik, mean, sd, error, xp.where(excess <= 0, 0, excess / sd).max(1), blame)

    def estimate(self, params: Values) -> Estimate:
        with np.errstate(all="ignore"):
            return self.combine([run.reports(params) for run in self.runs])


class Attempt(NamedTuple):
    """What planners yield, each better than the last, until the caller is content or they run out."""

    plan: Plan
    estimate: Estimate
    trouble: str = ""  # what limits it, for the message if nothing better follows
