"""Plans for the particle filter: how many particles and steps, and whether they need guiding.

A small run shows the variance, and any row on which the particles collapse. The error of the steps is read from a
second run whose steps are three times as long. That run's own noise is divided by eight, so it can be small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zakai.engine import lookahead
from zakai.engine.paths import resolved
from zakai.engine.plan import Attempt, Estimate, Plan, Problem, Undefined
from zakai.engine.reversal import MEMORY
from zakai.engine.rivals import rival
from zakai.engine.sweep import Run, take
from zakai.engine.traits import require_drawable
from zakai.errors import InputError
from zakai.methods.method import Report
from zakai.methods.particles import HARD, Particles
from zakai.methods.sampler import Sampler
from zakai.methods.swarm import Swarm
from zakai.model.table import Rows

PILOT, RATIO = 2048, 3

WORK = 5e9
"""Plain steps of one state of one particle, in all runs: a minute. Six times that with a tol; more past 2000 rows."""

ENTRIES = 2**23
"""The most particles × states."""

AIM = 0.75
"""The share of tol that the noise of a run is meant to take."""

SLIGHT = 0.015
"""Below this noise, steps shorten with its root."""

ROUNDS = 24


class Job(NamedTuple):
    """One run."""

    size: int
    substeps: int
    smoothed: bool = False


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
    _done: dict[Job, tuple[Run, np.ndarray, Report]] = field(default_factory=dict)

    @cached_property
    def sampler(self) -> Sampler:
        problem = self.problem
        options = problem.options
        return Sampler(problem.system, problem.structure, problem.region, options.scheme, options.substeps)

    @cached_property
    def rows(self) -> Rows:
        return resolved(self.sampler, self.problem.params, self.problem.table.rows)

    @cached_property
    def swarm(self) -> Swarm:
        return Swarm(self.sampler, self.problem.params, self.rows)

    def run(self, job: Job) -> tuple[Run, np.ndarray, Report]:
        """The run, the step of `rows` that each of its steps is, and its reports."""
        if job not in self._done:
            problem, rows, order = self.problem, self.rows, np.arange(len(self.rows.t))
            if self.guided and job.smoothed:
                rows = lookahead.tilted(rows, self.detours, problem.system.dim)
            elif self.guided:
                rows, order = lookahead.replayed(rows, self.detours, problem.system.dim)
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
            run = Run(method, rows, longest, job.smoothed)
            self._done[job] = run, order, run.reports(problem.params)
            self.spent += job.size * self._cost(job)
        return self._done[job]

    def affordable(self, job: Job) -> int:
        """How many particles the next run may have, if it is like this one."""
        problem = self.problem
        left = WORK * (6 if problem.insist else 1) * max(len(problem.table) / 2000, 1) - self.spent
        return _rung(min(left / 2 / self._cost(job), ENTRIES / problem.system.dim / (4 if self.guided else 1)))

    def _cost(self, job: Job) -> float:
        signs, problem = self._done[job][2].extra, self.problem
        plain = self.swarm.exact or problem.structure.constant_noise and not problem.region.bounded.any()
        guided = self.guided * (signs.kept < 0.5) * (3 if self.swarm.alike else 20)
        width = problem.system.dim * min(1 + (problem.system.dim - 1) / 3, 4)
        return float(((abs(signs.steps) * (1 if plain else 16) + 2) * (1 + guided)).sum() * width)

    def signs(self, job: Job) -> Report:
        """The reports of the steps of `rows`."""
        _, order, report = self.run(job)
        return take(report, np.unique(order, return_index=True)[1])

    def plan(self, fine: Job, coarse: Job | None) -> tuple[Sampled, list[Report]]:
        smoother = fine._replace(smoothed=self.problem.smoothed)
        jobs = [*dict.fromkeys([smoother, fine]), *([coarse] if coarse else [])]
        runs, orders, reports = zip(*map(self.run, jobs), strict=True)
        steps = tuple(np.unique(order, return_index=True)[1][self.rows.real] for order in orders)
        order = 1 if self.sampler.scheme == "euler" or self.problem.region.bounded.any() else 2
        value = [float(job == fine) for job in jobs]
        checks = [[((job == fine) - (job == coarse)) / (RATIO**order - 1) for job in jobs]] if coarse else []
        picked, wrap = np.searchsorted(runs[0].real, steps[0]), self.problem.region.wrap
        return Sampled("particle", runs, value, checks, wrap, picked, steps=steps), list(reports)

    def help(self, job: Job) -> bool:
        """Guide the particles, or look ahead to outliers, if this run shows that to be worth it."""
        found, method = self.signs(job), self.run(job)[0].method
        signs, failed = found.extra, collapsed(found.extra, method)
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


def attempts(problem: Problem) -> Iterator[Attempt]:
    search, options = Search(problem), problem.options
    require_drawable(problem)
    if (options.particles or 0) > (limit := 8 * ENTRIES // problem.system.dim):
        raise InputError(f"particles is {options.particles:,}: for this many states the limit is {limit:,}.")
    stepped = not (search.swarm.exact or options.substeps)
    fine = Job(options.particles or PILOT, RATIO if stepped else options.substeps or 1)
    least, finer, trouble = fine.size, 0, ""
    for _ in range(ROUNDS):
        found, method = search.signs(fine), search.run(fine)[0].method
        signs, failed = found.extra, collapsed(found.extra, method)
        if (signs.steps < 0).any() and not signs.escaped.any():
            trouble = "The dynamics are too fast for this gap to be crossed in steps. Check the units of time."
            break
        if found.doubt.sum() > problem.tol / 2 and stepped and finer < 2 and (signs.steps >= 0).all():
            fine, finer = fine._replace(substeps=4 * fine.substeps), finer + 1
            continue
        if signs.undefined.sum() > problem.tol:
            step = int(signs.undefined.argmax())
            raise Undefined(_row(search, step), signs.undefined_at[step])
        if signs.escaped.sum() > problem.tol or (signs.steps < 0).any():
            failed, trouble = signs.escaped > 0, f"The SDE explodes for {signs.escaped.max():.2g} of the mass."
            break
        if search.help(fine):
            continue
        most = options.particles or search.affordable(fine)
        if failed.any():
            if fine.size >= most or (fine.size >= 64 * PILOT and signs.effective.min() < 8):
                trouble = _collapse(search, fine, signs.effective[failed.argmax()])
                break
            least = min(8 * fine.size, most)
            fine = fine._replace(size=least)
            continue

        laws = search.run(fine._replace(smoothed=problem.smoothed))[2]
        noise = max(np.sqrt(signs.variance[-1]), 0 if problem.repeated else laws.extra.error.max())
        needed = fine.size * (noise / (AIM * problem.tol)) ** 2
        # A likelihood must hold its tol at other values too.
        count = min(_rung(needed), most) if noise > problem.tol * (AIM if problem.repeated else 0.95) else 0
        if count > fine.size and noise * np.sqrt(fine.size / count) < (1.2 * problem.tol if problem.insist else 1):
            fine = _steadied(fine._replace(size=count), signs.variance[-1] * fine.size, stepped, fine.size, most)
            continue
        if (steadier := _steadied(fine, signs.variance[-1] * fine.size, stepped, fine.size, np.inf)) != fine:
            fine = steadier
            continue
        coarse = Job(least if 16 * least >= fine.size else _rung(fine.size / 11), fine.substeps // RATIO)
        plan, reports = search.plan(fine, coarse if stepped else None)
        estimate, bias = plan.combine(reports), plan.bias(reports)
        times = np.clip(np.nan_to_num(np.sqrt(3 * bias / max(noise, problem.tol / 2)), nan=2), 2, 4)
        room = times * fine.size <= 2 * max(search.affordable(fine), 2 * PILOT)
        if stepped and room and not _fine_enough(problem, estimate, bias, noise) and finer < 4:
            fine, finer = fine._replace(substeps=RATIO * int(np.ceil(times * coarse.substeps))), finer + 1
            continue
        rows = take(found, search.rows.real)
        depths = rival(problem, rows.mean, rows.sd, rows.extra.misfit)
        if depths.max() <= np.log(fine.size):
            yield Attempt(plan, estimate, _advice(search, needed))
            return
        if depths.max() > np.log(most):
            failed = np.arange(len(failed)) == np.flatnonzero(search.rows.real)[depths.argmax()]
            trouble = "The rows up to here fit badly, and may favour a far mode that no particle follows. Try the grid."
            break
        fine = fine._replace(size=_rung(np.exp(depths.max())))
    plan, reports = search.plan(fine, None)
    estimate, row = plan.combine(reports), _row(search, int(failed.argmax()))
    loglik = np.where(np.arange(len(estimate.loglik)) == row, np.nan, estimate.loglik)
    yield Attempt(plan, estimate._replace(loglik=loglik, loglik_error=np.inf), trouble)


def _steadied(job: Job, variance: float, stepped: bool, least: int, most: float) -> Job:
    """With steps short enough for its noise, given one particle's variance; and fewer particles if those cost much.

    Steps three times as long may be too long for their error to be the square of their length, and then can hide the
    bias. That matters only when the noise is very small.
    """
    noise = np.sqrt(max(variance, 0.25) / job.size)
    substeps = RATIO * min(int(np.ceil(np.sqrt(SLIGHT / noise))), 4)
    if not stepped or substeps <= job.substeps:
        return job
    room = most * job.substeps / substeps
    return job._replace(size=job.size if job.size <= room else max(_rung(room), least), substeps=substeps)


def _fine_enough(problem: Problem, estimate: Estimate, bias: float, noise: float) -> bool:
    """Whether shorter steps are needless, or would gain little beside the noise."""
    return problem.miss(estimate) <= 1 or (noise > problem.tol and bias < 0.6 * noise)


def _row(search: Search, step: int) -> int:
    return int(search.rows.real[:step].sum())


def _rung(count: float) -> int:
    """Sizes come from a short ladder, so that programs are reused."""
    return 256 * int(2 ** (np.ceil(2 * np.log2(np.clip(count, PILOT, 1e15) / 256)) / 2))


def _collapse(search: Search, job: Job, effective: float) -> str:
    what = f"{effective:.2g} of them hold the weight" if effective else "none fits it, so it may be impossible"
    more = "the guided proposal" if search.problem.options.proposal == "bootstrap" else "more particles"
    return f"The {job.size:,} particles collapsed on this row: {what}. Try {more}, or {_instead(search)}."


def _advice(search: Search, needed: float) -> str:
    return f"It would take about {needed:,.0f} particles; or try {_instead(search)}."


def _instead(search: Search) -> str:
    return "the grid" if search.problem.system.dim <= 3 else "enkf, which is approximate but bears many states"
