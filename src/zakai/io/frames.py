"""Columns from memory: pandas and polars frames, xarray datasets and dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zakai.errors import DataError
from zakai.io.sheet import TEXT, Sheet, Wanted, as_cell, locate, quoted


def read_frame(data: Any, wanted: Wanted, source: str = "data", unread: Sequence[str] = ()) -> Sheet:
    """Take the wanted columns of a frame or a dict. Its source may have further columns, which are `unread`."""
    named = _named_columns(data)
    if not named:
        raise DataError(f"{source}: the table has no columns.")
    header = [str(name) for name, _ in named] + list(unread)
    places = dict(zip(wanted, locate(header, wanted, source), strict=True))
    cells = {i: cells_of(named[i][1], f"{source}, column {quoted(header[i])}") for i in set(places.values())}
    columns = {name: cells[i] for name, i in places.items()}
    if len({len(column) for column in cells.values()}) > 1:
        lengths = ", ".join(f"{quoted(header[i])} has {len(column)}" for i, column in cells.items())
        raise DataError(f"{source}: the columns differ in length: {lengths}.")
    zoned = frozenset(name for name, i in places.items() if _has_zone(named[i][1]))
    return Sheet(source, columns, header[0], zoned=zoned, header=header)


def _named_columns(data: Any) -> list[tuple[Any, Any]]:
    if _comes_from(data, "xarray", "Dataset"):
        return [(name, data[name].values) for name in (*data.coords, *data.data_vars) if data[name].ndim]
    if isinstance(data, Mapping):
        return list(data.items())
    if _comes_from(data, "polars", "DataFrame"):
        return [(column.name, column) for column in data.get_columns()]
    if _comes_from(data, "pandas", "Series"):
        return _named_columns(data.to_frame())
    if _comes_from(data, "pandas", "DataFrame"):
        levels = (data.index.get_level_values(i) for i in range(data.index.nlevels))
        index = {
            "time" if level.name is None else level.name: level
            for level in levels
            if level.name is not None or level.inferred_type.startswith(("date", "timedelta", "period"))
        }
        return [(name, level) for name, level in index.items() if name not in data.columns] + list(data.items())
    raise DataError(f"data must be a path, a pandas or polars frame, or a dict of columns, not {type(data).__name__}.")


def _comes_from(data: Any, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(data).__mro__)


def _has_zone(values: Any) -> bool:
    dtype = getattr(values, "dtype", None)
    return bool(getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None))


def cells_of(values: Any, place: str) -> np.ndarray:
    """A column in memory as a `Sheet` holds it."""
    if _comes_from(values, "pandas", "Series") or _comes_from(values, "pandas", "Index"):
        values = _from_pandas(values)
    elif np.ma.isMaskedArray(values):
        values = values.tolist()
    try:
        cells = np.asarray(values)
    except ValueError:
        cells = np.empty(())
    if cells.ndim != 1:
        raise DataError(f"{place}: a column must be a flat list or array, with one value for each row.")
    return cells if cells.dtype.kind in "biufMm" else np.array([as_cell(cell).strip() for cell in cells.tolist()], TEXT)


def _from_pandas(values: Any) -> np.ndarray:
    if _has_zone(values):
        return values.array.tz_convert(None).to_numpy()
    if values.dtype.name.startswith("period"):
        return values.array.to_timestamp().to_numpy()
    cells = values.to_numpy()
    return np.where(values.isna(), np.array(None), cells) if cells.dtype == object else cells
