"""What a traced function reveals about itself: its degree in an argument, and the places where it may not be smooth.

Each element of each intermediate gets a degree in ZERO < CONSTANT < AFFINE < UNKNOWN, by the rules of polynomial
arithmetic. No value is looked at except literal zeros, so a claim holds for all arguments; a primitive that is not
listed here gives UNKNOWN.

The names of primitives and their parameters may change with any release of JAX: tests/test_jaxprs.py holds each rule.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

ZERO, CONSTANT, AFFINE, UNKNOWN = -1, 0, 1, 2

_CALLS = {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2"}
_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}
_KINKED = {"relu", "relu6"}  # the functions of `jax.nn` that have a derivative rule of their own and are not smooth
_SUMS = {"add", "add_any", "sub", "neg", "copy"}
_LINEAR = {"reduce_sum", "cumsum", "pad"}
# Linear in so many leading operands; the others are indices.
_INDEXED = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
_SCATTERS = {"scatter", "scatter-add"}
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda a, shape, broadcast_dimensions, **_: np.expand_dims(
        a, [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    ),
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "reshape": lambda a, new_sizes, dimensions, **_: (a.transpose(dimensions) if dimensions else a).reshape(new_sizes),
    "rev": lambda a, dimensions, **_: np.flip(a, dimensions),
    "slice": lambda a, start_indices, limit_indices, strides, **_: a[
        tuple(map(slice, start_indices, limit_indices, strides or (1,) * a.ndim))
    ],
    "split": lambda a, sizes, axis, **_: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions, **_: a.squeeze(dimensions),
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "tile": lambda a, reps, **_: np.tile(a, reps),
    "transpose": lambda a, permutation, **_: a.transpose(permutation),
    "unstack": lambda a, axis, **_: list(np.moveaxis(a, axis, 0)),
}

# For each primitive that is not smooth, the functions of its operands that change sign at the trouble.
_SWITCHES: dict[str, Callable[..., list[Array]]] = {
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne", "min", "max"), lambda a, b: [a - b]),
    **dict.fromkeys(("abs", "sign", "atan2", "bitcast_convert_type"), lambda a, *_: [a]),
    **dict.fromkeys(("floor", "ceil"), lambda a: [jnp.sin(jnp.pi * a)]),
    "round": lambda a: [jnp.cos(jnp.pi * a)],
    "rem": lambda a, b: [jnp.sin(jnp.pi * a / b)],
    "clamp": lambda low, a, high: [a - low, a - high],
}
MOST_PAIRS = 256
"""A search among more knots or entries than this is not looked into: finding each root would cost their square."""

Degrees = list[np.ndarray]
Pick = Callable[[JaxprEqn], tuple[Sequence[Any], Callable[..., list[Array]]] | None]
"""Given an equation: some of its variables and the quantities to make of them, or None."""


def degrees(f: Callable[..., Any], x: Any, *rest: Any) -> Any:
    """The degree in x of each element of f(x, *rest), as integer arrays in the shape of the result."""
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(x, *rest)
    return jax.tree.unflatten(jax.tree.structure(shapes), _outputs(closed, _marks((x, *rest), 0)))


def degree(f: Callable[..., Any], x: Any, *rest: Any) -> int:
    """The highest of `degrees`."""
    return _highest(jax.tree.leaves(degrees(f, x, *rest)))


def switches(f: Callable[..., Any]) -> Callable[..., Array]:
    """From f(x, *rest), a function of the same arguments whose zero crossings in x are where f may jump or kink.

    It returns a vector, possibly empty, and can be traced and differentiated.
    """
    return lambda *args: _collect(f, args, (0,), _switch, lambda x: x > CONSTANT)


def jumps(f: Callable[..., Any]) -> Callable[..., Array]:
    """From f(x, p, *rest), those of its switches in x that p moves and at which f may jump, not just kink."""

    def pick(eqn: JaxprEqn) -> Any:
        return None if eqn.primitive.name in ("min", "max", "abs", "clamp", "atan2") else _switch(eqn)

    return lambda *args: _collect(f, args, (0, 1), pick, lambda x, p: (x > CONSTANT) & (p > CONSTANT))


def landmarks(f: Callable[..., Any]) -> Callable[..., Array]:
    """From f(t, x, *rest), the vector of its switches and intermediates that depend on t and not on x.

    A feature of f in t, however narrow, is built from them, and so lies near one of their roots or extrema.
    """

    def pick(eqn: JaxprEqn) -> Any:
        return _switch(eqn) or _result(eqn)

    return lambda *args: _collect(f, args, (0, 1), pick, lambda t, x: (t > CONSTANT) & (x <= CONSTANT))


def delays(f: Callable[..., Any]) -> Callable[..., Array]:
    """From f(t, x, p, *rest), the landmarks that p moves and whose roots matter: switches, and sums such as t - T."""

    def sums(eqn: JaxprEqn) -> Any:
        return _result(eqn) if eqn.primitive.name in ("add", "sub") else None

    def found(args: tuple, pick: Pick, highest: int) -> Array:
        return _collect(
            f, args, (0, 1, 2), pick, lambda t, x, p: (t > CONSTANT) & (t <= highest) & (x <= CONSTANT) & (p > CONSTANT)
        )

    return lambda *args: jnp.append(found(args, sums, AFFINE), found(args, _switch, UNKNOWN))


def _switch(eqn: JaxprEqn) -> Any:
    name, operands = eqn.primitive.name, eqn.invars
    if not operands or not _floating(operands[0]) or (len(operands) == 2 and operands[0] is operands[1]):
        return None
    if name == "convert_element_type" and jnp.issubdtype(eqn.params["new_dtype"], jnp.integer):
        name = "floor"
    if _pairs(eqn):
        name = "lt"
    return (operands, _SWITCHES[name]) if name in _SWITCHES else None


def _pairs(eqn: JaxprEqn) -> Callable[..., list[Any]] | None:
    """For a search, as in `jnp.interp` and `jnp.argmax`: from its operands, the two sides of each comparison."""
    shapes: list[Any] = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    if eqn.params.get("name") == "searchsorted" and len(shapes) == 2 and math.prod(sum(shapes, ())) <= MOST_PAIRS:
        return lambda knots, a: [np.ones(1, int) * a if np.ndim(a) == 0 else a[..., None], knots]
    if eqn.primitive.name in ("argmax", "argmin") and len(shapes[0]) == 1 and shapes[0][0] ** 2 <= 2 * MOST_PAIRS:
        return lambda a: [a[side] for side in np.triu_indices(len(a), 1)]
    return None


def _result(eqn: JaxprEqn) -> Any:
    if eqn.primitive.multiple_results or eqn.primitive.name in MOVES or not _floating(eqn.outvars[0]):
        return None
    return eqn.outvars, lambda a: [a]


def _collect(f: Callable[..., Any], args: tuple, marked: Sequence[int], pick: Pick, keep: Callable[..., Any]) -> Array:
    """The picked quantities' elements for which `keep` holds of their degrees in each marked argument."""

    def walk(closed: ClosedJaxpr, values: Sequence[Any], marks: Sequence[Degrees]) -> list[Array]:
        tables = [_walk(closed, mark) for mark in marks]
        eqns = closed.jaxpr.eqns
        picks = [None if _transparent(eqn) else pick(eqn) for eqn in eqns]
        needs = [
            picked[0] if picked else eqn.invars if _transparent(eqn) else ()
            for eqn, picked in zip(eqns, picks, strict=True)
        ]
        exposed = closed.jaxpr.replace(outvars=[var for need in needs for var in need])
        computed = iter(jaxpr_as_fun(ClosedJaxpr(exposed, closed.consts))(*values))
        found = []
        for eqn, picked, need in zip(eqns, picks, needs, strict=True):
            operands = [next(computed) for _ in need]
            inner = [[table(var) for var in need] for table in tables]
            if picked and picked[0] is eqn.invars and (pairs := _pairs(eqn)):
                operands, inner = pairs(*operands), [pairs(*each) for each in inner]
            if picked:
                mask = keep(*(reduce(np.maximum, each) for each in inner))
                for quantity in picked[1](*operands) if mask.any() else ():
                    found.append(jnp.broadcast_to(quantity, mask.shape).ravel()[np.flatnonzero(mask)])
            elif need:
                skip = int(eqn.primitive.name == "cond")
                for body in bodies(eqn):
                    found += walk(body, operands[skip:], [each[skip:] for each in inner])
        return found

    found = walk(jax.make_jaxpr(f)(*args), jax.tree.leaves(args), [_marks(args, i) for i in marked])
    return jnp.concatenate([jnp.zeros(0), *found])


