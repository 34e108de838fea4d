"""Interval arithmetic, exact derivatives and lower bounds, against mpmath, JAX and dense grids."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from zakai.numerics.precision import float64
from zakai.numerics.proofs.algebra import Unprovable, Variable
from zakai.numerics.proofs.enclosure import Boxes
from zakai.numerics.proofs.intervals import FUNCTIONS, Interval
from zakai.numerics.proofs.least import least
from zakai.numerics.proofs.tracing import Reader

X, Y = Variable("x"), Variable("y")
TRUE = {
    "sech2": lambda x: mpmath.sech(x) ** 2,
    "softplus": lambda x: mpmath.log1p(mpmath.exp(x)),
    "abs": abs,
    "sum": lambda x: x,
}


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"), mpmath.workdps(50):
        yield


@float64
def read(f, *variables):
    return Reader()(f, *variables)


def spans(rng, count=150):
    """Intervals of all sizes, and a point in each."""
    low, inside, high = np.sort(rng.normal(size=(3, count)) * 10.0 ** rng.integers(-9, 4, (3, count)), 0)
    return Interval(low, high), np.choose(rng.integers(3, size=count), [low, inside, high])


def assert_holds(found, truths):
    for low, high, truth in zip(found.low, found.high, truths, strict=True):
        assert isinstance(truth, mpmath.mpc) or low <= truth <= high


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_functions_enclose_their_true_values(kind):
    span, x = spans(np.random.default_rng(0))

    assert_holds(FUNCTIONS[kind](span), map(TRUE.get(kind) or getattr(mpmath, kind), map(mpmath.mpf, x)))


def test_arithmetic_encloses_its_true_values():
    rng = np.random.default_rng(1)
    (a, x), (b, y) = spans(rng), spans(rng)
    x, y = (np.array(list(map(mpmath.mpf, values))) for values in (x, y))

    assert_holds(a + b, x + y)
    assert_holds(a * b, x * y)
    assert_holds(Interval(-0.1, -0.1) * b, -mpmath.mpf(0.1) * y)
    for power in (2, 3, -1, -2, 0.5, -1.5):
        assert_holds(a**power, x**power)


def formula(rng, depth=3):
    """A random function of two numbers, defined everywhere."""
    if depth == 0:
        a, b, c = rng.normal(size=3) * (rng.random(3) < 0.7)
        return lambda x, y: (a or 1) * x + b * y + c
    f, g = formula(rng, depth - 1), formula(rng, int(rng.integers(depth)))
    outer = [
        jnp.add,
        jnp.multiply,
        lambda u, v: u * jnp.tanh(v),
        lambda u, v: u / (1 + v**2),
        lambda u, v: u * jnp.exp(-(v**2)),
        lambda u, v: jnp.sin(u) + jnp.arctan(v),
        lambda u, v: jnp.sqrt(1 + u**2) - jax.nn.softplus(v),
        lambda u, v: jnp.log(jax.nn.sigmoid(u)) + 1 / (2 + 3 * jnp.exp(jnp.tanh(v))),
    ][rng.integers(8)]
    return lambda x, y: outer(f(x, y), g(x, y))


@pytest.mark.parametrize("seed", range(10))
@float64
def test_a_derivative_is_jaxs_and_lies_within_its_bounds(seed):
    rng = np.random.default_rng(seed)
    f, points = formula(rng, 2), rng.normal(size=(2, 1000)) * rng.choice([0.3, 3], 1000)
    values, slope = np.array(jax.jit(jax.vmap(jax.grad(f)))(*points)), read(f, X, Y).item().derivative(X)
    slack = 1e-9 * (1 + abs(values))

    at = Boxes({v: Interval(x, x) for v, x in zip((X, Y), points, strict=True)})(slope)
    outwards = Boxes(
        {v: Interval(x, np.inf).where(x > 0, Interval(-np.inf, x)) for v, x in zip((X, Y), 0.9 * points, strict=True)}
    )(slope)

    assert (abs(at.low - values) < slack).all() and (abs(at.high - values) < slack).all()
    assert (outwards.low <= values + slack).all() and (outwards.high >= values - slack).all()
    if seed % 3 == 1:
        assert least(slope).bound <= (values + slack).min()


@pytest.mark.parametrize(
    ("f", "truth"),
    [
        (lambda x, y: x**4 - 200 * x**2, -1e4),
        (lambda x, y: x * jnp.exp(x), -1 / np.e),
        (lambda x, y: jnp.exp(2 * x) - 6 * jnp.exp(x), -9),
        (lambda x, y: x / (1 + x**2), -0.5),
        (lambda x, y: 1 - 3 * jnp.exp(-(((x - 12345.678) / 1e-5) ** 2)), -2),
        (lambda x, y: jnp.sin(3 * x) + jnp.cos(3 * x), -(2**0.5)),
        (lambda x, y: jnp.sin(x) + jnp.tanh(x), -2),
        (lambda x, y: (x**2 + y**2) ** 2 - 4 * x * y, -1),
        (lambda x, y: jnp.tanh(x + y) - 1 / (1 + (x - y) ** 2), -2),
        (lambda x, y: x**2 - 1e-9 * x**3, -np.inf),
    ],
)
def test_least_values_on_all_of_space(f, truth):
    bound = least(read(f, X, Y)).bound

    assert bound <= truth
    np.testing.assert_allclose(bound, truth, 1e-6)


def test_the_least_eigenvalue():
    def matrix(x):
        return jnp.array([[jnp.cos(x), jnp.sin(x)], [jnp.sin(x), -jnp.cos(x)]]) * jnp.exp(-(x**2))

    assert -1 - 1e-6 < least(read(matrix, X)).bound <= -1


def test_arrays_are_indexed_as_jax_does():
    def f(x):
        return jnp.roll(x, 1)[np.array([2, 0])] @ jnp.zeros(3).at[1].set(x[0]).at[np.array([1, 2])].add(x[1:])[1:]

    found = read(f, [1.0, 2.0, 5.0]).item()

    assert found.constant == 2 * 3 + 5 * 5


@pytest.mark.parametrize("f", [abs, lambda x: jnp.where(x > 0, x, 0), jax.nn.relu, jnp.floor, jax.lax.lgamma])
def test_what_may_not_be_smooth_has_no_derivative(f):
    with pytest.raises(Unprovable):
        read(f, X).item().derivative(X)
