"""The whole law at each row, recomputed on demand: keeping them all would take memory in proportion to the rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zakai.engine.sweep import Chunk, Run, take
from zakai.laws import Law
from zakai.model.system import Values
from zakai.numerics.precision import float64


class RunLaws:
    """Holds a few chunks of a run at a time, so rows are cheap in increasing order.

    `rows` picks some of the run's rows, in increasing order, and counts them from 0.
    """

    def __init__(self, run: Run, params: Values, rows: Any = slice(None)) -> None:
        self.run, self.params, self._rows = run, params, rows
        self.steps = run.real[rows]
        self._rest: Iterator[Chunk] = iter(())
        self._held: Chunk | None = None

    def pick(self, rows: Any) -> "RunLaws":
        """Some of these rows."""
        return RunLaws(self.run, self.params, np.arange(len(self.run.real))[self._rows][rows])

    def __reduce__(self) -> tuple[Any, ...]:
        return RunLaws, (self.run, self.params, self._rows)

    @float64
    def __getitem__(self, row: int) -> Law:
        step = int(self.steps[row])
        if self._held is None or step < self._held.steps.start:
            self._rest, self._held = self.run.in_order(self.params, step), None
        while self._held is None or step >= self._held.steps.stop:
            self._held = next(self._rest)
        return self._held.method.law(take(self._held.notes, step - self._held.steps.start))

    @float64
    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        found = np.empty((len(self.steps), self.run.method.system.dim, len(levels)))
        for chunk in self.run.chunks(self.params, notes=True):
            rows = slice(*np.searchsorted(self.steps, (chunk.steps.start, chunk.steps.stop)))
            if rows.stop > rows.start:
                found[rows] = chunk.method.quantiles(take(chunk.notes, self.steps[rows] - chunk.steps.start), levels)
        return found
