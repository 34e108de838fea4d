"""A Python model means what it meant when it was made, with its numbers as they were typed."""

import gc
import pickle
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import zakai as zk
from zakai.laws import Custom, Normal
from zakai.model.float32 import as_typed
from zakai.model.frozen import Frozen

DATA = {"t": [0, 1, 2], "y": [0.3, -0.2, 0.9]}
RATE = 0.5


def linear(drift=0.0, y=lambda x, t, p: Normal(x[0], 0.5), states="x", **more):
    return zk.Model(states, **{"diffusion": 1.0, "prior": Normal(0, 1)} | more, drift=drift, observations={"y": y})


def exact(rate, y=DATA["y"], sd=0.5):
    """The log-likelihood of an Ornstein-Uhlenbeck process, from the covariance of its readings."""
    t = np.arange(3)
    var = np.exp(-2 * rate * t) - np.expm1(-2 * rate * t) / (2 * rate)
    cov = var[np.minimum.outer(t, t)] * np.exp(-rate * abs(t[:, None] - t))
    return stats.multivariate_normal(cov=cov + sd**2 * np.eye(3)).logpdf(y)


def global_drift(x, t, p):
    return -RATE * x


def test_a_global_that_changes_does_not_change_the_model(monkeypatch):
    before = linear(global_drift)
    filtered = zk.filter(before, DATA)
    monkeypatch.setitem(globals(), "RATE", 3.0)
    assert [filtered.loglik, zk.smooth(before, DATA).loglik] == pytest.approx([exact(0.5)] * 2)
    assert zk.filter(linear(global_drift), DATA).loglik == pytest.approx(exact(3.0))


def test_models_made_in_a_loop_keep_their_own_values_in_other_processes_too():
    models = [linear(lambda x, t, p: -rate * x) for rate in (0.5, 3.0)]  # noqa: B023
    sent = pickle.loads(cloudpickle.dumps(models[0]))
    assert [zk.filter(model, DATA).loglik for model in (*models, sent)] == pytest.approx(
        list(map(exact, (0.5, 3, 0.5)))
    )


def test_a_function_that_has_changed_its_form_cannot_be_sent():
    models = [linear(lambda x, t, p: f(x)) for f in (jnp.sin, jnp.cos)]  # noqa: B023
    with pytest.raises(zk.ModelError, match="no longer does what it did"):
        pickle.loads(cloudpickle.dumps(models[0]))


def test_arrays_lists_custom_laws_and_priors_are_copied():
    rate, sd, noise, centre = np.array([0.5]), np.array([0.5]), [1.0], np.zeros(1)

    def gaussian(mean):
        logpdf = lambda y: jax.scipy.stats.norm.logpdf(y, mean, sd)  # noqa: E731
        return Custom(logpdf, loc=mean, sample=lambda key: mean + sd[0] * jax.random.normal(key))

    model = linear(
        lambda x, t, p: jax.jit(lambda x: -rate * x)(x),
        lambda x, t, p: gaussian(x[0]),
        diffusion=noise,
        prior=Normal(centre, 1),
        parameters={"a": zk.Parameter(0.0, prior=gaussian(0.0))},
    )
    rate[0] = sd[0] = noise[0] = centre[0] = 9.0
    assert zk.filter(model, DATA).loglik == pytest.approx(exact(0.5), abs=1e-6)
    assert model.parameters["a"].prior.logpdf(1.0) == pytest.approx(stats.norm.logpdf(1, 0, 0.5))
    assert zk.simulate(model, {"t": [0]}, paths=4000).y.std() == pytest.approx(1.25**0.5, abs=0.05)


@pytest.mark.parametrize("root", [jnp.sqrt, np.sqrt])
def test_limits_are_fixed_too(root):
    scale = [2.0]
    model = linear(states={"x": zk.State(lambda p: -scale[0], lambda p: scale[0] * root(p.a))}, parameters={"a": 4.0})
    assert model.structural == ("a",)
    assert model.system.limits(model.with_parameters(a=9.0).values)[1] == 6
    scale[0] = 5.0
    assert model.system.limits(model.values)[:2] == (-2, 4)
    if root is np.sqrt:
        with pytest.raises(zk.ModelError, match="has changed since"):
            model.with_parameters(a=9.0)
    else:
        assert model.system.limits(model.with_parameters(a=9.0).values)[1] == 6


