"""Text as dates. A spelling is accepted only if the whole column leaves one way to read it.

Each distinct day and time of day is parsed once: as ISO 8601 if it can be, and otherwise by dateutil.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Context
from functools import cache, lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from zakai.io.numbers import looks_numeric, read_numbers
from zakai.io.sheet import Column, quoted

EPOCHS = {
    "spreadsheet": ("1899-12-30", 86_400_000, "ms"),
    "unix": ("1970-01-01", 10**6, "us"),
    "unix ms": ("1970-01-01", 1000, "us"),
    "unix us": ("1970-01-01", 1, "us"),
    "unix ns": ("1970-01-01", 1, "ns"),
}
"""Dates that are written as numbers: their zero, and their unit as so many ticks."""

_PLACES = "UTC GB Portugal Poland Europe/Athens Japan Australia/Sydney US/Eastern US/Central US/Mountain US/Pacific"
"""Those whose names for winter and summer time are known, such as CET and CEST."""

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?", re.ASCII)
_CLOCK_START = re.compile(r"[T\s,_](?:(?<=\dT)(?=\d)|\s*(?=\d\d?:\d\d))")
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d?)?[A-Z ]{,12}([+-][\d:]{1,5})?")
_FIGURES = re.compile(r"(?<!\d)(\d\d?)[\W_]+(\d\d?)[\W_]+(\d\d|\d{4})(?!\d)")
_IDLE = re.compile(r"st|nd|rd|th|of|at|m|[年月日]|(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_NO_ZONE = 86_400  # in place of an offset in seconds


def read_dates(column: Column, form: str | None) -> tuple[np.ndarray, tzinfo | None]:
    """datetime64, and the time zone of the latest if the text gave zones; if so the dates are in UTC."""
    cells = column.cells
    if form in EPOCHS:
        if looks_numeric(cells[0]):
            return _counted(column, form), None if form == "spreadsheet" else UTC
    # A workbook's own dates, and Python's, come in ISO form whatever the format of those in text.
    elif form and (form.startswith("%Y-%d") or not re.fullmatch(rf"{_ISO.pattern}\d*(Z|[+-]\d\d:\d\d)?", cells[0])):
        return _formatted(column, form)
    if all(map(_ISO.fullmatch, cells)):
        with suppress(ValueError):  # such as 30 February, whose row is named below
            return cells.astype("datetime64[us]"), None
    parts = (_CLOCK_START.split(cell, 1) for cell in cells)
    found = np.fromiter((_day(part[0]) + _clock(*part[1:]) for part in parts), (int, 5), len(cells))
    nanoseconds, offsets, zoned = found[:, 3], found[:, 4], found[:, 4] != _NO_ZONE
    dates = np.datetime64("0000-12-31") + _settled(found[:, :3] * (nanoseconds >= 0)[:, None], column).astype("m8[D]")
    if not re.search(r"\d{4}", _CLOCK_START.split(cells[0])[0]):
        dates = _one_century(dates)
    column.refuse(zoned != zoned[0], "{} and the first time differ: only one of them has a time zone.")
    since = (nanoseconds - zoned * offsets * 10**9).astype("timedelta64[ns]")
    if fine := (nanoseconds % 1000).any():
        outside = abs(dates.astype(int)) > 106_000
        column.refuse(outside, "{} is outside the years 1680 to 2260, within which nanoseconds can be kept.")
    dates = dates + (since if fine else since.astype("timedelta64[us]"))
    return dates, timezone(timedelta(seconds=int(offsets[dates.argmax()]))) if zoned[0] else None


def _counted(column: Column, form: str) -> np.ndarray:
    zero, size, tick = EPOCHS[form]
    context, most = Context(prec=40, traps=[]), 9 * 10**18 if tick == "ns" else size * 10**6 if tick == "ms" else 10**17
    ticks = [context.multiply(context.create_decimal(cell), size) for cell in read_numbers(column)[1]]
    faulty = [not (count.is_finite() and count.copy_abs() < most) for count in ticks]
    column.refuse(faulty, f'{{}} is not a date of the kind "{form}", which [data] dates gives.')
    return np.datetime64(zero) + np.array(list(map(round, ticks)), f"timedelta64[{tick}]")


def _formatted(column: Column, form: str) -> tuple[np.ndarray, tzinfo | None]:
    import pandas as pd

    text, whole = column.cells.astype(object), form.replace("%Y", "%G") if "%V" in form else form
    if re.search("%[UVW]", form) and not re.search("%[aAuw]", form):  # a week is taken at its first day
        text, whole = text + (" 0" if "%U" in form else " 1"), whole + " %w"
    try:
        dates = pd.to_datetime(text, format=whole, utc=True, errors="coerce").tz_convert(None).to_numpy()
    except (ValueError, re.error):
        raise column.fault(0, f'[data] dates is {quoted(form)}, which is not a format such as "%d/%m/%Y".') from None
    column.refuse(np.isnat(dates), f"{{}} is not a date of the form {quoted(form)}.")
    zone = pd.to_datetime(text[dates.argmax()], format=whole).tzinfo if "%z" in form.lower() else None
    return _one_century(dates) if "%y" in form else dates, zone


def _one_century(dates: np.ndarray) -> np.ndarray:
    """Years of two digits are read as 1969 to 2068. A record that runs through 1969 is moved to 1930 to 2029."""
    months = dates.astype("datetime64[M]")
    if np.ptp(months.astype(int)) < 12 * 90:
        return dates
    return np.where(months < np.datetime64("2030"), dates, months - np.timedelta64(100, "Y") + (dates - months))


@lru_cache(2**16)
def _day(text: str) -> tuple[int, ...]:
    """A day's ordinal if the day comes first, if the month does, and if the year does; 0 where it cannot."""
    if not (figures := _FIGURES.search(text)):
        return (_ordinal(text),) * 3
    a, b, c = figures.groups()
    orders = [(c, b, a)] * 3 if "." in figures[0] else [(c, b, a), (c, a, b), (a, b, c)]
    spelt = (f"{_year(y)}-{m:0>2}-{d:0>2}" if len(y) > 1 and len(d) < 3 else "?" for y, m, d in orders)
    return tuple(_ordinal(text.replace(figures[0], iso)) for iso in spelt)


