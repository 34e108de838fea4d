"""Tables give the same rows however they are saved, and faults are refused by place and cause."""

import datetime as dt
import re
import zipfile
from fractions import Fraction

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from zakai import DataError, Layout
from zakai.io import files
from zakai.io.export import Export
from zakai.io.schedule import schedule, time_columns
from zakai.io.tables import read_series, read_table

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(content, columns=("y",), name="data.csv", **layout):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, Layout(**layout), columns)

    return read


def column(times):
    return "t,y\n" + "".join(f'"{time}",1\n' for time in times)


PLAIN = "t,débit\n0,1.5\n0.25,\n2,-1200.25\n"
SAVED = {
    "plain": PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "bom": PLAIN.encode("utf-8-sig"),
    "cp1252": PLAIN.encode("cp1252"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "semicolons": "t;débit\n0;1,5\n0,25;\n2;-1.200,25\n",
    "semicolons with points": PLAIN.replace(",", ";"),
    "sep line": "sep=;\nt;débit\n0;1,5\n0,25;\n2;-1 200,25\n",
    "quoted commas": 't,débit\n0,"1,5"\n"0,25",\n2,"-1200,25"\n',
    "thousands": 't,débit\n0,1.5\n0.25,NA\n2,"−1,200.25"\n',
    "aligned": "  t    débit\n  0    1.5\n0.25   NA\n  2  -1200.25  \n",
    "titles": "Flow, by day, at the weir\nSeries:,débit,\n\nt,débit,note\n0,1.5,\n0.25,,\n2,-1200.25,\n",
    "comments": "# t and débit\nt,débit\n0,1.5\n# serviced\n0.25,\n2,-1200.25\n",
    "blank rows": "\nt,débit\n\n0,1.5\n,\n0.25,\n   \n2,-1200.25\n\n\n",
    "header style": ' T , "DÉBIT"\n0, 1.5\n0.25, \n2, -1200.25',
    "trailing separators": "t,débit,\n0,1.5,\n0.25,,\n2,-1200.25,\n",
    "margin": ",t,débit\n,0,1.5\n,0.25,\n,2,-1200.25\n",
    "fenced": f"```csv\n{PLAIN}```\n",
    "newest first": "t,débit\n2,-1200.25\n0.25,\n0,1.5\n",
}


def assert_plain(table):
    assert_array_equal(table.rows.t, [0, 0.25, 2])
    assert_array_equal(table.rows.dt, [0, 0.25, 1.75])
    assert_array_equal(table.rows.y[:, 0], [1.5, NAN, -1200.25])


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it(read, form):
    assert_plain(read(SAVED[form], ["débit"], time="t" if form == "titles" else None))


T, Y = [0, 0.25, 2], [1.5, None, -1200.25]


@pytest.mark.parametrize(
    "data",
    [
        {"t": T, "y": Y},
        {"t": np.array(T), "y": np.ma.masked_equal([1.5, -9, -1200.25], -9)},
        {"t": ["0", "0.25", "2"], "y": ["1.5", " NA", "-1200.25"]},
        pd.DataFrame({"t": T, "y": Y}),
        pd.DataFrame({"t": T, "y": Y}).convert_dtypes(),
        pd.DataFrame({"t": T, "y": Y}).set_index("t"),
        pd.DataFrame({"t": T, "y": Y}, index=[7, 3, 5]),
        pd.DataFrame({"t": T, "y": Y}).set_index("t")["y"],
        pl.DataFrame({"t": T, "y": Y}, strict=False),
    ],
)
def test_frames_and_dicts(data):
    assert_plain(read_table(data, Layout(), ["y"]))


def test_parquet(tmp_path):
    pd.DataFrame({"t": T, "y": Y}).set_index("t").to_parquet(tmp_path / "a.parquet")
    assert_plain(read_table(tmp_path / "a.parquet", Layout(), ["y"]))


def test_workbook_with_a_cover_sheet_a_title_and_date_cells(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About", "this", "book"])
    sheet = book.create_sheet()
    days = [dt.datetime(2024, 1, 1) + dt.timedelta(t) for t in T]
    for row in [["Flow"], [], [None, "When", "y"], *([None, day, y] for day, y in zip(days, Y, strict=True))]:
        sheet.append(row)
    book.save(tmp_path / "a.XLSX")

    table = read_table(tmp_path / "a.XLSX", Layout(unit="day"), ["y"])

    assert_plain(table)
    assert table.where(2).endswith("row 3 (line 6)")


def workbook(tmp_path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    return tmp_path / "a.xlsx"


def test_a_workbooks_error_cell_is_what_it_would_be_in_csv(tmp_path):
    path = workbook(tmp_path, one=[["t", "y", "z"], [0, "#N/A", 1], [1, 2, "#DIV/0!"]])
    assert_array_equal(read_table(path, Layout(), ["y"]).rows.y[:, 0], [NAN, 2])
    with pytest.raises(DataError, match=r"row 2 \(line 3\), column 'z': '#DIV/0!' is a spreadsheet's error"):
        read_table(path, Layout(), ["z"])


def test_the_first_visible_sheet_is_read_unless_another_is_named(tmp_path):
    path = workbook(tmp_path, **{name: [["t", "y"], [0, i]] for i, name in enumerate(["hidden", "raw", "clean"])})
    assert [read_table(path, Layout(sheet=name), ["y"]).rows.y.item() for name in (None, "Clean")] == [1, 2]
    with pytest.raises(DataError, match="Did you mean 'clean'"):
        read_table(path, Layout(sheet="clan"), ["y"])


def test_a_stray_cell_far_away_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("zakai.io.packed.MAX_CELLS", 100)
    with pytest.raises(DataError, match="spans 52 rows and 2 columns"):
        read_table(workbook(tmp_path, one=[["t", "y"], *[[]] * 50, [0]]), Layout(), ["y"])


@pytest.mark.parametrize("cell, words", [("CA1000000", "1,000,000 rows and 79"), ("XFD1048576", "16,384 columns")])
def test_a_stray_cell_is_found_before_the_sheet_is_loaded(cell, words, tmp_path):
    """Loading would take 3 GB, or be called damage. A far cell that has only a format is no value."""
    book = openpyxl.load_workbook(path := workbook(tmp_path, stray=[["t", "y"], [0, 1]], plain=[["t", "y"], [0, 2]]))
    book["stray"][cell], book["plain"][cell].number_format = "note", "0.0"
    book.save(path)
    with pytest.raises(DataError, match=f"'stray' spans .*{words}"):
        read_table(path, Layout(), ["y"])
    assert read_table(path, Layout(sheet="plain"), ["y"]).rows.y.item() == 2


def test_typed_cells_are_never_read_again_as_text(tmp_path):
    rows = [["t", "y", "z", "w"], [dt.datetime(2024, 2, 1), 1.125, "1.500", "0,5"]]
    layout = Layout(unit="day", dates="%m/%d/%Y", decimal=",")
    for data in (
        workbook(tmp_path, one=rows),
        {name: np.array([cell], object) for name, cell in zip(*rows, strict=True)},
    ):
        table = read_table(data, layout, ["y", "z", "w"])
        assert table.rows.y.tolist() == [[1.125, 1500, 0.5]] and table.times[0] == np.datetime64("2024-02-01")


@pytest.mark.parametrize("encoding, label", [("cp1251", "Пётр"), ("cp932", "東京"), ("cp1250", "Łódź")])
def test_a_named_code_page_leaves_unicode_readable(read, encoding, label):
    for saved in (encoding, "utf-8", "utf-16"):
        assert read(f"t,y,id\n0,1,{label}\n".encode(saved), series="id", encoding=encoding).series[0] == label


def test_times_alone_are_found_among_decimal_commas(read):
    assert_array_equal(read("t;y;z\n0,5;1,5;2,5\n1,5;1,5;2,5\n", columns=()).rows.t, [0.5, 1.5])


def test_floats_are_correctly_rounded(read):
    values = np.random.default_rng(0).normal(size=1000) * 10.0 ** np.arange(-250, 250, 0.5)
    cells = [*map(repr, values.tolist()), "9007199254740993.0000001", "2.2250738585072011e-308"]
    table = read("t,y\n" + "".join(f"0,{cell}\n" for cell in cells))
    assert_array_equal(table.rows.y[:, 0], [float(Fraction(cell)) for cell in cells])


def test_decimal_commas_with_many_digits(read):
    for _ in range(2):  # NumPy keeps long strings in a store that two arrays could come to share
        table = read("t;y\n0,1;0,12345678901234568\n0,30000000000000004;NA\n")
        assert (table.rows.y[0, 0], table.rows.t[1]) == (0.12345678901234568, 0.30000000000000004)


def test_missing_values(read):
    cells = ["", "NA", "NaN", "N/A", "#N/A", "null", ".", "nan", "TRUE", "2"]
    assert_array_equal(read("t,y\n" + "".join(f"0,{cell}\n" for cell in cells)).rows.y[:, 0], [NAN] * 8 + [1, 2])


@pytest.mark.parametrize(
    "text, values",
    [
        ("t;y\n0;1,120\n1;2,345", [1.12, 2.345]),
        ('t,y\n0,"1,120"\n1,963', [1120, 963]),
        ("t;y\n0;1.120\n1;963", [1120, 963]),
        ("t\ty\n0,5\t1.500\n1\t0", [1500, 0]),
        ("t;y\n0.5;1.500\n1;0", [1.5, 0]),
        ("t;y\n0;1.120\n1;0.963", [1.12, 0.963]),
        ("t;y\n0;1.120\n1;1.000.000", [1120, 1e6]),
    ],
)
def test_a_column_settles_its_own_decimal_mark(read, text, values):
    assert_array_equal(read(text).rows.y[:, 0], values)


@pytest.mark.parametrize(
    "times, gaps",
    [
        (["1700000000.1", "1700000000.2", "1700000000.2", "1700000000.5"], [0.1, 0, 0.3]),
        (["1700000000.000000001", "1700000000.000000003"], [2e-9]),
        (["1700000000000000001", "1700000000000000002"], [1]),
        (["-170000000000000000000002", "-170000000000000000000001"], [1]),
        (["1e-300", "3e-300", "1e300"], [2e-300, 1e300]),
    ],
)
def test_gaps_are_those_of_the_written_decimals(read, times, gaps):
    rows = read(column(times)).rows
    assert_array_equal(rows.dt, [0, *gaps])
    assert_array_equal(rows.t, list(map(float, times)))


@pytest.mark.parametrize(
    "times, start, gaps",
    [
        ([1700000000.1, 1700000000.2], 1700000000, [0.1, 0.1]),
        ([1700000000000000001, 1700000000000000002], 1700000000000000000, [1, 1]),
        (np.array([-(2**63), 2**63 - 1]), None, [0, 2.0**64]),
        (np.array([3, 2], np.uint8), -0.5, [2.5, 1]),
        ([0.1 + 0.2, 1.0], None, [0, 1 - (0.1 + 0.2)]),
    ],
)
def test_gaps_of_numbers_in_memory(times, start, gaps):
    assert_array_equal(read_table({"t": times, "y": [0, 0]}, Layout(start=start), ["y"]).rows.dt, gaps)


@pytest.mark.parametrize(
    "times",
    [
        ["2024-02-01", "2024-02-13"],
        ["2024/2/1", "2024/2/13"],
        ["20240201", "20240213"],
        ["01/02/2024", "13/02/2024"],
        ["2/1/2024", "2/13/2024"],
        ["01.02.24", "13.02.24"],
        ["1-Feb-24", "13-Feb-24"],
        ["Thursday, February 1st, 2024", "Tue 13 Feb 2024"],
        ["2/1/2024 12:00 AM", "2/13/2024 12:00:00 am"],
        ["2024-02-01T00:00:00Z", "2024-02-13T05:30:00+05:30"],
        ["2024-02-01 01:00:00 CET", "2024-02-12 7:00 PM EST"],
        ["2024-02-01T01:00+01:00[Europe/Paris]", "Tue Feb 13 2024 01:00:00 GMT+0100 (Central European Time)"],
        ["2024-01-31 19:00 -0500", "2024-02-12 24:00 UTC"],
    ],
)
def test_spellings_of_dates(read, times):
    table = read(column(times), unit="week")
    assert_array_equal(table.times, np.array(["2024-02-01", "2024-02-13"], "datetime64[D]"))
    assert_array_equal(table.rows.t, [0, 12 / 7])


@pytest.mark.parametrize("times", [["2024-01", "2024-04"], ["Jan 2024", "Apr 2024"], ["2024Q1", "2024 Q2"]])
def test_months_and_quarters_begin_on_their_first_day(read, times):
    assert_array_equal(read(column(times), unit="month").rows.dt, [0, 91 / 30.4375])


def test_the_format_that_a_refusal_offers_settles_the_dates(read):
    text = column(["01/02/2024 3:00 PM", "02/02/2024 9:00 AM"])
    with pytest.raises(DataError, match=r"1 February 2024 or 2 January 2024. Set \[data\] dates") as refusal:
        read(text, unit="day")
    forms = re.findall('"(%[^"]+)"', str(refusal.value))
    assert [read(text, unit="day", dates=form).rows.dt[1] for form in forms] == [0.75, 30.75]


@pytest.mark.parametrize("form", [None, "%d-%b-%y"])
def test_years_of_two_digits_run_through_1969(read, form):
    table = read(column(["1-Jan-59", "31-Dec-68", "1-Jan-69", "1-Jul-09"]), unit="year", dates=form)
    assert_array_equal(table.times, np.array(["1959-01-01", "1968-12-31", "1969-01-01", "2009-07-01"], "datetime64[D]"))


@pytest.mark.parametrize(
    "times", [["45323", "45323.3541666667"], ["1706745600", "1706776200"], ["1706745600000", "1706776200000"]]
)
def test_dates_written_as_numbers_ask_for_their_key(read, times):
    with pytest.raises(DataError) as refusal:
        read(column(times), unit="hour")
    table = read(column(times), unit="hour", dates=re.search('dates to "(.*?)"', str(refusal.value))[1])
    assert_array_equal(table.times, np.array(["2024-02-01", "2024-02-01T08:30"], "datetime64[m]"))


def test_durations_as_text(read):
    assert_array_equal(read(column(["0:30:00", "1 day, 2:00:00", "27:00:00"]), unit="hour").rows.t, [0.5, 26, 27])


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".nc"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"dates": "%d/%m/%Y"},
        {"dates": "%d/%m/%Y", "start": "01/02/2024"},
        {"dates": "%d/%m/%Y %H:%M", "start": "01/02/2024 00:00"},
        {"dates": "spreadsheet"},
        {"time": ["date", "clock"], "start": "2024-02-01"},
        {"time": ["year", "month", "day", "hour"], "start": "2024-02-01"},
        {"time": ["year", "doy", "hour"], "start": "2024-02-01"},
        {"time": ["date", "clock"], "dates": "%d/%m/%Y %Hh", "start": "01/02/2024 00h"},
        {"dates": "unix", "start": 1706745600},
        {"start": "2024-02-01T00:00+01:00"},
    ],
)
def test_simulated_times_read_back(tmp_path, keys, suffix):
    layout = Layout(unit="day", **keys)
    table, path = schedule(layout, layout.time_name or "t", 0.5, 1), tmp_path / f"a{suffix}"
    Export(time_columns(table, layout), {"y": np.ones(3)}, {}, table.zone is not None).save(path)
    assert_array_equal(read_table(path, layout, ["y"]).rows.dt, [0, 0.5, 0.5])


