"""How long the stages may be: they are halved until the mode of the whole path, and Laplace's value, stay the same."""

from dataclasses import replace

import numpy as np

from zakai.core.adapt import Refinement
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.solvers.laplace.path import first_parts, fits_in_memory
from zakai.solvers.laplace.run import LaplaceKernel, LaplaceRun
from zakai.transitions.noise_form import NoiseForm
from zakai.transitions.simulate import PathSimulator

MOST_HALVINGS = 8
"""Of stages that already suit the drift."""

FAILED_HALVINGS = 3
"""So many are tried where there is no mode, in case the stages were too long to be stable."""

NO_MODE = (
    "No path was found that gives the rows up to here a finite density, and that is smooth in the noise near its mode. "
    "Try the method particle."
)


class Halving(Refinement[int, Solution]):
    """A resolution is a level: the number of times that the stages are halved. Each is checked by the one before."""

    def __init__(self, problem: Problem, substeps: int | None) -> None:
        fk, rows = problem.fk, problem.table.rows
        self.problem = problem
        self.form = NoiseForm(fk)
        self.checked = not (self.form.exact or substeps)
        self.steps = rows if substeps else PathSimulator(fk).with_smooth_steps(rows)
        self.parts = first_parts(fk, self.steps, substeps)
        self._modes: dict[int, LaplaceRun] = {}

    def first(self) -> int:
        return int(self.checked)

    def solve(self, level: int) -> Solution:
        plan = Plan((self.mode(level),), wrap=self.problem.fk.space.wrap)
        if self.checked:
            runs = self.mode(level), self.mode(level - 1)
            plan = replace(plan, runs=runs, value=(1, 0), checks=[(self.richardson, -self.richardson)])
        estimate = plan.estimate(self.problem.params)
        found = np.isfinite(estimate.loglik).all()
        return Solution(plan, estimate, "The time steps cannot be made shorter." if found else NO_MODE)

    def refine(self, level: int, solution: Solution) -> int | None:
        most = MOST_HALVINGS if np.isfinite(solution.estimate.loglik).all() else FAILED_HALVINGS
        return level + 1 if self.checked and level < most and self.fits(level + 1) else None

    def fits(self, level: int) -> bool:
        """In memory."""
        return fits_in_memory(self.form, self.parts << level)

    @property
    def richardson(self) -> float:
        """A level's error, over its difference from the one before."""
        return 1 / (2**self.form.order - 1)

    def mode(self, level: int) -> LaplaceRun:
        """The run that gives the mode of the whole path. At other parameter values it searches from this one."""
        if level not in self._modes:
            problem, start = self.problem, None
            if level and (coarser := self.mode(level - 1).solved(problem.params)).found:
                start = coarser.path.halved()
            kernel, rows = LaplaceKernel(fk=problem.fk), problem.table.rows
            run = LaplaceRun(kernel, rows, steps=self.steps, parts=self.parts << level, level=level, start=start)
            self._modes[level] = run.starting_at(problem.params)
        return self._modes[level]
