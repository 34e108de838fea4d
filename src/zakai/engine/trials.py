"""Runs of the particle filter on one problem, what they cost, and how they combine into an answer and its error."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zakai.engine import lookahead
from zakai.engine.paths import resolved, sampler_for
from zakai.engine.plan import Estimate, Plan, Problem
from zakai.engine.reversal import MEMORY
from zakai.engine.sweep import Run, take
from zakai.methods.method import Report
from zakai.methods.particles import HARD, Particles
from zakai.methods.sampler import Sampler
from zakai.methods.swarm import Swarm
from zakai.model.table import Rows

PILOT = 2048
"""The fewest particles that are chosen."""

RATIO = 3
"""A check's steps are so many times as long."""

WORK = 5e9
"""Plain steps of one state of one particle, in all runs: a minute. Six times that with a tol; more past 2000 rows."""

ENTRIES = 2**23
"""The most particles × states."""


class Job(NamedTuple):
    """One run."""

    size: int
    substeps: int
    smoothed: bool = False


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

    `steps` are each run's steps that stand for the table's rows.
    """

    steps: tuple[np.ndarray, ...] = ()

    def combine(self, reports: Sequence[Report], xp: Any = np) -> Estimate:
        rows, main = [take(*pair) for pair in zip(reports, self.steps, strict=True)], list(self.value).index(1)
        laws, (loglik, mean, sd, _, signs) = rows[0], rows[main]
        variance, lost, moments = reports[main].extra.variance[-1], reports[main].doubt.sum(), laws.extra.error
        bias = self.bias(reports)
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
    spent: float = 0.0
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
            method = Particles(
                system=problem.system,
                sampler=self.sampler,
                count=job.size,
                guided=self.guided,
                # Runs that are compared must be independent.
                seed=np.random.SeedSequence([problem.options.seed, *job[:2]]).generate_state(1)[0],
                substeps=job.substeps,
                resample=float(problem.options.resample),
                enough=16 / problem.tol**2,
            )
            longest = 64 if 64 * 8 * job.size * (problem.system.dim + 2) <= MEMORY else 8
            run = Run(method, rows, longest, job.smoothed, problem.origin)
            report = run.reports(problem.params)
            first = np.flatnonzero(rows.pivot.reported) if self.guided else np.arange(len(rows.t))
            self._done[job] = Outcome(run, report, first, take(report, first))
            self.spent += job.size * self._cost(job)
        return self._done[job]

    def affordable(self, job: Job) -> int:
        """How many particles the next run may have, if it is like this one."""
        problem = self.problem
        left = WORK * (6 if problem.insist else 1) * max(len(problem.table) / 2000, 1) - self.spent
        return rung(min(left / 2 / self._cost(job), ENTRIES / problem.system.dim / (4 if self.guided else 1)))

    def _cost(self, job: Job) -> float:
        signs, problem, dim = self._done[job].report.extra, self.problem, self.problem.system.dim
        plain = self.swarm.exact or problem.structure.constant_noise and not problem.region.bounded.any()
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
        return Sampled("particle", runs, value, checks, wrap, picked, steps=steps), list(reports)

    def help(self, job: Job) -> bool:
        """Guide the particles, or look ahead to outliers, if this run shows that to be worth it."""
        outcome = self.outcome(job)
        found, signs, failed = outcome.found, outcome.found.extra, outcome.failed
        if self.problem.options.proposal == "bootstrap":
            return False
        if not self.guided:
            costs = 1 / np.maximum(signs.kept, 1e-9) - 1
            dear = costs[signs.kept < min(HARD.values())].sum() > costs.sum() / 2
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
            self._done.clear()
        return self.guided


def rung(count: float) -> int:
    """Sizes come from a short ladder, so that programs are reused."""
    return 256 * int(2 ** (np.ceil(2 * np.log2(np.clip(count, PILOT, 1e15) / 256)) / 2))
