"""The observations and the inputs of a table's rows: which cells are missing, which count, and what fills a gap."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from zakai.errors import ModelError
from zakai.io.numbers import read_numbers
from zakai.io.sheet import TEXT, Sheet
from zakai.model.layout import Layout
from zakai.model.names import suggest

_NINES = [float("9" * whole + "." + "9" * places) for whole in range(2, 8) for places in range(8 - whole)[:4]]
_HUGE = [1e20, 1e30, 1e31, 1e34, 1e36, 9.96921e36, 3.4e38, 3.4028235e38]
_USUAL = [sign * code for code in [*_NINES, *_HUGE, 7777, 8888, 32767] for sign in (-1, 1)]
_USUAL += [-9.99, -9.999, -999.25, -6999, -7999, -9998, -32768]
"""Numbers that agencies and instruments write for a missing value."""

Ranges = Mapping[str, Sequence[float]]
"""In a stream, each column's least and greatest value so far."""


def missing_codes(layout: Layout) -> np.ndarray:
    """The numbers in `missing`, or else the usual ones; each also as single precision stores it."""
    codes = [float(code) for code in layout.missing or () if re.fullmatch(r"[+-]?\d+\.?\d*(e[+-]?\d+)?", str(code))]
    codes = _USUAL if layout.missing is None else codes
    with np.errstate(over="ignore"):
        return np.append(np.array(codes, float), np.array(codes, np.float32))


def read_values(sheet: Sheet, layout: Layout, columns: Sequence[str], earlier: Ranges) -> list[np.ndarray]:
    """Each observed column, input and flag, as floats. An input is NaN only where its previous value holds."""

    def read(name: str, skipped: np.ndarray | bool = False) -> np.ndarray:
        column = sheet.column(name)
        if layout.missing and column.cells.dtype == TEXT:
            skipped |= np.isin(column.cells, np.array([str(code) for code in layout.missing], TEXT))
        if np.any(skipped) and column.cells.dtype.kind not in "Mm":
            blank = np.array("", TEXT) if column.cells.dtype == TEXT else np.nan
            column = column._replace(cells=np.where(skipped, blank, column.cells))
        values = read_numbers(column)[0]
        coded = np.isin(values, codes[abs(codes) <= np.fmax.reduce(abs(values))])
        if layout.missing is not None:
            return np.where(coded, np.nan, values)
        for code in np.unique(values[coded]):
            if _is_far(code, np.append(values[~coded], earlier.get(name, ()))):
                advice = f"Set [data] missing = [{np.float32(code)!s}] if it is one, and missing = [] if not."
                column.refuse(values == code, "{} looks like a code for a missing value. " + advice)
        return values

    def filled(name: str) -> np.ndarray:
        values, fill = read(name), layout.fill.get(name, "previous")
        return values if isinstance(fill, str) else np.where(np.isnan(values), fill, values)

    def observed(name: str) -> np.ndarray:
        condition = layout.condition(name)
        empty = {flag: np.isnan(flags[flag]) for flag in sorted(condition.names)}
        values = read(name, (condition(None, flags.get("t"), flags) == 0) & ~np.any([*empty.values()], 0))
        for flag, unknown in empty.items():
            cause = f"it is empty, so whether {name} counts is unknown. Give it a number in [data] fill."
            sheet.column(flag).refuse(unknown & ~np.isnan(values), cause)
        return values

    if unknown := [name for name in layout.observed if columns and name not in columns]:
        raise ModelError(f"[data] observed names {unknown[0]!r}, which is not observed. {suggest(unknown[0], columns)}")
    codes = missing_codes(layout)
    flags, inputs = ({name: filled(name) for name in names} for names in (layout.flags, layout.inputs))
    for name, values in inputs.items():
        cause = "an input cannot be missing. Write its value on every row, or say in [data] fill what a gap means."
        sheet.column(name).refuse(np.isnan(values) & (name not in layout.fill), cause)
    readings = [observed(name) if name in layout.observed else read(name) for name in columns]
    return [*readings, *inputs.values(), *flags.values()]


def _is_far(code: float, others: np.ndarray) -> bool:
    """Whether a usual code lies far from its column's other values. A positive one may be a count, 99 most of all."""
    if not (others := others[~np.isnan(others)]).size:
        return not -99 < code < 9999
    distance = max(others.min() - code, code - others.max())
    return distance > max(abs(code) / 2, np.ptp(others) * (0 if code < 0 else 4 if code == 99 else 1))
