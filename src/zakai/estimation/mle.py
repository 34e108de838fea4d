"""Maximum likelihood: the search from each start, and its findings on the user's own scale."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from zakai.core.progress import announce
from zakai.errors import AccuracyError
from zakai.estimation.multistart import DISTINCT, climb, first_climb, off_flats
from zakai.estimation.objective import LogLikelihood, fitted_names
from zakai.estimation.result import Fit, held
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.maximum import Maximum
from zakai.numerics.profile import Higher, profile_end
from zakai.numerics.trust_region import scales
from zakai.results.estimates import Estimate
from zakai.solvers.options import Options

Starts = int | Sequence[Mapping[str, float]]


def maximum(
    kind: type[LogLikelihood], model: Model, table: Table, options: Options, starts: Starts, level: float | None
) -> Fit:
    """With profile intervals at `level`, if there is one."""
    others = [] if isinstance(starts, int) else [model.with_parameters(**start).values for start in starts]
    ranges = {name: (model.parameters[name].min, model.parameters[name].max) for name in fitted_names(model)}
    surface = kind(model, table, options, ranges)
    first = first_climb(surface)
    if isinstance(starts, int):
        rng = np.random.default_rng(options.seed)
        points = [_scattered(surface, first, rng) for _ in range(starts - 1)]
    else:
        points = [surface.coordinates.start(np.array([values[name] for name in ranges])) for values in others]
    summits = [first]
    for count, u in enumerate(points, 2):
        surface.failures = 0
        summits.append(climb(surface, u, f"start {count} of {len(points) + 1}: log-likelihood"))
    heights = list(map(_height, summits))
    # A climb that never ended is the answer only if it passed every maximum.
    best = max(summits, key=lambda summit: summit.point.height.value + DISTINCT * summit.reached if summit else -np.inf)

    if (rescued := off_flats(surface, best)) is not best:  # it goes on from the start that got furthest
        heights[[summit is best for summit in summits].index(True)], best = _height(rescued), rescued

    notes, intervals = _disagreement(heights), None
    while True:
        best = require_summit(surface, best, "likelihood")
        if surface.revise(best):
            best = climb(surface, best.point.u, "log-likelihood")
            continue
        try:
            intervals = None if level is None else _intervals(surface, best, level)
            return _fit(surface, best, intervals, level, heights, notes)
        except Higher as higher:
            notes.append("A profile led to a higher maximum than the search had found. Try several starts.")
            best = climb(surface, higher.u, "log-likelihood")


def _height(summit: Maximum | None) -> float | None:
    return summit.point.height.value if summit and summit.reached else None


def require_summit(surface: LogLikelihood, summit: Maximum | None, what: str) -> Maximum:
    """Say why a search found no maximum, if it found none."""
    if summit is None:
        raise AccuracyError(f"The {what} has no finite gradient at the starting values. Start somewhere else.")
    if summit.reached:
        return summit
    point, x = summit.point, surface.coordinates.numbers(summit.point.u)
    push = abs(np.where(point.free, point.slope, 0)) * scales(surface, point)
    travel = abs(np.where(surface.logarithmic, point.u - surface.start, 0))
    moving = ", ".join(
        f"{name} {'falls' if point.slope[i] < 0 else 'grows'} (now {x[i]:.3g})"
        for i, name in enumerate(surface.names)
        if push[i] > 0.1 * push.max() or (travel[i] > 20 and point.free[i])
    )
    rising = f"its log has reached {point.height.value:.6g} and still rises as {moving}."
    if travel[point.free].max(initial=0) > 20:
        raise AccuracyError(f"The {what} has no maximum: {rising} Bound or fix what runs away, or add data.")
    cause = (
        f"Further on: {surface.obstacle.rstrip('.')}." if surface.obstacle else "It may have a corner or a jump there."
    )
    raise AccuracyError(
        f"No maximum of the {what} was found: {rising} {cause} Give the parameters a min or max, or other starts."
    )


def _scattered(surface: LogLikelihood, first: Maximum | None, rng: np.random.Generator) -> np.ndarray:
    """A start about the model's values, or from the priors where there are any."""
    u, count = surface.start, len(surface.start)
    wide = 2 * np.maximum(abs(u), u == 0)
    narrow = wide if first is None else scales(surface, first.point)
    # Without a bound, nothing says whether the value's size or the peak's width is the natural scale.
    spread = np.where(surface.logarithmic, 1, narrow * (wide / narrow) ** rng.uniform(size=count))
    x = surface.coordinates.numbers(u + spread * rng.normal(size=count))
    for i, parameter in enumerate(surface.model.parameters[name] for name in surface.names):
        if parameter.prior is not None:
            draws = np.ravel(parameter.prior.sample(64, int(rng.integers(2**31))))
            x[i] = np.append(draws[(draws > parameter.min) & (draws < parameter.max)], x[i])[0]
    return surface.coordinates.start(x)


