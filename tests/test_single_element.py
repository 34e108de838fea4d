"""The single stretched element answers only where it is right, and otherwise gives way to the mesh."""

from unittest.mock import Mock

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import zakai as zk
from zakai.laws import LogNormal, Mixture, Normal, Poisson, StudentT
from zakai.solvers.grid.spectral import single_element

WELL = zk.Model(
    1,
    drift=lambda x, t, p: p.a * x - p.b * x**3,
    diffusion=lambda x, t, p: p.s,
    prior=lambda x, t, p: Normal(p.m, p.w),
    observations={"y": lambda x, t, p: StudentT(p.df, x[0] + p.c * x[0] ** 2, p.r)},
    parameters=dict.fromkeys(("a", "b", "s", "m", "w", "df", "c", "r"), 1.0),
)

GROWTH = zk.Model(
    {"n": zk.State(min=0)},
    drift=lambda x, t, p: p.a * x * (1 - x / p.size),
    diffusion=lambda x, t, p: p.s * x,
    prior=lambda x, t, p: LogNormal(jnp.log(p.size), p.w),
    observations={"y": lambda x, t, p: Poisson(x[0])},
    parameters=dict.fromkeys(("a", "size", "s", "w"), 1.0),
)


class GaveWay(Exception):
    pass


def stretched(result):
    return getattr(result.laws.run.kernel, "collocated", False)


def well(rng):
    sizes = {name: rng.lognormal(mean, 0.6) for name, mean in dict(b=0, s=0, w=0, df=2, r=-0.7).items()}
    model = WELL.with_parameters(a=rng.normal(0, 2), m=rng.normal(), c=rng.choice([0, 1]), **sizes)
    return model, np.sin(np.cumsum(rng.normal(0, 0.5, 40))) + sizes["r"] * rng.standard_t(2, 40)


def growth(rng):
    size = rng.lognormal(3, 1)
    model = GROWTH.with_parameters(a=rng.lognormal(), size=size, s=rng.uniform(0.1, 0.6), w=rng.uniform(0.1, 1))
    return model, rng.poisson(size * np.exp(0.5 * np.sin(np.cumsum(rng.normal(0, 0.5, 40)))))


@pytest.mark.parametrize("cases", [6, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", [well, growth])
def test_it_agrees_with_the_mesh_within_its_own_error(family, cases, monkeypatch):
    answered = 0
    for seed in range(cases):
        model, y = family(rng := np.random.default_rng(seed))
        data, tol = {"t": 0.2 * np.arange(40), "y": y}, rng.choice([1e-2, 1e-4, 1e-6])
        with monkeypatch.context() as patch:
            patch.setattr("zakai.solvers.grid.spectral.solutions.MeshRefinement", Mock(side_effect=GaveWay))
            try:
                found = zk.filter(model, data, tol=tol)
            except GaveWay:
                continue
        with monkeypatch.context() as patch:
            patch.setattr(single_element, "applies", lambda *_: False)
            truth = zk.filter(model, data, tol=1e-7)
        answered += 1
        assert stretched(found) and not stretched(truth)
        assert abs(found.loglik - truth.loglik) <= found.loglik_error + truth.loglik_error, seed
        assert (abs([found.mean - truth.mean, found.sd - truth.sd] / truth.sd) <= tol + 1e-7).all(), seed
    assert answered >= cases / 2


def test_a_spike_that_falls_between_its_nodes_is_not_lost():
    model = zk.Model(
        1,
        next=lambda x, t, p: Mixture(0.99, Normal(0.5 * x[0], 1), 0.01, Normal(0.123, 1e-7)),
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: Normal(x[0], 1)},
    )
    found = zk.filter(model, {"t": [0, 1], "y": [np.nan, 0.4]}, tol=1e-6)
    assert found.loglik == pytest.approx(np.log(0.99 * norm.pdf(0.4, 0, 1.5) + 0.01 * norm.pdf(0.4, 0.123)), abs=1e-6)
