"""The ends of a profile interval: where the best height, with one coordinate held, has dropped by a given amount.

The root of twice the drop is nearly linear in the coordinate, and its slope is known from the gradient, so Newton's
method needs two or three climbs.
"""

from dataclasses import replace

import numpy as np

from zakai.numerics.maximum import ENDLESS, LEVEL, Maximum, search
from zakai.numerics.trust_region import LEAP, Objective, Point, ascend, convex, scales

MOST = 40

STRIDE = 0.5
"""The first steps in a logarithmic coordinate are no longer, since heights may be dear far from the summit."""


class Higher(Exception):
    """The profile passed a point above the summit."""

    def __init__(self, u: np.ndarray) -> None:
        self.u = u


def profile_end(objective: Objective, maximum: Maximum, i: int, side: int, z: float) -> float:
    """Coordinate i where the drop is z²/2: infinite if it never is, and NaN if the way there has no height."""
    assert maximum.inner is not None
    top = inside = maximum.point
    if maximum.ends.get(i) in (0, side):
        return side * np.inf
    logarithmic, scale = objective.logarithmic[i], scales(objective, top)[i]
    spread = np.nan_to_num(maximum.covariance()[0][i, i] ** 0.5, nan=scale)
    reach = (LEAP if i in maximum.ends else STRIDE) if logarithmic else 4 * max(spread, scale)
    origin = maximum.inner[i] if i in maximum.ends else top.u[i]
    # Distances from the origin, outwards: the furthest known to be inside, the nearest known to be outside, the next.
    near, far, distance = -ENDLESS if i in maximum.ends else 0.0, np.inf, min(z * spread, reach)
    blocked, rate = False, 0.0
    for _ in range(MOST):
        point = _best(objective, maximum, inside, i, origin + side * distance)
        if point is None:
            far, blocked, step = distance, True, np.nan
        else:
            drop, before, rate = top.height.value - point.height.value, rate, -side * point.slope[i]
            if drop < -max(10 * LEVEL, 2 * top.noise):
                raise Higher(point.u)
            root = np.sqrt(2 * max(drop, 0))
            step = (z - root) * root / rate if rate > 0 and root > 0 else np.inf
            if abs(root - z) < max(0.01, top.noise) and np.isfinite(step):
                return origin + side * (distance + step)
            if root > z:
                far, blocked, rate = distance, False, 0.0
            elif logarithmic and (
                (distance > 3 * LEAP and abs(rate) < LEVEL)
                # Towards a bound the slope dies away geometrically, so the rest of the drop can be foreseen.
                or (0 < rate < before and drop + 1.2 * rate * (distance - near) / np.log(before / rate) < z**2 / 2)
            ):
                return side * np.inf
            else:
                near, inside, reach = distance, point, min(1.1 * reach, LEAP) if logarithmic else 3 * reach
        distance += min(step, reach)
        if not near < distance < far:
            distance = (near + far) / 2
        if far - near < 1e-3 * spread:
            return np.nan if blocked else origin + side * distance
        if near > (ENDLESS if logarithmic else 1e6 * scale):
            return side * np.inf
    return np.nan


def _best(objective: Objective, maximum: Maximum, known: Point, i: int, value: float) -> Point | None:
    """The highest point with coordinate i at `value`, starting from a `known` one."""
    assert maximum.inner is not None
    others, u = np.arange(len(known.u)) != i, known.u.copy()
    u[i] = value
    if maximum.ends:
        # What is at its limit at the summit need not stay there.
        u = np.where(others & ~known.free, maximum.inner, u)
        found = search(objective, u, others, lambda _: None)
        if found is None or not found.reached:
            return None
        objective.height(found.point.u)
        return replace(found.point, slope=objective.slope(found.point.u))
    B, ahead = convex(maximum.point), u.copy()
    ahead[others] -= np.linalg.solve(B[np.ix_(others, others)], B[others, i]) * (value - known.u[i])
    ahead = np.where(objective.logarithmic, np.clip(ahead, u - LEAP, u + LEAP), ahead)
    for start in (ahead, u):
        if (height := objective.height(start)).value > -np.inf:
            point = Point(start, height, objective.slope(start), known.curvature, others)
            return ascend(objective, point, max(1e-5, height.error), 100) if np.isfinite(point.slope).all() else None
    return None
