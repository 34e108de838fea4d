"""How a model's data are laid out in a table."""

import datetime
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache
from numbers import Real

import numpy as np

from zakai.errors import ModelError
from zakai.model.formulas import Formula, Vocabulary
from zakai.model.functions import CONSTANTS
from zakai.model.names import suggest

UNITS = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "week": 604_800,
    "month": 2_629_800,
    "year": 31_557_600,
}
"""The units of time, in seconds."""


@dataclass(frozen=True)
class Layout:
    """How to read the data: the [data] table of a model file."""

    time: str | Sequence[str] | None = None  # a column, or several that hold a date's parts
    unit: str | None = None
    dates: str | None = None
    start: float | str | datetime.date | np.datetime64 | None = None
    inputs: Sequence[str] = ()
    series: str | None = None
    decimal: str | None = None  # the mark in numbers such as 1.234, which leave it open
    sheet: str | None = None
    encoding: str | None = None  # of text that is not Unicode
    missing: Sequence[float | str] | None = None  # further cells that stand for a missing value
    observed: Mapping[str, str] = field(default_factory=dict, hash=False)  # by column: a formula for where it counts
    fill: Mapping[str, float | str] = field(default_factory=dict, hash=False)  # by input: a number, or "previous"

    def __post_init__(self) -> None:
        for key in ("unit", "dates", "series", "decimal", "sheet", "encoding"):
            if (value := getattr(self, key)) is not None and not _is_text(value):
                raise ModelError(f"{key} must be text, not {value!r}")
        if self.decimal not in (None, ".", ","):
            raise ModelError(f'decimal must be "." or ",", not {self.decimal!r}')
        if self.unit not in (None, *UNITS):
            raise ModelError(f"unknown unit {self.unit!r}. {suggest(self.unit, UNITS)}")
        if not (isinstance(self.start, str | datetime.date | np.datetime64 | None) or _is_finite(self.start)):
            raise ModelError(f"start must be a finite number, not {self.start!r:.60}")
        self._list("inputs", "column names", _is_text)
        if self.missing is not None:
            self._list("missing", "numbers and texts", lambda cell: isinstance(cell, str) or _is_finite(cell))
        if self.time is not None:
            self._list("time", "column names", _is_text)
            if not 0 < len(set(self.time)) == len(self.time) <= 7:
                raise ModelError(f"time must be a column, or up to seven different ones, not {list(self.time)!r:.60}")
            vars(self)["time"] = self.time if len(self.time) > 1 else self.time[0]
        self._table("observed", "formulas in quotes", _is_text)
        self._table("fill", 'numbers or "previous"', lambda value: _is_finite(value) or str(value) == "previous")
        fillable = [*self.inputs, *self.flags]
        for name in self.fill:
            if name not in fillable:
                raise ModelError(f"fill names {name!r}, which is not an input. {suggest(name, fillable)}")

    def _list(self, key: str, entries: str, valid: Callable[[object], bool]) -> None:
        """Check a list, for which one entry may stand, and keep it as a tuple."""
        given = getattr(self, key)
        listed = [given] if valid(given) else given
        if isinstance(listed, str) or not (isinstance(listed, Sequence) and all(map(valid, listed))):
            raise ModelError(f"{key} must be a list of {entries}, not {given!r:.60}")
        vars(self)[key] = tuple(listed)

    def _table(self, key: str, entries: str, valid: Callable[[object], bool]) -> None:
        given = getattr(self, key)
        if not (isinstance(given, Mapping) and all(map(_is_text, given)) and all(map(valid, given.values()))):
            raise ModelError(f"{key} must be a table from column names to {entries}, not {given!r:.60}")
        vars(self)[key] = dict(given)

    @property
    def time_columns(self) -> Sequence[str | None]:
        """None stands for a table's first column."""
        return [self.time] if isinstance(self.time, str | None) else self.time

    @property
    def time_name(self) -> str | None:
        """What results call the time, unless it is a table's first column."""
        return self.time if isinstance(self.time, str | None) else "_".join(self.time)

    def condition(self, column: str) -> Formula:
        """The formula that `observed` has for a column."""
        try:
            return _compile(self.observed[column])
        except ModelError as error:
            raise ModelError(f"observed.{column}: {error}") from None

    @cached_property
    def flags(self) -> list[str]:
        """The columns that the formulas of `observed` read."""
        return sorted({name for column in self.observed for name in self.condition(column).names})

    def wanted(self, columns: Sequence[str]) -> list[str | None]:
        """Every column that a table needs, given the observed ones."""
        series = [self.series] if self.series else []
        return list(dict.fromkeys([*self.time_columns, *series, *columns, *self.inputs, *self.flags]))


@lru_cache
def _compile(text: str) -> Formula:
    """A formula in which every name is a column, but for functions and constants."""
    names = re.findall(r"\b[^\W\d]\w*+(?!\s*\()", text)
    formula = Vocabulary(values=[name for name in names if name not in CONSTANTS]).compile(text)
    if formula.kind != "number":
        raise ModelError(f"a condition such as MDV == 0 is needed, but this is a {formula.kind}")
    return formula


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _is_finite(value: object) -> bool:
    with suppress(OverflowError):
        return isinstance(value, Real | Decimal) and not isinstance(value, bool) and math.isfinite(value)
    return False
