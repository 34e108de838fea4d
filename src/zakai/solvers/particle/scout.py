"""Independent particle filters that never restart from the filter under test, and so can see a mode that it lost."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from zakai.core.laws import RunLaws
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.laws.state_space import StateSpace
from zakai.numerics.trees import take
from zakai.solvers.particle.kernel import ParticleFilter
from zakai.solvers.particle.solver import Particle
from zakai.solvers.particle.trials import Job, Search

RUNS, SUBSTEPS = 4, 2

FEWEST = 4
"""Effective particles in a run, below which it has collapsed."""

GUIDE_ABOVE = 0.1
"""The share of rows on which particles may collapse before they are guided, which costs far more."""

TAIL = 2 * NormalDist().cdf(-3.5)
"""The mass of a Gaussian that counts as outside it: in one state, that beyond 3.5 sds."""

EDGES = np.arange(-3.5, 4)
SHARES = np.diff([0, *map(NormalDist().cdf, EDGES), 1])


class Frame(NamedTuple):
    """A filter's law at each row, as a yardstick."""

    mean: np.ndarray
    sd: np.ndarray
    whiten: np.ndarray | None  # (rows, states, states), if the law is Gaussian
    space: StateSpace

    def standard(self, row: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """States (n, states) in its sds, and whitened as far as that is possible."""
        offsets = np.asarray(self.space.wrap(x - self.mean[row]))
        z = offsets / np.where(self.sd[row] > 0, self.sd[row], np.inf)
        return z, z if self.whiten is None else (self.whiten[row].T @ offsets.T).T

    def outside(self, z: np.ndarray, white: np.ndarray) -> np.ndarray:
        """The limits grow with the dimension, so that a Gaussian has as little mass outside as in one."""
        dim = z.shape[1]
        found = abs(z).max(1) > -NormalDist().inv_cdf(TAIL / (2 * dim))
        if self.whiten is None or dim == 1:
            return found
        # Wilson and Hilferty's quantile of the chi-squared law.
        limit = dim * (1 - 2 / (9 * dim) - NormalDist().inv_cdf(TAIL) * (2 / (9 * dim)) ** 0.5) ** 3
        return found | (np.einsum("ij,ij->i", white, white) > limit)

    def mass_outside(self, laws: RunLaws) -> np.ndarray:
        """Of another filter's law, at each row."""
        found = []
        for row in range(len(laws.steps)):
            law: Any = laws[row]
            x = np.reshape(law.nodes, (len(law.weights), -1)) if hasattr(law, "nodes") else None
            if x is None:
                x = np.reshape(law.sample(2048, row), (2048, -1))
            weights = getattr(law, "weights", np.full(len(x), 1 / len(x)))
            found.append(weights @ self.outside(*self.standard(row, x)))
        return np.array(found)


class Scouted(NamedTuple):
    """At each row. The errors are standard errors, from the spread of the runs."""

    shift: np.ndarray  # (rows, states) the optimal mean less the filter's, in its sds
    shift_se: np.ndarray
    outside: np.ndarray  # mass outside the filter's law
    outside_se: np.ndarray
    hellinger: np.ndarray  # between histograms along each whitened axis, taken as independent
    loglik: np.ndarray  # (runs, rows)
    effective: np.ndarray  # particles in a run, on average

    @property
    def sound(self) -> np.ndarray:
        return (self.effective >= FEWEST) & np.isfinite(self.shift).all(1)


def scout(problem: Problem, picked: np.ndarray, frame: Frame, particles: int, seed: int) -> Scouted:
    """With so many particles in all. `picked` are the table's rows among the problem's."""
    search, job = Search(replace(problem, tol=1.0), Particle(seed=seed)), Job(max(particles // RUNS, 2), SUBSTEPS)
    bootstrap = ParticleFilter(fk=problem.fk, scheme=search.simulator.scheme, count=job.size, substeps=job.substeps)
    run = Run(bootstrap, search.steps, 64 if job.size * problem.fk.dim < 2**18 else 8)
    steps = search.steps.is_row.nonzero()[0]
    seeds = np.random.SeedSequence([seed, particles, 1]).generate_state(RUNS)

    def rows(run: Run, steps: np.ndarray, seed: Any) -> Iterator[tuple[Any, ...]]:
        kernel: Any = run.kernel
        row, total, told = 0, 0.0, 0.0
        for chunk in replace(run, kernel=replace(kernel, seed=seed)).chunks(problem.params, snapshots=True):
            diagnostics, totals = chunk.info.diagnostics, total + np.cumsum(chunk.info.loglik)
            effective = diagnostics.ess * (diagnostics.steps >= 0) * (chunk.info.error_floor < 0.01)
            while row < len(steps) and steps[row] < chunk.steps.stop:
                step = steps[row] - chunk.steps.start
                x, weights = chunk.kernel.points(take(chunk.snapshots, step))
                z, white = frame.standard(row, x)
                bins = (white.T + (1 - EDGES[0])).astype(int).clip(0, len(EDGES))
                shares = [np.bincount(line, weights, len(SHARES)) for line in bins]
                yield weights @ z, weights @ frame.outside(z, white), shares, totals[step] - told, effective[step]
                row, told = row + 1, totals[step]
            total = totals[-1]

    def survey(run: Run, steps: np.ndarray, seed: Any) -> list[np.ndarray]:
        return [np.array(field) for field in zip(*rows(run, steps[picked], seed), strict=True)]

    each = [survey(run, steps, seeds[0])]
    if (each[0][-1] < FEWEST).mean() > GUIDE_ABOVE:
        for _ in range(4):
            if not search.improve_proposal(job):
                break
        outcome = search.outcome(job)
        run, each, steps = outcome.run, [], outcome.first[search.steps.is_row]
    each += [survey(run, steps, seed) for seed in seeds[len(each) :]]
    shift, outside, shares, loglik, effective = map(np.array, zip(*each, strict=True))
    # The two halves' noises are independent, so their product has no bias from it.
    halves = np.sqrt(shares.reshape(2, -1, *shares.shape[1:]).mean(1)) - np.sqrt(SHARES)
    affinity = np.where(frame.sd > 0, 1 - halves.prod(0).sum(2) / 2, 1).prod(1)
    return Scouted(
        shift.mean(0),
        shift.std(0, ddof=1) / RUNS**0.5,
        outside.mean(0),
        outside.std(0, ddof=1) / RUNS**0.5,
        np.sqrt(np.clip(2 - 2 * affinity, 0, 2)),
        loglik,
        effective.mean(0),
    )
