"""Plans for the particle filter: how many particles and steps, and whether they need guiding.

A small run shows the variance, and any row on which the particles collapse. The error of the steps is read from a
second run whose steps are three times as long. That run's own noise is divided by eight, so it can be small.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from zakai.core.error import SOUND
from zakai.core.failures import Undefined
from zakai.core.laws import RunLaws
from zakai.core.lost_modes import particles_needed
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.core.solver import DEFAULT_TOL, ErrorKind, Form, Solver
from zakai.errors import InputError
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Table
from zakai.model.terms import Diffusion, MarkovChain
from zakai.numerics.trees import take
from zakai.solvers.audit import audited
from zakai.solvers.particle.paths import draw_ancestors
from zakai.solvers.particle.trials import ENTRIES, PILOT, RATIO, Job, Search, rounded_count
from zakai.transitions.simulate import PathSimulator

AIM = 0.75
"""The share of tol that the noise of a run is meant to take."""

SLIGHT = 0.015
"""Below this noise, steps shorten with its root."""

ROUNDS = 24


class Hopeless(Exception):
    """No run that can be afforded gets past this step."""

    def __init__(self, step: Any, failure_reason: str) -> None:
        self.step, self.failure_reason = step, failure_reason


@dataclass(frozen=True, kw_only=True)
class Particle(Solver):
    """Sequential Monte Carlo (Chopin and Papaspiliopoulos, 2020), with as many particles as the tolerance needs."""

    particles: int | None = None
    proposal: str = "guided"
    scheme: str = "weak2"
    resample: float = 0.5  # when the effective number of particles falls below this share

    name = "particle"
    title = "particle filter"
    terms = Diffusion, MarkovChain
    error_kind = ErrorKind.MONTE_CARLO
    form = Form.SAMPLE
    drops_modes = True
    path_kind = "lineages"

    @property
    def fixed_size(self) -> bool:
        return self.particles is not None

    def default_tol(self, fk: FeynmanKac) -> float:
        return DEFAULT_TOL[3]

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        return audited(self, self._tuned, problem)

    def draw_paths(
        self, laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
    ) -> tuple[np.ndarray, None]:
        return draw_ancestors(laws, count, rng), None

    def _tuned(self, problem: Problem) -> Iterator[Solution]:
        PathSimulator(problem.fk).require_drawable()
        if (count := self.particles or 0) > (limit := 8 * ENTRIES // problem.fk.dim):
            raise InputError(f"particles is {count:,}: for this many states the limit is {limit:,}.")
        yield Tuner(self, problem).solution()


class Tuner:
    """Each remedy looks for one fault in a job's run, and returns the job to try next if it finds it."""

    def __init__(self, options: Particle, problem: Problem) -> None:
        self.problem, self.search, self.options = problem, Search(problem, options), options
        self.stepped = not (self.search.simulator.stepless or options.substeps)
        self.least = options.particles or rounded_count(problem.hints.particles)  # particles that do not collapse
        self.shortened = 0  # how often the steps have been

    def solution(self) -> Solution:
        remedies = [self._cross, self._guide, self._survive, self._quieten, self._steady, self._unbias]
        remedies += [self._outnumber, self._confirm]
        job = Job(self.least, RATIO if self.stepped else self.options.substeps or 1)
        try:
            for _ in range(ROUNDS):
                if not (better := next(filter(None, (remedy(job) for remedy in remedies)), None)):
                    plan, infos = self.search.plan(job, self._coarse(job))
                    advice = f"It would take about {self._needed(job):,.0f} particles; or try {self._instead}."
                    return Solution(plan, plan.combine(infos), advice)
                job = better
            step = self.search.outcome(job).found.diagnostics.kept.argmin()
            raise Hopeless(step, f"More particles and shorter steps did not settle it. Try {self._instead}.")
        except Hopeless as end:
            plan, infos = self.search.plan(job, None)
            estimate = plan.combine(infos)
            loglik = np.where(np.arange(len(estimate.loglik)) == self._row(end.step), np.nan, estimate.loglik)
            return Solution(plan, estimate._replace(loglik=loglik, loglik_error=np.inf), end.failure_reason)

    def _cross(self, job: Job) -> Job | None:
        """Particles that are lost on the way may only have taken too long a step."""
        found, tol = self.search.outcome(job).found, self.problem.tol
        diagnostics, stalled = found.diagnostics, found.diagnostics.steps < 0
        if stalled.any() and not diagnostics.escaped.any():
            failure_reason = "The dynamics are too fast for this gap to be crossed in steps. Check the units of time."
            raise Hopeless(stalled.argmax(), failure_reason)
        if found.error_floor.sum() > tol / 2 and self.stepped and self.shortened < 2 and not stalled.any():
            self.shortened += 1
            return job._replace(substeps=4 * job.substeps)
        if diagnostics.undefined.sum() > tol:
            step = diagnostics.undefined.argmax()
            raise Undefined(self._row(step), diagnostics.undefined_at[step])
        if diagnostics.escaped.sum() > tol or stalled.any():
            raise Hopeless(
                (diagnostics.escaped > 0).argmax(), f"The SDE explodes for {diagnostics.escaped.max():.2g} of the mass."
            )
        return None

    def _guide(self, job: Job) -> Job | None:
        return job if self.search.help(job) else None

    def _survive(self, job: Job) -> Job | None:
        """Many more particles, if they collapse."""
        outcome, most = self.search.outcome(job), self._most(job)
        if not outcome.failed.any():
            return None
        step, effective = outcome.failed.argmax(), outcome.found.diagnostics.effective
        if job.size >= most or (job.size >= 64 * PILOT and effective.min() < 8):
            few = effective[step]
            what = f"{few:.2g} of them hold the weight" if few else "none of them fits it"
            more = "the guided proposal" if self.options.proposal == "bootstrap" else "more particles"
            advice = f"Try {more}, or {self._instead}."
            raise Hopeless(step, f"The {job.size:,} particles collapsed on this row: {what}. {advice}")
        self.least = min(8 * job.size, most)
        return job._replace(size=self.least)

    def _quieten(self, job: Job) -> Job | None:
        """As many particles as the noise calls for, unless even all that can be afforded would not do."""
        problem, most, noise = self.problem, self._most(job), self._noise(job)
        # A likelihood must hold its tol at other values too.
        if not noise > problem.tol * (AIM if problem.likelihood_only else 0.95):
            return None
        count = min(rounded_count(self._needed(job)), most)
        if count <= job.size or noise * np.sqrt(job.size / count) >= (1.2 * problem.tol if problem.strict else 1):
            return None
        substeps = self._substeps(job, count)
        room = most * job.substeps / substeps
        return Job(count if count <= room else max(rounded_count(room), job.size), substeps)

    def _steady(self, job: Job) -> Job | None:
        substeps = self._substeps(job, job.size)
        return job._replace(substeps=substeps) if substeps > job.substeps else None

    def _unbias(self, job: Job) -> Job | None:
        """Shorter steps, if their bias makes the run miss and is not dwarfed by its noise."""
        if not (coarse := self._coarse(job)) or self.shortened >= 4:
            return None
        (plan, infos), noise, tol = self.search.plan(job, coarse), self._noise(job), self.problem.tol
        bias = plan.bias(infos)
        if self.problem.error_ratio(plan.combine(infos)) <= 1 or (noise > tol and bias < 0.6 * noise):
            return None
        times = np.clip(np.nan_to_num(np.sqrt(3 * bias / max(noise, tol / 2)), nan=2), 2, 4)
        if times * job.size > 2 * max(self.search.affordable(job), 2 * PILOT):
            return None
        self.shortened += 1
        return job._replace(substeps=RATIO * int(np.ceil(times * coarse.substeps)))

    def _outnumber(self, job: Job) -> Job | None:
        """Enough particles to have followed any far mode that may have won."""
        steps = np.flatnonzero(self.search.rows.is_row)
        rows = take(self.search.outcome(job).found, steps)
        depths = particles_needed(self.problem, rows.mean, rows.sd, rows.diagnostics.misfit)
        if depths.max() <= np.log(job.size):
            return None
        if depths.max() > np.log(self._most(job)):
            failure_reason = (
                "The rows up to here fit badly, and may favour a far mode that no particle follows. Try the grid."
            )
            raise Hopeless(steps[depths.argmax()], failure_reason)
        return job._replace(size=rounded_count(np.exp(depths.max())))

    def _confirm(self, job: Job) -> Job | None:
        """Copies, of a run whose error is too large to be taken on its word but might yet be accepted."""
        if self._noise(job) > (self.problem.tol if self.problem.strict else 1):
            return None
        laws, search = job._replace(smoothed=self.problem.smoothed), self.search
        # The variance falls again where later rows undo what earlier ones favoured, but lost lineages stay lost.
        doubted = {job} if search.outcome(job).found.diagnostics.variance.max() > SOUND.variance else set()
        if not self.problem.likelihood_only and (doubted or search.noise(laws).moments.max() > SOUND.moments):
            doubted.add(laws)
        for each in (doubted := doubted - set(search.confirmed)):
            search.confirm(each)
        return job if doubted else None

    def _substeps(self, job: Job, count: int) -> int:
        """For the noise of so many particles.

        Steps three times as long may be too long for their error to be the square of their length, and then can hide
        the bias. That matters only when the noise is very small.
        """
        noise = np.sqrt(max(self.search.outcome(job).found.diagnostics.variance[-1] * job.size, 0.25) / count)
        return max(job.substeps, self.stepped * RATIO * min(int(np.ceil(np.sqrt(SLIGHT / noise))), 4))

    def _coarse(self, job: Job) -> Job | None:
        size = self.least if 16 * self.least >= job.size else rounded_count(job.size / 11)
        return Job(size, job.substeps // RATIO) if self.stepped else None

    def _noise(self, job: Job) -> float:
        moments = self.search.noise(job._replace(smoothed=self.problem.smoothed)).moments.max()
        return float(max(np.sqrt(self.search.noise(job).variance), 0 if self.problem.likelihood_only else moments))

    def _needed(self, job: Job) -> float:
        return job.size * (self._noise(job) / (AIM * self.problem.tol)) ** 2

    def _most(self, job: Job) -> int:
        return self.options.particles or self.search.affordable(job)

    def _row(self, step: int) -> int:
        return int(self.search.rows.is_row[:step].sum())

    @property
    def _instead(self) -> str:
        return "the grid" if self.problem.fk.dim <= 3 else "enkf, which is approximate but bears many states"
