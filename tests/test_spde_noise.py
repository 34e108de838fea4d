"""Equations with noise, against their exact laws. Monte Carlo bounds are four standard errors."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import zakai as zk
from zakai import spde
from zakai.spde import steps
from zakai.spde.problem import Problem

PATHS = 64


def circle(n):
    return 2 * np.pi * np.arange(n) / n


def agrees(estimate, exact, within):
    """The estimate must also be sharp: `within` bounds its relative standard error."""
    assert np.all(abs(estimate.value - exact) < 4 * estimate.error), (estimate, exact)
    assert np.all(estimate.error < within * abs(exact)), (estimate, exact)


def sampled(draws):
    return spde.Estimate(draws.mean(0), draws.std(0) / len(draws) ** 0.5, len(draws))


def heat(n, times, viscosity=1.0, damping=1.0, noise=1.0, **options):
    equation = spde.ReactionDiffusion(viscosity, damping=damping, noise=noise)
    return spde.solve(equation, np.zeros(n), times, paths=PATHS, **options)


def test_the_linear_equation_has_its_exact_variance_in_every_mode_at_any_step():
    field = heat(256, 5.0 * np.arange(200))
    assert field.values.shape == (PATHS, 200, 256) and field.steps == 199
    spectrum, k = spde.spectrum(field).energy, np.arange(1, 128)
    agrees(spde.average(spectrum[..., 1:128], after=5), 1 / (2 * (k**2 + 1)), 0.012)
    beyond = (1 / (np.arange(128, 10**6) ** 2.0 + 1)).sum() / (2 * np.pi)
    agrees(spde.average(field.integral(np.square) / (2 * np.pi) + beyond, after=5), 0.250935468299, 0.01)


@pytest.mark.parametrize(("boundary", "first"), [("neumann", 0), ("dirichlet", 1)])
def test_noise_between_walls_has_the_variance_of_its_eigenfunctions(boundary, first):
    equation = spde.ReactionDiffusion(0.5, damping=1, noise=2, length=3, boundary=boundary)
    field = spde.solve(equation, np.zeros(17), 8.0 * np.arange(200), paths=PATHS)
    k, inner = np.arange(first, 16) * np.pi / 3, slice(first, 17 - first)
    shapes = (1 + (k > 0)) / 3 * (np.cos, np.sin)[first](np.outer(field.x, k)) ** 2
    var = 4 / (2 * (0.5 * k**2 + 1))
    agrees(spde.average(field.to_xarray().u[..., inner] ** 2, after=8), (shapes @ var)[inner], 0.02)
    assert spde.budget(field).energy_input[0, 0] == pytest.approx(2 * len(k))


def test_white_noise_gives_holder_exponents_of_a_half_and_a_quarter():
    field = heat(256, np.append(0, 5 + 1e-3 * np.arange(160)))
    agrees(spde.holder_exponent(field, "space", after=5), 0.5, 0.02)
    agrees(spde.holder_exponent(field, "time", after=5), 0.25, 0.03)
    smoother = heat(256, 2.0 * np.arange(50), noise="k^-0.5")
    assert spde.holder_exponent(smoother, after=2).value == pytest.approx(1, abs=0.03)


def test_a_seed_gives_the_same_paths_and_another_gives_others():
    first, again, other = (heat(256, [0, 1], seed=seed).values for seed in (3, 3, 4))
    np.testing.assert_array_equal(first, again)
    assert abs(np.corrcoef(np.diff(first[:, 1]).ravel(), np.diff(other[:, 1]).ravel())[0, 1]) < 0.04


def test_a_double_well_has_the_mean_square_of_its_ground_state():
    equation = spde.ReactionDiffusion(1, "u - u^3", noise=1, length=25)
    field = spde.solve(equation, np.zeros(256), np.arange(31.0), paths=PATHS)
    agrees(spde.average(field.integral(np.square) / 25, after=6), 0.578998282587, 0.012)


def test_burgers_keeps_its_flat_spectrum_its_mean_and_its_balance():
    start, times = np.full(16, 0.3), np.arange(80.0)
    field = spde.solve(spde.Burgers(0.5, noise=lambda k: 0.7 * k), start, times, paths=PATHS, truncated=True)
    np.testing.assert_allclose(field.values.mean(-1), 0.3, atol=1e-12)
    agrees(spde.average(spde.spectrum(field).energy[..., 1:8], after=8), 0.49, 0.025)
    field = spde.solve(spde.Burgers(0.5, noise="k <= 2"), start, times, paths=PATHS, truncated=True)
    budget = spde.budget(field)
    assert abs(budget.energy_work).max() < 1e-12 and (budget.energy_input == 2).all()
    agrees(spde.average(budget.energy_dissipation, after=8), 2, 0.02)


def test_default_steps_put_no_spurious_energy_into_short_waves():
    """At little viscosity, steps that suit the long waves would amplify the short ones."""
    start = 1 + 0.01 * np.sin(circle(256))
    field = spde.solve(spde.Burgers(1e-3, noise="1e-3 * (k < 2)"), start, [0, 10])
    assert abs(np.fft.rfft(field.values[1])[64:]).max() < 1e-10


def test_navier_stokes_has_its_stationary_balances_and_its_enstrophy_measure():
    start, times = np.zeros((8, 8)), np.arange(60.0)
    equation = spde.NavierStokes(0.5, noise="k^2 < 2.5")
    budget = spde.budget(spde.solve(equation, start, times, paths=PATHS, truncated=True))
    assert float(budget.energy_input[0, 0]) == pytest.approx(3) and float(budget.enstrophy_input[0, 0]) == 4
    agrees(spde.average(2 * budget.enstrophy, after=8), 6, 0.015)
    agrees(spde.average(budget.enstrophy_dissipation / 0.5, after=8), 8, 0.015)
    assert max(abs(budget.energy_work).max(), abs(budget.enstrophy_work).max()) < 1e-12
    field = spde.solve(spde.NavierStokes(0.5, noise="k"), start, times, paths=PATHS, truncated=True)
    modes = np.array([8, 12, 16, 12])  # in each shell
    agrees(spde.average(spde.spectrum(field).enstrophy[..., 1:5], after=8), modes / 2, 0.015)


def test_multiplicative_noise_is_itos():
    """With noise in the constant mode alone, du = −u dt + u dβ / 2."""
    equation = spde.Equation(1, noise="(k == 0) * sqrt(2 * pi)", multiplier="u / 2", damping=1)
    field = spde.solve(equation, np.ones(4), [0, 1], paths=20_000)
    u = field.values[:, 1, 0]
    agrees(sampled(np.c_[u, u**2, np.log(u)]), np.array([np.exp(-1), np.exp(-1.75), -1.125]), 0.012)
    budget = spde.budget(field)
    np.testing.assert_allclose(budget.energy_input, budget.energy / 4)


def test_noise_whose_size_varies_in_space_has_the_variance_of_lyapunovs_equation():
    x, k = circle(32), np.arange(-15, 16)
    equation = spde.Equation(1, noise=1, multiplier="1 + cos(x)", damping=0.2)
    field = spde.solve(equation, 0 * x, [0, 20], paths=4000)
    apart, rates = k[:, None] - k, k**2 + 0.2
    C = (apart == 0) + (abs(apart) == 1) / 2
    cov = C @ C / (rates[:, None] + rates) / (2 * np.pi)
    agrees(sampled(field.values[:, 1] ** 2), (cov * np.cos(apart * x[:, None, None])).sum((1, 2)), 0.03)


@pytest.mark.parametrize(("multiplier", "strong"), [(None, 1), ("u", 0.5)])
def test_orders_of_convergence_with_smooth_noise(multiplier, strong):
    """Every step length sees the same Brownian paths, in antithetic pairs."""
    reaction, finest, paths = None if multiplier else "u - u^3", 128, 3000
    equation = spde.Equation(0.2, reaction, noise="1.2 * (k < 2)", multiplier=multiplier)
    with jax.enable_x64(True):
        problem = Problem.of(equation, 1 + np.sin(circle(5)) / 2, [0, 1])
        dynamics, space, step = problem.dynamics(), problem.space, jax.jit(steps.noisy_step)
        white = np.random.default_rng(1).standard_normal((finest, paths, 1, 5)) / space.cells() ** 0.5
        draws = dynamics.noise * space.transform(np.concatenate([white, -white], 1))

        def end(count):
            c, each = np.repeat(space.analyse(problem.initial), 2 * paths, 0), finest // count
            ages = np.exp(-dynamics.decay * np.arange(each)[::-1, None, None, None] / finest * (not multiplier))
            for W in draws.reshape(count, each, *draws.shape[1:]):
                c = step(dynamics, c, 0.0, 1 / count, (ages * W).sum(0) / np.sqrt((ages**2).sum(0)))[0]
            return space.sample(np.asarray(c))

        ends = np.array([end(count) for count in ((4, 8, 16, 32) if multiplier else (8, 16, 32, 64))])
    gaps = [np.sqrt((np.diff(ends, axis=0) ** 2).mean((1, 2, 3))), abs(np.diff((ends**2).mean((1, 2, 3))))]
    orders = [np.log2(gap[0] / gap[2]) / 2 for gap in gaps]
    assert orders[0] == pytest.approx(strong, abs=0.15)
    assert multiplier or orders[1] == pytest.approx(2, abs=0.3)


def test_the_weak_order_with_multiplicative_noise_is_one():
    """A step is linear in u and in the noise, so a few paths carry the second moments exactly."""
    with jax.enable_x64(True):
        problem = Problem.of(spde.Equation(0.2, noise="1.2 * (k < 2)", multiplier="u"), np.ones(5), [0, 1])
        dynamics, space, step = problem.dynamics(), problem.space, jax.jit(steps.noisy_step)
        white = np.tile(np.r_[np.eye(5), -np.eye(5)], (5, 1))[:, None] * (5 / space.cells()) ** 0.5

        def mean_square(count):
            root, W = np.full((5, 5), 5**-0.5), dynamics.noise * space.transform(white)
            for _ in range(count):
                c = step(dynamics, space.analyse(np.repeat(root, 10, 0)[:, None]), 0.0, 1 / count, W)[0]
                root = np.linalg.qr(space.sample(np.asarray(c))[:, 0] / 10**0.5, mode="r")
            return (root**2).sum()

        changes = np.diff([mean_square(count) for count in (16, 32, 64)])
    assert np.log2(changes[0] / changes[1]) == pytest.approx(1, abs=0.1)


def test_solutions_under_one_noise_approach_at_the_rate_of_the_slowest_mode():
    x, equation = circle(256), spde.ReactionDiffusion(0.5, damping=0.25, noise=1)
    found = spde.approach(equation, np.sin(x) + np.sin(3 * x), 0 * x, np.arange(60.0), paths=PATHS // 2)
    assert found.rate == pytest.approx(0.75, abs=1e-3) and found.error < 1e-3
    np.testing.assert_allclose(found.distance[:, 0], (2 * np.pi) ** 0.5)


@pytest.mark.parametrize(
    ("equation", "shape", "message"),
    [
        (spde.ReactionDiffusion(1, "u - u^3", noise=0.1), (8, 8), "white noise in two dimensions.*truncated=True"),
        (spde.NavierStokes(1, noise=1), (8, 8), "white noise in two dimensions"),
        (spde.SuperBrownian(1, 1), (8, 8), "white noise in two dimensions"),
        (spde.Burgers(1, noise="k"), (8,), r"\|k\|\^1 in one dimension.*faster than \|k\|\^0.5"),
        (spde.Burgers(0, noise=1), (8,), "without viscosity"),
        (spde.Equation(1, lambda u, t, grid: grid.derivative(u) ** 2, noise=1), (8,), "no derivative of order 1"),
    ],
)
def test_an_ill_posed_equation_is_refused_with_the_reason(equation, shape, message):
    with pytest.raises(zk.ModelError, match=f"ill-posed.*{message}"):
        spde.solve(equation, np.zeros(shape), [0, 1])


@pytest.mark.parametrize("options", [{"viscosity": 1e-6}, {"noise": "(k > 130) * (k < 140)"}])
def test_noise_that_the_grid_cannot_hold_is_refused(options):
    with pytest.raises(zk.AccuracyError, match="under-resolved.*too short for the grid"):
        heat(256, [0, 1], **options)


def test_blow_up_and_shocks_with_noise_are_refused():
    with pytest.raises(zk.AccuracyError, match="under-resolved"):
        spde.solve(spde.Burgers(0.01, noise="k <= 2"), np.zeros(16), [0, 5], paths=PATHS)
    with pytest.raises(zk.AccuracyError, match="under-resolved.*less than a cell"):
        spde.solve(spde.SuperBrownian(1e-4, 1), np.ones(16), [0, 1])
    with pytest.raises(zk.AccuracyError, match="blows up near"):
        spde.solve(spde.Equation(1, "u^2", noise=0.1), np.ones(16), [0, 2])


def test_error_bars_allow_for_autocorrelation():
    from scipy.signal import lfilter

    series = lfilter([1], [1, -0.9], np.random.default_rng(0).standard_normal((4200, 300)), axis=0)[200:]
    found = spde.average(xr.DataArray(series, dims=("time", "run")))
    assert np.mean(found.error) == pytest.approx(10 / 4000**0.5, rel=0.08)
    assert 0.91 < np.mean(abs(found.value) < 2 * found.error) < 0.99
    with pytest.raises(zk.AccuracyError, match="too few"):
        spde.average(xr.DataArray(series[:60, 0], dims="time"))
    with pytest.raises(zk.InputError, match="equally spaced"):
        spde.average(xr.DataArray(series[:, 0], {"time": np.arange(4000) ** 2}))


@pytest.mark.parametrize("boundary", ["periodic", "neumann"])
def test_super_brownian_mass_has_its_exact_law_at_any_step(boundary):
    equation = spde.SuperBrownian(1, 0.5, length=1, boundary=boundary)
    field = spde.solve(equation, np.ones(8), [0, 1], paths=20_000, step=0.25)
    mass = field.integral().values[:, 1]
    assert field.values.min() == 0
    found = sampled(np.c_[mass, (mass - 1) ** 2, mass == 0, np.exp(-mass)])
    agrees(found, np.array([1, 1, np.exp(-2), np.exp(-2 / 3)]), 0.02)


def test_super_brownian_density_has_its_laplace_functional_and_its_mean():
    x = circle(32)
    field = spde.solve(spde.SuperBrownian(0.5, 1), (x == 0) / x[1], [0, 1], paths=10_000)
    tested, wave = (field.integral(lambda u, f=f: f * u).values[:, 1] for f in (1 + np.cos(x), np.cos(x)))
    agrees(sampled(np.c_[np.exp(-tested), wave]), np.array([0.543599482264, np.exp(-0.5)]), 0.02)


def test_branching_particles_have_the_same_law():
    equation, n = spde.SuperBrownian(0.5, 1), 200
    population = spde.particles(equation, np.zeros(n), [0, 0.4, 1], mass=1 / n, paths=8000)
    mass, tested = population.integral()[:, 2], population.integral(lambda x: 1 + np.cos(x))[:, 2]
    found = sampled(np.c_[mass, (mass - 1) ** 2, mass == 0, np.exp(-tested)])
    agrees(found, np.array([1, 2, (n / (n + 1)) ** n, 0.543599482264]), 0.04)
    free = spde.particles(equation, np.zeros((10, 3)), [0, 2], mass=0.1, paths=8000, free=True)
    agrees(sampled(free.integral(lambda x: (x**2).sum(1))[:, 1]), 6, 0.04)


def test_sensors_on_a_linear_equation_give_the_kalman_filter_of_its_covariance():
    places, x = np.array([0.5, 2.0, 4.1]), circle(8)
    equation, k = spde.Equation(0.3, damping=0.5, noise=1), np.arange(-3, 4)
    rates = 0.3 * k**2 + 0.5
    model = spde.SensorModel(equation, 0 * x, places, sd=0.2, spread="(0.6 * k^2 + 1)^-0.5")
    times, y = np.array([0, 0.3, 1.0, 1.1]), np.random.default_rng(0).standard_normal((4, 3))
    result = zk.filter(model, {"time": times} | dict(zip(model.columns, y.T, strict=True)))

    def covariance(t, x, s, z):
        lag, apart = np.subtract.outer(t, s)[..., None], np.subtract.outer(x, z)[..., None]
        return (np.exp(-rates * abs(lag)) * np.cos(k * apart) / (4 * np.pi * rates)).sum(-1)

    rows = np.repeat(times, 3), np.tile(places, 4)
    cov = covariance(*rows, *rows) + 0.04 * np.eye(12)
    weights = np.linalg.solve(cov, y.ravel())
    assert isinstance(model, zk.Model) and result.method == "kalman"
    assert result.loglik == pytest.approx(-(y.ravel() @ weights + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2)
    np.testing.assert_allclose(model.field(result).values[-1], covariance(1.1 + 0 * x, x, *rows) @ weights, atol=1e-9)


def test_a_sensor_model_of_a_flow_has_its_advection_and_reads_its_velocity():
    x, y = np.meshgrid(circle(8), circle(8), indexing="ij")
    flow, start, (a, b) = spde.NavierStokes(0.0), np.cos(x) + 4 * np.cos(2 * y), (0.7, 2.2)
    model = spde.SensorModel(flow, start, [(a, b)], sd=1e-9, spread=1, reads="velocity")
    readings = model.read(spde.solve(flow, start, [0]))
    np.testing.assert_allclose([readings["u_0"][0], readings["v_0"][0]], [-2 * np.sin(2 * b), np.sin(a)], atol=1e-7)
    with jax.enable_x64(True):
        drift = jax.jit(model.system.drift)(model.basis.coefficients(start), 0.0, model.values)
    np.testing.assert_allclose(model.basis.values(np.asarray(drift)), 6 * np.sin(x) * np.sin(2 * y), atol=1e-12)


def test_a_sensor_model_multiplies_its_noise_and_knows_its_walls():
    x = np.linspace(0, np.pi, 9)
    equation = spde.Equation(1, noise="k == 1", multiplier=3, length=np.pi, boundary="dirichlet", ends=(1, 2))
    start = 1 + x / np.pi + np.sin(2 * x)
    model = spde.SensorModel(equation, start, [1.0], sd=1e-9, spread=0)
    with jax.enable_x64(True):
        loading = jax.jit(model.system.diffusion)(np.zeros(7), 0.0, model.values)
    np.testing.assert_allclose(loading, 3 * np.eye(7, 1), atol=1e-12)
    assert model.read(spde.solve(equation, start, [0]))["u_0"] == pytest.approx(1 + 1 / np.pi + np.sin(2))


@pytest.mark.slow
def test_the_example_recovers_a_flow_and_knows_its_error(monkeypatch):
    monkeypatch.setattr("sys.argv", ["navier_stokes.py"])
    found = runpy.run_path(str(Path(__file__).parent.parent / "examples/navier_stokes.py"))
    error, size, sd = (found[name][20:].mean() for name in ("error", "size", "sd"))
    assert error < size / 5 and 0.75 < error / sd < 1.25
