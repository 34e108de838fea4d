"""The columns that a model wants, as found in any source and before their cells are understood."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from zakai.errors import DataError

TEXT = np.dtypes.StringDType()
MAX_BYTES = 500_000_000

Wanted = Sequence[str | None]
"""Names of columns. None stands for the first column."""


@dataclass
class Sheet:
    """Each column holds stripped text, numbers, datetime64 or timedelta64."""

    source: str
    header: Sequence[str]  # the names of all the source's columns, past any blank margin
    columns: dict[str | None, np.ndarray]
    numbers: np.ndarray  # each row's place in the source, from 1
    lines: np.ndarray | None = None
    separator: str = ","  # between fields; empty in a workbook
    mark: str | None = None  # of decimals, if it is known; ".," if the table has both
    zone: tzinfo | None = None  # that a column of datetime64 had, before it was converted to UTC
    series: np.ndarray | None = None  # a code for each row, if a fault is to be told for every series that has it

    def column(self, name: str | None) -> "Column":
        return Column(self.columns[name], name or self.header[0], self)

    def keep(self, mask: np.ndarray) -> "Sheet":
        """Some of the rows."""
        columns = {name: cells[mask] for name, cells in self.columns.items()}
        lines = None if self.lines is None else self.lines[mask]
        return replace(self, columns=columns, lines=lines, numbers=self.numbers[mask])


class Column(NamedTuple):
    """Cells that know their place, and so can be refused."""

    cells: np.ndarray
    name: str
    sheet: Sheet

    def fault(self, index: int | np.integer, cause: str) -> DataError:
        """An error at one cell, which replaces `{}` in the cause."""
        sheet, cause = self.sheet, cause.replace("{}", quoted(self.cells[index]), 1)
        line = "" if sheet.lines is None else f" (line {sheet.lines[index]})"
        return DataError(f"{sheet.source}, row {sheet.numbers[index]}{line}, column {quoted(self.name)}: {cause}")

    def refuse(self, faulty: np.ndarray | list[bool], cause: str | Callable[[int], str]) -> None:
        """Raise if any cells are faulty. The error has the first of each series, so that the others can be read."""
        if (rows := np.asarray(faulty).nonzero()[0]).size:
            series = self.sheet.series
            firsts = rows[:1] if series is None else np.sort(rows[np.unique(series[rows], return_index=True)[1]])
            faults = {i: str(self.fault(i, cause if isinstance(cause, str) else cause(i))) for i in firsts.tolist()}
            raise DataError(faults[rows[0]], rows=faults)


def quoted(cell: object, most: int = 40) -> str:
    """A cell or a name for a message: short, and with no control characters."""
    text = str(cell)
    return repr(text if len(text) <= most else text[: most - 3] + "...")


def as_text(cell: object) -> str:
    """A Python value as a file would hold it."""
    if isinstance(cell, float):
        return str(cell).removesuffix(".0") if cell == cell else ""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return "" if type(cell).__name__ in ("NoneType", "NAType", "NaTType") else str(cell)


def as_texts(cells: np.ndarray) -> np.ndarray:
    """A column as a file would hold it."""
    values = cells.astype(f"{cells.dtype.kind}8[us]") if cells.dtype.kind in "Mm" else cells
    return cells if cells.dtype == TEXT else np.array(list(map(as_text, values.tolist())), TEXT)


def as_cell(value: object) -> str:
    """`as_text`, with a fourth decimal for a number such as 1.234, so that its point cannot be taken for thousands."""
    text = as_text(value)
    return text + "0" if text[-4:-3] == "." and not isinstance(value, str) and text[-3:].isdigit() else text


def as_label(cell: object) -> str:
    """Labels that look the same are the same: an accent may be a character of its own, and a space may not break."""
    return unicodedata.normalize("NFC", as_text(cell).strip()).replace("\u00a0", " ")


def margin(header: Sequence[str], row: Sequence[object]) -> int:
    """How many columns on the left are blank, in the header and in the first row."""
    return next((i for i, name in enumerate(header) if name or as_text(row[i]).strip()), 0)


def count_matches(header: Sequence[str], wanted: Wanted) -> int:
    """How many of the wanted names a row holds."""
    folded = set(map(fold, header))
    return sum(fold(name) in folded for name in wanted if name is not None)


def locate(header: Sequence[str], wanted: Wanted, source: str) -> dict[str | None, int]:
    """Where each wanted column is. Letter case and spacing count only if they tell two columns apart."""
    listing = ", ".join(map(quoted, header[:30])) + (f" and {len(header) - 30} more" if len(header) > 30 else "")
    places, asked = defaultdict(list), set(wanted)
    for i, name in enumerate(header):
        places[(name, True) if name in asked else (fold(name), False)].append(i)

    def place(name: str) -> int:
        found = places[name, True] or places[fold(name), False]
        if len(found) > 1:
            raise DataError(f"{source}: the column {quoted(name)} is named twice. The columns are {listing}.")
        if not found:
            near = "".join(f" Did you mean {quoted(other)}?" for other in get_close_matches(name, header, n=1))
            raise DataError(f"{source}: there is no column {quoted(name)}. The columns are {listing}.{near}")
        return found[0]

    return {name: 0 if name is None else place(name) for name in wanted}


def fold(name: str) -> str:
    """Without what saving does to a name: a comment's #, the apostrophe that keeps it inert, a second BOM."""
    return re.sub(r"^#+|[\s_'/()\[\]\ufeff\u200b-]+", "", unicodedata.normalize("NFKC", name).casefold())
