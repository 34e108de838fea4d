"""The grid filter in two and three states."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from closed_forms import assert_within, by_quadrature, gauss_panels
from generated import case
from scipy import stats

import zakai as zk
from zakai.core.lost_modes import rises_again
from zakai.laws import Gamma, LogNormal, MultiNormal, Normal, Poisson, Uniform, VonMises


def moments(result):
    return result.loglik, result.mean, result.sd


def side_by_side(*results):
    """The answer for independent states."""
    loglik, means, sds = zip(*map(moments, results), strict=True)
    return sum(loglik), np.hstack(means), np.hstack(sds)


@pytest.mark.parametrize("seed", [0, 2, 5, 7, 8])
def test_generated_nonlinear_problems(seed):
    model, data, tol, truth = case(seed)

    assert_within(zk.filter(model, data, tol=tol), truth, tol, slack=3e-8)


TRACK = zk.Model(
    ["x", "v"],
    parameters={"k": 0.5, "s": 1.0, "r": 0.5, "x0": 0.0, "sd0": 1.0, "v0": 0.0},
    drift=lambda x, t, p: jnp.array([x[1], p.k * (p.v0 - x[1])]),
    diffusion=lambda x, t, p: jnp.array([0, p.s]),
    prior=lambda x, t, p: Normal(jnp.array([p.x0, p.v0]), jnp.array([p.sd0, 1])),
    observations={"y": lambda x, t, p: Normal(x[0], p.r)},
)
T, Y = np.arange(4.0), np.array([0.2, 0.9, 0.4, 0.1])


@pytest.mark.parametrize(
    ("values", "t", "y"),
    [
        ({"r": 1e-6}, T, Y),
        ({"sd0": 1e6, "r": 0.01}, T, Y + 1e5),
        ({"v0": 500.0, "x0": 1e7}, T, 1e7 + 500 * T + Y),
        ({}, [0, 1e-9, 1, 1e6], Y),
        ({"k": 1e5, "s": 1e5}, T, Y),
        pytest.param({}, T, [0.2, 0.9, 20, 0.1], marks=pytest.mark.slow),
        ({}, [0, 0, 1, 1], Y),
    ],
    ids=["sharp data", "wide prior", "travels far", "extreme gaps", "stiff", "outlier", "equal times"],
)
def test_hard_linear_problems(values, t, y):
    model, data = TRACK.with_parameters(**values), {"t": t, "y": y}
    exact = zk.filter(model, data, method="kalman")

    assert_within(zk.filter(model, data, method="grid", tol=1e-3), moments(exact), 1e-3, exact.loglik_error)


def test_the_joint_law_has_the_exact_density_marginals_and_draws():
    data, levels = {"t": T, "y": Y}, [0.05, 0.5, 0.95]
    exact, result = (zk.filter(TRACK, data, method=method) for method in ("kalman", "grid"))
    law, gaussian = result.law(2), exact.law(2)
    points = gaussian.sample(5, seed=0)

    np.testing.assert_allclose(result.quantiles(levels), exact.quantiles(levels), atol=1e-3)
    np.testing.assert_allclose(law.pdf(points), gaussian.pdf(points), atol=1e-3)
    assert law.expect(np.prod) == pytest.approx(gaussian.cov[0, 1] + gaussian.mean.prod(), abs=1e-3)
    assert stats.kstest(law.sample(4000, seed=0)[:, 1], gaussian.marginal(1).cdf).pvalue > 0.01


def test_a_running_total_restarts_and_a_known_state_stays_known():
    # With z = asinh(x) an Ornstein–Uhlenbeck process, the total of z between rows is linear in z.
    def build(inner, drift, diffusion):
        return zk.Model(
            ["x", "total"],
            drift=lambda x, t, p: jnp.array([drift(x[0]), inner(x[0])]),
            diffusion=lambda x, t, p: jnp.array([diffusion(x[0]), 0]),
            prior=[0.0, 0.0],
            after_row=lambda x, t, p: x * jnp.array([1, 0]),
            observations={"y": lambda x, t, p: Normal(x[1], 0.2)},
        )

    bent = build(jnp.arcsinh, lambda x: x / 8 - jnp.arcsinh(x) * jnp.hypot(1, x), lambda x: jnp.hypot(1, x) / 2)
    data = {"t": T, "y": Y / 2}
    exact, result = zk.filter(build(lambda z: z, lambda z: -z, lambda z: 0.5), data), zk.filter(bent, data, tol=1e-3)

    assert abs(result.loglik - exact.loglik) <= result.loglik_error
    assert (abs(result.mean[:, 1] - exact.mean[:, 1]) <= 1e-3 * exact.sd[:, 1]).all()
    assert (result.sd[0] == 0).all()


WELL = None, lambda x, t: x - x**3 + 0.3 * jnp.sin(2 * t), lambda x: 0.7, Normal(0, 0.7), lambda x: Normal(x, 0.5)


def independent(tol, **parts):
    """Filter independent states, each given as (range, drift, diffusion, prior, sensor)."""
    states, drifts, diffusions, priors, sensors = zip(*parts.values(), strict=True)
    model = zk.Model(
        dict(zip(parts, states, strict=True)),
        drift=lambda x, t, p: jnp.array([f(x[i], t) for i, f in enumerate(drifts)]),
        diffusion=lambda x, t, p: jnp.array([f(x[i]) for i, f in enumerate(diffusions)]),
        prior=list(priors),
        observations={f"{name}_seen": lambda x, t, p, i=i: sensors[i](x[i]) for i, name in enumerate(parts)},
    )
    return zk.filter(model, {"t": T / 2, "a_seen": Y, "b_seen": -Y}, tol=tol)


well_alone = cache(lambda: independent(1e-6, b=WELL))


def pair(*part, tol=1e-3):
    """A state of some kind beside an independent, forced double well has the answers of each alone."""
    truth = side_by_side(independent(1e-6, a=part), well_alone())
    assert_within(independent(tol, a=part, b=WELL), truth, tol, slack=2e-6)


@pytest.mark.slow
def test_a_circle():
    pair(
        zk.State(period=2 * np.pi),
        lambda x, t: 3 + jnp.sin(x),
        lambda x: 0.8,
        Uniform(-np.pi, np.pi),
        lambda x: VonMises(x, 2),
    )


def test_a_reflecting_wall():
    pair(zk.State(min=0), lambda x, t: -0.5 * x, lambda x: 0.5, Normal(0.3, 0.5), lambda x: Normal(x, 0.4), tol=0.03)


def test_multiplicative_noise():
    pair(zk.State(min=0), lambda x, t: x * (1 - x), lambda x: 0.5 * x, LogNormal(-0.5, 0.5), lambda x: Normal(x, 0.3))


@pytest.mark.slow
def test_a_likelihood_with_jumps():
    pair(None, lambda x, t: -x, lambda x: 0.8, Normal(0, 1), lambda x: Uniform(x - 0.5, x + 0.5))


@pytest.mark.parametrize("gaussian", [True, False])
def test_chains(gaussian):
    # The second state is the first one's previous value, so the first alone is a chain with the same likelihood.
    def step(x):
        return Normal(1 + jnp.sin(x), 0.4) if gaussian else Gamma(12, 12 / (1.2 + jnp.sin(x)))

    model = zk.Model(
        {"x": None if gaussian else zk.State(min=0), "lag": None},
        next=[lambda x, t, p: step(x[0]), lambda x, t, p: x[0]],
        prior=MultiNormal([1.5, 0], [[0.04, 0.01], [0.01, 1]]) if gaussian else [Normal(1.5, 0.2), 0.0],
        observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
    )
    x, dx = gauss_panels([-4, 0, 1, 3, 12])
    mean = np.sin(x[:, None])
    kernel = stats.norm.pdf(x, 1 + mean, 0.4) if gaussian else stats.gamma.pdf(x, 12, scale=(1.2 + mean) / 12)
    likelihoods = stats.norm.pdf(1 + Y[:, None], x, 0.5)
    loglik, mean, sd = by_quadrature(x, dx, stats.norm.pdf(x, 1.5, 0.2), lambda k: kernel, likelihoods)

    result = zk.filter(model, {"t": T, "y": 1 + Y}, tol=1e-3)

    assert abs(result.loglik - loglik) <= result.loglik_error
    assert (abs(result.mean[:, 0] - mean) <= 1e-3 * sd).all()


OSCILLATOR = zk.Model(
    2,
    drift=lambda x, t, p: jnp.array([x[1], -(x[0] ** 3) - 2 * x[1]]),
    diffusion=[0, 1],
    prior=[Normal(0, 1)] * 2,
    observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
)


@pytest.mark.slow
def test_a_long_gap_ends_in_the_stationary_law():
    # Boltzmann's law, exp(-4 (x⁴/4 + v²/2)).
    x, dx = gauss_panels([-4, 0, 4])
    loglik, mean, sd = by_quadrature(x, dx, np.exp(-(x**4)), None, [stats.norm.pdf(0.6, x, 0.5)])

    result = zk.filter(OSCILLATOR, {"t": [0, 40], "y": [np.nan, 0.6]}, tol=1e-2)

    assert abs(result.loglik - loglik) <= result.loglik_error
    assert (abs(result.sd[-1] - [sd[0], 0.5]) <= 1e-2 * result.sd[-1]).all()
    assert result.mean[-1, 0] == pytest.approx(mean[0], abs=1e-2 * sd[0])


def test_too_much_work_is_refused_with_the_row_and_the_reason():
    with pytest.raises(zk.AccuracyError, match="row 3: .*too fast for the gaps"):
        zk.filter(OSCILLATOR, {"t": [0, 1, 1e9], "y": [0, 0.6, 0]}, tol=1e-2)


def test_undefined_mass_is_reported_even_far_from_the_posterior():
    model = zk.Model(2, diffusion=1.0, prior=[Normal(50, 30)] * 2, observations={"y": lambda x, t, p: Poisson(x[0])})

    with pytest.raises(zk.ModelError, match="Poisson.*negative.*x0 = -"):
        zk.filter(model, {"t": [0], "y": [90]})


def test_four_states_are_refused():
    model = zk.Model(4, diffusion=1.0, prior=[Normal(0, 1)] * 4, observations={"y": lambda x, t, p: Normal(x[0], 1)})

    with pytest.raises(zk.ModelError, match="1 to 3 states"):
        zk.filter(model, {"t": T, "y": Y}, method="grid")


def test_a_far_mode_that_gains_steadily_is_kept():
    """Until u turns on, x and -x fit alike. Then each row gives 4 nats to -3, which the prior puts 37 nats down."""
    model = zk.Model(
        2,
        prior=[Normal(3, 0.7), Normal(0, 1)],
        observations={"y": lambda x, t, p: Normal(x[0] * (x[0] + p.u), 2)},
        data=zk.Layout(inputs=("u",)),
    )
    t = np.arange(51)
    u, y = 1.0 * (t >= 40), 9.0 - 3 * (t >= 40)
    x, dx = np.linspace(-5, 5, 20001, retstep=True)
    logs = stats.norm.logpdf(x, 3, 0.7) + stats.norm.logpdf(y[:, None], x * (x + u[:, None]), 2).sum(0)
    found = zk.filter(model, {"t": t, "u": u, "y": y}, tol=1e-2)
    assert found.loglik == pytest.approx(np.logaddexp.reduce(logs) + np.log(dx), abs=1e-2)


def test_a_likelihood_that_overflows_has_no_second_mode():
    assert not rises_again(np.array([0, -1, -1e305, -1e300])).any()
    assert rises_again(np.array([0, -5, -1]))[-1]
