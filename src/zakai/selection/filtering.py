"""A linear flow as a filter whose one observation is the fitness. That brings bounds, kinks and heavy tails.

The levels are those of `core.splitting`. They are extrapolated here, since the fitness's moments and the laws must be
taken to a step of zero too.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from zakai.core.adapt import Refinement, adapt
from zakai.core.failures import Undefined
from zakai.core.laws import RunLaws
from zakai.core.problem import Problem
from zakai.core.splitting import SplittingLevels
from zakai.errors import AccuracyError
from zakai.io.tables import read_table
from zakai.laws import Law
from zakai.laws.on_grid.law import Weighted
from zakai.laws.paths import Potential
from zakai.model import equations
from zakai.model.feynman_kac import bind
from zakai.model.layout import Layout
from zakai.model.system import Observation
from zakai.numerics.extrapolation import LEVELS, WINDOW
from zakai.selection.dynamics import Diffusing
from zakai.selection.fitness import fitness_moments, undefined
from zakai.selection.landscape import CHUNK, directions, heights
from zakai.selection.laws import Extrapolated, Independent
from zakai.selection.problem import FlowProblem, FlowSolution, Summary, extrapolate, most_accurate
from zakai.solvers import FLOWS, solver_class

PATIENCE = 32
"""Without a tol of the user's, the root of the aim is enough after so many pieces, and at a lethal place."""

GRID_SHARE = 1 / 16
"""Of the aim, for each level's grid. Extrapolation magnifies the levels' own errors."""

LETHAL_LEVELS = 1, 4, 16, 64, 256, 1024
"""Paths touch a lethal place and leave it within a step, which makes a series in the root of the step."""


class Level(NamedTuple):
    """The flow with each gap in so many pieces."""

    pieces: int
    summary: Summary
    errors: Summary  # from the grid
    laws: RunLaws


def solve(problem: FlowProblem) -> FlowSolution:
    """The first solution that meets the tolerance, or else the nearest."""
    try:
        with np.errstate(all="ignore"):
            return most_accurate(adapt(FilterRefinement(problem)), problem.tol)
    except Undefined as error:
        raise undefined(error.x) from None


