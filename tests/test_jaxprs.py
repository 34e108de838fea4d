"""Degrees and switches of functions whose form is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from zakai.numerics.jaxprs import AFFINE, CONSTANT, UNKNOWN, ZERO, degree, degrees, delays, landmarks, switches

X, P = np.array([0.3, -1.2, 2.0]), np.array([1.5, 0.7, -0.4])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(
    "f",
    [
        lambda x, p: p * (1 - x) / jnp.exp(p),
        lambda x, p: jnp.outer(p, p) @ x + x.sum() + jnp.cumsum(x),
        lambda x, p: jnp.roll(x, 1) - x[::-1] + jnp.tile(x, 2)[1:4],
        lambda x, p: jnp.where(p > 0, x, 2 * x**1),
        lambda x, p: jnp.zeros(3).at[1].set(x[0]).at[2].add(x[-1]),
        lambda x, p: x[jnp.argmax(p)] + x[np.array([2, 0])],
        lambda x, p: jnp.diag(x).T.reshape(-1),
        lambda x, p: lax.cond(p[0] > 0, lambda: x, lambda: p),
        lambda x, p: jax.checkpoint(jax.jit(lambda x: jax.nn.softplus(p) * x))(x),
        lambda x, p: jnp.prod(jnp.stack([x[0], p[0]])[1:]) * x,
    ],
)
def test_affine_functions_are_recognised(f):
    assert degree(f, X, P) == AFFINE


@pytest.mark.parametrize(
    "f",
    [
        lambda x, p: x[0] * x[1],
        lambda x, p: p / x,
        lambda x, p: abs(x),
        lambda x, p: jax.nn.relu(x),
        lambda x, p: jnp.where(x > 1e9, 0, x),
        lambda x, p: x + 1e-300 * x**3,
        lambda x, p: x @ x,
        lambda x, p: x.astype(int) * 1.0,
        lambda x, p: x.astype(jnp.float32),
        lambda x, p: x.at[0].multiply(x[1]),
        lambda x, p: p[jnp.argmax(x)],
        lambda x, p: p.at[jnp.argmax(x)].set(1.0),
        lambda x, p: lax.cond(x[0] > 0, lambda: p, lambda: -p),
        lambda x, p: lax.fori_loop(0, 3, lambda _, y: y * x, p),
        lambda x, p: lax.stop_gradient(x),
        lambda x, p: x ** p[0],
        lambda x, p: 0 * jnp.log(x),
    ],
)
def test_nothing_else_is(f):
    assert degree(f, X, P) == UNKNOWN


def test_degrees_are_kept_element_by_element():
    found = degrees(lambda x, p: jnp.array([0.0, 0 * p[0], p[1], p[0] * x[0], x[1] ** 2]), X, np.zeros(3))
    assert found.tolist() == [ZERO, ZERO, CONSTANT, AFFINE, UNKNOWN]


def test_no_false_claim_about_random_expressions():
    rng = np.random.default_rng(0)
    operations = [jnp.add, jnp.subtract, jnp.multiply, lambda a, b: a / (2 + jnp.sin(b)), jnp.maximum]
    operations += [lambda a, b: jnp.concatenate([a[1:], b[:1]]), lambda a, b: jnp.where(a > 0, b, -b)]

    def expression(depth):
        if depth == 0:
            return [lambda x, p: x, lambda x, p: p, lambda x, p: p][rng.integers(3)]
        op, a, b = operations[rng.integers(len(operations))], expression(depth - 1), expression(rng.integers(depth))
        return lambda x, p: op(a(x, p), b(x, p))

    claims = 0
    for _ in range(100):
        f, (a, b, p) = expression(3), 3 * rng.normal(size=(3, 3))
        found = degrees(f, X, P)
        np.testing.assert_allclose((f(a, p) + f(b, p) - 2 * f((a + b) / 2, p))[found <= AFFINE], 0, atol=1e-10)
        np.testing.assert_array_equal((f(a, p) - f(b, p))[found <= CONSTANT], 0)
        claims += (found == AFFINE).sum()
    assert claims > 30


@pytest.mark.parametrize(
    "f, expected",
    [
        (lambda x, p: jnp.where(x < p, x, 1.0), [0.3 - 1.5]),
        (lambda x, p: jnp.maximum(x, 2) + abs(x - p), [0.3 - 2, 0.3 - 1.5]),
        (lambda x, p: jax.nn.relu(2 * x), [0.6]),
        (lambda x, p: jnp.floor(x), [np.sin(0.3 * np.pi)]),
        (lambda x, p: lax.cond(p > 0, jnp.sign, jnp.sin, x), [0.3]),
        (lambda x, p: abs(jnp.stack([x, p])), [0.3]),
        (lambda x, p: jnp.searchsorted(np.array([1.0, 2.0]), x), [0.3 - 1, 0.3 - 2]),
        (lambda x, p: jnp.argmax(jnp.stack([x, p, 2.0])), [0.3 - 1.5, 0.3 - 2]),
        (lambda x, p: jnp.copysign(p, x), [0.3]),
        (lambda x, p: jax.nn.softplus(x) * abs(p) + jnp.isnan(x), []),
    ],
)
def test_switches(f, expected):
    np.testing.assert_allclose(jax.jit(switches(f))(0.3, 1.5), expected, rtol=1e-15)


def test_the_knots_of_an_interpolation_are_switches():
    assert 0 in switches(lambda x: jnp.interp(x, np.array([0.0, 1.25, 4.0]), np.array([1.0, 3.0, 2.0])))(1.25)


def test_switches_can_be_mapped_and_differentiated():
    slopes = jax.vmap(jax.jacrev(switches(lambda x, p: abs(x * p - 1)), (0, 1)))(X, P)
    np.testing.assert_allclose(np.hstack(slopes), np.stack([P, X], 1))


def test_landmarks_and_delays_leave_out_the_state():
    def f(t, x, p):
        return jnp.exp(t - p) * x + jnp.where(t < 2, x - t, p)

    np.testing.assert_allclose(landmarks(f)(1.0, 5.0, 0.25), [0.75, np.exp(0.75), -1])
    np.testing.assert_allclose(delays(f)(1.0, 5.0, 0.25), [0.75])
