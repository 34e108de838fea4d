"""Streams: the same answers as `filter`, row by row, through any interruption."""

import datetime as dt
import io
import json
import shutil
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

import zakai as zk
from zakai.cli import streaming
from zakai.cli.process import run
from zakai.io import states
from zakai.io.model_file import load_model
from zakai.streaming import saving, series_filter

STORED = Path(__file__).parent / "stored"

OU = """
[parameters]
rate = 1.0
[states.x]
drift = "-rate * x"
diffusion = "1"
prior = "Normal(0, 1)"
[observations]
y = "Normal(x, 0.5)"
"""
SQUARED = """
[data]
inputs = ["u"]
[states.x]
prior = "Normal(3, 0.7)"
[observations]
y = "Normal(x^2 + u * x, 2)"
"""
DOSED = """
[data]
time = "day"
unit = "day"
start = "2024-01-12"
inputs = ["dose"]
series = "who"
[states.gut]
drift = "-gut"
prior = "Normal(1, 0.5)"
after_row = "gut + dose"
[states.blood]
drift = "gut - blood / 2 + dose / 10"
diffusion = "0.3"
prior = "Normal(0, 1)"
[observations]
y = "Normal(blood + t / 100, 0.5)"
"""
HERD = """
[states.n]
next = "Poisson(2 + n / 2)"
prior = "Poisson(3)"
[observations]
y = "Poisson(n + 0.5)"
"""
PENDULUM = """
[states.x]
drift = "v"
prior = "Normal(0, 0.5)"
[states.v]
drift = "-sin(x) - v"
diffusion = "0.7"
prior = "Normal(0, 0.5)"
[observations]
y = "Normal(x, 0.5)"
"""


@cache
def load(text):
    with TemporaryDirectory() as folder:
        (path := Path(folder, "model.toml")).write_text(text)
        return load_model(path)


def record(count, seed=0, gaps=(0.25,)):
    """Rows of about the model OU, with some cells missing."""
    rng, t, x, rows = np.random.default_rng(seed), 0.0, 0.0, []
    for k in range(count):
        gap = rng.choice(gaps)
        t, x = t + gap, x * np.exp(-gap) + np.sqrt(-np.expm1(-2 * gap) / 2) * rng.normal()
        rows.append({"t": float(t), "y": None if k % 11 == 7 else round(x + 0.5 * rng.normal(), 3)})
    return rows


def doses(count):
    rng, day = np.random.default_rng(1), dt.datetime(2024, 1, 13)
    days = [day := day + dt.timedelta(hours=int(hours)) for hours in rng.choice([0, 6, 30], count)]
    return [
        {"who": "abc"[rng.integers(3)], "day": day, "dose": float(rng.integers(2)), "y": round(rng.normal(1), 2)}
        for day in days
    ]


def as_csv(rows, header=True):
    return pd.DataFrame(rows).to_csv(index=False, header=header)


def require_like(updates, result, tol):
    """Every row's log-likelihood so far, means and sds."""
    order = np.argsort(result.table.numbers)
    np.testing.assert_allclose([u.loglik for u in updates], result.row_loglik[order].cumsum(), rtol=0, atol=tol)
    for name in ("mean", "sd"):
        change = np.array([getattr(u, name) for u in updates]) - getattr(result, name)[order]
        assert (abs(change) <= tol * result.sd[order]).all()


def resumed(model, rows, path, stops, **options):
    """The updates of a stream that is saved and resumed before each of the `stops`."""
    updates = []
    for part in np.split(np.array(rows), stops):
        stream = zk.Stream(model, path, **options)
        updates += [stream.update(row) for row in part]
        stream.save()
    return updates


