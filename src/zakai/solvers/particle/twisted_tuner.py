"""Refinement for the twisted filter: how far to trust the twist, and how many particles and stages.

A twist that knows one mode can be far off and show no sign of it. So it is tried against other starts of the search for
the mode, against a run in which many particles ignore it and, if there is any doubt, against one in which all do.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from zakai.core.adapt import Refinement, adapt, best_of
from zakai.core.error import SOUND
from zakai.core.kernel import StepInfo
from zakai.core.plan import Solution
from zakai.core.problem import Problem, Purpose
from zakai.core.run import Run
from zakai.numerics.trees import Numbers
from zakai.solvers.laplace.halving import MOST_HALVINGS, Halving
from zakai.solvers.laplace.horizon import NoMode
from zakai.solvers.laplace.other_modes import other_mode
from zakai.solvers.laplace.run import LaplaceRun
from zakai.solvers.particle.options import ParticleOptions
from zakai.solvers.particle.trials import AIM, ENTRIES, WORK, budget, rounded_count
from zakai.solvers.particle.twisted import TwistedFilter
from zakai.solvers.particle.twisted_runs import PASSES, FilteringRun, TwistedPlan, TwistedRun

FEWEST = 4096
"""Particles. Fewer would leave the worst of many moments above the default tol."""

FEWEST_ASKED = 256
"""With fewer, so few ignore the twist that the variance which they add goes unseen."""

TRUSTING, WARY, BOOTSTRAP = 0.02, 0.4, 1.0
"""The share of the weight that ignores the twist. The first costs next to nothing; the second finds what a bootstrap
filter of nearly that size would."""

GAIN = 3.0
"""A twist that does not meet tol at once must divide the variance by this to be preferred. Less may be chance."""

AGREEMENT = 3.5
"""Standard errors by which two estimates may differ."""

STEPS_SHARE = 0.4
"""Of tol, for the bias of the time steps. Errors add as squares, so this takes a twelfth of the room from the noise."""

ROUGH = 0.15
"""The aim for a filter's moments, if it only shares out the log-likelihood among the rows."""

FOR_MOMENTS = WORK / 6
"""Without a tol of the user's, the most that is spent on filtering again for the sake of moments that are not rough."""


class Job(NamedTuple):
    """One run."""

    size: int  # particles
    level: int  # as in `Halving`
    defence: float


class Unsuited(Exception):
    """The twist does not serve this problem."""


