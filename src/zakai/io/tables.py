"""From a file or a frame to a checked `Table`: split into series, in time order, with exact gaps."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zakai.errors import DataError
from zakai.io.files import read_file
from zakai.io.frames import read_frame
from zakai.io.numbers import is_missing, shown_marks
from zakai.io.sheet import TEXT, Column, Sheet, as_label, locate, quoted
from zakai.io.times import EXACT, Clock, part_of_date, read_clock, read_start
from zakai.io.values import read_values
from zakai.model.layout import Layout
from zakai.model.table import Steps, Table

_COUNTER = re.compile(r"(?i)unnamed: \d+|\.\.\.1|index|id|row|rownames|#|no\.?|lat(itude)?|lon(gitude)?")
NO_PREVIOUS = "an input cannot be missing on a series' first row, where it has no previous value."
_TIMELY = ("t", "time", "date", "datetime", "timestamp")
_FINER = {"year": "month quarter week day", "month": "day", "day": "hour", "date": "hour", "hour": "minute"}
_FINER["minute"] = "second"
"""For each part of a date, those that may follow it."""


def read_table(data: Any, layout: Layout, columns: Sequence[str]) -> Table:
    """Read the observed `columns`, and those that `layout` names, from a path, a frame or a dict of columns."""
    if isinstance(data, Table):
        return data
    sheet = _sheet(data, layout, columns)
    return _table(sheet, layout, columns, *read_labels(sheet, layout))


def read_series(data: Any, layout: Layout, columns: Sequence[str]) -> tuple[Table, dict[Any, str]]:
    """The table of the series that can be read and, by label, the first fault in each of the others."""
    if isinstance(data, Table) or layout.series is None:
        return read_table(data, layout, columns), {}
    sheet = _sheet(data, layout, columns)
    faults: dict[Any, str] = {}
    labels, codes = read_labels(sheet, layout)
    assert labels is not None
    while len(codes):  # each pass removes every series with one kind of fault
        try:
            return _table(replace(sheet, series=codes), layout, columns, labels, codes), faults
        except DataError as error:
            if not error.rows:
                raise
            rows = list(error.rows)
            faults |= dict(zip(labels[rows].tolist(), error.rows.values(), strict=True))
        kept = ~np.isin(codes, codes[rows])
        sheet, labels, codes = sheet.keep(kept), labels[kept], codes[kept]
    raise DataError(next(iter(faults.values())))


def _sheet(data: Any, layout: Layout, columns: Sequence[str]) -> Sheet:
    filed = isinstance(data, str | os.PathLike)
    sheet = read_file(Path(data), layout, columns) if filed else read_frame(data, layout, columns, "data")
    require_time_first(sheet.header, layout, columns, sheet.source)
    texts = (cells for name, cells in sheet.columns.items() if cells.dtype == TEXT and name != (layout.series or ""))
    sheet.mark = layout.decimal or shown_marks(cells[:1000] for cells in texts)
    return sheet


def _table(sheet: Sheet, layout: Layout, columns: Sequence[str], labels: np.ndarray | None, codes: np.ndarray) -> Table:
    clock = read_clock(sheet, layout)
    order, first, gap = _arrange(sheet, layout, clock, codes)
    t = clock.between(order, order[first][np.cumsum(first) - 1]) if clock.dated else clock.shown[order]
    values = np.reshape(read_values(sheet, layout, columns, {}), (-1, len(order))).T[order]
    y, inputs, flags = np.split(values, [len(columns), len(columns) + len(layout.inputs)], 1)
    for name, column in zip(layout.inputs, inputs.T, strict=True):
        if (empty := np.isnan(column)).any():
            sheet.column(name).refuse((empty & first)[np.argsort(order)], NO_PREVIOUS)
            column[:] = column[np.maximum.accumulate(np.arange(len(order)) * ~empty)]
    held = inputs[np.arange(len(order)) - ~first]
    return Table(
        source=sheet.source,
        rows=Steps(t.astype(float), gap, first, first.copy(), np.ones(len(order), bool), y.copy(), inputs.copy(), held),
        time_name=layout.time_name or sheet.header[0].lstrip("# ") or "time",
        times=clock.shown[order],
        numbers=sheet.numbers[order],
        lines=None if sheet.lines is None else sheet.lines[order],
        series_name=layout.series,
        series=None if labels is None else labels[order],
        zone=clock.zone,
        flags=dict(zip(layout.flags, flags.T, strict=True)),
    )


def require_time_first(header: Sequence[str], layout: Layout, columns: Sequence[str], source: str) -> None:
    """By default the time is the first column. Refuse that where the header speaks against it."""
    if layout.time is not None:
        return
    uses = [*columns, *filter(None, [layout.series])]
    observed, inputs = (set(locate(header, names, source).values()) for names in (uses, layout.inputs))
    others = [name for i, name in enumerate(header) if i and i not in observed]
    rivals = [name for name in others if name.casefold() in _TIMELY and header.index(name) not in inputs]
    parts = _date_parts([header[0].lstrip("# "), *others])
    advice = "Name the time column in [data] time."
    if 0 in observed:
        doubt = "the model has another use for it"
    elif rivals and (0 in inputs or _COUNTER.fullmatch(header[0])):
        doubt = f"there is also a column {quoted(rivals[0])}"
    elif len(parts) > 1:
        doubt = f"there is also a column {quoted(next(name for name in parts if name in others))}"
        advice = f"Set [data] time = {json.dumps(parts, ensure_ascii=False)} to join them, or name one alone."
    else:
        return
    raise DataError(f"{source}: the first column, {quoted(header[0])}, would be the time, but {doubt}. {advice}")


def _date_parts(names: list[str]) -> list[str]:
    """The columns that would make a date together with the first, from the coarsest."""
    prefix = re.sub("(?i)(date|year)$", "", names[0]) if not part_of_date(names[0]) else ""  # sample_date, sample_time
    named = {part_of_date(name.removeprefix(prefix)): name for name in reversed(names)}
    first = next(part for part, name in named.items() if name == names[0])
    named |= {"minute": "mm"} if named.get("month") == "MM" and "mm" in names else {}  # as NOAA's buoys have them
    chain = ["year" if first in ("month", "day") and "year" in named and "date" not in named else first]
    while finer := [part for part in _FINER.get(chain[-1], "").split() if part in named]:
        chain.append(finer[0])
    return [named[part] for part in chain] if first in chain and first != "hour" else []


def read_labels(sheet: Sheet, layout: Layout) -> tuple[np.ndarray | None, np.ndarray]:
    """Each row's series, and a code for it that counts from 0."""
    if layout.series is None:
        return None, np.zeros(len(sheet.numbers), int)
    column, cells = sheet.column(layout.series), sheet.columns[layout.series]
    column.refuse(cells == "" if cells.dtype == TEXT else np.isnan(cells), "the series is missing. Name it.")
    if layout.missing != ():
        column.refuse(is_missing(cells), "the series is missing. If {} is its name, set [data] missing = [].")
    if cells.dtype != TEXT:
        return cells, np.unique(cells, return_inverse=True)[1]
    seen: dict[str, int] = {}
    changes = np.append(True, cells[1:] != cells[:-1])
    codes = np.array([seen.setdefault(as_label(cell), len(seen)) for cell in cells[changes]])[np.cumsum(changes) - 1]
    whole = all(label.isdecimal() and len(label) < 19 and str(int(label)) == label for label in seen)
    return np.array(list(map(int, seen)) if whole else list(seen), int if whole else object)[codes], codes


