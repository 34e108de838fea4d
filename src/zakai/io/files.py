"""Columns from files: delimited text, workbooks and Parquet."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from charset_normalizer import from_bytes

from zakai.errors import DataError
from zakai.io.frames import read_frame
from zakai.io.sheet import TEXT, Sheet, Wanted, as_text, count_matches, locate

MAX_BYTES = 500_000_000
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
SEPARATORS = ",;\t| "
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
HEADER_WITHIN = 200
"""The header is looked for among this many rows, below any titles and notes."""

Record = tuple[int, list[str]]
"""A line number and that row's fields."""


def read_file(path: Path, wanted: Wanted) -> Sheet:
    """Take the wanted columns of a file, whose suffix tells its kind."""
    suffix = path.suffix.lower()
    reader = _read_workbook if suffix in WORKBOOKS else _read_parquet if suffix in (".parquet", ".pq") else _read_text
    return reader(_contents(path), wanted, str(path))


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


def _read_parquet(raw: bytes, wanted: Wanted, source: str) -> Sheet:
    import pyarrow
    import pyarrow.parquet

    try:
        frame = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw)).read().to_pandas(date_as_object=False)
    except (pyarrow.ArrowException, OSError):
        raise DataError(f"{source}: the file is not Parquet, or is damaged.") from None
    return read_frame(frame, wanted, source)


def _read_workbook(raw: bytes, wanted: Wanted, source: str) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
        pages = [sheet.to_python(skip_empty_area=False) for sheet in sheets]
    except CalamineError:
        raise DataError(f"{source}: the file is not a workbook, or is damaged or locked.") from None
    pages_of_text = [([as_text(cell) for cell in row] for row in page[:HEADER_WITHIN]) for page in pages]
    page, line = _find_header((enumerate(rows, 1) for rows in pages_of_text), wanted, source)
    records = enumerate(([as_text(cell) for cell in row] for row in pages[page][line - 1 :]), line)
    return _gather(records, wanted, source, separator=None)


def _read_text(raw: bytes, wanted: Wanted, source: str) -> Sheet:
    # Tables are not prose: judged on more than a token sample, valid UTF-8 can look too messy and lose to cp1252.
    match = from_bytes(
        raw, steps=1, chunk_size=1, threshold=1, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    text = b"\0" if match is None else str(match).encode()
    del match  # it keeps a decoded copy of the file
    if b"\0" in text:
        raise DataError(f"{source}: the file is not text. Save it as CSV in UTF-8, .xlsx or .parquet.")

    def head(separator: str) -> Iterator[Record]:
        return islice(_records(text, separator, source, strict=False), HEADER_WITHIN)

    choice, line = _find_header(map(head, SEPARATORS), wanted, source)
    return _gather(_records(text, SEPARATORS[choice], source, line - 1), wanted, source, SEPARATORS[choice])


def _records(text: bytes, separator: str, source: str, skip: int = 0, strict: bool = True) -> Iterator[Record]:
    lines: Iterable[str] = islice(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""), skip, None)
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


def _find_header(readings: Iterable[Iterable[Record]], wanted: Wanted, source: str) -> tuple[int, int]:
    """Of several readings of a file (separators, or a workbook's sheets): the best one, and its header's line.

    The header is the first row with the most wanted names and, among those, the most named fields.
    """
    best, found = (0, False, 0), None
    for choice, records in enumerate(readings):
        for line, fields in records:
            filled = sum(bool(field.strip()) for field in fields)
            score = (count_matches(fields, wanted), not fields or not fields[0].startswith("#"), filled)
            if filled and score > best:
                best, found = score, (choice, line)
        if best[0] == sum(name is not None for name in wanted) and best[2] > 1:
            break
    if found is None:
        raise DataError(f"{source}: the file is empty.")
    return found


def _gather(records: Iterator[Record], wanted: Wanted, source: str, separator: str | None) -> Sheet:
    """Turn the header and the rows below it into columns, a block at a time to bound the memory."""
    _, header = next(records)
    while not header[-1].strip():
        header.pop()
    places = locate(header, wanted, source)
    margin = next(i for i, name in enumerate(header) if name.strip())
    kept = sorted({*places, *range(margin + 1)} if None in wanted else set(places))
    parts: dict[int, list[np.ndarray]] = {i: [np.empty(0, TEXT)] for i in kept}
    lines = [np.empty(0, int)]
    rows = _data_rows(records, len(header), source, separator)
    while block := list(islice(rows, 256)):
        lines.append(np.array([line for line, _ in block]))
        for i in kept:
            parts[i].append(np.array([fields[i].strip() for _, fields in block], TEXT))
    cells = {i: np.concatenate(parts.pop(i)) for i in kept}
    first = next(i for i in kept if i >= margin or (cells[i] != "").any())  # past any blank margin
    columns = {name: cells[first if name is None else i] for name, i in zip(wanted, places, strict=True)}
    return Sheet(source, columns, header[first].strip(), np.concatenate(lines), semicolons=separator == ";")


def _data_rows(records: Iterator[Record], width: int, source: str, separator: str | None) -> Iterator[Record]:
    """Drop blank rows and comments, and refuse rows of text whose fields do not line up with the header."""
    count = 0
    for record in records:
        line, fields = record
        if len(fields) != width or not fields[0].strip():
            if not "".join(fields).strip() or len(fields) != width and fields[0].startswith("# "):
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
