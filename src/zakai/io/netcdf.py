"""An xarray dataset's variables as columns, under the CF conventions that xarray itself leaves aside."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zakai.errors import DataError
from zakai.io.sheet import locate, quoted
from zakai.model.layout import Layout

_UNWRITTEN = {"i2": -32767, "u2": 65535, "i4": 1 - 2**31, "u4": 2**32 - 1, "i8": 2 - 2**63, "f4": 15 * 2.0**119}
_UNWRITTEN["f8"] = _UNWRITTEN["f4"]
"""netCDF's default fill value for each type."""
_DAY = np.timedelta64(1, "D")


def flatten(data: xr.Dataset | xr.DataArray, layout: Layout, columns: Sequence[str], source: str) -> dict[Any, Any]:
    """The wanted variables, with a row for each time of each series. The others are named, but are None."""
    dataset = data if isinstance(data, xr.Dataset) else data.to_dataset(name=data.name or "data")
    names = [*dataset.coords, *dataset.data_vars]
    if not names:
        return {}
    found = {name: names[i] for name, i in locate(list(map(str, names)), layout.wanted(columns), source).items()}
    spans = {name: {dim for dim, size in dataset[name].sizes.items() if size != 1} for name in names}
    series = spans[found[layout.series]] if layout.series else set()

    def doubt(name: Hashable) -> tuple[bool, ...]:
        """The time is the first coordinate that runs along the observations, and not only along the series.

        One that is called `time` and does not is chosen too, so that the observations are refused.
        """
        along = name in dataset.coords and all(spans[name] <= spans[found[column]] for column in columns)
        return not spans[name], not dataset[name].ndim, along or name != "time", not along, spans[name] == series

    time = found[layout.time_columns[0]] if layout.time else min(names, key=doubt)
    found, rows = found | {None: time}, spans[time] | series
    for wanted, name in found.items():
        if spans[name] - rows or wanted in columns and spans[name] != rows:
            raise DataError(
                f"{source}: the variable {quoted(name)} has the dimensions {dict(dataset[name].sizes)}, but the time, "
                f"{quoted(time)}, has {dict(dataset[time].sizes)}. Select a part, or set [data] time or series."
            )
    sizes = {dim: dataset.sizes[dim] for dim in sorted(rows, key=lambda dim: (dim not in series, str(dim)))}
    flat: dict[Any, Any] = dict.fromkeys([time, *names])
    for name in set(found.values()):
        alone = xr.Dataset({"_": dataset[name].variable})
        variable = xr.decode_cf(alone, concat_characters=False, decode_times=False)["_"].variable
        flat[name] = _valid(variable.squeeze().set_dims(sizes).values.ravel(), variable)
    if pd.isna(flat[time]).any():  # which is refused by its row
        return flat
    return flat | {time: _times(flat[time], dataset[time].attrs, source)}


def _valid(values: np.ndarray, variable: xr.Variable) -> np.ndarray:
    """With NaN for what was never written, or lies outside the valid range."""
    if values.dtype.kind not in "fiu":
        return values
    attrs, packing = variable.attrs, variable.encoding
    kind, stored = np.dtype(packing.get("dtype", values.dtype)), values
    if kind.kind != "f" and values.dtype.kind == "f":
        stored = np.rint((values.astype(float) - packing.get("add_offset", 0)) / packing.get("scale_factor", 1))
    wrong = (stored == _UNWRITTEN.get(kind.str[1:], np.nan)) & (kind.kind == "f" or "_FillValue" not in packing)
    limits = np.ravel(attrs.get("valid_range", [attrs.get("valid_min"), attrs.get("valid_max")]))
    for limit, beyond in zip(limits, (np.less, np.greater), strict=False):
        if isinstance(limit, int | np.integer) and "_Unsigned" not in packing:  # in the units that are stored
            wrong |= beyond(stored, limit)
        elif isinstance(limit, float | np.floating):
            wrong |= beyond(values, float(limit))
    return np.where(wrong, np.nan, values) if wrong.any() else values


def _times(values: np.ndarray, attrs: dict[str, Any], source: str) -> Any:
    """Dates, if the units say since when. xarray counts months only in the calendar that has 30 days in each."""
    units = str(attrs.get("units", ""))
    period = re.fullmatch(r"(month|year)s? since +(\d+)-?(\d*)-?(\d*).*", units.lower())
    try:
        if period and values.dtype.kind in "fiu" and (period[1], attrs.get("calendar")) != ("month", "360_day"):
            kind, year, month, day = period.groups()
            zero = 12 * (int(year) - 1970) + int(month or 1) - 1
            months = zero + np.round(values.astype(float) * (1 if kind == "month" else 12), 6)
            first, after = ((np.floor(months) + k).astype("datetime64[M]").astype("datetime64[s]") for k in (0, 1))
            return first + months % 1 * (after - first) + np.minimum(_DAY * int(day or 1), after - first) - _DAY
        coded = xr.Dataset({"_": ("row", values, {key: attrs[key] for key in attrs.keys() & {"units", "calendar"}})})
        times = xr.decode_cf(coded, decode_times=xr.coders.CFDatetimeCoder(time_unit="us"), decode_timedelta=True)["_"]
    except (ValueError, OverflowError):
        raise DataError(f"{source}: the times cannot be read as {quoted(units)}, in their calendar.") from None
    return pd.DatetimeIndex(times.values, tz="UTC") if attrs.get("time_zone") == "UTC" else times.values
