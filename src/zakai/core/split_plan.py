"""The plan for a record that is observed continuously: one plan for each level of `core.splitting`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from zakai.core.branches import Branches
from zakai.core.error import Estimate
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan
from zakai.model.table import Table
from zakai.model.terms import Values


class Level(NamedTuple):
    """A plan for the table with observations at the ends of so many pieces of each gap."""

    pieces: int
    plan: Plan
    last: np.ndarray  # for each row of the table, the last of its rows that leads to it
    noise: np.ndarray  # and the log-likelihood of those if the record were pure noise

    def gathered(self, found: Estimate, xp: ModuleType = np) -> Estimate:
        """From its own rows to the table's, with the log-likelihood as a ratio against pure noise."""
        found = found.gathered(self.last, xp)
        return found._replace(loglik=found.loglik - self.noise)


@dataclass(frozen=True)
class SplitPlan(Plan):
    """Its runs are those of all the levels. `outer` combines the levels, finest first, as a plan does its runs."""

    levels: tuple[Level, ...] = ()
    outer: Plan = Plan(())
    branches: Branches | None = None  # if the levels' rows are those of its scan, and not the table's

    @classmethod
    def of(cls, levels: Sequence[Level], outer: Plan, table: Table, branches: Branches | None) -> "SplitPlan":
        """`table` is the first level's own."""
        first, weighted = levels[0], zip(levels, outer.value, strict=True)
        last = first.last[branches.reported] if branches else first.last
        return cls(
            runs=tuple(run for level in levels for run in level.plan.runs),
            value=[weight * part for level, weight in weighted for part in level.plan.value],
            rows=last if first.plan.rows is None else first.plan.rows[last],
            finer=(table, last),
            levels=tuple(levels),
            outer=outer,
            branches=branches,
        )

    def combine(self, infos: Sequence[StepInfo], xp: ModuleType = np) -> Estimate:
        rest, estimates = iter(infos), []
        for level in self.levels:
            own = [next(rest) for _ in level.plan.runs]
            estimates.append(level.gathered(level.plan.combine(own, xp), xp))
        return self.from_levels(estimates, xp)

    def from_levels(self, estimates: Sequence[Estimate], xp: ModuleType = np) -> Estimate:
        """`combine`, from what each level has `gathered`."""
        joined = self.outer.across(estimates, xp)
        return self.branches.gathered(joined) if self.branches else joined

    def passes(self, params: Values, estimate: Estimate | None = None) -> bool:
        return self.levels[0].plan.passes(params)

    def for_reuse(self, params: Values) -> Self:
        first, *others = self.levels
        return replace(self, levels=(first._replace(plan=first.plan.for_reuse(params)), *others))
