"""Times at which steps must end, so that none passes over a pulse or a switch in a term of the equation."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.model.table import Steps
from zakai.numerics.jaxprs import landmarks
from zakai.spde.problem import Problem
from zakai.spde.space import Grid, Space
from zakai.spde.terms import Term
from zakai.transitions.time_grid import cut_where_rough, landmark_signs


def stops(problem: Problem) -> np.ndarray:
    """The times that were asked for, and those between them that make the terms smooth in t."""
    times, terms = problem.times, tuple(term for term in problem.terms if term.timed)
    if not terms:
        return times
    first, none = np.arange(len(times)) == 0, np.zeros((len(times), 0))
    rows = Steps(times, np.diff(times, prepend=times[0]), first, first, np.ones(len(times), bool), none, none, none)
    return cut_where_rough(*_samplers(terms, problem.space), rows, 1e-3).t


@lru_cache(32)
def _samplers(terms: tuple[Term, ...], space: Space) -> tuple[Callable[..., Array], Callable[..., Array]]:
    """For `cut_where_rough`, of all that the terms compute from t alone. Equal terms share their compiled programs."""

    def signals(t: Array, x: Array) -> Array:
        u = jnp.zeros((len(terms[0].species), *map(len, space.coordinates(space.fine))))
        traced = jax.make_jaxpr(lambda t, u: [term(u, t, Grid(space)) for term in terms])(t, u)

        def evaluate(t: Array, x: Array) -> Any:
            # Arrays over the grid count as state. Otherwise a travelling wave would make a stop for each point.
            constants = [c + x.astype(c.dtype) if c.size >= min(u.shape[1:]) else c for c in traced.consts]
            return jax.core.eval_jaxpr(traced.jaxpr, constants, t, u + x)

        return jnp.append(landmarks(evaluate)(t, x), t)

    def over_times(f: Callable[[Array, Array], Array]) -> Callable[..., Array]:
        return jax.jit(jax.vmap(lambda t, _: f(t, jnp.zeros(()))))

    return over_times(partial(landmark_signs, signals)), over_times(signals)
