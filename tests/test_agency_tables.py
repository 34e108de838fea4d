"""Tables as agencies, instruments and other programs write them: the same rows from a file, a frame and a stream."""

import io
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import zakai as zk
from zakai import DataError, Layout, ModelError
from zakai.io.feed import Feed
from zakai.io.lines import Lines
from zakai.io.tables import read_series, read_table

NAN = np.nan


@pytest.fixture(params=["file", "stream"])
def read(request, tmp_path):
    """Gives the times, and the values of y and of any inputs."""

    def from_file(text, **keys):
        (path := tmp_path / "data.csv").write_text(text)
        return rows_of(read_table(path, Layout(**keys), ["y"]))

    def from_stream(text, **keys):
        feed, source, readings = Feed(Layout(**keys), ["y"], "data.csv"), io.BytesIO(text.encode()), []
        for header, fields, line in Lines(lambda: source.read(7), feed.wanted, feed.source, None, None, None):
            readings.append(feed.read(header.names, fields, len(readings) + 1, line, header.separator))
            feed.spelling = readings[-1].spelling
        return np.array([row.time for row in readings]), np.array([row.values for row in readings])

    return from_file if request.param == "file" else from_stream


def rows_of(table):
    return table.times, np.hstack([table.rows.y, table.rows.inputs])


def from_frame(text, **keys):
    return rows_of(read_table(pd.read_csv(io.StringIO(text)), Layout(**keys), ["y"]))


def dates(*texts):
    return np.array(texts, "datetime64[us]")


def column(cells):
    return "t,y\n" + "".join(f"{k},{cell}\n" for k, cell in enumerate(cells))


def dated(times):
    return "date,y\n" + "".join(f'"{time}",1\n' for time in times)


# Headers

HEADERS = {
    "in a comment": "# the year and its y, in mm\n#\n# year y\n2001 1.5\n# new y\n2002 2\n",
    "in a comment, with commas": "# by year\n# year, y\n2001, 1.5\n2002, 2\n",
    "in a comment, above tabs": "# year y\n2001\t1.5\n2002\t2\n",
    "after a label": "# Columns: year y\n2001 1.5\n2002 2\n",
    "with units in a second comment": "#year y\n#yr   mm\n2001 1.5\n2002 2\n",
    "R's row names": '"year" "y"\n"1" 2001 1.5\n"2" 2002 2\n',
    "R's row names, with commas": '"year","y"\n"a",2001,1.5\n"b",2002,2\n',
    "R's row names, unquoted": "year y\n2 2001 1.5\n5 2002 2\n",
    "USGS's widths": "# notes\nyear\ty\tcode\n20d\t14n\t10s\n2001\t1.5\tA\n2002\t2\tA\n",
    "two levels": "Price,y,Volume\nTicker,7203.T,7203.T\nyear,,\n2001,1.5,7\n2002,2,8\n",
    "two levels, the other way": "Ticker,ABC,ABC\nPrice,y,Volume\nyear,,\n2001,1.5,7\n2002,2,8\n",
    "a column called #": "#,year,y\n1,2001,1.5\n2,2002,2\n",
    "two files in one": "year,y\n2001,1.5\nyear,y\n2002,2\n",
}


@pytest.mark.parametrize("form", HEADERS)
def test_headers(read, form):
    for time in ["year", *[None] * (form not in ("a column called #",) and "row names" not in form)]:
        times, values = read(HEADERS[form], time=time)
        assert (times.tolist(), values.tolist()) == ([2001, 2002], [[1.5], [2]])


def test_row_names_are_the_time_only_if_they_are_dates(read):
    assert_array_equal(read('"y"\n"2024-01-01" 1\n"2024-01-03" 2\n', unit="day")[0], dates("2024-01-01", "2024-01-03"))
    with pytest.raises(DataError, match="row names"):
        read(HEADERS["R's row names"])
    with pytest.raises(DataError, match="3 fields, but the header has 2.*row names"):
        read("year,y\n1,2001,1.5\n", time="year")


def test_a_comments_mark_does_not_shift_its_names(read):
    with pytest.raises(DataError, match="3 fields, but the header has 2"):
        read("# year y\n2001 7 1.5\n", time="year")


