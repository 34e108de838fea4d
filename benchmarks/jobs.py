"""A job for every feature, on models that nothing was tuned to: in Python, as a command, and done the plain way.

A job's `size` is its usual number of rows, or its length of time. Its tables are simulated into the working folder.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import zakai as zk

MODELS = {
    "growth": """
        [parameters]
        r = { value = 0.8, min = 0, prior = "LogNormal(0, 1)" }
        s = { value = 0.4, min = 0, prior = "LogNormal(0, 1)" }
        [states.x]
        drift = "r * (1 - exp(x) / 30)"
        diffusion = "s"
        prior = "Normal(3, 0.5)"
        [observations]
        y = "Poisson(exp(x))"
        """,
    "pendulum": """
        [states]
        x = { drift = "v", prior = "Normal(0.5, 0.3)" }
        v = { drift = "-2 * sin(x) - 0.4 * v", diffusion = "0.4", prior = "Normal(0, 0.3)" }
        [observations]
        y = "Normal(sin(x), 0.2)"
        """,
    "chain": """
        [states]
        a = { drift = "-0.5 * a", diffusion = "0.6", prior = "Normal(0, 0.5)" }
        b = { drift = "tanh(2 * a) - b", diffusion = "0.4", prior = "Normal(0, 0.5)" }
        c = { drift = "b - c - c^3", diffusion = "0.4", prior = "Normal(0, 0.5)" }
        [observations]
        y = "Normal(c, 0.4)"
        """,
    "spring": """
        [states]
        x = { drift = "v", prior = "stationary" }
        v = { drift = "-2 * x - 0.4 * v + f", prior = "stationary" }
        f = { drift = "-f", diffusion = "0.7", prior = "stationary" }
        [observations]
        y = "Normal(x, 0.2)"
        """,
}
MODELS["ponds"] = '[data]\nseries = "path"\n' + MODELS["growth"]

GAP = 0.25

DYNAMICS = {
    "growth": ([3], 0.5, lambda x: [0.8 * (1 - np.exp(x[0]) / 30)], [0.4], lambda x, y: y * x[0] - np.exp(x[0])),
    "pendulum": (
        [0.5, 0],
        0.3,
        lambda x: [x[1], -2 * np.sin(x[0]) - 0.4 * x[1]],
        [0, 0.4],
        lambda x, y: -(((y - np.sin(x[0])) / 0.2) ** 2) / 2,
    ),
    "chain": (
        [0, 0, 0],
        0.5,
        lambda x: [-0.5 * x[0], np.tanh(2 * x[0]) - x[1], x[1] - x[2] - x[2] * x[2] * x[2]],
        [0.6, 0.4, 0.4],
        lambda x, y: -(((y - x[2]) / 0.4) ** 2) / 2,
    ),
}
"""For the baseline: the prior's mean and sd, the drift, the noise and the log-likelihood."""


def bootstrap(name, readings, count=10_000, steps=10):
    """The baseline: a bootstrap filter in NumPy, with Euler's steps."""
    (mean, sd, drift, noise, loglik), rng, h = DYNAMICS[name], np.random.default_rng(0), GAP / steps
    x, noisy = rng.normal(mean, sd, (count, len(mean))).T.copy(), np.flatnonzero(noise)
    for y in readings:
        logs = loglik(x, y)
        below = np.cumsum(np.exp(logs - logs.max()))
        x = x[:, np.searchsorted(below, (rng.random() + np.arange(count)) * (below[-1] / count))]
        for _ in range(steps):
            x += h * np.array(drift(x))
            x[noisy] += h**0.5 * np.array(noise)[noisy, None] * rng.standard_normal((len(noisy), count))


