"""Times that the user asks for: one by its value, or many at even steps or at those of a calendar."""

import itertools
import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from zakai.errors import InputError
from zakai.io.dates import EPOCHS
from zakai.io.numbers import looks_numeric
from zakai.io.sheet import as_text
from zakai.io.times import read_time
from zakai.model.layout import UNITS, Layout
from zakai.model.table import Table

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 50_000_000
LONGEST = 7000 * UNITS["year"] * 10**6
"""Among dates, in microseconds."""
RECENT = 400
"""A table's calendar is judged by so many of its last gaps."""

Step: TypeAlias = "float | pd.offsets.BaseOffset"
"""A length in the model's unit, or a step of the calendar such as a month."""

_PERIODS = UNITS | {"quarter": 3 * UNITS["month"], "business day": 0}
_HOUR, _DAY = np.timedelta64(1, "h"), np.timedelta64(1, "D")


def read_number(name: str, given: Any) -> float:
    try:
        value = float(given)
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{name} is {given!r}: it must be a finite number.")
    return value


def read_date(name: str, given: Any, layout: Layout) -> tuple[np.datetime64, tzinfo | None]:
    """A date that is written like the table's, and any zone from which it was converted to UTC."""
    if not (clock := read_time(given, layout)) or not clock.dated:
        raise InputError(f"{name} is {given!r}, which cannot be read as one date. Write it like 2024-02-13.")
    return clock.shown.astype("datetime64[us]")[0], clock.zone


