"""The ground state's energy as minus the rate at which Moran populations grow, once they have settled."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zakai.core.adapt import Refinement
from zakai.laws import Normal
from zakai.selection.evolve import evolve
from zakai.selection.flow import Flow
from zakai.selection.landscape import Landscape, Peaks, no_ground_state

FIRST_SPAN, MOST_DOUBLINGS = 12, 5
"""In squared widths of the best peak, which is about the time that a population takes to settle on it."""

FIRST_COUNT, MOST_COUNT, GROWTH = 2000, 128_000, 4
"""Particles in each population, if the user sets no number."""

BEYOND_NOISE = 4
"""A change of more than so many standard errors shows that the population has not settled."""


class Resolution(NamedTuple):
    doublings: int  # of the span of time
    particles: int


class Growth(NamedTuple):
    energy: float
    error: float  # one standard error
    settled: bool
    flow: Flow


@dataclass
class GrowthRefinement(Refinement[Resolution, Growth]):
    """It ends at the result to keep, or raises `AccuracyError` if the population never settles."""

    landscape: Landscape
    peaks: Peaks
    tol: float | None
    particles: int | None
    runs: int
    seed: int

    def first(self) -> Resolution:
        return Resolution(0, self.particles or FIRST_COUNT)

    def solve(self, resolution: Resolution) -> Growth:
        """The first third of the span is for settling. The other two give a rate each."""
        landscape, widths = self.landscape, self.peaks.widths[0]
        c = np.diag(landscape.axes)
        span = FIRST_SPAN * widths.max() ** 2 * 2**resolution.doublings
        flow = evolve(
            landscape.fitness.function,
            Normal(landscape.place(self.peaks.x[0]), c * widths),
            np.linspace(0, span, 4),
            c,
            "moran",
            bounds=landscape.bounds if np.isfinite(landscape.bounds).any() else None,
            particles=resolution.particles,
            runs=self.runs,
            seed=self.seed,
        )
        assert flow.run_log_growth is not None
        early, late = -np.diff(flow.run_log_growth[1:], axis=0) / (span / 3)
        rates = (early + late) / 2
        # The log of an unbiased growth is low by half its variance, which is the bias of a finite population.
        energy = rates.mean() - rates.var(ddof=1) * span / 3
        # The flow's own error holds any bias at a lethal boundary.
        error = max(self._standard_error(rates), flow.errors.log_growth[-1] / span)
        steady = abs((late - early).mean()) < BEYOND_NOISE * self._standard_error(late - early) + 1e-12 * abs(energy)
        spreading = (flow.sd[3] - 1.1 * flow.sd[2] > BEYOND_NOISE * flow.errors.sd[3]).any()
        return Growth(float(energy), float(error), steady and not spreading, flow)

    def refine(self, resolution: Resolution, growth: Growth) -> Resolution | None:
        doublings, particles = resolution
        if not growth.settled:
            if doublings == MOST_DOUBLINGS:
                raise no_ground_state("however long the time, the population keeps changing")
            return Resolution(doublings + 1, particles)
        if self.particles or not self.tol or particles >= MOST_COUNT:
            return None
        error_ratio = growth.error / self.peaks.energy / self.tol
        within_reach = error_ratio < 2 * np.sqrt(MOST_COUNT / particles)
        return Resolution(doublings, GROWTH * particles) if error_ratio > 1 and within_reach else None

    def _standard_error(self, values: np.ndarray) -> float:
        return values.std(ddof=1) / np.sqrt(self.runs)
