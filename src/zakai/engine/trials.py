"""Runs of the particle filter on one problem, what they cost, and how they combine into an answer and its error.

A run estimates its own error, which is sound while that is small. A large one comes from a few lineages, and a run that
lacks them is too low and has no sign of it. So a large error is measured again, from the spread of independent copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zakai.engine import lookahead
from zakai.engine.cores import side_by_side
from zakai.engine.paths import resolved, sampler_for
from zakai.engine.plan import Estimate, Plan, Problem
from zakai.engine.reversal import MEMORY
from zakai.engine.sweep import Run, take
from zakai.engine.traits import Laws
from zakai.methods import defensive
from zakai.methods.method import Report
from zakai.methods.particles import Particles
from zakai.methods.sampler import Sampler
from zakai.methods.swarm import Swarm
from zakai.model.table import Rows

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


class Job(NamedTuple):
    """One run."""

    size: int
    substeps: int
    smoothed: bool = False
    copy: int = 0


class Noise(NamedTuple):
    """Of a run."""

    variance: Any = 0.0  # of the log-likelihood
    moments: Any = 0.0  # (rows,) the largest standard error of a mean or an sd, in sds

    def at_least(self, other: "Noise", xp: Any = np) -> "Noise":
        return Noise(*map(xp.maximum, self, other))


SOUND = Noise(0.1, 0.125)
"""The most that is taken on a run's own word. Its 32 tribes cannot show a moment's error much above 32^(-1/2)."""


class Outcome(NamedTuple):
    """A run and what it found. If it takes a step again, `first` and `found` hold only the first time."""

    run: Run
    report: Report
    first: np.ndarray
    found: Report

    @property
    def failed(self) -> np.ndarray:
        return collapsed(self.found.extra, self.run.method)


@dataclass(frozen=True)
class Sampled(Plan):
    """The first run gives the moments, and the one that `value` picks the log-likelihood. A check is a bias.

    `steps` are each run's steps that stand for the table's rows, and `least` is the noise that copies showed.
    """

    steps: tuple[np.ndarray, ...] = ()
    least: Noise = Noise()

    def combine(self, reports: Sequence[Report], xp: Any = np) -> Estimate:
        rows, main = [take(*pair) for pair in zip(reports, self.steps, strict=True)], list(self.value).index(1)
        laws, (loglik, mean, sd, _, signs) = rows[0], rows[main]
        variance, moments = Noise(reports[main].extra.variance[-1], laws.extra.error).at_least(self.least, xp)
        lost, bias = reports[main].doubt.sum() + self.overlooked, self.bias(reports)
        for check in self.checks:
            shift = (self.wrap or np.positive)(mean - rows[-1].mean)
            change = xp.maximum(abs(shift), abs(sd - rows[-1].sd)) / xp.where(sd > 0, sd, np.inf)
            moments = xp.hypot(moments, check[main] * xp.nan_to_num(change).max(1))
        # The log of an unbiased estimate is too low by half its variance.
        error = xp.sqrt(variance + variance**2 / 4 + bias**2) + lost
        void = collapsed(reports[main].extra, self.runs[main].method).any()
        blame = xp.diff(signs.variance, prepend=0)
        return Estimate(loglik, laws.mean, laws.sd, xp.where(void, np.inf, error), moments, blame)

    def across(self, found: Sequence[Estimate], xp: Any = np) -> Estimate:
        """The first plan answers. The bias that the checks show adds to its noise as an independent error."""
        moved = super().across([part._replace(moment_error=0) for part in found], xp)
        errors = xp.hypot(found[0].loglik_error, self.bias(found)), xp.hypot(found[0].moment_error, moved.moment_error)
        return found[0]._replace(loglik_error=errors[0], moment_error=errors[1])

    def bias(self, reports: Sequence[Report | Estimate]) -> Any:
        return sum(abs(sum(w * r.loglik.sum() for w, r in zip(c, reports, strict=True) if w)) for c in self.checks)


def collapsed(signs: Any, method: Any) -> Any:
    """The steps at which so few particles hold the weight that the error cannot be estimated."""
    return (signs.effective < np.clip(method.count / 50, min(3, 0.6 * method.count), 40)) | (signs.steps < 0)


@dataclass
class Search:
    """Runs on one problem, each made once."""

    problem: Problem
    guided: bool = False
    detours: dict[int, lookahead.Detour] = field(default_factory=dict)
    sharp: bool = False  # most readings are
    costs: list[float] = field(default_factory=list)  # of every run so far
    confirmed: dict[Job, Noise] = field(default_factory=dict)
    _done: dict[Job, Outcome] = field(default_factory=dict)

    @cached_property
    def sampler(self) -> Sampler:
        return sampler_for(self.problem)

    @cached_property
    def rows(self) -> Rows:
        return resolved(self.sampler, self.problem.params, self.problem.table.rows)

    @cached_property
    def swarm(self) -> Swarm:
        return Swarm(self.sampler, self.problem.params, self.rows)

    def outcome(self, job: Job) -> Outcome:
        if job not in self._done:
            problem, rows = self.problem, self.rows
            if self.guided:
                cued = lookahead.tilted if job.smoothed else lookahead.replayed
                rows = cued(rows, self.detours, problem.system.dim)
            priors, steps, _ = Laws.of(problem.system, problem.params)
            defended = problem.options.proposal != "bootstrap" and defensive.has_rare_values(priors + steps)
            method = Particles(
                system=problem.system,
                sampler=self.sampler,
                count=job.size,
                guided=self.guided,
                defended=defended,
                discrete=defensive.discrete_states(priors, steps) if defended else (),
                hard=HARD[self.sharp or self.swarm.alike],
                # Runs that are compared must be independent.
                seed=np.random.SeedSequence([problem.options.seed, *job[:2]]).generate_state(job.copy + 1)[-1],
                substeps=job.substeps,
                resample=float(problem.options.resample),
                enough=16 / problem.tol**2,
            )
            longest = 64 if 64 * 8 * job.size * (problem.system.dim + 2) <= MEMORY else 8
            run = replace(problem.run(method, rows, longest), smoothed=job.smoothed)
            report = run.reports(problem.params)
            first = np.flatnonzero(rows.pivot.reported) if self.guided else np.arange(len(rows.t))
            self._done[job] = Outcome(run, report, first, take(report, first))
            self.costs.append(job.size * self._cost(job))
        return self._done[job]

    def noise(self, job: Job) -> Noise:
        signs = self.outcome(job).found.extra
        return Noise(signs.variance[-1], signs.error[self.rows.real]).at_least(self.confirmed.get(job, Noise()))

    def confirm(self, job: Job) -> None:
        """Measure a run's noise from copies. Unless they are cheap they are smaller, and so cost as much in all."""
        cheap = COPIES * job.size * self._cost(job) < WORK / 20
        size = job.size if cheap else min(job.size, rung(job.size / COPIES))
        copies = side_by_side(lambda k: self.outcome(job._replace(size=size, copy=k + 1)).found, range(COPIES))
        loglik, mean, sd = (np.array([copy[i][self.rows.real] for copy in copies]) for i in range(3))
        # The spread of so few is rough. Their own estimates steady it, and owe nothing to the luck of the run itself.
        variance = (loglik.sum(1).var(ddof=1) + np.mean([copy.extra.variance[-1] for copy in copies])) / 2
        spread = np.maximum(*(a.var(0, ddof=1) for a in (np.asarray(self.problem.region.wrap(mean - mean[0])), sd)))
        moments = np.nan_to_num(spread / (sd**2).mean(0), posinf=0).max(1)
        self.confirmed[job] = Noise(variance * size / job.size, np.sqrt(moments * size / job.size))

    def affordable(self, job: Job) -> int:
        """How many particles the next run may have, if it is like this one."""
        problem = self.problem
        left = WORK * (6 if problem.insist else 1) * max(len(problem.table) / 2000, 1) - sum(self.costs)
        return rung(min(left / 2 / self._cost(job), ENTRIES / problem.system.dim / (4 if self.guided else 1)))

    def _cost(self, job: Job) -> float:
        signs, problem, dim = self._done[job].report.extra, self.problem, self.problem.system.dim
        plain = self.sampler.stepless or problem.structure.constant_noise and not problem.region.bounded.any()
        blind, steered = (abs(signs.steps) * (1 if plain else dear) + 2 for dear in (2 + dim, 16))
        guide = self.guided * (signs.kept < 0.5) * (3 if self.swarm.alike else 20) * min((dim + 2) / 3, 4)
        return float((blind + guide * steered).sum() * dim)

    def plan(self, fine: Job, coarse: Job | None) -> tuple[Sampled, list[Report]]:
        smoother = fine._replace(smoothed=self.problem.smoothed)
        jobs = [*dict.fromkeys([smoother, fine]), *([coarse] if coarse else [])]
        runs, reports, firsts, _ = zip(*map(self.outcome, jobs), strict=True)
        steps = tuple(first[self.rows.real] for first in firsts)
        order = 1 if self.sampler.euler or self.problem.region.bounded.any() else 2
        value = [float(job == fine) for job in jobs]
        checks = [[((job == fine) - (job == coarse)) / (RATIO**order - 1) for job in jobs]] if coarse else []
        picked, wrap = np.searchsorted(runs[0].real, steps[0]), self.problem.region.wrap
        least = Noise(self.confirmed.get(fine, Noise()).variance, self.confirmed.get(smoother, Noise()).moments)
        return Sampled("particle", runs, value, checks, wrap, picked, steps=steps, least=least), list(reports)

    def help(self, job: Job) -> bool:
        """Guide the particles, or look ahead to outliers, if this run shows that to be worth it."""
        outcome = self.outcome(job)
        found, signs, failed = outcome.found, outcome.found.extra, outcome.failed
        if self.problem.options.proposal == "bootstrap":
            return False
        if not self.guided:
            costs = 1 / np.maximum(signs.kept, 1e-9) - 1
            self.sharp = bool(2 * (signs.kept < HARD[True]).sum() > (~np.isnan(self.rows.y)).any(1).sum())
            dear = costs[signs.kept < HARD[self.sharp]].sum() > costs.sum() / 2
            self.guided = bool(failed.any() or dear and signs.variance[-1] * job.size / self.problem.tol**2 > 2**17)
        else:
            steps = [step for step in np.flatnonzero(failed | (signs.kept < 0.01)).tolist() if step not in self.detours]
            args = self.sampler, self.problem.params, self.rows
            if len(steps) + len(self.detours) > 16 + len(self.rows.t) // 8:
                return False
            new = {step: way for step in steps if (way := lookahead.detour(*args, step, found.mean, found.sd))}
            if not new:
                return False
            self.detours |= new
        if self.guided:
            self._done, self.confirmed = {}, {}
        return self.guided


def rung(count: float) -> int:
    """Sizes come from a short ladder, so that programs are reused."""
    return 256 * int(2 ** (np.ceil(2 * np.log2(np.clip(count, PILOT, 1e15) / 256)) / 2))
