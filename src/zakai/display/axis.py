"""An axis of a chart on a web page. Its labels are kept short enough for a phone."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib import ticker
from numpy.typing import ArrayLike

CALENDAR: dict[Any, tuple[int, ...]] = {
    "us": tuple(m * 10**power for power in range(6) for m in (1, 2, 5)),
    "s": (1, 2, 5, 15, 30),
    "m": (1, 2, 5, 15, 30),
    "h": (1, 2, 3, 6, 12),
    "D": (1, 2, 4, 7, 14),
    "M": (1, 2, 3, 6),
    "Y": (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000),
}
"""The steps between dated ticks, by NumPy's unit.

Matplotlib's `AutoDateLocator` is no shorter to use. It leaves some spans a single tick (1 to 6 of 1,500 random ones, by
its settings), and resolves microseconds only near 1970.
"""

DAY, TIME_MARGIN = 86_400e6, 0.012


def numeric(times: np.ndarray) -> np.ndarray:
    """Dates become microseconds."""
    return (times.astype("datetime64[us]") if times.dtype.kind == "M" else times).astype(float)


@dataclass(frozen=True)
class Axis:
    """`note` says what the labels leave out, to stay short: an offset, a factor or a day."""

    low: float
    high: float
    ticks: dict[float, str]
    note: str = ""

    @classmethod
    def of(cls, low: float, high: float, digits: int = 4) -> Self:
        """With an offset if the labels would otherwise have more than so many digits."""
        coarse = 10.0 ** (math.floor(math.log10((high - low) / 6)) + 3)
        offset = math.trunc(low / coarse) * coarse
        step = float(np.diff(_round_numbers(low - offset, high - offset))[0])
        if min(abs(low), abs(high)) <= 10**digits * step:
            offset = 0.0
        ticks = _round_numbers(low - offset, high - offset)
        size = math.floor(math.log10(abs(ticks).max()))
        shift = size // 3 * 3 if size > 5 or step < 0.99e-4 else 0
        places = max(shift - math.floor(math.log10(step) + 1e-9), 0)
        labels = {offset + tick: f"{tick / 10.0**shift:z.{places}f}".replace("-", "−") for tick in ticks}
        note = (f" × 1e{shift}" if shift else "") + (f" {offset:+.15g}" if offset else "")
        return cls(low, high, labels, note)

    @classmethod
    def around(cls, *values: ArrayLike, margin: float = 0.06) -> Self:
        """With room for all of these that are finite."""
        return cls.of(*_padded(np.concatenate([np.ravel(part) for part in values]), margin))

    @classmethod
    def along(cls, times: np.ndarray) -> Self:
        """For these times, once they are `numeric`."""
        if times.dtype.kind != "M":
            return cls.of(*_padded(numeric(times), TIME_MARGIN), digits=6)
        low, high = _padded(numeric(times), TIME_MARGIN, alone=DAY)
        first, last = np.array([math.ceil(low), math.floor(high)]).astype("datetime64[us]")
        unit, ticks = _round_dates(first, last)
        texts, note = np.datetime_as_string(ticks, "m" if unit == "h" else unit).tolist(), ""
        if unit not in "YMD":
            several_days = len({text[:10] for text in texts}) > 1
            texts = [text[5 if several_days else 11 :].replace("T", " ") for text in texts]
            note = f" start on {str(first)[:10]}"
        return cls(low, high, dict(zip(numeric(ticks), texts, strict=True)), note)

    def share(self, values: ArrayLike) -> np.ndarray:
        """From 0 at the low end to 1 at the high one."""
        return np.subtract(values, self.low) / (self.high - self.low)


def _round_numbers(low: float, high: float) -> np.ndarray:
    """The locator sees them in units of about the axis's length, since it would widen an axis that is very short."""
    unit = 10.0 ** math.floor(math.log10(high - low))
    ticks = np.asarray(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low / unit, high / unit))
    return unit * ticks[(low / unit - 1e-9 <= ticks) & (ticks <= high / unit + 1e-9)]


def _round_dates(first: np.datetime64, last: np.datetime64) -> tuple[Any, np.ndarray]:
    """The finest unit that has a step long enough for seven ticks, and those ticks."""
    for unit, steps in CALENDAR.items():
        start, end = np.array([first, last]).astype(f"datetime64[{unit}]").astype(int)
        if step := next((step for step in steps if end - start <= 6 * step), 0):
            break
    ticks = np.arange(start - start % step, end + 1, step).astype(f"datetime64[{unit}]")
    return unit, ticks[ticks >= first]


def _padded(values: np.ndarray, margin: float, alone: float = 0.0) -> tuple[float, float]:
    """The values' range with a share `margin` more at each end, or with `alone` if they are all equal."""
    known = values[np.isfinite(values)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    room = max(margin * (high - low), 1e-14 * abs(low)) if high > low else alone or 0.5 * abs(low) or 1.0
    return low - room, high + room