def _transparent(eqn: JaxprEqn) -> bool:
    """Whether to look for trouble inside a call. One with its own derivative, such as softplus, is taken as smooth."""
    if eqn.primitive.name in _CUSTOM:
        return any(inner.params.get("name") in _KINKED for inner in bodies(eqn)[0].jaxpr.eqns)
    return bool(bodies(eqn)) and not _pairs(eqn)


def bodies(eqn: JaxprEqn) -> Sequence[ClosedJaxpr]:
    """What a call runs, or a cond's branches."""
    if eqn.primitive.name in _CALLS | _CUSTOM:
        body = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
        return [body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())]
    return eqn.params["branches"] if eqn.primitive.name == "cond" else ()


def _marks(args: tuple, which: int) -> Degrees:
    return [
        np.full(np.shape(leaf), AFFINE if i == which else CONSTANT)
        for i, arg in enumerate(args)
        for leaf in jax.tree.leaves(arg)
    ]


def _floating(var: Any) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.floating)


def _highest(arrays: Sequence[np.ndarray]) -> int:
    return max((int(a.max(initial=ZERO)) for a in arrays), default=ZERO)


def _literal(value: Any, var: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer) or not jnp.issubdtype(var.aval.dtype, jnp.number):
        return np.full(var.aval.shape, CONSTANT)
    return np.where(np.asarray(value) == 0, ZERO, CONSTANT)


