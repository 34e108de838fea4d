"""Runs of the particle filter on one problem: their proposal, their noise and what they cost.

A run estimates its own error, which is sound while that is small. A large one comes from a few lineages, and a run that
lacks them is too low and has no sign of it. So a large error is measured again, from independent replicates.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from zakai.core.checkpointing import MEMORY
from zakai.core.error import Noise
from zakai.core.kernel import StepInfo
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.substeps import WHOLE, Substeps
from zakai.core.threads import thread_map
from zakai.model.table import Steps
from zakai.numerics.chunking import chunk_length
from zakai.numerics.trees import take
from zakai.solvers.particle import defensive, lookahead
from zakai.solvers.particle.kernel import ParticleFilter
from zakai.solvers.particle.options import ParticleOptions
from zakai.solvers.particle.plan import MonteCarloPlan
from zakai.solvers.particle.state import Diagnostics
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator, Scheme

PILOT = 2048
"""The fewest particles that are chosen. Fewer would save little beside compiling, and estimate their variance badly."""

AIM = 0.75
"""The share of tol that the noise of a run is meant to take, which leaves room for the bias of its steps."""

RATIO = 3
"""A check's steps are so many times as long."""

WORK = 5e9
"""Plain steps of one state of one particle, in all runs: a minute. Six times that with a tol; more past 2000 rows."""

ENTRIES = 2**23
"""The most particles × states that are chosen, for the sake of memory. A guided filter has a quarter of that."""

LONGEST_CHUNK = 64
"""In steps. Each takes so long that longer chunks would save nothing."""

GUIDE_SOON, GUIDE_LATE = 0.15, 0.02
"""A row that keeps a smaller share of the effective sample size is guided: soon if the particles share a proposal,
which is cheap, or if most rows need one."""

WORTH_GUIDING = 2**17
"""Up to so many bootstrap particles cost less than compiling a guided filter."""

OUTLIER = 0.01
"""A guided row that keeps less of the effective sample size needs the rows before it to look ahead."""

REPLICATES = 8
"""Enough to know a standard error to a quarter."""


class Job(NamedTuple):
    """One run."""

    size: int  # particles
    substeps: int
    smoothed: bool = False
    replicate: int = 0


class Outcome(NamedTuple):
    """A run and what it found. A guided run may take a step more than once."""

    job: Job
    run: Run
    info: StepInfo  # of all its steps
    first: np.ndarray  # where it first takes each of `Search.steps`
    reported: StepInfo  # of those

    @property
    def diagnostics(self) -> Diagnostics:
        return self.reported.diagnostics

    @property
    def collapsed(self) -> np.ndarray:
        """`ParticleFilter.collapsed`, at each reported step."""
        assert isinstance(self.run.kernel, ParticleFilter)
        return self.run.kernel.collapsed(self.diagnostics)


