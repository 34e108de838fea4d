"""Find a maximum, and what kind it is: a peak, a ridge, a limit at the end of a coordinate, or none at all.

Each round takes trust-region steps and then measures the Hessian. The search ends only when a fresh Hessian shows
nothing to gain, and the point is on no plateau or saddle from which a longer move would gain.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from zakai.numerics.trust_region import (
    MAX_LOG_STEP,
    Objective,
    Point,
    finite_difference_curvature,
    initial_point,
    remaining_gain,
    scales,
    solve_subproblem,
    trust_region,
)

MAX_ROUNDS = 20
"""A search that has not converged by then has met a corner or a jump, or has no maximum to find."""

GAIN_TOL, RIDGE_GAIN_TOL = 1e-6, 1e-13
"""The gain that may be left. Near a ridge it is less, since a ridge looks flat only from its very crest."""

FLAT = 1e-3
"""A coordinate is flat if moving it by its scale changes the value by less than this."""

DIVERGED = 46.0
"""A logarithmic coordinate that has come so far, a factor of 1e20, and still gains, will gain for ever."""


@dataclass(frozen=True)
class Maximum:
    """Where a search ended."""

    point: Point
    converged: bool
    limits: dict[int, int] = field(default_factory=dict)  # by coordinate: the side, ±1, where it ended; 0 if it is idle
    eigenvalue_error: float = 0.0  # an eigenvalue of `point.eigen()` that is smaller is zero
    last_inside: np.ndarray | None = None  # (n,) for each coordinate at a limit, a value at which it still matters

    @property
    def inside(self) -> np.ndarray:
        """The point, with each coordinate that is at a limit brought back to where it matters."""
        if self.last_inside is None:
            return self.point.u
        return np.where(self.point.free, self.point.u, self.last_inside)

    def covariance(self) -> tuple[np.ndarray, np.ndarray]:
        """The inverse (n, n) of the curvature, NaN for coordinates that it leaves open; and which (n,) form ridges."""
        eigenvalues, vectors = self.point.eigen()
        flat = eigenvalues <= self.eigenvalue_error
        ridge = np.linalg.norm(vectors[:, flat], axis=1) > np.clip(self.eigenvalue_error**0.5, 1e-2, 0.2)
        axes = vectors[:, ~flat] * self.point.widths[:, None]
        known = self.point.free & ~ridge
        return np.where(known & known[:, None], axes / eigenvalues[~flat] @ axes.T, np.nan), ridge


def search(
    objective: Objective,
    start: np.ndarray,
    free: np.ndarray,
    callback: Callable[[Point], None],
    span: np.ndarray | None = None,
) -> Maximum | None:
    """Maximise over the `free` coordinates (n,), from `start` (n,). None if that has no value, or no gradient.

    `callback` is given the iterate before each round. A flat logarithmic coordinate is not followed away from its
    `span`, which is (n, 2).
    """
    point = initial_point(objective, start, free)
    if point is None:
        return None
    limits = _Limits(objective, start, np.tile([-np.inf, np.inf], (len(start), 1)) if span is None else span)
    on_ridge = False
    for _ in range(MAX_ROUNDS):
        callback(point)
        gain_tol = max(RIDGE_GAIN_TOL, point.error * 1e-4) if on_ridge else max(GAIN_TOL, point.error * 0.1)
        previous = point
        point = trust_region(objective, point, gain_tol, max_steps=12 + 3 * point.free.sum())
        stalled = point is previous
        objective.evaluate(point.u)  # the last evaluation may have been of a rejected step
        near = stalled or remaining_gain(objective, point) <= gain_tol
        point, eigenvalue_error = _measure_curvature(objective, point, central=near)

        travelled = abs(np.where(point.free, point.u - start, 0))
        if not near and (travelled[objective.logarithmic] > DIVERGED).any():
            break
        if not stalled and remaining_gain(objective, point) > max(10 * gain_tol, point.noise):
            continue
        if moved := limits.leave_plateau(point) or _leave_saddle(objective, point, eigenvalue_error):
            point = moved
        elif not on_ridge and _can_follow_ridge(objective, point, eigenvalue_error):
            on_ridge = True
        elif remaining_gain(objective, point) > max(FLAT, point.noise):
            break
        elif moved := limits.release(point):
            point = moved
        else:
            return Maximum(_last_step(objective, point), True, limits.sides, eigenvalue_error, limits.last_inside)
    return Maximum(point, False)


def _measure_curvature(objective: Objective, point: Point, central: bool) -> tuple[Point, float]:
    """The point with its Hessian, and the error of that Hessian's eigenvalues."""
    if objective.noisy_grad and point.free.any() and (found := _measure_along_axes(objective, point)):
        return found
    steps = np.clip(point.error**0.5, 1e-3, 0.1) * np.minimum(point.widths, scales(objective, point))
    curvature, skew = finite_difference_curvature(objective, point, steps, central)
    point = replace(point, curvature=curvature)
    widths = np.where(point.free & (np.diag(curvature) != 0), point.widths, 0)
    return point, _eigenvalue_error(point, float(np.linalg.norm(skew * widths * widths[:, None])))


