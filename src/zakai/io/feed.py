"""A stream's row, read as a table of one row. What the earlier rows showed stands for the rest of each column."""

import datetime as dt
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn

import numpy as np

from zakai.errors import DataError
from zakai.io.frames import cells_of
from zakai.io.numbers import MISSING, shown_marks
from zakai.io.sheet import TEXT, Column, Sheet, as_label, as_texts, locate, margin
from zakai.io.tables import NO_PREVIOUS, read_labels, require_time_first
from zakai.io.times import EXACT, read_clock, read_start
from zakai.io.values import Ranges, missing_codes, read_values
from zakai.model.layout import UNITS, Layout

_EPOCH = dt.datetime(1970, 1, 1)
_NUMBERS = (float, int, np.float64, np.int64)


class Spelling(NamedTuple):
    """What the rows so far have shown."""

    time: str | None = None  # the first column's name
    dated: bool | None = None
    mark: str | None = None  # of decimals
    examples: Sequence[str] = ()  # dates whose order is open: the first, and the first whose day cannot be a month
    start: str | None = None  # the stamp of [data] start
    zoned: bool | None = None  # whether the dates have a time zone
    ranges: Ranges = {}


class Reading(NamedTuple):
    """A row, understood."""

    number: int  # its place among the rows that are used, from 1
    line: int  # 0 if it has none
    label: str | None  # of its series
    stamp: Decimal  # its exact time: a number, or seconds since 1970
    time: Any  # the same, as a number or a datetime64
    values: list[float]  # the observations, then the inputs. An input is NaN where its previous value holds
    spelling: Spelling  # with what this row shows


