"""Look for mass that a grid or particles never saw, and so could not count in their error.

Two resolutions agree if both step over a narrow feature, or both drop a faint mode. So each attempt is audited for
those, by means that owe nothing to its nodes. What is found goes back to the planner as `Hints`. What the planner
still cannot keep is added to the error.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from zakai.engine.audit import features, modes
from zakai.engine.audit.findings import Audited, Finding
from zakai.engine.plan import Attempt, Planner, Problem
from zakai.methods.particles import Particles

RESTARTS = 4
"""The most times that a planner starts again with new hints."""

SAMPLED = 0.05
"""The error that particles aim at."""


def attempts(planner: Planner, problem: Problem, otherwise: Planner | None = None) -> Iterator[Attempt]:
    """The planner's, with honest errors. If it cannot keep what was found, those of the `otherwise` planner follow."""
    auditor, coming, restarts = Auditor(), planner(problem), 0
    while attempt := next(coming, None):
        found = auditor.findings(Audited(problem, attempt))
        yield _doubted(problem, attempt, found)
        hints = problem.hints.joined(*(finding.hints for finding in found))
        lasting = sum(finding.doubt.sum() for finding in found if not finding.refinable)
        if restarts < RESTARTS and hints.exceed(problem.hints, attempt.plan.name == "particle"):
            problem = replace(problem, hints=hints)
            auditor, coming, restarts = Auditor(), planner(problem), restarts + 1
        elif lasting > problem.tol and not (problem.system.dim == 1 and attempt.estimate.loglik_error > lasting):
            if otherwise and lasting > SAMPLED and hints.particles:
                yield from attempts(otherwise, replace(problem, tol=max(problem.tol, SAMPLED), hints=hints))
            return


class Auditor:
    """Searches again only when an attempt's answer differs from the one that it last searched beside."""

    def __init__(self) -> None:
        self.loglik, self.floor = np.nan, np.nan
        self.features: list[features.Feature] = []
        self.rivals: tuple[list[modes.Rival], list[modes.Window]] | None = None

    def findings(self, audited: Audited) -> list[Finding]:
        estimate = audited.attempt.estimate
        rough = not estimate.loglik_error < 1
        if not np.isfinite(loglik := estimate.loglik.sum()) or rough and np.isfinite(self.loglik) and not self.features:
            return []
        if not abs(loglik - self.loglik) < 1:
            self.loglik, self.features, self.rivals = loglik, features.features(audited), None
        found = list(features.findings(audited, self.features))

        particles = isinstance(audited.method, Particles)
        if modes.applies(audited.problem, particles) and (rough or modes.could_gain(audited)):
            if self.rivals is None or modes.floor(audited) != self.floor:
                self.rivals, self.floor = modes.rivals(audited), modes.floor(audited)
            rivals, starts = self.rivals
            # Anything gains on a rough answer. Only the modes that were there from the start can be believed.
            believed = [rival for rival in rivals if not rough or rival.known and rival.start]
            found += [finding._replace(refinable=rough) for finding in modes.findings(audited, believed, starts)]
        self.rivals = None if rough else self.rivals
        return found


def _doubted(problem: Problem, attempt: Attempt, found: list[Finding]) -> Attempt:
    if not found:
        return attempt
    estimate, doubt = attempt.estimate, np.sum([finding.doubt for finding in found], 0)
    if len(estimate.loglik) < len(doubt):
        doubt = np.add.reduceat(doubt, np.append(0, problem.wanted[:-1] + 1))
    # The hints are worth a new plan even where no row is in doubt yet.
    total = doubt.sum() if problem.hints.bumps or not found[0].hints.bumps else max(doubt.sum(), 2 * problem.tol)
    estimate = estimate._replace(
        loglik_error=estimate.loglik_error + total,
        moment_error=estimate.moment_error + np.cumsum(doubt),
        blame=estimate.blame + doubt,
    )
    worst = max(found, key=lambda finding: finding.doubt.sum())
    return Attempt(attempt.plan, estimate, worst.trouble if total > attempt.estimate.loglik_error else attempt.trouble)