def _measure_along_axes(objective: Objective, point: Point) -> tuple[Point, float] | None:
    """The same by steps that dwarf the gradient's jumps: up to half the peak's width, along each of its own axes."""
    free = point.free
    eigenvalues, vectors = point.eigen()
    length = np.clip(5 * point.error ** (1 / 3), 1e-3, 0.5)
    steps = length * vectors * point.widths[:, None] / np.sqrt(np.maximum(abs(eigenvalues), 0.01))
    steps /= np.maximum(1, 2 * abs(steps / scales(objective, point)[:, None]).max(0))
    changes = np.array([objective.grad(point.u - step) - objective.grad(point.u + step) for step in steps.T])
    along_axes = changes[:, free] @ steps[free] / 2
    if not np.isfinite(along_axes).all():
        return None
    inverse = np.linalg.inv(steps[free]) @ np.eye(len(free))[free]
    point = replace(point, curvature=inverse.T @ (along_axes + along_axes.T) / 2 @ inverse)
    longest = max(np.linalg.norm(steps / point.widths[:, None], axis=0).max(), length)
    return point, _eigenvalue_error(point, float(np.linalg.norm(along_axes - along_axes.T) / 2 / longest**2))


def _eigenvalue_error(point: Point, skew: float) -> float:
    # Off the crest of a curved ridge, the gradient bends the Hessian.
    bend = np.linalg.norm(np.where(point.free & (np.diag(point.curvature) != 0), point.grad * point.widths, 0))
    return 3e-7 + 3 * skew + min(float(bend), 0.01)


def _can_follow_ridge(objective: Objective, point: Point, eigenvalue_error: float) -> bool:
    """Whether the curvature may be singular, and the gradient is good enough to lead to the ridge's very crest."""
    precise = not objective.noisy_grad or point.error < 100 * GAIN_TOL
    eigenvalues, _ = point.eigen()
    return bool(precise and (abs(eigenvalues) < 4 * eigenvalue_error).any())


def _leave_saddle(objective: Objective, point: Point, eigenvalue_error: float) -> Point | None:
    """A higher point along the direction in which the function curves upwards most, if there is one."""
    eigenvalues, vectors = point.eigen()
    if not eigenvalues.size or eigenvalues[0] > -eigenvalue_error:
        return None
    direction = vectors[:, 0] * point.widths
    direction /= abs(direction / scales(objective, point)).max()
    floor = point.value + max(GAIN_TOL, point.noise)
    for length in np.outer(0.3 ** np.arange(4), (1, -1)).ravel():
        u = point.u + length * direction
        if objective.evaluate(u, floor).value > floor:
            return initial_point(objective, u, point.free)
    return None


