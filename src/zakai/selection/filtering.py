"""A linear flow as a filter whose one sensor is the fitness. That brings walls, kinks and heavy tails."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from zakai.core.failures import Undefined
from zakai.core.laws import RunLaws
from zakai.core.problem import Problem
from zakai.core.splitting import Solved, SplittingLevels
from zakai.errors import AccuracyError
from zakai.io.tables import read_table
from zakai.laws import Law
from zakai.laws.paths import Potential
from zakai.model import equations
from zakai.model.feynman_kac import bind
from zakai.model.layout import Layout
from zakai.model.system import Observation
from zakai.numerics.extrapolation import LEVELS, WINDOW
from zakai.selection.fitness import undefined
from zakai.selection.landscape import CHUNK, directions, heights
from zakai.selection.laws import Extrapolated, Independent
from zakai.selection.task import Figures, Found, Task, fitness_moments, limit, worst
from zakai.solvers import FLOWS, solver_class

PATIENCE = 32
"""Without a tol of the user's, the root of the aim is enough after so many pieces, and at a lethal place."""


class Level(NamedTuple):
    """The flow with each gap in so many pieces."""

    pieces: int
    figures: Figures
    errors: Figures  # from the grid
    laws: RunLaws


def solve(task: Task) -> Found:
    ladder = SplittingLevels(solver_class(FLOWS)(audits=False), _problem(task))  # type: ignore[call-arg]
    try:
        with np.errstate(all="ignore"):
            done, best = [_level(task, ladder.solve(1, task.tol / 16))], None
            # Paths touch a lethal place and leave it within a step, which makes a series in the root of the step.
            killed, loose = _killed(task, done[0].figures), task.tol if task.strict else np.sqrt(task.tol)
            for pieces in filter(ladder.allows, (4, 16, 64, 256, 1024) if killed else LEVELS[1:]):
                aim = loose if killed or pieces > PATIENCE else task.tol
                done = [_level(task, ladder.solve(pieces, aim / 16)), *done[:WINDOW]]
                found, floor = _found(task, done, 0.5 if killed else 2)
                best = found if best is None or found.error < best.error else best
                if best.error <= (loose if pieces == PATIENCE else aim) or floor > max(aim, found.error / 8):
                    break
    except Undefined as error:
        raise undefined(error.x) from None
    assert best is not None
    return best


def _problem(task: Task) -> Problem:
    rows, fitness, system = task.rows, task.fitness, task.mutation.system
    if task.mutation.noise is not None:
        system = replace(system, diffusion=equations.diffusion_field(task.mutation.noise, system.states))
    system = replace(
        system,
        prior=equations.blocks(
            task.initial.parts if isinstance(task.initial, Independent) else task.initial, system.states
        ),
        observations=(Observation(("fitness",), lambda x, t, _: Potential(fitness(x, t))),),
    )
    table = read_table({"t": rows.t, "fitness": np.where(rows.dt > 0, 1, np.nan)}, Layout(), system.columns)
    return Problem(bind(system, {}), table, task.tol, strict=task.strict)


def _killed(task: Task, figures: Figures) -> bool:
    """Whether noise may carry the population to where its fitness is -inf."""
    mutation, spread = task.mutation, directions((CHUNK,), task.dim) * np.linspace(0, 8, CHUNK)[:, None]
    rows = np.unique(np.linspace(0, len(task.times) - 1, 6).astype(int))
    places = np.clip(figures.mean[rows, None] + figures.sd[rows, None] * spread, *mutation.space[:2])
    lethal = (np.isneginf(heights(task.fitness, x, t)).any() for x, t in zip(places, task.times[rows], strict=True))
    return (mutation.diffuses or mutation.noise is not None) and any(lethal)


def _level(task: Task, solved: Solved) -> Level:
    estimate, real = solved.estimate, np.flatnonzero(task.rows.is_row)
    if not np.isfinite(estimate.loglik).all():
        raise AccuracyError(f"The population dies out, explodes or cannot be followed. {solved.failure_reason}")
    laws, zero = RunLaws.of(solved.level.plan, {}).pick(solved.level.last[real]), np.zeros(len(real))

    def moments(law: Any, t: float) -> tuple[float, float]:
        x, weights = (law.nodes, law.weights) if hasattr(law, "nodes") else (law.mean, np.ones(1))
        values = heights(task.fitness, np.reshape(x, (-1, task.dim)), t)
        return fitness_moments(values, np.where(np.isnan(values) | (abs(weights) < 1e-20), 0, weights), np)

    mean, variance = np.transpose([moments(laws[row], t) for row, t in enumerate(task.times)])
    growth, moved = np.cumsum(estimate.loglik)[real], (estimate.moment_error[:, None] * estimate.sd)[real]
    figures = Figures(estimate.mean[real], estimate.sd[real], mean, variance, zero + np.nan, growth)
    return Level(
        solved.level.pieces, figures, Figures(moved, moved, zero, zero, zero, zero + estimate.loglik_error), laws
    )


def _found(task: Task, done: list[Level], power: float) -> tuple[Found, float]:
    """Also the part of its error that shorter steps cannot lessen."""
    value, figures, time = limit([level.pieces for level in done], [level.figures for level in done], power)
    space = jax.tree.map(lambda *parts: np.tensordot(abs(value), parts, 1), *(level.errors for level in done[:WINDOW]))
    errors = jax.tree.map(np.add, time, space)

    def law(row: int) -> Law:
        return Extrapolated(value.tolist(), [level.laws[row] for level in done[:WINDOW]])

    failure_reason = "The fitness or the diffusion is too sharp for the grid."
    found = Found(figures, errors, worst(task.relative(errors, figures)), law, failure_reason)
    return found, worst(task.relative(space, figures))
