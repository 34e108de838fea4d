"""Columns from files: delimited text, workbooks, Parquet and netCDF."""

import codecs
import csv
import io
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from charset_normalizer import from_bytes

from zakai.errors import DataError
from zakai.io.packed import read_netcdf, read_parquet, sheets
from zakai.io.sheet import MAX_BYTES, TEXT, Notation, Sheet, Wanted, as_cell, count_matches, locate, quoted
from zakai.model.layout import Layout

SEPARATORS = ",;\t| "
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
HEADER_WITHIN = 200
"""The header is looked for among this many rows, below any titles and notes."""

Key = TypeVar("Key")
Record = tuple[int, list[str]]
"""A line number and that row's fields."""


def read_file(path: Path, wanted: Wanted, layout: Layout) -> Sheet:
    """Take the wanted columns of a file, whose suffix tells its kind."""
    raw, source = _contents(path), str(path)
    match path.suffix.lower():
        case ".parquet" | ".pq":
            return read_parquet(raw, wanted, source)
        case ".nc":
            return read_netcdf(raw, wanted, source)
        case suffix if suffix in WORKBOOKS:
            return _read_workbook(raw, wanted, source, layout.sheet)
    return _read_text(raw, wanted, source, layout.encoding)


def _contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            raw = file.read(MAX_BYTES + 1) if size <= MAX_BYTES else b""
    except OSError as error:
        raise DataError(f"{path}: cannot read the file: {error.strerror}.") from None
    if max(size, len(raw)) > MAX_BYTES:
        raise DataError(f"{path}: the file is over the limit of {MAX_BYTES // 10**6} MB. Pass a frame from Python.")
    if not raw:
        raise DataError(f"{path}: the file is empty.")
    return raw


def _read_workbook(raw: bytes, wanted: Wanted, source: str, name: str | None) -> Sheet:
    def cells(sheet: Any) -> Iterator[Record]:
        rows = enumerate(sheet.iter_rows(preserve_errors=True), 1)
        filled = ((line, row) for line, row in rows if row.count("") < len(row))
        # An error cell's text, such as #DIV/0!, is what a CSV file would hold.
        return ((line, [as_cell(getattr(cell, "value", cell)) for cell in row]) for line, row in filled)

    sheet, first = find_header(((sheet, cells(sheet)) for sheet in sheets(raw, name, source)), wanted, source)
    return _gather((record for record in cells(sheet) if record[0] >= first), wanted, source, separator=None)


def _read_text(raw: bytes, wanted: Wanted, source: str, encoding: str | None) -> Sheet:
    encoding = encoding_of(raw, source, encoding)

    def lines() -> Iterable[str]:
        return io.TextIOWrapper(io.BytesIO(raw), encoding, newline="")

    readings = ((separator, records(lines(), separator, source, strict=False)) for separator in SEPARATORS)
    separator, line = find_header(readings, wanted, source)
    return _gather(records(lines(), separator, source, line - 1), wanted, source, separator)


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


def records(lines: Iterable[str], separator: str, source: str, skip: int = 0, strict: bool = True) -> Iterator[Record]:
    """Split lines into fields, with no look ahead. Unless `strict`, an unbalanced quote just ends them."""
    lines = islice(lines, skip, None)
    if separator == " ":
        lines = map(str.strip, lines)
    # Spaces before an opening quote are dropped, so that it still opens the field.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = skip + 1
    try:
        for fields in reader:
            yield line, fields
            line = skip + reader.line_num + 1
    except csv.Error:
        if strict:
            raise DataError(f"{source}, line {line}: a quote is unbalanced, or a field is too long.") from None


def find_header(readings: Iterable[tuple[Key, Iterable[Record]]], wanted: Wanted, source: str) -> tuple[Key, int]:
    """Of several readings of a file (separators, or a workbook's sheets): the best one, and its header's line.

    The header is the first row with the most wanted names and, among those, the most fields that start with a letter.
    """
    best, found, names = (0, False, -1), None, sum(name is not None for name in wanted)
    for key, reading in readings:
        for line, fields in islice(reading, HEADER_WITHIN):
            if "".join(fields).strip():
                named = sum(field.lstrip("# '")[:1].isalpha() for field in fields)
                score = (count_matches(fields, wanted), named > 0 and not fields[0].startswith("#"), named)
                if score > best:
                    best, found = score, (key, line)
        if best[0] == names and max(names, best[2]) > 1:
            break
    if found is None:
        raise DataError(f"{source}: the file is empty.")
    if not any(best):
        raise DataError(f"{source}: there is no header. Add a first row that names the columns.")
    return found


def _gather(reading: Iterator[Record], wanted: Wanted, source: str, separator: str | None) -> Sheet:
    """Turn the header and the rows below it into columns, a block at a time to bound the memory."""
    _, header = next(reading)
    while not header[-1].strip():
        header.pop()
    places = locate(header, wanted, source)
    margin = next(i for i, name in enumerate(header) if name.strip())
    kept = sorted({*places, *range(margin + 1)} if None in wanted else set(places))
    parts: dict[int, list[np.ndarray]] = {i: [np.empty(0, TEXT)] for i in kept}
    lines = [np.empty(0, int)]
    rows = data_rows(reading, len(header), source, separator)
    while block := list(islice(rows, 256)):
        lines.append(np.array([line for line, _ in block]))
        for i in kept:
            parts[i].append(np.array([fields[i].strip() for _, fields in block], TEXT))
    cells = {i: np.concatenate(parts.pop(i)) for i in kept}
    first = next(i for i in kept if i >= margin or (cells[i] != "").any())  # past any blank margin
    columns = {name: cells[first if name is None else i] for name, i in zip(wanted, places, strict=True)}
    return Sheet(source, columns, header[first].strip(), np.concatenate(lines), Notation(separator), header=header)


def data_rows(reading: Iterator[Record], width: int, source: str, separator: str | None) -> Iterator[Record]:
    """Drop blank rows and comments, and refuse rows of text whose fields do not line up with the header."""
    count = 0
    for record in reading:
        line, fields = record
        if len(fields) != width or not fields[0].strip():
            if not "".join(fields).strip() or len(fields) != width and fields[0].startswith(("# ", "```")):
                continue
            if separator and (len(fields) < width or "".join(fields[width:]).strip()):
                advice = "Leave a missing value empty, and keep its separator."
                if len(fields) > width:
                    advice = f"Put quotes around a cell that holds {separator!r}."
                raise DataError(
                    f"{source}, row {count + 1} (line {line}): {len(fields)} field{'s' * (len(fields) > 1)}, "
                    f"but the header has {width}. {advice}"
                )
        count += 1
        yield record
