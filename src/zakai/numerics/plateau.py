"""Look for a higher point than a maximum that is flat in some coordinates.

A search that starts at the wrong scale ends on a plateau, or on a ridge, from which no gradient shows the peak. Moving
one coordinate to the right scale seldom gains by itself, since the others have adapted to the wrong one. So it is held
there while they are maximised, which gives a point of its profile. In case several are wrong, some also move at once.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zakai.numerics.maximum import FLAT
from zakai.numerics.trust_region import Objective, initial_point, trust_region

DRAWS = 128
"""Points at which several coordinates move at once: so many times the square of the flat ones, up to four."""

SEARCHES = 10
"""The most local searches from the values of one coordinate, or from such draws. The highest points go first."""

MAX_STEPS, GAIN_TOL = 25, 0.01
"""Of a local search. It need only rank the starts, since the best is searched from again."""


class Candidate(NamedTuple):
    """A point (n,) from which a full search might start."""

    value: float
    u: np.ndarray


def candidates(
    objective: Objective, base: np.ndarray, flat: np.ndarray, tries: Sequence[np.ndarray]
) -> list[Candidate]:
    """Where short local searches end, the highest first.

    They start from `base` (n,), with values from `tries` for some coordinates, and chiefly for the `flat` ones (n,).
    A value that is repeated among a coordinate's tries is drawn more often.
    """
    plateau = Candidate(objective.evaluate(base).value, base)
    every = np.ones(len(base), bool)

    def searches(starts: Iterable[np.ndarray], free: np.ndarray) -> list[Candidate]:
        ranked = _ranked(Candidate(objective.evaluate(u).value, u) for u in starts)
        off_plateau = [start for start in ranked if abs(start.value - plateau.value) > FLAT]
        return _ranked(_improved(objective, start, free) for start in off_plateau[:SEARCHES])

    found = [_improved(objective, plateau, every)]
    for i in np.flatnonzero(flat).tolist():
        held = np.arange(len(base)) == i
        profile = searches((np.where(held, value, base) for value in np.unique(tries[i])), ~held)
        found += profile
        found += [_improved(objective, start, every) for start in profile[:2]]
    rng = np.random.default_rng(0)
    for chance_to_move in (np.where(flat, 0.8, 0.3), 0.7):
        draws = np.column_stack([rng.choice(own, DRAWS * min(flat.sum(), 4) ** 2) for own in tries])
        starts = np.where(rng.random(draws.shape) < chance_to_move, draws, base)
        found += searches(np.unique(starts, axis=0), every)
    return _ranked(found)


def distinct(found: Sequence[Candidate], flat: np.ndarray, most: int) -> list[Candidate]:
    """The first candidates that differ from each other in a `flat` coordinate."""
    kept: list[Candidate] = []
    for candidate in found:
        if len(kept) < most and all(abs(candidate.u - other.u)[flat].max() > 1 for other in kept):
            kept.append(candidate)
    return kept


def _improved(objective: Objective, start: Candidate, free: np.ndarray) -> Candidate:
    point = initial_point(objective, start.u, free) if free.any() else None
    if point is None:
        return start
    point = trust_region(objective, point, GAIN_TOL, MAX_STEPS)
    return Candidate(point.value, point.u)


def _ranked(found: Iterable[Candidate]) -> list[Candidate]:
    return sorted((each for each in found if each.value > -np.inf), key=lambda each: -each.value)
