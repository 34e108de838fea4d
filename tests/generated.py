"""Random nonlinear problems in two and three states whose exact answers are known.

A linear model bent by a change of variables has the Kalman filter's answer. A rotated product of independent
one-state models has that of its factors, which the fixed mesh solves to 1e-8 by another method than the lattice's.
Each family is one model with many parameters, so its cases share their compiled code.
"""

from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from closed_forms import kalman
from scipy import stats

import zakai as zk
from zakai.laws import Normal, Poisson, StudentT

ROWS = 20


class Case(NamedTuple):
    model: zk.Model
    data: dict
    tol: float
    truth: tuple  # loglik, mean, sd


def vector(p, name, dim):
    return jnp.stack([p[f"{name}{i}"] for i in range(dim)])


def named(**arrays):
    return {f"{name}{i}": value for name, array in arrays.items() for i, value in enumerate(np.ravel(array))}


def frame(rng, dim):
    """Times, and each state's unit and origin."""
    gaps = np.append(0, rng.choice([0.03, 0.1, 0.2, 0.35], ROWS - 1))
    scale = 10 ** rng.uniform(-4, 4, dim)
    return gaps, scale, scale * rng.normal(size=dim) * 10 ** rng.uniform(0, 3, dim)


def outlier(rng, sd):
    """One case in four has a reading that is off by 4 to 10 sd."""
    return (
        (np.arange(ROWS) == rng.integers(1, ROWS)) * (rng.random() < 0.25) * rng.uniform(4, 10) * rng.choice([-sd, sd])
    )


@cache
def bent_model(dim):
    """x = offset + scale · (z + bend z₀²), with bend₀ = 0 and dz = F z dt + diag(noise) dW."""

    def straight(x, p):
        u = (x - vector(p, "offset", dim)) / vector(p, "scale", dim)
        return u - vector(p, "bend", dim) * u[0] ** 2

    def drift(x, t, p):
        z = straight(x, p)
        dz = vector(p, "F", dim**2).reshape(dim, dim) @ z
        return vector(p, "scale", dim) * (dz + vector(p, "bend", dim) * (2 * z[0] * dz[0] + p["noise0"] ** 2))

    def diffusion(x, t, p):
        jacobian = jnp.eye(dim) + jnp.outer(2 * vector(p, "bend", dim) * straight(x, p)[0], jnp.eye(dim)[0])
        return vector(p, "scale", dim)[:, None] * jacobian * vector(p, "noise", dim)

    def prior(i):
        def law(x, t, p):
            shift = p[f"bend{i}"] * ((x[0] - p["offset0"]) / p["scale0"]) ** 2 if i else 0
            return Normal(p[f"offset{i}"] + p[f"scale{i}"] * shift, p[f"scale{i}"])

        return law

    ones = np.ones(dim)
    return zk.Model(
        dim,
        parameters=named(offset=ones, scale=ones, bend=ones, noise=ones, F=np.eye(dim), r=1),
        drift=drift,
        diffusion=diffusion,
        prior=[prior(i) for i in range(dim)],
        observations={"y": lambda x, t, p: Normal(straight(x, p)[0], p["r0"])},
    )


def bent(rng, dim):
    gaps, scale, offset = frame(rng, dim)
    turn = rng.normal(size=(dim, dim))
    F = turn - turn.T - np.diag(rng.uniform(0.2, 1.5, dim))
    noise = rng.uniform(0.4, 1, dim) * np.append(rng.random() < 0.5, np.ones(dim - 1))
    bend, r = np.append(0, rng.uniform(-0.5, 0.5, dim - 1) / (dim - 1)), 10 ** rng.uniform(-1, 0)
    z, y = rng.normal(size=dim), outlier(rng, r)
    for k, gap in enumerate(gaps):
        for _ in range(20):
            z = z + F @ z * gap / 20 + noise * rng.normal(size=dim) * np.sqrt(gap / 20)
        y[k] += z[0] + r * rng.normal()
    loglik, m, P = kalman(F, np.diag(noise), np.eye(dim)[0], r**2, np.zeros(dim), np.eye(dim), gaps, y)
    m0, P0 = m[:, :1], P[:, 0, :1]
    variance = P.diagonal(0, 1, 2) + 4 * bend * m0 * P[:, 0] + bend**2 * (2 * P0**2 + 4 * m0**2 * P0)
    truth = loglik, offset + scale * (m + bend * (m0**2 + P0)), scale * np.sqrt(variance)
    model = bent_model(dim).with_parameters(**named(offset=offset, scale=scale, bend=bend, noise=noise, F=F, r=r))
    return Case(model, {"t": np.cumsum(gaps), "y": y}, {2: 1e-3, 3: 0.05}[dim], truth)


