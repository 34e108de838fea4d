"""A traced function on many boxes at once, by interval arithmetic (Moore, 1966) in NumPy, so that nothing is compiled.

Each step of the function is enclosed as it was written. That needs no algebra and so takes functions of any size, but
the bounds are looser than those of `enclosure`, by an amount that shrinks with the box.
"""

import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from zakai.numerics.jaxprs import MOVES, bodies
from zakai.numerics.proofs.intervals import FUNCTIONS, WHOLE, Interval
from zakai.numerics.proofs.tracing import PICKS, name_of

BATCHES = (257, 4099)
"""Boxes are padded to one of these counts. They are primes, so an array's axis of boxes is known by its length."""


class Kind(IntEnum):
    """How a value depends on the state."""

    CONSTANT = 0
    AFFINE = 1
    POLYNOMIAL = 2
    CURVED = 3
    OPAQUE = 4  # through a step that has no rule here


class Value(NamedTuple):
    data: Any  # an array if it is known exactly, and otherwise an `Interval` of arrays
    kind: Kind
    sources: frozenset[int] = frozenset()  # the arguments that it is made from
    bumpy: bool = False  # it may have a narrow bump that its operands lack
    monotone: bool = True  # in its operands that depend on the state


class Ranges:
    """f(x, *rest, shared), for states x (n, states). Each of `rest` has n rows, and `shared` is any tree of arrays."""

    def __init__(self, f: Callable[..., Any], dim: int, rest: Sequence[np.ndarray], shared: Any) -> None:
        self._f = jax.vmap(f, (0, *(0 for _ in rest), None))
        self._shapes, self._shared = [(dim,), *(np.shape(a)[1:] for a in rest)], shared
        self._traces: dict[int, ClosedJaxpr] = {}
        _, steps = self._run(Interval(*np.zeros((2, BATCHES[0], dim))), [a[[0] * BATCHES[0]] for a in rest], shared)
        self._bumpy = [k for k, step in enumerate(steps) if step.bumpy]
        self.size = sum(steps[k].data.low.size for k in self._bumpy) // BATCHES[0]
        """The number of intermediate results in which a bump could first appear."""
        self.monotone = not self.size and all(step.monotone for step in steps)
        """Whether each result is built from affine functions by monotone steps alone."""
        self.reads = [any(k in steps[step].sources for step in self._bumpy) for k in range(len(rest))]
        """For each of `rest`, whether those intermediate results may depend on it."""

    def results(self, x: Any, rest: Sequence[np.ndarray], shared: Any) -> Interval:
        """Bounds (n, results) on all that f returns, over an `Interval` of states or at an array of them."""
        return self._columns(x, rest, shared, lambda results, steps: results)

    def intermediates(self, x: Any, rest: Sequence[np.ndarray], shared: Any) -> Interval:
        """The same for the `size` intermediate results."""
        return self._columns(x, rest, shared, lambda results, steps: [steps[k] for k in self._bumpy])

    def _columns(self, x: Any, rest: Sequence[np.ndarray], shared: Any, choose: Callable[..., list[Value]]) -> Interval:
        count, blocks = len(_interval(x).low), []
        size = BATCHES[count > 4 * BATCHES[0]]
        for start in range(0, count, size):
            rows = np.minimum(start + np.arange(size), count - 1)
            some = _ends(operator.itemgetter(rows), x) if isinstance(x, Interval) else x[rows]
            chosen = [_interval(value.data) for value in choose(*self._run(some, [a[rows] for a in rest], shared))]
            blocks.append(_ends(lambda *arrays: np.hstack([_by_box(a, size) for a in arrays]), *chosen))
        return _ends(lambda *arrays: np.concatenate(arrays)[:count], *blocks)

    def _run(self, x: Any, rest: Sequence[np.ndarray], shared: Any) -> tuple[list[Value], list[Value]]:
        if (size := len(_interval(x).low)) not in self._traces:
            examples = (np.zeros((size, *shape)) for shape in self._shapes)
            self._traces[size] = jax.make_jaxpr(self._f)(*examples, self._shared)
        others = [
            Value(np.asarray(a), Kind.CONSTANT, frozenset([k])) for k, a in enumerate((*rest, *jax.tree.leaves(shared)))
        ]
        with np.errstate(all="ignore"):
            steps: list[Value] = []
            return _evaluate(self._traces[size], [Value(x, Kind.AFFINE), *others], steps), steps


