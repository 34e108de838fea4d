"""The error of an approximate filter: estimates against the truth, and bounds that hold."""

import json
import sys
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import zakai as zk
from zakai import laws
from zakai.diagnostics.approximation_error.combine import combine
from zakai.diagnostics.approximation_error.supremum import log_suprema
from zakai.io.tables import read_table
from zakai.solvers import solver_class
from zakai.solvers.gaussian.probe import Probed
from zakai.solvers.particle.scout import Scouted

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "benchmarks"))
import checking_cases as cases  # noqa: E402
from checking_cases import CASES, compare  # noqa: E402

slow = pytest.mark.slow


def walk(a, b, r, rows=300):
    """Readings of dx = (a x - b x³) dt + dW, by Euler's scheme."""
    rng, x, found = np.random.default_rng(1), 0.5, []
    for noise in rng.normal(size=(rows, 20)):
        found.append(x + r * rng.normal())
        for z in noise:
            x += 0.005 * (a * x - b * x**3) + 0.005**0.5 * z
    return {"t": 0.1 * np.arange(rows), "y": np.array(found)}


CUBIC = zk.Model(
    1,
    parameters={"a": -1.0, "b": 0.3, "r": 0.5},
    drift=lambda x, t, p: p.a * x - p.b * x**3,
    diffusion=1.0,
    prior=laws.Normal(0, 1),
    observations={"y": lambda x, t, p: laws.Normal(x[0], p.r)},
)
MILD, WELL = (-1.0, 0.3, 0.5), (4.0, 4.0, 1.5)


@cache
def checked(values, reference, **options):
    model = CUBIC.with_parameters(**dict(zip("abr", values, strict=True)))
    return zk.check(model, walk(*values), method="ekf", reference=reference, **{"simulated": 0} | options)


def test_a_solver_is_checked_like_its_name():
    found = zk.check(CUBIC, walk(*MILD), method=solver_class("ekf")(), simulated=0)
    assert found.verdict == checked(MILD, "auto").verdict
    assert_allclose(found.shift, checked(MILD, "auto").shift)


def test_the_grid_gives_each_rows_error():
    found, exact = checked(MILD, "auto"), zk.filter(CUBIC, walk(*MILD), tol=1e-3)
    shift = (exact.mean - found.result.mean) / found.result.sd
    assert_allclose(found.shift, shift, atol=1e-3)
    assert_allclose(found.mean_error, np.sqrt(np.mean(shift**2)), rtol=0.01)
    assert_allclose(found.loglik_error, abs(exact.loglik - found.loglik), atol=1e-3)
    # Two Gaussians of one sd are this far apart, and no laws with these means are much nearer.
    assert (found.hellinger >= 0.9 * abs(shift[:, 0]) / 2).all()
    assert (found.reference, found.grade, found.lost_rows.size) == ("grid", "close", 0)


def test_the_probe_finds_a_small_error():
    found, truth = checked(MILD, "probe"), checked(MILD, "auto")
    eff, miss = compare(found.shift, truth.shift)
    assert 0.9 <= eff <= 1.15 and miss <= 0.3
    assert 0.95 <= compare(found.hellinger, truth.hellinger)[0] <= 1.05
    assert (found.status != "sharp").mean() <= 0.01
    assert abs(found.optimal_loglik - truth.optimal_loglik) < 4 * found.optimal_loglik_error < 0.6


def test_the_scout_finds_a_lost_mode():
    found, truth = checked(WELL, "probe"), checked(WELL, "auto")
    assert found.grade == truth.grade == "lost" and "Use the grid" in truth.verdict
    assert (found.status != "sharp").mean() >= 0.95
    assert 0.85 <= found.mean_error / truth.mean_error <= 1.1
    assert np.isin(np.flatnonzero(truth.mass_outside > 0.1), found.lost_rows).mean() > 0.95
    assert (truth.mass_outside[found.lost_rows] > 0.01).all()


