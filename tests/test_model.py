"""Every way to write a model in Python gives the same `System`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import zakai as zk
from zakai import laws as L

X = np.array([1.0, 2.0])


def pair(**changes):
    arguments = {
        "states": ["u", "v"],
        "parameters": {"a": zk.Parameter(3, min=0)},
        "prior": L.Normal(0, 1),
        "observations": {"y": lambda x, t, p: L.Normal(x[0], p.a)},
    }
    return zk.Model(**arguments | changes)


def at(model, key):
    return getattr(model.system, key)(X, 0.5, model.values)


@pytest.mark.parametrize(
    "drift",
    [
        lambda x, t, p: jnp.stack([0.0, p["a"] * x[1] + t]),
        lambda x, t, p: (0, p.a * x[1] + t),
        {"v": lambda x, t, p: p.a * x[1] + t},
        [0, 6.5],
    ],
)
def test_forms_of_drift(drift):
    assert_allclose(at(pair(drift=drift), "drift"), [0, 6.5])


@pytest.mark.parametrize(
    ("diffusion", "expected"),
    [
        (None, [[0], [0]]),
        (2, [[2, 0], [0, 2]]),
        (lambda x, t, p: x, [[1, 0], [0, 2]]),
        ([[1], [2]], [[1], [2]]),
        ({"v": 5}, [[0], [5]]),
        ({"u": {"w": 1}, "v": {"w": 2, "u": 3}}, [[1, 0], [2, 3]]),
    ],
)
def test_forms_of_diffusion(diffusion, expected):
    assert_allclose(at(pair(diffusion=diffusion), "diffusion"), expected)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (L.Normal(0, 1), "(Normal([0.0, 0.0], [1.0, 1.0]),)"),
        (np.array([1, 2]), "(Point([1.0, 2.0]),)"),
        ("stationary", "(Stationary(), Stationary())"),
        ({"v": lambda x, t, p: L.Normal(x[:1], p.a), "u": 4}, "(Point(4.0), Normal(1.0, 3.0))"),
    ],
)
def test_forms_of_prior(prior, expected):
    assert repr(at(pair(prior=prior), "prior")) == expected


def test_a_state_left_out_of_next_or_after_row_keeps_its_value():
    model = pair(next={"v": lambda x, t, p: L.Normal(x[0], 1)}, after_row={"u": 0})
    assert repr(at(model, "next")) == "(Point(1.0), Normal(1.0, 1.0))"
    assert_allclose(at(model, "after_row"), [0, 2])


def test_one_state_may_be_used_as_a_vector():
    def law(x, t, p):
        return L.Mixture(1, L.Normal(x, 1), x**2, L.Censored(L.Normal(0, x), -5, 5))

    model = zk.Model(
        "x", drift={"x": lambda x, t, p: -x}, diffusion=lambda x, t, p: x, prior=1, observations={"y": law}
    )

    assert model.system.diffusion(X[:1], 0, {}).shape == (1, 1)
    assert model.system.observations[0].law(X[:1], 0, {}).shape == ()


def test_a_vector_state_with_joint_observations():
    model = zk.Model(
        40,
        drift=lambda x, t, p: (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 8,
        diffusion=0.1,
        prior=L.Normal(8, 1),
        observations={"a, b": lambda x, t, p: L.Normal(x[:2], 1), ("c",): L.Normal(0, 1)},
    )
    loglik = jax.jit(model.system.log_likelihood)(np.zeros(40), 0.0, {}, np.array([0, np.nan, 0]))

    assert model.system.columns == ("a", "b", "c")
    assert_allclose(loglik, -np.log(2 * np.pi), rtol=1e-6)


def test_with_parameters_shares_the_system():
    model = pair(states={"u": zk.State(min=0, max=lambda p: p.a), "v": None}, parameters={"a": 3, "b": 1})
    changed = model.with_parameters(a=4)

    assert changed.system is model.system
    assert (model.values["a"], changed.values["a"], model.structural) == (3, 4, ("a",))
    assert_allclose(changed.system.limits(changed.values), [[0, -np.inf], [4, np.inf], [np.inf, np.inf]])
    with pytest.raises(zk.ModelError, match=r"states.u: min \(0\) must be below max \(-1\)"):
        model.with_parameters(a=-1)
    with pytest.raises(AttributeError):
        model.source = "other"


@pytest.mark.parametrize(
    ("values", "message"),
    [({"A": 1}, "Did you mean 'a'"), ({"a": np.nan}, "finite"), ({"a": -1}, "outside its bounds")],
)
def test_with_parameters_refuses(values, message):
    with pytest.raises(zk.ModelError, match=message):
        pair().with_parameters(**values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": ["u", "t"]}, "'t' is both the time and a state"),
        ({"states": ["u", "a"]}, "both a state and a parameter"),
        ({"states": 0}, "states must be"),
        ({"states": {"u": zk.State(min=0, period=1)}}, "circle"),
        ({"drift": [1, 2, 3]}, r"drift: it has shape \(3,\)"),
        ({"drift": {"w": 1}}, "no state 'w'"),
        ({"drift": lambda x, t, p: p.b}, "drift: there is no parameter or input 'b'"),
        ({"drift": lambda x: x}, "drift: calling it raised TypeError"),
        ({"drift": lambda x, t, p: np.sin(x)}, "jax.numpy"),
        ({"drift": lambda x, t, p: 1 if t > 0 else 0}, "jnp.where"),
        ({"drift": lambda x, t, p: None}, "must give numbers"),
        ({"diffusion": np.ones((3, 2))}, "diffusion: it has shape"),
        ({"drift": 1, "next": 0}, "not both"),
        ({"next": "stationary"}, "only a prior"),
        ({"prior": {"u": 0}}, "state v has none"),
        ({"prior": L.Normal([0, 0, 0], 1)}, "covers 3 states"),
        ({"observations": {"y": lambda x, t, p: x[0]}}, "observations.y: it must be a law"),
        ({"observations": {"y": lambda x, t, p: L.Normal(x, 1)}}, "its law covers 2"),
        ({"observations": {"y, y": L.Normal([0, 0], 1)}}, "twice"),
        ({"observations": {"y": L.Custom(lambda y: math.log(y))}}, "observations.y: JAX cannot trace"),
        ({"parameters": {"a": "3"}}, "must be a finite number"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(zk.ModelError, match=message):
        pair(**changes)
