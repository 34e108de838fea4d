"""Run a traced program again, in float64, with its constants passed through a function.

The names of primitives and their parameters may change with any release of JAX: tests/test_frozen.py holds each rule.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from zakai.numerics.jaxprs import MOVES, bodies
from zakai.numerics.precision import traced

Change = Callable[[np.ndarray], Any]
"""From a constant to what stands in its place."""

Step = Callable[[JaxprEqn, list[Any]], Sequence[Any]]
"""From an equation and its operands to its results."""

_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **MOVES,
    "add": lambda a, b, **_: a + b,
    "sub": lambda a, b, **_: a - b,
    "mul": lambda a, b, **_: a * b,
    "neg": lambda a, **_: -a,
    "pow": lambda a, b, **_: a**b,
    "div": lambda a, b, **_: a / b,
    "integer_pow": lambda a, y, **_: a**y,
    "convert_element_type": lambda a, **_: a,
}
SMALL = 1024
"""A larger result is left to the compiler, so that it does not become a large constant."""

_AS_THEY_ARE = {"bitcast_convert_type", "pure_callback", "io_callback"}
_JAX = str(Path(jax.__file__).parent)


def bind(eqn: JaxprEqn, operands: list[Any], **params: Any) -> Sequence[Any]:
    """Apply an equation's primitive, with any of its parameters replaced."""
    found = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | params))
    return found if eqn.primitive.multiple_results else [found]


def bind_or_fold(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """Arithmetic on known numbers is done in NumPy, as Python's operators would have done it, and compiles nothing."""
    name = eqn.primitive.name
    if name in _IN_NUMPY and not eqn.primitive.multiple_results and not traced(operands):
        result: Any = eqn.outvars[0].aval
        if result.dtype == float and result.size <= SMALL:
            with np.errstate(all="ignore"):
                found = _IN_NUMPY[name](*map(np.asarray, operands), **eqn.params)
            return [np.array(np.broadcast_to(found, result.shape), float)]
    return bind(eqn, operands)


def run(program: ClosedJaxpr, args: Sequence[Any], step: Step = bind, change: Change = np.asarray) -> list[Any]:
    """The program's results. `change` is given its constants, but not those within its calls, branches and loops."""

    def constant(value: Any, var: Any) -> Any:
        if traced(value) or jnp.issubdtype(var.aval.dtype, jax.dtypes.extended):
            return value
        return change(np.asarray(value, var.aval.dtype))

    def read(var: Any) -> Any:
        return constant(var.val, var) if isinstance(var, Literal) else known[var]

    jaxpr = program.jaxpr
    known = {var: constant(value, var) for var, value in zip(jaxpr.constvars, program.consts, strict=True)}
    known |= zip(jaxpr.invars, args, strict=True)
    for eqn in jaxpr.eqns:
        known |= zip(eqn.outvars, step(eqn, [read(var) for var in eqn.invars]), strict=True)
    return [read(var) for var in jaxpr.outvars]


def rewritten(program: ClosedJaxpr, change: Change, of_jax: bool = False) -> ClosedJaxpr:
    """A copy in float64 throughout, with `change` of every constant except those in the text of JAX's own functions."""

    def step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name in _AS_THEY_ARE:
            dtypes = [var.aval.dtype for var in eqn.invars]  # type: ignore[attr-defined]
            return [_widened(a) for a in bind(eqn, list(map(lax.convert_element_type, operands, dtypes)))]
        calls = name != "cond" and bodies(eqn)
        inner_of_jax = bool(calls and _JAX in str(calls[0].jaxpr.debug_info.func_src_info))
        # A derivative rule is for the types that it was traced with, so a function of float32 loses its own.
        if calls and name.startswith("custom") and any(map(_narrow, equations(calls[0]))):
            return run(rewritten(calls[0], change, inner_of_jax), operands)
        return bind(eqn, operands, **{key: parameter(value, inner_of_jax) for key, value in eqn.params.items()})

    def parameter(value: Any, of_jax: bool) -> Any:
        if isinstance(value, ClosedJaxpr):
            return rewritten(value, change, of_jax)
        if isinstance(value, Jaxpr):
            return rewritten(ClosedJaxpr(value, ()), change, of_jax).jaxpr
        if isinstance(value, tuple) and any(isinstance(part, ClosedJaxpr) for part in value):
            return getattr(value, "_make", tuple)(parameter(part, of_jax) for part in value)
        return wide(value) if isinstance(value, np.dtype) else value

    def copy(*args: Any) -> list[Any]:
        return run(program, args, step, lambda a: np.array(a if of_jax else change(a), wide(a.dtype)))

    shapes = [jax.ShapeDtypeStruct(a.shape, wide(a.dtype), weak_type=a.weak_type) for a in program.in_avals]
    found = jax.make_jaxpr(copy)(*shapes)
    return ClosedJaxpr(found.jaxpr.replace(debug_info=program.jaxpr.debug_info), found.consts)


def constants(program: ClosedJaxpr) -> list[np.ndarray]:
    """Those that `rewritten` changes, in its order."""
    found: list[np.ndarray] = []

    def note(constant: np.ndarray) -> np.ndarray:
        found.append(constant)
        return constant

    rewritten(program, note)
    return found


def equations(program: ClosedJaxpr) -> Iterator[JaxprEqn]:
    """With those of its calls and branches."""
    for eqn in program.jaxpr.eqns:
        yield eqn
        for body in bodies(eqn):
            yield from equations(body)


def wide(dtype: Any) -> Any:
    """The type of 64-bit numbers of the same kind, for real and complex numbers."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(float)
    return np.dtype(complex) if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


def _widened(a: Any) -> Any:
    return a.astype(wide(a.dtype))


def _narrow(eqn: JaxprEqn) -> bool:
    dtypes = [getattr(var.aval, "dtype", float) for var in (*eqn.invars, *eqn.outvars)]
    return any(wide(dtype) != dtype for dtype in dtypes)
