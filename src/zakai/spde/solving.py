"""From a problem to a field: the passes over its times, and the refusals."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from numpy.typing import ArrayLike

from zakai.arguments import whole
from zakai.core.adapt import Refinement, adapt
from zakai.core.progress import progress
from zakai.errors import AccuracyError, InputError
from zakai.numerics.matrices import EPS
from zakai.numerics.precision import float64
from zakai.numerics.trees import PyTree
from zakai.spde import marching
from zakai.spde.branching import densities
from zakai.spde.dynamics import Dynamics
from zakai.spde.equations import Equation, SuperBrownian
from zakai.spde.field import Field
from zakai.spde.marching import Clock, Course
from zakai.spde.problem import Problem
from zakai.spde.pulses import stops
from zakai.spde.resolution import SpectrumMonitor, aliasing_error
from zakai.spde.terms import number

AIMS, WORST = (1e-6, 1e-4), 1e-2
"""Without `tol`: the error aimed at in each dimension and the largest accepted, as shares of the largest value."""

MOST_STEPS, MOST_CONTROLLED = 10**8, 10**6
"""Of fixed or noisy steps, and of controlled ones, beyond which the equation counts as too stiff."""

MOST_PASSES = 6

FINEST = 1e-14
"""The least relative error asked of a step."""


@float64
def solve(
    equation: Equation,
    initial: ArrayLike,
    times: ArrayLike,
    *,
    tol: float | None = None,
    step: float | None = None,
    paths: int | None = None,
    seed: int = 0,
    truncated: bool = False,
) -> Field:
    """Solve an equation from its values on a uniform grid.

    Args:
        equation: An `Equation`, such as `Burgers(viscosity=0.1)`.
        initial: The values at `times[0]`, of shape `([paths,] [species,] points)` or `([paths,] [species,] x, y)`. They
            set the grid. It includes both ends of a bounded domain, and only the first of a periodic one.
        times: The times to report, in order, of shape (times,).
        tol: Without noise, the error allowed in every value, from the steps and the grid together.
        step: The longest step, in place of step control. There is then no estimate of the error.
        paths: The number of independent paths. It adds a first axis to the result.
        seed: The seed of the noise.
        truncated: Whether the equation on the grid's own modes is meant as such. Then it is neither ill-posed nor
            under-resolved.

    Returns:
        The solution, whose `values` have shape `([paths,] times, [species,] *grid)`.

    Raises:
        AccuracyError: If `tol` cannot be met, or the solution is under-resolved or blows up.
        ModelError: If the noise is so rough that the equation is ill-posed.
    """
    return run(Problem.of(equation, initial, times, paths, truncated), tol, step, seed)


def run(problem: Problem, tol: float | None, step: float | None, seed: int, copies: int = 1) -> Field:
    """`solve`, whose options it checks. The paths are so many `copies` of one set of noises."""
    equation, seed = problem.equation, whole("seed", seed, 0)
    tol = None if tol is None else number("tol", tol, strictly=True)
    step = None if step is None else number("step", step, strictly=True)
    if tol is not None and equation.noisy:
        raise InputError("tol bounds the error of a solution without noise. With noise, leave it out, or give step.")
    if tol is not None and step is not None:
        raise InputError("tol chooses the steps: give either tol or step.")
    if tol is not None and tol < (least := 1e-13 * abs(problem.initial).max()):
        raise InputError(
            f"tol is {tol:g}, which rounding does not allow: for these values it must be {least:.0e} or more."
        )
    if step is not None and problem.span / step > MOST_STEPS:
        raise InputError(f"step is {step:g}, which makes over {MOST_STEPS:,} steps. Give a longer one.")
    problem.require_well_posed()
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(equation, SuperBrownian):
            return Field(problem, *densities(problem, equation, step, seed), seed=seed)
        return _plain(problem, step, seed, copies) if equation.noisy or step else _controlled(problem, tol)


def _plain(problem: Problem, step: float | None, seed: int, copies: int) -> Field:
    """One pass, with no estimate of its error."""
    space, noisy = problem.space, problem.equation.noisy
    dynamics = problem.dynamics()
    c, loading = space.analyse(problem.initial - problem.base), None
    kernel = partial(marching.noisy, copies=copies) if noisy else marching.fixed
    if noisy:
        c = np.repeat(c, (problem.paths or 1) // len(c), 0)
    if dynamics.multiplier is not None:
        loading = np.zeros(c.shape[:2] + tuple(map(len, space.coordinates(space.fine))))
    values = _frames(problem, len(c))
    monitor = None if problem.truncated else SpectrumMonitor(problem, dynamics, c)
    key = float(np.random.SeedSequence(seed).generate_state(1)[0])
    now = Clock(0.0, 0.0)
    for i, state, now in _stages(problem, kernel, dynamics, (c, loading), key, step):
        c = np.asarray(state[0])
        if monitor:
            monitor.see(problem.times[i] - now.left, c, now.worst)
        if not now.left:
            values[:, i] = space.sample(c) + problem.base
    field = Field(problem, values, int(now.steps), seed=seed if noisy else None)
    if monitor and (complaint := monitor.complaint(values)):
        unstable = " A step that is too long has the same effect." * bool(step and not dynamics.linear)
        raise AccuracyError(f"The solution is under-resolved: {complaint}. {_finer(problem)}{unstable}", field)
    return field


class _Pass(NamedTuple):
    field: Field
    errors: np.ndarray  # at each time
    tails: np.ndarray  # the part of those that lies in waves too short for the user's grid
    size: float
    worst: float  # the largest relative error of a step


class _StepRefinement(Refinement[float, _Pass]):
    """A resolution is the relative error allowed in a step. The grid is the user's, and stays."""

    rounds = MOST_PASSES

    def __init__(self, problem: Problem, tol: float | None) -> None:
        self.problem, self.tol = problem, tol
        self.share = AIMS[problem.space.dim - 1]
        self.pair = _pair(problem)
        self.least_error = np.inf

    def first(self) -> float:
        size = abs(self.problem.initial).max()
        share = self.share if self.tol is None or not size else self.tol / size
        return max(2 * min(share, 1e-2) ** 1.15, FINEST)

    def solve(self, aim: float) -> _Pass:
        return _sweep(self.problem, self.pair, aim)

    def refine(self, aim: float, found: _Pass) -> float | None:
        error, tail = found.errors.max(), found.tails.max()
        target = self.tol or 10 * self.share * found.size
        stalled = error > self.least_error / 2
        self.least_error = min(self.least_error, error)
        held_by_grid = 2 * tail > target and error <= 5 * tail
        if error <= target or stalled or held_by_grid or aim <= FINEST:
            return None
        gain = np.clip(0.4 * max(target - 2 * tail, tail) / error, 3e-3, 0.4)
        return max(min(aim, found.worst) * gain**1.25, FINEST)


