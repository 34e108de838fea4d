"""A reading that is an angle has the same wrapped law under every method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import zakai as zk
from zakai import laws
from zakai.laws import Mixture, MultiNormal, Normal, StudentT, Uniform
from zakai.laws.wrapped import Wrapped, periods

TURN = 2 * np.pi


def turned(change, period=TURN):
    return (change + period / 2) % period - period / 2


@pytest.mark.parametrize("scale", [0.01, 0.3, 1.2, 2, 3.6, 3.8, 10, 100])
def test_a_wrapped_density_is_the_sum_over_all_turns(scale):
    y = np.linspace(-7, 7, 41)
    e, k = turned(y - 3), TURN * np.arange(-4000, 4001)[:, None]
    closed = np.sinh(scale) / (np.cosh(scale) - np.cos(e)) / TURN
    for law, truth in [
        (Normal(3, scale), logsumexp(stats.norm.logpdf(e + k, 0, scale), 0)),
        (laws.Laplace(3, scale), logsumexp(stats.laplace.logpdf(e + k, 0, scale), 0)),
        (StudentT(6, 3, scale), logsumexp(stats.t.logpdf(e + k, 6, 0, scale), 0)),
        (laws.Cauchy(3, scale), np.log(closed)),
        (StudentT(1, 3, scale), np.log(closed)),
    ]:
        assert_allclose(Wrapped(law, TURN).logpdf(y), truth, rtol=1e-13, atol=2e-9)


def test_a_wrapped_uniform_law_counts_its_turns():
    assert_allclose(Wrapped(Uniform(0, 360), 360.0).pdf([0, 360, -20]), 1 / 360)
    assert_allclose(Wrapped(Uniform(350, 370), 360.0).pdf([5, 355, 20]), [1 / 20, 1 / 20, 0])
    assert_allclose(Wrapped(Uniform(0, 400), 360.0).pdf([20, 50]), [2 / 400, 1 / 400])


@pytest.mark.parametrize("df", [None, 5])
def test_a_joint_law_wraps_its_angle_and_not_its_range(df):
    loc, cov, y = [3, 50], np.array([[4, 3], [3, 9]]), np.array([-2.9, 58])
    law, peer = MultiNormal(loc, cov), stats.multivariate_normal(loc, cov)
    if df:
        law, peer = laws.MultiStudentT(df, loc, cov), stats.multivariate_t(loc, cov, df)
    law, images = Wrapped(law, np.array([TURN, 0])), y + np.arange(-500, 501)[:, None] * [TURN, 0]
    assert law.log_likelihood(y) == pytest.approx(logsumexp(peer.logpdf(images)), abs=1e-9)
    assert law.log_likelihood([np.nan, 58]) == pytest.approx(law.law.marginal(1).logpdf(58))
    assert law.log_likelihood([-2.9, np.nan]) == pytest.approx(law.marginal(0).logpdf(-2.9))


def bearing(x):
    return jnp.arctan2(x[1], x[0])


@pytest.mark.parametrize(
    ("centre", "period"),
    [
        (lambda x, p: bearing(x), TURN),
        (lambda x, p: 90 - jnp.degrees(bearing(x)) + p.a + p.u, 360),
        (lambda x, p: (jnp.degrees(bearing(x)) + 360) % 360, 360),
        (lambda x, p: jnp.where(bearing(x) < 0, bearing(x) + TURN, bearing(x)), TURN),
        (lambda x, p: bearing(x) + 0.1 * jnp.sin(bearing(x)) + x[0] ** 2, TURN),
        (lambda x, p: jnp.angle(x[0] + 1j * x[1]), TURN),
        (lambda x, p: p.a * bearing(x), 2 * TURN),
        (lambda x, p: jnp.where(p.u == 3, bearing(x), x[0]), TURN),
        (lambda x, p: jnp.where(p.u == 4, bearing(x), x[0]), 0),
        (lambda x, p: x[2], 24),
        (lambda x, p: jnp.array([1.0, 0, 15]) @ x, 360),
        (lambda x, p: bearing(x) - x[2] * TURN / 24, TURN),
        (lambda x, p: bearing(x) + 0.01 * x[2], TURN),
        (lambda x, p: p.a * x[0], 0),
        (lambda x, p: x[0] + jnp.arctan2(p.u, p.a), 0),
        (lambda x, p: jnp.cos(bearing(x)), 0),
        (lambda x, p: abs(bearing(x)), 0),
        (lambda x, p: jnp.where(bearing(x) > 0, bearing(x), 0), 0),
        (lambda x, p: x[0] * bearing(x), 0),
    ],
)
def test_which_readings_are_angles(centre, period):
    model = zk.Model(
        {"east": None, "north": None, "hour": zk.State(period=24)},
        parameters={"a": 2.0},
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Normal(centre(x, p), 1)},
        data=zk.Layout(inputs=["u"]),
    )
    with jax.enable_x64(True):
        law = model.system.observations[0].law(np.ones(3), 0.0, {"a": 2.0, "u": 3.0})
    assert periods(law) == pytest.approx(period)


def test_a_uniform_law_whose_ends_are_written_apart_has_a_whole_turn():
    model = zk.Model(2, prior=Normal(0, 1), observations={"y": lambda x, t, p: Uniform(bearing(x) - 1, bearing(x) + 1)})
    assert periods(model.system.observations[0].law(np.ones(2), 0.0, {})) == pytest.approx(TURN)


def due_west(law):
    return zk.Model(
        "x",
        parameters={"sd": zk.Parameter(1.2, min=0)},
        diffusion=5.0,
        prior=Normal(0, 20),
        observations={"b": lambda x, t, p: law(jnp.degrees(jnp.arctan2(x[0], -1000)), p.sd)},
    )


WEST = {"t": np.arange(6), "b": np.array([179.2, -179.4, 179.9, 180.7, -178.8, 179.5])}


def dense(density):
    """The log-likelihood and the last mean, with each reading taken the short way round."""
    x = np.linspace(-200, 200, 1601)
    law, step, total = stats.norm.pdf(x, 0, 20) / 4, stats.norm.pdf(x[:, None], x, 5) / 4, 0
    for i, b in enumerate(WEST["b"]):
        law = (step @ law if i else law) * density(turned(b - np.degrees(np.arctan2(x, -1000)), 360))
        total, law = total + np.log(law.sum()), law / law.sum()
    return total, law @ x


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, 1e-5),
        ({"method": "particle", "particles": 20_000}, 0.05),
        ({"method": "enkf", "particles": 4000}, 0.1),
        ({"method": "projection"}, 2e-3),
        ({"method": "ekf"}, 2e-3),
        ({"method": "ukf"}, 2e-3),
    ],
)
def test_every_method_reads_a_bearing_across_its_cut(options, error):
    found, (loglik, mean) = zk.filter(due_west(Normal), WEST, **options), dense(stats.norm(0, 1.2).pdf)
    assert found.loglik == pytest.approx(loglik, abs=error)
    assert found.mean[-1, 0] == pytest.approx(mean, abs=10 * error)


@pytest.mark.parametrize(("options", "error"), [({}, 1e-5), ({"method": "enkf", "particles": 4000}, 0.15)])
@pytest.mark.slow
def test_a_bearing_among_clutter(options, error):
    model = due_west(lambda b, sd: Mixture(0.9, StudentT(5, b, sd), 0.1, Uniform(-180, 180)))
    loglik, _ = dense(lambda e: 0.9 * stats.t.pdf(e, 5, 0, 1.2) + 0.1 / 360)
    assert zk.filter(model, WEST, **options).loglik == pytest.approx(loglik, abs=error)


@pytest.mark.parametrize("method", ["ekf", "enkf", "particle"])
@pytest.mark.slow
def test_range_and_bearing_are_the_same_behind_as_ahead(method):
    def radar(x, t, p):
        return MultiNormal([bearing(x), jnp.hypot(*x)], [[1e-3, 5e-3], [5e-3, 0.1]])

    def run(side, b):
        model = zk.Model(2, prior=Normal(side * np.array([10, 0.1]), 0.3), observations={("b", "r"): radar})
        options = {"ekf": {}, "enkf": {"particles": 4000}, "particle": {"particles": 20_000}}[method]
        return zk.filter(model, {"t": [0], "b": [b], "r": [10.2]}, method=method, **options)

    ahead, behind = run(1, -0.02), run(-1, np.pi - 0.02)
    assert_allclose([behind.loglik, *-behind.mean[0]], [ahead.loglik, *ahead.mean[0]], atol=0.06)


def test_a_wide_reading_of_a_state_on_a_circle():
    model = zk.Model(
        {"x": zk.State(period=24)}, prior=Normal(11, 2), observations={"y": lambda x, t, p: Normal(x[0], 6)}
    )
    truth = logsumexp(stats.norm.logpdf(-9 + 24 * np.arange(-9, 10), 11, 40**0.5))
    assert zk.filter(model, {"t": [0], "y": [-9]}).loglik == pytest.approx(truth, abs=1e-6)


def test_draws_forecasts_and_residuals_are_on_the_circle():
    model = due_west(Normal)
    drawn = zk.simulate(model, {"t": [0]}, paths=4000).y.ravel()
    spread = np.hypot(np.degrees(20 / 1000), 1.2)
    assert abs(drawn).max() <= 180
    assert stats.kstest(turned(drawn - 180, 360) / spread, "norm").pvalue > 1e-3

    assert zk.diagnose(model, WEST).pit[0, 0] == pytest.approx(stats.norm.cdf(-0.8 / spread), abs=1e-4)
    ahead = zk.forecast(model, WEST, until=6, every=1)
    assert turned(ahead.observation_mean[0, 0] - 180, 360) == pytest.approx(
        -np.degrees(ahead.mean[0, 0] / 1000), abs=1e-3
    )
    assert ahead.observation_sd[0, 0] == pytest.approx(np.hypot(np.degrees(ahead.sd[0, 0] / 1000), 1.2), abs=1e-3)


@pytest.mark.parametrize("law", [Normal, laws.Cauchy, laws.Laplace, lambda *args: StudentT(3, *args)])
def test_a_forecast_of_a_wide_angle_has_its_circular_moments(law):
    model = zk.Model(
        "x", prior=Normal(0, 1e-3), observations={"b": lambda x, t, p: law(jnp.arctan2(x[0], -1e3) - 1, 1.5)}
    )
    ahead = zk.forecast(model, {"t": [0], "b": [np.nan]}, until=1, every=1, method="ukf")
    e = (np.arange(20_000) + 0.5) / 20_000 * TURN - np.pi
    mass = Wrapped(law(0, 1.5), TURN).pdf(e) * TURN / len(e)
    assert ahead.observation_mean[0, 0] == pytest.approx(np.pi - 1)
    assert ahead.observation_sd[0, 0] == pytest.approx(np.sqrt(-2 * np.log(mass @ np.cos(e))), abs=1e-5)
    assert ahead.probability(f"b < {np.pi / 2 - 1}")[0] == pytest.approx(mass[:5000].sum(), abs=1e-4)


@pytest.mark.slow
def test_checks_streams_and_fits_agree_on_the_circle():
    model, (loglik, _) = due_west(Normal), dense(stats.norm(0, 1.2).pdf)
    stream = zk.Stream(model)
    for t, b in zip(*WEST.values(), strict=True):
        stream.update(t=t, b=b)
    assert stream.loglik == pytest.approx(loglik, abs=1e-5)
    assert zk.check(model, WEST, method="ekf").to_dict()["grade"] == "close"
    fitted = zk.fit(model, WEST)
    assert fitted.loglik == pytest.approx(dense(stats.norm(0, fitted.model.values["sd"]).pdf)[0], abs=1e-4)
