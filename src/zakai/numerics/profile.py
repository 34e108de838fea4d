"""The ends of a profile interval: where the maximum over the other coordinates has dropped by z²/2.

The likelihood root √(2 · drop) is nearly linear in the coordinate that is held, and its derivative is known from the
gradient. So Newton's method, safeguarded by bisection, needs two or three maximisations.
"""

from dataclasses import replace

import numpy as np

from zakai.numerics.maximum import DIVERGED, FLAT, Maximum, search
from zakai.numerics.trust_region import MAX_LOG_STEP, Objective, Point, scales, trust_region

MAX_ITERATIONS = 40
"""Enough for steps of `MAX_LOG_STEP` to reach `DIVERGED`."""

FIRST_LOG_STEP = 0.5
"""The first steps in a logarithmic coordinate are no longer, since values may be costly far from the maximum."""

ROOT_TOL = 0.01
"""Within this of z, one more Newton step is taken without being evaluated."""


class HigherPoint(Exception):
    """The profile passed a point u that is above the maximum."""

    def __init__(self, u: np.ndarray) -> None:
        self.u = u


def profile_end(objective: Objective, maximum: Maximum, i: int, side: int, z: float) -> float:
    """Coordinate i where the drop is z²/2, on the `side` -1 or 1 of the maximum.

    It is infinite if the drop is never so large, and NaN if the way there cannot be evaluated.
    """
    assert maximum.last_inside is not None
    if maximum.limits.get(i) in (0, side):
        return side * np.inf
    top = known = maximum.point
    logarithmic = objective.logarithmic[i]
    scale = scales(objective, top)[i]
    covariance, _ = maximum.covariance()
    se = np.nan_to_num(covariance[i, i] ** 0.5, nan=scale)
    at_limit = i in maximum.limits
    origin = maximum.last_inside[i] if at_limit else top.u[i]
    max_step = (MAX_LOG_STEP if at_limit else FIRST_LOG_STEP) if logarithmic else 4 * max(se, scale)

    # Distances are from the origin, outwards.
    inside = -DIVERGED if at_limit else 0.0  # the furthest that is known to be within the interval
    outside = np.inf  # the nearest that is not
    blocked = False  # that one could not be evaluated
    distance = min(z * se, max_step)
    rate = 0.0  # at which the drop grows
    for _ in range(MAX_ITERATIONS):
        point = _profile_point(objective, maximum, known, i, origin + side * distance)
        if point is None:
            outside = distance
            blocked = True
            step = np.nan
        else:
            drop = top.value - point.value
            if drop < -max(10 * FLAT, 2 * top.noise):
                raise HigherPoint(point.u)
            previous_rate, rate = rate, -side * point.grad[i]
            root = np.sqrt(2 * max(drop, 0))
            step = (z - root) * root / rate if rate > 0 and root > 0 else np.inf
            if abs(root - z) < max(ROOT_TOL, top.noise) and np.isfinite(step):
                return origin + side * (distance + step)
            if root > z:
                outside = distance
                blocked = False
                rate = 0.0
            elif logarithmic and _levels_out(z**2 / 2 - drop, distance, distance - inside, rate, previous_rate):
                return side * np.inf
            else:
                inside = distance
                known = point
                max_step = min(1.1 * max_step, MAX_LOG_STEP) if logarithmic else 3 * max_step
        distance += min(step, max_step)
        if not inside < distance < outside:
            distance = (inside + outside) / 2
        if outside - inside < 1e-3 * se:
            return np.nan if blocked else origin + side * distance
        if inside > (DIVERGED if logarithmic else 1e6 * scale):
            return side * np.inf
    return np.nan


def _levels_out(lacking: float, distance: float, last_step: float, rate: float, previous_rate: float) -> bool:
    """Whether the profile in a logarithmic coordinate will never drop by the amount that is still `lacking`."""
    if distance > 3 * MAX_LOG_STEP and abs(rate) < FLAT:
        return True
    # Towards a bound the rate dies away geometrically, so the rest of the drop can be foreseen.
    return 0 < rate < previous_rate and 1.2 * rate * last_step / np.log(previous_rate / rate) < lacking


def _profile_point(objective: Objective, maximum: Maximum, known: Point, i: int, held: float) -> Point | None:
    """The highest point with coordinate i `held`, starting from a `known` point of the profile."""
    assert maximum.last_inside is not None
    others = np.arange(len(known.u)) != i
    u = np.where(others, known.u, held)
    if maximum.limits:
        # What is at its limit at the maximum need not stay there.
        found = search(objective, np.where(others & ~known.free, maximum.last_inside, u), others, lambda _: None)
        if found is None or not found.converged:
            return None
        objective.evaluate(found.point.u)
        return replace(found.point, grad=objective.grad(found.point.u))

    # The quadratic model at the maximum predicts how the others follow.
    B = maximum.point.positive_curvature()
    predicted = u.copy()
    predicted[others] -= np.linalg.solve(B[np.ix_(others, others)], B[others, i]) * (held - known.u[i])
    predicted = np.where(objective.logarithmic, np.clip(predicted, u - MAX_LOG_STEP, u + MAX_LOG_STEP), predicted)
    for start in (predicted, u):
        value, error = objective.evaluate(start)
        if value > -np.inf:
            point = Point(start, value, error, objective.grad(start), known.curvature, others)
            return trust_region(objective, point, max(1e-5, error), 100) if np.isfinite(point.grad).all() else None
    return None
