"""Forgetting: the proven rates, the measured ones, and the accounts of a wrong model."""

import json
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from forgetful import FAMILIES, judge
from numpy.testing import assert_allclose

import zakai as zk
from zakai.cli.process import run
from zakai.diagnostics.stability import dissipation
from zakai.laws import (
    Binomial,
    Censored,
    Gamma,
    Increments,
    Integrated,
    Laplace,
    LogNormal,
    Mixture,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
)
from zakai.model.system import System
from zakai.model.terms import Term
from zakai.numerics.proofs.algebra import Unprovable

EXAMPLES = Path(__file__).parent.parent / "examples"


def sde(drift, law=lambda x: Integrated(x[0], 1), states=1, diffusion=1.0, column="y", **more):
    observations = {column: lambda x, t, p: law(x)}
    prior = more.pop("prior", Normal(0.5, 1))
    return zk.Model(
        states, drift=lambda x, t, p: drift(x, t), diffusion=diffusion, prior=prior, observations=observations, **more
    )


PULLED = zk.Model(
    ["x"],
    parameters={"linear": 0.0, "cubic": 0.0, "tanh": 0.0, "G": 1.0},
    drift=lambda x, t, p: -p.linear * x - p.cubic * x**3 - p.tanh * jnp.tanh(x),
    diffusion=1.0,
    prior=Normal(0.5, 0.7),
    observations={"y": lambda x, t, p: Integrated(p.G * x[0], 1)},
)
CASES = [
    ({}, 2, 1),
    ({"tanh": 1}, 2 / 3, 1.326052265648),
    ({"linear": 1, "cubic": 1, "G": 2}, 4, 2.371410104093),
    ({"linear": 1, "cubic": 1}, -2, 1.864374990400),
]


@pytest.mark.parametrize(("values", "square", "gap"), CASES)
def test_the_published_criterion_and_the_rate_on_a_flat_record(values, square, gap):
    t = np.arange(97) / 8

    found = zk.stability(PULLED.with_parameters(**values), {"t": t, "y": 0 * t}, tol=1e-3)

    assert square - 1e-8 < found.kappa_squared <= square
    assert_allclose(found.measured_rate, gap, 3e-3)
    assert abs(found.measured_rate - gap) < found.measured_error < 0.03 * gap
    if square > 0:
        assert found.theorem == "published"
        assert_allclose([found.guaranteed_rate, found.sharper_rate], [square**0.5 / 2, (square / 2) ** 0.5], 1e-8)
    else:
        assert found.guaranteed_rate is None and "A.2" in found.reason
        assert "no conclusion" in repr(found) and "unstable" not in repr(found)


def test_a_sloping_record_is_forgotten_more_slowly():
    t = np.arange(97) / 8

    found = zk.stability(PULLED.with_parameters(tanh=1), {"t": t, "y": 2 * t}, tol=1e-3)

    assert_allclose((found.log_perturbation[24] - found.log_perturbation[64]) / 5, 0.86, atol=0.02)
    assert found.sharper_rate < found.measured_rate


def test_riccati_rates():
    C, F = np.linalg.cholesky([[2, 0.5], [0.5, 1]]), np.array([[-2, 0], [-0.5, 0]])
    reversible = zk.stability(sde(lambda x, t: F @ x, lambda x: Increments(x.sum(), 0.5**0.5), 2, C))
    track = zk.stability(sde(lambda x, t: jnp.array([x[1], 0]), states=2, diffusion=np.array([0, 1.0])))
    growing = zk.stability(sde(lambda x, t: 3 * x + jnp.sin(t), lambda x: Integrated(2 * x[0], 0.5)))

    assert_allclose([reversible.guaranteed_rate, reversible.kappa_squared], [0.784114272836, 1.229670385731], 1e-11)
    assert_allclose(track.guaranteed_rate, 0.5**0.5)
    assert_allclose(track.covariance, [[2**0.5, 1], [1, 2**0.5]])
    assert_allclose(track.gain, [[2**0.5], [1]])
    assert track.kappa_squared is None
    assert_allclose([growing.guaranteed_rate, growing.covariance[0, 0]], [5, 0.5])


TRACK = zk.Model(
    ["x", "v"],
    parameters={"unit": 1.0, "s": 1.0, "sees": 1.0},
    drift=lambda x, t, p: jnp.array([p.unit * x[1], 0]),
    diffusion=lambda x, t, p: jnp.array([0, p.s]),
    prior=lambda x, t, p: Normal(0, jnp.array([p.unit, 1])),
    observations={"y": lambda x, t, p: Normal(p.sees * x[0] / p.unit + (1 - p.sees) * x[1], 1)},
)


