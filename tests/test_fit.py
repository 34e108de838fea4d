"""Maximum likelihood against closed forms and a dense Gaussian likelihood."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import zakai as zk
from zakai import Parameter
from zakai.cli.process import run
from zakai.estimation.objective import LogLikelihood
from zakai.laws import Normal
from zakai.numerics.maximum import search
from zakai.numerics.trust_region import MAX_LOG_STEP, Evaluation

pytestmark = pytest.mark.usefixtures("unoptimised")

EXAMPLES = Path(__file__).parent.parent / "examples"
NILE = pd.read_csv(EXAMPLES / "nile.csv")
SAMPLE = {"t": np.arange(40), "y": np.random.default_rng(0).normal(3, 2, 40)}
MEAN, SD = SAMPLE["y"].mean(), SAMPLE["y"].std()
WALK = zk.Model(
    "x",
    parameters={"s": Parameter(1, min=0), "r": Parameter(0.5, min=0)},
    diffusion=lambda x, t, p: p.s,
    prior=0,
    observations={"y": lambda x, t, p: Normal(x[0], p.r)},
)


def independent(law, **parameters):
    """The state plays no part, so the rows are a plain sample from law(p)."""
    return zk.Model("x", parameters=parameters, prior=0, observations={"y": lambda x, t, p: law(p)})


NORMAL = independent(lambda p: Normal(p.m, p.s), m=0, s=Parameter(1, min=0))


def nile_loglik(wander, scatter):
    t = np.arange(100)
    cov = 300**2 + wander**2 * np.minimum.outer(t, t) + scatter**2 * np.eye(100)
    return stats.multivariate_normal.logpdf(NILE.flow, np.full(100, 1100), cov)


@pytest.fixture(scope="module")
def nile():
    """The maximum, its place, and the inverse of the observed information."""
    best = optimize.minimize(lambda x: -nile_loglik(*x), [40, 120], method="Nelder-Mead", options={"xatol": 1e-6})
    steps, signs = 0.05 * np.eye(2), [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    H = [[sum(i * j * nile_loglik(*best.x + i * a + j * b) for i, j in signs) / 0.01 for a in steps] for b in steps]
    return -best.fun, best.x, -np.linalg.inv(H)


@pytest.mark.parametrize(("method", "start"), [("kalman", (3e4, 0.02)), ("grid", (400, 30))])
def test_every_accepted_point_holds_tol_on_the_way_to_the_maximum(method, start, nile, monkeypatch):
    evaluate, errors = LogLikelihood.evaluate, []

    def watched(likelihood, u, floor=-np.inf):
        found = evaluate(likelihood, u, floor)
        if found.value > -np.inf:
            errors.append(abs(found.value - nile_loglik(*np.exp(u))) - 1e-9 * abs(found.value))
        return found

    monkeypatch.setattr(LogLikelihood, "evaluate", watched)
    model = zk.load_model(EXAMPLES / "nile.toml").with_parameters(wander=start[0], scatter=start[1])
    fit, (loglik, x, covariance) = zk.fit(model, NILE, method=method, tol=1e-5), nile
    assert max(errors) < 1e-5
    assert fit.loglik == pytest.approx(loglik, abs=1e-5)
    np.testing.assert_allclose(list(fit.model.values.values()), x, rtol=1e-4)
    np.testing.assert_allclose(fit.covariance, covariance, rtol=5e-3)
    assert (fit.aic, fit.bic) == pytest.approx((4 - 2 * loglik, 2 * np.log(100) - 2 * loglik))


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_normal_sample_in_any_unit_with_its_profile_intervals(unit):
    fit = zk.fit(NORMAL, SAMPLE | {"y": unit * SAMPLE["y"]}, profile=True, level=0.9)
    m, s, drop = fit.parameters["m"], fit.parameters["s"], stats.chi2.ppf(0.9, 1) / 40
    np.testing.assert_allclose([m.value, s.value], unit * np.array([MEAN, SD]), rtol=1e-6)
    np.testing.assert_allclose([m.se, s["se"]], unit * SD / np.sqrt([40, 80]), rtol=1e-3)
    ratios = [optimize.brentq(lambda r: 2 * np.log(r) + r**-2 - 1 - drop, *ends) for ends in ((0.1, 1), (1, 9))]
    np.testing.assert_allclose(s.interval, unit * SD * np.array(ratios), rtol=1e-4)
    np.testing.assert_allclose(m.interval, unit * (MEAN + SD * np.expm1(drop) ** 0.5 * np.array([-1, 1])), rtol=1e-4)


@pytest.mark.parametrize("s", [0, 1])
def test_a_parameter_on_its_bound_has_no_standard_error(s):
    t, y = np.arange(6), np.array([1, -1] * 3)
    fit = zk.fit(WALK.with_parameters(s=s), {"t": t, "y": y}, profile=True)
    s, r = fit.parameters.values()
    assert (s.value, s.se, s.status, s.interval[0]) == (0, None, "on bound", 0)
    assert (r.value, r.se) == pytest.approx((1, 12**-0.5), rel=1e-4)
    assert fit.loglik == pytest.approx(6 * stats.norm.logpdf(1), abs=1e-9)
    assert "s is on its bound" in str(fit)

    def deviance(r):
        return -2 * stats.multivariate_normal.logpdf(
            y, cov=s.interval[1] ** 2 * np.minimum.outer(t, t) + r**2 * np.eye(6)
        )

    assert optimize.minimize_scalar(deviance, bounds=(0.1, 5)).fun + 2 * fit.loglik == pytest.approx(3.8415, abs=2e-3)


def test_an_estimate_far_smaller_than_its_standard_error_still_has_one():
    m = zk.fit(NORMAL, SAMPLE | {"y": 1e6 * (SAMPLE["y"] - MEAN)}).parameters["m"]
    assert m.se == pytest.approx(1e6 * SD / 40**0.5, rel=1e-3)


def test_upper_bounds_and_fixed_parameters():
    model = independent(
        lambda p: Normal(p.m + p.shift, p.s),
        m=Parameter(0, max=1),
        s=Parameter(1, 0.5, 9),
        shift=Parameter(0.5, fixed=True),
    )
    m, s, shift = zk.fit(model, SAMPLE).parameters.values()
    assert (m.value, m.status, shift.value, shift.status) == (1, "on bound", 0.5, "fixed")
    assert (s.value, s.se) == pytest.approx(np.hypot(SD, MEAN - 1.5) / np.sqrt([1, 80]), rel=1e-4)


def test_no_maximum():
    with pytest.raises(zk.AccuracyError, match="has no maximum.*r falls"):
        zk.fit(WALK, {"t": np.arange(6), "y": np.zeros(6)})


def test_a_ridge_and_an_idle_parameter_are_not_identified():
    model = independent(lambda p: Normal(p.a * p.b, p.s), a=1, b=Parameter(2, min=0), s=Parameter(1, min=0), idle=4)
    fit = zk.fit(model, SAMPLE)
    a, b, s, idle = fit.parameters.values()
    assert [(each.status, each.se) for each in (a, b, idle)] == [("not identified", None)] * 3
    assert (a.value * b.value, s.se) == pytest.approx((MEAN, SD / 80**0.5), rel=1e-4)


def test_a_saddle_is_left_and_a_limit_at_infinity_is_named():
    model = independent(lambda p: Normal(p.a**2, 3 + 1 / p.k), a=0, k=Parameter(1, min=0))
    a, k = zk.fit(model, SAMPLE).parameters.values()
    assert a.value**2 == pytest.approx(MEAN, rel=1e-5)
    assert (k.status, k.se) == ("unbounded", None)


def test_several_starts_find_the_higher_maximum():
    model = independent(lambda p: Normal(p.a**3 - 3 * p.a, 2), a=-1.2)
    assert zk.fit(model, SAMPLE).parameters["a"].value == pytest.approx(-1, abs=1e-4)
    for starts in (30, [{"a": 3}]):
        fit = zk.fit(model.with_parameters(a=-1.9), SAMPLE, starts=starts, seed=1)
        assert fit.loglik == pytest.approx(stats.norm.logpdf(SAMPLE["y"], MEAN, 2).sum())
        assert "several maxima" in fit.notes[0]


def test_series_of_unequal_length_share_parameters_and_a_range_is_held():
    """The boundary is too far off to matter, so m is the generalised least-squares mean."""
    model = zk.Model(
        {"x": zk.State(min=lambda p: p.floor)},
        parameters={"m": 1, "floor": -30},
        diffusion=1.0,
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Normal(x[0] + p.m, 1)},
        data=zk.Layout(series="who"),
    )
    t, who, y = np.array([0, 1, 2, 0, 0, 1]), np.array([1, 1, 1, 2, 3, 3]), np.array([4, 6, 3, 1, 2, 5])
    fit = zk.fit(model, {"t": t, "who": who, "y": y})
    weights = np.linalg.inv((1 + np.minimum.outer(t, t)) * (who == who[:, None]) + np.eye(6)).sum(0)
    m = fit.parameters["m"]
    assert (m.value, m.se) == pytest.approx((np.average(y, weights=weights), weights.sum() ** -0.5), rel=1e-4)
    assert "floor was held" in fit.notes[0]


@pytest.mark.parametrize("options", [{"starts": 0}, {"starts": [{"q": 1}]}, {"level": 95}, {"seed": -1}, {"tol": 0}])
def test_bad_options(options):
    with pytest.raises(zk.InputError):
        zk.fit(NORMAL, SAMPLE, **options)


def test_nothing_to_fit():
    with pytest.raises(zk.ModelError, match="nothing to fit"):
        zk.fit(independent(lambda p: Normal(p.m, 1), m=Parameter(0, fixed=True)), SAMPLE)


def test_an_approximate_filter_s_maximum_claims_no_error():
    found = zk.fit(NORMAL, SAMPLE, method="ekf")
    assert found.loglik == pytest.approx(stats.norm.logpdf(SAMPLE["y"], MEAN, SD).sum(), abs=1e-3)
    assert found.to_dict()["loglik_error"] is None and "error unknown" in str(found)


@pytest.mark.parametrize("seed", range(5))
def test_a_gradient_that_jumps_still_gives_the_covariance(seed):
    """As a lattice's does, by many times the error of its values."""
    rng, hessian = np.random.default_rng(seed), 100 * np.array([[1, -0.9, 0.1], [-0.9, 1, 0.1], [0.1, 0.1, 1]])
    objective = SimpleNamespace(
        logarithmic=np.ones(3, bool),
        noisy_grad=True,
        evaluate=lambda u, floor=None: Evaluation(-u @ hessian @ u / 2 + rng.uniform(-3e-4, 3e-4), 7e-4),
        grad=lambda u: -hessian @ u + rng.uniform(-0.1, 0.1, 3),
    )
    found = search(objective, np.array([0.3, 0.1, -0.4]), np.ones(3, bool), lambda _: None)
    assert found.converged
    np.testing.assert_allclose(np.diag(found.covariance()[0]), np.diag(np.linalg.inv(hessian)), rtol=0.15)


