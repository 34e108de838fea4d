"""The Kalman filter against published values, a dense joint Gaussian, and the same filter in 120 digits."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear import exact_filter, general, system, table
from scipy.stats import multivariate_normal, norm

from zakai.core.error import ROUNDING
from zakai.core.problem import Problem
from zakai.laws import MultiNormal, Normal, Point, Stationary
from zakai.model.feynman_kac import bind
from zakai.model.system import Observation
from zakai.numerics.trees import take
from zakai.solvers.kalman.solver import Kalman

model = cache(general)
NAN = np.nan


@pytest.fixture(autouse=True)
def float64(unoptimised):
    with jax.enable_x64(True):
        yield


def attempt(system, data, params=None):
    with np.errstate(all="ignore"):
        return next(Kalman().solutions(Problem(bind(system, params or {}), data, 1e-6)))


def traced(plan):
    return lambda params: plan.combine([run.traced(params) for run in plan.runs], jnp).loglik.sum()


def read(*laws):
    return tuple(Observation((f"y{i}",), law) for i, law in enumerate(laws))


def noise(*sd):
    return lambda x, t, p: jnp.diag(jnp.array(sd, float))


def compare(params, data, error=1e-9, moments=1e-9):
    """Check against the truth, and that the estimated error covers the true one and is under `error`."""
    params = {name: np.array(value, float) for name, value in params.items()}
    found = attempt(model(*params["H"].shape[::-1]), data, params).estimate
    loglik, mean, sd = exact_filter(params, data.rows)
    assert abs(found.loglik.sum() - loglik) <= found.loglik_error + 1e-15 * abs(loglik)
    assert found.loglik_error <= error + ROUNDING * abs(loglik)
    assert (abs(found.mean - mean) <= moments * sd + ROUNDING * abs(mean)).all()
    np.testing.assert_allclose(found.sd, sd, rtol=moments)


def test_the_ornstein_uhlenbeck_value():
    ou = system(drift=lambda x, t, p: -x, diffusion=noise(1), observations=read(lambda x, t, p: Normal(x[0], 0.5)))
    found = attempt(ou, table([0.5, 1, 1.5], [1, -0.5, 0.3], start=0)).estimate
    ours = found.mean[-1, 0], found.sd[-1, 0] ** 2, found.loglik.sum()
    np.testing.assert_allclose(ours, [0.148310785448, 0.149474164479, -3.610213925895], rtol=0, atol=1e-11)


ONE = dict(F=[[-1]], u=[0], C=[[2**0.5]], m=[0], P=[[1]], H=[[1]], c=[0], R=[[0.25]])


@pytest.mark.parametrize(
    "changes, t, y, error",
    [
        ({}, [0, 0, 1e-9, 1e-3, 1e6], [0.3, 0.5, 0.4, 0.1, -0.6], 1e-12),
        ({}, [0, 0.1, 0.2, 0.3], [0.3, -0.2, 742, 0], 1e-12),
        (dict(P=[[0]], m=[1.5]), [0, 1e-4, 1], [1.2, 1.7, 0.4], 1e-12),
        (dict(R=[[1e-24]]), [0, 1, 2], [0.3, -0.2, 0.5], 1e-12),
        (dict(C=[[1e-30]], P=[[1e-60]], R=[[1e-60]]), [0, 1, 3], [3e-30, 1e-30, 0], 1e-12),
        (dict(F=[[0]], P=[[1e12]], R=[[1e-4]]), [0, 1, 2], [123456.5, 123457.25, 123456], 1e-8),
        (dict(u=[1e8], m=[1e8 + 2], R=[[1]]), [5, 6, 8], [1e8 + 3, 1e8 + 1, 1e8], 1e-6),
        (dict(F=[[0]], u=[0.1], C=[[0]], m=[1e8]), np.arange(60), 1e8 + 0.12 * np.arange(60), 1e-4),
    ],
)
def test_one_state_at_extremes(changes, t, y, error):
    compare(ONE | changes, table(t, y), error)


THREE = dict(u=np.zeros(3), m=np.zeros(3), P=np.eye(3), H=np.eye(2, 3), c=np.zeros(2), R=np.eye(2))
CHAIN, EXCHANGE = np.eye(3, k=1), np.array([[-1e6, 1e6, 0], [1e6, -1e6 - 0.3, 0], [0, 1, -1]])


@pytest.mark.parametrize(
    "changes, error",
    [
        (dict(F=CHAIN, C=np.diag([0, 0, 1]), P=1e12 * np.eye(3), H=[[1, 0, 0], [1, 0.5, 0]], R=1e-4 * np.eye(2)), 1e-9),
        (dict(F=0 * CHAIN, C=np.eye(3), P=1e12 * np.eye(3), H=[[1, 1, 0], [0.3, 0, 1]], R=1e-4 * np.eye(2)), 1e-9),
        (dict(F=CHAIN, C=np.diag([0, 0, 1]), P=np.zeros((3, 3))), 1e-11),
        (dict(F=-np.eye(3), C=np.outer([1, 2, 3], [1, 0, 0]), P=np.outer([1, 2, 3], [1, 2, 3])), 1e-11),
        (dict(F=EXCHANGE, C=np.eye(3)), 1e-6),
    ],
    ids=["wide prior", "unobservable", "known start", "rank one", "fast exchange"],
)
def test_three_states_at_extremes(changes, error):
    y = [[0.3, NAN], [0.4, NAN], [NAN, NAN], [1.5, 1.9], [NAN, 2.5], [3.1, 3.3]]
    compare(THREE | changes, table([0, 0.7, 1, 1.9, 3, 3.3], y), error)


def random_case(seed):
    """Random dynamics, units, offsets, sharpness and gaps, with data drawn near the model's mean."""
    rng = np.random.default_rng(seed)
    unit, offset = 10 ** rng.uniform(-6, 6, 3), rng.normal(size=3) * 10 ** rng.uniform(-2, 5)
    F = rng.normal(size=(3, 3)) * (rng.random((3, 3)) < 0.6)
    F -= np.eye(3) * max(np.linalg.eigvals(F).real.max() + rng.choice([0, 0.5]), 0)
    C, P, R, H = (rng.normal(size=shape) for shape in ((3, 3), (3, 3), (2, 2), (2, 3)))
    C, P = unit[:, None] * C * (rng.random(3) < 0.6), unit[:, None] * P * 10 ** rng.uniform(-3, 5)
    R *= 10 ** rng.uniform(-3, 1)
    y = np.where(rng.random((8, 2)) < 0.2, NAN, H @ offset + 1 + rng.normal(size=(8, 2)))
    params = dict(F=unit[:, None] * F / unit, u=-unit * (F @ offset), C=C, m=unit * offset, P=P @ P.T, H=H / unit)
    return params | dict(c=np.ones(2), R=R @ R.T), table(np.cumsum(rng.choice(10 ** rng.uniform(-3, 1, 3), 8)), y)


