"""Refinement for the particle filter: how many particles and steps, and whether they need guiding.

A small run shows the variance, and any row on which the particles collapse. The error of the steps is read from a
second run whose steps are three times as long. That run's own noise is divided by eight, so it can be small.
"""

import numpy as np

from zakai.core.adapt import Refinement, adapt
from zakai.core.error import SOUND
from zakai.core.failures import Undefined
from zakai.core.lost_modes import particles_needed
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.numerics.trees import take
from zakai.solvers.particle.options import ParticleOptions
from zakai.solvers.particle.trials import AIM, PILOT, RATIO, Job, Outcome, Search, rounded_count

ACCEPTED = 0.95
"""The share of tol below which the noise of a run is let stand, since a larger run would cost more than it gains."""

OUT_OF_REACH = 1.2
"""If the most particles that can be afforded would leave so many times tol, they are not run."""

GROWTH_AT_COLLAPSE = 8
"""The factor on the particles after a collapse, when their variance says nothing of how many are needed."""

FUTILE_SIZE, FUTILE_ESS = 64 * PILOT, 8
"""If so many particles collapse to so few, more would not help."""

SLIGHT = 0.015
"""Below this noise, steps shorten with its root."""

MINOR_BIAS = 0.6
"""A bias below this share of a noise that itself misses tol is not worth shorter steps."""

SHORTENINGS_FOR_LOSS, MOST_SHORTENINGS = 2, 4
"""How often the steps are shortened before lost particles are blamed on the model, and how often in all."""

LOST = 4.0
"""Past this variance of a run, it no longer says how many particles would do."""

MOST_REMEDIES = 24
"""Several times what any one fault needs. Remedies that undo one another must not go on for ever."""


class Hopeless(Exception):
    """No run that can be afforded gets past this step."""

    def __init__(self, step: int | np.integer, failure_reason: str) -> None:
        self.step, self.failure_reason = int(step), failure_reason


