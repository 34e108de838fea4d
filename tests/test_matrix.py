"""Every method works with every kind of model and every command, or refuses with a reason.

To work is to be near the exact filter. The models are only mildly non-Gaussian, so that this is a fair demand of the
approximate ones. The exact filter is itself held to the particle filter, with which it shares no numerics.
"""

import gc
from functools import cache, lru_cache
from tempfile import TemporaryDirectory

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import zakai as zk
from zakai.laws import MultiNormal

pytestmark = pytest.mark.usefixtures("unoptimised")

LINEAR = zk.Model(  # a Python vector model: time-varying, a known start, inputs with after_row, joint readings, series
    2,
    parameters={"a": zk.Parameter(0.6, min=0)},
    drift=lambda x, t, p: jnp.array([-p.a * x[0], p.a * x[0] - 0.5 * x[1] + jnp.sin(t)]),
    diffusion=0.4,
    prior=[1.0, 0.0],
    after_row=lambda x, t, p: x.at[0].add(p.u),
    observations={("y", "z"): lambda x, t, p: MultiNormal(x, [[0.25, 0.1], [0.1, 0.25]])},
    data=zk.Layout(inputs=["u"], series="unit", start=0),
)

FILES = {
    "bounded": """
        parameters.a = { value = 1.5, min = 0 }
        states.x = { drift = "a - x / 2", diffusion = "0.2 * sqrt(x)", min = 0, prior = "stationary" }
        observations = { y = "Censored(Normal(x, 0.8), 2, inf)", z = "Poisson(x)" }
    """,
    "circle": """
        data = { series = "unit", start = 0 }
        parameters.a = 1.0
        states.x = { drift = "a + 0.3 * sin(t - x)", diffusion = 0.3, period = "2 * pi", prior = "VonMises(2, 8)" }
        observations = { y = "VonMises(x, 6)", z = "Increments(sin(x), 0.7)" }
    """,
    "chain": """
        data.inputs = ["u"]
        parameters.a = 0.5
        states.x = { next = "Normal(a * x + 0.3 * sin(x), 0.4)", prior = 1, after_row = "x + u" }
        observations = { y = "Mixture(0.8, Normal(x, 0.5), 0.2, Normal(x, 0.8))" }
    """,
    "counts": """
        parameters.a = { value = 12, min = 0 }
        states.x = { next = "Poisson(a + 0.6 * x)", prior = "Poisson(30)" }
        observations = { y = "Poisson(x)" }
    """,
}

MODELS = "linear", *FILES
METHODS = "kalman", "grid", "projection", "ekf", "ukf", "laplace", "particle", "enkf"

CLOSE = 0.1
"""The RMS error of the means, in sds, up to which `check` calls a filter close."""

TOL = 1e-3

PARTICLES = 8192
"""So many, in one compiled size, bring the log-likelihood's standard error under CLOSE."""


@cache
def model_of(name):
    if name == "linear":
        return LINEAR
    with TemporaryDirectory() as folder:
        with open(path := f"{folder}/{name}.toml", "w") as file:
            file.write(FILES[name])
        return zk.load_model(path)


def times_of(name):
    """Uneven gaps."""
    t = np.cumsum(np.resize([0.5, 0.25, 0.75], 18))
    return pd.DataFrame({"t": t, "u": np.resize([1.0, 0, 0, -0.5], 18), "unit": np.repeat(["p", "q"], 9)}).assign(
        t=np.resize(t[:9], 18) if model_of(name).layout.series else t
    )


@cache
def data_of(name):
    """With an empty row, and an empty cell beside a full one."""
    model = model_of(name)
    # With seed 1 the bounded path climbs far into its skewed tail, where no Gaussian smoother is close.
    y = zk.simulate(model, times_of(name), seed=0 if name == "bounded" else 1).y[0].copy()
    y[4], y[11, -1] = np.nan, np.nan
    return times_of(name).assign(**dict(zip(model.system.columns, y.T, strict=True)))


