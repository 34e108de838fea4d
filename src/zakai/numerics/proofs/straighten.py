"""Changes of variables after which boxes bound a matrix of expressions well. None raises its least eigenvalue."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from zakai.numerics.proofs.algebra import Call, Expr, Variable
from zakai.numerics.proofs.exact import each, variables_of

TURN = 6.3
"""A little over 2π."""


def straightened(matrix: np.ndarray) -> np.ndarray:
    """The matrix in new variables, over whose ranges it takes all the values that it did, and perhaps more."""
    matrix = _substituted(matrix, {v: v._replace(hides=frozenset()) for v in variables_of(matrix)})
    matrix = _with_arguments_as_axes(each(Expr.gathered, matrix))
    return _within_periods(_substituted(matrix, {}, _decoupled))


def _with_arguments_as_axes(matrix: np.ndarray) -> np.ndarray:
    """A function of x + y varies on every unbounded box, so x + y gets an axis."""
    taken: set[Variable] = set()
    while found := next(_possible_axes(matrix, taken), None):
        u, v = found
        taken.add(v)
        matrix = _substituted(matrix, {v: (Expr.of(v) - u) / u.slope(v) + Expr.of(v)})
    return matrix


def _possible_axes(matrix: np.ndarray, taken: set[Variable]) -> Iterator[tuple[Expr, Variable]]:
    """Arguments of functions, the simplest first, each with a variable that it could replace."""
    calls = {atom for u in matrix.flat for atom in u.atoms() if isinstance(atom, Call)}
    for _, u in sorted(calls, key=lambda atom: (len(atom.argument.variables), repr(atom))):
        yield from ((u, v) for v in sorted(u.variables - taken) if v.unbounded and _linear(u, v))


def _decoupled(u: Expr) -> Expr:
    """An argument that still combines variables is let vary on its own, which can only lower the bound."""
    if sum(v.unbounded and _linear(u, v) for v in u.variables) < 2:
        return u
    return Expr.of(Variable(repr(u / u.lead))) * u.lead


def _within_periods(matrix: np.ndarray) -> np.ndarray:
    """A variable that occurs only in harmonics of one wave need range over only one period."""
    for v in variables_of(matrix):
        frequencies = np.array([frequency for u in matrix.flat for frequency in _frequencies(u, v)])
        ratios = frequencies / frequencies.min()
        period = TURN / frequencies.min()
        if (abs(ratios - ratios.round()) < 1e-14).all() and v.high - v.low > period:
            matrix = _substituted(matrix, {v: Variable(v.name, 0, period)})
    return matrix


def _frequencies(u: Expr, v: Variable) -> Iterator[float]:
    """Of each wave in v, and NaN for any other way in which it occurs."""
    for atom in {atom for monomial in u.terms for atom, _ in monomial}:
        if isinstance(atom, Variable):
            if atom == v:
                yield math.nan
        elif atom.kind in ("sin", "cos") and _linear(atom.argument, v):
            yield abs(float(atom.argument.slope(v)))
        else:
            yield from _frequencies(atom.argument, v)


def _linear(u: Expr, v: Variable) -> bool:
    return bool(u.slope(v)) and v not in (u - Expr.of(v) * u.slope(v)).variables


def _substituted(
    matrix: np.ndarray, values: Mapping[Variable, Expr | Variable], argument: Callable[[Expr], Expr] = lambda u: u
) -> np.ndarray:
    return each(lambda u: u.substitute(values, argument), matrix)
