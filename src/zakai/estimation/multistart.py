"""Climbs on a likelihood, which get past starting values of the wrong scale."""

from contextlib import suppress

import numpy as np

from zakai.core.progress import announce
from zakai.errors import AccuracyError, InputError
from zakai.estimation.magnitudes import suggested
from zakai.estimation.objective import LogLikelihood, Slow
from zakai.numerics.maximum import Maximum, search
from zakai.numerics.plateau import Spot, spread, survey
from zakai.numerics.trust_region import Objective

DISTINCT = 0.01
"""Maxima whose log-likelihoods differ by less count as one."""

CONFIRMED = 8
"""So many of the places that the scout found are tried on the true surface."""

BEYOND = 10.0
"""Unless heights are quick, a level coordinate is followed only so far past the log scales that the data suggest."""


def climb(terrain: Objective, start: np.ndarray, label: str) -> Maximum | None:
    """Search in every coordinate. One that starts at its limit starts a little inside."""
    start, span = np.nan_to_num(start, neginf=-4.0, posinf=4.0), None
    if isinstance(terrain, LogLikelihood) and not terrain.quick:
        values = suggested(terrain.table.rows, terrain.coordinates)
        span = np.array([(own.min() - BEYOND, own.max() + BEYOND) for own in values])
    free = np.ones(len(start), bool)
    return search(terrain, start, free, lambda point: announce(f"{label} {point.height.value:.2f}"), span)


def first_climb(surface: LogLikelihood) -> Maximum | None:
    """From the model's values or, if those are far off and the way from them is slow, from the scout's summit."""
    start = surface.start
    with suppress(Slow), surface.hasty():
        return climb(surface, start, "log-likelihood")
    if (scout := surface.scout) is not surface:
        far_off = scout.height(start).value + len(surface.table)  # by more than a nat a row
        summit = climb(scout, start, "unscented log-likelihood")
        if summit and summit.point.height.value > far_off and (summit := off_flats(scout, summit)):
            with surface.exploring(), suppress(InputError, AccuracyError):
                level = surface.height(start).value
                start = summit.inside if surface.replan(summit.inside).value > level else start
    return climb(surface, start, "log-likelihood")


def off_flats(surface: LogLikelihood, summit: Maximum | None) -> Maximum | None:
    """A search that leaves a parameter open, or finds no maximum, stands only if the data's scales lead no higher."""
    for _ in range(len(surface.names) + 1):
        base, flat = surface.start, np.ones(len(surface.names), bool)
        if summit and summit.reached:
            base, flat = summit.inside, summit.covariance()[1] | ~summit.point.free
            if all(_on_bound(surface, summit, i) for i in np.flatnonzero(flat).tolist()):
                break
        announce("trying the scales of the data")
        floor = summit.point.height.value + DISTINCT + 2 * summit.point.noise if summit else -np.inf
        with surface.exploring(), (scout := surface.scout).exploring():
            spots = survey(scout, base, flat, suggested(surface.table.rows, surface.coordinates))
            if scout is not surface:
                spots = [Spot(surface.height(spot.u, floor).value, spot.u) for spot in spread(spots, flat, CONFIRMED)]
        best = max(spots, key=lambda spot: spot.height, default=None)
        if best is None or best.height <= floor or not (higher := climb(surface, best.u, "log-likelihood")):
            break
        summit = higher
    return summit


def _on_bound(surface: LogLikelihood, summit: Maximum, i: int) -> bool:
    side = summit.ends.get(i, 0)
    return bool(side and np.isfinite((surface.coordinates.low if side < 0 else surface.coordinates.high)[i]))