def test_a_frame_with_two_levels_of_names():
    frame = pd.DataFrame({("Open", "ABC"): [0, 0], ("Close", "ABC"): [1, 2]}, pd.Index([5, 6], name="t"))
    assert read_table(frame, Layout(), ["Close"]).rows.y.tolist() == [[1], [2]]
    frame["Close", "XYZ"] = [3, 4]
    assert read_table(frame, Layout(), ["Close XYZ"]).rows.y.tolist() == [[3], [4]]
    with pytest.raises(DataError, match="'Close' is named twice"):
        read_table(frame, Layout(), ["Close"])


# Missing values


@pytest.mark.parametrize(
    "cells",
    [
        [9.6, 8.8, -99.99, 9.1],
        [-35, 30, -99.9, 2],
        [120, 48000, -9999, 300],
        [-999, -999, 1.5, 2],
        [1013, 1009, 9999, 1011],
        [10, 350, 999, 180],
        [1.2, 0.8, 99, 1.1],
        [280, 281, 1e20, 279],
        [1, 2, 99999.99, 3],
    ],
)
def test_a_usual_code_far_from_the_other_values_is_refused_until_it_is_declared(read, cells):
    for reader in (read, from_frame):
        with pytest.raises(DataError, match="column 'y'.*code for a missing value") as refusal:
            reader(column(cells))
        code = float(re.search(r"missing = \[(.+?)\]", str(refusal.value))[1])
        assert_array_equal(reader(column(cells), missing=[code])[1][:, 0], [NAN if y == code else y for y in cells])
        assert code in cells and reader(column(cells), missing=[])[1][:, 0].tolist() == cells


@pytest.mark.parametrize("cells", [[3, 28, 99, 60], [1003, 1010, 999], [-80, 40, -99], [5000, -20000, -9999]])
def test_a_code_among_like_values_is_a_value(read, cells):
    assert read(column(cells))[1][:, 0].tolist() == cells


def test_declared_codes_may_be_text_or_lie_among_the_values(read):
    text = "t;y\n0;1,5\n1;M\n2;-99,990\n3;0\n4;-1,5\n5;-2,5\n"
    assert_array_equal(read(text, missing=["M", -99.99, 0, "-2,5"])[1][:, 0], [1.5, NAN, NAN, NAN, -1.5, NAN])


def test_codes_in_single_precision():
    data = {"t": [0, 1], "y": np.array([3, -99.99], np.float32)}
    assert_array_equal(read_table(data, Layout(missing=[-99.99]), ["y"]).rows.y[:, 0], [3, NAN])
    with pytest.raises(DataError, match=r"missing = \[-99.99\]"):
        read_table(data, Layout(), ["y"])


def test_a_code_fails_only_its_own_series():
    table, faults = read_series({"t": [0, 0, 1], "id": list("abb"), "y": [1, 2, -999]}, Layout(series="id"), ["y"])
    assert table.series.tolist() == ["a"] and "row 3" in faults["b"]


def test_a_series_called_na_is_missing_unless_there_are_no_codes(read):
    text = '"t","site","y"\n1,"a",1\n1,NA,2\n'
    with pytest.raises(DataError, match=r"row 2 \(line 3\), column 'site': the series is missing"):
        read(text, series="site")
    assert read(text, series="site", missing=[])[1].tolist() == [[1], [2]]


DOSING = "t,AMT,y,MDV\n0,100,0,1\n1,.,8.4,0\n2,.,BLQ,1\n3,50,-9999,1\n4,,.,.\n"
KEYS = {"inputs": ["AMT"], "observed": {"y": "MDV == 0"}, "fill": {"AMT": 0}}


def test_a_dosing_table(read):
    for reader in (read, from_frame):
        assert_array_equal(reader(DOSING, **KEYS)[1].T, [[NAN, 8.4, NAN, NAN, NAN], [100, 0, 0, 50, 0]])


def test_a_reading_whose_flag_is_empty_is_neither_used_nor_dropped_unasked(read):
    with pytest.raises(DataError, match=r"row 6 .*column 'MDV'.*\[data\] fill"):
        read(DOSING + "5,.,3,.\n", **KEYS)
    assert read(DOSING + "5,.,3,.\n", **KEYS | {"fill": {"AMT": 0, "MDV": 0}})[1][-1].tolist() == [3, 0]


