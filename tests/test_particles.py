"""The particle filter, against the Kalman filter and the grid. Bounds are multiples of its own standard error."""

from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import zakai as zk
from zakai.laws import Cauchy, Normal, Poisson
from zakai.numerics.resampling import between, systematic
from zakai.transitions import particles as propagation

OU = zk.Model(
    "x",
    drift=lambda x, t, p: -x,
    diffusion=lambda x, t, p: p.s,
    prior=lambda x, t, p: Normal(2, p.wide),
    observations={"y": lambda x, t, p: Normal(x[0], p.r), "z": lambda x, t, p: Normal(2 * x[0] + 1, 0.3)},
    after_row=lambda x, t, p: x + p.dose,
    parameters=dict(s=2**0.5, r=0.5, wide=1),
    data=zk.Layout(inputs=["dose"], series="id"),
)
WELL = zk.Model(
    "x",
    drift=lambda x, t, p: 2 * x * (1 - x**2),
    diffusion=1,
    prior=Normal(0, 0.7),
    observations={"y": lambda x, t, p: Normal(x[0], p.r)},
    parameters={"r": 0.5},
)


def table(y, gap=0.1, **more):
    count = len(y)
    return {"t": gap * np.arange(count), "y": y, "z": [None] * count, "dose": [0] * count, "id": [1] * count} | more


MESSY = table(
    [2.5, None, 1.0, 0.3, 2.2, 0.1],
    t=[0, 0.4, 0.4, 1.5, 0, 3],
    z=[None, 5.0, None, 3.0, None, 1.5],
    dose=[0, 0, 1, 0, 2, 0],
    id=[1, 1, 1, 1, 2, 2],
)


def assert_within_its_error(result, truth):
    assert abs(result.loglik - truth.loglik) < 4 * result.loglik_error
    assert (abs(result.mean - truth.mean) / truth.sd).max() < 4 * result.moment_error
    assert (abs(result.sd - truth.sd) / truth.sd).max() < 4 * result.moment_error


@pytest.mark.parametrize("count", [2, 63, 64, 1000])
def test_resampling_gives_each_parent_its_share_and_keeps_runs_together(count):
    rng = np.random.default_rng(count)
    weights = rng.dirichlet(np.full(count, 0.3)).astype(np.float32)
    parents, ends = systematic(jnp.array(weights), 0.37)
    children = np.bincount(parents, minlength=count)
    assert abs(children - count * weights).max() < 1.001
    np.testing.assert_array_equal(np.diff(ends, prepend=0), children)
    edges = np.sort(np.append(rng.integers(count, size=5), [0, count]))
    below = np.pad(np.cumsum(weights), (1, 0))
    np.testing.assert_allclose(between(jnp.array(weights), jnp.array(edges)), np.diff(below[edges]), atol=1e-5)


@pytest.mark.parametrize("resample", [0, 0.5, 1])
def test_the_standard_error_is_honest_however_often_it_resamples(resample):
    data = table([2.5, 1.5, 1.9, 1.2, 0.6, 1.0])
    truth, options = zk.filter(OU, data).loglik, dict(method="particle", particles=2048, resample=resample)
    found = [zk.filter(OU, data, seed=seed, **options) for seed in range(60)]
    assert 0.7 < np.sqrt(np.mean([((result.loglik - truth) / result.loglik_error) ** 2 for result in found])) < 1.4


@pytest.mark.parametrize("y, fewest", [(5.4, 15), (6.0, 0)])
def test_a_run_that_rests_on_a_few_lineages_is_honest_or_refused(y, fewest):
    # The state hardly moves, and the rows draw it into the prior's tail one by one, so that none of them collapses.
    model, data, ratios = OU.with_parameters(r=1.0), table([y] * 20, gap=1e-5), []
    truth = zk.filter(model, data)
    for seed in range(30):
        with suppress(zk.AccuracyError):
            found = zk.filter(model, data, method="particle", particles=2048, proposal="bootstrap", seed=seed)
            moved = abs((found.mean - truth.mean) / truth.sd).max()
            ratios.append([(found.loglik - truth.loglik) / found.loglik_error, moved / found.moment_error])
    assert len(ratios) >= fewest and np.all(np.square(ratios).sum(0) <= 1.4**2 * len(ratios))