def _controlled(problem: Problem, tol: float | None) -> Field:
    """Tighten the steps until the solution and its reference agree, or come no closer."""
    best = min(adapt(_StepRefinement(problem, tol)), key=lambda found: found.errors.max())
    allowed = tol or WORST * best.size
    if (error := best.errors.max()) <= allowed:
        return best.field
    reached = f"its error passes {allowed:.2g} by t = {problem.times[(best.errors > allowed).argmax()]:g}"
    reached += f", and reaches {error:.2g}"
    if error <= 1e3 * best.tails.max() and best.tails.max() > 1e3 * EPS * best.size:
        raise AccuracyError(f"The solution is under-resolved: {reached}. {_finer(problem)}", best.field)
    raise AccuracyError(
        f"The equation amplifies errors too much for shorter steps to help: {reached}. Try an earlier end, more points "
        "or a looser tol. For the statistics of a chaotic flow, give step instead.",
        best.field,
    )


def _pair(problem: Problem) -> Dynamics:
    """The dynamics with two sets of masks: the modes of the user's grid, then nearly all those of the fine one."""
    if problem.truncated:
        dynamics = problem.dynamics()
        return replace(dynamics, writes=np.stack([dynamics.writes] * 2))
    space = problem.widened()
    dynamics = problem.dynamics(space)
    movable = space.below(0.5, space.fine) & ((space.squares > 0) | (problem.equation.alpha is None))
    reads, writes = (np.stack([dynamics.writes, wide]) for wide in (space.below(0.45, space.fine), movable))
    # Both sample the source on one grid. Where it is rough, as at a Dirichlet boundary, they must not err alike.
    folds = np.multiply.outer([False, True], space.below(0.1, space.fine))
    return replace(dynamics, reads=reads, writes=writes, folds=folds)


def _sweep(problem: Problem, pair: Dynamics, aim: float) -> _Pass:
    space, now = pair.space, Clock(0.0, 0.0)
    c = space.analyse(problem.initial - problem.base)
    values = _frames(problem, len(c))
    errors, tails = np.zeros((2, len(problem.times)))
    size = abs(problem.initial).max()
    for i, state, now in _stages(problem, marching.controlled, pair, (c, c), aim, None):
        if not now.left:
            c, reference = map(np.asarray, state)
            values[:, i] = space.sample(c) + problem.base
            apart = abs(space.values(np.stack([c - reference, (c - reference) * ~space.kept]))).reshape(2, -1).max(1)
            size = max(size, abs(values[:, i]).max())
            tails[i] = apart[1]
            errors[i] = 2 * apart[0] + 16 * EPS * size  # enough if the reference's grid halves the error
            if tails[i] > 0.2 * size and i < len(errors) - 1:
                raise AccuracyError(f"The solution is under-resolved by t = {problem.times[i]:g}. {_finer(problem)}")
    if hidden := aliasing_error(problem, values):
        errors[1:], tails[1:] = np.maximum(errors[1:], hidden), np.maximum(tails[1:], hidden)
    field = Field(problem, values, 2 * int(now.steps), float(errors.max()))
    return _Pass(field, errors, tails, size, now.worst)