def test_the_previous_value_is_that_of_the_same_series_in_time_order():
    data = {"t": [2, 1, 1, 0, 0], "id": list("abaab"), "u": [None, None, None, 5, 7], "y": [0] * 5}
    layout = Layout(series="id", inputs=["u"], fill={"u": "previous"})
    table = read_table(data, layout, ["y"])
    assert dict(zip(table.numbers, table.rows.inputs[:, 0], strict=True)) == {1: 5, 2: 7, 3: 5, 4: 5, 5: 7}
    with pytest.raises(DataError, match="row 5, column 'u'.*no previous value"):
        read_table(data | {"u": [1, 1, 1, 1, None]}, layout, ["y"])


def test_a_stream_holds_the_previous_value_wherever_it_is_resumed(tmp_path):
    layout = Layout(unit="day", series="id", inputs=["u"], fill={"u": "previous"})
    model = zk.Model("x", prior=0.0, observations={"y": lambda x, t, p: zk.laws.Normal(p.u, 1)}, data=layout)
    inputs = [1, 5, None, None, 2, None, None, 7]
    rows = [{"t": f"2024-01-0{k + 1}T00:00Z", "id": k % 2, "u": u, "y": 0} for k, u in enumerate(inputs)]
    with pytest.raises(DataError, match="column 'u'.*no previous value"):
        zk.Stream(model).update(rows[2])
    stream = zk.Stream(model, tmp_path / "state")
    list(map(stream.update, rows[:6]))
    stream.save()
    for start in (0, 2, 6):
        *repeated, _, last = map(zk.Stream(model, tmp_path / "state").update, rows[start:])
        assert not any(repeated) and last.to_dict()["time"] == "2024-01-08T00:00Z"
        assert last.loglik == pytest.approx(stats.norm.logpdf([1, 5, 1, 5, 2, 5, 2, 7]).sum())


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"time": []}, "time must be"),
        ({"time": ["year", "year"]}, "different"),
        ({"missing": [True]}, "missing must be a list"),
        ({"fill": {"u": 0}}, "'u', which is not an input"),
        ({"inputs": ["u"], "fill": {"u": "last"}}, 'numbers or "previous"'),
        ({"observed": {"y": "MDV = 0"}}, "observed.y: .*equality is =="),
        ({"observed": {"y": "Normal(0, 1)"}}, "this is a law"),
        ({"observed": {"Y": "t > 0"}}, "'Y', which is not observed. Did you mean 'y'"),
    ],
)
def test_bad_keys(keys, words):
    with pytest.raises(ModelError, match=words):
        read_table({"t": [0], "y": [0]}, Layout(**keys), ["y"])


# Dates


@pytest.mark.parametrize(
    "times, keys, wanted",
    [
        ([202312, 202401], {"unit": "month"}, ["2023-12-01", "2024-01-01"]),
        (["202312.0", "202401.0"], {"unit": "month"}, ["2023-12-01", "2024-01-01"]),
        (["2020 W53", "2021-W1"], {"unit": "week"}, ["2020-12-28", "2021-01-04"]),
        ([2023365, 2024060], {"unit": "day"}, ["2023-12-31", "2024-02-29"]),
        (["2023-365", "2024-060"], {"unit": "day"}, ["2023-12-31", "2024-02-29"]),
        ([2023063023, 2023070100], {"unit": "hour"}, ["2023-06-30T23", "2023-07-01"]),
        ([202306302330, 202307010000], {"unit": "hour"}, ["2023-06-30T23:30", "2023-07-01"]),
        ([20230630235959, 20230701000000], {"unit": "second"}, ["2023-06-30T23:59:59", "2023-07-01"]),
        (["20230630T235959", "20230701T0000"], {"unit": "second"}, ["2023-06-30T23:59:59", "2023-07-01"]),
        (["2020-W53", "2021W01"], {"unit": "week"}, ["2020-12-28", "2021-01-04"]),
        (["2020-W53-7", "2021-W01-3"], {"unit": "week"}, ["2021-01-03", "2021-01-06"]),
        (["2020-W53", "2021-W01"], {"unit": "week", "dates": "%Y-W%V"}, ["2020-12-28", "2021-01-04"]),
        ([202053, 202101], {"unit": "week", "dates": "%G%V"}, ["2020-12-28", "2021-01-04"]),
        (["2024-01", "2024-02"], {"unit": "week", "dates": "%Y-%U"}, ["2024-01-07", "2024-01-14"]),
        (["2024-01", "2024-02"], {"unit": "week", "dates": "%Y-%W"}, ["2024-01-01", "2024-01-08"]),
        (["2023M12", "2024M01"], {"unit": "month"}, ["2023-12-01", "2024-01-01"]),
        (["4Q2023", "2024-Q1"], {"unit": "year"}, ["2023-10-01", "2024-01-01"]),
        (["12/2023", "2024年1月2日"], {"unit": "year"}, ["2023-12-01", "2024-01-02"]),
        (["13FEB2024", "Wed 14/02/2024, 9:05"], {"unit": "day"}, ["2024-02-13", "2024-02-14T09:05"]),
        (["13 Feb 2024 at 3:04 p.m.", "14 Feb 2024"], {"unit": "day"}, ["2024-02-13T15:04", "2024-02-14"]),
        (["2024-03-31 01:00 GMT", "2024-03-31 03:00 BST"], {"unit": "day"}, ["2024-03-31T01", "2024-03-31T02"]),
    ],
)
def test_stamps_and_periods(read, times, keys, wanted):
    for reader in (read, from_frame):
        assert_array_equal(reader(dated(times), **keys)[0], dates(*wanted))


