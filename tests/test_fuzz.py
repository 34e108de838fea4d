"""Random formulas, model files and tables get the right answer or a refusal. ZAKAI_FUZZ=20 tries 20 times as many."""

import csv
import datetime as dt
import io
import math
import operator
import os
import random
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import openpyxl
import pandas as pd
import pytest
import tomlkit
from numpy.testing import assert_allclose, assert_array_equal

import zakai as zk
from zakai.io.export import Export
from zakai.io.tables import read_series, read_table
from zakai.model.formulas import Vocabulary

EFFORT = int(os.environ.get("ZAKAI_FUZZ", 1))
EXAMPLES = Path(__file__).parent.parent / "examples"


def draws(count):
    return map(random.Random, range(count * EFFORT))


NAMES = {"x": 0.7, "t": 1.5, "lambda": -2.0, "मान": 3.0}
BINARY = {
    **{"<": (0, operator.lt), ">=": (0, operator.ge), "+": (1, operator.add), "-": (1, operator.sub)},
    **{"*": (2, operator.mul), "/": (2, operator.truediv), "^": (4, math.pow), "**": (4, math.pow)},
}
CALLS = {"exp": math.exp, "log": math.log, "sqrt": math.sqrt, "abs": abs, "tanh": math.tanh, "atan": math.atan}


def formula(rng, depth):
    """Text with only the brackets that mathematics needs, its value by `math`, and its precedence."""

    def operand(least):
        text, value, rank = formula(rng, depth - 1)
        return (text if rank >= least else f"({text})"), value

    kind, space = rng.choice("bbbbncmw") if depth else "leaf", rng.choice(["", " ", "\n", "\u00a0"])
    if kind == "b":
        sign, (rank, f) = rng.choice(list(BINARY.items()))
        (a, u), (b, v) = operand(rank + (rank in (0, 4))), operand(3 if rank == 4 else rank + 1)
        return f"{a}{space}{sign}{space}{b}", float(f(u, v)), rank
    if kind == "n":
        a, u = operand(3)
        return f"-{a}", -u, 3
    if kind == "c":
        (name, f), (a, u) = rng.choice(list(CALLS.items())), operand(0)
        return f"{name}{space}({a})", f(u), 5
    if kind in "mw":
        (a, u), (b, v), (c, w) = (operand(0) for _ in range(3))
        name, value = ("max", max(u, v, w)) if kind == "m" else ("where", v if u else w)
        return f"{name}({a},{space}{b},{c})", value, 5
    word = rng.choice([*NAMES, "2", "0.5", "3.", ".25", "1e-1", "03"])
    return word, NAMES.get(word) or float(word), 5


def test_formulas_agree_with_math():
    vocabulary, cases = Vocabulary(["x"], ["lambda", "मान"]), []
    for rng in draws(600):
        with suppress(ValueError, ArithmeticError):
            text, value, _ = formula(rng, rng.randint(1, 4))
            cases += [(text, value)] * (abs(value) < 1e100)
    compiled, values = [vocabulary.compile(text) for text, _ in cases], [value for _, value in cases]
    assert len(cases) > 300
    assert_allclose([f([0.7], 1.5, NAMES) for f in compiled], values, rtol=1e-9, atol=1e-12)
    with jax.enable_x64(True):
        traced = jax.jit(lambda x, t, p: [f(x, t, p) for f in compiled[:30]])(np.array([0.7]), 1.5, NAMES)
    assert_allclose(traced, values[:30], rtol=1e-9, atol=1e-12)


LAWS = "Normal Mixture Censored MultiNormal MultiStudentT Binomial Poisson Integrated Increments Uniform VonMises Gamma"


def jumble(rng, depth=3):
    """Text that parses, with any kinds of value in any place."""
    if not depth or rng.random() < 0.3:
        return rng.choice(
            ["0", "1", "2", "-1", "0.5", "inf", "1e308", "t", "level", "wander", "[1,2]", "[[1,0],[0,1]]"]
        )
    parts = [jumble(rng, depth - 1) for _ in range(rng.choice([1, 2, 2, 2, 3, 4]))]
    shape = rng.choice([*LAWS.split(), "Normal", "where", "erf", "min", "[", "[", "^", "/", "<"])
    return (
        shape.join(parts)
        if shape in "^/<"
        else f"[{','.join(parts)}]"
        if shape == "["
        else f"{shape}({','.join(parts)})"
    )


