"""What is claimed about models of each kind."""

import jax.numpy as jnp
import pytest
from linear import system

from zakai.laws import Laplace, MultiNormal, Normal, Point, Stationary
from zakai.model.structure import structure
from zakai.model.system import Observation


def read(**parts):
    return structure(system(2, inputs=("u",), **parts), {"a": 0.0})


def seen(law):
    return (Observation(("y",), law),)


@pytest.mark.parametrize(
    "parts",
    [
        dict(drift=lambda x, t, p: jnp.sin(t) * x * p["u"], diffusion=lambda x, t, p: jnp.exp(t) * jnp.eye(2)),
        dict(prior=lambda x, t, p: (Stationary(), Normal(2 * x[0], p["u"]))),
        dict(next=lambda x, t, p: (Normal(x[0] - x[1], p["a"]), Point(x[0]))),
        dict(next=lambda x, t, p: (MultiNormal(x[::-1], p["a"] * jnp.eye(2)),)),
        dict(after_row=lambda x, t, p: jnp.where(t > 0, x + p["u"], 0)),
        dict(observations=seen(lambda x, t, p: Normal(p["u"] * x[1], jnp.exp(t)))),
    ],
)
def test_linear_gaussian_models(parts):
    assert read(**parts).linear_gaussian


@pytest.mark.parametrize(
    "parts, failing",
    [
        (dict(drift=lambda x, t, p: p["a"] * x**3), "affine_drift"),  # though a is 0 for now
        (dict(diffusion=lambda x, t, p: jnp.diag(x)), "constant_noise"),
        (dict(prior=lambda x, t, p: (Normal(0, 1), Normal(0, jnp.exp(x[0])))), "gaussian_prior"),
        (dict(prior=lambda x, t, p: (Normal(0, 1), Laplace(0, 1))), "gaussian_prior"),
        (dict(prior=lambda x, t, p: (Stationary(),) * 2, drift=lambda x, t, p: -(x**3)), "gaussian_prior"),
        (dict(next=lambda x, t, p: (Normal(x[0], 1), Point(x[0] * x[1]))), "affine_transition"),
        (dict(after_row=lambda x, t, p: jnp.maximum(x, 0)), "affine_after_row"),
        (dict(observations=seen(lambda x, t, p: Normal(0, x[0]))), "gaussian_observations"),
        (dict(observations=seen(lambda x, t, p: Laplace(x[0], 1))), "gaussian_observations"),
    ],
)
def test_other_models(parts, failing):
    found = read(**parts)
    assert not found.linear_gaussian and not getattr(found, failing)


def test_kinds_of_noise():
    assert read().noiseless
    assert not read(diffusion=lambda x, t, p: p["a"] * jnp.eye(2)).noiseless
    assert read(diffusion=lambda x, t, p: jnp.diag(1 + x)).affine_noise
    assert not read(diffusion=lambda x, t, p: jnp.diag(jnp.sqrt(x))).affine_noise


def test_time_and_inputs_count_only_in_the_dynamics():
    def kind(**parts):
        found = read(**parts)
        return found.time_dependent, found.time_dependent_slope, found.input_dependent

    assert kind(observations=seen(lambda x, t, p: Normal(t * x[0], p["u"]))) == (False, False, False)
    assert kind(drift=lambda x, t, p: jnp.sin(t) - x) == (True, False, False)
    assert kind(drift=lambda x, t, p: t * x + p["u"]) == (True, True, True)
    assert kind(next=lambda x, t, p: (Normal(t, 1), Point(p["u"])))[::2] == (True, True)
