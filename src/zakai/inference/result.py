"""What a run over the data found, and the forms that it can take."""

import math
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from zakai.core.solver import Solver
from zakai.display.presented import Presented
from zakai.display.summary import summarise
from zakai.errors import InputError
from zakai.io.export import Export
from zakai.laws import Law
from zakai.model.model import Model
from zakai.model.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVELS = {"q05": 0.05, "q50": 0.5, "q95": 0.95}


class Laws(Protocol):
    """The whole law at each row, computed on demand."""

    def __getitem__(self, row: int, /) -> Law:
        """Cheap when rows are asked for in increasing order."""

    def quantiles(self, levels: np.ndarray, /) -> np.ndarray:
        """Rows × states × levels, at the cost of a pass over the data."""

    def diagnostics(self) -> dict[str, np.ndarray]:
        """Further figures for each row, by name."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(Presented):
    """The law of the state at each row of the data, and the log-likelihood.

    Rows are in time order within each series. A moment that does not exist is NaN or infinite.
    """

    model: Model
    table: Table
    solver: Solver
    kind: str  # which rows each law is conditioned on: "filtered", "smoothed" or "predicted"
    loglik: float
    loglik_error: float | None
    moment_error: float | None  # of the worst mean or sd, in its row's sd
    row_loglik: np.ndarray  # (rows,) the log of each row's predictive density
    mean: np.ndarray  # (rows, states)
    sd: np.ndarray  # (rows, states)
    laws: Laws
    failed: Mapping[Any, str] = field(default_factory=dict)  # series that are left out, and why; then there is no total

    @property
    def method(self) -> str:
        """The name of the method that gave it."""
        return self.solver.name

    @property
    def states(self) -> tuple[str, ...]:
        """The names along the last axis of `mean` and `sd`."""
        return self.model.system.states

    @property
    def times(self) -> np.ndarray:
        """Each row's time as the data gave it: a number or a datetime64, which is in UTC if it had a zone."""
        return self.table.times

    @property
    def log_mass(self) -> np.ndarray:
        """At each row, the log-likelihood of its series so far: the log of the unnormalised filter's integral."""
        total, first = np.cumsum(self.row_loglik), self.table.rows.starts_series
        return total - (total - self.row_loglik)[first][np.cumsum(first) - 1]

    @cached_property
    def diagnostics(self) -> dict[str, np.ndarray]:
        """A method's own figures for each row: the projection filter's `residual` and `hellinger_bound`."""
        return self.laws.diagnostics() if self.solver.measures_residual else {}

    def law(self, row: int) -> Law:
        """The whole law at a row, counted from 0, or from the end if negative."""
        count = len(self.table)
        if not -count <= operator.index(row) < count:
            raise IndexError(f"there is no row {row}: the result has {count} rows, counted from 0")
        return self.laws[int(row) % count]

    def quantiles(self, levels: float | Sequence[float] | np.ndarray) -> np.ndarray:
        """Each state's quantiles at every row: rows × states × levels, or rows × states for one number."""
        asked = read_levels(levels)
        return np.asarray(self.laws.quantiles(asked.ravel())).reshape(self.mean.shape + asked.shape)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. What is undefined is None."""
        return {
            "kind": self.kind,
            "method": self.method,
            "rows": len(self.table),
            "series": int(self.table.rows.starts_series.sum()),
            "loglik": defined(self.loglik),
            "loglik_error": defined(self.loglik_error),
            "moment_error": defined(self.moment_error),
            "parameters": {name: defined(value) for name, value in self.model.values.items()},
            "last": {
                state: {"mean": defined(mean), "sd": defined(sd)}
                for state, mean, sd in zip(self.states, self.mean[-1], self.sd[-1], strict=True)
            },
        } | ({"failed": {str(label): cause for label, cause in self.failed.items()}} if self.failed else {})

    def plot(self, path: str | os.PathLike[str] | None = None, *, rows: slice = slice(None)) -> "Figure":
        """Draw each state's density over time with its bands and the data, and save the figure if given a path.

        `rows` picks a part, such as `slice(-500, None)` for the last 500.
        """
        part = np.sort(np.arange(len(self.table))[rows])
        if not part.size:
            raise InputError(f"{rows} picks none of the {len(self.table)} rows.")
        return self._plot(path, lambda: self._draw_rows(part))

    def __repr__(self) -> str:
        return summarise(self)

    def _draw(self) -> "Figure":
        return self._draw_rows(np.arange(len(self.table)))

    def _draw_rows(self, rows: np.ndarray) -> "Figure":
        from zakai.display.plot import draw

        return draw(self, rows)

    @property
    def _inputs(self) -> list[Path]:
        return [Path(self.table.source)]

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        values = statistics(self.states, self.mean, self.sd, self.quantiles(list(LEVELS.values())))
        return values | {"loglik": self.row_loglik} | self.diagnostics

    @cached_property
    def _export(self) -> Export:
        sources = {"model": self.model.source, "data": self.table.source, "zakai_version": version("zakai")}
        export = by_row(self.table, self._columns, self.to_dict() | sources)
        return _with_failures(export, self.failed) if self.failed else export


def _with_failures(export: Export, failed: Mapping[Any, str]) -> Export:
    """Add a row for each series that failed, with nothing in it but its label and the cause."""

    def extended(column: np.ndarray) -> np.ndarray:
        blank: Any = {"M": np.datetime64("NaT", "D"), "O": np.array("", object)}.get(column.dtype.kind, np.nan)
        return np.append(column, np.repeat(blank, len(failed)))

    (time, times), (series, names) = export.keys.items()
    keys = {time: extended(times), series: np.append(names, np.array(list(failed), names.dtype))}
    causes = np.array([""] * len(times) + list(failed.values()), object)
    values = {name: extended(own) for name, own in export.values.items()}
    return replace(export, keys=keys, values=values | {"error": causes})


def by_row(table: Table, values: dict[str, np.ndarray], facts: dict[str, Any]) -> Export:
    """Values for each row of a table, after the columns that name it: its time and any series."""
    keys = {table.time_name: table.times}
    if table.series_name is not None and table.series is not None:
        keys[table.series_name] = table.series
    return Export(keys, values, facts, table.zone is not None)


def statistics(names: Sequence[str], mean: np.ndarray, sd: np.ndarray, quantiles: np.ndarray) -> dict[str, np.ndarray]:
    """Columns NAME_mean, NAME_sd and NAME_q05 onwards, from arrays whose second axis runs along the names."""
    values: dict[str, np.ndarray] = {}
    for j, name in enumerate(names):
        found = {"mean": mean[:, j], "sd": sd[:, j], **dict(zip(LEVELS, quantiles[:, j].T, strict=True))}
        values |= {f"{name}_{what}": np.where(np.isfinite(a), a, np.nan) for what, a in found.items()}
    return values


def read_levels(levels: float | Sequence[float] | np.ndarray) -> np.ndarray:
    asked = np.asarray(levels, float)
    if not asked.size or not ((asked > 0) & (asked < 1)).all():
        raise InputError(f"levels must lie strictly between 0 and 1, not {levels}.")
    return asked


def defined(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
