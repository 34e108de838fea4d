"""The time steps of `zk.spde` with noise: python benchmarks/spde_laws.py [orders] [bias] [well]"""

import sys

import jax
import numpy as np

from zakai import spde
from zakai.spde import steps
from zakai.spde.problem import Problem

jax.config.update("jax_enable_x64", True)
STEP, COUNTS = jax.jit(steps.noisy_step), (16, 32, 64, 128)


def posed(points, **terms):
    problem = Problem.of(spde.Equation(1.0, **terms), 1 + np.sin(2 * np.pi * np.arange(points) / points) / 2, [0, 1])
    return problem, problem.dynamics(), problem.space


def coupled(points, paths, **terms):
    """The values at t = 1 for each count of steps, all driven by the same Brownian paths, in antithetic pairs."""
    (problem, dynamics, space), finest = posed(points, **terms), COUNTS[-1]
    white = np.random.default_rng(0).standard_normal((finest, paths, 1, points)) / space.cells() ** 0.5
    draws = dynamics.noise * space.transform(np.concatenate([white, -white], 1))
    for count in COUNTS:
        c, each = np.repeat(space.analyse(problem.initial), 2 * paths, 0), finest // count
        # Additive noise enters by its exact convolution; multiplicative noise by its plain increment.
        ages = np.exp(-dynamics.decay * np.arange(each)[::-1, None, None, None] / finest * ("multiplier" not in terms))
        for W in draws.reshape(count, each, *draws.shape[1:]):
            c = STEP(dynamics, c, 0.0, 1 / count, (ages * W).sum(0) / np.sqrt((ages**2).sum(0)))[0]
        yield space.sample(np.asarray(c))


def exact_mean_squares(points, counts, **terms):
    """For an equation that is linear in u, a few paths carry the scheme's second moments with no sampling error."""
    problem, dynamics, space = posed(points, **terms)
    white = np.tile(np.r_[np.eye(points), -np.eye(points)], (points, 1))[:, None] * (points / space.cells()) ** 0.5
    W = dynamics.noise * space.transform(white) / (1 if "multiplier" in terms else points**0.5)  # rows add up
    for count in counts.tolist():
        root = np.repeat(problem.initial[0], points, 0) / points**0.5
        for _ in range(count):
            c = STEP(dynamics, np.repeat(space.analyse(root[:, None]), 2 * points, 0), 0.0, 1 / count, W)[0]
            root = np.linalg.qr(space.sample(np.asarray(c))[:, 0] / (2 * points) ** 0.5, mode="r")
        yield (root**2).sum() / points


def orders():
    """Between successive halvings of the step. The weak order is that of the mean square, for a linear equation"""
    for name, noise, points, paths, finer in (("smooth", "k < 2", 8, 2000, 8), ("white", 1.0, 64, 400, 1)):
        for kind, terms, linear in (
            ("additive", {"drift": "u - u^3"}, {"drift": "-u"}),
            ("multiplicative", {"multiplier": "u"}, {"multiplier": "u"}),
        ):
            ends = np.array([*coupled(points, paths, noise=noise, **terms)])
            squares = [*exact_mean_squares(points, finer * np.array(COUNTS), noise=noise, **linear)]
            gaps = np.sqrt((np.diff(ends, axis=0) ** 2).mean((1, 2, 3))), abs(np.diff(squares))
            strong, weak = (np.round(-np.diff(np.log2(gap)), 2) for gap in gaps)
            print(f"  {name:<7}{kind:<15} strong {strong}, weak {weak}", flush=True)


def show(label, field, estimate, exact):
    error, sd = 100 * (estimate.value / exact - 1), 100 * estimate.error / exact
    print(
        f"  {label:<44}{estimate.value:9.5f} for {exact:.5f}: {error:+.2f} ± {sd:.2f} %, {field.steps} steps",
        flush=True,
    )


def bias():
    """Exact stationary values, with the default steps"""
    times = np.arange(101.0)
    beyond = (1 / (np.arange(64, 10**6) ** 2.0 + 1)).sum() / (2 * np.pi)
    for label, terms in (("exact", {"damping": 1}), ("as a reaction", {"reaction": "-u"})):
        field = spde.solve(spde.ReactionDiffusion(1, noise=1, **terms), np.zeros(128), times, paths=500)
        found = spde.average(field.integral(np.square) / (2 * np.pi) + beyond, after=8)
        show(f"heat, damping {label}: E u²", field, found, 0.250935468299)
    field = spde.solve(spde.Burgers(0.2, noise="0.5 * k"), np.zeros(16), times, paths=200, truncated=True)
    show("Burgers, flat: energy", field, spde.average(field.integral(np.square) / 2, after=15), 7 * 0.625)
    field = spde.solve(spde.NavierStokes(0.2, noise="k"), np.zeros((8, 8)), times, paths=100, truncated=True)
    show("Navier–Stokes, flat: enstrophy", field, spde.average(spde.budget(field).enstrophy, after=15), 24 * 2.5)
    field = spde.solve(spde.NavierStokes(0.5, noise="k^2 < 2.5"), np.zeros((12, 12)), times, paths=200)
    budget = spde.budget(field)
    show("Navier–Stokes, 8 modes: E‖ω‖²", field, spde.average(2 * budget.enstrophy, after=8), 6)
    show("Navier–Stokes, 8 modes: E‖∇ω‖²", field, spde.average(2 * budget.enstrophy_dissipation, after=8), 8)
    point = np.eye(32)[0] * 32 / (2 * np.pi)
    field = spde.solve(spde.SuperBrownian(0.5, 1), point, [0, 1], paths=100_000)
    tested = np.exp(-field.integral(lambda u: (1 + np.cos(field.x)) * u))
    show("super-Brownian: Laplace functional", field, spde.average(tested, after=1), 0.543599482264)
    show("super-Brownian: extinction", field, spde.average(field.integral() == 0, after=1), np.exp(-1))


def well():
    """The double well on a circle of length 25, whose error is of first order in the grid's spacing"""
    for points, paths in ((128, 500), (512, 200)):
        equation = spde.ReactionDiffusion(1, "u - u^3", noise=1, length=25)
        field = spde.solve(equation, np.zeros(points), np.arange(101.0), paths=paths)
        show(f"{points} points: E u²", field, spde.average(field.integral(np.square) / 25, after=8), 0.578998282587)


if __name__ == "__main__":
    named = {f.__name__: f for f in (orders, bias, well)}
    if set(sys.argv[1:]) - set(named):
        sys.exit(__doc__)
    for name in sys.argv[1:] or named:
        print(f"{name}: {named[name].__doc__}", flush=True)
        named[name]()
