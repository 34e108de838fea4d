"""Features of a model that decide how a method treats it, and whether it can."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.problem import Problem
from zakai.errors import ModelError
from zakai.laws import Custom, Mixture, MultiNormal, MultiStudentT
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.trees import take
from zakai.numerics.windows import Window
from zakai.solvers.grid.common import corners_at

SPIKE = 20
"""A mixture's part that is so many times narrower than another could fall between nodes unseen."""


def wants_particles(fk: FeynmanKac, exacting: bool) -> bool:
    """Whether particles serve a model of up to three states better than a grid.

    They take what no grid does. They also win on three states with walls and noise such as sqrt(x), where the lattice
    compiles slowly and converges as the root of its steps; unless the caller is too `exacting` for them.
    """
    crawls = fk.dim == 3 and bool(fk.space.bounded.any()) and not fk.structure.affine_noise
    return fk.law_shapes.mixed or _coupled(fk) or (crawls and not exacting)


def _coupled(fk: FeynmanKac) -> bool:
    """Whether a chain's step is a joint law that the lattice cannot split along its axes."""
    joint = any(isinstance(law, MultiNormal | MultiStudentT | Custom) and law.size > 1 for law in fk.law_shapes.steps)
    return joint and bool(not fk.structure.gaussian_steps or fk.space.bounded.any())


def counts(fk: FeynmanKac) -> bool:
    """Whether the model is a chain of whole numbers. One that is so only in part is refused."""
    if fk.law_shapes.mixed:
        raise ModelError(
            "If a state has a discrete law, the grid needs a Markov chain whose priors and next laws are all "
            "discrete or known values, with every prior stationary or none. Use the method particle."
        )
    return True in fk.law_shapes.discrete


def obstacle(problem: Problem) -> str | None:
    """Why the lattice cannot take this model, if it cannot."""
    system, space, laws = problem.fk.system, problem.fk.space, problem.fk.law_shapes
    if _coupled(problem.fk):
        return (
            "On the grid, a joint law of the next states must be a MultiNormal with a constant covariance, and no "
            "state bounded. Use the method particle."
        )
    gaussian = problem.fk.structure.affine_transition and not (space.bounded | space.periodic).any()
    on_line = system.dim == 1 and not (system.discrete_time or space.periodic.any())
    if True in laws.stationary and not (gaussian or on_line):
        return (
            'With several states, prior = "stationary" needs linear dynamics without bounds or periods. Give a law '
            "instead, and set start early enough for the states to settle."
        )
    return None


def spiky(problem: Problem) -> bool:
    """Whether some observation is a mixture with a very narrow part."""
    x = np.clip(np.full(problem.fk.dim, 0.7), problem.fk.space.low, problem.fk.space.high)
    args = problem.fk.system, problem.params, take(problem.table.rows, 0), x
    return bool(_ratios.eval_shape(*args)) and any(ratio > SPIKE for ratio in jax.device_get(_ratios(*args)))


@compiled(static_argnums=0)
def _ratios(system: System, params: Values, row: Steps, x: Array) -> list[Array]:
    laws = [law(x, row.t, system.values(params, row.inputs)) for _, law in system.observations]
    scales = [jnp.reshape(law.landmarks()[1], (-1, law.size)) for law in laws]
    return [(scale.max(0) / scale.min(0)).max() for scale in scales if len(scale) > 1]


def prior_parts(problem: Problem) -> tuple[Window, ...]:
    """A window for each part of a prior that is a mixture, if one lattice could not resolve them all."""
    mixtures = [law for law in problem.fk.law_shapes.priors if isinstance(law, Mixture)]
    if not 1 < math.prod(len(law.parts) for law in mixtures) <= 8:
        return ()
    windows = jax.device_get(_prior_parts(problem.fk.system, problem.params, take(problem.table.rows, 0)))
    centres, per_width = np.array([w.centre for w in windows]), np.array([np.diag(w.root) for w in windows])
    extent = np.ptp(centres, axis=0) / 4 + 1 / np.min(per_width, 0, where=per_width > 0, initial=np.inf)
    return tuple(windows) if (extent * per_width).max() > SPIKE / 4 else ()


@compiled(static_argnums=0)
def _prior_parts(system: System, params: Values, row: Steps) -> list[Window]:
    nothing = jnp.zeros(system.dim)
    windows, start = [Window(0.0, nothing, jnp.diag(nothing))], 0
    for law in system.prior(nothing, row.start, system.values(params, row.inputs_during)):
        block, parts = slice(start, start := start + law.size), []
        for weight, part in zip(law.weights, law.parts, strict=True) if isinstance(law, Mixture) else ():
            centre, width = (jnp.reshape(marks, (-1, law.size))[0] for marks in part.landmarks())
            height = jnp.maximum(jnp.log(weight), -700) - jnp.log(width).sum()
            parts.append(Window(height, nothing.at[block].set(centre), jnp.diag(nothing.at[block].set(1 / width))))
        windows = [jax.tree.map(jnp.add, window, part) for window in windows for part in parts] or windows
    return windows


def corner_count(problem: Problem, spikes: bool) -> int:
    """How often to cut each line of nodes. In one state, a corner's formula may change sign twice."""
    dim, row = problem.fk.dim, take(problem.table.rows, 0)
    count = _corners.eval_shape(problem.fk.system, spikes, problem.params, row, np.zeros(dim)).size
    return min(2 * count, 8) if dim == 1 else min(count, 2)


@compiled(static_argnums=(0, 1))
def _corners(system: System, spikes: bool, params: Values, row: Steps, x: Array) -> Array:
    return corners_at(system, params, row, spikes)(x)


def logarithmic(problem: Problem) -> tuple[bool, ...]:
    """The states to take logs of, if that makes all the noise constant: those whose noise is a multiple of x - min."""
    system, rows, low = problem.fk.system, problem.table.rows, np.array(problem.fk.space.low)
    if problem.fk.structure.constant_noise or not problem.fk.structure.affine_noise or np.isinf(low).all():
        return (False,) * system.dim
    floor, sample = np.where(np.isfinite(low), low, 0), np.linspace(0, len(rows.t) - 1, 64).astype(int)

    # A term must not count as absent because its parameter happens to be zero: the plan will serve other values.
    params = {name: np.float64(value or 0.0123) for name, value in problem.params.items()}
    constant, slope = jax.device_get(_noise_terms(system, params, floor, rows.t[sample], rows.inputs_during[sample]))
    reads = slope.any((0, 2))
    logs = np.diag(reads)
    fits = (reads == np.diag(logs)).all() and not constant[:, logs].any() and np.isfinite(low[logs]).all()
    return tuple((logs & fits & np.isinf(problem.fk.space.high)[logs].all()).tolist())


@compiled(static_argnums=0)
def _noise_terms(system: System, params: Values, x: Array, times: Array, held: Array) -> tuple[Array, Array]:
    def terms(t: Array, held: Array) -> tuple[Array, Array]:
        values = system.values(params, held)
        return system.diffusion(x, t, values), jax.jacfwd(system.diffusion)(x, t, values)

    return jax.vmap(terms)(times, held)