def _frames(problem: Problem, paths: int) -> np.ndarray:
    """Room for the result, with the first time filled in."""
    values, space = np.empty((paths, len(problem.times), *problem.initial.shape[1:])), problem.space
    start = problem.initial
    values[:, 0] = space.sample(space.analyse(start - problem.base)) + problem.base if problem.truncated else start
    return values


def _stages(
    problem: Problem, kernel: Callable[..., Any], dynamics: Dynamics, state: PyTree, aim: float, step: float | None
) -> Iterator[tuple[int, Any, Clock]]:
    """The state after each call of the kernel, with the index of the time that it is making for."""
    times, span = problem.times, problem.span
    tell = progress.get()
    timed = any(term.timed for term in problem.terms)
    shortest, longest = (step, step) if step else (1e-13 * span, span / 32 if timed else span)
    if dynamics.noise is None:
        first = 0.0347 * longest
    else:
        exact = dynamics.linear and dynamics.multiplier is None
        first = longest if exact else 1e-6 * span / (1 + 1e-3 * span * dynamics.decay.max())
    most = MOST_CONTROLLED if dynamics.noise is None and not step else MOST_STEPS
    now = Clock(0.0, step or max(first, shortest))
    batch = int(np.clip(2**21 // state[0].size, 8, 128))  # steps in a call
    start = float(abs(state[0].real).sum() + abs(state[0].imag).sum())
    if len(times) > 2 or state[0].size > 4096:
        dynamics = jax.device_put(dynamics)
    ends = times if step else stops(problem)
    for i in range(1, len(times)):
        inner = ends[np.searchsorted(ends, times[i - 1], "right") : np.searchsorted(ends, times[i])]
        for t, end in pairwise([times[i - 1], *inner, times[i]]):
            cap = longest
            if inner.size and dynamics.noise is not None:
                # With noise no step is taken back, so the steps must be short before a pulse shows.
                cap = max(min(longest, (end - t) / 8), 2 * shortest)
            now = now._replace(left=end - t, h=min(now.h, cap))
            while True:
                course = Course(end, shortest, cap, aim, now.steps + batch)
                state, clock = kernel(dynamics, state, np.array(now), np.array(course))
                now = Clock(*np.asarray(clock).tolist())
                if now.stuck >= marching.PATIENCE or now.steps > most:
                    _lost(problem, end - now.left, now, start, step)
                if tell and span:
                    tell(int(1000 * ((end - now.left - times[0]) / span)), 1000)
                yield i, state, now._replace(left=times[i] - end + now.left)
                if not now.left:
                    break


def _lost(problem: Problem, t: float, now: Clock, start: float, step: float | None) -> NoReturn:
    """Say why the solution could not be followed beyond t."""
    equation, grew = problem.equation, now.peak > 1e6 * start and now.peak > 0
    if now.stuck < marching.PATIENCE:
        raise AccuracyError(
            f"The equation is too stiff: {int(now.steps):,} steps reached only t = {t:g}. Move any fast linear decay "
            "into damping, which is exact, or ask for an earlier end."
        )
    if step and (grew or equation.conservative):
        cause = "" if equation.quadratic and not equation.source else "The solution blows up near there, or "
        raise AccuracyError(f"The steps diverge at t = {t:g}. {cause}step = {step:g} is too long: give a shorter one.")
    if grew and not (equation.source or equation.multiplier):  # transport alone makes no new maximum
        raise AccuracyError(f"The solution is under-resolved by t = {t:g}. {_finer(problem)}")
    if grew and (start or now.peak > 1e9):
        shock = ", or more points if it steepens there" * bool(equation.flux or equation.quadratic)
        raise AccuracyError(f"The solution blows up near t = {t:.6g}. Give an earlier end{shock}.")
    names = " or ".join(dict.fromkeys(term.name for term in problem.terms)) or "equation"
    raise AccuracyError(
        f"The solution cannot be followed beyond t = {t:.6g}: it blows up there, or the {names} is undefined or "
        "singular at its values. A spectral solution can dip slightly below 0: write sqrt(max(u, 0)) for sqrt(u)."
    )


def _finer(problem: Problem) -> str:
    points = " × ".join(str(2 * n - problem.space.bounded) for n in problem.space.points)
    return f"Give smooth initial values on {points} points or more, or accept this truncation with truncated=True."
