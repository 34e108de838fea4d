"""Maximum likelihood: the search from each start, and its findings on the user's own scale.

Standard errors come from the observed information, by the delta method, and intervals from the profile likelihood.
"""

from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from zakai.core.progress import announce
from zakai.errors import AccuracyError
from zakai.estimation.multistart import DISTINCT, first_search, maximise, restart_if_flat
from zakai.estimation.objective import LogLikelihood, fitted_names
from zakai.estimation.result import Fit, held
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.maximum import Maximum
from zakai.numerics.profile import HigherPoint, profile_end
from zakai.numerics.trust_region import scales
from zakai.results.estimates import Estimate
from zakai.solvers.options import Options

Starts = int | Sequence[Mapping[str, float]]
"""A number of starts, or the parameter values to try after the model's."""

RUNAWAY = 20.0
"""A search that has not converged, and has changed a parameter's log by this much, is told that there is no maximum."""


def maximum_likelihood(
    kind: type[LogLikelihood], model: Model, table: Table, options: Options, starts: Starts, level: float | None
) -> Fit:
    """Maximise this `kind` of likelihood from each start, and report the best with any profile intervals at `level`."""
    given = [] if isinstance(starts, int) else [model.with_parameters(**start).values for start in starts]
    ranges = {name: (model.parameters[name].min, model.parameters[name].max) for name in fitted_names(model)}
    likelihood = kind(model, table, options, ranges)
    first = first_search(likelihood)
    if isinstance(starts, int):
        rng = np.random.default_rng(options.seed)
        others = [_random_start(likelihood, first, rng) for _ in range(starts - 1)]
    else:
        others = [likelihood.coordinates.start(np.array([values[name] for name in ranges])) for values in given]
    best, maxima = _best_of_starts(likelihood, first, others)

    notes = _disagreement(maxima)
    while True:
        best = require_maximum(likelihood, best, "likelihood")
        if likelihood.revise(best):
            best = maximise(likelihood, best.point.u)
            continue
        try:
            intervals = None if level is None else _intervals(likelihood, best, level)
            return _fit(likelihood, best, intervals, level, maxima, notes)
        except HigherPoint as higher:
            notes.append("A profile led to a higher maximum than the search had found. Try several starts.")
            best = maximise(likelihood, higher.u)


def _best_of_starts(
    likelihood: LogLikelihood, first: Maximum | None, others: list[np.ndarray]
) -> tuple[Maximum | None, list[float | None]]:
    """The best search, and the log-likelihood to which each converged, if it did."""
    searches = [first]
    for count, u in enumerate(others, 2):
        likelihood.failures = 0
        searches.append(maximise(likelihood, u, f"start {count} of {len(others) + 1}: log-likelihood"))
    best = max(range(len(searches)), key=lambda k: _merit(searches[k]))
    searches[best] = restart_if_flat(likelihood, searches[best])
    return searches[best], [found.point.value if found and found.converged else None for found in searches]


def _merit(found: Maximum | None) -> float:
    """A search that never converged is the answer only if it passed every maximum."""
    if found is None:
        return -np.inf
    return found.point.value + DISTINCT if found.converged else found.point.value


def require_maximum(likelihood: LogLikelihood, found: Maximum | None, what: str) -> Maximum:
    """The search if it converged. Otherwise an `AccuracyError` says why the `what` has no maximum."""
    if found is None:
        raise AccuracyError(f"The {what} has no finite gradient at the starting values. Start somewhere else.")
    if found.converged:
        return found
    point = found.point
    x = likelihood.coordinates.constrain(point.u)
    pull = abs(np.where(point.free, point.grad, 0)) * scales(likelihood, point)
    travelled = abs(np.where(likelihood.logarithmic, point.u - likelihood.start, 0))
    runaway = point.free & (travelled > RUNAWAY)
    moving = ", ".join(
        f"{name} {'falls' if point.grad[i] < 0 else 'grows'} (now {x[i]:.3g})"
        for i, name in enumerate(likelihood.names)
        if pull[i] > 0.1 * pull.max() or runaway[i]
    )
    rising = f"its log has reached {point.value:.6g} and still rises as {moving}."
    if runaway.any():
        raise AccuracyError(f"The {what} has no maximum: {rising} Bound or fix what runs away, or add data.")
    reason = likelihood.failure_reason
    cause = f"Further on: {reason.rstrip('.')}." if reason else "It may have a corner or a jump there."
    raise AccuracyError(
        f"No maximum of the {what} was found: {rising} {cause} Give the parameters a min or max, or other starts."
    )