def same(first, second):
    return [u.to_dict() for u in first] == [u.to_dict() for u in second]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `zakai stream` here, on blocks of input. Gives its status, its lines and its message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(zk), "load_model", lambda path: load(path.read_text()))

    def call(text, *options, model=OU, block=2**16):
        Path("m").write_text(model)
        source = io.BytesIO(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setattr(streaming, "_read", lambda: source.read(block))
        status = run(["stream", "m", *options])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return call


# The answers


def test_kalman_through_many_blocks_has_filters_keys_and_values():
    rows, stream = record(100, gaps=(0, 0.1, 0.37, 50)), zk.Stream(load(OU), history=8)
    updates, result = list(map(stream.update, rows)), zk.filter(load(OU), pd.DataFrame(rows))
    require_like(updates, result, 1e-12)
    assert updates[-1].to_dict().keys() >= result.to_dict().keys()
    assert stream.law().quantile(0.9) == pytest.approx(result.law(-1).quantile(0.9), rel=1e-12)


def test_interleaved_series_with_dates_inputs_and_jumps(tmp_path):
    model, rows = load(DOSED), doses(60)
    updates = list(map(zk.Stream(model, history=4).update, rows))
    require_like(updates, zk.filter(model, pd.DataFrame(rows)), 1e-11)
    assert [u.label for u in updates] == [row["who"] for row in rows]
    assert same(updates, resumed(model, rows, tmp_path / "s", [2, 9, 31], history=4))


def test_the_mesh_holds_its_tolerance_and_resumes_to_the_bit(tmp_path):
    """The gaps grow, and an outlier comes after the first rows have been dropped."""
    rows, options = record(50), {"method": "grid", "history": 12, "tol": 1e-4}
    for row in rows[20:]:
        row["t"] += 0.5
    rows[40]["y"] = 4.5
    updates, exact = list(map(zk.Stream(load(OU), **options).update, rows)), zk.filter(load(OU), pd.DataFrame(rows))
    require_like(updates, exact, options["tol"])
    assert abs(updates[-1].loglik - exact.loglik) <= updates[-1].loglik_error <= 1e-4
    assert same(updates, resumed(load(OU), rows, tmp_path / "s", [1, 12, 13, 30, 41], **options))


def test_particles_have_the_error_that_they_claim(tmp_path):
    rows, options = record(40), {"method": "particle", "particles": 2048, "history": 8}
    model, ratios, claims = load(OU), [], []
    exact = zk.filter(model, pd.DataFrame(rows))
    for seed in range(12)[::-1]:
        updates = list(map(zk.Stream(model, seed=seed, **options).update, rows))
        assert abs(updates[-1].loglik - exact.loglik) < 4 * updates[-1].loglik_error
        claims.append(updates[-1].loglik_error)
        worst = (abs(np.array([u.mean for u in updates]) - exact.mean) / exact.sd).max()
        ratios.append(worst / updates[-1].moment_error)

    assert np.mean(claims) < 0.2
    # Each is the worst of 40 rows over the standard error of the noisiest, so it lies between 0.7 and 2.2 on average.
    assert 0.7 < np.mean(ratios) < 2.2
    assert same(updates, resumed(load(OU), rows, tmp_path / "s", [5, 30], **options))


slow = pytest.mark.slow
COUNTS = [{"t": k, "y": y} for k, y in enumerate([3, 5, 4, 2, 6, 4, 3, 5, 4, 4, 30, 18, 9, 5])]
PATH = [{"t": k / 8, "y": y} for k, y in enumerate(np.random.default_rng(2).normal(0.05, 0.3, 14).cumsum().tolist())]


@pytest.mark.parametrize(
    "text, rows, options, tol",
    [
        (HERD, COUNTS, {}, 1e-6),
        (OU.replace("Normal(x, 0.5)", "Integrated(x, 0.8)"), PATH, {}, None),
        pytest.param(OU.replace("* x", "* x + exp(-((t - 2.1) / 0.001)^2) * 500"), record(14), {}, 1e-6, marks=slow),
        pytest.param(PENDULUM, record(14), {"method": "ekf"}, 1e-5, marks=slow),
        pytest.param(PENDULUM, record(14), {"method": "ukf", "tol": 1e-4}, 1e-4, marks=slow),
        pytest.param(PENDULUM, record(14, gaps=(0.25, 1)), {"tol": 0.03}, None, marks=slow),
        pytest.param(OU, record(14), {"method": "enkf"}, 0.2, marks=slow),
        pytest.param(OU.replace("* x", "* x^3"), record(14), {"method": "projection"}, 1e-3, marks=slow),
        pytest.param(
            OU.replace("Normal(x, 0.5)", "Uniform(x - 2, x + 2)"), record(14), {"tol": 1e-3}, 1e-3, marks=slow
        ),
    ],
    ids=["counts", "continuous", "pulse", "ekf", "ukf", "lattice", "enkf", "projection", "corners"],
)
def test_a_method_goes_on_from_its_anchor(text, rows, options, tol, tmp_path, monkeypatch):
    """With no `tol` here, the errors must be within those that the stream claims. Four rows get 1/251 of its own."""
    model, result = load(text), zk.filter(load(text), pd.DataFrame(rows), **(options if tol else {"tol": 1e-5}))
    stream = zk.Stream(model, tmp_path / "s", history=4, **options)
    updates = list(map(stream.update, rows[:-2]))
    stream.save()
    monkeypatch.setattr(saving, "LAYOUT", -1)  # as in a release that cannot use the method's own state
    updates += map(zk.Stream(model, tmp_path / "s", history=4, **options).update, rows[-2:])
    # Four rows are too few to forget the error of an anchor, which must then be owned.
    require_like(updates, result, tol or max(updates[-1].moment_error, updates[-1].loglik_error))
    assert tol or updates[-1].moment_error < 1e-3


def test_the_history_and_the_state_do_not_grow(tmp_path):
    stream, sizes = zk.Stream(load(OU), tmp_path / "s", history=10), []
    for k, row in enumerate(record(1000)):
        stream.update(row)
        if k % 100 == 99:
            stream.save()
            sizes.append((tmp_path / "s").stat().st_size)
    assert max(sizes) < 1.02 * min(sizes)


@slow
def test_a_dropped_mode_is_recovered_within_the_history_and_refused_beyond():
    """Until u turns on, x and -x fit alike. Then each row gives 4 nats to -3, which the prior puts 37 nats down."""
    model, rows = load(SQUARED), [{"t": k, "y": 9.0 - 3 * (k >= 40), "u": int(k >= 40)} for k in range(56)]
    x, dx = np.linspace(-5, 5, 20001, retstep=True)
    logs = norm.logpdf(x, 3, 0.7) + np.cumsum([norm.logpdf(row["y"], x * (x + row["u"]), 2) for row in rows], 0)
    exact, updates = logsumexp(logs, 1) + np.log(dx), list(map(zk.Stream(model, tol=1e-3).update, rows))
    assert updates[0].mean > 2 > -2 > updates[-1].mean
    np.testing.assert_allclose([u.loglik for u in updates], exact, rtol=0, atol=1e-3)
    assert zk.filter(model, pd.DataFrame(rows[:51]), tol=1e-3).loglik == pytest.approx(exact[50], abs=1e-3)

    stream = zk.Stream(model, tol=1e-3, history=10)
    with pytest.raises(zk.AccuracyError, match="far mode that was dropped before row 30"):
        for row, loglik in zip(rows, exact, strict=True):
            assert stream.update(row).loglik == pytest.approx(loglik, abs=1e-3)


# Bad rows


@pytest.mark.parametrize(
    "row, words",
    [
        ({"t": 9, "y": "abc"}, "row 6, column 'y': 'abc' is not a number"),
        ({"t": 9, "y": np.inf}, "not a finite number"),
        ({"t": 0.1, "y": 1}, "row 6, column 't': time '0.1' is before"),
        ({"t": None, "y": 1}, "the time is missing"),
        ({"t": "2024-01-31", "y": 1}, "unit|dates"),
        ({"t": 9, "z": 1}, "no column 'y'"),
        ([9, 1], "must be a dict"),
    ],
)
def test_a_bad_row_loses_nothing(row, words):
    rows, stream = record(10), zk.Stream(load(OU))
    updates = list(map(stream.update, rows[:5]))
    with pytest.raises(zk.DataError, match=words):
        stream.update(row)
    assert same([*updates, *map(stream.update, rows[5:])], map(zk.Stream(load(OU)).update, rows))


@pytest.mark.parametrize("count", [-1, 2.5])
def test_a_count_that_cannot_be_is_bad_data(count):
    stream = zk.Stream(load(HERD))
    before = list(map(stream.update, COUNTS[:3]))[-1]
    with pytest.raises(zk.DataError, match="row 4, column 'y'.*counts"):
        stream.update(t=3, y=count)
    assert (stream.rows, stream.loglik) == (3, before.loglik)


def test_rows_as_python_holds_them():
    model, frame = load(DOSED), pd.DataFrame(doses(6))
    wanted = [u.loglik for u in map(zk.Stream(model).update, doses(6))]
    for rows in (frame.itertuples(), (row for _, row in frame.iterrows()), frame.astype(str).to_dict("records")):
        assert [u.loglik for u in map(zk.Stream(model).update, rows)] == wanted


def test_an_index_of_dates_is_the_time_as_in_filter():
    model, days = load('[data]\nunit = "day"' + OU), pd.date_range("2024-03-29", periods=4, tz="Europe/Paris")
    frame = pd.DataFrame({"depth": [1.0, 5, 6, 9], "y": [0.3, 1, None, -1]}, days)
    for rows in (frame.itertuples(), (row for _, row in frame.iterrows())):
        require_like(list(map((stream := zk.Stream(model)).update, rows)), zk.filter(model, frame), 1e-12)
    with pytest.raises(zk.DataError, match="only one of them has a time zone"):
        stream.update(Index=dt.datetime(2024, 5, 1), y=1)


# The command and its text


def test_lines_are_those_of_python(command):
    rows = record(12)
    assert command(as_csv(rows), "--set", "rate=2", block=7) == (
        0,
        [u.to_dict() for u in map(zk.Stream(load(OU).with_parameters(rate=2)).update, rows)],
        "",
    )


@pytest.mark.parametrize(
    "spelt",
    [
        lambda text: text.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ("Messung März 2024\nStation, 12\n\n" + text.replace("t,y", "T, Y ") + "\n\n").encode("cp1252"),
        lambda text: text.replace(",\n", ",NA\n").replace(",", " ").replace("\n", "\r"),
        lambda text: text.replace("\n1.0,", "\nt,y\n1.0,"),
    ],
)
@pytest.mark.parametrize("block", [5, 2**16])
def test_text_as_people_save_it(spelt, block, command):
    text = as_csv(record(12))
    assert command(spelt(text), block=block) == command(text)


def test_dates_that_read_either_way_need_an_earlier_one_or_the_key(command):
    model = '[data]\nunit = "day"' + OU
    status, lines, message = command("t,y\n01/02/2024,1\n13/02/2024,1\n", model=model)
    assert (status, lines) == (2, []) and "[data] dates" in message
    lines = command("t,y\n01/01/2024,1\n31/01/2024,1\n01/02/2024,1\n", model=model)[1]
    assert [line["time"] for line in lines] == ["2024-01-01", "2024-01-31", "2024-02-01"]


@pytest.mark.parametrize("text, words", [("", "no header"), ("t,z\n1,2\n", "no column 'y'"), ("1,2\n3,4\n", "header")])
def test_a_feed_without_the_columns_is_refused(text, words, command):
    status, lines, message = command(text)
    assert (status, lines) == (2, []) and words in message


def test_a_bad_line_ends_the_command_with_the_rows_before_it_saved(command):
    status, lines, message = command("t,y\n1,0.5\n2,0.1\n3,1,2\n4,1\n", "--state", "s")
    assert (status, len(lines)) == (2, 2) and "standard input, row 3 (line 4): 3 fields" in message
    whole = "t,y\n1,0.5\n2,0.1\n3,1.2\n4,1\n"
    assert lines + command(whole, "--state", "s")[1] == command(whole)[1]


# Resuming


@pytest.mark.parametrize("stop", range(1, 8))
def test_used_rows_are_recognised_wherever_the_feed_begins(stop, command):
    rows = [{"t": t, "y": k / 10} for k, t in enumerate([1, 2, 2, 2, 3, 4, 4, 5])]
    news = "--no-replay"
    wanted = command(as_csv(rows))[1]
    assert command(as_csv(rows[:stop]), "--state", "kept")[1] == wanted[:stop]
    for start in range(stop + 1):
        shutil.copy("kept", "s")
        status, lines, note = command(as_csv(rows[start:], header=start % 2 == 0), "--state", "s")
        assert (status, lines) == ((2, []) if start == stop == 2 else (0, wanted[stop:]))  # the first tie of all
        assert news in note if rows[start]["t"] == rows[stop - 1]["t"] else not note
    shutil.copy("kept", "s")
    assert command(as_csv(rows[stop:]), "--state", "s", news) == (0, wanted[stop:], "")
    assert command(as_csv(rows), "--state", "s") == (0, [], "")
    assert sorted(path.name for path in Path().iterdir()) == ["kept", "m", "s"]


def test_equal_rows_at_one_time_are_told_apart_by_their_place(command):
    command("t,y\n1,0\n2,1\n2,1\n", "--state", "s")
    assert [line["rows"] for line in command("t,y\n1,0\n2,1\n2,1\n2,1\n", "--state", "s")[1]] == [4]
    assert "is before" in command("t,y\n1,0\n1.5,1\n", "--state", "s")[2]


@pytest.mark.parametrize(
    "cut, then, printed",
    [("2,0.4", "1,1\n2,0.45\n3,0\n", 2), ("2,0.45", "1,1\n2,0.45\n3,0\n", 1), ("2,0.45", "3,0\n", 1)],
)
def test_a_last_line_with_no_break_is_provisional(cut, then, printed, command):
    status, lines, message = command("t,y\n1,1\n" + cut, "--state", "s")
    assert (status, len(lines)) == (0, 2) and "line 3 has no line break" in message
    assert command("t,y\n" + then, "--state", "s")[1] == command("t,y\n1,1\n2,0.45\n3,0\n")[1][-printed:]


@pytest.mark.parametrize("then", [[(3, 0)], [(2, 0.5), (3, 0)], [(0, 1), (1, 1), (2, 0.5), (3, 0)]])
def test_python_goes_on_from_a_provisional_line(then, command):
    command("t,y\n0,1\n1,1\n2,0.50", "--state", "s")
    stream = zk.Stream(load(OU), "s")
    last = [stream.update(t=t, y=y) for t, y in then][-1]
    assert last.loglik == pytest.approx(zk.filter(load(OU), {"t": range(4), "y": [1, 1, 0.5, 0]}).loglik, abs=1e-12)


@pytest.mark.parametrize(
    "was, now",
    [
        ("1,1\n2,0.3\n3,\n4,2\n", "1,1\n2,0.4\n3,1\n4,2\n"),
        ("1,1\n2,0.3\n3,1\n", "1,1\n2,0.3\n3,-1\n4,2\n"),
        ("1,1\n2,0.3\n3,1", "1,1\n2,0.3\n3,-1"),
        ("1,1\n2,0.3\n3,1", "1,1\n2,0.4\n3,1"),
        ("1,1\n2,0.3\n3,1", "1,1\n2,0.3\n3.5,1\n"),
    ],
)
def test_the_last_line_after_a_correction_is_that_of_the_corrected_table(was, now, command):
    command("t,y\n" + was, "--state", "s")
    status, lines, _ = command("t,y\n" + now, "--state", "s")
    wanted = command("t,y\n" + now)[1][-1]
    assert status == 0 and (lines[-1]["rows"], lines[-1]["time"]) == (wanted["rows"], wanted["time"])
    assert lines[-1]["loglik"] == pytest.approx(wanted["loglik"], abs=1e-12)
    assert lines[-1]["last"]["x"] == pytest.approx(wanted["last"]["x"], abs=1e-12)
    assert command("t,y\n" + now, "--state", "s")[:2] == (0, [])


@pytest.mark.parametrize(
    "feed, words",
    [
        ("1,1\n3,0\n4,1\n5,2\n", "row 2 (line 3), column 't': time '3' follows a hole in the feed: row 2 at time 2"),
        ("2,0\n3,0\n5,2\n", "row 4 at time 4 was used, and is left out"),
        ("4,1.5\n5,2\n", "row 1 (line 2), column 't': time '4' is the last that was used, so this row may be new"),
        ("3,0\n4,1.5", "has no line break"),
    ],
)
def test_a_change_that_can_be_read_in_two_ways_is_refused(feed, words, command):
    command("t,y\n1,1\n2,0\n3,0\n4,1\n", "--state", "s")
    before = Path("s").read_bytes()
    status, lines, message = command("t,y\n" + feed, "--state", "s")
    assert (status, lines) == (2, []) and words in message
    assert Path("s").read_bytes() == before


def test_a_provisional_line_counts_once_after_the_new_rows_of_another_series(command):
    model, now = '[data]\nseries = "who"' + OU, "t,who,y\n1,a,1\n2,a,0\n3,a,1\n1,b,2\n2,b,1"
    command(now.replace("3,a,1\n", ""), "--state", "s", model=model)
    assert [line["rows"] for line in command(now, "--state", "s", model=model)[1]] == [5]


def test_more_rows_at_one_time_than_the_history_holds_are_not_counted_again(command):
    text, options = as_csv([{"t": 0, "y": k / 10} for k in range(12)]), ("--state", "s", "--history", "2")
    command(text, *options)
    assert [line["rows"] for line in command(text + "0,5\n", *options)[1]] == [13]


def test_a_feed_with_no_header_is_answered_at_once(command, monkeypatch, capsys):
    """Its first line has one figure only, and a series that is named like a column."""
    model = '[data]\ntime = "day"\nunit = "day"\nseries = "who"' + OU
    command("who,day,y\ny,Feb 13 2024,1\n", "--state", "s", model=model)
    blocks = iter([b"y,Feb 14 2024,2\n", b"", b""])
    printed = []
    monkeypatch.setattr(streaming, "_read", lambda: printed.append(capsys.readouterr().out) or next(blocks))
    assert run(["stream", "m", "--state", "s"]) == 0
    assert json.loads(printed[1])["time"] == "2024-02-14"


def test_a_label_is_the_same_wherever_a_block_ends(command):
    text = "t,who,y\n1,Bärbel,1\n2,Bärbel,2\n".encode("cp1252")
    lines = command(text, model='[data]\nseries = "who"' + OU, block=14)[1]
    assert [line["label"] for line in lines] == ["Bärbel"] * 2


def test_a_law_is_found_by_the_label_that_its_row_had():
    stream = zk.Stream(load('[data]\nseries = "who"' + OU))
    stream.update(t=0, who=7.0, y=1)
    assert stream.law(7.0).mean == pytest.approx(0.8)


class Killed(BaseException):
    pass


def test_a_kill_at_any_stage_loses_no_line(command, monkeypatch, capsys):
    """It dies in a step, on either side of saving, or on either side of printing."""
    text, rng = as_csv(record(500, gaps=(0, 0.25))), np.random.default_rng(0)
    wanted, lines, kills = command(text, "--history", "16")[1], [], 0

    def mortal(function):
        def call(*args):
            if rng.random() < 0.06:
                raise Killed
            found = function(*args)
            if rng.random() < 0.06:
                raise Killed
            return found

        return call

    for owner, name in ((series_filter.SeriesFilter, "take"), (zk.Stream, "save"), (streaming, "_emit")):
        monkeypatch.setattr(owner, name, mortal(getattr(owner, name)))
    while True:
        try:
            lines += command(text, "--history", "16", "--state", "s", block=40)[1]
            break
        except Killed:
            lines, kills = lines + [json.loads(line) for line in capsys.readouterr().out.splitlines()], kills + 1
    assert kills >= 100
    assert all(line == wanted[line["rows"] - 1] for line in lines)
    assert list(dict.fromkeys(line["rows"] for line in lines)) == list(range(1, 501))


def test_a_process_answers_at_once_and_keeps_its_state_to_itself(command):
    wanted = command("t,y\n1,0.5\n2,0.1\n")[1]
    call = [sys.executable, "-m", "zakai", "stream", "m", "--state", "s"]
    with subprocess.Popen(call, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            process.stdin.write(b"t,y\n1,0.5\n")
            assert json.loads(process.stdout.readline()) == wanted[0]
            status, _, message = command("t,y\n2,0.1\n", "--state", "s")
            assert status == 2 and "another stream" in message
        finally:
            process.kill()
    assert command("2,0.1\n", "--state", "s")[1] in (wanted[1:], wanted)


@pytest.mark.parametrize(
    "model, options, words",
    [
        (OU.replace("0.5)", "0.6)"), [], "another model"),
        (OU.replace("* x", "* x + where(t > 1e6, 1, 0)"), [], "another model"),
        (OU, ["--set", "rate=1.5"], "rate was 1.0, and is 1.5"),
        (OU, ["--method", "grid"], "method was kalman, and is grid"),
        (OU, ["--tol", "1e-3"], "tol was its default, and is 0.001"),
    ],
)
def test_the_state_of_another_filter_is_refused(model, options, words, command):
    command("t,y\n1,0.5\n", "--state", "s")
    before = Path("s").read_bytes()
    status, lines, message = command("t,y\n2,0.5\n", "--state", "s", *options, model=model)
    assert (status, lines) == (2, []) and words in message
    assert Path("s").read_bytes() == before


def test_a_model_from_python_is_known_by_its_values(tmp_path):
    def model(sd):
        parts = {"drift": lambda x, t, p: -p.rate * x, "diffusion": 1.0, "prior": zk.laws.Normal(0, 1)}
        sensor = {"y": lambda x, t, p: zk.laws.Normal(x[0], sd)}
        return zk.Model("x", **parts, observations=sensor, parameters={"rate": 1})

    resumed(load(OU), record(3), tmp_path / "s", [])
    assert zk.Stream(model(0.5), tmp_path / "s").rows == 3
    with pytest.raises(zk.InputError, match="another model"):
        zk.Stream(model(0.5001), tmp_path / "s")


def test_a_damaged_foreign_or_newer_file_is_refused(tmp_path, monkeypatch):
    resumed(load(OU), record(3), path := tmp_path / "s", [])
    whole, other = path.read_bytes(), io.BytesIO()
    with zipfile.ZipFile(other, "w") as archive:
        archive.writestr("state.json", '{"format": "zakai stream", "version": 1}')
        archive.writestr("numbers.bin", "")
    flipped = whole.replace(b'"rows": 3', b'"rows": 2')
    for content in (b"", b"t,y\n1,2\n", whole[: len(whole) // 2], whole[:-5], flipped, other.getvalue()):
        path.write_bytes(content)
        with pytest.raises(zk.InputError, match="not a stream's state, or it is cut short or damaged"):
            zk.Stream(load(OU), path)
    with monkeypatch.context() as patch:
        patch.setattr(states, "VERSION", 2)
        zk.Stream(load(OU)).save(path)
    with pytest.raises(zk.InputError, match="version 2"):
        zk.Stream(load(OU), path)


@pytest.mark.parametrize(
    "name, options, tol",
    [
        ("kalman", {}, 1e-12),
        ("grid", {"tol": 1e-4}, 1e-5),
        ("particle", {"particles": 2048}, 0.5),
    ],
)
@pytest.mark.parametrize("layout", [1, -1])
def test_states_of_format_version_1_still_resume(name, options, tol, layout, monkeypatch):
    """Each was saved after 30 rows of stream.csv, with a Gaussian, a mesh's nodes or particles as its anchor."""
    monkeypatch.setattr(saving, "LAYOUT", layout)
    rows = pd.read_csv(STORED / "stream.csv").to_dict("records")
    stream = zk.Stream(load(OU), STORED / f"stream-{name}.state", method=name, history=12, **options)
    updates, exact = list(map(stream.update, rows)), zk.filter(load(OU), STORED / "stream.csv")
    assert updates[:30] == [None] * 30 and stream.rows == 40
    assert stream.loglik == pytest.approx(exact.loglik, abs=tol)
    assert updates[-1].mean == pytest.approx(exact.mean[-1], abs=tol / 10)
