"""One row's cells as numbers, by the rules for a whole table. What the earlier rows showed stands for their column."""

import datetime as dt
import math
from collections.abc import Sequence
from dataclasses import replace
from decimal import Context, Decimal
from typing import Any, NamedTuple, NoReturn

import numpy as np

from zakai.errors import DataError
from zakai.io.numbers import looks_numeric, read_numbers, shown_mark
from zakai.io.sheet import TEXT, BadCell, Notation, Sheet, as_cell, as_label, locate, quoted, refuse
from zakai.io.tables import require_time_first
from zakai.io.times import SECONDS, read_clock
from zakai.model.layout import Layout

_EXACT = Context(prec=60)
_EPOCH = dt.datetime(1970, 1, 1)
_NUMBERS = (float, int, np.float64, np.int64)


class Spelling(NamedTuple):
    """What the rows so far have shown."""

    time: str | None = None  # the column's name
    dated: bool | None = None
    mark: str | None = None  # of decimals
    examples: Sequence[str] = ()  # dates: the first, and the first whose day cannot be a month
    start: str | None = None  # the stamp of [data] start
    zoned: bool | None = None  # whether Python's dates have a time zone


class Reading(NamedTuple):
    """A row, understood."""

    number: int  # its place among the rows that are used, from 1
    line: int  # 0 if it has none
    label: str | None  # of its series
    stamp: Decimal  # its exact time: a number, or seconds since 1970
    time: Any  # the same, as a number or a datetime64
    values: list[float]  # the observations, then the inputs
    spelling: Spelling  # with what this row shows


class Feed:
    """Reading a row changes nothing. Whoever uses the row takes over its `spelling`."""

    def __init__(self, layout: Layout, columns: Sequence[str], source: str) -> None:
        self.layout, self.columns, self.source = layout, columns, source
        self.spelling = Spelling(mark=layout.decimal)
        self.wanted = [layout.time, *filter(None, [layout.series]), *columns, *layout.inputs]
        self._header: Sequence[Any] = ()

    def read(self, header: Sequence[Any], cells: Sequence[Any], number: int, line: int, separator: str) -> Reading:
        """The cells are text as in a file, or Python's values."""
        if header != self._header:
            self._locate(header, cells)
        self._at, self._separator = (number, line), separator
        own, spelling = [cells[i] for i in self._places], self.spelling
        label = self._label(own.pop(1)) if self.layout.series else None
        if spelling.mark is None and str in map(type, own):
            marked = (np.array([cell.strip()], TEXT) for cell in own if type(cell) is str and {*cell} & {*".,"})
            spelling = spelling._replace(mark=shown_mark(marked))
        points = spelling.mark == "." or spelling.mark is None and separator == ","

        if spelling.dated is False and _plain(own[0], points) is not None:
            stamp = _EXACT.create_decimal(str(own[0]).strip())
            time = own[0] if type(own[0]) is not str else _shown(stamp)
        elif _plain_date(own[0], spelling.zoned):
            naive = dt.datetime.combine(own[0].date(), own[0].time())
            ticks = (naive - _EPOCH - (own[0].utcoffset() or dt.timedelta())) // dt.timedelta(microseconds=1)
            stamp, time = Decimal(ticks).scaleb(-6, _EXACT), np.datetime64(ticks, "us")
        else:
            stamp, time, spelling = self._time(own[0], spelling)
        values = []
        for k in range(1, len(own)):
            value = _plain(own[k], points)
            values.append(self._number(k - len(own), own[k], spelling) if value is None else value)
        return Reading(number, line, label, stamp, time, values, spelling)

    def between(self, later: Decimal, earlier: Decimal, spelling: Spelling) -> float:
        """In the model's unit, rounded once."""
        span = _EXACT.subtract(later, earlier)
        return float(_EXACT.divide(span, SECONDS[self.layout.unit or "second"]) if spelling.dated else span)

    def refuse_time(self, reading: Reading, cause: str) -> NoReturn:
        self._at = reading.number, reading.line
        with self._sheet(self.layout.time, np.zeros(1), reading.spelling).reading(self.layout.time):
            raise BadCell(0, f"time {quoted(reading.time)} {cause}")

    def _locate(self, header: Sequence[Any], cells: Sequence[Any]) -> None:
        names, layout = [str(name).strip() for name in header], self.layout
        if not names:
            raise DataError(f"{self.source}: the row has no columns.")
        places = locate(names, self.wanted, self.source)
        if layout.time is None and self.spelling.time in names:
            places[0] = names.index(self.spelling.time)
        elif layout.time is None:
            places[0] = next((i for i, name in enumerate(names) if name or str(cells[i]).strip()), 0)  # past a margin
            require_time_first(names[places[0]], names, layout, self.columns, self.source)
        self._header, self._places, self._first = header, places, names[places[0]]

    def _sheet(self, name: str | None, cells: np.ndarray, spelling: Spelling, zoned: bool = False) -> Sheet:
        """One column, whose every fault is told of the row that is being read."""
        numbers, lines = (np.full(len(cells), place) for place in self._at)
        notation, zones = Notation(self._separator, spelling.mark), frozenset([name] * zoned)
        found = Sheet(self.source, {name: cells}, self._first, notation=notation, zoned=zones, numbers=numbers)
        return replace(found, lines=lines) if self._at[1] else found

    def _time(self, cell: Any, spelling: Spelling) -> tuple[Decimal, Any, Spelling]:
        layout, (cells, zoned) = self.layout, _moment(cell)
        text = cells.dtype == TEXT
        if text and spelling.dated is not None:
            cells = np.array([*spelling.examples, cells[0]], TEXT)
        sheet = self._sheet(layout.time, cells, spelling, zoned)
        clock = read_clock(sheet, layout)
        shown, dated = clock.shown[len(cells) - 1 :], clock.shown.dtype.kind == "M"
        with sheet.reading(layout.time):
            if spelling.dated not in (None, dated):
                kinds = ("a number", "dates") if spelling.dated else ("a date", "numbers")
                raise BadCell(0, f"{quoted(cell)} is {kinds[0]}, but the times before it are {kinds[1]}.")
            if not text and spelling.zoned not in (None, zoned):
                raise BadCell(0, f"{quoted(cell)} and the first time differ: only one of them has a time zone.")
            if not (dated or self._first):
                raise BadCell(0, "it has no name, so it may hold row numbers. Name the time column in [data] time.")
        if dated:
            places = 9 if shown.dtype == "datetime64[ns]" else 6
            stamps = [Decimal(ticks).scaleb(-places, _EXACT) for ticks in shown.astype(np.int64).tolist()]
            spelling = spelling if text else spelling._replace(zoned=zoned)
            late = len(spelling.examples) == 1 and shown[0].astype("M8[D]").item().day > 12
            if text and (late or not spelling.examples):
                spelling = spelling._replace(examples=(*spelling.examples, str(cells[-1])))
        else:
            stamps = [Decimal(str(value)) for value in shown.tolist()]
            if text and looks_numeric(cells[-1]):  # it may have more digits than a float
                stamps[0] = Decimal(read_numbers(cells[-1:], sheet.notation)[1][0])
        start = str(stamps[1]) if layout.start is not None else None
        spelling = spelling._replace(time=self._first, dated=dated, start=start)
        return stamps[0], shown[0] if dated else shown[0].item(), spelling

    def _label(self, cell: Any) -> str:
        if not (label := "" if _missing(cell) else as_label(cell)):
            with self._sheet(self.layout.series, np.zeros(1), self.spelling).reading(self.layout.series):
                raise BadCell(0, "the series is missing. Name it on every row.")
        return label

    def _number(self, k: int, cell: Any, spelling: Spelling) -> float:
        """`k` counts back from the end of the wanted columns."""
        needed = -k <= len(self.layout.inputs)
        if _missing(cell) and not needed:
            return math.nan
        if not isinstance(cell, str):
            spelling = spelling._replace(mark=".")
        with self._sheet(self.wanted[k], _text(cell), spelling).reading(self.wanted[k]) as cells:
            values = read_numbers(cells, Notation(self._separator, spelling.mark))[0]
            if needed:
                refuse(np.isnan(values), cells, "an input cannot be missing. Write its value on every row, 0 included.")
        return float(values[0])


