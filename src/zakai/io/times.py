"""The time column, kept exact so that gaps do not depend on where the clock's zero lies."""

import re
from contextlib import suppress
from datetime import tzinfo
from decimal import Context, Decimal, localcontext
from typing import NamedTuple

import numpy as np

from zakai.errors import DataError
from zakai.io.dates import EPOCHS, read_dates
from zakai.io.numbers import is_missing, looks_numeric, read_numbers
from zakai.io.sheet import TEXT, Column, Sheet, as_text, as_texts, fold, quoted
from zakai.model.layout import UNITS, Layout

PARTS = {
    "year": "year yr yy yyyy jahr année annee año ano anno",
    "quarter": "quarter qtr",
    "month": "month mon mo mm monat mois mes mese period",
    "week": "week wk",
    "day": "day dy dd doy dayofyear yday jday tag jour día dia",
    "date": "date datum fecha data",
    "hour": "hour hr hh time clock hhmm hrmn hhmmss timeofday zeit uhrzeit heure hora ora",
    "minute": "minute min mi mn",
    "second": "second sec ss",
}
"""What tables call the parts of a date."""

_Y, _M, _D, _H = r"(1[6-9]|2[01])\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])"
_STAMPS = {
    "%Y%m%d": (rf"{_Y}{_M}{_D}(\.\d+)?", UNITS),
    "%Y%m%d%H%M": (rf"{_Y}{_M}{_D}{_H}[0-5]\d", UNITS),
    "%Y%m%d%H%M%S": (rf"{_Y}{_M}{_D}{_H}([0-5]\d){{2}}", UNITS),
    "%Y%m%d%H": (f"(?=19|20){_Y}{_M}{_D}{_H}", ("hour", "day")),
    "%Y%j": (_Y + r"(?!000)([0-2]\d\d|3[0-5]\d|36[0-6])", ("day", "week", "month", "year")),
    "%Y%m": (rf"{_Y}{_M}(\.0+)?", ("month", "year")),
    "%G%V": (_Y + r"(?!00)([0-4]\d|5[0-3])", ()),
    "%Y-%m": (f"{_Y}-{_M}", UNITS.keys() - {"week"}),
    "%G-%V": (rf"{_Y}-[0-5]\d", ()),
    "%y%m%d": (rf"\d\d{_M}{_D}", ()),
}
"""Dates that are written as digits alone: their pattern, and the units under which they can be nothing else."""

_EMPTY = "the time is missing. Give the row a time, or delete it."
_DURATION = re.compile(r"(?:-?\d{1,4} days?,? \+?)?\d{1,6}:[0-5]\d:[0-5]\d(?:\.\d{1,9})?", re.ASCII)
EXACT = Context(prec=60)


