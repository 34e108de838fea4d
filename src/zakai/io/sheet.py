"""The columns that a model wants, as found in any source and before their cells are understood."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from zakai.errors import DataError

TEXT = np.dtypes.StringDType()
MAX_BYTES = 500_000_000

Wanted = Sequence[str | None]
"""Names of columns. None stands for the first column."""


class BadCell(Exception):
    """A fault in a column, seen at one cell. `Sheet.reading` adds the place."""

    def __init__(self, index: int | np.integer, cause: str) -> None:
        self.index, self.cause = int(index), cause


class BadCells(BadCell):
    """A fault of some cells alone, without which the column might be read. `describe` gives its cause at each."""

    def __init__(self, indices: np.ndarray, describe: Callable[[int], str]) -> None:
        super().__init__(indices[0], describe(indices[0]))
        self.indices, self.describe = indices, describe


class Notation(NamedTuple):
    """What a table tells of numbers such as 1.234 and 1,234, whose mark could be that of decimals or of thousands."""

    separator: str | None = ","  # between fields; None in a workbook
    decimal: str | None = None  # if it is known; ".," if the table has both


@dataclass(frozen=True)
class Sheet:
    """Each column holds stripped text, numbers, datetime64 or timedelta64."""

    source: str
    columns: dict[str | None, np.ndarray]
    first: str  # the name of the first column
    lines: np.ndarray | None = None
    notation: Notation = Notation()
    zoned: frozenset[str | None] = frozenset()  # datetime64 columns that had a time zone, and are now in UTC
    header: Sequence[str] = ()
    numbers: np.ndarray | None = None  # each row's place in the source, from 1, once some rows are left out
    series: np.ndarray | None = None  # a code for each row, if a fault is to be told for every series that has it

    @contextmanager
    def reading(self, name: str | None) -> Iterator[np.ndarray]:
        """Give a column's cells, and turn a `BadCell` among them into a refusal that names its place."""

        def message(index: int, cause: str) -> str:
            row = index + 1 if self.numbers is None else self.numbers[index]
            line = "" if self.lines is None else f" (line {self.lines[index]})"
            return f"{self.source}, row {row}{line}, column {quoted(name or self.first)}: {cause}"

        try:
            yield self.columns[name]
        except BadCell as bad:
            rows = {}
            if isinstance(bad, BadCells) and self.series is not None:
                firsts = bad.indices[np.sort(np.unique(self.series[bad.indices], return_index=True)[1])]
                rows = {i: message(i, bad.describe(i)) for i in firsts.tolist()}
            raise DataError(message(bad.index, bad.cause), rows=rows) from None

    def keep(self, mask: np.ndarray) -> "Sheet":
        """Some of the rows."""
        numbers = np.arange(len(mask)) + 1 if self.numbers is None else self.numbers
        lines, series = (None if part is None else part[mask] for part in (self.lines, self.series))
        columns = {name: cells[mask] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=lines, numbers=numbers[mask], series=series)


def refuse(faulty: np.ndarray, cells: np.ndarray, cause: str) -> None:
    """Raise for any faulty cells. Each replaces `{}` in the cause."""
    if faulty.any():
        raise BadCells(np.flatnonzero(faulty), lambda index: cause.replace("{}", quoted(cells[index])))


def quoted(cell: object, most: int = 40) -> str:
    """A cell or a name for a message: short, and with no control characters."""
    text = str(cell)
    return repr(text if len(text) <= most else text[: most - 3] + "...")


def as_text(cell: object) -> str:
    """A Python value as a file would hold it."""
    return "" if cell is None else str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def as_cell(value: object) -> str:
    """`as_text`, with a fourth decimal for a number such as 1.234, so that its point cannot be taken for thousands."""
    text = as_text(value)
    return text + "0" if text[-4:-3] == "." and not isinstance(value, str) and text[-3:].isdigit() else text


def as_label(cell: object) -> str:
    """Labels that look the same are the same: an accent may be a character of its own, and a space may not break."""
    return unicodedata.normalize("NFC", as_text(cell).strip()).replace("\u00a0", " ")


def count_matches(header: Sequence[str], wanted: Wanted) -> int:
    """How many of the wanted names a row holds."""
    folded = set(map(_fold, header))
    return sum(_fold(name) in folded for name in wanted if name is not None)


def locate(header: Sequence[str], wanted: Wanted, source: str) -> list[int]:
    """Where each wanted column is. Letter case and spacing count only if they tell two columns apart."""
    names = [name.strip() for name in header]
    listing = ", ".join(map(quoted, names[:30])) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
    exact, loose, asked = defaultdict(list), defaultdict(list), set(wanted)
    for i, name in enumerate(names):
        exact[name].append(i)
        if name not in asked:
            loose[_fold(name)].append(i)

    def place(name: str) -> int:
        found = exact.get(name) or loose[_fold(name)]
        if len(found) > 1:
            raise DataError(f"{source}: the column {quoted(name)} is named twice. The columns are {listing}.")
        if not found:
            near = "".join(f" Did you mean {quoted(other)}?" for other in get_close_matches(name, names, n=1))
            raise DataError(f"{source}: there is no column {quoted(name)}. The columns are {listing}.{near}")
        return found[0]

    return [0 if name is None else place(name) for name in wanted]


def _fold(name: str) -> str:
    """Without what saving does to a name: a comment's #, the apostrophe that keeps it inert, a second BOM."""
    return re.sub(r"^#|[\s_'/()\[\]\ufeff\u200b-]+", "", unicodedata.normalize("NFKC", name).casefold())
