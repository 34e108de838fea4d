"""Climb a costly function by BFGS steps within a trust region (Nocedal and Wright, chapters 4 and 6).

Nothing depends on units. A logarithmic coordinate has none, and any other is measured in widths of the peak.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

LEAP = 2.0
"""The longest step in a logarithmic coordinate."""


class Value(NamedTuple):
    value: float
    error: float


class Objective(Protocol):
    """The function to climb."""

    @property
    def logarithmic(self) -> np.ndarray:
        """Which coordinates are logs, or log odds."""

    @property
    def rough(self) -> bool:
        """Whether the gradient jumps from point to point, by many times the error of the heights."""

    def height(self, u: np.ndarray, floor: float = -np.inf) -> Value:
        """-inf where there is no value, or where it is plainly below `floor`."""

    def slope(self, u: np.ndarray) -> np.ndarray:
        """The gradient, at or beside the last point whose height was found."""


@dataclass(frozen=True)
class Point:
    """A point with its gradient. Only the `free` coordinates move, and `curvature` is minus the Hessian in them."""

    u: np.ndarray
    height: Value
    slope: np.ndarray
    curvature: np.ndarray
    free: np.ndarray

    @property
    def noise(self) -> float:
        """Heights that differ by less cannot be told apart."""
        return 2 * self.height.error + 1e-13 * abs(self.height.value)

    @property
    def widths(self) -> np.ndarray:
        """Of the peak along each coordinate, with the others held."""
        return np.maximum(abs(np.diag(self.curvature)), 1e-200) ** -0.5

    def modes(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues of the curvature in units of `widths`, ascending, and the eigenvectors as columns."""
        scaled = self.curvature * self.widths * self.widths[:, None]
        values, vectors = np.linalg.eigh(scaled[np.ix_(self.free, self.free)])
        return values, np.eye(len(self.u))[:, self.free] @ vectors


def scales(objective: Objective, point: Point) -> np.ndarray:
    """How far each coordinate may move in a first step. The number's own size counts only where the peak is flat."""
    return np.where(objective.logarithmic, 1, np.minimum(5 * point.widths, 10 * np.maximum(abs(point.u), 1)))


def curvature(objective: Objective, point: Point, steps: np.ndarray, central: bool) -> tuple[np.ndarray, np.ndarray]:
    """Minus the Hessian, by differences of the gradient; and its lack of symmetry, which shows its error."""
    found = np.zeros((len(steps), len(steps)))
    for i in np.flatnonzero(point.free):
        step = np.eye(len(steps))[i] * steps[i]
        ahead = point.slope - objective.slope(point.u + step)
        behind = objective.slope(point.u - step) - point.slope if central or np.isnan(ahead).any() else ahead
        # Beside a place where the function is undefined, one side must do.
        found[i] = (np.where(np.isnan(ahead), behind, ahead) + np.where(np.isnan(behind), ahead, behind)) / 2 / steps[i]
    found = np.where(np.isfinite(found) & point.free, found, 0)
    return (found + found.T) / 2, (found - found.T) / 2


def convex(point: Point) -> np.ndarray:
    """The curvature with its eigenvalues made positive, so that steps lead away from a saddle."""
    values, vectors = point.modes()
    vectors = vectors / point.widths[:, None]
    return vectors * np.maximum(abs(values), 1e-9) @ vectors.T


def newton(objective: Objective, point: Point, radius: np.ndarray) -> tuple[np.ndarray, float]:
    """The step to the top of the quadratic model, damped until it is within `radius`; and the gain that it promises."""
    radius = np.where(objective.logarithmic, np.minimum(radius, LEAP), radius) * point.free
    slope = np.where(point.free, point.slope, 0) * radius
    values, vectors = np.linalg.eigh(convex(point) * radius * radius[:, None])
    values, along = np.maximum(values, 1e-15 * values.max() + 1e-12), slope @ vectors
    for damping in (0, *np.geomspace(1e-14, 1, 200) * np.linalg.norm(along)):
        moves = along / (values + damping)
        if abs(vectors @ moves).max() <= 1:
            break
    return radius * (vectors @ moves), float(moves @ (along - values * moves / 2))


def promise(objective: Objective, point: Point) -> float:
    """How much higher the top seems to be."""
    return newton(objective, point, 1e3 * scales(objective, point))[1]


def ascend(objective: Objective, point: Point, goal: float, most: int) -> Point:
    """Take up to `most` steps, until the top seems less than `goal` higher or no step leads up."""
    radius, failures = 0.7 * scales(objective, point), 0
    while most and failures < 12 and promise(objective, point) > goal:
        step, gain = newton(objective, point, radius)
        # A gain too small to see is taken on the gradient's word.
        floor = point.height.value - point.noise * (gain < point.noise)
        height = objective.height(point.u + step, floor)
        slope = objective.slope(point.u + step) if height.value >= floor else np.nan * step
        used = abs(step / radius).max()
        if not np.isfinite(slope[point.free]).all():
            radius, failures = radius * used / 3, failures + 1
            continue
        share = (height.value - point.height.value + point.noise) / gain
        radius = radius * (2 if share > 0.6 and used > 0.7 else used / 2 if share < 0.2 else 1)
        bent = _updated(convex(point), step, np.where(point.free, point.slope - slope, 0))
        point, most, failures = Point(point.u + step, height, slope, bent, point.free), most - 1, 0
    return point


def _updated(B: np.ndarray, s: np.ndarray, y: np.ndarray) -> np.ndarray:
    """BFGS with Powell's damping, which keeps B positive."""
    Bs = B @ s
    if not (sBs := s @ Bs) > 0:
        return B
    if s @ y < 0.2 * sBs:
        y = Bs + (y - Bs) * 0.8 * sBs / (sBs - s @ y)
    return B - np.outer(Bs, Bs / sBs) + np.outer(y, y / (s @ y))
