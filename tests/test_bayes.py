"""Posteriors against quadrature. Monte Carlo bounds are four standard errors."""

import runpy
from functools import partial
from pathlib import Path

import arviz
import jax
import numpy as np
import pytest
from scipy import stats

import zakai as zk
from zakai.estimation import bayes
from zakai.estimation.plan_set import PlanSet
from zakai.laws import LogNormal, Normal, Poisson

DATA = {"t": [0, 1, 2, 3], "y": [0.3, -0.4, 1.1, 0.2]}


def walk(prior):
    return zk.Model(
        "x",
        parameters={"r": zk.Parameter(0.5, min=0, prior=prior)},
        diffusion=0.5,
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Normal(x[0], p.r)},
    )


@pytest.mark.slow
def test_a_plan_that_is_too_narrow_is_widened_until_the_posterior_is_whole(monkeypatch, tmp_path):
    """Only the mode is planned for at first, and the tails of r need a finer grid and a wider one."""
    cover, sample, runs = PlanSet.cover, bayes._sample, []
    monkeypatch.setattr(PlanSet, "cover", lambda plans, a, b, floor: cover(plans, a, b if runs else a, floor))
    monkeypatch.setattr(bayes, "_sample", lambda *args: runs.append(1) or sample(*args))
    fit = zk.fit(walk(LogNormal(-1, 0.7)), DATA, method="grid", tol=1e-7, bayes=True, draws=500, warmup=150, chains=2)

    logs, t = np.linspace(-6, 4, 401), np.arange(4)
    covs = [1 + 0.25 * np.minimum.outer(t, t) + np.exp(2 * log) * np.eye(4) for log in logs]
    weights = stats.norm.pdf(logs, -1, 0.7) * [stats.multivariate_normal.pdf(DATA["y"], cov=cov) for cov in covs]
    mean, square = (np.average(np.exp(k * logs), weights=weights) for k in (1, 2))
    r = fit.parameters["r"]
    assert len(runs) > 1 and fit.plans > 1 and fit.divergences == 0
    assert abs(r.value - mean) < 4 * r.se / r.ess**0.5
    assert abs(np.mean(fit.draws["r"] ** 2) - square) < 4 * np.std(fit.draws["r"] ** 2) / r.ess**0.5
    assert fit.to_dict()["r_hat"] < 1.05

    fit.save(tmp_path / "draws.nc")
    np.testing.assert_array_equal(arviz.from_netcdf(tmp_path / "draws.nc").posterior["r"], fit.draws["r"])


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (None, "needs a prior"),
        (Poisson(1), "discrete"),
        (Normal(0, -1), "not positive"),
        (zk.laws.Uniform(1, 2), "outside"),
    ],
)
def test_priors_that_cannot_be_used(prior, message):
    with pytest.raises(zk.ModelError, match=f"parameters.r: .*{message}"):
        zk.fit(walk(prior), DATA, bayes=True)


def test_a_callback_outlives_differentiation_and_loops():
    """The sampler hears of proposals that left the plan in this way, and JAX does not promise it."""
    heard = []

    def potential(z):
        jax.lax.cond(z > 1, partial(jax.debug.callback, heard.append), lambda _: None, jax.lax.stop_gradient(z))
        return z

    jax.jit(lambda z: jax.lax.while_loop(lambda z: z < 4, lambda z: z + jax.grad(potential)(z), z))(0.0)
    jax.effects_barrier()
    assert sorted(map(float, heard)) == [2, 3]


def test_random_effects_in_a_numpyro_model():
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples/random_effects.py"))
    means = np.linspace(1, 5, example["SUBJECTS"])
    with jax.enable_x64(True):
        draws = jax.device_get(example["sample"](example["study"](means)).get_samples())
    assert (abs(draws["means"].mean(0) - means) < 4 * draws["means"].std(0)).all()
    assert draws["means"].std(0).max() < 0.2
