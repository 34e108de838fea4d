"""Times that the user picks, put among the rows of a table. Nothing is observed at them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zakai.io.calendars import Calendar
from zakai.model.table import Table
from zakai.numerics.trees import take
from zakai.transitions.time_grid import subdivide


def series_spans(table: Table) -> list[slice]:
    starts = np.flatnonzero(table.rows.starts_series).tolist()
    return [slice(*ends) for ends in zip(starts, [*starts[1:], len(table)], strict=True)]


def by_series(table: Table, rows: np.ndarray) -> list[np.ndarray]:
    """Some ascending rows, split where their series changes."""
    return np.split(rows, 1 + np.flatnonzero(np.diff(np.cumsum(table.rows.starts_series)[rows])))


def pick(table: Table, rows: np.ndarray) -> Table:
    """Some of the rows, in order and perhaps repeated."""
    first = np.diff(np.cumsum(table.rows.starts_series)[rows], prepend=0) > 0
    labels = take({name: getattr(table, name) for name in ("times", "numbers", "lines", "series", "flags")}, rows)
    return replace(table, rows=take(table.rows, rows)._replace(starts_series=first), **labels)


def insert(table: Table, calendar: Calendar, times: Sequence[np.ndarray]) -> Table:
    """Add each series' `times` but those that it has. None may be before the series' prior.

    The inputs hold there as they do anywhere between rows, and `after_row` does not apply.
    """
    count, starts = len(table), np.flatnonzero(table.rows.starts_series)
    series = np.append(
        np.cumsum(table.rows.starts_series) - 1, np.repeat(np.arange(len(starts)), list(map(len, times)))
    )
    when = np.concatenate([table.times, *(own for own in times if len(own))])
    order = np.lexsort((when, series))
    fresh = np.append(True, (np.diff(series[order]) != 0) | (when[order][1:] != when[order][:-1]))
    order = order[fresh | (order < count)]
    inserted = order >= count
    parent = np.maximum(np.cumsum(~inserted) - 1, starts[series[order]])
    when = when[order] if inserted.any() else table.times
    table = pick(table, parent)
    rows, offset = table.rows, calendar.between(when, table.times)
    # The time since the table's row before, or since the prior. So the table's own gaps stay exact.
    since = np.where(inserted & (offset > 0), offset, rows.dt + offset)
    gap = np.maximum(since - np.where(np.roll(inserted, 1) & ~rows.starts_series, np.roll(since, 1), 0), 0)
    rows = rows._replace(
        t=rows.t + offset,
        dt=gap,
        is_lead_in=rows.is_lead_in & (offset <= 0),
        y=np.where(inserted[:, None], np.nan, rows.y),
        inputs_during=np.where(inserted[:, None], rows.inputs, rows.inputs_during),
        inserted=inserted,
    )
    return replace(table, rows=rows, times=when)


def split(table: Table, pieces: np.ndarray) -> tuple[Table, np.ndarray]:
    """Cut each row's gap into so many pieces, whose ends bear that row's labels. Returns the old rows' places too."""
    rows = subdivide(table.rows, pieces)
    finer = pick(table, np.cumsum(rows.is_row) - rows.is_row)
    return replace(
        finer, rows=rows._replace(is_row=finer.rows.is_row, inserted=~rows.applies_after_row)
    ), np.flatnonzero(rows.is_row)


def foreseen(table: Table) -> Table:
    """Each row after a copy of it that observes nothing, and whose law is therefore the row's predicted one."""
    table = pick(table, np.repeat(np.arange(len(table)), 2))
    rows, copy = table.rows, np.arange(len(table)) % 2 == 0
    # A chain does not move into a row that is `opening` and has no gap.
    rows = rows._replace(
        dt=rows.dt * copy, is_lead_in=rows.is_lead_in | ~copy, y=np.where(copy[:, None], np.nan, rows.y), inserted=copy
    )
    return replace(table, rows=rows)
