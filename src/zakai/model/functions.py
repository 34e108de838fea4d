"""The functions and laws that a formula may call. They work in NumPy on constants, and in JAX on traced values."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import numpy as np

from zakai import laws
from zakai.numerics.precision import namespace, real, traced


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda x: getattr(namespace(x), name)(x)


def power(base: Any, exponent: Any) -> Any:
    """A whole exponent stays an integer, which keeps polynomials exact, cheap and recognisable."""
    if traced(base) and not traced(exponent) and abs(exponent) <= 64 and exponent == int(exponent):
        return jax.lax.integer_pow(base, int(exponent))
    return namespace(base, exponent).power(base, exponent)


def _where(condition: Any, a: Any, b: Any) -> Any:
    return real(namespace(condition, a, b).where(condition != 0, a, b))


def _min(a: Any, b: Any, *more: Any) -> Any:
    return reduce(namespace(a, b, more).minimum, (a, b, *more))


def _max(a: Any, b: Any, *more: Any) -> Any:
    return reduce(namespace(a, b, more).maximum, (a, b, *more))


def _logistic(x: Any) -> Any:
    return jax.lax.logistic(x) if traced(x) else 1 / (1 + np.exp(-x))


def _erf(x: Any) -> Any:
    return jax.lax.erf(x) if traced(x) else real(math.erf(x))


def _atan2(y: Any, x: Any) -> Any:
    return namespace(y, x).arctan2(y, x)


_CIRCULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "min": _min,
    "max": _max,
    "logistic": _logistic,
    "softplus": lambda x: namespace(x).logaddexp(x, 0.0),
    "erf": _erf,
    "atan2": _atan2,
    "arctan2": _atan2,
    **{name: _unary(name) for name in ("abs", "sign", "sqrt", "exp", "log", "log1p", "expm1", *_CIRCULAR)},
    **{prefix + name: _unary(f"arc{name}") for name in _CIRCULAR for prefix in ("a", "arc")},
}

_PYTHON_ONLY = "Custom", "Law", "Parametric", "Point", "Stationary", "Statistics"
LAWS: dict[str, Callable[..., Any]] = {name: getattr(laws, name) for name in laws.__all__ if name not in _PYTHON_ONLY}

CONSTANTS = {"pi": np.float64(np.pi), "inf": np.float64(np.inf)}
