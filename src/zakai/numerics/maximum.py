"""Find a maximum, and what kind it is: a peak, a ridge, a limit at the end of a coordinate, or none at all.

Each round measures the Hessian and climbs from it. The search ends only when a fresh Hessian shows nothing to gain.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from zakai.numerics.trust_region import LEAP, Objective, Point, ascend, curvature, newton, promise, scales

ROUNDS = 20
GOAL, FINE_GOAL = 1e-6, 1e-13
"""The gain that may be left. Near a ridge it is less, since a ridge looks flat only from its very crest."""

LEVEL = 1e-3
"""A coordinate is level if moving it by its scale changes the height by less than this."""

ENDLESS = 46.0
"""A logarithmic coordinate that has come so far, a factor of 1e20, and still gains, will gain for ever."""


@dataclass(frozen=True)
class Maximum:
    """Where a search ended. `ends` maps a coordinate to the side, -1 or 1, at whose limit it is, or to 0 if idle."""

    point: Point
    reached: bool
    ends: dict[int, int] = field(default_factory=dict)
    blur: float = 0.0  # an eigenvalue among `point.modes()` that is smaller is zero
    inner: np.ndarray | None = None  # `point.u`, but for each coordinate in `ends` a value at which it matters

    @property
    def inside(self) -> np.ndarray:
        """The point, with each coordinate that is at an end brought back to where it matters."""
        return self.point.u if self.inner is None else np.where(self.point.free, self.point.u, self.inner)

    def covariance(self) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of the curvature, NaN for coordinates that it leaves open; and which of those form ridges."""
        values, vectors = self.point.modes()
        flat = values <= self.blur
        ridge = np.linalg.norm(vectors[:, flat], axis=1) > np.clip(self.blur**0.5, 1e-2, 0.2)
        spread = vectors[:, ~flat] * self.point.widths[:, None]
        known = self.point.free & ~ridge
        return np.where(known & known[:, None], spread / values[~flat] @ spread.T, np.nan), ridge


def search(
    objective: Objective,
    start: np.ndarray,
    free: np.ndarray,
    tell: Callable[[Point], None],
    span: np.ndarray | None = None,
) -> Maximum | None:
    """Climb from `start` in the `free` coordinates. None if it has no height, or no gradient.

    A level logarithmic coordinate is not followed away from its `span`, which is (coordinates, 2).
    """
    span = np.tile([-np.inf, np.inf], (len(start), 1)) if span is None else span
    point = stand(objective, start, free)
    if point is None:
        return None
    ends: dict[int, int] = {}
    goal, inner, blur = GOAL, start.copy(), 0.0
    for _ in range(ROUNDS):
        tell(point)
        enough = max(goal, point.height.error * (0.1 if goal == GOAL else 1e-4))
        before, point = point, ascend(objective, point, enough, 12 + 3 * point.free.sum())
        objective.height(point.u)
        near = promise(objective, point) <= enough or point is before
        point, blur = _measured(objective, point, near)
        if (abs(np.where(point.free, point.u - start, 0))[objective.logarithmic] > ENDLESS).any() and not near:
            break
        if promise(objective, point) > max(10 * enough, point.noise) and point.u is not before.u:
            continue
        keen = not objective.rough or point.height.error < 100 * GOAL  # the gradient can lead to a ridge's very crest
        if moved := _off_plateau(objective, point, start, span, ends, inner) or _off_saddle(objective, point, blur):
            point = moved
        elif goal > FINE_GOAL and keen and (abs(point.modes()[0]) < 4 * blur).any():
            goal = FINE_GOAL
        elif promise(objective, point) > max(LEVEL, point.noise):
            break
        elif (moved := _off_end(objective, point, ends, inner)) is not None:
            point = moved
        else:
            return Maximum(_polished(objective, point), True, ends, blur, inner)
    return Maximum(point, False)


def stand(objective: Objective, u: np.ndarray, free: np.ndarray) -> Point | None:
    """The point with a rough curvature, taken before anything is known of the peak's widths."""
    if (height := objective.height(u)).value == -np.inf or not np.isfinite((slope := objective.slope(u))[free]).all():
        return None
    point = Point(u, height, slope, np.zeros((len(u), len(u))), free)
    steps = np.where(objective.logarithmic, 1e-3, 1e-5 * np.maximum(abs(u), u == 0))
    return replace(point, curvature=curvature(objective, point, steps, central=False)[0])


def _measured(objective: Objective, point: Point, central: bool) -> tuple[Point, float]:
    """The point with its Hessian, and the error of that Hessian's eigenvalues."""
    if objective.rough and point.free.any() and (found := _measured_widely(objective, point)):
        return found
    steps = np.clip(point.height.error**0.5, 1e-3, 0.1) * np.minimum(point.widths, scales(objective, point))
    hessian, skew = curvature(objective, point, steps, central)
    point = replace(point, curvature=hessian)
    widths = np.where(point.free & (np.diag(hessian) != 0), point.widths, 0)
    return point, _blur(point, np.linalg.norm(skew * widths * widths[:, None]))