def _outputs(closed: ClosedJaxpr, inputs: Degrees) -> Degrees:
    return list(map(_walk(closed, inputs), closed.jaxpr.outvars))


def _walk(closed: ClosedJaxpr, inputs: Degrees) -> Callable[[Any], np.ndarray]:
    """The degrees of each variable."""
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {var: _literal(value, var) for var, value in zip(jaxpr.constvars, closed.consts, strict=True)}

    def read(var: Any) -> np.ndarray:
        return _literal(var.val, var) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        found = _rule(eqn, [read(var) for var in eqn.invars])
        results = found if isinstance(found, list) else [found] * len(eqn.outvars)
        for var, result in zip(eqn.outvars, results, strict=True):
            known[var] = np.broadcast_to(result, getattr(var.aval, "shape", ()))
    return read


def _product(a: Any, b: Any) -> np.ndarray:
    # Zero times an unknown is not zero: the unknown may be infinite or undefined.
    vanishes = (np.minimum(a, b) == ZERO) & (np.maximum(a, b) < UNKNOWN)
    return np.where(vanishes, ZERO, np.minimum(np.maximum(a, 0) + np.maximum(b, 0), UNKNOWN))


def _rule(eqn: JaxprEqn, operands: Degrees) -> Any:
    """The degrees of an equation's result, or a list for several, up to broadcasting."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond" and operands[0] <= CONSTANT:
        branches = [_outputs(body, operands[1:]) for body in bodies(eqn)]
        return [reduce(np.maximum, results) for results in zip(*branches, strict=True)]
    if name in _CALLS | _CUSTOM:
        return _outputs(bodies(eqn)[0], operands)
    if name in MOVES:
        return MOVES[name](*operands, **params)
    if name in _SUMS or (name == "integer_pow" and params["y"] == 1):
        return reduce(np.maximum, operands)
    if name == "convert_element_type" and params["new_dtype"] == jnp.result_type(float):
        return operands[0]
    if name == "mul":
        return _product(*operands)
    if name == "div" and _floating(eqn.outvars[0]):
        return np.where(operands[1] <= CONSTANT, np.maximum(operands[0], CONSTANT), UNKNOWN)
    if name == "select_n":
        return np.where(operands[0] <= CONSTANT, reduce(np.maximum, operands[1:]), UNKNOWN)
    if name == "dot_general":
        return _product(*(_highest([a]) for a in operands))
    if name in _LINEAR:
        return _highest(operands)
    if name in _INDEXED and _highest(operands[_INDEXED[name] :]) <= CONSTANT:
        return max(_highest(operands), CONSTANT)
    if name in _SCATTERS and _highest(operands[1:2]) <= CONSTANT:
        return _highest(operands[::2])
    return CONSTANT if _highest(operands) <= CONSTANT and not eqn.effects else UNKNOWN
