"""`zk.likelihood`: its tolerance at any parameter value, and its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from closed_forms import benes, cir_poisson, kalman
from scipy import stats
from test_grid_one_state import BENES, CIR, OU, table

import zakai as zk
from zakai.laws import LogNormal, Normal, Uniform

pytestmark = pytest.mark.usefixtures("unoptimised")

RNG = np.random.default_rng(0)
Y, COUNTS = RNG.normal(size=30), RNG.poisson(2, 30)
GAPS = {"regular": np.full(30, 0.25), "whole": RNG.integers(0, 40, 30) / 100, "any": RNG.uniform(0.05, 0.4, 30)}


def slopes(f, values, step=1e-5):
    return {k: (f(**values | {k: v + step}) - f(**values | {k: v - step})) / (2 * step) for k, v in values.items()}


def gradient(loglik, values):
    with jax.enable_x64(True):
        return jax.tree.map(float, jax.grad(loglik)(values))


@pytest.mark.parametrize("gaps", GAPS.values(), ids=GAPS)
def test_value_and_gradient_are_those_of_the_benes_filter(gaps):
    loglik, values = zk.likelihood(BENES, table(gaps, Y), tol=1e-7), {"s": 1.01, "a": 0.99, "r": 1.02}

    def exact(**values):
        return benes(gaps=gaps, y=Y, **values)[0]

    assert abs(loglik(values) - exact(**values)) <= loglik.error <= 1e-7
    assert gradient(loglik, values) == pytest.approx(slopes(exact, values), abs=1e-5)


def test_the_trimmed_plan_s_estimate_covers_its_error_as_the_parameters_move():
    gaps, y = np.full(300, 0.1), np.sin(np.arange(300) / 9) + np.random.default_rng(1).normal(size=300)
    loglik = zk.likelihood(BENES, table(gaps, y), tol=1e-6)

    for s, a, r in np.random.default_rng(2).uniform(0.99, 1.01, (20, 3)):
        assert abs(loglik({"s": s, "a": a, "r": r}) - benes(s, a, r, gaps, y)[0]) <= loglik.error <= 1e-6


def test_the_gradient_at_a_wall_with_an_infinite_density():
    values, gaps = {"k": 0.5, "theta": 1.5, "s": 1.6, "rate": 1.0}, GAPS["regular"]
    loglik = zk.likelihood(CIR.with_parameters(**values), table(gaps, COUNTS))

    expected = slopes(lambda **values: cir_poisson(gaps=gaps, y=COUNTS, **values)[0], values)

    assert gradient(loglik, values) == pytest.approx(expected, abs=1e-5)


def test_a_state_that_keeps_off_its_bound_is_trimmed_to_a_mesh_in_its_log():
    """The log of the state is a random walk, to which each row adds b."""
    model = zk.Model(
        {"x": zk.State(min=0)},
        parameters={"s": 0.2, "b": 0.002},
        drift=lambda x, t, p: p.s**2 / 2 * x,
        diffusion=lambda x, t, p: p.s * x[0],
        prior=LogNormal(0, 0.3),
        after_row=lambda x, t, p: x * jnp.exp(p.b),
        observations={"y": lambda x, t, p: Normal(jnp.log(x[0]), 1)},
    )
    gaps = np.append(0, GAPS["regular"][1:])

    def exact(s, b):
        return kalman(0, s, 1, 1, 0, 0.09, gaps, Y - b * np.arange(30))[0]

    loglik = zk.likelihood(model, table(gaps, Y))

    assert loglik.plan.runs[0].kernel.mesh.stretch.centre == 0
    for values in (model.values, {"s": 0.2, "b": 0.0}):  # with no jump, every target is a node
        assert abs(loglik(values) - exact(**values)) <= loglik.error <= 1e-6
        assert gradient(loglik, values) == pytest.approx(slopes(exact, values), abs=1e-4)


def test_a_trimmed_plan_renormalises_a_prior_that_comes_to_cross_a_bound():
    model = zk.Model(
        {"x": zk.State(min=0)},
        parameters={"w": 1.0},
        diffusion=0.3,
        prior=lambda x, t, p: Normal(10, p.w),
        observations={"y": lambda x, t, p: Normal(x[0], 0.3)},
    )
    gaps, y = np.array([0, 1, 1]), Y[:3] / 3 + 10
    loglik = zk.likelihood(model, table(gaps, y))
    plan = loglik.plan

    exact = kalman(0, 0.3, 1, 0.09, 10, 100, gaps, y)[0] - stats.norm.logcdf(1)
    assert abs(loglik({"w": 10.0}) - exact) <= loglik.error
    assert loglik.plan is plan and plan.runs[0].kernel.collocated


def test_far_from_its_plan_a_traced_call_gives_nan_and_a_plain_call_plans_anew():
    gaps, far = GAPS["regular"], {"s": 6.0, "r": 0.2}
    loglik = zk.likelihood(OU, table(gaps, Y), method="grid")

    with jax.enable_x64(True):
        batch = jax.vmap(loglik)({"s": jnp.array([1.0, far["s"]]), "r": jnp.array([0.5, far["r"]])})
    assert float(batch[0]) == pytest.approx(kalman(-1, 1, 1, 0.25, 0, 1, gaps, Y)[0], abs=1e-6)
    assert np.isnan(float(batch[1]))
    assert np.isnan(gradient(loglik, far)["s"])
    assert loglik(far) == pytest.approx(kalman(-1, 6, 1, 0.04, 0, 1, gaps, Y)[0], abs=1e-6)


@pytest.mark.slow
def test_second_derivatives_are_those_of_the_kalman_filter():
    grid, exact = (zk.likelihood(OU, table(GAPS["whole"], Y), method=method) for method in ("grid", "kalman"))

    with jax.enable_x64(True):
        found, expected = (
            np.array(jax.hessian(lambda v, f=f: f({"k": v[0], "s": v[1]}))(np.ones(2))) for f in (grid, exact)
        )

    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_the_gradient_follows_a_likelihood_s_moving_edges():
    model = zk.Model(
        1,
        parameters={"w": 0.8, "s": 0.7},
        diffusion=lambda x, t, p: p.s,
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Uniform(x[0] - p.w, x[0] + p.w)},
    )
    loglik = zk.likelihood(model, table(np.ones(4), Y[:4]), tol=1e-8)

    assert gradient(loglik, model.values) == pytest.approx(slopes(lambda **v: loglik(v), model.values), abs=1e-5)


def test_the_gradient_in_two_states_with_correlated_noise():
    # The second state is w + x², where (x, w) is linear; the likelihood is that of the linear pair.
    def drift(x, t, p):
        w = x[1] - x[0] ** 2
        return jnp.array([w, -p.k * x[0] - w + 2 * x[0] * w + p.c**2])

    model = zk.Model(
        2,
        parameters={"k": 1.0, "c": 0.3, "s": 0.8},
        drift=drift,
        diffusion=lambda x, t, p: jnp.array([[p.c, 0], [2 * p.c * x[0] + 0.2, p.s]]),
        prior=[Normal(0, 0.5), lambda x, t, p: Normal(x[0] ** 2, 1)],
        observations={"y": lambda x, t, p: Normal(x[0], 0.7)},
    )
    gaps, y = np.append(0, np.full(4, 0.2)), Y[:5]

    def exact(k, c, s):
        return kalman([[0, 1], [-k, -1]], [[c, 0], [0.2, s]], [1, 0], 0.49, [0, 0], np.diag([0.25, 1]), gaps, y)[0]

    loglik = zk.likelihood(model, table(gaps, y), tol=1e-3)

    assert gradient(loglik, model.values) == pytest.approx(slopes(exact, model.values), abs=1e-3)


def test_a_parameter_that_places_a_jump_has_no_gradient_rather_than_a_wrong_one():
    model = zk.Model(
        1,
        parameters={"c": 0.2, "s": 1.0},
        drift=lambda x, t, p: jnp.where(x > p.c, -1.0, 1.0),
        diffusion=lambda x, t, p: p.s,
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
    )
    data = table(np.ones(4), Y[:4])
    loglik = zk.likelihood(model, data)

    found = gradient(loglik, model.values)

    assert np.isnan(found["c"])
    assert found["s"] == pytest.approx(slopes(lambda **values: loglik(values), {"s": 1.0})["s"], abs=1e-5)
    with pytest.raises(zk.ModelError, match="c sets where the dynamics jump"):
        zk.fit(model, data)


def test_misuse_is_refused():
    loglik = zk.likelihood(OU, table(GAPS["regular"], Y))

    with pytest.raises(zk.ModelError, match="no parameter 'sigma'"):
        loglik({"sigma": 1.0})
    with pytest.raises(zk.ModelError, match="finite"):
        loglik({"s": np.inf})
    with pytest.raises(zk.InputError, match="jax_enable_x64"):
        jax.grad(loglik)({"s": 1.0})
