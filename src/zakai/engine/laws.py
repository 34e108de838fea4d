"""The whole law at each row, recomputed on demand: keeping them all would take memory in proportion to the rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from zakai.engine.sweep import Run, take
from zakai.laws import Law
from zakai.methods.method import Method
from zakai.model.system import Values
from zakai.numerics.precision import float64


class RunLaws:
    """Holds one chunk of a run at a time, so rows are cheap in increasing order."""

    def __init__(self, run: Run, params: Values) -> None:
        self._run, self._params = run, params
        self._rest: Iterator[tuple[range, Method, Any]] = iter(())
        self._held: tuple[range, Method, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RunLaws, (self._run, self._params)

    def _chunks(self) -> Iterator[tuple[range, Method, Any]]:
        start = 0
        for method, report, notes in self._run.chunks(self._params, notes=True):
            yield range(start, start + len(report.loglik)), method, notes
            start += len(report.loglik)

    @float64
    def __getitem__(self, row: int) -> Law:
        step = int(self._run.real[row])
        if self._held is None or step < self._held[0].start:
            self._rest, self._held = self._chunks(), None
        while self._held is None or step not in self._held[0]:
            self._held = next(self._rest)
        steps, method, notes = self._held
        return method.law(take(notes, step - steps.start))

    @float64
    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        real = self._run.rows.real
        return np.concatenate(
            [
                method.quantiles(take(notes, real[steps.start : steps.stop]), levels)
                for steps, method, notes in self._chunks()
                if real[steps.start : steps.stop].any()
            ]
        )