@pytest.mark.parametrize(
    "zone, hours",
    {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11}.items()
    | {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "pdt": -7, "UTC+2": 2}.items(),
    ids=lambda _: "",
)
def test_named_zones(zone, hours):
    table = read_table({"t": [f"2024-02-13 12:00 {zone}"], "y": [0]}, Layout(unit="day"), ["y"])
    assert table.times[0] == np.datetime64("2024-02-13T12") - np.timedelta64(hours, "h")


@pytest.mark.parametrize(
    "times, unit, form",
    [
        ([202052, 202053], "week", "%G%V"),
        (["2020-10", "2020-11"], "week", "%G-%V"),
        (["2020-13", "2020-14"], "day", "%G-%V"),
        ([202311, 202312], "day", "%Y%m"),
        ([991230, 991231], "day", "%y%m%d"),
        ([2023001, 2023002], "hour", "%Y%j"),
        ([2023365, 2024001], "second", "%Y%j"),
        ([2023123123, 2024010100], "minute", "%Y%m%d%H"),
    ],
)
def test_a_stamp_of_uncertain_kind_is_refused_with_its_format(read, times, unit, form):
    with pytest.raises(DataError, match=rf'Set \[data\] dates to .*"{form}"'):
        read(dated(times), unit=unit)
    assert read(dated(times), unit=unit, dates=form)[0].dtype.kind == "M"


@pytest.mark.parametrize(
    "cell",
    [
        "2023-366",
        "2023-W53",
        "Feb 13",
        "25/2024",
        "5 мая 2024",
        "2024Q5",
        "2024-02-13 12:30.5",
        "2024-02-13 12:00 IST",
        "2024-02-13 25:00",
        "Mon",
    ],
)
def test_dates_that_do_not_exist_or_lack_a_part(read, cell):
    with pytest.raises(DataError, match="row 2.*not a (number or a )?date"):
        read(dated(["2020-01-01", cell]), unit="day")