def _disagreement(heights: list[float | None]) -> list[str]:
    found = np.array([height for height in heights if height is not None])
    notes = []
    if lower := (found < found.max(initial=-np.inf) - DISTINCT).sum():
        notes.append(f"There are several maxima: {lower} of {len(heights)} starts ended at a lower one.")
    if failed := len(heights) - len(found):
        notes.append(f"{failed} of {len(heights)} starts reached no maximum.")
    return notes


def _intervals(surface: LogLikelihood, summit: Maximum, level: float) -> np.ndarray:
    """Parameters × 2."""
    z, ends = NormalDist().inv_cdf((1 + level) / 2), np.zeros((2, len(surface.names)))
    for i, name in enumerate(surface.names):
        announce(f"profile of {name}")
        surface.failures = 0
        ends[:, i] = [profile_end(surface, summit, i, side, z) for side in (-1, 1)]
    with np.errstate(invalid="ignore"):
        return surface.coordinates.numbers(ends).T


def _fit(
    surface: LogLikelihood,
    summit: Maximum,
    intervals: np.ndarray | None,
    level: float | None,
    heights: list[float | None],
    notes: list[str],
) -> Fit:
    u, coordinates = summit.point.u, surface.coordinates
    model, (loglik, error) = surface.at(u), surface.answer(u)
    stretch, (covariance, ridge) = np.exp(coordinates.log_slopes(u)), summit.covariance()
    covariance = covariance * stretch * stretch[:, None]
    estimates, remarks = held(model)
    for i, name in enumerate(surface.names):
        status, side = "not identified" if ridge[i] else "estimated", summit.ends.get(i)
        if side is not None:
            limit = (coordinates.low if side < 0 else coordinates.high)[i]
            status, remark = _at_end(name, side, limit, np.isinf(u[i]))
            remarks.append(remark)
        interval = None if intervals is None else (float(intervals[i, 0]), float(intervals[i, 1]))
        if interval and np.isnan(interval).any():
            remarks.append(f"The profile of {name} could not be followed to its end. {surface.obstacle}".strip())
        se = float(covariance[i, i] ** 0.5) if status == "estimated" else None
        estimates[name] = Estimate(float(model.values[name]), se, status, interval)
    if ridge.any():
        names = ", ".join(name for name, flat in zip(surface.names, ridge, strict=True) if flat)
        remarks.append(f"{names}: not identified. The data decide only a combination of them; fix one.")
    return Fit(
        model=model,
        table=surface.table,
        method=surface.name,
        loglik=loglik,
        loglik_error=surface.stated(error),
        parameters={name: estimates[name] for name in model.parameters},
        names=tuple(surface.names),
        covariance=covariance,
        level=level,
        notes=(*remarks, *notes, *surface.notes),
        starts=tuple(heights),
    )


def _at_end(name: str, side: int, limit: float, attained: bool) -> tuple[str, str]:
    """The status of a parameter whose likelihood has levelled out, and what to say of it."""
    if not side:
        return "not identified", f"{name} is not identified: the likelihood does not depend on it here."
    if np.isinf(limit):
        return "unbounded", (
            f"{name} has no finite estimate: the likelihood rises to a limit as it {'grows' if side > 0 else 'falls'}. "
            "The value given is where the rise became negligible."
        )
    caveat = "" if attained else " The likelihood cannot be computed exactly there, so the value given is just inside."
    return "on bound", f"{name} is on its bound, {limit:g}, and so has no standard error.{caveat}"