def _by_box(array: np.ndarray, count: int) -> np.ndarray:
    return np.moveaxis(array, array.shape.index(count), 0).reshape(count, -1)


def _evaluate(closed: ClosedJaxpr, args: Sequence[Value], steps: list[Value]) -> list[Value]:
    """The results. Every step that computes something is added to `steps`."""
    jaxpr = closed.jaxpr
    constants = [Value(np.asarray(a), Kind.CONSTANT) for a in closed.consts]
    known = dict(zip([*jaxpr.invars, *jaxpr.constvars], [*args, *constants], strict=True))

    def read(var: Any) -> Value:
        return Value(_shaped(var.val, var.aval), Kind.CONSTANT) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        operands, name = list(map(read, eqn.invars)), name_of(eqn)
        if name not in ("cond", "logaddexp") and bodies(eqn):
            known.update(zip(eqn.outvars, _evaluate(bodies(eqn)[0], operands, steps), strict=True))
            continue
        (found, kind), sources = _step(eqn, operands), frozenset[int]().union(*(value.sources for value in operands))
        bumpy = kind == Kind.CURVED and _makes_bumps(name, operands)
        monotone = kind not in (Kind.POLYNOMIAL, Kind.OPAQUE) and (kind < Kind.CURVED or name not in _TURNING)
        for var, data in zip(eqn.outvars, found if isinstance(found, list | tuple) else [found], strict=True):
            known[var] = Value(_shaped(data, var.aval), kind, sources)
            steps.append(known[var]._replace(bumpy=bumpy, monotone=monotone))
        if name in ("max", "min", "logaddexp"):
            # One argument may win only on a narrow stretch, and by little beside the range of the other.
            a, b = (value.data for value in operands)
            lead = _add(_interval(a), -_interval(b)).rising(np.tanh)
            steps.append(Value(lead, kind, sources, kind == Kind.CURVED and _makes_bumps("tanh", operands)))
    return list(map(read, jaxpr.outvars))


def _shaped(data: Any, aval: Any) -> Any:
    if isinstance(data, Interval):
        return _ends(lambda a: np.broadcast_to(np.asarray(a, float), aval.shape), data)
    return np.broadcast_to(np.asarray(data, aval.dtype), aval.shape)


def _makes_bumps(name: str, operands: Sequence[Value]) -> bool:
    """Of a step whose result is curved. A sum or a product needs two curved parts, as a pair of steep slopes has."""
    kinds = [value.kind for value in operands]
    if name in MOVES or name in _SAME or name in ("sin", "cos"):
        return False
    if name in _LINEAR or name in _PRODUCTS or name == "div" and kinds[1] == Kind.CONSTANT:
        return kinds.count(Kind.CURVED) > 1 or name in ("square", "dot_general", "reduce_sum")
    return max(kinds) > Kind.AFFINE or name not in _MONOTONE


