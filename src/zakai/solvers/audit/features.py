"""The narrow features of a model's formulas, which `numerics.bumps` finds by bounding them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.problem import Problem
from zakai.laws import Custom
from zakai.laws.named import holds
from zakai.model.ranges import ranges_of
from zakai.model.system import System
from zakai.model.terms import Values, compact
from zakai.numerics.bumps import Bump, Search
from zakai.numerics.proofs.intervals import Interval
from zakai.numerics.proofs.ranges import Ranges

PARTS = "observations", "prior", "dynamics", "after_row"

MOST_STATES = 256


class Feature(NamedTuple):
    part: str
    bump: Bump
    rows: np.ndarray  # where it holds


def formulas(problem: Problem, part: str) -> Ranges:
    return ranges_of(problem.fk.system, tuple(problem.params), _numbers, part)


def _numbers(system: System, part: str, x: Array, t: Array, inputs: Array, y: Array, params: Values) -> list[Array]:
    """All that this part of the model works out at a state. Only its density tells the shape of a `Custom` law."""
    args = x, t, system.values(params, inputs)
    if part == "after_row":
        return [system.after_row(*args) if system.after_row else x]
    if part == "dynamics" and not system.discrete_time:
        return [system.drift(*args), compact(system.diffusion)(*args)]
    if part == "observations":
        laws, values = [law(*args) for _, law in system.observations], y
    else:
        laws, values = (
            list(system.prior(*args) if part == "prior" or not system.next is not None else system.next(*args)),
            x,
        )
    found, start = jax.tree.leaves(laws), 0
    for law in laws:
        own = values[start : (start := start + law.size)]
        found += [law.log_likelihood(own)] if holds(law, Custom) and part != "dynamics" else []
    return [jnp.asarray(number, float) for number in found]


def applies(problem: Problem, moving: bool = False) -> bool:
    """Whether any formula could have a narrow feature or, with `moving`, one that differs from row to row."""
    searched = (formulas(problem, part) for part in PARTS if problem.fk.dim <= MOST_STATES)
    return any(ranges.size and (not moving or any(ranges.reads)) for ranges in searched)


def features(problem: Problem, mean: np.ndarray, sd: np.ndarray) -> list[Feature]:
    """Those of every part of the model that are narrow beside laws with these moments, or beside their distance."""
    rows, space, found = problem.table.rows, problem.fk.space, []
    scale = np.maximum(sd.max(0), np.ptp(mean, axis=0) / 4)
    scale = np.where(scale > 0, scale, 1e-9 * abs(mean[0]) + 1e-100)
    centre = (mean.min(0) + mean.max(0)) / 2 + 0.137 * scale
    bounds = Interval(*np.where(space.periodic, centre + np.outer([-0.6, 0.6], space.period), space[:2]))
    for part in PARTS if problem.fk.dim <= MOST_STATES else ():
        if not (ranges := formulas(problem, part)).size:
            continue
        used = {"observations": ~np.isnan(rows.y).all(1), "prior": rows.starts_series}.get(
            part, np.ones(len(mean), bool)
        )
        (used,), before = np.nonzero(used), part in ("prior", "dynamics")
        rest = [a[used] for a in (rows.t - rows.dt * before, rows.inputs_during if before else rows.inputs, rows.y)]
        if not used.size:
            continue
        # Rows that differ in nothing that the features read are searched as one.
        read = np.column_stack([0 * used, *(a for a, reads in zip(rest, ranges.reads, strict=True) if reads)])
        _, kinds, owners = np.unique(np.nan_to_num(read, nan=np.inf), True, True, axis=0)
        some = np.unique(np.append(kinds, np.linspace(0, len(used) - 1, 64).astype(int)))
        near = Interval(*(mean[used[some]] + side * sd[used[some]] for side in (-5.1, 4.9)))
        search = Search(ranges, [a[kinds] for a in rest], problem.params, centre, scale, bounds, near, owners[some])
        order = np.argsort(owners, kind="stable")
        groups = np.split(used[order], np.cumsum(np.bincount(owners))[:-1])
        found += [Feature(part, bump, groups[bump.row]) for bump in search.bumps()]
    return found
