"""Random numbers: their laws out to the far tails, and their independence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from zakai.numerics import noise


def words(u, turn):
    """The two words that hold a u of 40 bits and an angle of 24."""
    u, turn = np.broadcast_arrays(np.asarray(u, np.uint64), np.asarray(turn, np.uint64))
    return (u >> 8).astype(np.uint32).ravel(), (turn << 8 | u & 255).astype(np.uint32).ravel()


def test_a_pair_of_normals_is_box_and_mullers_to_seven_digits():
    rng = np.random.default_rng(0)
    u, turn = (2 ** rng.uniform(0, 39, 10_000)).astype(np.uint64) - 1, rng.integers(2**24, size=10_000)
    radius, theta = np.sqrt(-2 * np.log((u + 0.5) / 2**40)), 2 * np.pi * (turn + 0.5) / 2**24
    found = np.asarray(jax.jit(noise.box_muller)(*words(u, turn)))
    np.testing.assert_allclose(found / radius, [np.cos(theta), -np.sin(theta)], atol=6e-7)


def test_the_extreme_words_give_finite_normals_that_reach_seven_and_a_half_sds():
    found = np.asarray(jax.jit(noise.box_muller)(*words([[0], [2**40 - 1]], [0, 2**23, 2**24 - 1])))
    assert found[0, :2] == pytest.approx([7.539, -7.539], abs=1e-3)
    assert abs(found[:, 3:]).max() < 1e-3


@pytest.mark.parametrize("level", [4.0, 5.5, 6.0, 6.5, 7.0])
def test_the_far_tails_have_the_normal_mass(level):
    # Only a u below e^(-level²/2) can pass the level. An even lattice of those words counts the mass without chance.
    reach = int(np.ceil(2**40 * np.exp(-(level**2) / 2)))
    u, turn = ((np.arange(count) + 0.5) * top / count for top, count in [(reach, min(reach, 512)), (2**24, 4096)])
    z = np.asarray(jax.jit(noise.box_muller)(*words(u[:, None], turn)))
    tails = np.array([(z > level).mean(1), (z < -level).mean(1)]) * reach / 2**40
    # The tail is steep in u, so the few smallest words, one in 26 at 7 sds, carry an error of about their share.
    np.testing.assert_allclose(tails, stats.norm.sf(level), rtol=0.003 + 0.2 / reach)


def test_normals_are_independent_across_places_steps_and_seeds():
    def draw(seed, step):
        return noise.normal(noise.fold(jax.random.key(seed), step), (1000,))

    with jax.enable_x64(True):
        z = np.asarray(jax.jit(jax.vmap(jax.vmap(draw, (None, 0)), (0, None)))(np.arange(20), np.arange(100)))
    levels = np.array([0, 1, 2, 3, 4, np.inf])
    assert stats.chisquare(np.histogram(abs(z), levels)[0], 2 * z.size * np.diff(stats.norm.cdf(levels))).pvalue > 1e-3
    for a in (z, (z**2 - 1) / 2**0.5):
        neighbours = [a * np.roll(a, 1, axis) for axis in range(3)]
        partners = a[..., :500] * a[..., 500:]  # which share their radius
        assert max(abs(b.mean()) * b.size**0.5 for b in (a, *neighbours, partners)) < 4


def test_each_point_draws_its_own_numbers_from_the_right_laws():
    def draw(key):
        keys = noise.split(key, 4)
        scalars = noise.uniform(keys[0]), noise.exponential(keys[1], ()), noise.normal(keys[2], (3,))[2]
        return scalars, noise.signs(keys[3], 40)

    count = 20_000
    scalars, signs = jax.jit(lambda key: jax.vmap(draw)(noise.each(key, count)))(jax.random.key(0))
    for draws, law in zip(scalars, (stats.uniform, stats.expon, stats.norm), strict=True):
        assert stats.kstest(np.asarray(draws, float), law.cdf).pvalue > 1e-3
    signs = np.column_stack([signs, np.ones(count)])
    assert abs(signs.T @ signs / count - np.eye(41)).max() < 5 / count**0.5


@pytest.mark.parametrize("kind", ["threefry2x32", "philox2x32"])
def test_new_keys_are_distinct_and_of_the_kind_that_was_given(kind):
    key = jax.random.key(3, impl=kind)
    keys = jnp.stack([key, *noise.split(key, 3), noise.fold(key, 7)])
    assert keys.dtype == key.dtype
    assert len(np.unique(jax.random.key_data(keys), axis=0)) == 5