def _step(eqn: JaxprEqn, operands: Sequence[Value]) -> tuple[Any, Kind]:
    name, params, data = name_of(eqn), eqn.params, [value.data for value in operands]
    kind = max((value.kind for value in operands), default=Kind.CONSTANT)

    def exactly(*arrays: Any) -> Any:
        if name in MOVES or name in _WITH_PARAMETERS:
            return (MOVES.get(name) or _WITH_PARAMETERS[name])(*arrays, **params)
        if name in _NUMPY and np.issubdtype(np.result_type(*arrays), np.floating):
            return _NUMPY[name](*arrays)
        return eqn.primitive.bind(*arrays, **params)

    bounded = [i for i, a in enumerate(data) if isinstance(a, Interval)]
    if not bounded:
        return exactly(*data), kind

    moved = {"select_n": range(1, len(data)), "scatter-add": (0, 2), **PICKS}.get(name, ())
    if name in MOVES or name in _RISING or set(bounded) <= set(moved):
        ends = ([getattr(a, end) if i in bounded else a for i, a in enumerate(data)] for end in ("low", "high"))
        low, high = (exactly(*arrays) for arrays in ends)
        found: Any = list(map(Interval, low, high)) if isinstance(low, list | tuple) else Interval(low, high)
        if name in _RISING and name not in _EXACT:
            found = Interval.around(low, high).where(np.isfinite(high) | (low != high) | (name not in _LINEAR), found)
    elif name == "mul" and eqn.invars[0] is eqn.invars[1]:
        found = data[0] ** 2
    elif name == "ne" and eqn.invars[0] is eqn.invars[1]:  # a test for NaN
        found = Interval(0.0, 0.0)
    elif name in _RULES:
        found = _RULES[name](*map(_interval, data), **params)
    else:
        return [WHOLE] * len(eqn.outvars), Kind.OPAQUE
    scales = name in ("mul", "dot_general") and len(bounded) == 1 or name == "div" and bounded == [0]
    if scales or name in MOVES or name in _SAME or name in _LINEAR or set(bounded) <= set(moved):
        return found, kind
    return found, max(kind, Kind.POLYNOMIAL if name in _PRODUCTS or params.get("y", -1) >= 0 else Kind.CURVED)


def _interval(a: Any) -> Interval:
    return a if isinstance(a, Interval) else Interval(np.asarray(a, float), np.asarray(a, float))


def _ends(f: Callable[..., Any], *intervals: Interval) -> Interval:
    """Under a function that rises in every argument, and does not round."""
    return Interval(f(*(a.low for a in intervals)), f(*(a.high for a in intervals)))


def _add(a: Interval, b: Interval, **_: Any) -> Interval:
    """An infinite constant, such as the log of zero, is infinite whatever is added to it."""
    total, below, above = a + b, np.minimum(a.high, b.high) == -np.inf, np.maximum(a.low, b.low) == np.inf
    return Interval(np.where(above, np.inf, total.low), np.where(below, -np.inf, total.high))


def _less(a: Interval, b: Interval, test: Any = np.less) -> Interval:
    return Interval(test(a.high, b.low), test(a.low, b.high))


def _equal(a: Interval, b: Interval) -> Interval:
    return Interval((a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))


def _not(a: Interval) -> Interval:
    return Interval(np.logical_not(a.high), np.logical_not(a.low))


def _select(which: Interval, *cases: Interval) -> Interval:
    """The hull of the cases that may be taken. One that is NaN marks a formula as undefined, and adds nothing."""
    taken = [case.where((which.low <= k) & (k <= which.high), Interval(np.nan, np.nan)) for k, case in enumerate(cases)]
    return Interval(reduce(np.fmin, (a.low for a in taken)), reduce(np.fmax, (a.high for a in taken)))


def _power(a: Interval, b: Interval) -> Interval:
    if np.ptp(b.low) == 0 and np.array_equal(b.low, b.high):
        return a ** float(np.ravel(b.low)[0])
    return FUNCTIONS["exp"](b * FUNCTIONS["log"](a))


def _atan2(y: Interval, x: Interval) -> Interval:
    corners = np.broadcast_arrays(*(np.arctan2(b, a) for b in (y.low, y.high) for a in (x.low, x.high)))
    cut = (x.low <= 0) & (y.low <= 0) & (y.high >= 0)
    return Interval.around(np.min(corners, 0), np.max(corners, 0)).where(~cut, Interval(-np.pi, np.pi))


def _remainder(a: Interval, b: Interval) -> Interval:
    turns = _ends(np.trunc, a * b**-1)
    return (a + -(turns * b)) & Interval(-b.size * (a.low < 0), b.size * (a.high > 0))


def _dot(a: np.ndarray, b: np.ndarray, dimension_numbers: Any, **_: Any) -> np.ndarray:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip((*summed_a, *batch_a), (*summed_b, *batch_b), strict=True):
        right[j] = i
    free = [i for i in left if i not in right] + [j for j in right if j not in left]
    return np.einsum(a, left, b, right, [*batch_a, *free])


