"""The rows at which to simulate, and their times as the model reads them back."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from typing import Any

import numpy as np

from zakai.errors import DataError, InputError
from zakai.io.calendars import Calendar, Step, read_date, read_number
from zakai.io.dates import EPOCHS
from zakai.io.inserting import insert, series_spans
from zakai.io.numbers import looks_numeric
from zakai.io.sheet import TEXT, Sheet, as_text
from zakai.io.tables import read_table
from zakai.io.times import part_of_date, read_clock
from zakai.model.layout import Layout
from zakai.model.table import Table


def schedule(layout: Layout, time: str, every: Any, until: Any = None, steps: int | None = None) -> Table:
    """Rows from `[data] start`, or 0: `steps` of them, or those up to `until`. `time` names their column."""
    _require_no_inputs(layout)
    start = 0 if layout.start is None else layout.start
    # Under `dates = "unix"` and the like, plain numbers would read back as dates.
    dated = layout.dates in EPOCHS or layout.start is not None and (layout.dates or not looks_numeric(as_text(start)))
    if dated and layout.unit is None:
        raise InputError("[data] start is a date, so the model must set [data] unit.")
    first, zone = read_date("[data] start", start, layout) if dated else (read_number("[data] start", start), None)
    calendar = Calendar(layout, bool(dated), zone)
    step = calendar.step(every, first)
    if steps is not None:
        later = calendar.after(first, step, steps - 1)
    elif (end := calendar.read("until", until, first)) >= first:
        later = calendar.ticks(first, end, step)
    else:
        raise InputError(f"until is {until}, which is before the start.")
    times = np.append(first, later)
    columns = {time: times} | ({layout.series: np.ones(len(times), int)} if layout.series else {})
    table = read_table(columns, Layout(time, layout.unit if dated else None, series=layout.series), ())
    return replace(table, source="the simulation", zone=zone)


def continued(table: Table, layout: Layout, every: Any, until: Any = None, steps: int | None = None) -> Table:
    """The table with further rows in each series, by default in its own calendar."""
    _require_no_inputs(layout)
    calendar, times = Calendar.of(table, layout), []
    usual: Step | None = calendar.usual_step(table) if every is None else None
    for last in (table.times[span][-1] for span in series_spans(table)):
        step = usual or calendar.step(1 if every is None else every, last)
        if steps is not None:
            times.append(calendar.after(last, step, steps))
        elif (end := calendar.read("until", until, last)) > last:
            times.append(calendar.ticks(last, end, step))
        else:
            raise InputError(
                f"until is {until}, which is not after the table's last row. Times up to that row come either from "
                "the table or from until, not from both."
            )
    table = insert(table, calendar, times)
    return replace(table, rows=table.rows._replace(inserted=None))


def _require_no_inputs(layout: Layout) -> None:
    if layout.inputs:
        raise InputError(f"The model reads the inputs {', '.join(layout.inputs)}: give a table of all the rows.")


def time_columns(table: Table, layout: Layout) -> dict[str, np.ndarray]:
    """The times under their name; and dates also in the model's format and columns, if that loses nothing."""
    plain, names = {table.time_name: table.times}, [name or table.time_name for name in layout.time_columns]
    if table.times.dtype.kind != "M" or layout.dates in EPOCHS or not layout.dates and len(names) == 1:
        return plain
    dates = [date.replace(tzinfo=table.zone and UTC) for date in table.times.astype("datetime64[us]").tolist()]
    forms = layout.dates.split(" ", len(names) - 1) if layout.dates else _usual_forms(names)
    texts = ([date.strftime(form.replace("%q", str((date.month + 2) // 3))) for date in dates] for form in forms)
    written: dict[Any, np.ndarray] = {name: np.array(text, TEXT) for name, text in zip(names, texts, strict=False)}
    with suppress(DataError, KeyError):
        sheet = Sheet("", names, written | {None: written[names[0]]}, table.numbers)
        clock = read_clock(sheet, replace(layout, start=None))
        if (clock.shown == table.times).all() and (clock.zone is None) == (table.zone is None):
            return plain | {name: text.astype(object) for name, text in written.items()}
    return plain


def _usual_forms(names: list[str]) -> list[str]:
    """How each part of a date is written in its column. %q is the quarter."""
    first, second = map(part_of_date, names[:2])
    day = ["%Y-%m-%d"]
    if first == "year" or first != "date" and len(names) > 2:
        day = {"quarter": ["%Y", "%q"], "week": ["%G", "%V"], "day": ["%Y", "%j"]}.get(second, ["%Y", "%m", "%d"])
    return day + (["%H:%M:%S%z"] if len(names) == 2 else ["%H", "%M", "%S"])
