"""Files that an earlier release wrote still open whole. Add to tests/stored, but never write one of them again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import zakai as zk
from zakai.io.export import Export
from zakai.io.tables import read_table

STORED = Path(__file__).parent / "stored"
KINDS = {
    "filter": (6, "day subject x_mean x_sd x_q05 x_q50 x_q95 loglik"),
    "simulate": (6, "day subject dose y x"),
    "fit": (3, "parameter value se status low high"),
    "check": (6, "day subject x_mean x_sd x_shift loglik optimal_loglik mean_error lost hellinger mass_outside status"),
    "flow": (3, "time x_mean x_sd x_q05 x_q50 x_q95 mean_fitness fitness_variance energy log_growth"),
    "field": (16, "time x u"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_is_the_same_in_each_format_and_states_its_version(kind):
    count, names = KINDS[kind]
    text = pd.read_csv(STORED / f"{kind}.csv", dtype=str).replace("'=B", "=B")
    frame, dataset = pd.read_parquet(STORED / f"{kind}.parquet"), xr.load_dataset(STORED / f"{kind}.nc")
    flat = dataset.to_dataframe().reset_index()

    assert frame.attrs["format_version"] == dataset.attrs["format_version"] == 1
    assert len(frame) == count and list(text) == list(frame) and " ".join(frame).startswith(names)
    for name, column in frame.items():
        assert_array_equal(flat[name], column)
        assert_array_equal(text[name].astype(column.dtype), column)


def test_the_model_and_the_data_still_give_the_stored_result(tmp_path):
    result = zk.filter(zk.load_model(STORED / "start.toml"), STORED / "data.csv")
    result.save(tmp_path / "filter.nc")
    old, new = xr.load_dataset(STORED / "filter.nc"), xr.load_dataset(tmp_path / "filter.nc")
    printed = json.loads((STORED / "filter.json").read_text())

    xr.testing.assert_allclose(new[list(old)], old, rtol=1e-12)
    assert new.attrs.keys() >= old.attrs.keys() and result.to_dict().keys() >= printed.keys()
    assert json.loads(old.attrs["last"]) == pd.read_parquet(STORED / "filter.parquet").attrs["last"] == printed["last"]
    assert_allclose([old.attrs["loglik"], printed["loglik"]], result.loglik, rtol=1e-12)


def test_a_bayesian_fits_draws_open_as_a_tree_with_arvizs_groups():
    tree = xr.load_datatree(STORED / "posterior.nc")
    assert [tree[group].attrs["format_version"] for group in ("/", "posterior", "sample_stats")] == [1, 1, 1]
    speed, stats = tree["posterior/speed"], tree["sample_stats"]
    assert speed.sizes == stats["lp"].sizes == {"chain": 2, "draw": 20} and stats["diverging"].dtype == bool
    assert ((speed > 0) & (speed < 4 * np.pi)).all() and np.unique(speed).size > 20


@pytest.mark.slow
def test_a_bayesian_fit_still_writes_all_that_the_stored_one_has(tmp_path):
    fit = zk.fit(zk.load_model(STORED / "start.toml"), STORED / "data.csv", bayes=True, draws=200, chains=2)
    fit.save(tmp_path / "new.nc")
    old, new = (xr.load_datatree(path) for path in (STORED / "posterior.nc", tmp_path / "new.nc"))
    for group in old.groups:
        assert new[group].attrs.keys() >= old[group].attrs.keys() and set(new[group]) >= set(old[group])
    speed = fit.parameters["speed"]
    assert abs(old["posterior/speed"].mean() - speed.value) < 4 * speed.se / 30**0.5  # it has 31 effective draws


def test_a_fitted_model_file_has_the_fitted_values():
    values = pd.read_parquet(STORED / "fit.parquet").set_index("parameter")["value"]
    assert zk.load_model(STORED / "fit.toml").values == dict(values)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".nc"])
def test_a_stored_simulation_reads_back(suffix):
    table = read_table(STORED / f"simulate{suffix}", zk.load_model(STORED / "start.toml").layout, ["y"])
    assert_array_equal(table.rows.dt, [1, 1, 2, 1, 1, 2])
    assert_array_equal(table.rows.inputs[:, 0], [5, 0, 0, 0, 3, 0])
    assert_array_equal(table.rows.y[:, 0], pd.read_parquet(STORED / "simulate.parquet")["y"])


def test_any_fact_that_json_holds_can_be_saved(tmp_path):
    facts = {"yes": True, "none": None, "names": ["a", "b"], "empty": [], "deep": {"a": [1]}, "seed": 2**70}
    export = Export({"t": np.arange(2)}, {"mg/L": np.array([1.5, np.nan])}, facts)
    for suffix in (".nc", ".parquet"):
        export.save(path := tmp_path / f"a{suffix}")
        assert_array_equal(read_table(path, zk.Layout(), ["mg/L"]).rows.y[:, 0], [1.5, np.nan])
    attrs = xr.load_dataset(tmp_path / "a.nc").attrs
    assert (attrs["yes"], attrs["deep"], int(attrs["seed"]), attrs["format_version"]) == (1, '{"a": [1]}', 2**70, 1)
    assert pd.read_parquet(tmp_path / "a.parquet").attrs == facts | {"format_version": 1}