@pytest.mark.parametrize("unit", [1.0, 1e9, 1e-9])
def test_the_kalman_filter_settles_to_the_riccati_solution(unit):
    model, data = TRACK.with_parameters(unit=unit), {"t": np.arange(200) / 2, "y": np.sin(np.arange(200))}

    found = zk.stability(model, data)

    assert_allclose(found.covariance, zk.filter(model, data).law(-1).cov, 1e-9)
    assert_allclose(found.gain[:, 0], found.covariance[0] / unit)
    assert_allclose(found.measured_rate, found.guaranteed_rate, 1e-3)
    assert found.guaranteed_rate == zk.stability(model, every=0.5).guaranteed_rate


@pytest.mark.parametrize("values", [{"s": 0}, {"sees": 0}])
def test_a_mode_that_is_noiseless_or_unseen_gives_no_rate(values):
    found = zk.stability(TRACK.with_parameters(**values), every=1)

    assert found.guaranteed_rate is None and "unseen" in found.reason


def linearly(x):
    return Normal(x[0], 0.5)


def disguised(x):
    """Not recognised as linear, so that convexity has to find the Riccati rate."""
    return LogNormal(x[0], 0.5)


@pytest.mark.parametrize("slope", [-1.0, 0.0, 0.7])
def test_convexity_is_exact_for_one_linear_state(slope):
    def chain(law):
        return zk.Model(
            1, next=lambda x, t, p: Normal((slope - 0.3) * x[0], 2), prior=0, observations={"y": lambda x, t, p: law(x)}
        )

    for build in (lambda law: sde(lambda x, t: slope * x, law), chain):
        exact, found = (zk.stability(build(law), every=0.5) for law in (linearly, disguised))

        assert (exact.theorem, found.theorem) == ("riccati", "convexity")
        assert_allclose(found.guaranteed_rate, exact.guaranteed_rate, 1e-10)


def test_noise_in_proportion_to_the_state_is_constant_in_its_log():
    gompertz = sde(
        lambda x, t: -x * jnp.log(x / 3), lambda x: disguised(jnp.log(x)), {"n": zk.State(min=0)}, lambda x, t, p: x
    )

    found, exact = (zk.stability(model, every=0.5) for model in (gompertz, sde(lambda x, t: -x, linearly)))

    assert_allclose(found.guaranteed_rate, exact.guaranteed_rate, 1e-10)


def test_coefficients_that_vary_in_time():
    t = np.linspace(0, 2 * np.pi, 100001)
    varying = zk.stability(sde(lambda x, t: -(2 + jnp.sin(t)) * x))
    # x = (2 + sin t) z, where z is a Brownian motion that is read at unit rate.
    observed = {"y": lambda x, t, p: Integrated(x[0] / (2 + jnp.sin(t)), 1)}
    scaled = zk.Model(
        1,
        drift=lambda x, t, p: x * jnp.cos(t) / (2 + jnp.sin(t)),
        diffusion=lambda x, t, p: 2 + jnp.sin(t),
        prior=0,
        observations=observed,
    )

    assert_allclose(varying.sharper_rate**2, ((2 + np.sin(t)) ** 2 + 1 - np.cos(t)).min(), 1e-7)
    assert_allclose(zk.stability(scaled).sharper_rate, 1, 1e-3)


@pytest.mark.slow
def test_a_proof_in_two_coupled_states():
    turn = np.array([[0.8, 0.6], [-0.6, 0.8]])

    found = zk.stability(sde(lambda x, t: -turn.T @ jnp.tanh(turn @ x), lambda x: Integrated(x, 1), 2, column="a, b"))

    assert found.theorem == "published" and 0.66 < found.kappa_squared <= 2 / 3


@pytest.mark.parametrize(
    "law",
    [
        lambda x: Poisson(3 * jnp.exp(x[0])),
        lambda x: Binomial(5, jax.nn.sigmoid(x[0])),
        lambda x: NegativeBinomial(jnp.exp(x[0]), 3),
        lambda x: Normal(0, jnp.exp(x[0] / 2)),
        lambda x: Gamma(2, 2 / jnp.exp(x[0])),
        lambda x: Laplace(x[0], 1),
        lambda x: Censored(Normal(x[0], 1), 0, np.inf),
    ],
)
def test_log_concave_readings_never_slow_the_signals_own_rate(law):
    assert_allclose(zk.stability(sde(lambda x, t: -2 * x, law)).guaranteed_rate, 2)