ARRAY, NUMBER = jnp.array([1000.1], "float32"), np.float32(1000.1)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, c: x + c,
        lambda x, c: x + c[0] * 0.1 - jnp.exp(c / 1000) @ jnp.ones(1, c.dtype),
        lambda x, c: jnp.where(x > 0, c, x) + jnp.interp(x, jnp.append(0, c), jnp.append(c, 0)),
        lambda x, c: x + jax.nn.softplus(c / 500) + jax.nn.relu(c),
        lambda x, c: x + lax.fori_loop(0, 3, lambda i, a: a * 1.1, c) + lax.cond(x[0] > 0, jnp.sqrt, jnp.log, c),
        lambda x, c: x * jax.checkpoint(jnp.sin)(c) + jnp.signbit(c) + jnp.fft.fft(c).real,
        lambda x, c: x + jnp.linalg.solve(c[None], c * c),
    ],
)
def test_arithmetic_on_float32_is_done_in_float64(f):
    with jax.enable_x64(True):
        frozen, x = Frozen(lambda x, t, p: f(x, ARRAY), 1, ()), np.array([0.7])
        found = jax.jit(jax.value_and_grad(lambda x: frozen(x, 0.0, {}).sum()))(x)
        truth = jax.value_and_grad(lambda x: f(x, jnp.array([1000.1])).sum())(x)
    assert_allclose(np.append(*found), np.append(*truth), rtol=1e-13)


@pytest.mark.parametrize(
    "offset", [lambda p: ARRAY[0], lambda p: NUMBER, lambda p: np.array([NUMBER, 0.3])[0], lambda p: p.c]
)
def test_a_float32_is_read_as_it_was_typed(offset):
    model = linear(lambda x, t, p: -x, lambda x, t, p: Normal(x[0] + offset(p), 0.5), parameters={"c": NUMBER})
    found = zk.filter(model, DATA | {"y": np.add(DATA["y"], 1000.1)})
    assert found.loglik == pytest.approx(exact(1.0), abs=1e-11)


def test_numbers_that_were_not_typed_short_are_left_alone():
    computed = np.random.default_rng(0).normal(size=50).astype("float32")
    for given in computed, computed.astype(float), 2.0 ** np.arange(-40, 40), 2451545.25, 2.0**-30, 1000.1, [np.inf, 0]:
        assert_array_equal(as_typed(given), given)
    assert_array_equal(as_typed(np.float32([0.1, -2.5e-7, 1.234567e12, np.inf])), [0.1, -2.5e-7, 1.234567e12, np.inf])


@pytest.mark.parametrize("number", [np.float32(1000.12345), jnp.array([2451545.25], "float32")])
def test_lost_digits_are_refused_only_where_they_matter(number):
    with pytest.raises(zk.ModelError, match="rounded to float32"):
        zk.filter(linear(y=lambda x, t, p: Normal(x[0] + number, 0.5)), DATA)
    harmless = linear(lambda x, t, p: -x * number / np.asarray(number).item())
    assert zk.filter(harmless, DATA).loglik == pytest.approx(exact(1.0), abs=1e-6)


@pytest.mark.parametrize(
    ("use", "options"),
    [
        (zk.fit, {}),
        (zk.smooth, {"method": "grid", "tol": 1e-3}),
        (zk.filter, {"method": "particle", "particles": 100}),
        (lambda model, _: zk.Stream(model).update(t=0, y=1.0), {}),
    ],
)
def test_a_model_takes_its_programs_with_it(use, options):
    def used():
        model = linear(lambda x, t, p: -p.a * x, parameters={"a": zk.Parameter(1.0, min=0.1, max=5)})
        use(model, DATA, **options)
        return weakref.ref(model.system)

    def programs():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    used()
    before, system = programs(), used()
    assert programs() <= before
    assert system() is None