class Feed:
    """Reading a row changes nothing. Whoever uses the row takes over its `spelling`.

    Cells that need no thought, given the rows before, are taken as they are. The others go to the reader of tables.
    """

    def __init__(self, layout: Layout, columns: Sequence[str], source: str) -> None:
        self.layout, self.columns, self.source = layout, columns, source
        self.spelling, self.wanted = Spelling(mark=layout.decimal), layout.wanted(columns)
        self._header: Sequence[Any] = ()
        self._numeric, self._doubtful = [*columns, *layout.inputs], {None, *missing_codes(layout).tolist()}
        self._doubtful |= {_plain(code, ",") for code in layout.missing or () if code}

    def read(self, header: Sequence[Any], cells: Sequence[Any], number: int, line: int, separator: str) -> Reading:
        """The cells are text as in a file, or Python's values."""
        if header != self._header:
            self._locate(header, cells)
        row, layout, spelling = {name: cells[i] for name, i in self._places.items()}, self.layout, self.spelling
        self._at = number, line, separator
        if spelling.mark is None and str in map(type, cells):
            texts = (cell for name, cell in row.items() if type(cell) is str and name != (layout.series or ""))
            spelling = spelling._replace(mark=shown_marks([text.strip()] for text in texts))
        mark = spelling.mark or "." * (separator == ",")
        label = as_label(row[layout.series]) if layout.series else None
        if label in MISSING:
            read_labels(self._sheet(row, [layout.series], spelling), layout)
        stamp, time, spelling = self._time(row, mark, spelling)
        return Reading(number, line, label, stamp, time, *self._values(row, mark, spelling))

    def between(self, later: Decimal, earlier: Decimal, spelling: Spelling) -> float:
        """In the model's unit, rounded once."""
        span = EXACT.subtract(later, earlier)
        return float(EXACT.divide(span, UNITS[self.layout.unit or "second"]) if spelling.dated else span)

    def filled(self, reading: Reading, previous: Sequence[float]) -> list[float]:
        """A row's values, with each empty input as it is among the `previous` values of its series."""
        values = list(reading.values)
        for k in range(len(self.columns), len(values)):
            if math.isnan(values[k]):
                values[k] = previous[k] if len(previous) else self._refuse(reading, self._numeric[k], NO_PREVIOUS)
        return values

    def refuse_time(self, reading: Reading, cause: str) -> NoReturn:
        self._refuse(reading, self.layout.time_name or self._names[0], "time {} " + cause)

    def _refuse(self, reading: Reading, name: str, cause: str) -> NoReturn:
        self._at = reading.number, reading.line, ","
        raise Column(np.array([reading.time]), name, self._sheet({}, [], reading.spelling)).fault(0, cause)

    def _locate(self, header: Sequence[Any], cells: Sequence[Any]) -> None:
        if not (names := [str(name).strip() for name in header]):
            raise DataError(f"{self.source}: the row has no columns.")
        places = locate(names, self.wanted, self.source)
        first = names.index(self.spelling.time) if self.spelling.time in names else margin(names, cells)
        if self.spelling.time not in names:
            require_time_first(names[first:], self.layout, self.columns, self.source)
        self._header, self._names = header, names[first:]
        self._places = {name: first if name is None else i for name, i in places.items()}

    def _sheet(self, row: Mapping[Any, Any], names: Sequence[str | None], spelling: Spelling) -> Sheet:
        """Some cells as a table, whose every fault is told of the row that is being read."""
        (number, line, separator), rows = self._at, 1 + len(spelling.examples)
        columns = {name: cells_of([row[name]], f"{self.source}, row {number}") for name in names}
        lines = np.full(rows, line) if line else None
        return Sheet(self.source, self._names, columns, np.full(rows, number), lines, separator, spelling.mark)

    def _values(self, row: Mapping[Any, Any], mark: str, spelling: Spelling) -> tuple[list[float], Spelling]:
        """The observations and inputs, and the spelling with each column's range widened to them."""
        layout, ranges = self.layout, spelling.ranges
        values: list[Any] = [_plain(row[name], mark) for name in self._numeric]
        if layout.observed or not self._doubtful.isdisjoint(values) or math.isnan(sum(values[len(self.columns) :])):
            sheet = self._sheet(row, [*self._numeric, *layout.flags], spelling)
            values = [column.item() for column in read_values(sheet, layout, self.columns, ranges)[: len(values)]]
        for name, value in zip(self._numeric, values, strict=True):
            low, high = ranges.get(name, (math.inf, -math.inf))
            if value < low or value > high:
                spelling = spelling._replace(ranges={**spelling.ranges, name: (min(low, value), max(high, value))})
        return values, spelling

    def _time(self, row: Mapping[Any, Any], mark: str, spelling: Spelling) -> tuple[Decimal, Any, Spelling]:
        layout, name = self.layout, self.wanted[0]
        cell = row.get(layout.time)  # None if the date has several parts
        if spelling.dated is False and (value := _plain(cell, mark)) is not None and value == value:
            stamp = EXACT.create_decimal(str(cell).strip().replace(",", "."))
            return stamp, int(stamp) if stamp.as_tuple().exponent == 0 and type(cell) is not float else value, spelling
        if isinstance(cell, dt.datetime) and spelling.zoned == bool(cell.tzinfo) and not getattr(cell, "nanosecond", 0):
            naive = dt.datetime.combine(cell.date(), cell.time())
            ticks = (naive - _EPOCH - (cell.utcoffset() or dt.timedelta())) // dt.timedelta(microseconds=1)
            return Decimal(ticks).scaleb(-6, EXACT), np.datetime64(ticks, "us"), spelling

        sheet, examples = self._sheet(row, layout.time_columns, spelling), spelling.examples
        if examples:
            sheet.columns = {own: np.repeat(cells, len(examples) + 1) for own, cells in sheet.columns.items()}
            sheet.columns[name] = np.array([*examples, as_texts(sheet.columns[name])[0]], TEXT)
        clock, column = read_clock(sheet, layout), sheet.column(name)
        time, zoned = clock.shown[-1], clock.zone is not None if clock.dated else None
        if spelling.dated not in (None, clock.dated):
            kinds = ("a number", "dates") if spelling.dated else ("a date", "numbers")
            raise column.fault(-1, f"{{}} is {kinds[0]}, but the times before it are {kinds[1]}.")
        if spelling.zoned not in (None, zoned):
            raise column.fault(-1, "{} and the first time differ: only one of them has a time zone.")
        if clock.dated and not (layout.dates or (text := str(column.cells[-1]))[:4].isdigit()) and len(examples) < 2:
            examples = (*examples, text) if not examples or time.astype("M8[D]").item().day > 12 else examples
        start = spelling.start or (None if layout.start is None else str(read_start(sheet, layout, clock)))
        spelling = Spelling(self._names[0], clock.dated, spelling.mark, examples, start, zoned, spelling.ranges)
        return clock.stamp(-1), time if clock.dated else time.item(), spelling


def _plain(cell: Any, mark: str) -> float | None:
    """A number that needs no thought under this decimal mark, NaN for an empty cell, or else None."""
    if type(cell) is str:
        if "_" in cell or "." in cell and mark != ".":
            return None
        cell = cell.replace(",", ".") if mark == "," else cell or "nan"
    elif type(cell) not in _NUMBERS:
        return math.nan if cell is None else None
    try:
        value = float(cell)
    except (ValueError, OverflowError):
        return None
    return None if math.isinf(value) else value
