"""A traced function on many boxes at once, by interval arithmetic (Moore, 1966) in NumPy, so that nothing is compiled.

Each step of the function is enclosed as it was written. That needs no algebra and so takes functions of any size, but
the bounds are looser than those of `enclosure`, by an amount that shrinks with the box.
"""

import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from zakai.numerics.jaxprs import MOVES, bodies
from zakai.numerics.proofs.intervals import WHOLE, Interval
from zakai.numerics.proofs.primitives import (
    EXACT,
    LINEAR,
    MONOTONE,
    NUMPY,
    PRODUCTS,
    RISING,
    RULES,
    SAME,
    TURNING,
    WITH_PARAMETERS,
    add,
    as_interval,
    at_both_ends,
)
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
    """What is known of one result of the traced function."""

    data: Any  # an array if it is known exactly, and otherwise an `Interval` of arrays
    kind: Kind
    sources: frozenset[int] = frozenset()  # the arguments that it is made from
    bumpy: bool = False  # it may have a narrow bump that its operands lack
    monotone: bool = True  # in its operands that depend on the state


class Ranges:
    """f(x, *rest, shared), for states x (n, states). Each of `rest` has n rows, and `shared` is any tree of arrays."""

    def __init__(self, f: Callable[..., Any], dim: int, rest: Sequence[np.ndarray], shared: Any) -> None:
        self._f = jax.vmap(f, (0, *(0 for _ in rest), None))
        self._shapes = [(dim,), *(np.shape(a)[1:] for a in rest)]
        self._shared = shared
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
        count = len(as_interval(x).low)
        small, large = BATCHES
        size = large if count > 4 * small else small
        blocks = []
        for start in range(0, count, size):
            rows = np.minimum(start + np.arange(size), count - 1)
            some = at_both_ends(operator.itemgetter(rows), x) if isinstance(x, Interval) else x[rows]
            chosen = [as_interval(value.data) for value in choose(*self._run(some, [a[rows] for a in rest], shared))]
            blocks.append(at_both_ends(lambda *arrays: np.hstack([_by_box(a, size) for a in arrays]), *chosen))
        return at_both_ends(lambda *arrays: np.concatenate(arrays)[:count], *blocks)

    def _run(self, x: Any, rest: Sequence[np.ndarray], shared: Any) -> tuple[list[Value], list[Value]]:
        if (size := len(as_interval(x).low)) not in self._traces:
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
        operands = list(map(read, eqn.invars))
        name = name_of(eqn)
        if name not in ("cond", "logaddexp") and bodies(eqn):
            known.update(zip(eqn.outvars, _evaluate(bodies(eqn)[0], operands, steps), strict=True))
            continue
        found, kind = _step(eqn, operands)
        sources = frozenset[int]().union(*(value.sources for value in operands))
        bumpy = kind == Kind.CURVED and _makes_bumps(name, operands)
        monotone = kind not in (Kind.POLYNOMIAL, Kind.OPAQUE) and (kind < Kind.CURVED or name not in TURNING)
        for var, data in zip(eqn.outvars, found if isinstance(found, list | tuple) else [found], strict=True):
            known[var] = Value(_shaped(data, var.aval), kind, sources)
            steps.append(known[var]._replace(bumpy=bumpy, monotone=monotone))
        if name in ("max", "min", "logaddexp"):
            # One argument may win only on a narrow stretch, and by little beside the range of the other.
            a, b = (value.data for value in operands)
            lead = add(as_interval(a), -as_interval(b)).rising(np.tanh)
            steps.append(Value(lead, kind, sources, kind == Kind.CURVED and _makes_bumps("tanh", operands)))
    return list(map(read, jaxpr.outvars))


def _shaped(data: Any, aval: Any) -> Any:
    if isinstance(data, Interval):
        return at_both_ends(lambda a: np.broadcast_to(np.asarray(a, float), aval.shape), data)
    return np.broadcast_to(np.asarray(data, aval.dtype), aval.shape)


def _makes_bumps(name: str, operands: Sequence[Value]) -> bool:
    """Of a step whose result is curved. A sum or a product needs two curved parts, as a pair of steep slopes has."""
    kinds = [value.kind for value in operands]
    if name in MOVES or name in SAME or name in ("sin", "cos"):
        return False
    if name in LINEAR or name in PRODUCTS or name == "div" and kinds[1] == Kind.CONSTANT:
        return kinds.count(Kind.CURVED) > 1 or name in ("square", "dot_general", "reduce_sum")
    return max(kinds) > Kind.AFFINE or name not in MONOTONE


def _step(eqn: JaxprEqn, operands: Sequence[Value]) -> tuple[Any, Kind]:
    """One primitive's results or their bounds, and how they depend on the state."""
    name, params = name_of(eqn), eqn.params
    data = [value.data for value in operands]
    kind = max((value.kind for value in operands), default=Kind.CONSTANT)

    def exactly(*arrays: Any) -> Any:
        if name in MOVES or name in WITH_PARAMETERS:
            return (MOVES.get(name) or WITH_PARAMETERS[name])(*arrays, **params)
        if name in NUMPY and np.issubdtype(np.result_type(*arrays), np.floating):
            return NUMPY[name](*arrays)
        return eqn.primitive.bind(*arrays, **params)

    bounded = [i for i, a in enumerate(data) if isinstance(a, Interval)]
    if not bounded:
        return exactly(*data), kind

    moved = {"select_n": range(1, len(data)), "scatter-add": (0, 2), **PICKS}.get(name, ())
    if name in MOVES or name in RISING or set(bounded) <= set(moved):
        ends = ([getattr(a, end) if i in bounded else a for i, a in enumerate(data)] for end in ("low", "high"))
        low, high = (exactly(*arrays) for arrays in ends)
        found: Any = list(map(Interval, low, high)) if isinstance(low, list | tuple) else Interval(low, high)
        if name in RISING and name not in EXACT:
            found = Interval.around(low, high).where(np.isfinite(high) | (low != high) | (name not in LINEAR), found)
    elif name == "mul" and eqn.invars[0] is eqn.invars[1]:
        found = data[0] ** 2
    elif name == "ne" and eqn.invars[0] is eqn.invars[1]:  # a test for NaN
        found = Interval(0.0, 0.0)
    elif name in RULES:
        found = RULES[name](*map(as_interval, data), **params)
    else:
        return [WHOLE] * len(eqn.outvars), Kind.OPAQUE
    scales = name in ("mul", "dot_general") and len(bounded) == 1 or name == "div" and bounded == [0]
    if scales or name in MOVES or name in SAME or name in LINEAR or set(bounded) <= set(moved):
        return found, kind
    return found, max(kind, Kind.POLYNOMIAL if name in PRODUCTS or params.get("y", -1) >= 0 else Kind.CURVED)
