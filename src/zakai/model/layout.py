"""How a model's data are laid out in a table."""

import datetime
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real

import numpy as np

from zakai.errors import ModelError
from zakai.model.names import suggest

UNITS = ("second", "minute", "hour", "day", "week", "month", "year")


@dataclass(frozen=True)
class Layout:
    """How to read the data: the [data] table of a model file."""

    time: str | None = None
    unit: str | None = None
    dates: str | None = None
    start: float | str | datetime.date | np.datetime64 | None = None
    inputs: Sequence[str] = ()
    series: str | None = None
    decimal: str | None = None  # the mark in numbers such as 1.234, which leave it open
    sheet: str | None = None
    encoding: str | None = None  # of text that is not Unicode

    def __post_init__(self) -> None:
        for key in ("time", "unit", "dates", "series", "decimal", "sheet", "encoding"):
            if not isinstance(value := getattr(self, key), str | None) or value == "":
                raise ModelError(f"{key} must be text, not {value!r}")
        if self.decimal not in (None, ".", ","):
            raise ModelError(f'decimal must be "." or ",", not {self.decimal!r}')
        if self.unit not in (None, *UNITS):
            raise ModelError(f"unknown unit {self.unit!r}. {suggest(self.unit, UNITS)}")
        if not (isinstance(self.start, str | datetime.date | np.datetime64 | None) or _is_finite(self.start)):
            raise ModelError(f"start must be a finite number, not {self.start!r:.60}")
        inputs = (self.inputs,) if isinstance(self.inputs, str) else self.inputs
        if not (isinstance(inputs, Sequence) and all(isinstance(name, str) and name for name in inputs)):
            raise ModelError(f"inputs must be a list of column names, not {inputs!r}")
        object.__setattr__(self, "inputs", tuple(inputs))


def _is_finite(value: object) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool) and bool(abs(value) <= sys.float_info.max)
