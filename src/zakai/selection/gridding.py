"""Refinement of masses on fixed nodes.

Steps are extrapolated to a length of zero, as for continuous observation. The error in space shows against a lattice
that is both narrower and coarser; if that is too large, each of the two is tried alone, to find what must improve.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from zakai.core.adapt import Refinement, adapt
from zakai.core.laws import RunLaws
from zakai.core.run import Run
from zakai.errors import AccuracyError
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.numerics.chunking import chunk_within
from zakai.numerics.extrapolation import LEVELS, WINDOW, weighted_sum
from zakai.numerics.trees import Numbers, take
from zakai.selection.discretise import TooLarge, first_lattice, on_lattice, on_types, padded_shape, step_cost
from zakai.selection.distant_peaks import promising_places
from zakai.selection.dynamics import Diffusing
from zakai.selection.fitness import undefined
from zakai.selection.lattice import Lattice
from zakai.selection.masses import Indicators, Masses
from zakai.selection.problem import FlowProblem, FlowSolution, Summary, extrapolate, largest, most_accurate, worst
from zakai.transitions.time_grid import subdivide

FEWEST_STEPS = 4
"""In the whole span of time."""

STRONGEST = 0.6
"""The most selection in half a step, as `Indicators.selection`. Beyond it the error is not yet a series in the step."""

FAINT = 0.02
"""The share of tol that may lie at an end of the lattice, or jump off it."""

LEAST_CELLS_IN_SD, WORTH_REFINING = 2.2, 1.3
"""The lattice is made finer if the narrowest law lacks the first by more than the second factor."""

COARSER = 0.78
"""The cells of a check, as a share of those of the lattice."""

UNDERFLOW = 1e-250
"""A check drops smaller masses, to show whether a tail that was nearly lost takes over."""

SHIFTS = np.array([0.5, 0.25, 0.375])
"""In cells along each axis, so that neither an axis nor a diagonal keeps its place among the nodes."""

FINER = {1: 1.7, 2: 1.4, 3: 1.3}
"""By dimension, the factor for an axis whose cells are too large. It about doubles the nodes."""

WIDER, MUCH_WIDER = 0.2, 0.3
"""The share of an axis that is added at an end: where mass jumps off or a check fails, and where mass piles up."""

WORK = {False: 1e9, True: 5e9}
"""Of all the runs together, in the units of `step_cost`, without and with a tol of the user's."""

LONGEST_CHUNK, CHUNK_ENTRIES = 64, 1.92e6
"""The most steps in one call, which are few so that all levels share a program, and the most steps × nodes."""


class Resolution(NamedTuple):
    lattice: Lattice | None  # None for finitely many types
    pieces: int  # in each step. With one, extrapolation starts afresh


class Level(NamedTuple):
    """A run with so many pieces in each step."""

    pieces: int
    kernel: Masses
    run: Run
    summary: Summary
    indicators: Indicators  # at every step
    rims: np.ndarray  # (steps, 2, dim)


def solve(problem: FlowProblem) -> FlowSolution:
    """The first solution that meets the tolerance, or else the nearest within the limits."""
    reason = ""

    def solutions() -> Iterator[FlowSolution]:
        nonlocal reason
        found = False
        try:
            for solution in adapt(GridRefinement(problem)):
                if np.isfinite(solution.error):
                    found = True
                    yield solution
        except TooLarge as limit:
            reason = str(limit)
            if not found:
                raise AccuracyError(f"{reason} Try a looser tol, a shorter time, or method='moran'.") from None

    return most_accurate(solutions(), problem.tol)._replace(failure_reason=reason)


