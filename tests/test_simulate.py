"""Simulated paths against known laws. Monte Carlo bounds are four standard errors, or a p-value of 1e-4."""

import io
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg, special, stats

import zakai as zk
from zakai.cli.process import run
from zakai.laws import MultiNormal, Normal, Poisson
from zakai.laws.state_space import StateSpace
from zakai.numerics import noise
from zakai.transitions.sde import Dynamics

EXAMPLES = Path(__file__).parent.parent / "examples"
PATHS = 20_000


def model(state=None, **equations):
    return zk.Model({"x": state}, **{"observations": {"y": lambda x, t, p: Normal(x[0], 1)}} | equations)


def ends(model, until=1.0, paths=PATHS, **options):
    return zk.simulate(model, until=until, every=until, paths=paths, **options).x[:, -1].squeeze()


def assert_mean(draws, expected):
    assert abs(draws.mean(0) - expected).max() < 4 * draws.std(0).max() / len(draws) ** 0.5


def assert_law(draws, cdf):
    assert stats.kstest(draws, cdf).pvalue > 1e-4


def test_linear_dynamics_are_exact_across_any_gap():
    F, C = np.array([[0, 1], [-40, -0.3]]), np.array([[0.0], [2]])
    spring = zk.Model(2, drift=lambda x, t, p: F @ x, diffusion=C, prior="stationary", observations={})
    found = zk.simulate(spring, until=5, every=5, paths=PATHS)
    cov = linalg.solve_continuous_lyapunov(F, -C @ C.T)
    before, after = (found.x / np.sqrt(np.diag(cov))).swapaxes(0, 1)
    scale = np.sqrt(np.outer(np.diag(cov), np.diag(cov)))
    assert found.method == "exact"
    assert_mean(after[:, :, None] * after[:, None], cov / scale)
    assert_mean(after[:, :, None] * before[:, None], linalg.expm(5 * F) @ cov / scale)


@pytest.mark.parametrize("state", [None, zk.State(min=-1)], ids=["exact", "stepped"])
def test_a_narrow_pulse_in_time_is_not_missed(state):
    pulse = model(state, drift=lambda x, t, p: 1e4 * jnp.exp(-(((t - 0.437) / 1e-4) ** 2)) + (t > 0.9), prior=0)
    assert ends(pulse, paths=1) == pytest.approx(np.sqrt(np.pi) + 0.1, rel=1e-4)


@pytest.mark.parametrize(("euler", "order"), [(False, 2), (True, 1)])
def test_weak_order_with_noises_that_do_not_commute(euler, order, monkeypatch):
    """dx = F x dt + Σ Gⱼ x dWⱼ has linear equations for E[x ⊗ x]. A step's own is summed exactly over its draws."""
    F, G = np.array([[-0.5, 1], [-1, 0.2]]), np.array([[[0, 0.8], [0.1, 0]], [[0.5, 0], [0.6, -0.4]]])
    eye, x = np.eye(2), np.array([1.0, 0.5])
    generator = np.kron(F, eye) + np.kron(eye, F) + sum(np.kron(g, g) for g in G)
    nowhere = StateSpace((-np.inf,) * 2, (np.inf,) * 2, (np.inf,) * 2)
    dynamics = Dynamics(lambda x, t: F @ x, lambda x, t: (G @ x).T, nowhere, additive=False)
    nodes, weights = special.roots_hermitenorm(4)
    draws = np.stack(np.meshgrid(nodes, nodes, [-1.0, 1], [-1.0, 1]), -1).reshape(-1, 4)
    weights = np.repeat(np.outer(weights, weights).ravel(), 4) / (8 * np.pi)

    def step(draw, h):
        monkeypatch.setattr(noise, "signs", lambda *_: draw[2:])
        y = dynamics.step(x, jnp.zeros(2), h, draw[:2], jax.random.key(0), euler)
        return jnp.kron(y, y)

    with jax.enable_x64(True):
        second = jax.jit(jax.vmap(step, (0, None)))
        errors = [
            weights @ np.asarray(second(draws, h)) - linalg.expm(h * generator) @ np.kron(x, x) for h in (0.01, 0.005)
        ]
    assert np.log2(np.linalg.norm(errors[0]) / np.linalg.norm(errors[1])) == pytest.approx(order + 1, abs=0.05)


