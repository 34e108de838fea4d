"""What can be known of a model's laws, row by row, without knowing the state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var

from zakai.laws import Law
from zakai.model.cache import cached, compiled
from zakai.model.system import System
from zakai.model.terms import Values
from zakai.numerics.precision import traced

CHUNK = 4096
"""Rows in one call of the compiled function, so that a table of any length needs the same program."""


class Known(NamedTuple):
    """A law whose arguments are NumPy arrays, with rows along the first axis and at least one axis more."""

    law: Law  # an argument that depends on the state is NaN; one that is the same in every row has a single row
    hidden: Law  # in place of each argument, whether it depends on the state
    size: int
    varies: bool  # whether some argument differs by row


def known(system: System, function: Any, params: Values, t: np.ndarray, inputs: np.ndarray) -> list[Known]:
    """The law or laws that `function(x, t, values)` gives, at each of the times and inputs."""
    leaves, tree, sizes, pending, hidden = _traced(system, function, tuple(params.items()))
    wanted = tuple(i for i in pending if i not in hidden)
    arrays = [np.full((1, *np.shape(leaf)), leaf) for leaf in leaves]
    if wanted:
        index = np.arange(len(t) + -len(t) % CHUNK).clip(max=len(t) - 1).reshape(-1, CHUNK)
        chunks = [_evaluate(system, function, wanted, params, t[rows], inputs[rows]) for rows in index]
        for i, *parts in zip(wanted, *chunks, strict=True):
            array = np.concatenate(parts)[: len(t)]
            arrays[i] = array[:1] if (array == array[0]).all() else array
    filled = jax.tree.unflatten(tree, [array if array.ndim > 1 else array[:, None] for array in arrays])
    marked = jax.tree.unflatten(tree, [i in hidden for i in range(len(leaves))])
    return [
        Known(law, marks, size, any(len(leaf) > 1 for leaf in jax.tree.leaves(law)))
        for law, marks, size in zip(filled, marked, sizes, strict=True)
    ]


@cached
def _traced(system: System, function: Any, params: tuple[tuple[str, Any], ...]) -> tuple[Any, ...]:
    """The laws' arguments, tree and sizes; which arguments are not yet numbers, and which read the state."""
    laws: list[Law] = []

    def trace(x: Any, t: Any, inputs: Any) -> list[Any]:
        result = function(x, t, system.values(dict(params), inputs))
        laws.extend(result if isinstance(result, tuple) else [result])
        return [leaf for leaf in jax.tree.leaves(laws) if traced(leaf)]

    # With concrete parameters, formulas work out in NumPy all that they can: most models compile nothing here.
    jaxpr = jax.make_jaxpr(trace)(np.zeros(system.dim), np.zeros(()), np.zeros(len(system.inputs))).jaxpr
    leaves, tree = jax.tree.flatten(laws)
    pending = [i for i, leaf in enumerate(leaves) if traced(leaf)]
    hidden = {i for i, reads in zip(pending, _reads_first_input(jaxpr), strict=True) if reads}
    numbers = [np.full(np.shape(leaf), np.nan) if traced(leaf) else leaf for leaf in leaves]
    return numbers, tree, [law.size for law in laws], pending, hidden


@compiled(static_argnums=(0, 1, 2))
def _evaluate(system: System, function: Any, wanted: tuple[int, ...], params: Values, t: Any, inputs: Any) -> list[Any]:
    def row(t: Any, inputs: Any) -> list[Any]:
        leaves = jax.tree.leaves(function(jnp.zeros(system.dim), t, system.values(params, inputs)))
        return [leaves[i] for i in wanted]

    return jax.vmap(row)(t, inputs)


def _reads_first_input(jaxpr: Jaxpr) -> list[bool]:
    """For each output, whether it may depend on the first input."""
    reached = {jaxpr.invars[0]}
    for equation in jaxpr.eqns:
        if any(isinstance(var, Var) and var in reached for var in equation.invars):
            reached.update(equation.outvars)
    return [isinstance(var, Var) and var in reached for var in jaxpr.outvars]
