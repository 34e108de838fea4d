"""From a file or a frame to a checked `Table`: split into series, in time order, with exact gaps."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zakai.errors import DataError
from zakai.io.files import read_file
from zakai.io.frames import read_frame
from zakai.io.numbers import read_numbers
from zakai.io.sheet import TEXT, BadCell, Sheet, quoted, refuse
from zakai.io.times import Clock, read_clock
from zakai.model.model import Layout
from zakai.model.table import Rows, Table


def read_table(data: Any, layout: Layout, columns: Sequence[str]) -> Table:
    """Read the observed `columns`, and those that `layout` names, from a path, a frame or a dict of columns."""
    series = [] if layout.series is None else [layout.series]
    wanted = list(dict.fromkeys([layout.time, *series, *layout.inputs, *columns]))
    sheet = read_file(Path(data), wanted) if isinstance(data, str | os.PathLike) else read_frame(data, wanted)
    count = len(sheet.columns[layout.time])
    if not count:
        raise DataError(f"{sheet.source}: there are no rows below the header.")
    if layout.time is None and any(sheet.columns[None] is sheet.columns[name] for name in (*series, *columns)):
        raise DataError(
            f"{sheet.source}: the first column, {quoted(sheet.first)}, would be the time, but the model has another "
            "use for it. Name the time column in [data] time."
        )
    clock = read_clock(sheet, layout)
    if layout.time is None and not sheet.first and clock.shown.dtype.kind != "M":
        raise DataError(
            f"{sheet.source}: the first column has no name, so it may hold row numbers rather than times. "
            "Name the time column in [data] time."
        )
    labels, codes = (None, np.zeros(count, int)) if layout.series is None else _series(sheet, layout.series)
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
        real=np.ones(count, bool),
        y=_matrix(sheet, columns, order, complete=False),
        inputs=inputs,
        held=inputs[np.arange(count) - ~first],
    )
    return Table(
        source=sheet.source,
        rows=rows,
        time_name=layout.time or sheet.first or "time",
        times=clock.shown[order],
        numbers=order + 1,
        lines=None if sheet.lines is None else sheet.lines[order],
        series_name=layout.series,
        series=None if labels is None else labels[order],
    )


def _matrix(sheet: Sheet, names: Sequence[str], order: np.ndarray, complete: bool) -> np.ndarray:
    matrix = np.empty((len(order), len(names)))
    for j, name in enumerate(names):
        with sheet.reading(name) as cells:
            values, _ = read_numbers(cells, sheet.semicolons)
            if complete:
                refuse(np.isnan(values), cells, "an input cannot be missing. Write its value on every row, 0 included.")
        matrix[:, j] = values[order]
    return matrix


def _series(sheet: Sheet, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's label, and a code for it that counts from 0."""
    with sheet.reading(name) as cells:
        text = cells.dtype == TEXT
        refuse(cells == "" if text else np.isnan(cells), cells, "the series is missing. Name it on every row.")
    if not text:
        return cells, np.unique(cells, return_inverse=True)[1]
    seen: dict[str, int] = {}
    codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), int, len(cells))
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
            i = wrong[order[wrong].argmin()]
            advice = " within each series" if layout.series else " or, if there are several series, set [data] series"
            raise BadCell(
                order[i],
                f"time {quoted(cells[order[i]])} is out of order after {quoted(cells[order[i - 1]])}"
                f"{', in a table that runs newest first' if newest_first else ''}. Sort the rows by time{advice}.",
            )
        if newest_first:
            order, first, gap = _group(index[::-1], codes, clock)
        if layout.start is not None:
            gap[first] = clock.between(order[first], np.full(first.sum(), -1))
        for faulty, cause in (
            (gap < 0, f"is before [data] start, {quoted(layout.start)}."),
            (np.isinf(gap), "is too far from the time before it."),
        ):
            if faulty.any():
                row = order[faulty.argmax()]
                raise BadCell(row, f"time {quoted(cells[row])} {cause}")
    return order, first, gap


def _group(index: np.ndarray, codes: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bring each series' rows together, keeping their order in `index`, and the series in order of appearance."""
    appears = np.full(codes.max() + 1, len(index))
    np.minimum.at(appears, codes[index], np.arange(len(index)))
    order = index[np.argsort(appears[codes[index]], kind="stable")]
    first = np.append(True, np.diff(codes[order]) != 0)
    with np.errstate(over="ignore"):
        return order, first, clock.between(order, order[np.arange(len(order)) - ~first])