def test_substeps_converge_at_second_order():
    logistic = model(drift=lambda x, t, p: x * (1 - x) * (1 + t), prior=0.1)
    errors = [ends(logistic, paths=1, substeps=n) - special.expit(special.logit(0.1) + 1.5) for n in (20, 40)]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.05)


def test_a_stiff_well_keeps_its_stationary_law():
    well = model(drift=lambda x, t, p: 4 * x * (1 - x**2), diffusion=1.5, prior="stationary")
    x = np.linspace(-4, 4, 4001)
    cdf = integrate.cumulative_simpson(np.exp((4 * x**2 - 2 * x**4) / 1.5**2), x=x, initial=0)
    for draws in zk.simulate(well, until=1, every=1, paths=8000).x[..., 0].T:
        assert_law(draws, lambda at: np.interp(at, x, cdf / cdf[-1]))


def test_a_wall_reflects():
    draws = ends(model(zk.State(min=0), drift=-1.0, diffusion=1.0, prior=0.3), paths=8000)
    assert_law(draws, lambda y: special.ndtr(y + 0.7) - np.exp(-2 * y) * special.ndtr(0.7 - y))


def test_a_square_root_process_touches_its_wall_or_stays_there():
    root = model(
        zk.State(min=0),
        drift=lambda x, t, p: p.a - x,
        diffusion=lambda x, t, p: jnp.sqrt(x),
        prior=0.3,
        parameters={"a": 0.3},
    )
    scale = (1 - np.exp(-1)) / 4
    shift, draws = 0.3 * np.exp(-1) / scale, ends(root, paths=8000)
    law = stats.ncx2(4 * 0.3, shift, scale=scale)
    assert draws.min() >= 0
    assert_mean(draws[:, None] < law.ppf([0.2, 0.5, 0.9]), [0.2, 0.5, 0.9])
    assert_mean(ends(root.with_parameters(a=0), paths=8000) == 0, np.exp(-shift / 2))


def test_proportional_noise_never_reaches_its_wall():
    draws = ends(model(zk.State(min=0), diffusion=lambda x, t, p: 3 * x, prior=1.0), paths=4000)
    assert_law(np.log(draws), stats.norm(-4.5, 3).cdf)


def test_a_circle_wraps():
    draws = ends(model(zk.State(period=2 * np.pi), drift=3.0, diffusion=1.0, prior=0))
    assert abs(draws).max() <= np.pi
    assert_mean(np.cos(draws - 3), np.exp(-0.5))


def test_laws_are_cut_to_the_range_and_priors_read_the_states_above():
    chain = zk.Model(
        {"a": zk.State(min=1), "b": None},
        prior={"a": Normal(0, 1), "b": lambda x, t, p: Normal(x[0], 0.5)},
        next={"b": lambda x, t, p: Poisson(x[0])},
        observations={},
    )
    a, b = zk.simulate(chain, until=1, paths=PATHS).x.T
    assert_law(a[0], stats.truncnorm(1, np.inf).cdf)
    assert_law(b[0] - a[0], stats.norm(0, 0.5).cdf)
    assert (a[1] == a[0]).all()
    assert_mean((b[1] - a[0]) ** 2 / a[0], 1)


def test_a_joint_prior_is_cut_as_a_whole():
    prior = MultiNormal([0, 0], [[1, 0.6], [0.6, 1]])
    pair = zk.Model({"a": zk.State(min=0), "b": None}, prior=prior, next={}, observations={})
    assert_mean(ends(pair), np.sqrt(2 / np.pi) * np.array([1, 0.6]))


