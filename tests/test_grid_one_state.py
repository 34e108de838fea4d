"""The grid filter in one state, against answers known in closed form or by quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest
from closed_forms import assert_within, benes, by_quadrature, cir_poisson, gauss_panels, kalman
from scipy import stats

import zakai as zk
from zakai.laws import (
    Bernoulli,
    Binomial,
    Cauchy,
    Censored,
    Gamma,
    Laplace,
    LogNormal,
    Mixture,
    Normal,
    Poisson,
    Uniform,
    VonMises,
)

START = zk.Layout(start=0)
OU = zk.Model(
    1,
    parameters={"k": 1.0, "s": 1.0, "r": 0.5, "m0": 0.0, "sd0": 1.0},
    drift=lambda x, t, p: -p.k * x,
    diffusion=lambda x, t, p: p.s,
    prior=lambda x, t, p: Normal(p.m0, p.sd0),
    observations={"y": lambda x, t, p: Normal(x[0], p.r)},
    data=START,
)
BENES = zk.Model(
    1,
    parameters={"s": 1.0, "a": 1.0, "r": 1.0},
    drift=lambda x, t, p: p.s**2 * p.a * jnp.tanh(p.a * x),
    diffusion=lambda x, t, p: p.s,
    prior=lambda x, t, p: Mixture(0.5, Normal(-p.a, 1), 0.5, Normal(p.a, 1)),
    observations={"y": lambda x, t, p: Normal(x[0], p.r)},
    data=START,
)
CIR = zk.Model(
    {"x": zk.State(min=0)},
    parameters={"k": 1.0, "theta": 2.0, "s": 1.0, "rate": 1.0},
    drift=lambda x, t, p: p.k * (p.theta - x),
    diffusion=lambda x, t, p: p.s * jnp.sqrt(x),
    prior="stationary",
    observations={"y": lambda x, t, p: Poisson(p.rate * x[0])},
    data=START,
)
WRIGHT_FISHER = zk.Model(
    {"x": zk.State(min=0, max=1)},
    drift=lambda x, t, p: (2 * (1 - x) - 3 * x) / 2,
    diffusion=lambda x, t, p: jnp.sqrt(x * (1 - x)),
    prior="stationary",
    observations={"y": lambda x, t, p: Binomial(5, x[0])},
    data=START,
)


def table(gaps, y):
    return {"t": np.cumsum(gaps), "y": y}


def linear(model, gaps, y):
    p = model.values
    loglik, mean, cov = kalman(-p["k"], p["s"], 1, p["r"] ** 2, p["m0"], p["sd0"] ** 2, gaps, y)
    return loglik, mean, np.sqrt(cov)


@pytest.mark.parametrize(
    ("model", "gap", "y", "mean", "variance", "loglik"),
    [
        (OU, 0.5, [1, -0.5, 0.3], 0.148310785448, 0.149474164479, -3.610213925895),
        (BENES, 0.5, [1, -0.5, 2], 1.413716563350, 0.609553294696, -5.936604889052),
        (CIR, 0.5, [3, 0, 2], 1.788195106025, 0.517946500167, -5.260937470855),
        (WRIGHT_FISHER, 0.2, [4, 1, 3], 0.482148840783, 0.020486135878, -5.606540680196),
    ],
    ids=["Kalman", "Benes", "CIR-Poisson", "Wright-Fisher"],
)
@pytest.mark.usefixtures("unoptimised")
def test_the_four_exact_filters(model, gap, y, mean, variance, loglik):
    result = zk.filter(model, table([gap] * 3, y), method="grid", tol=1e-9)

    found = result.mean[-1, 0], result.sd[-1, 0] ** 2, result.loglik
    np.testing.assert_allclose(found, (mean, variance, loglik), rtol=0, atol=1e-9)


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.usefixtures("unoptimised")
def test_the_error_estimate_covers_the_true_error(seed):
    rng = np.random.default_rng(seed)
    gaps, tol = 10 ** rng.uniform(-2, 0, 25), 10 ** rng.uniform(-8, -2)
    if seed % 3 == 0:
        unit = 10 ** rng.uniform(-6, 6)
        s, r, m0, sd0 = unit * rng.uniform(0.2, 2, 4)
        model = OU.with_parameters(k=rng.uniform(-0.1, 3), s=s, r=r, m0=m0, sd0=sd0)
        y = np.hypot(r, s / 2) * rng.normal(size=25)
        truth = linear(model, gaps, y)
    elif seed % 3 == 1:
        s, a, r = rng.uniform(0.4, 1.5, 3)
        model, y = BENES.with_parameters(s=s, a=a, r=r), np.cumsum(s * np.sqrt(gaps) * rng.normal(size=25))
        truth = benes(s, a, r, gaps, y)
    else:
        k, theta, s, rate = rng.uniform(0.3, 2.5, 4)  # about half of these reach zero
        model, y = CIR.with_parameters(k=k, theta=theta, s=s, rate=rate), rng.poisson(rate * theta, 25)
        truth = cir_poisson(k, theta, s, rate, gaps, y)

    assert_within(zk.filter(model, table(gaps, y), method="grid", tol=tol), truth, tol)


@pytest.mark.parametrize(
    ("values", "gaps", "y"),
    [
        ({}, [0.1] * 4, [0.3, -0.2, 25, 0.1]),
        pytest.param({"s": 1.4}, [0.1] * 4, [0.3, -0.2, 400, 0.1], marks=pytest.mark.slow),
        ({"r": 1e-6}, [0.5] * 4, [0.3, -0.2, 0.5, 0.1]),
        ({"sd0": 1e6, "k": 0.0, "r": 0.01}, [0, 1, 1, 1], [54321, 54322, 54321.5, 54320]),
        ({}, [0, 1e-9, 0, 30], [0.3, 0.4, 0.1, -0.8]),
        ({"k": 200.0, "s": 20.0}, [0.5] * 4, [0.3, -0.2, np.nan, 0.1]),
    ],
    ids=["outlier", "far outlier", "sharp data", "wide prior", "extreme gaps", "stiff"],
)
def test_hard_linear_problems(values, gaps, y):
    model = OU.with_parameters(**values)

    assert_within(zk.filter(model, table(gaps, y), method="grid", tol=1e-5), linear(model, gaps, y), 1e-5)


def test_quantiles_density_and_draws_are_those_of_the_exact_law():
    gaps, y, levels = [0.5] * 3, [1, -0.5, 0.3], [0.01, 0.3, 0.95]
    result, (_, mean, sd) = zk.filter(OU, table(gaps, y), method="grid"), linear(OU, gaps, y)
    law, exact = result.law(1), stats.norm(mean[1, 0], sd[1, 0, 0])

    np.testing.assert_allclose(result.quantiles(levels)[:, 0], mean + sd[:, 0] * stats.norm.ppf(levels), atol=1e-4)
    np.testing.assert_allclose(law.pdf([-1, 0, 0.2]), exact.pdf([-1, 0, 0.2]), atol=1e-3)
    assert law.expect(np.exp) == pytest.approx(exact.expect(np.exp, lb=-9, ub=9), abs=1e-6)
    assert stats.kstest(law.sample(5000, seed=1), exact.cdf).pvalue > 0.01


def walk(sensor, **options):
    """Brownian motion with a diffusion of 0.6."""
    options = {"states": 1, "prior": Normal(0, 1), "diffusion": 0.6} | options
    return zk.Model(observations={"y": lambda x, t, p: sensor(x[0])}, **options)


Y = np.array([0.2, 0.9, 0.4, 0.1])
UNIT_GAPS = {"t": np.arange(4.0), "y": Y}


@pytest.mark.parametrize(
    ("sensor", "density", "cuts"),
    [
        (lambda x: Laplace(x, 0.3), lambda y, x: stats.laplace.pdf(y, x, 0.3), [0]),
        (lambda x: Uniform(x - 0.5, x + 0.5), lambda y, x: 1.0 * (abs(y - x) < 0.5), [-0.5, 0.5]),
        (
            lambda x: Mixture(0.9, Normal(x, 1e-4), 0.1, Normal(x, 2)),
            lambda y, x: 0.9 * stats.norm.pdf(y, x, 1e-4) + 0.1 * stats.norm.pdf(y, x, 2),
            [-1e-3, 1e-3],
        ),
        (
            lambda x: Censored(Normal(x, 0.3), 0.2, np.inf),
            lambda y, x: stats.norm.cdf(0.2, x, 0.3) if y <= 0.2 else stats.norm.pdf(y, x, 0.3),
            [0],
        ),
    ],
    ids=["kink", "jumps", "spike", "censored"],
)
def test_awkward_likelihoods(sensor, density, cuts):
    x, dx = gauss_panels([-9, -3, 3, 9, *np.add.outer(Y, cuts).ravel()])
    kernel = stats.norm.pdf(x, x[:, None], 0.6)
    truth = by_quadrature(x, dx, stats.norm.pdf(x), lambda k: kernel, [density(y, x) for y in Y])

    assert_within(zk.filter(walk(sensor), UNIT_GAPS, tol=1e-6), truth, 1e-6)


@pytest.mark.usefixtures("unoptimised")
def test_a_wall_reflects_and_cuts_the_prior():
    x, dx = gauss_panels([0, 2, 4, 9])
    images = stats.norm.pdf(x, x[:, None], 0.6) + stats.norm.pdf(-x, x[:, None], 0.6)
    truth = by_quadrature(x, dx, stats.norm.pdf(x), lambda k: images, stats.norm.pdf(Y[:, None], x, 0.4))

    result = zk.filter(walk(lambda x: Normal(x, 0.4), states={"x": zk.State(min=0)}), UNIT_GAPS, tol=1e-8)

    assert_within(result, truth, 1e-8)


@pytest.mark.usefixtures("unoptimised")
def test_a_state_stays_where_drift_and_noise_vanish():
    # Feller's diffusion dx = √x dW has E exp(-u x) = exp(-u x₀ / (1 + u t / 2)), and an atom at zero.
    model = walk(Poisson, states={"x": zk.State(min=0)}, prior=0.7, diffusion=lambda x, t, p: jnp.sqrt(x), data=START)

    result = zk.filter(model, {"t": [2.0], "y": [0]}, tol=1e-8)

    assert_within(result, (-0.35, 0.7 / 4, np.sqrt(0.7 / 4)), 1e-8)


@pytest.mark.usefixtures("unoptimised")
def test_noise_that_fades_slowly_towards_a_wall_reflects_there():
    # dx = (0.2 - x) dt + x^¼ dW settles to a density ∝ exp(0.8 √x - 4 x^1.5 / 3) / √x; here u = √x.
    model = walk(
        lambda x: Normal(x, 0.3),
        states={"x": zk.State(min=0)},
        prior=0.5,
        drift=lambda x, t, p: 0.2 - x,
        diffusion=lambda x, t, p: x**0.25,
        data=START,
    )
    u, du = gauss_panels([0, 1, 4])
    truth = by_quadrature(u**2, du, np.exp(0.8 * u - 4 * u**3 / 3), None, [stats.norm.pdf(0.2, u**2, 0.3)])

    assert_within(zk.filter(model, {"t": [50], "y": [0.2]}, tol=1e-2), truth, 1e-2)


@pytest.mark.usefixtures("unoptimised")
def test_a_circle_wraps_and_has_circular_moments():
    angles, x = np.array([2.6, 3.1, -2.9, -3.1]), np.linspace(-np.pi, np.pi, 200, endpoint=False)
    kernel = sum(stats.norm.pdf(x + 2 * np.pi * n, x[:, None] + 0.4, 0.6) for n in range(-2, 3))
    masses, loglik = np.full(200, 1 / 200), 0.0
    for k, angle in enumerate(angles):
        masses = (masses @ kernel * np.pi / 100 if k else masses) * stats.vonmises.pdf(angle, 8, x)
        loglik, masses = loglik + np.log(masses.sum()), masses / masses.sum()
    resultant = masses @ np.exp(1j * x)
    circle = {"x": zk.State(period=2 * np.pi)}
    model = walk(lambda x: VonMises(x, 8), states=circle, drift=0.4, prior="stationary")

    result = zk.filter(model, {"t": np.arange(4.0), "y": angles}, tol=1e-8)

    found = result.loglik, result.mean[-1, 0], result.sd[-1, 0]
    np.testing.assert_allclose(found, (loglik, np.angle(resultant), np.sqrt(-2 * np.log(abs(resultant)))), atol=1e-8)
    spread = result.quantiles([0.16, 0.84])[-1, 0] - result.mean[-1, 0]
    np.testing.assert_allclose(spread, result.sd[-1, 0] * np.array([-1, 1]), rtol=0.05)


@pytest.mark.usefixtures("unoptimised")
def test_a_drift_with_a_jump_keeps_its_stationary_law():
    # dx = -sign(x) dt + 0.6 dW settles to Laplace(0, 0.18), whatever its start.
    model = walk(lambda x: Normal(x, 0.3), drift=lambda x, t, p: -jnp.sign(x), data=START)
    x, dx = gauss_panels([-6, -1, 0, 1, 6])
    truth = by_quadrature(x, dx, stats.laplace.pdf(x, 0, 0.18), None, [stats.norm.pdf(0.4, x, 0.3)])

    assert_within(zk.filter(model, {"t": [1e6], "y": [0.4]}, tol=1e-7), truth, 1e-7)


@pytest.mark.parametrize("states", [["x"], {"x": zk.State(min=0)}], ids=["free", "bounded"])
def test_time_and_inputs_in_a_nonlinear_model(states):
    # x = z² for dz = (u sin t - z + 8) dt + dW, which never comes near zero.
    def drift(x, t, p):
        return 2 * jnp.sqrt(x) * (p.u * jnp.sin(t) - jnp.sqrt(x) + 8) + 1

    model = zk.Model(
        states,
        drift=drift,
        diffusion=lambda x, t, p: 2 * jnp.sqrt(x),
        prior=64.0,
        observations={"y": lambda x, t, p: Normal(jnp.sqrt(x[0]), 0.5)},
        data=zk.Layout(inputs=["u"]),
    )
    twin = zk.Model(
        1,
        drift=lambda z, t, p: p.u * jnp.sin(t) - z + 8,
        diffusion=1.0,
        prior=8.0,
        observations={"y": lambda z, t, p: Normal(z[0], 0.5)},
        data=model.layout,
    )
    data = {"t": [0, 0.5, 1.2, 2], "y": 8 + Y, "u": [1, -1, 2, 0]}
    exact = zk.filter(twin, data, method="kalman", tol=1e-10)
    m, P = exact.mean, exact.sd**2

    assert_within(zk.filter(model, data, tol=1e-5), (exact.loglik, m**2 + P, np.sqrt(4 * m**2 * P + 2 * P**2)), 1e-5)


@pytest.mark.usefixtures("unoptimised")
def test_doses_and_series():
    # A dose multiplies a geometric Brownian motion, so log x is linear.
    layout = zk.Layout(series="who", inputs=["dose"])
    model = zk.Model(
        {"x": zk.State(min=0)},
        drift=lambda x, t, p: -0.3 * x,
        diffusion=lambda x, t, p: 0.2 * x,
        prior=LogNormal(0, 0.2),
        after_row=lambda x, t, p: x * p.dose,
        observations={"y": lambda x, t, p: Normal(jnp.log(x[0]), 0.3)},
        data=layout,
    )
    twin = zk.Model(
        1,
        drift=-0.32,
        diffusion=0.2,
        prior=Normal(0, 0.2),
        after_row=lambda z, t, p: z + jnp.log(p.dose),
        observations={"y": lambda z, t, p: Normal(z[0], 0.3)},
        data=layout,
    )
    data = {"t": [0, 1, 2, 0, 1.5], "y": [0.1, 0.4, 0.2, -0.2, 0], "dose": [2, 1, 1, 1.5, 3], "who": list("aaabb")}
    exact = zk.filter(twin, data, method="kalman")
    mean = np.exp(exact.mean + exact.sd**2 / 2)

    assert_within(zk.filter(model, data), (exact.loglik, mean, mean * np.sqrt(np.expm1(exact.sd**2))), 1e-6)


@pytest.mark.usefixtures("unoptimised")
def test_a_nonlinear_chain():
    model = walk(
        lambda x: Normal(x, 0.3),
        states={"x": zk.State(min=0)},
        prior=Gamma(3, 4),
        diffusion=None,
        next=lambda x, t, p: Gamma(6, 6 / (0.3 + jnp.tanh(x[0]))),
    )
    x, dx = gauss_panels([0, 0.5, 2, 9])
    kernel = stats.gamma.pdf(x, 6, scale=(0.3 + np.tanh(x[:, None])) / 6)
    likelihoods = stats.norm.pdf(Y[:, None], x, 0.3)
    truth = by_quadrature(x, dx, stats.gamma.pdf(x, 3, scale=0.25), lambda k: kernel, likelihoods)

    assert_within(zk.filter(model, UNIT_GAPS), truth, 1e-6)


@pytest.mark.parametrize(
    ("prior", "step", "pmf0", "pmf"),
    [
        (Poisson(2), lambda x: Poisson(1 + x / 2), stats.poisson(2).pmf, lambda x: stats.poisson(1 + x / 2)),
        (9, lambda x: Binomial(x, 0.6), lambda x: 1.0 * (x == 9), lambda x: stats.binom(x, 0.6)),
        (
            "stationary",
            lambda x: Bernoulli(jnp.where(x > 0.5, 0.9, 0.3)),
            stats.bernoulli(0.75).pmf,
            lambda x: stats.bernoulli(np.where(x > 0.5, 0.9, 0.3)),
        ),
    ],
    ids=["births", "deaths", "switch"],
)
@pytest.mark.usefixtures("unoptimised")
def test_chains_of_counts(prior, step, pmf0, pmf):
    model = walk(lambda x: Normal(x, 2), prior=prior, diffusion=None, next=lambda x, t, p: step(x[0]))
    x = np.arange(80)
    truth = by_quadrature(x, 1, pmf0(x), lambda k: pmf(x[:, None]).pmf(x), stats.norm.pdf(Y[:, None], x, 2))

    result = zk.filter(model, UNIT_GAPS)

    assert_within(result, truth, 1e-6)
    assert result.law(-1).pdf(x) @ x == pytest.approx(truth[1][-1])
    assert result.law(-1).cdf(result.quantiles(0.5)[-1, 0]) >= 0.5


@pytest.mark.slow
def test_a_cauchy_prior_has_quantiles_but_no_moments_until_it_is_observed():
    model = walk(lambda x: Normal(x, 1), prior=Cauchy(0, 1))

    result = zk.filter(model, {"t": [0, 0], "y": [np.nan, 0.0]}, tol=1e-4)

    assert np.isnan([result.mean[0], result.sd[0]]).all()
    np.testing.assert_allclose(result.quantiles([0.25, 0.95])[0, 0], stats.cauchy.ppf([0.25, 0.95]), rtol=1e-3)
    voigt = np.exp(0.5) * 2 * stats.norm.sf(1) / np.sqrt(2 * np.pi)
    assert abs(result.loglik - np.log(voigt)) <= result.loglik_error
    assert np.isfinite(result.sd[1, 0])


def test_a_mode_that_is_negligible_at_first_can_win():
    # The state moves right, so falling readings of x² mean that it is negative, 14 sd from where the prior puts it.
    y = np.array([49, 46.2, 43.6, 41, 38.4, 36])
    model = walk(lambda x: Normal(x**2, 0.3), drift=1.0, diffusion=0.05, prior=Normal(7, 1))
    x, dx = gauss_panels(np.arange(-7.6, -5.3, 0.2), 40)
    kernel = stats.norm.pdf(x, x[:, None] + 0.2, 0.05 * np.sqrt(0.2))
    prior = stats.norm.pdf(x, 7, 1)
    loglik, mean, _ = by_quadrature(x, dx, prior, lambda k: kernel, stats.norm.pdf(y[:, None], x**2, 0.3))

    result = zk.filter(model, {"t": 0.2 * np.arange(6), "y": y}, tol=1e-4)

    assert abs(result.loglik - loglik - np.log(prior @ dx)) <= result.loglik_error + 1e-10
    assert result.mean[0, 0] > 6
    assert result.mean[-1, 0] == pytest.approx(mean[-1], abs=1e-6)


@pytest.mark.slow
def test_a_long_table_is_planned_on_its_start_and_right_throughout():
    k = np.arange(100_000)
    data = {"t": (k + 1) / 8 + k % 3 / 32, "y": np.sin(k / 50) * (1 + k / 20_000)}
    exact = zk.filter(OU, data, method="kalman")

    result = zk.filter(OU, data, method="grid")

    assert_within(result, (exact.loglik, exact.mean, exact.sd), 1e-6, exact.loglik_error)
    assert abs((result.row_loglik - exact.row_loglik).sum()) <= result.loglik_error + exact.loglik_error


@pytest.mark.parametrize(
    ("model", "y", "error", "words"),
    [
        (walk(Poisson, prior=Normal(2, 1)), [1, 2], zk.ModelError, r"Poisson.*negative.*x0 = -"),
        (walk(lambda x: Normal(x, 1), drift=lambda x, t, p: jnp.sqrt(x)), [1, 2], zk.ModelError, r"drift.*x0 = -"),
        (walk(lambda x: Normal(x, 1), drift=lambda x, t, p: x**3), [1, 2], zk.AccuracyError, "row 2: the SDE explodes"),
        (walk(lambda x: Uniform(x - 1, x + 1), diffusion=None), [0, 2.1], zk.AccuracyError, "row 2: .* impossible"),
        (walk(lambda x: Normal(x, 1), diffusion=lambda x, t, p: jnp.sqrt(-1.0)), [1, 2], zk.ModelError, "diffusion"),
        (walk(lambda x: Normal(x, 1), prior=Poisson(2)), [1, 2], zk.ModelError, "discrete"),
        (walk(Poisson, prior="stationary", drift=lambda x, t, p: jnp.tanh(x)), [1, 2], zk.ModelError, "no stationary"),
    ],
    ids=[
        "negative mean",
        "undefined drift",
        "explosion",
        "impossible row",
        "undefined constant",
        "half discrete",
        "never settles",
    ],
)
def test_refusals_name_their_cause(model, y, error, words):
    with pytest.raises(error, match=words):
        zk.filter(model, {"t": [0, 1], "y": y}, method="grid")


@pytest.mark.usefixtures("unoptimised")
def test_a_formula_may_be_undefined_where_there_is_no_mass():
    model = walk(Poisson, prior=Normal(30, 1))
    x, dx = gauss_panels([20, 30, 40])
    truth = by_quadrature(x, dx, stats.norm.pdf(x, 30), None, [stats.poisson.pmf(25, x)])

    assert_within(zk.filter(model, {"t": [0], "y": [25]}), truth, 1e-6)


@pytest.mark.parametrize("tol", [0, np.nan, 1e-20, -1, "small"])
def test_a_tolerance_out_of_range_is_refused(tol):
    with pytest.raises(zk.InputError, match="from 1e-12 to 1"):
        zk.filter(OU, UNIT_GAPS, tol=tol)


@pytest.mark.slow
def test_a_far_mode_is_kept_where_the_noise_is_far_below_a_cell():
    """The mode at -3 lies 37 nats down and 120 sds away, until the input tells the two apart."""
    u, y = np.repeat([0, 1], [40, 11]), np.repeat([9, 6], [40, 11])
    observations = {"y": lambda x, t, p: Normal(x[0] ** 2 + p.u * x[0], 2)}
    model = zk.Model(
        "x", diffusion=0.003, prior=Normal(3, 0.7), observations=observations, data=zk.Layout(inputs=["u"])
    )
    x, kernel = np.arange(-6, 8, 0.002), 0.002 * stats.norm.pdf(0.002 * np.arange(-20, 21), 0, 0.003)
    masses = 0.002 * stats.norm.pdf(x, 3, 0.7)
    for row in range(51):
        masses = (np.convolve(masses, kernel, "same") if row else masses) * stats.norm.pdf(y[row], x**2 + u[row] * x, 2)
    result = zk.filter(model, {"t": np.arange(51), "y": y, "u": u}, tol=6e-5)
    assert abs(result.loglik - np.log(masses.sum())) < 6e-5