@pytest.mark.parametrize("seed", range(20))
def test_the_error_estimate_covers_the_error_on_random_models(seed):
    compare(*random_case(seed), error=np.inf, moments=1e-6)


def test_series_inputs_and_doses_agree_with_the_joint_gaussian():
    dosed = system(
        2,
        inputs=("u",),
        next=lambda x, t, p: (Normal(0.8 * x[0] + p["u"] * x[1] + t, 0.5), Point(x[0])),
        prior=lambda x, t, p: (Normal(p["u"], 2), Normal(0.5 * x[0], 1)),
        after_row=lambda x, t, p: jnp.array([x[0] + p["u"], -x[1]]),
        observations=read(lambda x, t, p: Normal(x[0] + t * x[1], p["u"]), lambda x, t, p: Normal(x[1] - 1, 0.3)),
    )
    t, u = np.array([0, 1, 1, 4, 2, 3]), np.array([0.5, 0.2, 0.9, 0.4, 1.1, 0.6])
    y = np.array([[1, NAN], [0.2, 0.1], [NAN, NAN], [3, -1], [NAN, 2], [1, 0.5]])

    def readings(z):
        out = []
        for k, (a, b, c, d) in enumerate(z.reshape(6, 4)):
            if k in (0, 4):
                x = u[k] + 2 * a, 0.5 * (u[k] + 2 * a) + b
            else:
                x = 0.8 * (x[0] + u[k - 1]) - u[k - 1] * x[1] + t[k - 1] + 0.5 * a, x[0] + u[k - 1]
            out += [x[0] + t[k] * x[1] + u[k] * c, x[1] - 1 + 0.3 * d]
        return np.array(out)[~np.isnan(y.ravel())]

    mean = readings(np.zeros(24))
    root = np.array([readings(z) - mean for z in np.eye(24)])
    found = attempt(dosed, table(t, y, inputs=u, first=(0, 4))).estimate
    truth = multivariate_normal.logpdf(y[~np.isnan(y)], mean, root.T @ root)
    np.testing.assert_allclose(found.loglik.sum(), truth, rtol=1e-12)


