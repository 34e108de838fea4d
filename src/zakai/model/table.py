"""The data, checked and ordered: `Table` on the host, `Steps` in traced code."""

from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, NamedTuple

import numpy as np

from zakai.numerics.matrices import EPS
from zakai.numerics.precision import namespace
from zakai.numerics.trees import take


class Steps(NamedTuple):
    """Steps of a scan, along the first axis of every field (or one step, without that axis).

    A step moves the law from `t - dt` to `t`, then weights it by `y`. Solvers insert steps between the rows of the
    data, and the scan pads with steps of no length: neither kind has `is_row`, and their `y` is missing.
    """

    t: Any  # the time, as formulas see it
    dt: Any  # time since the step before; on a first step, since the prior
    starts_series: Any  # a series starts here, from the prior
    is_lead_in: Any  # part of the lead-in from the prior to a series' first row, or that row
    is_row: Any  # a row of the data
    y: Any  # (columns,) in the order of `System.columns`; NaN is missing
    inputs: Any  # (inputs,) as they hold at t, for the observations and `after_row`
    inputs_during: Any  # (inputs,) as they hold during the gap: the previous row's, or a first row's own
    solver_data: Any = None  # any tree of arrays that a solver attaches to its steps, for its own kernel
    inserted: Any = None  # a time that is reported like a row, but is not one of the table's

    @classmethod
    def at(cls, t: Any, inputs: Any, y: Any = None, dt: Any = 0.0) -> "Steps":
        """One row by itself, whose inputs also held during the time `dt` before it."""
        return cls(t, dt, False, False, True, y, inputs, inputs)

    @property
    def observed(self) -> Any:
        """Whether any cell has a value."""
        return (self.y == self.y).any(-1)

    @property
    def start(self) -> Any:
        """The time from which the step moves the law."""
        return self.t - self.dt

    @property
    def applies_after_row(self) -> Any:
        """Whether the model's `after_row` applies."""
        return self.is_row if self.inserted is None else self.is_row & ~self.inserted

    def inside(self, left: Any) -> Any:
        """The time so long before t. A jump in time lies at an end of the gap, and must be seen from inside."""
        xp = namespace(self.t, self.dt, left)
        inset = xp.minimum(4 * EPS * xp.maximum(abs(self.t), self.dt), self.dt / 2)
        return self.t - xp.clip(left, inset, self.dt - inset)


@dataclass(frozen=True)
class Table:
    """Rows grouped by series, in order of first appearance, and in time order within each."""

    source: str  # the file's name, or a word such as "data"
    rows: Steps
    time_name: str
    times: np.ndarray  # as the user gave them: numbers or datetime64
    numbers: np.ndarray  # each row's place among the source's data rows, from 1
    lines: np.ndarray | None = None  # each row's line in the file, where it has lines
    series_name: str | None = None
    series: np.ndarray | None = None  # each row's label
    zone: tzinfo | None = None  # that the dates had; `times` is then in UTC
    flags: dict[str, np.ndarray] = field(default_factory=dict)  # the columns that say which readings count

    def __len__(self) -> int:
        return len(self.times)

    def where(self, index: int) -> str:
        """Name a row for a message."""
        line = "" if self.lines is None else f" (line {self.lines[index]})"
        beside = "beside " * bool(self.rows.inserted is not None and self.rows.inserted[index])
        return f"{self.source}, {beside}row {self.numbers[index]}{line}"


def pad(rows: Steps, size: int) -> Steps:
    """Append steps that change nothing."""
    if size == len(rows.t):
        return rows
    padded = take(rows, np.minimum(np.arange(size), len(rows.t) - 1))
    for values, idle in ((padded.dt, 0), (padded.starts_series, False), (padded.is_row, False), (padded.y, np.nan)):
        values[len(rows.t) :] = idle
    return padded
