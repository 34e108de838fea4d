"""Runs of the particle filter on one problem, what they cost, and how they combine into an answer and its error.

A run estimates its own error, which is sound while that is small. A large one comes from a few lineages, and a run that
lacks them is too low and has no sign of it. So a large error is measured again, from the spread of independent copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from zakai.core.checkpointing import MEMORY
from zakai.core.error import SOUND, Estimate, Noise, Trust
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.substeps import WHOLE, Substeps
from zakai.core.threads import thread_map
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.trees import take
from zakai.solvers.particle import defensive, lookahead
from zakai.solvers.particle.kernel import ParticleFilter
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator, Scheme

PILOT = 2048
"""The fewest particles that are chosen."""

RATIO = 3
"""A check's steps are so many times as long."""

WORK = 5e9
"""Plain steps of one state of one particle, in all runs: a minute. Six times that with a tol; more past 2000 rows."""

HARD = {True: 0.15, False: 0.02}
"""A row that keeps less of the effective number is guided: sooner if particles share a guide, or most rows need one."""

ENTRIES = 2**23
"""The most particles × states."""

COPIES = 8

GROWTH = 1.5
"""A variance that copies have confirmed may grow by this factor before they are needed again."""


class Job(NamedTuple):
    """One run."""

    size: int
    substeps: int
    smoothed: bool = False
    copy: int = 0


class Outcome(NamedTuple):
    """A run and what it found. If it takes a step again, `first` and `found` hold only the first time."""

    run: Run
    info: StepInfo
    first: np.ndarray
    found: StepInfo

    @property
    def failed(self) -> np.ndarray:
        return self.run.kernel.collapsed(self.found.diagnostics)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class MonteCarloPlan(Plan):
    """The first run gives the moments, and the one that `value` picks the log-likelihood. A check is a bias.

    `steps` are each run's steps that stand for the table's rows, and `least` is the noise that copies showed.
    """

    steps: tuple[np.ndarray, ...] = ()
    least: Noise = Noise()
    reused: Trust | None = None  # if it is evaluated at other parameter values

    @property
    def row_steps(self) -> Sequence[np.ndarray]:
        return self.steps

    def trust(self, params: Values) -> Trust:
        """For the run that gives the log-likelihood: its own word is scaled by what the copies showed."""
        if not self.least.variance:
            return Trust(SOUND)
        main = list(self.value).index(1)
        found = self.runs[main].infos(params).diagnostics
        own = Noise(found.variance[-1], found.error[self.steps[main]].max())
        least = Noise(self.least.variance, np.max(self.least.moments))
        factor = Noise(*(float(max(b / max(a, b / 100), 1)) if b else 1.0 for a, b in zip(own, least, strict=True)))
        most = Noise(GROWTH * found.variance.max(), GROWTH**0.5 * own.moments).at_least(SOUND)
        return Trust(Noise(*map(float, most)), factor)

    def for_reuse(self, params: Values) -> Self:
        return replace(self, reused=self.trust(params))

    def combine(self, infos: Sequence[StepInfo], xp: Any = np) -> Estimate:
        rows, main = [take(*pair) for pair in zip(infos, self.steps, strict=True)], list(self.value).index(1)
        laws, (loglik, mean, sd, _, diagnostics) = rows[0], rows[main]
        variance, moments = Noise(
            infos[main].diagnostics.variance[-1] * (self.reused.factor.variance if self.reused else 1),
            laws.diagnostics.error,
        ).at_least(self.least, xp)
        lost, bias = infos[main].error_floor.sum() + self.overlooked, self.bias(infos)
        for check in self.checks:
            shift = (self.wrap or np.positive)(mean - rows[-1].mean)
            change = xp.maximum(abs(shift), abs(sd - rows[-1].sd)) / xp.where(sd > 0, sd, np.inf)
            moments = xp.hypot(moments, check[main] * xp.nan_to_num(change).max(1))
        # The log of an unbiased estimate is too low by half its variance.
        error = xp.sqrt(variance + variance**2 / 4 + bias**2) + lost
        void = self.runs[main].kernel.collapsed(infos[main].diagnostics).any()  # type: ignore[attr-defined]
        if self.reused:
            void |= infos[main].diagnostics.variance.max() > self.reused.most.variance
        local_error = xp.diff(diagnostics.variance, prepend=0)
        return Estimate(loglik, laws.mean, laws.sd, xp.where(void, np.inf, error), moments, local_error)

    def across(self, found: Sequence[Estimate], xp: Any = np) -> Estimate:
        """The first plan answers. The bias that the checks show adds to its noise as an independent error."""
        moved = super().across([part._replace(moment_error=0) for part in found], xp)
        errors = xp.hypot(found[0].loglik_error, self.bias(found)), xp.hypot(found[0].moment_error, moved.moment_error)
        return found[0]._replace(loglik_error=errors[0], moment_error=errors[1])

    def bias(self, infos: Sequence[StepInfo | Estimate]) -> Any:
        return sum(abs(sum(w * r.loglik.sum() for w, r in zip(c, infos, strict=True) if w)) for c in self.checks)