def _arrange(sheet: Sheet, layout: Layout, clock: Clock, codes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows' order, which of them start a series, and their gaps."""
    index, cells = np.arange(len(codes)), sheet.columns.get(layout.time_name, clock.shown)
    column = Column(cells, layout.time_name or sheet.header[0], sheet)
    order, first, gap = _group(index, codes, clock)
    newest_first, rank = (gap < 0).sum() > (gap > 0).sum(), np.argsort(order)
    advice = " within each series" if layout.series else " or, if there are several series, set [data] series"
    advice = ", in a table that runs newest first" * int(newest_first) + f". Sort the rows by time{advice}."
    wrong = (gap > 0 if newest_first else gap < 0)[rank]
    column.refuse(wrong, lambda row: f"time {{}} is out of order after {quoted(cells[order[rank[row] - 1]])}{advice}")
    if newest_first:
        order, first, gap = _group(index[::-1], codes, clock)
        rank = np.argsort(order)
    if layout.start is not None:
        start = read_start(sheet, layout, clock)
        gap[first] = [EXACT.divide(EXACT.subtract(clock.stamp(row), start), clock.unit) for row in order[first]]
    column.refuse(gap[rank] < 0, f"time {{}} is before [data] start, {quoted(layout.start)}.")
    column.refuse(np.isinf(gap[rank]), "time {} is too far from the time before it.")
    return order, first, gap


def _group(index: np.ndarray, codes: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bring each series' rows together, keeping their order in `index`, and the series in order of appearance."""
    appears = np.full(codes.max() + 1, len(index))
    np.minimum.at(appears, codes[index], np.arange(len(index)))
    order = index[np.argsort(appears[codes[index]], kind="stable")]
    first = np.append(True, np.diff(codes[order]) != 0)
    return order, first, clock.between(order, order[np.arange(len(order)) - ~first])
