"""Features of a model that decide how the grids treat it, and whether they can."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.problem import Problem
from zakai.errors import ModelError
from zakai.laws import Custom, Law, Mixture, MultiNormal, MultiStudentT
from zakai.model.breakpoints import breakpoints_at
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.trees import take
from zakai.numerics.windows import Window

NARROW = 20
"""A mixture's component that is so many times narrower than another could fall between nodes unseen."""

MOST_PRIOR_PARTS = 8
"""The most components of a prior that get a lattice each, since each costs a whole filter."""


def wants_particles(fk: FeynmanKac, exacting: bool) -> bool:
    """Whether particles serve a model of up to three states better than a grid.

    They take what no grid does. They also win on three states with boundaries and noise such as sqrt(x), where the
    lattice compiles slowly and converges as the root of its steps; unless the caller is too `exacting` for them.
    """
    converges_slowly = fk.dim == 3 and bool(fk.space.bounded.any()) and not fk.structure.affine_noise
    return fk.law_shapes.mixed or _coupled(fk) or (converges_slowly and not exacting)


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


def lattice_refusal(fk: FeynmanKac) -> str | None:
    """Why the lattice cannot take this model, if it cannot."""
    if _coupled(fk):
        return (
            "On the grid, a joint law of the next states must be a MultiNormal with a constant covariance, and no "
            "state bounded. Use the method particle."
        )
    gaussian = fk.structure.affine_transition and not (fk.space.bounded | fk.space.periodic).any()
    on_line = fk.dim == 1 and not (fk.discrete_time or fk.space.periodic.any())
    if True in fk.law_shapes.stationary and not (gaussian or on_line):
        return (
            'With several states, prior = "stationary" needs linear dynamics without bounds or periods. Give a law '
            "instead, and set start early enough for the states to settle."
        )
    return None


def has_narrow_components(problem: Problem) -> bool:
    """Whether some observation is a mixture with a very narrow component."""
    fk = problem.fk
    x = np.clip(np.full(fk.dim, 0.7), fk.space.low, fk.space.high)
    args = fk, take(problem.table.rows, 0), x
    has_mixture = bool(_ratios.eval_shape(*args))
    return has_mixture and any(ratio > NARROW for ratio in jax.device_get(_ratios(*args)))


@compiled()
def _ratios(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    """For each observation that is a mixture, the widest component's scale over the narrowest's."""
    scales = [jnp.reshape(law.landmarks()[1], (-1, law.size)) for law in fk.observation_laws(step, x)]
    return [(scale.max(0) / scale.min(0)).max() for scale in scales if len(scale) > 1]


def prior_parts(problem: Problem) -> tuple[Window, ...]:
    """A window for each component of a prior that is a mixture, if one lattice could not resolve them all."""
    mixtures = [law for law in problem.fk.law_shapes.priors if isinstance(law, Mixture)]
    if not 1 < math.prod(len(law.parts) for law in mixtures) <= MOST_PRIOR_PARTS:
        return ()
    windows = jax.device_get(_prior_parts(problem.fk, take(problem.table.rows, 0)))
    centres = np.array([window.centre for window in windows])
    per_width = np.array([np.diag(window.root) for window in windows])
    extent = np.ptp(centres, axis=0) / 4 + 1 / np.min(per_width, 0, where=per_width > 0, initial=np.inf)
    return tuple(windows) if (extent * per_width).max() > NARROW / 4 else ()


@compiled()
def _prior_parts(fk: FeynmanKac, step: Steps) -> list[Window]:
    """One for each way to choose a component of every mixture."""
    zeros = jnp.zeros(fk.dim)

    def window_of(weight: Array, part: Law, block: slice) -> Window:
        centre, width = (jnp.reshape(marks, (-1, block.stop - block.start))[0] for marks in part.landmarks())
        height = jnp.maximum(jnp.log(weight), -700) - jnp.log(width).sum()
        return Window(height, zeros.at[block].set(centre), jnp.diag(zeros.at[block].set(1 / width)))

    windows, start = [Window(0.0, zeros, jnp.diag(zeros))], 0
    for law in fk.initial(step, zeros):
        block = slice(start, start + law.size)
        start = block.stop
        if isinstance(law, Mixture):
            parts = [window_of(weight, part, block) for weight, part in zip(law.weights, law.parts, strict=True)]
            windows = [jax.tree.map(jnp.add, window, part) for window in windows for part in parts]
    return windows


def breakpoint_count(problem: Problem, narrow_components: bool) -> int:
    """How often to cut each line of nodes. In one state, a breakpoint's formula may change sign twice."""
    fk = problem.fk
    count = _breakpoints.eval_shape(fk, narrow_components, take(problem.table.rows, 0), np.zeros(fk.dim)).size
    return min(2 * count, 8) if fk.dim == 1 else min(count, 2)


@compiled(static_argnums=1)
def _breakpoints(fk: FeynmanKac, narrow_components: bool, step: Steps, x: Array) -> Array:
    return breakpoints_at(fk, step, narrow_components)(x)


def logarithmic(problem: Problem) -> tuple[bool, ...]:
    """The states to take logs of, if that makes all the noise constant: those whose noise is a multiple of x - min."""
    fk, rows = problem.fk, problem.table.rows
    low, none = np.array(fk.space.low), (False,) * fk.dim
    if fk.structure.constant_noise or not fk.structure.affine_noise or np.isinf(low).all():
        return none

    # A term must not count as absent because its parameter happens to be zero: the plan will serve other values.
    generic = fk.with_params({name: np.float64(value or 0.0123) for name, value in fk.params.items()})
    floor = np.where(np.isfinite(low), low, 0)
    sample = np.linspace(0, len(rows.t) - 1, 64).astype(int)
    at_floor, slope = jax.device_get(_noise_terms(generic, floor, rows.t[sample], rows.inputs_during[sample]))

    reads = slope.any((0, 2))  # whether the noise of state i depends on state j
    logs = np.diag(reads)
    proportional = (reads == np.diag(logs)).all() and not at_floor[:, logs].any()
    on_half_lines = np.isfinite(low[logs]).all() and np.isinf(fk.space.high)[logs].all()
    return tuple(logs.tolist()) if proportional and on_half_lines else none


@compiled()
def _noise_terms(fk: FeynmanKac, x: Array, times: Array, inputs: Array) -> tuple[Array, Array]:
    def terms(t: Array, inputs: Array) -> tuple[Array, Array]:
        C = fk.transition(Steps.at(t, inputs)).C
        return C(x, t), jax.jacfwd(C)(x, t)

    return jax.vmap(terms)(times, inputs)