@pytest.mark.parametrize(
    "header, rows, wanted",
    [
        ("year,month", ["2001,12", "2002,1"], ["2001-12-01", "2002-01-01"]),
        ("year,month", ["2001.0,12.0", "2002.0,1.0"], ["2001-12-01", "2002-01-01"]),
        ("YY,MM,DD,hh,mm", ["2001,02,03,04,05", "2001,02,03,04,15"], ["2001-02-03T04:05", "2001-02-03T04:15"]),
        ("UTC_DATE,UTC_TIME", ["20010203,0405", "20010204,0000"], ["2001-02-03T04:05", "2001-02-04"]),
        ("sample_date,sample_time", ["2001-02-03,4:05", "2001-02-04,0:00"], ["2001-02-03T04:05", "2001-02-04"]),
        ("Year,Month", ["2001,Dec", "2002,January"], ["2001-12-01", "2002-01-01"]),
        ("Year,Period", ["2001,M12", "2002,M01"], ["2001-12-01", "2002-01-01"]),
        ("year,quarter", ["2001,4", "2002,1"], ["2001-10-01", "2002-01-01"]),
        ("year,qtr", ["2001,Q4", "2002,Q1"], ["2001-10-01", "2002-01-01"]),
        ("year,week", ["2020,53", "2021,1"], ["2020-12-28", "2021-01-04"]),
        ("YEAR,DOY,HR", ["2001,365,23", "2002,1,0"], ["2001-12-31T23", "2002-01-01"]),
        ("YEAR,MO,DY,HR", ["2001,2,3,24", "2001,2,4,1"], ["2001-02-04", "2001-02-04T01"]),
        ("year,month,day,hour,minute", ["2001,2,3,4,5", "2001,2,3,14,15"], ["2001-02-03T04:05", "2001-02-03T14:15"]),
        ("date,time", ["2024-02-13,9:05", "2024-02-13,3:04 PM"], ["2024-02-13T09:05", "2024-02-13T15:04"]),
        ("Date,Time (UTC)", ["13/02/2024,23:00:00", "01/03/2024,00:00:00"], ["2024-02-13T23", "2024-03-01"]),
        ("year,doy,hhmm", ["2001,32,930", "2001,32,1000"], ["2001-02-01T09:30", "2001-02-01T10"]),
        ("date,hour", ["20240213,9", "20240213,24"], ["2024-02-13T09", "2024-02-14"]),
        ("Datum,Uhrzeit", ["01.02.2024,09:05", "02.02.2024,10:00"], ["2024-02-01T09:05", "2024-02-02T10"]),
    ],
)
def test_a_date_in_several_columns_is_refused_until_they_are_joined(read, header, rows, wanted):
    text, names = f"{header},y\n" + "".join(f"{row},1\n" for row in rows), header.split(",")
    for reader in (read, from_frame):
        with pytest.raises(
            DataError, match=re.escape(f"also a column {names[1]!r}. Set [data] time = {names}").replace("'", ".")
        ):
            reader(text, unit="day")
        assert_array_equal(reader(text, unit="day", time=names)[0], dates(*wanted))


def test_the_advice_puts_a_dates_parts_in_order(read):
    with pytest.raises(DataError, match=r'column .year.. Set \[data\] time = \["year", "month", "day"\]'):
        read("day,month,year,y\n3,2,2001,1\n", unit="day")
    for header in ("time,min,max", "day,date,day length", "year,Q,time to peak"):
        assert read(f"{header},y\n3,2,1,1\n")[0] == [3]


def test_a_time_of_day_before_its_date_is_no_duration(read):
    with pytest.raises(DataError, match=r'time of day.*\["date", "time"\]'):
        read("time,date,y\n10:00:00,2001-01-01,1\n11:00:00,2001-01-02,2\n", unit="hour")


def test_a_wrong_stamp_does_not_turn_the_others_into_numbers():
    with pytest.raises(DataError, match="row 13.*'202399' is not a date"):
        read_table({"t": [*range(202301, 202313), 202399], "y": np.ones(13)}, Layout(unit="month"), ["y"])


def test_further_ways_to_spread_a_date(read):
    text = "a,b,c,d,e,f,y\n2001,2,3,4,5,6.5,1\n"
    assert read(text, unit="day", time=list("abcdef"))[0] == dates("2001-02-03T04:05:06.5")
    assert read("d,m,yy,y\n3,2,01,1\n", unit="day", time=["yy", "m", "d"], dates="%y %m %d")[0] == dates("2001-02-03")
    assert read("t,tz,y\n2024-02-13 07:00,EST,1\n", unit="day", time=["t", "tz"])[0] == dates("2024-02-13T12")
    for keys in ({"time": ["b", "a"]}, {"time": ["a", "f"]}, {"time": ["c", "b", "a"]}):
        with pytest.raises(DataError, match="row 1"):
            read(text, unit="day", **keys)


