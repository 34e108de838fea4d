"""A plan: runs at several resolutions, and the weights that combine them into an answer and its error.

A plan is made on the host, where it can adapt. Once made it is fixed, so it can be differentiated in the parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from zakai.core.error import ROUNDING, Estimate, Trust
from zakai.core.kernel import StepInfo
from zakai.core.run import Run
from zakai.model.table import Table
from zakai.model.terms import Values
from zakai.numerics.trees import Numbers, take

if TYPE_CHECKING:
    from zakai.core.solver import Solver


class Audit(Protocol):
    """A search for mass that a plan's runs never saw."""

    def passes(self, plan: "Plan", params: Values, estimate: Estimate | None) -> bool:
        """Whether the plan overlooks no more at these parameter values than it may."""


@dataclass(frozen=True)
class Plan:
    """The answer is `value @ results`, and each line of `checks @ results` estimates one source of its error.

    The weights of `value` sum to one, and those of a check to zero. So (1, 0) with the check (1, -1) compares a fine
    run with a coarse one, and other weights give Richardson's extrapolation. The first run supplies the laws.
    Methods that take `xp` work with NumPy or, under a trace, with `jax.numpy`.
    """

    runs: tuple[Run, ...]
    value: Sequence[float] = (1.0,)
    checks: Sequence[Sequence[float]] = ()
    wrap: Callable[[Numbers], Numbers] | None = None  # takes a difference of means the short way round any period
    rows: np.ndarray | None = None  # if the first run has more rows than the table, which of them are the table's
    finer: tuple[Table, np.ndarray] | None = None  # a table that the first run was made for instead, and the same
    auditor: Audit | None = None  # that has seen it
    overlooked: float = 0.0  # the mass which that found it to miss

    def estimate(self, params: Values, save_at: np.ndarray | None = None) -> Estimate:
        """Make the runs and combine them: at every row, or as `Estimate.gathered` at those of `save_at`."""
        if save_at is None:
            return self.combine([run.infos(params) for run in self.runs])
        infos = [run.gathered(params, run.row_steps[save_at]) for run in self.runs]
        return self._combine_rows(infos, infos[0].error_floor.sum())

    def combine(self, infos: Sequence[StepInfo], xp: ModuleType = np) -> Estimate:
        """The estimate, from each run's info at all of its steps."""

        def at_rows(run: Run, info: StepInfo) -> StepInfo:
            has_only_rows = len(run.row_steps) == len(run.rows.t)
            return info if has_only_rows else take(info._replace(diagnostics=()), run.row_steps)

        rows = [at_rows(run, info) for run, info in zip(self.runs, infos, strict=True)]
        return self._combine_rows(rows, infos[0].error_floor.sum(), xp)

    def across(self, estimates: Sequence[Estimate], xp: ModuleType = np) -> Estimate:
        """`combine`, where whole plans of this kind stand in place of runs. Their own errors add to the checks'."""
        no_floor = 0 * estimates[0].local_error
        infos = [StepInfo(part.loglik, part.mean, part.sd, no_floor) for part in estimates]
        combined = self._combine_rows(infos, 0.0, xp)

        def total(error: str) -> Numbers:
            parts = zip(self.value, estimates, strict=True)
            return sum(
                (abs(weight) * getattr(part, error) for weight, part in parts if weight), getattr(combined, error)
            )

        return combined._replace(**{error: total(error) for error in ("loglik_error", "moment_error", "local_error")})

    def each_check(self, infos: Sequence[StepInfo]) -> list[Estimate]:
        """The estimate under each check alone, which tells a solver what to refine."""
        return [replace(self, checks=[check]).combine(infos) for check in self.checks]

    @property
    def filter_run(self) -> Run:
        """The run whose way forwards holds the filter's own laws."""
        return self.runs[0]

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

    def _combine_rows(self, infos: Sequence[StepInfo], error_floor: Numbers, xp: ModuleType = np) -> Estimate:
        """From infos that have one step for each row. `running_error` does the same a row at a time."""

        def change(weights: Sequence[float], field: str) -> Numbers:
            # Differences from the first run, so that a large common part adds no rounding.
            base, *others = (getattr(info, field) for info in infos)
            wrap = self.wrap if field == "mean" and self.wrap else lambda same: same
            total = sum(w * wrap(other - base) for w, other in zip(weights[1:], others, strict=True) if w)
            # An infinite moment is one that does not exist, and an infinite loglik an impossible row.
            return xp.where(xp.isinf(base), 0, total)

        loglik, mean, sd = (getattr(infos[0], field) + change(self.value, field) for field in ("loglik", "mean", "sd"))
        loglik_error = error_floor + self.overlooked
        local_error = infos[0].error_floor
        moved = xp.zeros_like(mean)
        for check in self.checks:
            shift = change(check, "loglik")
            # The total can cancel by chance; its partial sums and its root sum of squares cannot.
            loglik_error = loglik_error + xp.maximum(abs(xp.cumsum(shift)).max(), xp.sqrt(shift @ shift))
            local_error = local_error + abs(shift)
            moved = moved + xp.maximum(abs(change(check, "mean")), abs(change(check, "sd")))
        excess = moved - ROUNDING * abs(mean)
        moment_error = xp.where((excess <= 0) | xp.isinf(sd), 0, excess / sd).max(1)
        return Estimate(loglik, mean, sd, loglik_error, moment_error, local_error)


class Solution(NamedTuple):
    """A plan, and what it found."""

    plan: Plan
    estimate: Estimate
    failure_reason: str = ""  # what limits it, for the message if nothing better follows
    solver: "Solver | None" = None  # that found it. A solver sets this only if it has fallen back on another