class FilterRefinement(Refinement[int, FlowSolution]):
    """A resolution is the number of pieces in each gap."""

    levels: list[Level]  # the finest first
    lethal: bool  # noise may carry the population to where its fitness is -inf
    grid_error: float  # the part of the last error that shorter steps cannot lessen

    def __init__(self, problem: FlowProblem) -> None:
        self.problem = problem
        self.loose_aim = problem.tol if problem.strict else np.sqrt(problem.tol)
        self.least_error = np.inf
        # The audit knows nothing of a fitness. `distant_peaks` does its job.
        solver = solver_class(FLOWS)(audits=False)  # type: ignore[call-arg]
        self.splitting = SplittingLevels(solver, _as_filter(problem))

    def first(self) -> int:
        self.levels = [self._level(1, self.problem.tol)]
        self.lethal = _reaches_lethal_place(self.problem, self.levels[0].summary)
        return self._after(1)

    def solve(self, pieces: int) -> FlowSolution:
        self.levels = [self._level(pieces, self._aim(pieces)), *self.levels[:WINDOW]]
        counts, summaries = [level.pieces for level in self.levels], [level.summary for level in self.levels]
        weights, summary, in_time = extrapolate(counts, summaries, 0.5 if self.lethal else 2)
        used = self.levels[:WINDOW]
        in_space = jax.tree.map(lambda *parts: np.tensordot(abs(weights), parts, 1), *(level.errors for level in used))
        errors = jax.tree.map(np.add, in_time, in_space)
        self.grid_error = self.problem.error(in_space, summary)

        def law(row: int) -> Law:
            return Extrapolated(weights.tolist(), [level.laws[row] for level in used])

        reason = "The fitness or the diffusion is too sharp for the grid."
        return FlowSolution(summary, errors, self.problem.error(errors, summary), law, reason)

    def refine(self, pieces: int, solution: FlowSolution) -> int | None:
        self.least_error = min(self.least_error, solution.error)
        finer = self._after(pieces)
        content = self.least_error <= self._aim(finer)
        held_by_grid = self.grid_error > max(self._aim(pieces), solution.error / 8)
        return None if content or held_by_grid or finer == pieces or not self.splitting.allows(finer) else finer

    def _after(self, pieces: int) -> int:
        """The next level, or the same if it is the last."""
        return next((more for more in (LETHAL_LEVELS if self.lethal else LEVELS) if more > pieces), pieces)

    def _aim(self, pieces: int) -> float:
        return self.loose_aim if self.lethal or pieces > PATIENCE else self.problem.tol

    def _level(self, pieces: int, aim: float) -> Level:
        problem, solved = self.problem, self.splitting.solve(pieces, GRID_SHARE * aim)
        estimate, rows = solved.estimate, np.flatnonzero(problem.steps.is_row)
        if not np.isfinite(estimate.loglik).all():
            raise AccuracyError(f"The population dies out, explodes or cannot be followed. {solved.failure_reason}")
        laws = RunLaws.of(solved.level.plan, {}).pick(solved.level.last[rows])
        mean, variance = np.transpose([_fitness_moments(problem, laws[row], t) for row, t in enumerate(problem.times)])
        growth, zero = np.cumsum(estimate.loglik)[rows], np.zeros(len(rows))
        summary = Summary(estimate.mean[rows], estimate.sd[rows], mean, variance, zero + np.nan, growth)
        moved = (estimate.moment_error[:, None] * estimate.sd)[rows]
        return Level(pieces, summary, Summary(moved, moved, zero, zero, zero, zero + estimate.loglik_error), laws)


def _as_filter(problem: FlowProblem) -> Problem:
    """The problem of a filter that observes the fitness, as a potential, all along each gap."""
    steps, initial, system = problem.steps, problem.initial, problem.mutation.fk.system
    if problem.mutation.diffusing is Diffusing.BROWNIAN:
        system = replace(system, diffusion=equations.diffusion_field(problem.mutation.noise, system.states))
    fitness = problem.fitness
    system = replace(
        system,
        prior=equations.blocks(initial.parts if isinstance(initial, Independent) else initial, system.states),
        observations=(Observation(("fitness",), lambda x, t, _: Potential(fitness(x, t))),),
    )
    table = read_table({"t": steps.t, "fitness": np.where(steps.dt > 0, 1, np.nan)}, Layout(), system.columns)
    return Problem(bind(system, {}), table, problem.tol, strict=problem.strict)


def _fitness_moments(problem: FlowProblem, law: Law, t: float) -> tuple[float, float]:
    """Of a law on a grid's nodes, or of a single point."""
    x, weights = (law.nodes, law.weights) if isinstance(law, Weighted) else (law.mean, np.ones(1))
    values = heights(problem.fitness, np.reshape(x, (-1, problem.dim)), t)
    return fitness_moments(values, np.where(np.isnan(values) | (abs(weights) < 1e-20), 0, weights), np)


def _reaches_lethal_place(problem: FlowProblem, summary: Summary) -> bool:
    """Whether there is noise, and a fitness of -inf within eight sds of the population at one of a few times."""
    if problem.mutation.diffusing is Diffusing.NO:
        return False
    space = problem.mutation.space
    offsets = directions((CHUNK,), problem.dim) * np.linspace(0, 8, CHUNK)[:, None]
    for row in np.unique(np.linspace(0, len(problem.times) - 1, 6).astype(int)):
        x = np.clip(summary.mean[row] + summary.sd[row] * offsets, space.low, space.high)
        if np.isneginf(heights(problem.fitness, x, problem.times[row])).any():
            return True
    return False
