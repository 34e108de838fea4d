"""Super-Brownian motion, as a density on a grid and as branching particles.

Both samplers run on the host, where exact Poisson and Gamma draws are cheap and the number of particles may vary.
Particles here have no weights and never meet, so there is nothing for a filter's resampler to do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zakai.arguments import whole
from zakai.core.progress import progress
from zakai.display.presented import Summarised
from zakai.errors import AccuracyError, InputError
from zakai.spde.equations import SuperBrownian
from zakai.spde.problem import Problem, finite, ordered
from zakai.spde.terms import number

MOST_STEPS = 10**7
MOST_PARTICLES = 2**26
"""Over all paths and times."""


def densities(problem: Problem, equation: SuperBrownian, step: float | None, seed: int) -> tuple[np.ndarray, int]:
    """The density at each time, and the number of steps: exact branching between two halves of a heat step.

    Each cell's mass M becomes γh Gamma(N), N ~ Poisson(M / γh). Between cells it moves as a random walk, whose kernel
    is positive where the spectral one is not. So no mass is made, and the total has its exact law at any step.
    """
    space = problem.space
    rng = np.random.default_rng(seed)
    tell = progress.get()
    require_density("initial", problem.initial)
    spacings, cells = [x[1] for x in space.coordinates()], space.cells()
    reach = (2 * equation.viscosity[0] * problem.span) ** 0.5
    if not problem.truncated and 0 < reach < max(spacings):
        raise AccuracyError(
            f"The solution is under-resolved: mass moves about {reach:.2g} in the whole run, which is less than a "
            "cell. Give more points, or accept this lattice with truncated=True."
        )
    walk = sum((2 / dx * np.sin(k * dx / 2)) ** 2 for k, dx in zip(space.wavenumbers, spacings, strict=True))
    rates = equation.viscosity[0] * np.asarray(walk)
    # By default mass spreads over about one cell in a step, so that the field is as rough as the grid allows.
    longest = step or problem.span / max(problem.span * rates.max() / 4, 32) or 1.0
    counts = np.ceil(np.diff(problem.times) / longest * (1 - 1e-9))
    if counts.sum() > MOST_STEPS:
        raise InputError(f"This takes {counts.sum():.3g} steps, and the limit is {MOST_STEPS:,}. Give a longer step.")

    def mass(u: np.ndarray) -> np.ndarray:
        return (u * cells).sum(space.axes, keepdims=True)

    def heat(u: np.ndarray, h: float) -> np.ndarray:
        spread = np.maximum(space.values(np.exp(-h * rates) * space.transform(u)), 0)  # negative only by rounding
        return spread * (mass(u) / np.maximum(mass(spread), np.finfo(float).tiny))

    u = np.repeat(problem.initial, (problem.paths or 1) // len(problem.initial), 0)
    values = np.empty((len(u), len(problem.times), *u.shape[1:]))
    done, total = 0, int(counts.sum())
    values[:, 0] = u
    for i, (gap, count) in enumerate(zip(np.diff(problem.times), counts.astype(int), strict=True), 1):
        h = gap / max(count, 1)
        unit = equation.branching * h / cells
        if count and mass(u).max() > 1e17 * equation.branching * h:
            raise InputError("The mass is over 1e17 times branching × step, too much to draw. Give a longer step.")
        for j in range(count):
            alive = u.reshape(len(u), -1).any(1)
            u[alive] = unit * rng.standard_gamma(rng.poisson(heat(u[alive], h if j else h / 2) / unit))
            if tell:
                tell(done := done + 1, total)
        values[:, i] = u = heat(u, h / 2) if count else u
    return values, total


@dataclass(frozen=True, eq=False, repr=False)
class Population(Summarised):
    """Branching particles at each of the times.

    Attributes:
        times: Of shape (times,).
        mass: The mass of each particle.
        paths: The number of independent populations.
        positions: For each time, an array of shape (particles,) or (particles, dim).
        owners: For each time, the path that each particle belongs to, counted from 0.
    """

    times: np.ndarray
    mass: float
    paths: int
    positions: list[np.ndarray]
    owners: list[np.ndarray]

    def integral(self, f: Callable[[np.ndarray], ArrayLike] | None = None) -> np.ndarray:
        """⟨η, f⟩ for a NumPy function of the positions, of shape (paths, times). Without one, the total mass."""
        weights = [None if f is None else np.broadcast_to(f(x), len(x)) for x in self.positions]
        sums = [np.bincount(own, w, self.paths) for own, w in zip(self.owners, weights, strict=True)]
        return self.mass * np.stack(sums, 1)

    def __repr__(self) -> str:
        return f"{self.paths:,} populations, with {len(self.owners[-1]):,} particles in all at t = {self.times[-1]:g}"


def particles(
    equation: SuperBrownian,
    positions: ArrayLike,
    times: ArrayLike,
    *,
    mass: float,
    paths: int = 1,
    seed: int = 0,
    free: bool = False,
) -> Population:
    """Simulate Brownian particles that each split or die, with equal odds, at the rate 2 branching / mass.

    There is no time step, and only lines of descent that survive are drawn.

    Args:
        equation: A `SuperBrownian`, which is their limit as the mass falls.
        positions: Where they are at `times[0]`, of shape (particles,) or (particles, dim).
        times: The times to report, in order, of shape (times,).
        mass: The mass of each particle.
        paths: The number of independent populations.
        seed: The seed of the draws.
        free: Whether they move in the whole space, instead of the equation's domain.

    Returns:
        Every particle's position at each of the times.
    """
    require_branching(equation)
    start, times = finite("positions", positions), ordered(times)
    mass, paths = number("mass", mass, strictly=True), whole("paths", paths)
    rng = np.random.default_rng(whole("seed", seed, 0))
    dim = start.shape[1] if start.ndim == 2 else 1
    if start.ndim not in (1, 2) or not dim or dim != (equation.dim or dim):
        raise InputError(f"positions has shape {start.shape}: it must be (particles,) or (particles, dim).")
    lengths = np.array(equation.lengths)
    if not free and ((start < 0) | (start > lengths)).any():
        raise InputError("positions must lie in the domain, from 0 to its length. For the whole space, give free=True.")
    if len(start) * paths * len(times) > MOST_PARTICLES // 2:
        raise InputError(f"Particles × paths × times is over {MOST_PARTICLES // 2:,}. Give fewer of any.")
    x, owner = np.tile(start.reshape(-1, dim), (paths, 1)), np.repeat(np.arange(paths), len(start))
    places, owners = [x], [owner]
    for gap in np.diff(times):
        room = MOST_PARTICLES - sum(map(len, owners))
        x, owner = _descend(rng, x, owner, gap, equation.branching / mass, equation.viscosity[0], room)
        if not free:
            x = x % lengths if equation.boundary == "periodic" else lengths - abs(x % (2 * lengths) - lengths)
        places.append(x)
        owners.append(owner)
    return Population(times, mass, paths, [x if start.ndim == 2 else x[:, 0] for x in places], owners)


def _descend(
    rng: np.random.Generator, x: np.ndarray, owner: np.ndarray, gap: float, rate: float, viscosity: float, room: int
) -> tuple[np.ndarray, np.ndarray]:
    """The descendants after a gap, for births and deaths at this rate each.

    With time r to go, a line survives with probability 1 / (1 + rate r). Surviving lines split at rate / (1 + rate r).
    """
    alive = rng.random(len(x)) * (1 + rate * gap) < 1
    x, owner, left = x[alive], owner[alive], np.full(alive.sum(), gap)
    places, owners = [x[:0]], [owner[:0]]
    while len(x):
        if len(x) > room:
            raise AccuracyError(f"The populations outgrow {MOST_PARTICLES:,} particles. Give each a larger mass.")
        after = np.maximum(rng.random(len(x)) * (left + 1 / rate) - 1 / rate, 0)
        x = x + np.sqrt(2 * viscosity * (left - after))[:, None] * rng.standard_normal(x.shape)
        ends = after == 0
        places.append(x[ends])
        owners.append(owner[ends])
        room -= len(places[-1])
        x, owner, left = (np.repeat(a[~ends], 2, 0) for a in (x, owner, after))
    return np.concatenate(places), np.concatenate(owners)


def require_branching(equation: Any) -> None:
    if not isinstance(equation, SuperBrownian):
        raise InputError(f"The equation must be a zk.spde.SuperBrownian, not {equation!r:.60}.")


def require_density(name: str, values: np.ndarray) -> None:
    if (values < 0).any():
        raise InputError(f"{name} falls to {values.min():g}, but for super-Brownian motion it must be 0 or more.")
