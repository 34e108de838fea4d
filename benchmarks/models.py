"""zakai's side of each workload: a model and its data. The parameter `k` scales the noise, and is 1 in the truth."""

import data
import jax.numpy as jnp
import numpy as np

import zakai as zk
from zakai.laws import Normal, Stationary

K = {"k": 1.0}


def read(state, sd):
    return lambda x, t, p: Normal(x[state], sd)


def read_all(readings, sd):
    """Each state's column and its law."""
    names = [f"y{i}" for i in range(readings.shape[1])]
    return dict(zip(names, readings.T, strict=True)), {name: read(i, sd) for i, name in enumerate(names)}


def times(rows, gap, spacing="regular"):
    """Times `gap` apart on average: "regular", with a "few" different gaps, or with all "distinct"."""
    rng = np.random.default_rng(0)
    steps = {"regular": np.ones(rows), "few": rng.choice([0.5, 1, 1.5], rows), "distinct": rng.uniform(0.2, 1.8, rows)}
    return gap * np.cumsum(steps[spacing])


def volatility():
    model = zk.Model(
        1,
        next=lambda x, t, p: Normal(0.95 * x[0] - 0.05, 0.25 * p.k),
        prior=Stationary(),
        observations={"y": lambda x, t, p: Normal(0, jnp.exp(x[0] / 2))},
        parameters=K,
    )
    return model, {"t": times(1000, 1), "y": data.volatility()}


def double_well(spacing="regular"):
    model = zk.Model(
        1,
        drift=lambda x, t, p: data.well_drift(x),
        diffusion=lambda x, t, p: p.k,
        prior=Normal(0, 1),
        observations={"y": read(0, 0.5)},
        parameters=K,
        data=zk.Layout(start=0),
    )
    return model, {"t": times(1000, 0.1, spacing), "y": data.double_well()}


def autoregression(dim):
    (A, _), (columns, laws) = data.autoregression_law(dim), read_all(data.autoregression(dim), 0.5)
    model = zk.Model(
        dim,
        next=[lambda x, t, p, row=row: Normal(row @ x, 0.1**0.5 * p.k) for row in A],
        prior=[Stationary()] * dim,
        observations=laws,
        parameters=K,
    )
    return model, {"t": times(100_000, 1), **columns}


def linear_sde(dim, spacing="regular"):
    """Much like `autoregression`, in continuous time, so that gaps matter."""
    F, (columns, laws) = 0.05 * np.eye(dim, k=1) - 0.1 * np.eye(dim), read_all(data.autoregression(dim), 0.5)
    model = zk.Model(
        dim,
        drift=lambda x, t, p: F @ x / p.k,
        diffusion=lambda x, t, p: p.k * jnp.eye(dim) / 3,
        prior=[Stationary()] * dim,
        observations=laws,
        parameters=K,
    )
    return model, {"t": times(100_000, 1, spacing), **columns}


def duffing():
    model = zk.Model(
        2,
        drift=lambda x, t, p: jnp.array([x[1], x[0] - x[0] ** 3 - 0.5 * x[1]]),
        diffusion=lambda x, t, p: jnp.array([[0], [0.7 * p.k]]),
        prior=[Normal(0, 1)] * 2,
        observations={"y": read(0, 0.5)},
        parameters=K,
    )
    return model, {"t": times(200, 0.2), "y": data.duffing()}


def lorenz():
    columns, laws = read_all(data.lorenz(), 2.0)
    model = zk.Model(
        3,
        drift=lambda x, t, p: jnp.array([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]),
        diffusion=lambda x, t, p: p.k * jnp.eye(3),
        prior=[Normal(mean, 2**0.5) for mean in data.LORENZ_START],
        observations=laws,
        parameters=K,
    )
    return model, {"t": times(100, 0.05), **columns}


def tracking():
    model = zk.Model(
        2,
        drift=lambda x, t, p: jnp.array([x[1], 0]),
        diffusion=lambda x, t, p: jnp.array([[0], [p.k]]),
        prior=[Normal(0, 1)] * 2,
        observations={"y": read(0, 1.0)},
        parameters=K,
        data=zk.Layout(start=0),
    )
    return model, {"t": times(200, 1), "y": data.tracking()[0]}


def wave(rows):
    model = zk.Model(
        1, drift=lambda x, t, p: -x, diffusion=2**0.5, prior=Normal(0, 1), observations={"y": read(0, 0.5)}
    )
    return model, dict(zip("ty", data.wave(rows), strict=True))