SPRING = pd.DatetimeIndex(["2024-03-31 01:00", "2024-03-31 04:00"], tz="Europe/Berlin")


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"y": [1, 2]}, index=SPRING),
        pl.from_pandas(pd.DataFrame({"t": SPRING, "y": [1, 2]})),
        {"t": list(SPRING.to_pydatetime()), "y": [1, 2]},
        {"t": SPRING - SPRING[0], "y": [1, 2]},
        pd.DataFrame({"y": [1, 2]}, index=pd.PeriodIndex(["2024-01-01 00:00", "2024-01-01 02:00"], freq="h")),
    ],
)
def test_typed_times_count_hours_that_really_passed(data):
    assert_array_equal(read_table(data, Layout(unit="hour"), ["y"]).rows.t, [0, 2])


def test_nanoseconds_and_centuries(read):
    times = ["2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000003"]
    assert read(column(times), unit="second").rows.dt[1] == 2e-9
    assert read(column(["1000-01-01", "3000-01-01"]), unit="day").rows.dt[1] == 5 * 146_097


@pytest.mark.parametrize(
    "times, layout",
    [
        (["2024-02-03", "2024-02-13"], {"start": dt.date(2024, 2, 1)}),
        (["2024-02-03", "2024-02-13"], {"start": "2024-02-01"}),
        (["03/02/2024", "13/02/2024"], {"start": "01/02/2024"}),
        (["02/03/2024", "02/13/2024"], {"start": "02/01/2024", "dates": "%m/%d/%Y"}),
        (["2024-02-03T00:00Z", "2024-02-13T00:00Z"], {"start": dt.datetime(2024, 2, 1, tzinfo=dt.UTC)}),
    ],
)
def test_start_adds_a_first_gap_and_leaves_t_alone(read, times, layout):
    rows = read(column(times), unit="day", **layout).rows
    assert_array_equal(rows.dt, [2, 10])
    assert_array_equal(rows.t, [0, 10])