@pytest.mark.parametrize("run", [zk.filter, zk.smooth])
def test_missing_cells_equal_times_doses_and_series(run):
    result, truth = run(OU, MESSY, method="particle", particles=2048, proposal="bootstrap"), run(OU, MESSY)
    assert_within_its_error(result, truth)
    assert abs((result.quantiles(0.9) - truth.quantiles(0.9)) / truth.sd).max() < 0.3


def test_the_error_falls_as_the_root_of_the_particles():
    truth = zk.filter(OU, MESSY)

    def error(count):
        runs = (
            zk.filter(OU, MESSY, method="particle", particles=count, proposal="bootstrap", seed=k) for k in range(20)
        )
        return np.sqrt(np.mean([((result.mean - truth.mean) / truth.sd) ** 2 for result in runs]))

    assert np.log(error(2048) / error(32768)) / np.log(16) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    "values, y",
    [
        ({"r": 1e-6}, [0.3, -0.2, 0.5]),
        ({"wide": 1e6, "r": 0.01}, [123456.5, 111708.0]),
        ({}, [2.3, 1.8, 30.0, 2.1]),
        ({}, [2.0] * 70 + [-500.0, 0.0, 0.0]),
    ],
    ids=["sharp", "wide prior", "outlier", "late outlier"],
)
@pytest.mark.parametrize("run", [zk.filter, zk.smooth])
def test_guided_particles_survive_what_collapses_the_bootstrap(values, y, run):
    model, data = OU.with_parameters(**values), table(y)
    assert_within_its_error(run(model, data, method="particle", particles=2048), run(model, data))
    with pytest.raises(zk.AccuracyError, match="row.*collapsed"):
        run(model, data, method="particle", particles=2048, proposal="bootstrap")


def test_the_smoother_keeps_many_lineages_far_back():
    data = table(np.sin(np.arange(1500) / 7))
    result, truth = zk.smooth(OU, data, method="particle", particles=2048, proposal="bootstrap"), zk.smooth(OU, data)
    assert np.sqrt(np.mean(((result.mean - truth.mean) / truth.sd)[:500] ** 2)) < 0.15
    first = result.paths(60).x[:, 0, 0]
    assert len(np.unique(first)) > 25
    assert abs(first.mean() - truth.mean[0, 0]) < truth.sd[0, 0]


@pytest.mark.slow
def test_a_cloud_that_moves_in_blocks_gives_each_particle_its_own_noise(monkeypatch):
    monkeypatch.setattr(propagation, "CACHED", 96)
    model = zk.Model("x", diffusion=lambda x, t, p: x, prior=1.0, observations={"y": lambda x, t, p: Normal(x[0], 1)})
    law = zk.filter(model, {"t": [0, 0.1], "y": [None, None]}, method="particle", particles=2000, substeps=4).law(1)
    assert len(np.unique(law.nodes)) == 2000
    assert stats.kstest(np.log(law.nodes), stats.norm(-0.05, 0.1**0.5).cdf).pvalue > 1e-3


def test_a_nonlinear_model_with_its_time_steps():
    data = zk.simulate(WELL, until=8, every=0.4).to_frame()
    result = zk.filter(WELL, data, method="particle", tol=0.1)
    assert result.loglik_error <= 0.1
    assert_within_its_error(result, zk.filter(WELL, data, tol=1e-3))


@pytest.mark.slow
@pytest.mark.parametrize("r, y", [(1e-4, [0.9, 1.1, 0.6, -0.2]), (0.5, [1.0, 0.8, 1.1, 7.0, 1.0])])
def test_a_nonlinear_model_with_sharp_data_or_an_outlier(r, y):
    model, data = WELL.with_parameters(r=r), table(y)
    assert_within_its_error(zk.filter(model, data, method="particle"), zk.filter(model, data, tol=1e-3))