def options_of(command, name, method):
    own = {"forecast": {"until": times_of(name).t.max() + 2, "every": 1.0}, "report": {"skip": "fit"}}.get(command, {})
    effort = {"particle": {"particles": PARTICLES}, "enkf": {"particles": PARTICLES // 2}, "grid": {"tol": TOL}}
    return own | {"method": method} | effort.get(method, {})


@cache
def run(command, name, method):
    if command != "Stream":
        return getattr(zk, command)(model_of(name), data_of(name), **options_of(command, name, method))
    stream = zk.Stream(model_of(name), **options_of(command, name, method))
    return stream, [stream.update(row) for row in data_of(name).to_dict("records")]


def exact(command, name):
    return run(command, name, "kalman" if name == "linear" else "grid")


def margin(method):
    """For an RMS error in sds."""
    return 2 * TOL if method in ("kalman", "grid") else CLOSE


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def saved(result, tmp_path):
    result.save(tmp_path / "table.csv")
    return pd.read_csv(tmp_path / "table.csv")


def in_sds(name, errors, sd):
    turned = (errors + np.pi) % (2 * np.pi) - np.pi if name == "circle" else errors
    return turned / np.maximum(sd, 1e-6)


def assert_loglik(found, name, method):
    """A prediction that is off by CLOSE moves a row's log density by about as much, either way."""
    most = {"kalman": 2 * TOL, "grid": 2 * TOL, "particle": 4 * CLOSE}.get(method, len(data_of(name)) ** 0.5 * CLOSE)
    assert abs(found - exact("filter", name).loglik) < most


def laws(command, name, method, tmp_path):
    found, truth = run(command, name, method), exact(command, name)
    assert found.method == method
    assert_loglik(found.loglik, name, method)
    assert rms(in_sds(name, found.mean - truth.mean, truth.sd)) < margin(method)
    assert rms(in_sds(name, found.sd - truth.sd, truth.sd)) < margin(method)
    table, medians = saved(found, tmp_path), [f"{state}_q50" for state in truth.states]
    # A law of counts has its median at a whole number, which is up to 0.13 sd from its mean here.
    assert rms(in_sds(name, table[medians].to_numpy() - truth.quantiles([0.5])[..., 0], truth.sd)) < 2 * CLOSE
    if command == "forecast":
        known = np.isfinite(truth.observation_mean)
        shift = in_sds(name, found.observation_mean - truth.observation_mean, truth.observation_sd)
        assert rms(shift[known]) < CLOSE


def diagnosis(command, name, method, tmp_path):
    found, truth = run(command, name, method), exact(command, name)
    assert_loglik(found.loglik, name, method)
    pit, known = saved(found, tmp_path)[[f"{column}_pit" for column in truth.columns]], np.isfinite(truth.pit)
    assert (pit.notna() == known).all(axis=None) and known.sum() >= 15
    # A shift of one sd moves a distribution function by at most 0.4.
    assert rms((pit.to_numpy() - truth.pit)[known]) < 0.4 * CLOSE


def estimate(command, name, method, tmp_path):
    found, truth = run(command, name, method), exact(command, name).parameters["a"]
    (value, se), best = saved(found, tmp_path).loc[0, ["value", "se"]], exact(command, name).loglik
    assert abs(value - truth.value) < 2 * CLOSE * truth.se and abs(se / truth.se - 1) < 2 * CLOSE
    assert_loglik(found.loglik - best + exact("filter", name).loglik, name, method)


def distance(command, name, method, tmp_path):
    found, own, truth = run(command, name, method), run("filter", name, method), exact("filter", name)
    assert found.mean_error == pytest.approx(
        rms(in_sds(name, truth.mean - own.mean, own.sd)[own.sd > 1e-6]), abs=2 * TOL
    )
    assert found.optimal_loglik == pytest.approx(truth.loglik, abs=2 * TOL)
    assert found.grade in ("exact", "close") and len(saved(found, tmp_path)) == len(own.times)


def function(command, name, method, tmp_path):
    loglik, a = run(command, name, method), float(model_of(name).values["a"])
    assert_loglik(loglik({"a": a}), name, method)
    assert loglik({"a": 1.01 * a}) != loglik({"a": a})


def forgetting(command, name, method, tmp_path):
    found, truth = run(command, name, method), exact(command, name)
    assert found.guaranteed_rate == truth.guaranteed_rate
    assert found.measured_rate == pytest.approx(truth.measured_rate, abs=truth.measured_error, rel=CLOSE)
    assert 0 < found.measured_rate < np.inf and len(saved(found, tmp_path)) == len(data_of(name))


def streamed(command, name, method, tmp_path):
    (stream, updates), truth = run(command, name, method), exact("filter", name)
    assert_loglik(stream.loglik, name, method)
    for moment in ("mean", "sd"):
        errors = np.array([getattr(update, moment) for update in updates]) - getattr(truth, moment)
        assert rms(in_sds(name, errors, truth.sd)) < margin(method)
    stream.save(tmp_path / "state")
    assert zk.Stream(model_of(name), tmp_path / "state", **options_of(command, name, method)).loglik == stream.loglik


def page(command, name, method, tmp_path):
    found = run(command, name, method)
    assert_loglik(found.filter.loglik, name, method)
    # An exact method's report checks the EKF, unless that is the Kalman filter.
    refused = {part for part in ("smooth", "diagnose", "stability") if refusal(name, method, part)}
    assert set(found.omitted) == refused | {"fit"} | ({"check"} if method == "kalman" else set())
    found.save(tmp_path / "report.html")
    assert found.title in (tmp_path / "report.html").read_text(encoding="utf-8")


COMMANDS = {
    "filter": laws,
    "smooth": laws,
    "forecast": laws,
    "diagnose": diagnosis,
    "fit": estimate,
    "check": distance,
    "likelihood": function,
    "stability": forgetting,
    "Stream": streamed,
    "report": page,
}


def refusal(name, method, command):
    """Words of the reason, for every cell that does not work."""
    if command == "check" and method in ("kalman", "grid"):
        return "approximate method"
    if method == "kalman" and name != "linear":
        return "the Kalman filter is not exact for this model, as"
    if method == "laplace" and name == "counts":
        return "needs continuous states"
    if method == "laplace" and name == "bounded":
        return "stationary law only of linear"
    if method == "laplace" and command == "Stream":
        return "needs earlier rows"
    if command == "stability" and method in ("laplace", "particle", "enkf"):
        return "would drown it"
    if method == "projection" and name != "linear" and command == "smooth":
        return "Gaussian"
    if name == "counts" and method in ("projection", "enkf"):
        return "whole numbers"
    if method == "projection" and name != "linear" and command == "stability":
        return "would drown it"
    return None


def quick(name, method, command):
    """Every command and every method, on the model that compiles fastest; and a known start."""
    if name == "counts" and (method == "grid" or refusal(name, method, command)):
        return True
    return (name, method, command) in {
        ("counts", "ekf", "check"),
        ("counts", "ukf", "filter"),
        ("chain", "enkf", "check"),
    }


CELLS = [
    pytest.param(name, method, command, marks=() if quick(name, method, command) else pytest.mark.slow)
    for name in MODELS
    for method in METHODS
    for command in COMMANDS
]


@lru_cache(1)
def turn_to(name):
    """Free the other models. Together their programs need more memory maps than Linux allows one process."""
    run.cache_clear()
    model_of.cache_clear()
    gc.collect()


@pytest.mark.parametrize(("name", "method", "command"), CELLS)
def test_works_or_refuses(name, method, command, tmp_path):
    turn_to(name)
    if (method, command) == ("projection", "fit"):  # unoptimised, JAX 0.10 gives a gradient of NaN
        jax.config.update("jax_disable_most_optimizations", False)
    if reason := refusal(name, method, command):
        with pytest.raises(zk.InputError, match=reason):
            run(command, name, method)
    else:
        COMMANDS[command](command, name, method, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_simulated_states_have_the_law_of_the_filter_without_readings(name, tmp_path):
    model, blank = model_of(name), data_of(name).assign(**dict.fromkeys(model_of(name).system.columns, np.nan))
    drawn, law = zk.simulate(model, blank, paths=2500), zk.filter(model, blank)
    mean = np.angle(np.exp(1j * drawn.x).mean(0)) if name == "circle" else drawn.x.mean(0)
    assert abs(in_sds(name, mean - law.mean, law.sd)).max() < 4.5 / 2500**0.5
    assert len(saved(drawn, tmp_path)) == 2500 * len(blank)
