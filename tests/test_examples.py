"""The worked examples, against plain NumPy filters; and what they need of the product."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import nbinom, norm

import zakai as zk
from zakai.extras import _command
from zakai.laws import Bernoulli, Normal
from zakai.solvers.auto import choose
from zakai.solvers.options import Options

EXAMPLES = Path(__file__).parent.parent / "examples"


def example(name):
    return zk.load_model(EXAMPLES / f"{name}.toml"), pd.read_csv(EXAMPLES / f"{name}.csv")


def week(x, beta, rng, h=0.025):
    """Euler steps of the SIR diffusion. The running total is reflected by its Brownian bridge's overshoot."""
    S, ill, new = x[0], x[1], 0 * x[2]
    for _ in range(round(7 / h)):
        caught, cured = beta * S * ill / 1e4 * h, 0.25 * ill * h
        up, down = (rate + np.sqrt(rate) * rng.standard_normal(len(S)) for rate in (caught, cured))
        dip = (np.sqrt(up**2 + 2 * caught * rng.exponential(size=len(S))) - up) / 2
        S, ill, new = S - up, np.maximum(ill + up - down, 0), up + np.maximum(new, dip)
    return np.array([S, ill, new])


def epidemic_loglik(cases, beta, reported, count=5000):
    rng, x, total = np.random.default_rng(0), np.tile([[9980.0], [20], [0]], count), 0
    for seen in cases:
        x = week(x, beta, rng)
        weights = nbinom.pmf(seen, 20, 20 / (20 + reported * x[2]))
        total, x = total + np.log(weights.mean()), x[:, rng.choice(count, count, p=weights / weights.sum())]
    return total


@pytest.mark.usefixtures("unoptimised")
def test_a_running_total_on_its_wall_is_simulated():
    drawn = zk.simulate(example("epidemic")[0], {"day": [7.0]}, paths=400).x[:, 0]
    truth = week(np.tile([[9980.0], [20], [0]], 4000), 0.4, np.random.default_rng(0)).T
    assert (abs(drawn.mean(0) - truth.mean(0)) < 4.5 * truth.std(0) / 400**0.5).all()


def test_auto_takes_particles_where_no_grid_serves_well():
    epidemic, heston = example("epidemic")[0], example("heston")[0]
    assert [choose(epidemic, Options(), exacting).name for exacting in (False, True)] == ["particle", "grid"]
    assert choose(heston, Options()).name == choose(epidemic, Options("grid")).name == "grid"


@pytest.mark.usefixtures("unoptimised")
def test_a_switching_chain_has_the_likelihood_of_its_mixture():
    model = zk.Model(
        ["on", "x"],
        prior=[Bernoulli(0.3), Normal(0, 1)],
        next=[Bernoulli(0.3), Normal(0, 1)],
        observations={"y": lambda x, t, p: Normal(3 * x[0] + x[1], 1)},
    )
    y = np.array([0.5, 3.5])
    found, mixture = zk.filter(model, {"t": [0, 1], "y": y}), 0.7 * Normal(0, 2**0.5).pdf(y)
    assert abs(found.loglik - np.log(mixture + 0.3 * Normal(3, 2**0.5).pdf(y)).sum()) < 4 * found.loglik_error
    with pytest.raises(zk.ModelError, match="Use the method particle"):
        zk.filter(model, {"t": [0, 1], "y": y}, method="grid")


@pytest.mark.usefixtures("unoptimised")
def test_particles_correct_a_fit_that_the_unscented_filter_gets_wrong():
    """Independent states seen through their squares, so that the likelihood is a product of integrals."""
    rng, law = np.random.default_rng(0), lambda x, t, p: Normal(0, p.s)
    y = rng.normal(size=40) ** 2 + 0.5 * rng.normal(size=40)
    observations, data = {"y": lambda x, t, p: Normal(x[0] ** 2, 0.5)}, {"t": np.arange(40), "y": y}
    model = zk.Model("x", parameters={"s": zk.Parameter(1, min=0)}, prior=law, next=law, observations=observations)
    x, s = np.linspace(-5, 5, 1001), np.linspace(0.4, 2, 801)
    loglik = np.log(0.01 * norm.pdf(x, 0, s[:, None]) @ norm.pdf(y, x[:, None] ** 2, 0.5)).sum(1)
    best, se = s[loglik.argmax()], 0.002 / np.sqrt(-np.diff(loglik, 2)[loglik.argmax() - 1])
    rough = zk.fit(model, data, method="ukf")
    found = zk.fit(model, data, method="particle", particles=65536, proposal="bootstrap")
    assert rough.parameters["s"].se < 0.6 * se and rough.loglik < loglik.max() - 5
    assert abs(found.parameters["s"].value - best) < 0.25 * se
    assert found.parameters["s"].se == pytest.approx(se, rel=0.2)
    assert abs(found.loglik - loglik.max()) < 4 * found.loglik_error


