"""Mutation–selection flows on grids, against closed forms and dense matrices."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, linalg, special, stats

import zakai as zk
from zakai.cli.process import run
from zakai.core.splitting import SplittingLevels
from zakai.laws import Bernoulli, Laplace, MultiNormal, Normal, Point, Uniform
from zakai.selection import Diffusion, Generations, Jumps, Rates, Sequences, evolve

slow = pytest.mark.slow
START, TIMES = Normal(1, 0.5**0.5), np.linspace(0, 2, 5)


def bowl(x):
    return -x @ x / 2


def gaussian_flow(m, P, t, c=1.0):
    """The mean, the variance and the log growth under `bowl`, in one dimension."""
    cosh, sinh = np.cosh(c * t), np.sinh(c * t)
    D = cosh + P / c * sinh
    return m / D, (P * cosh + c * sinh) / D, -np.log(D) / 2 - m**2 * sinh / (2 * c * D)


def close(found, expected, tol=1e-6):
    assert_allclose(np.squeeze(found), expected, rtol=0, atol=tol)


def test_a_gaussian_stays_gaussian():
    flow, (m, P, growth) = evolve(bowl, START, TIMES), gaussian_flow(1, 0.5, TIMES)
    close(
        [flow.mean[2, 0], flow.sd[2, 0] ** 2, np.exp(flow.log_growth[2])],
        [0.469333462534, 0.913670934040, 0.519960984246],
    )
    truth = m, P**0.5, -(m**2 + P) / 2, P**2 / 2 + m**2 * P, 1 / (4 * P) + m**2 / 2 + P / 4, growth
    for name, expected in zip(flow.errors._fields, truth, strict=True):
        error = abs(getattr(flow, name).ravel() - expected)
        assert error.max() < 1e-6 and error.max() <= getattr(flow.errors, name).max() + 1e-12, name
    x, exact = np.linspace(-4, 4, 33), stats.norm(m[2], P[2] ** 0.5)
    close(flow.law(2).pdf(x), exact.pdf(x))
    close(flow.law(2).quantile([0.05, 0.5]), exact.ppf([0.05, 0.5]))


@pytest.mark.parametrize("m, sd, c", [(12.0, 0.7, 1.0), (1.0, 0.0, 1.0), (0.0, 1e-3, 0.3), (-2.0, 4.0, 0.5)])
def test_far_known_narrow_and_wide_starts(m, sd, c):
    flow = evolve(bowl, Normal(m, sd) if sd else m, TIMES, mutation=c, tol=1e-6)
    mean, P, growth = gaussian_flow(m, sd**2, TIMES, c)
    close([flow.mean[:, 0], flow.sd[:, 0], flow.log_growth], [mean, P**0.5, growth])


def test_mean_fitness_can_fall_but_the_energy_cannot_rise():
    flow = evolve(bowl, Normal(0, 0.5**0.5), np.linspace(0, 3, 13))
    assert (np.diff(flow.mean_fitness) < 0).all() and (np.diff(flow.energy) < 0).all()


@pytest.mark.parametrize("join", [jnp.logaddexp, jnp.maximum], ids=["smooth", "kinked"])
def test_a_faint_tail_on_a_far_higher_peak_takes_over_or_with_bounds_is_refused(join):
    """Without mutation, under this fitness, the flow is a mixture of two Gaussians at t = 1."""

    def fitness(x):
        return join(0, 90 - 2 * (x[0] - 12) ** 2)

    weight = np.exp(90) * np.sqrt(np.pi / 2) * stats.norm(12, 1.25**0.5).pdf(0)
    flow = evolve(fitness, Normal(0, 1), [0, 1], mutation=0, tol=1e-6)
    close([flow.log_growth[1], flow.mean[1, 0]], [np.log1p(weight), 9.6 * weight / (1 + weight)])
    with pytest.raises(zk.AccuracyError, match="faint tail"):
        evolve(fitness, Normal(0, 1), [0, 1], mutation=0.1, bounds=[(-20, 20)])


def lethal(x):
    return jnp.where(x > 0, 0, -jnp.inf)


@pytest.mark.parametrize("cut, tol", [(0, None), (0.7, 0.03), (1.1, 0.03)])
def test_the_error_covers_a_threshold_between_the_nodes(cut, tol):
    flow = evolve(lethal, Normal(-cut, 1), [0, 1], Generations(Normal(0, 1)), tol=tol)
    close(flow.log_growth[1], stats.norm.logsf(cut), flow.errors.log_growth[1])
    close(flow.mean[1], stats.truncnorm(cut, np.inf, -cut).mean(), flow.errors.mean[1, 0])
    assert flow.error < 0.03


@slow
def test_a_lethal_boundary_kills_as_the_reflection_principle_says():
    flow = evolve(lethal, 1.0, [0, 1])
    assert abs(flow.log_growth[1] - np.log(2 * stats.norm.cdf(1) - 1)) < flow.errors.log_growth[1] < 1e-3


@slow
def test_a_lethal_boundary_has_an_error_even_if_the_times_are_too_many_for_shorter_steps(monkeypatch):
    monkeypatch.setattr(SplittingLevels, "allows", lambda *_: False)
    flow = evolve(lethal, 1.0, [0, 1])
    close(flow.log_growth[1], np.log(2 * stats.norm.cdf(1) - 1), flow.errors.log_growth[1])


@slow
def test_the_error_covers_a_step_in_the_fitness():
    """By Lévy's arcsine law for the time that a path from 0 spends below it."""
    flow = evolve(lambda x: jnp.where(x > 0, 0, -2.0), 0.0, [0, 1], tol=3e-3)
    close(flow.log_growth[1], np.log(special.i0(1)) - 1, flow.errors.log_growth[1])


