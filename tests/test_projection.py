"""The projection filter, against the grid, laws that its family holds exactly, and its own equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import zakai as zk
from zakai.laws import Gamma, Mixture, Normal, Parametric, Poisson, Statistics, StudentT

WELL = zk.Model(
    "x",
    parameters={"a": 4.0, "b": zk.Parameter(4.0, fixed=True), "sd": zk.Parameter(0.5, fixed=True)},
    drift=lambda x, t, p: x * (p.a - p.b * x**2),
    diffusion=1.0,
    prior=Normal(0.5, 0.5),
    observations={"y": lambda x, t, p: Normal(x, p.sd)},
)


def readings(rows=60):
    """A path that changes wells."""
    t, noise = np.arange(rows) / 10, np.random.default_rng(0).normal(size=rows)
    return {"t": t, "y": np.where(np.arange(rows) % 7 == 3, np.nan, np.tanh(4 * np.cos(t)) + noise / 2)}


def error(result, truth):
    return np.sqrt(np.mean(((result.mean - truth.mean) / truth.sd) ** 2))


@pytest.mark.parametrize(("degree", "most"), [(4, 0.03), pytest.param(8, 0.003, marks=pytest.mark.slow)])
def test_the_mean_is_near_the_optimal_filters(degree, most):
    truth = zk.filter(WELL, readings(), method="grid", tol=1e-3)
    found = zk.filter(WELL, readings(), method="projection", degree=degree)
    assert error(found, truth) < most and abs(found.loglik - truth.loglik) < 5 * most
    with jax.enable_x64(True):
        fitted = found.laws.run.infos(WELL.values, True).diagnostics["degree"]
    assert (fitted == degree).all() and found.loglik_error is None


def test_the_bound_covers_the_distance_that_a_gap_adds():
    data = {"t": [0, 0.1], "y": [np.nan, np.nan]}
    found, x = zk.filter(WELL, data, method="projection"), np.linspace(-3, 3, 2001)
    true = zk.filter(WELL, data, method="grid", tol=1e-3).law(1).pdf(x)
    distance = np.trapezoid((np.sqrt(true) - np.sqrt(found.law(1).pdf(x))) ** 2, x) ** 0.5
    bound = found.diagnostics["hellinger_bound"]
    assert bound[0] == 0 and 1 < bound[1] / distance < 4
    assert found.diagnostics["residual"][1] == pytest.approx(bound[1] / 0.1)


def test_the_whole_law_is_a_density_with_the_reported_moments():
    found, x = zk.filter(WELL, readings(), method="projection"), np.linspace(-4, 4, 4001)
    law = found.law(17)
    mass = law.pdf(x) * (x[1] - x[0])
    np.testing.assert_allclose([mass.sum(), mass @ x, law.sd], [1, found.mean[17, 0], found.sd[17, 0]], atol=1e-6)
    assert law.quantile(0.3) == pytest.approx(np.interp(0.3, np.cumsum(mass) - mass / 2, x), abs=1e-4)
    assert abs(law.sample(10_000).mean() - law.mean) < 0.04 * law.sd
    assert -np.inf < law.logpdf(50.0) < -100


@pytest.mark.parametrize(("sd", "y"), [(1e-6, 0.7), (0.5, 30.0)])
def test_a_sharp_or_distant_reading_is_found(sd, y):
    found, total = zk.filter(WELL.with_parameters(sd=sd), {"t": [0], "y": [y]}, method="projection"), 0.25 + sd**2
    assert found.loglik == pytest.approx(Normal(0.5, total**0.5).logpdf(y), abs=1e-4)
    assert abs(found.mean[0, 0] - 0.5 - 0.25 / total * (y - 0.5)) < 1e-4 * found.sd[0, 0]
    assert found.sd[0, 0] == pytest.approx(0.5 * sd / total**0.5, rel=1e-4)


@pytest.mark.slow
def test_the_statistics_x_and_x_squared_follow_the_gaussian_moment_equations_to_tol():
    def moments(t, state):
        m, P, _ = state
        return m - m**3 - 3 * m * P, 2 * P * (1 - 3 * m**2 - 3 * P) + 1, (13.5 * m**2 * P + 6 * P**2) ** 0.5

    m, P, bound = solve_ivp(moments, (0, 0.5), [0.5, 0.25, 0], rtol=1e-11, atol=1e-12).y[:, -1]
    family, data = Statistics(lambda x: [x[0], x[0] ** 2]), {"t": [0, 0.5], "y": [np.nan, np.nan]}
    found = zk.filter(WELL.with_parameters(a=1, b=1), data, method="projection", family=family, tol=1e-5)
    np.testing.assert_allclose([found.mean[1, 0], found.sd[1, 0]], [m, P**0.5], atol=1e-5 * P**0.5)
    assert found.diagnostics["hellinger_bound"][1] == pytest.approx(bound, rel=0.01)


@pytest.mark.slow
def test_a_mixture_of_two_gaussians_holds_the_benes_filter():
    def logpdf(x, theta):
        parts = -(((x - theta[:2]) * jnp.exp(-theta[2:4])) ** 2) / 2 - theta[2:4]
        return jnp.logaddexp(parts[0], parts[1] + theta[4])

    family = Parametric(
        logpdf, lambda m, sd: jnp.r_[m - 0.6 * sd, m + 0.6 * sd, jnp.log(0.8 * sd), jnp.log(0.8 * sd), 0]
    )
    model = zk.Model(
        "x",
        drift=lambda x, t, p: jnp.tanh(x),
        diffusion=1.0,
        prior=Mixture(1, Normal(-1, 1), 1, Normal(1, 1)),
        observations={"y": lambda x, t, p: Normal(x, 1)},
        data=zk.Layout(start=0),
    )
    found = zk.filter(model, {"t": [0.5, 1, 1.5], "y": [1, -0.5, 2]}, method="projection", family=family, substeps=20)
    expected = 1.413716563350, 0.609553294696, -5.936604889052
    np.testing.assert_allclose([found.mean[-1, 0], found.sd[-1, 0] ** 2, found.loglik], expected, atol=2e-4)
    assert found.diagnostics["hellinger_bound"].max() < 1e-3


@pytest.mark.slow
def test_noise_that_depends_on_the_state_beside_a_wall():
    model = zk.Model(
        {"x": zk.State(min=0)},
        drift=lambda x, t, p: 2 - x,
        diffusion=lambda x, t, p: jnp.sqrt(x),
        prior="stationary",
        observations={"y": lambda x, t, p: Poisson(x)},
        data=zk.Layout(start=0),
    )
    family = Statistics(lambda x: [jnp.log(x[0]), x[0], jnp.sqrt(x[0])])
    found = zk.filter(model, {"t": [0.5, 1, 1.5], "y": [3, 0, 2]}, method="projection", family=family, substeps=20)
    expected = 1.788195106025, 0.517946500167, -5.260937470855
    np.testing.assert_allclose([found.mean[-1, 0], found.sd[-1, 0] ** 2, found.loglik], expected, atol=1e-3)
    assert found.diagnostics["residual"][0] < 1e-3  # the stationary Gamma law is in the family


@pytest.mark.slow
def test_a_chain_with_inputs_doses_and_series():
    model = zk.Model(
        {"x": zk.State(min=0)},
        next=lambda x, t, p: Gamma(20, 20 / (0.7 * x + 1)),
        prior=2.0,
        after_row=lambda x, t, p: x + p.dose,
        observations={"y": lambda x, t, p: StudentT(5, x, 0.7)},
        data=zk.Layout(inputs=["dose"], series="unit"),
    )
    rng = np.random.default_rng(0)
    data = {"t": np.arange(20), "unit": np.arange(20) // 10, "dose": rng.random(20), "y": rng.normal(4, 1, 20)}
    truth, found = zk.filter(model, data, tol=1e-3), zk.filter(model, data, method="projection", degree=6)
    moved = truth.sd[:, 0] > 0
    assert abs((found.mean - truth.mean)[moved] / truth.sd[moved]).max() < 0.02 and (found.sd[~moved] == 0).all()
    assert found.loglik == pytest.approx(truth.loglik, abs=0.03)


@pytest.mark.slow
def test_two_states_from_a_known_start_with_noise_in_one():
    model = zk.Model(
        ["x", "v"],
        drift=lambda x, t, p: [x[1], x[0] - x[0] ** 3 - x[1] / 2],
        diffusion={"v": 0.7},
        prior=[0.5, 0.0],
        observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
        data=zk.Layout(start=-0.5),
    )
    data = {"t": np.arange(30) / 5, "y": readings(30)["y"]}
    truth, found = zk.filter(model, data, tol=1e-2), zk.filter(model, data, method="projection")
    assert error(found, truth) < 0.03 and abs(found.sd / truth.sd - 1).max() < 0.05
    assert zk.divergence(truth.law(-1), found.law(-1), "hellinger") < 0.1
    assert abs((found.quantiles(0.1) - truth.quantiles(0.1)) / truth.sd).max() < 0.15


@pytest.mark.slow
def test_the_likelihood_has_its_own_derivative_and_the_fit_is_near_the_exact_one():
    loglik = zk.likelihood(WELL, readings(), method="projection")
    with jax.enable_x64(True):
        slope = jax.grad(loglik)({"a": 3.5})["a"]
    assert slope == pytest.approx((loglik({"a": 3.5001}) - loglik({"a": 3.4999})) / 2e-4, rel=1e-4)
    exact, found = (zk.fit(WELL, readings(), method=method).parameters["a"] for method in ("grid", "projection"))
    assert abs(found.value - exact.value) < 0.05 * exact.se and found.se == pytest.approx(exact.se, rel=0.05)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"degree": 5}, "2, 4, 6 or 8"),
        ({"family": "cubic"}, "gaussian, polynomial"),
        ({"family": "gaussian", "degree": 4}, "either degree or family"),
        ({"family": Statistics(lambda x: x.missing)}, "raised AttributeError"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(zk.InputError, match=words):
        zk.filter(WELL, readings(), method="projection", **options)


def test_what_it_cannot_do_is_refused():
    with pytest.raises(zk.InputError, match="only the Gaussian family can smooth"):
        zk.smooth(WELL, readings(), method="projection")
    parts = {"prior": Normal(0, 1), "observations": {"y": lambda x, t, p: Normal(x[0] ** 2, 1)}}
    with pytest.raises(zk.InputError, match="beyond two"):
        zk.filter(zk.Model(3, **parts), readings(), method="projection", degree=4)
    with pytest.raises(zk.AccuracyError, match="explodes"):
        zk.filter(WELL.with_parameters(b=-4), {"t": [0, 1], "y": [0, 0]}, method="projection")
