"""The whole law at each row, recomputed on demand: keeping them all would take memory in proportion to the rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from zakai.core.plan import Plan
from zakai.core.run import Chunk, Run
from zakai.laws import Law
from zakai.model.table import Table
from zakai.model.terms import Values
from zakai.numerics.precision import float64
from zakai.numerics.trees import take


class RunLaws:
    """Holds a few chunks of a run at a time, so rows are cheap in increasing order.

    `rows` picks some of the run's rows, in increasing order, and counts them from 0. `finer` is `Plan.finer`.
    """

    def __init__(
        self,
        run: Run,
        params: Values,
        rows: slice | np.ndarray = slice(None),
        finer: tuple[Table, np.ndarray] | None = None,
    ) -> None:
        self.run, self.params, self._rows, self.finer = run, params, rows, finer
        self.steps = run.row_steps[rows]
        self._opens = np.append(0, self.steps[:-1] + 1)  # the first step that leads to each row
        self._rest: Iterator[Chunk] = iter(())
        self._held: Chunk | None = None

    @classmethod
    def of(cls, plan: Plan, params: Values) -> "RunLaws":
        """At the rows of the table that the plan was made for."""
        return cls(plan.runs[0], params, slice(None) if plan.rows is None else plan.rows, plan.finer)

    def pick(self, rows: slice | np.ndarray) -> "RunLaws":
        """Some of these rows."""
        some = RunLaws(self.run, self.params, np.arange(len(self.run.row_steps))[self._rows][rows])
        some._opens = self._opens[rows]
        return some

    @float64
    def diagnostics(self) -> dict[str, np.ndarray]:
        """For a solver that `measures_residual`: its mean, the Hellinger bound and any least degree, in each gap."""
        found, gap = self.run.infos(self.params, snapshots=True).diagnostics, self.run.rows.dt

        def total(values: np.ndarray, how: np.ufunc = np.add) -> np.ndarray:
            return how.reduceat(np.append(values, 0), np.column_stack([self._opens, self.steps + 1]).ravel())[::2]

        if not isinstance(found, dict):
            return {}
        residual = total(np.where(gap > 0, found["residual"], 0) * gap) / np.where(total(gap) > 0, total(gap), 1)
        bound = np.minimum(total(found["hellinger_bound"]), np.sqrt(2))
        degree = {"degree": total(found["degree"], np.minimum)} if "degree" in found else {}
        return {"residual": residual, "hellinger_bound": bound} | degree

    def __reduce__(self) -> tuple[Any, ...]:
        return RunLaws, (self.run, self.params, self._rows, self.finer), {"_opens": self._opens}

    @float64
    def __getitem__(self, row: int) -> Law:
        step = int(self.steps[row])
        if self._held is None or step < self._held.steps.start:
            self._rest, self._held = self.run.in_order(self.params, step), None
        while self._held is None or step >= self._held.steps.stop:
            self._held = next(self._rest)
        return self._held.kernel.law(take(self._held.snapshots, step - self._held.steps.start))

    @float64
    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """(rows, states, levels), at the cost of a run."""
        if shards := self.run.shared(partial(_quantiles, levels=levels), self.params):
            return np.concatenate([found for _, found in shards])[self._rows]
        found = np.empty((len(self.steps), self.run.kernel.fk.dim, len(levels)))
        for chunk in self.run.chunks(self.params, snapshots=True):
            rows = slice(*np.searchsorted(self.steps, (chunk.steps.start, chunk.steps.stop)))
            if rows.stop > rows.start:
                found[rows] = chunk.kernel.quantiles(
                    take(chunk.snapshots, self.steps[rows] - chunk.steps.start), levels
                )
        return found


def _quantiles(run: Run, params: Values, levels: np.ndarray) -> np.ndarray:
    return RunLaws(run, params).quantiles(levels)
