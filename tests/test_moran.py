"""Particles under selection. Bounds are in standard errors."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats
from test_evolve import START, apart, bowl, gaussian_flow

import zakai as zk
from zakai.laws import Law, Normal
from zakai.selection import Diffusion, Generations, Jumps, Rates, Sequences, evolve, ground_state

slow = pytest.mark.slow


def within(flow, **expected):
    for name, value in expected.items():
        found, error = getattr(flow, name)[-1], getattr(flow.errors, name)[-1]
        assert np.all(abs(found - value) < 4.5 * error) and np.all(error < 0.04), (name, found, value, error)


@pytest.mark.parametrize("method", ["moran", "feynman-kac"])
def test_the_gaussian_flow(method):
    flow, (m, P, growth) = evolve(bowl, START, [0, 1], method=method, particles=2000), gaussian_flow(1, 0.5, 1)
    within(flow, mean=m, sd=P**0.5, log_growth=growth, mean_fitness=-(m**2 + P) / 2)
    assert flow.law(1).mean == pytest.approx(flow.mean[1, 0])


def test_plain_weights_degenerate_and_then_give_no_error_bar():
    flow = evolve(bowl, START, [0, 1, 4, 60], method="feynman-kac", particles=2000)
    # The square of a weight is the weight under twice the fitness: the same flow with c = 1/√2 at twice the time.
    expected = 32_000 * np.exp(2 * gaussian_flow(1, 0.5, 1)[2] - gaussian_flow(1, 0.5, 2, 0.5**0.5)[2])
    assert flow.ess[:2] == pytest.approx([32_000, expected], rel=0.02)
    assert flow.ess[3] < 30 and np.isinf(flow.errors.mean[3])


class FiveOfEach(Law):
    def sample(self, shape=(), seed=0):
        return np.arange(shape) % 2


def test_ten_particles_follow_their_birth_chain_and_estimate_the_growth_without_bias():
    flow = evolve(lambda x: x - 3, FiveOfEach(), [0, 1], mutation=0, method="moran", particles=10, runs=20_000)
    within(flow, mean=0.722545883979, log_growth=np.log((1 + np.e) / 2) - 3)
    assert abs(flow.mean[1, 0] - 0.731058578630) > 4 * flow.errors.mean[1, 0]


@pytest.mark.parametrize("exact", [True, False])
@slow
def test_the_growth_is_unbiased_with_three_particles_that_diffuse(exact):
    flow = evolve(bowl, START, [0, 1], method="moran", particles=3, runs=4000, exact=exact)
    within(flow, log_growth=np.log(0.519960984246))


@slow
def test_the_error_falls_as_the_root_of_the_population():
    counts, runs = np.array([100, 400, 1600, 6400]), 200
    flows = [evolve(bowl, START, [0, 1], method="moran", particles=int(n), runs=runs) for n in counts]
    errors = [np.hypot(f.errors.mean[1, 0] * runs**0.5, f.mean[1, 0] - 0.469333462534) for f in flows]
    assert np.polyfit(np.log(counts), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.06)


@slow
def test_every_kind_of_mutation_and_fitness():
    many = dict(method="moran", particles=2000)
    within(evolve(bowl, START, [0, 1], interaction=apart, **many), mean=np.exp(-0.5), sd=0.5**0.5)
    within(evolve(bowl, START, [0, 1], potential=lambda p: -1.5 * p.cov[0, 0], **many), mean=np.exp(-0.5), sd=0.5**0.5)
    within(evolve(lambda x, t: (1 + (1 + t) ** 2) * bowl(x), Normal(1, 1), [0, 1], **many), mean=0.111565080074)
    within(evolve(bowl, START, [0, 1], Diffusion(lambda x: -0.75 * x), **many), mean=np.exp(-1.25), sd=0.5**0.5)
    within(evolve(bowl, START, [0, 20], Generations(Normal(0, 1)), **many), mean=0, sd=((1 + 5**0.5) / 2) ** 0.5)
    jumps = [0.3, Jumps(2, Normal(0, 0.5))]
    within(evolve(bowl, START, [0, 1], jumps, **many), log_growth=evolve(bowl, START, [0, 1], jumps).log_growth[1])
    u = linalg.expm(2 * np.array([[-0.3, 0.3], [0.3, -1.0]]))[0]
    within(evolve(lambda x: -0.7 * x.sum(), 0, [0, 2], Sequences(20, 0.3), **many), log_growth=20 * np.log(u.sum()))
    rates = Rates([[0, 0.3], [0.3, 0]])
    within(evolve([0, -0.7], 0, [0, 2], rates, "moran", particles=5, runs=5000), log_growth=np.log(u.sum()))


@slow
def test_the_error_at_a_lethal_wall_holds_the_bias_of_the_steps():
    flow = evolve(lambda x: jnp.where(x > 0, 0, -jnp.inf), 1.0, [0, 1], method="moran", particles=2000)
    assert abs(flow.log_growth[1] - np.log(2 * stats.norm.cdf(1) - 1)) < 2 * flow.errors.log_growth[1] < 0.08


@slow
def test_a_tol_sets_the_number_of_particles_or_fails():
    within(flow := evolve(bowl, START, [0, 1], dim=5, tol=0.03), mean=0.469333462534)
    assert flow.method == "moran" and flow.error < 0.03
    with pytest.raises(zk.AccuracyError, match="more particles"):
        evolve(bowl, START, [0, 1], method="moran", particles=2000, tol=1e-4)


@slow
def test_the_energy_beyond_three_dimensions():
    roots = np.linspace(1, 2, 6)
    state = ground_state(lambda x: bowl(roots * (x - 5)), dim=6, particles=300)
    assert state.gap is None and abs(state.energy - 4.5) < 4.5 * state.energy_error < 0.1
