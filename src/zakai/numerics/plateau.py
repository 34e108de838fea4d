"""Look for higher ground than a summit that is flat in some coordinates.

A climb that starts at the wrong scale ends on a plateau, or on a ridge, from which no slope shows the peak. Moving one
coordinate to the right scale seldom gains by itself, since the others have adapted to the wrong one. So it is held
there while they climb, which gives a point of its profile. In case several are wrong, some are also moved at once.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zakai.numerics.maximum import LEVEL, stand
from zakai.numerics.trust_region import Objective, ascend

DRAWS = 128
"""Points at which several coordinates move at once: so many times the square of the flat ones, up to four."""

CLIMBS = 10
"""The most climbs from the values of one coordinate, or from such draws. The highest points go first."""

STEPS, GOAL = 25, 0.01
"""A climb takes at most so many steps, and ends this near the top."""


class Spot(NamedTuple):
    height: float
    u: np.ndarray


def survey(terrain: Objective, base: np.ndarray, flat: np.ndarray, values: Sequence[np.ndarray]) -> list[Spot]:
    """Where short climbs end, the highest first, from `base` with its `flat` coordinates at their `values`.

    A value that is repeated is drawn more often.
    """
    level, rng, every = terrain.height(base).value, np.random.default_rng(0), np.ones(len(base), bool)

    def climbs(points: Iterable[np.ndarray], free: np.ndarray) -> list[Spot]:
        spots = _ranked(Spot(terrain.height(u).value, u) for u in points)
        off_plateau = [spot for spot in spots if abs(spot.height - level) > LEVEL]
        return _ranked(_climbed(terrain, spot, free) for spot in off_plateau[:CLIMBS])

    found = [_climbed(terrain, Spot(level, base), every)]
    for i in np.flatnonzero(flat).tolist():
        held = np.arange(len(base)) == i
        profile = climbs((np.where(held, value, base) for value in np.unique(values[i])), ~held)
        found += [*profile, *(_climbed(terrain, spot, every) for spot in profile[:2])]
    for chance in (np.where(flat, 0.8, 0.3), 0.7):
        draws = np.column_stack([rng.choice(own, DRAWS * min(flat.sum(), 4) ** 2) for own in values])
        found += climbs(np.unique(np.where(rng.random(draws.shape) < chance, draws, base), axis=0), every)
    return _ranked(found)


def spread(spots: Sequence[Spot], flat: np.ndarray, most: int) -> list[Spot]:
    """The first spots that differ from each other in a `flat` coordinate."""
    kept: list[Spot] = []
    for spot in spots:
        if len(kept) < most and all(abs(spot.u - other.u)[flat].max() > 1 for other in kept):
            kept.append(spot)
    return kept


def _climbed(terrain: Objective, spot: Spot, free: np.ndarray) -> Spot:
    if not free.any() or (point := stand(terrain, spot.u, free)) is None:
        return spot
    point = ascend(terrain, point, GOAL, STEPS)
    return Spot(point.height.value, point.u)


def _ranked(spots: Iterable[Spot]) -> list[Spot]:
    return sorted((spot for spot in spots if spot.height > -np.inf), key=lambda spot: -spot.height)