def _plain(cell: Any, points: bool) -> float | None:
    """A finite number that needs no thought, or None."""
    if type(cell) is str:
        if not points or "_" in cell:
            return None
    elif type(cell) not in _NUMBERS:
        return None
    try:
        value = float(cell)
    except (ValueError, OverflowError):
        return None
    return value if math.isfinite(value) else None


def _plain_date(cell: Any, zoned: bool | None) -> bool:
    """Whether it is a Python date in whole microseconds, with a zone if those before it had one."""
    return isinstance(cell, dt.datetime) and not getattr(cell, "nanosecond", 0) and zoned == (cell.tzinfo is not None)


def _shown(stamp: Decimal) -> int | float:
    return int(stamp) if stamp.as_tuple().exponent == 0 else float(stamp)


def _missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or isinstance(cell, float) and cell != cell


def _text(cell: Any) -> np.ndarray:
    return np.array(
        ["" if _missing(cell) else as_cell(cell.item() if isinstance(cell, np.number) else cell).strip()], TEXT
    )


def _moment(cell: Any) -> tuple[np.ndarray, bool]:
    """A time as a column of one cell, and whether it is a date that had a zone."""
    zoned = getattr(cell, "tzinfo", None) is not None
    if _missing(cell) or not isinstance(cell, dt.date | dt.timedelta | np.datetime64 | np.timedelta64):
        return _text(cell), False
    if hasattr(cell, "to_numpy"):
        return np.array([cell.to_numpy()]), zoned
    if isinstance(cell, dt.datetime) and zoned:
        cell = cell.astimezone(dt.UTC).replace(tzinfo=None)
    return np.array([cell], "m8" if isinstance(cell, dt.timedelta | np.timedelta64) else "M8"), zoned
