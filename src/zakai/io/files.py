"""Columns from files: delimited text, workbooks, Parquet and netCDF."""

import io
import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from zakai.errors import DataError
from zakai.io.frames import read_frame
from zakai.io.lines import HEADER_WITHIN, Header, Record, encoding_of, find_header, read_header, split_lines
from zakai.io.packed import netcdf, read_parquet, sheets
from zakai.io.sheet import MAX_BYTES, TEXT, Sheet, Wanted, as_cell, locate, margin
from zakai.model.layout import Layout


def read_file(path: Path, layout: Layout, columns: Sequence[str]) -> Sheet:
    """Take the columns that a model wants from a file, whose suffix tells its kind."""
    raw, source, wanted = _contents(path), str(path), layout.wanted(columns)
    match path.suffix.lower():
        case ".parquet" | ".pq":
            frame, unread = read_parquet(raw, wanted, source)
            return read_frame(frame, layout, columns, source, unread)
        case ".nc" | ".nc4" | ".cdf":
            with netcdf(raw, wanted, source) as dataset:
                return read_frame(dataset, layout, columns, source)
        case ".xlsx" | ".xlsm" | ".xlsb" | ".xls" | ".ods":
            tab, line = find_header(((tab, _cells(tab)) for tab in sheets(raw, layout.sheet, source)), wanted, source)
            header, rows = read_header((row for row in _cells(tab) if row[0] >= line), "", wanted, source)
        case _:
            lines = io.TextIOWrapper(io.BytesIO(raw), encoding_of(raw, source, layout.encoding), newline="")
            header, rows = split_lines(list(islice(lines, HEADER_WITHIN)), lines, wanted, source)
    return _gather(header, rows, wanted, source)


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


def _cells(tab: Any) -> Iterator[Record]:
    """A workbook's rows as a CSV file would hold them, with an error cell's text such as #DIV/0!."""
    for line, row in enumerate(tab.iter_rows(preserve_errors=True), 1):
        if row.count("") < len(row):
            yield line, [as_cell(getattr(cell, "value", cell)) for cell in row]


def _gather(header: Header, rows: Iterator[Record], wanted: Wanted, source: str) -> Sheet:
    """Turn rows into columns, a block at a time to bound the memory."""
    if not (first := next(rows, None)):
        raise DataError(f"{source}: there are no rows below the header.")
    blank, rows = margin(header.names, first[1]), chain([first], rows)
    places = locate(header.names[blank:], wanted, source)
    parts, lines = {name: list[np.ndarray]() for name in places}, []
    while block := list(islice(rows, 256)):
        lines.append(np.array([line for line, _ in block]))
        for name, i in places.items():
            parts[name].append(np.array([fields[blank + i].strip() for _, fields in block], TEXT))
    columns, numbers = {name: np.concatenate(parts.pop(name)) for name in places}, np.arange(sum(map(len, lines))) + 1
    return Sheet(source, header.names[blank:], columns, numbers, np.concatenate(lines), header.separator)