SENSORS = (lambda u, r: Normal(u, r), lambda u, r: Poisson(jnp.exp(u) / r**2), lambda u, r: StudentT(5, u, r))


def well(u, a, b):
    return a * u - b * u**3


@cache
def factor_model(i):
    return zk.Model(
        1,
        parameters=dict.fromkeys("absr", 1.0),
        drift=lambda x, t, p: well(x, p["a"], p["b"]),
        diffusion=lambda x, t, p: p["s"],
        prior=Normal(0, 0.7),
        observations={f"y{i}": lambda x, t, p: SENSORS[i](x[0], p["r"])},
    )


@cache
def rotated_model(dim):
    """x = offset + scale · (R u), where the components of u are independent."""

    def axes(p):
        return vector(p, "scale", dim)[:, None] * vector(p, "R", dim**2).reshape(dim, dim)

    def factors(x, p):
        return ((x - vector(p, "offset", dim)) / vector(p, "scale", dim)) @ vector(p, "R", dim**2).reshape(dim, dim)

    ones = np.ones(dim)
    return zk.Model(
        dim,
        parameters=named(offset=ones, scale=ones, a=ones, b=ones, s=ones, r=ones, R=np.eye(dim)),
        drift=lambda x, t, p: axes(p) @ well(factors(x, p), vector(p, "a", dim), vector(p, "b", dim)),
        diffusion=lambda x, t, p: axes(p) * vector(p, "s", dim),
        prior=lambda x, t, p: Normal(vector(p, "offset", dim), 0.7 * vector(p, "scale", dim)),
        observations={f"y{i}": lambda x, t, p, i=i: SENSORS[i](factors(x, p)[i], p[f"r{i}"]) for i in range(dim)},
    )


def rotated(rng, dim):
    gaps, scale, offset = frame(rng, dim)
    a, b, s, r = rng.uniform((-1, 0.2, 0.6, 0.3), (2.5, 2, 1.2, 0.9), (dim, 4)).T
    R, u, path = stats.ortho_group.rvs(dim, random_state=rng), 0.7 * rng.normal(size=dim), []
    for gap in gaps:
        for _ in range(50):
            u = u + well(u, a, b) * gap / 50 + s * rng.normal(size=dim) * np.sqrt(gap / 50)
        path.append(u)
    path = np.transpose(path)
    data = {
        "t": np.cumsum(gaps),
        "y0": path[0] + r[0] * rng.normal(size=ROWS) + outlier(rng, r[0]),
        "y1": rng.poisson(np.exp(path[1]) / r[1] ** 2),
        "y2": path[-1] + r[-1] * rng.standard_t(5, ROWS),
    }
    parts = [
        zk.filter(factor_model(i).with_parameters(a=a[i], b=b[i], s=s[i], r=r[i]), data, tol=1e-8) for i in range(dim)
    ]
    mean, sd = (np.hstack([getattr(part, name) for part in parts]) for name in ("mean", "sd"))
    truth = sum(part.loglik for part in parts), offset + scale * (mean @ R.T), scale * np.sqrt(sd**2 @ R.T**2)
    model = rotated_model(dim).with_parameters(**named(offset=offset, scale=scale, a=a, b=b, s=s, r=r, R=R))
    return Case(model, data, {2: 1e-3, 3: 0.05}[dim], truth)


def case(seed):
    """Half are bent and half rotated; one in five has three states."""
    return (bent, rotated)[seed % 2](np.random.default_rng(seed), 3 if seed % 10 >= 8 else 2)