def test_a_typed_date_and_time_of_day():
    days, clock = pd.to_datetime(["2024-02-13", "2024-02-14"]), pd.to_timedelta([9.5, 0], "h")
    for times in (clock, (days + clock).time):
        table = read_table({"d": days, "c": times, "y": [0, 0]}, Layout(["d", "c"], "hour"), ["y"])
        assert table.rows.dt.tolist() == [0, 14.5]


def test_plain_numbers_and_iso_dates_need_no_pandas(tmp_path):
    for k, times in enumerate([[1, 2], ["2024-02-13T01:00Z"], ["20240213"], ["2024-02"], ["2024-W07"]]):
        (tmp_path / f"{k}.csv").write_text(dated(times))
    code = "import sys, zakai, zakai.io.tables as t\nfor k in range(5): "
    code += "t.read_table(f'{k}.csv', zakai.Layout(unit='day'), ['y'])\nassert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


# Parquet and netCDF


@pytest.mark.parametrize("times", [["1500-01-01", "2500-01-01"], ["2024-01-01", "2024-01-01T00:00:00.000000001"]])
def test_parquets_int96_dates(tmp_path, times):
    times = np.array(times, "datetime64[us]" if times[0] < "2" else "datetime64[ns]")
    pq.write_table(pa.table({"t": times, "y": [1, 2]}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert_array_equal(read_table(tmp_path / "a.parquet", Layout(unit="day"), ["y"]).times, times)


def test_text_that_arrow_holds(tmp_path):
    frame = pd.DataFrame({"t": ["2024-01-01", "2024-01-02"], "id": ["a", "b"], "y": ["1.5", None]})
    for kind in ("string[pyarrow]", pd.ArrowDtype(pa.string()), pd.ArrowDtype(pa.large_string()), "category"):
        frame.astype(kind).to_parquet(path := tmp_path / "a.parquet")
        for data in (frame.astype(kind), path):
            table = read_table(data, Layout(unit="day", series="id"), ["y"])
            assert table.series.tolist() == ["a", "b"] and np.array_equal(table.rows.y[:, 0], [1.5, NAN], True)


@pytest.fixture(params=["scipy", "h5netcdf", "memory"])
def saved(request, tmp_path):
    """Reads variables, given as a file stores them, from netCDF-3, netCDF-4 or a dataset that xarray has opened."""

    def read(variables, coords, **keys):
        dataset, path = xr.Dataset(variables, coords), tmp_path / "a.nc"
        bare = {name: {"_FillValue": None} for name, own in dataset.variables.items() if "_FillValue" not in own.attrs}
        dataset.to_netcdf(path, engine="scipy" if request.param == "scipy" else "h5netcdf", encoding=bare)
        undecoded = any(own.attrs.get("units", "").startswith(("month", "year")) for own in dataset.coords.values())
        data = path
        if request.param == "memory":
            data = xr.load_dataset(path, decode_times=not undecoded, decode_timedelta=False)
        return read_table(data, Layout(**{"unit": "day"} | keys), ["y"])

    return read


def axis(values=(0, 1, 2), units="days since 2000-02-28", **attrs):
    return {"time": ("time", np.array(values, float), {"units": units, **attrs})}


@pytest.mark.parametrize(
    "values, attrs, wanted",
    [
        (np.float32([1, 9.96921e36, 3]), {}, [1, NAN, 3]),
        (np.float64([1, 9.969209968386869e36, 3]), {}, [1, NAN, 3]),
        (np.int32([1, -2147483647, 3]), {}, [1, NAN, 3]),
        (np.int16([10, -32767, 30]), {"scale_factor": 0.1, "add_offset": 5.0}, [6, NAN, 8]),
        (np.float32([-7, 0.1, 60]), {"valid_range": np.float32([0, 0.1])}, [NAN, 0.1, NAN]),
        (np.float32([-7, 0.1, 60]), {"valid_min": 0}, [NAN, 0.1, 60]),
        (np.int16([30, 31, 7]), {"scale_factor": np.float32(0.1), "valid_range": np.int16([7, 30])}, [3, NAN, 0.7]),
        (np.int16([30, 31, 7]), {"add_offset": 200.0, "valid_range": [100.0, 230.5]}, [230, NAN, 207]),
        (np.float32([1, -5, 3]), {"missing_value": np.float32(-5), "units": "days"}, [1, NAN, 3]),
    ],
)
def test_netcdfs_marks_of_missing_values(saved, values, attrs, wanted):
    assert_allclose(saved({"y": ("time", values, attrs)}, axis()).rows.y[:, 0], wanted, rtol=1e-6)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "all_leap", "julian"])
