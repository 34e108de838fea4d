"""Forecasts and PIT values against closed forms and dense chains, and their calibration on simulated data."""

import json
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from dense import forward_backward, linear_model
from scipy import stats

import zakai as zk
from zakai.cli.process import run
from zakai.laws import Binomial, Censored, Custom, Mixture, Normal, Poisson, Uniform, VonMises

ROOT = Path(__file__).parent.parent
NAN = np.nan


@cache
def driven():
    return zk.Model(
        ["x"],
        drift=lambda x, t, p: p.u - x,
        diffusion=2**0.5,
        prior=Normal(0, 1),
        after_row=lambda x, t, p: x + p.dose,
        observations={"y": lambda x, t, p: Normal(x[0], 1)},
        data=zk.Layout(inputs=["u", "dose"]),
    )


def test_future_inputs_hold_and_a_dose_is_given_once():
    data = {"t": [0, 1.5, 9], "u": [0, 2, 7], "dose": [0, 3, 7], "y": [1, NAN, NAN]}
    found = zk.forecast(driven(), data, until=3.5, every=1, probabilities=["y > 2", "x <= 1"])
    t = np.array([1, 1.5, 2, 3, 3.5])
    mean, var = np.exp(-t) / 2 + (t > 1.5) * (2 + np.exp(1.5 - t)), 1 - np.exp(-2 * t) / 2
    state, reading = stats.norm(mean, var**0.5), stats.norm(mean, (var + 1) ** 0.5)
    frame = found.to_frame()
    wanted = {"t": t, "x_mean": mean, "x_sd": var**0.5, "y_sd": reading.std(), "y_q95": reading.ppf(0.95)}
    for name, column in (wanted | {"P(y > 2)": reading.sf(2), "P(x <= 1)": state.cdf(1)}).items():
        np.testing.assert_allclose(frame[name], column, rtol=1e-10)
    assert set(frame["kind"]) == {"predicted"} and found.history.kind == "filtered"
    assert found.loglik == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5))


def test_a_running_total_restarts_and_each_series_has_its_own_origin():
    total = zk.Model(
        ["x"],
        drift=2.0,
        diffusion=1.0,
        prior=0.0,
        after_row=0.0,
        observations={"y": lambda x, t, p: Normal(x[0], 1)},
        data=zk.Layout(series="who", unit="day"),
    )
    data = {"t": ["2024-01-01", "2024-01-02", "2024-01-03"], "who": list("aab"), "y": [0, 2, 0]}
    found = zk.forecast(total, data, until="2024-01-05")
    assert found.table.series.tolist() == list("aaabb")
    np.testing.assert_allclose([found.mean, found.sd + 1], 2)
    assert zk.forecast(total, data, until=2).times[-1] == np.datetime64("2024-01-05")


@cache
def chain():
    return zk.Model(
        {"n": zk.State(min=0, max=12)},
        next=lambda x, t, p: Binomial(12, 0.1 + x[0] / 15),
        prior=Binomial(12, 0.3),
        observations={"y": lambda x, t, p: Poisson(0.5 + x[0])},
    )


def test_counts_are_predicted_and_their_pit_values_fall_within_the_jump():
    y, n = np.array([2, NAN, 9, 11, 0, NAN, NAN]), np.arange(13)
    likelihoods = np.nan_to_num(stats.poisson.pmf(y[:, None], 0.5 + n), nan=1)
    step = stats.binom.pmf(n, 12, 0.1 + n[:, None] / 15)
    predicted = forward_backward(stats.binom.pmf(n, 12, 0.3), step, likelihoods)[0]
    cdf = predicted @ stats.poisson.cdf(np.arange(60), 0.5 + n[:, None])
    data = {"t": range(5), "y": y[:5]}

    found = zk.forecast(chain(), data, until=6.5)
    assert found.times.tolist() == [5, 6]
    np.testing.assert_allclose(found.probability("y >= 4"), 1 - cdf[5:, 3], rtol=1e-10)
    np.testing.assert_allclose(found.probability("n < 4"), predicted[5:, :4].sum(1), rtol=1e-10)
    np.testing.assert_array_equal(found.observation_quantiles(0.9)[:, 0], (cdf[5:] < 0.9).sum(1))

    checked, draws = zk.diagnose(chain(), data, seed=3), np.random.default_rng(3).random(5)
    below, at_most = ((predicted * stats.poisson.cdf(k[:, None], 0.5 + n)).sum(1)[:5] for k in (y - 1, y))
    np.testing.assert_allclose(checked.pit[:, 0], below + draws * (at_most - below), rtol=1e-10)
    np.testing.assert_allclose(checked.row_loglik, np.log((predicted * likelihoods).sum(1))[:5], atol=1e-12)
    assert checked.surprising(1)[0].where == "data, row 5" and len(checked.surprising(9)) == 4


