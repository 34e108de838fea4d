"""The rows of a table of text that is still being written, each as soon as its line is whole."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from zakai.errors import DataError
from zakai.io.files import HEADER_WITHIN, SEPARATORS, data_rows, encoding_of, find_header, records
from zakai.io.numbers import looks_numeric
from zakai.io.sheet import Wanted, count_matches, locate

LONGEST = 10_000_000
"""Bytes in a line."""

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)")
_FIGURE = re.compile(r"[+-]?\.?\d")


class Header(NamedTuple):
    separator: str
    names: list[str]


@dataclass
class Lines:
    """`read` gives the next bytes, and none at the end. A `header` from before serves a feed that sends none.

    `readable` tells whether some fields are a row under that header.
    """

    read: Callable[[], bytes]
    wanted: Wanted
    source: str
    code_page: str | None
    header: Header | None
    readable: Callable[[Header, list[str]], bool]
    ended: bool = True  # the latest line had its line break

    def __iter__(self) -> Iterator[tuple[Header, list[str], int]]:
        """Each row's header, fields and line."""
        lines = self._lines()
        head, header, skip = self._head(lines)
        width = len(header.names)
        reading = records(chain(head, lines), header.separator, self.source, skip)
        # Files that are sent one after another each bring the header, perhaps after a byte-order mark.
        below = (row for row in reading if not _repeats(row[1][:width], header.names))
        for number, fields in data_rows(below, width, self.source, header.separator):
            yield header, fields, number

    def _head(self, lines: Iterator[str]) -> tuple[list[str], Header, int]:
        """The lines that had to be read to know the header, the header, and how many of them lie above the rows."""
        head, known, wanted = [], self.header, [*dict.fromkeys(self.wanted)]
        for line in lines:
            head.append(line)
            if known and self.readable(known, self._fields(line, known.separator)):
                break
            *splits, words = (self._fields(line, separator) for separator in SEPARATORS)
            if any(count_matches(fields, wanted) for fields in (*splits, words)):
                known = None
            # Words with spaces between them may be a title, and a comment may come before the true header.
            whole = (f for f in splits if count_matches(f, wanted) + (None in wanted) == len(wanted) <= len(f))
            if line[0] != "#" and any(whole) or any(map(_is_data, splits)) or _is_spaced_data(words):
                break
            if len(head) == HEADER_WITHIN:
                break
        if known:
            return head, known, 0
        if not "".join(head).strip():
            raise DataError(f"{self.source}: there are no rows, and no header.")
        readings = ((separator, records(head, separator, self.source, strict=False)) for separator in SEPARATORS)
        separator, skip = find_header(readings, wanted, self.source)
        header = Header(separator, next(records(head, separator, self.source, skip - 1, strict=False))[1])
        while not header.names[-1].strip():
            header.names.pop()
        locate(header.names, wanted, self.source)
        return head, header, skip

    def _fields(self, line: str, separator: str) -> list[str]:
        return next(records([line], separator, self.source, strict=False), (0, []))[1]

    def _lines(self) -> Iterator[str]:
        rest, broken = "", False
        for text in filter(None, self._text()):
            rest += text.removeprefix("\n") if broken else text
            broken, end = rest.endswith("\r"), max(rest.rfind("\n"), rest.rfind("\r")) + 1
            yield from _LINE.findall(rest, 0, end)
            self._limit(rest := rest[end:])
        if rest:
            self.ended = False
            yield rest

    def _text(self) -> Iterator[str]:
        """The encoding shows in the first whole lines that are not plain ASCII."""
        raw = b""
        while block := self.read():
            raw += block
            whole = raw[: max(raw.rfind(b"\n"), raw.rfind(b"\r")) + 1]
            if not whole.isascii() or b"\0" in whole:
                break
            yield whole.decode()
            self._limit(raw := raw[len(whole) :])
        if raw:
            sample = raw[: len(raw) // 4 * 4] if b"\0" in raw else whole if block else raw
            blocks = chain([raw], iter(self.read, b"") if block else ())
            yield from codecs.iterdecode(blocks, encoding_of(sample, self.source, self.code_page), "backslashreplace")

    def _limit(self, unfinished: str | bytes) -> None:
        if len(unfinished) > LONGEST:
            raise DataError(f"{self.source}: a line is over the limit of {LONGEST // 10**6} MB. Is this a table?")


def _repeats(fields: list[str], names: list[str]) -> bool:
    return fields[1:] == names[1:] and [field.lstrip("\ufeff") for field in fields] == names


def _is_data(fields: list[str]) -> bool:
    """Whether the fields are plainly those of a row, and no title such as `Station, 12`."""
    cells = [field.strip() for field in fields]
    figures = [bool(_FIGURE.match(cell)) for cell in cells]
    return sum(figures) > 1 or len(cells) > 1 and figures[0] and all(map(looks_numeric, cells[1:]))


def _is_spaced_data(fields: list[str]) -> bool:
    return len(fields) > 1 and all(_FIGURE.match(field) or looks_numeric(field) for field in fields)
