"""Maximise a costly function by BFGS steps within a trust region (Nocedal and Wright, 2006, chapters 4 and 6).

Each step p maximises the model gᵀp - ½ pᵀBp within the region, where g is the gradient and B stands for minus the
Hessian. Nothing depends on units. A logarithmic coordinate has none, and any other is measured in widths of the peak.

SciPy's optimisers depend on units. From 12 starts on a four-parameter model in units of 1e6, L-BFGS-B and BFGS never
found the maximum and always reported success, trust-constr found it 3 times, and this 12 times. From a plateau the
counts were 0, 2, 1 and 9. On well-scaled fits L-BFGS-B takes about as long, and 0.3 s to import.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

MAX_LOG_STEP = 2.0
"""The longest step in a logarithmic coordinate. Far from the maximum, one evaluation on a grid can take minutes."""

FIRST_RADIUS = 0.7
"""Of the trust region, in `scales`."""

MAX_REJECTIONS = 12
"""Each rejected step cuts the radius to a third, so after this many in a row no step is worth taking."""

GOOD_RATIO, POOR_RATIO = 0.6, 0.2
"""The region grows if the actual gain is over the first share of the predicted one, and shrinks under the second."""


class Evaluation(NamedTuple):
    """A value of the objective, and an estimated bound on its error."""

    value: float
    error: float


UNDEFINED = Evaluation(-np.inf, 0)


class Objective(Protocol):
    """The function to maximise. Each u is a vector (n,) of coordinates without bounds."""

    @property
    def logarithmic(self) -> np.ndarray:
        """(n,) Which coordinates are logs, or log odds."""

    @property
    def noisy_grad(self) -> bool:
        """Whether the gradient jumps from point to point, by many times the error of the values."""

    def evaluate(self, u: np.ndarray, floor: float = -np.inf) -> Evaluation:
        """The value at u. It is `UNDEFINED` where there is none, and may be where it is plainly below `floor`."""

    def grad(self, u: np.ndarray) -> np.ndarray:
        """The gradient (n,), at or beside the last point that was evaluated."""


@dataclass(frozen=True)
class Point:
    """An iterate, with its quadratic model."""

    u: np.ndarray  # (n,)
    value: float
    error: float  # of the value
    grad: np.ndarray  # (n,)
    curvature: np.ndarray  # (n, n) minus the Hessian, in the free coordinates
    free: np.ndarray  # (n,) which coordinates may move

    @property
    def noise(self) -> float:
        """Values that differ by less cannot be told apart."""
        return 2 * self.error + 1e-13 * abs(self.value)

    @property
    def widths(self) -> np.ndarray:
        """(n,) Of the peak along each coordinate, with the others held."""
        return np.maximum(abs(np.diag(self.curvature)), 1e-200) ** -0.5

    def eigen(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues (free,) of the curvature in units of `widths`, ascending, and the eigenvectors (n, free)."""
        scaled = self.curvature * self.widths * self.widths[:, None]
        eigenvalues, vectors = np.linalg.eigh(scaled[np.ix_(self.free, self.free)])
        return eigenvalues, np.eye(len(self.u))[:, self.free] @ vectors

    def positive_curvature(self) -> np.ndarray:
        """The curvature with its eigenvalues made positive, so that steps lead away from a saddle (section 3.4)."""
        eigenvalues, vectors = self.eigen()
        vectors = vectors / self.widths[:, None]
        return vectors * np.maximum(abs(eigenvalues), 1e-9) @ vectors.T


def scales(objective: Objective, point: Point) -> np.ndarray:
    """(n,) How far each coordinate may move in a first step. Its own size counts only where the peak is flat."""
    return np.where(objective.logarithmic, 1, np.minimum(5 * point.widths, 10 * np.maximum(abs(point.u), 1)))


def initial_point(objective: Objective, u: np.ndarray, free: np.ndarray) -> Point | None:
    """The iterate at u, with a first guess at the curvature. None if it has no value, or no gradient."""
    value, error = objective.evaluate(u)
    if value == -np.inf:
        return None
    grad = objective.grad(u)
    if not np.isfinite(grad[free]).all():
        return None
    point = Point(u, value, error, grad, np.zeros((len(u), len(u))), free)
    # Nothing is known yet of the peak's widths.
    steps = np.where(objective.logarithmic, 1e-3, 1e-5 * np.where(u == 0, 1, abs(u)))
    curvature, _ = finite_difference_curvature(objective, point, steps, central=False)
    return replace(point, curvature=curvature)


