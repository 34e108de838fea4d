"""Features of a model that decide how the moving lattice treats it, and whether it can."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.plan import Problem
from zakai.engine.sweep import take
from zakai.laws import Law, MultiNormal, Point, Stationary
from zakai.methods.grid.common import corners_at

SPIKE = 20
"""A mixture's part that is so many times narrower than another could fall between nodes unseen."""


def _blocks(problem: Problem, function: Callable[..., Any]) -> list[Law]:
    """The laws that a function gives, with shapes in place of their arguments."""
    system, row = problem.system, take(problem.table.rows, 0)
    values = system.values(problem.params, row.inputs)
    return list(jax.eval_shape(lambda x: function(x, row.t, values), np.zeros(system.dim)))


def obstacle(problem: Problem) -> str | None:
    """Why the lattice cannot take this model, if it cannot."""
    system, region = problem.system, problem.region
    priors, steps = _blocks(problem, system.prior), _blocks(problem, system.next) if system.next else []
    if any(law.discrete and not isinstance(law, Point) for law in priors + steps):
        return "A state with a discrete law must be the model's only state."
    if not problem.structure.gaussian_steps and any(law.size > 1 and law.shape and _joint(law) for law in steps):
        return "A joint law of several states' next values must be a MultiNormal whose covariance is free of them."
    gaussian = problem.structure.affine_transition and not (region.bounded | region.circles).any()
    on_line = system.dim == 1 and not (system.next or region.circles.any())
    if any(isinstance(law, Stationary) for law in priors) and not (gaussian or on_line):
        return (
            'With several states, prior = "stationary" needs linear dynamics without bounds or periods. Give a law '
            "instead, and set start early enough for the states to settle."
        )
    return None


def _joint(law: Law) -> bool:
    return isinstance(law, MultiNormal) or hasattr(law, "cov")


def troubles_lattice(problem: Problem) -> bool:
    """Whether the laws may have tails too long for a uniform lattice."""
    system = problem.system
    return any(law.heavy for law in _blocks(problem, system.prior) + (_blocks(problem, system.next) if system.next else []))


def spiky(problem: Problem) -> bool:
    """Whether some observation is a mixture with a very narrow part."""
    system, row = problem.system, take(problem.table.rows, 0)

    def ratios(x: Array) -> list[Array]:
        laws = [law(x, row.t, system.values(problem.params, row.inputs)) for _, law in system.observations]
        scales = [jnp.reshape(law.landmarks()[1], (-1, law.size)) for law in laws]
        return [(scale.max(0) / scale.min(0)).max() for scale in scales if len(scale) > 1]

    x = np.clip(np.full(system.dim, 0.7), problem.region.low, problem.region.high)
    return bool(jax.eval_shape(ratios, x)) and any(ratio > SPIKE for ratio in jax.jit(ratios)(x))


def corner_count(problem: Problem, spikes: bool) -> int:
    """How often to cut each line of nodes. In one state, a corner's formula may change sign twice."""
    dim = problem.system.dim
    corners = corners_at(problem.system, problem.params, take(problem.table.rows, 0), spikes)
    count = jax.eval_shape(corners, np.zeros(dim)).size
    return min(2 * count, 8) if dim == 1 else min(count, 2)


def logarithmic(problem: Problem) -> tuple[bool, ...]:
    """The states to take logs of, if that makes all the noise constant: those whose noise is a multiple of x - min."""
    system, rows, low = problem.system, problem.table.rows, np.array(problem.region.low)
    if problem.structure.constant_noise or not problem.structure.affine_noise or np.isinf(low).all():
        return (False,) * system.dim
    floor, sample = np.where(np.isfinite(low), low, 0), np.linspace(0, len(rows.t) - 1, 64).astype(int)

    def terms(t: Array, held: Array) -> tuple[Array, Array]:
        values = system.values(problem.params, held)
        return system.diffusion(floor, t, values), jax.jacfwd(system.diffusion)(floor, t, values)

    constant, slope = jax.device_get(jax.jit(jax.vmap(terms))(rows.t[sample], rows.held[sample]))
    reads = slope.any((0, 2))
    logs = np.diag(reads)
    fits = (reads == np.diag(logs)).all() and not constant[:, logs].any() and np.isfinite(low[logs]).all()
    return tuple((logs & fits & np.isinf(problem.region.high)[logs].all()).tolist())
