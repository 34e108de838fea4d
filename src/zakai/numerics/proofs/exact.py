"""Variables with ranges from data, and exact algebra on small arrays of fractions or of expressions."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from zakai.numerics.proofs.algebra import Expr, Unprovable, Variable


def ranged(variable: Variable, values: np.ndarray | None) -> Expr:
    """The variable within the range of some values, or their one value."""
    if values is None:
        return Expr.of(variable)
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    return Expr.of(low if low == high else variable._replace(low=low, high=high))


def each(f: Callable[[Expr], Any], array: np.ndarray) -> np.ndarray:
    """f of every expression in an array."""
    return np.frompyfunc(f, 1, 1)(array)


def variables_of(array: np.ndarray) -> list[Variable]:
    """Those of an array of expressions, by name."""
    return sorted({v for u in array.flat for v in u.variables}, key=lambda v: v.name)


def factorise(matrix: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """L, with a unit diagonal, and the diagonal of D, with matrix = L D Lᵀ exactly. `Unprovable` if it is singular."""
    rest = matrix
    unit = np.zeros(matrix.shape, object)
    pivots = []
    for j in range(len(matrix)):
        pivot = rest[j, j]
        pivots.append(pivot)
        if not pivot or isinstance(pivot, Fraction) and pivot <= 1e-13 * matrix[j, j]:
            raise Unprovable("some direction has no noise")
        unit[j:, j] = [1, *(u * pivot**-1 for u in rest[j + 1 :, j])]
        rest = rest - np.outer(unit[:, j], rest[j])
    return unit, pivots


def inverse(unit: np.ndarray, pivots: list[Any]) -> np.ndarray:
    """The inverse of L D Lᵀ, from the results of `factorise`."""
    solved = np.eye(len(unit), dtype=int).astype(object)
    for j in range(len(unit)):
        solved[j] -= unit[j, :j] @ solved[:j]
    return solved.T * np.array([pivot**-1 for pivot in pivots], object) @ solved
