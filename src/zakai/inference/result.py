"""What a run over the data found, and the forms that it can take."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.display.presented import Presented
from zakai.display.summary import summarise
from zakai.errors import InputError
from zakai.io.export import Export
from zakai.model.table import Table
from zakai.results.result import ResultData

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVELS = {"q05": 0.05, "q50": 0.5, "q95": 0.95}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result(ResultData, Presented):
    """The law of the state at each row of the data, and the log-likelihood.

    Rows are in time order within each series. A moment that does not exist is NaN or infinite.
    """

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
        from zakai.display.states import draw_states

        return draw_states(self, rows)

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


def defined(value: Any) -> float | None:
    """A number for JSON, which has no NaN and no infinity."""
    return float(value) if value is not None and math.isfinite(value) else None
