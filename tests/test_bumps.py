"""Bounds on traced functions, and the search for their narrow bumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from zakai.numerics.bumps import Search
from zakai.numerics.proofs.intervals import Interval
from zakai.numerics.proofs.ranges import Ranges

ONE_ROW = [np.zeros(1)]
W = 5e-5
"""A millionth of the scale on which bumps are sought."""


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def ranges_of(f, dim):
    return Ranges(lambda x, t, shared: f(x), dim, ONE_ROW, {})


def bumps_of(f, dim):
    if not (ranges := ranges_of(f, dim)).size:
        return []
    everywhere, near = (
        Interval(-reach * np.ones(shape), reach * np.ones(shape)) for reach, shape in ((np.inf, dim), (99, (1, dim)))
    )
    return Search(
        ranges, ONE_ROW, {}, np.full(dim, 7.0), np.full(dim, 50.0), everywhere, near, np.zeros(1, int)
    ).bumps()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[0] * x[1] - x[0] ** 3 / (2 + x[1] ** 2),
        lambda x: jnp.stack([jnp.sin(3 * x[0]) * jnp.cosh(x[1]), jnp.tan(x[0] / 3), jnp.arctan2(x[0], x[1])]),
        lambda x: jnp.where(x[0] > x[1], jnp.exp(x[0]), -abs(x[1])) + jnp.floor(x[0]) + x[1] % 1.3,
        lambda x: jnp.tanh(np.array([[1.0, -2], [0.5, 3], [0, 1]]) @ x).sum() + x @ x,
        lambda x: jax.nn.softplus(x[0]) ** x[1] + jax.scipy.special.erfc(x[1]) + jax.nn.logsumexp(x),
        lambda x: jnp.cumsum(x[::-1]).at[0].add(jnp.clip(x[0], -1, 1)) * jnp.sqrt(abs(x).max()),
        lambda x: jax.lax.cond(x[0] > 0, jnp.log1p, jnp.square, x[0]) + jnp.sort(x)[0],
    ],
)
def test_bounds_hold_every_value_in_their_boxes(f):
    rng = np.random.default_rng(0)
    low, width = rng.uniform(-3, 3, (200, 2)), 10 ** rng.uniform(-6, 0.5, (200, 2))
    x = low + width * rng.random((40, 200, 2))
    values, ranges = np.reshape(jax.vmap(jax.vmap(f))(x), (40, 200, -1)), ranges_of(f, 2)

    bounds = ranges.results(Interval(low, low + width), [np.zeros(200)], {})

    assert ((bounds.low <= values) & (values <= bounds.high)).all()
    np.testing.assert_allclose(ranges.results(x[0], [np.zeros(200)], {}).low, values[0], rtol=1e-11)


def test_bounds_shrink_with_their_boxes():
    centre, ranges = np.array([[0.3, -1.2]]), ranges_of(lambda x: x[0] * jnp.exp(-x @ x) / (1 + x[0]), 2)

    wide, narrow = (ranges.results(Interval(centre - h, centre + h), ONE_ROW, {}) for h in (1e-2, 1e-5))

    assert (narrow.high - narrow.low) / (wide.high - wide.low) == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(
    "f",
    [
        lambda u: 1 + 20 * jnp.exp(-(u**2) / 2),
        lambda u: 1 / (1 + u**2),
        lambda u: 1 / jnp.cosh(u),
        lambda u: jnp.tanh(u + 2) - jnp.tanh(u - 2),
        lambda u: jax.nn.sigmoid(2 + u) * jax.nn.sigmoid(2 - u),
        lambda u: jnp.where(abs(u) < 1, 1.0, 0.0),
        lambda u: jnp.maximum(0, 1 - abs(u)),
        lambda u: u * jnp.exp(-(u**2) / 2),
        lambda u: (W * u) ** 3 + 1e-3 * jnp.exp(-(u**2) / 2),
        lambda u: jnp.logaddexp(-((W * u) ** 2) / 5000, -(u**2) / 2),
    ],
)
def test_a_bump_a_million_times_narrower_than_the_scale_is_found(f):
    (bump,) = bumps_of(lambda x: f((x[0] - 13) / W), 1)

    assert abs(bump.centre[0] - 13) < W
    assert 0.3 * W < abs(bump.across[0]) < 3 * W


@pytest.mark.parametrize(
    "f", [lambda x: x - x**3, jnp.exp, jnp.cos, jnp.abs, lambda x: jnp.tanh(1e6 * x), lambda x: x / (1 + x)]
)
def test_steps_kinks_waves_and_poles_are_no_bumps(f):
    assert not bumps_of(f, 1)


def test_a_ridge_has_one_narrow_direction_and_a_spot_as_many_as_it_reads_states():
    (ridge,) = bumps_of(lambda x: jnp.exp(-(((0.6 * x[0] + 0.8 * x[1] - 13) / W) ** 2) / 2), 2)
    (spot,) = bumps_of(lambda x: jnp.exp(-(((x[1:4] - 13) / W) ** 2).sum() / 2), 5)

    np.testing.assert_allclose(abs(ridge.root[:, 0]) * W, [0.6, 0.8], rtol=1e-3)
    np.testing.assert_allclose(spot.root @ spot.root.T * W**2, np.diag([0, 1, 1, 1, 0]), atol=0.15)
