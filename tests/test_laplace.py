"""Laplace's approximation is exact for linear Gaussian models, and otherwise what dense algebra on the path gives."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import zakai as zk
from zakai.laws import Normal, Poisson
from zakai.solvers.laplace.path import Path

pytestmark = pytest.mark.usefixtures("unoptimised")

COUNTS = zk.Model(
    1,
    parameters={"a": zk.Parameter(0.8, min=-1, max=1)},
    next=lambda x, t, p: Normal(p.a * x[0], 0.5),
    prior=Normal(0, 1),
    observations={"y": lambda x, t, p: Poisson(3 * jnp.exp(x[0]))},
)
Y = np.array([4, 9, 6, 0, 1, 2, 0, 3, 11, 14, 7, 5, 2, 1, 3, 2.0])


def table(y):
    return {"t": np.arange(len(y)), "y": y}


def dense_laplace(y, a=0.8):
    """The log-likelihood, the mode and the sds, by Newton's method on the whole path of COUNTS."""
    noise = (np.eye(len(y)) - a * np.eye(len(y), k=-1)) / np.append(1, np.full(len(y) - 1, 0.5))[:, None]
    x = np.zeros(len(y))
    for _ in range(30):
        hessian = noise.T @ noise + np.diag(3 * np.exp(x))
        x += np.linalg.solve(hessian, y - 3 * np.exp(x) - noise.T @ noise @ x)
    log_joint = stats.poisson.logpmf(y, 3 * np.exp(x)).sum() - ((noise @ x) ** 2).sum() / 2
    loglik = log_joint + np.linalg.slogdet(noise)[1] - np.linalg.slogdet(hessian)[1] / 2
    return loglik, x, np.sqrt(np.diag(np.linalg.inv(hessian)))


@pytest.mark.parametrize("job", [zk.filter, zk.smooth])
def test_it_is_the_kalman_filter_with_a_known_start_a_total_that_restarts_and_series(job):
    model = zk.Model(
        2,
        drift=lambda x, t, p: jnp.array([1 - 0.7 * x[0], x[0]]),
        diffusion=lambda x, t, p: jnp.array([[0.6], [0]]),
        prior=[2.0, 0.0],
        after_row=lambda x, t, p: x.at[1].set(0),
        observations={"y": lambda x, t, p: Normal(x[1], 0.2)},
        data=zk.Layout(series="unit", start=0),
    )
    t, y = [0.5, 0.7, 2, 2.4, 3, 1, 1.5, 4], [1.1, 0.2, np.nan, 0.9, 0.4, 1.5, 1.0, 3.1]
    data = pd.DataFrame({"t": t, "y": y, "unit": [*"aaaaabbb"]})
    found, truth = job(model, data, method="laplace"), job(model, data, method="kalman")
    for name in ("row_loglik", "mean", "sd"):
        assert getattr(found, name) == pytest.approx(getattr(truth, name), abs=1e-8)


def test_the_smoother_and_its_paths_are_the_gaussian_at_the_mode():
    found, (loglik, mode, sd) = zk.smooth(COUNTS, table(Y), method="laplace"), dense_laplace(Y)
    assert found.loglik == pytest.approx(loglik, abs=1e-6) and found.loglik_error is None
    assert found.mean[:, 0] == pytest.approx(mode, abs=1e-6) and found.sd[:, 0] == pytest.approx(sd, abs=1e-6)
    paths = found.paths(4000).x[..., 0]
    assert abs((paths.mean(0) - mode) / sd).max() < 0.07 and abs(paths.std(0) / sd - 1).max() < 0.05


def test_the_filter_at_a_row_is_the_end_of_the_path_up_to_it():
    found = zk.filter(COUNTS, table(Y), method="laplace")
    mode, sd = np.array([[part[-1] for part in dense_laplace(Y[: row + 1])[1:]] for row in range(len(Y))]).T
    assert abs((found.mean[:, 0] - mode) / sd).max() < 0.03 and abs(found.sd[:, 0] / sd - 1).max() < 0.03


def test_a_fit_finds_the_maximum_of_laplaces_value():
    best = optimize.minimize_scalar(lambda a: -dense_laplace(Y, a)[0], bounds=(-1, 1))
    found = zk.fit(COUNTS, table(Y), method="laplace")
    assert found.parameters["a"].value == pytest.approx(best.x, abs=2e-3)
    assert found.loglik == pytest.approx(-best.fun, abs=1e-4)


def test_the_work_is_linear_in_the_rows(monkeypatch):
    stages, climb = [], Path.climb

    def counted(path, window, *args, **kwargs):
        stages[-1] += window.high - window.low
        return climb(path, window, *args, **kwargs)

    monkeypatch.setattr(Path, "climb", counted)
    for repeats in (4, 16):
        stages.append(0)
        zk.filter(COUNTS, table(np.tile(Y, repeats)), method="laplace")
    assert stages[1] < 5 * stages[0]


def test_a_noiseless_ode_is_followed_to_tol():
    model = zk.Model(
        1,
        drift=lambda x, t, p: x * (1 - x),
        prior=0.05,
        observations={"y": lambda x, t, p: Normal(x[0], 0.01)},
        data=zk.Layout(start=0),
    )
    t, y = np.array([1.0, 3, 4, 8]), np.array([0.13, 0.5, 0.75, 1.0])
    truth = stats.norm.logpdf(y, 1 / (1 + 19 * np.exp(-t)), 0.01).sum()
    assert zk.filter(model, {"t": t, "y": y}, method="laplace", tol=1e-4).loglik == pytest.approx(truth, abs=1e-4)


def test_a_row_that_no_path_gives_is_named():
    with pytest.raises(zk.ZakaiError, match="row 3"):
        zk.filter(COUNTS, table([1, 2, -1, 3]), method="laplace")