def test_pure_selection_raises_mean_fitness_at_the_rate_of_its_variance():
    times = np.linspace(0, 2, 65)
    flow = evolve(bowl, START, times, mutation=0)
    close([flow.mean[:, 0], flow.sd[:, 0] ** 2], [1 / (1 + times / 2), 0.5 / (1 + times / 2)])
    close(integrate.romb(flow.fitness_variance, times[1]), flow.mean_fitness[-1] - flow.mean_fitness[0])


@slow
def test_pure_selection_stays_within_the_first_support():
    flow, t = evolve(bowl, Uniform(1, 2), [0, 9], mutation=0, tol=1e-6), 9
    close(flow.mean[1], stats.truncnorm(3, 6, scale=t**-0.5).mean())


def test_annealing_and_a_moving_optimum():
    flow = evolve(lambda x, t: (1 + (1 + t) ** 2) * bowl(x), Normal(1, 1), [0, 1])
    close([flow.mean[1, 0], flow.sd[1, 0] ** 2], [0.111565080074, 0.5])
    times = np.linspace(0, 20, 5)
    flow = evolve(lambda x, t: bowl(x - 0.7 * t), Normal(-1.4, 0.5**0.5), times, mutation=0.5)
    close([flow.mean[:, 0], flow.sd[:, 0] ** 2], [0.7 * times - 1.4, np.full(5, 0.5)])


@slow
def test_a_brief_pulse_of_selection_between_the_times_is_seen():
    flow = evolve(lambda x, t: jnp.where(abs(t - 0.3) < 1e-3, 500.0, 0) * x[0], Normal(0, 1), [0, 1], mutation=0)
    close([flow.mean[1, 0], flow.log_growth[1]], [1, 0.5])


def apart(x, y):
    return -1.5 * (x - y) @ (x - y)


@pytest.mark.parametrize(
    "given",
    [
        dict(fitness=bowl, interaction=apart),
        dict(fitness=bowl, potential=lambda population: -1.5 * jnp.trace(population.cov)),
        pytest.param(dict(fitness=lambda x, t, others: bowl(x) + others.expect(lambda y: apart(x, y))), marks=slow),
        pytest.param(dict(fitness=bowl, interaction=lambda x, y: 3 * x @ y - 1.5 * x @ x), marks=slow),
    ],
)
def test_fitness_that_depends_on_the_population(given):
    flow = evolve(initial=START, times=TIMES, **given)
    close([flow.mean[:, 0], flow.sd[:, 0] ** 2], [np.exp(-TIMES / 2), np.full(5, 0.5)])


@slow
def test_without_mutation_a_potential_rises_at_the_rate_of_the_variance():
    times = np.linspace(0, 1, 65)
    flow = evolve(None, START, times, mutation=0, potential=lambda others: jnp.sin(others.mean[0]))
    close(integrate.romb(flow.fitness_variance, times[1]), np.sin(flow.mean[-1, 0]) - np.sin(1))


def test_two_dimensions():
    turn = np.array([[0.8, 0.6], [-0.6, 0.8]])
    flow = evolve(bowl, MultiNormal(turn @ [1, -2], turn @ np.diag([0.5, 1.5]) @ turn.T), [0, 1], tol=1e-6)
    m, P, growth = gaussian_flow(np.array([1, -2]), np.array([0.5, 1.5]), 1)
    close([*flow.mean[1], *flow.sd[1] ** 2, flow.log_growth[1]], [*turn @ m, *turn**2 @ P, growth.sum()])


