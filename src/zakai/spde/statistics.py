"""Long-time statistics: averages whose errors allow for autocorrelation, Hölder exponents, and loss of memory."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from zakai.arguments import one_of
from zakai.errors import AccuracyError, InputError
from zakai.numerics.precision import float64
from zakai.numerics.trees import Numbers
from zakai.spde.equations import Equation, SuperBrownian
from zakai.spde.field import Field
from zakai.spde.problem import Problem, finite, require_room
from zakai.spde.solving import run
from zakai.spde.terms import number

if TYPE_CHECKING:
    import xarray as xr

MANY_PATHS = 16
"""From so many, the scatter between paths gives the error. That holds even where the dynamics are not ergodic."""

FEWEST_EFFECTIVE = 20
"""With fewer independent samples than this, the autocovariance gives no sound error."""


class Estimate(NamedTuple):
    """A statistic of a record. Each field is a number, or an array over the dimensions that were kept.

    Attributes:
        value: The estimate.
        error: One standard error. It is inf where the record is too short to tell.
        effective: The number of independent samples that the record is worth.
    """

    value: Numbers
    error: Numbers
    effective: Numbers


def average(series: "xr.DataArray", after: float | None = None) -> Estimate:
    """The mean over paths and times, with an error that allows for autocorrelation.

    Args:
        series: An array with the dimension time, and perhaps path, such as `field.integral(np.square)`. With fewer than
            16 paths its times must be equally spaced.
        after: The time from which it counts. By default the first.

    Returns:
        The mean and its standard error. Any other dimensions are kept, as NumPy axes.

    Raises:
        AccuracyError: If the record is too short for an error bar.
    """
    if "time" not in getattr(series, "dims", ()) or not hasattr(series, "shape"):
        raise InputError("average needs an xarray DataArray with a dimension time, such as field.integral(np.square).")
    values = (series if "path" in series.dims else series.expand_dims("path")).transpose("path", "time", ...).values
    values = finite("series", values)
    found = _mean(values[:, _later(series["time"].values, after, even=len(values) < MANY_PATHS)])
    if np.isinf(found.error).all():
        raise AccuracyError(
            f"The record is worth about {np.max(found.effective):.0f} independent samples, too few for an error bar. "
            f"Run longer, or give {MANY_PATHS} paths or more.",
            found,
        )
    return found


def _mean(values: np.ndarray) -> Estimate:
    """Over the first two axes, paths and times. The autocovariance is summed by Geyer's initial monotone sequence."""
    paths, count = values.shape[:2]
    mean, unit = values.mean((0, 1)), np.maximum(abs(values).max((0, 1)), np.finfo(float).tiny)
    centred = (values - mean) / unit
    var = (centred**2).mean((0, 1))
    if paths >= MANY_PATHS:
        spread = centred.mean(1).var(0, ddof=1) / paths
    else:
        power = (abs(np.fft.rfft(centred, 2 * count, axis=1)) ** 2).mean(0)
        cov = np.fft.irfft(power, axis=0)[: count + count % 2] / count
        pairs = np.minimum.accumulate(np.maximum(cov[::2] + cov[1::2], 0), 0)
        # Taking off the sample's mean lowers each lag that is summed by the mean's own variance.
        spread = np.maximum(2 * pairs.sum(0) - var, var) / np.maximum(paths * count - 4 * (pairs > 0).sum(0), 1)
    constant = (var <= 1e-24) & (paths * count > 1)
    effective = np.where(constant, paths * count, var / np.maximum(spread, 1e-300))
    trusted = constant | (paths >= MANY_PATHS) | (effective >= FEWEST_EFFECTIVE)
    return Estimate(mean[()], np.where(trusted, unit * spread**0.5, np.inf)[()], effective[()])


def _later(times: np.ndarray, after: float | None, even: bool) -> slice:
    first = 0 if after is None else int(np.searchsorted(times, number("after", after, -np.inf)))
    if first == len(times):
        raise InputError(f"after is {after:g}, but the last time is {times[-1]:g}.")
    gaps = np.diff(times[first:])
    if even and gaps.size and not np.ptp(gaps) < 1e-3 * gaps.max():
        raise InputError("This needs equally spaced times. Give such times, or an `after` from which they are so.")
    return slice(first, None)