def _measured_widely(objective: Objective, point: Point) -> tuple[Point, float] | None:
    """The same by steps that dwarf the gradient's jumps: up to half the peak's width, along each of its own axes."""
    values, vectors = point.modes()
    length, free = np.clip(5 * point.height.error ** (1 / 3), 1e-3, 0.5), point.free
    steps = length * vectors * point.widths[:, None] / np.sqrt(np.maximum(abs(values), 0.01))
    steps /= np.maximum(1, 2 * abs(steps / scales(objective, point)[:, None]).max(0))
    changes = np.array([objective.slope(point.u - step) - objective.slope(point.u + step) for step in steps.T])
    if not np.isfinite(bends := changes[:, free] @ steps[free] / 2).all():
        return None
    inverse = np.linalg.inv(steps[free]) @ np.eye(len(free))[free]
    point = replace(point, curvature=inverse.T @ (bends + bends.T) / 2 @ inverse)
    longest = np.linalg.norm(steps / point.widths[:, None], axis=0).max()
    return point, _blur(point, np.linalg.norm(bends - bends.T) / 2 / max(longest, length) ** 2)


def _blur(point: Point, skew: Any) -> float:
    # Off the crest of a curved ridge, the slope bends the Hessian.
    bend = np.linalg.norm(np.where(point.free & (np.diag(point.curvature) != 0), point.slope * point.widths, 0))
    return float(3e-7 + 3 * skew + min(bend, 0.01))


def _off_plateau(
    objective: Objective, point: Point, start: np.ndarray, span: np.ndarray, ends: dict[int, int], inner: np.ndarray
) -> Point | None:
    """Look along the first level coordinate for where it matters. Go there if that is higher; else record its end."""
    scale, visible = scales(objective, point), max(LEVEL, 10 * point.noise)
    change = abs(point.slope) * scale + abs(np.diag(point.curvature)) * scale**2
    level = np.flatnonzero(point.free & (change < visible)).tolist()
    if (i := next((i for i in level if not _peaks(objective, point, i)), None)) is None:
        return None
    u, base = point.u.copy(), point.height.value
    ends[i], back = 0, 1 if start[i] >= u[i] else -1
    for side in (back, -back):
        for k in range(1, int(ENDLESS / LEAP) if objective.logarithmic[i] else 3):
            u = _with(point.u, i, point.u[i] + side * k * LEAP * scale[i])
            if not abs(gain := objective.height(u).value - base) < 3 * visible:
                break
            if objective.logarithmic[i] and (u[i] > span[i, 1] if side > 0 else u[i] < span[i, 0]):
                break
        if gain >= 3 * visible and (higher := stand(objective, u, point.free)):
            del ends[i]
            return higher
        if -np.inf < gain <= -3 * visible:
            ends[i], inner[i] = -side, u[i]
            break
    u = _with(point.u, i, ends[i] * np.inf) if ends[i] and objective.logarithmic[i] else point.u
    # The function may be undefined at the limit itself, as it is for an sd of 0.
    if (height := objective.height(u, base - point.noise)).value < base - point.noise:
        u, height = point.u, objective.height(point.u)
    return Point(u, height, objective.slope(u), point.curvature, _with(point.free, i, False))


def _peaks(objective: Objective, point: Point, i: int) -> bool:
    """Whether a plain number has a true peak, however wide: it has no scale by which to be called level."""
    if objective.logarithmic[i] or point.curvature[i, i] <= 0:
        return False
    sides = (objective.height(_with(point.u, i, point.u[i] + side * point.widths[i])) for side in (-1, 1))
    return all(0.05 < point.height.value - height.value < 5 for height in sides)


def _off_end(objective: Objective, point: Point, ends: dict[int, int], inner: np.ndarray) -> Point | None:
    """Free a coordinate that was left at its limit, if the others have since moved so that it gains by returning."""
    for i in [i for i, side in ends.items() if side]:
        u, floor = _with(point.u, i, inner[i]), point.height.value + point.noise
        if objective.height(u, floor).value > floor and (higher := stand(objective, u, _with(point.free, i, True))):
            del ends[i]
            return higher
    return None


def _off_saddle(objective: Objective, point: Point, blur: float) -> Point | None:
    values, vectors = point.modes()
    if not values.size or values[0] > -blur:
        return None
    direction, floor = vectors[:, 0] * point.widths, point.height.value + max(GOAL, point.noise)
    direction /= abs(direction / scales(objective, point)).max()
    for length in np.outer(0.3 ** np.arange(4), (1, -1)).ravel():
        if objective.height(point.u + length * direction, floor).value > floor:
            return stand(objective, point.u + length * direction, point.free)
    return None


def _polished(objective: Objective, point: Point) -> Point:
    """One last Newton step, too short to change the Hessian."""
    u = point.u + newton(objective, point, 0.01 * scales(objective, point))[0]
    floor = point.height.value - point.noise
    return replace(point, u=u, height=height) if (height := objective.height(u, floor)).value >= floor else point


def _with(array: np.ndarray, i: int, value: float) -> np.ndarray:
    return np.where(np.arange(len(array)) == i, value, array)