def test_readings_that_are_not_log_concave_cost_some_of_the_rate():
    found = zk.stability(sde(lambda x, t: -x, lambda x: StudentT(4, x[0], 1)), every=0.5)

    assert_allclose(np.cosh(found.guaranteed_rate / 2), np.cosh(0.5) - 5 / 32 * np.sinh(0.5) / 2)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: sde(lambda x, t: jnp.tanh(x)), "A.1"),
        (lambda: sde(lambda x, t: -x - 1e-6 * jnp.tanh((x - 5e4) / 1e-4)), "A.2"),  # no grid would see it
        (lambda: sde(lambda x, t: -x + 1e-12 * x**3), "A.1"),  # nor this
        (lambda: sde(lambda x, t: -x * abs(x)), "kink"),
        (lambda: sde(lambda x, t: -x, lambda x: Integrated(x[0] ** 3, 1)), "not linear"),
        (lambda: sde(lambda x, t: -x, diffusion=lambda x, t, p: 2 + jnp.sin(x)), "not constant"),
        (lambda: sde(lambda x, t: -x, states={"x": zk.State(min=0)}), "bound"),
        (
            lambda: sde(lambda x, t: -x, states={"x": zk.State(min=0)}, diffusion=lambda x, t, p: [[x[0], 1]]),
            "not constant",
        ),
        (lambda: sde(lambda x, t: -jnp.tanh(x) + x[::-1] * np.array([1, -1]), states=2), "gradient"),
        (lambda: sde(lambda x, t: -x, lambda x: Poisson(x[0] ** 2)), "may be zero"),
        (lambda: sde(lambda x, t: -x, lambda x: Normal(x[0] ** 2, 1)), "log-concave"),
        (lambda: sde(lambda x, t: -x, lambda x: Mixture(1, Normal(x[0], 1), 1, Normal(-x[0], 1))), "Mixture"),
        (lambda: sde(lambda x, t: -(x**3), linearly, after_row=lambda x, t, p: 9 * x), "after_row"),
    ],
)
def test_no_conclusion_names_its_cause(model, words):
    found = zk.stability(model(), every=1)

    assert found.guaranteed_rate is None and words in found.reason


@cache
def runaway():
    model = zk.load_model(EXAMPLES / "runaway.toml")
    return zk.stability(model, EXAMPLES / "runaway.csv", priors=["Normal(-3, 0.5)"], tol=1e-4)


def test_a_signal_that_runs_away_has_a_filter_that_forgets():
    """Beneš's filter is a tilted Kalman filter of a Brownian motion, whose gain settles at a half."""
    found = runaway()
    hellinger, rate = found.priors.hellinger, 2 * np.log(2)

    assert abs(found.priors.results[0].mean[-1, 0]) > 10
    assert_allclose(found.guaranteed_rate, rate)
    assert abs(found.measured_rate - rate) < found.measured_error < 0.1 * rate
    assert_allclose(np.log(hellinger[8] / hellinger[14]) / 3, rate, 0.05)
    assert hellinger[found.priors.merged_after - 2] > 0.01 >= hellinger[found.priors.merged_after - 1 :].max()
    assert 6 <= found.forgotten_after <= 10


def test_the_table_the_plot_and_the_json(tmp_path):
    found = runaway()

    found.save(tmp_path / "rows.csv")
    found.plot(tmp_path / "rows.png")

    assert_allclose(pd.read_csv(tmp_path / "rows.csv").priors_tv, found.priors.tv)
    assert (tmp_path / "rows.png").stat().st_size > 10_000
    facts = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert all(hasattr(found, key) for key in facts) and facts["measured_rate"] == found.measured_rate


@pytest.mark.slow
def test_a_filter_that_never_learns_the_sign_measures_no_forgetting():
    model = sde(lambda x, t: 12 * x * (1 - x**2), lambda x: Normal(x[0] ** 2, 0.3), prior=Normal(0, 1))

    found = zk.stability(model, {"t": np.arange(40) / 8, "y": np.ones(40)}, tol=1e-3)

    assert found.guaranteed_rate is None and found.forgotten_after is None and abs(found.measured_rate) < 0.01


@pytest.mark.slow
def test_other_filters_measure_the_same_rate():
    data = {"t": np.arange(60) / 2, "y": np.sin(np.arange(60))}

    found = zk.stability(TRACK, data, method="ekf")

    assert_allclose(found.measured_rate, zk.stability(TRACK, data).measured_rate, 1e-3)