def test_a_linear_model_has_no_error_and_no_budget():
    found = checked((-1.0, 0.0, 0.5), "probe", simulated=2400, probes=20)
    assert found.grade == "exact"
    # Its steps are not exact, as nothing tells the filter that b stays zero.
    assert found.mean_error < 1e-6 and found.budget.kl < 1e-12 and found.hellinger_bound.max() < 1e-12
    assert (found.status == "sharp").sum() == 20


def test_the_budget_is_within_four_times_the_truth():
    # The κ-weighted KL divergence from the grid's law is 0.0008, as benchmarks/checking.py measures it.
    budget = checked(MILD, "auto", simulated=19_200, probes=0).budget
    assert budget.kl > 0.0008 and budget.kl * (1 - 3 * budget.relative_se) / (1 + 3 * budget.relative_se) < 4 * 0.0008
    assert (budget.rows, budget.paths) == (300, 64)


def test_long_fixed_steps_show_beside_the_bound():
    coarse = checked(WELL, "auto", substeps=1, probes=0)
    change = abs(coarse.result.mean - checked(WELL, "auto").result.mean) / checked(WELL, "auto").result.sd
    assert (coarse.time_step_error >= change[:, 0] - 1e-3).all() and change.max() > 0.01
    assert checked(MILD, "auto").time_step_error.max() < 1e-5


@pytest.mark.parametrize("method", ["ekf", pytest.param("ukf", marks=slow)])
def test_no_bound_is_violated_on_random_models(method):
    gap, row = np.array([cases.trial(seed, method=method) for seed in range(6)]).T
    assert gap.min() > 0.1 and gap.max() <= 1 and 0.3 < row.max() <= 1


def test_the_ceiling_is_the_likelihoods_highest_value():
    sensors = {
        "a": lambda x, t, p: laws.StudentT(3, x[0], 0.2),
        "b": lambda x, t, p: laws.Normal(1, 1 + x[0]),
        "c": lambda x, t, p: laws.Binomial(5, x[0] / 4),
        "d": lambda x, t, p: laws.Mixture(3, laws.Normal(x[0], 1), 1, laws.Cauchy(x[0], 2)),
        "e": lambda x, t, p: laws.Gamma(2, x[0]),
        "f": lambda x, t, p: laws.Censored(laws.Normal(10 * x[0], 2), 0, 3),
        "g": lambda x, t, p: laws.Normal(x[0], x[0]),
    }
    model, y = zk.Model(1, prior=1.0, observations=sensors), np.where(np.eye(7), 3.0, np.nan)
    rows = read_table({"t": np.arange(7), **dict(zip(sensors, y.T, strict=True))}, model.layout, tuple(sensors)).rows
    with jax.enable_x64(True):
        found, x = log_suprema(model.fk, rows), np.linspace(0.1, 3.9, 3801)[:, None]
        at = jax.jit(jax.vmap(lambda x, y: model.system.log_likelihood(x, 0.0, {}, y), (0, None)))
        assert_allclose(found[:6], [at(x, cells).max() for cells in y[:6]], atol=1e-6)
    assert found[6] == np.inf


def scouted(rng, shift, noise, rows=1000, dim=10):
    runs = shift + noise * rng.standard_normal((4, rows, dim))
    zeros, effective = np.zeros(rows), np.full(rows, 3 / noise**2)
    return Scouted(runs.mean(0), runs.std(0, ddof=1) / 2, zeros, zeros, zeros, np.zeros((4, rows)), effective)


def test_the_scouts_noise_raises_no_alarm_and_does_not_swell_the_error():
    rng, truth = np.random.default_rng(0), np.full((1000, 10), 0.03)
    probed = Probed(np.arange(1000), truth, np.zeros(1000), np.ones(1000), 0.0, 0.0)
    quiet = combine(probed, lambda more: scouted(rng, truth, 0.15 if more else 0.25), truth > 0)
    assert set(quiet.status) == {"sharp"} and quiet.mean_error == pytest.approx(0.03)
    alone = combine(None, lambda more: scouted(rng, 3 * truth, 0.25), truth > 0)
    assert alone.mean_error == pytest.approx(0.09, rel=0.1)
    jump = truth + np.outer(np.arange(1000) == 500, np.eye(10)[3])
    alarmed = combine(probed, lambda more: scouted(rng, jump, 0.15 if more else 0.25), truth > 0)
    assert np.flatnonzero(alarmed.status == "mass missing").tolist() == [500]


