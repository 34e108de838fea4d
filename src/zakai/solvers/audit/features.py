"""The narrow features of a model's formulas, which `numerics.bumps` finds by bounding them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.problem import Problem
from zakai.laws import Custom, Law
from zakai.laws.named import holds
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.ranges import Formulas, arguments, ranges_of
from zakai.model.table import Steps
from zakai.numerics.bumps import Bump, Search
from zakai.numerics.proofs.intervals import Interval
from zakai.numerics.proofs.ranges import Ranges

MOST_STATES = 256
"""A larger model is not searched: finding which states each formula reads takes a box for every state."""

NEAR_ROWS = 64
"""Evenly spaced rows, about whose laws the search has boxes of its own."""


class Feature(NamedTuple):
    """A narrow bump in one part of the model."""

    part: str  # one of the `PARTS`
    bump: Bump
    rows: np.ndarray  # where it holds


def _numbers_of(laws: Sequence[Law], values: Array) -> list[Array]:
    """The laws' arguments. Only its density at its part of `values` tells the shape of a `Custom` law."""
    found, start = jax.tree.leaves(laws), 0
    for law in laws:
        if holds(law, Custom):
            found.append(law.log_likelihood(values[start : start + law.size]))
        start += law.size
    return [jnp.asarray(number, float) for number in found]


def _observations(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    return _numbers_of(fk.observation_laws(step, x), step.y)


def _prior(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    return _numbers_of(fk.initial(step, x), x)


def _dynamics(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    return [jnp.asarray(number, float) for number in fk.transition(step).coefficients(x, step.t)]


def _after_row(fk: FeynmanKac, step: Steps, x: Array) -> list[Array]:
    return [fk.after_row(step, x)]


PARTS: dict[str, Formulas] = {
    "observations": _observations,
    "prior": _prior,
    "dynamics": _dynamics,
    "after_row": _after_row,
}
"""All that each part of a model works out at a state, by the part's name in messages."""


def formulas(fk: FeynmanKac, part: str) -> Ranges:
    """The bounds of one of the `PARTS`."""
    return ranges_of(fk, PARTS[part])


def _searched_parts(fk: FeynmanKac) -> list[str]:
    return [part for part in PARTS if formulas(fk, part).size] if fk.dim <= MOST_STATES else []


def applies(fk: FeynmanKac, moving: bool = False) -> bool:
    """Whether any formula could have a narrow feature or, with `moving`, one that differs from row to row."""
    return any(not moving or any(formulas(fk, part).reads) for part in _searched_parts(fk))


def features(problem: Problem, mean: np.ndarray, sd: np.ndarray) -> list[Feature]:
    """Those that are narrow beside laws with these moments (rows, states), or beside their distance from those."""
    return [feature for part in _searched_parts(problem.fk) for feature in _features_of(problem, part, mean, sd)]


def _features_of(problem: Problem, part: str, mean: np.ndarray, sd: np.ndarray) -> list[Feature]:
    fk, rows = problem.fk, problem.table.rows
    matters = {"observations": rows.observed, "prior": rows.starts_series}.get(part, np.ones(len(mean), bool))
    used = np.flatnonzero(matters)
    if not used.size:
        return []
    ranges = formulas(fk, part)
    rest = [a[used] for a in arguments(rows, at_start=part in ("prior", "dynamics"))]

    # Rows that differ in nothing that the features read are searched as one.
    read = np.column_stack([0 * used, *(a for a, reads in zip(rest, ranges.reads, strict=True) if reads)])
    _, kinds, owners = np.unique(np.nan_to_num(read, nan=np.inf), return_index=True, return_inverse=True, axis=0)
    some = np.unique(np.append(kinds, np.linspace(0, len(used) - 1, NEAR_ROWS).astype(int)))
    near = Interval(*(mean[used[some]] + side * sd[used[some]] for side in (-5.1, 4.9)))
    search = Search(ranges, [a[kinds] for a in rest], fk.params, *_frame(fk, mean, sd), near, owners[some])

    groups = np.split(used[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners))[:-1])
    return [Feature(part, bump, groups[bump.row]) for bump in search.bumps()]


def _frame(fk: FeynmanKac, mean: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray, Interval]:
    """The centre, scale and bounds of the search. The centre avoids round numbers, where a formula may be special."""
    scale = np.maximum(sd.max(0), np.ptp(mean, axis=0) / 4)
    scale = np.where(scale > 0, scale, 1e-9 * abs(mean[0]) + 1e-100)
    centre = (mean.min(0) + mean.max(0)) / 2 + 0.137 * scale
    one_turn = centre + np.outer([-0.6, 0.6], fk.space.period)
    return centre, scale, Interval(*np.where(fk.space.periodic, one_turn, (fk.space.low, fk.space.high)))
