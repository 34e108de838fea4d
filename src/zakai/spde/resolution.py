"""Whether a grid holds the terms of an equation, and a solution that has no estimate of its error.

With noise or with fixed steps, the test is the share of the variance in the upper half of the modes, whose products
fall off the grid. It may be little more than what the noise and the initial values put there under the linear part
alone.
"""

from dataclasses import replace

import numpy as np

from zakai.spde.dynamics import Dynamics, explicit
from zakai.spde.problem import Problem
from zakai.spde.space import Space

SHARE = 3e-3
"""Of the variance: what the nonlinear terms may put into the upper half."""

ROUGH = 0.13
"""Of the variance, with any noise: what may lie in the upper half over the whole run. Half as much may lie in the
modes that a grid twice as fine would add."""


def aliasing_error(problem: Problem, frames: np.ndarray) -> float:
    """Roughly, how far the solution is moved by waves in a term that pass for longer ones on the fine grid.

    That is the change in N on a grid with other points, kept up for as long as N takes to turn the field over.
    """
    if not problem.usage.coordinates or problem.truncated:
        return 0.0
    space, dynamics = problem.space, problem.dynamics()
    found = [0.0]
    other = replace(dynamics, space=replace(space, padding=2.3 * space.padding))
    for t in problem.times[0] + problem.span * np.array([0.013, 0.382, 0.877]):
        c = space.analyse(frames[:1, np.searchsorted(problem.times, t)] - problem.base)
        seen, true = (np.asarray(explicit(each, c, t)) for each in (dynamics, other))
        time = min(problem.span, abs(frames[0]).max() / max(abs(space.sample(seen)).max(), 1e-300) or np.inf)
        z = np.maximum(time * dynamics.decay, 1e-300)
        found.append(abs(space.sample((seen - true) * time * (-np.expm1(-z) / z))).max())
    return float(np.nanmax(found))


class SpectrumMonitor:
    """Running totals for each species, averaged over the paths."""

    def __init__(self, problem: Problem, dynamics: Dynamics, start: np.ndarray) -> None:
        space = problem.space
        self.problem, self.dynamics = problem, dynamics
        self.waves = space.weights * (space.squares > 0)
        self.upper = self.waves * ~space.below(0.25)
        self.start, self.paths = self._power(start), len(start)
        self.level = 0.0  # the largest mean square of the multiplier
        self.seen = 0  # the fields seen
        self.largest = self._sum(self.start, self.waves + 1e-20 * space.weights)
        self.excess, self.when, self.top, self.total = np.zeros((4, len(self.start)))

    def see(self, t: float, c: np.ndarray, level: float) -> None:
        """Take in the coefficients (paths, species, *modes) at one more time."""
        power = self._power(c)
        faded = np.exp(-2 * (t - self.problem.times[0]) * self.dynamics.decay)
        total = self._sum(power, self.waves + 1e-20 * self.problem.space.weights)
        top = np.maximum(self._sum(power - (1 + self.dynamics.linear) * faded * self.start, self.upper), 0)
        self.when = np.where(top > self.excess, t, self.when)
        self.excess = np.maximum(top, self.excess)
        self.largest = np.maximum(self.largest, total)
        self.level = level
        self.top = self.top + top
        self.total = self.total + total
        self.seen += len(c)

    def complaint(self, frames: np.ndarray) -> str | None:
        """How the solution is under-resolved, if it is."""
        space, allowed = self.problem.space, SHARE * self.largest
        if aliasing_error(self.problem, frames) > SHARE**0.5 * abs(frames[0]).max():
            return "a term varies too fast in space for the grid"
        if self.dynamics.noise is not None:
            larger = Space(tuple(2 * n for n in space.points), space.lengths, space.boundary)
            response, inside = self._response(larger), larger.below(0.5, space.period)
            kept, lost = self._sum(response, inside), self._sum(response, ~inside)
            if (lost > ROUGH / 2 * np.maximum(kept, self.largest)).any():
                share = np.nanmax(lost / (lost + kept))
                return f"{share:.0%} or more of the noise's effect lies in waves too short for the grid"
            forced = response * inside * ~larger.below(0.25, space.period)
            expected = self._sum(forced, 1.0)
            scatter = np.sqrt(self._sum(forced**2, 1.0) * (1 + space.bounded) / self.paths)
            allowed = allowed + 2 * expected + 10 * scatter
            chance = 1 + 2 / max(self.seen, 1) ** 0.5  # a few fields may happen to lack long waves
            if not self.dynamics.linear and (self.top > ROUGH * chance * self.total).any():
                return f"{np.nanmax(self.top / self.total):.0%} of its variance lies in the upper half of the modes"
        if (self.excess > allowed).any():
            i = np.argmax(self.excess > allowed)
            share = self.excess[i] / self.largest[i]
            return f"at t = {self.when[i]:g}, {share:.1%} of its variance lies in the upper half of the modes"
        return None

    def _response(self, space: Space) -> np.ndarray:
        """What each coefficient adds to the integral of u² by the end, under the linear part and the noise."""
        problem = self.problem
        z = np.maximum(2 * problem.span * problem.decay(space.squares), 1e-300)
        q = np.nan_to_num(problem.equation.amplitudes(np.sqrt(space.squares)))
        modes = space.counts * (space.squares > 0)
        return self.level * modes * q**2 * problem.span * -np.expm1(-z) / z

    def _sum(self, power: np.ndarray, weight: np.ndarray | float) -> np.ndarray:
        return (power * weight).sum(self.problem.space.axes)

    @staticmethod
    def _power(c: np.ndarray) -> np.ndarray:
        return (c.real**2 + c.imag**2).mean(0)