class TwistedTuner(Refinement[Job, Solution]):
    """Refines the run that gives the log-likelihood. The filter's own laws cost more, so they come last."""

    rounds = 6

    def __init__(self, options: ParticleOptions, problem: Problem) -> None:
        self.options = options
        self.problem = problem
        self.for_steps = replace(problem, tol=STEPS_SHARE * problem.tol, purpose=Purpose.SMOOTH)
        self.halving = Halving(self.for_steps, options.substeps)
        self.work_left = budget(problem) / 2
        self.mode_bias: Numbers = 0.0
        self._jobs: dict[Run, Job] = {}
        self.run, self.info = cache(self._run), cache(self._info)

    def solution(self) -> Solution | None:
        """None if the twist does not serve."""
        try:
            with np.errstate(all="ignore"):
                judged = replace(self.problem, purpose=Purpose.SMOOTH if self.problem.smoothed else Purpose.LIKELIHOOD)
                found = best_of(judged, adapt(self))
                if not judged.accepts(found.estimate) or found.estimate.loglik_error > SOUND.variance**0.5:
                    return None
                return found if self.problem.likelihood_only else self._with_filter(found)
        except (Unsuited, NoMode):
            return None

    def first(self) -> Job:
        coarsest = Job(self.options.particles or FEWEST, self.halving.first(), TRUSTING)
        if coarsest.size < FEWEST_ASKED or not self.halving.fits(coarsest.level):
            raise Unsuited
        if self._cost(coarsest._replace(size=FEWEST)) > self.work_left:
            raise Unsuited
        modes = best_of(self.for_steps, adapt(self.halving))
        mode = modes.plan.runs[0]
        assert isinstance(mode, LaplaceRun)
        if not np.isfinite(modes.estimate.loglik).all():
            raise Unsuited
        self.mode_bias = modes.estimate.moment_error
        # The trial runs take the longer steps that will check the answer's.
        trial = coarsest._replace(level=mode.level - self.halving.checked)
        return trial._replace(level=mode.level, defence=self._defence(trial))

    def solve(self, job: Job, filtering: tuple[FilteringRun, StepInfo] | None = None) -> Solution:
        main, checks = (self.run(job), self.info(job)), []
        self._jobs[main[0]] = job
        parts = [main]
        if filtering:
            parts.insert(int(self.problem.smoothed), filtering)
        value = [float(part is main) for part in parts]
        if self.halving.checked:
            coarse = job._replace(level=job.level - 1)
            parts.append((self.run(coarse), self.info(coarse)))
            checks, value = [self.halving.richardson * np.append(value, -1)], [*value, 0.0]
        runs, infos = zip(*parts, strict=True)
        steps = tuple(run.row_steps for run in runs)
        plan = TwistedPlan(runs, value, checks, self.problem.fk.space.wrap, steps=steps, mode_bias=self.mode_bias)
        return Solution(plan, plan.combine(infos), "It would take more particles than can be afforded.")

    def refine(self, job: Job, solution: Solution) -> Job | None:
        tol, info = self.problem.tol, self.info(job)
        if self._loses_particles(job):
            return None
        noise = self._variance(job) ** 0.5
        if self.problem.smoothed:
            noise = max(noise, info.diagnostics.moment_error[self.run(job).row_steps].max())
        if noise > AIM * tol and (size := self._size(job, noise, passes=2)) > job.size:
            return job._replace(size=size)
        shorter = job._replace(level=job.level + 1)
        may_halve = self.halving.checked and job.level < MOST_HALVINGS and self.halving.fits(shorter.level)
        return shorter if noise < tol and may_halve and self._cost(shorter) < self.work_left else None

    def _with_filter(self, found: Solution) -> Solution:
        """With the filter's own laws or, beside the smoother's, only its rows' log-likelihoods."""
        problem, main = self.problem, found.plan.runs[0]
        job = self._jobs[main]
        own = job._replace(size=self.options.particles or FEWEST)
        aim = ROUGH if problem.smoothed else min(0.9 * problem.tol, 3 / own.size**0.5)
        while True:
            run = FilteringRun(self._kernel(own), problem.table.rows, mode=self.halving.mode(own.level), aim=aim)
            info = run.infos(problem.params)
            self.work_left -= PASSES * self._cost(own)
            solution, noise = self.solve(job, (run, info)), info.diagnostics.moment_error.max()
            if problem.smoothed or noise <= aim or problem.error_ratio(solution.estimate) <= 1:
                return solution
            size = self._size(own, noise, PASSES)
            costly = PASSES * self._cost(own) * (noise / (AIM * problem.tol)) ** 2 > FOR_MOMENTS
            if size <= own.size or (costly and not problem.strict and noise < 2 * ROUGH):
                return solution
            own, aim = own._replace(size=size), 0.9 * problem.tol

    def _defence(self, trusting: Job) -> float:
        """How far to trust the twist. Raises `Unsuited` if a filter without it would be safer or no worse."""
        wary, bootstrap = trusting._replace(defence=WARY), trusting._replace(defence=BOOTSTRAP)
        if self._loses_particles(trusting):
            raise Unsuited
        row = other_mode(self.halving.mode(0).blank(self.problem.params), self.problem.tol)
        enough = max((AIM * self.problem.tol) ** 2, self._variance(wary) / GAIN)
        if row is None and _agree(self.info(trusting), self.info(wary)) and self._variance(trusting) < enough:
            return TRUSTING

        collapsed = self._collapsed(bootstrap)
        out_of_reach = row is not None and collapsed[: self.run(bootstrap).row_steps[row] + 1].any()
        contradicted = not (collapsed.any() or _agree(self.info(wary), self.info(bootstrap)))
        needless = not collapsed.any() and self._variance(bootstrap) < GAIN * self._variance(wary)
        if out_of_reach or contradicted or (needless and self.options.proposal == "auto"):
            raise Unsuited
        return WARY

    def _loses_particles(self, job: Job) -> bool:
        """At a boundary, or by explosion."""
        return bool(self.info(job).error_floor.sum() > self.problem.tol / 2)

    def _collapsed(self, job: Job) -> np.ndarray:
        return self._kernel(job).collapsed(self.info(job).diagnostics)

    def _size(self, job: Job, noise: float, passes: int) -> int:
        """The particles that this noise calls for, or the most that can be afforded for so many passes."""
        if self.options.particles:
            return job.size
        needed = job.size * min((noise / (AIM * self.problem.tol)) ** 2, 16)
        affordable = min(job.size * self.work_left / (passes * self._cost(job)), ENTRIES / 4 / self.problem.fk.dim)
        return rounded_count(min(needed, affordable))

    def _cost(self, job: Job) -> float:
        """In the units of the bootstrap filter's budget. The factors are rough timings."""
        dim = self.problem.fk.dim
        each = dim * (3 if self.halving.form.exact else 6) + 6
        return float(job.size * each * (self.halving.parts << job.level).sum())

    def _variance(self, job: Job) -> float:
        """Of the log-likelihood. A row that leaves one particle all the weight adds one, which blocks may miss."""
        diagnostics = self.info(job).diagnostics
        return float(max(diagnostics.variance[-1], self._collapsed(job).any() / max(diagnostics.ess.min(), 1)))

    def _run(self, job: Job) -> TwistedRun:
        mode = self.halving.mode(job.level)
        stages = mode.solved(self.problem.params).path.stages
        return TwistedRun(self._kernel(job), stages, 1, self.problem.smoothed, mode=mode)

    def _info(self, job: Job) -> StepInfo:
        self.work_left -= self._cost(job)
        return self.run(job).infos(self.problem.params)

    def _kernel(self, job: Job) -> TwistedFilter:
        # Runs that are compared must be independent.
        seeds = np.random.SeedSequence([self.options.seed, job.size, job.level, int(100 * job.defence)])
        return TwistedFilter(
            fk=self.problem.fk,
            count=job.size,
            defence=job.defence,
            seed=seeds.generate_state(1)[0],
            resample=float(self.options.resample),
            enough_lineages=16 / self.problem.tol**2,
        )


def _agree(first: StepInfo, second: StepInfo) -> bool:
    """In their log-likelihoods. One whose variance is large may also be low by half of that."""
    variance = first.diagnostics.variance[-1] + second.diagnostics.variance[-1]
    return bool(abs(first.loglik.sum() - second.loglik.sum()) <= AGREEMENT * variance**0.5 + variance / 2)