def test_series_that_share_a_stationary_prior_add_up():
    ou = system(drift=lambda x, t, p: 1 - x, diffusion=noise(2**0.5), prior=lambda x, t, p: (Stationary(),))
    plan, found, *_ = attempt(ou, table([0, 5, 2], [0.3, 2, -1], first=(0, 1, 2)))
    assert plan.runs[0].kernel.same_prior
    np.testing.assert_allclose(found.loglik, norm.logpdf([0.3, 2, -1], 1, 2**0.5), rtol=1e-14)


def test_a_state_given_a_very_wide_one_keeps_its_own_spread():
    pair = system(
        2,
        prior=lambda x, t, p: (Normal(0, 1e9), Normal(x[0], 0.01)),
        observations=read(lambda x, t, p: Normal(x[1] - x[0], 0.01)),
    )
    found = attempt(pair, table([0], [0.03])).estimate
    np.testing.assert_allclose(found.loglik, norm.logpdf(0.03, scale=0.01 * 2**0.5), rtol=1e-13)


def test_reusing_the_gain_changes_neither_value_nor_gradient():
    pair = system(
        2,
        drift=lambda x, t, p: jnp.array([x[1] - p["a"] * x[0], -x[1]]),
        diffusion=noise(0.3, 1),
        prior=lambda x, t, p: (Stationary(),) * 2,
    )
    y = np.random.default_rng(0).normal(size=600)
    y[250] = NAN
    t = np.arange(600) / 2 + (np.arange(600) > 400)
    plan, found, *_ = attempt(pair, table(t, y), {"a": 0.7})
    assert plan.runs[0].kernel.settles

    def dense(a):
        lag = abs(t[:, None] - t)[~np.isnan(y)][:, ~np.isnan(y)]
        cov = 0.09 * np.exp(-a * lag) / (2 * a) + (np.exp(-a * lag) / a - np.exp(-lag)) / (2 * (1 - a**2))
        cov += np.eye(len(lag))
        return -(y[~np.isnan(y)] @ np.linalg.solve(cov, y[~np.isnan(y)]) + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2

    np.testing.assert_allclose(found.loglik.sum(), dense(0.7), rtol=1e-13)
    slope = jax.jit(jax.grad(traced(plan)))({"a": 0.7})["a"]
    np.testing.assert_allclose(slope, (dense(0.7 + 1e-5) - dense(0.7 - 1e-5)) / 2e-5, rtol=1e-7)


def test_derivatives_are_right_with_singular_covariances_and_zero_gaps():
    singular = system(
        2,
        next=lambda x, t, p: (MultiNormal(p["a"] * x, jnp.outer(*[jnp.array([1, p["a"]])] * 2)),),
        prior=lambda x, t, p: (Point(p["a"]), Point(0.0)),
        observations=read(lambda x, t, p: Normal(x[0] + x[1], p["a"])),
    )
    plan = attempt(singular, table([0, 0, 1, 2], [0.3, 0.1, NAN, 2]), {"a": 0.7}).plan
    with np.errstate(all="ignore"):
        low, middle, high = (plan.estimate({"a": 0.7 + h}).loglik.sum() for h in (-1e-4, 0, 1e-4))
    first, second = jax.jit(lambda a: jax.jvp(jax.grad(lambda a: traced(plan)({"a": a})), (a,), (1.0,)))(0.7)
    np.testing.assert_allclose([first, second], [(high - low) / 2e-4, (high - 2 * middle + low) / 1e-8], rtol=1e-6)


def test_a_narrow_pulse_is_found_and_followed_when_it_moves():
    pulse = system(drift=lambda x, t, p: jnp.exp(-(((t - p["T"]) / 1e-6) ** 2))[None] / 1e-6, diffusion=noise(0.1))
    plan, found, *_ = attempt(pulse, table([1000], [2.0], start=0), {"T": 412.3})
    truth = norm.logpdf(2, np.sqrt(np.pi), np.sqrt(12))
    assert abs(found.loglik.sum() - truth) <= found.loglik_error < 1e-6
    for T in (3.0, 412.30001, 777.7):
        moved = plan.estimate({"T": T})
        assert abs(moved.loglik.sum() - truth) <= moved.loglik_error


def test_a_fast_oscillator_under_forcing_is_not_damped():
    driven = system(
        2,
        drift=lambda x, t, p: jnp.array([40 * x[1], t - 40 * x[0]]),
        prior=lambda x, t, p: (Point(1.0), Point(0.0)),
    )
    found = attempt(driven, table([5], [0.0], start=0)).estimate
    np.testing.assert_allclose(found.mean[0, 0], np.cos(200) + 5 / 40 - np.sin(200) / 1600, atol=1e-12)


def test_many_states_agree_with_independent_filters():
    rates, y = np.linspace(0.1, 3, 30), np.random.default_rng(1).normal(size=(4, 30))
    turn = np.linalg.qr(np.random.default_rng(2).normal(size=(30, 30)))[0]
    eye, t = np.eye(30), [0, 0.3, 1, 4]
    params = dict(F=-(turn * rates) @ turn.T, u=0 * rates, C=eye, m=0 * rates, P=eye, H=turn.T, c=0 * rates, R=eye)
    found = attempt(model(30, 30), table(t, y), params).estimate
    one = {name: np.array(value, float) for name, value in (ONE | dict(C=[[1]], R=[[1]])).items()}
    truth = sum(exact_filter(one | {"F": -k[None, None]}, table(t, y[:, i]).rows)[0] for i, k in enumerate(rates))
    np.testing.assert_allclose(found.loglik.sum(), truth, rtol=1e-13)


def test_laws_and_quantiles():
    known = system(prior=lambda x, t, p: (Point(2.0),), diffusion=noise(3))
    _, method, _, notes, _ = next(attempt(known, table([0, 4])).plan.runs[0].chunks({}, snapshots=True))
    start, end = (method.law(take(notes, row)) for row in (0, 1))
    assert isinstance(start, Point) and (start.value, end.loc, end.scale) == (2, 2, 6)
    np.testing.assert_allclose(method.quantiles(notes, np.array([0.05]))[:, 0, 0], [2, norm.ppf(0.05, 2, 6)])


def test_a_million_rows():
    k = np.arange(10**6)
    ou = system(drift=lambda x, t, p: -x, diffusion=noise(2**0.5), observations=read(lambda x, t, p: Normal(x[0], 0.5)))
    found = attempt(ou, table(k / 8 + k % 3 / 32, np.sin(k / 50) + (37 * k % 101 - 50) / 100)).estimate
    np.testing.assert_allclose(found.loglik.sum(), -779659.855221, rtol=0, atol=1e-6)
    np.testing.assert_allclose([found.mean[-1, 0], found.sd[-1, 0]], [0.51365867, 0.35357533], rtol=0, atol=1e-8)
    assert found.loglik_error < 1e-7
