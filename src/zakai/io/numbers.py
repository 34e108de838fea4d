"""Cells as numbers, correctly rounded. Text is read under either decimal mark, and refused if nothing tells which."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from zakai.io.sheet import TEXT, Column

MISSING = ("", "NA", "NaN", "N/A", "#N/A", "null", ".")

_WORDS = {word.casefold(): "nan" for word in MISSING} | {"true": "1", "false": "0"}
_ASCII = {0x2212: "-"} | {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}  # a minus, and full-width signs
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{group}' \u00a0\u2009\u202f\u2019]\d{{3}})+(?:[{mark}]\d*)?")
    for mark, group in (".,", ",.")
}
"""For each decimal mark, a number with its thousands grouped."""


def read_numbers(column: Column, cause: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Floats, NaN where missing; and the cells as Python spells them. `cause` is for a cell that is no number."""
    plain = cells = column.cells
    if cells.dtype.kind in "Mm":
        raise column.fault(0, "{} is a date or a duration, not a number.")
    mark = _decimal_mark(column) if cells.dtype == TEXT else "."
    if mark != "." or (values := _floats(cells)) is None:
        plain = np.array([_respell(cell, mark) for cell in cells], TEXT)  # np.fromiter corrupts long strings
        if (values := _floats(plain)) is None:
            column.refuse([not looks_numeric(cell, mark) for cell in cells], lambda i: _why(cells[i], mark, cause))
    assert values is not None
    column.refuse(np.isinf(values), "{} is not a finite number.")
    return values, plain


def is_missing(cells: np.ndarray) -> np.ndarray:
    if cells.dtype != TEXT:
        return np.isnan(cells)
    short = np.strings.str_len(cells) <= 4
    short[short] = [cell in MISSING for cell in cells[short]]
    return short


def looks_numeric(cell: str, marks: str = ".,") -> bool:
    """Whether the text is a number or a missing value, under one of these decimal marks."""
    for mark in marks:
        with suppress(ValueError):
            float(_respell(cell, mark))
            return "_" not in cell  # Python would read 1_2 as 12
    return False


def shown_marks(columns: Iterable[Iterable[str]]) -> str | None:
    """The decimal marks that some columns show, each in its first cell that does not read both ways as 1,234 does."""
    shown = set()
    for cells in columns:
        marked = (cell for cell in cells if "." in cell or "," in cell)
        readings = ({mark for mark in ".," if looks_numeric(cell, mark)} for cell in marked)
        shown |= next((marks for marks in readings if len(marks) < 2), set())
    return "".join(sorted(shown, reverse=True)) or None


def _floats(cells: np.ndarray) -> np.ndarray | None:
    """All at once, if Python can read each."""
    if cells.dtype != TEXT:
        return cells.astype(float)
    with suppress(ValueError), np.errstate(over="ignore"):
        if not (np.strings.find(cells, "_") >= 0).any():
            return np.where(cells == "", np.array("nan", TEXT), cells).astype(float)
    return None


def _respell(cell: str, mark: str) -> str:
    cell = cell if cell.isascii() else cell.translate(_ASCII)
    if len(cell) <= 5 and (word := _WORDS.get(cell.casefold())):
        return word
    if _GROUPED[mark].fullmatch(cell):
        return re.sub(rf"[^\d{mark}+-]", "", cell).replace(",", ".")
    return cell if mark == "." else "?" if "." in cell else cell.replace(",", ".")


def _decimal_mark(column: Column) -> str:
    """The column's own mark; or else the table's; or else the one that is usual with its separator."""
    cells, separator, known = column.cells, column.sheet.separator, column.sheet.mark
    mark, other = ",." if (np.strings.find(cells, ",") >= 0).any() else ".,"
    if mark == "." and (known == "." or known != "," and separator == ","):
        return "."
    if (settled := shown_marks([cells]) or known) in (".", ","):
        return str(settled)
    marked = np.flatnonzero((np.strings.find(cells, mark) >= 0) & (cells != "."))
    if not marked.size or not looks_numeric(cells[marked[0]]):
        return mark
    # A program that writes 963 with no decimals would not write 1.120 with a final zero.
    whole = cells[np.strings.isdigit(cells)]
    grouped = (np.strings.str_len(whole) == 3).any() and np.strings.endswith(cells[marked], "0").any()
    usual = "," if separator == ";" else "."
    if (mark == usual) != grouped and not known:
        return usual
    advice = f'Set [data] decimal to "{mark}" for decimals, or to "{other}" for thousands.'
    raise column.fault(marked[0], f"in {{}} the {mark!r} could mark decimals or thousands. {advice}")


def _why(cell: str, mark: str, cause: str | None) -> str:
    if looks_numeric(cell):
        return f"{{}} does not use this column's decimal mark, {mark!r}."
    usual = "{} is not a number. A missing value is empty, in [data] missing, or one of: " + " ".join(MISSING[1:])
    if cell.startswith(("<", ">")):
        usual = "{} is not a number. Write the limit itself, and give the column a Censored law."
    if cell.startswith("#"):
        usual = "{} is a spreadsheet's error, not a number. Mend the cell, or empty it if it is missing."
    return cause or usual