def table(name, rows):
    """The path of so many rows from a model; `ponds` has 50 in each series."""
    Path(f"{name}.toml").write_text(MODELS[name])
    if not (path := Path(f"{name}-{rows}.csv")).exists():
        source, paths = ("growth", rows // 50) if name == "ponds" else (name, 1)
        Path(f"{source}.toml").write_text(MODELS[source])
        model = zk.load_model(f"{source}.toml")
        zk.simulate(model, until=GAP * (rows // paths - 1), every=GAP, paths=paths, seed=1).save(path)
    return str(path)


def column(path, name):
    return np.genfromtxt(path, delimiter=",", names=True)[name]


class Job(NamedTuple):
    size: int
    python: Callable  # from a size to the call that is timed
    command: Callable | None  # from a size to the arguments
    baseline: Callable | None = None  # like `python`
    model: str | None = None


def on_table(name, rows, function, flags="", python=None, **options):
    def call(rows, model=[]):  # noqa: B006 (one model for all sizes, as a user would have)
        model += [] if model else [zk.load_model(f"{name}.toml")]
        if python:
            return python(model[0], table(name, rows), rows)
        return lambda: getattr(zk, function)(model[0], table(name, rows), **options)

    def command(rows):
        shared = [f"--{key}={value}" for key, value in options.items() if value is not True]
        return [function, f"{name}.toml", table(name, rows), *shared, *flags.format(end=GAP * (rows + 20)).split()]

    def baseline(rows):
        readings = column(table(name, rows), "y")
        return lambda: bootstrap(name, readings)

    return Job(rows, call, function and command, baseline if name in DYNAMICS else None, name)


def likelihood(model, path, _):
    loglik = zk.likelihood(model, path)
    return lambda: loglik({"r": 0.81})


def forecast(model, path, rows):
    return lambda: zk.forecast(model, path, until=GAP * (rows + 20)).to_frame()


def stream(model, path, _):
    rows = list(zip(column(path, "time").tolist(), column(path, "y").tolist(), strict=True))

    def call():
        live = zk.Stream(model)
        for t, y in rows:
            live.update(time=t, y=y)

    return call


def fitness(x):
    import jax.numpy as jnp

    return jnp.cos(2 * x[0]) - x[0] ** 2 / 4


def rugged(x):
    import jax.numpy as jnp

    return (jnp.cos(5 * x - 1) - (x - 0.7) ** 2 / 4).sum()


def evolve(until):
    return lambda: zk.selection.evolve(fitness, zk.laws.Normal(2, 0.3), np.arange(until + 1.0), mutation=0.5)


def by_lines(rate, start, until):
    """The baseline for flows and PDEs: second differences, and SciPy's LSODA."""
    from scipy.integrate import solve_ivp

    return lambda: solve_ivp(rate, (0, until), start, "LSODA", np.arange(until + 1.0), rtol=1e-7, atol=1e-9)


def second_difference(u, step):
    return (np.roll(u, 1) - 2 * u + np.roll(u, -1)) / step**2


def evolve_plainly(until):
    x, step = np.linspace(-8, 8, 1000, retstep=True)
    gain, start = np.cos(2 * x) - x**2 / 4, np.exp(-(((x - 2) / 0.3) ** 2) / 2)
    return by_lines(lambda _, u: second_difference(u, step) / 8 + (gain - gain @ u / u.sum()) * u, start, until)


def maximize(dim):
    return lambda: zk.selection.maximize(rugged, [(-5, 5)] * dim)


def maximize_plainly(dim):
    from scipy.optimize import dual_annealing

    return lambda: dual_annealing(lambda x: ((x - 0.7) ** 2 / 4 - np.cos(5 * x - 1)).sum(), [(-5, 5)] * dim, rng=0)


def maximize_command(dim):
    formula = " + ".join(f"cos(5 * x{i} - 1) - (x{i} - 0.7)^2 / 4" for i in range(dim))
    return ["maximize", formula, *(f"--bounds=x{i}=-5,5" for i in range(dim))]


FRONT = "u * (1 - u) * (u - 0.3)"


def front(points):
    return np.exp(2 * np.cos(np.arange(points) * 2 * np.pi / points) - 2)


def spde(until, equation=[]):  # noqa: B006
    equation += [] if equation else [zk.spde.ReactionDiffusion(viscosity=0.02, reaction=FRONT)]
    return lambda: zk.spde.solve(equation[0], front(256), np.arange(until + 1.0), tol=1e-6)


def spde_plainly(until):
    step = 2 * np.pi / 1024
    return by_lines(lambda _, u: 0.02 * second_difference(u, step) + u * (1 - u) * (u - 0.3), front(1024), until)


def spde_command(until):
    terms = ["--viscosity=0.02", f"--reaction={FRONT}", "--initial=exp(2 * cos(x) - 2)", "--noise=0", "--points=256"]
    return ["spde", "reaction-diffusion", *terms, "--tol=1e-6", f"--until={until}", "--every=1"]


def evolve_command(until):
    flow = ["cos(2 * x) - x^2 / 4", "--initial=x=Normal(2, 0.3)", "--mutation=0.5"]
    return ["evolve", *flow, f"--until={until}", "--every=1"]


JOBS = {
    "filter, Kalman": on_table("spring", 10_000, "filter"),
    "filter, one state": on_table("growth", 500, "filter"),
    "filter, two states": on_table("pendulum", 100, "filter"),
    "filter, three states": on_table("chain", 30, "filter"),
    "filter, particle": on_table("chain", 100, "filter", method="particle", particles=10_000),
    **{f"filter, {m}": on_table("pendulum", 100, "filter", method=m) for m in ("ekf", "ukf", "projection", "enkf")},
    "filter, many series": on_table("ponds", 10_000, "filter"),
    "likelihood": on_table("growth", 500, None, python=likelihood),
    "smooth, one state": on_table("growth", 500, "smooth"),
    "smooth, two states": on_table("pendulum", 100, "smooth"),
    "forecast": on_table("growth", 500, "forecast", "--until {end}", forecast),
    "diagnose": on_table("growth", 500, "diagnose"),
    "simulate": on_table("growth", 500, "simulate", "--out drawn.csv"),
    "fit": on_table("growth", 500, "fit"),
    "fit, Bayesian": on_table("growth", 50, "fit", "--bayes", bayes=True, chains=2, draws=100),
    "check": on_table("growth", 500, "check", method="ekf"),
    "stability": on_table("growth", 500, "stability"),
    "report": on_table("growth", 500, "report", "--out report.html"),
    "stream": on_table("growth", 2000, "stream", python=stream),
    "evolve": Job(5, evolve, evolve_command, evolve_plainly),
    "maximize": Job(2, maximize, maximize_command, maximize_plainly),
    "spde": Job(5, spde, spde_command, spde_plainly),
}
