"""The mode at other parameter values as one traced program, for `likelihood` and for gradients.

It begins from a mode that the host has found, and takes whole steps while they lower the cost. Where that does not
converge, the caller sees a large decrement, and the host must search again.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.model.table import Steps
from zakai.numerics.trees import Numbers
from zakai.solvers.laplace.newton import Control, CostToGo, Expansion, Line, Stage, backward, forward
from zakai.transitions.noise_form import NoiseForm

ITERATIONS = 30
"""Including the steps that are halved."""

DIFFERENTIATED = 3
"""Passes from the mode that are differentiated. Each step of Newton's between them makes one more derivative exact."""


class _Search(NamedTuple):
    count: Numbers  # of iterations
    line: Line
    expansion: Expansion
    share: Numbers  # of Newton's step, to try next
    exact: Numbers  # whether to try the exact expansion next


def settled(form: NoiseForm, stages: Steps, line: Line, gain: Numbers, decrement: float) -> tuple[Line, Expansion]:
    """The mode near this line, which was found with this feedback `gain`. It has no derivative."""
    form = lax.stop_gradient(form)
    linear, nothing_later = jax.vmap(form.affine)(stages), CostToGo.zero(form.fk.dim)

    def iterate(now: _Search) -> _Search:
        count, line, expansion, share, exact = now
        control = expansion.control
        _, tried = forward(form, Stage(stages, linear, line), control.step, control.gain, line.start[0], share)
        _, found = backward(form, Stage(stages, linear, tried), nothing_later, exact)
        lower, convex = tried.cost.sum() < line.cost.sum() + decrement, jnp.isfinite(found.decrement.sum())
        line, expansion = jax.tree.map(partial(jnp.where, lower & convex), (tried, found), (line, expansion))
        share = jnp.where(lower, jnp.where(convex, 1, share), share / 2)
        return _Search(count + 1, line, expansion, share, convex | ~lower)

    def unsettled(now: _Search) -> Array:
        return (now.count < ITERATIONS) & (now.expansion.decrement.sum() > decrement)

    line = jax.tree.map(jnp.asarray, line)._replace(cost=jnp.full(len(line.cost), jnp.inf))
    shapes = jax.eval_shape(backward, form, Stage(stages, linear, line), nothing_later, True)[1]
    blank = jax.tree.map(lambda a: jnp.zeros(a.shape), shapes)
    start = blank._replace(control=blank.control._replace(gain=jnp.asarray(gain)), decrement=line.cost)
    end = lax.while_loop(unsettled, iterate, _Search(0, line, start, jnp.ones(()), jnp.bool_(True)))
    return end.line, end.expansion


def log_evidence(form: NoiseForm, stages: Steps, line: Line, gain: Numbers, exact: Numbers = True) -> Array:
    """Laplace's value from each stage to the end of the table, (stages,), with its derivatives in the parameters.

    The line must be the mode. Newton's steps from it go nowhere, but their derivative is that of the mode.
    """
    linear = jax.vmap(form.affine)(stages)

    def iterate(now: tuple[Line, Control], nothing: None) -> tuple[tuple[Line, Control], Array]:
        line, control = now
        _, line = forward(form, Stage(stages, linear, line), control.step, control.gain, line.start[0], 1.0)
        _, found = backward(form, Stage(stages, linear, line), CostToGo.zero(form.fk.dim), exact)
        return (line, Control(found.control.step, found.control.gain, None, None)), -found.cost_to_go.value

    start = jax.tree.map(jnp.asarray, (line, Control(0 * line.u, gain, None, None)))
    return lax.scan(iterate, start, length=DIFFERENTIATED)[1][-1]
