"""The integrand q f(p/q) of each divergence, from the logs of the densities.

With ℓ = log(p/q) it is max(p, q) times a function of ℓ. A multiple of p - q is added so that no term is negative, which
leaves the integral as it was and keeps small divergences accurate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from zakai.errors import InputError


class Kind(NamedTuple):
    """A divergence. That of "hellinger" is the square of the distance."""

    name: str
    log_shape: Callable[[np.ndarray], np.ndarray]
    offset: float = 0.0  # f(1)

    def terms(self, log_p: Any, log_q: Any) -> np.ndarray:
        top = np.maximum(log_p, log_q)
        return np.where(top == -np.inf, 0, np.exp(top + self.log_shape(np.asarray(log_p - log_q))))

    def apart(self, p_mass: float = 1.0, q_mass: float = 1.0) -> float:
        """What is added by mass of p where q has none, and by mass of q where p has none."""
        return float(self.terms(np.log([p_mass, 0]), np.log([0, q_mass])).sum())


def _kl(ratio: np.ndarray) -> np.ndarray:
    below = np.maximum(ratio, -800)
    return np.log(abs(np.where(ratio > 0, ratio + np.expm1(-ratio), below * np.exp(below) - np.expm1(below))))


def _tv(ratio: np.ndarray) -> np.ndarray:
    return np.log(-np.expm1(-abs(ratio)))


SHAPES = {
    "tv": _tv,
    "hellinger": lambda ratio: 2 * _tv(ratio / 2),
    "kl": _kl,
    "chi2": lambda ratio: 2 * _tv(ratio) + np.maximum(ratio, 0),
}


def read_kind(kind: Any) -> Kind:
    """From a name, or from a convex function of the ratio p/q."""
    if isinstance(kind, Kind):
        return kind
    if isinstance(kind, str) and kind in SHAPES:
        return Kind(kind, SHAPES[kind])
    if not callable(kind):
        raise InputError(f"Unknown divergence {kind!r}: choose from {', '.join(SHAPES)}, or give a convex function.")
    with np.errstate(all="ignore"):
        return _convex(_on_arrays(kind))


def _on_arrays(f: Callable[[Any], Any]) -> Callable[[np.ndarray], np.ndarray]:
    def one(r: float) -> float:
        try:
            return float(f(r))
        except OverflowError:
            return np.inf
        except (TypeError, ValueError) as error:
            raise InputError(f"f must give one number for each positive ratio, but f({r:g}) raised: {error}") from error

    try:
        if np.shape(f(np.array([0.5, 1.0, 2.0]))) == (3,):
            return lambda r: np.asarray(f(r), float)
    except (TypeError, ValueError):
        pass  # a function of one number, such as math.log
    return np.vectorize(one, otypes=[float])


def _convex(f: Callable[[np.ndarray], np.ndarray]) -> Kind:
    r = np.exp(np.arange(-40, 41) / 8)
    values = f(r)
    slopes = np.diff(values) / np.diff(r)
    if not np.isfinite(values).all():
        raise InputError(
            f"f must be finite for positive ratios, but is not at {r[np.argmin(np.isfinite(values))]:.3g}."
        )
    bends = np.diff(slopes) + 1e-9 * (abs(slopes[1:]) + abs(values[1:-1]) / r[1:-1])
    if bends.min() < 0:
        raise InputError(f"f must be convex, but it bends down at the ratio {r[1 + np.argmin(bends)]:.3g}.")
    offset, tangent = values[40], np.diff(f(np.array([1 - 2**-17, 1 + 2**-17])))[0] * 2**16

    def near(ratio: np.ndarray) -> np.ndarray:
        r = np.exp(ratio)
        return np.maximum(f(r) - offset - tangent * (r - 1), 0) / np.maximum(r, 1)

    # Ratios that overflow are reached by continuing f, as a power of the ratio or linearly in its log.
    reach = next((far for far in (300, 100, 30, 10) if np.isfinite(near(np.array([-far, far]))).all()), 5)
    half, full = near(np.outer([0.5, 1], [-reach, reach]).ravel()).reshape(2, 2)
    power, rise = full > 1e3 * half, np.where(full - half > 1e-6 * full, full - half, 0)

    def log_shape(ratio: np.ndarray) -> np.ndarray:
        side, beyond = (ratio > 0) * 1, 2 * (abs(ratio) / reach - 1)
        linear = np.log(full[side] + np.where(rise[side] > 0, rise[side] * beyond, 0))
        far = np.where(power[side], np.log(full[side]) + beyond * np.log(full / half)[side], linear)
        inside = near(np.clip(np.nan_to_num(ratio), -reach, reach).ravel()).reshape(ratio.shape)
        return np.where(beyond > 0, far, np.log(inside))

    return Kind("f", log_shape, float(offset))
