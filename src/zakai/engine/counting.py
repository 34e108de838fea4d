"""Plans for a chain of whole numbers: a box of states that grows until its outer part makes no difference."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.plan import Attempt, Plan, Problem
from zakai.engine.signs import require_defined
from zakai.engine.sweep import Run, take
from zakai.errors import AccuracyError
from zakai.laws import Point, Stationary
from zakai.methods.grid.counts import Counts
from zakai.model.table import Rows

SIZES = (16, 64, 256, 1024, 4096)
"""Boxes are padded to these numbers of states."""


def attempts(problem: Problem) -> Iterator[Attempt]:
    floor, ceiling = np.ceil(problem.region.low), np.floor(problem.region.high)
    (low, high), (least, most) = _priors(problem), problem.hints.span
    low, high = np.clip(
        [np.minimum(low, np.floor(np.maximum(least, 0))), np.maximum(high, np.ceil(most))], floor, ceiling
    )
    answered = False
    while True:
        margin = np.ceil((high - low) / 6) + 1
        # No law of counts goes below zero; a known start may.
        wide = np.maximum(low - margin, np.maximum(floor, np.minimum(low, 0))), np.minimum(high + margin, ceiling)
        size = next((size for size in SIZES if size >= math.prod(wide[1] - wide[0] + 1)), None)
        if size is None:
            break
        plan = Plan("grid", (_run(problem, *wide, size), _run(problem, low, high, size)), (1, 0), [(-2.0, 2.0)])
        reports = [run.reports(problem.params) for run in plan.runs]
        require_defined(plan.runs, reports, problem.tol)
        yield Attempt(plan, plan.combine(reports), _TOO_MANY)
        if (wide[0] == low).all() and (wide[1] == high).all():
            return
        (low, high), answered = wide, True
    if not answered:
        raise AccuracyError(_TOO_MANY)


_TOO_MANY = f"A chain of counts may range over at most {SIZES[-1]} states: try the method particle."


def _run(problem: Problem, low: np.ndarray, high: np.ndarray, size: int) -> Run:
    x = low + np.indices((high - low + 1).astype(int)).reshape(len(low), -1).T
    padded, active = np.concatenate([x, np.tile(x[0], (size - len(x), 1))]), np.arange(size) < len(x)
    method = Counts(system=problem.system, structure=problem.structure, region=problem.region, x=padded, active=active)
    return problem.run(method, problem.table.rows, 512)


def _priors(problem: Problem) -> np.ndarray:
    """Bounds on the bulk of every series' prior."""
    system, rows = problem.system, problem.table.rows

    def bulk(row: Rows) -> Array:
        ends = jnp.zeros((2, system.dim))
        for i in range(system.dim):
            blocks = system.prior(ends.mean(0).round(), row.t - row.gap, system.values(problem.params, row.held))
            law = [law if isinstance(law, Stationary) else law.marginal(k) for law in blocks for k in range(law.size)][
                i
            ]
            mean, sd = (0.0, 0.5) if isinstance(law, Stationary) else (law.mean, law.sd)
            least = mean if isinstance(law, Point) else 0.0
            ends = ends.at[:, i].set(jnp.stack([jnp.maximum(mean - 3 * sd, least), mean + 3 * sd]))
        return ends

    ends = np.asarray(jax.jit(jax.vmap(bulk))(take(rows, np.flatnonzero(rows.first))))
    return np.array([np.floor(ends[:, 0].min(0)), np.ceil(ends[:, 1].max(0))])