@slow
def test_three_dimensions_and_an_interaction_in_two():
    flow, (m, P, growth) = evolve(bowl, START, [0, 1], dim=3, tol=1e-6), gaussian_flow(1, 0.5, 1)
    close([*flow.mean[1], *flow.sd[1] ** 2, flow.log_growth[1]], [m] * 3 + [P] * 3 + [3 * growth])
    close(evolve(bowl, START, [0, 1], dim=2, interaction=apart, tol=1e-6).mean[1], [np.exp(-0.5)] * 2)


def test_jumps_under_a_linear_fitness_follow_their_cumulants():
    """The log growth is K₀(t) + ∫ ψ(s) ds, for K₀ the initial cumulant function and ψ the mutation's."""

    def psi(s):
        return 0.3**2 * s**2 / 2 + 2 * (np.exp(-0.1 * s) / (1 - 0.2**2 * s**2) - 1)

    flow = evolve(lambda x: x, Normal(0, 0.5), [0, 1], mutation=[0.3, Jumps(2, Laplace(-0.1, 0.2))], tol=1e-6)
    close([flow.log_growth[1], flow.mean[1, 0]], [0.125 + integrate.quad(psi, 0, 1)[0], 0.25 + psi(1)])


@slow
def test_jumps_to_a_fixed_law_and_a_drift_beside_an_interaction():
    flow = evolve(lambda x: 0 * x, START, TIMES, mutation=Jumps(0.8, lambda x: Normal(-1, 0.6)), tol=1e-6)
    close(flow.mean, 2 * np.exp(-0.8 * TIMES) - 1)
    # dP/dt = 2 - 2P - 4P² is at rest at P = 1/2, where dm/dt = -3m/2.
    flow = evolve(bowl, START, TIMES, mutation=Diffusion(lambda x: -x, 2**0.5), interaction=apart, tol=1e-6)
    close([flow.mean[:, 0], flow.sd[:, 0] ** 2], [np.exp(-1.5 * TIMES), np.full(5, 0.5)])


@pytest.mark.parametrize("bounds", [[(-30, 30)], pytest.param(None, marks=slow)])
def test_any_diffusion(bounds):
    flow = evolve(bowl, START, TIMES, mutation=Diffusion(lambda x: -0.75 * x, 1.0), bounds=bounds, tol=1e-6)
    m = np.exp(-1.25 * TIMES)
    close([flow.mean[:, 0], flow.sd[:, 0] ** 2, flow.mean_fitness], [m, np.full(5, 0.5), -(m**2 + 0.5) / 2])
    close(flow.law(2).expect(lambda x: x**2), m[2] ** 2 + 0.5)


@slow
def test_bounds_and_kinks_settle_on_the_ground_state():
    for fitness, bounds in ((lambda x: -abs(x), None), (lambda x: -3 * x**2, [(0, 1)])):
        state = zk.selection.ground_state(fitness, bounds=bounds)
        flow = evolve(fitness, Normal(0, 1), [0, 12], bounds=bounds, tol=1e-5)
        close([flow.mean_fitness[1], flow.sd[1, 0]], [-state.energy, state.law.sd], 1e-5)


def test_generations():
    flow = evolve(bowl, START, [0, 1, 29, 30], mutation=Generations(Normal(0, 1)))
    close([flow.mean[1, 0], flow.sd[1, 0] ** 2, flow.sd[3, 0] ** 2], [2 / 3, 4 / 3, (1 + 5**0.5) / 2])
    close(np.exp(flow.log_growth[3] - flow.log_growth[2]), 0.618033988750)
    means = evolve(bowl, Normal(1, ((1 + 5**0.5) / 2) ** 0.5), [0, 1], mutation=Generations(Normal(0, 1))).mean
    close(means[1] / means[0], 0.381966011250)


def test_finite_types_follow_their_matrices():
    rng = np.random.default_rng(0)
    rates, fitness, start = rng.random((5, 5)), rng.normal(size=5), rng.dirichlet(np.ones(5))
    flow = evolve(fitness, start, [0, 3], mutation=Rates(rates - np.diag(rates.sum(1))), tol=1e-9)
    u = start @ linalg.expm(3 * (rates + np.diag(fitness - rates.sum(1))))
    close([*flow.law(1).weights, flow.log_growth[1]], [*u / u.sum(), np.log(u.sum())], 1e-9)

    kernel = rates / rates.sum(1, keepdims=True)
    values, vectors = linalg.eig((np.exp(fitness)[:, None] * kernel).T)
    perron = vectors[:, values.real.argmax()].real
    close(evolve(fitness, start, [0, 60], mutation=Generations(kernel)).law(1).weights, perron / perron.sum(), 1e-12)