@pytest.mark.slow
def test_the_lattice_measures_the_same_rate():
    found = zk.stability(TRACK, {"t": np.arange(60) / 2, "y": np.sin(np.arange(60))}, method="grid")

    assert_allclose(found.measured_rate, found.guaranteed_rate, 0.02)


LINE = zk.Model(
    ["x"],
    parameters={"k": 0.0, "u": 0.0, "a": 1.0, "m": 0.0, "P": 1.0},
    drift=lambda x, t, p: p.u - p.k * x,
    diffusion=lambda x, t, p: jnp.sqrt(p.a),
    prior=lambda x, t, p: Normal(p.m, jnp.sqrt(p.P)),
    observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
    data=zk.Layout(start=0),
)
UNSEEN = {"t": [1.0], "y": [np.nan]}


def test_a_wrong_drift():
    found = zk.stability(LINE, UNSEEN, wrong={"u": 1}).wrong

    assert_allclose([found.kl[0], found.accounts.bound[0]], [0.25, 0.5], 1e-9)
    assert_allclose(found.accounts.supplied - found.accounts.dissipated, 0.25, 1e-7)
    assert found.hellinger[0] ** 2 <= found.accounts.hellinger_bound[0]


def test_a_wrong_diffusion():
    found = zk.stability(LINE, UNSEEN, wrong={"a": 2}).wrong
    accounts, reverse = found.accounts, zk.divergence(*found.results[::-1])

    assert_allclose([found.kl[0], accounts.bound[0]], [0.036065887387, 0.055164967354], 1e-7)
    assert_allclose([reverse[0], accounts.reverse_bound[0]], [0.047267445946, 0.068663268042], 1e-7)
    assert accounts.error[0] < 1e-7


@pytest.mark.parametrize("seed", [0, 1])
def test_the_additive_bound_with_readings(seed):
    data = {"t": np.arange(1, 11) / 2, "y": np.random.default_rng(seed).normal(size=10)}

    found = zk.stability(LINE.with_parameters(k=1, P=0.5), data, wrong={"u": 1}).wrong

    assert_allclose([found.kl[-1], found.total_bound], [0.147031269172, 2.5], 1e-9)
    # A reading lowers KL by that of its own forecast, whatever it is, since the two variances are equal.
    assert_allclose((found.accounts.after - found.kl).sum(), 2.012856815856, 1e-9)


def test_kl_from_the_truth_falls_on_average_and_bounds_the_loss():
    rng, series, rows = np.random.default_rng(0), 300, 4
    y = (
        rng.normal(size=(series, 1))
        + (rng.normal(size=(series, rows)) / 2).cumsum(1)
        + rng.normal(size=(series, rows)) / 2
    )
    model = zk.Model(
        1,
        parameters={"m": 0, "P": 1},
        diffusion=1.0,
        prior=lambda x, t, p: Normal(p.m, p.P**0.5),
        observations={"y": lambda x, t, p: linearly(x)},
        data=zk.Layout("t", start=0, series="s"),
    )
    data = {"t": np.tile(np.arange(1, 5) / 4, series), "s": np.arange(series).repeat(rows), "y": y.ravel()}

    true, wrong = (zk.filter(model.with_parameters(m=m, P=P), data) for m, P in ((0, 1), (1, 0.09)))

    start, kl = zk.divergence(Normal(0, 1), Normal(1, 0.3)), zk.divergence(true, wrong).reshape(series, rows)
    assert (np.diff(kl.mean(0), prepend=start) < 0).all()
    assert 0 < (true.loglik - wrong.loglik) / series < start


@pytest.mark.parametrize("seed", range(4))
def test_without_noise_or_readings_divergences_stay_as_they_are(seed):
    k, u, m, P = np.random.default_rng(seed).uniform(0.2, 0.9, 4)
    data = {"t": np.arange(1.0, 5), "y": np.full(4, np.nan)}
    still, noisy = (
        [zk.filter(LINE.with_parameters(k=k, u=u, a=a, **prior), data) for prior in ({"m": m, "P": P}, {})]
        for a in (0, 1)
    )

    for kind in ("tv", "hellinger", "kl", "chi2"):
        assert_allclose(zk.divergence(*still, kind), zk.divergence(Normal(m, P**0.5), Normal(0, 1), kind), 1e-9)
        assert (np.diff(zk.divergence(*noisy, kind)) < 0).all()


