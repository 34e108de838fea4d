"""Models whose optimal filters are known, with data drawn from them. Rows are 0.1 apart, and the noise is dW."""

import jax.numpy as jnp
import numpy as np

import zakai as zk
from zakai.laws import MultiNormal, Normal


def line(drift, read, prior=(0, 1), series=None):
    sensor, layout = {"y": lambda x, t, p: read(x[0])}, zk.Layout(series=series)
    model = dict(drift=lambda x, t, p: drift(x), diffusion=1.0, prior=Normal(*prior), observations=sensor)
    return zk.Model(1, data=layout, **model)


def mild(x):
    return -x - 0.3 * x**3


def well(x):
    return 4 * x * (1 - x**2)


CASES = {
    "mild": line(mild, lambda x: Normal(x, 0.5)),
    "well05": line(well, lambda x: Normal(x, 0.5)),
    "well15": line(well, lambda x: Normal(x, 1.5)),
    "benes": line(jnp.tanh, lambda x: Normal(x, 1), series="run"),
    "cubic": line(lambda x: -x, lambda x: Normal(x**3, 0.5)),
    "logvol": line(lambda x: -x / 2, lambda x: Normal(0, jnp.exp(x / 2))),
    "mirror": line(jnp.tanh, lambda x: Normal(abs(x), 0.5), (1, 1), "run"),
    "duffing": zk.Model(
        2,
        drift=lambda x, t, p: jnp.array([x[1], -x[0] - x[0] ** 3 / 2 - x[1]]),
        diffusion=jnp.array([[0.0], [1.0]]),
        prior=Normal(0, 0.7),
        observations={"y": lambda x, t, p: Normal(x[0], 0.3)},
    ),
}

LENGTHS = {"benes": 40, "mirror": 100}
"""Rows in each series."""


def draw(name, rows=1000, seed=0):
    length = LENGTHS.get(name, rows)
    table = {"t": 0.1 * (np.arange(rows) % length)} | ({"run": np.arange(rows) // length} if name in LENGTHS else {})
    return table | {"y": zk.simulate(CASES[name], table, seed=seed, substeps=20).y[0, :, 0]}


def turned(drift, sd, dim):
    """Independent copies of one state, read apart, in coordinates x = U z that couple them all; and U."""
    U = np.linalg.qr(np.random.default_rng(dim).standard_normal((dim, dim)))[0]
    sensor = {tuple(f"y{i}" for i in range(dim)): lambda x, t, p: Normal(x @ U, sd)}
    parts = dict(diffusion=1.0, prior=MultiNormal(np.zeros(dim), np.eye(dim)), observations=sensor)
    return zk.Model(dim, drift=lambda x, t, p: U @ drift(x @ U), **parts), U


def copies(name, dim, rows=1000):
    """A table for `turned`, the optimal means of the copies, and the optimal log-likelihood."""
    tables = [draw(name, rows, seed) for seed in range(dim)]
    exact = [zk.filter(CASES[name], table, method="grid", tol=1e-3) for table in tables]
    table = {"t": tables[0]["t"]} | {f"y{i}": own["y"] for i, own in enumerate(tables)}
    return table, np.hstack([result.mean for result in exact]), sum(result.loglik for result in exact)


RANDOM = zk.Model(
    1,
    parameters=dict(a=1.0, b=1.0, c=0.0, s=1.0, v=0.0, r=1.0, mean=0.0, sd=1.0),
    drift=lambda x, t, p: p.a * x - p.b * x**3 + p.c * jnp.sin(2 * x),
    diffusion=lambda x, t, p: p.s * (1 + p.v * jnp.tanh(x)),
    prior=lambda x, t, p: Normal(p.mean, p.sd),
    observations={"y": lambda x, t, p: Normal(x[0], p.r)},
)


def trial(seed, **options):
    """For a random model, the truth over its bound: for the first gap, and for the worst of three Bayes steps."""
    rng = np.random.default_rng(seed)
    values = rng.uniform([-2, 0.1, -1, 0.5, -0.4, 0.3, -1, 0.2], [3, 2, 1, 1.5, 0.4, 1.5, 1, 0.8])
    model, gap = RANDOM.with_parameters(**dict(zip(RANDOM.values, values, strict=True))), rng.uniform(0.02, 0.3)
    # Each reading follows an empty row at its own time, which has the predicted laws.
    table = {"t": gap * np.array([0, 1, 1, 2, 2, 3, 3]), "y": np.full(7, np.nan)}
    table["y"][2::2] = rng.normal(size=3)
    found, exact = zk.check(model, table, simulated=0, **options), zk.filter(model, table, method="grid", tol=1e-3)
    tv = zk.divergence(exact, found.result, "tv")
    return found.hellinger[1] / found.hellinger_bound[1], (tv[2::2] / (found.bayes_factor[2::2] * tv[1::2])).max()


def compare(estimate, truth):
    """The RMS of the estimate, and of its error, over that of the truth: ideally 1 and 0."""
    known = ~np.isnan(estimate + truth)
    return tuple(np.sqrt((a[known] ** 2).mean() / (truth[known] ** 2).mean()) for a in (estimate, estimate - truth))
