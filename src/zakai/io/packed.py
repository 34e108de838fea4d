"""Workbooks, Parquet and netCDF. They are compressed, so what they unpack to is weighed before it is unpacked."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any
from warnings import catch_warnings
from xml.etree.ElementTree import fromstring

import numpy as np

from zakai.errors import DataError
from zakai.io.sheet import MAX_BYTES, Wanted, count_matches, quoted
from zakai.model.names import suggest

MAX_CELLS = 25_000_000
"""In the rectangle that a sheet's values span, since all of it is held in memory."""

_RELATION = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"


def sheets(raw: bytes, name: str | None, source: str) -> Iterator[Any]:
    """A workbook's named sheet, or else each in turn, the hidden ones last."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with _opening("a workbook", source):
        archive = zipfile.ZipFile(io.BytesIO(raw)) if raw.startswith(b"PK") else None
        _weigh(sum(part.file_size for part in archive.infolist()) if archive else 0, source)
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        names = [tab.name for tab in sorted(book.sheets_metadata, key=lambda t: t.visible != SheetVisibleEnum.Visible)]
        chosen = [own for own in names if name is None or own.strip().casefold() == name.strip().casefold()]
        if name is not None and not chosen:
            raise DataError(f"{source}: [data] sheet is {quoted(name)}, but there is none such. {suggest(name, names)}")
        for own in chosen:
            with suppress(LookupError):  # it is no .xlsx
                _require_compact(_last_cell(archive, own) if archive else None, own, source)
            sheet = book.get_sheet_by_name(own, load_merged_cells=False)
            _require_compact(sheet.end, own, source)
            yield sheet


def _last_cell(archive: zipfile.ZipFile, name: str) -> tuple[int, int]:
    """The last row and column that hold a value, from 0, without the rectangle that loading the sheet would fill.

    A column of one letter counts as the first, which saves matching every cell.
    """
    book, links = (fromstring(archive.read(f"xl/{part}")) for part in ("workbook.xml", "_rels/workbook.xml.rels"))
    keys = {tab.get("name"): tab.get(_RELATION) for tab in book.iterfind(".//{*}sheet")}
    target = {link.get("Id"): link.attrib["Target"] for link in links}[keys[name]]
    xml = archive.read(posixpath.join("/xl", target)[1:])
    cell = xml.rfind(b'<c r="', 0, max(xml.rfind(b"</v>"), xml.rfind(b"</is>"), 0))
    letters = set(re.findall(rb'<c r="([A-Z]{2,3})\d+"[^>]*+(?<!/)>(?!</c>)', xml))
    columns = (reduce(lambda number, letter: 26 * number + letter - 64, own, 0) for own in letters)
    return int(re.findall(rb"\d+", xml[cell : cell + 20])[0]) - 1, max(columns, default=1) - 1


def _require_compact(end: tuple[int, int] | None, name: str, source: str) -> None:
    if end and (end[0] + 1) * (end[1] + 1) > MAX_CELLS:
        raise DataError(
            f"{source}: the sheet {quoted(name)} spans {end[0] + 1:,} rows and {end[1] + 1:,} columns, over the limit "
            f"of {MAX_CELLS:,} cells. Delete any stray cells, or name another in [data] sheet."
        )


def read_parquet(raw: bytes, wanted: Wanted, source: str) -> tuple[Any, list[str]]:
    """A pandas frame of the wanted columns and the first, and the names of the others."""
    import pyarrow as pa
    from pyarrow import compute, parquet

    with _opening("Parquet", source):
        file = parquet.ParquetFile(pa.BufferReader(raw))
        stored, names = file.metadata, file.schema_arrow.names
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        used = [name for name in names if name == names[0] or name in index or count_matches([name], wanted)]
        paths = {i: own.path for i, own in enumerate(file.schema) if own.path in used or own.path.split(".")[0] in used}
        chunks = [stored.row_group(g).column(i) for g in range(stored.num_row_groups) for i in paths]
        _weigh(sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks), source)
        # Text that is stored once for many rows stays so until it has been weighed.
        reader = partial(parquet.ParquetFile, pa.BufferReader(raw), read_dictionary=list(paths.values()))
        table = reader().read(used)
        if old := [path for i, path in paths.items() if file.schema.column(i).physical_type == "INT96"]:
            wide = reader(coerce_int96_timestamp_unit="us").read(used)  # nanoseconds overflow outside 1678 to 2261
            years = np.array([compute.year(wide[name]).to_numpy() for name in old])
            table = wide if (abs(years - 1970) > 291).any() else table
        coded = [part for column in table.columns if pa.types.is_dictionary(column.type) for part in column.chunks]
        texts = [part for part in coded if not pa.types.is_primitive(part.type.value_type)]
        lengths = [compute.binary_length(part.dictionary).take(part.indices) for part in texts]
        _weigh(sum(compute.sum(part).as_py() or 0 for part in lengths), source)
        frame = table.to_pandas(date_as_object=False)
    return frame, [name for name in names if name not in used]


@contextmanager
def netcdf(raw: bytes, wanted: Wanted, source: str) -> Iterator[Any]:
    """An xarray dataset, whose variables are read as they are asked for."""
    import h5py
    import xarray as xr

    with _opening("netCDF-3 or 4", source), catch_warnings(action="ignore", category=xr.SerializationWarning):
        if not (classic := raw.startswith((b"CDF\1", b"CDF\2"))):
            with h5py.File(io.BytesIO(raw)) as file:
                dict(file.attrs)  # h5netcdf would print a traceback of its own if these were damaged
        engine = "scipy" if classic else "h5netcdf"
        with xr.open_dataset(io.BytesIO(raw), engine=engine, decode_times=False, create_default_indexes=False) as data:
            used = [name for name in data.variables if count_matches([str(name)], wanted)]
            _weigh(8 * sum(data[name].size for name in [*used, *data.coords]), source)
            yield data


def _weigh(size: int, source: str) -> None:
    if size > MAX_BYTES:
        raise DataError(
            f"{source}: the file unpacks to {size // 10**6:,} MB, over the limit of {MAX_BYTES // 10**6} MB. "
            "Pass a frame from Python."
        )


@contextmanager
def _opening(kind: str, source: str) -> Iterator[None]:
    """A damaged file makes these libraries raise errors of every kind."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"{source}: the file is not {kind}, or is damaged or locked: {quoted(error, 80)}.") from None