INTERLEAVED = ["2024-01-02,b,1,10", "2024-01-01,a,2,20", "2024-01-05,b,3,30", "2024-01-05,b,4,40", "2024-01-03,a,5,50"]


def test_interleaved_series_each_have_their_own_first_row(read):
    table = read("\n".join(["t,id,y,u", *INTERLEAVED]), unit="day", series="id", inputs=("u",))
    assert table.series.tolist() == list("bbbaa")
    assert_array_equal(table.numbers, [1, 3, 4, 2, 5])
    assert_array_equal(table.rows.starts_series, [1, 0, 0, 1, 0])
    assert_array_equal(table.rows.t, [0, 3, 3, 0, 2])
    assert_array_equal(table.rows.dt, [0, 3, 0, 0, 2])
    assert_array_equal(table.rows.inputs[:, 0], [10, 30, 40, 20, 50])
    assert_array_equal(table.rows.inputs_during[:, 0], [10, 10, 30, 20, 20])


def test_newest_first_reverses_equal_times_too(read):
    table = read("\n".join(["t,id,y,u", *INTERLEAVED[::-1]]), unit="day", series="id")
    assert_array_equal(table.rows.y[:, 0], [1, 3, 4, 2, 5])
    assert_array_equal(table.numbers, [5, 3, 2, 4, 1])


