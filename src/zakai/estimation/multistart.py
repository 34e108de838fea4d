"""Searches of a likelihood that get past starting values of the wrong scale."""

from contextlib import suppress

import numpy as np

from zakai.core.progress import announce
from zakai.errors import AccuracyError, InputError
from zakai.estimation.magnitudes import suggested
from zakai.estimation.objective import CostlyGradient, LogLikelihood
from zakai.numerics.coordinates import off_bounds
from zakai.numerics.maximum import Maximum, search
from zakai.numerics.plateau import Candidate, candidates, distinct
from zakai.numerics.trust_region import Objective

DISTINCT = 0.01
"""Maxima whose log-likelihoods differ by less count as one."""

CONFIRMED = 8
"""So many of the best points of the cheap approximation are tried on the true likelihood."""

BEYOND = 10.0
"""Unless values are cheap, a flat coordinate is followed only so far past the log scales that the data suggest."""


def maximise(objective: Objective, start: np.ndarray, label: str = "log-likelihood") -> Maximum | None:
    """`search` in every coordinate, showing progress under `label`. One that starts on its bound starts inside."""
    span = None
    if isinstance(objective, LogLikelihood) and not objective.cheap:
        tries = suggested(objective.table.rows, objective.coordinates)
        span = np.array([(own.min() - BEYOND, own.max() + BEYOND) for own in tries])
    free = np.ones(len(start), bool)
    return search(objective, off_bounds(start), free, lambda point: announce(f"{label} {point.value:.2f}"), span)


def first_search(likelihood: LogLikelihood) -> Maximum | None:
    """From the model's values or, if the way from them is slow, from a `_warm_start`."""
    with suppress(CostlyGradient), likelihood.cheap_gradients_only():
        return maximise(likelihood, likelihood.start)
    return maximise(likelihood, _warm_start(likelihood))


def _warm_start(likelihood: LogLikelihood) -> np.ndarray:
    """The cheap approximation's maximum, if the model's values are far off and it is truly higher; else those."""
    start = likelihood.start
    cheap = likelihood.cheap_approximation
    if cheap is likelihood:
        return start
    far_higher = cheap.evaluate(start).value + len(likelihood.table)  # by more than a nat a row
    found = maximise(cheap, start, "unscented log-likelihood")
    if found and found.point.value > far_higher and (found := restart_if_flat(cheap, found)):
        with likelihood.exploring(), suppress(InputError, AccuracyError):
            at_start = likelihood.evaluate(start).value
            if likelihood.replan(found.inside).value > at_start:
                return found.inside
    return start


def restart_if_flat(likelihood: LogLikelihood, found: Maximum | None) -> Maximum | None:
    """A search that leaves a parameter open, or finds no maximum, stands only if the data's scales lead no higher."""
    for _ in range(len(likelihood.names) + 1):
        base = likelihood.start
        flat = np.ones(len(likelihood.names), bool)
        if found and found.converged:
            base = found.inside
            _, ridge = found.covariance()
            flat = ridge | ~found.point.free
            if all(_on_bound(likelihood, found, i) for i in np.flatnonzero(flat).tolist()):
                break
        announce("trying the scales of the data")
        floor = found.point.value + DISTINCT + 2 * found.point.noise if found else -np.inf
        best = _best_candidate(likelihood, base, flat, floor)
        higher = maximise(likelihood, best.u) if best and best.value > floor else None
        if higher is None:
            break
        found = higher
    return found


def _best_candidate(likelihood: LogLikelihood, base: np.ndarray, flat: np.ndarray, floor: float) -> Candidate | None:
    with likelihood.exploring(), (cheap := likelihood.cheap_approximation).exploring():
        found = candidates(cheap, base, flat, suggested(likelihood.table.rows, likelihood.coordinates))
        if cheap is not likelihood:
            found = [Candidate(likelihood.evaluate(u, floor).value, u) for _, u in distinct(found, flat, CONFIRMED)]
    return max(found, key=lambda candidate: candidate.value, default=None)


def _on_bound(likelihood: LogLikelihood, found: Maximum, i: int) -> bool:
    side = found.limits.get(i, 0)
    return bool(side and np.isfinite(likelihood.coordinates.bound(i, side)))
