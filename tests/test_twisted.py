"""The twisted particle filter, on independent states in a turned frame, whose laws follow from sums over nodes."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from dense import double_well, forward_backward
from scipy import stats

import zakai as zk
from zakai.laws import MultiNormal, Normal, Poisson, StudentT
from zakai.solvers.particle.twisted import TwistedFilter

NODES = np.linspace(-7, 7, 1401)
STEP = stats.norm.pdf(NODES, 0.9 * NODES[:, None], 0.4) * (NODES[1] - NODES[0])
ROWS = 20

SENSORS = {
    "counts": (lambda u: Poisson(30 * jnp.exp(u)), lambda y, u: stats.poisson.pmf(y, 30 * np.exp(u))),
    "heavy": (lambda u: StudentT(3, u, 0.15), lambda y, u: stats.t.pdf(y, 3, u, 0.15)),
    "square": (lambda u: Normal(u**2 + u / 10, 0.3), lambda y, u: stats.norm.pdf(y, u**2 + u / 10, 0.3)),
}


def exact(nodes, step, likelihoods):
    """For one state with a standard normal prior: the log-likelihood, and the filtered and smoothed masses."""
    predicted, smoothed = forward_backward(stats.norm.pdf(nodes), step, likelihoods)
    evidence = (predicted * likelihoods).sum(1)
    return np.log(evidence).sum(), predicted * likelihoods / evidence[:, None], smoothed


def moments(nodes, masses, turn):
    """The means and sds (rows, states) in the turned frame, from masses (states, rows, nodes)."""
    mean = (masses @ nodes).T
    return mean @ turn, np.sqrt(((masses @ nodes**2).T - mean**2) @ turn**2)


@cache
def chains(sensor, dim):
    """The model, its data, the log-likelihood, and the moments that each job should give."""
    law, density = SENSORS[sensor]
    turn, columns = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, dim)))[0], tuple("abcdef"[:dim])
    model = zk.Model(
        dim,
        parameters={"a": 0.9},
        next=lambda x, t, p: MultiNormal(p.a * x, 0.16 * np.eye(dim)),
        prior=[Normal(0, 1)] * dim,
        observations={columns: lambda x, t, p: law(turn @ x)},
    )
    y = zk.simulate(model, {"t": np.arange(ROWS)}).y[0].T
    loglik, filtered, smoothed = zip(*(exact(NODES, STEP, density(own[:, None], NODES)) for own in y), strict=True)
    truth = {zk.filter: moments(NODES, np.array(filtered), turn), zk.smooth: moments(NODES, np.array(smoothed), turn)}
    return model, {"t": np.arange(ROWS), **dict(zip(columns, y, strict=True))}, sum(loglik), truth


def twisted(result):
    return isinstance(result.laws.run.kernel, TwistedFilter)


def assert_right(found, loglik, mean, sd):
    assert abs(found.loglik - loglik) < 4 * found.loglik_error
    assert (np.maximum(abs(found.mean - mean), abs(found.sd - sd)) / sd).max() < 4 * found.moment_error


@pytest.mark.parametrize("job", [zk.filter, zk.smooth])
def test_six_sharply_read_states_are_right_by_default(job):
    model, data, loglik, truth = chains("counts", 6)
    found = job(model, data)
    assert twisted(found) and found.loglik_error < 0.02 and found.moment_error < 0.05
    assert_right(found, loglik, *truth[job])
    assert found.row_loglik.sum() == pytest.approx(found.loglik)
    assert found.law(7).mean == pytest.approx(found.mean[7])
    if job is zk.smooth:
        mean, sd = truth[job]
        assert abs((found.paths(1000).x.mean(0) - mean) / sd).max() < 0.16


@pytest.mark.slow
def test_too_few_particles_to_show_their_error_are_not_twisted():
    model, data, *_ = chains("heavy", 2)
    first = {name: column[:1] for name, column in data.items()}
    assert not twisted(zk.filter(model, first, method="particle", proposal="twisted", particles=255))


@pytest.mark.slow
def test_the_standard_error_is_honest():
    model, data, loglik, _ = chains("counts", 6)
    found = [zk.filter(model, data, particles=256, seed=seed) for seed in range(60)]
    assert all(map(twisted, found))
    assert 0.7 < np.sqrt(np.mean([((own.loglik - loglik) / own.loglik_error) ** 2 for own in found])) < 1.4


@pytest.mark.slow
def test_a_likelihood_finds_the_twist_again_at_other_values():
    model, data, *_ = chains("counts", 6)
    loglik, y = zk.likelihood(model, data), np.array([data[column] for column in "abcdef"])
    step = stats.norm.pdf(NODES, 0.6 * NODES[:, None], 0.4) * (NODES[1] - NODES[0])
    truth = sum(exact(NODES, step, SENSORS["counts"][1](own[:, None], NODES))[0] for own in y)
    assert abs(loglik({"a": 0.6}) - truth) < 4 * loglik.error and loglik.error < 0.05


@pytest.mark.parametrize("sensor", ["square", pytest.param("heavy", marks=pytest.mark.slow)])
def test_mass_that_the_gaussian_misses_is_still_found(sensor):
    model, data, loglik, truth = chains(sensor, 2)
    found = zk.filter(model, data, method="particle", proposal="twisted", particles=8192)
    assert twisted(found) and found.loglik_error < 0.25
    assert_right(found, loglik, *truth[zk.filter])


@pytest.mark.slow
def test_three_wells_take_particles_unless_tol_is_beyond_them():
    model = zk.Model(
        3,
        drift=lambda x, t, p: 4 * x * (1 - x**2),
        diffusion=1,
        prior=[Normal(0.8, 0.3)] * 3,
        observations={("a", "b", "c"): lambda x, t, p: Normal(x, jnp.full(3, 0.2))},
    )
    t, (nodes, step) = 0.1 * np.arange(ROWS), double_well(0.1)
    y = zk.simulate(model, {"t": t}).y[0].T
    likelihoods = stats.norm.pdf(y[..., None], nodes, 0.2)
    likelihoods[:, 0] *= (
        stats.norm.pdf(nodes, 0.8, 0.3) / stats.norm.pdf(nodes) * np.ptp(stats.norm.cdf(nodes[[0, -1]]))
    )
    loglik, filtered, _ = zip(*(exact(nodes, step, own) for own in likelihoods), strict=True)
    data = {"t": t, **dict(zip("abc", y, strict=True))}
    found = zk.filter(model, data)
    assert found.method == "particle" and twisted(found) and found.loglik_error < 0.05
    assert_right(found, sum(loglik), *moments(nodes, np.array(filtered), np.eye(3)))
    assert zk.filter(model, {name: column[:3] for name, column in data.items()}, tol=0.01).method == "grid"


@pytest.mark.slow
def test_check_measures_laplaces_approximation_by_the_twisted_filter():
    model, data, loglik, truth = chains("counts", 6)
    found, own = zk.check(model, data, method="laplace"), zk.filter(model, data, method="laplace")
    assert found.optimal_loglik == pytest.approx(loglik, abs=0.05)
    assert found.mean_error == pytest.approx(
        np.sqrt(np.mean(((truth[zk.filter][0] - own.mean) / own.sd) ** 2)), abs=0.02
    )