@dataclass(frozen=True)
class Calendar:
    """Times as a table shows them, numbers or dates, and durations in the model's unit."""

    layout: Layout
    dated: bool
    zone: tzinfo | None = None  # whose days and months these are. The dates themselves are in UTC
    latest: tuple[Any, ...] = ()  # a table's last few times

    @classmethod
    def of(cls, table: Table, layout: Layout) -> "Calendar":
        return cls(layout, table.times.dtype.kind == "M", table.zone, tuple(table.times[-4:]))

    @property
    def _unit(self) -> int:
        """In microseconds."""
        return UNITS[self.layout.unit or "second"] * 10**6

    @property
    def _shift(self) -> float:
        """By how many days a step of the calendar may miss a whole number of them: daylight saving adds an hour."""
        return 0.05 if self.zone else 0.01

    def read(self, name: str, given: Any, origin: Any = None) -> Any:
        """A time. Among dates, a number that is no date such as 202312 is a duration from any `origin`."""
        if not self.dated:
            return read_number(name, given)
        if origin is None or not looks_numeric(as_text(given)) or self._is_stamp(given):
            date, zone = read_date(name, given, self.layout)
            return date if zone or not self.zone else self._from_local([date])[0]
        duration = read_number(name, given)
        if abs(duration) * self._unit > LONGEST:
            raise InputError(f"{name} is {given!r}, which is too long a time.")
        if duration <= 0:
            return origin + np.timedelta64(round(duration * self._unit), "us")
        return self.after(origin, self.step(duration, origin), 1)[0]

    def _is_stamp(self, number: Any) -> bool:
        clock = self.layout.dates not in EPOCHS and len(as_text(number)) >= 4 and read_time(number, self.layout)
        return bool(clock and clock.dated)

    def between(self, later: Any, earlier: Any) -> Any:
        return (later - earlier) / np.timedelta64(self._unit, "us") if self.dated else later - earlier

    def step(self, every: Any, origin: Any) -> Step:
        """The step from `origin` that a number of units or words such as "2 weeks" stand for."""
        words = re.fullmatch(rf"(\d{{1,6}} *)?({'|'.join(_PERIODS)})s?", str(every).strip().lower())
        if not words and not looks_numeric(as_text(every)):
            raise InputError(f"every is {every!r}: it must be a finite number, or one of: {', '.join(_PERIODS)}.")
        count = int(words[1] or 1) if words else read_number("every", every)
        period = words[2] if words else self.layout.unit or "second"
        if count <= 0:
            raise InputError(f"every is {every!r}: it must be positive.")
        if words and not (self.dated or self.layout.unit and _PERIODS[period]):
            raise InputError(f"every is {every!r}, but the times are plain numbers. Give a number of their units.")
        if self.dated and count * _PERIODS[period] * 10**6 > LONGEST:
            raise InputError(f"every is {every!r}, which is too long a time.")
        months = count * _PERIODS[period] / UNITS["month"]
        if self.dated and period in ("month", "quarter", "year") and math.isclose(months, round(months)):
            from pandas import offsets

            dates = self._to_local([origin, *self.latest])
            one_day = dates.day.nunique() == 1 and not dates.is_month_end.all()  # such as the 28th, in February too
            at_end = dates[0].is_month_end and not one_day
            return offsets.MonthEnd(round(months)) if at_end else offsets.DateOffset(months=round(months))
        if words and (period == "business day" or self.zone and period in ("day", "week")):
            from pandas import offsets

            return offsets.BDay(count) if period == "business day" else offsets.DateOffset(**{f"{period}s": count})
        return count * _PERIODS[period] * 10**6 / self._unit if words else float(count)

    def usual_step(self, table: Table) -> "Step | None":
        """The step of the calendar that leads from most rows to the next; or else the median gap, if there is one."""
        later = np.flatnonzero(~table.rows.starts_series & (table.rows.dt > 0))
        if not later.size:
            return None
        gap, later = float(np.median(table.rows.dt[later])), later[-RECENT:]
        days = statistics.median_low(table.rows.dt[later]) * self._unit / 86_400e6
        if not self.dated or days < 0.95 or days < 13 and abs(days - round(days)) > self._shift:
            return gap
        pairs = self._days(table.times[np.stack([later - 1, later], 1)])
        days = round(days) if abs(days - round(days)) <= self._shift else days
        steps = _steps_like(days, {day.day_name()[:3] for pair in pairs for day in pair} if len(pairs) >= 14 else None)
        misses = [np.array([abs((first + step - second).days) for first, second in pairs]) for step in steps]
        best = min(range(len(steps)), key=lambda k: (np.count_nonzero(misses[k]), misses[k].sum() * (days < 7)))
        even = np.mean(np.isclose(table.rows.dt[later], gap, 1e-9, 0))
        monthly = all(first.day == second.day or first.is_month_end and second.is_month_end for first, second in pairs)
        return steps[best] if monthly or np.mean(misses[best] == 0) >= max(even, 0.4) else gap

    def _days(self, pairs: np.ndarray) -> list[tuple["pd.Timestamp", "pd.Timestamp"]]:
        """The local days of some pairs of times. A zone that is only an offset may be an hour out in another season."""
        local = self._to_local(pairs.ravel())
        drift = ((local.max() - local).to_numpy() + _HOUR) % _DAY - _HOUR
        days = (local + np.where(drift <= _HOUR, drift, 0 * _HOUR)).normalize()
        return list(zip(days[::2], days[1::2], strict=True))

    def after(self, start: Any, step: Step, count: int) -> np.ndarray:
        """So many times after `start`, a step apart."""
        if not isinstance(step, float):
            local = self._to_local([start])[0]
            if count > MOST_ROWS or (local + step - local).days * count > 366 * (10_000 - local.year):
                raise InputError(f"{count:,} steps of the calendar would run past the year 9999.")
            return self._from_local(list(itertools.islice(_walk(local, step), count)))
        if count > MOST_ROWS:
            raise InputError(f"Steps of {step:g} would need more than {MOST_ROWS:,} rows: at most so many are allowed.")
        if step * count > (LONGEST / self._unit if self.dated else 1e300):
            raise InputError(f"{count:,} steps of {step:g} are too long a time.")
        offsets = step * np.arange(1, count + 1)
        if self.dated:
            return start + np.rint(offsets * self._unit).astype("timedelta64[us]")
        # So that three steps of 0.1 are written as 0.3.
        return np.round(start + offsets, 14 - math.floor(math.log10(max(abs(start), abs(start + step * count), step))))

    def ticks(self, start: Any, end: Any, step: Step) -> np.ndarray:
        """The times after `start`, a step apart, up to `end`."""
        span = max(self.between(end, start), 0)
        if isinstance(step, float):
            return self.after(start, step, math.floor(min(span / step, 1e300) * (1 + 1e-12)))
        local, last = self._to_local([start, end])
        return self._from_local(list(itertools.takewhile(lambda time: time <= last, _walk(local, step))))

    def _to_local(self, times: Any) -> "pd.DatetimeIndex":
        import pandas as pd

        index = pd.DatetimeIndex(np.array(times))
        return index.tz_localize("UTC").tz_convert(self.zone).tz_localize(None) if self.zone else index

    def _from_local(self, times: list[Any]) -> np.ndarray:
        import pandas as pd

        local = np.array([pd.Timestamp(time).to_datetime64() for time in times], "datetime64[us]")
        index = pd.DatetimeIndex(local).tz_localize(self.zone, np.ones(len(times), bool), "shift_forward")
        return (index.tz_convert(None) if self.zone else index).to_numpy()


def _walk(start: "pd.Timestamp", step: "pd.offsets.BaseOffset") -> Iterator["pd.Timestamp"]:
    """The times after `start`. Each is reckoned from it, so that a 30th is not lost in February."""
    from pandas import offsets

    if isinstance(step, offsets.BMonthEnd):  # a holiday may have brought the month's last row forward
        start = step.rollforward(start)
    return (start + step * k for k in itertools.count(1))


def _steps_like(days: float, weekdays: set[str] | None) -> list["pd.offsets.BaseOffset"]:
    """The calendars that may have a usual gap of so many days, the likeliest first."""
    from pandas import offsets

    steps = []
    if months := round(days / 30.4375):
        steps += [offsets.MonthEnd(months), offsets.DateOffset(months=months)]
        steps += [offsets.BMonthEnd(months), offsets.BMonthBegin(months)]
    if 13 <= days <= 18:
        steps += [offsets.SemiMonthEnd(), offsets.SemiMonthBegin(), offsets.SemiMonthBegin(day_of_month=16)]
    if days == round(days):
        steps.append(offsets.DateOffset(days=round(days)))
    if days < 7:
        steps += [offsets.BDay(), *([offsets.CustomBusinessDay(weekmask=" ".join(weekdays))] if weekdays else [])]
    return steps or [offsets.MonthEnd()]