def _year(digits: str) -> int:
    return int(digits) + (0 if len(digits) == 4 else 1900 if int(digits) >= 69 else 2000)


def _ordinal(text: str) -> int:
    """Of a day whose spelling leaves no order open, or 0. A longer period is taken at its first day."""
    with suppress(ValueError, ArithmeticError):
        text = re.sub(r"(?i)[ -]?W(\d\d?)$", lambda week: f"-W{week[1]:0>2}", text)
        if re.fullmatch(r"\d{4}-?(\d\d-?\d\d|W\d\d(-?\d)?)", text):
            return date.fromisoformat(text).toordinal()
        if re.fullmatch(r"\d{4}-\d{3}", text):
            day = datetime.strptime(text, "%Y-%j")
            return day.toordinal() * (day.year == int(text[:4]))
        from dateutil.parser import parse

        words = [word for word in re.findall(r"\d+|[^\W\d_]+", text.lower()) if not _IDLE.fullmatch(word)]
        if len(words) == 3 and "q" in words:
            year, quarter = sorted(set(words) - {"q"}, key=len, reverse=True)
            words = [year, str(3 * int(quarter) - 2)]
        full = any(re.fullmatch(r"\d{4}", word) for word in words)
        if len(words) in (3 - full, 3) and not (looks_numeric(text) or re.search(r"-\d+\.\d", text)):
            day = parse("-".join(words), default=datetime.min, ignoretz=True)
            if day.year > 1 and day.time() == time.min and (len(words) == 3 or day.day == 1):
                return day.replace(day.year if full else _year(f"{day.year % 100:02}")).toordinal()
    return 0


