"""Groups of series that each have a plan of their own, put together again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zakai.engine.laws import RunLaws
from zakai.engine.plan import Attempt, Estimate, Plan
from zakai.laws import Law
from zakai.methods.method import Report
from zakai.model.system import Values


class Part(NamedTuple):
    rows: np.ndarray  # of the table, ascending: whole series
    attempt: Attempt


@dataclass(frozen=True)
class Parted(Plan):
    """Its runs are those of all the plans, whose errors add."""

    plans: tuple[Plan, ...] = ()
    shares: tuple[np.ndarray, ...] = ()  # each plan's rows of the table

    def combine(self, reports: Sequence[Report], xp: Any = np) -> Estimate:
        rest = iter(reports)
        return _merged([plan.combine([next(rest) for _ in plan.runs], xp) for plan in self.plans], self.shares, xp)

    def passes(self, params: Values, estimate: Estimate | None = None) -> bool:
        return all(plan.passes(params) for plan in self.plans)


def joined(parts: Sequence[Part]) -> Part:
    """One part, for all their rows."""
    if len(parts) == 1:
        return parts[0]
    rows = np.sort(np.concatenate([part.rows for part in parts]))
    shares = tuple(np.searchsorted(rows, part.rows) for part in parts)
    plans, estimates, troubles = zip(*(part.attempt for part in parts), strict=True)
    runs, value = tuple(run for plan in plans for run in plan.runs), [w for plan in plans for w in plan.value]
    plan = Parted(plans[0].name, runs, value, plans=plans, shares=shares)
    worst = np.argmax([estimate.loglik_error for estimate in estimates])
    return Part(rows, Attempt(plan, _merged(estimates, shares), troubles[worst]))


def _merged(estimates: Sequence[Estimate], shares: Sequence[np.ndarray], xp: Any = np) -> Estimate:
    order = np.argsort(np.concatenate(shares))
    fields = zip(Estimate._fields, zip(*estimates, strict=True), strict=True)
    return Estimate(*(sum(own) if name == "loglik_error" else xp.concatenate(own)[order] for name, own in fields))


class PartedLaws:
    """The `Laws` of a `Parted` plan."""

    def __init__(self, plan: Parted, params: Values) -> None:
        self.laws, self.shares = [RunLaws.of(own, params) for own in plan.plans], plan.shares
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


def laws_of(plan: Plan, params: Values) -> RunLaws | PartedLaws:
    return PartedLaws(plan, params) if isinstance(plan, Parted) else RunLaws.of(plan, params)