def test_doses_inputs_and_series():
    dosed = model(
        drift=lambda x, t, p: -p.k * x,
        prior=0,
        after_row=lambda x, t, p: x + p.dose,
        data=zk.Layout(inputs=["dose", "k"], series="who"),
    )
    data = {"t": [0, 1, 3, 5, 6], "who": list("aaabb"), "dose": [2, 1, 0, 7, 0], "k": [1, 0.5, 9, 2, 9]}
    found = zk.simulate(dosed, data, paths=2)
    e = np.exp(-1)
    np.testing.assert_allclose(found.x[1, :, 0], [0, 2 * e, (2 * e + 1) * e, 0, 7 * e**2], rtol=1e-12)
    result = zk.filter(dosed, found.to_frame())
    assert result.to_dict()["series"] == 4
    assert result.loglik == pytest.approx(stats.norm.logpdf(found.y - found.x).sum())


def test_a_path_depends_only_on_its_seed_and_number():
    nile = zk.load_model(EXAMPLES / "nile.toml")
    one, many, other = (zk.simulate(nile, until=9, every=1, paths=n, seed=s) for n, s in ((1, 3), (5, 3), (1, 4)))
    np.testing.assert_allclose(one.y[0], many.y[0], rtol=1e-13)
    assert len(np.unique([*many.y.ravel(), *other.y.ravel()])) == 60


def test_dates_come_back_in_the_models_format(tmp_path):
    dated = model(diffusion=1.0, prior=0, data=zk.Layout(unit="week", dates="%d/%m/%Y", start="01/02/2024"))
    zk.simulate(dated, until="15/02/2024", every=1).save(tmp_path / "out.csv")
    assert list(pd.read_csv(tmp_path / "out.csv").time) == ["01/02/2024", "08/02/2024", "15/02/2024"]
    assert list(zk.filter(dated, tmp_path / "out.csv").table.rows.dt) == [0, 1, 1]


def test_trouble_names_the_row_and_the_cause():
    with pytest.raises(zk.AccuracyError, match="row 3: a path explodes"):
        zk.simulate(model(drift=lambda x, t, p: x**2, prior=1), until=2, every=0.6)
    with pytest.raises(zk.ModelError, match="diffusion of x is not a number at x = -"):
        ends(model(drift=-1.0, diffusion=lambda x, t, p: jnp.sqrt(x), prior=0.1), paths=1)
    with pytest.raises(zk.ModelError, match="row 2: the mean of Poisson in observations.n is negative at x = -1"):
        ends(model(drift=-2.0, prior=1, observations={"n": lambda x, t, p: Poisson(x[0])}), paths=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Say when"),
        ("--until 1 --every 0", "must be positive"),
        ("--until -1 --every 1", "before the start"),
        ("--until soon --every 1", "finite number"),
        ("--until 1e30 --every 1", "more than"),
        ("--until 1 --every 1 --paths 0", "whole number"),
        ("--until 1 --every 1 --scheme rk4", "weak2, euler"),
        ("nile.csv --until 3", "not from both"),
    ],
)
def test_refusals(words, message, capsys, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    assert run(["simulate", "nile.toml", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_command_prints_a_table_that_filter_reads(tmp_path, capsys):
    nile, table = str(EXAMPLES / "nile.toml"), tmp_path / "drawn.csv"
    assert run(["simulate", nile, "--until", "0.5", "--every", "0.1"]) == 0
    printed = capsys.readouterr().out
    assert list(pd.read_csv(io.StringIO(printed), dtype=str).year) == ["0.0", "0.1", "0.2", "0.3", "0.4", "0.5"]
    assert (
        run(
            [
                "simulate",
                nile,
                "--until",
                "0.5",
                "--every",
                "0.1",
                "--out",
                str(table),
                "--plot",
                str(tmp_path / "a.png"),
            ]
        )
        == 0
    )
    assert table.read_text() == printed
    assert run(["filter", nile, str(table), "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["rows"] == 6
