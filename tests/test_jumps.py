"""The jump term, against compound Poisson moments and matrix exponentials."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import zakai as zk
from zakai.laws import Normal
from zakai.model.terms import JumpProcess
from zakai.solvers import SOLVERS, solver_class
from zakai.transitions.jumps import AdditiveJump, JumpKernel, SiteFlip, TransitionMatrix, simulate_jumps, uniformised

X = np.array([2.0, 0.0])
CHANCES = np.array([[0.1, 0.6, 0.3], [0.5, 0.0, 0.5], [0.0, 0.2, 0.8]])
NODES = np.array([[0.0, 1.0], X, [-1.0, 3.0]])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def with_jumps(kernel):
    """dx = -x dt + dW, with jumps at the rate 3."""
    observations = {"y": lambda x, t, p: Normal(x[0], 1)}
    model = zk.Model(2, drift=lambda x, t, p: -x, diffusion=1.0, prior=Normal(0, 1), observations=observations)
    return model.with_system(replace(model.system, jumps=JumpProcess(lambda _: 3.0, lambda _: kernel))).fk


@pytest.mark.parametrize(
    "kernel, mean, square",
    [
        (AdditiveJump(Normal(0.5, 2)), [0.5, 0.5], [[4.25, 0.25], [0.25, 4.25]]),
        (JumpKernel(lambda x: Normal(x / 2, 1)), [-1, 0], [[2, 0], [0, 1]]),
        (TransitionMatrix(CHANCES, NODES), [-2.5, 2], [[6.5, -5.5], [-5.5, 5]]),
        (SiteFlip(2, 3), [-0.75, 0.75], [[1.25, 0], [0, 1.25]]),
    ],
)
def test_jumps_add_their_rate_times_their_moments_to_the_diffusion(kernel, mean, square):
    fk = with_jumps(kernel)
    transition = fk.transition(fk.blank_step)

    drift, cov = transition.local_moments(jnp.asarray(X), 0.0)

    assert_allclose(drift, -X + 3 * np.array(mean))
    assert_allclose(cov, np.eye(2) + 3 * np.array(square))
    assert 3.0 in map(np.max, transition.coefficients(jnp.asarray(X), 0.0))


def test_every_filter_refuses_jumps_and_the_model_between_them_keeps_its_structure():
    fk = with_jumps(AdditiveJump(Normal(0, 1)))

    assert all("has jumps" in solver_class(name)().refusal(fk) for name in SOLVERS)
    assert fk.between_jumps().linear_gaussian and not fk.linear_gaussian


def test_paths_follow_the_matrix_exponential():
    count, kernel = 20_000, TransitionMatrix(jnp.asarray(CHANCES), jnp.asarray(NODES))

    x = simulate_jumps(3.0, kernel, jnp.tile(X[:, None], count), 0.4, jax.random.key(0))

    shares = (x[0] == NODES[:, :1]).mean(1)
    assert_allclose(shares, linalg.expm(1.2 * (CHANCES - np.eye(3)))[1], rtol=0, atol=4 * 0.5 / count**0.5)


@pytest.mark.parametrize("time", [0.01, 30.0])  # the first term of one Poisson sum for 90 ticks would be negligible
def test_masses_follow_the_matrix_exponential(time):
    generator, start = 3 * (CHANCES - np.eye(3)), jnp.array([1.0, 0.0, 0.0])

    found = uniformised(lambda masses: masses @ generator, 3.0, time, start)

    assert_allclose(found, linalg.expm(time * generator)[0], rtol=1e-12)