@pytest.mark.parametrize("seed", range(4))
def test_the_perturbation_inequality(seed):
    """A drift that is wrong by u adds ε = u q', so TV grows by at most ∫|ε| and H by at most ½ (∫ε²/q)^½."""
    (u, P), t = np.random.default_rng(seed).uniform(0.2, 2, 2), np.geomspace(1e-3, 2, 8)
    pair = [zk.filter(LINE.with_parameters(u=shift, P=P), {"t": t, "y": np.nan * t}) for shift in (0, u)]
    integral = 2 * u * (np.sqrt(P + t) - np.sqrt(P))

    for kind, bound in (("tv", integral * (2 / np.pi) ** 0.5), ("hellinger", integral / 2)):
        found = zk.divergence(*pair, kind)
        assert (found <= bound).all() and found[0] > 0.99 * bound[0]


@pytest.mark.slow
def test_other_readings_void_the_bounds():
    wrong = sde(lambda x, t: 0 * x, lambda x: Normal(x[0], 0.7), ["x"], prior=Normal(0, 1))

    found = zk.stability(LINE, {"t": [1, 2], "y": [0, 1]}, wrong=wrong).wrong

    assert found.accounts is None and "observations" in found.note and (found.kl > 0).all()


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[] if (name, seed) == ("well", 3) else pytest.mark.slow)
        for name in FAMILIES
        for seed in (0, 3, 5)
    ],
)
def test_no_proven_bound_is_violated(name, seed):
    uses = list(judge(name, seed).values())

    assert np.nanmax(uses) <= 1


def test_no_conclusion_is_no_failure(capsys):
    assert run(["stability", str(EXAMPLES / "tbill.toml"), "--json"]) == 0

    found = json.loads(capsys.readouterr().out)
    assert found["guaranteed_rate"] is None and found["measured_rate"] is None and "bound" in found["reason"]


@pytest.mark.slow
def test_the_command(capsys):
    model, data = (str(EXAMPLES / f"nile.{suffix}") for suffix in ("toml", "csv"))

    assert run(["stability", model, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["guaranteed_rate"] is None
    assert run(["stability", model, data, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)

    ratio = (38.329 / 122.878) ** 2
    assert_allclose([found["guaranteed_rate"], found["measured_rate"]], np.arccosh(1 + ratio / 2), 1e-6)


@pytest.mark.slow
def test_the_command_compares_filters(capsys, tmp_path):
    model, data = (str(EXAMPLES / f"nile.{suffix}") for suffix in ("toml", "csv"))
    others = ["--prior", "level = Normal(500, 50)", "--wrong-set", "wander=20", "--plot", str(tmp_path / "a.png")]

    assert run(["stability", model, data, *others]) == 0

    said = capsys.readouterr().out
    assert "within 0.01 from row 22 on" in said and "additive bound" in said


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"every": 0}, "positive"),
        ({"priors": [0]}, "needs data"),
        ({"data": UNSEEN, "every": 1}, "not from both"),
        ({"data": UNSEEN, "priors": [0, 1, 2]}, "two"),
        ({"data": UNSEEN, "priors": "z = Normal(0, 1)"}, "no state 'z'"),
        ({"data": UNSEEN, "priors": "Normal(0, -1)"}, "not positive"),
        ({"data": UNSEEN, "wrong": {"q": 1}}, "no parameter"),
        ({"data": UNSEEN, "wrong": TRACK}, "states"),
        ({"data": UNSEEN, "method": "particle"}, "ukf"),
    ],
)
def test_bad_input(keywords, words):
    with pytest.raises(zk.InputError, match=words):
        zk.stability(LINE, **keywords)


class Jumps(Term):
    title = "jumps"

    def coefficients(self, x, t, values):
        return []

    def local_moments(self, x, t, values):
        return jnp.zeros(1), jnp.ones((1, 1))


class WithJumps(System):
    @property
    def terms(self):
        return *super().terms, Jumps()


@pytest.mark.parametrize("name", ["seasons", "oscillator", "record", "volatility"])
def test_nothing_is_promised_for_a_kind_of_term_that_no_theorem_covers(name):
    plain = FAMILIES[name].with_parameters(c=0.5)
    jumping = plain.with_system(WithJumps(**{key: getattr(plain.system, key) for key in System.__match_args__}))

    found = zk.stability(jumping, every=0.25)

    assert zk.stability(plain, every=0.25).guaranteed_rate > 0
    assert (found.guaranteed_rate, found.kappa_squared, found.covariance) == (None, None, None)
    assert "it has jumps" in found.reason
    with pytest.raises(Unprovable, match="jumps"):
        dissipation.rates(Normal(0, 1), Normal(1, 1), plain.fk, jumping.fk, 0.0, np.zeros(0))