@dataclass
class Search:
    """Runs on one problem, each made once."""

    problem: Problem
    solver: Any  # the `Particle`
    guided: bool = False
    detours: dict[int, lookahead.Detour] = field(default_factory=dict)
    sharp: bool = False  # most readings are
    costs: list[float] = field(default_factory=list)  # of every run so far
    confirmed: dict[Job, Noise] = field(default_factory=dict)
    _done: dict[Job, Outcome] = field(default_factory=dict)

    @cached_property
    def simulator(self) -> PathSimulator:
        return PathSimulator(self.problem.fk, Scheme(self.solver.scheme, self.solver.substeps))

    @cached_property
    def rows(self) -> Steps:
        return self.simulator.with_smooth_steps(self.problem.table.rows)

    @cached_property
    def propagator(self) -> ParticlePropagator:
        return ParticlePropagator(self.simulator, self.rows)

    def outcome(self, job: Job) -> Outcome:
        if job not in self._done:
            problem, rows = self.problem, self.rows
            if self.guided:
                cued = lookahead.tilted if job.smoothed else lookahead.replayed
                rows = cued(rows, self.detours, problem.fk.dim)
            priors, steps, _ = problem.fk.law_shapes
            defended = self.solver.proposal != "bootstrap" and defensive.has_rare_values(priors + steps)
            kernel = ParticleFilter(
                fk=problem.fk,
                scheme=self.simulator.scheme,
                count=job.size,
                guided=self.guided,
                defended=defended,
                discrete=defensive.discrete_states(priors, steps) if defended else (),
                hard=HARD[self.sharp or self.propagator.alike],
                # Runs that are compared must be independent.
                seed=np.random.SeedSequence([self.solver.seed, *job[:2]]).generate_state(job.copy + 1)[-1],
                substeps=job.substeps,
                resample=float(self.solver.resample),
                enough=16 / problem.tol**2,
            )
            longest = 64 if 64 * 8 * job.size * (problem.fk.dim + 2) <= MEMORY else 8
            run = replace(
                problem.run(
                    kernel,
                    rows,
                    longest,
                    Substeps(cut=partial(lookahead.untwisted, dim=problem.fk.dim)) if self.guided else WHOLE,
                ),
                smoothed=job.smoothed,
            )
            info = run.infos(problem.params)
            first = np.flatnonzero(rows.solver_data.reported) if self.guided else np.arange(len(rows.t))
            self._done[job] = Outcome(run, info, first, take(info, first))
            self.costs.append(job.size * self._cost(job))
        return self._done[job]

    def noise(self, job: Job) -> Noise:
        diagnostics = self.outcome(job).found.diagnostics
        return Noise(diagnostics.variance[-1], diagnostics.error[self.rows.is_row]).at_least(
            self.confirmed.get(job, Noise())
        )

    def confirm(self, job: Job) -> None:
        """Measure a run's noise from copies. Unless they are cheap they are smaller, and so cost as much in all."""
        cheap = COPIES * job.size * self._cost(job) < WORK / 20
        size = job.size if cheap else min(job.size, rounded_count(job.size / COPIES))
        copies = thread_map(lambda k: self.outcome(job._replace(size=size, copy=k + 1)).found, range(COPIES))
        loglik, mean, sd = (np.array([copy[i][self.rows.is_row] for copy in copies]) for i in range(3))
        # The spread of so few is rough. Their own estimates steady it, and owe nothing to the luck of the run itself.
        variance = (loglik.sum(1).var(ddof=1) + np.mean([copy.diagnostics.variance[-1] for copy in copies])) / 2
        spread = np.maximum(*(a.var(0, ddof=1) for a in (np.asarray(self.problem.fk.space.wrap(mean - mean[0])), sd)))
        moments = np.nan_to_num(spread / (sd**2).mean(0), posinf=0).max(1)
        self.confirmed[job] = Noise(variance * size / job.size, np.sqrt(moments * size / job.size))

    def affordable(self, job: Job) -> int:
        """How many particles the next run may have, if it is like this one."""
        problem = self.problem
        left = WORK * (6 if problem.strict else 1) * max(len(problem.table) / 2000, 1) - sum(self.costs)
        return rounded_count(min(left / 2 / self._cost(job), ENTRIES / problem.fk.dim / (4 if self.guided else 1)))

    def _cost(self, job: Job) -> float:
        diagnostics, problem, dim = self._done[job].info.diagnostics, self.problem, self.problem.fk.dim
        plain = self.simulator.stepless or problem.fk.structure.constant_noise and not problem.fk.space.bounded.any()
        blind, steered = (abs(diagnostics.steps) * (1 if plain else dear) + 2 for dear in (2 + dim, 16))
        guide = self.guided * (diagnostics.kept < 0.5) * (3 if self.propagator.alike else 20) * min((dim + 2) / 3, 4)
        return float((blind + guide * steered).sum() * dim)

    def plan(self, fine: Job, coarse: Job | None) -> tuple[MonteCarloPlan, list[StepInfo]]:
        smoother = fine._replace(smoothed=self.problem.smoothed)
        jobs = [*dict.fromkeys([smoother, fine]), *([coarse] if coarse else [])]
        runs, infos, firsts, _ = zip(*map(self.outcome, jobs), strict=True)
        steps = tuple(first[self.rows.is_row] for first in firsts)
        order = 1 if self.simulator.euler or self.problem.fk.space.bounded.any() else 2
        value = [float(job == fine) for job in jobs]
        checks = [[((job == fine) - (job == coarse)) / (RATIO**order - 1) for job in jobs]] if coarse else []
        picked, wrap = np.searchsorted(runs[0].row_steps, steps[0]), self.problem.fk.space.wrap
        least = Noise(self.confirmed.get(fine, Noise()).variance, self.confirmed.get(smoother, Noise()).moments)
        return MonteCarloPlan(runs, value, checks, wrap, picked, steps=steps, least=least), list(infos)

    def help(self, job: Job) -> bool:
        """Guide the particles, or look ahead to outliers, if this run shows that to be worth it."""
        outcome = self.outcome(job)
        found, diagnostics, failed = outcome.found, outcome.found.diagnostics, outcome.failed
        if self.solver.proposal == "bootstrap":
            return False
        if not self.guided:
            costs = 1 / np.maximum(diagnostics.kept, 1e-9) - 1
            self.sharp = bool(2 * (diagnostics.kept < HARD[True]).sum() > (~np.isnan(self.rows.y)).any(1).sum())
            dear = costs[diagnostics.kept < HARD[self.sharp]].sum() > costs.sum() / 2
            self.guided = bool(
                failed.any() or dear and diagnostics.variance[-1] * job.size / self.problem.tol**2 > 2**17
            )
        else:
            steps = [
                step for step in np.flatnonzero(failed | (diagnostics.kept < 0.01)).tolist() if step not in self.detours
            ]
            args = self.simulator, self.rows
            if len(steps) + len(self.detours) > 16 + len(self.rows.t) // 8:
                return False
            new = {step: way for step in steps if (way := lookahead.detour(*args, step, found.mean, found.sd))}
            if not new:
                return False
            self.detours |= new
        if self.guided:
            self._done, self.confirmed = {}, {}
        return self.guided


def rounded_count(count: float) -> int:
    """Sizes come from a short ladder, so that programs are reused."""
    return 256 * int(2 ** (np.ceil(2 * np.log2(np.clip(count, PILOT, 1e15) / 256)) / 2))