class Tuner(Refinement[Job, Outcome]):
    """Each remedy looks for one fault in a run, and returns the job to try next if it finds it."""

    rounds = MOST_REMEDIES + 1

    def __init__(self, options: ParticleOptions, problem: Problem) -> None:
        self.options = options
        self.problem = problem
        self.search = Search(problem, options)
        self.chooses_steps = not (self.search.simulator.stepless or options.substeps)
        self.fewest = options.particles or rounded_count(problem.hints.particles)  # particles that do not collapse
        self.shortenings = 0

    def solution(self) -> Solution:
        """From the first run to which no remedy applies. The earlier ones' errors cannot be trusted."""
        try:
            for tried, outcome in enumerate(adapt(self), 1):
                if tried == self.rounds:
                    failure_reason = f"More particles and shorter steps did not settle it. Try {self._instead}."
                    raise Hopeless(outcome.diagnostics.ess_ratio.argmin(), failure_reason)
        except Hopeless as end:
            return self._refusal(outcome.job, end)
        plan, infos = self.search.plan(outcome.job, self._coarse(outcome.job))
        advice = f"It would take about {self._needed(outcome.job):,.0f} particles; or try {self._instead}."
        return Solution(plan, plan.combine(infos), advice)

    def bootstrap_work(self) -> float:
        """What the bootstrap filter would take to meet tol, from its first run, in the units of `WORK`."""
        job = self.first()
        outcome = self.solve(job)
        if outcome.collapsed.any() or outcome.diagnostics.variance.max() > LOST:
            return np.inf
        needed = job.size * max(outcome.diagnostics.variance[-1], outcome.diagnostics.moment_error.max() ** 2)
        return needed / (AIM * self.problem.tol) ** 2 * self.search.cost(job)

    def first(self) -> Job:
        return Job(self.fewest, RATIO if self.chooses_steps else self.options.substeps or 1)

    def solve(self, job: Job) -> Outcome:
        return self.search.outcome(job)

    def refine(self, job: Job, outcome: Outcome) -> Job | None:
        """The first remedy that applies. Raises `Hopeless` or `Undefined` if there is a fault that none can mend."""
        return (
            self.keep_particles(job, outcome)
            or self.improve_proposal(job)
            or self.avoid_degeneracy(job, outcome)
            or self.reduce_variance(job)
            or self.match_steps_to_noise(job)
            or self.reduce_step_bias(job)
            or self.cover_modes(job, outcome)
            or self.replicate(job, outcome)
        )

    # The remedies.

    def keep_particles(self, job: Job, outcome: Outcome) -> Job | None:
        """Particles that are lost on the way may only have taken too long a step."""
        diagnostics, tol = outcome.diagnostics, self.problem.tol
        stalled = diagnostics.steps < 0
        if stalled.any() and not diagnostics.escaped.any():
            failure_reason = "The dynamics are too fast for this gap to be crossed in steps. Check the units of time."
            raise Hopeless(stalled.argmax(), failure_reason)
        may_shorten = self.chooses_steps and self.shortenings < SHORTENINGS_FOR_LOSS and not stalled.any()
        if outcome.reported.error_floor.sum() > tol / 2 and may_shorten:
            self.shortenings += 1
            return job._replace(substeps=4 * job.substeps)
        if diagnostics.undefined.sum() > tol:
            step = diagnostics.undefined.argmax()
            raise Undefined(self._row(step), diagnostics.undefined_at[step])
        if diagnostics.escaped.sum() > tol or stalled.any():
            failure_reason = f"The SDE explodes for {diagnostics.escaped.max():.2g} of the mass."
            raise Hopeless((diagnostics.escaped > 0).argmax(), failure_reason)
        return None

    def improve_proposal(self, job: Job) -> Job | None:
        """The same job again, if the search finds a better way to move its particles."""
        return job if self.search.improve_proposal(job) else None

    def avoid_degeneracy(self, job: Job, outcome: Outcome) -> Job | None:
        """Many more particles, if they collapse."""
        if not outcome.collapsed.any():
            return None
        most, ess = self._most(job), outcome.diagnostics.ess
        if job.size >= most or (job.size >= FUTILE_SIZE and ess.min() < FUTILE_ESS):
            step = outcome.collapsed.argmax()
            what = f"{ess[step]:.2g} of them hold the weight" if ess[step] else "none of them fits it"
            more = "the guided proposal" if self.options.bootstrap else "more particles"
            advice = f"Try {more}, or {self._instead}."
            raise Hopeless(step, f"The {job.size:,} particles collapsed on this row: {what}. {advice}")
        self.fewest = min(GROWTH_AT_COLLAPSE * job.size, most)
        return job._replace(size=self.fewest)

    def reduce_variance(self, job: Job) -> Job | None:
        """As many particles as the noise calls for, unless even all that can be afforded would not do."""
        problem = self.problem
        most = self._most(job)
        noise = self._noise(job)
        # A likelihood must hold its tol at other values too.
        if not noise > problem.tol * (AIM if problem.likelihood_only else ACCEPTED):
            return None
        count = min(rounded_count(self._needed(job)), most)
        useless = OUT_OF_REACH * problem.tol if problem.strict else 1
        if count <= job.size or noise * np.sqrt(job.size / count) >= useless:
            return None
        substeps = self._substeps(job, count)
        room = most * job.substeps / substeps
        return Job(count if count <= room else max(rounded_count(room), job.size), substeps)

    def match_steps_to_noise(self, job: Job) -> Job | None:
        """Shorter steps, if the noise is so small that `_substeps` calls for them."""
        substeps = self._substeps(job, job.size)
        return job._replace(substeps=substeps) if substeps > job.substeps else None

    def reduce_step_bias(self, job: Job) -> Job | None:
        """Shorter steps, if their bias makes the run miss and is not dwarfed by its noise."""
        coarse = self._coarse(job)
        if coarse is None or self.shortenings >= MOST_SHORTENINGS:
            return None
        plan, infos = self.search.plan(job, coarse)
        bias, noise, tol = plan.bias(infos), self._noise(job), self.problem.tol
        if self.problem.error_ratio(plan.combine(infos)) <= 1 or (noise > tol and bias < MINOR_BIAS * noise):
            return None
        # The bias goes as the square of the step, and should come to a third of the noise.
        factor = np.clip(np.nan_to_num(np.sqrt(3 * bias / max(noise, tol / 2)), nan=2), 2, 4)
        if factor * job.size > 2 * max(self.search.affordable(job), 2 * PILOT):
            return None
        self.shortenings += 1
        return job._replace(substeps=RATIO * int(np.ceil(factor * coarse.substeps)))

    def cover_modes(self, job: Job, outcome: Outcome) -> Job | None:
        """Enough particles to have followed any far mode that may have won."""
        steps = np.flatnonzero(self.search.steps.is_row)
        rows = take(outcome.reported, steps)
        log_needed = particles_needed(self.problem, rows.mean, rows.sd, rows.diagnostics.misfit)
        if log_needed.max() <= np.log(job.size):
            return None
        if log_needed.max() > np.log(self._most(job)):
            failure_reason = (
                "The rows up to here fit badly, and may favour a far mode that no particle follows. Try the grid."
            )
            raise Hopeless(steps[log_needed.argmax()], failure_reason)
        return job._replace(size=rounded_count(np.exp(log_needed.max())))

    def replicate(self, job: Job, outcome: Outcome) -> Job | None:
        """Replicates of a run whose error is too large to be taken on its word, but might yet be accepted."""
        problem, search = self.problem, self.search
        if self._noise(job) > (problem.tol if problem.strict else 1):
            return None
        unsure = set()
        # The variance falls again where later rows undo what earlier ones favoured, but lost lineages stay lost.
        if outcome.diagnostics.variance.max() > SOUND.variance:
            unsure.add(job)
        for_laws = job._replace(smoothed=problem.smoothed)
        if not problem.likelihood_only and (unsure or search.noise(for_laws).moments.max() > SOUND.moments):
            unsure.add(for_laws)
        unsure -= set(search.replicated)
        for each in unsure:
            search.replicate(each)
        return job if unsure else None

    # What they share.

    def _substeps(self, job: Job, count: int) -> int:
        """For the noise of so many particles.

        Steps three times as long may be too long for their error to be the square of their length, and then can hide
        the bias. That matters only when the noise is very small.
        """
        if not self.chooses_steps:
            return job.substeps
        variance_of_one = max(self.search.outcome(job).diagnostics.variance[-1] * job.size, 0.25)
        noise = np.sqrt(variance_of_one / count)
        return max(job.substeps, RATIO * min(int(np.ceil(np.sqrt(SLIGHT / noise))), 4))

    def _coarse(self, job: Job) -> Job | None:
        """The run that checks this one's steps."""
        if not self.chooses_steps:
            return None
        size = self.fewest if 16 * self.fewest >= job.size else rounded_count(job.size / 11)
        return Job(size, job.substeps // RATIO)

    def _noise(self, job: Job) -> float:
        """The larger standard error: of the log-likelihood, or of a moment in sds."""
        moments = self.search.noise(job._replace(smoothed=self.problem.smoothed)).moments.max()
        return float(max(np.sqrt(self.search.noise(job).variance), 0 if self.problem.likelihood_only else moments))

    def _needed(self, job: Job) -> float:
        return job.size * (self._noise(job) / (AIM * self.problem.tol)) ** 2

    def _most(self, job: Job) -> int:
        return self.options.particles or self.search.affordable(job)

    def _refusal(self, job: Job, end: Hopeless) -> Solution:
        """A solution with an infinite error, whose NaN marks the row to blame."""
        plan, infos = self.search.plan(job, None)
        estimate = plan.combine(infos)
        loglik = np.where(np.arange(len(estimate.loglik)) == self._row(end.step), np.nan, estimate.loglik)
        return Solution(plan, estimate._replace(loglik=loglik, loglik_error=np.inf), end.failure_reason)

    def _row(self, step: int) -> int:
        return int(self.search.steps.is_row[:step].sum())

    @property
    def _instead(self) -> str:
        return "the grid" if self.problem.fk.dim <= 3 else "enkf, which is approximate but bears many states"
