"""Ground states and gaps, against closed forms, and against the flow that they govern."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import zakai as zk
from zakai.laws import Normal
from zakai.selection import evolve, ground_state

slow = pytest.mark.slow


def bowl(x):
    return -x @ x / 2


def wells(x):
    return -((x[0] ** 2 - 1) ** 2)


def quartic(x):
    return -(x**4)


@pytest.mark.parametrize(
    "fitness, c, expected",
    [
        (bowl, 0.3, (0.15, 0.3, 0.3)),
        (quartic, 1.0, (0.667986259156, 1.725657757327, 0.504733549983)),
        (wells, 0.5, (0.572412387467, 0.115606989516, 0.793854510872)),
    ],
)
def test_energy_gap_and_stationary_variance(fitness, c, expected):
    state = ground_state(fitness, dim=1, mutation=c)
    assert_allclose([state.energy, state.gap, state.law.sd**2], expected, rtol=1e-9)
    assert_allclose(
        state.law.expect(np.vectorize(lambda x: float(np.squeeze(fitness(np.array([x])))))), -state.energy, rtol=1e-8
    )


@pytest.mark.parametrize("centre, width, top", [(1e4, 1.0, 0.0), (0.0, 1e-6, 0.0), (-3e5, 2e4, 0.0), (1.0, 1.0, 1e6)])
def test_it_finds_its_own_domain(centre, width, top):
    state = ground_state(lambda x: top + bowl((x - centre) / width), mutation=width)
    assert_allclose([state.energy + top, state.gap, (state.law.mean - centre) / width], [0.5, 1, 0], atol=1e-8)
    assert_allclose(state.law.pdf(centre + width) * width, stats.norm.pdf(1), atol=1e-7)


@pytest.mark.parametrize("dim", [2, pytest.param(3, marks=slow)])
def test_a_rotated_quadratic(dim):
    turn, roots = stats.ortho_group.rvs(dim, random_state=1), np.array([0.5, 9.0, 2.0])[:dim]
    state = ground_state(lambda x: bowl(roots * (turn @ (x - 2))), dim=dim, mutation=0.7, tol=1e-6)
    cov = 0.7 * turn.T / roots @ turn
    assert_allclose([state.energy, state.gap, state.gap_bound], [0.35 * roots.sum(), 0.35, 0.35], rtol=1e-6)
    assert_allclose([*state.law.mean, *state.law.sd**2], [2] * dim + [*np.diag(cov)], rtol=1e-6)
    assert_allclose(state.law.pdf(np.full(dim, 2.1)), stats.multivariate_normal(cov=cov).pdf([0.1] * dim), rtol=1e-5)


@pytest.mark.parametrize("c", [0.05, 0.02, 0.005])
def test_an_exponentially_small_gap_follows_the_instanton_series(c):
    """For V = q²(1 - q)²/2 at ħ = g, it is 2 exp(-1/6g) / √(πg) (1 - 71g/12 - 6299g²/288 - 2691107g³/10368 - ...)."""
    omega = 8**0.5 * c
    g = omega / 32
    series = 1 - 71 * g / 12 - 6299 * g**2 / 288 - 2691107 * g**3 / 10368 - 2125346615 * g**4 / 497664
    state = ground_state(wells, mutation=c)
    assert_allclose(state.gap, omega * 2 * np.exp(-1 / (6 * g)) / np.sqrt(np.pi * g) * series, rtol=1e-6)
    assert abs(state.law.mean) < 1e-9


@slow
def test_a_small_gap_between_wells_on_a_slant():
    def fitness(x):
        return wells([0.8 * (x[0] - 1) + 0.6 * x[1]]) - (0.8 * x[1] - 0.6 * (x[0] - 1)) ** 2

    assert_allclose(ground_state(fitness, 2, 0.04, tol=1e-6).gap, ground_state(wells, 1, 0.04).gap, rtol=1e-6)


@slow
def test_three_dimensions_that_do_not_separate_along_the_axes():
    turn = stats.ortho_group.rvs(3, random_state=0)
    state = ground_state(lambda x: quartic(turn @ x).sum(), dim=3)
    assert_allclose([state.energy, state.gap], [3 * 0.667986259156, 1.725657757327], rtol=1e-6)


def test_kinks_walls_and_a_continuum():
    zeros, turns = special.ai_zeros(2)[0] / -(2 ** (1 / 3)), special.ai_zeros(2)[1] / -(2 ** (1 / 3))
    k = optimize.brentq(lambda k: k * np.tan(k) - np.sqrt(2 - k**2), 0, 1.4)
    for fitness, bounds, levels in (
        (lambda x: -abs(x - 0.3), None, (turns[0], zeros[0])),
        (lambda x: jnp.where(x > 0, -x, -jnp.inf), None, zeros),
        (lambda x: -x, [(0, None)], turns),
        (lambda x: jnp.where(abs(x) < 1, 0.0, -1.0), None, (k**2 / 2, 1)),
        (lambda x: jnp.cosh(x) ** -2, None, (-0.5, 0)),
    ):
        state = ground_state(fitness, bounds=bounds, tol=1e-7)
        assert_allclose([state.energy, state.energy + state.gap], levels, atol=1e-7)


@pytest.mark.parametrize(
    "fitness, dim", [(lambda x: 0 * x, 1), (lambda x: x, 1), (jnp.cos, 1), (lambda x: -(x[0] ** 2), 2), (jnp.tanh, 1)]
)
def test_it_says_when_there_is_no_ground_state(fitness, dim):
    with pytest.raises(zk.AccuracyError, match="no ground state"):
        ground_state(fitness, dim)


def test_the_convexity_bound_holds_only_where_it_is_proven():
    state = ground_state(lambda x: -2 * x**2 - x**4, mutation=0.5)
    assert state.gap_bound == pytest.approx(1, rel=1e-6) and state.gap > 1
    for fitness in (quartic, wells):
        assert ground_state(fitness).gap_bound is None


def test_a_ground_state_keeps_the_fitness_that_it_was_given():
    states = [ground_state(lambda x: k * bowl(x)) for k in (1.0, 4.0)]  # noqa: B023
    assert_allclose([state.gap_bound for state in states], [1, 2])


def test_the_distance_to_equilibrium_and_its_bound():
    state, x = ground_state(bowl), np.linspace(-9, 9, 361)
    h = evolve(bowl, Normal(1, 1), [0, 2]).law(1).pdf(x)
    distance = np.linalg.norm(h / np.linalg.norm(h) - state.minimiser(x) * 0.05**0.5)
    assert_allclose([distance, state.distance_bound(Normal(1, 1), 2)], [0.095587054535, 0.109003415238], atol=1e-6)


def test_the_flow_settles_at_the_rate_of_the_gap():
    state, times = ground_state(wells, mutation=0.5), np.linspace(0, 80, 41)
    flow = evolve(wells, Normal(0.8, 0.3), times, mutation=0.5, tol=1e-7)
    assert_allclose(-np.polyfit(times[10:], np.log(flow.mean[10:, 0]), 1)[0], state.gap, rtol=1e-6)
    assert (np.diff(flow.energy) < 0).all()
    assert_allclose([flow.energy[-1], flow.mean_fitness[-1]], [state.energy, -state.energy], atol=1e-7)


@slow
def test_of_two_equal_peaks_the_flatter_wins_as_selection_sharpens():
    for beta in (1e2, 1e4):
        state = ground_state(lambda x, beta=beta: beta * jnp.maximum(bowl(x - 2), 4 * bowl(x + 2)))
        assert_allclose([state.law.mean, state.law.sd**2 * beta**0.5, state.energy / beta**0.5], [2, 1, 0.5], rtol=1e-5)


@pytest.mark.parametrize(
    "given, words",
    [
        (dict(mutation=0), "positive c"),
        (dict(dim=0), "whole number"),
        (dict(fitness=lambda x, t: -(x**2)), "x alone"),
        (dict(fitness=lambda x: jnp.sqrt(x) - x**2), "undefined"),
        (dict(dim=4, method="grid"), "1 to 3"),
    ],
)
def test_bad_input_is_refused(given, words):
    with pytest.raises(zk.InputError, match=words):
        ground_state(**(dict(fitness=bowl) | given))
