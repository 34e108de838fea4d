"""Equations without noise, against exact solutions; refusals; results and the command."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image

import zakai as zk
from zakai import spde
from zakai.cli.process import run
from zakai.core.progress import progress

BURGERS = spde.Burgers(viscosity=0.1)
SQUARE = spde.ReactionDiffusion(0.5, "-u * u")  # the program of the dual equation too


def circle(n):
    return 2 * np.pi * np.arange(n) / n


def torus(n):
    return np.meshgrid(circle(n), circle(n), indexing="ij")


X = circle(256)


def cole_hopf(x, t, viscosity=0.1, height=1.0):
    """Burgers from height × sin x, by the heat kernel: a sum of positive terms."""
    s = np.linspace(-12, 12, 2401)[:, None]
    exponent = height * np.cos(x - s) / (2 * viscosity) - s**2 / (4 * viscosity * t)
    weight = np.exp(exponent - exponent.max(0))
    return (s / t * weight).sum(0) / weight.sum(0)


def between_points(u, x):
    k = np.fft.fftfreq(len(u), 1 / len(u))
    return (np.exp(1j * np.outer(x, k)) @ np.fft.fft(u)).real / len(u)


def test_burgers_has_the_values_of_cole_and_hopf():
    field = spde.solve(BURGERS, np.sin(X), [0, 1], tol=1e-11)
    assert field.values.shape == (2, 256)
    np.testing.assert_array_equal(field.values[0], np.sin(X))
    np.testing.assert_allclose(between_points(field.values[1], [1, 2.5]), [0.474350804921, 0.891480135605], atol=1e-11)


def test_burgers_follows_its_rational_solution_from_any_first_time():
    times = np.array([0, 0.3, 0.3, 5])[:, None]
    exact = 0.2 * np.exp(-0.1 * times) * np.sin(X) / (1.2 + np.exp(-0.1 * times) * np.cos(X))
    field = spde.solve(BURGERS, exact[0], 2.0**20 + times[:, 0], tol=1e-8)
    np.testing.assert_allclose(field.values, exact, atol=1e-8, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_the_error_is_within_its_estimate_and_that_within_tol_or_the_call_fails(seed):
    rng = np.random.default_rng(seed)
    viscosity, height, end, tol = 10 ** rng.uniform([-1.8, -0.5, -0.5, -9], [-0.3, 0.3, 0.5, -2])
    try:
        field = spde.solve(spde.Burgers(viscosity), height * np.sin(X), [0, end], tol=tol)
        assert field.error <= tol
    except zk.AccuracyError as refusal:
        field = refusal.result
        assert "under-resolved" in str(refusal) and height / viscosity > 15
    assert abs(field.values[1] - cole_hopf(X, end, viscosity, height)).max() <= field.error


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_units_do_not_matter(scale):
    field = spde.solve(spde.Burgers(0.1 * scale), scale * np.sin(X), [0, 2 / scale])
    np.testing.assert_allclose(field.values[1] / scale, cole_hopf(X, 2), atol=1e-6, rtol=0)


def test_fixed_steps_have_order_four():
    fields = [spde.solve(BURGERS, np.sin(X), [0, 1], step=1 / n) for n in (40, 80, 160)]
    errors = [abs(field.values[1] - cole_hopf(X, 1)).max() for field in fields]
    assert [field.steps for field in fields] == [40, 80, 160] and fields[0].error is None
    np.testing.assert_allclose(-np.diff(np.log2(errors)), 4, atol=0.15)


def test_a_fisher_wave_travels_between_neumann_walls():
    x = np.linspace(0, 160, 257)
    exact = [(1 + np.exp((x - 70) / 6**0.5 - 5 * t / 6)) ** -2 for t in (0, 5)]
    fisher = spde.ReactionDiffusion(1, lambda u: u * (1 - u), length=160, boundary="neumann")
    field = spde.solve(fisher, exact[0], [0, 5], tol=1e-8)
    np.testing.assert_allclose(field.x, x)
    np.testing.assert_allclose(field.values, exact, atol=1e-8, rtol=0)


def test_a_kink_between_dirichlet_walls_is_stationary_and_attracts():
    x = np.linspace(-12, 12, 129)
    kink = np.tanh(x)
    equation = spde.ReactionDiffusion(0.5, "2 * u - u^3", damping=1, length=24, boundary="dirichlet", ends=(-1, 1))
    np.testing.assert_allclose(spde.solve(equation, kink, [0, 3], tol=1e-7).values[1], kink, atol=1e-7, rtol=0)
    np.testing.assert_allclose(spde.solve(equation, np.tanh(0.8 * x), [0, 20]).values[1], kink, atol=1e-6, rtol=0)


def test_the_estimate_covers_the_slow_convergence_of_a_source_at_a_wall():
    x = np.linspace(0, 1, 33)
    field = spde.solve(spde.ReactionDiffusion(1, 2.0, length=1, boundary="dirichlet"), 0 * x, [0, 10])
    assert abs(field.values[1] - x * (1 - x)).max() <= field.error < 1e-3


def test_the_estimate_covers_a_source_that_jumps_between_points():
    x, k = circle(33), np.arange(1, 2001)[:, None]
    field = spde.solve(spde.Equation(1, "abs(x - pi) < 1", damping=1), 0 * x, [0, 30], tol=0.1)
    exact = (1 + 2 * (np.sin(k) * np.cos(k * (x - np.pi)) / (k * (1 + k**2))).sum(0)) / np.pi
    assert 1e-3 < abs(field.values[1] - exact).max() <= field.error


def test_two_species_on_a_rectangle_turn_into_each_other():
    x, y = np.ix_(np.linspace(0, 1, 9), np.linspace(0, 3, 12))
    mode = np.sin(np.pi * x) * np.sin(2 * np.pi * y / 3)
    equation = spde.ReactionDiffusion({"a": 0.1, "b": 0.1}, ["-b", "a"], length=(1, 3), boundary="dirichlet")
    field = spde.solve(equation, [mode, 0 * mode], [0, 1], tol=1e-9)
    exact = np.exp(-0.1 * np.pi**2 * (1 + 4 / 9)) * np.array([np.cos(1) * mode, np.sin(1) * mode])
    np.testing.assert_allclose(field.values[1], exact, atol=1e-9, rtol=0)
    assert field.to_xarray().b.dims == ("time", "x", "y")
    assert float(field.integral(lambda a, b: a**2 + b**2)[0]) == pytest.approx(3 / 4)


def test_the_users_own_drift_reads_the_time_the_grid_and_derivatives():
    def drift(u, t, grid):  # so that u = sin(x − t) sin(9t) + the switch's share, on an odd number of points
        return -grid.derivative(u) + (9 * jnp.cos(9 * t) + jnp.sin(9 * t)) * jnp.sin(grid.x - t) + (t > 0.7)

    x = circle(9)
    field = spde.solve(spde.Equation(1.0, drift), 0 * x, [0, 2], tol=1e-7)
    np.testing.assert_allclose(field.values[1], np.sin(x - 2) * np.sin(18) + 1.3, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("pulse", "noise", "tol"),
    [
        ("(abs(t - 0.41) < 0.002) * 250", None, 1e-6),
        ("(abs(t - 0.41) < 0.002) * 250", 1e-9, 1e-6),
        pytest.param("exp(-((t - 0.41) / 1e-4)^2) * 1e4 / sqrt(pi)", 1e-9, 3e-3, marks=pytest.mark.slow),
    ],
)
def test_a_brief_pulse_between_the_times_is_seen(pulse, noise, tol):
    field = spde.solve(spde.Equation(1, pulse, noise=noise), np.zeros(8), [0, 1], truncated=True)
    np.testing.assert_allclose(field.values[1], 1, atol=tol, rtol=0)


@pytest.mark.parametrize("step", [None, 0.1])
def test_a_source_whose_waves_pass_for_longer_ones_is_refused(step):
    with pytest.raises(zk.AccuracyError, match="under-resolved"):
        spde.solve(spde.Equation(1, "sin(30 * x)"), np.zeros(16), [0, 1], step=step)


@pytest.mark.parametrize("equation", [spde.NavierStokes(0.0), spde.Euler(0.5)], ids=["navier-stokes", "euler-alpha"])
def test_advection_has_the_right_sign_and_size(equation):
    (x, y), a2 = torus(12), equation.alpha**2
    Q = (1 + a2) * np.cos(x) + 4 * (1 + 4 * a2) * np.cos(2 * y)  # of ψ = cos x + cos 2y
    np.testing.assert_allclose(spde.tendency(equation, Q), (6 + 30 * a2) * np.sin(x) * np.sin(2 * y), atol=1e-12)


def test_taylor_and_greens_vortex_decays_and_another_flow_starts_as_its_advection_says():
    x, y = torus(12)
    field = spde.solve(spde.NavierStokes(0.1), 2 * np.sin(x) * np.sin(y), [0, 3], tol=1e-10)
    np.testing.assert_allclose(field.values[1], 2 * np.exp(-0.6) * np.sin(x) * np.sin(y), atol=1e-10, rtol=0)
    change = np.diff(spde.solve(spde.NavierStokes(0.0), np.cos(x) + 4 * np.cos(2 * y), [0, 1e-5]).values, axis=0)
    np.testing.assert_allclose(change[0] / 1e-5, 6 * np.sin(x) * np.sin(2 * y), atol=1e-3)


@pytest.mark.parametrize("alpha", [0.0, 0.5])
def test_euler_keeps_its_invariants_and_its_gaussian_measures(alpha):
    k2 = np.add.outer(np.fft.fftfreq(7, 1 / 7) ** 2, np.arange(4) ** 2)
    var = np.where(k2 > 0, 1 / (0.1 + 2 / np.maximum(k2 * (1 + alpha**2 * k2), 1)), 0)
    white = np.random.default_rng(0).standard_normal((300, 7, 7)) * 7 / (2 * np.pi)
    start = np.fft.irfft2(np.sqrt(var) * np.fft.rfft2(white), (7, 7))
    field = spde.solve(spde.Euler(alpha), start, [0, 6], paths=300, step=0.15, truncated=True)
    spectrum = spde.spectrum(field)
    for total in spectrum.sum("k").values():
        np.testing.assert_allclose(total[:, 1], total[:, 0], rtol=1e-12)
    change = spectrum.enstrophy.diff("time")[:, 0, 1:]
    assert (abs(change.mean("path")) < 4 * change.std("path") / 300**0.5).all()
    assert (change.std("path") > 0.05 * spectrum.enstrophy[:, 0, 1:].mean("path")).all()  # the shells did trade


def test_the_dual_equation_gives_the_laplace_functionals():
    x, population = circle(32), spde.SuperBrownian(viscosity=0.5, branching=1)
    f, point, uniform = 1 + np.cos(x), (x == 0) / x[1], np.full(32, 1 / (2 * np.pi))
    assert spde.solve(SQUARE, f, [0, 1], tol=1e-11).values[1, 0] == pytest.approx(0.609542549127, abs=1e-11)
    assert spde.laplace_functional(population, f, point, 1, tol=1e-11) == pytest.approx(0.543599482264, abs=1e-11)
    assert spde.laplace_functional(population, f, uniform, 1, tol=1e-11) == pytest.approx(0.637658017822, abs=1e-11)
    assert spde.laplace_functional(spde.SuperBrownian(1, 0.5), 1, uniform, 1) == pytest.approx(np.exp(-2 / 3), abs=1e-8)


def test_the_dual_equation_on_the_line():
    x, root = np.linspace(0, 200, 257), 6**0.5
    f = 12 * ((4 + root) * x**2 + (2 + root) * 100) / (x**2 + 100) ** 2
    line = spde.SuperBrownian(1, 1, length=200, boundary="neumann")
    found = spde.laplace_functional(line, f, (x == 0) * 2 / x[1], 1, tol=1e-8)
    assert -np.log(found) == pytest.approx(0.345602850336, abs=1e-8)


def test_blow_up_is_refused_with_its_time_and_approached_within_tol():
    with pytest.raises(zk.AccuracyError, match="blows up near t = 0.5"):
        spde.solve(SQUARE, np.full(32, -2.0), [0, 1])
    np.testing.assert_allclose(spde.solve(SQUARE, np.full(32, -2.0), [0, 0.49], tol=1e-6).values[1], -100, atol=1e-6)


@pytest.mark.parametrize(
    ("viscosity", "initial", "options"),
    [
        (0.001, np.sin(X), {}),
        (0.0, np.sin(X), {}),
        (0.02, np.sin(X), {"tol": 1e-6}),
        (0.001, np.sin(X), {"step": 0.002}),
        (1e-6, 0.002 * np.sin(80 * X), {"tol": 1e-6}),  # every product falls off the grid, and none is near its edge
    ],
)
def test_a_grid_that_is_too_coarse_is_refused(viscosity, initial, options):
    with pytest.raises(zk.AccuracyError, match="under-resolved.*512 points"):
        spde.solve(spde.Burgers(viscosity), initial, [0, 2], **options)


def test_truncated_waives_the_check_and_keeps_the_energy():
    field = spde.solve(spde.Burgers(0.0), np.sin(X), [0, 2], step=0.001, truncated=True)
    np.testing.assert_allclose(field.integral(np.square), np.pi, rtol=1e-5)


def test_steps_that_are_too_long_are_named():
    with pytest.raises(zk.AccuracyError, match="step = 1 is too long"):
        spde.solve(spde.Burgers(0.01), 5 * np.sin(X), [0, 50], step=1.0)


@pytest.mark.parametrize(
    ("equation", "initial", "times", "options", "message"),
    [
        (BURGERS, [0, 1, np.nan, 0], [0, 1], {}, r"initial\[2\] is nan"),
        (BURGERS, np.zeros((8, 8)), [0, 1], {}, r"shape \(8, 8\), but Burgers needs \(points\)"),
        (BURGERS, np.zeros((3, 8)), [0, 1], {"paths": 2}, "shape"),
        (BURGERS, [0, 1], [0, 1], {}, "at least 4 points"),
        (BURGERS, 1.0, [0, 1], {}, r"shape \(\)"),
        (BURGERS, np.sin, [0, 1], {}, "real numbers"),
        (BURGERS, X + 1j, [0, 1], {}, "real numbers"),
        (BURGERS, X, [0, 2, 1], {}, r"out of order: times\[2\] = 1 follows 2"),
        (BURGERS, X, [0, np.inf], {}, r"times\[1\] is inf"),
        (BURGERS, X, 1.0, {}, "first entry is the start"),
        (BURGERS, X, [0, 1], {"tol": 0}, "tol is 0"),
        (BURGERS, X, [0, 1], {"tol": 1e-20}, "rounding"),
        (BURGERS, X, [0, 1], {"tol": 1e-3, "step": 0.1}, "either tol or step"),
        (BURGERS, X, [0, 1], {"step": 1e-12}, "over 100,000,000 steps"),
        (BURGERS, X, [0, 1], {"paths": 0}, "paths is 0"),
        (BURGERS, X, [0, 1], {"paths": 10**6}, "limit is 16,777,216"),
        (BURGERS, X, np.arange(2000), {"paths": 1000}, "limit is 268,435,456"),
        ("burgers", X, [0, 1], {}, "not an equation"),
        (spde.Burgers(0.1, noise=1), X, [0, 1], {"tol": 1e-3}, "without noise"),
        (spde.NavierStokes(0.1), np.ones((8, 8)), [0, 1], {}, "mean 0"),
        (spde.Equation(1, boundary="dirichlet"), np.ones(8), [0, 1], {}, "Dirichlet walls"),
        (spde.Equation([1, 1]), np.ones((3, 8)), [0, 1], {}, r"needs \(2, points\)"),
        (spde.Equation(1), np.ones((8, 8)), [0, 1], {"paths": 8}, "dim=1 or dim=2"),
        (spde.Equation(1, lambda u: u + X), X, [0, 1], {}, "drift: calling it raised"),
        (spde.Equation(1, lambda u: X), X, [0, 1], {}, "finer grid"),
        (spde.Equation(1, np.sin), X, [0, 1], {}, "jax.numpy"),
        (spde.Equation(1, "y"), X, [0, 1], {}, "no y"),
    ],
)
def test_bad_input_is_refused_with_its_cause(equation, initial, times, options, message):
    with pytest.raises(zk.InputError, match=message):
        spde.solve(equation, initial, times, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spde.Burgers(-1), "viscosity is -1"),
        (lambda: spde.Burgers(1, length=0), "length is 0"),
        (lambda: spde.Burgers(1, noise=np.nan), "noise is nan"),
        (lambda: spde.Burgers(1, multiplier="u"), "give that too"),
        (lambda: spde.ReactionDiffusion(1, "u - v"), "(?s)reaction: .*unknown name 'v'"),
        (lambda: spde.ReactionDiffusion(1, "__import__('os')"), "reaction"),
        (lambda: spde.ReactionDiffusion([1, 1], ["u"]), "1 entries, but there are 2"),
        (lambda: spde.ReactionDiffusion(1, boundary="open"), "Unknown boundary"),
        (lambda: spde.ReactionDiffusion(1, ends=1), "dirichlet"),
        (lambda: spde.SuperBrownian(1, 0), "branching is 0"),
    ],
)
def test_a_bad_equation_is_refused_when_it_is_made(make, message):
    with pytest.raises(zk.InputError, match=message):
        make()


def test_paths_without_noise_are_all_the_same_and_progress_reaches_its_end():
    told = []
    token = progress.set(lambda done, total: told.append(done / total))
    field = spde.solve(BURGERS, np.sin(X), [0, 1, 2], paths=3)
    progress.reset(token)
    assert field.values.shape == (3, 3, 256) and told == [0.5, 1]
    np.testing.assert_allclose(field.to_xarray().u.sel(path=3, time=2), cole_hopf(X, 2), atol=1e-6)


def test_the_command_writes_the_field_its_picture_and_its_animation(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    line = "spde burgers --until 1 --every 0.4 --tol 1e-8 --json --out u.nc --plot u.png --animate u.gif"
    assert run(line.split()) == 0
    printed, saved = json.loads(capsys.readouterr().out), xr.load_dataset("u.nc")
    np.testing.assert_allclose(saved.time, [0, 0.4, 0.8, 1])
    np.testing.assert_allclose(saved.u[-1], cole_hopf(X, 1), atol=1e-8)
    assert saved.format_version == 1 and printed["error"] == saved.error <= 1e-8
    assert printed["last"]["u"]["max"] == saved.u[-1].max()
    with Image.open("u.gif") as animation, Image.open("u.png") as picture:
        assert animation.n_frames == 4 and np.asarray(picture).std() > 10
    assert run(["spde", "burgers", "--initial", "2", "--until", "1", "--every", "1", "--out", "u.csv"]) == 0
    table = pd.read_csv("u.csv")
    assert list(table) == ["time", "x", "u"] and np.allclose(table.u, 2) and np.allclose(table.x, np.tile(X, 2))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("burger", 2, "choose from"),
        ("burgers --alpha 1", 2, "burgers has no --alpha"),
        ("burgers --initial x.real", 2, "--initial"),
        ("burgers --initial 1/x", 2, "initial[0] is inf"),
        ("burgers --animate u.mp4", 2, ".gif"),
        ("navier-stokes --points 100000", 2, "limit"),
        ("navier-stokes --noise 1", 2, "ill-posed with white noise"),
        ("burgers --viscosity 0.001", 3, "under-resolved"),
    ],
)
def test_the_command_refuses_in_one_message(line, status, message, capsys):
    assert run(["spde", *line.split()]) == status
    assert message in capsys.readouterr().err