def test_labels_that_differ_only_as_text_stay_apart(read):
    assert read("t,id,y\n0,1,0\n0,01,0\n0,NA,0", series="id", missing=[]).series.tolist() == ["1", "01", "NA"]


def test_labels_that_look_the_same_are_one_series(read):
    assert read("t,id,y\n0,Zoë B,0\n1,Zoe\u0308\u00a0B,0", series="id").rows.dt.tolist() == [0, 1]


def test_a_bad_series_loses_no_other(tmp_path):
    rows = ["0,a,1", "0,b,x", "1,c,1", "2,c,1", "0,c,1", ",d,1", "1,a,2", "2,a,3", "0,e,inf", "0,f,y"]
    (path := tmp_path / "a.csv").write_text("\n".join(["t,id,y", *rows]))
    table, faults = read_series(path, Layout(series="id"), ["y"])
    assert table.numbers.tolist() == [1, 7, 8] and table.rows.y[:, 0].tolist() == [1, 2, 3]
    places = {label: int(re.search(r"row (\d+)", text)[1]) for label, text in faults.items()}
    assert places == {"b": 2, "c": 5, "d": 6, "e": 9, "f": 10}


DAY = {"unit": "day"}
REFUSALS = [
    ("", {}, "the file is empty"),
    (" \n\n", {}, "the file is empty"),
    ("t,y\n", {}, "no rows"),
    (bytes(range(256)), {}, "not text"),
    ("t,y\n0,1\n", {"name": "data.xlsx"}, "not a workbook"),
    ("t,y\n0,1\n", {"name": "data.parquet"}, "not Parquet"),
    ("t,y\n0,1\n\n1,2,5\n", {}, r"row 2 \(line 4\): 3 fields, but the header has 2"),
    ("t,y,z\n0,1\n", {}, r"row 1 \(line 2\): 2 fields, but the header has 3"),
    ('t,y,note\n0,1,"open\n1,2,\n', {}, "line 2: a quote"),
    ('t,y,note\n0,1,"two\nlines"\n1,abc,\n', {}, r"row 2 \(line 4\), column 'y': 'abc' is not a number"),
    ("t,y\n0,<0.1\n", {}, "'<0.1' is not a number.*Censored"),
    ("t,y\n0,1_0\n", {}, "'1_0' is not a number"),
    ("t,y\n0,inf\n", {}, "'inf' is not a finite"),
    ("t,y\n0,1e999\n", {}, "'1e999' is not a finite"),
    ("t;y\n0;1,5\n1;2.5\n", {}, "row 2.*'2.5' does not use this column's decimal mark"),
    ('t,y\n0,"1,234"\n', {}, r"decimals or thousands. Set \[data\] decimal"),
    ("t\ty\n0\t1.120\n1\t963\n", {}, "decimals or thousands"),
    ("t\ty\tu\n0.5\t1.500\t0,5\n", {"inputs": ("u",)}, "decimals or thousands"),
    ("t,y\n0,1\n", {"encoding": "ansi-9"}, r"\[data\] encoding is 'ansi-9'"),
    ("t,y\n0,1\n", {"name": "data.nc"}, "not netCDF"),
    ("0,1\n1,2\n", {"columns": ()}, "no header"),
    ("Unnamed: 0,time,y\n0,5,1\n", {}, "also a column 'time'"),
    ("t,y\nh,mg\n0,1\n", {}, "row 1.*row of units"),
    ("t,y\n0,1\nTotal,1\n", {}, "row 2.*row of totals"),
    ("t,y,u\n0,1,1\n1,1,\n", {"inputs": ("u",)}, "row 2.*column 'u': an input cannot be missing"),
    ("t,y,id\n0,1,a\n1,1,\n", {"series": "id"}, "row 2.*column 'id': the series is missing"),
    ("t,yy,z\n0,1,2\n", {}, "no column 'y'. The columns are 't', 'yy', 'z'. Did you mean 'yy'"),
    ("t,y,y\n0,1,2\n", {}, "'y' is named twice. The columns are 't', 'y', 'y'"),
    ("y,t\n0,1\n", {}, r"first column, 'y'.*\[data\] time"),
    (",t,y\n0,5,1\n1,7,1\n", {}, "first column has no name"),
    (column([0, 1, 3, 2]), {}, "row 4.*'2' is out of order after '3'.*series"),
    (column([5, 4, 6, 3]), {}, "row 3.*'6' is out of order after '4'.*newest first"),
    (column([0, ""]), {}, "row 2.*the time is missing"),
    (column([0, "inf"]), {}, "row 2.*not a finite"),
    (column([-1e308, 1e308]), {}, "row 2.*too far"),
    (column([0, "2024-01-01"]), DAY, "row 2.*not a number, but the times above it are"),
    (column(["2024-01-01", 5]), DAY, "row 2.*'5' is a number, but the times above it are dates"),
    (column(["2024-01-01", "2024-02-30"]), DAY, "row 2.*not a date"),
    (column(["13/01/2024", "01/14/2024"]), DAY, "row 2.*not a date like"),
    (column(["2024-01-01T00:00Z", "2024-01-02T00:00"]), DAY, "row 2.*time zone"),
    (column(["01/02/2024", "2024"]), DAY | {"dates": "%d/%m/%Y"}, "row 2.*not a date of the form"),
    (column(["2024-01-01"]), {}, r"\[data\] unit"),
    (column([1.7e9]), DAY, "Unix date"),
    ("date,y\n45000,1\n", {"unit": "year"}, "spreadsheet date"),
    (column([1, 2]), {"start": 1.5}, r"row 1.*before \[data\] start"),
    (column([1, 2]), {"start": "2024-01-01"}, "start is '2024-01-01', but the times are numbers"),
    (column(["2024-01-01"]), DAY | {"start": 0}, "start is '0', but the times are dates"),
]


