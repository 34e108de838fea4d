"""Features of a model that decide how a method treats it, and whether it can."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.plan import Problem
from zakai.engine.sweep import take
from zakai.errors import ModelError
from zakai.laws import Custom, Law, MultiNormal, MultiStudentT, Point, Stationary
from zakai.methods.grid.common import corners_at
from zakai.methods.sampler import Sampler

SPIKE = 20
"""A mixture's part that is so many times narrower than another could fall between nodes unseen."""


def _shapes(problem: Problem, function: Any) -> list[Law]:
    """The law or laws that one of the model's functions gives, with shapes in place of their arguments."""
    system, row = problem.system, take(problem.table.rows, 0)
    found = function and jax.eval_shape(
        function, np.zeros(system.dim), row.t, system.values(problem.params, row.inputs)
    )
    return [found] if isinstance(found, Law) else list(found or ())


def _laws(problem: Problem) -> tuple[list[Law], list[Law]]:
    """The priors, and a chain's next laws."""
    return _shapes(problem, problem.system.prior), _shapes(problem, problem.system.next)


def counts(problem: Problem) -> bool:
    """Whether the model is a chain of whole numbers. One that is so only in part is refused."""
    priors, steps = _laws(problem)
    kinds = {law.discrete for law in priors + steps if not isinstance(law, Point | Stationary)}
    settles = {isinstance(law, Stationary) for law in priors}
    if True in kinds and (len(kinds) > 1 or not steps or len(settles) > 1):
        raise ModelError(
            "If a state has a discrete law, the model must be a Markov chain whose priors and next laws are all "
            "discrete or known values, with every prior stationary or none."
        )
    return True in kinds


def obstacle(problem: Problem) -> str | None:
    """Why the lattice cannot take this model, if it cannot."""
    system, region, (priors, steps) = problem.system, problem.region, _laws(problem)
    pointwise = not problem.structure.gaussian_steps or region.bounded.any()
    if pointwise and any(isinstance(law, MultiNormal | MultiStudentT | Custom) and law.size > 1 for law in steps):
        return "A joint law of the next states must be a MultiNormal with a constant covariance, and no state bounded."
    gaussian = problem.structure.affine_transition and not (region.bounded | region.circles).any()
    on_line = system.dim == 1 and not (system.next or region.circles.any())
    if any(isinstance(law, Stationary) for law in priors) and not (gaussian or on_line):
        return (
            'With several states, prior = "stationary" needs linear dynamics without bounds or periods. Give a law '
            "instead, and set start early enough for the states to settle."
        )
    return None


def heavy(problem: Problem) -> bool:
    """Whether the state's laws may have tails too long for a uniform lattice."""
    return any(law.heavy for laws in _laws(problem) for law in laws)


def heavy_observations(problem: Problem) -> bool:
    return any(law.heavy for _, function in problem.system.observations for law in _shapes(problem, function))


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

    # A term must not count as absent because its parameter happens to be zero: the plan will serve other values.
    params = {name: value or 0.0123 for name, value in problem.params.items()}

    def terms(t: Array, held: Array) -> tuple[Array, Array]:
        values = system.values(params, held)
        x = jnp.asarray(floor)
        return system.diffusion(x, t, values), jax.jacfwd(system.diffusion)(x, t, values)

    constant, slope = jax.device_get(jax.jit(jax.vmap(terms))(rows.t[sample], rows.held[sample]))
    reads = slope.any((0, 2))
    logs = np.diag(reads)
    fits = (reads == np.diag(logs)).all() and not constant[:, logs].any() and np.isfinite(low[logs]).all()
    return tuple((logs & fits & np.isinf(problem.region.high)[logs].all()).tolist())


def require_drawable(problem: Problem) -> None:
    """Refuse a stationary prior that `Sampler` cannot draw from."""
    settles = Sampler(problem.system, problem.structure, problem.region).settles
    if not settles and any(isinstance(law, Stationary) for law in _shapes(problem, problem.system.prior)):
        raise ModelError(
            "This method knows the stationary law only of linear dynamics without bounds, or of an SDE in one state on "
            "a line. Give a prior, and a [data] start early enough for the model to forget it."
        )