def _last_step(objective: Objective, point: Point) -> Point:
    """One more Newton step, too short to change the Hessian."""
    step, _ = solve_subproblem(objective, point, 0.01 * scales(objective, point))
    floor = point.value - point.noise
    value, error = objective.evaluate(point.u + step, floor)
    return replace(point, u=point.u + step, value=value, error=error) if value >= floor else point


class _Limits:
    """The active set: coordinates that are held at a limit, or are idle. Its fields are those of `Maximum`."""

    def __init__(self, objective: Objective, start: np.ndarray, span: np.ndarray) -> None:
        self.objective, self.start, self.span = objective, start, span
        self.sides: dict[int, int] = {}
        self.last_inside = start.copy()

    def leave_plateau(self, point: Point) -> Point | None:
        """Look along the first flat coordinate for where it matters. Go there if that is higher, or else hold it."""
        scale = scales(self.objective, point)
        visible = max(FLAT, 10 * point.noise)
        change = abs(point.grad) * scale + abs(np.diag(point.curvature)) * scale**2
        flat = np.flatnonzero(point.free & (change < visible)).tolist()
        i = next((i for i in flat if not self._has_wide_peak(point, i)), None)
        if i is None:
            return None
        back = 1 if self.start[i] >= point.u[i] else -1
        for side in (back, -back):
            u, gain = self._plateau_edge(point, i, side * MAX_LOG_STEP * scale[i], 3 * visible)
            if gain >= 3 * visible and (higher := initial_point(self.objective, u, point.free)):
                return higher
            if -np.inf < gain <= -3 * visible:
                self.last_inside[i] = u[i]
                return self._hold(point, i, -side)
        return self._hold(point, i, 0)

    def release(self, point: Point) -> Point | None:
        """Free a coordinate that is at its limit, if the others have since moved so that it gains by returning."""
        floor = point.value + point.noise
        for i in [i for i, side in self.sides.items() if side]:
            u = _with(point.u, i, self.last_inside[i])
            if self.objective.evaluate(u, floor).value > floor and (
                higher := initial_point(self.objective, u, _with(point.free, i, True))
            ):
                del self.sides[i]
                return higher
        return None

    def _plateau_edge(self, point: Point, i: int, step: float, enough: float) -> tuple[np.ndarray, float]:
        """Walk along coordinate i until the value has changed by `enough`. Returns the last place, and its gain."""
        logarithmic = self.objective.logarithmic[i]
        low, high = self.span[i]
        for k in range(1, int(DIVERGED / MAX_LOG_STEP) if logarithmic else 3):
            u = _with(point.u, i, point.u[i] + k * step)
            gain = self.objective.evaluate(u).value - point.value
            beyond_span = u[i] > high if step > 0 else u[i] < low
            if not abs(gain) < enough or logarithmic and beyond_span:
                break
        return u, gain

    def _hold(self, point: Point, i: int, side: int) -> Point:
        """Stop coordinate i from moving, and put it at its limit on this side if it has one."""
        self.sides[i] = side
        u = _with(point.u, i, side * np.inf) if side and self.objective.logarithmic[i] else point.u
        floor = point.value - point.noise
        value, error = self.objective.evaluate(u, floor)
        if value < floor:  # the function may be undefined at the limit itself, as it is for an sd of 0
            u = point.u
            value, error = self.objective.evaluate(u)
        return Point(u, value, error, self.objective.grad(u), point.curvature, _with(point.free, i, False))

    def _has_wide_peak(self, point: Point, i: int) -> bool:
        """Whether a plain number has a true peak, however wide: it has no scale by which to be called flat."""
        if self.objective.logarithmic[i] or point.curvature[i, i] <= 0:
            return False
        beside = (_with(point.u, i, point.u[i] + side * point.widths[i]) for side in (-1, 1))
        return all(0.05 < point.value - self.objective.evaluate(u).value < 5 for u in beside)


def _with(array: np.ndarray, i: int, value: float) -> np.ndarray:
    return np.where(np.arange(len(array)) == i, value, array)