def _random_start(likelihood: LogLikelihood, first: Maximum | None, rng: np.random.Generator) -> np.ndarray:
    """A start about the model's values, or from the priors where there are any."""
    u = likelihood.start
    wide = 2 * np.where(u == 0, 1, abs(u))
    narrow = wide if first is None else scales(likelihood, first.point)
    # Without a bound, nothing says whether the value's size or the peak's width is the natural scale.
    sd = np.where(likelihood.logarithmic, 1, narrow * (wide / narrow) ** rng.uniform(size=len(u)))
    x = likelihood.coordinates.constrain(u + sd * rng.normal(size=len(u)))
    for i, name in enumerate(likelihood.names):
        parameter = likelihood.model.parameters[name]
        if parameter.prior is not None:
            draws = np.ravel(parameter.prior.sample(64, int(rng.integers(2**31))))
            allowed = draws[(draws > parameter.min) & (draws < parameter.max)]
            if allowed.size:
                x[i] = allowed[0]
    return likelihood.coordinates.start(x)


def _disagreement(maxima: list[float | None]) -> list[str]:
    found = np.array([value for value in maxima if value is not None])
    notes = []
    if lower := (found < found.max(initial=-np.inf) - DISTINCT).sum():
        notes.append(f"There are several maxima: {lower} of {len(maxima)} starts ended at a lower one.")
    if failed := len(maxima) - len(found):
        notes.append(f"{failed} of {len(maxima)} starts reached no maximum.")
    return notes


def _intervals(likelihood: LogLikelihood, maximum: Maximum, level: float) -> np.ndarray:
    """The profile intervals (parameters, 2), on the user's scale."""
    z = NormalDist().inv_cdf((1 + level) / 2)
    ends = np.zeros((2, len(likelihood.names)))
    for i, name in enumerate(likelihood.names):
        announce(f"profile of {name}")
        likelihood.failures = 0
        ends[:, i] = [profile_end(likelihood, maximum, i, side, z) for side in (-1, 1)]
    with np.errstate(invalid="ignore"):
        return likelihood.coordinates.constrain(ends).T


def _fit(
    likelihood: LogLikelihood,
    maximum: Maximum,
    intervals: np.ndarray | None,
    level: float | None,
    maxima: list[float | None],
    notes: list[str],
) -> Fit:
    u = maximum.point.u
    model = likelihood.model_at(u)
    loglik, error = likelihood.final_value(u)
    covariance, ridge = maximum.covariance()
    dx_du = np.exp(likelihood.coordinates.log_jacobian(u))
    covariance = covariance * dx_du * dx_du[:, None]
    estimates, remarks = held(model)
    for i, name in enumerate(likelihood.names):
        status = "not identified" if ridge[i] else "estimated"
        if i in maximum.limits:
            side = maximum.limits[i]
            status, remark = _at_limit(name, side, likelihood.coordinates.bound(i, side), attained=np.isinf(u[i]))
            remarks.append(remark)
        interval = None if intervals is None else (float(intervals[i, 0]), float(intervals[i, 1]))
        if interval and np.isnan(interval).any():
            reason = likelihood.failure_reason
            remarks.append(f"The profile of {name} could not be followed to its end. {reason}".strip())
        se = float(covariance[i, i] ** 0.5) if status == "estimated" else None
        estimates[name] = Estimate(float(model.values[name]), se, status, interval)
    if ridge.any():
        names = ", ".join(name for name, flat in zip(likelihood.names, ridge, strict=True) if flat)
        remarks.append(f"{names}: not identified. The data decide only a combination of them; fix one.")
    return Fit(
        model=model,
        table=likelihood.table,
        method=likelihood.method,
        loglik=loglik,
        loglik_error=likelihood.reported_error(error),
        parameters={name: estimates[name] for name in model.parameters},
        names=tuple(likelihood.names),
        covariance=covariance,
        level=level,
        notes=(*remarks, *notes, *likelihood.notes),
        starts=tuple(maxima),
    )


def _at_limit(name: str, side: int, limit: float, attained: bool) -> tuple[str, str]:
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
