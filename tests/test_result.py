"""A result holds the same numbers in every form that it takes."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import zakai as zk
from zakai.display import scene
from zakai.io.outputs import replacing

MODEL = """
[data]
unit = "day"
series = "site"

[parameters]
r = 1

[states.x]
prior = "Normal(0, 1)"

[observations]
y = "Normal(x, r)"
z = "Normal(10 - x, r)"
"""
DATES = np.array(["2024-01-01", "2024-01-02", "2024-01-04T12:00"], "datetime64[us]")
DATA = {"day/night": DATES, "site": ["=1+1", "=1+1", "$b^$"], "y": [2, 4, -2], "z": [None] * 3}

# A constant state: after n readings its law is Normal(sum / (n + 1), 1 / sqrt(n + 1)).
MEAN, SD = np.array([1, 2, -1]), np.array([2, 3, 2]) ** -0.5
VALUES = {
    "x_mean": MEAN,
    "x_sd": SD,
    "x_q05": norm.ppf(0.05, MEAN, SD),
    "x_q50": MEAN,
    "x_q95": norm.ppf(0.95, MEAN, SD),
    "loglik": norm.logpdf([2, 4, -2], [0, 1, 0], np.sqrt([2, 1.5, 2])),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "constant.toml"
    path.write_text(MODEL)
    return zk.load_model(path)


@pytest.fixture(scope="module")
def result(model):
    return zk.filter(model, DATA)


def assert_values(table):
    for name, values in VALUES.items():
        assert_allclose(table[name], values, rtol=1e-12)


def test_laws_and_quantiles(result):
    assert result.law(-2).marginal(0).cdf(2.5) == pytest.approx(norm.cdf(2.5, 2, SD[1]))
    assert_allclose(result.quantiles([0.1, 0.7])[:, 0], norm.ppf([0.1, 0.7], MEAN[:, None], SD[:, None]))
    assert_allclose(result.quantiles(0.5), result.mean)
    with pytest.raises(IndexError, match="3 rows"):
        result.law(3)
    with pytest.raises(zk.InputError, match="between 0 and 1"):
        result.quantiles([5, 95])


def test_frame(result):
    frame = result.to_frame()
    assert list(frame) == ["day/night", "site", *VALUES]
    assert_array_equal(frame["day/night"], DATES)
    assert_values(frame)


def test_one_series_lies_along_its_time_and_no_column_is_lost(result):
    table = replace(result.table, time_name="loglik", series_name=None, series=None)
    dataset = replace(result, table=table).to_xarray()
    assert dataset["x_mean"].sel(loglik_="2024-01-02") == pytest.approx(2)
    assert_values(dataset)


def test_csv_is_exact_and_safe_in_a_spreadsheet(result, tmp_path):
    result.save(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["site"] for row in rows] == ["'=1+1", "'=1+1", "$b^$"]
    assert rows[2]["day/night"] == "2024-01-04T12:00:00"
    assert [float(row["x_sd"]) for row in rows] == result.sd[:, 0].tolist()


def test_parquet_keeps_the_facts(result, tmp_path):
    result.save(tmp_path / "out.parquet")
    frame = pd.read_parquet(tmp_path / "out.parquet")
    assert_values(frame)
    assert frame.attrs.items() >= {"format_version": 1, "loglik": result.loglik, "parameters": {"r": 1}}.items()


def test_netcdf_keeps_the_facts(result, tmp_path):
    result.save(tmp_path / "out.nc")
    dataset = xr.load_dataset(tmp_path / "out.nc")
    assert_values(dataset)
    assert_array_equal(dataset["day_night"], DATES)
    assert dataset["site"].values.tolist() == DATA["site"]
    assert (dataset.attrs["format_version"], dataset.attrs["loglik"]) == (1, result.loglik)
    assert json.loads(dataset.attrs["parameters"]) == {"r": 1}


def test_what_is_undefined_is_null(result, tmp_path):
    vague = replace(result, mean=result.mean * np.nan, sd=result.sd * np.inf, loglik_error=None)
    printed = json.loads(json.dumps(vague.to_dict(), allow_nan=False))
    assert (printed["last"], printed["loglik_error"]) == ({"x": {"mean": None, "sd": None}}, None)
    assert repr(vague).count("undefined") == 2
    vague.save(tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[1].split(",")[2:4] == ["", ""]
    vague.save(tmp_path / "out.nc")
    vague.plot()


def test_summary_gives_digits_down_to_the_error(result):
    text = repr(replace(result, loglik=-12.3456789, loglik_error=2e-3))
    assert "3 rows in 2 series" in text
    assert "-12.346  (estimated error 2.0e-03)" in text
    assert text.split()[-3:] == ["x", "-1.0000", "0.7071"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_text()) == (["out.csv"], "old")


def test_plot_overlays_only_direct_measurements_and_changes_no_setting(model, tmp_path):
    result = zk.filter(model, DATA | {"z": [9, 7, 11]})
    settings = matplotlib.rcParams.copy()

    figure = result.plot(tmp_path / "out.svg")

    state, other_state, apart, _ = figure.axes
    assert (state.get_ylabel(), apart.get_ylabel()) == ("x", "z")
    assert other_state.get_title("left") == "site $b^$"
    assert_array_equal(state.lines[-1].get_ydata(), [2, 4])
    assert_array_equal(apart.lines[-1].get_ydata(), [9, 7])
    assert b"<svg" in (tmp_path / "out.svg").read_bytes()
    assert matplotlib.rcParams.copy() == settings


def test_a_filter_and_its_summary_import_nothing_to_draw_or_tabulate():
    code = """
import sys, zakai as zk
model = zk.Model("x", diffusion=1.0, prior=0.0, observations={"y": lambda x, t, p: zk.laws.Normal(x[0], 1)})
repr(zk.filter(model, {"t": [0, 1], "y": [1, 2]}))
assert not {"matplotlib", "pandas", "jinja2", "zakai.solvers.references"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_plot_of_some_rows(result):
    first, second, *_ = result.plot(rows=slice(1, None)).axes
    assert (first.lines[-1].get_ydata(), second.lines[-1].get_ydata()) == ([4], [-2])
    with pytest.raises(zk.InputError, match="none of the 3 rows"):
        result.plot(rows=slice(3, None))


def test_the_picture_between_two_laws_is_the_law_halfway():
    quantiles = np.array([norm.ppf(scene.LEVELS, -2, 0.5), norm.ppf(scene.LEVELS, 4, 1.5)])
    edges = np.linspace(-2, 4, 62)
    image = scene.density_image(np.array([0.0, 1.0]), quantiles, edges, np.inf, width=1)
    assert_allclose(image[:, 0], np.exp(-(((edges[1:] + edges[:-1]) / 2 - 1) ** 2) / 2), atol=1e-3)


def test_the_picture_wraps_around_a_circle():
    quantiles = np.array([norm.ppf(scene.LEVELS, np.pi, 0.4)] * 2)
    image = scene.density_image(np.array([0.0, 1.0]), quantiles, np.linspace(-np.pi, np.pi, 51), 2 * np.pi, width=1)
    assert_allclose(image[[0, 25, -1], 0], [1, 0, 1], atol=1e-9)


def test_thinning_keeps_outliers():
    values = np.sin(np.arange(100_003.0))
    values[[17, 5000, 100_002]] = np.nan, 9, -9
    kept = scene.extremes(values, 100)
    assert len(kept) <= 200
    assert {5000, 100_002} <= set(kept)
    assert 17 not in kept