def test_the_lattice_predicts_a_sharp_observation():
    model, _ = linear_model([[0, 1], [-2, -0.3]], [[0], [1]], [[1, 0]], [[0.03**2]], [0, 1], np.eye(2))
    data = {"t": [0, 1, 2, 3], "y0": [0.3, 1, -0.5, -0.2]}
    exact, found = (zk.diagnose(model, data, method=method) for method in ("kalman", "grid"))
    assert exact.pit[0, 0] == pytest.approx(stats.norm.cdf(0.3, 0, (1 + 0.03**2) ** 0.5))
    np.testing.assert_allclose(found.pit, exact.pit, atol=2e-3)


@pytest.mark.parametrize(("method", "strays"), [("grid", 0), ("ekf", 0.2)])
def test_an_angle_is_predicted_on_the_circle(method, strays):
    """The state straddles the cut at pi, and the reading is written two turns away."""

    def law(x, t, p):
        return Mixture(1 - strays, VonMises(x[0], 2), strays, Uniform(-np.pi, np.pi)) if strays else VonMises(x[0], 2)

    model = zk.Model({"x": zk.State(period=2 * np.pi)}, diffusion=0.5, prior=Normal(3, 0.5), observations={"y": law})
    seen = -2.5 if strays else 4 * np.pi - 2.5
    found = zk.forecast(model, {"t": [0.0], "y": [np.nan]}, until=1, every=1, method=method)
    pit = zk.diagnose(model, {"t": [0, 1], "y": [np.nan, seen]}, method=method).pit[1, 0]

    x, y = np.linspace(-3, 9, 400)[:, None], 3 + np.linspace(-np.pi, np.pi, 2001)
    density = 0.03008 * (stats.norm.pdf(x, 3, 0.5**0.5) * stats.vonmises.pdf(y, 2, x)).sum(0)
    density = (1 - strays) * density + strays / (2 * np.pi)
    below = np.append(0, np.cumsum(density[1:] + density[:-1]))
    below, length = below / below[-1], (density * np.cos(y - 3))[1:].sum() / density[1:].sum()
    assert pit == pytest.approx(np.interp(2 * np.pi - 2.5, y, below), abs=1e-3)
    assert (found.observation_mean[-1], found.observation_sd[-1]) == pytest.approx(
        (3, (-2 * np.log(length)) ** 0.5), 1e-3
    )
    assert found.observation_quantiles(0.05)[-1, 0] == pytest.approx(np.interp(0.05, below, y), abs=3e-3)


def test_censored_values_and_laws_with_no_distribution_function():
    model = zk.Model(
        ["x"],
        diffusion=1.0,
        prior=Normal(0, 1),
        observations={
            "y": lambda x, t, p: Censored(Normal(x[0], 1), 0.5, np.inf),
            "z": lambda x, t, p: Custom(lambda z: Normal(x[0], 1).logpdf(z)),
        },
    )
    found = zk.diagnose(model, {"t": [0, 1], "y": [-3, NAN], "z": [NAN, 1]}, tol=1e-4)
    share = np.random.default_rng(0).random()
    assert found.pit[0, 0] == pytest.approx(share * stats.norm.cdf(0.5, 0, 2**0.5), abs=1e-4)
    assert np.isnan(found.pit[:, 1]).all() and [row.column for row in found.surprising()] == ["y", "z"]
    json.dumps(found.to_dict(), allow_nan=False)


def test_intervals_cover_and_pit_values_are_uniform():
    coverage, uniformity = runpy.run_path(str(ROOT / "benchmarks/calibration.py"))["calibrate"](40, seed=1)
    for share, _ in coverage.values():
        assert abs(share - 0.95) < 3 * np.sqrt(0.95 * 0.05 / 40)
    share, se = coverage["smoothed state"]
    assert abs(share - 0.95) < 3 * se and min(uniformity.values()) > 0.01


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"until": 0}, "not after the last observation"),
        ({"until": "soon"}, "finite number"),
        ({"until": 2, "every": -1}, "must be positive"),
        ({"until": 2, "every": 1e-12}, "at most"),
        ({"until": 2, "probabilities": "x = 1"}, "must compare"),
        ({"until": 2, "probabilities": "xx > 1"}, "no state or column"),
    ],
)
def test_bad_requests_are_refused(options, words):
    with pytest.raises(zk.InputError, match=words):
        zk.forecast(driven(), {"t": [0], "u": [0], "dose": [0], "y": [1]}, **options)


def test_the_commands_say_which_law_they_give(capsys):
    files = [str(ROOT / "examples" / name) for name in ("nile.toml", "nile.csv")]
    found = {}
    for command in (["smooth"], ["forecast", "--until", "1974"]):
        assert run([*command, *files, "--json"]) == 0
        answer = json.loads(capsys.readouterr().out)
        found[answer["kind"]] = answer["last"]["level"]["sd"]
    assert found["predicted"] ** 2 == pytest.approx(found["smoothed"] ** 2 + 4 * 38.329**2)
    assert run(["smooth", *files, "--paths", "3"]) == 2