@slow
def test_sequences_with_an_additive_fitness_evolve_site_by_site():
    flow = evolve(lambda x: -0.7 * x.sum(), Bernoulli(0.2), [0, 2], mutation=Sequences(6, 0.3), tol=1e-8)
    u = [0.8, 0.2] @ linalg.expm(2 * np.array([[-0.3, 0.3], [0.3, -1.0]]))
    close([*flow.mean[1], flow.log_growth[1]], [u[1] / u.sum()] * 6 + [6 * np.log(u.sum())], 1e-8)


def test_other_numbers_in_the_mutation_compile_nothing(caplog):
    def flat(x):
        return 0 * x

    def flow(c, rate, sd):
        return evolve(flat, 0.0, [0, 1], [c, Jumps(rate, Normal(0, sd))], particles=2000)

    flow(0.5, 1.0, 0.5)
    with jax.log_compiles():
        found = flow(1.0, 2.0, 2.0)
    assert "Compiling" not in caplog.text
    close(found.sd[1], 3, 4 * found.errors.sd[1, 0])


def test_a_changed_variable_is_seen_by_the_next_call():
    """In a fitness, though it moves only one type, and in the law of the jumps."""

    def fitness(x):
        return jnp.where(x[2] == 1, k, 0)

    def law(x):
        return Normal(k, 0.6)

    for k in (1.0, 2.0):
        flow = evolve(fitness, [0.2, 0.3, 0.5], [0, 1], mutation=Rates(np.zeros((3, 3)), types=np.eye(3)))
        close(flow.log_growth[1], np.log(0.5 + np.exp(k) / 2))
        close(evolve(bowl, START, [0, 1], Generations(law), particles=100, runs=4).mean[1], k, 0.15)


@pytest.mark.parametrize(
    "change, words",
    [
        (dict(fitness=lambda x: x[1]), "beyond the end"),
        (dict(fitness=lambda x: np.sin(x)), "cannot trace"),
        (dict(fitness=lambda x: x, dim=2), "one real number"),
        (dict(fitness=lambda x: jax.pure_callback(np.sin, x[0], x[0])), "vmap"),
        (dict(fitness=3), "must be a function"),
        (dict(fitness=lambda x: jnp.log(x)), "undefined"),
        (dict(times=[1, 0]), "must increase"),
        (dict(times=[0, np.nan]), "finite"),
        (dict(mutation=-1), "not negative"),
        (dict(mutation=[1, 1], dim=3), "dimensions differ"),
        (dict(mutation=Generations([[0.5, 0.4], [0, 1]])), "row 0"),
        (dict(mutation=Generations(Normal(0, 1)), times=[0, 0.5]), "whole"),
        (dict(mutation=Rates([[0, 1], [1, 0]]), initial=Point(2)), "not among the types"),
        (dict(initial=Normal(0, -1)), "not positive"),
        (dict(initial="Normal"), "must be a law"),
        (dict(method="grid", dim=4), "1 to 3"),
        (dict(method="exact"), "Unknown method"),
        (dict(tol=0), "tol is"),
        (dict(bounds=[(1, 0)]), "low < high"),
    ],
)
def test_bad_input_is_refused(change, words):
    with pytest.raises(zk.InputError, match=words):
        evolve(**(dict(fitness=bowl, initial=START, times=TIMES) | change))


def test_the_command(tmp_path, capsys):
    files = ["--out", str(tmp_path / "flow.csv"), "--plot", str(tmp_path / "flow.png")]
    given = ["--initial", "z=Normal(1, sqrt(0.5))", "--until", "1", "--every", "0.25", "--set", "k=1", "--json"]
    assert run(["evolve", "-k*z^2/2", *given, *files]) == 0
    found = json.loads(capsys.readouterr().out)
    close([found["last"]["z"]["mean"], np.exp(found["log_growth"])], [0.469333462534, 0.519960984246])
    table = np.genfromtxt(tmp_path / "flow.csv", delimiter=",", names=True)
    close(table["z_q50"], gaussian_flow(1, 0.5, table["time"])[0])
    assert (tmp_path / "flow.png").stat().st_size > 10_000
    assert run(["evolve", "-cosh(y)", "--until", "1"]) == 2
    assert "unknown name 'y'" in capsys.readouterr().err
