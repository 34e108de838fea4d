"""Text as dates. A spelling is accepted only if the whole column leaves one way to read it."""

import re
from datetime import date
from decimal import Context
from functools import cache, partial

import numpy as np

from zakai.io.numbers import looks_numeric
from zakai.io.sheet import BadCell, BadCells, quoted, refuse

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?", re.ASCII)
_CLOCK_START = re.compile(r"(?:T|[\s,_]+|^)(?=\d\d?:\d\d)")
_CLOCK = re.compile(
    r"(\d\d?):([0-5]\d)(?::([0-5]\d)(?:[.,](\d{1,9})0*)?)?\s*(?:([ap])\.?m\.?)?"
    r"\s*([a-z]{1,4})?\s*(?:([+-])([01]?\d)(?::?([0-5]\d))?(?:\s*[\[(].*[\])])?)?",
    re.IGNORECASE,
)
_ZONES = {
    name: hours
    for hours, names in {
        0: "z utc gmt wet", 1: "cet west bst", 2: "cest eet", 3: "eest", 9: "jst", 10: "aest", 11: "aedt",
        -4: "edt", -5: "est cdt", -6: "cst mdt", -7: "mst pdt", -8: "pst",
    }.items()
    for name in names.split()
}  # fmt: skip
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:n]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for n in (3, 4, None)}
_IDLE_WORDS = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b|\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bof\b|\bat\b")
_EPOCH = date(1970, 1, 1).toordinal()
_KEY = "[data] dates"

EPOCHS = {
    "spreadsheet": ("1899-12-30", 86_400_000, "ms"),
    "unix": ("1970-01-01", 10**6, "us"),
    "unix ms": ("1970-01-01", 1000, "us"),
    "unix us": ("1970-01-01", 1, "us"),
    "unix ns": ("1970-01-01", 1, "ns"),
}
"""Dates that are written as numbers: their zero, and their unit as so many ticks."""


