"""Which readings are angles, and with what period.

A reading is an angle if its law's centre moves by a fixed amount when an `atan2` of the state, or a state on a circle,
goes once round. That amount, or the largest of several, is its period, and its law is wrapped. It is found by following
a turn through the traced formula's linear steps. It is lost in any other, such as a cosine or a product of two states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from zakai.laws import Law, Mixture, Uniform
from zakai.laws.wrapped import WRAPPABLE, Wrapped
from zakai.model.frozen import Frozen, Function
from zakai.model.system import Observation, System
from zakai.model.terms import Values
from zakai.numerics.jaxprs import CONSTANT, MOVES, bodies, degree
from zakai.numerics.rewriting import bind, equations, run

_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum"}
_PICKS = {"gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add", "select_n", "pad"}
_LINEAR = {*_SUMS, *_PICKS, *MOVES, "copy", "convert_element_type"}
_PRODUCTS = {"mul", "div", "dot_general"}


@dataclass(frozen=True, eq=False)
class Angular:
    """An observation's law, wrapped. `period` is an array, or a function that gives one if it is not constant."""

    law: Function
    period: Any

    def __call__(self, x: Array, t: Array, values: Values) -> Law:
        period = self.period(x, t, values) if callable(self.period) else self.period
        return _wrapped(self.law(x, t, values), period)


def with_angles(system: System, params: Values) -> System:
    """The system with the laws of its angular readings wrapped."""
    circles, values = np.isfinite(system.limits(params)[2]), system.values(params, np.zeros(len(system.inputs)))
    laws = [law for _, law in system.observations]
    trace = jax.make_jaxpr(lambda *args: [law(*args) for law in laws])(np.zeros(system.dim), 0.0, values)
    if not circles.any() and not any(eqn.primitive.name == "atan2" for eqn in equations(trace)):
        return system
    names, dim, limits = (*params, *system.inputs), system.dim, system.limits

    def turns(values: Values) -> Any:
        """A line for each circle: how far the states move in one turn of it."""
        return np.eye(dim)[circles] * jnp.where(circles, limits(values)[2], 0) if circles.any() else jnp.zeros((0, dim))

    def moves(law: Function, given: tuple[Array, Values]) -> Array:
        return _moves(lambda x, given: _centres(law(x, *given)), turns(given[1]), given)

    def period(law: Function, _: Any, t: Any, values: Values) -> Array:
        return abs(moves(law, (t, {name: values[name] for name in names}))).max((0, 1), initial=0)

    given = np.zeros(()), dict.fromkeys(names, np.zeros(()))
    degrees = [degree(partial(moves, law), given) for law in laws]
    constant = {i: law for i, law in enumerate(laws) if degrees[i] == CONSTANT}
    found = jax.device_get(jax.jit(lambda: {i: period(law, None, *given) for i, law in constant.items()})())
    for i, law in enumerate(laws):
        if degrees[i] > CONSTANT:
            laws[i] = Angular(law, Frozen(partial(period, law), dim, names))
        elif i in found and found[i].any():
            laws[i] = Angular(law, found[i])
    return replace(system, observations=tuple(map(Observation, (columns for columns, _ in system.observations), laws)))


def _wrapped(law: Any, period: Any) -> Law:
    if isinstance(law, Mixture):
        return law.replaced(parts=tuple(_wrapped(part, period) for part in law.parts))
    return Wrapped(law, period.reshape(law.shape)) if isinstance(law, WRAPPABLE) else law


def _centres(law: Any) -> Array:
    """Parts × columns, for each part of the law that can be wrapped. A uniform law's is its lower end."""
    if isinstance(law, Mixture):
        return jnp.concatenate([_centres(part) for part in law.parts])
    if not isinstance(law, WRAPPABLE):
        return jnp.zeros((0, law.size))
    return jnp.broadcast_to(law.low if isinstance(law, Uniform) else law.loc, (1, law.size))


class _Moving(NamedTuple):
    """A value that depends on the state, known only by how far it moves in each turn, along the first axis."""

    moves: Any


def _moves(f: Callable[[Array, Any], Array], turns: Array, given: Any) -> Array:
    """How far f(x, given) moves in each of the state's `turns`, and then in a turn of each of its atan2s."""
    program = jax.make_jaxpr(f)(turns.sum(0), given)
    angles: list[Any] = [eqn.outvars[0].aval for eqn in equations(program) if eqn.primitive.name == "atan2"]
    count, used = len(turns) + sum(angle.size for angle in angles), len(turns)

    def step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        nonlocal used
        name, moving = eqn.primitive.name, [isinstance(a, _Moving) for a in operands]
        shapes: list[Any] = [var.aval for var in eqn.outvars]
        if not any(moving):
            return bind(eqn, operands)
        if name != "cond" and bodies(eqn):
            return run(bodies(eqn)[0], operands, step)
        found: list[Any] = [jnp.zeros((count, *shape.shape)) for shape in shapes]
        if name == "atan2":
            found = [2 * np.pi * np.eye(count, shapes[0].size, -used).reshape(found[0].shape)]
            used += shapes[0].size
        elif name == "rem" and not moving[1]:
            found = list(_linearly(eqn.replace(primitive=lax.add_p), operands, product=False) or found)
        elif name == "select_n" and moving[0]:
            cases = [a.moves if isinstance(a, _Moving) else found[0] for a in operands[1:]]
            found = [reduce(lambda a, b: jnp.where(a.sum(0) == b.sum(0), a, 0), cases)]
        elif name in _LINEAR or name in _PRODUCTS and sum(moving) == 1 and (name != "div" or moving[0]):
            found = list(_linearly(eqn, operands, product=name in _PRODUCTS) or found)
        return [_Moving(moves) for moves in found]

    start = _Moving(jnp.concatenate([turns, jnp.zeros((count - len(turns), turns.shape[1]))]))
    (result,) = run(program, [start, *jax.tree.leaves(given)], step)
    return result.moves if isinstance(result, _Moving) else jnp.zeros((count, *np.shape(result)))


def _real(var: Any) -> bool:
    return bool(var.aval.dtype == float)


def _linearly(eqn: JaxprEqn, operands: list[Any], product: bool) -> Sequence[Array] | None:
    """The moves of a linear step's results, to which a constant term adds nothing. None if an index moves."""
    moving = [isinstance(a, _Moving) for a in operands]
    real = list(map(_real, eqn.invars))
    if not _real(eqn.outvars[0]) or not all(compress(real, moving)):
        return None
    args = [
        a.moves if moves else np.zeros(np.shape(a)) if is_real and not product else a
        for a, moves, is_real in zip(operands, moving, real, strict=True)
    ]
    return jax.vmap(lambda *args: bind(eqn, list(args)), [0 if moves else None for moves in moving])(*args)
