"""The extended, unscented and Gaussian projection filters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import solve_ivp

import zakai as zk
from zakai import laws
from zakai.laws import MultiNormal, Normal
from zakai.numerics import cubature
from zakai.numerics.matrices import modified_cholesky

EKF, UKF, PROJECTION = {"method": "ekf"}, {"method": "ukf"}, {"method": "projection", "degree": 2}
slow = pytest.mark.slow


def cubic(drift=lambda x, t, p: x - x**3, **parts):
    given = dict(diffusion=1.0, prior=Normal(0.5, 0.5), observations={"y": lambda x, t, p: Normal(x[0], 0.5)})
    return zk.Model(1, drift=drift, **given | parts)


WELL, UNSEEN = cubic(), {"t": [0, 0.5], "y": [np.nan, np.nan]}


def pair(bend, warp=lambda x, p: 0):
    """Two states with a dose, correlated readings, several series and a known start: linear if `bend` is zero."""
    return zk.Model(
        2,
        parameters={"k": 1.3, "c": 0.0},
        drift=lambda x, t, p: jnp.array([x[1] + p.u, -p.k * x[0] - 0.4 * x[1]]) + bend(x, p),
        diffusion=jnp.array([[0.0], [0.8]]),
        prior=[Normal(1, 2), 0.5],
        after_row=lambda x, t, p: jnp.array([0.5 * x[0] + p.u, x[1]]) + bend(x, p),
        observations={("a", "b"): lambda x, t, p: MultiNormal(x + x[0] + warp(x, p), [[0.3, 0.1], [0.1, 0.2]])},
        data=zk.Layout(inputs=("u",), series="s"),
    )


def ripple(x, p):
    return p.c * jnp.sin(x)


LINEAR, DISGUISED = pair(lambda x, p: 0), pair(ripple, ripple)
RNG = np.random.default_rng(0)
PAIRS = {
    "t": np.tile([0, 1e-7, 0.3, 0.3, 1.1, 30], 2),
    "s": np.repeat([1, 2], 6),
    **{name: np.where(RNG.random(12) < 0.3 * (name != "u"), np.nan, RNG.normal(size=12)) for name in "abu"},
}


def assert_same(found, exact, tol):
    assert abs(found.loglik - exact.loglik) < tol
    assert_allclose(found.mean, exact.mean, atol=tol)
    assert_allclose(found.sd, exact.sd, atol=tol)


@pytest.mark.parametrize(
    "model, options",
    [(DISGUISED, EKF), pytest.param(DISGUISED, UKF, marks=slow), pytest.param(pair(ripple), PROJECTION, marks=slow)],
)
def test_a_linear_model_in_disguise_gives_kalmans_smoother(model, options):
    found, exact = (zk.smooth(m, PAIRS, tol=1e-9, at=[0.7], **o) for m, o in ((model, options), (LINEAR, {})))
    assert (found.method, found.loglik_error) == (options["method"], None)
    assert_same(found, exact, 1e-8)


@pytest.mark.parametrize("options", [EKF, UKF, PROJECTION])
def test_a_linear_model_takes_exact_steps_over_any_gap(options):
    table = PAIRS | {"t": np.tile([0, 1e-9, 1e-3, 1, 1e3, 1e9], 2)}
    assert_same(zk.smooth(LINEAR, table, **options), zk.smooth(LINEAR, table), 1e-12)


def test_paths_have_the_smoothers_moments_and_kalmans_increments():
    found, exact = (zk.smooth(m, PAIRS, tol=1e-9, at=[0.7], **o) for m, o in ((DISGUISED, EKF), (LINEAR, {})))
    x, truth = found.paths(4000).x, exact.paths(4000).x
    assert (abs(x.mean(0) - exact.mean) <= 4.5 * exact.sd / 4000**0.5 + 1e-9).all()
    assert_allclose(np.diff(x, axis=1).std(0), np.diff(truth, axis=1).std(0), rtol=0.07, atol=1e-6)


def extras(result):
    with jax.enable_x64(True):
        return result.laws.run.infos(result.model.values).diagnostics


def test_the_projection_follows_its_moment_equations_and_bounds_its_error():
    result = zk.filter(WELL, UNSEEN, tol=1e-10, **PROJECTION)
    assert_allclose([result.mean[1, 0], result.sd[1, 0] ** 2], [0.421569347438, 0.451450418638], atol=1e-9)
    assert_allclose(extras(result)["hellinger_bound"], [0, 0.696470393216], atol=1e-9)
    assert_allclose(extras(result)["residual"], [0, 2 * 0.696470393216], atol=2e-9)
    settled = zk.filter(WELL, UNSEEN | {"t": [0, 100]}, tol=1e-10, **PROJECTION)
    assert_allclose([settled.mean[1, 0], settled.sd[1, 0] ** 2], [0, (1 + 7**0.5) / 6], atol=1e-9)
    assert extras(settled)["hellinger_bound"][1] == 2**0.5


def test_noise_that_depends_on_the_state_is_itos():
    model = cubic(lambda x, t, p: 0.1 * x, diffusion=lambda x, t, p: 0.5 * x, prior=Normal(2, 0.1))
    result, short = (zk.filter(model, UNSEEN | {"t": [0, t]}, **PROJECTION) for t in (1, 1e-7))
    assert_allclose(result.mean[1], 2 * np.exp(0.1), rtol=1e-6)
    assert_allclose(result.sd[1] ** 2 + result.mean[1] ** 2, 4.01 * np.exp(0.45), rtol=1e-6)
    # The residual is (σ² / 2) (2 (m / sd) He₃ + He₄).
    assert_allclose(extras(short)["residual"][1], 0.25 / 4 * (4 * 400 * 6 + 24) ** 0.5, rtol=1e-4)


def test_fixed_substeps_are_of_order_four():
    def moments(t, y):
        return [y[0] - y[0] ** 3, 2 * (1 - 3 * y[0] ** 2) * y[1] + 1]

    truth = solve_ivp(moments, (0, 0.5), [0.5, 0.25], rtol=1e-13, atol=1e-13).y[1, -1]
    coarse, fine = (zk.filter(WELL, UNSEEN, substeps=n, **EKF).sd[1, 0] ** 2 - truth for n in (8, 16))
    assert 13 < coarse / fine < 20


def test_a_narrow_pulse_is_not_stepped_over():
    model = cubic(lambda x, t, p: 100 * jnp.exp(-(((t - 12.3) / 0.01) ** 2)) - 1e-30 * x**3)
    assert_allclose(zk.filter(model, UNSEEN | {"t": [0, 50]}, **EKF).mean[1], 0.5 + np.pi**0.5, rtol=1e-4)


def test_a_chain_has_the_moments_of_its_next_state():
    model = zk.Model(
        2,
        next=[lambda x, t, p: laws.Gamma(x[0] ** 2 + 1, 2), lambda x, t, p: Normal(x[0] * x[1], 0.1)],
        prior=[laws.Uniform(0, 3), lambda x, t, p: laws.Laplace(2 * x[0], 1)],
        observations={"y": lambda x, t, p: Normal(x[0], 1)},
    )
    result = zk.filter(model, UNSEEN, **PROJECTION)
    assert_allclose(result.law(0).cov, [[0.75, 1.5], [1.5, 5]], rtol=1e-12)
    assert_allclose(result.mean, [[1.5, 3], [2, 6]], rtol=1e-12)
    assert_allclose(result.sd[1, 0] ** 2, 1 + (2 * 0.75**2 + 9 * 0.75) / 4, rtol=1e-12)


def posterior(x, log_likelihood, prior):
    """The evidence, mean and sd, by the trapezoid rule on nodes (n, states)."""
    logs = log_likelihood + prior
    w = np.exp(logs - logs.max())
    mean = w @ x / w.sum()
    return logs.max() + np.log(w.sum()), mean, np.sqrt(w @ (x - mean) ** 2 / w.sum())


SENSORS = {
    "count": lambda x, t, p: laws.Poisson(jnp.exp(12 + x[0])),
    "heavy": lambda x, t, p: laws.StudentT(2, x[0], 0.003),
    "box": lambda x, t, p: laws.Uniform(x[0] - 0.01, x[0] + 0.01),
    "square": lambda x, t, p: Normal(x[0] ** 2, 0.01),
    "spread": lambda x, t, p: Normal(0, jnp.exp(x[0] / 2)),
}
READ = zk.Model(1, prior=Normal(0.3, 1), observations=SENSORS)


@pytest.mark.parametrize(
    "column, y, span, density",
    [
        ("count", 10**9, (8.7, 8.75), lambda x: stats.poisson.logpmf(10**9, np.exp(12 + x))),
        ("heavy", 5.4, (-9, 9), lambda x: stats.t.logpdf(5.4, 2, x, 0.003)),
        ("box", 700.0, (699.99, 700.01), lambda x: np.log(50) + 0 * x),
        ("square", 2.0, (-2, 2), lambda x: stats.norm.logpdf(2, x**2, 0.01)),
        ("spread", 0.01, (-12, 9), lambda x: stats.norm.logpdf(0.01, 0, np.exp(x / 2))),
    ],
)
def test_a_matched_update_has_the_posteriors_moments(column, y, span, density):
    dx = (span[1] - span[0]) / 10**6
    x = span[0] + dx * (np.arange(10**6) + 0.5)
    loglik, mean, sd = posterior(x[:, None], density(x), stats.norm.logpdf(x, 0.3) + np.log(dx))
    result = zk.filter(READ, {"t": [0], **{name: [y if name == column else np.nan] for name in SENSORS}}, **PROJECTION)
    assert_allclose(
        [result.loglik - loglik, (result.mean[0] - mean)[0] / sd[0], result.sd[0, 0] / sd[0] - 1], 0, atol=2e-5
    )


def test_a_sharp_curved_reading_of_two_states_moves_a_third():
    cov = np.array([[1, 0.3, 0.5], [0.3, 0.8, 0], [0.5, 0, 1]])
    sensor = {"y": lambda x, t, p: laws.VonMises(jnp.arctan2(x[1], x[0]), 2500)}
    result = zk.filter(
        zk.Model(3, prior=MultiNormal([-6, 0.5, 0], cov), observations=sensor), {"t": [0], "y": [-3.0]}, **EKF
    )
    x = np.stack(np.meshgrid(np.arange(-12, -0.5, 0.02), np.arange(-4, 2, 0.005)), -1).reshape(-1, 2)
    prior = stats.multivariate_normal.logpdf(x, [-6, 0.5], cov[:2, :2]) + np.log(1e-4)
    third = (x - [-6, 0.5]) @ np.linalg.solve(cov[:2, :2], cov[:2, 2])
    loglik, mean, sd = posterior(np.c_[x, third], stats.vonmises.logpdf(-3, 2500, np.arctan2(x[:, 1], x[:, 0])), prior)
    assert_allclose([result.loglik, *result.mean[0], *result.sd[0, :2]], [loglik, *mean, *sd[:2]], atol=1e-5)


@slow
def test_a_count_of_a_sum_of_many_states_is_matched_along_that_sum():
    many = zk.Model(6, prior=Normal(0, 1), observations={"y": lambda x, t, p: laws.Poisson(jnp.exp(x.sum()))})
    result, x = zk.filter(many, {"t": [0], "y": [400]}, **UKF), np.arange(5, 7, 1e-4)
    prior = stats.norm.logpdf(x, 0, 6**0.5) + np.log(1e-4)
    loglik, mean, sd = posterior(x[:, None], stats.poisson.logpmf(400, np.exp(x)), prior)
    assert_allclose([result.loglik, result.mean.sum(), result.law(0).cov.sum() ** 0.5], [loglik, *mean, *sd], atol=1e-6)


@pytest.mark.parametrize("options", [EKF, UKF])
def test_a_bearing_is_read_across_its_cut(options):
    sensor = {"y": lambda x, t, p: Normal(jnp.degrees(jnp.arctan2(x[1], x[0])), 1)}
    model = zk.Model(
        2, parameters={"s": 1.0}, prior=lambda x, t, p: Normal(p.s * np.array([10, 0.1]), 1), observations=sensor
    )
    ahead = zk.filter(model, {"t": [0], "y": [-2.0]}, **options)
    behind = zk.filter(model.with_parameters(s=-1.0), {"t": [0], "y": [178.0]}, **options)
    assert_allclose([behind.loglik, *-behind.mean[0]], [ahead.loglik, *ahead.mean[0]], atol=1e-10)


def test_a_state_on_a_circle_goes_round_it():
    model = zk.Model(
        {"x": zk.State(period=2 * np.pi)},
        drift=1.0,
        diffusion=0.05,
        prior=laws.Uniform(-np.pi, np.pi),
        observations={"y": lambda x, t, p: laws.VonMises(x[0], 400)},
    )
    line = cubic(1.0, diffusion=0.05, prior=Normal(2, 1e3), observations={"y": lambda x, t, p: Normal(x[0], 0.05)})
    y = 2 + np.arange(9) + 0.05 * RNG.normal(size=9)
    found = zk.smooth(model, {"t": np.arange(9), "y": (y + np.pi) % (2 * np.pi) - np.pi}, **EKF)
    exact = zk.smooth(line, {"t": np.arange(9), "y": y})
    assert_allclose(found.mean, (exact.mean + np.pi) % (2 * np.pi) - np.pi, atol=2e-4)
    assert_allclose(found.row_loglik, [-np.log(2 * np.pi), *exact.row_loglik[1:]], atol=5e-3)


def test_a_prior_is_cut_to_the_range_and_a_wall_reflects():
    given = dict(drift=-1.0, diffusion=1.0, prior=Normal(-1, 2), observations={"y": lambda x, t, p: Normal(x[0], 1)})
    result = zk.filter(zk.Model({"x": zk.State(min=0)}, **given), UNSEEN | {"t": [0, 50]}, **EKF)
    cut = stats.truncnorm(0.5, np.inf, -1, 2)
    assert_allclose([result.mean[0, 0], result.sd[0, 0]], [cut.mean(), cut.std()], rtol=1e-7)
    assert_allclose([result.mean[1], result.sd[1]], 0.5, rtol=5e-3)  # the stationary law is exponential
    assert result.quantiles(0.01).min() >= 0


def test_a_stationary_prior_is_where_the_moments_rest():
    result = zk.filter(cubic(prior="stationary"), UNSEEN, **UKF)
    assert_allclose(result.sd[0] ** 2, (1 + 7**0.5) / 6, rtol=1e-7)


COUNTS = cubic(
    lambda x, t, p: -p.k * x - 0.3 * x**3,
    parameters={"k": 1.0, "level": 1.0},
    observations={"y": lambda x, t, p: laws.Poisson(jnp.exp(p.level + x[0])), "z": lambda x, t, p: Normal(x[0], 1e-3)},
)
SEEN = {"t": np.cumsum(RNG.random(30)), "y": RNG.poisson(3, 30), "z": np.r_[np.full(29, np.nan), 0.2]}


def test_the_gradient_is_that_of_the_value():
    loglik = zk.likelihood(COUNTS, SEEN, **UKF)
    with jax.enable_x64(True):
        slopes = jax.grad(loglik)({"k": 1.0, "level": 1.0})
    for name, slope in slopes.items():
        assert_allclose(slope, (loglik({name: 1.001}) - loglik({name: 0.999})) / 0.002, rtol=1e-3)


@slow
def test_a_fit_agrees_with_the_grids():
    model = cubic(lambda x, t, p: -p.k * x - 0.3 * x**3, parameters={"k": 1.0})
    table = zk.simulate(model, until=100, every=0.2, seed=1).to_frame()
    found, exact = (zk.fit(model, table, **options).to_dict()["parameters"]["k"] for options in (PROJECTION, {}))
    assert abs(found["value"] - exact["value"]) < 0.2 * exact["se"]


def test_a_forecast_of_each_column_averages_over_the_gaussian():
    result = zk.forecast(COUNTS, SEEN, until=SEEN["t"][-1] + 1, every=0.5, **UKF)
    mean, sd = result.mean[:, 0], result.sd[:, 0]
    assert_allclose(result.observation_mean, np.c_[np.exp(1 + mean + sd**2 / 2), mean], rtol=1e-9)
    assert_allclose(result.observation_quantiles(0.9)[:, 1], stats.norm.ppf(0.9, mean, np.hypot(sd, 1e-3)), rtol=1e-9)


def test_an_explosion_is_refused():
    with pytest.raises(zk.AccuracyError, match="row 2.*grew without bound"):
        zk.filter(cubic(lambda x, t, p: x**2), UNSEEN | {"t": [0, 5]}, **EKF)


def test_a_formula_that_is_undefined_on_real_mass_is_named():
    with pytest.raises(zk.ModelError, match="mean of Poisson in observations.y is negative"):
        zk.filter(cubic(0.0, observations={"y": lambda x, t, p: laws.Poisson(x[0])}), {"t": [0], "y": [1]}, **EKF)


def test_a_chain_without_moments_is_refused():
    step = {"next": lambda x, t, p: laws.Custom(lambda y: -abs(y - x[0]) - np.log(2))}
    with pytest.raises(zk.ModelError, match="ukf needs the mean and covariance of the next state"):
        zk.filter(zk.Model(1, prior=0.0, observations={"y": Normal(0, 1)}, **step), UNSEEN, **UKF)


@pytest.mark.parametrize("dim", [1, 3, 5, 10])
def test_rules_have_their_degrees(dim):
    axis = np.ones(dim) / dim**0.5
    for rule in cubature.ladder(dim):
        z, w = rule.nodes(dim)
        assert_allclose([w @ (z @ axis) ** k for k in range(6)], [1, 0, 1, 0, 3, 0], atol=1e-11)
    z, w = cubature.positive(dim, rule).nodes(dim)
    assert w.min() > -1e-15
    assert_allclose(w @ (z**2).sum(1) ** 4, dim * (dim + 2) * (dim + 4) * (dim + 6))


def test_repair_changes_an_indefinite_matrix_only_by_its_error():
    root = RNG.normal(size=(4, 2)) * [[1e-9], [1], [1], [1]]
    with jax.enable_x64(True):
        found = modified_cholesky(jnp.asarray(root @ root.T - np.diag([1e-12, 0, 1e-12, 0])))
        assert (found.D >= 0).all()
        assert_allclose(found.cov, root @ root.T, atol=1e-7)