class GridRefinement(Refinement[Resolution, FlowSolution]):
    """It ends by raising `TooLarge`. One resolution takes several runs, so the budget is kept run by run."""

    lattice: Lattice | None
    levels: list[Level]  # on that lattice, the finest first
    summary: Summary  # extrapolated from those
    space_errors: Summary
    time_errors: Summary
    limit: TooLarge | None  # what keeps the lattice from improving

    def __init__(self, problem: FlowProblem) -> None:
        self.problem = problem
        self.spent = 0.0
        mutation, steps = problem.mutation, problem.steps
        self.steps = subdivide(steps, 1 if mutation.generations else np.ceil(FEWEST_STEPS * steps.dt / problem.span))
        still = mutation.diffusing is Diffusing.NO and mutation.kernel is None
        # Generations, and selection alone at a fixed fitness, have no error in time.
        self.exact_in_time = mutation.generations or still and problem.fitness.linear and not problem.fitness.timed

    def first(self) -> Resolution:
        return Resolution(None if self.problem.mutation.finite else first_lattice(self.problem), 1)

    def solve(self, resolution: Resolution) -> FlowSolution:
        if resolution.pieces == 1:
            self.lattice, self.limit = resolution.lattice, None
            self.levels = [self._pilot()]
            self.space_errors = self._compare(self.levels[0])
        else:
            self.levels = [self._run(self.levels[0].kernel, resolution.pieces), *self.levels[:WINDOW]]
        pieces = [level.pieces for level in self.levels]
        weights, summary, errors = extrapolate(pieces, [level.summary for level in self.levels])
        self.time_errors = jax.tree.map(np.zeros_like, errors) if self.exact_in_time else errors
        if len(self.levels) > 1 and self._error(self.time_errors, summary) < self.problem.tol / 2:
            self.space_errors = self._compare(self.levels[0])
        self.summary = summary
        return self._solution(weights, summary, jax.tree.map(np.add, self.time_errors, self.space_errors))

    def refine(self, resolution: Resolution, solution: FlowSolution) -> Resolution:
        in_space = self._error(self.space_errors, self.summary)
        if not self.limit and in_space > self.problem.tol / 2:
            try:
                return Resolution(self._better_lattice(self.levels[0]), 1)
            except TooLarge as limit:
                self.limit = limit
        if self.limit and self._error(self.time_errors, self.summary) <= in_space < np.inf:
            raise self.limit
        if self.exact_in_time:
            raise self.limit or TooLarge("The lattice cannot be improved.")
        if resolution.pieces == LEVELS[-1]:
            raise TooLarge("The flow changes too abruptly in time.")
        return Resolution(self.lattice, LEVELS[LEVELS.index(resolution.pieces) + 1])

    # Steps and a lattice that show the flow roughly.

    def _pilot(self) -> Level:
        """Cut the steps and grow the lattice until a run with whole steps holds the flow. Returns that run."""
        while True:
            level = self._run(self._kernel(self.lattice), 1)
            strength = np.nan_to_num(level.indicators.selection)
            if not self.problem.mutation.generations and strength.max() > STRONGEST:
                counts = np.where(strength > 0.7 * STRONGEST, np.ceil(1.4 * strength / STRONGEST), 1)
                self.steps = subdivide(self.steps, counts)
                continue
            self._require_alive(level)
            roomier = self.lattice and self._roomier(self.lattice, level)
            if roomier is None:
                return level
            self.lattice = roomier

    def _require_alive(self, level: Level) -> None:
        mass = np.nan_to_num(level.indicators.undefined)
        if mass.max() > self.problem.tol:
            raise undefined(level.kernel.x[level.indicators.undefined_at[mass.argmax()]])
        alive = np.isfinite(level.summary.log_growth)
        if not alive.all() and not self._crowded_ends(level).any():
            raise AccuracyError(f"The population dies out before t = {self.problem.times[alive.argmin()]:g}.")

    def _crowded_ends(self, level: Level) -> np.ndarray:
        return np.nan_to_num(level.rims).max(0) > FAINT * self.problem.tol

    def _roomier(self, lattice: Lattice, level: Level) -> Lattice | None:
        """A wider or finer lattice, if this run shows the need of one."""
        # Steps in the tails make noise that spreads, and that no wider lattice would hold.
        narrowest = np.nanmin(level.summary.sd[1:], 0, initial=np.inf)
        finer = np.clip(LEAST_CELLS_IN_SD * lattice.spacing / narrowest, 1, 2)
        finer = np.where((narrowest >= 1e-3 * lattice.spacing) & (finer > WORTH_REFINING), finer, 1)
        crowded = self._crowded_ends(level)
        if crowded.any() or finer.max() > 1:
            return lattice.changed(np.where(crowded, np.ceil(MUCH_WIDER * lattice.count), 0), finer)
        jumps_off = level.indicators.lost.max() > max(FAINT * self.problem.tol, 1e-10)
        if self.problem.mutation.kernel is not None and jumps_off:
            return lattice.changed(np.ceil(WIDER * lattice.count))
        # It must hold every place where a faint tail might come to matter.
        x = promising_places(self.problem, level.summary)
        beyond = np.stack([lattice.low - x.min(0, initial=np.inf), x.max(0, initial=-np.inf) - lattice.high])
        cells = beyond / lattice.spacing + lattice.rim
        outwards = np.where(cells > 0, np.ceil(cells + 0.08 * (lattice.count + cells)), 0)
        return lattice.changed(outwards) if outwards.any() else None

    # The error in space.

    def _compare(self, level: Level, narrower: bool = True, coarser: Numbers = True) -> Summary:
        """Twice the change on a lattice that is narrower, or coarser along all axes or the marked ones, or both."""
        lattice = self.lattice
        if lattice is None:
            return weighted_sum([1, -1], [level.summary] * 2)

        def change(check: Lattice, floor: float) -> Summary:
            other = self._run(replace(self._kernel(check), floor=floor), level.pieces)
            return largest(weighted_sum([2, -2], [level.summary, other.summary]))

        check = lattice.changed(-lattice.rim if narrower else 0, np.where(coarser, COARSER, 1))
        errors = change(check, UNDERFLOW if narrower else 0.0)
        if not np.any(coarser) or self._error(errors, level.summary) < 1e-3 * self.problem.tol:
            return errors
        # At a jump or a kink the error depends on its place within a cell, and a coarser lattice may well err alike.
        shift = np.where(coarser, SHIFTS[: self.problem.dim], 0) * lattice.spacing
        return largest(errors, change(lattice._replace(low=lattice.low + shift), 0.0))

    def _better_lattice(self, level: Level) -> Lattice:
        """Finer along each axis that is to blame or, if none is, wider."""
        lattice, dim = self.lattice, self.problem.dim
        if lattice is None:
            raise TooLarge("The flow cannot be followed.")
        trials = [self._compare(level, narrower=True, coarser=False)]
        trials += [self._compare(level, narrower=False, coarser=np.arange(dim) == axis) for axis in range(dim)]
        errors = np.array([self._error(trial, level.summary) for trial in trials])
        too_narrow, *too_coarse = errors >= min(self.problem.tol / 4, errors.max())
        outwards: Numbers = 0
        if too_narrow and not any(too_coarse):
            rims = level.rims.max(0)
            outwards = np.where(rims >= 1e-3 * rims.max(), np.ceil(WIDER * lattice.count), 0)
        better = lattice.changed(outwards, np.where(too_coarse, FINER[dim], 1))
        padded_shape(better)
        return better

    # Errors in the units of tol.

    def _relative(self, errors: Summary, summary: Summary) -> Summary:
        """A law that is narrower than the nodes' spacing has its errors measured against that."""
        if self.lattice is None:
            return self.problem.relative(errors, summary, 1e-3 * np.ptp(self.levels[0].kernel.x, axis=0))
        return self.problem.relative(errors, summary, self.lattice.spacing)

    @property
    def _rough(self) -> np.ndarray:
        """The times at which the law may be too rough to have an energy."""
        times, smoothed = self.problem.times, self.problem.mutation.noise.all()
        if self.lattice is None:
            return np.zeros(len(times), bool)
        return times == times[0] if smoothed else np.ones(len(times), bool)

    def _error(self, errors: Summary, summary: Summary) -> float:
        relative = self._relative(errors, summary)
        return worst(relative._replace(energy=np.where(self._rough, 0, relative.energy)))

    def _solution(self, weights: np.ndarray, summary: Summary, errors: Summary) -> FlowSolution:
        lattice, kernel = self.lattice, self.levels[0].kernel
        laws = [RunLaws(level.run, level.kernel.fk.params) for level in self.levels[:WINDOW]]

        def law(row: int) -> Law:
            masses = np.tensordot(weights, [each[row].weights for each in laws], 1)  # type: ignore[attr-defined]
            if lattice is None:
                return Atoms(kernel.x if kernel.fk.dim > 1 else kernel.x[:, 0], np.maximum(masses, 0))
            return lattice.law(masses, kernel.shape)

        unknown = self._rough & (self._relative(errors, summary).energy > min(1e3 * self.problem.tol, 1e-4))
        shown = summary._replace(energy=np.where(unknown, np.nan, summary.energy))
        return FlowSolution(shown, errors, self._error(errors, summary), law)

    # Runs.

    def _kernel(self, lattice: Lattice | None) -> Masses:
        """A check has the shape of the lattice that it checks, and so its compiled code."""
        if lattice is None or self.lattice is None:
            return on_types(self.problem)
        return on_lattice(self.problem, lattice, padded_shape(self.lattice))

    def _run(self, kernel: Masses, pieces: int) -> Level:
        steps, nodes = len(self.steps.t) * pieces, len(kernel.x)
        self.spent += steps * step_cost(self.problem, kernel)
        if self.spent > WORK[self.problem.strict]:
            raise TooLarge(f"The flow needs more than {steps:,} steps on {nodes:,} nodes.")
        run = Run(kernel, subdivide(self.steps, pieces), min(chunk_within(CHUNK_ENTRIES, nodes), LONGEST_CHUNK))
        # Laws are computed on demand. By then a function that is not `Traced` may read other values, so the program
        # that gives them is compiled now.
        untraced = kernel.diffusing is Diffusing.GENERAL or not kernel.fitness.linear
        info = run.infos(kernel.fk.params, snapshots=untraced)
        mean_fitness, variance, energy, indicators, rims = info.diagnostics
        summary = Summary(info.mean, info.sd, mean_fitness, variance, energy, np.cumsum(info.loglik))
        return Level(pieces, kernel, run, take(summary, run.row_steps), indicators, rims)
