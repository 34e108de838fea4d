"""Transitions and stationary laws against closed forms, high precision and ODE solves."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from linear import exact_transition, general, rounded, system, table
from scipy.integrate import solve_ivp
from scipy.linalg import solve_continuous_lyapunov, solve_discrete_lyapunov

from zakai.laws import Normal, Point, Stationary
from zakai.model.feynman_kac import bind
from zakai.numerics.trees import take
from zakai.transitions import affine

model = cache(lambda dim: general(dim, 1))


@pytest.fixture(autouse=True)
def float64(unoptimised):
    with jax.enable_x64(True):
        yield


@partial(jax.jit, static_argnums=(0, 1))
def call(f, system, params, row):
    return f(bind(system, params), row)


def step(t, gap):
    return take(table([t]).rows, 0)._replace(dt=np.float64(gap))


def constants(F, u, C):
    d = len(u)
    unused = dict(m=np.zeros(d), P=np.eye(d), H=np.ones((1, d)), c=np.zeros(1), R=np.eye(1))
    return dict(F=np.array(F, float), u=np.array(u, float), C=np.array(C, float), **unused)


@pytest.mark.parametrize("gap", [0, 1e-9, 1e-3, 0.49, 30, 1e6])
@pytest.mark.parametrize(
    "F, u, C",
    [
        ([[-1]], [1e8], [[1e-8]]),
        ([[0]], [2], [[3]]),
        ([[0, 1], [0, 0]], [0, 1], [[0, 0], [0, 1]]),
        ([[-1, 0], [1e6, -1e6]], [1e8, 0], [[1, 0], [0, 1e3]]),
        ([[-1e-6, 0], [1e6, -1e6]], [1, 1], [[1, 0], [0, 1]]),
        ([[-1, 1e12], [0.5e-12, -2]], [1e6, 1e-6], [[1e6, 0], [0, 1e-6]]),
    ],
)
def test_every_entry_is_accurate_relative_to_itself(F, u, C, gap):
    found = call(affine.transition, model(len(u)), constants(F, u, C), step(0, gap))
    for ours, truth in zip(found, exact_transition(F, u, C, gap), strict=True):
        np.testing.assert_allclose(ours, rounded(truth).reshape(ours.shape), rtol=1e-13, atol=1e-300)


def test_an_oscillator_keeps_its_phase_over_many_turns():
    A, _, Q = call(affine.transition, model(2), constants([[0, 1], [-1, 0]], [0, 0], np.eye(2)), step(0, 1e4))
    np.testing.assert_allclose(A[0], [np.cos(1e4), np.sin(1e4)], atol=1e-11)
    np.testing.assert_allclose(Q / 1e4, np.eye(2), atol=1e-11)


def test_gradients_of_a_batch_agree_with_differences():
    params, rows = constants([[0, 1], [0, 0]], [1, 2], np.eye(2)), table([0, 1e-3, 1, 20]).rows

    def total(k):
        bent = params | {"F": params["F"] - k * jnp.array([[0, 0], [1, 0.5]])}
        return sum(a.sum() for a in jax.vmap(lambda row: call(affine.transition, model(2), bent, row))(rows))

    both = jax.jit(jax.value_and_grad(total))
    for k in (0.0, 2.0):
        np.testing.assert_allclose(both(k)[1], (both(k + 1e-7)[0] - both(k - 1e-7)[0]) / 2e-7, rtol=1e-6)


def test_varying_coefficients_agree_with_the_moment_equations():
    def F(t):
        return jnp.array([[-1, 1 + t], [-jnp.cos(t), -20 * t]])

    def u(t):
        return jnp.array([jnp.sin(3 * t), 1])

    def C(t):
        return jnp.array([[jnp.exp(-t)], [t]])

    @jax.jit
    def slope(t, y):
        A, shift, Q = y[:4].reshape(2, 2), y[4:6], y[6:].reshape(2, 2)
        return jnp.r_[(F(t) @ A).ravel(), F(t) @ shift + u(t), (F(t) @ Q + Q @ F(t).T + C(t) @ C(t).T).ravel()]

    truth = solve_ivp(slope, (1, 2), np.r_[1.0, 0, 0, 1, np.zeros(6)], "DOP853", rtol=1e-13, atol=1e-15).y[:, -1]
    varying = system(2, drift=lambda x, t, p: F(t) @ x + u(t), diffusion=lambda x, t, p: C(t))
    found = call(affine.transition, varying, {}, step(2, 1))
    np.testing.assert_allclose(np.concatenate([np.ravel(a) for a in found]), truth, atol=1e-12)


FORCED = system(drift=lambda x, t, p: p["k"] * (jnp.sin(t) - x), diffusion=lambda x, t, p: jnp.exp(t)[None, None])


@pytest.mark.parametrize("k", [1e-3, 1, 15, 300, 1e6, 1e12])
def test_forcing_is_followed_however_stiff_the_system(k):
    A, shift, Q = call(affine.transition, FORCED, {"k": float(k)}, step(2, 2))
    np.testing.assert_allclose(A, np.exp(-2 * k), rtol=1e-13)
    np.testing.assert_allclose(shift, k * (k * np.sin(2) - np.cos(2) + np.exp(-2 * k)) / (1 + k**2), rtol=1e-13)
    np.testing.assert_allclose(Q, (np.exp(4) - np.exp(-4 * k)) / (2 + 2 * k), rtol=1e-13)


def test_a_jump_at_a_time_that_is_a_parameter_is_exact_and_differentiable():
    infusion = system(drift=lambda x, t, p: jnp.where(t < p["T"], 1.0, 0.0) - x)
    shift = jax.jit(jax.value_and_grad(lambda T: call(affine.transition, infusion, {"T": T}, step(3, 3)).shift[0]))
    for T in (0.1, 1.5, 2.9, 3.0):
        np.testing.assert_allclose(shift(T), [np.exp(T - 3) - np.exp(-3), np.exp(T - 3)], rtol=1e-12)


def test_so_is_the_end_of_a_dose_that_repeats():
    daily = system(drift=lambda x, t, p: jnp.where(t % 24 < p["T"], 1.0, 0.0) - x)
    shift = jax.jit(jax.value_and_grad(lambda T: call(affine.transition, daily, {"T": T}, step(51, 3)).shift[0]))
    for T in (0.1, 2.999, 3.0):
        np.testing.assert_allclose(shift(T), [np.exp(T - 3) - np.exp(-3), np.exp(T - 3)], rtol=1e-12)


def test_the_stationary_law_solves_lyapunovs_equation():
    F, u, C = np.array([[-0.01, 1], [-1, -0.02]]), np.array([1.0, 2]), np.array([[0.0, 0], [0, 1]])
    mean, cov = call(affine.stationary, model(2), constants(F, u, C), step(0, 0))
    np.testing.assert_allclose(mean, np.linalg.solve(F, -u), rtol=1e-12)
    np.testing.assert_allclose(cov, solve_continuous_lyapunov(F, -C @ C.T), rtol=1e-11)


@pytest.mark.parametrize(
    "F", [[[0]], [[1]], [[0, 1], [-1, 0]], [[-1, 1], [1, -1]], [[-1, 0], [0, 1e-9]], np.zeros((2, 2))]
)
def test_a_model_that_does_not_settle_has_no_stationary_law(F):
    d = len(F)
    assert np.isnan(call(affine.stationary, model(d), constants(F, np.zeros(d), np.eye(d)), step(0, 0))[1]).all()


def test_a_velocity_can_be_stationary_though_its_position_is_not():
    walk = system(
        2,
        drift=lambda x, t, p: jnp.array([x[1], 2 * (3 - x[1])]),
        diffusion=lambda x, t, p: jnp.array([[0.0], [4.0]]),
        prior=lambda x, t, p: (Normal(0, 1), Stationary()),
    )
    mean, cov = call(affine.stationary, walk, {}, step(0, 0))
    np.testing.assert_allclose([mean[1], cov[1, 1]], [3, 4], rtol=1e-14)


def test_a_chain_settles_and_moves_once_a_row():
    chain = system(2, next=lambda x, t, p: (Normal(1 + t + 0.5 * x[0] + 0.3 * x[1], 2), Point(x[0])))
    A, Q = np.array([[0.5, 0.3], [1, 0]]), np.diag([4.0, 0])
    mean, cov = call(affine.stationary, chain, {}, step(0, 0))
    np.testing.assert_allclose(mean, [5, 5], rtol=1e-14)
    np.testing.assert_allclose(cov, solve_discrete_lyapunov(A, Q), rtol=1e-13)

    def shift(row):
        return call(affine.transition, chain, {}, row).shift[0]

    later = step(7, 0)._replace(starts_series=np.False_, is_lead_in=np.False_)
    assert [shift(row) for row in (step(7, 0), step(7, 3), later, later._replace(is_row=np.False_))] == [0, 5, 8, 0]
