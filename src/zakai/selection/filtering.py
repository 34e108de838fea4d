"""A linear flow as a filter whose one sensor is the fitness. That brings walls, kinks and heavy tails."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from zakai.engine import grids
from zakai.engine.continuous import Ladder, Solved
from zakai.engine.laws import RunLaws
from zakai.engine.options import Options
from zakai.engine.plan import Attempt, Problem, Undefined
from zakai.errors import AccuracyError
from zakai.io.tables import read_table
from zakai.laws import Law
from zakai.laws.paths import Potential
from zakai.model import equations
from zakai.model.model import Layout
from zakai.model.system import Observation
from zakai.selection.fitness import undefined
from zakai.selection.laws import Extrapolated, Independent
from zakai.selection.task import Figures, Found, Task, fitness_moments, mixed, worst


class Keeping(Ladder):
    """A ladder that keeps each level's laws."""

    def __init__(self, problem: Problem) -> None:
        super().__init__("grid", grids.attempts, problem)
        self.laws: list[RunLaws] = []

    def solve(self, pieces: int, tol: float) -> Solved:
        solved = super().solve(pieces, tol)
        self.laws = [RunLaws.of(solved.level.plan, {}).pick(solved.level.last), *self.laws[:3]]
        return solved


def solve(task: Task) -> Found:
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
    table = read_table({"t": rows.t, "fitness": np.where(rows.gap > 0, 1, np.nan)}, Layout(), system.columns)
    problem = Problem(system, {}, table, task.tol, Options("grid"), insist=task.insist)
    ladder, best = Keeping(problem), None
    try:
        with np.errstate(all="ignore"):
            for attempt in ladder.extrapolated():
                if not np.isfinite(attempt.estimate.loglik).all():
                    raise AccuracyError(f"The population dies out, explodes or cannot be followed. {attempt.trouble}")
                best = attempt, ladder.laws
                if problem.miss(attempt.estimate) <= 1 and (found := _found(task, *best)).error <= task.tol:
                    return found
            assert best is not None
            return _found(task, *best)
    except Undefined as error:
        raise undefined(error.x) from None


def _found(task: Task, attempt: Attempt, laws: list[RunLaws]) -> Found:
    plan: Any = attempt.plan
    estimate, outer, real = attempt.estimate, plan.outer, np.flatnonzero(task.rows.real)
    laws, none = [each.pick(real) for each in laws], np.full(len(real), np.nan)
    rates = jax.jit(jax.vmap(task.fitness, (0, None)))

    def moments(law: Any, t: float) -> tuple[float, float]:
        x, weights = (law.nodes, law.weights) if hasattr(law, "nodes") else (law.mean, np.ones(1))
        # Padded, so that laws on different numbers of nodes share a program.
        x = np.reshape(x, (-1, task.dim))
        values = np.asarray(rates(np.resize(x, (max(2048, 1 << (len(x) - 1).bit_length()), task.dim)), t))[: len(x)]
        return fitness_moments(values, np.where(np.isnan(values) | (abs(weights) < 1e-20), 0, weights), np)

    found = [np.array([moments(each[row], t) for row, t in enumerate(task.times)]).T for each in laws]
    levels = [Figures(none, none, mean, variance, none, none) for mean, variance in found]
    sd, error = estimate.sd[real], (estimate.moment_error[:, None] * estimate.sd)[real]
    figures = mixed(outer.value, levels)._replace(mean=estimate.mean[real], sd=sd)
    figures = figures._replace(log_growth=np.cumsum(estimate.loglik)[real])
    errors = jax.tree.map(abs, mixed(outer.checks[0], levels))
    errors = errors._replace(mean=error, sd=error, log_growth=np.full(len(real), estimate.loglik_error))

    def law(row: int) -> Law:
        return Extrapolated(outer.value, [each[row] for each in laws])

    trouble = "The fitness or the diffusion is too sharp for the grid."
    return Found(figures, errors, worst(task.relative(errors, figures)), law, trouble)