ODD = [0, -1.5, math.nan, math.inf, 10**400, True, "", "stationary", "level", "a, b", [], [1], ["u"], [["u"]], {}]
ODD += [{"w": 1}, {"value": "1"}, {"w": {}}, dt.date(2024, 1, 1), dt.time(3)]
KEYS = {
    ("data",): "time unit dates start inputs series decimal sheet encoding",
    ("parameters", "wander"): "value min max fixed prior",
    ("states", "level"): "drift diffusion next prior after_row min max period",
    ("observations",): "flow a,b ,",
    ("definitions",): "d",
    ("parameters",): "scatter",
    ("states",): "other",
    (): "data parameters states observations definitions",
}


def test_a_model_file_loads_or_is_refused(tmp_path):
    path, text, loaded = tmp_path / "m.toml", (EXAMPLES / "nile.toml").read_text(), 0
    for rng in draws(400):
        table = document = tomlkit.parse(text).unwrap()
        place, keys = rng.choice(list(KEYS.items()))
        for name in place:
            table = table.setdefault(name, {})
        table[rng.choice(keys.split())] = rng.choice([rng.choice(ODD), jumble(rng), jumble(rng, 1)])
        content = tomlkit.dumps(document).encode()
        path.write_bytes(damaged(rng, content) if rng.random() < 0.2 else content)
        try:
            zk.load_model(path)
            loaded += 1
        except zk.ModelError as error:
            assert str(error).startswith(str(path)) and "calling it raised" not in str(error), content
    assert loaded > 20


SCRAPS = [*'\n\r\t ,;"|.-+:/#_eTZ019\0é１²', "NA", "inf", "1e999", "1e-9999999999", "9" * 30, "\ufeff", "24:00", "Feb"]


def damaged(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        content[start : start + rng.choice([0, 1, 1, 4])] = rng.choice(
            [b"", rng.randbytes(1), *map(str.encode, SCRAPS)]
        )
    return bytes(content)


DATES = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%y", "%d-%b-%y", "%B %d, %Y"]
DATES += ["%Y%m%d", "%Y-%m-%d %H:%M:%S+00:00", "%Y/%m/%d %H:%M GMT", "%m/%d/%y", "spreadsheet", "unix", "unix ms"]


def saved(rng):
    """A table as someone might save it: its suffix and bytes, the keys that describe it, and its true rows."""
    count, form, comma = rng.randint(2, 12), rng.choice(DATES), rng.random() < 0.5
    places, group = rng.choice([0, 1, 3, 3, 6]), rng.choice(["", "", ",", "\u00a0"])
    days = np.cumsum([rng.randint(0, 15_000)] + [rng.randint(1, 40) for _ in range(count - 1)]).tolist()
    dates = [dt.datetime(1980, 1, 1) + dt.timedelta(day) for day in days]
    values = [rng.choice([math.nan, *[round(rng.gauss(0, 10 ** rng.randint(0, 6)), places)] * 5]) for _ in days]
    counts = {"spreadsheet": (29_221, 1), "unix": (3652, 86_400), "unix ms": (3652, 86_400_000)}
    times = [date.strftime(form) for date in dates]
    if form in counts:
        times = [str((counts[form][0] + day) * counts[form][1]) for day in days]
    marks = {ord(","): group.replace(",", "." if comma else ","), ord("."): "," if comma else "."}
    cells = [rng.choice(["", "NA", "#N/A"]) if y != y else f"{y:,.{places}f}".translate(marks) for y in values]
    rows = [
        [time, cell, rng.choice(["", "Zoë", 'a "b", c; d', "two\nlines"])]
        for time, cell in zip(times, cells, strict=True)
    ]
    rows = [rng.choice([["Date", "débit", "note"], ["date ", " DÉBIT", "Note"]]), *rows[:: rng.choice([1, -1])]]
    rows = (
        rng.choice([[], [["Flow, by day; at the weir"], []], [["Series:", "débit"]]]) + rows + [[]] * rng.randint(0, 2)
    )
    file, workbook = io.BytesIO(), rng.random() < 0.03
    if workbook:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(file)
    else:
        text = io.TextIOWrapper(file, rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), newline="")
        style = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
        csv.writer(text, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), **style).writerows(rows)
        text.detach()
    usual = not (group == "," and places == 0 or places == 3) or not workbook and (style["delimiter"] == ";") == comma
    keys = {"dates": form, "decimal": "," if comma else "."}
    return ".xlsx" if workbook else ".csv", file.getvalue(), keys, usual, dates, values


