"""Charts for a web page, as data for the template `chart.html`.

Marks are paths in a box of `WIDTH` by `HEIGHT`, which the page stretches to any size while strokes and labels keep
theirs. So a chart needs no script, and takes its colours from the style sheet.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from zakai.display.scene import extremes

WIDTH, HEIGHT = 2000, 500

_CALENDAR: dict[Any, tuple[int, ...]] = {
    "us": tuple(m * 10**power for power in range(6) for m in (1, 2, 5)),
    "s": (1, 2, 5, 15, 30),
    "m": (1, 2, 5, 15, 30),
    "h": (1, 2, 3, 6, 12),
    "D": (1, 2, 4, 7, 14),
    "M": (1, 2, 3, 6),
    "Y": (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000),
}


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
        rough = (high - low) / 6
        power = math.floor(math.log10(rough))
        step = next(m for m in (1, 2, 5, 10) if m * 10.0**power >= rough) * 10.0**power
        coarse = 10.0 ** (power + 3)
        offset = math.trunc(low / coarse) * coarse if min(abs(low), abs(high)) > 10**digits * step else 0.0
        ticks = np.arange(math.ceil((low - offset) / step), math.floor((high - offset) / step) + 1) * step
        size = math.floor(math.log10(abs(ticks).max()))
        shift = size // 3 * 3 if size > 5 or step < 1e-4 else 0
        places = max(shift - math.floor(math.log10(step) + 1e-9), 0)
        labels = {offset + tick: f"{tick / 10.0**shift:.{places}f}".replace("-", "−") for tick in ticks}
        return cls(low, high, labels, f" × 1e{shift}" * bool(shift) + f" {offset:+.15g}" * bool(offset))

    @classmethod
    def around(cls, *values: Any, margin: float = 0.06) -> Self:
        return cls.of(*_padded(np.concatenate([np.ravel(part) for part in values]), margin))

    @classmethod
    def along(cls, times: np.ndarray) -> Self:
        """For `numeric` times."""
        if times.dtype.kind != "M":
            return cls.of(*_padded(numeric(times), 0.012), digits=6)
        low, high = _padded(numeric(times), 0.012, alone=86_400e6)
        ends = np.array([math.ceil(low), math.floor(high)]).astype("datetime64[us]")
        for unit, steps in _CALENDAR.items():
            first, last = ends.astype(f"datetime64[{unit}]").astype(int)
            if step := next((step for step in steps if last - first <= 6 * step), 0):
                break
        ticks = np.arange(first - first % step, last + 1, step).astype(f"datetime64[{unit}]")
        ticks = ticks[ticks >= ends[0]]
        texts = np.datetime_as_string(ticks, "m" if unit == "h" else unit).tolist()
        if unit in "DMY":
            return cls(low, high, dict(zip(numeric(ticks), texts, strict=True)))
        days = len({text[:10] for text in texts})
        short = [text[5 if days > 1 else 11 :].replace("T", " ") for text in texts]
        return cls(low, high, dict(zip(numeric(ticks), short, strict=True)), f" start on {str(ends[0])[:10]}")

    def share(self, values: Any) -> Any:
        """From 0 at the low end to 1 at the high one."""
        return (values - self.low) / (self.high - self.low)


def _padded(values: np.ndarray, margin: float, alone: float = 0.0) -> tuple[float, float]:
    known = values[np.isfinite(values)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 0.0)
    room = max(margin * (high - low), 1e-14 * abs(low)) if high > low else alone or 0.5 * abs(low) or 1.0
    return low - room, high + room


@dataclass
class Chart:
    """Each mark and image has CSS classes, which say what it is."""

    title: str
    x: Axis
    y: Axis
    x_title: str = ""
    marks: list[tuple[str, str]] = field(default_factory=list)
    images: list[tuple[str, float, float, str]] = field(default_factory=list)  # with its left, width and address

    def line(self, kind: str, x: np.ndarray, y: np.ndarray, most: int = 700) -> None:
        """It keeps the outline of a long series, and ends where a value is undefined."""
        kept = extremes(y, most // 2)
        broken = np.diff(np.cumsum(~np.isfinite(y))[kept], prepend=-1) > 0
        self._add(f"line {kind}" + " crowded" * (len(x) > most), x[kept], y[kept], broken)

    def dots(self, kind: str, x: np.ndarray, y: np.ndarray, most: int = 2000) -> None:
        """An even sample shows where the values mostly are, and the extremes keep every outlier."""
        known = np.flatnonzero(np.isfinite(y))
        kept = np.union1d(extremes(y, most // 20), known[:: 1 + len(known) // most])
        self._add(f"dots {kind}" + " crowded" * (len(kept) > 400), x[kept], y[kept], np.ones(len(kept), bool))

    def level(self, kind: str, *heights: float) -> None:
        for height in heights:
            self.line(kind, np.array([self.x.low, self.x.high]), np.full(2, height))

    def area(self, kind: str, x: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
        kept = np.isfinite(low + high)
        x, y = np.append(x[kept], x[kept][::-1]), np.append(low[kept], high[kept][::-1])
        self._add(f"area {kind}", x, y, np.arange(len(x)) == 0)

    def _add(self, kind: str, x: np.ndarray, y: np.ndarray, starts: np.ndarray) -> None:
        """Steps are relative, which is shortest. A piece opens with a stroke of no length, whose cap is a dot."""
        points = np.stack([WIDTH * self.x.share(x), HEIGHT * (1 - self.y.share(y))], 1).clip(-1e5, 1e5).round()
        steps = np.diff(points, axis=0, prepend=0).astype(int).tolist()
        path = (f"m{a} {b}h0" if start else f"l{a} {b}" for (a, b), start in zip(steps, starts, strict=True))
        self.marks.append((kind, "".join(path)))
