"""Variables with ranges from data, and exact algebra on small symmetric matrices."""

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


def factorise(matrix: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """L and D with matrix = L D Lᵀ, exactly, for a matrix of fractions or of expressions."""
    rest, unit, pivots = matrix, np.zeros(matrix.shape, object), []
    for j in range(len(matrix)):
        pivots.append(pivot := rest[j, j])
        if not pivot or isinstance(pivot, Fraction) and pivot <= 1e-13 * matrix[j, j]:
            raise Unprovable("some direction has no noise")
        unit[j:, j] = [1, *(u * pivot**-1 for u in rest[j + 1 :, j])]
        rest = rest - np.outer(unit[:, j], rest[j])
    return unit, pivots


def inverse(unit: np.ndarray, pivots: list[Any]) -> np.ndarray:
    solved = np.eye(len(unit), dtype=int).astype(object)
    for j in range(len(unit)):
        solved[j] -= unit[j, :j] @ solved[:j]
    return solved.T * np.array([pivot**-1 for pivot in pivots], object) @ solved
