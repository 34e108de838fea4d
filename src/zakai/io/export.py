"""A table of results as CSV, Parquet, netCDF, a pandas frame or an xarray dataset."""

import csv
import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np

from zakai.io.outputs import replacing, save_netcdf, writing
from zakai.io.sheet import as_cell

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Export:
    """Columns of one length, with facts about the run that JSON can hold. NaN is undefined."""

    keys: dict[str, np.ndarray]  # the time and, if there is one, the series
    values: dict[str, np.ndarray]
    facts: dict[str, Any]
    zoned: bool = False  # the dates are in UTC, and are marked so

    @property
    def columns(self) -> dict[str, np.ndarray]:
        return {self._free(name): column for name, column in self.keys.items()} | self.values

    def _free(self, name: str) -> str:
        """A time column may be called `loglik` too."""
        return f"{name}_" if name in self.values else name

    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        frame = pd.DataFrame(self.columns)
        for name in frame.select_dtypes("datetime") if self.zoned else ():
            frame[name] = frame[name].dt.tz_localize("UTC")
        frame.attrs.update(self.facts, format_version=FORMAT_VERSION)
        return frame

    def dataset(self) -> "xr.Dataset":
        """Along the time if there is one series, else along `row`."""
        import xarray as xr

        keys = {self._free(name): column for name, column in self.keys.items()}
        dim = next(iter(keys)) if len(keys) == 1 else "row_" if "row" in keys else "row"
        attrs = {name: _attribute(fact) for name, fact in self.facts.items() if fact is not None}
        zone = {"time_zone": "UTC"} if self.zoned else {}
        return xr.Dataset(
            {name: (dim, column) for name, column in self.values.items()},
            {name: (dim, column, zone if column.dtype.kind == "M" else {}) for name, column in keys.items()},
            {"format_version": FORMAT_VERSION, **attrs},
        )

    def save(self, path: Path) -> None:
        write = {".csv": self._write_csv, ".parquet": self._write_parquet, ".nc": self._write_netcdf}
        write[path.suffix.lower()](path)

    def print_csv(self, file: TextIO) -> None:
        columns = [dates_as_text(own, self.zoned) if own.dtype.kind == "M" else own for own in self.columns.values()]
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_inert, self.columns))
        for start in range(0, len(columns[0]), 4096):
            writer.writerows(zip(*(_cells(column[start : start + 4096]) for column in columns), strict=True))

    def _write_csv(self, path: Path) -> None:
        with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            self.print_csv(file)

    def _write_parquet(self, path: Path) -> None:
        with writing(path) as file:
            self.frame().to_parquet(file, index=False)

    def _write_netcdf(self, path: Path) -> None:
        dataset = self.dataset()
        slashed = {name: str(name).replace("/", "_") for name in dataset.variables if "/" in str(name)}
        save_netcdf(dataset.rename(slashed), path)


def dates_as_text(dates: np.ndarray, zoned: bool = False) -> np.ndarray:
    """ISO 8601, no finer than the dates need, and with a Z if they are `zoned`. NaT is empty."""
    units: Any = ("D", "s", "ms", "us", "ns")[zoned:]
    known = ~np.isnat(dates)
    unit = next(unit for unit in units if (dates.astype(f"datetime64[{unit}]") == dates)[known].all())
    text = np.datetime_as_string(dates, unit, "UTC" if zoned else "naive")
    return np.where(known, text, "").astype(np.dtypes.StringDType())


def _attribute(fact: Any) -> Any:
    """netCDF has no booleans, no tables and no integers past 64 bits."""
    if isinstance(fact, bool):
        return int(fact)
    return json.dumps(fact) if isinstance(fact, dict) or isinstance(fact, int) and abs(fact) >= 2**63 else fact


def _cells(column: np.ndarray) -> list[Any]:
    if column.dtype.kind in "OU":
        return list(map(cache(_inert), map(str, column.tolist())))
    if column.dtype.kind != "f":
        return column.tolist()
    cells = np.where(np.isnan(column), np.array(None), column).tolist()
    # Were they all like 1.125, a model whose decimal mark is the comma would read them back as thousands.
    return list(map(as_cell, cells)) if all(str(cell)[-4:-3] == "." for cell in cells if cell is not None) else cells


def _inert(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula, also one that splits fields at semicolons or tabs."""
    if re.fullmatch(r"[+-][\d.]+", name):
        return name
    name = re.sub(r"\r\n?", "\n", name)  # the csv module may not quote a lone carriage return
    return re.sub(r'(^|[;\t\n])(?=[ "]*[=+\-@＝＋－＠])', r"\1'", name)


def times_as_text(times: np.ndarray) -> list[str]:
    """Numbers or dates, as a person would write them."""
    return list(dates_as_text(times)) if times.dtype.kind == "M" else [str(t).removesuffix(".0") for t in times]