def test_a_reading_that_is_also_an_input_cannot_run_ahead():
    observations, data = {"y": lambda x, t, p: Normal(x[0], 1)}, {"t": [0, 1], "y": [0.0, 1]}
    model = zk.Model("x", drift=lambda x, t, p: p.y, prior=0.0, observations=observations, data=zk.Layout(inputs=["y"]))
    for run in (lambda: zk.simulate(model, data), lambda: zk.forecast(model, data, until=5)):
        with pytest.raises(zk.ModelError, match="y is both observed and an input"):
            run()


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        ({}, 'in a clone of zakai, run pip install ".[dask]"'),
        ({"url": "file:///a%20b", "dir_info": {"editable": True}}, 'pip install -e "/a b[dask]"'),
        ({"url": "file:///z.whl", "archive_info": {}}, 'pip install "zakai[dask] @ file:///z.whl"'),
        ({"url": "file:///z", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, '"zakai[dask] @ git+file:///z@1f"'),
    ],
)
def test_an_extra_is_installed_from_where_the_package_came(origin, command):
    assert _command("dask", origin).endswith(command)


@pytest.mark.slow
def test_the_epidemic_is_fitted_by_particles():
    model, data = example("epidemic")
    found = zk.fit(model, data)
    beta, reported = (found.parameters[name] for name in ("beta", "reported"))
    # One standard error along a column of the covariance costs 0.5 on either side. Each run's noise is under 0.1.
    centre, step = np.array([beta.value, reported.value]), found.covariance[0] / beta.se
    top, *sides = (epidemic_loglik(data.cases, *(centre + side * 2 * step)) for side in (0, -1, 1))
    assert found.method == "particle" and abs(found.loglik - top) < 0.4
    assert top - np.mean(sides) == pytest.approx(2, abs=0.5) and abs(np.diff(sides)[0]) < 1.2


@pytest.mark.slow
def test_bearings_are_fitted_by_particles():
    found = zk.fit(*example("bearings"))
    assert abs(found.parameters["error_sd"].value - 0.02) < 3 * found.parameters["error_sd"].se
    # A bootstrap filter of a million particles gives 65.7 ± 0.06 at the true values, and twice the gain is χ² on 1.
    assert -4 * found.loglik_error < found.loglik - 65.7 < 3.3


@pytest.mark.slow
def test_bearings_keep_their_twist_where_the_first_rows_have_no_clear_mode():
    assert zk.smooth(*example("bearings")).loglik_error < 0.02


def heston_filter(returns, count=200_000, steps=8):
    """Particles of the variance alone, by its exact transitions. Given its path, a return is Gaussian."""
    rng, h, total, means = np.random.default_rng(0), 0.004 / steps, 0, []
    v, scale = rng.gamma(0.32 / 0.09, 0.09 / 8, count), 0.09 * -np.expm1(-4 * h) / 16
    for seen in returns:
        start, integral = v, 0
        for _ in range(steps):
            before, v = v, scale * rng.noncentral_chisquare(0.64 / 0.09, v * np.exp(-4 * h) / scale)
            integral += h * (before + v) / 2
        leverage = -0.7 / 0.3 * (v - start - 4 * (0.04 * 0.004 - integral))
        weights = norm.pdf(seen, 0.05 * 0.004 - integral / 2 + leverage, np.sqrt(0.51 * integral + 0.0005**2))
        total, v = total + np.log(weights.mean()), rng.choice(v, count, p=weights / weights.sum())
        means.append(v.mean())
    return total, np.array(means)


@pytest.mark.slow
def test_hestons_model_is_filtered_and_forecast():
    model, data = example("heston")
    found, (loglik, means) = zk.forecast(model, data[:40], until=0.2), heston_filter(data.log_return[:40])
    past = found.history
    # The particles' own errors are about 0.01 in both.
    assert abs(found.loglik - loglik) < found.loglik_error + 0.04 < 0.15
    assert (abs(past.mean[:, 0] - means) / past.sd[:, 0]).max() < past.moment_error + 0.04 < 0.15
    assert found.mean[:, 0] == pytest.approx(0.04 + (past.mean[-1, 0] - 0.04) * np.exp(4 * (0.16 - found.times)), 1e-3)