class Clock(NamedTuple):
    """The time of each row."""

    shown: np.ndarray  # numbers or datetime64
    ticks: np.ndarray  # the same, as numbers whose differences are exact: integers, floats or Decimals
    scale: int = 1  # ticks in 1, or in a second
    unit: int = 1  # seconds in the model's unit, for dates
    zone: tzinfo | None = None

    @property
    def dated(self) -> bool:
        return self.shown.dtype.kind == "M"

    def stamp(self, index: int) -> Decimal:
        """A time exactly: the number, or seconds since 1970."""
        return EXACT.divide(Decimal(str(self.ticks[index])), self.scale)

    def between(self, later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Gaps between the times at some indices, in the model's unit."""
        ticks = self.ticks
        if ticks.dtype.kind in "iu":
            ticks = ticks.astype(np.int64 if max(-int(ticks.min()), int(ticks.max())) < 2**62 else object)
        with localcontext(EXACT), np.errstate(over="ignore"):
            return (ticks[later] - ticks[earlier]).astype(float) / float(self.scale * self.unit)


def read_clock(sheet: Sheet, layout: Layout) -> Clock:
    """Read the time as numbers, dates or durations."""
    for column in map(sheet.column, layout.time_columns):
        column.refuse(is_missing(column.cells), _EMPTY)
    if len(layout.time_columns) > 1:
        column = Column(_joined(sheet, layout), layout.time_name or "", sheet)
    cells, form, first = column.cells, layout.dates, str(column.cells[0])
    if not form and _DURATION.fullmatch(first):
        cells = _durations(column)
        if not layout.time and (days := [name for name in sheet.header if fold(name) in ("date", "datum")]):
            raise column.fault(0, f'{{}} may be a time of day. Set [data] time, as to ["{days[0]}", "{column.name}"].')
    if cells.dtype.kind == "m":
        counts = cells / np.timedelta64(_unit(column, layout, "durations"), "s")
        return _exact(counts, counts)
    dates, zone = cells, sheet.zone
    if cells.dtype.kind != "M":
        form = form or (_stamp_form(column, layout) if len(layout.time_columns) == 1 else None)
        if looks_numeric(first) and not (form in EPOCHS or form and looks_numeric(re.sub("%[a-zA-Z]", "1", form))):
            return _numeric(column, layout)
        dates, zone = read_dates(column._replace(cells=_figures(cells)), None if form in ("%Y%m%d", "%Y-%m") else form)
    fine = dates.dtype == "datetime64[ns]" and (dates.view(np.int64) % 1000).any()
    dates = dates if fine else dates.astype("datetime64[us]")
    return Clock(dates, dates.view(np.int64), 10**9 if fine else 10**6, _unit(column, layout, "dates"), zone)


def read_time(given: object, layout: Layout, column: np.ndarray | None = None) -> Clock | None:
    """One time that is written like those of a table, as the last of a clock; None if it is no time.

    The table's `column` may settle whether the day or the month comes first.
    """
    text = np.array([as_text(given).strip()], TEXT)
    if column is not None and column.dtype == TEXT and not layout.dates and re.match(r"\d\d?\D\d\d?\D\d", text[0]):
        text = np.append(column, text)
    with suppress(DataError):
        sheet = Sheet("", ["time"], {None: text}, np.arange(len(text)), mark=".")
        return read_clock(sheet, Layout(unit=layout.unit, dates=layout.dates))
    return None


def read_start(sheet: Sheet, layout: Layout, clock: Clock) -> Decimal:
    """The stamp of `[data] start`, which must be of the clock's kind."""
    start = read_time(layout.start, layout if clock.dated else Layout(), sheet.columns.get(layout.time_name))
    kind = "dates" if clock.dated else "numbers"
    if start and start.dated == clock.dated:
        if (start.zone is None) == (clock.zone is None) or layout.dates in EPOCHS:
            return start.stamp(-1)
        kind += f" with{'out' * (clock.zone is None)} a time zone"
    raise DataError(
        f"{sheet.source}: [data] start is {quoted(layout.start)}, but the times are {kind}. Write it like them."
    )


def part_of_date(name: str | None) -> str:
    """Which of `PARTS` a column's name stands for, if any."""
    word = re.sub("^(utc|gmt|lst|local)|(utc|gmt|lst|local)$", "", fold(re.split(r"[(\[]", name or "")[0]))
    return next((part for part, words in PARTS.items() if word in words.split()), "")


def _figures(cells: np.ndarray) -> np.ndarray:
    """As text, and with 2024 for the 2024.0 of a column of floats."""
    texts = as_texts(cells)
    return np.array([text.removesuffix(".0") for text in texts], TEXT) if re.fullmatch(r"\d+\.0", texts[0]) else texts


def _joined(sheet: Sheet, layout: Layout) -> np.ndarray:
    """A date's parts as one text, which `[data] dates` describes if it is given."""
    parts = [_figures(sheet.columns[name]) for name in layout.time_columns]
    form, parts[0] = "{}", np.strings.replace(parts[0], " 00:00:00", "")
    if not layout.dates and re.fullmatch(r"\d{4}", parts[0][0]):
        periods = {"quarter": "{}-Q{}", "week": "{}-W{:0>2}", "day": "{}-{:0>3}"}
        form = periods.get(part_of_date(layout.time_columns[1]), "{}-{:0>2}" + "-{:0>2}" * (len(parts) > 2))
    for k, cells in enumerate(parts[form.count("{") :]):
        if layout.dates or not re.fullmatch(r"\d+(\.\d+)?", cells[0]):
            form += " {}"
        else:  # an hour such as 9, or with its minutes as in 930
            form += ":{:0>2}" if k else "T{:0>4}" if np.strings.str_len(cells).max() in (3, 4) else "T{:0>2}"
    return np.array([form.format(*row).replace("QQ", "Q") for row in zip(*parts, strict=True)], TEXT)


def _stamp_form(column: Column, layout: Layout) -> str | None:
    """The format of digits that are dates, such as 202312. Only a model with a unit expects any."""
    if layout.unit is None or not re.fullmatch(r"\d{4}(-\d\d|\d{2,10}(\.\d+)?)", as_text(column.cells[0])):
        return None
    cells = list(map(as_text, column.cells[:1000]))  # of which a few may be wrong, to be refused by their rows
    fitting = {form: sum(bool(re.fullmatch(own, cell)) for cell in cells) for form, (own, _) in _STAMPS.items()}
    forms = [form for form, count in fitting.items() if count > 0.9 * len(cells)]
    if forms and layout.unit in _STAMPS[forms[0]][1]:
        return forms[0]
    counts = layout.unit in ("second", "minute") and "date" not in column.name.lower()  # soon run to six digits
    if forms and (not counts or forms[0] == "%Y%m%d%H"):
        advice = " or ".join(f'"{form}"' for form in forms)
        raise column.fault(0, f"{{}} looks like a date, but its kind is not certain. Set [data] dates to {advice}.")
    return None


def _durations(column: Column) -> np.ndarray:
    """Such as 26:30:00 and 1 day, 2:30:00."""
    from pandas import Timedelta

    column.refuse([not _DURATION.fullmatch(cell) for cell in column.cells], "{} is not a duration like the first time.")
    return np.array([Timedelta(cell).value for cell in column.cells], "timedelta64[ns]")


def _unit(column: Column, layout: Layout, kind: str) -> int:
    if layout.unit is None:
        advice = f"Set [data] unit to one of: {', '.join(UNITS)}."
        raise column.fault(0, f"the times are {kind}, so the model must give its unit of time. {advice}")
    return UNITS[layout.unit]


def _numeric(column: Column, layout: Layout) -> Clock:
    """Numbers pass as times in the model's unit, unless they look like exported dates."""
    values, plain = read_numbers(column, "{} is not a number, but the times above it are. Delete any row of totals.")
    column.refuse(np.isnan(values), _EMPTY)
    if not (name := column.name.lower()):
        raise column.fault(0, "the first column has no name, so it may hold row names. Name the time in [data] time.")
    if layout.unit and (layout.unit == "day" or layout.unit not in name):
        low, high, size, form = values.min(), values.max(), abs(values).max(), None
        earliest, latest = (10_000, 80_000) if "date" in name else (25_569, 55_000)  # 1927 to 2119, or 1970 to 2050
        if earliest < low <= high < latest:
            kind, form = "spreadsheet", "spreadsheet"
        elif ("date" in name or low > 1e8) and size > (1e11 if layout.unit == "second" else 1e8):
            kind, form = "Unix", "unix" + ("", " ms", " us", " ns")[np.searchsorted([1e11, 1e14, 1e17], size)]
        if form:
            advice = f'Set [data] dates to "{form}" or, if the numbers are right, remove [data] unit.'
            raise column.fault(0, f"{{}} looks like a {kind} date, not a count of {layout.unit}s. {advice}")
    return _exact(values, plain)


def _exact(values: np.ndarray, plain: np.ndarray) -> Clock:
    """Keep the decimals that were written, rather than the floats nearest to them."""
    if plain.dtype.kind in "iu":
        return Clock(plain, plain)
    # Decimals of up to 15 digits have distinct floats, so they can be recovered as whole numbers of 10^-places.
    if plain.dtype != TEXT or np.strings.str_len(plain).max() <= 16:
        for scale in (10**places for places in range(16) if abs(values).max() < 1e15 / 10**places):
            ticks = np.rint(values * scale).astype(np.int64)
            if (ticks / scale == values).all():
                return Clock(values if scale > 1 else ticks, ticks, scale)
    if plain.dtype != TEXT:
        return Clock(values, values)
    if np.strings.isdigit(plain).all() and values.max() < 9e18:
        return _exact(values, plain.astype(np.int64))
    return Clock(values, np.array(list(map(EXACT.create_decimal, plain)), object))