def test_gaps_are_those_of_the_files_calendar(saved, calendar):
    assert saved({"y": ("time", [1.0, 2, 3])}, axis([1, 2, 400], calendar=calendar)).rows.t.tolist() == [0, 1, 399]


def test_a_frame_keeps_its_datasets_calendar():
    days = xr.date_range("2004-02-28", periods=2, calendar="noleap", use_cftime=True)
    frame = xr.Dataset({"y": ("time", [1, 2])}, {"time": days}).to_dataframe()
    assert read_table(frame, Layout(unit="day"), ["y"]).rows.t.tolist() == [0, 1]


@pytest.mark.parametrize(
    "units, values, wanted",
    [
        ("months since 1960-01-31", [0, 1, 2], ["1960-01-31", "1960-02-29", "1960-03-31"]),
        ("months since 1960-01-01", [0, 1, 13.5], ["1960-01-01", "1960-02-01", "1961-02-15"]),
        ("months since 1960-1-15 00:00:00", [-1, 0, 2], ["1959-12-15", "1960-01-15", "1960-03-15"]),
        ("years since 2000", [0, 0.25, 4], ["2000-01-01", "2000-04-01", "2004-01-01"]),
        ("hours since 1800-01-01 00:00:0.0", [0, 1, 24], ["1800-01-01", "1800-01-01T01", "1800-01-02"]),
    ],
)
def test_units_of_netcdfs_times(saved, units, values, wanted):
    assert_array_equal(saved({"y": ("time", [1.0, 2, 3])}, axis(values, units)).times, dates(*wanted))


def test_an_extract_at_one_place_and_one_at_several(saved):
    cube = np.arange(6.0).reshape(3, 1, 2)
    one = saved({"y": (("time", "lat", "lon"), cube[..., :1])}, {"lat": [5.0], "lon": [6.0]} | axis())
    assert (one.time_name, one.rows.y[:, 0].tolist()) == ("time", [0, 2, 4])

    variables = {"y": (("time", "lat", "site"), cube), "height": ("site", [7.0, 8])}
    coords = {"site": np.array([b"a", b"b"])} | axis()
    with pytest.raises(DataError, match="variable 'y' has the dimensions"):
        saved(variables, coords, time="time")
    both = saved(variables, coords, series="site", inputs=["height"])
    assert both.series.tolist() == list("aaabbb")
    assert rows_of(both)[1].T.tolist() == [[0, 2, 4, 1, 3, 5], [7, 7, 7, 8, 8, 8]]


@pytest.mark.parametrize("time", [None, "time"])
def test_a_variable_on_another_dimension_is_not_paired_with_the_times(saved, time):
    with pytest.raises(DataError, match=r"variable 'y' has the dimensions \{'depth': 3\}"):
        saved({"y": ("depth", [1.0, 2, 3])}, axis(), time=time)
    with pytest.raises(DataError, match="depth"):
        saved({"y": ("depth", [1.0, 2, 3])}, axis() | {"depth": [1.0, 2, 3]}, time=time)


# Zones in results


def test_zoned_times_are_marked_in_every_output(tmp_path):
    law = zk.laws.Normal
    model = zk.Model("x", prior=law(0, 1), observations={"y": lambda x, t, p: law(x[0], 1)}, data=Layout(unit="day"))
    frame = pd.DataFrame({"t": pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"), "y": [1.0, 2, 3]})
    frame.to_csv(tmp_path / "data.csv", index=False)
    for data in (frame, tmp_path / "data.csv"):
        result = zk.filter(model, data)
        assert len(frame.merge(result.to_frame(), on="t")) == 3
    for suffix in (".csv", ".parquet", ".nc"):
        result.save(path := tmp_path / f"out{suffix}")
        back = read_table(path, Layout(unit="day"), ["x_mean"])
        assert back.zone is not None and np.array_equal(back.times, result.times)
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("2024-03-29T23:00:00Z,")
    assert zk.filter(model, frame.assign(t=frame.t.dt.tz_localize(None))).to_frame().t.dt.tz is None
