"""Forecasts and simulations go on in the table's own calendar."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import zakai as zk
from zakai.cli.process import run

MODEL = """
[data]
{keys}
[states.x]
{dynamics}
prior = "Normal(0, 2)"
[observations]
y = "Normal(x, 0.3)"
"""
CHAIN, SDE = 'next = "Normal(0.9 * x, 1)"', 'drift = "-x / 10"\ndiffusion = 1'


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(dynamics=CHAIN, keys='unit = "day"'):
        (path := tmp_path_factory.mktemp("model") / "model.toml").write_text(MODEL.format(keys=keys, dynamics=dynamics))
        return zk.load_model(path)

    return load


def table(times):
    return pd.DataFrame({"t": times, "y": 1.0})


def days(text):
    return np.array(text.split(), "datetime64[us]")


def span(start, end, step, without=""):
    return pd.date_range(start, end, freq=step).drop(days(without))


SUNDAY_TO_THURSDAY = pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu")
CALENDARS = {
    "days": (span("2024-02-20", "2024-02-28", "D"), "2024-02-29 2024-03-01 2024-03-02"),
    "days with a hole": (span("2024-02-10", "2024-03-01", "D", "2024-02-17 2024-02-18"), "2024-03-02 2024-03-03"),
    "business days": (span("2024-03-07", "2024-03-14", "B"), "2024-03-15 2024-03-18 2024-03-19"),
    "with holidays": (span("2023-12-20", "2024-01-05", "B", "2023-12-25 2024-01-01"), "2024-01-08 2024-01-09"),
    "at the close": (span("2024-03-07 16:00", "2024-03-15 16:00", "B"), "2024-03-18T16 2024-03-19T16"),
    "another weekend": (span("2024-02-01", "2024-03-14", SUNDAY_TO_THURSDAY), "2024-03-17 2024-03-18"),
    "weeks": (span("2024-01-01", "2024-02-28", "W-WED"), "2024-03-06 2024-03-13"),
    "four weeks": (span("2023-01-02", "2023-05-01", "28D"), "2023-05-22 2023-06-19"),
    "thirty days": (span("2024-01-01", "2024-06-01", "30D"), "2024-06-29 2024-07-29"),
    "half months": (span("2024-01-01", "2024-04-20", "SME"), "2024-04-30 2024-05-15"),
    "months": (span("2023-07-01", "2023-09-01", "MS"), "2023-10-01 2023-11-01 2023-12-01 2024-01-01"),
    "months with a hole": (days("2023-01-01 2023-02-01 2023-05-01 2023-06-01"), "2023-07-01 2023-08-01"),
    "mid-months": (days("2023-11-15 2023-12-15 2024-01-15"), "2024-02-15 2024-03-15"),
    "thirtieths": (days("2023-10-30 2023-11-30 2023-12-30"), "2024-01-30 2024-02-29 2024-03-30"),
    "months' ends": (span("2023-09-01", "2023-12-01", "ME"), "2023-12-31 2024-01-31 2024-02-29 2024-03-31"),
    "last business days": (span("2023-01-01", "2024-02-01", "BME"), "2024-02-29 2024-03-29 2024-04-30"),
    "a holiday last": (days("2023-11-30 2023-12-29 2024-01-31 2024-02-29 2024-03-28"), "2024-04-30 2024-05-31"),
    "quarters": (span("2008-01-01", "2009-07-01", "QS"), "2009-10-01 2010-01-01"),
    "quarters' ends": (span("2008-01-01", "2009-07-01", "QE"), "2009-09-30 2009-12-31"),
    "years": (span("2021-01-01", "2023-01-01", "YS"), "2024-01-01 2025-01-01"),
    "years' ends": (span("2020-01-01", "2024-01-01", "YE"), "2024-12-31 2025-12-31"),
    "decades": (days("1590-01-01 1600-01-01 1610-01-01"), "1620-01-01 1630-01-01"),
    "36 hours": (span("2024-01-01", "2024-01-07", "36h"), "2024-01-08T12 2024-01-10"),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_a_tables_calendar_goes_on(load, name):
    data, wanted = table(CALENDARS[name][0]), days(CALENDARS[name][1])
    for dynamics in (CHAIN, SDE):
        for far in ({"until": str(wanted[-1])}, {"steps": len(wanted)}):
            found = zk.forecast(load(dynamics), data, **far)
            assert_array_equal(found.times, wanted)
            elapsed = (wanted - found.history.times[-1]) / np.timedelta64(1, "D")
            decay = 0.9 ** np.arange(1, len(wanted) + 1) if dynamics == CHAIN else np.exp(-elapsed / 10)
            assert_allclose(found.mean[:, 0], found.history.mean[-1] * decay, rtol=1e-9, atol=1e-12)
    assert_array_equal(zk.simulate(load(), data, steps=len(wanted)).times, np.append(data.t, wanted))


@pytest.mark.parametrize(
    "options, wanted",
    [
        ({"until": 3}, "2023-08-01 2023-09-01 2023-10-01"),
        ({"until": 202309}, "2023-08-01 2023-09-01"),
        ({"until": "2023-09"}, "2023-08-01 2023-09-01"),
        ({"until": "2023-09-10"}, "2023-08-01 2023-09-01 2023-09-10"),
        ({"until": 4, "every": 2}, "2023-09-01 2023-11-01"),
        ({"steps": 2, "every": "quarter"}, "2023-10-01 2024-01-01"),
        ({"steps": 2, "every": "2 weeks"}, "2023-07-15 2023-07-29"),
        ({"steps": 2, "every": "business day"}, "2023-07-03 2023-07-04"),
        ({"steps": 1, "every": "6 hours"}, "2023-07-01T06"),
    ],
)
def test_how_far_and_how_often(load, options, wanted):
    assert_array_equal(zk.forecast(load(SDE, 'unit = "month"'), table([202306, 202307]), **options).times, days(wanted))


def test_the_28th_of_february_is_its_last_day_only_among_last_days(load):
    for times, wanted in [("2023-01-28 2023-02-28", "2023-03-28"), ("2023-01-31 2023-02-28", "2023-03-31")]:
        assert_array_equal(zk.forecast(load(), table(days(times)), steps=1, every="month").times, days(wanted))


def test_rows_that_the_table_lists_count_as_steps(load):
    data = {"t": [0, 2, 4, 5], "y": [1, 1, None, None]}
    for dynamics in (CHAIN, SDE):
        assert [zk.forecast(load(dynamics), data, steps=n).times.tolist() for n in (1, 4)] == [[4], [4, 5, 7, 9]]
    assert zk.forecast(load(SDE), data, steps=1, every="week").times.tolist() == [4, 5, 9]


def test_each_series_goes_on_from_its_own_last_row(load):
    data = table(days("2024-01-05 2024-02-05 2023-12-20 2024-01-20")).assign(id=list("aabb"))
    found = zk.forecast(load(CHAIN, 'unit = "day"\nseries = "id"'), data, steps=2)
    assert_array_equal(found.times, days("2024-03-05 2024-04-05 2024-02-20 2024-03-20"))


def test_a_far_forecast_is_thinned_but_keeps_to_the_calendar(load):
    times = pd.DatetimeIndex(zk.forecast(load(SDE), table(span("2020", "2021", "MS")), until="2100-01-01").times)
    assert len(times) <= 200 and times.is_month_start.all() and times[-1].year == 2100


def test_days_and_months_are_those_of_the_tables_zone(load):
    daily = pd.date_range("2024-03-27", periods=6, tz="Europe/Paris")
    assert (zk.forecast(load(), table(daily[:4]), until="2024-04-01").to_frame().t == daily[4:]).all()
    weekly = pd.date_range("2024-03-22", periods=5, freq="W-FRI", tz="Europe/Paris")
    assert (zk.forecast(load(), table(weekly[:3]), steps=2).to_frame().t == weekly[3:]).all()
    monthly = pd.date_range("2023-07-01", periods=8, freq="MS", tz="Europe/Paris")
    assert (zk.forecast(load(), table(monthly[:6].astype(str)), steps=2).to_frame().t == monthly[6:]).all()


@pytest.mark.parametrize(
    "keys, options, wanted",
    [
        ("start = 2024-01-31", {"every": "month", "steps": 3}, "2024-01-31 2024-02-29 2024-03-31"),
        ("start = 2024-01-01", {"until": 2}, "2024-01-01 2024-02-01 2024-03-01"),
        ("start = 2024-01-01", {"steps": 1}, "2024-01-01"),
        ("start = 202401", {"steps": 2}, "2024-01-01 2024-02-01"),
        ("start = 2024-03-08", {"every": "business day", "until": "2024-03-11"}, "2024-03-08 2024-03-11"),
        ('start = "2023-12"\ntime = ["year", "month"]', {"steps": 2}, "2023-12-01 2024-01-01"),
    ],
)
def test_a_simulation_keeps_the_calendar_and_reads_back(load, tmp_path, keys, options, wanted):
    model = load(CHAIN, f'unit = "month"\n{keys}')
    zk.simulate(model, **options).save(tmp_path / "out.csv")
    assert_array_equal(zk.filter(model, tmp_path / "out.csv").times, days(wanted))


def test_a_simulated_table_keeps_the_flags_that_say_what_counts(load):
    model = load(CHAIN, 'observed = { y = "MDV == 0" }')
    drawn = zk.simulate(model, {"t": [0, 1, 2], "MDV": [1, 0, 1]})
    assert_array_equal(zk.filter(model, drawn.to_frame()).table.rows.y[:, 0], [np.nan, drawn.y[0, 1, 0], np.nan])


def test_smoothing_at_each_month(load):
    found = zk.smooth(load(SDE), table(days("2024-01-01 2024-03-15")), every="month")
    assert_array_equal(found.times, days("2024-01-01 2024-02-01 2024-03-01 2024-03-15"))


@pytest.mark.parametrize(
    "options, words",
    [
        ({}, "either until or steps"),
        ({"until": 1, "steps": 1}, "either until or steps"),
        ({"steps": 0}, "whole number"),
        ({"steps": 1, "every": "fortnight"}, "one of: second"),
        ({"steps": 1, "every": "0 months"}, "positive"),
        ({"steps": 10**6, "every": "year"}, "past the year 9999"),
        ({"steps": 10**9, "every": "second"}, "at most"),
    ],
)
def test_bad_requests(load, options, words):
    with pytest.raises(zk.InputError, match=words):
        zk.forecast(load(), table(days("2024-01-01")), **options)


def test_words_need_a_unit_among_numbers(load):
    with pytest.raises(zk.InputError, match="plain numbers"):
        zk.forecast(load(CHAIN, ""), table([1, 2]), steps=1, every="month")


def test_the_commands(load, tmp_path, capsys):
    model = load(SDE, 'unit = "year"\nstart = 2009-01-01').source
    assert run(["simulate", model, "--every", "quarter", "--steps", "3", "--out", data := str(tmp_path / "a.csv")]) == 0
    capsys.readouterr()
    assert run(["forecast", model, data, "--steps", "2", "--json", "--out", out := str(tmp_path / "b.csv")]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == 2
    assert pd.read_csv(out).time.tolist() == ["2009-10-01", "2010-01-01"]
