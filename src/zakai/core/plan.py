"""A plan: runs at several resolutions, and how they combine into an answer and its error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from zakai.core.error import ROUNDING, Estimate, Trust
from zakai.core.kernel import StepInfo
from zakai.core.run import Run
from zakai.model.table import Table
from zakai.model.terms import Values
from zakai.numerics.trees import take


class Audit(Protocol):
    """A search for mass that a plan's runs never saw."""

    def passes(self, plan: "Plan", params: Values, estimate: Estimate | None) -> bool:
        """Whether the plan overlooks no more at these parameter values than it may."""


@dataclass(frozen=True)
class Plan:
    """The answer is `value @ results`, and each line of `checks @ results` estimates one source of its error.

    The weights of `value` sum to one, and those of a check to zero. The first run is the finest, and supplies the laws.
    """

    runs: tuple[Run, ...]
    value: Sequence[float] = (1.0,)
    checks: Sequence[Sequence[float]] = ()
    wrap: Callable[[Any], Any] | None = None  # takes a difference of means the short way round any circle
    rows: Any = None  # if the first run has more rows than the table, which of them stand for the table's
    finer: tuple[Table, np.ndarray] | None = None  # a table that the first run was planned for instead, and the same
    auditor: Audit | None = None  # that has seen it
    overlooked: float = 0.0  # the mass which that found it to miss

    @property
    def row_steps(self) -> Sequence[np.ndarray]:
        """For each run, the steps that stand for the rows of the table."""
        return [run.row_steps for run in self.runs]

    def trust(self, params: Values) -> Trust | None:
        """How far a Monte Carlo plan's own error holds beyond the rows and parameter values that it was made for."""
        return None

    def for_reuse(self, params: Values) -> Self:
        """The plan to evaluate at other values than these, the ones that it was made for."""
        return self

    def passes(self, params: Values, estimate: Estimate | None = None) -> bool:
        """Whether its audit stands at other parameter values, where it gives this estimate."""
        return self.auditor is None or self.auditor.passes(self, params, estimate)

    def combine(self, infos: Sequence[StepInfo], xp: Any = np) -> Estimate:
        """Join the runs' reports, with NumPy or `jax.numpy`."""
        rows = [
            info if len(run.row_steps) == len(run.rows.t) else take(info._replace(diagnostics=()), run.row_steps)
            for run, info in zip(self.runs, infos, strict=True)
        ]
        return self.join(rows, infos[0].error_floor.sum(), xp)

    def join(self, rows: Sequence[StepInfo], error_floor: Any, xp: Any = np) -> Estimate:
        """`combine`, from reports that have one step for each row of the data."""

        def change(weights: Sequence[float], field: str) -> Any:
            # Differences from the first run, so that a large common part adds no rounding.
            base, *others = (getattr(info, field) for info in rows)
            wrap = self.wrap if field == "mean" and self.wrap else lambda same: same
            total = sum(w * wrap(other - base) for w, other in zip(weights[1:], others, strict=True) if w)
            # An infinite moment is one that does not exist, and an infinite loglik an impossible row.
            return xp.where(xp.isinf(base), 0, total)

        loglik, mean, sd = (getattr(rows[0], field) + change(self.value, field) for field in ("loglik", "mean", "sd"))
        error, local_error, moved = error_floor + self.overlooked, rows[0].error_floor, xp.zeros_like(mean)
        for check in self.checks:
            shift = change(check, "loglik")
            # The total can cancel by chance; its partial sums and its root sum of squares cannot.
            error = error + xp.maximum(abs(xp.cumsum(shift)).max(), xp.sqrt(shift @ shift))
            local_error = local_error + abs(shift)
            moved = moved + xp.maximum(abs(change(check, "mean")), abs(change(check, "sd")))
        excess = moved - ROUNDING * abs(mean)
        return Estimate(
            loglik, mean, sd, error, xp.where((excess <= 0) | xp.isinf(sd), 0, excess / sd).max(1), local_error
        )

    def across(self, found: Sequence[Estimate], xp: Any = np) -> Estimate:
        """`join`, where whole plans of this kind stand in place of runs. Their own errors add to the checks'."""
        joined = self.join(
            [StepInfo(part.loglik, part.mean, part.sd, 0 * found[0].local_error) for part in found], 0.0, xp
        )

        def total(field: str) -> Any:
            own = (abs(w) * getattr(part, field) for w, part in zip(self.value, found, strict=True) if w)
            return sum(own, getattr(joined, field))

        return joined._replace(**{field: total(field) for field in ("loglik_error", "moment_error", "local_error")})

    def estimate(self, params: Values, wanted: Any = None) -> Estimate:
        """At every row, or at those `wanted`, each with the log-likelihood since the one before."""
        if wanted is None:
            return self.combine([run.infos(params) for run in self.runs])
        infos = [run.gathered(params, run.row_steps[wanted]) for run in self.runs]
        return self.join(infos, infos[0].error_floor.sum())


class Solution(NamedTuple):
    """What planners yield, each better than the last, until the caller is content or they run out."""

    plan: Plan
    estimate: Estimate
    failure_reason: str = ""  # what limits it, for the message if nothing better follows
    solver: Any = None  # the `Solver` that found it, if that is not the one that was asked
