"""From lines of text to a header and rows of fields, whether the table is whole or still being written."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from charset_normalizer import from_bytes

from zakai.errors import DataError
from zakai.io.numbers import looks_numeric
from zakai.io.sheet import Wanted, count_matches, locate, quoted

SEPARATORS = ",;\t| "
HEADER_WITHIN = 200
"""The header is looked for among this many lines, below any titles and notes."""
LONGEST = 10_000_000
"""Bytes in a stream's line."""

_FIGURE = re.compile(r"\s*[+-]?\.?\d")
_ROW = re.compile(r"[1-9]\d{,2}")  # a first row's number
_WIDTHS = re.compile(r"\d+[sdn]( \d+[sdn]){2,}")  # below the header in USGS's RDB files

Key = TypeVar("Key")
Record = tuple[int, list[str]]
"""A line number and that row's fields."""


class Header(NamedTuple):
    separator: str  # empty in a workbook
    names: list[str]


def encoding_of(raw: bytes, source: str, code_page: str | None = None) -> str:
    """The codec that reads the bytes and drops any byte-order mark: a Unicode one, or else the code page."""
    code_page = code_page or "cp1252"
    try:
        known = ["utf_8", "utf_16", "utf_32", codecs.lookup(code_page).name]
    except (LookupError, ValueError):
        raise DataError(f'{source}: [data] encoding is {quoted(code_page)}, not a name such as "cp1251".') from None
    # Tables are not prose: judged on more than a token sample, valid UTF-8 can look too messy and lose to cp1252.
    match = from_bytes(raw, steps=1, chunk_size=1, threshold=1, cp_isolation=known, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match):
        raise DataError(
            f"{source}: the file is not text in UTF-8 or {code_page}, or it holds a NUL character. Save it as CSV in "
            "UTF-8, .xlsx or .parquet, or name its code page in [data] encoding."
        )
    return match.encoding.replace("utf_8", "utf_8_sig")


def split_lines(head: list[str], rest: Iterable[str], wanted: Wanted, source: str) -> tuple[Header, Iterator[Record]]:
    """The header, which is among the lines of `head`, and the rows below it."""
    separator, line = find_header(((mark, _records(head, mark)) for mark in SEPARATORS), wanted, source)
    quotes = all(text.startswith('"') for text in head[line - 1 : line + 1])
    if quotes and len(_split(head[line - 1], separator)) == 1:  # one name, above row names, shows no separator
        separator = max(SEPARATORS, key=lambda mark: len(_split(head[line - 1 : line + 1][-1], mark)))
    records = _records(islice(chain(head, rest), line - 1, None), separator, source, line)
    return read_header(records, separator, wanted, source, quotes)


