"""The time column, kept exact so that gaps do not depend on where the clock's zero lies."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context

import numpy as np

from zakai.errors import DataError
from zakai.io.dates import EPOCHS, read_dates
from zakai.io.numbers import MISSING, looks_numeric, read_numbers
from zakai.io.sheet import TEXT, BadCell, BadCells, Notation, Sheet, as_text, quoted, refuse
from zakai.model.layout import Layout

SECONDS = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "week": 604_800,
    "month": 2_629_800,
    "year": 31_557_600,
}
_EMPTY = "the time is missing. Give the row a time, or delete it."
_DURATION = re.compile(r"(?:\d{1,4} days?,? )?\d{1,6}:[0-5]\d:[0-5]\d(?:\.\d{1,9})?", re.ASCII)


@dataclass(frozen=True)
class Clock:
    """The time of each row and then, if there is one, of the start."""

    shown: np.ndarray  # numbers or datetime64
    between: Callable[[np.ndarray, np.ndarray], np.ndarray]  # later minus earlier, by index, rounded once


def read_clock(sheet: Sheet, layout: Layout) -> Clock:
    """Read the time column as numbers, dates or durations."""
    with sheet.reading(layout.time) as cells:
        if cells.dtype == TEXT:
            short = np.flatnonzero(np.strings.str_len(cells) <= 4)
            if (empty := short[np.isin(cells[short], np.array(MISSING, TEXT))]).size:
                raise BadCells(empty, lambda _: _EMPTY)
        else:
            refuse(np.isnan(cells), cells, _EMPTY)
        if not layout.dates and cells.dtype == TEXT and _DURATION.fullmatch(cells[0]):
            cells = _durations(cells)
        if cells.dtype.kind == "m":
            return _numeric(cells / np.timedelta64(_unit(layout, sheet, "durations"), "s"), sheet, layout)
        if cells.dtype.kind == "M":
            return _dated(cells, layout.time in sheet.zoned, sheet, layout)
        if not looks_numeric(str(cells[0])) or _numbers_are_dates(cells, layout):
            if layout.dates in EPOCHS and looks_numeric(str(cells[0])):
                cells = read_numbers(cells, sheet.notation)[1]
            cells = np.array([as_text(cell) for cell in cells.tolist()], TEXT) if cells.dtype != TEXT else cells
            return _dated(*read_dates(cells, layout.dates), sheet, layout)
        return _numeric(cells, sheet, layout)


def _durations(cells: np.ndarray) -> np.ndarray:
    """Such as 26:30:00 and 1 day, 2:30:00."""
    import pandas as pd

    spelt = [cell if _DURATION.fullmatch(cell) else "" for cell in cells]
    found = pd.to_timedelta(spelt, errors="coerce").to_numpy()
    refuse(np.isnat(found), cells, "{} is not a duration such as 1:30:00, like the first time.")
    return found


def _numbers_are_dates(cells: np.ndarray, layout: Layout) -> bool:
    if layout.dates in EPOCHS or layout.dates and looks_numeric(re.sub("%[a-zA-Z]", "1", layout.dates)):
        return True
    return bool(layout.unit) and _compact_dates(cells)


def _compact_dates(cells: np.ndarray) -> bool:
    """Whether every cell looks like 20240131."""
    return all(re.fullmatch(r"(1[6-9]|2[01])\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", str(cell)) for cell in cells)


def _unit(layout: Layout, sheet: Sheet, kind: str) -> int:
    if layout.unit is None:
        raise DataError(
            f"{sheet.source}: the times in column {quoted(layout.time or sheet.first)} are {kind}, "
            f"so the model must give its unit of time. Set [data] unit to one of: {', '.join(SECONDS)}."
        )
    return SECONDS[layout.unit]


def _dated(dates: np.ndarray, zoned: bool, sheet: Sheet, layout: Layout) -> Clock:
    seconds = _unit(layout, sheet, "dates")
    if layout.start is not None:
        dates = np.append(dates, _start_date(layout, sheet, zoned))
    if np.datetime_data(dates.dtype)[0] != "ns" or not (dates.astype(np.int64) % 1000).any():
        dates = dates.astype("datetime64[us]")
    ticks = dates.astype(np.int64)
    per_unit = float(seconds * (10**6 if dates.dtype == "datetime64[us]" else 10**9))
    return Clock(dates, lambda later, earlier: _subtract(ticks[later], ticks[earlier]) / per_unit)


def _start_date(layout: Layout, sheet: Sheet, zoned: bool) -> np.ndarray:
    start, cells = layout.start, sheet.columns[layout.time]
    text = np.array([as_text(start)], TEXT)
    form = layout.dates if isinstance(start, str | int | float) else None
    if form is None and cells.dtype == TEXT and not re.match(r"\d{4}", text[0]):
        text = np.append(cells, text)  # the column may settle whether the day or the month comes first
    try:
        dates, start_zoned = read_dates(text, form)
    except BadCell:
        raise _bad_start(layout, sheet, "dates") from None
    if start_zoned != zoned and layout.dates not in EPOCHS:
        raise _bad_start(layout, sheet, f"dates with{'' if zoned else 'out'} a time zone")
    return dates[-1:]


def _bad_start(layout: Layout, sheet: Sheet, kind: str) -> DataError:
    return DataError(
        f"{sheet.source}: [data] start is {quoted(layout.start)}, but the times are {kind}. Write it like them."
    )


def _numeric(cells: np.ndarray, sheet: Sheet, layout: Layout) -> Clock:
    try:
        values, plain = read_numbers(cells, sheet.notation)
    except BadCells as bad:
        if cells.dtype != TEXT or looks_numeric(cells[bad.index]):
            raise
        cause = "is not a number, but the times above it are. Delete any row of totals or notes."
        raise BadCells(bad.indices, lambda index: f"{quoted(cells[index])} {cause}") from None
    refuse(np.isnan(values), cells, _EMPTY)
    _refuse_serial_dates(values, sheet, layout)
    if layout.start is not None:
        try:
            start, spelt = read_numbers(np.array([as_text(layout.start)], TEXT), Notation(decimal="."))
        except BadCell:
            raise _bad_start(layout, sheet, "numbers") from None
        if np.isnan(start[0]):
            raise _bad_start(layout, sheet, "numbers")
        values = np.append(values, start)
        plain = values if plain.dtype.kind == "f" else np.append(plain.astype(TEXT), spelt)
    return _exact(values, plain)


def _refuse_serial_dates(values: np.ndarray, sheet: Sheet, layout: Layout) -> None:
    """A model with a unit expects dates. Numbers pass as times in that unit, unless they look like exported dates."""
    name, low, high = (layout.time or sheet.first).lower(), values.min(), values.max()
    if layout.unit is None or layout.unit != "day" and layout.unit in name:
        return
    earliest, latest = (10_000, 80_000) if "date" in name else (25_569, 55_000)  # 1927 to 2119, or 1970 to 2050
    size = max(-low, high)
    if earliest < low <= high < latest:
        kind, form = "spreadsheet", "spreadsheet"
    elif ("date" in name or low > 1e8) and size > (1e11 if layout.unit == "second" else 1e8):
        kind, form = "Unix", "unix" + ("", " ms", " us", " ns")[np.searchsorted([1e11, 1e14, 1e17], size)]
    else:
        return
    raise BadCell(
        0,
        f'{values[0]:.15g} looks like a {kind} date, not a count of {layout.unit}s. Set [data] dates to "{form}" or, '
        "if the numbers are right, remove [data] unit.",
    )


def _exact(values: np.ndarray, plain: np.ndarray) -> Clock:
    """Subtract the decimals that were written, rather than the floats nearest to them."""
    if plain.dtype.kind in "iu":
        return Clock(plain, lambda later, earlier: _subtract(plain[later], plain[earlier]))
    # Decimals of up to 15 digits have distinct floats, so they can be recovered as whole numbers of 10^-places.
    if plain.dtype != TEXT or np.strings.str_len(plain).max() <= 16:
        for places in range(16):
            scale = 10.0**places
            if abs(values).max() >= 1e15 / scale:
                break
            ticks = np.rint(values * scale)
            if (ticks / scale == values).all():
                return _ticking(values if places else ticks.astype(np.int64), ticks, scale)
    if plain.dtype != TEXT:
        return _ticking(values, values, 1.0)
    if np.strings.isdigit(plain).all() and values.max() < 9e18:
        return _exact(values, plain.astype(np.int64))
    context = Context(prec=40)

    def between(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        pairs = (map(context.create_decimal, plain[index]) for index in (later, earlier))
        return np.fromiter(map(context.subtract, *pairs), float, len(later))

    return Clock(values, between)


def _ticking(shown: np.ndarray, ticks: np.ndarray, scale: float) -> Clock:
    return Clock(shown, lambda later, earlier: (ticks[later] - ticks[earlier]) / scale)


def _subtract(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a - b for any integers, as floats. Unsigned arithmetic wraps, so the larger less the smaller is exact."""
    size = (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(float)
    return np.where(a < b, -size, size)
