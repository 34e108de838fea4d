"""Random models in a few families, and a check of every proven bound on each. The theorems hold for any data."""

from functools import cache

import jax.numpy as jnp
import numpy as np

import zakai as zk
from zakai.io.variants import changed
from zakai.laws import Integrated, Normal, Poisson, StudentT


def family(observation, states=1, **equations):
    return zk.Model(
        states,
        parameters=dict.fromkeys(("k", "c", "s", "r", "start"), 1.0),
        prior=Normal(0.4, 0.7),
        observations={"y": observation},
        **{"diffusion": None if "next" in equations else lambda x, t, p: p.s} | equations,
    )


def normal(x, t, p):
    return Normal(x[0], p.r)


def pull(x, t, p):
    return -p.k * x - p.c * jnp.tanh(x)


FAMILIES = {
    "well": family(normal, drift=lambda x, t, p: p.c * x - p.k * x**3),
    "seasons": family(normal, drift=lambda x, t, p: -(p.k + p.c * jnp.sin(2 * t)) * x),
    "oscillator": family(normal, 2, drift=lambda x, t, p: jnp.array([x[1] - p.k * x[0], -p.c * x[0] + x[1] / 4])),
    "runaway": family(normal, drift=lambda x, t, p: p.c * jnp.tanh(p.k * x) / 2),
    "counts": family(lambda x, t, p: Poisson(jnp.exp(x[0]) / p.r), drift=pull),
    "outliers": family(lambda x, t, p: StudentT(4, x[0], 1 + p.r), drift=pull),
    "record": family(lambda x, t, p: Integrated(x[0], p.r), drift=pull),
    "volatility": family(
        lambda x, t, p: Normal(0, p.r * jnp.exp(x[0] / 2)), next=lambda x, t, p: Normal(p.c / 1.6 * x[0], p.s)
    ),
}


@cache
def known(name):
    return changed(FAMILIES[name], {"prior": "start"})


def case(name, seed):
    """A model, and data that are flat for one seed in three. Flat data are the hardest to learn from."""
    rng, count = np.random.default_rng(seed), 40
    model = FAMILIES[name].with_parameters(
        k=rng.uniform(0.5, 1.5), c=rng.uniform(0.1, 1.5), s=rng.uniform(0.7, 1.3), r=rng.uniform(0.3, 1), start=0.4
    )
    even = name in ("oscillator", "record") or seed % 2
    t = np.cumsum(np.full(count, 0.25) if even else rng.choice([0.125, 0.25, 0.5], count))
    y = (np.sin(t) + rng.normal(size=count) / 2) * (seed % 3 > 0)
    y = {"counts": np.round(np.exp(y) - 0.6), "record": np.cumsum(y) / 4}.get(name, y)
    return model, {"t": t, "y": np.where(even | (rng.random(count) < 0.85), y, np.nan)}


def judge(name, seed):
    """Each proven bound's use: what was measured, less its error, as a share of the bound. NaN if there is none."""
    model, data = case(name, seed)
    found, uses = zk.stability(model, data, tol=1e-3), dict.fromkeys(("rate", "contraction", "gap"), np.nan)
    if found.guaranteed_rate:
        uses["rate"] = (found.sharper_rate or found.guaranteed_rate) / (found.measured_rate + found.measured_error)
    if found.proof.contraction is not None:
        starts = (known(name).with_parameters(**model.values | {"start": start}) for start in (0.4, -0.4))
        near, far = (zk.filter(start, {key: a[:12] for key, a in data.items()}, tol=1e-3) for start in starts)
        apart = abs(near.mean - far.mean) - (near.moment_error + far.moment_error + 1e-9) * near.sd
        uses["contraction"] = (apart[1:, 0] / (0.8 * found.proof.contraction[1:12])).max()
    if model.system.next is None:
        wrong = {"k": 1.3 * model.values["k"]} | ({"s": 1.2 * model.values["s"]} if seed % 4 == 3 else {})
        accounts = zk.stability(model, {key: a[:4] for key, a in data.items()}, wrong=wrong, tol=1e-3).wrong.accounts
        growth = accounts.supplied - accounts.dissipated if name == "record" else accounts.after - accounts.before
        uses["gap"] = np.nanmax((growth - accounts.error)[1:] / accounts.bound[1:])
    return uses
