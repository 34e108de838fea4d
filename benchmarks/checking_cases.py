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