@dataclass
class Search:
    """Runs on one problem, each made once."""

    problem: Problem
    options: ParticleOptions
    guided: bool = False
    windows: dict[int, lookahead.Window] = field(default_factory=dict)  # by the step of their outlier
    sharp: bool = False  # most observations are far narrower than the predicted law
    costs: list[float] = field(default_factory=list)  # of every run so far, in the units of WORK
    replicated: dict[Job, Noise] = field(default_factory=dict)
    _done: dict[Job, Outcome] = field(default_factory=dict)

    @cached_property
    def simulator(self) -> PathSimulator:
        return PathSimulator(self.problem.fk, Scheme(self.options.scheme, self.options.substeps))

    @cached_property
    def steps(self) -> Steps:
        """The table's rows, and any steps that the simulator needs between them."""
        return self.simulator.with_smooth_steps(self.problem.table.rows)

    @cached_property
    def shares_proposal(self) -> bool:
        return ParticlePropagator(self.simulator, self.steps).shares_proposal

    def outcome(self, job: Job) -> Outcome:
        """Of the job's run, which is made now if it has not been."""
        if job not in self._done:
            run = self._run(job)
            info = run.infos(self.problem.params)
            first = np.flatnonzero(run.rows.solver_data.reported) if self.guided else np.arange(len(run.rows.t))
            self._done[job] = Outcome(job, run, info, first, take(info, first))
            self.costs.append(job.size * self.cost(job))
        return self._done[job]

    def noise(self, job: Job) -> Noise:
        """The larger of the run's own estimate and what any replicates showed."""
        diagnostics = self.outcome(job).diagnostics
        own = Noise(diagnostics.variance[-1], diagnostics.moment_error[self.steps.is_row])
        return own.at_least(self.replicated.get(job, Noise()))

    def replicate(self, job: Job) -> None:
        """Measure a run's noise from replicates. Unless they are cheap they are smaller, and so cost as much in all."""
        cheap = REPLICATES * job.size * self.cost(job) < WORK / 20
        size = job.size if cheap else min(job.size, rounded_count(job.size / REPLICATES))
        infos = thread_map(lambda k: self.outcome(job._replace(size=size, replicate=k + 1)).reported, range(REPLICATES))
        is_row = self.steps.is_row
        totals = np.array([info.loglik[is_row].sum() for info in infos])
        mean = np.array([info.mean[is_row] for info in infos])
        sd = np.array([info.sd[is_row] for info in infos])
        # The spread of so few is rough. Their own estimates steady it, and owe nothing to the luck of the run itself.
        variance = (totals.var(ddof=1) + np.mean([info.diagnostics.variance[-1] for info in infos])) / 2
        offsets = np.asarray(self.problem.fk.space.wrap(mean - mean[0]))
        spread = np.maximum(offsets.var(0, ddof=1), sd.var(0, ddof=1))
        moments = np.nan_to_num(spread / (sd**2).mean(0), posinf=0).max(1)
        self.replicated[job] = Noise(variance * size / job.size, np.sqrt(moments * size / job.size))

    def affordable(self, job: Job) -> int:
        """How many particles the next run may have, if it is like this one."""
        problem = self.problem
        left = budget(problem) - sum(self.costs)
        in_time = left / 2 / self.cost(job)
        in_memory = ENTRIES / problem.fk.dim / (4 if self.guided else 1)
        return rounded_count(min(in_time, in_memory))

    def plan(self, fine: Job, coarse: Job | None) -> tuple[MonteCarloPlan, list[StepInfo]]:
        """The plan that answers by one job and checks its steps by another, and its runs' infos."""
        space = self.problem.fk.space
        for_laws = fine._replace(smoothed=self.problem.smoothed)
        jobs = [job for job in dict.fromkeys([for_laws, fine, coarse]) if job is not None]
        outcomes = [self.outcome(job) for job in jobs]
        runs = tuple(outcome.run for outcome in outcomes)
        steps = tuple(outcome.first[self.steps.is_row] for outcome in outcomes)

        order = 1 if self.simulator.euler or space.bounded.any() else 2
        richardson = {fine: 1 / (RATIO**order - 1), coarse: -1 / (RATIO**order - 1)}
        plan = MonteCarloPlan(
            runs,
            value=[float(job == fine) for job in jobs],
            checks=[[richardson.get(job, 0.0) for job in jobs]] if coarse else [],
            wrap=space.wrap,
            rows=np.searchsorted(runs[0].row_steps, steps[0]),
            steps=steps,
            replicated=Noise(
                self.replicated.get(fine, Noise()).variance, self.replicated.get(for_laws, Noise()).moments
            ),
        )
        return plan, [outcome.info for outcome in outcomes]

    def improve_proposal(self, job: Job) -> bool:
        """Guide the particles, or look ahead to outliers, if this run shows that to be worth it. True if it did."""
        if self.options.bootstrap:
            return False
        outcome = self.outcome(job)
        improved = self._look_ahead(outcome) if self.guided else self._start_guiding(outcome)
        if improved:
            self._done, self.replicated = {}, {}
        return improved

    def _start_guiding(self, outcome: Outcome) -> bool:
        ratio = outcome.diagnostics.ess_ratio
        self.sharp = bool(2 * (ratio < GUIDE_SOON).sum() > self.steps.observed.sum())
        variances = 1 / np.maximum(ratio, 1e-9) - 1  # that each row adds, times the particles
        would_halve = variances[ratio < (GUIDE_SOON if self.sharp else GUIDE_LATE)].sum() > variances.sum() / 2
        needed = outcome.diagnostics.variance[-1] * outcome.job.size / self.problem.tol**2
        self.guided = bool(outcome.collapsed.any() or (would_halve and needed > WORTH_GUIDING))
        return self.guided

    def _look_ahead(self, outcome: Outcome) -> bool:
        outliers = np.flatnonzero(outcome.collapsed | (outcome.diagnostics.ess_ratio < OUTLIER)).tolist()
        outliers = [step for step in outliers if step not in self.windows]
        if len(outliers) + len(self.windows) > 16 + len(self.steps.t) // 8:  # too many to be outliers
            return False
        mean, sd = outcome.reported.mean, outcome.reported.sd
        windows = {step: lookahead.window_before(self.simulator, self.steps, step, mean, sd) for step in outliers}
        new = {step: window for step, window in windows.items() if window}
        self.windows |= new
        return bool(new)

    def _run(self, job: Job) -> Run:
        dim = self.problem.fk.dim
        steps, substeps = self.steps, WHOLE
        if self.guided:
            schedule = lookahead.twisted if job.smoothed else lookahead.replayed
            steps = schedule(steps, self.windows, dim)
            substeps = Substeps(cut=partial(lookahead.untwisted, dim=dim))
        snapshot_bytes = 8 * job.size * (dim + 2)
        longest = chunk_length(min(MEMORY / snapshot_bytes, LONGEST_CHUNK))
        return replace(self.problem.run(self._kernel(job), steps, longest, substeps), smoothed=job.smoothed)

    def _kernel(self, job: Job) -> ParticleFilter:
        laws = self.problem.fk.law_shapes
        defended = not self.options.bootstrap and defensive.has_rare_values(laws.priors + laws.steps)
        # Runs that are compared must be independent.
        seeds = np.random.SeedSequence([self.options.seed, job.size, job.substeps])
        return ParticleFilter(
            fk=self.problem.fk,
            scheme=self.simulator.scheme,
            count=job.size,
            guided=self.guided,
            defended=defended,
            discrete=defensive.discrete_states(laws.priors, laws.steps) if defended else (),
            guide_below=GUIDE_SOON if self.sharp or self.shares_proposal else GUIDE_LATE,
            seed=seeds.generate_state(job.replicate + 1)[-1],
            substeps=job.substeps,
            resample=float(self.options.resample),
            enough_lineages=16 / self.problem.tol**2,  # for an error of a quarter of tol
        )

    def cost(self, job: Job) -> float:
        """Of one particle of a run that has been made. The factors are rough timings, in plain steps."""
        fk, diagnostics = self.problem.fk, self._done[job].info.diagnostics
        plain = self.simulator.stepless or (fk.structure.constant_noise and not fk.space.bounded.any())
        steps = abs(diagnostics.steps)
        cost = steps * (1 if plain else 2 + fk.dim) + 2
        if self.guided:
            proposal = (3 if self.shares_proposal else 20) * min((fk.dim + 2) / 3, 4)
            guided = proposal * (steps * (1 if plain else 16) + 2)
            cost = cost + np.where(diagnostics.ess_ratio < 0.5, guided, 0)
        return float(cost.sum() * fk.dim)


def budget(problem: Problem) -> float:
    """For all runs, in the units of `WORK`."""
    return WORK * (6 if problem.strict else 1) * max(len(problem.table) / 2000, 1)


def rounded_count(count: float) -> int:
    """The next of a few numbers of particles, about √2 apart, so that programs are reused."""
    return 256 * int(2 ** (np.ceil(2 * np.log2(np.clip(count, PILOT, 1e15) / 256)) / 2))
