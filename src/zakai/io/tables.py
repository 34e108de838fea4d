"""From a file or a frame to a checked `Table`: split into series, in time order, with exact gaps."""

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
from zakai.io.numbers import read_numbers, shown_mark
from zakai.io.sheet import TEXT, BadCells, Notation, Sheet, as_label, locate, quoted, refuse
from zakai.io.times import Clock, read_clock
from zakai.model.layout import Layout
from zakai.model.table import Rows, Table

_COUNTER = re.compile(r"(?i)unnamed: \d+|\.\.\.1|index|id|row|rownames|#|no\.?")
_TIMELY = ("t", "time", "date", "datetime", "timestamp")


def read_table(data: Any, layout: Layout, columns: Sequence[str]) -> Table:
    """Read the observed `columns`, and those that `layout` names, from a path, a frame or a dict of columns."""
    if isinstance(data, Table):
        return data
    sheet = _sheet(data, layout, columns)
    return _table(sheet, layout, columns, *_series(sheet, layout))


def read_series(data: Any, layout: Layout, columns: Sequence[str]) -> tuple[Table, dict[Any, str]]:
    """The table of the series that can be read and, by label, the first fault in each of the others."""
    if isinstance(data, Table) or layout.series is None:
        return read_table(data, layout, columns), {}
    sheet = _sheet(data, layout, columns)
    faults: dict[Any, str] = {}
    labels, codes = _series(sheet, layout)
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
    series = [] if layout.series is None else [layout.series]
    wanted = list(dict.fromkeys([layout.time, *series, *layout.inputs, *columns]))
    sheet = read_file(Path(data), wanted, layout) if isinstance(data, str | os.PathLike) else read_frame(data, wanted)
    if not len(sheet.columns[layout.time]):
        raise DataError(f"{sheet.source}: there are no rows below the header.")
    if layout.time is None:
        require_time_first(sheet.first, sheet.header, layout, columns, sheet.source)
    decimal = layout.decimal or shown_mark(cells for name, cells in sheet.columns.items() if name not in series)
    return replace(sheet, notation=Notation(sheet.notation.separator, decimal))


def _table(sheet: Sheet, layout: Layout, columns: Sequence[str], labels: np.ndarray | None, codes: np.ndarray) -> Table:
    clock = read_clock(sheet, layout)
    if layout.time is None and not sheet.first and clock.shown.dtype.kind != "M":
        raise DataError(
            f"{sheet.source}: the first column has no name, so it may hold row numbers rather than times. "
            "Name the time column in [data] time."
        )
    order, first, gap = _arrange(sheet, layout, clock, codes)

    t = clock.shown[order]
    if t.dtype.kind == "M":
        t = clock.between(order, order[first][np.cumsum(first) - 1])
    inputs = _matrix(sheet, layout.inputs, order, complete=True)
    rows = Rows(
        t=t.astype(float),
        gap=gap,
        first=first,
        opening=first.copy(),
        real=np.ones(len(order), bool),
        y=_matrix(sheet, columns, order, complete=False),
        inputs=inputs,
        held=inputs[np.arange(len(order)) - ~first],
    )
    return Table(
        source=sheet.source,
        rows=rows,
        time_name=layout.time or sheet.first or "time",
        times=clock.shown[order],
        numbers=order + 1 if sheet.numbers is None else sheet.numbers[order],
        lines=None if sheet.lines is None else sheet.lines[order],
        series_name=layout.series,
        series=None if labels is None else labels[order],
    )


def require_time_first(first: str, header: Sequence[str], layout: Layout, columns: Sequence[str], source: str) -> None:
    """By default the time is the first column. Refuse that where the header speaks against it."""
    names, others = [name.strip() for name in header], [*columns, *filter(None, [layout.series])]

    def claimed(wanted: Sequence[str]) -> set[str]:
        return {names[i] for i in locate(names, wanted, source)}

    observed, inputs, first = claimed(others), claimed(layout.inputs), first.strip()
    rival = next((name for name in names if name.casefold() in _TIMELY and name not in {first, *observed, *inputs}), "")
    if first in observed:
        doubt = "the model has another use for it"
    elif rival and (first in inputs or _COUNTER.fullmatch(first)):
        doubt = f"there is also a column {quoted(rival)}"
    else:
        return
    raise DataError(
        f"{source}: the first column, {quoted(first)}, would be the time, but {doubt}. "
        "Name the time column in [data] time."
    )


def _matrix(sheet: Sheet, names: Sequence[str], order: np.ndarray, complete: bool) -> np.ndarray:
    matrix = np.empty((len(order), len(names)))
    for j, name in enumerate(names):
        with sheet.reading(name) as cells:
            values, _ = read_numbers(cells, sheet.notation)
            if complete:
                refuse(np.isnan(values), cells, "an input cannot be missing. Write its value on every row, 0 included.")
        matrix[:, j] = values[order]
    return matrix


def _series(sheet: Sheet, layout: Layout) -> tuple[np.ndarray | None, np.ndarray]:
    """Each row's label, and a code for it that counts from 0."""
    if layout.series is None:
        return None, np.zeros(len(sheet.columns[layout.time]), int)
    with sheet.reading(layout.series) as cells:
        text = cells.dtype == TEXT
        refuse(cells == "" if text else np.isnan(cells), cells, "the series is missing. Name it on every row.")
    if not text:
        return cells, np.unique(cells, return_inverse=True)[1]
    seen: dict[str, int] = {}
    changes = np.append(True, cells[1:] != cells[:-1])
    codes = np.array([seen.setdefault(as_label(cell), len(seen)) for cell in cells[changes]])[np.cumsum(changes) - 1]
    whole = all(label.isdecimal() and len(label) < 19 and str(int(label)) == label for label in seen)
    return np.array(list(map(int, seen)) if whole else list(seen), int if whole else object)[codes], codes


def _arrange(sheet: Sheet, layout: Layout, clock: Clock, codes: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows' order, which of them start a series, and their gaps."""
    index = np.arange(len(codes))
    order, first, gap = _group(index, codes, clock)
    steps = gap[gap != 0]
    newest_first = (steps < 0).sum() > (steps > 0).sum()
    with sheet.reading(layout.time) as cells:
        if (wrong := np.flatnonzero(gap > 0 if newest_first else gap < 0)).size:
            before = np.empty_like(order)
            before[order] = np.roll(order, 1)
            advice = " within each series" if layout.series else " or, if there are several series, set [data] series"
            raise BadCells(
                np.sort(order[wrong]),
                lambda row: (
                    f"time {quoted(cells[row])} is out of order after {quoted(cells[before[row]])}"
                    f"{', in a table that runs newest first' if newest_first else ''}. Sort the rows by time{advice}."
                ),
            )
        if newest_first:
            order, first, gap = _group(index[::-1], codes, clock)
        if layout.start is not None:
            gap[first] = clock.between(order[first], np.full(first.sum(), -1))
        own = np.empty_like(gap)
        own[order] = gap
        refuse(own < 0, cells, f"time {{}} is before [data] start, {quoted(layout.start)}.")
        refuse(np.isinf(own), cells, "time {} is too far from the time before it.")
    return order, first, gap


def _group(index: np.ndarray, codes: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bring each series' rows together, keeping their order in `index`, and the series in order of appearance."""
    appears = np.full(codes.max() + 1, len(index))
    np.minimum.at(appears, codes[index], np.arange(len(index)))
    order = index[np.argsort(appears[codes[index]], kind="stable")]
    first = np.append(True, np.diff(codes[order]) != 0)
    with np.errstate(over="ignore"):
        return order, first, clock.between(order, order[np.arange(len(order)) - ~first])