def holder_exponent(
    field: Field, along: str = "space", after: float | None = None, species: str | None = None
) -> Estimate:
    """The exponent H, up to 2, with which increments in "space" or in "time" shrink: 1/2 and 1/4 for white noise.

    S(r), the mean square of second differences at lag r, is a r^(2H) less a constant for the modes that the grid
    lacks. So H comes from S(4r) − S(2r) over S(2r) − S(r), with r two cells or one frame.

    Args:
        field: A result of `solve`, at equally spaced times.
        along: "space", which needs 64 points on each axis, or "time", which needs 16 times.
        after: The time from which the field counts. By default the first.
        species: The name of one. By default the first.

    Returns:
        H, with its standard error.
    """
    names, space = field.equation.species, field.problem.space
    timed = one_of("along", along, ("space", "time")) == "time"
    index = 0 if species is None else names.index(one_of("species", species, names))
    u = field.frames[:, _later(field.times, after, even=True), index]
    if u.shape[1] < 16 if timed else min(space.points) < 64:
        raise InputError(f"An exponent in {along} needs at least {'16 times' if timed else '64 points on each axis'}.")

    def structure(axis: int, lag: int) -> np.ndarray:
        v = np.moveaxis(u, axis, 0)
        count = len(v) - (8 if timed else 16)  # the same for every lag
        increments = v[:count] - 2 * v[lag : lag + count] + v[2 * lag : 2 * lag + count]
        return np.moveaxis(increments**2, 0, axis).mean(space.axes)

    axes, lags = ((1,), (1, 2, 4)) if timed else (space.axes, (2, 4, 8))
    short, long = np.diff([sum(structure(axis, lag) for axis in axes) for lag in lags], axis=0)
    if not (short.mean() > 0 and long.mean() > short.mean()):
        finer = "closer times" if timed else "more points"
        raise AccuracyError(
            f"Increments in {along} do not shrink with the lag: the field is flat, or it needs {finer}."
        )
    scatter = _mean(long / long.mean() - short / short.mean())
    return Estimate(np.log(long.mean() / short.mean()) / np.log(4), scatter.error / np.log(4), scatter.effective)


class Approach(NamedTuple):
    """How two solutions come together.

    Attributes:
        rate: The distance falls as exp(−rate t). It is negative if the solutions part.
        error: One standard error of that, from the scatter between paths. None for one path.
        times: Of shape (times,).
        distance: In the L² norm, of shape (paths, times).
    """

    rate: float
    error: float | None
    times: np.ndarray
    distance: np.ndarray


@float64
def approach(
    equation: Equation,
    first: ArrayLike,
    second: ArrayLike,
    times: ArrayLike,
    *,
    paths: int = 1,
    step: float | None = None,
    seed: int = 0,
    truncated: bool = False,
) -> Approach:
    """How fast the solutions from two initial values come together under the same noise.

    The rate is that over the later half of the times at which the distance is well above the solver's own errors.

    Args:
        equation: An `Equation`, other than `SuperBrownian`.
        first: Initial values, as for `solve`.
        second: Others on the same grid.
        times: The times at which to compare the solutions, of shape (times,).
        paths: The number of independent pairs.
        step: As for `solve`.
        seed: As for `solve`.
        truncated: As for `solve`.

    Returns:
        The rate, its standard error, and the distance at each time.
    """
    if isinstance(equation, SuperBrownian):
        raise InputError("Super-Brownian motion is drawn by branching, so two solutions have no noise to share.")
    one, other = (Problem.of(equation, start, times, paths, truncated) for start in (first, second))
    if one.space != other.space:
        raise InputError(
            f"first and second must share one grid, but have shapes {np.shape(first)} and {np.shape(second)}."
        )
    require_room(one.space, 2 * paths * len(equation.species), len(one.times))
    starts = [np.repeat(problem.initial, paths // len(problem.initial), 0) for problem in (one, other)]
    field = run(one.with_initial(np.concatenate(starts)), None, step, seed, copies=2)
    apart = field.frames[:paths] - field.frames[paths:]
    distance = np.sqrt((apart**2 * one.space.cells()).sum(one.space.axes).sum(2))
    floor = max(1e-12 * abs(field.frames).max(), field.error or 0) * one.space.volume**0.5
    last = int(np.logical_and.accumulate((distance > floor).all(0)).sum()) - 1
    if last < 2 or one.times[last] == one.times[last // 2]:
        raise AccuracyError(
            "The solutions differ at fewer than three times. Give closer times, or starts further apart."
        )
    rates = np.log(distance[:, last // 2] / distance[:, last]) / (one.times[last] - one.times[last // 2])
    error = float(rates.std(ddof=1) / paths**0.5) if paths > 1 else None
    return Approach(float(rates.mean()), error, one.times, distance)
