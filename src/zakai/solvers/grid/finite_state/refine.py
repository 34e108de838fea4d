"""Plans for a chain of whole numbers: a box of states that grows until its outer part makes no difference."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.adapt import Refinement
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.errors import AccuracyError
from zakai.laws import Point, Stationary
from zakai.model.table import Steps
from zakai.numerics.chunking import CHUNKS
from zakai.numerics.trees import take
from zakai.solvers.grid.diagnostics import require_defined
from zakai.solvers.grid.finite_state.kernel import FiniteStateFilter

SIZES = (16, 64, 256, 1024, 4096)
"""Boxes are padded to these numbers of states."""


class Box(NamedTuple):
    """The whole numbers between two corners, each (states,)."""

    low: np.ndarray
    high: np.ndarray

    @property
    def size(self) -> float:
        return math.prod(self.high - self.low + 1)


@dataclass
class BoxRefinement(Refinement[Box, Solution]):
    """A box's run checks that of a wider one, which is the next to be checked."""

    problem: Problem

    budget = SIZES[-1]

    def first(self) -> Box:
        low, high = _priors(self.problem)
        least, most = self.problem.hints.span
        corners = [np.minimum(low, np.floor(np.maximum(least, 0))), np.maximum(high, np.ceil(most))]
        box = Box(*np.clip(corners, *self._limits))
        if self.work(box) > self.budget:
            raise AccuracyError(_TOO_MANY)
        return box

    def solve(self, box: Box) -> Solution:
        problem, wider = self.problem, self._widened(box)
        size = next(size for size in SIZES if size >= wider.size)
        plan = Plan((_run(problem, *wider, size), _run(problem, *box, size)), (1, 0), [(-2.0, 2.0)])
        infos = [run.infos(problem.params) for run in plan.runs]
        require_defined(plan.runs, infos, problem.tol)
        return Solution(plan, plan.combine(infos), _TOO_MANY)

    def refine(self, box: Box, solution: Solution) -> Box | None:
        wider = self._widened(box)
        return wider if wider.size > box.size else None

    def work(self, box: Box) -> float:
        return self._widened(box).size

    @property
    def _limits(self) -> Box:
        return Box(np.ceil(self.problem.fk.space.low), np.floor(self.problem.fk.space.high))

    def _widened(self, box: Box) -> Box:
        margin = np.ceil((box.high - box.low) / 6) + 1
        # No law of counts goes below zero; a known start may.
        floor = np.maximum(self._limits.low, np.minimum(box.low, 0))
        return Box(np.maximum(box.low - margin, floor), np.minimum(box.high + margin, self._limits.high))


_TOO_MANY = f"A chain of counts may range over at most {SIZES[-1]} states: try the method particle."


def _run(problem: Problem, low: np.ndarray, high: np.ndarray, size: int) -> Run:
    x = low + np.indices((high - low + 1).astype(int)).reshape(len(low), -1).T
    padded = np.concatenate([x, np.tile(x[0], (size - len(x), 1))])
    kernel = FiniteStateFilter(fk=problem.fk, x=padded, active=np.arange(size) < len(x))
    return problem.run(kernel, problem.table.rows, CHUNKS[2])


def _priors(problem: Problem) -> np.ndarray:
    """Bounds on the bulk of every series' prior."""
    fk, rows = problem.fk, problem.table.rows

    def bulk(row: Steps) -> Array:
        ends = jnp.zeros((2, fk.dim))
        for i in range(fk.dim):
            blocks = fk.initial(row, ends.mean(0).round())
            scalars = [
                law if isinstance(law, Stationary) else law.marginal(k) for law in blocks for k in range(law.size)
            ]
            law = scalars[i]
            mean, sd = (0.0, 0.5) if isinstance(law, Stationary) else (law.mean, law.sd)
            least = mean if isinstance(law, Point) else 0.0
            ends = ends.at[:, i].set(jnp.stack([jnp.maximum(mean - 3 * sd, least), mean + 3 * sd]))
        return ends

    ends = np.asarray(jax.jit(jax.vmap(bulk))(take(rows, np.flatnonzero(rows.starts_series))))
    return np.array([np.floor(ends[:, 0].min(0)), np.ceil(ends[:, 1].max(0))])
