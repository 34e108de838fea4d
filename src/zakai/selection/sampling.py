"""Refinement of particles: independent populations, whose scatter gives the standard errors."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from zakai.core.adapt import Refinement, adapt
from zakai.core.kernel import StepInfo
from zakai.core.laws import RunLaws
from zakai.core.run import Run
from zakai.errors import AccuracyError, ModelError
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.numerics.chunking import chunk_length
from zakai.numerics.trees import take
from zakai.selection.fitness import undefined
from zakai.selection.moran import KILLED, Moran
from zakai.selection.problem import FlowProblem, FlowSolution, Summary

SMALL = 64
"""Up to so many particles, Moran's system is by default exact in event time."""

FEWEST = 30
"""Below this effective sample size the scatter says nothing of the error."""

PILOT_COUNT, GROWTH = 2500, 4
"""The particles in each population of the first run, which serves only for comparison, and the factor to the next."""

MOST_COUNT = {False: 40_000, True: 640_000}
"""Without and with a tol of the user's."""

BEYOND_NOISE = 4
"""A change of more than so many standard errors from one run to the next is a finite population's bias."""

FEWEST_STEPS = 16
"""In the whole span of time."""


class Sampling(NamedTuple):
    """The user's options."""

    selects: bool  # Moran's system, and not plain Feynman–Kac
    particles: int | None
    runs: int
    exact: bool | None
    seed: int


def solve(problem: FlowProblem, options: Sampling) -> FlowSolution:
    """With the user's number of particles, or with more and more until the error meets the tolerance."""
    if options.particles:
        return _sample(problem, options, options.particles)
    # The last is the best, even if a smaller one happened to show less scatter.
    for solution in adapt(ParticleRefinement(problem, options)):
        if solution.error <= problem.tol:
            break
    return solution


class ParticleRefinement(Refinement[int, FlowSolution]):
    """A resolution is the number of particles in each population."""

    def __init__(self, problem: FlowProblem, options: Sampling) -> None:
        self.problem, self.options = problem, options
        self.budget = MOST_COUNT[problem.strict]

    def first(self) -> int:
        self.previous = _sample(self.problem, self.options, PILOT_COUNT)
        return GROWTH * PILOT_COUNT

    def solve(self, count: int) -> FlowSolution:
        old, new = self.previous, _sample(self.problem, self.options, count)
        self.previous = new
        with np.errstate(invalid="ignore"):
            errors = jax.tree.map(_with_bias, new.summary, old.summary, new.errors, old.errors)
        return new._replace(errors=errors, error=self.problem.error(errors, new.summary))

    def refine(self, count: int, solution: FlowSolution) -> int | None:
        hopeless = solution.error > 2 * self.problem.tol * np.sqrt(self.budget / count)
        return None if hopeless and self.problem.strict else GROWTH * count

    def work(self, count: int) -> float:
        return count


def _with_bias(new: np.ndarray, old: np.ndarray, error: np.ndarray, old_error: np.ndarray) -> np.ndarray:
    bias = np.fmax(abs(new - old) - BEYOND_NOISE * np.hypot(error, old_error), 0)
    return np.hypot(error, bias)


def _sample(problem: FlowProblem, options: Sampling, count: int) -> FlowSolution:
    kernel = _kernel(problem, options, count)
    run = Run(kernel, problem.steps, chunk_length(1))  # the shortest, since each step keeps every particle
    info = run.infos(kernel.fk.params, snapshots=True)
    places = info.diagnostics.undefined_at.reshape(-1, problem.dim)
    if (marked := np.isfinite(places).all(1)).any():
        raise undefined(places[marked][0])
    growth = np.cumsum(info.loglik, 0)[run.row_steps]
    if kernel.exact and options.exact is None and not np.isfinite(growth).all():
        # A lethal type is overwritten at no finite rate.
        return _sample(problem, options._replace(exact=False), count)
    if (lost := np.isnan(growth).any(1) | np.isneginf(growth).all(1)).any():
        cause = "have all died" if not np.isnan(growth).any() else "explode, or their fitness changes too fast"
        raise AccuracyError(f"Before t = {problem.times[lost.argmax()]:g} the particles {cause}.")
    with np.errstate(all="ignore"):
        return _solution(problem, kernel, RunLaws(run, kernel.fk.params), take(info, run.row_steps), growth)


