"""Columns from memory: pandas and polars frames, xarray datasets and dicts."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import Any

import numpy as np

from zakai.errors import DataError
from zakai.io.sheet import TEXT, Sheet, Wanted, as_cell, count_matches, locate, quoted
from zakai.model.layout import Layout


def read_frame(data: Any, layout: Layout, columns: Sequence[str], source: str, unread: Sequence[str] = ()) -> Sheet:
    """Take the columns that a model wants from a frame, a dataset or a dict. Its source also has the `unread`."""
    if _comes_from(data, "xarray", "Dataset") or _comes_from(data, "xarray", "DataArray"):
        from zakai.io.netcdf import flatten

        data = flatten(data, layout, columns, source)
    wanted = layout.wanted(columns)
    if not (named := _named_columns(data)):
        raise DataError(f"{source}: the table has no columns.")
    header = [_name(name, wanted) for name, _ in named] + list(unread)
    places = locate(header, wanted, source)
    cells = {name: cells_of(named[i][1], f"{source}, column {quoted(header[i])}") for name, i in places.items()}
    count, *others = set(map(len, cells.values()))
    if others:
        lengths = ", ".join(f"{quoted(header[i])} has {len(cells[name])}" for name, i in places.items())
        raise DataError(f"{source}: the columns differ in length: {lengths}.")
    if not count:
        raise DataError(f"{source}: there are no rows below the header.")
    return Sheet(source, header, cells, np.arange(count) + 1, zone=_zone(named[places[wanted[0]]][1]))


def _named_columns(data: Any) -> list[tuple[Any, Any]]:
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


def _name(name: object, wanted: Wanted) -> str:
    """A column under several levels of names answers to any one of them, or to all."""
    levels = [str(level).strip() for level in (name if isinstance(name, tuple) else [name])]
    return next((own for own in [" ".join(levels), *levels] if count_matches([own], wanted)), " ".join(levels).strip())


def _comes_from(data: Any, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(data).__mro__)


def _zone(values: Any) -> tzinfo | None:
    """Of a pandas or polars column of dates."""
    return getattr(values.max(), "tzinfo", None) if "time" in str(getattr(values, "dtype", "")).lower() else None


def cells_of(values: Any, place: str) -> np.ndarray:
    """A column in memory as a `Sheet` holds it."""
    if np.ma.isMaskedArray(values):
        values = values.tolist()
    elif _comes_from(values, "pandas", "IndexOpsMixin"):  # a Series or an Index
        if getattr(values.dtype, "tz", None):
            values = values.array.tz_convert(None)
        values = (values.array.to_timestamp() if values.dtype.name.startswith("period") else values).to_numpy()
    try:
        cells = np.asarray(values)
    except ValueError:
        cells = np.empty(())
    if cells.ndim != 1:
        raise DataError(f"{place}: a column must be a flat list or array, with one value for each row.")
    first = cells.min() if len(cells) > 1 and all(hasattr(cell, "calendar") for cell in cells) else None  # cftime's
    if first and (first.year < 1583 or first.calendar not in ("standard", "proleptic_gregorian")):
        return (cells - first).astype("timedelta64[us]")  # such dates are not ours, but their gaps hold
    return cells if cells.dtype.kind in "biufMm" else np.array([as_cell(cell).strip() for cell in cells.tolist()], TEXT)