def test_a_saved_table_is_read_as_written_or_a_key_is_asked_for(tmp_path):
    asked = 0
    for rng in draws(500):
        suffix, content, keys, usual, dates, values = saved(rng)
        (path := tmp_path / f"data{suffix}").write_bytes(content)
        # Where every number is like 1.234 and the mark is not the separator's usual one, nothing tells the reader.
        given = {"time": "date", "unit": "hour"} | ({} if usual else {"decimal": keys["decimal"]})
        while True:
            try:
                table = read_table(path, zk.Layout(**given), ["débit"])
                break
            except zk.DataError as error:
                key = re.search(r"Set \[data\] (dates|decimal) to", str(error))
                assert key and key[1] not in given, content
                given[key[1]], asked = keys[key[1]], asked + 1
        assert_array_equal(table.times, np.array(dates, "datetime64[us]"), str(content))
        assert_array_equal(table.rows.y[:, 0], values, str(content))
    assert 0 < asked < 200 * EFFORT


def survives(path, content, layout, columns):
    path.write_bytes(content)
    try:
        rows = read_series(path, layout, columns)[0].rows
    except zk.DataError as error:
        assert str(error).startswith(str(path)), content
        return False
    assert np.isfinite([rows.t, rows.dt]).all() and (rows.dt >= 0).all() and not np.isinf(rows.y).any(), content
    return True


def test_damaged_text_is_read_or_refused(tmp_path):
    numeric = b"t,id,y\n0,a,1.5\n0.25,a,\n1700000000.000000001,a,-2e3\n7,b,1\n"
    clock = b"t;id;y\n0:00:01;a;1,5\n1 day, 2:00:00.5;a;2\n"
    read = 0
    for rng in draws(500):
        suffix, content, keys, *_ = saved(rng)
        if suffix == ".csv":
            layout = zk.Layout(unit="day", dates=rng.choice([None, keys["dates"], *DATES[-4:]]))
            read += survives(tmp_path / "a.csv", damaged(rng, content), layout, ["débit"])
        layout = zk.Layout(unit=rng.choice([None, "day"]), series="id", start=rng.choice([None, -1, "1e-400"]))
        read += survives(tmp_path / "a.csv", damaged(rng, rng.choice([numeric, clock])), layout, ["y"])
    assert 50 * EFFORT < read < 900 * EFFORT


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".nc"])
def test_a_damaged_file_is_read_or_refused(tmp_path, suffix):
    path, read = tmp_path / f"a{suffix}", 0
    frame = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=4), "id": list("aabb"), "y": [1.5, 2, None, 4]})
    if suffix == ".nc":
        frame.to_xarray().to_netcdf(path, engine="scipy")
    else:
        getattr(frame, "to_excel" if suffix == ".xlsx" else "to_parquet")(path, index=False)
    whole = path.read_bytes()
    for rng in draws(60):
        content = bytearray(whole)
        content[rng.randrange(len(whole))] = rng.randrange(256)
        if suffix == ".xlsx" and rng.random() < 0.8:  # within the archive, past its checksums
            with zipfile.ZipFile(io.BytesIO(whole)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
                for name in old.namelist():
                    new.writestr(name, damaged(rng, old.read(name)) if "sheet1" in name else old.read(name))
            content = file.getvalue()
        read += survives(path, content, zk.Layout("t", "day", series="id"), ["y"])
    assert 0 < read < 60 * EFFORT


def test_any_name_stays_text_and_reads_back(tmp_path):
    for rng in draws(200):
        name, label = ("".join(rng.choices('=+-@ \t\r\n;,"a1', k=rng.randint(1, 4))).strip() + "z" for _ in range(2))
        Export({"t": np.arange(2), "id": np.array([label, "b"], object)}, {name: np.array([1.125, -2.375])}, {}).save(
            path := tmp_path / "out.csv"
        )
        for separator in ",;\t":
            with path.open(encoding="utf-8", newline="") as file:
                cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
            assert not [cell for cell in cells if re.match(r"\s*[=+\-@].*z", cell, re.DOTALL)], (name, label)
        table = read_table(path, zk.Layout(series="id", decimal=","), [name])
        assert_array_equal(table.rows.y[:, 0], [1.125, -2.375])
