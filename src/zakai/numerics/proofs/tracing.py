"""A traced function as expressions. What has no rule here becomes a variable of its own, with no derivative."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from zakai.numerics.jaxprs import MOVES, bodies
from zakai.numerics.proofs.algebra import Expr, Variable, call

PICKS = {"gather": (0,), "dynamic_slice": (0,), "dynamic_update_slice": (0, 1), "pad": (0, 1), "scatter": (0, 2)}
"""Primitives that only move the entries of these operands."""

_TESTS = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "xor", "is_finite")

lift = np.frompyfunc(Expr.of, 1, 1)
"""An array with every entry as an expression."""


class Reader:
    """Calls functions on arrays of expressions, and lists in `divisors` what must not vanish for smooth results."""

    def __init__(self) -> None:
        self.divisors: set[Expr] = set()
        self._count = 0
        self._rules: dict[str, Callable[..., Expr]] = {
            **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
            **{name: partial(call, name) for name in ("abs", "atan", "cos", "erf", "exp", "logistic", "sin", "tanh")},
            "add_any": operator.add,
            "copy": lambda a: a,
            "cosh": lambda a: (call("exp", a) + call("exp", -a)) / 2,
            "sinh": lambda a: (call("exp", a) - call("exp", -a)) / 2,
            "tan": lambda a: call("sin", a) * self._power(call("cos", a), -1),
            "asinh": lambda a: call("log", a + (a * a + 1) ** 0.5),
            "div": lambda a, b: a * self._power(b, -1),
            "erfc": lambda a: 1 - call("erf", a),
            "expm1": lambda a: call("exp", a) - 1,
            "log": self._log,
            "log1p": lambda a: self._log(1 + a),
            "logaddexp": lambda a, b: b + call("softplus", a - b),
            "max": lambda a, b: (a + b + call("abs", a - b)) / 2,
            "min": lambda a, b: (a + b - call("abs", a - b)) / 2,
            "pow": lambda a, b: call("exp", b * self._log(a)) if b.constant is None else self._power(a, b.constant),
            "rsqrt": lambda a: self._power(a, -0.5),
            "sqrt": lambda a: self._power(a, 0.5),
            "square": lambda a: self._power(a, 2),
            "select_n": lambda test, a, b: a + test * (b - a),
        }

    def __call__(self, f: Callable[..., Any], *args: Any) -> Any:
        """f's results, as a tree of arrays of expressions. Each argument is a scalar or a list of them."""
        arrays = [np.asarray(lift(_boxed(arg)), object) for arg in args]
        closed, shapes = jax.make_jaxpr(f, return_shape=True)(*(np.zeros(a.shape) for a in arrays))
        found = [np.asarray(lift(a), object) for a in self._run(closed, arrays)]
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    def _power(self, base: Expr, exponent: Any) -> Expr:
        if exponent < 0 or exponent % 1:
            self.divisors.add(base)
        elif exponent > 1 and len(base.terms) > 1 and base.affine:  # multiplied out, (x - 1e6)² would cancel
            return (base / base.lead).whole ** exponent * base.lead**exponent
        return base**exponent

    def _log(self, u: Expr) -> Expr:
        self.divisors.add(u)
        return call("log", u)

    def _run(self, closed: ClosedJaxpr, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        jaxpr = closed.jaxpr
        known = dict(zip([*jaxpr.invars, *jaxpr.constvars], [*args, *closed.consts], strict=True))

        def read(var: Any) -> np.ndarray:
            aval = var.aval
            return np.asarray(var.val, aval.dtype) if isinstance(var, Literal) else np.asarray(known[var])

        for eqn in jaxpr.eqns:
            found = self._apply(eqn, list(map(read, eqn.invars)))
            for var, value in zip(eqn.outvars, found if isinstance(found, list | tuple) else [found], strict=True):
                known[var] = np.broadcast_to(value, var.aval.shape)  # type: ignore[attr-defined]
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: JaxprEqn, args: list[np.ndarray]) -> Any:
        """One primitive's results. Each argument is an array of numbers, or of expressions."""
        name, params = name_of(eqn), eqn.params
        symbolic = [a.dtype == object for a in args]
        floating = all(np.issubdtype(var.aval.dtype, np.floating) for var in eqn.outvars)  # type: ignore[attr-defined]
        if name in MOVES:
            return MOVES[name](*args, **params)
        if name == "cond" and not symbolic[0]:
            return self._run(bodies(eqn)[int(args[0])], args[1:])
        if name not in ("cond", "logaddexp") and bodies(eqn):
            return self._run(bodies(eqn)[0], args)
        if name == "select_n" and not symbolic[0]:
            return np.choose(args[0].astype(int), args[1:])
        if not any(symbolic) and name != "logaddexp":
            return eqn.primitive.bind(*args, **params)
        exprs = [np.asarray(lift(a), object) for a in args]
        if name in PICKS and not any(s for i, s in enumerate(symbolic) if i not in PICKS[name]):
            return _pick(eqn, args, exprs)
        if name == "scatter-add" and not symbolic[1]:
            basis = np.eye(args[2].size).reshape(-1, *args[2].shape)
            places = [eqn.primitive.bind(np.zeros(args[0].shape), args[1], one, **params) for one in basis]
            return exprs[0] + np.tensordot(exprs[2].ravel(), np.array(places), 1)
        if name in ("convert_element_type", "stop_gradient") and floating:
            return exprs[0]
        if name == "integer_pow":
            return np.frompyfunc(self._power, 2, 1)(exprs[0], params["y"])
        if name in ("reduce_sum", "reduce_prod"):
            return getattr(exprs[0], name.removeprefix("reduce_"))(tuple(params["axes"]))
        if name == "cumsum" and not params["reverse"]:
            return exprs[0].cumsum(params["axis"])
        if name == "dot_general" and not params["dimension_numbers"][1][0]:
            return np.tensordot(*exprs, params["dimension_numbers"][0])  # type: ignore[call-overload]
        if name in self._rules and floating and len(args) <= 3:
            return np.frompyfunc(self._rules[name], len(args), 1)(*exprs)
        if name in _TESTS:
            return np.frompyfunc(partial(self._opaque, "a comparison", (0, 1)), len(args), 1)(*exprs)
        every = [u for a in exprs for u in a.ravel()]
        span = (-1, 1) if name == "sign" else (-math.inf, math.inf)
        fresh = np.frompyfunc(lambda _: self._opaque(name, span, *every), 1, 1)
        return [fresh(np.zeros(var.aval.shape)) for var in eqn.outvars]  # type: ignore[attr-defined]

    def _opaque(self, name: str, span: tuple[float, float], *args: Expr) -> Expr:
        """A new variable within `span`, which stands for some function of the arguments."""
        self._count += 1
        seen = frozenset().union(*(u.variables for u in args))
        return Expr.of(Variable(f"{name}#{self._count}", *span, seen.union(*(v.hides for v in seen))))


def name_of(eqn: JaxprEqn) -> str:
    """Its primitive's. `logaddexp` counts as one, since its own steps switch between their arguments."""
    whole = eqn.primitive.name == "custom_jvp_call" and bodies(eqn)[0].jaxpr.debug_info.func_name == "logaddexp"
    return "logaddexp" if whole else eqn.primitive.name


def _boxed(arg: Any) -> np.ndarray:
    """NumPy would take a `Variable` for a sequence."""
    return np.array([Expr.of(part) for part in arg] if isinstance(arg, list) else Expr.of(arg), object)


def _pick(eqn: JaxprEqn, args: list[np.ndarray], exprs: list[np.ndarray]) -> np.ndarray:
    """Let the primitive move the entries' numbers, and look them up."""
    entries: list[Expr] = []
    for i in PICKS[eqn.primitive.name]:
        args[i] = len(entries) + np.arange(exprs[i].size, dtype=float).reshape(exprs[i].shape)
        entries += list(exprs[i].ravel())
    numbers = np.nan_to_num(eqn.primitive.bind(*args, **eqn.params), nan=len(entries))
    return np.array([*entries, Expr.of(math.nan)], object)[numbers.astype(int)]
