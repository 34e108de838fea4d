"""One iteration of Newton's method for the mode of a path, in time linear in its stages (Pantoja, 1988).

The mode minimises the cost Σ |u|²/2 - Σ log g(x) over the noises u of `NoiseForm`. `backward` expands the cost-to-go
V(x) to second order, from the last stage to the first. That gives the best u as a linear function of the state, and
`forward` follows it. exp(-V) is the likelihood of the later rows, and at the prior it is Laplace's value of the whole.

Everything here is traced. There are d states and m noises, and each function takes stages along a first axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.model.table import Steps
from zakai.numerics.matrices import cholesky_and_inverse, modified_cholesky
from zakai.numerics.trees import Numbers, PyTree, take
from zakai.numerics.xla import small_matmul
from zakai.transitions.noise_form import Affine, NoiseForm


class Line(NamedTuple):
    """Where a path goes in a stage."""

    start: Numbers  # (d,)
    u: Numbers  # (m,)
    end: Numbers  # (d,) before any `after_row`
    after: Numbers  # (d,) the next stage's start
    cost: Numbers


class CostToGo(NamedTuple):
    """V = value + slope · δ + δ · curvature δ / 2, where δ is the state less a stage's `Line.start`."""

    value: Numbers
    slope: Numbers  # (d,)
    curvature: Numbers  # (d, d)

    @classmethod
    def zero(cls, dim: int) -> "CostToGo":
        """After the last row."""
        return cls(np.zeros(()), np.zeros(dim), np.zeros((dim, dim)))


class Control(NamedTuple):
    """Given δ and the later rows, a stage's noise is about `Line.u` + step + gain δ + root z, for z ~ N(0, I)."""

    step: Numbers  # (m,)
    gain: Numbers  # (m, d)
    root: Numbers  # (m, m) upper triangular
    inverse_root: Numbers


class Expansion(NamedTuple):
    """What `backward` finds for a stage."""

    cost_to_go: CostToGo  # from its start
    control: Control
    decrement: Numbers  # by which its step would lower the cost
    slope: Numbers  # (d, d + m) of `Line.end` in the start and in u
    jump: Numbers  # (d, d) the slope of `after_row`, or None if the model has none


class Stage(NamedTuple):
    """What is given of a stage. One that is not `active` only pads, and changes nothing."""

    step: Steps
    linear: Affine | None
    line: Line
    active: Numbers = None


def forward(form: NoiseForm, stages: Stage, steps: Array, gains: Array, x: Array, share: Numbers) -> tuple[Array, Line]:
    """Follow the controls from x, with this share of their steps. Returns the last state and the new lines."""

    def one(x: Array, inputs: tuple[Stage, Array, Array]) -> tuple[Array, Line]:
        (step, linear, line, _), own_step, gain = inputs
        x = jnp.where(step.starts_series, 0, x)  # so that a series that fails spoils no other
        u = line.u + share * own_step + small_matmul(gain, form.fk.space.wrap(x - line.start))
        end, log_ratio, _ = form.draw(step, linear, x, u)
        cost = (u * u).sum() / 2 - log_ratio - form.log_potential(step, end)
        after = form.after_row(step, end)
        return after, Line(x, u, end, after, cost)

    return _scan(one, x, (stages, steps, gains), stages.active)


def backward(form: NoiseForm, stages: Stage, later: CostToGo, exact: Numbers) -> tuple[CostToGo, Expansion]:
    """Expand the cost about the lines, given what it is after the last. NaN shows that it is not convex in the noise.

    Unless `exact`, the curvature of the dynamics is left out and that of each row is made positive, as in Gauss and
    Newton's method. If `exact` is None rather than False, the program does not work that curvature out at all.
    """
    d = form.fk.dim

    def one(later: CostToGo, stage: Stage) -> tuple[CostToGo, Expansion]:
        step, linear, line, _ = stage

        def at_end(y: Array) -> tuple[Array, Array]:
            after = form.after_row(step, y)
            return (later.slope * after).sum() - form.log_potential(step, y), after

        h, H, jump = _second_order(at_end, line.end)
        carried = _sandwich(jump, later.curvature) if form.fk.has_after_row else later.curvature
        positive = modified_cholesky(lax.stop_gradient(H)).cov
        W = carried + (positive if exact is None else jnp.where(exact, H, positive))

        def at_start(z: Array) -> tuple[Array, Array]:
            end, log_ratio, _ = form.draw(step, linear, z[:d], z[d:])
            return (h * end).sum() - log_ratio, end

        z = jnp.concatenate([line.start, line.u])
        if exact is None:
            q, F = jax.jacfwd(at_start)(z)
            Q = _sandwich(F, W)
        else:
            q, bend, F = _second_order(at_start, z)
            Q = _sandwich(F, W) + jnp.where(exact, bend, 0)

        L, root = cholesky_and_inverse(jnp.eye(len(line.u)) + Q[d:, d:])
        a, b = small_matmul(root.T, q[d:] + line.u), small_matmul(root.T, Q[d:, :d])
        decrement = (a * a).sum() / 2
        curvature = Q[:d, :d] - small_matmul(b.T, b)
        value = later.value + line.cost - decrement + jnp.log(jnp.diag(L)).sum()
        cost_to_go = CostToGo(value, q[:d] - small_matmul(b.T, a), (curvature + curvature.T) / 2)
        control = Control(-small_matmul(root, a), -small_matmul(root, b), root, L)
        return cost_to_go, Expansion(cost_to_go, control, decrement, F, jump if form.fk.has_after_row else None)

    return _scan(one, later, stages, stages.active, reverse=True)


def _second_order(function: PyTree, z: Array) -> tuple[Array, Array, Array]:
    """For a function that gives a number and a vector: the number's gradient and Hessian, and the vector's slope."""

    def first_order(z: Array) -> tuple[tuple[Array, Array], Array]:
        gradient, vector = jax.grad(function, has_aux=True)(z)
        return (gradient, vector), gradient

    (hessian, slope), gradient = jax.jacfwd(first_order, has_aux=True)(z)
    return gradient, hessian, slope


def _sandwich(F: Array, W: Array) -> Array:
    return small_matmul(F.T, small_matmul(W, F))


def _scan(one: PyTree, carry: PyTree, inputs: PyTree, active: Numbers, reverse: bool = False) -> tuple[PyTree, PyTree]:
    """`lax.scan`, which skips the stages that are not active."""
    if active is None:
        return lax.scan(one, carry, inputs, reverse=reverse)
    one = jax.jit(one)  # so that it is traced once for its shapes and its values
    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), one.eval_shape(carry, take(inputs, 0))[1])

    def some(carry: PyTree, both: tuple[PyTree, Array]) -> tuple[PyTree, PyTree]:
        return lax.cond(both[1], one, lambda same, _: (same, blank), carry, both[0])

    return lax.scan(some, carry, (inputs, active), reverse=reverse)
