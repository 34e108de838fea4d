"""Inserted steps keep the data, and expose what the coefficients do between rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear import system, table
from scipy.special import i0e

from zakai.errors import AccuracyError
from zakai.model.feynman_kac import bind
from zakai.numerics.trees import take
from zakai.transitions import time_grid
from zakai.transitions.time_grid import resolve_time, subdivide

ROOT_PI = np.sqrt(np.pi)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def resolved(f, rows):
    model = system(drift=lambda x, t, p: f(t) - x, inputs=("u",) * rows.inputs_during.shape[1])
    return resolve_time(bind(model, {}), rows, np.array([[0.0], [1.0]]), 1e-9)


def test_subdivision_keeps_rows_series_and_inputs():
    rows = table([1, 3, 3, 2], [5, 6, 7, 8], start=0, inputs=[10, 20, 30, 40], first=(0, 3)).rows
    steps = subdivide(rows, np.array([2, 4, 3, 1]))
    np.testing.assert_array_equal(steps.t, [0.5, 1, 1.5, 2, 2.5, 3, 3, 2])
    np.testing.assert_array_equal(steps.dt, [0.5] * 6 + [0, 2])
    np.testing.assert_array_equal(np.flatnonzero(steps.starts_series), [0, 7])
    np.testing.assert_array_equal(np.flatnonzero(steps.is_lead_in), [0, 1, 7])
    np.testing.assert_array_equal(steps.inputs_during[:, 0], [10] * 6 + [20, 40])
    np.testing.assert_array_equal(steps.inputs[~steps.is_row], 10)
    assert np.isnan(steps.y[~steps.is_row]).all()
    for field in ("t", "y", "inputs", "inputs_during"):
        np.testing.assert_array_equal(getattr(take(steps, steps.is_row), field), getattr(rows, field))


@pytest.mark.parametrize(
    "f, integral",
    [
        (lambda t: jnp.exp(-(((t - 412.3) / 1e-6) ** 2)) / 1e-6, ROOT_PI),
        (lambda t: jnp.exp(-(((t - 1000) / 1e-3) ** 2)) / 1e-3, ROOT_PI / 2),
        (lambda t: ((t - 77) / 1e-4) ** 2 * jnp.exp(-(((t - 77) / 1e-4) ** 2)) / 1e-4, ROOT_PI / 2),
        (lambda t: jnp.where(abs(t - 123.4) < 1e-5, 1e5, 0), 2),
        (lambda t: jnp.where((t > 500) & (t < 500.001), 1e3, 0), 1),
        (lambda t: jnp.exp(1e6 * (jnp.cos(2 * np.pi * (t - 3) / 250) - 1)), 1000 * i0e(1e6)),
        (lambda t: jnp.where(t % 24 < 0.01, 1.0, 0.0), 0.42),
        (lambda t: jnp.sqrt(t), 2 / 3 * 1000**1.5),
        (lambda t: jnp.sin(2 * np.pi * t / 10) ** 2, 500),
        (lambda t: jnp.interp(t, jnp.array([0, 300.0, 1000]), jnp.array([0, 1.0, 0])), 500),
    ],
)
def test_a_fixed_rule_on_each_step_integrates_the_drift(f, integral):
    steps = resolved(f, table([0, 1000]).rows)
    nodes, weights = np.polynomial.legendre.leggauss(6)
    values = jax.jit(f)(steps.t[:, None] - steps.dt[:, None] * (1 + nodes) / 2)
    np.testing.assert_allclose(steps.dt @ np.asarray(values) @ weights / 2, integral, rtol=1e-7)
    np.testing.assert_allclose(steps.dt.sum(), 1000, rtol=1e-14)
    assert len(steps.t) < 2000


def test_a_jump_costs_one_step_and_falls_on_it():
    steps = resolved(lambda t: jnp.where(t < 1.3, 1.0, 0.0) + jnp.where(t <= 2, 1.0, 0.0), table([0, 1, 2, 3]).rows)
    assert steps.t.tolist() == [0, 1, 1.3, 2, 3]


def test_each_series_finds_its_own_jump():
    model = system(drift=lambda x, t, p: jnp.where(t < p["u"], 1.0, x), inputs=("u",))
    rows = table([0, 1, 0, 1], inputs=[0.2, 9, 0.7, 9], first=(0, 2)).rows
    assert resolve_time(bind(model, {}), rows, np.zeros((1, 1)), 1e-9).t.tolist() == [0, 0.2, 1, 0, 0.7, 1]


def test_the_number_of_steps_is_limited(monkeypatch):
    monkeypatch.setattr(time_grid, "MOST_STEPS", 1000)
    with pytest.raises(AccuracyError, match="vary too fast in time"):
        resolved(lambda t: jnp.sin(1e6 * t), table([0, 1000]).rows)
