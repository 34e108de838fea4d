"""Continuous observation, against closed forms and the Riccati equation solved by SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import eigh_tridiagonal

import zakai as zk
from zakai.laws import Increments, Integrated, Mixture, Normal
from zakai.numerics.extrapolation import to_zero

SMOOTH = {"t": [0, 0.5, 1], "y": [0, 0.5, 1]}


def scalar(observation, drift=lambda x, t, p: -x, prior=None, **more):
    return zk.Model("x", drift=drift, diffusion=1, prior=prior or Normal(0, 1), observations={"y": observation}, **more)


LINEAR = scalar(lambda x, t, p: Integrated(p.g * x[0], p.r), lambda x, t, p: -p.a * x, parameters=dict(a=1, g=1, r=0.5))
SINE = scalar(lambda x, t, p: Integrated(jnp.sin(x[0]), 1))


def kalman_bucy(F, a, G, R, t, slopes, m, P):
    """Means, sds and the log mass at the times t, for a record with these slopes between them. G is a function of t."""
    d, found = len(m), [np.concatenate([m, np.ravel(P), [0]])]

    def field(t, state, y):
        m, P, seen = state[:d], state[d:-1].reshape(d, d), ~np.isnan(y)
        H, W, y = G(t)[seen], np.linalg.inv(R[np.ix_(seen, seen)]), y[seen]
        gain, h = P @ H.T @ W, H @ m
        mass = h @ W @ y - (h @ W @ h + np.trace(H @ gain)) / 2
        return np.concatenate([F @ m + gain @ (y - h), (F @ P + P @ F.T + a - gain @ H @ P).ravel(), [mass]])

    for k, y in enumerate(slopes):
        found.append(solve_ivp(field, t[k : k + 2], found[-1], "DOP853", args=(y,), rtol=1e-12, atol=1e-14).y[:, -1])
    found = np.array(found)
    return found[:, :d], np.sqrt(found[:, d : -1 : d + 1]), found[:, -1]


def exact_linear(data):
    t, one = np.asarray(data["t"], float), np.ones((1, 1))
    return kalman_bucy(-one, one, lambda t: one, one / 4, t, (np.diff(data["y"]) / np.diff(t))[:, None], [0.0], one)


def rough(count, seed=0, until=1.0):
    steps = np.random.default_rng(seed).normal(until / count, 0.5 * (until / count) ** 0.5, count)
    return {"t": np.linspace(0, until, count + 1), "y": np.append(0, np.cumsum(steps))}


def assert_near(result, truth, tol):
    mean, sd, mass = truth
    assert abs(result.loglik - mass[-1]) <= (result.loglik_error or tol) + 1e-11 <= tol + 1e-11
    assert (abs(result.mean - mean) / sd).max() <= tol
    assert (abs(result.sd - sd) / sd).max() <= tol


@pytest.mark.parametrize("method", ["auto", "ekf"])
def test_kalman_bucy_has_the_known_values(method):
    result = zk.filter(LINEAR, SMOOTH, method=method, tol=1e-8)
    found = result.mean[-1, 0], result.sd[-1, 0] ** 2, result.loglik
    np.testing.assert_allclose(found, (0.548866777091, 0.313916528637, 0.523999739111), atol=1e-8, rtol=0)
    np.testing.assert_allclose(result.log_mass, exact_linear(SMOOTH)[2], atol=1e-8, rtol=0)


def test_the_sine_sensor_has_the_known_values():
    result = zk.filter(SINE, SMOOTH, tol=1e-6)
    found = result.mean[-1, 0], result.sd[-1, 0] ** 2, result.loglik
    np.testing.assert_allclose(found, (0.259145170622, 0.498090394821, -0.053432098693), atol=1e-6, rtol=0)


@pytest.mark.slow
def test_benes_has_the_known_values():
    prior = Mixture(0.5, Normal(-1, 1), 0.5, Normal(1, 1))
    result = zk.filter(
        scalar(lambda x, t, p: Integrated(x[0], 1), lambda x, t, p: jnp.tanh(x), prior), SMOOTH, tol=3e-7
    )
    found = result.mean[-1, 0], result.sd[-1, 0] ** 2
    np.testing.assert_allclose(found, (1.191631215881, 1.686947824645), atol=1e-6, rtol=0)


@pytest.mark.parametrize("count, until", [(1, 1.0), (3, 30.0), (200, 1.0)])
@pytest.mark.parametrize("tol", [1e-2, 1e-7])
def test_the_error_estimate_covers_the_splitting(count, until, tol):
    data = rough(count, until=until)
    assert_near(zk.filter(LINEAR, data, tol=tol), exact_linear(data), tol)


def test_correlated_channels_with_gaps_and_a_sensor_that_turns(tmp_path):
    (tmp_path / "m.toml").write_text("""
        [states.x]
        drift = "v"
        prior = "Normal(0, 1)"
        [states.v]
        drift = "-x - v/2"
        diffusion = "1"
        prior = "Normal(1, 1)"
        [observations]
        "a, b" = "Increments([x, cos(t) * v], [[0.3, 0.1], [0.1, 0.2]])"
    """)
    rng = np.random.default_rng(1)
    t = np.append(0, np.cumsum(rng.uniform(0.05, 0.2, 12)))
    changes = rng.normal(0, 0.2, (13, 2))
    changes[0], changes[4:6], changes[8, 1], changes[9, 0] = np.nan, np.nan, np.nan, np.nan
    F, R = np.array([[0, 1], [-1, -0.5]]), np.array([[0.3, 0.1], [0.1, 0.2]])
    slopes = changes[1:] / np.diff(t)[:, None]
    truth = kalman_bucy(F, np.diag([0, 1]), lambda t: np.diag([1, np.cos(t)]), R, t, slopes, [0, 1.0], np.eye(2))
    data = {"t": t, "a": changes[:, 0], "b": changes[:, 1]}
    assert_near(zk.filter(zk.load_model(tmp_path / "m.toml"), data, tol=1e-7), truth, 1e-7)


def test_a_path_is_straight_across_empty_cells_and_inserted_times():
    data = rough(4)
    sparse = {"t": np.insert(data["t"], 2, 0.3), "y": np.insert(data["y"], 2, np.nan) + 100}
    plain, holed = zk.smooth(LINEAR, data, at=[0.3], tol=1e-8), zk.smooth(LINEAR, sparse, tol=1e-8)
    np.testing.assert_allclose([holed.loglik, plain.loglik], exact_linear(data)[2][-1], atol=1e-8, rtol=0)
    np.testing.assert_allclose(holed.mean, plain.mean, atol=1e-8)
    paths = plain.paths(4000).x
    assert (abs(paths.mean(0) - plain.mean) < 4 * plain.sd / 4000**0.5).all()


def holed(count, empty, seed=0):
    data = rough(count, seed, count / 4)
    data["y"][empty] = np.nan
    return data


def cut_at_each_row(data):
    """The last row of Kalman and Bucy's filter for the model LINEAR, on the table up to each row."""
    found, one = [([0.0], [1.0], 0.0)], np.ones((1, 1))
    for k in range(2, len(data["t"]) + 1):
        t, y = data["t"][:k], data["y"][:k]
        slopes = np.diff(np.interp(t, t[~np.isnan(y)], y[~np.isnan(y)], np.nan, np.nan)) / np.diff(t)
        found.append([a[-1] for a in kalman_bucy(-one, one, lambda t: one, one / 4, t, slopes[:, None], [0.0], one)])
    return list(map(np.array, zip(*found, strict=True)))