def test_auto_takes_particles_beyond_three_states_and_grad_says_why_it_cannot():
    names = tuple("abcd")
    options = dict(drift=lambda x, t, p: -p.k * x, diffusion=1, prior=Normal(0, 1), parameters={"k": 1})
    model = zk.Model(4, observations={names: lambda x, t, p: Poisson(jnp.exp(x))}, **options)
    data = {"t": [0]} | {name: [1] for name in names}
    result = zk.filter(model, data)
    assert result.method == "particle"
    each = Normal(0, 1).expect(lambda x: np.exp(x - np.exp(np.minimum(x, 50))))
    assert abs(result.loglik - 4 * np.log(each)) < 4 * result.loglik_error
    loglik = zk.likelihood(model, data)
    with jax.enable_x64(True), pytest.raises(zk.InputError, match="no useful derivative.*ukf"):
        jax.grad(loglik)({"k": 1.0})


@pytest.mark.parametrize(
    "prior, reading, y",
    [
        (Cauchy(0, 1), lambda x, t, p: Cauchy(x[0], 0.5), [0.5, 60, 61]),
        (Normal(10, 2), lambda x, t, p: Normal(x[0] ** 2, 0.5), [100, 81, 64, 49, 36]),
    ],
    ids=["far tail", "mirror image"],
)
@pytest.mark.slow
def test_a_mode_that_no_particle_follows_is_a_refusal(prior, reading, y):
    model = zk.Model("x", drift=1, diffusion=0.1, prior=prior, observations={"y": reading})
    with pytest.raises(zk.AccuracyError, match="far mode"):
        zk.filter(model, {"t": np.arange(len(y)), "y": y}, method="particle")


def test_mass_where_a_formula_is_undefined_is_named():
    model = zk.Model("x", diffusion=1, prior=Normal(0.5, 1), observations={"y": lambda x, t, p: Poisson(x[0])})
    with pytest.raises(zk.ModelError, match="is negative at x = -"):
        zk.filter(model, {"t": [0], "y": [1]}, method="particle")


@pytest.mark.slow
def test_a_stationary_prior_of_one_state_is_drawn():
    cir = dict(drift=lambda x, t, p: 2 - x, diffusion=lambda x, t, p: jnp.sqrt(x), prior="stationary")
    model = zk.Model({"x": zk.State(min=0)}, observations={"y": lambda x, t, p: Poisson(x[0])}, **cir)
    result = zk.filter(model, {"t": [0], "y": [3]}, method="particle", substeps=1)
    # Gamma(4, 2) becomes Gamma(7, 3), and the count is negative binomial.
    assert abs(result.loglik - np.log(20 * 2**4 / 3**7)) < 4 * result.loglik_error
    assert result.mean[0, 0] == pytest.approx(7 / 3, abs=4 * result.moment_error * 7**0.5 / 3)


@pytest.mark.slow
def test_very_many_particles_take_steps_short_enough_for_their_noise():
    def reading(x, t, p):
        return Normal(jnp.log(x[0]), 0.2)

    growth = dict(drift=lambda x, t, p: 0.1 * x, diffusion=lambda x, t, p: x, prior=1.0)
    model = zk.Model({"x": zk.State(min=0)}, observations={"y": reading}, **growth)
    result = zk.filter(model, {"t": [0, 1, 2], "y": [None, -0.5, 0.4]}, method="particle", particles=1_000_000)
    # The log of the state is a Brownian motion with a drift of -0.4.
    exact = zk.laws.MultiNormal([-0.4, -0.8], [[1.04, 1], [1, 2.04]]).logpdf([-0.5, 0.4])
    assert abs(result.loglik - exact) < 3 * result.loglik_error