def read_dates(cells: np.ndarray, form: str | None) -> tuple[np.ndarray, bool]:
    """datetime64, and whether the text gave time zones; if so the dates are in UTC."""
    if form in EPOCHS:
        if looks_numeric(cells[0]):
            return _counted(cells, form), form != "spreadsheet"
    # A workbook's own dates come in ISO form, whatever the format of those in text.
    elif form is not None and (form.startswith("%Y-%d") or not _ISO.fullmatch(cells[0].removesuffix("Z"))):
        return _formatted(cells, form), "%z" in form.lower()
    if all(map(_ISO.fullmatch, cells)):
        try:
            return cells.astype("datetime64[us]"), False
        except ValueError:  # such as 30 February: the general reader names the row
            pass
    day_codes: dict[str, int] = {}
    days, nanoseconds, zoned = np.empty(len(cells), int), np.empty(len(cells), int), np.empty(len(cells), bool)
    read_clock, unread = cache(_clock), []
    for i, cell in enumerate(cells):
        day, *clock = _CLOCK_START.split(cell, maxsplit=1)
        days[i] = day_codes.setdefault(day, len(day_codes))
        if (found := read_clock(*clock)) is None:
            unread.append(i)
        else:
            nanoseconds[i], zoned[i] = found
    if unread:
        raise BadCells(np.array(unread), partial(_unreadable, cells))
    midnights = _days(list(day_codes), days, cells)
    if not any(re.search(r"\d{4}", day) for day in day_codes):
        midnights = _one_century(midnights)
    refuse(zoned != zoned[0], cells, "{} and the first time differ: only one of them has a time zone.")
    if (nanoseconds % 1000).any():
        outside = abs(midnights.astype(int)) > 106_000
        refuse(outside, cells, "{} is outside the years 1680 to 2260, within which nanoseconds can be kept.")
        return midnights + nanoseconds.astype("timedelta64[ns]"), bool(zoned[0])
    return midnights + (nanoseconds // 1000).astype("timedelta64[us]"), bool(zoned[0])


def _counted(cells: np.ndarray, form: str) -> np.ndarray:
    zero, size, tick = EPOCHS[form]
    context, most = Context(prec=40, traps=[]), 9 * 10**18 if tick == "ns" else size * 10**6 if tick == "ms" else 10**17
    ticks = [context.multiply(context.create_decimal(cell), size) for cell in cells]
    faulty = np.array([not (count.is_finite() and count.copy_abs() < most) for count in ticks])
    refuse(faulty, cells, f'{{}} is not a date of the kind "{form}", which {_KEY} gives.')
    return np.datetime64(zero) + np.array(list(map(round, ticks)), f"timedelta64[{tick}]")


def _one_century(dates: np.ndarray) -> np.ndarray:
    """Years of two digits are read as 1969 to 2068. A record that runs through 1969 is moved to 1930 to 2029."""
    months = dates.astype("datetime64[M]")
    if np.ptp(months.astype(int)) < 12 * 90:
        return dates
    return np.where(months < np.datetime64("2030"), dates, months - np.timedelta64(100, "Y") + (dates - months))


def _formatted(cells: np.ndarray, form: str) -> np.ndarray:
    import pandas as pd

    try:
        found = pd.to_datetime(cells.astype(object), format=form, utc=True, errors="coerce")
    except (ValueError, re.error):
        raise BadCell(0, f'{_KEY} is {quoted(form)}, which is not a format such as "%d/%m/%Y".') from None
    dates = found.tz_convert(None).to_numpy()
    refuse(np.isnat(dates), cells, f"{{}} is not a date of the form {quoted(form)}, which {_KEY} gives.")
    return _one_century(dates) if "%y" in form else dates


def _clock(text: str = "0:00") -> tuple[int, bool] | None:
    """Nanoseconds since midnight, less any zone's offset, and whether there was a zone."""
    if not (match := _CLOCK.fullmatch(text)):
        return None
    hours, minutes, seconds, fraction, half, zone, sign, zone_hours, zone_minutes = match.groups("")
    hour = int(hours)
    if half and hour > 12 or hour > 24 or hour == 24 and int(minutes + seconds + fraction):
        return None
    if zone and (zone.lower() not in _ZONES or sign and _ZONES[zone.lower()]):
        return None
    if half:
        hour = hour % 12 + 12 * (half in "pP")
    offset = int(f"{sign}1") * (60 * int(zone_hours or 0) + int(zone_minutes or 0)) + 60 * _ZONES.get(zone.lower(), 0)
    whole = (60 * hour + int(minutes) - offset) * 60 + int(seconds or 0)
    return whole * 10**9 + int(fraction.ljust(9, "0")), bool(zone or sign)


def _days(spellings: list[str], codes: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Each row's day, from the distinct spellings. Every order of day, month and year is tried on all of them."""
    readings = {order: np.array([_day(text, order) for text in spellings])[codes] for order in ("dmy", "mdy", "ymd")}
    whole = {order: days for order, days in readings.items() if days.all()}
    if not whole:
        furthest = max(readings.values(), key=lambda days: (days == 0).argmax())
        if ((furthest == 0) & (sum(readings.values()) > 0)).any():  # day first here and month first there
            raise BadCell(index := int((furthest == 0).argmax()), _unreadable(cells, index))
        raise BadCells(np.flatnonzero(furthest == 0), partial(_unreadable, cells))
    (order, days), *others = whole.items()
    for other, rival in others:
        if (differ := np.flatnonzero(days != rival)).size:
            i = differ[0]
            first, second = (f"{date.fromordinal(day):%d %B %Y}".lstrip("0") for day in (days[i], rival[i]))
            raise BadCell(
                i,
                f"{quoted(cells[i])} could be {first} or {second}. "
                f'Set {_KEY} to "{_form(cells[i], order)}" or "{_form(cells[i], other)}".',
            )
    return (days - _EPOCH).astype("datetime64[D]")


def _day(text: str, order: str) -> int:
    """The ordinal of a day, or 0 if it cannot be read. `order` counts only where the spelling leaves it open."""
    text = _IDLE_WORDS.sub("", text.casefold())
    parts = re.findall(r"\d+|[^\W\d]+", text)
    months = [_MONTHS[part] for part in parts if part in _MONTHS]
    digits = [part for part in parts if part.isdecimal()]
    words = [part for part in parts if not part.isdecimal() and part not in _MONTHS]
    found: dict[str, str | int]
    match digits, months, words:
        case [whole], [], [] if len(whole) == 8:
            found = {"y": whole[:4], "m": whole[4:6], "d": whole[6:]}
        case [year], [month], [] if len(year) == 4:
            found = {"y": year, "m": month, "d": 1}
        case [a, b], [month], []:
            found = {"y": a, "m": month, "d": b} if len(a) == 4 else {"y": b, "m": month, "d": a}
        case [a, b], [], [] | ["m"] | ["q"] if 4 in (len(a), len(b)) and not looks_numeric(text):
            year, period = (a, b) if len(a) == 4 else (b, a)
            found = {"y": year, "m": 3 * int(period[:3]) - 2 if words == ["q"] else period, "d": 1}
        case [a, _, _], [], [] | ["年", "月", "日"]:
            found = dict(zip("ymd" if len(a) == 4 else "dmy" if "." in text else order, digits, strict=True))
        case _:
            return 0
    if len(str(found["y"])) not in (2, 4) or len(str(found["m"])) > 2 or len(str(found["d"])) > 2:
        return 0
    century = 0 if len(str(found["y"])) == 4 else 1900 if int(found["y"]) >= 69 else 2000
    try:
        return date(century + int(found["y"]), int(found["m"]), int(found["d"])).toordinal()
    except ValueError:
        return 0


def _form(cell: str, order: str) -> str:
    """The `strptime` format that reads a cell of digits in the given order."""
    twelve = re.search("[ap]m", cell, re.IGNORECASE)
    letters = iter([*order, "I" if twelve else "H", "M", "S", "f"])

    def field(digits: re.Match[str]) -> str:
        letter = next(letters, "f")
        return "%Y" if letter == "y" and len(digits[0]) == 4 else f"%{letter}"

    cell = re.sub(r"(?<=:\d\d)(\s*)(Z|[+-]\d\d:?\d\d)$", r"\1%z", cell)
    return re.sub(r"(?i)[ap]m", "%p", re.sub(r"\d+", field, cell))


def _unreadable(cells: np.ndarray, index: int) -> str:
    cell = quoted(cells[index])
    if index and looks_numeric(cells[index]):
        return f"{cell} is a number, but the times above it are dates."
    if index:
        return f"{cell} is not a date like those above it. Mend it, or delete the row if it holds totals or notes."
    if not re.search(r"\d", cells[0]) and len(cells) > 1 and re.search(r"\d", cells[1]):
        return f"{cell} is not a number or a date. Delete any row of units, or name the time column in [data] time."
    return f"{cell} is not a number or a date. Name the time column in [data] time, or give its format in {_KEY}."