@pytest.mark.parametrize(
    "options, tol",
    [
        ({"tol": 1e-8}, 1e-8),
        ({"method": "grid", "tol": 1e-5}, 1e-5),
        ({"method": "particle", "tol": 0.03}, 0.12),
        pytest.param({"method": "ukf", "tol": 1e-5}, 1e-5, marks=pytest.mark.slow),
        pytest.param({"method": "enkf"}, 0.3, marks=pytest.mark.slow),
        pytest.param({"method": "projection", "tol": 1e-3}, 1e-3, marks=pytest.mark.slow),
    ],
)
def test_the_filter_at_an_empty_cell_knows_nothing_of_the_next_sample(options, tol):
    data = holed(10, [2, 5, 6, 7, 10])
    data["y"][8:] += 2
    truth, result = cut_at_each_row(data), zk.filter(LINEAR, data, **options)
    for found, exact in zip((result.mean, result.sd, result.log_mass), truth, strict=True):
        np.testing.assert_allclose(found, exact, rtol=0, atol=tol)
    np.testing.assert_allclose(result.quantiles(0.5), truth[0], rtol=0, atol=max(tol, 0.01))
    assert result.law(7).mean == pytest.approx(truth[0][7, 0], abs=max(tol, 0.01))


def test_a_stream_goes_back_over_empty_cells_when_their_sample_comes(tmp_path):
    data, updates = holed(24, [2, 5, 6, 7, 8, 9, 16, 20, 21]), []
    rows, truth = [{"t": t, "y": y} for t, y in zip(*data.values(), strict=True)], cut_at_each_row(data)
    for part in rows[:7], rows[7:]:
        stream = zk.Stream(LINEAR, tmp_path / "s", history=8, tol=1e-4)
        updates += map(stream.update, part)
        stream.save()
    np.testing.assert_allclose([u.mean for u in updates], truth[0], rtol=0, atol=1e-4)
    np.testing.assert_allclose([u.loglik for u in updates], truth[2], rtol=0, atol=1e-4)
    np.testing.assert_allclose([u.row_loglik for u in updates], np.diff(truth[2], prepend=0), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_paths_that_are_sampled_in_turn_beside_a_reading_and_in_several_series():
    laws = {name: lambda x, t, p: Integrated(x[0], 0.5) for name in "ab"} | {"z": lambda x, t, p: Normal(x[0], 0.7)}
    parts = {"drift": lambda x, t, p: -x, "diffusion": 1, "prior": Normal(0, 1), "observations": laws}
    model, rng = zk.Model("x", **parts, data=zk.Layout(series="s")), np.random.default_rng(0)
    data = {"t": np.arange(20) / 4, "s": np.arange(20) // 12}
    data |= {name: np.where(rng.random(20) < 0.5, np.nan, rng.normal(size=20)) for name in "abz"}
    cuts = [zk.filter(model, {name: cells[: k + 1] for name, cells in data.items()}, tol=1e-7) for k in range(20)]
    result, stream = zk.filter(model, data, tol=1e-7), zk.Stream(model, tol=1e-5)
    updates = [stream.update({name: cells[k] for name, cells in data.items()}) for k in range(20)]
    streamed = [u.mean for u in updates], [u.loglik for u in updates]
    for (mean, loglik), tol in (((result.mean, result.row_loglik.cumsum()), 2e-7), (streamed, 1e-5)):
        np.testing.assert_allclose(mean, [cut.mean[-1] for cut in cuts], rtol=0, atol=tol)
        np.testing.assert_allclose(loglik, [cut.loglik for cut in cuts], rtol=0, atol=tol)
    assert zk.likelihood(model, data, tol=1e-5)() == pytest.approx(result.loglik, abs=1e-5)


def test_a_discrete_reading_beside_the_record_is_bayes_rule():
    laws = {"y": lambda x, t, p: Increments(x[0], 0.5), "z": lambda x, t, p: Normal(x[0], 0.3)}
    model = zk.Model("x", drift=lambda x, t, p: -x, diffusion=1, prior=Normal(0, 1), observations=laws)
    result = zk.filter(model, {"t": [0, 0.5, 1], "y": [0, 0.5, 0.5], "z": [None, None, 2.0]}, tol=1e-8)
    m, P = 0.548866777091, 0.313916528637
    assert result.mean[-1, 0] == pytest.approx(m + P / (P + 0.09) * (2 - m), abs=1e-8)
    assert result.loglik == pytest.approx(0.523999739111 + Normal(m, (P + 0.09) ** 0.5).logpdf(2.0), abs=1e-8)


def test_a_forecast_goes_on_from_the_end_of_the_record():
    ahead = zk.forecast(LINEAR, SMOOTH, until=2, every=1, tol=1e-8)
    assert ahead.mean[-1, 0] == pytest.approx(0.548866777091 / np.e, abs=1e-8)
    assert ahead.law(-1).mean == pytest.approx(ahead.mean[-1, 0], abs=1e-3)
    assert np.isnan(ahead.observation_mean).all()


def test_the_filter_is_continuous_in_the_record_and_converges_as_it_is_sampled_finely():
    records = [rough(1024, seed) for seed in range(6)]

    def last(data, stride=1, wiggle=0.0):
        y = data["y"] + wiggle * np.sin(400 * data["t"])
        return zk.filter(LINEAR, {"t": data["t"][::stride], "y": y[::stride]}, tol=1e-6).mean[-1, 0]

    # The wiggle's slope is as large as the record's own, but it is small in the supremum norm.
    assert abs(last(records[0], wiggle=0.02) - last(records[0])) < 2 * 0.02
    errors = [np.sqrt(np.mean([(last(data, stride) - last(data)) ** 2 for data in records])) for stride in (128, 8)]
    assert np.log(errors[0] / errors[1]) / np.log(16) == pytest.approx(1, abs=0.3)


@pytest.mark.slow
def test_a_fit_recovers_the_parameters_and_leaves_white_innovations():
    known = scalar(
        lambda x, t, p: Integrated(p.g * x[0], 0.5),
        lambda x, t, p: -p.a * x,
        parameters={"a": zk.Parameter(1, min=0), "g": zk.Parameter(2, min=0)},
    )
    data = zk.simulate(known, until=100, every=0.05, seed=1).to_frame()
    fit = zk.fit(known.with_parameters(a=2, g=1), data)
    for name, truth in known.values.items():
        assert abs(fit.parameters[name].value - truth) < 3 * fit.parameters[name].se < truth / 1.5
    right, wrong = (zk.diagnose(model, data, tol=1e-3) for model in (fit.model, known.with_parameters(g=0.2)))
    assert min(right.whiteness["y"], right.uniformity["y"]) > 0.01
    assert wrong.whiteness["y"] < 1e-6


def test_the_sd_cannot_be_fitted_and_the_refusal_gives_it():
    data = zk.simulate(LINEAR, until=20, every=0.002).to_frame()
    with pytest.raises(zk.ModelError, match=r"r sets the sd.*an sd of 0\.(49|50)\d* for y"):
        zk.fit(LINEAR.with_parameters(r=1), data)


def test_the_likelihood_follows_the_sd():
    data = rough(10)
    loglik = zk.likelihood(LINEAR.with_parameters(r=1), data, tol=1e-6)
    assert loglik({"r": 0.5}) == pytest.approx(exact_linear(data)[2][-1], abs=1e-6)


@pytest.mark.parametrize("method, options", [("particle", {}), ("enkf", {"particles": 4000})])
def test_random_methods_take_a_record(method, options):
    result, (mean, sd, mass) = zk.filter(LINEAR, SMOOTH, method=method, **options), exact_linear(SMOOTH)
    assert abs(result.loglik - mass[-1]) < 4 * (result.loglik_error or 0.02)
    assert abs((result.mean - mean) / sd).max() < 0.1


def test_the_pathwise_terms_are_those_of_a_linear_sensor():
    form, x, Z = zk.pathwise(LINEAR, SMOOTH), 0.7, 4 * 0.8
    assert form.tilt([x], 0.8) == pytest.approx(Z * x)
    assert form.drift([x], 0.8) == pytest.approx([-x - Z])
    assert form.potential([x], 0.8) == pytest.approx(-2 * x**2 + Z * x + Z**2 / 2)


@pytest.mark.slow
def test_the_pathwise_route_agrees_with_zakais():
    data = rough(12)
    direct, form = zk.filter(SINE, data, tol=1e-6), zk.pathwise(SINE, data)
    for restart in (1, 12):
        truth = direct.mean[::restart], direct.sd[::restart], direct.log_mass
        assert_near(form.filter(restart=restart, tol=1e-4), truth, 1e-4)
    u = form.solution(tol=1e-4)
    recovered = u.law(-1).expect(lambda x: np.exp(data["y"][-1] * np.sin(x)))
    assert u.log_mass[-1] + np.log(recovered) == pytest.approx(direct.loglik, abs=2e-3)


@pytest.mark.parametrize(
    "observation, data, message",
    [
        (lambda x, t, p: Integrated(x[0], jnp.exp(x[0])), SMOOTH, "cannot depend on the state"),
        (lambda x, t, p: Integrated(x[0], -1), SMOOTH, "the sd of Integrated is not positive"),
        (lambda x, t, p: Integrated(x[0], 1), {"t": [0, 1, 1], "y": [0, 1, 2]}, "row 3.*changes in no time"),
        (lambda x, t, p: Increments(x[0], 1), {"t": [0, 1], "y": [1, 1]}, r"row 1.*\[data\] start"),
    ],
)
def test_bad_records_are_refused(observation, data, message):
    with pytest.raises(zk.InputError, match=message):
        zk.filter(scalar(observation), data)


@pytest.mark.slow
def test_a_grid_of_two_states_is_kalman_bucy():
    F, data = np.array([[0, 1], [-1, -0.5]]), rough(10)
    model = zk.Model(
        2,
        drift=lambda x, t, p: F @ x,
        diffusion=[0, 1],
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Integrated(x[0], 0.5)},
    )
    slopes = (np.diff(data["y"]) / np.diff(data["t"]))[:, None]
    truth = kalman_bucy(F, np.diag([0, 1]), lambda t: np.eye(1, 2), np.eye(1) / 4, data["t"], slopes, [0, 0], np.eye(2))
    assert_near(zk.filter(model, data, method="grid", tol=1e-3), truth, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method, error", [("ukf", 0.1), ("projection", 0.01), ("particle", 0.1)])
def test_approximate_filters_come_near_on_the_sine_sensor(method, error):
    result = zk.filter(SINE, SMOOTH, method=method)
    assert result.mean[-1, 0] == pytest.approx(0.259145170622, abs=error)
    assert result.loglik == pytest.approx(-0.053432098693, abs=error)


def test_a_model_file_may_use_the_name_of_a_continuous_law_for_its_own(tmp_path):
    text = '[states.Integrated]\nprior = "Normal(0, 1)"\n[observations]\ny = "Normal(Integrated, 1)"'
    (tmp_path / "m.toml").write_text(text)
    assert zk.load_model(tmp_path / "m.toml").system.states == ("Integrated",)


@pytest.mark.slow
def test_a_long_record_on_a_grid_is_kalman_bucy():
    data = rough(10_000, until=10)
    exact = zk.filter(LINEAR, data, tol=1e-7)
    assert_near(zk.filter(LINEAR, data, method="grid", tol=1e-4), (exact.mean, exact.sd, exact.log_mass), 1e-4)


def test_extrapolation_cancels_the_powers_that_it_is_given():
    pieces = np.array([6.0, 4, 3, 2])
    assert to_zero(pieces, 0.5, 1.5) @ (7 + pieces**-1.5 - 3 * pieces**-2 + pieces**-2.5) == pytest.approx(7, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("h", "low"), [(lambda x: 2.0 * (x > 0) - 1, -12), (abs, -12), (lambda x: x, 0)], ids=["jump", "kink", "wall"]
)
def test_a_sensor_with_a_corner_is_right_to_its_stated_error(h, low):
    t, noise = 0.25 * np.arange(21), np.random.default_rng(0).normal(0, 0.25, 20)
    changes = 0.175 * np.sign(np.sin(t[1:] + 1)) + noise

    def by_cells(width):
        """Second differences between reflecting ends, with the exact exponential of each gap."""
        x, total = np.arange(low + width / 2, 12, width), 0
        masses, ends = np.exp(-(x**2) / 2) / np.exp(-(x**2) / 2).sum(), np.isin(x, x[[0, -1]])
        for slope in 4 * changes:
            diagonal = 4 * (h(x) * slope - h(x) ** 2 / 2) + (ends / 2 - 1) / width**2
            rates, modes = eigh_tridiagonal(diagonal, np.full(len(x) - 1, 0.5 / width**2))
            masses = modes @ (np.exp(rates / 4) * (masses @ modes))
            total, masses = total + np.log(masses.sum()), masses / masses.sum()
        return total

    state, sensor = zk.State(min=-np.inf if low else 0), {"y": lambda x, t, p: Increments(h(x[0]), 0.5)}
    model = zk.Model({"x": state}, diffusion=1.0, prior=Normal(0, 1), observations=sensor)
    found = zk.filter(model, {"t": t, "y": np.append(np.nan, changes)}, tol=0.01)
    assert abs(found.loglik - (4 * by_cells(0.02) - by_cells(0.04)) / 3) < found.loglik_error <= 0.01