@pytest.mark.parametrize("content, options, message", REFUSALS)
def test_refusals_name_the_file_the_place_and_the_cause(read, content, options, message):
    with pytest.raises(DataError, match=rf"data\.\w+\b.*{message}"):
        read(content, **options)


@pytest.mark.parametrize(
    "data, message",
    [
        ("absent.csv", "absent.csv: cannot read"),
        (np.zeros((3, 2)), "not ndarray"),
        ({}, "no columns"),
        ({"t": [0, 1], "y": [0]}, "'t' has 2, 'y' has 1"),
        ({"t": [0, 1], "y": [[0], [1, 2]]}, "column 'y'.*flat"),
        ({"t": [0, NAN], "y": [0, 1]}, "row 2, column 't': the time is missing"),
        ({"t": [0, 1], "y": [0, np.inf]}, "row 2, column 'y'.*finite"),
        ({"t": [0], "y": [1j]}, "not a number"),
    ],
)
def test_refusals_of_data_in_memory(data, message):
    with pytest.raises(DataError, match=message):
        read_table(data, Layout(), ["y"])


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(DataError, match="limit of 500 MB"):
        read_table(tmp_path / "huge.csv", Layout(), ["y"])


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    path = workbook(tmp_path, one=[["t", "y"]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as book, book.open("more.xml", "w") as part:
        for _ in range(51):
            part.write(bytes(10**7))
    labels = pa.DictionaryArray.from_arrays(np.zeros(10**4, np.int32), ["x" * 10**5])
    pq.write_table(pa.table({"t": np.zeros(10**4), "y": labels}), tmp_path / "text.parquet", store_schema=False)
    pq.write_table(pa.table({"t": pa.nulls(4 * 10**7), "y": pa.nulls(4 * 10**7)}), tmp_path / "long.parquet")
    for name in ("a.xlsx", "text.parquet", "long.parquet"):
        assert (tmp_path / name).stat().st_size < 3 * 10**6
        with pytest.raises(DataError, match="unpacks to .* over the limit of 500 MB"):
            read_table(tmp_path / name, Layout(), ["y"])
