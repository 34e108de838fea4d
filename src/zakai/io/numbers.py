"""Cells as numbers, correctly rounded, whichever way their decimals and thousands are marked."""

import re
from collections.abc import Iterable

import numpy as np

from zakai.io.sheet import TEXT, BadCell, BadCells, Notation, quoted, refuse

MISSING = ("", "NA", "NaN", "N/A", "#N/A", "null", ".")

_WORDS = {word.casefold(): "nan" for word in MISSING} | {"true": "1", "false": "0"}
_PLAIN = {0x2212: "-"} | {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}
_SPACES = "' \u00a0\u2009\u202f\u2019"
_GROUPED = {
    decimal: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+(?:[{decimal}]\d*)?")
    for decimal, group in (".,", ",.")
}
"""For each decimal mark, a number with its thousands grouped."""


def read_numbers(cells: np.ndarray, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    """Floats, NaN where missing; and the cells again, with any text respelt as Python spells numbers."""
    if cells.dtype.kind in "Mm":
        raise BadCell(0, f"{quoted(cells[0])} is a date or a duration, not a number.")
    values, plain = _read_text(cells, notation) if cells.dtype == TEXT else (cells.astype(float), cells)
    refuse(np.isinf(values), cells, "{} is not a finite number.")
    return values, plain


def looks_numeric(cell: str) -> bool:
    """Whether the text is a number or a missing value, under either decimal mark."""
    return any(_is_float(_respell(cell, decimal)) for decimal in ".,")


def shown_mark(columns: Iterable[np.ndarray]) -> str | None:
    """The decimal mark that the columns' first rows show, or both."""
    marks = {_settled_mark(cells[:1000]) for cells in columns if cells.dtype == TEXT}
    return "".join(mark for mark in ".," if mark in marks) or None


def _read_text(cells: np.ndarray, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    plain = np.where(cells == "", np.array("nan", TEXT), cells)
    decimal = _decimal_mark(cells, notation)
    if decimal == "." and (values := _floats(plain)) is not None:
        return values, plain
    plain = np.array([_respell(cell, decimal) for cell in cells], TEXT)  # np.fromiter corrupts long strings
    if (values := _floats(plain)) is not None:
        return values, plain
    faulty = np.flatnonzero([not _is_float(cell) for cell in plain])
    raise BadCells(faulty, lambda index: _not_a_number(cells[index], decimal))


def _is_float(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return "_" not in cell


def _floats(cells: np.ndarray) -> np.ndarray | None:
    try:
        with np.errstate(over="ignore"):
            values = cells.astype(float)
    except ValueError:
        return None
    return None if (np.strings.find(cells, "_") >= 0).any() else values  # Python would read 1_2 as 12


def _ascii(cell: str) -> str:
    """Replace the typographer's minus, and full-width digits and signs."""
    return cell if cell.isascii() else cell.translate(_PLAIN)


def _respell(cell: str, decimal: str) -> str:
    cell = _ascii(cell)
    if len(cell) <= 5 and (word := _WORDS.get(cell.casefold())):
        return word
    if _GROUPED[decimal].fullmatch(cell):
        return re.sub(rf"[^\d{decimal}+-]", "", cell).replace(",", ".")
    return cell if decimal == "." else "?" if "." in cell else cell.replace(",", ".")


def _marked(cells: np.ndarray) -> np.ndarray:
    return np.flatnonzero((np.strings.find(cells, ",") >= 0) | (np.strings.find(cells, ".") >= 0) & (cells != "."))


def _settled_mark(cells: np.ndarray) -> str | None:
    """The decimal mark of the first number that shows it. Cells such as 1,234 and 1.234 do not."""
    for index in _marked(cells):
        cell = _ascii(cells[index])
        mark, other = ",." if cell.rfind(",") > cell.rfind(".") else ".,"
        if not _GROUPED[other].fullmatch(cell):
            return mark if looks_numeric(cell) else None
        if cell.count(mark) > 1:
            return other
    return None


def _decimal_mark(cells: np.ndarray, notation: Notation) -> str:
    """The column's own mark; or else the table's; or else the one that is usual with its separator."""
    separator, known = notation
    commas = (np.strings.find(cells, ",") >= 0).any()
    if not commas and (known == "." or known != "," and separator == ","):
        return "."
    if settled := _settled_mark(cells[:1000]) or _settled_mark(cells[1000:]):
        return settled
    if known in (".", ","):
        return known
    mark, other = ",." if commas else ".,"
    marked = _marked(cells)
    if not marked.size or not looks_numeric(cells[marked[0]]):
        return mark
    # A program that writes 963 with no decimals would not write 1.120 with a final zero.
    whole = cells[np.strings.isdigit(cells)]
    grouped = (np.strings.str_len(whole) == 3).any() and np.strings.endswith(cells[marked], "0").any()
    usual = "," if separator == ";" else "."
    if (mark == usual) != grouped and not known:
        return usual
    raise BadCell(
        marked[0],
        f"in {quoted(cells[marked[0]])} the {mark!r} could mark decimals or thousands. "
        f'Set [data] decimal to "{mark}" for decimals, or to "{other}" for thousands.',
    )


def _not_a_number(cell: str, decimal: str) -> str:
    if looks_numeric(cell):
        return f"{quoted(cell)} does not use this column's decimal mark, {decimal!r}."
    if cell.startswith("#"):
        return f"{quoted(cell)} is a spreadsheet's error, not a number. Mend the cell, or empty it if it is missing."
    if cell.startswith(("<", ">")):
        return f"{quoted(cell)} is not a number. Write the limit itself, and give the column a Censored law."
    return f"{quoted(cell)} is not a number. A missing value is empty or one of: {' '.join(MISSING[1:])}"