def test_a_search_that_runs_into_undefined_values_stops_and_claims_no_maximum():
    tried = []

    def evaluate(u, floor=None):
        tried.append(u[0])
        return Evaluation(u[0] - u[0] ** 2 / 100, 0) if u[0] < 9 else Evaluation(-np.inf, 0)

    objective = SimpleNamespace(
        logarithmic=np.ones(1, bool), noisy_grad=False, evaluate=evaluate, grad=lambda u: 1 - u / 50
    )
    found = search(objective, np.zeros(1), np.ones(1, bool), lambda _: None)
    assert not found.converged and found.point.u[0] == pytest.approx(9, abs=1e-3)
    assert np.diff(np.maximum.accumulate(tried)).max() <= MAX_LOG_STEP + 1e-12


def test_the_command_writes_the_model_back_with_its_comments(tmp_path, monkeypatch, capsys, nile):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert run(["fit", "nile.toml", "nile.csv", "--out", "nile.toml"]) == 2
    assert run(["fit", "nile.toml", "nile.csv", "--set", "wander=10", "--out", "fitted.toml", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["loglik"] == pytest.approx(nile[0], abs=1e-6)
    wander, scatter = (repr(found["parameters"][name]["value"]) for name in ("wander", "scatter"))
    expected = Path("nile.toml").read_text().replace("38.329", wander).replace("122.878", scatter)
    assert Path("fitted.toml").read_text() == expected


def test_intervals_cover_at_their_nominal_rate_on_a_double_well():
    """At a level of one half, a few replicates show intervals that are too wide as well as too narrow."""
    jax.config.update("jax_disable_most_optimizations", False)
    errors, covered = runpy.run_path(str(EXAMPLES.parent / "benchmarks/intervals.py"))["replicate"](12, 200, 0.5)
    assert stats.binomtest(int(covered.sum()), covered.size).pvalue > 1e-3
    assert stats.chi2.ppf(1e-3, errors.size) < (errors**2).sum() < stats.chi2.isf(1e-3, errors.size)
