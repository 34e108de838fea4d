"""Fits from values of the wrong scale, where the likelihood is flat, against maxima found without zakai."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import zakai as zk
from zakai import Parameter
from zakai.laws import Normal

pytestmark = pytest.mark.usefixtures("unoptimised")

SECONDS, YEARS = 60.0 * np.arange(100), 1940.0 + np.arange(80)
POSITIVE = Parameter(1, min=0)


def covariance(k, s, r):
    return s**2 / (2 * k) * np.exp(-k * abs(SECONDS - SECONDS[:, None])) + r**2 * np.eye(len(SECONDS))


OBSERVED = 20 + np.linalg.cholesky(covariance(0.002, 0.16, 1)) @ np.random.default_rng(0).normal(size=len(SECONDS))
REVERTING = zk.Model(
    "x",
    parameters={"k": POSITIVE, "mu": 0, "s": POSITIVE, "r": POSITIVE},
    drift=lambda x, t, p: -p.k * (x - p.mu),
    diffusion=lambda x, t, p: p.s,
    prior="stationary",
    observations={"y": lambda x, t, p: Normal(x[0], p.r)},
)


@pytest.fixture(scope="module")
def greatest():
    def cost(u):
        return -stats.multivariate_normal.logpdf(OBSERVED - u[0], cov=covariance(*np.exp(u[1:])))

    return -optimize.minimize(cost, [20, *np.log([0.002, 0.16, 1])]).fun


@pytest.mark.parametrize(
    "start, method",
    [
        ({}, "auto"),
        ({"k": 1e6, "s": 1e-6}, "auto"),
        ({"k": 1e-12, "r": 1e6}, "auto"),
        ({}, "ukf"),
        pytest.param({}, "grid", marks=pytest.mark.slow),
        pytest.param({"mu": 20, "s": 3, "r": 2}, "grid", marks=pytest.mark.slow),
        pytest.param({}, "particle", marks=pytest.mark.slow),
    ],
)
def test_a_rate_in_the_wrong_unit_of_time(start, method, greatest):
    fit = zk.fit(REVERTING.with_parameters(**start), {"t": SECONDS, "y": OBSERVED}, method=method)
    assert {estimate.status for estimate in fit.parameters.values()} == {"estimated"}
    assert fit.loglik == pytest.approx(greatest, abs=max(4 * (fit.loglik_error or 0), 1e-4))
    assert len(fit.starts) == 1 and fit.starts[0] == pytest.approx(greatest, abs=1e-2)


CURVES = {
    "saturated": (lambda t, a, b, c: a * jax.nn.sigmoid(b * (t - c)), (5, 0.2, 1975), (1, 1, 1e6)),
    "half-saturation": (lambda t, a, b, c: a + b * (t - 1940) / (jnp.abs(c) + t - 1940), (1, 10, 20), (0, 1, 2e7)),
    "distant peak": (lambda t, a, b, c: a * jnp.exp(-(((t - c) / b) ** 2)), (3, 6, 1990), (1, 1, 0)),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_that_the_starting_values_make_flat(name):
    curve, true, start = CURVES[name]

    def values(t, *parameters):
        with jax.enable_x64(True):
            return np.asarray(curve(t, *parameters))

    y = values(YEARS, *true) + np.random.default_rng(1).normal(0, 0.4, len(YEARS))
    left = y - values(YEARS, *optimize.curve_fit(values, YEARS, y, true)[0])
    law = {"y": lambda x, t, p: Normal(curve(t, p.a, p.b, p.c), p.s)}
    model = zk.Model("x", parameters={**dict(zip("abc", start, strict=True)), "s": POSITIVE}, prior=0, observations=law)
    fit = zk.fit(model, {"t": YEARS, "y": y})
    assert fit.loglik == pytest.approx(stats.norm.logpdf(left, 0, np.sqrt(np.mean(left**2))).sum(), abs=1e-4)
    assert {estimate.status for estimate in fit.parameters.values()} == {"estimated"}


@pytest.mark.slow
def test_what_is_not_identified_is_still_told_so_at_the_true_maximum(greatest):
    model = zk.Model(
        "x",
        parameters={"k": POSITIVE, "mu": 0, "s": POSITIVE, "r": POSITIVE, "gain": POSITIVE},
        drift=lambda x, t, p: -p.k * x,
        diffusion=lambda x, t, p: p.s,
        prior="stationary",
        observations={"y": lambda x, t, p: Normal(p.mu + p.gain * x[0], p.r)},
    )
    fit = zk.fit(model, {"t": SECONDS, "y": OBSERVED})
    assert [name for name, found in fit.parameters.items() if found.status == "not identified"] == ["s", "gain"]
    assert fit.loglik == pytest.approx(greatest, abs=1e-4)