def finite_difference_curvature(
    objective: Objective, point: Point, steps: np.ndarray, central: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Minus the Hessian, from gradients `steps` (n,) away: its symmetric part, and its skew part, which is error."""
    found = np.zeros((len(steps), len(steps)))
    for i in np.flatnonzero(point.free):
        step = np.eye(len(steps))[i] * steps[i]
        ahead = point.grad - objective.grad(point.u + step)
        behind = objective.grad(point.u - step) - point.grad if central or np.isnan(ahead).any() else ahead
        # Beside a place where the function is undefined, one side must do.
        found[i] = (np.where(np.isnan(ahead), behind, ahead) + np.where(np.isnan(behind), ahead, behind)) / 2 / steps[i]
    found = np.where(np.isfinite(found) & point.free, found, 0)
    return (found + found.T) / 2, (found - found.T) / 2


def solve_subproblem(objective: Objective, point: Point, radius: np.ndarray) -> tuple[np.ndarray, float]:
    """The step p = (B + λI)⁻¹g, with the least damping λ that keeps it within `radius` (n,); and its predicted gain."""
    radius = np.where(objective.logarithmic, np.minimum(radius, MAX_LOG_STEP), radius) * point.free
    grad = np.where(point.free, point.grad, 0) * radius
    eigenvalues, vectors = np.linalg.eigh(point.positive_curvature() * radius * radius[:, None])
    eigenvalues = np.maximum(eigenvalues, 1e-15 * eigenvalues.max() + 1e-12)
    along = grad @ vectors
    for damping in (0, *np.geomspace(1e-14, 1, 200) * np.linalg.norm(along)):
        moves = along / (eigenvalues + damping)
        if abs(vectors @ moves).max() <= 1:
            break
    return radius * (vectors @ moves), float(moves @ (along - eigenvalues * moves / 2))


def remaining_gain(objective: Objective, point: Point) -> float:
    """How much higher the quadratic model puts the maximum."""
    _, gain = solve_subproblem(objective, point, 1e3 * scales(objective, point))
    return gain


def trust_region(objective: Objective, point: Point, gain_tol: float, max_steps: int) -> Point:
    """Iterate until the `remaining_gain` is within `gain_tol`, or no step gains. Returns `point` if it never moves."""
    radius = FIRST_RADIUS * scales(objective, point)
    steps = rejections = 0
    while steps < max_steps and rejections < MAX_REJECTIONS and remaining_gain(objective, point) > gain_tol:
        step, predicted = solve_subproblem(objective, point, radius)
        u = point.u + step
        used = abs(step / radius).max()
        # A gain too small to see is taken on the gradient's word.
        floor = point.value - point.noise if predicted < point.noise else point.value
        value, error = objective.evaluate(u, floor)
        grad = objective.grad(u) if value >= floor else np.full(len(u), np.nan)
        if not np.isfinite(grad[point.free]).all():
            radius = radius * used / 3
            rejections += 1
            continue
        ratio = (value - point.value + point.noise) / predicted
        if ratio > GOOD_RATIO and used > 0.7:
            radius = radius * 2
        elif ratio < POOR_RATIO:
            radius = radius * (used / 2)
        curvature = _bfgs_update(point.positive_curvature(), step, np.where(point.free, point.grad - grad, 0))
        point = Point(u, value, error, grad, curvature, point.free)
        steps += 1
        rejections = 0
    return point


def _bfgs_update(B: np.ndarray, s: np.ndarray, y: np.ndarray) -> np.ndarray:
    """After a step s over which the gradient fell by y. Powell's damping keeps B positive (procedure 18.2)."""
    Bs = B @ s
    sBs = s @ Bs
    if not sBs > 0:
        return B
    if s @ y < 0.2 * sBs:
        y = Bs + (y - Bs) * 0.8 * sBs / (sBs - s @ y)
    return B - np.outer(Bs, Bs / sBs) + np.outer(y, y / (s @ y))
