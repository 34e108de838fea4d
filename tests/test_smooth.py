"""Smoothed laws and paths against a dense joint Gaussian, dense chains, and Kalman against each grid."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from dense import double_well, forward_backward, joint_gaussian, linear_model
from generated import named, vector
from scipy import stats

import zakai as zk
from zakai.core import checkpointing, run
from zakai.laws import Binomial, MultiNormal, Normal, Poisson
from zakai.solvers.grid.point_mass.kernel import PointMassFilter
from zakai.solvers.grid.spectral.kernel import SpectralElementFilter

NAN = np.nan
T = np.array([0, 0.5, 0.5, 1.25, 2, 4, 4.5, 6])
Y = np.array([[NAN, NAN], [1, 0.2], [1.4, NAN], [NAN, -1], [0.3, 0.1], [-2, 1], [NAN, NAN], [0.5, 0.7]])
R = [[0.5, 0.2], [0.2, 0.4]]
LINEAR = {
    "noise in one state": dict(F=[[0, 1], [-2, -0.3]], C=[[0], [1]], m=[0, 1], P=[[1, 0.3], [0.3, 2]]),
    "known start": dict(F=[[0, 1], [0, 0]], C=[[0], [1]], m=[1, -1], P=np.zeros((2, 2))),
    "vague prior": dict(F=[[0, 1], [0, 0]], C=[[0], [0.1]], m=[0, 0], P=1e20 * np.eye(2)),
    # The variance falls to 1e-100 around a mean of 3, which a gain of Rauch, Tung and Striebel cannot undo.
    "no noise": dict(F=[[-20, 0], [1, -0.1]], u=[60, 0], C=[[0], [0]], m=[0, 0], P=np.eye(2)),
    "round": dict(F=-np.eye(2), C=np.eye(2), m=[0, 0], P=np.eye(2), R=np.eye(2)),
}


@cache
def linear(name):
    return linear_model(**dict(H=np.eye(2), R=R) | LINEAR[name])


def columns(t, y):
    return {"t": t, **{f"y{i}": column for i, column in enumerate(y.T)}}


def require_moments(result, mean, sd, tol):
    assert (abs(result.mean - mean) <= tol * sd + 1e-12 * abs(mean)).all()
    assert (abs(result.sd - sd) <= tol * sd + 1e-12 * abs(mean)).all()


def require_sample(x, mean, cov):
    """Every mean and covariance of the paths is within 4.5 standard errors."""
    x, var = x.reshape(len(x), -1) - mean.ravel(), np.diag(cov)
    assert (abs(x.mean(0)) <= 4.5 * np.sqrt(var / len(x)) + 1e-12).all()
    assert (abs(x.T @ x / len(x) - cov) <= 4.5 * np.sqrt((np.outer(var, var) + cov**2) / len(x)) + 1e-12).all()


@pytest.mark.parametrize("name", list(LINEAR)[:4])
@pytest.mark.usefixtures("unoptimised")
def test_kalman_laws_and_paths_are_those_of_the_joint_gaussian(name):
    model, p = linear(name)
    mean, cov = joint_gaussian(p, T, Y)
    result = zk.smooth(model, columns(T, Y))
    require_moments(result, mean, np.sqrt(np.diag(cov)).reshape(mean.shape), 1e-9)
    require_sample(result.paths(4000, seed=1).x, mean, cov)


def matrix(p, name):
    return vector(p, name, 4).reshape(2, 2)


PLANE = zk.Model(
    2,
    parameters=named(m=np.zeros(2), **dict.fromkeys("FCPR", np.eye(2))),
    drift=lambda x, t, p: matrix(p, "F") @ x,
    diffusion=lambda x, t, p: matrix(p, "C"),
    prior=lambda x, t, p: MultiNormal(vector(p, "m", 2), matrix(p, "P")),
    observations={("y0", "y1"): lambda x, t, p: MultiNormal(x, matrix(p, "R"))},
)


@pytest.mark.parametrize("name", ["noise in one state", "round"])
def test_the_lattice_agrees_in_two_states(name):
    """A round law has no axes of its own, so the backward pass must use those that the forward pass chose."""
    p = linear(name)[1]
    C = np.pad(p["C"], ((0, 0), (0, 2 - p["C"].shape[1])))
    model = PLANE.with_parameters(**named(C=C, **{key: p[key] for key in "mFPR"}))
    mean, cov = joint_gaussian(p, T, Y)
    result = zk.smooth(model, columns(T, Y), method="grid", tol=1e-3)
    assert isinstance(result.laws.run.kernel, PointMassFilter)
    sd = np.sqrt(np.diag(cov)).reshape(mean.shape)
    require_moments(result, mean, sd, 1e-3)
    assert (abs(result.quantiles(0.95) - stats.norm.ppf(0.95, mean, sd)) < 0.01 * sd).all()
    require_sample(result.paths(1000).x, mean, cov)


@cache
def dosed():
    return zk.Model(
        ["x"],
        drift=lambda x, t, p: -x,
        diffusion=1.0,
        prior=Normal(0, 2),
        after_row=lambda x, t, p: x / 2 + p.dose,
        observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
        data=zk.Layout(inputs=["dose"], series="who", start=-1),
    )


DOSES = {"t": [0, 1, 2, 0, 2], "who": list("aaabb"), "dose": [1, 0, 3, 2, 0], "y": [0.3, 1, NAN, -1, 0.5]}


@pytest.mark.parametrize("method", ["kalman", "grid"])
def test_inserted_times_take_no_dose_and_series_stay_apart(method):
    result = zk.smooth(dosed(), DOSES, at=[-0.5, 0.25, 1], method=method, tol=1e-6)
    assert result.times.tolist() == [-0.5, 0, 0.25, 1, 2, -0.5, 0, 0.25, 1, 2]
    assert result.inserted.tolist() == [1, 0, 1, 0, 0, 1, 0, 1, 1, 0]
    assert result.loglik == pytest.approx(zk.filter(dosed(), DOSES, method="kalman").loglik, abs=1e-6)

    # Series b, as a linear map of the prior and the five increments.
    lines, means, line, mean = [], [], 2 * np.eye(6)[0], 0.0
    for k, gap in enumerate([0.5, 0.5, 0.25, 0.75, 1], 1):
        line, mean = np.exp(-gap) * line + np.sqrt(-np.expm1(-2 * gap) / 2) * np.eye(6)[k], np.exp(-gap) * mean
        lines, means = [*lines, line], [*means, mean]
        line, mean = (line / 2, mean / 2 + 2) if k == 2 else (line, mean)
    cov, mean, seen = np.array(lines) @ np.transpose(lines), np.array(means), [1, 4]
    gain = cov[:, seen] @ np.linalg.inv(cov[seen][:, seen] + 0.25 * np.eye(2))
    mean, cov = mean + gain @ ([-1, 0.5] - mean[seen]), cov - gain @ cov[seen]
    np.testing.assert_allclose(result.mean[5:, 0], mean, atol=3e-7)
    np.testing.assert_allclose(result.sd[5:, 0], np.sqrt(np.diag(cov)), rtol=1e-6)
    require_sample(result.paths(1000).x[:, 5:], mean, cov)


@cache
def well():
    return zk.Model(
        ["x"],
        drift=lambda x, t, p: 4 * x * (1 - x**2),
        diffusion=1.0,
        prior=Normal(0, 0.4),
        observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
    )


@pytest.mark.slow
def test_the_double_well_and_its_paths():
    y = np.array([1, 0.8, NAN, NAN, NAN, -1.2, -0.7, 0.1, NAN, 1.1])
    x, step = double_well(0.25)
    likelihoods = np.nan_to_num(stats.norm.pdf(y[:, None], x, 0.5), nan=1)
    predicted, masses = forward_backward(stats.norm.pdf(x, 0, 0.4) * (abs(x) < 2.3), step, likelihoods)
    mean = masses @ x
    result = zk.smooth(well(), {"t": np.arange(10) / 4, "y": y}, tol=1e-6)
    assert isinstance(result.laws.run.kernel, SpectralElementFilter)
    require_moments(result, mean[:, None], np.sqrt(masses @ x**2 - mean**2)[:, None], 1e-6)

    # The chance of crossing between two rows belongs to the path, not to either row's law.
    pair = (predicted[3] * likelihoods[3])[:, None] * step * masses[4] / np.maximum(predicted[4], 1e-300)
    chance, paths = pair[x > 0][:, x < 0].sum() / pair.sum(), result.paths(2000).x[..., 0]
    assert abs(((paths[:, 3] > 0) & (paths[:, 4] < 0)).mean() - chance) < 4 * np.sqrt(chance / 2000)
    assert (abs(paths.mean(0) - mean) < 4 * result.sd[:, 0] / np.sqrt(2000)).all()


@cache
def walk():
    return zk.Model(
        ["x"],
        diffusion=1.0,
        prior=Normal(0, 0.5),
        observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
    )


def test_paths_bridge_a_rare_move_by_cutting_its_gap():
    data = {"t": [0, 1, 2], "y": [0, 6, 6]}
    exact, paths = zk.smooth(walk(), data), zk.smooth(walk(), data, method="grid", tol=1e-3).paths(100).x
    assert paths.shape == (100, 3, 1)
    assert (abs(paths.mean(0) - exact.mean) < 0.4 * exact.sd).all()


def test_a_chain_of_counts():
    chain = zk.Model(
        {"n": zk.State(min=0, max=12)},
        next=lambda x, t, p: Binomial(12, 0.1 + x[0] / 15),
        prior=Binomial(12, 0.3),
        observations={"y": lambda x, t, p: Poisson(0.5 + x[0])},
    )
    y, n = np.array([2, NAN, 9, 11, NAN, 1]), np.arange(13)
    step = stats.binom.pmf(n, 12, 0.1 + n[:, None] / 15)
    likelihoods = np.nan_to_num(stats.poisson.pmf(y[:, None], 0.5 + n), nan=1)
    masses = forward_backward(stats.binom.pmf(n, 12, 0.3), step, likelihoods)[1]
    result = zk.smooth(chain, {"t": range(6), "y": y})
    np.testing.assert_allclose([result.law(row).pdf(n) for row in range(6)], masses, atol=1e-12)
    assert (abs(result.paths(1000).x.mean(0) - result.mean) < 4 * result.sd / np.sqrt(1000)).all()
    with pytest.raises(zk.InputError, match="no state between rows"):
        zk.smooth(chain, {"t": range(6), "y": y}, every=0.5)


@pytest.mark.parametrize("method", ["kalman", "grid"])
@pytest.mark.usefixtures("unoptimised")
def test_little_memory_changes_nothing(method, monkeypatch):
    t = np.arange(200) / 10
    data, model = {"t": t, "y": np.sin(t)}, walk()
    roomy = zk.smooth(model, data, method="kalman")
    for module in (checkpointing, run):
        monkeypatch.setattr(module, "MEMORY", 2000)
    tight = zk.smooth(model, data, method=method, tol=1e-6)
    require_moments(tight, roomy.mean, roomy.sd, 1e-6)
    np.testing.assert_allclose(tight.quantiles(0.9), roomy.quantiles(0.9), atol=1e-4)
    for row in (3, 20, 199, 0):
        assert tight.law(row).mean == pytest.approx(roomy.mean[row, 0], abs=1e-6)


def test_reversal_repeats_each_stage_only_a_few_times(monkeypatch):
    monkeypatch.setattr(checkpointing, "MEMORY", 1)
    calls = []

    def advance(state, stage):
        calls.append(stage)
        return state + 1, int(state)

    assert list(checkpointing.backwards(advance, jnp.zeros(()), range(100), 2)) == list(range(100))[::-1]
    assert np.bincount(calls).max() == 3


def test_dates_and_the_table():
    dated = zk.Model(
        ["x"],
        diffusion=1.0,
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Normal(x[0], 1)},
        data=zk.Layout(unit="day"),
    )
    data = {"day": ["2024-01-01", "2024-01-03", "2024-01-04"], "y": [0, 2, 1]}
    frame = zk.smooth(dated, data, at="2024-01-03 12:00", every=1).to_frame()
    plain = zk.smooth(dated, {"day": [0, 1, 2, 2.5, 3], "y": [0, NAN, 2, NAN, 1]})
    np.testing.assert_allclose(frame["x_mean"], plain.mean[:, 0], rtol=1e-14)
    assert frame["inserted"].tolist() == [0, 1, 0, 1, 0] and set(frame["kind"]) == {"smoothed"}


@pytest.mark.parametrize(
    ("options", "words"),
    [({"at": 9}, "outside the data"), ({"at": "noon"}, "finite number"), ({"every": 0}, "must be positive")],
)
def test_bad_times_are_refused(options, words):
    with pytest.raises(zk.InputError, match=words):
        zk.smooth(walk(), {"t": [0, 1], "y": [0, 1]}, **options)


def test_an_impossible_row_is_named():
    boxed = zk.Model(
        {"n": zk.State(min=0, max=3)},
        next=lambda x, t, p: Binomial(x[0], 0.5),
        prior=Binomial(3, 0.5),
        observations={"y": lambda x, t, p: Binomial(x[0], 1.0)},
    )
    with pytest.raises(zk.AccuracyError, match="row 3: this row is impossible"):
        zk.smooth(boxed, {"t": range(4), "y": [2, 1, 3, 0]})
