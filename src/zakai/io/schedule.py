"""A table of evenly spaced times, with no observations; and times to and from the text of a model or a command."""

import math
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from typing import Any

import numpy as np

from zakai.errors import InputError
from zakai.io.dates import EPOCHS, read_dates
from zakai.io.export import dates_as_text
from zakai.io.numbers import looks_numeric
from zakai.io.sheet import TEXT, BadCell, as_text
from zakai.io.tables import read_table
from zakai.io.times import SECONDS
from zakai.model.layout import Layout
from zakai.model.table import Table

MOST_ROWS = 50_000_000


def schedule(layout: Layout, until: Any, every: Any, time: str) -> Table:
    """Rows from `[data] start`, or 0, up to `until`. After a start that is a date, `until` is a date or a duration."""
    if layout.inputs:
        raise InputError(f"The model reads the inputs {', '.join(layout.inputs)}: give a table that has them.")
    step = read_number("every", every)
    if step <= 0:
        raise InputError(f"every is {every!r}: it must be positive.")
    if layout.dates in EPOCHS and layout.start is None:  # numbers would read back as dates
        layout = replace(layout, start=0)
    dated = layout.start is not None and (layout.dates or not looks_numeric(as_text(layout.start)))
    if dated:
        if layout.unit is None:
            raise InputError("[data] start is a date, so the model must set [data] unit.")
        first, unit = read_date("[data] start", layout.start, layout), SECONDS[layout.unit] * 10**6
        duration = looks_numeric(as_text(until))
        span = (
            read_number("until", until)
            if duration
            else (read_date("until", until, layout) - first).astype(float) / unit
        )
    else:
        first = read_number("[data] start", layout.start or 0)
        span = read_number("until", until) - first
    if not 0 <= span / step < MOST_ROWS:
        fault = "is before the start" if span < 0 else f"would need more than {MOST_ROWS:,} rows"
        raise InputError(f"until is {until}, which {fault}.")
    times = steps_from(first, span, step, unit if dated else None)
    columns = {time: times} | ({layout.series: np.ones(len(times), int)} if layout.series else {})
    table = read_table(
        columns, replace(layout, time=time, start=None, dates=None, unit=layout.unit if dated else None), ()
    )
    return replace(table, source="the simulation")


def steps_from(first: Any, span: float, step: float, unit: int | None) -> np.ndarray:
    """Even times from `first`, over `span`. For dates, `unit` is the microseconds in a unit of time."""
    offsets = step * np.arange(math.floor(span / step * (1 + 1e-12)) + 1)
    if unit:
        return first + np.rint(offsets * unit).astype("timedelta64[us]")
    # So that three steps of 0.1 are written as 0.3.
    return np.round(first + offsets, 14 - math.floor(math.log10(max(abs(first), abs(first + span), step))))


def read_number(name: str, given: Any) -> float:
    try:
        value = float(given)
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{name} is {given!r}: it must be a finite number.")
    return value


def read_date(name: str, given: Any, layout: Layout) -> Any:
    return _read_date(name, given, layout)[0].astype("datetime64[us]")[0]


def written_times(times: np.ndarray, layout: Layout) -> np.ndarray:
    """Times that the model reads back as they are: in its format if that loses nothing, with a zone if it needs one."""
    if times.dtype.kind != "M":
        return times
    if layout.dates and layout.dates not in EPOCHS:
        text = [date.replace(tzinfo=UTC).strftime(layout.dates) for date in times.astype("datetime64[us]").tolist()]
        with suppress(BadCell):
            if (read_dates(np.array(text, TEXT), layout.dates)[0] == times).all():
                return np.array(text, object)
    with suppress(InputError):
        if layout.start is not None and _read_date("[data] start", layout.start, layout)[1]:
            return np.array([f"{text}{'T00:00' * (len(text) == 10)}Z" for text in dates_as_text(times)], object)
    return times


def _read_date(name: str, given: Any, layout: Layout) -> tuple[np.ndarray, bool]:
    form = layout.dates if isinstance(given, str) or layout.dates in EPOCHS else None
    try:
        return read_dates(np.array([as_text(given)], TEXT), form)
    except BadCell:
        raise InputError(f"{name} is {given!r}, which cannot be read as a date.") from None
