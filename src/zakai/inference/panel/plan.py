"""Groups of series that each have a plan of their own, put together again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from zakai.core.error import Estimate
from zakai.core.kernel import StepInfo
from zakai.core.laws import RunLaws
from zakai.core.plan import Plan, Solution
from zakai.laws import Law
from zakai.model.terms import Values


class Part(NamedTuple):
    """The solution for some of a table's series."""

    rows: np.ndarray  # of the table, ascending: whole series
    solution: Solution


@dataclass(frozen=True)
class PanelPlan(Plan):
    """Its runs are those of all the plans, whose errors add."""

    plans: tuple[Plan, ...] = ()
    shares: tuple[np.ndarray, ...] = ()  # each plan's rows of the table

    def combine(self, infos: Sequence[StepInfo], xp: Any = np) -> Estimate:
        rest = iter(infos)
        return _merged([plan.combine([next(rest) for _ in plan.runs], xp) for plan in self.plans], self.shares, xp)

    def for_reuse(self, params: Values) -> Self:
        return replace(self, plans=tuple(plan.for_reuse(params) for plan in self.plans))

    def passes(self, params: Values, estimate: Estimate | None = None) -> bool:
        return all(plan.passes(params) for plan in self.plans)


def joined(parts: Sequence[Part]) -> Part:
    """One part, for all their rows."""
    if len(parts) == 1:
        return parts[0]
    rows = np.sort(np.concatenate([part.rows for part in parts]))
    shares = tuple(np.searchsorted(rows, part.rows) for part in parts)
    plans, estimates, failure_reasons, solvers = zip(*(part.solution for part in parts), strict=True)
    runs = tuple(run for plan in plans for run in plan.runs)
    value = [weight for plan in plans for weight in plan.value]
    plan = PanelPlan(runs, value, plans=plans, shares=shares)
    worst = np.argmax([estimate.loglik_error for estimate in estimates])
    return Part(rows, Solution(plan, _merged(estimates, shares), failure_reasons[worst], solvers[0]))


def _merged(estimates: Sequence[Estimate], shares: Sequence[np.ndarray], xp: Any = np) -> Estimate:
    order = np.argsort(np.concatenate(shares))
    fields = zip(Estimate._fields, zip(*estimates, strict=True), strict=True)
    return Estimate(*(sum(own) if name == "loglik_error" else xp.concatenate(own)[order] for name, own in fields))


class PanelLaws:
    """The `Laws` of a `PanelPlan`, by the table's rows."""

    def __init__(self, plan: PanelPlan, params: Values) -> None:
        self.laws = [RunLaws.of(own, params) for own in plan.plans]
        self.shares = plan.shares
        self._order = np.argsort(np.concatenate(self.shares))
        self._starts = np.cumsum([0, *map(len, self.shares)])

    def __getitem__(self, row: int) -> Law:
        part = np.searchsorted(self._starts, self._order[row], "right") - 1
        return self.laws[part][self._order[row] - self._starts[part]]

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        return self.merged([laws.quantiles(levels) for laws in self.laws])

    def diagnostics(self) -> dict[str, np.ndarray]:
        found = [laws.diagnostics() for laws in self.laws]
        return {name: self.merged([own[name] for own in found]) for name in found[0]}

    def merged(self, arrays: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
        """From an array along each part's rows to one along the table's."""
        return np.concatenate(arrays, axis).take(self._order, axis)


def laws_of(plan: Plan, params: Values) -> RunLaws | PanelLaws:
    """The laws at the table's rows, for either kind of plan."""
    return PanelLaws(plan, params) if isinstance(plan, PanelPlan) else RunLaws.of(plan, params)
