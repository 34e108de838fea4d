"""What every result can do with its summary, its table and its figure."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from zakai.io.export import Export
from zakai.io.outputs import PLOT_SUFFIXES, TABLE_SUFFIXES, check_output, save_figure

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure


class Summarised:
    """A subclass gives its summary as `__repr__`."""

    def _repr_html_(self) -> str:
        from zakai.display.notebook import card

        return card(self)


class Tabulated(Summarised):
    """A subclass also gives its table as `_export`."""

    def to_frame(self) -> "pd.DataFrame":
        """The result's table."""
        return self._export.frame()

    def to_xarray(self) -> "xr.Dataset":
        """The columns of `to_frame`, with those that name a row as coordinates."""
        return self._export.dataset().copy(deep=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the columns of `to_frame` to a .csv, .parquet or .nc file."""
        check_output(Path(path), TABLE_SUFFIXES, self._inputs)
        self._export.save(Path(path))

    @property
    def _inputs(self) -> list[Path]:
        """The files that no output may replace."""
        return []

    @property
    def _export(self) -> Export:
        raise NotImplementedError


class Presented(Tabulated):
    """A subclass also gives its figure as `_draw`."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the result, and save the figure if given a path."""
        return self._plot(path, self._draw)

    def _plot(self, path: str | os.PathLike[str] | None, draw: Callable[[], "Figure"]) -> "Figure":
        if path is not None:
            check_output(Path(path), PLOT_SUFFIXES, self._inputs)
        figure = draw()
        if path is not None:
            save_figure(figure, Path(path))
        return figure

    def _draw(self) -> "Figure":
        raise NotImplementedError