def test_the_table_the_plot_and_the_summary(tmp_path):
    found = checked(WELL, "auto")
    found.save(tmp_path / "rows.nc")
    found.plot(tmp_path / "rows.png")
    frame = found.to_frame()
    assert_allclose(frame["x0_shift"], found.shift[:, 0])
    assert np.flatnonzero(frame["lost"]).tolist() == found.lost_rows.tolist()
    assert (tmp_path / "rows.png").stat().st_size > 10_000
    assert found.verdict in repr(found) and "Proven bounds" in repr(found)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["mean_error"] == found.mean_error


def test_the_command_finds_a_linear_models_filter_exact():
    import zakai.cli.checking  # noqa: F401
    from zakai.cli.app import app

    files = [str(ROOT / "examples" / f"nile.{kind}") for kind in ("toml", "csv")]
    done = CliRunner().invoke(app, ["check", *files, "--method", "ukf", "--json", "--simulated", "0"])
    found = json.loads(done.stdout)
    assert (found["reference"], found["loglik_error"], found["mean_error"]) == ("kalman", 0, 0)
    assert found["verdict"].startswith("Exact") and found["loglik"] == found["optimal_loglik"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"method": "grid"}, "Unknown approximate method 'grid'"),
        ({"method": "ekf", "reference": "truth"}, "Unknown reference"),
        ({"method": "ekf", "scouts": 3}, "scouts is 3"),
        ({"method": "projection", "degree": 8, "reference": "projection"}, "degree below 8"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(zk.InputError, match=message):
        zk.check(CUBIC, walk(*MILD), **options)


@slow
def test_a_model_that_is_provably_linear_has_no_error_by_the_probe():
    nile = zk.load_model(ROOT / "examples/nile.toml")
    found = zk.check(nile, ROOT / "examples/nile.csv", method="ekf", reference="probe", probes=20)
    assert found.mean_error < 1e-12 and found.budget.kl < 1e-12


@slow
@pytest.mark.parametrize(
    "options", [{"method": "enkf"}, {"method": "particle", "particles": 500}, {"method": "projection"}]
)
def test_any_approximate_method_can_be_checked(options):
    found, exact = zk.check(CUBIC, walk(*MILD), **options), zk.filter(CUBIC, walk(*MILD), tol=1e-3)
    assert_allclose(found.shift, (exact.mean - found.result.mean) / found.result.sd, atol=1e-3)
    assert found.budget is None and not found.lost_rows.size


@slow
def test_a_higher_degree_serves_as_the_reference():
    assert 0.95 <= compare(checked(WELL, "projection").shift, checked(WELL, "auto").shift)[0] <= 1.05


@slow
def test_a_mode_that_only_the_scout_can_see():
    found = zk.check(CASES["mirror"], cases.draw("mirror"), method="ekf", reference="probe", probes=200, simulated=0)
    assert found.grade == "lost" and (~np.isin(found.status, ("sharp", "not probed"))).mean() >= 0.75


@slow
def test_six_coupled_states_whose_truth_is_known_by_rotation():
    (model, U), (table, means, loglik) = cases.turned(cases.mild, 0.5, 6), cases.copies("mild", 6, 300)
    found = zk.check(model, table, method="ekf", simulated=0)
    truth = (means @ U.T - found.result.mean) / found.result.sd
    assert found.mean_error == pytest.approx(np.sqrt(np.mean(truth**2)), rel=0.25)
    assert compare(found.shift, truth)[1] <= 0.15 and abs(found.optimal_loglik - loglik) < 0.5
    assert found.reference == "probe and scout" and not found.lost_rows.size
