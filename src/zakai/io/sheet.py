"""The columns that a model wants, as found in any source and before their cells are understood."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from zakai.errors import DataError

TEXT = np.dtypes.StringDType()

Wanted = Sequence[str | None]
"""Names of columns. None stands for the first column."""


class BadCell(Exception):
    """A fault in one cell of a column. `Sheet.reading` adds the place."""

    def __init__(self, index: int | np.integer, cause: str) -> None:
        self.index, self.cause = int(index), cause


@dataclass(frozen=True)
class Sheet:
    """Each column holds stripped text, numbers, datetime64 or timedelta64."""

    source: str
    columns: dict[str | None, np.ndarray]
    first: str  # the name of the first column
    lines: np.ndarray | None = None
    semicolons: bool = False  # the fields were separated by semicolons, as where the decimal mark is a comma
    zoned: frozenset[str | None] = frozenset()  # datetime64 columns that had a time zone, and are now in UTC

    @contextmanager
    def reading(self, name: str | None) -> Iterator[np.ndarray]:
        """Give a column's cells, and turn a `BadCell` among them into a refusal that names its place."""
        try:
            yield self.columns[name]
        except BadCell as bad:
            line = "" if self.lines is None else f" (line {self.lines[bad.index]})"
            column = quoted(name or self.first)
            raise DataError(f"{self.source}, row {bad.index + 1}{line}, column {column}: {bad.cause}") from None


def refuse(faulty: np.ndarray, cells: np.ndarray, cause: str) -> None:
    """Raise for the first faulty cell, which replaces `{}` in the cause."""
    if faulty.any():
        index = int(faulty.argmax())
        raise BadCell(index, cause.replace("{}", quoted(cells[index])))


def quoted(cell: object) -> str:
    """A cell or a name for a message: short, and with no control characters."""
    text = str(cell)
    return repr(text if len(text) <= 40 else text[:37] + "...")


def as_text(cell: object) -> str:
    """A Python value as a file would hold it."""
    return "" if cell is None else str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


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
    return re.sub(r"^#|[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())