def _kernel(problem: FlowProblem, options: Sampling, count: int) -> Moran:
    mutation, total = problem.mutation, options.runs * count
    exact = count <= SMALL if options.exact is None else options.exact
    return Moran(
        fk=mutation.fk,
        fitness=problem.fitness,
        diffusing=mutation.diffusing,
        generations=mutation.generations,
        selects=options.selects,
        exact=options.selects and not mutation.generations and exact,
        start=_draws(problem, total, options.seed).reshape(options.runs, count, -1).mT,
        seed=options.seed,
        roughness=min(1.2 * total**-0.375, 0.1),  # the steps' bias is a fraction of a standard error
        longest=problem.span / FEWEST_STEPS,
    )


def _solution(problem: FlowProblem, kernel: Moran, laws: RunLaws, info: StepInfo, growth: np.ndarray) -> FlowSolution:
    """From each population's info and log growth at each of the times, (times, runs)."""
    runs, _, count = kernel.start.shape
    sizes = np.exp(growth - growth.max(1, keepdims=True))
    # A Moran population counts as one, whatever its growth, unless it has died out.
    shares = np.isfinite(growth).astype(float) if kernel.selects else sizes
    shares = shares / shares.sum(1, keepdims=True)
    summary, errors = _pooled(info, shares)
    summary = summary._replace(log_growth=growth.max(1) + np.log(sizes.mean(1)))
    errors = errors._replace(log_growth=sizes.std(1, ddof=1) / sizes.mean(1) / np.sqrt(runs))

    lethal_bias = info.error_floor.mean(1)
    moved = np.minimum(lethal_bias, np.sqrt(KILLED * kernel.roughness))[:, None] * summary.sd
    errors = jax.tree.map(np.hypot, errors, Summary(moved, moved, 0, 0, 0, lethal_bias))

    ess, advice = None, "Use more particles."
    if not kernel.selects:
        ess = 1 / (shares**2 * info.diagnostics.inverse_ess).sum(1)
        degenerate = ess < min(FEWEST, count)
        errors = jax.tree.map(lambda error: np.where(degenerate, np.inf, error.T).T, errors)
        advice = "The weights degenerate as time goes on: use method='moran'."

    def law(row: int) -> Law:
        pooled = laws[row]
        assert isinstance(pooled, Atoms)
        return replace(pooled, weights=pooled.weights * np.repeat(shares[row], count))

    return FlowSolution(summary, errors, problem.error(errors, summary), law, advice, growth, ess)


def _pooled(info: StepInfo, shares: np.ndarray) -> tuple[Summary, Summary]:
    """The moments of all the runs' particles together, and their standard errors."""

    def pool(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From (times, runs, k) to the mean over the runs and its standard error, each (times, k)."""
        weights = shares[..., None]
        values = np.where(weights > 0, values, 0)
        mean = (weights * values).sum(1)
        return mean, np.sqrt(((weights * (values - mean[:, None])) ** 2).sum(1) / (1 - (weights**2).sum(1)))

    # The fitness goes last, as one more dimension.
    means = np.concatenate([info.mean, info.diagnostics.mean_fitness[..., None]], -1)
    variances = np.concatenate([info.sd**2, info.diagnostics.fitness_variance[..., None]], -1)
    mean, mean_error = pool(means)
    var, var_error = pool(variances + (means - mean[:, None]) ** 2)
    sd = np.sqrt(var[:, :-1])
    sd_error = np.where(sd > 0, var_error[:, :-1] / (2 * sd), 0)
    none = np.full(len(shares), np.nan)
    return (
        Summary(mean[:, :-1], sd, mean[:, -1], var[:, -1], none, none),
        Summary(mean_error[:, :-1], sd_error, mean_error[:, -1], var_error[:, -1], none, none),
    )


def _draws(problem: FlowProblem, count: int, seed: int) -> np.ndarray:
    """(count, dim), from the initial law cut to the bounds."""
    law, space, kept = problem.initial, problem.mutation.space, []
    for batch in range(100):
        key = int(np.random.SeedSequence([seed, batch]).generate_state(1)[0])
        x = np.asarray(law.sample(count * problem.dim // law.size, key), float).reshape(count, problem.dim)
        kept.append(x[((x >= space.low) & (x <= space.high)).all(1)])
        if sum(map(len, kept)) >= count:
            return np.concatenate(kept)[:count]
    raise ModelError("The initial law has next to no mass within the bounds.")