@lru_cache(2**17)
def _clock(text: str = "00:00") -> tuple[int, int]:
    """Nanoseconds since midnight, negative if the text is no time of day; and its zone's offset."""
    if fraction := re.fullmatch(r"(\d\d?:\d\d:\d\d?|\d{6})[.,](\d{1,9})0*([^\d.,].*|)", text):
        whole, offset = _clock(fraction[1] + fraction[3])
        return whole + int(fraction[2].ljust(9, "0")), offset
    # dateutil would take GMT+1 for a zone to the west.
    text = re.sub(r"\s*[\[(].*[\])]$|(GMT|UTC)\s*(?=[+-])|(?<=[APM])\.", "", text.upper())
    text, midnight = re.subn(r"^24(?=(:?00)*(?![\d:]))", "00", text)
    try:
        moment = datetime.combine(date.min, time.fromisoformat("" if re.search("[.,]", text) else text))
    except ValueError:
        from dateutil.parser import parse

        try:
            moment = parse(text if _CLOCK.fullmatch(text) else "", default=datetime.min, tzinfos=_zone)
        except (ValueError, LookupError, ArithmeticError):
            moment = datetime.max
    seconds = (moment.replace(tzinfo=None) - datetime.min).total_seconds()
    offset = _NO_ZONE if (ahead := moment.utcoffset()) is None else int(ahead.total_seconds())
    return (int(seconds + 86_400 * midnight) * 10**9, offset) if seconds < 86_400 else (-(10**9), 0)


@cache
def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    """A zone from its offset, or else from its name."""
    if name in (None, "UTC", "Z") or name == "GMT" and not offset:
        return None if offset is None else timezone(timedelta(seconds=offset))
    seasons = (datetime(2020, month, 1, tzinfo=ZoneInfo(place)) for place in _PLACES.split() for month in (1, 7))
    zones = {day.tzname(): timezone(day.utcoffset() or timedelta()) for day in seasons if offset is None}
    return zones[name]


def _settled(readings: np.ndarray, column: Column) -> np.ndarray:
    """The one reading, of those that `_day` gives, that fits every row."""
    cells, whole = column.cells, np.flatnonzero(readings.all(0))
    if not whole.size:
        unread = readings[:, (readings == 0).argmax(0).argmax()] == 0
        if readings[unread].any():  # day first here and month first there, which is no one series' fault
            raise column.fault(unread.argmax(), _unreadable(cells, int(unread.argmax())))
        column.refuse(unread, lambda index: _unreadable(cells, index))
    for other in whole[1:]:
        if (differ := np.flatnonzero(readings[:, whole[0]] != readings[:, other])).size:
            i, both = differ[0], [whole[0], other]
            days = " or ".join(f"{date.fromordinal(day):%d %B %Y}".lstrip("0") for day in readings[i, both])
            forms = " or ".join(f'"{_form(cells[i], ("dmy", "mdy", "ymd")[k])}"' for k in both)
            raise column.fault(i, f"{{}} could be {days}. Set [data] dates to {forms}.")
    return readings[:, whole[0]]


def _form(cell: str, order: str) -> str:
    """The `strptime` format that reads a cell of digits in the given order."""
    letters = iter([*order, "I" if re.search("(?i)[ap]m", cell) else "H", "M", "S"])
    cell = re.sub(r"(?<=:\d\d)(\s*)(Z|[+-]\d\d:?\d\d)$", r"\1%z", re.sub("(?i)[ap]m", "%p", cell))
    return re.sub(r"\d+", lambda digits: "%" + next(letters, "f").replace("y", "yY"[len(digits[0]) == 4]), cell)


def _unreadable(cells: np.ndarray, index: int) -> str:
    if index and looks_numeric(cells[index]):
        return "{} is a number, but the times above it are dates."
    if index:
        return "{} is not a date like those above it. Mend it, or delete the row if it holds totals or notes."
    if not re.search(r"\d", cells[0]) and len(cells) > 1 and re.search(r"\d", cells[1]):
        return "{} is not a number or a date. Delete any row of units, or name the time column in [data] time."
    return "{} is not a number or a date. Name the time's columns in [data] time, or give its format in [data] dates."