def _records(lines: Iterable[str], separator: str, source: str | None = None, start: int = 1) -> Iterator[Record]:
    """Split lines into fields, with no look ahead. Without a `source` to blame, an unbalanced quote just ends them."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    # Spaces before an opening quote are dropped, so that it still opens the field.
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=bool(source)), start
    try:
        for fields in reader:
            yield line, fields
            line = start + reader.line_num
    except csv.Error:
        if source:
            raise DataError(f"{source}, line {line}: a quote is unbalanced, or a field is too long.") from None


def _split(line: str, separator: str) -> list[str]:
    return next(_records([line], separator), (0, []))[1]


def find_header(readings: Iterable[tuple[Key, Iterable[Record]]], wanted: Wanted, source: str) -> tuple[Key, int]:
    """Of several readings of a file (separators, or a workbook's sheets): the best one, and its header's line.

    The header is the first row with the most wanted names and, among those, the most fields that start with a letter.
    A comment serves only for want of such a row, and then the last one above the data.
    """
    best, found, names = (0, False, -1, 0), None, sum(name is not None for name in wanted)
    for key, reading in readings:
        above = True
        for line, fields in islice(reading, HEADER_WITHIN):
            if text := "".join(fields).strip():
                named, comment = sum(field.lstrip("# '")[:1].isalpha() for field in fields), text[0] == "#"
                above &= comment or not re.search(r"\d", text)
                plain, late = bool(named) and not comment, line if named and comment and above else 0
                if (score := (count_matches(fields, wanted), plain, late, named)) > best:
                    best, found = score, (key, line)
        if best[:2] == (names, True) and max(names, best[3]) > 1:
            break
    if found is None:
        raise DataError(f"{source}: the file is empty.")
    if not any(best):
        raise DataError(f"{source}: there is no header. Add a first row that names the columns.")
    return found


def read_header(
    records: Iterator[Record], separator: str, wanted: Wanted, source: str, quotes: bool = False
) -> tuple[Header, Iterator[Record]]:
    """The names in the first record, lined up with the rows. `quotes` says that it and the next begin with one."""
    names, ahead = [name.strip() for name in next(records)[1]], list[Record]()
    while not names[-1]:
        names.pop()
    for line, fields in records:  # up to the first row of data
        if not ahead and _WIDTHS.fullmatch(" ".join(fields)):
            continue
        ahead.append((line, fields))
        figures = [field for i, field in enumerate(fields) if _FIGURE.match(field) and (not i or looks_numeric(field))]
        if len(ahead) > HEADER_WITHIN or figures and not fields[0].startswith("#"):
            break
        # pandas writes each level of its columns' names in a row, and then the name of its index in one more.
        indexes = fields and (count_matches(fields, wanted) or re.match("(?i)date|time|year|month", fields[0]))
        if indexes and len(ahead) < 4 and len(fields) == len(names) and not any(fields[1:]):
            names[0], ahead = fields[0], []
    first = ahead[-1][1] if ahead else names
    while separator == " " and len(names) > 1 and re.fullmatch(r"#+(.*:)?", names[0]):  # "#", or "# Columns:"
        names = ["#" + names[1], *names[2:]]
    if len(first) == len(names) + 1 and first[-1] and (quotes or separator.isspace() and _ROW.fullmatch(first[0])):
        names = ["", *names]  # R leaves its row names out of the header
    locate(names, wanted, source)
    return (header := Header(separator, names)), _rows(chain(ahead, records), header, source)


def _rows(records: Iterable[Record], header: Header, source: str) -> Iterator[Record]:
    """Drop blank rows, comments and the header of a file sent after another; refuse rows that do not line up."""
    (separator, names), count = header, 0
    width, last, commented = len(names), names[-1], re.match("#.", names[0])
    for record in records:
        line, fields = record
        if len(fields) != width or fields[0] < "$" or last in fields[-1]:  # a quick sieve: blanks and # sort before $
            if not "".join(fields).strip() or "".join(fields).lstrip("\ufeff").split() == "".join(names).split():
                continue
            if fields[0] == "#" or fields[0].startswith("#" if commented else ("# ", "```") * (len(fields) != width)):
                continue
            if separator and (len(fields) < width or "".join(fields[width:]).strip()):
                advice = "Leave a missing value empty, and keep its separator."
                if len(fields) > width:
                    advice = f"Put quotes around a cell that holds {separator!r}, or name any column of row names."
                raise DataError(
                    f"{source}, row {count + 1} (line {line}): {len(fields)} field{'s' * (len(fields) > 1)}, "
                    f"but the header has {width}. {advice}"
                )
        count += 1
        yield record


@dataclass
class Lines:
    """A stream's rows, each as soon as its line is whole. `read` gives the next bytes, and none at the end.

    A `header` from before serves a feed that sends none. `readable` tells whether some fields are a row under it.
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
        lines, head, header, named = self._lines(), [], self.header, False
        for line in islice(lines, HEADER_WITHIN):  # up to the first row of data
            head.append(line)
            splits = {mark: _split(line, mark) for mark in SEPARATORS}
            if header and self.readable(header, splits[header.separator]):
                break
            matches = [count_matches(fields, self.wanted) + (None in self.wanted) for fields in splits.values()]
            header = header if max(matches) == (None in self.wanted) else None
            if line[0] != "#" and (named and re.search(r"\d", line) or any(map(_is_data, splits.values()))):
                break
            named |= line[0] != "#" and max(matches[:-1]) == len(self.wanted)  # words with spaces may be a title
        if header:
            rows = _rows(_records(chain(head, lines), header.separator, self.source), header, self.source)
        elif "".join(head).strip():
            header, rows = split_lines(head, lines, self.wanted, self.source)
        else:
            raise DataError(f"{self.source}: there are no rows, and no header.")
        yield from ((header, fields, line) for line, fields in rows)

    def _lines(self) -> Iterator[str]:
        rest, broken = "", False
        for text in filter(None, self._text()):
            rest += text.removeprefix("\n") if broken else text
            broken, end = rest.endswith("\r"), max(rest.rfind("\n"), rest.rfind("\r")) + 1
            yield from io.StringIO(rest[:end], newline="")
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


def _is_data(fields: list[str]) -> bool:
    """Whether the fields are plainly those of a row, and no title such as `Station, 12` or `13 May 2024`."""
    figures = [bool(_FIGURE.match(field)) for field in fields]
    return len(fields) > 1 and any(figures) and all(f or looks_numeric(c) for f, c in zip(figures, fields, strict=True))
