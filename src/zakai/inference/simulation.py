"""Simulated paths, and the forms that they can take."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.display.presented import Presented
from zakai.display.summary import count, describe
from zakai.io.export import Export
from zakai.io.schedule import time_columns
from zakai.results.simulation import SimulationData

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def unused(name: str, taken: Collection[str]) -> str:
    """The name, with as many underscores after it as make it new."""
    return unused(f"{name}_", taken) if name in taken else name


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Simulation(SimulationData, Presented):
    """States and observations at each row of a table."""

    @cached_property
    def export(self) -> Export:
        """One path after another. Where the model has a series column, each path's series get labels of their own."""
        table, system = self.table, self.model.system
        paths = len(self.x)
        path = np.repeat(np.arange(1, paths + 1), len(table))
        keys = {name: np.tile(times, paths) for name, times in time_columns(table, self.model.layout).items()}
        if table.series_name is not None and table.series is not None:
            labels = np.tile(table.series, paths)
            keys[table.series_name] = (
                labels if paths == 1 else np.array(list(map("{}#{}".format, labels, path)), object)
            )
        values = dict(zip(system.inputs, np.tile(table.rows.inputs.T, paths), strict=True))
        values |= {name: np.tile(flags, paths) for name, flags in table.flags.items() if name not in keys}
        values |= {name: self.y[..., j].ravel() for j, name in enumerate(system.columns)}
        for j, state in enumerate(system.states):
            values[unused(state, keys | values)] = self.x[..., j].ravel()
        if paths > 1:
            keys[unused("path", keys | values)] = path
        return Export(keys, values, self.to_dict(), table.zone is not None)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        values = {name: float(value) for name, value in self.model.values.items()}
        counts = {"paths": len(self.x), "rows": len(self.table)}
        return {"method": self.method, "seed": self.seed, **counts, "parameters": values}

    def __repr__(self) -> str:
        return f"{count(len(self.x), 'path')} of {describe(self.table)} ({self.method}, seed {self.seed})"

    def _draw(self) -> "Figure":
        from zakai.display.paths import draw_paths

        return draw_paths(self)

    @property
    def _inputs(self) -> list[Path]:
        return [Path(self.table.source)]

    @property
    def _export(self) -> Export:
        return self.export
