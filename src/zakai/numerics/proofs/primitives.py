"""JAX's primitives in NumPy: on arrays, and on intervals of arrays."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from zakai.numerics.proofs.intervals import FUNCTIONS, Interval


def as_interval(a: Any) -> Interval:
    """An array as an interval of no width. An interval stays as it is."""
    return a if isinstance(a, Interval) else Interval(np.asarray(a, float), np.asarray(a, float))


def at_both_ends(f: Callable[..., Any], *intervals: Interval) -> Interval:
    """Under a function that rises in every argument, and does not round."""
    return Interval(f(*(a.low for a in intervals)), f(*(a.high for a in intervals)))


def add(a: Interval, b: Interval, **_: Any) -> Interval:
    """An infinite constant, such as the log of zero, is infinite whatever is added to it."""
    total = a + b
    below = np.minimum(a.high, b.high) == -np.inf
    above = np.maximum(a.low, b.low) == np.inf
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
    turns = at_both_ends(np.trunc, a * b**-1)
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


SAME = {"copy", "stop_gradient", "convert_element_type"}

EXACT = {*SAME, "max", "min", "clamp", "sign", "floor", "ceil", "round", "reduce_max", "reduce_min"}
EXACT |= {"and", "or", "reduce_and", "reduce_or"}
"""Those of the `RISING` primitives that do not round."""

RISING = {*EXACT, "exp", "expm1", "log", "log1p", "sqrt", "cbrt", "tanh", "logistic", "erf", "sinh", "logaddexp"}
RISING |= {"atan", "asin", "asinh", "acosh", "atanh", "reduce_sum", "cumsum"}
"""Primitives that never fall as an argument rises. Truth counts as 0 or 1."""

MONOTONE = {*RISING, "abs", "lt", "le", "gt", "ge"}
"""Of affine arguments, these make no bump."""

TURNING = {"sin", "cos", "abs"}
LINEAR = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum"}
PRODUCTS = {"mul", "square", "dot_general"}

NUMPY: dict[str, Callable[..., Any]] = {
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
"""Primitives on floating arrays, where their parameters do not matter."""

WITH_PARAMETERS: dict[str, Callable[..., Any]] = {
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

RULES: dict[str, Callable[..., Interval]] = {
    **{name: _function(name) for name in ("abs", "sin", "cos")},
    **{"add": add, "add_any": add, "select_n": _select, "pow": _power, "atan2": _atan2, "rem": _remainder},
    **{"lt": _less, "eq": _equal, "not": _not, "neg": operator.neg, "dot_general": _dot_bounds},
    "sub": lambda a, b, **_: add(a, -b),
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
"""Primitives on intervals, other than the `RISING` ones."""
