"""The ensemble Kalman filter, against the Kalman filter, closed forms and a known truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zakai as zk
from zakai.laws import Custom, MultiNormal, Normal, Poisson, VonMises
from zakai.solvers.enkf.analysis import batch_update, serial_update
from zakai.solvers.enkf.localisation import taper
from zakai.solvers.enkf.observations import Family, Observations

LINEAR = zk.Model(
    ["x", "v"],
    parameters={"k": zk.Parameter(1.0, min=0)},
    drift=lambda x, t, p: [x[1], -p.k * x[0] - 0.5 * x[1] + p.push],
    diffusion=[0.3, 0.8],
    prior=Normal([1.0, -1.0], [2.0, 1.0]),
    after_row=lambda x, t, p: [x[0] + 0.5 * p.push, x[1]],
    observations={("a", "b"): lambda x, t, p: MultiNormal([x[0], x[0] + x[1]], [[0.3, 0.1], [0.1, 0.5]])},
    data=zk.Layout(inputs=["push"], series="unit"),
)


def linear_data():
    rng = np.random.default_rng(0)
    a, b = np.where(rng.random((2, 40)) < 0.25, np.nan, rng.normal(size=(2, 40)))
    times = np.cumsum(rng.choice([0, 0.2, 0.7], (2, 20)), 1).ravel()
    return {"t": times, "unit": np.repeat([0, 1], 20), "push": rng.integers(0, 2, 40), "a": a, "b": b}


def distance(result, truth):
    """RMS over means and sds, in sds."""
    return np.sqrt(np.mean((np.stack([result.mean - truth.mean, result.sd - truth.sd]) / truth.sd) ** 2))


def lorenz(dim, rows, **model):
    def drift(x, xp=jnp):
        return (xp.roll(x, -1) - xp.roll(x, 2)) * xp.roll(x, 1) - x + 8

    rng = np.random.default_rng(1)
    x, states = 8 + rng.normal(size=dim), []
    for _ in range(100 + rows):
        for _ in range(5):
            x = x + 0.01 * drift(x + 0.005 * drift(x, np), np)
        states.append(x)
    truth, columns = np.array(states[100:]), tuple(f"y{i}" for i in range(dim))
    model.setdefault("observations", {columns: lambda x, t, p: Normal(x, 1.0)})
    data = dict(zip(("t", *columns), (0.05 * np.arange(rows), *rng.normal(truth).T), strict=True))
    return zk.Model(dim, drift=lambda x, t, p: drift(x), prior=Normal(truth[0], 0.3), **model), data, truth


@pytest.mark.parametrize("update", ["sqrt", pytest.param("stochastic", marks=pytest.mark.slow)])
def test_the_error_falls_as_the_root_of_the_members(update):
    data = linear_data()
    truth, errors = zk.filter(LINEAR, data), []
    for members in (100, 10_000):
        runs = [zk.filter(LINEAR, data, method="enkf", update=update, particles=members, seed=k) for k in range(12)]
        errors.append([np.mean([distance(run, truth) for run in runs]), np.std([run.loglik for run in runs])])
    assert 8 < errors[0][0] / errors[1][0] < 12.5
    assert abs(np.mean([run.loglik for run in runs]) - truth.loglik) < 4 * errors[1][1] / 12**0.5
    assert runs[0].loglik_error is None


def test_the_smoother_and_the_whole_laws_are_kalmans():
    data = linear_data()
    truth, found = zk.smooth(LINEAR, data), zk.smooth(LINEAR, data, method="enkf", particles=10_000)
    assert distance(found, truth) < 0.03 < distance(zk.filter(LINEAR, data), truth) / 5
    assert abs((found.quantiles([0.1, 0.9]) - truth.quantiles([0.1, 0.9])) / truth.sd[..., None]).max() < 0.15
    np.testing.assert_allclose([found.law(3).mean, found.law(3).sd], [found.mean[3], found.sd[3]])


@pytest.mark.parametrize("count", [7, 30])  # fewer readings than members, and more
def test_every_form_of_the_update_has_the_moments_of_bayes_rule(count):
    rng = np.random.default_rng(count)
    X, H, y, sd = rng.normal(size=(12, 5)), rng.normal(size=(count, 5)), rng.normal(size=count), 1 + rng.random(count)
    y[2], seen, P = np.nan, np.arange(count) != 2, np.cov(X.T)
    S, v = (H @ P @ H.T + np.diag(sd**2))[seen][:, seen], (y - H @ X.mean(0))[seen]
    gain = P @ H[seen].T @ np.linalg.inv(S)
    families, observations = (
        (Family(jax.tree.structure(Normal(0, 1)), ("plain", None)),),
        Observations(y, (X @ H.T)[None], [sd], 0),
    )

    def forms(X, observations, key):
        return [
            (batch_update(X, observations, key), serial_update(X, families, [observations], None, key))
            for key in (None, key)
        ]

    with jax.enable_x64(True):
        roots, (perturbed, _) = jax.device_get(jax.jit(forms)(X, observations, jax.random.key(0)))
    for after, loglik in (*roots, perturbed):
        np.testing.assert_allclose(after.mean(0), X.mean(0) + gain @ v, atol=1e-12)
        assert loglik == pytest.approx(-(v @ np.linalg.solve(S, v) + np.linalg.slogdet(2 * np.pi * S)[1]) / 2)
    for after, _ in roots:
        np.testing.assert_allclose(np.cov(after.T), P - gain @ H[seen] @ P, atol=1e-12)


def test_a_reading_that_is_not_gaussian_gives_the_posteriors_moments():
    observations = {
        "count": lambda x, t, p: Poisson(jnp.exp(x[0])),
        "change": lambda x, t, p: Normal(0, jnp.exp(x[1] / 2)),
        "angle": lambda x, t, p: VonMises(x[2], 4.0),
    }
    states = {"a": None, "b": None, "c": zk.State(period=2 * np.pi)}
    model = zk.Model(states, prior=Normal([1.0, 0.0, 3.0], [2.0, 1.0, 0.4]), observations=observations)
    found = zk.filter(
        model, {"t": [0], "count": [900], "change": [3.0], "angle": [-2.5]}, method="enkf", particles=9999
    )
    x, loglik = np.linspace(-9, 9, 20001), 0
    parts = Poisson(np.exp(x)).logpdf(900), Normal(0, np.exp(x / 2)).logpdf(3.0), VonMises(x, 4.0).logpdf(-2.5)
    for i, (prior, part) in enumerate(zip((Normal(1, 2), Normal(0, 1), Normal(3, 0.4)), parts, strict=True)):
        mass = np.exp(prior.logpdf(x) + part) * (x[1] - x[0])
        mean, loglik = np.average(x, weights=mass), loglik + np.log(mass.sum())
        sd = np.average((x - mean) ** 2, weights=mass) ** 0.5
        assert abs((found.mean[0, i] - mean + np.pi) % (2 * np.pi) - np.pi) < 0.1 * sd
        assert found.sd[0, i] == pytest.approx(sd, rel=0.05)
    assert found.loglik == pytest.approx(loglik, abs=0.2)


def test_steps_follow_noise_that_depends_on_the_state_and_a_wall():
    model = zk.Model(
        {"price": zk.State(min=0), "walk": zk.State(min=0)},
        drift=lambda x, t, p: [0.5 * x[0], 0.0],
        diffusion=lambda x, t, p: [0.4 * x[0], 1.0],
        prior=[1.0, 0.0],
        observations={"y": lambda x, t, p: Normal(x[0], 1.0)},
    )
    found = zk.filter(model, {"t": [0, 2], "y": [np.nan] * 2}, method="enkf", particles=100_000)
    mean, sd = [np.e, (4 / np.pi) ** 0.5], [np.e * np.expm1(0.32) ** 0.5, (2 - 4 / np.pi) ** 0.5]
    np.testing.assert_allclose([found.mean[1], found.sd[1]], [mean, sd], rtol=0.015)


def test_few_members_track_lorenz_96_only_if_localised():
    model, data, truth = lorenz(60, 200)
    errors = [
        np.sqrt(np.mean((zk.filter(model, data, method="enkf", particles=12, **options).mean - truth) ** 2))
        for options in ({"localisation": 10}, {"localisation": np.inf})
    ]
    assert errors[0] < 0.35 and errors[1] > 1
    with pytest.raises(zk.InputError, match="at least 120 particles"):
        zk.smooth(model, data, method="enkf", particles=12)


def test_a_reading_reaches_the_states_around_those_that_it_reads():
    from zakai.io.tables import read_table
    from zakai.solvers.auto import pose
    from zakai.solvers.options import Options

    model, data, _ = lorenz(24, 2, observations={("y0", "y1"): lambda x, t, p: Normal([x[23] ** 2, x[4:7].sum()], 1)})

    def reached(**options):
        table = read_table(data, model.layout, model.system.columns)
        with jax.enable_x64(True):
            solver, problem = pose(model, table, Options("enkf", **options))
            reach = solver.kernel(problem).localisation
        return [sorted(lines[lines < 24].tolist()) for lines in reach.lines]

    assert reached(localisation=2) == [[0, 22, 23], [4, 5, 6]]
    assert reached(localisation=2, distance=lambda i, j: abs(i - j)) == [[22, 23], [4, 5, 6]]
    plane = np.stack(np.divmod(np.arange(24), 8), 1)
    assert reached(localisation=1.1, coordinates=plane, periods=[np.inf, 8]) == [[15, 16, 22, 23], [4, 5, 6, 13]]
    with pytest.raises(zk.InputError, match="'y1' does not read one neighbourhood"):
        reached(localisation=0.5)
    np.testing.assert_allclose(taper(np.array([0, 0.5, 0.5 + 1e-9, 1])), [1, 5 / 24, 5 / 24, 0], atol=1e-8)


@pytest.mark.slow
def test_the_likelihood_has_its_own_derivative_and_the_fit_is_near_the_exact_one():
    model = zk.Model(
        "x",
        parameters={"a": zk.Parameter(1.0, min=0)},
        drift=lambda x, t, p: -p.a * x - 0.1 * x**3,
        diffusion=1.0,
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Normal(x, 0.5)},
    )
    data = {"t": np.arange(200) / 2, "y": zk.simulate(model, until=99.5, every=0.5).y[0, :, 0]}
    loglik = zk.likelihood(model, data, method="enkf")
    with jax.enable_x64(True):
        slope = jax.grad(loglik)({"a": 1.1})["a"]
    assert slope == pytest.approx((loglik({"a": 1.10001}) - loglik({"a": 1.09999})) / 2e-5, rel=1e-6)
    exact, found = (zk.fit(model, data, method=method).parameters["a"] for method in ("grid", "enkf"))
    assert abs(found.value - exact.value) < 0.3 * exact.se and found.se == pytest.approx(exact.se, rel=0.1)


def test_a_large_models_structure_is_read_without_a_square_matrix():
    from zakai.model.structure import structure

    dim = 100_000  # a matrix would take 80 GB
    equations = {"drift": lambda x, t, p: jnp.sin(t) * x, "diffusion": 1.0, "prior": Normal(0, 1)}
    found = structure(zk.Model(dim, observations={"y": lambda x, t, p: Normal(x[0], 1)}, **equations).system, {})
    assert found.linear_gaussian and found.time_dependent_slope and not found.noiseless


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inflation": 0.5}, "inflation is 0.5"),
        ({"inflation": np.nan}, "inflation is nan"),
        ({"localisation": 0}, "positive distance"),
        ({"update": "root"}, "sqrt, stochastic"),
        ({"coordinates": [0, 1]}, "give that too"),
        ({"localisation": 1, "coordinates": [0, 1, 2]}, r"of shape \(2,\)"),
        ({"particles": 10**9}, "too large"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(zk.InputError, match=words):
        zk.filter(LINEAR, linear_data(), method="enkf", **options)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"observations": {"y": lambda x, t, p: Custom(lambda y: -abs(y - x[0]) - np.log(2))}}, "named law"),
        ({"next": lambda x, t, p: Poisson(1 + x**2)}, "whole numbers"),
        ({"observations": {"y": lambda x, t, p: Poisson(x)}}, "mean of Poisson .* is negative at x = -"),
    ],
)
def test_what_it_cannot_filter_is_refused(parts, words):
    model = zk.Model("x", **{"prior": Normal(0, 1), "observations": {"y": lambda x, t, p: Normal(x, 1)}} | parts)
    with pytest.raises(zk.ModelError, match=words):
        zk.filter(model, {"t": [0, 1], "y": [1, 2]}, method="enkf")