def _dot_bounds(a: Interval, b: Interval, **params: Any) -> Interval:
    """By midpoints and radii, which is tight if either factor is exact."""
    (p, r), (q, s) = (((c.high + c.low) / 2, (c.high - c.low) / 2) for c in (a, b))
    centre, radius = _dot(p, q, **params), _dot(abs(p), s, **params) + _dot(r, abs(q) + s, **params)
    return Interval.around(centre - radius, centre + radius)


def _function(name: str) -> Callable[..., Interval]:
    return lambda a, **_: FUNCTIONS[name](a)


def _erf(a: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return erf(a)


_SAME = {"copy", "stop_gradient", "convert_element_type"}
_EXACT = {*_SAME, "max", "min", "clamp", "sign", "floor", "ceil", "round", "reduce_max", "reduce_min"}
_EXACT |= {"and", "or", "reduce_and", "reduce_or"}
_RISING = {*_EXACT, "exp", "expm1", "log", "log1p", "sqrt", "cbrt", "tanh", "logistic", "erf", "sinh", "logaddexp"}
_RISING |= {"atan", "asin", "asinh", "acosh", "atanh", "reduce_sum", "cumsum"}
"""Primitives that never fall as an argument rises. Truth counts as 0 or 1."""

_MONOTONE = {*_RISING, "abs", "lt", "le", "gt", "ge"}
"""Of affine arguments, these make no bump."""

_TURNING = {"sin", "cos", "abs"}
_LINEAR = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum"}
_PRODUCTS = {"mul", "square", "dot_general"}

_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "square", "sqrt", "cbrt", "logaddexp")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh")},
    **{name: getattr(np, name) for name in ("tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2", "pow")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **{"add_any": np.add, "div": np.divide, "rem": np.fmod, "max": np.maximum, "min": np.minimum, "round": np.round},
    **{"and": np.minimum, "or": np.maximum, "is_finite": np.isfinite, "erf": _erf},
    "clamp": lambda low, a, high: np.clip(a, low, high),
    "logistic": lambda a: 1 / (1 + np.exp(-a)),
    "rsqrt": lambda a: a**-0.5,
}

_WITH_PARAMETERS: dict[str, Callable[..., Any]] = {
    "copy": lambda a: a,
    "stop_gradient": lambda a: a,
    "convert_element_type": lambda a, new_dtype, **_: np.trunc(a) if np.issubdtype(new_dtype, np.integer) else a,
    "integer_pow": lambda a, y: a ** float(y),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "dot_general": _dot,
    "cumsum": lambda a, axis, reverse: np.flip(np.flip(a, axis).cumsum(axis), axis) if reverse else a.cumsum(axis),
    **{
        f"reduce_{name}": lambda a, axes, total=total, **_: total(a, tuple(axes))
        for name, total in {"sum": np.sum, "max": np.max, "min": np.min, "or": np.any, "and": np.all}.items()
    },
}

_RULES: dict[str, Callable[..., Interval]] = {
    **{name: _function(name) for name in ("abs", "sin", "cos")},
    **{"add": _add, "add_any": _add, "select_n": _select, "pow": _power, "atan2": _atan2, "rem": _remainder},
    **{"lt": _less, "eq": _equal, "not": _not, "neg": operator.neg, "dot_general": _dot_bounds},
    "sub": lambda a, b, **_: _add(a, -b),
    "mul": lambda a, b, **_: a * b,
    "div": lambda a, b: a * b**-1,
    "square": lambda a: a**2,
    "rsqrt": lambda a, **_: a**-0.5,
    "integer_pow": lambda a, y: a**y,
    "cosh": lambda a: abs(a).rising(np.cosh),
    "acos": lambda a: (-a).rising(lambda u: np.arccos(-u)),
    "erfc": lambda a: Interval(1.0, 1.0) + -a.rising(_erf),
    "tan": lambda a, **_: FUNCTIONS["sin"](a) * FUNCTIONS["cos"](a) ** -1,
    "le": lambda a, b: _less(a, b, np.less_equal),
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _less(b, a, np.less_equal),
    "ne": lambda a, b: _not(_equal(a, b)),
    "is_finite": lambda a: Interval(a.size < np.inf, (a.low < np.inf) & (a.high > -np.inf)),
}
